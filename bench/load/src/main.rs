//! `lockstep-bench`: loads a table of generated rows into a cluster, runs a workload on it, and checks the answers.

mod rows;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use lockstep_bench::{Pace, Summary, drive};
use lockstep_client::{Client, Options};

use crate::workload::{Keys, Run, Workload};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const LOAD_BATCH: u64 = 1000;
const LOAD_CONCURRENCY: usize = 4;

/// Runs a workload against a Lockstep cluster. Exits non-zero if a request fails or an answer is wrong.
#[derive(Parser)]
#[command(
    version,
    after_help = "Examples:\n  lockstep-bench a --seconds 30\n  lockstep-bench hybrid --rate 500 --json"
)]
struct Arguments {
    workload: Workload,
    /// The nodes, comma-separated. Requests are spread over all of them.
    #[arg(long, env = "LOCKSTEP_URL", default_value = "http://127.0.0.1:7400")]
    url: String,
    #[arg(long, env = "LOCKSTEP_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The certificates to trust for https, as PEM.
    #[arg(long)]
    ca_file: Option<PathBuf>,
    /// The table to create. It must not exist, and is dropped afterwards.
    #[arg(long, default_value = "lockstep_bench")]
    table: String,
    /// Leave the table in place.
    #[arg(long)]
    keep: bool,
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u64).range(10..1 << 40))]
    rows: u64,
    #[arg(long)]
    shards: Option<u32>,
    #[arg(long, default_value_t = 128, value_parser = value_parser!(u32).range(2..=16_384))]
    dimensions: u32,
    #[arg(long, default_value = "zipf")]
    keys: Keys,
    /// The most requests in flight.
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u16).range(1..))]
    concurrency: u16,
    /// Start this many requests a second, and measure latency from when each was due [default: as many as possible].
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    rate: Option<u32>,
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u32).range(1..))]
    seconds: u32,
    /// Count an unavailable or overloaded node as a failure at once, instead of retrying.
    #[arg(long)]
    no_retries: bool,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print the results as JSON.
    #[arg(long)]
    json: bool,
}

#[tokio::main]
async fn main() -> ExitCode {
    match bench(Arguments::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("lockstep-bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn bench(arguments: Arguments) -> Result<()> {
    let Arguments { workload, table, rows, keys, dimensions, seed, .. } = &arguments;
    let clients = clients(&arguments)?;
    let admin = clients[0].clone();
    let taken = admin.list_tables().await?.iter().any(|other| other.name == *table || other.aliases.contains(table));
    ensure!(!taken, "table {table} exists; drop it, or choose another --table");
    let shape = workload.shape(*dimensions);
    admin.create_table(table, shape.table(arguments.shards)).await?;
    let run = Arc::new(Run::new(clients, table.clone(), *workload, shape, *keys, *rows, *seed)?);
    let measured = tokio::select! {
        measured = measure(&arguments, &admin, run) => measured,
        _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
    };
    if !arguments.keep {
        admin.drop_table(table).await.with_context(|| format!("cannot drop table {table}"))?;
    }
    measured
}

/// One client for each node, which fails over to the others.
fn clients(arguments: &Arguments) -> Result<Vec<Client>> {
    let read = |path: &PathBuf| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    let ca_certificate = arguments.ca_file.as_ref().map(read).transpose()?;
    let mut options = Options { token: arguments.token.clone(), ca_certificate, ..Options::default() };
    let urls: Vec<&str> = arguments.url.split(',').collect();
    let tried = if arguments.no_retries { 1 } else { urls.len() };
    if arguments.no_retries {
        options.retry_for = Duration::ZERO;
    }
    let clients = (0..urls.len()).map(|first| {
        let order: Vec<&str> = urls.iter().copied().cycle().skip(first).take(tried).collect();
        Client::with_options(&order.join(","), options.clone())
    });
    Ok(clients.collect::<Result<_, _>>()?)
}

async fn measure(arguments: &Arguments, admin: &Client, run: Arc<Run>) -> Result<()> {
    let (loader, rows) = (run.clone(), arguments.rows);
    let batches = Some(rows.div_ceil(LOAD_BATCH));
    let pace = Pace { concurrency: LOAD_CONCURRENCY, rate: None, duration: Duration::MAX, operations: batches };
    let load = drive("loading", pace, move |batch| {
        loader.clone().load(batch * LOAD_BATCH..rows.min((batch + 1) * LOAD_BATCH))
    })
    .await;
    check(&load)?;
    while admin.describe_table(&arguments.table).await?.indexes.iter().any(|index| !index.ready) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }

    let (concurrency, rate) = (arguments.concurrency.into(), arguments.rate.map(f64::from));
    let pace = Pace { concurrency, rate, duration: Duration::from_secs(arguments.seconds.into()), operations: None };
    let summary = drive("running", pace, move |number| run.clone().operate(number)).await;
    let loaded_per_second = rows as f64 / load.seconds;
    if arguments.json {
        let report = serde_json::json!({"rows": rows, "rows_loaded_per_second": loaded_per_second, "run": summary});
        println!("{report:#}");
    } else {
        println!("loaded {rows} rows at {loaded_per_second:.0}/s");
        print_table(&summary);
    }
    check(&summary)
}

fn check(summary: &Summary) -> Result<()> {
    match &summary.first_fault {
        Some(first) => anyhow::bail!(
            "{} requests failed and {} answers were wrong; the first: {first}",
            summary.failed,
            summary.wrong
        ),
        None => Ok(()),
    }
}

fn print_table(summary: &Summary) {
    let Summary { succeeded, per_second, failed, wrong, not_started, .. } = summary;
    println!(
        "{succeeded} requests at {per_second:.0}/s; {failed} failed, {wrong} wrong, {not_started} due but not started\n"
    );
    println!(
        "{:<18}{:>10}{:>10}{:>10}{:>10}{:>10}{:>10}",
        "milliseconds", "count", "p50", "p90", "p99", "p99.9", "max"
    );
    for (kind, latency) in &summary.latency_ms {
        let figures =
            [latency.p50, latency.p90, latency.p99, latency.p999, latency.max].map(|ms| format!("{ms:>10.2}"));
        println!("{kind:<18}{:>10}{}", latency.count, figures.concat());
    }
}
