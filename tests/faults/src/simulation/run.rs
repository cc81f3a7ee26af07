//! One seed, from empty disks to a verdict.

use std::cell::RefCell;
use std::time::Duration;
use std::{fmt, io};

use anyhow::Result;
use futures::future::{LocalBoxFuture, try_join_all};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use lockstep_node::Bootstrap;
use rand::prelude::*;
use serde::{Deserialize, Serialize};
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};
use tracing_subscriber::filter::Targets;
use xxhash_rust::xxh3::xxh3_64;

use super::monitor;
use super::nemesis::Nemesis;
use super::network::address_of;
use super::plan::{Plan, WorkloadKind};
use super::world::{World, paused_runtime};
use crate::history::{Fault, PATIENCE_IN_CALM, PATIENCE_UNDER_FAULTS, Recorder};
use crate::members::Members;
use crate::verdict::{Check, Findings, Verdict};
use crate::workload::backups::Backups;
use crate::workload::documents::Documents;
use crate::workload::ledger::Ledger;
use crate::workload::names::Names;
use crate::workload::registers::Registers;
use crate::workload::sequences::Sequences;
use crate::workload::stock::Stock;
use crate::workload::{self, Session, Shape, Workload};

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub verdict: Verdict,
    /// Of virtual time.
    pub seconds: f64,
    /// Of every packet, fault, request and reply, with their times.
    pub hash: u64,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = self.verdict.to_string();
        let (first, violations) = verdict.split_at(verdict.find('\n').unwrap_or(verdict.len()));
        write!(f, "{first}, {:.1} s, history {:016x}{violations}", self.seconds, self.hash)
    }
}

/// A [`Workload`] of any type.
trait AnyWorkload {
    fn table(&self) -> &'static str;
    fn prepare<'a>(&'a self, session: Session<'a>) -> LocalBoxFuture<'a, Result<()>>;
    fn work<'a>(&'a self, session: Session<'a>, slowness: u32, done: &'a SetOnce<()>) -> LocalBoxFuture<'a, ()>;
    fn conclude<'a>(&'a self, session: Session<'a>) -> LocalBoxFuture<'a, Result<()>>;
    fn check(&self, findings: &mut Findings);
    fn write_record(&self, out: &mut dyn io::Write) -> serde_json::Result<()>;
}

impl<W: Workload> AnyWorkload for W {
    fn table(&self) -> &'static str {
        W::TABLE
    }

    fn prepare<'a>(&'a self, mut session: Session<'a>) -> LocalBoxFuture<'a, Result<()>> {
        async move { Workload::prepare(self, &mut session).await }.boxed_local()
    }

    fn work<'a>(&'a self, session: Session<'a>, slowness: u32, done: &'a SetOnce<()>) -> LocalBoxFuture<'a, ()> {
        let pause = if W::HAS_OPERATOR && session.place == 0 { OPERATOR_PAUSE } else { W::PAUSE * slowness };
        Workload::work(self, session, pause, done).boxed_local()
    }

    fn conclude<'a>(&'a self, mut session: Session<'a>) -> LocalBoxFuture<'a, Result<()>> {
        async move { Workload::conclude(self, &mut session).await }.boxed_local()
    }

    fn check(&self, findings: &mut Findings) {
        Workload::check(self, findings);
    }

    fn write_record(&self, out: &mut dyn io::Write) -> serde_json::Result<()> {
        serde_json::to_writer(out, self)
    }
}

/// Between two steps of the client that switches aliases, or makes backups.
const OPERATOR_PAUSE: Duration = Duration::from_millis(600);

struct Run<'a> {
    plan: &'a Plan,
    world: World<'a>,
    members: Members,
    recorder: Recorder,
    workloads: Vec<(Box<dyn AnyWorkload>, Shape)>,
    faults: RefCell<Vec<Fault>>,
}

/// An error is the harness's own. What goes wrong in the cluster is in the verdict.
pub fn run(seed: u64, log: Option<Targets>) -> Result<Outcome> {
    let _watching = monitor::watch(log);
    let mut rng = StdRng::seed_from_u64(seed);
    let plan = Plan::draw(&mut rng);
    tracing::info!("{plan:?}");
    let driver = paused_runtime(rng.random())?;
    let run = Run {
        plan: &plan,
        world: World::new(&plan, rng.random()),
        members: Members::default(),
        recorder: driver.block_on(async { Recorder::new() }),
        workloads: plan.workloads.iter().map(|&(kind, shape)| (new_workload(kind, &plan), shape)).collect(),
        faults: RefCell::default(),
    };

    let mut findings = Findings::default();
    // In a set of its own, the scenario is polled only when it has been woken, and not at every tick.
    let mut scenario = FuturesUnordered::from_iter([run.exercise(rng)]);
    let is_complete = loop {
        if let Ok(Some(recovered)) = driver.block_on(async { timeout(plan.tick, scenario.next()).await }) {
            let error = recovered.err().map(|error| format!("{error:#}"));
            error.into_iter().for_each(|error| findings.violation(Check::Recovery, error));
            break findings.violations.is_empty();
        }
        if let Err(alarm) = run.world.step(plan.tick) {
            findings.violation(Check::NoCrash, alarm);
            break false;
        }
    };
    drop(scenario);
    run.judge(seed, findings, is_complete)
}

fn new_workload(kind: WorkloadKind, plan: &Plan) -> Box<dyn AnyWorkload> {
    match kind {
        WorkloadKind::Registers => Box::<Registers>::default(),
        WorkloadKind::Ledger => Box::<Ledger>::default(),
        WorkloadKind::Documents => Box::new(Documents::with_drift(plan.drift)),
        WorkloadKind::Sequences => Box::<Sequences>::default(),
        WorkloadKind::Stock => Box::<Stock>::default(),
        WorkloadKind::Names => Box::<Names>::default(),
        WorkloadKind::Backups => Box::<Backups>::default(),
    }
}

impl Run<'_> {
    async fn exercise(&self, mut rng: StdRng) -> Result<()> {
        let Self { plan, world, members, recorder, workloads, faults } = self;
        let peers: Vec<_> = (1..=plan.founders).map(address_of).collect();
        for _ in &peers {
            members.add(world.add(Bootstrap::Peers(peers.clone()))?);
        }
        members.settle().await?;
        let mut seeds = StdRng::from_rng(&mut rng);
        let mut session = |shape, place| Session { members, recorder, shape, place, rng: StdRng::from_rng(&mut seeds) };
        try_join_all(workloads.iter().map(|(workload, shape)| workload.prepare(session(*shape, 0)))).await?;

        recorder.set_patience(PATIENCE_UNDER_FAULTS);
        let (calm, healed) = (SetOnce::new(), SetOnce::new());
        let mut clients = FuturesUnordered::new();
        for (workload, shape) in workloads {
            // One for each founder, so that whichever node is out of date gets asked.
            clients
                .extend((0..plan.founders).map(|place| workload.work(session(*shape, place), plan.slowness, &healed)));
        }
        let tables = workloads.iter().map(|(workload, _)| workload.table());
        let tables = tables.filter(|&table| table != workload::names::ALIAS).collect();
        let nemesis =
            Nemesis { plan, world, members, recorder, tables, faults, calm: &calm, state: Default::default() };
        let inject = async {
            let span = async { Ok(sleep(plan.span).then(|()| async { calm.set(()) }).await?) };
            tokio::try_join!(nemesis.run(&mut rng), span)?;
            anyhow::Ok(healed.set(())?)
        };
        tokio::try_join!(inject, clients.collect::<()>().map(Ok))?;

        tracing::info!("all faults are over");
        recorder.set_patience(PATIENCE_IN_CALM);
        members.settle().await?;
        try_join_all(workloads.iter().map(|(workload, shape)| workload.conclude(session(*shape, 1)))).await?;
        members.verify().await
    }

    fn judge(self, seed: u64, mut findings: Findings, is_complete: bool) -> Result<Outcome> {
        let (calls, faults, surroundings) = (self.recorder.take_calls(), self.faults.take(), &self.world.surroundings);
        workload::check_errors(&calls, &mut findings);
        let mut history = serde_json::to_vec(&(surroundings.network.hash(), &faults, &calls))?;
        for (workload, _) in &self.workloads {
            // A run that was cut short lacks the writes that were under way, so a read of one would look wrong.
            if is_complete {
                workload.check(&mut findings);
            }
            workload.write_record(&mut history)?;
        }
        let seconds = surroundings.clock.now() as f64 / 1e6;
        Ok(Outcome { verdict: Verdict::new(seed, &faults, &calls, findings), seconds, hash: xxh3_64(&history) })
    }
}
