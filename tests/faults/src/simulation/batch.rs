//! Runs many seeds, a few to a child process: a crashed node's memory is not all freed, and a seed may hang or abort.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::time::timeout;

use super::Options;
use super::run::Outcome;
use crate::verdict::{Check, Findings, Verdict};

const SEEDS_PER_PROCESS: u64 = 20;
/// In real time. A task that never waits keeps virtual time from moving, so only this can end its seed.
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Default)]
struct Totals {
    seeds: usize,
    seconds: f64,
    faults: BTreeMap<String, usize>,
    answered: usize,
    unanswered: usize,
    checked: usize,
    violations: usize,
}

/// Whether every seed passed. Outcomes are taken in the order of their seeds, however many jobs there are.
#[tokio::main(flavor = "current_thread")]
pub async fn run(options: &Options) -> Result<bool> {
    let (first, last) = options.seeds.clone().into_inner();
    let size = ((last - first) / u64::from(options.jobs)).min(SEEDS_PER_PROCESS - 1) + 1;
    let batches =
        options.seeds.clone().step_by(size as usize).map(|from| from..=last.min(from.saturating_add(size - 1)));
    let slots = tokio::sync::Semaphore::new(options.jobs.into());
    let run_in_turn = |seeds| async {
        let _slot = slots.acquire().await?;
        run_batch(seeds, options.fail_fast).await
    };
    // More are queued than run, so that one slow batch leaves no job idle.
    let mut batches = stream::iter(batches).map(run_in_turn).buffered(4 * usize::from(options.jobs));
    let mut totals = Totals::default();
    while let Some(outcomes) = batches.next().await {
        for outcome in outcomes? {
            if options.verbose || !outcome.verdict.passed() {
                println!("{outcome}");
            }
            totals.add(outcome);
        }
        if options.fail_fast && totals.violations > 0 {
            break;
        }
    }
    println!("{totals}");
    Ok(totals.violations == 0)
}

async fn run_batch(mut seeds: RangeInclusive<u64>, fail_fast: bool) -> Result<Vec<Outcome>> {
    let mut outcomes = Vec::new();
    while !seeds.is_empty() {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--json", "--seeds", &format!("{}-{}", seeds.start(), seeds.end())]);
        let mut child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut lines = BufReader::new(child.stdout.take().context("the child has no output")?).lines();
        for seed in seeds.by_ref() {
            let (outcome, is_alive) = match timeout(PATIENCE, lines.next_line()).await.ok().transpose()? {
                Some(Some(line)) => (serde_json::from_str(&line)?, true),
                Some(None) => (unfinished(seed, format!("its process ended with {}", child.wait().await?)), false),
                None => (unfinished(seed, format!("it did not finish in {PATIENCE:?}")), false),
            };
            let is_last = fail_fast && !outcome.verdict.passed();
            outcomes.push(outcome);
            if is_last {
                return Ok(outcomes);
            } else if !is_alive {
                break;
            }
        }
    }
    Ok(outcomes)
}

fn unfinished(seed: u64, why: String) -> Outcome {
    let mut findings = Findings::default();
    findings.violation(Check::Conclusive, why);
    Outcome { verdict: Verdict::new(seed, &[], &[], findings), seconds: 0.0, hash: 0 }
}

impl Totals {
    fn add(&mut self, Outcome { verdict, seconds, .. }: Outcome) {
        self.seeds += 1;
        self.seconds += seconds;
        self.answered += verdict.answered;
        self.unanswered += verdict.unanswered;
        self.checked += verdict.findings.checked;
        self.violations += verdict.findings.violations.len();
        verdict.faults.into_iter().for_each(|(kind, count)| *self.faults.entry(kind).or_default() += count);
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seeds, seconds, faults, answered, unanswered, checked, violations } = self;
        let kinds: Vec<_> = faults.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
        writeln!(f, "faults: {}", kinds.join(", "))?;
        write!(
            f,
            "{seeds} seeds, {:.2} simulated hours, {} faults, {answered} answered requests, {unanswered} unanswered, \
             {checked} checked operations, {violations} violations",
            seconds / 3600.0,
            faults.values().sum::<usize>()
        )
    }
}
