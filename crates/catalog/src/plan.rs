//! Decides where replicas and leaders belong. It is a pure function of the catalog and of who is up.
//!
//! In order of importance: a shard has as many replicas as its table asks for, on nodes that stay; they
//! are in as many zones as possible; each table is spread evenly; so is the sum of all tables; and so are
//! the bytes.
//!
//! Invariant: once a plan has been carried out, the next one is empty. Each step below lowers one of those
//! measures without raising a more important one, so planning ends and replicas never go back and forth.

mod bytes;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::iter::successors;

use lockstep_model::{NodeId, Table};

use crate::{Assignment, Catalog, Goal, Placement, TableRecord};

pub struct Planner<'a> {
    catalog: &'a Catalog,
    /// The nodes that stay, and whether each is up.
    nodes: BTreeMap<NodeId, bool>,
    replicas: Load,
    leaders: Load,
}

/// How many of something each node has, over all tables and in the one being planned.
#[derive(Default)]
struct Load {
    total: BTreeMap<NodeId, i64>,
    table: BTreeMap<NodeId, i64>,
}

impl Load {
    fn of(&self, node: NodeId) -> (i64, i64) {
        (self.table.get(&node).copied().unwrap_or(0), self.total.get(&node).copied().unwrap_or(0))
    }

    fn add(&mut self, node: NodeId, count: i64) {
        *self.table.entry(node).or_default() += count;
        *self.total.entry(node).or_default() += count;
    }

    fn turn_to(&mut self, table: impl Iterator<Item = NodeId>) {
        self.table.clear();
        table.for_each(|node| *self.table.entry(node).or_default() += 1);
    }

    /// Whether moving one from `from` to `to` makes things more even.
    fn evens(&self, from: NodeId, to: NodeId) -> bool {
        let (from, to) = (self.of(from), self.of(to));
        from.0 - to.0 >= 2 || (from.0 > to.0 && from.1 - to.1 >= 2)
    }
}

impl<'a> Planner<'a> {
    pub fn new(catalog: &'a Catalog, is_up: impl Fn(NodeId) -> bool) -> Self {
        let (mut replicas, mut leaders) = (Load::default(), Load::default());
        for placement in catalog.live_tables().flat_map(|record| &record.shards) {
            placement.goal.iter().for_each(|&node| replicas.add(node, 1));
            leaders.add(placement.leader, 1);
        }
        Self { catalog, nodes: catalog.staying().map(|node| (node, is_up(node))).collect(), replicas, leaders }
    }

    /// The assignments of a new table's shards. `None` if no node stays.
    pub fn place(mut self, table: &Table) -> Option<Vec<Assignment>> {
        self.replicas.table.clear();
        self.leaders.table.clear();
        let place_shard = |_| {
            let mut nodes = Vec::new();
            self.resize(&mut nodes, table.replicas as usize);
            let leader = self.best_leader(&nodes)?;
            self.leaders.add(leader, 1);
            Some(Assignment { nodes, leader })
        };
        table.shard_ids().map(place_shard).collect()
    }

    /// Every shard whose assignment should differ from its present goal.
    pub fn plan(mut self) -> Vec<Goal> {
        let records: Vec<&TableRecord> = self.catalog.live_tables().map(AsRef::as_ref).collect();
        let mut tables: Vec<Vec<Assignment>> =
            records.iter().map(|record| record.shards.iter().map(assignment_of).collect()).collect();
        // One table's steps change the totals that the others go by, so all go on until none has a step left.
        loop {
            let steps = records.iter().zip(&mut tables);
            if steps.map(|(record, shards)| usize::from(self.improve_table(record, shards))).sum::<usize>() == 0 {
                break;
            }
        }
        let shards = records.iter().zip(tables).flat_map(|(record, shards)| {
            let changed = record
                .placements()
                .zip(shards)
                .filter(|((_, placement), assignment)| *assignment != assignment_of(placement));
            changed.map(|((shard, placement), assignment)| Goal {
                table: record.table.id,
                shard,
                epoch: placement.epoch,
                assignment,
            })
        });
        let goals: Vec<Goal> = shards.collect();
        let is_still =
            |record: &&TableRecord| record.unfinished_splits() == 0 && !record.shards.iter().any(Placement::is_moving);
        if goals.is_empty() && records.iter().all(is_still) { self.exchange_for_bytes() } else { goals }
    }

    fn improve_table(&mut self, record: &TableRecord, all: &mut [Assignment]) -> bool {
        self.replicas.turn_to(all.iter().flat_map(|assignment| assignment.nodes.iter().copied()));
        self.leaders.turn_to(all.iter().map(|assignment| assignment.leader));
        let mut improved = false;
        for (placement, assignment) in record.shards.iter().zip(&mut *all) {
            let before = assignment.clone();
            self.repair(placement, &mut assignment.nodes, record.table.replicas as usize);
            // A shard with a node down is left alone: the node is likely to come back with its data.
            if assignment.nodes.iter().all(|&node| self.is_up(node)) {
                self.spread(&mut assignment.nodes);
            }
            self.lead(assignment);
            improved |= *assignment != before;
        }
        improved || self.pass_leaders_on(all)
    }

    /// Evens two nodes that share no shard, by a chain in which each node between gains a lead and gives one up.
    fn pass_leaders_on(&mut self, all: &mut [Assignment]) -> bool {
        let mut led = BTreeMap::<NodeId, Vec<usize>>::new();
        all.iter().enumerate().for_each(|(shard, assignment)| led.entry(assignment.leader).or_default().push(shard));
        let Some((first, chain)) = led.keys().find_map(|&first| Some((first, self.chain_from(first, all, &led)?)))
        else {
            return false;
        };
        self.leaders.add(first, -1);
        self.leaders.add(chain[0].1, 1);
        chain.into_iter().for_each(|(shard, leader)| all[shard].leader = leader);
        true
    }

    /// The shortest such chain, as each shard and its new leader, from its far end.
    fn chain_from(
        &self,
        first: NodeId,
        all: &[Assignment],
        led: &BTreeMap<NodeId, Vec<usize>>,
    ) -> Option<Vec<(usize, NodeId)>> {
        let (mut reached_by, mut queue) = (BTreeMap::<NodeId, usize>::new(), VecDeque::from([first]));
        while let Some(giver) = queue.pop_front() {
            for &shard in led.get(&giver).into_iter().flatten() {
                for &taker in all[shard].nodes.iter().filter(|&&taker| taker != first && self.is_up(taker)) {
                    let Entry::Vacant(unreached) = reached_by.entry(taker) else { continue };
                    unreached.insert(shard);
                    queue.push_back(taker);
                    if self.leaders.evens(first, taker) {
                        let step = |node: NodeId| Some((*reached_by.get(&node)?, node));
                        return Some(successors(step(taker), |&(shard, _)| step(all[shard].leader)).collect());
                    }
                }
            }
        }
        None
    }

    /// Gives up on nodes that leave, and on a node that went down before its copy was made.
    fn repair(&mut self, placement: &Placement, nodes: &mut Vec<NodeId>, count: usize) {
        for node in nodes.clone() {
            let spare = || self.nodes.iter().any(|(other, &up)| up && !nodes.contains(other));
            if !self.nodes.contains_key(&node) || (!self.is_up(node) && !placement.nodes.contains(&node) && spare()) {
                self.unassign(nodes, node);
            }
        }
        self.resize(nodes, count);
    }

    fn resize(&mut self, nodes: &mut Vec<NodeId>, count: usize) {
        while nodes.len() < count {
            let free = self.nodes.keys().copied().filter(|node| !nodes.contains(node));
            let Some(best) = free.min_by_key(|&node| self.cost(nodes, node)) else { break };
            self.assign(nodes, best);
        }
        while nodes.len() > count {
            let Some(worst) = nodes.iter().copied().max_by_key(|&node| self.cost(nodes, node)) else { break };
            self.unassign(nodes, worst);
        }
    }

    /// Swaps one node for another, if that spreads the shard over zones or evens the load.
    fn spread(&mut self, nodes: &mut Vec<NodeId>) {
        let free: BTreeSet<NodeId> =
            self.nodes.keys().copied().filter(|&n| self.is_up(n) && !nodes.contains(&n)).collect();
        let swaps = nodes.iter().flat_map(|&from| free.iter().map(move |&to| (from, to)));
        let gains = swaps.filter_map(|(from, to)| {
            let zones = self.zone_mates(nodes, from, from) - self.zone_mates(nodes, to, from);
            let (more, less) = (self.replicas.of(from), self.replicas.of(to));
            let helps = zones > 0 || (zones == 0 && self.replicas.evens(from, to));
            helps.then_some(((zones, more.0 - less.0, more.1 - less.1), from, to))
        });
        if let Some((_, from, to)) = gains.max() {
            self.unassign(nodes, from);
            self.assign(nodes, to);
        }
    }

    fn lead(&mut self, assignment: &mut Assignment) {
        let Some(best) = self.best_leader(&assignment.nodes) else { return };
        if !assignment.nodes.contains(&assignment.leader)
            || (self.is_up(best) && self.leaders.evens(assignment.leader, best))
        {
            self.leaders.add(assignment.leader, -1);
            self.leaders.add(best, 1);
            assignment.leader = best;
        }
    }

    fn best_leader(&self, nodes: &[NodeId]) -> Option<NodeId> {
        nodes.iter().copied().min_by_key(|&node| (!self.is_up(node), self.leaders.of(node)))
    }

    /// Lower is a better node for a shard whose other replicas are among `nodes`.
    fn cost(&self, nodes: &[NodeId], node: NodeId) -> (bool, i64, (i64, i64)) {
        (!self.is_up(node), self.zone_mates(nodes, node, node), self.replicas.of(node))
    }

    /// How many of `nodes`, `except` aside, are in the zone of `node`. A node with no zone shares none.
    fn zone_mates(&self, nodes: &[NodeId], node: NodeId, except: NodeId) -> i64 {
        let zone = |node| self.catalog.members.get(&node).and_then(|member| member.zone.as_ref());
        let Some(own) = zone(node) else { return 0 };
        nodes.iter().filter(|&&other| other != except && zone(other) == Some(own)).count() as i64
    }

    fn assign(&mut self, nodes: &mut Vec<NodeId>, node: NodeId) {
        nodes.insert(nodes.partition_point(|&other| other < node), node);
        self.replicas.add(node, 1);
    }

    fn unassign(&mut self, nodes: &mut Vec<NodeId>, node: NodeId) {
        nodes.retain(|&other| other != node);
        self.replicas.add(node, -1);
    }

    fn is_up(&self, node: NodeId) -> bool {
        self.nodes.get(&node) == Some(&true)
    }
}

fn assignment_of(placement: &Placement) -> Assignment {
    Assignment { nodes: placement.goal.clone(), leader: placement.leader }
}

#[cfg(test)]
mod tests {
    use lockstep_model::{ColumnSpec, ColumnType, TableId, TableSpec};
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::{Change, Member, NewTable, Proposal};

    fn apply(catalog: &mut Catalog, change: Change) {
        catalog.apply(Proposal { id: rand::random(), change }).unwrap();
    }

    fn admit(catalog: &mut Catalog, id: u64, zones: u64) {
        let zone = (zones > 0).then(|| format!("z{}", id % zones));
        let member = Member { name: format!("n{id}"), address: String::new(), zone, draining: false };
        apply(catalog, Change::Admit { node: NodeId(id), member, replace: false });
    }

    fn create(catalog: &mut Catalog, shards: u32, replicas: u32) {
        let columns = vec![ColumnSpec { name: "id".into(), ty: ColumnType::Int64 }];
        let (shards, replicas) = (Some(shards), Some(replicas));
        let spec = TableSpec { columns, key: vec!["id".into()], shards, replicas, ..TableSpec::default() };
        let table = Table::create(TableId(0), &format!("t{}", catalog.last_id), &spec, 3).unwrap();
        let assignments = Planner::new(catalog, |_| true).place(&table).unwrap();
        let new = NewTable { table, token_salt: 0, era: 0, assignments, restored_by: None };
        apply(catalog, Change::CreateTable(Box::new(new)));
    }

    fn settle(catalog: &mut Catalog) {
        let goals = Planner::new(catalog, |_| true).plan();
        apply(catalog, Change::SetGoals(goals.clone()));
        for Goal { table, shard, epoch, .. } in goals {
            apply(catalog, Change::FinishMove { table, shard, epoch: epoch + 1 });
        }
        assert!(Planner::new(catalog, |_| true).plan().is_empty(), "a plan that was carried out left work");
    }

    #[test]
    fn growing_and_draining_end_even_and_spread_over_zones() {
        for seed in 0..200 {
            let mut rng = StdRng::seed_from_u64(seed);
            let (mut catalog, zones) = (Catalog::default(), [0, 3][seed as usize % 2]);
            (1..=3).for_each(|id| admit(&mut catalog, id, zones));
            for _ in 0..rng.random_range(1..6) {
                create(&mut catalog, rng.random_range(1..12), rng.random_range(1..=3));
            }
            for id in 4..rng.random_range(5..10) {
                admit(&mut catalog, id, zones);
                settle(&mut catalog);
            }
            apply(&mut catalog, Change::Drain(NodeId(1)));
            settle(&mut catalog);
            assert!(!catalog.holds_anything(NodeId(1)), "seed {seed}");
            for record in catalog.live_tables() {
                for placement in &record.shards {
                    let spread: BTreeSet<u64> = placement.nodes.iter().map(|node| node.0 % 3).collect();
                    assert_eq!(placement.nodes.len(), record.table.replicas as usize, "seed {seed}");
                    assert!(placement.nodes.contains(&placement.leader), "seed {seed}");
                    assert!(zones == 0 || spread.len() == placement.nodes.len(), "seed {seed}");
                }
                let held = |node| record.shards.iter().filter(|placement| placement.is_held_by(node)).count();
                let led = |node| record.shards.iter().filter(|placement| placement.leader == node).count();
                for counts in [catalog.staying().map(held).collect::<Vec<_>>(), catalog.staying().map(led).collect()] {
                    let gap = counts.iter().max().unwrap() - counts.iter().min().unwrap();
                    assert!(zones > 0 || gap <= 1, "seed {seed}: {counts:?}");
                }
            }
        }
    }

    #[test]
    fn a_copy_bound_for_a_dead_node_goes_elsewhere_and_nothing_else_moves() {
        let mut catalog = Catalog::default();
        (1..=3).for_each(|id| admit(&mut catalog, id, 0));
        create(&mut catalog, 4, 3);
        admit(&mut catalog, 4, 0);
        assert!(
            Planner::new(&catalog, |node| node.0 != 3)
                .plan()
                .iter()
                .all(|goal| !goal.assignment.nodes.contains(&NodeId(4)))
        );
        let goals = Planner::new(&catalog, |_| true).plan();
        apply(&mut catalog, Change::SetGoals(goals));
        let undone = Planner::new(&catalog, |node| node.0 != 4).plan();
        assert!(undone.len() >= 3 && undone.iter().all(|goal| !goal.assignment.nodes.contains(&NodeId(4))));
    }
}
