//! Chooses the voters of the catalog's own Raft group. Every other member is a learner.

use std::collections::BTreeSet;

use lockstep_model::NodeId;

use crate::Catalog;

/// What the catalog's leader knows of a member.
#[derive(Clone, Copy, Debug)]
pub struct VoterCandidate {
    /// It is down, and if it votes now, it has been for long.
    pub is_absent: bool,
    pub is_voter: bool,
    pub is_leader: bool,
}

/// How many voters the catalog has in a cluster of this many nodes. A fourth would survive no more losses than three.
pub fn voter_count(nodes: usize) -> usize {
    if nodes == 4 { 3 } else { nodes.min(5) }
}

impl Catalog {
    /// Prefers nodes that are present, then zones that have the fewest voters, then the voters that there are.
    pub fn choose_voters(&self, describe: impl Fn(NodeId) -> VoterCandidate) -> Vec<NodeId> {
        let mut candidates: BTreeSet<NodeId> = self.staying().collect();
        let zone = |node: &NodeId| self.members[node].zone.as_ref();
        let mut voters = Vec::new();
        for _ in 0..voter_count(candidates.len()) {
            let best = candidates.iter().copied().min_by_key(|node| {
                let VoterCandidate { is_absent, is_voter, is_leader } = describe(*node);
                let zone_mates = voters.iter().filter(|voter| zone(node).is_some() && zone(voter) == zone(node));
                (is_absent, zone_mates.count(), !is_voter, !is_leader)
            });
            voters.extend(best.and_then(|best| candidates.take(&best)));
        }
        voters
    }
}
