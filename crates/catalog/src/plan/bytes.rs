//! Evens out the bytes that nodes hold, once the counts of replicas are as even as they get.
//!
//! Invariant: a step exchanges a larger replica for a smaller one, so it changes no node's count. It narrows the gap
//! between two nodes and makes no table's spread worse, so replicas never go back and forth.

use std::collections::BTreeMap;

use lockstep_model::{NodeId, ShardId};

use super::{Planner, assignment_of};
use crate::{Goal, Placement, TableRecord};

/// Two copies are worth making only to move at least this much, and this share of the fuller node's bytes.
const LEAST_GAIN_BYTES: u64 = 256 << 10;
const LEAST_GAIN_ONE_IN: u64 = 16;

/// A replica that could go from one node to another.
struct Movable<'a> {
    record: &'a TableRecord,
    shard: ShardId,
    placement: &'a Placement,
    /// Its table has more replicas on the first node than on the second.
    can_leave_alone: bool,
}

impl<'a> Planner<'a> {
    /// The goals of one exchange, or none. Nothing else may be moving.
    pub(super) fn exchange_for_bytes(&mut self) -> Vec<Goal> {
        let mut bytes = BTreeMap::from_iter(self.nodes.keys().map(|&node| (node, 0)));
        for placement in self.catalog.live_tables().flat_map(|record| &record.shards) {
            placement.goal.iter().for_each(|&node| *bytes.entry(node).or_default() += placement.bytes);
        }
        let mut nodes = Vec::from_iter(bytes.into_iter().filter(|&(node, _)| self.is_up(node)));
        nodes.sort_by_key(|&(_, bytes)| bytes);
        for (place, &(fuller, more)) in nodes.iter().enumerate().rev() {
            let least_gain = LEAST_GAIN_BYTES.max(more / LEAST_GAIN_ONE_IN);
            for &(emptier, less) in nodes[..place].iter().take_while(|(_, less)| more - less >= 2 * least_gain) {
                let (larger, smaller) = (self.movable(fuller, emptier), self.movable(emptier, fuller));
                let pairs = larger.iter().flat_map(|large| smaller.iter().map(move |small| (large, small)));
                let allowed = pairs.filter(|(large, small)| {
                    large.record.table.id == small.record.table.id || large.can_leave_alone && small.can_leave_alone
                });
                let gain = |(large, small): &(&Movable, &Movable)| {
                    let moved = large.placement.bytes.saturating_sub(small.placement.bytes);
                    moved.min((more - less).saturating_sub(moved))
                };
                if let Some((large, small)) = allowed.filter(|pair| gain(pair) >= least_gain).max_by_key(gain) {
                    return vec![self.goal_after(large, fuller, emptier), self.goal_after(small, emptier, fuller)];
                }
            }
        }
        Vec::new()
    }

    fn movable(&self, from: NodeId, to: NodeId) -> Vec<Movable<'a>> {
        let mut movable = Vec::new();
        for record in self.catalog.live_tables() {
            let count = |node| record.shards.iter().filter(|placement| placement.goal.contains(&node)).count();
            let can_leave_alone = count(from) > count(to);
            let can_move = |nodes: &[NodeId]| {
                nodes.contains(&from)
                    && !nodes.contains(&to)
                    && nodes.iter().all(|&node| self.is_up(node))
                    && self.zone_mates(nodes, to, from) <= self.zone_mates(nodes, from, from)
            };
            // A shard whose size is not recorded yet may be large.
            let shards = record.placements().filter(|(_, placement)| placement.bytes > 0 && can_move(&placement.goal));
            movable.extend(shards.map(|(shard, placement)| Movable { record, shard, placement, can_leave_alone }));
        }
        movable
    }

    fn goal_after(&mut self, moved: &Movable, from: NodeId, to: NodeId) -> Goal {
        let mut assignment = assignment_of(moved.placement);
        self.unassign(&mut assignment.nodes, from);
        self.assign(&mut assignment.nodes, to);
        if assignment.leader == from {
            assignment.leader = to;
        }
        Goal { table: moved.record.table.id, shard: moved.shard, epoch: moved.placement.epoch, assignment }
    }
}
