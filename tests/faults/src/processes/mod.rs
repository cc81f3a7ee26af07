//! Runs real servers under faults.
//!
//! For each seed, `run` starts a `cluster`, and lets the `nemesis` carry out a `schedule` of faults while the
//! clients of each `workload` record a `history`. It then heals everything and reads it all back. Each workload's
//! checker gives a `verdict`, and `report` draws it. The harness sees the cluster only as a client does.
//!
//! A seed fixes the faults and each client's choices, but not how threads and packets interleave.

mod cluster;
mod nemesis;
mod report;
mod run;
mod schedule;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Parser;
use futures::{StreamExt, stream};
use tokio::signal::unix::{SignalKind, signal};

use self::report::Summary;
use self::schedule::Kind;

/// Runs a Lockstep cluster under faults, and checks what its clients saw
#[derive(Parser)]
struct Options {
    /// The server to test
    #[arg(long, env = "LOCKSTEP_BIN", value_name = "FILE", default_value = "target/release/lockstep")]
    binary: PathBuf,
    /// One seed, or a range such as 1-200
    #[arg(long, default_value = "1-3", value_parser = crate::parse_seeds)]
    seeds: RangeInclusive<u64>,
    /// Each seed's faults go on for this long, and until --requests have succeeded
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u64).range(1..=run::LONGEST.as_secs()))]
    seconds: u64,
    /// A seed fails if this many requests do not succeed under its faults, within five minutes
    #[arg(long, value_name = "N", default_value_t = 2000)]
    requests: usize,
    /// How many seeds run at once
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    jobs: u16,
    /// The faults to choose from [default: all that the cluster allows]
    #[arg(long, value_delimiter = ',')]
    faults: Vec<Kind>,
    /// Test the cluster of this Compose file, with the binary packed into its image
    #[arg(long, value_name = "FILE", conflicts_with = "jobs")]
    compose: Option<PathBuf>,
    /// Stop at the first seed that fails
    #[arg(long)]
    fail_fast: bool,
    /// Keep the histories and data directories of seeds that pass too
    #[arg(long)]
    keep: bool,
    /// Where reports, logs and data go
    #[arg(long, value_name = "DIR", default_value = "target/faults")]
    out: PathBuf,
}

#[tokio::main]
pub async fn main() -> Result<ExitCode> {
    let mut options = Options::parse();
    options.binary = options.binary.canonicalize().with_context(|| format!("--binary {}", options.binary.display()))?;
    options.out = std::path::absolute(&options.out)?;
    options.faults = Kind::choose(&options.faults, options.compose.is_some())?;
    let mut terminate = signal(SignalKind::terminate())?;
    // Returning drops the runs, and with them their processes and containers.
    tokio::select! {
        passed = run_all(Arc::new(options)) => Ok(if passed? { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
        _ = tokio::signal::ctrl_c() => anyhow::bail!("interrupted"),
        _ = terminate.recv() => anyhow::bail!("terminated"),
    }
}

async fn run_all(options: Arc<Options>) -> Result<bool> {
    let runs = stream::iter(options.seeds.clone()).map(|seed| run::run(options.clone(), seed));
    let mut runs = runs.buffer_unordered(options.jobs.into());
    let mut summary = Summary::default();
    while let Some(verdict) = runs.next().await {
        let verdict = verdict?;
        println!("{verdict}");
        summary.add(verdict);
        summary.write(&options.out)?;
        if options.fail_fast && !summary.passed() {
            break;
        }
    }
    println!("{summary}\n{}", options.out.join("index.html").display());
    Ok(summary.passed())
}
