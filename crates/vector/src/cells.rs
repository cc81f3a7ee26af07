//! The centroids that divide the space into cells, held in seven bits a value.
//!
//! The rounded values *are* the centroids, and a point is rounded to bytes before it is compared
//! with them. That makes the comparison an integer product: exact on any CPU, and four times
//! smaller in the cache than floats. Cells only steer the search, so the rounding costs no accuracy.

use serde::{Deserialize, Serialize};

use crate::aligned::AlignedBytes;
use crate::distance::difference;
use crate::kernel::{Cost, GROUP, QUAD, kernels};
use crate::nearest::sortable;

/// The stored value that stands for zero.
const ZERO: i32 = 64;

#[derive(Serialize, Deserialize)]
pub(crate) struct Cells {
    /// Centroids are relative to this point, so that their few bits go to what tells them apart.
    origin: Vec<f32>,
    /// Laid out for [`crate::kernel::Kernels::centroid_products`].
    values: AlignedBytes,
    /// For each centroid, the size of one step of its values.
    steps: Vec<f32>,
    /// For each centroid, half its squared length.
    half_squares: Vec<f32>,
}

/// A point rounded to bytes, padded to whole quads.
pub(crate) struct Narrow {
    values: Vec<i8>,
    step: f32,
    sum: i32,
}

impl Narrow {
    pub fn new(point: &[f32]) -> Self {
        let mut values = vec![0; point.len().next_multiple_of(QUAD)];
        let step = kernels().narrow(point, &mut values);
        Self { sum: values.iter().copied().map(i32::from).sum(), values, step }
    }

    pub fn relative(point: &[f32], origin: &[f32]) -> Self {
        Self::new(&difference(point, origin))
    }

    pub fn values(&self) -> impl Iterator<Item = f32> {
        self.values.iter().map(|&value| f32::from(value) * self.step)
    }
}

impl Cells {
    /// `centroids` are relative to `origin`, and their number is a multiple of [`GROUP`].
    pub fn new(origin: &[f32], centroids: &[Vec<f32>]) -> Self {
        let padded = origin.len().next_multiple_of(QUAD);
        let values = AlignedBytes::filled(ZERO as u8, centroids.len() * padded);
        let mut cells = Self { origin: origin.to_vec(), values, steps: Vec::new(), half_squares: Vec::new() };
        for (cell, centroid) in centroids.iter().enumerate() {
            let largest = centroid.iter().fold(0.0, |largest, value| value.abs().max(largest));
            let step = (largest / (ZERO - 1) as f32).max(f32::MIN_POSITIVE);
            let group = &mut cells.values[cell / GROUP * GROUP * padded..];
            let mut square = 0.0;
            for (dimension, value) in centroid.iter().enumerate() {
                let steps = (value / step).round();
                group[(dimension / QUAD * GROUP + cell % GROUP) * QUAD + dimension % QUAD] =
                    (steps as i32 + ZERO) as u8;
                square += (steps * step) * (steps * step);
            }
            cells.steps.push(step);
            cells.half_squares.push(square / 2.0);
        }
        cells
    }

    pub fn count(&self) -> usize {
        self.steps.len()
    }

    pub fn dimensions(&self) -> usize {
        self.origin.len()
    }

    pub fn is_well_formed(&self) -> bool {
        (self.count() > 0 && self.count().is_multiple_of(GROUP) && self.half_squares.len() == self.count())
            && self.values.len() == self.count() * self.dimensions().next_multiple_of(QUAD)
            && self.values.iter().all(|&value| value < 128)
    }

    /// The cell that holds `point`.
    pub fn assign(&self, point: &[f32]) -> u32 {
        self.nearest(&Narrow::relative(point, &self.origin))
    }

    /// The cell of a point that is already relative to the origin.
    pub fn nearest(&self, point: &Narrow) -> u32 {
        kernels().first_lowest(&self.ranks(point, Cost::SquaredDistance)) as u32
    }

    pub fn centroid(&self, cell: usize) -> Vec<f32> {
        let padded = self.dimensions().next_multiple_of(QUAD);
        let quads = self.values[cell / GROUP * GROUP * padded..][..GROUP * padded].as_chunks::<QUAD>().0;
        let own = Vec::from_iter(quads.as_chunks::<GROUP>().0.iter().map(|quads| quads[cell % GROUP]));
        let value = |(&value, origin): (&u8, &f32)| (i32::from(value) - ZERO) as f32 * self.steps[cell] + origin;
        own.as_flattened().iter().zip(&self.origin).map(value).collect()
    }

    /// Appends the cost of each centroid: its squared distance from `point`, or twice their negated product. Gives the
    /// step to which `point` was rounded for that.
    pub fn append_costs(&self, point: &[f32], cost: Cost, costs: &mut Vec<f32>) -> f32 {
        let sums = &kernels().floats;
        let (narrow, common, length_weight) = match cost {
            Cost::SquaredDistance => {
                (Narrow::relative(point, &self.origin), sums.squared_distance(point, &self.origin, f32::INFINITY), 1.0)
            }
            Cost::NegatedProduct => (Narrow::new(point), -2.0 * sums.product(point, &self.origin), 0.0),
        };
        let start = costs.len();
        costs.resize(start + self.count(), 0.0);
        kernels().centroid_products(&narrow.values, &self.values, bytemuck::cast_slice_mut(&mut costs[start..]));
        for ((cost, step), half_square) in costs[start..].iter_mut().zip(&self.steps).zip(&self.half_squares) {
            let product = cost.to_bits().cast_signed().wrapping_sub(ZERO * narrow.sum) as f32 * narrow.step * step;
            *cost = common + 2.0 * (length_weight * half_square - product);
        }
        narrow.step
    }

    /// The standard deviation of the error in a cell's cost, for a point that was rounded to `step`.
    pub fn rounding(&self, cell: usize, step: f32) -> f32 {
        step * (self.half_squares[cell] * (2.0 / 3.0)).sqrt()
    }

    /// Every cell, the most promising for `query` first. Cells are sorted as they are asked for.
    pub fn by_promise(&self, query: &[f32], cost: Cost) -> impl Iterator<Item = u32> + use<> {
        let point = match cost {
            Cost::SquaredDistance => Narrow::relative(query, &self.origin),
            Cost::NegatedProduct => Narrow::new(query),
        };
        let ranks = self.ranks(&point, cost).into_iter().enumerate();
        let mut order: Vec<u64> = ranks.map(|(cell, rank)| u64::from(rank) << 32 | cell as u64).collect();
        let mut sorted = 0;
        (0..order.len()).map(move |next| {
            if next == sorted {
                let rest = &mut order[sorted..];
                let more = (3 * sorted).max(GROUP).min(rest.len());
                rest.select_nth_unstable(more - 1).0.sort_unstable();
                sorted += more;
            }
            order[next] as u32
        })
    }

    /// For each cell, bits that sort as its centroid's cost does. Terms common to all are left out.
    fn ranks(&self, point: &Narrow, cost: Cost) -> Vec<u32> {
        let mut ranks = vec![0; self.count()];
        kernels().centroid_products(&point.values, &self.values, bytemuck::cast_slice_mut(&mut ranks));
        let length_weight = if cost == Cost::SquaredDistance { 1.0 } else { 0.0 };
        let (offset, point_step) = (ZERO * point.sum, point.step);
        for ((rank, step), half_square) in ranks.iter_mut().zip(&self.steps).zip(&self.half_squares) {
            let product = (*rank as i32).wrapping_sub(offset) as f32 * point_step * step;
            *rank = sortable(length_weight * half_square - product);
        }
        ranks
    }
}
