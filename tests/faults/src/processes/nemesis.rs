//! Carries out the schedule. Each fault undoes itself, so the cluster is healed when the last one returns.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use parking_lot::Mutex;
use rand::prelude::*;
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};

use super::cluster::{Action, Cluster};
use super::schedule::{Kind, Planned};
use crate::flow::{self, Flow, Passage};
use crate::history::{Fault, Recorder};
use crate::members::Node;
use crate::operator::{self, SAFE_COPIES, chore, in_the_end};
use crate::workload::{self, documents};

const MOST_NODES: usize = 5;

pub struct Nemesis<'a> {
    pub cluster: &'a Cluster,
    pub recorder: &'a Recorder,
    pub faults: &'a Mutex<Vec<Fault>>,
    /// The fewest replicas that a table is given. With too few, no node may be lost for good.
    pub fewest_replicas: u32,
    /// No fault starts once this is set.
    pub enough: &'a SetOnce<()>,
}

impl Nemesis<'_> {
    pub async fn run(&self, lanes: Vec<Vec<Planned>>) -> Result<()> {
        try_join_all(lanes.into_iter().map(|lane| self.run_lane(lane))).await.map(drop)
    }

    async fn run_lane(&self, lane: Vec<Planned>) -> Result<()> {
        for planned in lane {
            if timeout(planned.rest, self.enough.wait()).await.is_ok() {
                break;
            }
            let start = self.recorder.now();
            if let Some(detail) = self.inject(&planned).await? {
                self.faults.lock().push(Fault { kind: planned.kind.name(), start, end: self.recorder.now(), detail });
            }
        }
        Ok(())
    }

    /// Says what was done; `None` if other faults kept it from happening.
    async fn inject(&self, &Planned { kind, lasts, draw, .. }: &Planned) -> Result<Option<String>> {
        let (mut rng, mut members) = (StdRng::seed_from_u64(draw), self.cluster.members.all());
        members.shuffle(&mut rng);
        let (victim, other) = (&members[0], &members[1]);
        let (name, node, neighbour) = (victim.name(), victim.number, other.number);
        let everyone: Vec<usize> = members.iter().map(|member| member.number).collect();
        Ok(Some(match kind {
            Kind::Kill => self.hold(Action::Kill, Action::Start, &[node], lasts).await.map(|()| name)?,
            Kind::KillAll => self.hold(Action::Kill, Action::Start, &everyone, lasts).await.map(|()| "all".into())?,
            Kind::Restart => self.hold(Action::Terminate, Action::Start, &[node], lasts).await.map(|()| name)?,
            Kind::Pause => self.hold(Action::Pause, Action::Resume, &[node], lasts).await.map(|()| name)?,
            Kind::Partition => self.hold(Action::Isolate, Action::Reconnect, &[node], lasts).await.map(|()| name)?,
            Kind::OneWay => {
                let (how, is_cut) = flow::one_way(&mut rng);
                self.impair(Passage::Cut, move |flow| is_cut(flow, node), lasts).await?;
                format!("{name} {how}")
            }
            Kind::Bridge => {
                self.impair(Passage::Cut, move |flow| flow.touches(node) && !flow.touches(neighbour), lasts).await?;
                format!("{name} reaches only n{neighbour}")
            }
            Kind::Delay => {
                let delay = Duration::from_millis(rng.random_range(5..200));
                self.impair(Passage::Delayed(delay), move |flow| flow.touches(node), lasts).await?;
                format!("{name} by {delay:?}")
            }
            Kind::Drop => {
                let times = rng.random_range(2..10);
                for _ in 0..times {
                    self.cluster.processes()?.proxy.drop_connections(node);
                    sleep(lasts / times).await;
                }
                format!("{name}, {times} times")
            }
            Kind::ClockJump => {
                let seconds = operator::clock_offset(&mut rng);
                self.cluster.processes()?.offset_clock(node, seconds)?;
                format!("{name} to {seconds:+} s")
            }
            Kind::Flush | Kind::Compact => {
                return Ok(operator::flush(victim, &workload::TABLES, kind == Kind::Compact).await?.then_some(name));
            }
            Kind::Index => {
                let (detail, change) = documents::index_change(&mut rng);
                let changed = chore(victim.client.alter_table(documents::TABLE, change)).await?;
                return Ok(changed.then_some(detail));
            }
            Kind::Replicas => {
                let table = workload::TABLES[rng.random_range(0..workload::TABLES.len())];
                let replicas = rng.random_range(self.fewest_replicas..=members.len() as u32);
                let changed = operator::set_replicas(victim, table, replicas).await?;
                return Ok(changed.then(|| format!("{table} to {replicas}")));
            }
            Kind::Split => {
                let table = workload::TABLES[rng.random_range(0..workload::TABLES.len())];
                let split = operator::split(victim, table, &self.faults.lock(), &mut rng);
                return split.await;
            }
            Kind::Join if members.len() >= MOST_NODES => return Ok(None),
            Kind::Join => self.join(victim).await?,
            Kind::Remove => self.remove(victim, other, rng.random() && self.fewest_replicas >= SAFE_COPIES).await?,
        }))
    }

    async fn hold(&self, begin: Action, end: Action, nodes: &[usize], lasts: Duration) -> Result<()> {
        self.cluster.act(begin, nodes).await?;
        sleep(lasts).await;
        self.cluster.act(end, nodes).await
    }

    async fn impair(
        &self,
        passage: Passage,
        affects: impl Fn(Flow) -> bool + Send + Sync + 'static,
        lasts: Duration,
    ) -> Result<()> {
        let proxy = &self.cluster.processes()?.proxy;
        proxy.impair(passage, affects);
        sleep(lasts).await;
        proxy.heal();
        Ok(())
    }

    async fn join(&self, through: &Node) -> Result<String> {
        let name = self.cluster.join(through)?.name();
        in_the_end(self.enough, &format!("{name} is admitted"), || async {
            let status = through.client.cluster_status().await?;
            ensure!(status.nodes.iter().any(|node| node.name == name), "it is no member");
            Ok(())
        })
        .await?;
        Ok(name)
    }

    async fn remove(&self, node: &Node, through: &Node, dead: bool) -> Result<String> {
        let name = node.name();
        self.cluster.processes()?.retire(node.number, dead);
        if dead {
            self.cluster.act(Action::Kill, &[node.number]).await?;
            self.cluster.members.forget(node);
        }
        in_the_end(self.enough, &format!("{name} is removed"), || operator::remove(through, &name)).await?;
        self.cluster.members.forget(node);
        Ok(format!("{name}, {}", if dead { "dead" } else { "alive" }))
    }
}
