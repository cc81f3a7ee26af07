//! Runs one round of one kind of work against Lockstep or a peer, checks the answers, and prints the figures as JSON.
//!
//! Every store gets the same loop on one thread, the same data, and requests spread evenly over its nodes. The
//! modules in `bench/comparisons` start the servers, create the table or index `bench`, and alternate the rounds.

mod etcd;
mod json_http;
mod keys;
mod lockstep;
mod opensearch;
mod search_box;
mod text;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Parser, ValueEnum};
use lockstep_bench::{Fault, Pace};

use crate::etcd::Etcd;
use crate::json_http::JsonHttp;
use crate::lockstep::Lockstep;
use crate::opensearch::OpenSearch;
use crate::search_box::{LockstepBox, MeilisearchBox};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
struct Arguments {
    store: Store,
    work: Work,
    #[arg(long, value_delimiter = ',', required = true)]
    urls: Vec<String>,
    #[arg(long, default_value_t = 1)]
    concurrency: usize,
    /// Requests a second [default: as many as possible].
    #[arg(long)]
    rate: Option<f64>,
    /// Without it, the round goes once through the keys, texts or queries.
    #[arg(long)]
    seconds: Option<f64>,
    /// How many keys there are to write or read.
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u64).range(1..))]
    keys: u64,
    /// A JSON array of the texts or the queries.
    #[arg(long)]
    strings: Option<PathBuf>,
    /// The rows in one request of `ingest`.
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..))]
    batch: u64,
    /// Rounds with different seeds take the keys or texts in different orders.
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Store {
    Lockstep,
    Etcd,
    Opensearch,
    Meilisearch,
}

#[derive(Clone, Copy, ValueEnum)]
enum Work {
    Put,
    Get,
    Ingest,
    Search,
    Keystrokes,
}

impl Arguments {
    /// `pass` is the number of requests that go once through the data.
    fn pace(&self, pass: u64) -> Pace {
        let duration = self.seconds.map_or(Duration::MAX, Duration::from_secs_f64);
        let operations = self.seconds.is_none().then_some(pass);
        Pace { concurrency: self.concurrency, rate: self.rate, duration, operations }
    }

    fn connect<T>(&self, to: fn(&str) -> Result<T>) -> Result<Nodes<T>> {
        self.urls.iter().map(|url| to(url)).collect::<Result<_>>().map(Nodes)
    }

    fn over_http<T>(&self, to: fn(JsonHttp) -> T) -> Nodes<T> {
        Nodes(self.urls.iter().map(|url| to(JsonHttp::new(url))).collect())
    }

    /// The item that a round takes at `step`. A pass takes each of `items` once, scattered.
    fn order(&self, items: u64) -> impl Fn(u64) -> u64 + Copy + use<> {
        const PRIME: u128 = 0xffff_ffff_ffff_ffc5;
        let start = u128::from(xxhash_rust::xxh3::xxh3_64(&self.seed.to_le_bytes()));
        move |step| ((start + u128::from(step) * PRIME) % u128::from(items)) as u64
    }
}

/// A client of each node of one store.
struct Nodes<T>(Vec<T>);

impl<T> Nodes<T> {
    fn for_request(&self, number: u64) -> &T {
        &self.0[number as usize % self.0.len()]
    }
}

fn failed(error: impl std::fmt::Display) -> Fault {
    Fault::Failed(error.to_string())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let figures = match (arguments.store, arguments.work) {
        (Store::Lockstep, Work::Put) => keys::put(&arguments, arguments.connect(Lockstep::new)?).await,
        (Store::Lockstep, Work::Get) => keys::get(&arguments, arguments.connect(Lockstep::new)?).await,
        (Store::Lockstep, Work::Ingest) => text::ingest(&arguments, arguments.connect(Lockstep::new)?).await?,
        (Store::Lockstep, Work::Search) => text::search(&arguments, arguments.connect(Lockstep::new)?).await?,
        (Store::Etcd, Work::Put) => keys::put(&arguments, arguments.connect(Etcd::new)?).await,
        (Store::Etcd, Work::Get) => keys::get(&arguments, arguments.connect(Etcd::new)?).await,
        (Store::Opensearch, Work::Ingest) => text::ingest(&arguments, arguments.over_http(OpenSearch)).await?,
        (Store::Opensearch, Work::Search) => text::search(&arguments, arguments.over_http(OpenSearch)).await?,
        (Store::Lockstep, Work::Keystrokes) => text::search(&arguments, arguments.over_http(LockstepBox)).await?,
        (Store::Meilisearch, Work::Keystrokes) => text::search(&arguments, arguments.over_http(MeilisearchBox)).await?,
        (Store::Etcd | Store::Opensearch | Store::Meilisearch, _) => bail!("that store is not compared on that work"),
    };
    println!("{figures}");
    Ok(())
}
