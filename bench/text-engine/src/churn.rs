//! The top 10 for any of four words beside tantivy: fresh, after overwrites, and with hidden rows.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::engine::{Answer, Engine, TOP_TEN, TURN};
use crate::judge::Judge;
use crate::lockstep::Lockstep;
use crate::tantivy::Tantivy;

const ROUNDS: usize = 7;

#[derive(Deserialize)]
pub struct Input {
    tantivy: PathBuf,
    texts: Vec<String>,
    queries: Vec<String>,
}

#[derive(Serialize)]
struct Timing {
    /// Of the median round.
    queries_per_second: f64,
    /// With no statistics cached yet.
    first_round_queries_per_second: f64,
    /// The share of hits that belong in the true top 10.
    precision: f64,
    #[serde(skip)]
    answers: Vec<Answer>,
}

pub fn run(Input { tantivy, texts, queries }: Input) -> Result<Value> {
    let original: Vec<_> = texts.iter().map(String::as_str).enumerate().collect();

    let (mut ours, mut theirs) = (Lockstep::open(true)?, Tantivy::open(&tantivy)?);
    let load_seconds = [load(&mut ours, &original)?, load(&mut theirs, &original)?];
    let fresh = race([&mut ours, &mut theirs], &queries, &Judge::new(&original, &[]))?;

    let changes = overwrites(&texts, 30);
    let judge = Judge::new(&original, &changes);
    theirs.upsert(&changes)?;
    ours.upsert(&changes)?;
    let churned = race([&mut ours, &mut theirs], &queries, &judge)?;
    drop((ours, theirs));

    // Overwriting 37% of the rows hides 27% of those that are then stored.
    let changes = overwrites(&texts, 37);
    let (mut uncompacted, mut compacted) = (Lockstep::open(false)?, Lockstep::open(false)?);
    for engine in [&mut uncompacted, &mut compacted] {
        load(engine, &original)?;
        engine.upsert(&changes)?;
        engine.flush()?;
    }
    compacted.compact()?;
    ensure!(compacted.hidden_share() == 0.0, "compaction left hidden rows");
    let hidden = race([&mut uncompacted, &mut compacted], &queries, &Judge::new(&original, &changes))?;
    ensure!(hidden[0].answers == hidden[1].answers, "compaction changed an answer");

    Ok(json!({
        "rows": texts.len(),
        "load_seconds": { "lockstep": load_seconds[0], "tantivy": load_seconds[1] },
        "fresh": { "lockstep": fresh[0], "tantivy": fresh[1] },
        "churned": { "lockstep": churned[0], "tantivy": churned[1] },
        "hidden": { "share": uncompacted.hidden_share(), "uncompacted": hidden[0], "compacted": hidden[1] },
    }))
}

fn load(engine: &mut dyn Engine, rows: &[(usize, &str)]) -> Result<f64> {
    Ok(engine.upsert(rows)?.seconds + engine.compact()?.seconds)
}

/// Gives `percent` of the rows, scattered over the keys, the text of some other row.
fn overwrites(texts: &[String], percent: usize) -> Vec<(usize, &str)> {
    let mut ids: Vec<_> = (0..texts.len()).collect();
    ids.sort_by_key(|&id| (id as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let pairs = ids.iter().zip(ids.iter().rev()).take(texts.len() * percent / 100);
    pairs.map(|(&id, &other)| (id, texts[other].as_str())).collect()
}

/// The first engine is always a Lockstep shard, whose answers must be exact.
fn race(mut engines: [&mut dyn Engine; 2], queries: &[String], judge: &Judge) -> Result<[Timing; 2]> {
    let (mut seconds, mut answers) = ([[0.0; ROUNDS]; 2], [Vec::new(), Vec::new()]);
    for round in 0..ROUNDS {
        answers.iter_mut().for_each(Vec::clear);
        for turn in queries.chunks(TURN) {
            for ((engine, seconds), answers) in engines.iter_mut().zip(&mut seconds).zip(&mut answers) {
                let timed = engine.search(turn)?;
                seconds[round] += timed.seconds;
                answers.extend(timed.answers);
            }
        }
    }
    let mut correct = [0; 2];
    for (number, query) in queries.iter().enumerate() {
        let truth = judge.truth(query, TOP_TEN);
        ensure!(truth.agrees_with(&answers[0][number]), "Lockstep's answer to {query:?} is wrong");
        correct.iter_mut().zip(&answers).for_each(|(correct, answers)| *correct += truth.in_top(&answers[number]));
    }
    Ok([0, 1].map(|side| {
        let (first, answers) = (seconds[side][0], std::mem::take(&mut answers[side]));
        seconds[side].sort_by(f64::total_cmp);
        Timing {
            queries_per_second: queries.len() as f64 / seconds[side][ROUNDS / 2],
            first_round_queries_per_second: queries.len() as f64 / first,
            precision: correct[side] as f64 / answers.iter().map(Vec::len).sum::<usize>() as f64,
            answers,
        }
    }))
}
