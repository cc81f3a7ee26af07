//! What the catalog's leader does for the cluster: it starts moves, keeps the catalog's own group in shape,
//! lets drained nodes go, and ends work whose requester died.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use lockstep_consensus::{Group, Status};
use lockstep_model::limits::PATIENCE;
use lockstep_model::{NodeId, Result};
use tokio::time::{Instant, sleep, timeout};

use super::plan::Planner;
use super::voters::{change_voters, has_voters};
use crate::Node;
use crate::catalog::{Catalog, Change, Goal, Phase, TableRecord};

const ROUND: Duration = Duration::from_millis(250);
const TIDY_INTERVAL: Duration = Duration::from_secs(2);
/// The most replicas that are copied to one node at a time.
const COPIES_PER_NODE: usize = 2;
/// A catalog voter that is down for this long gives its seat to a node that is up.
const VOTER_ABSENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Steward {
    down_since: BTreeMap<NodeId, Instant>,
    /// The catalog index and the nodes that were down when the last plan was made.
    planned: Option<(u64, Vec<NodeId>)>,
}

pub(crate) async fn run(node: Node) {
    tokio::join!(arrange(&node), tidy(&node));
}

/// How many voters the catalog has in a cluster of this many nodes.
pub(super) fn catalog_voters(nodes: usize) -> usize {
    if nodes == 4 { 3 } else { nodes.min(5) }
}

async fn arrange(node: &Node) {
    let (mut steward, mut changes) = (Steward::default(), node.inner.catalog.changes());
    loop {
        if let Some(group) = node.catalog_group().filter(|group| group.is_leader() && !node.is_leaving()) {
            let round = async { steward.shape_group(node, group).await.and(steward.start_moves(node).await) };
            if let Ok(Err(error)) = timeout(2 * PATIENCE, round).await {
                tracing::debug!(%error, "the steward's round failed");
            }
        } else {
            steward = Steward::default();
        }
        timeout(ROUND, changes.changed()).await.ok();
    }
}

impl Steward {
    /// Every member has a replica of the catalog, and a few of them vote.
    async fn shape_group(&mut self, node: &Node, group: &Group) -> Result<()> {
        let (status, catalog) = (group.status(), node.catalog());
        self.down_since.retain(|peer, _| catalog.members.contains_key(peer) && !node.is_up(*peer));
        for &peer in catalog.members.keys().filter(|&&peer| !node.is_up(peer)) {
            self.down_since.entry(peer).or_insert_with(Instant::now);
        }
        // A new leader may not have applied the admission of a node that is in its group already.
        if catalog.index < status.last_index {
            return Ok(());
        }
        for &learner in status.learners.iter().filter(|learner| !catalog.members.contains_key(&learner.node)) {
            group.remove_learner(learner).await?;
        }
        for &peer in catalog.members.keys().filter(|peer| {
            !status.voters.contains(&lockstep_model::ReplicaId::first(**peer))
                && !status.learners.contains(&lockstep_model::ReplicaId::first(**peer))
        }) {
            group.add_learner(lockstep_model::ReplicaId::first(peer)).await?;
        }
        let voters = self.choose_voters(node, &catalog, &status);
        if !has_voters(&status, &voters) {
            return change_voters(node, group, &voters, node.id()).await;
        }
        for (&peer, member) in catalog.members.iter().filter(|(_, member)| member.draining) {
            if !catalog.holds_anything(peer) {
                node.commit(Change::Dismiss(peer)).await?;
                tracing::info!(node = member.name, "a drained node has left the cluster");
            }
        }
        Ok(())
    }

    /// Prefers nodes that are present, then zones that have the fewest voters, then the voters that there are.
    fn choose_voters(&self, node: &Node, catalog: &Catalog, status: &Status) -> Vec<NodeId> {
        let mut candidates: BTreeSet<NodeId> = catalog.staying().collect();
        let zone = |peer: &NodeId| catalog.members[peer].zone.as_ref();
        let mut voters = Vec::new();
        for _ in 0..catalog_voters(candidates.len()) {
            let best = candidates.iter().copied().min_by_key(|peer| {
                let votes = status.voters.contains(&lockstep_model::ReplicaId::first(*peer));
                let absent = self.down_since.get(peer).is_some_and(|since| !votes || since.elapsed() > VOTER_ABSENCE);
                let zone_mates =
                    voters.iter().filter(|voter| zone(peer).is_some() && zone(voter) == zone(peer)).count();
                (absent, zone_mates, !votes, *peer != node.id())
            });
            voters.extend(best.and_then(|best| candidates.take(&best)));
        }
        voters
    }

    async fn start_moves(&mut self, node: &Node) -> Result<()> {
        let catalog = node.catalog();
        let inputs = Some((catalog.index, self.down_since.keys().copied().collect()));
        if self.planned != inputs {
            let goals = throttle(&catalog, Planner::new(&catalog, |peer| !self.down_since.contains_key(&peer)).plan());
            if !goals.is_empty() {
                node.commit(Change::SetGoals(goals)).await?;
            }
            self.planned = inputs;
        }
        Ok(())
    }
}

/// The goals that can be set now without copying too much to any one node. A shard that has a node which
/// is gone goes first.
fn throttle(catalog: &Catalog, mut goals: Vec<Goal>) -> Vec<Goal> {
    let placement = |goal: &Goal| catalog.tables[&goal.table].placement(goal.shard);
    let mut copies = BTreeMap::<NodeId, usize>::new();
    for placement in catalog.live_tables().flat_map(|record| &record.shards) {
        // A shard that has lost its majority for good must not hold up the others.
        if placement.nodes.iter().filter(|node| catalog.members.contains_key(node)).count() > placement.nodes.len() / 2
        {
            let arriving = placement.goal.iter().filter(|node| !placement.nodes.contains(node));
            arriving.for_each(|&node| *copies.entry(node).or_default() += 1);
        }
    }
    goals.sort_by_key(|goal| placement(goal).nodes.iter().all(|node| catalog.members.contains_key(node)));
    goals.retain(|goal| {
        let new = || goal.seats.nodes.iter().copied().filter(|&node| !placement(goal).is_held_by(node));
        let fits = new().all(|node| copies.get(&node).is_none_or(|&count| count < COPIES_PER_NODE));
        if fits {
            new().for_each(|node| *copies.entry(node).or_default() += 1);
        }
        fits
    });
    goals
}

/// Ends drops, snapshots and restores. Their requesters may be at it too, which does no harm.
async fn tidy(node: &Node) {
    loop {
        sleep(TIDY_INTERVAL).await;
        if node.leads_catalog() {
            let catalog = node.catalog();
            let results = join_all(catalog.tables.values().map(|record| tidy_table(node, &catalog, record))).await;
            results
                .into_iter()
                .filter_map(Result::err)
                .for_each(|error| tracing::debug!(%error, "work stays unfinished"));
        }
    }
}

async fn tidy_table(node: &Node, catalog: &Catalog, record: &TableRecord) -> Result<()> {
    match record.phase {
        Phase::Dropping => node.finish_drop(record).await?,
        Phase::Restoring { by } if !catalog.members.contains_key(&by) || !node.is_up(by) => {
            node.commit(Change::AbortRestore(record.table.id)).await?;
        }
        Phase::Restoring { .. } => {}
        Phase::Live => {
            for snapshot in record.snapshots.values().filter(|snapshot| snapshot.positions.is_none()) {
                node.finish_snapshot(record, snapshot.id).await?;
            }
        }
    }
    Ok(())
}
