//! The nearest rows of one shard, exactly or through its codebook.
//!
//! Invariant: masks apply before anything is ranked or counted, so a hidden row can neither appear
//! nor crowd out a visible one, and whether a search is approximate depends on logical counts only.

mod codes;
mod recall;
mod sample;
#[cfg(test)]
mod tests;
mod thinning;

use lockstep_model::vectors::{Vector, Vectors};
use lockstep_model::{ColumnId, Corrupt, Error, IndexId, IndexKind, Metric, RowMask, Table, Work};
use lockstep_vector::{Address, CodedSource, Demand, Nearest, Neighbour, Rows};

use self::codes::CodesIndex;
pub use self::codes::is_encoded;
pub(crate) use self::codes::{keep_up, side_indexes};
pub use self::recall::{RecallCounts, measure_recall};
pub use self::sample::{Stripe, count_vectors, sample_vectors};
use crate::query::{self, Matched};
use crate::{ReadError, Reader, RowAddress, Source};

/// A search that measures this many values, or does as much work in other ways, is not brief.
const LONG_SEARCH_VALUES: usize = 1 << 20;
/// What finding and keeping a row costs beside its values, counted as values.
const ROW_OVERHEAD: usize = 128;

/// The first `k` by (distance, key), or all the matches if there are fewer.
pub(crate) struct Neighbours {
    pub rows: Vec<(RowAddress, f64)>,
    pub work: Work,
}

/// `matches` has the visible rows that pass the filter, for each of the reader's parts; `None` is no filter.
pub(crate) fn nearest(
    reader: &Reader,
    request: &query::Nearest,
    k: usize,
    matches: Option<&[Matched]>,
) -> Result<Neighbours, ReadError> {
    let index = VectorIndex::of(reader.table(), request.index)?;
    if request.near.len() != index.dimensions {
        let (given, wanted) = (request.near.len(), index.dimensions);
        return Err(Error::invalid_argument(format!("near has {given} dimensions, and the column {wanted}")).into());
    }
    let mut search = Search::new(reader, index.column, matches);
    let demand = Demand {
        k,
        effort: request.effort,
        overfetch: request.overfetch,
        rows: reader.rows() as usize,
        matches: search.parts.iter().map(|part| part.count).sum(),
    };

    let codes = reader.codebook(request.index).filter(|_| !request.exact).map(|stored| CodesIndex::new(stored, &index));
    let cost = codes.as_ref().map(CodesIndex::codebook).transpose()?.and_then(|codebook| codebook.cost(&demand));
    check_brief(reader, cost.unwrap_or(demand.matches), index.dimensions)?;
    let winners = match codes.filter(|_| cost.is_some()) {
        Some(codes) => {
            search.work.indexes.push(index.name.to_owned());
            search.through_codes(&codes, &request.near, &demand)?
        }
        None => {
            let mut nearest = Nearest::new(index.metric, &request.near, k);
            search.offer_every_match(|rows| nearest.offer(rows))?;
            nearest.finish()
        }
    };
    search.finish(winners, k)
}

/// What the schema says about one vector index.
struct VectorIndex<'a> {
    name: &'a str,
    column: ColumnId,
    dimensions: usize,
    metric: Metric,
}

impl<'a> VectorIndex<'a> {
    fn of(table: &'a Table, id: IndexId) -> Result<Self, Error> {
        let found = table.index_by_id(id).and_then(|index| {
            let IndexKind::Vector { metric, .. } = index.kind else { return None };
            let dimensions = table.column_by_id(index.target.column)?.ty.dimensions()? as usize;
            Some(Self { name: &index.name, column: index.target.column, dimensions, metric })
        });
        found.ok_or_else(|| Error::invalid_argument("the vector index was dropped"))
    }
}

/// The rows of one source that a search may return.
struct Matches<'a> {
    source: &'a Source,
    mask: &'a RowMask,
    count: usize,
}

struct Search<'a> {
    reader: &'a Reader,
    column: ColumnId,
    parts: Vec<Matches<'a>>,
    work: Work,
}

impl<'a> Search<'a> {
    fn new(reader: &'a Reader, column: ColumnId, matches: Option<&'a [Matched]>) -> Self {
        let parts = reader.parts().iter().zip(0..).map(|(part, number)| match matches {
            Some(all) => Matches { source: part.source(), mask: &all[number].rows, count: all[number].count },
            None => Matches { source: part.source(), mask: part.mask(), count: part.visible() },
        });
        Self { reader, column, parts: parts.collect(), work: Work::default() }
    }

    fn offer_every_match(&mut self, mut offer: impl FnMut(&[(Address, Vector)])) -> Result<(), ReadError> {
        let mut offers = Vec::new();
        for (source, part) in (0..).zip(&self.parts) {
            for block in 0..part.source.blocks() {
                self.reader.check_cancelled()?;
                offers.clear();
                visit_vectors(part.source, self.column, block, part.mask, |row, vector| {
                    offers.push((Address { source, row }, vector));
                })?;
                offer(&offers);
                self.work.blocks_read += u64::from(!offers.is_empty());
                self.work.rows_read += offers.len() as u64;
            }
        }
        Ok(())
    }

    fn through_codes(
        &mut self,
        index: &CodesIndex,
        query: &[f32],
        demand: &Demand,
    ) -> Result<Vec<Neighbour>, ReadError> {
        index.note_search();
        let mut codes = Vec::with_capacity(self.parts.len());
        for (number, part) in (0..).zip(&self.parts).filter(|(_, part)| part.count > 0) {
            self.reader.check_cancelled()?;
            codes.push((number, part, thinning::scannable(self.reader, &self.reader.parts()[number as usize], index)?));
        }
        let sources = codes.iter().map(|(number, part, scannable)| CodedSource {
            number: *number,
            codes: &scannable.codes,
            mask: part.mask,
            share: if part.count < scannable.rows {
                (part.count as f32 / scannable.rows as f32).next_down()
            } else {
                1.0
            },
        });
        let mut rows = Reranked { search: self, dimensions: query.len(), work: 0, blocks: Vec::with_capacity(128) };
        let found = index.codebook()?.search(query, &Vec::from_iter(sources), demand, &mut rows)?;
        let mut blocks = rows.blocks;
        (self.work.cells_visited, self.work.rows_reranked) = (found.cells as u64, blocks.len() as u64);
        blocks.sort_unstable();
        blocks.dedup();
        (self.work.blocks_read, self.work.rows_read) = (blocks.len() as u64, found.estimated as u64);
        Ok(found.neighbours)
    }

    /// Settles by key the ties that span sources.
    fn finish(self, winners: Vec<Neighbour>, k: usize) -> Result<Neighbours, ReadError> {
        let address = |address: Address| RowAddress { part: address.source, row: address.row };
        let winners = winners.into_iter();
        let mut rows: Vec<_> = winners.map(|winner| (address(winner.address), f64::from(winner.distance))).collect();
        for tie in rows.chunk_by_mut(|a, b| a.1 == b.1).filter(|tie| tie.len() > 1) {
            let keyed = tie.iter().map(|&row| Ok((self.reader.key(row.0)?, row)));
            let mut keyed = keyed.collect::<Result<Vec<_>, ReadError>>()?;
            keyed.sort_by_key(|&(key, _)| key);
            tie.iter_mut().zip(keyed).for_each(|(place, (_, row))| *place = row);
        }
        rows.truncate(k);
        Ok(Neighbours { rows, work: self.work })
    }
}

/// Gives an approximate search its vectors. A query may cost far more than was expected, so it also counts the work.
struct Reranked<'s, 'a> {
    search: &'s Search<'a>,
    dimensions: usize,
    /// In rows measured.
    work: usize,
    /// The source and block of each row.
    blocks: Vec<u64>,
}

impl<'a> Rows<'a> for Reranked<'_, 'a> {
    type Error = ReadError;

    fn vector(&mut self, address: Address) -> Result<Option<Vector<'a>>, ReadError> {
        self.before_scan(1)?;
        let source = self.search.parts[address.source as usize].source;
        self.blocks.push(u64::from(address.source) << 32 | source.locate(address.row).0 as u64);
        Ok(source.vector(self.search.column, address.row)?)
    }

    fn before_scan(&mut self, rows: usize) -> Result<(), ReadError> {
        self.work += rows;
        check_brief(self.search.reader, self.work, self.dimensions)?;
        self.search.reader.check_cancelled()
    }
}

/// Fails in a hurried reader if measuring this many rows takes long.
fn check_brief(reader: &Reader, rows: usize, dimensions: usize) -> Result<(), ReadError> {
    if rows.saturating_mul(dimensions + ROW_OVERHEAD) >= LONG_SEARCH_VALUES { reader.check_unhurried() } else { Ok(()) }
}

/// Visits the rows of one block that are in `mask` and have a vector. A block with no such row is not read.
fn visit_vectors<'a>(
    source: &'a Source,
    column: ColumnId,
    block: usize,
    mask: &RowMask,
    mut visit: impl FnMut(u32, Vector<'a>),
) -> Result<(), Corrupt> {
    let rows = source.block_rows(block);
    if mask.rows_in(rows.clone()).next().is_none() {
        return Ok(());
    }
    let Some(vectors) = source.stored_column(block, column)?.and_then(|array| Vectors::of(array)) else {
        return Ok(());
    };
    for row in mask.rows_in(rows.clone()) {
        vectors.get((row - rows.start) as usize).into_iter().for_each(|vector| visit(row, vector));
    }
    Ok(())
}
