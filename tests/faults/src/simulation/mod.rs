//! Runs whole nodes in one thread, on virtual time, so that a seed does exactly the same thing every time.
//!
//! Each node has a tokio runtime of its own whose clock is paused, and so do the clients and the nemesis together.
//! The `world` advances them in turn, a tick at a time, and carries packets between ticks. A fault is then a matter of
//! how a runtime is stepped: a paused node is skipped, a drifting one gets longer or shorter ticks, and a crashed
//! one is dropped.
//!
//! | module | its job |
//! |---|---|
//! | `plan` | what a seed chooses: the cluster, the workloads, and which faults happen how often |
//! | `run` | one seed, from empty disks to a verdict |
//! | `world`, `machine` | virtual time; one node's process, disk and clocks |
//! | `network`, `store` | the connections between nodes; the store for backups |
//! | `nemesis` | the faults, and the changes that an operator makes |
//! | `monitor` | panics and logged errors, and the log of a replay |
//! | `batch` | many seeds, in child processes |

mod batch;
mod machine;
mod monitor;
mod nemesis;
mod network;
mod plan;
mod run;
mod store;
mod world;

use std::ops::RangeInclusive;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use tracing_subscriber::filter::Targets;

pub(crate) use self::machine::Machine;

/// Runs simulated Lockstep clusters under faults, and checks what their clients saw
#[derive(Parser)]
struct Options {
    /// One seed, or a range such as 1-200
    #[arg(long, default_value = "1-100", value_parser = crate::parse_seeds)]
    seeds: RangeInclusive<u64>,
    /// How many processes run seeds at once
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    jobs: u16,
    /// Stop at the first seed that fails
    #[arg(long)]
    fail_fast: bool,
    /// Print the seeds that pass too, with the hashes of their histories
    #[arg(long)]
    verbose: bool,
    /// Replay with the faults and the nodes' logs on virtual time; the filter is as in RUST_LOG
    #[arg(long, value_name = "FILTER", num_args = 0..=1, default_missing_value = "lockstep=info", conflicts_with = "jobs")]
    log: Option<Targets>,
    /// Run the seeds in this process, and print each outcome as a line of JSON
    #[arg(long, conflicts_with_all = ["jobs", "log"])]
    json: bool,
}

pub fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let mut passed = true;
    if options.json || options.log.is_some() {
        for seed in options.seeds {
            let outcome = run::run(seed, options.log.clone())?;
            passed &= outcome.verdict.passed();
            if options.json {
                println!("{}", serde_json::to_string(&outcome)?);
            } else {
                outcome.verdict.findings.violations.iter().for_each(|it| println!("{:?}: {}", it.check, it.evidence));
                println!("{outcome}");
            }
        }
    } else {
        passed = batch::run(&options)?;
    }
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
