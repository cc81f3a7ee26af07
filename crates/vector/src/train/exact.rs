//! The true neighbours of the queries that a codebook is measured with.

use lockstep_model::Metric;
use lockstep_model::vectors::Vector;

use super::parallel;
use crate::{Address, Nearest, Neighbour, Panel};

/// Points are unit vectors under `cosine`, where L2 ranks the same and can cut its sums short.
pub(super) fn between_points(metric: Metric) -> Metric {
    if metric == Metric::Cosine { Metric::L2 } else { metric }
}

/// A neighbour's row is its place in `points`, and its distance is the one [`between_points`].
pub(super) fn exact_neighbours(metric: Metric, points: &[&[f32]], queries: &[&[f32]], k: usize) -> Vec<Vec<Neighbour>> {
    let metric = between_points(metric);
    let rows = Vec::from_iter((0..).zip(points).map(|(row, point)| (Address { source: 0, row }, Vector::F32(point))));
    parallel::map_shares(queries, |queries| {
        let mut panel = Panel(queries.iter().map(|query| Nearest::new(metric, query, k)).collect());
        panel.offer(&rows);
        panel.0.into_iter().map(Nearest::finish).collect()
    })
}
