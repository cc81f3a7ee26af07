//! The traffic between nodes, as a fault of the network picks it out.

use std::time::Duration;

use rand::prelude::*;

/// One direction of one connection.
#[derive(Clone, Copy)]
pub struct Flow {
    pub from: usize,
    pub to: usize,
    /// The end that opened the connection.
    pub dialler: usize,
}

impl Flow {
    pub fn touches(self, node: usize) -> bool {
        self.from == node || self.to == node
    }
}

#[derive(Clone, Copy)]
pub enum Passage {
    Open,
    Delayed(Duration),
    Cut,
}

/// Whether a flow is cut, given the node that the fault is about.
type IsCut = fn(Flow, usize) -> bool;

/// One of the ways to cut a node off in one direction, and its description.
pub fn one_way(rng: &mut StdRng) -> (&'static str, IsCut) {
    let ways: [(_, IsCut); _] = [
        ("is not heard", |flow, node| flow.from == node),
        ("hears nothing", |flow, node| flow.to == node),
        ("cannot call", |flow, node| flow.dialler == node),
        ("cannot be called", |flow, node| flow.touches(node) && flow.dialler != node),
    ];
    ways[rng.random_range(0..ways.len())]
}
