//! Where one shard lives, and how a move changes that.
//!
//! A move begins when the shard gets a new goal. Its leader then changes the Raft group to match, and the move
//! finishes when the leader reports that the group is exactly the goal. Until then no replica is let go.
//!
//! A node that is let go deletes its log and its vote. If the shard later returns to it, the new replica must not be
//! taken for the old one: a member with a stale membership could count its vote, and win without the latest writes.
//! So each arrival is a new incarnation, and a new member of the group.

use std::collections::BTreeMap;

use lockstep_model::{FeatureLevel, GroupId, Incarnation, NodeId, ReplicaId};
use serde::{Deserialize, Serialize};

use crate::Assignment;

/// Where one shard lives. Its lists of nodes are sorted.
///
/// Invariant: every member of the shard's Raft group is in `nodes` or `incoming`. A node deletes its
/// replica only once it is in neither, so no voter ever loses its log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placement {
    pub group: GroupId,
    /// The voters as of the last finished move: the nodes to read from.
    pub nodes: Vec<NodeId>,
    /// What `nodes` will be when the move ends; the same nodes if there is none.
    pub goal: Vec<NodeId>,
    /// Nodes outside `nodes` that have been in `goal` since the last finished move.
    pub incoming: Vec<NodeId>,
    /// The move under way has had another goal. The group may have reached that one, so it may have fewer voters than
    /// both `nodes` and `goal`, even when those are equal again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) redirected: bool,
    /// Grows with each change of `goal`.
    pub epoch: u64,
    /// Who should lead, so that leaders are spread. Raft decides who does.
    pub leader: NodeId,
    pub first_voters: Vec<NodeId>,
    /// Those of `first_voters` that have never left. Only they may start the group with an empty log.
    pub founders: Vec<NodeId>,
    /// For each holder that came by a move, the epoch at which it did. The others have incarnation 0.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    incarnations: BTreeMap<NodeId, Incarnation>,
    /// About what its visible rows take on one node, or 0 if that has not been recorded.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub bytes: u64,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl Placement {
    pub(crate) fn new(group: GroupId, assignment: &Assignment) -> Self {
        Self {
            group,
            nodes: assignment.nodes.clone(),
            goal: assignment.nodes.clone(),
            incoming: Vec::new(),
            redirected: false,
            epoch: 0,
            leader: assignment.leader,
            first_voters: assignment.nodes.clone(),
            founders: assignment.nodes.clone(),
            incarnations: BTreeMap::new(),
            bytes: 0,
        }
    }

    /// Every node that keeps a replica, caught up or not.
    pub fn holders(&self) -> impl Iterator<Item = NodeId> {
        self.nodes.iter().chain(&self.incoming).copied()
    }

    pub fn is_held_by(&self, node: NodeId) -> bool {
        self.holders().any(|holder| holder == node)
    }

    /// The member of the Raft group that a holder runs.
    pub fn replica_on(&self, node: NodeId) -> ReplicaId {
        ReplicaId { node, incarnation: self.incarnations.get(&node).copied().unwrap_or_default() }
    }

    pub fn is_moving(&self) -> bool {
        self.goal != self.nodes || !self.incoming.is_empty() || self.redirected
    }

    pub(crate) fn set_goal(&mut self, Assignment { nodes, leader }: Assignment, level: FeatureLevel) {
        self.leader = leader;
        if self.goal == nodes {
            return;
        }
        self.epoch += 1;
        let new: Vec<NodeId> = nodes.iter().copied().filter(|&node| !self.is_held_by(node)).collect();
        if level >= FeatureLevel::SECOND {
            self.redirected = self.is_moving();
            self.incarnations.extend(new.iter().map(|&node| (node, Incarnation(self.epoch))));
        }
        self.incoming.extend(new);
        self.incoming.sort_unstable();
        self.goal = nodes;
    }

    pub(crate) fn finish_move(&mut self) {
        self.nodes = self.goal.clone();
        self.incoming.clear();
        self.redirected = false;
        self.incarnations.retain(|node, _| self.goal.contains(node));
        self.founders.retain(|founder| self.goal.contains(founder));
    }
}

/// Whether more than half of `voters` pass the test.
pub fn has_majority<T: Copy>(voters: &[T], counts: impl Fn(T) -> bool) -> bool {
    voters.iter().filter(|&&voter| counts(voter)).count() > voters.len() / 2
}
