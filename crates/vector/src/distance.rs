//! The distance that a query reports, for each metric.
//!
//! Invariant: for vectors within the norm limit it is finite and never −0.0, so its order is total.

use std::borrow::Cow;

use lockstep_model::Metric;
use lockstep_model::vectors::Vector;

use crate::kernel::{Cost, Kernels, Sums, kernels};

/// The distance between two vectors of one length.
pub fn distance(metric: Metric, query: &[f32], row: &[f32]) -> f32 {
    Ruler::new(metric, query).measure(Vector::F32(row), f32::INFINITY)
}

/// The point that stands for `vector` in a codebook. Among unit vectors, cosine ranks as L2 does.
pub(crate) fn point_of(metric: Metric, vector: &[f32]) -> Cow<'_, [f32]> {
    if metric != Metric::Cosine {
        return Cow::Borrowed(vector);
    }
    let length = length(vector);
    let scale = if length == 0.0 { 0.0 } else { 1.0 / length };
    vector.iter().map(|value| value * scale).collect()
}

pub(crate) fn length(vector: &[f32]) -> f32 {
    kernels().floats.product(vector, vector).sqrt()
}

pub(crate) fn difference(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}

/// Of at least one point.
pub(crate) fn mean<'a>(points: impl ExactSizeIterator<Item = &'a [f32]>) -> Vec<f32> {
    let (count, mut sums) = (points.len() as f64, Vec::new());
    for point in points {
        sums.resize(point.len(), 0.0);
        sums.iter_mut().zip(point).for_each(|(sum, &value)| *sum += f64::from(value));
    }
    sums.into_iter().map(|sum| (sum / count) as f32).collect()
}

/// Twice a distance under `cosine` is the squared distance of unit vectors, so all costs grow as twice a product does.
pub(crate) fn cost_of_distance(metric: Metric, distance: f32) -> f32 {
    if metric == Metric::L2 { distance * distance } else { 2.0 * distance }
}

/// What ranks points as `metric` ranks their vectors.
pub(crate) fn cost_under(metric: Metric) -> Cost {
    match metric {
        Metric::L2 | Metric::Cosine => Cost::SquaredDistance,
        Metric::Dot => Cost::NegatedProduct,
    }
}

/// Measures rows against one query.
pub(crate) struct Ruler<'a> {
    kernels: &'static Kernels,
    metric: Metric,
    query: &'a [f32],
    query_square: f64,
}

impl<'a> Ruler<'a> {
    pub fn new(metric: Metric, query: &'a [f32]) -> Self {
        let kernels = kernels();
        Self { kernels, metric, query, query_square: kernels.floats.product(query, query).into() }
    }

    /// The distance to `row` if it is at most `bound`, and otherwise some value above `bound`.
    #[inline]
    pub fn measure(&self, row: Vector, bound: f32) -> f32 {
        match row {
            Vector::F32(row) => self.measure_by(&self.kernels.floats, row, bound),
            Vector::F16(row) => self.measure_by(&self.kernels.halves, row, bound),
        }
    }

    #[inline]
    fn measure_by<T>(&self, sums: &Sums<T>, row: &[T], bound: f32) -> f32 {
        debug_assert_eq!(row.len(), self.query.len());
        match self.metric {
            Metric::L2 => {
                // Rounded up, so that the root of anything above it is above the bound.
                let limit = (bound.next_up() * bound.next_up()).next_up();
                sums.squared_distance(self.query, row, limit).sqrt()
            }
            Metric::Dot => 0.0 - sums.product(self.query, row),
            Metric::Cosine => {
                let (product, square) = sums.product_and_square(self.query, row);
                let lengths = (self.query_square * f64::from(square)).sqrt();
                // A column may hold zero vectors from before its cosine index. They point nowhere.
                if lengths == 0.0 { 1.0 } else { (1.0 - f64::from(product) / lengths).clamp(0.0, 2.0) as f32 }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::testing::METRICS;

    fn in_double_precision(metric: Metric, a: &[f32], b: &[f32]) -> f64 {
        let sum = |term: fn(f64, f64) -> f64| a.iter().zip(b).map(|(&a, &b)| term(a.into(), b.into())).sum::<f64>();
        match metric {
            Metric::L2 => sum(|a, b| (a - b) * (a - b)).sqrt(),
            Metric::Dot => -sum(|a, b| a * b),
            Metric::Cosine => 1.0 - sum(|a, b| a * b) / (sum(|a, _| a * a) * sum(|_, b| b * b)).sqrt(),
        }
    }

    #[test]
    fn distances_match_double_precision_across_the_allowed_norms() {
        for seed in 0..300 {
            let mut rng = StdRng::seed_from_u64(seed);
            let dimensions = *[1, 2, 37, 784, 16_384].choose(&mut rng).unwrap();
            let norm = *[1e-18, 1.0, 1e18].choose(&mut rng).unwrap();
            let mut draw = || {
                let vector: Vec<f64> = (0..dimensions).map(|_| rng.random_range(-1.0..1.0)).collect();
                let length = vector.iter().map(|value| value * value).sum::<f64>().sqrt();
                vector.iter().map(|value| (value / length * norm) as f32).collect::<Vec<f32>>()
            };
            let (a, b) = (draw(), draw());
            for (metric, unit) in [(Metric::L2, norm), (Metric::Dot, norm * norm), (Metric::Cosine, 1.0)] {
                let error = f64::from(distance(metric, &a, &b)) - in_double_precision(metric, &a, &b);
                assert!(error.abs() <= 1e-5 * unit, "{metric:?}, seed {seed}");
            }
            let opposite: Vec<f32> = a.iter().map(|value| -value).collect();
            assert_eq!([&a, &opposite].map(|row| distance(Metric::Cosine, &a, row)), [0.0, 2.0], "seed {seed}");
            assert!(distance(Metric::L2, &a, &opposite).is_finite(), "seed {seed}");
        }
    }

    #[test]
    fn zero_is_never_negative_and_a_zero_vector_is_no_nan() {
        let bits = METRICS.map(|metric| distance(metric, &[-1.0, 0.0], &[0.0, -0.0]).to_bits());
        assert_eq!(bits, [1.0, 1.0, 0.0].map(f32::to_bits));
    }
}
