//! The demo's own rows: short sentences, each with a vector made from its letters.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;

const SENTENCES: &str = include_str!("corpus.txt");
const DIMENSIONS: usize = 64;

pub const WORDS: &str = "storm at sea";

#[derive(Serialize)]
struct Row<'a> {
    id: usize,
    body: &'a str,
    emb: &'a [f32],
}

/// Writes the rows as JSON Lines, so that they take the same way in as a user's file.
pub fn write(folder: &Path) -> Result<PathBuf> {
    let mut lines = String::new();
    for (id, body) in (1..).zip(SENTENCES.lines()) {
        lines += &(serde_json::to_string(&Row { id, body, emb: &embed(body) })? + "\n");
    }
    let path = folder.join("corpus.jsonl");
    std::fs::write(&path, lines)?;
    Ok(path)
}

/// Counts of hashed three-letter runs. It knows spelling, not meaning, and needs no model.
fn embed(text: &str) -> [f32; DIMENSIONS] {
    let mut counts = [0.0; DIMENSIONS];
    for run in text.to_lowercase().as_bytes().windows(3) {
        counts[run.iter().fold(0, |hash, &byte| hash * 31 + usize::from(byte)) % DIMENSIONS] += 1.0;
    }
    counts
}
