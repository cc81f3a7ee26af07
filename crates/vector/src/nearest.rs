//! Keeps the `k` nearest of the rows that it is offered, at full precision.
//!
//! Invariant: whatever the order of the offers, the result holds the `k` first by (distance, key).
//! Keys are unknown here, but they ascend with the rows of a source, so it keeps the first `k` rows
//! of each source that tie for last place, and the caller settles those by key.

use std::collections::BinaryHeap;

use lockstep_model::Metric;
use lockstep_model::vectors::Vector;

use crate::distance::Ruler;
use crate::kernel::prefetch;

/// Where a row is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    pub source: u32,
    pub row: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Neighbour {
    pub distance: f32,
    pub address: Address,
}

pub struct Nearest<'a> {
    ruler: Ruler<'a>,
    k: usize,
    /// The `k` lowest distances so far, as [`sortable`] bits.
    lowest: BinaryHeap<u32>,
    /// The `k`-th distance so far. No row beyond it can win.
    bound: f32,
    kept: Vec<Neighbour>,
    prune_at: usize,
}

/// How many rows ahead of the one being measured are requested from memory.
const ROWS_AHEAD: usize = 4;
/// How many bytes of such a row are requested. The CPU follows on by itself.
const BYTES_AHEAD: usize = 1024;

#[inline]
fn request(vector: Vector) {
    prefetch(&vector.bytes()[..vector.bytes().len().min(BYTES_AHEAD)]);
}

impl<'a> Nearest<'a> {
    pub fn new(metric: Metric, query: &'a [f32], k: usize) -> Self {
        let bound = if k == 0 { f32::NEG_INFINITY } else { f32::INFINITY };
        let (lowest, kept) = (BinaryHeap::new(), Vec::new());
        Self { ruler: Ruler::new(metric, query), k, lowest, bound, kept, prune_at: k.saturating_mul(8) }
    }

    /// Offers rows with their vectors. Likely winners should come first, as they cut later sums short.
    pub fn offer(&mut self, rows: &[(Address, Vector)]) {
        rows.iter().take(ROWS_AHEAD).for_each(|&(_, vector)| request(vector));
        for (number, &(address, vector)) in rows.iter().enumerate() {
            if let Some(&(_, later)) = rows.get(number + ROWS_AHEAD) {
                request(later);
            }
            self.offer_cached(address, vector);
        }
    }

    /// Offers a row whose vector is in the CPU's cache.
    #[inline]
    pub(crate) fn offer_cached(&mut self, address: Address, vector: Vector) {
        let distance = self.ruler.measure(vector, self.bound);
        if distance <= self.bound {
            self.keep(Neighbour { distance, address });
        }
    }

    /// The `k`-th distance so far, or infinity.
    pub(crate) fn bound(&self) -> f32 {
        self.bound
    }

    /// The winners and their ties, by (distance, address).
    pub fn finish(mut self) -> Vec<Neighbour> {
        self.prune();
        self.kept
    }

    fn keep(&mut self, neighbour: Neighbour) {
        let bits = sortable(neighbour.distance);
        if self.lowest.len() < self.k {
            self.lowest.push(bits);
        } else if let Some(mut last) = self.lowest.peek_mut() {
            *last = bits;
        }
        if let Some(&last) = self.lowest.peek().filter(|_| self.lowest.len() == self.k) {
            self.bound = from_sortable(last);
        }
        self.kept.push(neighbour);
        if self.kept.len() >= self.prune_at {
            self.prune();
            self.prune_at = self.prune_at.max(2 * self.kept.len());
        }
    }

    fn prune(&mut self) {
        self.kept.retain(|neighbour| neighbour.distance <= self.bound);
        self.kept.sort_unstable_by_key(|neighbour| (sortable(neighbour.distance), neighbour.address));
        let (mut run, mut length) = (None, 0);
        self.kept.retain(|neighbour| {
            let tie = Some((neighbour.distance, neighbour.address.source));
            length = if tie == run { length + 1 } else { 1 };
            run = tie;
            length <= self.k
        });
    }
}

/// Several exact searches of the same rows, each of which is then read from memory only once.
pub struct Panel<'a>(pub Vec<Nearest<'a>>);

impl Panel<'_> {
    pub fn offer(&mut self, rows: &[(Address, Vector)]) {
        const CACHED_BYTES: usize = 24 << 10;
        let row_bytes = rows.first().map_or(1, |(_, vector)| vector.bytes().len());
        for rows in rows.chunks(CACHED_BYTES.div_ceil(row_bytes)) {
            for search in &mut self.0 {
                rows.iter().for_each(|&(address, vector)| search.offer_cached(address, vector));
            }
        }
    }
}

/// Bits that sort as the float does.
pub(crate) fn sortable(value: f32) -> u32 {
    let bits = value.to_bits();
    bits ^ ((bits as i32 >> 31) as u32 | 1 << 31)
}

pub(crate) fn from_sortable(bits: u32) -> f32 {
    f32::from_bits(bits ^ ((!bits as i32 >> 31) as u32 | 1 << 31))
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::distance;
    use crate::testing::METRICS;

    #[test]
    fn the_result_starts_as_sorting_every_row_by_distance_and_key_does() {
        for seed in 0..400 {
            let mut rng = StdRng::seed_from_u64(seed);
            let metric = METRICS[seed as usize % 3];
            // Few distinct values, so that many rows tie; enough dimensions to cut sums short.
            let (dimensions, k) = (*[1, 2, 300].choose(&mut rng).unwrap(), rng.random_range(0..20));
            let mut draw = || (0..dimensions).map(|_| f32::from(rng.random_range(-1..2_i8))).collect::<Vec<f32>>();
            let (query, vectors): (_, Vec<_>) = (draw(), (0..seed).map(|_| draw()).collect());
            // A row's number is its key.
            let address = |row| Address { source: rng.random_range(0..3), row };
            let mut rows: Vec<_> = (0..).map(address).zip(vectors.iter().map(Vec::as_slice)).collect();
            rows.shuffle(&mut rng);
            let first_k = |mut all: Vec<Neighbour>| {
                all.sort_by(|a, b| a.distance.total_cmp(&b.distance).then(a.address.row.cmp(&b.address.row)));
                all.truncate(k);
                all
            };
            let mut nearest = Nearest::new(metric, &query, k);
            let offers = Vec::from_iter(rows.iter().map(|&(address, row)| (address, Vector::F32(row))));
            offers.chunks(50).for_each(|offers| nearest.offer(offers));
            let every =
                rows.iter().map(|&(address, row)| Neighbour { distance: distance(metric, &query, row), address });
            assert_eq!(first_k(nearest.finish()), first_k(every.collect()), "seed {seed}");
        }
    }
}
