//! Limits how many replicas are copied to one node at a time.

use std::collections::BTreeMap;

use lockstep_model::NodeId;

use crate::{Catalog, Goal, has_majority};

const COPIES_PER_NODE: usize = 2;

/// The goals that can be set now. A shard that has lost a node for good goes first.
pub fn throttle(catalog: &Catalog, mut goals: Vec<Goal>) -> Vec<Goal> {
    let placement = |goal: &Goal| catalog.tables[&goal.table].placement(goal.shard);
    let is_member = |node| catalog.members.contains_key(&node);
    let mut copies = BTreeMap::<NodeId, usize>::new();
    for placement in catalog.live_tables().flat_map(|record| &record.shards) {
        // A shard that has lost its majority for good must not hold up the others.
        if has_majority(&placement.nodes, is_member) {
            let arriving = placement.goal.iter().filter(|node| !placement.nodes.contains(node));
            arriving.for_each(|&node| *copies.entry(node).or_default() += 1);
        }
    }
    // The founders of a child's group must agree on its members and on who leads it first.
    goals.retain(|goal| catalog.tables[&goal.table].unfinished_parent(goal.shard).is_none());
    goals.sort_by_key(|goal| placement(goal).nodes.iter().copied().all(is_member));
    goals.retain(|goal| {
        let new = || goal.assignment.nodes.iter().copied().filter(|&node| !placement(goal).is_held_by(node));
        let fits = new().all(|node| copies.get(&node).is_none_or(|&count| count < COPIES_PER_NODE));
        if fits {
            new().for_each(|node| *copies.entry(node).or_default() += 1);
        }
        fits
    });
    goals
}
