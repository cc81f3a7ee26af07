//! An approximate search of all the sources of a shard.
//!
//! It goes in rounds. Each visits the next cells, keeps the rows whose *bound*, their estimate less a margin for its error,
//! beats the `k`-th best so far, and re-ranks the most promising of them. `stopping` says when it ends. The rows still
//! kept are then re-ranked too. Neither rule counts matches, so neither cares how a filter thins the table.
//!
//! Invariant: the result does not depend on how rows are divided among sources. A cell is finished in every source before
//! anything is decided, only rows in the masks count, and rows whose bounds tie are re-ranked all or none.

use foldhash::HashSet;
use lockstep_model::Metric;

use super::TreeCodebook;
use super::walk::{Visit, Walk};
use crate::aligned::AlignedBytes;
use crate::codes::Cell;
use crate::distance::{cost_of_distance, cost_under, difference, length, point_of};
use crate::kernel::{BLOCK_ROWS, Coefficients, Cost, TERM_BYTES, kernels, prefetch};
use crate::nearest::{from_sortable, sortable};
use crate::request::{ESTIMATES_PER_MEASUREMENT, FEWEST_NEIGHBOURS};
use crate::{Address, CodedSource, Demand, Found, Nearest, Rows};

pub(crate) const ENTRIES_PER_ROW: usize = 2;
/// Each round may visit this many times the cells of those before it.
pub(super) const ROUND_GROWTH: usize = 4;
/// Where a smaller share of the rows matches, the mask is tested first, since it rules out whole blocks.
const SELECTIVE: f32 = 0.1;
/// How many rows are re-ranked between looks at the `k`-th best.
pub(super) const BATCH: usize = 24;
/// How many standard deviations are allowed for the rounding of a query.
const ROUNDING_ALLOWANCE: f32 = 2.0;

impl TreeCodebook {
    /// About how many rows could be measured in the time of a search.
    pub fn cost(&self, demand: &Demand) -> usize {
        let k = demand.k.max(FEWEST_NEIGHBOURS) as f64;
        let sparseness = k / FEWEST_NEIGHBOURS as f64 * self.tuning.sample_rows as f64 / demand.matches.max(1) as f64;
        let visited = self.tuning.visited * sparseness.sqrt() * demand.effort;
        let estimates = (ENTRIES_PER_ROW * demand.rows) as f64 * visited + self.tree.cell_count() as f64;
        (estimates / ESTIMATES_PER_MEASUREMENT + 8.0 * k * demand.overfetch) as usize
    }

    pub fn search<'v, R: Rows<'v>>(
        &self,
        query: &[f32],
        sources: &[CodedSource],
        demand: &Demand,
        rows: &mut R,
    ) -> Result<Found, R::Error> {
        let (point, k) = (point_of(self.metric, query), demand.k.max(FEWEST_NEIGHBOURS));
        let margin = self.tuning.margin_for(demand);
        let (estimator, block_bytes) = (Estimator::new(self, &point), self.shape().block_bytes());
        let mut walk = Walk::new(&self.tree, &point, cost_under(self.metric), self.tuning.lean);
        let mut shortlist = Shortlist::new(self.metric, query, k);
        let (mut round, mut found) = (Round::default(), Found::default());

        let (mut matches, mut anchor) = (0, 0.0);
        while matches < ENTRIES_PER_ROW * k
            && let Some(visit) = walk.next(f32::INFINITY)
        {
            for source in sources {
                let Some(cell) = source.codes.cell(visit.cell)? else { continue };
                matches += source.matches_in(&cell);
                round.add(source, &cell, block_bytes);
            }
            round.cells.push(estimator.coefficients(&visit, margin));
            anchor = visit.cost;
        }
        let (anchor_cells, mut quota) = (round.cells.len(), ENTRIES_PER_ROW * k);
        while !round.cells.is_empty() {
            rows.before_scan(round.blocks.len() * BLOCK_ROWS / ESTIMATES_PER_MEASUREMENT as usize)?;
            found.cells += round.cells.len();
            found.estimated += round.scan(&estimator, shortlist.threshold(), &mut shortlist.waiting);
            shortlist.rerank(std::mem::replace(&mut quota, k), rows)?;
            let progress = self.tuning.progress(self.metric, estimator.point_length, anchor, shortlist.threshold());
            let limit = self.tuning.limit(&progress, demand.effort);
            while round.cells.len() < ROUND_GROWTH * found.cells
                && let Some(visit) =
                    walk.next(limit - progress.impatience(found.cells + round.cells.len(), anchor_cells))
            {
                for source in sources {
                    source.codes.cell(visit.cell)?.inspect(|cell| round.add(source, cell, block_bytes));
                }
                round.cells.push(estimator.coefficients(&visit, margin));
            }
        }
        shortlist.rerank(usize::MAX, rows)?;
        Ok(Found { neighbours: shortlist.nearest.finish(), ..found })
    }
}

/// Turns the codes of any cell into bounds, for one query.
pub(crate) struct Estimator {
    table: AlignedBytes,
    step: f32,
    floor: f32,
    cost: Cost,
    pub point_length: f32,
}

impl Estimator {
    pub fn new(codebook: &TreeCodebook, point: &[f32]) -> Self {
        let (table, scale) =
            codebook.quantizer.lookup_table(&difference(point, &codebook.origin), Cost::NegatedProduct);
        let rounding = scale.step * (codebook.quantizer.subspaces() as f32 / 12.0).sqrt();
        let floor = 2.0 * (scale.floor - ROUNDING_ALLOWANCE * rounding);
        Self { table, step: 2.0 * scale.step, floor, cost: cost_under(codebook.metric), point_length: length(point) }
    }

    pub fn coefficients(&self, visit: &Visit, margin: f32) -> Coefficients {
        let lever = if self.cost == Cost::NegatedProduct { self.point_length } else { visit.cost.max(0.0).sqrt() };
        let cell = visit.cost - ROUNDING_ALLOWANCE * visit.rounding;
        Coefficients { cell, step: self.step, floor: self.floor, margin: margin * lever }
    }

    /// Fills in the bound of each slot of a block, and returns a bit for each that is at most `limit`. `next` is the
    /// block that will follow.
    #[inline]
    pub fn bounds(
        &self,
        block: &[u8],
        next: &[u8],
        by: &Coefficients,
        limit: f32,
        bounds: &mut [f32; BLOCK_ROWS],
    ) -> u32 {
        let Some((codes, terms)) = block.split_last_chunk::<TERM_BYTES>() else { return 0 };
        let mut sums = [0; BLOCK_ROWS];
        kernels().estimate(&self.table, codes, next, 0, &mut sums);
        kernels().bounds(&sums, terms, by, limit, bounds)
    }
}

/// The cells that are to be scanned next. Listing their blocks first lets each be fetched while another is scanned.
#[derive(Default)]
struct Round<'a> {
    cells: Vec<Coefficients>,
    blocks: Vec<Block<'a>>,
}

struct Block<'a> {
    source: &'a CodedSource<'a>,
    bytes: &'a [u8],
    /// A bit for each slot that belongs to the cell, and may match.
    slots: u32,
    /// The row in each slot from `first` on.
    rows: &'a [[u8; 4]],
    first: usize,
    /// In the round.
    cell: usize,
}

impl<'a> Round<'a> {
    /// Adds a part of the cell whose coefficients are pushed next.
    fn add(&mut self, source: &'a CodedSource, cell: &Cell<'a>, block_bytes: usize) {
        let (mut first, mut rest) = (cell.skipped, cell.rows);
        for bytes in cell.blocks.chunks_exact(block_bytes) {
            let rows;
            (rows, rest) = rest.split_at(rest.len().min(BLOCK_ROWS - first));
            let slots = match source.share < SELECTIVE {
                true => rows.iter().rfold(0, |slots, row| slots << 1 | u32::from(source.has(row))),
                false => u32::MAX >> (BLOCK_ROWS - rows.len()),
            };
            if slots != 0 {
                self.blocks.push(Block { source, bytes, slots: slots << first, rows, first, cell: self.cells.len() });
            }
            first = 0;
        }
    }

    /// Moves the matching rows whose bounds are at most `threshold` to `kept`, and gives the number of codes estimated.
    fn scan(&mut self, estimator: &Estimator, threshold: f32, kept: &mut Vec<Candidate>) -> usize {
        let (mut bounds, mut estimated) = ([0.0; BLOCK_ROWS], 0);
        for (number, block) in self.blocks.iter().enumerate() {
            let next = self.blocks.get(number + 1).unwrap_or(block);
            prefetch(&next.bytes[next.bytes.len() - TERM_BYTES..]);
            prefetch(next.rows);
            estimated += block.slots.count_ones() as usize;
            let mut slots = block.slots
                & estimator.bounds(block.bytes, next.bytes, &self.cells[block.cell], threshold, &mut bounds);
            while slots != 0 {
                let slot = slots.trailing_zeros() as usize;
                slots &= slots - 1;
                let row = &block.rows[slot - block.first];
                if block.source.has(row) {
                    let address = Address { source: block.source.number, row: u32::from_le_bytes(*row) };
                    kept.push(Candidate { bound: sortable(bounds[slot]), address });
                }
            }
        }
        self.cells.clear();
        self.blocks.clear();
        estimated
    }
}

#[derive(Clone, Copy)]
struct Candidate {
    /// As [`sortable`] bits.
    bound: u32,
    address: Address,
}

/// The rows that wait to be re-ranked, and the best of those that have been.
struct Shortlist<'q> {
    metric: Metric,
    nearest: Nearest<'q>,
    waiting: Vec<Candidate>,
    /// A row that is met in both of its cells counts once.
    reranked: HashSet<Address>,
}

impl<'q> Shortlist<'q> {
    fn new(metric: Metric, query: &'q [f32], k: usize) -> Self {
        let reranked = HashSet::with_capacity_and_hasher(200, Default::default());
        Self { metric, nearest: Nearest::new(metric, query, k), waiting: Vec::with_capacity(1024), reranked }
    }

    /// The cost of the `k`-th best row so far.
    fn threshold(&self) -> f32 {
        cost_of_distance(self.metric, self.nearest.bound())
    }

    /// Re-ranks the `quota` lowest bounds and their ties, lowest first, and drops whatever can no longer win.
    fn rerank<'v, R: Rows<'v>>(&mut self, quota: usize, rows: &mut R) -> Result<(), R::Error> {
        let last = match quota < self.waiting.len() {
            true => self.waiting.select_nth_unstable_by_key(quota - 1, |candidate| candidate.bound).1.bound,
            false => u32::MAX,
        };
        let mut chosen = Vec::from_iter(self.waiting.iter().copied().filter(|candidate| candidate.bound <= last));
        chosen.sort_unstable_by_key(|candidate| candidate.bound);

        // Rows go in batches, so that each is on its way from memory while another is measured.
        let (mut rest, mut offers) = (&chosen[..], Vec::with_capacity(BATCH));
        loop {
            let threshold = self.threshold();
            let promising = rest.iter().take(BATCH).take_while(|candidate| from_sortable(candidate.bound) <= threshold);
            let Some(end) = promising.last() else { break };
            let batch;
            (batch, rest) = rest.split_at(rest.partition_point(|candidate| candidate.bound <= end.bound));
            for &Candidate { address, .. } in batch.iter().filter(|it| self.reranked.insert(it.address)) {
                offers.extend(rows.vector(address)?.map(|vector| (address, vector)));
            }
            self.nearest.offer(&offers);
            offers.clear();
        }
        let threshold = self.threshold();
        self.waiting.retain(|candidate| candidate.bound > last && from_sortable(candidate.bound) <= threshold);
        Ok(())
    }
}
