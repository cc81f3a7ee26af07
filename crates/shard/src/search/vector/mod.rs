//! The nearest rows of one shard, exactly or through its codebook.
//!
//! Invariant: masks apply before anything is ranked or counted, so a hidden row can neither appear
//! nor crowd out a visible one, and whether a search is approximate depends on logical counts only.

mod codes;
mod sample;
#[cfg(test)]
mod tests;
mod thinning;

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::Float32Type;
use lockstep_model::{ColumnId, Corrupt, Error, IndexId, IndexKind, Metric, RowMask, Table, Work};
use lockstep_vector::{Address, Budget, CodedSource, Demand, Nearest};

use self::codes::CodesIndex;
pub use self::codes::is_encoded;
pub(crate) use self::codes::side_indexes;
pub use self::sample::{count_vectors, sample_vectors};
use crate::query;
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
    matches: Option<&[RowMask]>,
) -> Result<Neighbours, ReadError> {
    let index = VectorIndex::of(reader.table(), request.index)?;
    if request.near.len() != index.dimensions {
        let (given, wanted) = (request.near.len(), index.dimensions);
        return Err(Error::invalid_argument(format!("near has {given} dimensions, and the column {wanted}")).into());
    }
    let parts = reader.parts().iter().zip(0..).map(|(part, number)| match matches {
        Some(masks) => Matches { source: part.source(), mask: &masks[number], count: masks[number].count() },
        None => Matches { source: part.source(), mask: part.mask(), count: part.visible() },
    });
    let parts: Vec<Matches> = parts.collect();
    let demand = Demand {
        k,
        effort: request.effort,
        overfetch: request.overfetch,
        rows: reader.rows() as usize,
        matches: parts.iter().map(|part| part.count).sum(),
    };
    let work = Work { blocks: parts.iter().map(|part| part.source.blocks() as u64).sum(), ..Work::default() };
    let nearest = Nearest::new(index.metric, &request.near, k);
    let mut search = Search { reader, column: index.column, parts, nearest, work };

    let codes = reader.codebook(request.index).filter(|_| !request.exact).map(|stored| CodesIndex::new(stored, &index));
    let budget = codes.as_ref().map(|codes| codes.codebook().map(|codebook| codebook.plan(&demand))).transpose()?;
    let budget = budget.flatten();
    let cost = budget.map_or(demand.matches, |budget| budget.cost(&demand));
    if cost.saturating_mul(index.dimensions + ROW_OVERHEAD) >= LONG_SEARCH_VALUES {
        reader.check_unhurried()?;
    }
    match codes.zip(budget) {
        Some((codes, budget)) => {
            search.offer_shortlist(&codes, &request.near, budget)?;
            search.work.indexes.push(index.name.to_owned());
        }
        None => search.offer_every_match()?,
    }
    search.finish(k)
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
    nearest: Nearest<'a>,
    work: Work,
}

impl Search<'_> {
    fn offer_every_match(&mut self) -> Result<(), ReadError> {
        let mut offers = Vec::new();
        for (source, part) in (0..).zip(&self.parts) {
            for block in 0..part.source.blocks() {
                self.reader.check_cancelled()?;
                offers.clear();
                visit_vectors(part.source, self.column, block, part.mask, |row, vector| {
                    offers.push((Address { source, row }, vector));
                })?;
                self.nearest.offer(&offers);
                self.work.blocks_read += u64::from(!offers.is_empty());
                self.work.rows_read += offers.len() as u64;
            }
        }
        Ok(())
    }

    fn offer_shortlist(&mut self, index: &CodesIndex, query: &[f32], budget: Budget) -> Result<(), ReadError> {
        let mut codes = Vec::with_capacity(self.parts.len());
        for (number, part) in (0..).zip(&self.parts).filter(|(_, part)| part.count > 0) {
            self.reader.check_cancelled()?;
            codes.push((number, part, thinning::scannable(self.reader, &self.reader.parts()[number as usize], index)?));
        }
        let sources = codes.iter().map(|(number, part, scannable)| CodedSource {
            number: *number,
            codes: &scannable.codes,
            mask: part.mask,
            hides_rows: part.count < scannable.rows,
        });
        let shortlist = index.codebook()?.shortlist(query, &Vec::from_iter(sources), budget)?;

        let mut offers = Vec::with_capacity(shortlist.rows.len());
        let mut blocks = Vec::with_capacity(shortlist.rows.len());
        for address in shortlist.rows {
            let source = self.parts[address.source as usize].source;
            offers.extend(source.vector(self.column, address.row)?.map(|vector| (address, vector)));
            blocks.push(u64::from(address.source) << 32 | source.locate(address.row).0 as u64);
        }
        self.nearest.offer(&offers);
        blocks.sort_unstable();
        blocks.dedup();
        self.work.blocks_read = blocks.len() as u64;
        self.work.rows_read = shortlist.candidates as u64;
        Ok(())
    }

    /// Settles by key the ties that span sources.
    fn finish(self, k: usize) -> Result<Neighbours, ReadError> {
        let address = |address: Address| RowAddress { part: address.source, row: address.row };
        let winners = self.nearest.finish().into_iter();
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

/// Visits the rows of one block that are in `mask` and have a vector. A block with no such row is not read.
fn visit_vectors<'a>(
    source: &'a Source,
    column: ColumnId,
    block: usize,
    mask: &RowMask,
    mut visit: impl FnMut(u32, &'a [f32]),
) -> Result<(), Corrupt> {
    let rows = source.block_rows(block);
    if mask.rows_in(rows.clone()).next().is_none() {
        return Ok(());
    }
    let Some(vectors) = source.stored_column(block, column)?.and_then(|array| array.as_fixed_size_list_opt()) else {
        return Ok(());
    };
    let values = vectors.values().as_primitive_opt::<Float32Type>().map_or(&[][..], |values| values.values());
    let (dimensions, nulls) = (vectors.value_length() as usize, vectors.nulls());
    for row in mask.rows_in(rows.clone()) {
        let place = (row - rows.start) as usize;
        if let Some(vector) = values.get(place * dimensions..(place + 1) * dimensions)
            && nulls.is_none_or(|nulls| nulls.is_valid(place))
        {
            visit(row, vector);
        }
    }
    Ok(())
}
