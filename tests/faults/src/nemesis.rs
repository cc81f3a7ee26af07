//! Carries out the schedule. Each fault undoes itself, so the cluster is healed when the last one returns.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use lockstep_client::{Code, Error};
use parking_lot::Mutex;
use rand::prelude::*;
use serde::Serialize;
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};

use crate::cluster::proxy::{Flow, Passage};
use crate::cluster::{Action, Cluster, Node, eventually};
use crate::history::{Micros, Recorder, is_outage};
use crate::schedule::{Kind, Planned};
use crate::workload::{self, documents};

const CHORE_PATIENCE: Duration = Duration::from_secs(1);

/// A fault that took place.
#[derive(Serialize)]
pub struct Fault {
    pub kind: Kind,
    pub start: Micros,
    pub end: Micros,
    pub detail: String,
}

pub struct Nemesis<'a> {
    pub cluster: &'a Cluster,
    pub recorder: &'a Recorder,
    pub faults: &'a Mutex<Vec<Fault>>,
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
                self.faults.lock().push(Fault { kind: planned.kind, start, end: self.recorder.now(), detail });
            }
        }
        Ok(())
    }

    /// Says what was done; `None` if other faults kept it from happening.
    async fn inject(&self, &Planned { kind, lasts, draw, .. }: &Planned) -> Result<Option<String>> {
        let (mut rng, mut members) = (StdRng::seed_from_u64(draw), self.cluster.members());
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
                type IsCut = fn(Flow, usize) -> bool;
                let ways: [(_, IsCut); _] = [
                    ("is not heard", |flow, node| flow.from == node),
                    ("hears nothing", |flow, node| flow.to == node),
                    ("cannot call", |flow, node| flow.dialler == node),
                    ("cannot be called", |flow, node| flow.touches(node) && flow.dialler != node),
                ];
                let (how, is_cut) = ways[rng.random_range(0..ways.len())];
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
                // From seconds, past the ten minutes that request ids last, to years.
                let seconds = [3, 900, 86_400, 400_000_000][rng.random_range(0..4)] * if rng.random() { 1 } else { -1 };
                self.cluster.processes()?.offset_clock(node, seconds)?;
                format!("{name} to {seconds:+} s")
            }
            Kind::Flush | Kind::Compact => return self.rewrite(kind, victim).await,
            Kind::Index => {
                let (detail, change) = documents::index_change(&mut rng);
                let changed = chore(victim.client.alter_table(documents::TABLE, change)).await?;
                return Ok(changed.then_some(detail));
            }
            Kind::Join => self.join(victim).await?,
            Kind::Remove => self.remove(victim, &members[1..], rng.random()).await?,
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

    async fn rewrite(&self, kind: Kind, node: &Node) -> Result<Option<String>> {
        let name = node.name();
        let rewrite = |table| {
            let name = Some(name.as_str());
            chore(async move {
                if kind == Kind::Flush {
                    node.client.flush(table, name).await
                } else {
                    node.client.compact(table, name).await
                }
            })
        };
        let done = try_join_all(workload::TABLES.map(rewrite)).await?;
        Ok(done.contains(&true).then_some(name))
    }

    /// Other faults may hold a change of members up for as long as they last, so its time runs from their end.
    async fn in_the_end<F: Future<Output = Result<()>>>(&self, what: &str, attempt: impl Fn() -> F) -> Result<()> {
        loop {
            let is_calm = self.enough.initialized();
            let outcome = eventually(what, &attempt).await;
            if outcome.is_ok() || is_calm {
                return outcome;
            }
        }
    }

    async fn join(&self, through: &Node) -> Result<String> {
        let name = self.cluster.join(through)?.name();
        self.in_the_end(&format!("{name} is admitted"), || async {
            let status = through.client.cluster_status().await?;
            ensure!(status.nodes.iter().any(|node| node.name == name), "it is no member");
            Ok(())
        })
        .await?;
        Ok(name)
    }

    async fn remove(&self, node: &Node, others: &[Node], dead: bool) -> Result<String> {
        let name = node.name();
        self.cluster.processes()?.retire(node.number);
        if dead {
            self.cluster.act(Action::Kill, &[node.number]).await?;
            self.cluster.forget(node);
        }
        let remove = || async {
            // Unlike a node's status, this answer never comes from a catalog that is behind.
            match others[0].client.remove_node(&name).await {
                Err(error) if workload::names_no_member(&error) => Ok(()),
                Err(error) => Err(error.into()),
                Ok(()) => anyhow::bail!("it is still a member"),
            }
        };
        self.in_the_end(&format!("{name} is removed"), remove).await?;
        self.cluster.forget(node);
        Ok(format!("{name}, {}", if dead { "dead" } else { "alive" }))
    }
}

/// Whether an operator's request was carried out. It may name a node or an index that is not there just now.
async fn chore(request: impl Future<Output = Result<(), Error>>) -> Result<bool> {
    match timeout(CHORE_PATIENCE, request).await {
        Ok(Ok(())) => Ok(true),
        Ok(Err(error)) if !is_outage(&error) && error.code != Code::NotFound && !workload::names_no_member(&error) => {
            Err(anyhow::anyhow!("an operator's request failed with {}: {error}", error.code.name()))
        }
        _ => Ok(false),
    }
}
