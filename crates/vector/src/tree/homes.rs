//! Chooses the two cells of a row.
//!
//! A search misses a row in its nearest cell when the query lies along the row's residual. So the second cell is the one
//! that best combines being near with having a residual at a right angle to the first, as in ScaNN's SOAR.
//!
//! Invariant: the choice depends on the row and the tree alone.

use super::nodes::{Node, Tree};
use super::walk::Walk;
use crate::kernel::{Cost, kernels};
use crate::nearest::sortable;

/// How many nodes of cells are looked through for a row, and for a point of training.
const BEAM: usize = 8;
const SHORT_BEAM: usize = 4;
const LEAN: f32 = 0.3;
/// What the part of the second residual that lies along the first counts for, on top of its length.
const ALIGNMENT_WEIGHT: f32 = 1.5;

pub(crate) struct Home {
    pub cell: u32,
    pub centroid: Vec<f32>,
}

/// Nodes of cells, each with its first cell and a cost for each cell.
type Beam<'a> = [(&'a Node, u32, &'a [f32])];

impl Tree {
    /// The nearest cell that a short look finds.
    pub fn nearest(&self, point: &[f32]) -> Home {
        let mut walk = Walk::new(self, point, Cost::SquaredDistance, LEAN);
        let beam = Vec::from_iter(walk.beam(SHORT_BEAM));
        cheapest(&beam, &all_costs(&beam)).0
    }

    pub fn homes(&self, point: &[f32]) -> [Home; 2] {
        let mut walk = Walk::new(self, point, Cost::SquaredDistance, LEAN);
        let beam = Vec::from_iter(walk.beam(BEAM));
        let costs = all_costs(&beam);
        let (first, place) = cheapest(&beam, &costs);

        let mut losses = Vec::with_capacity(costs.len());
        for (node, ..) in &beam {
            node.children.append_costs(&first.centroid, Cost::SquaredDistance, &mut losses);
        }
        let nearest = costs[place].max(f32::MIN_POSITIVE);
        for (loss, &cost) in losses.iter_mut().zip(&costs) {
            // The product of the two residuals, from the three sides of their triangle.
            let product = (nearest + cost - *loss) / 2.0;
            *loss = cost + ALIGNMENT_WEIGHT * (product / nearest * product).min(cost);
        }
        losses[place] = f32::INFINITY;
        [first, cheapest(&beam, &losses).0]
    }
}

fn all_costs(beam: &Beam) -> Vec<f32> {
    Vec::from_iter(beam.iter().map(|&(.., costs)| costs)).concat()
}

/// The cell that has the lowest of `costs`, and its place there.
fn cheapest(beam: &Beam, costs: &[f32]) -> (Home, usize) {
    let place = kernels().first_lowest(&Vec::from_iter(costs.iter().map(|&cost| sortable(cost))));
    let (mut nodes, mut child) = (beam, place);
    while child >= nodes[0].2.len() {
        (nodes, child) = (&nodes[1..], child - nodes[0].2.len());
    }
    let (node, first, _) = nodes[0];
    (Home { cell: first + child as u32, centroid: node.children.centroid(child) }, place)
}
