//! Runs one shard as a node would, without Raft or a network. Each line of input is a JSON request,
//! and is answered by one line of output.

mod engine;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use lockstep_model::Work;
use lockstep_shard::query::Hits;
use serde::Deserialize;
use serde_json::{Value, json};

use self::engine::{Effort, Engine};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// `vectors` names a file of little-endian floats.
#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
enum Request {
    Open {
        directory: PathBuf,
        metric: String,
        dimensions: u32,
        auto_compact: bool,
    },
    Upsert {
        keys: Vec<i64>,
        sources: Vec<i64>,
        vectors: PathBuf,
        batch: usize,
    },
    Index,
    Settle,
    Flush,
    Compact,
    /// Each query has its own filter.
    Search {
        vectors: PathBuf,
        filters: Vec<Option<String>>,
        k: usize,
        effort: f64,
        overfetch: f64,
    },
}

fn main() -> Result<()> {
    let mut requests = serde_json::Deserializer::from_reader(std::io::stdin().lock()).into_iter();
    let Request::Open { directory, metric, dimensions, auto_compact } = requests.next().context("no request")?? else {
        bail!("the first request must be \"open\"");
    };
    let mut engine = Engine::open(&directory, metric.parse()?, dimensions, auto_compact)?;
    println!("{}", json!({ "instruction_set": lockstep_vector::instruction_set() }));
    for request in requests {
        println!("{}", serve(&mut engine, request?)?);
    }
    engine.close()
}

fn serve(engine: &mut Engine, request: Request) -> Result<Value> {
    let mut started = Instant::now();
    match request {
        Request::Open { .. } => bail!("the shard is open already"),
        Request::Upsert { keys, sources, vectors, batch } => {
            let vectors = read_floats(&vectors)?;
            started = Instant::now();
            for ((keys, sources), vectors) in
                keys.chunks(batch).zip(sources.chunks(batch)).zip(vectors.chunks(batch * engine.dimensions))
            {
                engine.upsert(keys, sources, vectors)?;
            }
        }
        Request::Index => engine.index()?,
        Request::Settle => engine.settle()?,
        Request::Flush => engine.shard.flush()?,
        Request::Compact => engine.compact()?,
        Request::Search { vectors, filters, k, effort, overfetch } => {
            let (queries, effort) = (read_floats(&vectors)?, Effort { effort, overfetch });
            started = Instant::now();
            let answers = queries
                .chunks(engine.dimensions)
                .zip(&filters)
                .map(|(query, filter)| engine.search(query, filter.as_deref(), k, effort));
            let answers = answers.collect::<Result<Vec<_>>>()?;
            let seconds = started.elapsed().as_secs_f64();
            let ids = |found: &Hits| found.hits.iter().map(|hit| engine.id_of(hit)).collect::<Vec<i64>>();
            let mean = |count: fn(&Work) -> u64| {
                answers.iter().map(|found| count(&found.work)).sum::<u64>() / answers.len() as u64
            };
            let work = [mean(|work| work.cells_visited), mean(|work| work.rows_read), mean(|work| work.rows_reranked)];
            return Ok(
                json!({ "seconds": seconds, "keys": answers.iter().map(ids).collect::<Vec<_>>(), "work": work }),
            );
        }
    }
    let (seconds, stats) = (started.elapsed().as_secs_f64(), engine.shard.stats());
    Ok(json!({ "seconds": seconds, "rows": stats.rows, "hidden_rows": stats.hidden_rows }))
}

fn read_floats(path: &Path) -> Result<Vec<f32>> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
}
