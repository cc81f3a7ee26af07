//! Goes through the cells of a tree from the nearest to a point on, and opens a branch only when its turn has come.
//!
//! A branch's turn comes at the cost that its best cell is likely to have. That would be a true bound if a cell could
//! lie straight towards the point. In many dimensions none does, and the *lean* is the cosine that is assumed instead.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::nodes::{Below, Branch, Node, Tree};
use crate::distance::length;
use crate::kernel::{Cost, kernels};
use crate::nearest::sortable;

/// The turn of a child that has had it.
const TAKEN: u32 = u32::MAX;

pub(crate) struct Walk<'a> {
    tree: &'a Tree,
    point: &'a [f32],
    point_length: f32,
    cost: Cost,
    lean: f32,
    latest_turn: f32,
    opened: Vec<Opened<'a>>,
    /// For the children of the opened nodes: their costs, and the same as [`sortable`] bits until they are taken.
    costs: Vec<f32>,
    turns: Vec<u32>,
    /// For each opened node, its next turn, its number in `opened`, and the child whose turn that is.
    queue: BinaryHeap<Reverse<(u32, u32, u32)>>,
}

struct Opened<'a> {
    node: &'a Node,
    /// In `costs` and `turns`.
    children: Range<usize>,
    step: f32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Visit {
    pub cell: u32,
    pub cost: f32,
    /// The standard deviation of the error in `cost`.
    pub rounding: f32,
}

impl<'a> Walk<'a> {
    pub fn new(tree: &'a Tree, point: &'a [f32], cost: Cost, lean: f32) -> Self {
        let (costs, turns) = (Vec::with_capacity(1024), Vec::with_capacity(1024));
        let (opened, queue, point_length) = (Vec::with_capacity(16), BinaryHeap::with_capacity(16), length(point));
        let mut walk =
            Self { tree, point, point_length, cost, lean, latest_turn: f32::MIN, opened, costs, turns, queue };
        walk.open(tree.nodes.len() - 1);
        walk
    }

    /// The next cell, unless its turn comes after `limit`.
    pub fn next(&mut self, limit: f32) -> Option<Visit> {
        while let Some(turn) = self.next_turn().filter(|&turn| turn <= limit) {
            self.latest_turn = self.latest_turn.max(turn);
            let (number, child) = self.take()?;
            self.enqueue(number);
            let Opened { node, ref children, step } = self.opened[number];
            match &node.below {
                Below::Branches(branches) => self.open(branches[child].node as usize),
                Below::Cells { first } => {
                    let (cost, rounding) = (self.costs[children.start + child], node.children.rounding(child, step));
                    return Some(Visit { cell: first + child as u32, cost, rounding });
                }
            }
        }
        None
    }

    /// The least limit under which the walk would have come this far.
    pub fn latest_turn(&self) -> f32 {
        self.latest_turn
    }

    /// How many centroids it has compared with the point.
    pub fn compared(&self) -> usize {
        self.costs.len()
    }

    /// The cost of the next cell, or the likely one of the next branch.
    fn next_turn(&self) -> Option<f32> {
        let &Reverse((_, number, child)) = self.queue.peek()?;
        Some(self.costs[self.opened[number as usize].children.start + child as usize])
    }

    /// Opens the `count` most promising nodes of cells, and gives each with its first cell and its cells' costs.
    pub(super) fn beam(&mut self, count: usize) -> impl Iterator<Item = (&'a Node, u32, &[f32])> {
        let mut left = count;
        while let Some((number, child)) = self.take().filter(|_| left > 0) {
            if let Below::Branches(branches) = &self.opened[number].node.below {
                let node = branches[child].node as usize;
                left -= usize::from(matches!(self.tree.nodes[node].below, Below::Cells { .. }));
                self.enqueue(number);
                self.open(node);
            }
        }
        self.opened.iter().filter_map(|opened| match opened.node.below {
            Below::Cells { first } => Some((opened.node, first, &self.costs[opened.children.clone()])),
            Below::Branches(_) => None,
        })
    }

    fn open(&mut self, node: usize) {
        let (node, start) = (&self.tree.nodes[node], self.costs.len());
        let step = node.children.append_costs(self.point, self.cost, &mut self.costs);
        if let Below::Branches(branches) = &node.below {
            for (at, branch) in (start..).zip(branches) {
                self.costs[at] = self.likely_best(self.costs[at], branch);
            }
        }
        self.turns.extend(self.costs[start..].iter().map(|&cost| sortable(cost)));
        self.opened.push(Opened { node, children: start..self.costs.len(), step });
        self.enqueue(self.opened.len() - 1);
    }

    fn likely_best(&self, cost: f32, branch: &Branch) -> f32 {
        match self.cost {
            Cost::NegatedProduct => cost - 2.0 * self.lean * self.point_length * branch.outer,
            Cost::SquaredDistance => {
                let pull = self.lean * cost.max(0.0).sqrt();
                let offset = pull.max(branch.inner).min(branch.outer);
                cost + offset * (offset - 2.0 * pull)
            }
        }
    }

    fn enqueue(&mut self, number: usize) {
        let turns = &self.turns[self.opened[number].children.clone()];
        let child = kernels().first_lowest(turns);
        if turns[child] != TAKEN {
            self.queue.push(Reverse((turns[child], number as u32, child as u32)));
        }
    }

    fn take(&mut self) -> Option<(usize, usize)> {
        let Reverse((_, number, child)) = self.queue.pop()?;
        self.turns[self.opened[number as usize].children.start + child as usize] = TAKEN;
        Some((number as usize, child as usize))
    }
}
