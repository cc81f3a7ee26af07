//! Injects a seed's faults, and makes its operator's changes. Each fault undoes itself, so the cluster is healed when
//! the last one returns.
//!
//! Invariant: a disk is lost for good only while every group has three voters or more, and none on an earlier lost one.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use futures::stream::FuturesUnordered;
use lockstep_client::{ColumnSpec, ColumnType, TableChange};
use lockstep_node::Bootstrap;
use rand::prelude::*;
use tokio::sync::{Mutex, SetOnce};
use tokio::time::{Instant, timeout};

use super::network::address_of;
use super::plan::{Kind, Lane, Plan};
use super::world::World;
use crate::flow::{self, Passage};
use crate::history::{Fault, Recorder};
use crate::members::{Members, Node};
use crate::operator::{self, SAFE_COPIES, chore, in_the_end};
use crate::workload::{documents, registers};

const MOST_NODES: usize = 7;
const MOST_REPLICAS: usize = 5;
const STOP_PATIENCE: Duration = Duration::from_secs(60);

pub struct Nemesis<'a> {
    pub plan: &'a Plan,
    pub world: &'a World<'a>,
    pub members: &'a Members,
    pub recorder: &'a Recorder,
    pub tables: Vec<&'static str>,
    pub faults: &'a RefCell<Vec<Fault>>,
    /// No fault starts once this is set, and those under way end.
    pub calm: &'a SetOnce<()>,
    pub state: State,
}

#[derive(Default)]
pub struct State {
    /// The nodes that a fault has taken out. No other such fault may choose them.
    afflicted: RefCell<BTreeSet<usize>>,
    /// Held through a join, a removal or a replacement.
    changing_members: Mutex<()>,
    /// Groups may still count on a disk that was replaced.
    is_rebuilding: Cell<bool>,
}

/// A node that one fault has to itself.
struct Victim<'a> {
    node: Node,
    state: &'a State,
}

impl Drop for Victim<'_> {
    fn drop(&mut self) {
        self.state.afflicted.borrow_mut().remove(&self.node.number);
    }
}

/// Any length up to twice the mean.
fn around(mean: Duration, rng: &mut StdRng) -> Duration {
    Duration::from_millis(rng.random_range(0..=2 * mean.as_millis() as u64))
}

impl Nemesis<'_> {
    pub async fn run(&self, rng: &mut StdRng) -> Result<()> {
        let lanes = self.plan.lanes.iter().map(|lane| self.run_lane(lane, StdRng::from_rng(rng)));
        lanes.collect::<FuturesUnordered<_>>().try_collect().await
    }

    async fn run_lane(&self, &Lane { kind, rest, lasts }: &Lane, mut rng: StdRng) -> Result<()> {
        while timeout(around(rest, &mut rng), self.calm.wait()).await.is_err() {
            let (start, lasts) = (self.recorder.now(), around(lasts, &mut rng));
            let detail = match kind {
                Kind::Crash | Kind::Restart | Kind::Pause | Kind::Partition | Kind::OneWay | Kind::Bridge => {
                    let Some(victim) = self.choose_victim(&mut rng) else { continue };
                    tracing::info!("{} of {} begins", kind.name(), victim.node.name());
                    Some(self.take_out(kind, &victim.node, lasts, &mut rng).await?)
                }
                Kind::CrashAll => self.crash_all(lasts).await?,
                Kind::Delay | Kind::Drop | Kind::Drift | Kind::ClockJump => {
                    Some(self.disturb(kind, lasts, &mut rng).await)
                }
                Kind::Flush | Kind::Compact | Kind::Index | Kind::Column | Kind::Replicas | Kind::Split => {
                    self.change_table(kind, &mut rng).await?
                }
                Kind::Join | Kind::Remove | Kind::Replace => self.change_members(kind, lasts, &mut rng).await?,
            };
            if let Some(detail) = detail {
                tracing::info!("{} since {:.3} is over: {detail}", kind.name(), start as f64 / 1e6);
                self.faults.borrow_mut().push(Fault {
                    kind: kind.name().into(),
                    start,
                    end: self.recorder.now(),
                    detail,
                });
            }
        }
        Ok(())
    }

    async fn wait(&self, lasts: Duration) {
        timeout(lasts, self.calm.wait()).await.ok();
    }

    fn unafflicted(&self) -> Vec<Node> {
        let afflicted = self.state.afflicted.borrow();
        self.members.all().into_iter().filter(|node| !afflicted.contains(&node.number)).collect()
    }

    fn claim(&self, node: Node) -> Victim<'_> {
        self.state.afflicted.borrow_mut().insert(node.number);
        Victim { node, state: &self.state }
    }

    fn choose_victim(&self, rng: &mut StdRng) -> Option<Victim<'_>> {
        let (free, members) = (self.unafflicted(), self.members.all().len());
        let spared = if self.plan.spares_a_majority { members / 2 + 1 } else { 0 };
        free.choose(rng).filter(|_| free.len() > spared).map(|node| self.claim(node.clone()))
    }

    /// A node for the operator to call: one that works, if there is one, and never `except`.
    fn contact(&self, except: Option<&Node>, rng: &mut StdRng) -> Node {
        let mut members = self.members.all();
        members.shuffle(rng);
        let is_out = |node: &Node| self.state.afflicted.borrow().contains(&node.number);
        members.sort_by_key(|node| (except.is_some_and(|except| except.number == node.number), is_out(node)));
        members.swap_remove(0)
    }

    async fn take_out(&self, kind: Kind, victim: &Node, lasts: Duration, rng: &mut StdRng) -> Result<String> {
        let (name, node, network) = (victim.name(), victim.number, &self.world.surroundings.network);
        let machine = self.world.machine(node);
        match kind {
            Kind::Crash | Kind::Restart => {
                if kind == Kind::Restart {
                    machine.ask_to_stop();
                    timeout(STOP_PATIENCE, machine.ended()).await.with_context(|| format!("{name} does not stop"))?;
                } else {
                    self.crash(victim, rng).await;
                }
                self.wait(lasts).await;
                machine.start()?;
            }
            Kind::Pause => {
                let began = Instant::now();
                machine.pause();
                self.wait(lasts).await;
                machine.resume(if rng.random_ratio(2, 3) { began.elapsed() } else { Duration::ZERO });
            }
            Kind::Partition => {
                let companion = rng.random_ratio(1, 3).then(|| self.choose_victim(rng)).flatten();
                let side = [node, companion.as_ref().map_or(node, |it| it.node.number)];
                let is_cut = move |flow: flow::Flow| side.contains(&flow.from) != side.contains(&flow.to);
                network.impair(Passage::Cut, is_cut, self.wait(lasts)).await;
                return Ok(format!("{name} with n{}", side[1]));
            }
            Kind::OneWay => {
                let (how, is_cut) = flow::one_way(rng);
                network.impair(Passage::Cut, move |flow| is_cut(flow, node), self.wait(lasts)).await;
                return Ok(format!("{name} {how}"));
            }
            _ => {
                let other = self.contact(Some(victim), rng).number;
                network
                    .impair(Passage::Cut, move |flow| flow.touches(node) && !flow.touches(other), self.wait(lasts))
                    .await;
                return Ok(format!("{name} reaches only n{other}"));
            }
        }
        Ok(name)
    }

    /// Cuts the power at once, or a few steps into the node's next work on its files.
    async fn crash(&self, victim: &Node, rng: &mut StdRng) {
        let machine = self.world.machine(victim.number);
        if rng.random() {
            machine.crash_after(rng.random_range(0..30));
            let (table, compact) = (self.tables.choose(rng).filter(|_| rng.random()), rng.random());
            let provoke = async {
                if let Some(table) = table {
                    victim.client.flush(table, &victim.name(), compact).await.ok();
                }
                machine.ended().await;
            };
            timeout(Duration::from_secs(1), provoke).await.ok();
        }
        machine.crash();
    }

    async fn crash_all(&self, lasts: Duration) -> Result<Option<String>> {
        let victims: Vec<_> = self.unafflicted().into_iter().map(|node| self.claim(node)).collect();
        let machines = || victims.iter().map(|victim| self.world.machine(victim.node.number));
        machines().for_each(|machine| machine.crash());
        self.wait(lasts).await;
        machines().try_for_each(|machine| machine.start())?;
        Ok((!victims.is_empty()).then(|| format!("{} nodes", victims.len())))
    }

    /// The faults that a node should ride out, which may therefore come on top of any other.
    async fn disturb(&self, kind: Kind, lasts: Duration, rng: &mut StdRng) -> String {
        let node = self.members.at(rng.random::<u16>().into()).number;
        let (machine, network) = (self.world.machine(node), &self.world.surroundings.network);
        match kind {
            Kind::Delay => {
                let delay = Duration::from_millis(rng.random_range(5..400));
                network.impair(Passage::Delayed(delay), move |flow| flow.touches(node), self.wait(lasts)).await;
                format!("n{node} by {delay:?}")
            }
            Kind::Drop => {
                let times = rng.random_range(1..6);
                for _ in 0..times {
                    network.drop_connections(node);
                    self.wait(lasts / times).await;
                }
                format!("n{node}, {times} times")
            }
            Kind::Drift => {
                let factor = 1.0 + rng.random_range(0.0..=self.plan.drift);
                let rate = if rng.random() { factor } else { 1.0 / factor };
                machine.set_rate(rate);
                self.wait(2 * lasts).await;
                machine.set_rate(1.0);
                format!("n{node} at {rate:.2} times the pace")
            }
            _ => {
                let seconds = operator::clock_offset(rng);
                machine.offset_clock(seconds);
                format!("n{node} to {seconds:+} s")
            }
        }
    }

    async fn change_table(&self, kind: Kind, rng: &mut StdRng) -> Result<Option<String>> {
        let (node, Some(&table)) = (self.contact(None, rng), self.tables.choose(rng)) else { return Ok(None) };
        let (table, detail, change) = match kind {
            Kind::Flush | Kind::Compact => {
                let on = if rng.random() { self.unafflicted() } else { vec![node] };
                let tables = [table];
                let flushes = on.iter().map(|node| operator::flush(node, &tables, kind == Kind::Compact));
                let done = futures::future::try_join_all(flushes).await?.contains(&true);
                return Ok(done.then(|| format!("{table} on {:?}", on.iter().map(Node::name).collect::<Vec<_>>())));
            }
            Kind::Replicas => {
                let most = self.members.all().len().min(MOST_REPLICAS) as u32;
                let fewest = self.plan.fewest_replicas;
                // The extremes move the most replicas.
                let replicas = [fewest, most, rng.random_range(fewest..=most)][rng.random_range(0..3)];
                tracing::info!("{table} is to have {replicas} replicas");
                return Ok(operator::set_replicas(&node, table, replicas)
                    .await?
                    .then(|| format!("{table} to {replicas}")));
            }
            Kind::Split => {
                let split = operator::split(&node, table, &self.faults.borrow(), rng);
                return split.await;
            }
            Kind::Index if self.tables.contains(&documents::TABLE) => {
                let (detail, change) = documents::index_change(rng);
                (documents::TABLE, detail, change)
            }
            // The registers are read with all their columns.
            Kind::Column if table != registers::TABLE => match rng.random() {
                true => (
                    table,
                    "add".into(),
                    TableChange::AddColumn(ColumnSpec { name: "spare".into(), ty: ColumnType::Int64 }),
                ),
                false => (table, "drop".into(), TableChange::DropColumn("spare".into())),
            },
            _ => return Ok(None),
        };
        Ok(chore(node.client.alter_table(table, change)).await?.then(|| format!("{table}: {detail}")))
    }

    async fn change_members(&self, kind: Kind, lasts: Duration, rng: &mut StdRng) -> Result<Option<String>> {
        let Ok(_alone) = self.state.changing_members.try_lock() else { return Ok(None) };
        let (count, may_lose_a_disk) = (self.members.all().len(), self.may_lose_a_disk(rng).await);
        match kind {
            Kind::Join if count < MOST_NODES => {
                let node = self.world.add(Bootstrap::Join(address_of(self.contact(None, rng).number)))?;
                tracing::info!("{} joins", node.name());
                self.members.add(node.clone());
                self.until_admitted(&node).await.map(|()| Some(node.name()))
            }
            Kind::Remove if count > SAFE_COPIES as usize => {
                let dead = (may_lose_a_disk && rng.random()).then(|| self.choose_victim(rng)).flatten();
                let node =
                    dead.as_ref().map_or_else(|| self.members.at(rng.random::<u16>().into()), |it| it.node.clone());
                let (name, machine, state) = (node.name(), self.world.machine(node.number), ["alive", "dead"]);
                let detail = format!("{name}, {}", state[usize::from(dead.is_some())]);
                tracing::info!("removing {detail}");
                machine.retire();
                if dead.is_some() {
                    machine.crash();
                }
                let remove = || {
                    let (through, name) = (self.contact(Some(&node), rng), &name);
                    async move { operator::remove(&through, name).await }
                };
                in_the_end(self.calm, &format!("{name} is removed"), remove).await?;
                self.members.forget(&node);
                Ok(Some(detail))
            }
            Kind::Replace if may_lose_a_disk => {
                let Some(victim) = self.choose_victim(rng) else { return Ok(None) };
                let (node, machine) = (victim.node.clone(), self.world.machine(victim.node.number));
                tracing::info!("{} loses its disk", node.name());
                machine.crash();
                self.wait(lasts).await;
                machine.replace_disk(self.contact(Some(&node), rng).number);
                self.state.is_rebuilding.set(true);
                machine.start()?;
                drop(victim);
                self.until_admitted(&node).await.map(|()| Some(node.name()))
            }
            _ => Ok(None),
        }
    }

    async fn may_lose_a_disk(&self, rng: &mut StdRng) -> bool {
        if self.state.is_rebuilding.get() {
            let settled = timeout(Duration::from_secs(1), self.members.check_settled(&self.contact(None, rng))).await;
            self.state.is_rebuilding.set(!matches!(settled, Ok(Ok(()))));
        }
        self.plan.fewest_replicas >= SAFE_COPIES && !self.state.is_rebuilding.get()
    }

    /// Until then it knows only one member, which must therefore stay.
    async fn until_admitted(&self, node: &Node) -> Result<()> {
        let ask = || async { Ok(node.client.list_tables().await.map(drop)?) };
        in_the_end(self.calm, &format!("{} is admitted", node.name()), ask).await
    }
}
