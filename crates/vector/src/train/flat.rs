//! Trains a codebook in the first release's format, for a cluster that still has nodes of that build, and measures how
//! far it must be searched.
//!
//! A neighbour is lost if its cell is not visited, or if its estimate misses the shortlist. Each
//! limit is set to lose 1% of them, which leaves recall at 0.98 or more on the held-out queries.

use lockstep_model::{Blob, Corrupt, Error, Result};
use rand::prelude::*;

use super::exact::exact_neighbours;
use super::{Population, kmeans, parallel};
use crate::Neighbour;
use crate::codes::{CodeWriter, Codes};
use crate::distance::cost_under;
use crate::flat::FlatCodebook;
use crate::flat::calibration::{Calibration, Need};
use crate::kernel::{BLOCK_ROWS, GROUP, kernels};

/// Such a codebook travels in one log entry, and centroids are most of it.
const MOST_CENTROID_BYTES: usize = 2 << 20;
const FEWEST_POINTS_PER_CELL: usize = 16;
const NEIGHBOUR_COUNTS: [usize; 5] = [1, 3, 10, 40, 200];
const SHARE_FOUND: f64 = 0.99;

/// The smallest budget that finds one neighbour of one query.
struct Reach {
    candidates: usize,
    shortlist: usize,
}

pub(super) fn train(
    population: &Population,
    points: &[&[f32]],
    queries: &[&[f32]],
    rng: &mut StdRng,
) -> Result<FlatCodebook> {
    let affordable = (points.len() / FEWEST_POINTS_PER_CELL).min(MOST_CENTROID_BYTES / population.dimensions);
    let count = (2 * population.rows.isqrt() as usize).min(affordable).max(1).next_multiple_of(GROUP);
    let (cells, quantizer) = (kmeans::cells(points, count, None, rng), kmeans::quantizer(points, rng));
    let mut codebook = FlatCodebook::uncalibrated(population.metric, cells, quantizer);
    codebook.calibration = measure(&codebook, points, queries)?;
    Ok(codebook)
}

fn measure(codebook: &FlatCodebook, points: &[&[f32]], queries: &[&[f32]]) -> Result<Calibration> {
    let counts = NEIGHBOUR_COUNTS.into_iter().filter(|&count| count <= points.len() / 4);
    let truths = exact_neighbours(codebook.metric, points, queries, counts.clone().max().unwrap_or(1));
    let reaches = reaches(codebook, points, queries, &truths).map_err(|error| Error::internal(error.to_string()))?;
    let mut needs: Vec<Need> = Vec::new();
    for count in counts {
        let enough = |limit: fn(&Reach) -> usize| {
            let mut limits: Vec<usize> = reaches.iter().flat_map(|query| query.iter().take(count).map(limit)).collect();
            limits.sort_unstable();
            limits.get((limits.len() as f64 * SHARE_FOUND) as usize).map_or(points.len(), |&limit| limit) as f64
        };
        let (candidates, shortlist) = (enough(|reach| reach.candidates), enough(|reach| reach.shortlist));
        // Chance must not make more neighbours look easier to find than fewer.
        let least = needs.last().map_or((0.0, 0.0), |fewer| (fewer.candidates, fewer.shortlist));
        needs.push(Need {
            neighbours: count as f64,
            candidates: candidates.max(least.0),
            shortlist: shortlist.max(least.1),
        });
    }
    Ok(Calibration { sample_rows: points.len(), needs })
}

fn reaches(
    codebook: &FlatCodebook,
    points: &[&[f32]],
    queries: &[&[f32]],
    truths: &[Vec<Neighbour>],
) -> Result<Vec<Vec<Reach>>, Corrupt> {
    let mut writer = CodeWriter::new(codebook.shape());
    (0..).zip(points).for_each(|(row, point)| codebook.encode(row, point, &mut writer));
    let codes = Codes::open(codebook.shape(), Blob::in_memory(writer.finish()))?;
    let cases: Vec<_> = queries.iter().zip(truths).collect();
    let reaches = parallel::map(&cases, |(query, truth)| reaches_of(codebook, &codes, points.len(), query, truth));
    reaches.into_iter().collect()
}

fn reaches_of(
    codebook: &FlatCodebook,
    codes: &Codes,
    rows: usize,
    query: &[f32],
    truth: &[Neighbour],
) -> Result<Vec<Reach>, Corrupt> {
    let (table, _) = codebook.quantizer.lookup_table(query, cost_under(codebook.metric));
    // For each row: the rows in the cells visited before its own, and its estimate.
    let (mut visits, mut seen) = (vec![(0, 0); rows], 0);
    let mut at_most = vec![0; usize::from(u16::MAX) + 1];
    let mut estimates = Vec::new();
    for cell in codebook.cells.by_promise(query, cost_under(codebook.metric)) {
        let Some(cell) = codes.cell(cell)? else { continue };
        estimates.resize(cell.blocks.len() / table.len(), [0; BLOCK_ROWS]);
        for (block, estimates) in cell.blocks.chunks_exact(table.len()).zip(&mut estimates) {
            kernels().estimate(&table, block, block, 0, estimates);
        }
        for (row, &estimate) in cell.rows.iter().zip(&estimates.as_flattened()[cell.skipped..]) {
            visits[u32::from_le_bytes(*row) as usize] = (seen, usize::from(estimate));
            at_most[usize::from(estimate)] += 1;
        }
        seen += cell.rows.len();
    }
    for estimate in 1..at_most.len() {
        at_most[estimate] += at_most[estimate - 1];
    }
    let reach = |neighbour: &Neighbour| {
        let (before, estimate) = visits[neighbour.address.row as usize];
        Reach { candidates: before + 1, shortlist: estimate.checked_sub(1).map_or(0, |lower| at_most[lower]) + 1 }
    };
    Ok(truth.iter().map(reach).collect())
}
