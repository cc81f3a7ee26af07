//! Times BM25 in one Lockstep shard and in a peer, on one thread each, and checks the answers.
//!
//! Reads one [`Race`] as JSON from standard input, and prints its figures as JSON.

mod churn;
mod engine;
mod judge;
mod kinds;
mod lockstep;
mod lucene;
mod tantivy;

use serde::Deserialize;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Race {
    Churn(churn::Input),
    Kinds(kinds::Input),
}

fn main() -> anyhow::Result<()> {
    let figures = match serde_json::from_reader(std::io::stdin().lock())? {
        Race::Churn(input) => churn::run(input)?,
        Race::Kinds(input) => kinds::run(input)?,
    };
    println!("{figures:#}");
    Ok(())
}
