//! Changes a Raft group's voters without making it wait: for a shard's group and the catalog's alike.

use lockstep_consensus::{Group, Status};
use lockstep_model::{NodeId, ReplicaId, Result};

use crate::Node;

/// A node this few entries behind the leader would not hold up a commit for long.
pub(crate) const CLOSE_ENTRIES: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Done,
    Waiting,
}

/// Takes the next step toward `goal`, if one can be taken now. Leader only.
pub(crate) async fn change_voters(node: &Node, group: &Group, goal: &[NodeId], preferred: NodeId) -> Result<()> {
    let status = group.status();
    if has_voters(&status, goal) {
        return Ok(());
    }
    let newcomers = || goal.iter().copied().filter(|peer| !status.voters.contains(&ReplicaId::first(*peer)));
    for newcomer in newcomers().filter(|peer| !status.learners.contains(&ReplicaId::first(*peer))) {
        group.add_learner(ReplicaId::first(newcomer)).await?;
    }
    let is_able = |peer: NodeId| is_close_behind(node, &status, peer);
    if !newcomers().all(is_able) || goal.iter().filter(|&&peer| is_able(peer)).count() <= goal.len() / 2 {
        return Ok(());
    }
    if goal.contains(&node.id()) {
        return Ok(group.set_voters(&founders(goal)).await?);
    }
    // A leader that removed itself would leave the group to wait out an election.
    let heirs = goal.iter().copied().filter(|&peer| status.voters.contains(&ReplicaId::first(peer)) && is_able(peer));
    match heirs.max_by_key(|&peer| peer == preferred) {
        Some(heir) => group.transfer_leader(heir).await?,
        None => group.set_voters(&founders(&[goal, &[node.id()]].concat())).await?,
    }
    Ok(())
}

fn founders(nodes: &[NodeId]) -> Vec<ReplicaId> {
    nodes.iter().copied().map(ReplicaId::first).collect()
}

pub(crate) fn has_voters(status: &Status, voters: &[NodeId]) -> bool {
    !status.changing
        && status.voters.len() == voters.len()
        && voters.iter().all(|node| status.voters.contains(&ReplicaId::first(*node)))
}

/// `status` is the leader's.
pub(crate) fn is_close_behind(node: &Node, status: &Status, peer: NodeId) -> bool {
    let is_close =
        |&matched: &u64| matched > 0 && matched >= status.purged && matched + CLOSE_ENTRIES >= status.committed;
    peer == node.id() || (node.is_up(peer) && status.matched.get(&ReplicaId::first(peer)).is_some_and(is_close))
}
