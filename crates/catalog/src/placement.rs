//! Where one shard lives, and how a move changes that.
//!
//! A move begins when the shard gets a new goal. Its leader then changes the Raft group to match, and the move
//! finishes when the leader reports that the group is exactly the goal. Until then no replica is let go.

use lockstep_model::{GroupId, NodeId};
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
    /// Grows with each change of `goal`.
    pub epoch: u64,
    /// Who should lead, so that leaders are spread. Raft decides who does.
    pub leader: NodeId,
    pub first_voters: Vec<NodeId>,
    /// Those of `first_voters` that have never left. Only they may start the group with an empty log.
    pub founders: Vec<NodeId>,
}

impl Placement {
    pub(crate) fn new(group: GroupId, assignment: &Assignment) -> Self {
        Self {
            group,
            nodes: assignment.nodes.clone(),
            goal: assignment.nodes.clone(),
            incoming: Vec::new(),
            epoch: 0,
            leader: assignment.leader,
            first_voters: assignment.nodes.clone(),
            founders: assignment.nodes.clone(),
        }
    }

    /// Every node that keeps a replica, caught up or not.
    pub fn holders(&self) -> impl Iterator<Item = NodeId> {
        self.nodes.iter().chain(&self.incoming).copied()
    }

    pub fn is_held_by(&self, node: NodeId) -> bool {
        self.holders().any(|holder| holder == node)
    }

    pub fn is_moving(&self) -> bool {
        self.goal != self.nodes || !self.incoming.is_empty()
    }

    pub(crate) fn set_goal(&mut self, Assignment { nodes, leader }: Assignment) {
        self.leader = leader;
        if self.goal == nodes {
            return;
        }
        self.epoch += 1;
        let new: Vec<NodeId> = nodes.iter().copied().filter(|&node| !self.is_held_by(node)).collect();
        self.incoming.extend(new);
        self.incoming.sort_unstable();
        self.goal = nodes;
    }

    pub(crate) fn finish_move(&mut self) {
        self.nodes = self.goal.clone();
        self.incoming.clear();
        self.founders.retain(|founder| self.goal.contains(founder));
    }
}

/// Whether more than half of `voters` pass the test.
pub fn has_majority<T: Copy>(voters: &[T], counts: impl Fn(T) -> bool) -> bool {
    voters.iter().filter(|&&voter| counts(voter)).count() > voters.len() / 2
}
