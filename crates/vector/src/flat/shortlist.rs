//! Picks, across all sources of a shard, the rows worth measuring at full precision.
//!
//! Invariant: the chosen rows do not depend on how rows are divided among sources. Cells are
//! visited in an order set by the query, each is finished in every source, only rows in the masks
//! are counted, and every row that ties with the last estimate is chosen too, so no order decides.

use lockstep_model::Corrupt;

use super::FlatCodebook;
use super::calibration::Budget;
use crate::aligned::AlignedBytes;
use crate::codes::Cell;
use crate::distance::{cost_under, point_of};
use crate::kernel::{BLOCK_ROWS, Kernels, kernels, prefetch};
use crate::{Address, CodedSource};

const BYTES_AHEAD: usize = 512;

pub(super) struct Shortlist {
    /// Lowest estimate first.
    pub rows: Vec<Address>,
    /// The matching rows that were estimated.
    pub candidates: usize,
    pub cells: usize,
}

impl FlatCodebook {
    /// Chooses at least as many rows as both numbers in `budget`, if that many match.
    pub(super) fn shortlist(
        &self,
        query: &[f32],
        sources: &[CodedSource],
        budget: Budget,
    ) -> Result<Shortlist, Corrupt> {
        let (query, cost) = (point_of(self.metric, query), cost_under(self.metric));
        let (mut visits, mut candidates, mut cells) = (Vec::with_capacity(64), 0, 0);
        for cell in self.cells.by_promise(&query, cost) {
            cells += 1;
            for source in sources {
                let Some(cell) = source.codes.cell(cell)? else { continue };
                let matches = source.matches_in(&cell);
                if matches > 0 {
                    visits.push((source, cell));
                    candidates += matches;
                }
            }
            if candidates >= budget.candidates {
                break;
            }
        }
        prefetch_start(visits.first().map_or(&[][..], |(_, first)| first.blocks));
        let mut scan = Scan::new(self.quantizer.lookup_table(&query, cost).0, budget.shortlist);
        for (number, (source, cell)) in visits.iter().enumerate() {
            let next = visits.get(number + 1).map_or(&[][..], |(_, next)| next.blocks);
            scan.visit(source, cell, next);
        }
        Ok(Shortlist { rows: scan.finish(), candidates, cells })
    }
}

fn prefetch_start(blocks: &[u8]) {
    prefetch(&blocks[..blocks.len().min(BYTES_AHEAD)]);
}

/// Keeps the rows with the lowest estimates, and all that tie with the last of them.
struct Scan<'a> {
    kernels: &'static Kernels,
    table: AlignedBytes,
    wanted: usize,
    /// Every row that was promising in its time. Most are beaten before their number must be fetched from memory.
    seen: Vec<(&'a CodedSource<'a>, &'a [u8; 4])>,
    /// An estimate above a place in `seen`.
    kept: Vec<u64>,
    /// No row with a higher estimate can be chosen.
    limit: u16,
    prune_at: usize,
}

const PLACE_BITS: u32 = u64::BITS - u16::BITS;

impl<'a> Scan<'a> {
    fn new(table: AlignedBytes, wanted: usize) -> Self {
        let wanted = wanted.max(1);
        let (seen, kept, prune_at) = (Vec::with_capacity(256), Vec::with_capacity(256), wanted.saturating_mul(2));
        Self { kernels: kernels(), table, wanted, seen, kept, limit: u16::MAX, prune_at }
    }

    /// `next` is what will be scanned after this cell. Each block is requested while the one before is scanned.
    fn visit(&mut self, source: &'a CodedSource, cell: &Cell<'a>, next: &[u8]) {
        prefetch_start(next);
        let mut estimates = [0; BLOCK_ROWS];
        for (number, block) in cell.blocks.chunks_exact(self.table.len()).enumerate() {
            let later = cell.blocks.get((number + 1) * block.len()..(number + 2) * block.len());
            let later = later.or(next.get(..block.len())).unwrap_or(block);
            let mut promising = self.kernels.estimate(&self.table, block, later, self.limit, &mut estimates);
            while promising != 0 {
                let slot = promising.trailing_zeros() as usize;
                promising &= promising - 1;
                // The slots of neighbouring cells fall outside `rows`, on either side.
                if let Some(row) = cell.rows.get((number * BLOCK_ROWS + slot).wrapping_sub(cell.skipped))
                    && (source.share >= 1.0 || source.mask.contains(u32::from_le_bytes(*row)))
                {
                    self.kept.push(u64::from(estimates[slot]) << PLACE_BITS | self.seen.len() as u64);
                    self.seen.push((source, row));
                }
            }
            if self.kept.len() >= self.prune_at {
                self.prune();
            }
        }
    }

    fn prune(&mut self) {
        if self.kept.len() > self.wanted {
            let limit = *self.kept.select_nth_unstable(self.wanted - 1).1 >> PLACE_BITS;
            self.kept.retain(|kept| kept >> PLACE_BITS <= limit);
            (self.limit, self.prune_at) = (limit as u16, 2 * self.kept.len());
        }
    }

    fn finish(mut self) -> Vec<Address> {
        self.prune();
        self.kept.sort_unstable();
        let address = |kept: &u64| {
            let (source, row) = self.seen[(kept % (1 << PLACE_BITS)) as usize];
            let row = u32::from_le_bytes(*row);
            // Malformed codes could name any row.
            source.mask.contains(row).then_some(Address { source: source.number, row })
        };
        self.kept.iter().filter_map(address).collect()
    }
}

#[cfg(test)]
mod tests {
    use lockstep_model::{FeatureLevel, RowMask};
    use rand::prelude::*;

    use super::*;
    use crate::codebook::Format;
    use crate::testing::{Case, METRICS, coded};

    fn flat(case: &Case) -> &FlatCodebook {
        let Format::Flat(flat) = &case.codebook.0 else { panic!("the first level gave another format") };
        flat
    }

    /// The search as it is defined, one row at a time and with no notion of a source.
    fn obvious(case: &Case, query: &[f32], matching: &[bool], budget: Budget) -> (Vec<usize>, usize) {
        let (codebook, rows) = (flat(case), &case.rows);
        let query = point_of(codebook.metric, query);
        let (table, _) = codebook.quantizer.lookup_table(&query, cost_under(codebook.metric));
        let points: Vec<_> = rows.iter().map(|row| point_of(codebook.metric, row)).collect();
        let cells: Vec<u32> = points.iter().map(|point| codebook.cells.assign(point)).collect();
        let mut seen = Vec::new();
        for cell in codebook.cells.by_promise(&query, cost_under(codebook.metric)) {
            if seen.len() < budget.candidates {
                seen.extend((0..rows.len()).filter(|&key| matching[key] && cells[key] == cell));
            }
        }
        let estimate = |&key: &usize| -> u32 {
            let code = codebook.quantizer.encode(&points[key]);
            code.iter().zip(table.chunks(16)).map(|(&word, costs)| u32::from(costs[usize::from(word)])).sum()
        };
        let mut estimates: Vec<u32> = seen.iter().map(estimate).collect();
        estimates.sort();
        let last = estimates.get(budget.shortlist - 1).copied().unwrap_or(u32::MAX);
        seen.retain(|key| estimate(key) <= last);
        seen.sort();
        (seen, estimates.len())
    }

    #[test]
    fn every_layout_gives_the_shortlist_of_the_definition() {
        for (number, dimensions) in [1, 2, 7, 33, 101, 300].into_iter().enumerate() {
            let case = Case::new(number as u64, FeatureLevel::FIRST, METRICS[number % 3], dimensions, 700);
            for seed in 0..25 {
                let mut rng = StdRng::seed_from_u64(seed);
                let share = *[1.0, 0.7, 0.1, 0.005].choose(&mut rng).unwrap();
                let matching: Vec<bool> = case.rows.iter().map(|_| rng.random_bool(share)).collect();
                let budget = Budget { candidates: rng.random_range(1..400), shortlist: rng.random_range(1..40) };
                let query = case.queries.choose(&mut rng).unwrap();

                let layout = case.scatter(&mut rng);
                let mask = |keys: &[usize]| {
                    RowMask::from_rows(keys.len(), (0..keys.len() as u32).filter(|&row| matching[keys[row as usize]]))
                };
                let parts: Vec<_> = layout.iter().map(|keys| (case.codes(keys), mask(keys))).collect();
                let sources: Vec<_> =
                    (0..).zip(&parts).map(|(number, (codes, mask))| coded(number, codes, mask)).collect();
                let found = flat(&case).shortlist(query, &sources, budget).unwrap();
                let mut keys: Vec<usize> =
                    found.rows.iter().map(|at| layout[at.source as usize][at.row as usize]).collect();
                keys.sort();

                let matches = matching.iter().filter(|&&matches| matches).count();
                assert!(keys.len() >= matches.min(budget.candidates).min(budget.shortlist), "seed {seed}");
                assert_eq!((keys, found.candidates), obvious(&case, query, &matching, budget), "seed {seed}");
            }
        }
    }
}
