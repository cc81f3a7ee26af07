//! Measures a shard's approximate search against its exact one, with some of its own rows as the queries.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use lockstep_model::{IndexId, Position};
use lockstep_vector::{Nearest, Panel};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Search, VectorIndex, nearest, visit_vectors};
use crate::{ReadError, Reader, query};

/// A query finds its own row, which does not count, and ten more.
const K: usize = 11;
/// The recent rows are the newest one in this many.
const RECENT_ONE_IN: usize = 20;

/// Of the neighbours that were `wanted`, how many were `found`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecallCounts {
    pub found: u64,
    pub wanted: u64,
}

/// For `count` queries drawn from all rows, and for as many drawn from the recent ones. It reads every vector once.
pub fn measure_recall(reader: &Reader, id: IndexId, count: usize, seed: u64) -> Result<[RecallCounts; 2], ReadError> {
    let index = VectorIndex::of(reader.table(), id)?;
    let mut drawn = draw(reader, &index, count * RECENT_ONE_IN, seed)?;
    let any = Vec::from_iter(drawn.iter().take(count).map(|(_, vector)| vector.clone()));
    drawn.sort_by_key(|&(version, _)| Reverse(version));
    let recent = Vec::from_iter(drawn.into_iter().take(count).map(|(_, vector)| vector));

    let mut panel = Panel(any.iter().chain(&recent).map(|query| Nearest::new(index.metric, query, K)).collect());
    Search::new(reader, index.column, None).offer_every_match(|rows| panel.offer(rows))?;
    let (mut truths, mut counts) = (panel.0.into_iter().map(Nearest::finish), [RecallCounts::default(); 2]);
    for (queries, counts) in [&any, &recent].into_iter().zip(&mut counts) {
        for (near, truth) in queries.iter().cloned().zip(&mut truths) {
            let Some(last) = truth.iter().take(K).next_back() else { continue };
            let request = query::Nearest { index: id, near, exact: false, effort: 1.0, overfetch: 1.0 };
            let answer = nearest(reader, &request, K, None)?.rows;
            let found = answer.iter().filter(|(_, distance)| *distance <= last.distance.into()).count();
            counts.found += found.saturating_sub(1) as u64;
            counts.wanted += answer.len().saturating_sub(1) as u64;
        }
    }
    Ok(counts)
}

/// The versions and vectors of a uniform sample of the rows that have one, in random order.
fn draw(reader: &Reader, index: &VectorIndex, count: usize, seed: u64) -> Result<Vec<(Position, Vec<f32>)>, ReadError> {
    let (mut lowest, mut rows) = (BinaryHeap::new(), Vec::new());
    for (number, part) in reader.parts().iter().enumerate() {
        for block in 0..part.source().blocks() {
            reader.check_cancelled()?;
            visit_vectors(part.source(), index.column, block, part.mask(), |row, _| rows.push(row))?;
            for row in rows.drain(..) {
                let drawn = (xxh3_64_with_seed(part.source().key(row)?, seed), number, row);
                if lowest.len() < count {
                    lowest.push(drawn);
                } else if let Some(mut highest) = lowest.peek_mut().filter(|highest| drawn < **highest) {
                    *highest = drawn;
                }
            }
        }
    }
    let row = |(_, number, row): (u64, usize, u32)| {
        let source = reader.parts()[number].source();
        let vector = source.vector(index.column, row)?.map(|vector| vector.widened().into_owned());
        Ok((source.version(row)?, vector.unwrap_or_default()))
    };
    lowest.into_sorted_vec().into_iter().map(row).collect()
}
