//! Makes a codebook from a sample of a table.
//!
//! One node trains and the result is replicated, so nothing here affects whether replicas agree.

mod calibrate;
mod kmeans;
mod parallel;

use std::borrow::Cow;

use lockstep_model::{Error, Metric, Result};
use rand::prelude::*;

use crate::codebook::{Codebook, point_of};
use crate::kernel::GROUP;

/// The fewest vectors that a codebook can be made from.
pub const MIN_TRAINING_ROWS: usize = 256;

const MAX_SAMPLE_ROWS: usize = 1 << 15;
const MAX_SAMPLE_BYTES: usize = 96 << 20;
/// A codebook travels in one log entry, and centroids are most of it.
const MAX_CENTROID_BYTES: usize = 2 << 20;
const MIN_SAMPLE_ROWS_PER_CELL: usize = 16;
/// The rows that are kept out of training, to serve as the queries of calibration.
const MAX_HELD_OUT_ROWS: usize = 512;

/// How many vectors are worth passing to [`train`].
pub fn sample_rows(dimensions: usize) -> usize {
    (MAX_SAMPLE_BYTES / size_of::<f32>() / dimensions.max(1)).min(MAX_SAMPLE_ROWS)
}

/// Trains on `sample`, the concatenated vectors of a uniform sample of a table of `table_rows` rows.
pub fn train(metric: Metric, dimensions: usize, mut sample: Vec<f32>, table_rows: u64) -> Result<Codebook> {
    if dimensions == 0 || !sample.len().is_multiple_of(dimensions) || sample.len() / dimensions < MIN_TRAINING_ROWS {
        let values = sample.len();
        let needed = format!("at least {MIN_TRAINING_ROWS} whole vectors of {dimensions} dimensions");
        return Err(Error::internal(format!("cannot train on {values} values: it takes {needed}")));
    }
    for vector in sample.chunks_exact_mut(dimensions) {
        if let Cow::Owned(point) = point_of(metric, vector) {
            vector.copy_from_slice(&point);
        }
    }
    let mut rng = StdRng::seed_from_u64(table_rows);
    let mut points: Vec<&[f32]> = sample.chunks_exact(dimensions).collect();
    points.shuffle(&mut rng);
    let (queries, points) = points.split_at((points.len() / 8).min(MAX_HELD_OUT_ROWS));

    let cells = kmeans::cells(points, cell_count(table_rows, points.len(), dimensions), &mut rng);
    let mut codebook = Codebook::uncalibrated(metric, cells, kmeans::quantizer(points, &mut rng));
    codebook.calibration = calibrate::measure(&codebook, points, queries)?;
    Ok(codebook)
}

/// Ranking the cells and scanning them cost about the same when cells grow as the root of the rows.
fn cell_count(table_rows: u64, sample_rows: usize, dimensions: usize) -> usize {
    let wanted = 2 * table_rows.isqrt() as usize;
    let affordable = (sample_rows / MIN_SAMPLE_ROWS_PER_CELL).min(MAX_CENTROID_BYTES / dimensions);
    wanted.min(affordable).max(1).next_multiple_of(GROUP)
}

#[cfg(test)]
mod tests {
    use lockstep_model::{Blob, RowMask};

    use super::*;
    use crate::testing::{Case, METRICS, coded};
    use crate::{Address, Codes, Demand, Encoder, Nearest};

    #[test]
    fn the_default_effort_reaches_the_promised_recall() {
        const ROWS: usize = 12_000;
        for (metric, dimensions) in METRICS.into_iter().flat_map(|metric| [(metric, 3), (metric, 70)]) {
            let case = Case::sampled(7, metric, dimensions, ROWS, ROWS / 3);
            let codes = case.codes(&Vec::from_iter(0..ROWS));
            for (k, one_in) in [(1, 1), (10, 1), (100, 1), (10, 5)] {
                let mask = RowMask::from_rows(ROWS, (0..ROWS as u32).step_by(one_in));
                let demand = Demand { k, effort: 1.0, overfetch: 1.0, rows: ROWS, matches: mask.count() };
                let budget = case.codebook.plan(&demand).expect("approximate search is worth it");
                let mut found = 0;
                for query in &case.queries {
                    let rank = |rows: Vec<u32>| {
                        let offer = |row| (Address { source: 0, row }, &case.rows[row as usize][..]);
                        let mut nearest = Nearest::new(metric, query, k);
                        nearest.offer(&Vec::from_iter(rows.into_iter().map(offer)));
                        nearest.finish()
                    };
                    let shortlist = case.codebook.shortlist(query, &[coded(0, &codes, &mask)], budget).unwrap();
                    let last = rank(mask.rows().collect())[k - 1].distance;
                    let answer = rank(shortlist.rows.iter().map(|address| address.row).collect());
                    found += answer[..k].iter().filter(|neighbour| neighbour.distance <= last).count();
                }
                let recall = found as f64 / (k * case.queries.len()) as f64;
                assert!(recall >= 0.95, "{metric:?}, {dimensions} dimensions, k {k}, one in {one_in}: {recall}");
            }
        }
    }

    #[test]
    fn degenerate_and_extreme_samples_still_give_a_usable_codebook() {
        let mut rng = StdRng::seed_from_u64(0);
        for metric in METRICS {
            for (low, high) in [(0.0, 0.0), (3.0, 3.0), (-1e-42, 1e-42), (-1e-18, 1e-18), (-4e17, 4e17)] {
                let sample: Vec<f32> = (0..5 * MIN_TRAINING_ROWS).map(|_| rng.random_range(low..=high)).collect();
                let codebook = train(metric, 5, sample.clone(), 1_000_000).unwrap();
                let codebook = Codebook::from_bytes(&codebook.to_bytes()).unwrap();
                let mut encoder = Encoder::new(&codebook);
                (0..).zip(sample.chunks(5)).for_each(|(row, vector)| encoder.push(row, vector));
                let codes = Codes::open(&codebook, Blob::in_memory(encoder.finish())).unwrap();
                let (mask, budget) = (RowMask::all(MIN_TRAINING_ROWS), crate::Budget { candidates: 10, shortlist: 10 });
                let found = codebook.shortlist(&[4e17; 5], &[coded(0, &codes, &mask)], budget).unwrap();
                assert!(found.rows.len() >= 10, "{metric:?}, {high}");
            }
        }
        assert!(train(Metric::L2, 5, vec![1.0; 50], 10).is_err());
    }
}
