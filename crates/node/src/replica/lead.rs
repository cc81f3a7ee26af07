//! What a shard's leader does beside taking writes: it brings the shard's log and its Raft group into line
//! with the catalog, moves its clock, and passes leadership to the node that should have it.
//!
//! A move goes one step a round, and each step is chosen from the group's own state, so any leader can go
//! on with it: add learners, let them catch up, change the voters, and tell the catalog.

use std::time::Duration;

use lockstep_consensus::Status;
use lockstep_model::limits::PATIENCE;
use lockstep_model::{Command, Error, NodeId, Result};
use tokio::time::{Instant, timeout};

use super::Replica;
use crate::Node;
use crate::catalog::{Change, Phase, Placement};
use crate::cluster::voters::{Progress, change_voters, has_voters, is_close_behind};
use crate::peer::Request;

const ROUND: Duration = Duration::from_secs(1);
const ROUND_WHILE_MOVING: Duration = Duration::from_millis(50);
const TICK_INTERVAL: Duration = Duration::from_secs(5);
/// How long a new leader stays before it yields to the preferred one, so that leadership does not flap.
const SHORTEST_TENURE: Duration = Duration::from_secs(2);

struct Leader<'a> {
    node: &'a Node,
    replica: &'a Replica,
    term: u64,
    since: Instant,
    last_tick: Instant,
}

pub(super) async fn run(node: &Node, replica: &Replica) {
    let (mut leadership, mut changes) = (replica.group.watch_leader(), node.inner.catalog.changes());
    loop {
        let Ok(term) = leadership.wait_for(|now| now.leader == Some(node.id())).await.map(|now| now.term) else {
            return std::future::pending().await;
        };
        let mut leader = Leader { node, replica, term, since: Instant::now(), last_tick: Instant::now() };
        loop {
            let pause = match timeout(2 * PATIENCE, leader.round()).await {
                Ok(Ok(Progress::Done)) => ROUND,
                Ok(Ok(Progress::Waiting)) => ROUND_WHILE_MOVING,
                failed => {
                    tracing::debug!(table = %replica.table, shard = %replica.shard_id, ?failed, "a leader's round failed");
                    ROUND / 4
                }
            };
            timeout(pause, changes.changed()).await.ok();
            if !leader.still_leads() {
                break;
            }
        }
    }
}

impl Leader<'_> {
    fn still_leads(&self) -> bool {
        let now = *self.replica.group.watch_leader().borrow();
        now.term == self.term && now.leader == Some(self.node.id())
    }

    async fn round(&mut self) -> Result<Progress> {
        // The view comes first, so that a pin in it is in the catalog too, unless the catalog here lags.
        let (view, catalog) = (self.replica.shard().view(), self.node.catalog());
        let Some(record) = catalog.tables.get(&self.replica.table).filter(|record| record.phase == Phase::Live) else {
            return Ok(Progress::Done);
        };
        let mut commands = Vec::new();
        if view.table().is_none_or(|table| table.version < record.table.version) {
            commands.push(Command::SetSchema(Box::new(record.table.as_ref().clone())));
        }
        let is_named = |pin| record.snapshots.values().any(|snapshot| snapshot.id == pin);
        let released = view.pins().map(|(pin, _)| pin).filter(|&pin| pin.0 <= catalog.last_id && !is_named(pin));
        commands.extend(released.map(Command::ReleaseSnapshot));
        if self.last_tick.elapsed() >= TICK_INTERVAL && view.wants_tick(self.replica.machine.stamp()) {
            self.last_tick = Instant::now();
            commands.push(Command::Tick);
        }
        if view.is_dropped() {
            commands.clear();
        }
        drop(view);
        for command in commands {
            self.replica.propose(command.encode()?).await.map_err(|error| Error::unavailable(error.to_string()))?;
        }

        let (placement, status) = (record.placement(self.replica.shard_id), self.replica.group.status());
        if placement.is_moving() || !is_exactly(&status, &placement.goal) {
            return self.advance_move().await;
        }
        self.yield_to_preferred(placement, &status).await?;
        Ok(Progress::Done)
    }

    /// The goal is read after this term began, and the term is confirmed after that. So no later leader
    /// can have finished a newer move, and let a node that this goal names delete its replica.
    async fn advance_move(&self) -> Result<Progress> {
        let (table, shard, group) = (self.replica.table, self.replica.shard_id, &self.replica.group);
        let catalog = self.node.refresh_catalog().await?;
        self.replica.read_barrier().await?;
        let Some(record) = catalog.live_table(table).filter(|_| self.still_leads()) else { return Ok(Progress::Done) };
        let placement = record.placement(shard);
        for learner in group.status().learners.into_iter().filter(|it| !placement.goal.contains(&it.node)) {
            group.remove_learner(learner).await?;
        }
        change_voters(self.node, group, &placement.goal, placement.leader).await?;
        if !is_exactly(&group.status(), &placement.goal) {
            return Ok(Progress::Waiting);
        }
        if placement.is_moving() {
            self.node.commit(Change::FinishMove { table, shard, epoch: placement.epoch }).await?;
            tracing::info!(table = record.table.name, %shard, "a shard has moved");
        }
        Ok(Progress::Done)
    }

    async fn yield_to_preferred(&self, placement: &Placement, status: &Status) -> Result<()> {
        let (table, shard, preferred) = (self.replica.table, self.replica.shard_id, placement.leader);
        if preferred != self.node.id()
            && self.since.elapsed() >= SHORTEST_TENURE
            && is_close_behind(self.node, status, preferred)
            && self.node.ask(preferred, Request::CanLead { table, shard }).await?
        {
            self.replica.group.transfer_leader(preferred).await?;
        }
        Ok(())
    }
}

fn is_exactly(status: &Status, voters: &[NodeId]) -> bool {
    has_voters(status, voters) && status.learners.is_empty()
}
