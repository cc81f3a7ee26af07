//! The program in `bench/peers/tantivy`, as a child that works only when it is its turn and times itself.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::engine::{Engine, TOP_TEN, Timed};

pub struct Tantivy {
    process: Child,
    replies: BufReader<ChildStdout>,
}

impl Tantivy {
    pub fn open(program: &Path) -> Result<Self> {
        let process = Command::new(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = process.with_context(|| format!("cannot run {}", program.display()))?;
        Ok(Self { replies: BufReader::new(process.stdout.take().context("no pipe")?), process })
    }

    fn call(&mut self, request: &Value) -> Result<Timed> {
        self.process.stdin.as_ref().context("no pipe")?.write_all(format!("{request}\n").as_bytes())?;
        let mut reply = String::new();
        self.replies.read_line(&mut reply)?;
        serde_json::from_str(&reply).context("tantivy failed")
    }
}

impl Engine for Tantivy {
    fn upsert(&mut self, rows: &[(usize, &str)]) -> Result<Timed> {
        self.call(&json!({ "upsert": rows }))
    }

    fn compact(&mut self) -> Result<Timed> {
        self.call(&json!("compact"))
    }

    fn search(&mut self, queries: &[String]) -> Result<Timed> {
        self.call(&json!({ "search": { "queries": queries, "k": TOP_TEN.k } }))
    }
}

impl Drop for Tantivy {
    /// Waiting closes its input, on which it removes its files and exits.
    fn drop(&mut self) {
        self.process.wait().ok();
    }
}
