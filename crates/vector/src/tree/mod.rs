//! Codebooks whose cells are the leaves of a tree, so that finding the nearest few of very many stays cheap.
//!
//! A row lies in two cells (`homes`), and in each has a code for its *residual*, its offset from the centroid. The code
//! holds the residual's direction, and the row's [`Terms`] hold its length and how far the code is off. So a row can be
//! ruled out with a known risk, whether its neighbourhood is tight or loose and whether or not it is like the rows that
//! were trained on. A `search` takes cells from a `walk` of the `nodes`, nearest first, until
//! `stopping` ends it.
//!
//! Here a *cost* is a squared distance between points or, under `dot`, twice their negated product.

mod homes;
mod nodes;
mod search;
mod stopping;
#[cfg(test)]
mod tests;
mod walk;

use lockstep_model::{Metric, codec};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

pub(crate) use self::nodes::{Outline, Tree};
pub(crate) use self::search::{ENTRIES_PER_ROW, Estimator};
pub(crate) use self::stopping::{Progress, Tuning};
pub(crate) use self::walk::Walk;
use crate::codes::{CodeWriter, Shape, Terms};
use crate::distance::{difference, length, point_of};
use crate::kernel::kernels;
use crate::quantizer::Quantizer;

/// Covers the fields below, and the arithmetic that turns a row into its cells and codes.
pub(crate) const FORMAT: u32 = 2;

/// The cosine between a residual and its code below which the code tells nothing.
const POOREST_FIT: f32 = 0.3;

#[derive(Serialize, Deserialize)]
pub(crate) struct TreeCodebook {
    pub metric: Metric,
    pub tree: Tree,
    /// A query's lookup table is made relative to this point, so that its eight bits go to what tells rows apart.
    pub origin: Vec<f32>,
    /// Of residuals that are scaled to unit length.
    quantizer: Quantizer,
    pub tuning: Tuning,
    /// Tells this codebook's codes from any other's.
    fingerprint: u64,
}

impl TreeCodebook {
    pub fn untuned(metric: Metric, tree: Tree, mean: Vec<f32>, quantizer: Quantizer) -> Self {
        // Moving the origin would change the order of products.
        let origin = if metric == Metric::Dot { vec![0.0; mean.len()] } else { mean };
        let fingerprint = xxh3_64(&codec::encode(&(metric, &tree, &origin, &quantizer)));
        Self { metric, tree, origin, quantizer, tuning: Tuning::default(), fingerprint }
    }

    pub fn is_well_formed(&self) -> bool {
        self.tree.is_well_formed(self.origin.len()) && self.quantizer.is_well_formed(self.origin.len())
    }

    pub fn shape(&self) -> Shape {
        let (cells, subspaces) = (self.tree.cell_count(), self.quantizer.subspaces());
        Shape { format: FORMAT, fingerprint: self.fingerprint, cells, subspaces }
    }

    pub fn encode(&self, row: u32, vector: &[f32], writer: &mut CodeWriter) {
        let point = point_of(self.metric, vector);
        for home in self.tree.homes(&point) {
            let (code, terms) = self.encode_residual(&point, &home.centroid);
            writer.push(home.cell, row, &code, Some(terms));
        }
    }

    /// With residual `r` and decoded direction `w`, a query's squared distance from the point is about
    /// `|q − c|² + |r|² − 2 × scale × (q − c)·w`. The bias is the part of that which does not depend on the query.
    fn encode_residual(&self, point: &[f32], centroid: &[f32]) -> (Vec<u8>, Terms) {
        let (sums, residual) = (&kernels().floats, difference(point, centroid));
        let (size, direction) = (length(&residual), point_of(Metric::Cosine, &residual));
        let code = self.quantizer.encode(&direction);
        let mut decoded = self.quantizer.decode(&code);
        let (along, square) = sums.product_and_square(&direction, &decoded);
        // This scale leaves the error at a right angle to the residual, where the nearest queries feel it least.
        let scale = Terms::rounded(if along > POOREST_FIT * square.sqrt() { size / along } else { 0.0 });
        decoded.iter_mut().for_each(|value| *value *= scale);
        let bias = match self.metric {
            Metric::Dot => 0.0,
            _ => size * size + 2.0 * sums.product(&difference(centroid, &self.origin), &decoded),
        };
        (code, Terms::new(bias, scale, sums.squared_distance(&residual, &decoded, f32::INFINITY).sqrt()))
    }
}
