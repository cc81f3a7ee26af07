//! One seed, from an empty directory to a verdict.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::join_all;
use parking_lot::Mutex;
use rand::prelude::*;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep};

use super::cluster::Cluster;
use super::nemesis::Nemesis;
use super::schedule::Kind;
use super::{Options, report, schedule};
use crate::history::{Call, Fault, Micros, PATIENCE_IN_CALM, PATIENCE_UNDER_FAULTS, Recorder};
use crate::operator::SAFE_COPIES;
use crate::verdict::{Check, Findings, Verdict};
use crate::workload::documents::Documents;
use crate::workload::ledger::Ledger;
use crate::workload::registers::Registers;
use crate::workload::stock::Stock;
use crate::workload::{self, Session, Shape, Workload};

/// The most time under faults. A repeated request is recognised for only ten minutes.
pub const LONGEST: Duration = Duration::from_secs(300);

struct Run<'a> {
    options: &'a Options,
    seed: u64,
    cluster: &'a Cluster,
    recorder: &'a Recorder,
    workloads: &'a Workloads,
    faults: &'a Mutex<Vec<Fault>>,
    /// When the last fault ended.
    healed: Mutex<Option<Micros>>,
}

#[derive(Default, serde::Serialize)]
struct Workloads {
    registers: Registers,
    ledger: Ledger,
    documents: Documents,
    stock: Stock,
}

/// An error is the harness's own. What goes wrong in the cluster is in the verdict.
pub async fn run(options: Arc<Options>, seed: u64) -> Result<Verdict> {
    let dir = options.out.join(format!("seed-{seed}"));
    remove_if_present(&dir)?;
    fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    let cluster = Cluster::start(&options, seed, &dir).await?;
    let (recorder, workloads, faults) = (Recorder::new(), Workloads::default(), Mutex::default());

    let mut findings = Findings::default();
    let healed = Mutex::default();
    let run = Run {
        options: &options,
        seed,
        cluster: &cluster,
        recorder: &recorder,
        workloads: &workloads,
        faults: &faults,
        healed,
    };
    if let Err(error) = run.exercise().await {
        findings.violation(Check::Recovery, format!("{error:#}"));
    }
    let healed = run.healed.into_inner().unwrap_or_else(|| recorder.now());
    for crash in cluster.stop().await? {
        findings.violation(Check::NoCrash, crash);
    }

    let (calls, faults) = (recorder.take_calls(), faults.into_inner());
    tokio::task::spawn_blocking(move || {
        drop(cluster);
        workloads.registers.check(&mut findings);
        workloads.ledger.check(&mut findings);
        workloads.documents.check(&mut findings);
        workloads.stock.check(&mut findings);
        check_calls(&calls, healed, options.requests, &mut findings);

        let verdict = Verdict::new(seed, &faults, &calls, findings);
        fs::write(dir.join("report.html"), report::seed_page(&verdict, &faults, &calls, healed))?;
        if verdict.passed() && !options.keep {
            remove_if_present(&dir.join("data"))?;
        } else {
            let history = serde_json::json!({"faults": faults, "workloads": workloads});
            serde_json::to_writer(BufWriter::new(File::create(dir.join("history.json"))?), &history)?;
        }
        Ok(verdict)
    })
    .await?
}

impl Run<'_> {
    async fn exercise(&self) -> Result<()> {
        let Workloads { registers, ledger, documents, stock } = self.workloads;
        self.cluster.members.settle().await?;
        let mut session = self.session(0, self.seed);
        registers.prepare(&mut session).await?;
        ledger.prepare(&mut session).await?;
        documents.prepare(&mut session).await?;
        stock.prepare(&mut session).await?;

        self.recorder.set_patience(PATIENCE_UNDER_FAULTS);
        let done = SetOnce::new();
        let (injected, ..) = tokio::join!(
            async { (self.inject_faults().await, done.set(())).0 },
            self.clients(registers, 8, &done),
            self.clients(ledger, 4, &done),
            self.clients(documents, 5, &done),
            self.clients(stock, 3, &done),
        );
        injected?;

        self.recorder.set_patience(PATIENCE_IN_CALM);
        self.cluster.members.settle().await?;
        let mut sessions = [1, 2, 3, 4].map(|place| self.session(place, self.seed + place as u64));
        let [first, second, third, fourth] = &mut sessions;
        tokio::try_join!(
            registers.conclude(first),
            ledger.conclude(second),
            documents.conclude(third),
            stock.conclude(fourth)
        )?;
        self.cluster.members.verify().await
    }

    async fn inject_faults(&self) -> Result<()> {
        let (began, enough) = (Instant::now(), SetOnce::new());
        let wait_for_enough = async {
            sleep(Duration::from_secs(self.options.seconds)).await;
            while self.recorder.successes() < self.options.requests && began.elapsed() < LONGEST {
                sleep(Duration::from_millis(100)).await;
            }
            Ok(enough.set(())?)
        };
        let shrinks = self.options.faults.contains(&Kind::Replicas) && self.seed.is_multiple_of(2);
        let fewest_replicas = if shrinks { 1 } else { SAFE_COPIES };
        let Self { cluster, recorder, faults, .. } = *self;
        let nemesis = Nemesis { cluster, recorder, faults, fewest_replicas, enough: &enough };
        let mut schedule = schedule::plan(self.seed, &self.options.faults, LONGEST);
        if self.options.compose.is_some() {
            // Docker takes a second or so for each step, which would leave no time between faults.
            schedule.iter_mut().flatten().for_each(|fault| fault.rest *= 3);
        }
        let injected = tokio::try_join!(nemesis.run(schedule), wait_for_enough).map(drop);
        *self.healed.lock() = Some(self.recorder.now());
        injected
    }

    fn session(&self, place: usize, seed: u64) -> Session<'_> {
        let rng = StdRng::seed_from_u64(seed);
        Session { members: &self.cluster.members, recorder: self.recorder, shape: Shape::default(), place, rng }
    }

    async fn clients<W: Workload>(&self, workload: &W, count: usize, done: &SetOnce<()>) {
        let salt = W::TABLE.bytes().map(u64::from).sum::<u64>() << 8;
        let session = |place| self.session(place, self.seed << 24 ^ salt ^ place as u64);
        join_all((0..count).map(|place| workload.work(session(place), W::PAUSE, done))).await;
    }
}

fn check_calls(calls: &[Call], healed: Micros, least_requests: usize, findings: &mut Findings) {
    workload::check_errors(calls, findings);
    let succeeded = || calls.iter().filter(|call| call.succeeded() && call.end < healed);
    if succeeded().count() < least_requests {
        let count = succeeded().count();
        findings.violation(Check::Conclusive, format!("{count} requests succeeded under faults, not {least_requests}"));
    }
    for table in workload::TABLES {
        let count = succeeded().filter(|call| call.workload == table).count();
        if count < least_requests / 50 {
            findings.violation(Check::Conclusive, format!("only {count} requests on {table} succeeded under faults"));
        }
    }
}

fn remove_if_present(dir: &Path) -> Result<()> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error).context(dir.display().to_string()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use lockstep_client::Error;

    use super::*;

    fn failed(calls: &[Call], healed: Micros) -> Vec<Check> {
        let mut findings = Findings::default();
        check_calls(calls, healed, 60, &mut findings);
        findings.failed()
    }

    #[test]
    fn a_run_needs_successes_of_every_workload_under_faults_and_no_internal_error() {
        let of = |workload| vec![Call { workload, end: 5, ..Call::default() }; 30];
        let mut calls = workload::TABLES.map(of).concat();
        assert_eq!(failed(&calls, 10), []);
        assert_eq!(failed(&calls, 5), [Check::Conclusive]);
        assert_eq!(failed(&calls[..60], 10), [Check::Conclusive]);
        calls[0].error = Some(Error::unavailable("no leader"));
        assert_eq!(failed(&calls, 10), []);
        calls[0].error = Some(Error::internal("a bug"));
        assert_eq!(failed(&calls, 10), [Check::ExpectedErrors]);
    }
}
