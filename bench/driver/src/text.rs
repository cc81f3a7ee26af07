//! Durable ingest and the top 10 of a text search. Text number `n` has the id `n`.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use lockstep_bench::{Fault, drive};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{Arguments, Nodes};

pub const TOP: u64 = 10;

/// Ids and scores, best first.
pub type Hits = Vec<(i64, f64)>;

pub trait TextStore: Send + Sync + 'static {
    /// Inserts or replaces the rows, and returns once they are durable.
    fn upsert(&self, rows: &[(i64, &str)]) -> impl Future<Output = Result<(), Fault>> + Send;
}

pub trait TextSearch: Send + Sync + 'static {
    /// The best rows that hold any of the words.
    fn search(&self, words: &str) -> impl Future<Output = Result<Hits, Fault>> + Send;
}

pub async fn ingest(arguments: &Arguments, nodes: Nodes<impl TextStore>) -> Result<Value> {
    let texts = strings(arguments)?;
    let (count, batch) = (texts.len() as u64, arguments.batch);
    let (shared, order, pass) = (Arc::new((nodes, texts)), arguments.order(count), count.div_ceil(batch));
    let ingest = move |number| {
        let shared = shared.clone();
        async move {
            let (nodes, texts) = &*shared;
            let first = number % pass * batch;
            let ids = (first..count.min(first + batch)).map(order);
            let rows: Vec<_> = ids.map(|id| (id as i64, texts[id as usize].as_str())).collect();
            ("ingest", nodes.for_request(number).upsert(&rows).await)
        }
    };
    Ok(json!(drive("ingest", arguments.pace(pass), ingest).await))
}

/// Adds `answers`, the first to each query that was reached, and `changed`, how many later ones differed from it.
pub async fn search(arguments: &Arguments, nodes: Nodes<impl TextSearch>) -> Result<Value> {
    let queries = strings(arguments)?;
    let (answers, pace) = (vec![None::<Hits>; queries.len()], arguments.pace(queries.len() as u64));
    let shared = Arc::new((nodes, queries, Mutex::new((answers, 0_u64))));
    let for_workers = shared.clone();
    let search = move |number: u64| {
        let shared = for_workers.clone();
        async move {
            let (nodes, queries, seen) = &*shared;
            let query = number as usize % queries.len();
            let note = |hits: Hits| {
                let (answers, changed) = &mut *seen.lock();
                *changed += u64::from(*answers[query].get_or_insert_with(|| hits.clone()) != hits);
            };
            ("search", nodes.for_request(number).search(&queries[query]).await.map(note))
        }
    };
    let mut figures = json!(drive("search", pace, search).await);
    let (answers, changed) = &*shared.2.lock();
    (figures["answers"], figures["changed"]) = (json!(answers), json!(changed));
    Ok(figures)
}

fn strings(arguments: &Arguments) -> Result<Vec<String>> {
    let path = arguments.strings.as_ref().context("this work needs --strings")?;
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let strings: Vec<String> = serde_json::from_slice(&bytes)?;
    ensure!(!strings.is_empty(), "{} holds no strings", path.display());
    Ok(strings)
}
