//! The one merge, behind run merging, flush and compaction.
//!
//! Invariant: at every position that the given state can read, and at every later one, the outputs show exactly
//! the rows that the inputs do. Rows are judged as of that state, so apply may go on hiding them meanwhile; those
//! hides are carried over when the outputs take the inputs' place.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::sync::Arc;

use lockstep_env::give_way_at;
use lockstep_model::vectors::Form;
use lockstep_model::{Blob, Column, ColumnId, Corrupt, Position, RowMask};

use super::gather::{Cells, Gather};
use super::hides::Hide;
use super::keys::Keys;
use super::{Family, Source};
use crate::state::State;
use crate::{AnySideIndex, DROPPED, StorageError};

/// The rows of one output of a merge.
pub struct Selection<'a> {
    inputs: &'a [Arc<Source>],
    pub columns: Vec<Column>,
    /// Each row's input, and its row there.
    picks: Vec<(u32, u32)>,
    /// For each input, each row's place here.
    mappings: Vec<Vec<u32>>,
}

/// Where a merge puts the hidden rows that a readable position still needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum History {
    Together,
    /// In an output of their own, which reads of the present skip.
    Apart,
}

/// The outputs of merging sources of one family, as of `state`. None is empty.
pub fn select<'a>(inputs: &'a [Arc<Source>], state: &State, history: History) -> Result<Vec<Selection<'a>>, Corrupt> {
    let (mut present, mut past) = (Vec::new(), Vec::new());
    for input in inputs {
        let (mut visible, needed) = kept_rows(input, state)?;
        match history {
            History::Together => visible.union(&needed),
            History::Apart => past.push(needed),
        }
        present.push(visible);
    }
    let columns = state.table.iter().flat_map(|table| &table.columns);
    let columns: Vec<_> =
        columns.filter(|column| inputs.iter().any(|input| input.stores(column.id))).cloned().collect();
    let outputs = [past, present].into_iter().filter(|masks| masks.iter().any(RowMask::any));
    outputs.map(|masks| Selection::new(inputs, &masks, columns.clone())).collect()
}

/// The rows to keep: those that are visible, and those that are hidden but needed.
fn kept_rows(source: &Source, state: &State) -> Result<(RowMask, RowMask), Corrupt> {
    let mut visible = Arc::unwrap_or_clone(source.hides.mask(source.hides.counts(state.position).recent));
    let mut needed = RowMask::none(source.rows());
    let (oldest, needs) = (state.retention.oldest(), state.retention.needs());
    for hide in source.hides.pieces_between(oldest, state.position).flatten() {
        if needs(source.version(hide.row)?, hide.position) {
            needed.insert(hide.row);
        }
    }
    if expires(source, state) {
        let askable = RowMask::from_rows(source.rows(), source.keys.written_in(oldest, state.position)?);
        visible.intersect(&askable);
        needed.intersect(&askable);
    }
    Ok((visible, needed))
}

/// Whether these are tombstones that only `contains … since` can ask about.
pub fn expires(source: &Source, state: &State) -> bool {
    source.family == Family::Tombstones && state.table.as_ref().is_some_and(|table| table.sequence.is_none())
}

impl<'a> Selection<'a> {
    fn new(inputs: &'a [Arc<Source>], masks: &[RowMask], columns: Vec<Column>) -> Result<Self, Corrupt> {
        let mut rows: Vec<_> = masks.iter().map(RowMask::rows).collect();
        let mut next = |input: usize| -> Result<Option<_>, Corrupt> {
            let Some(row) = rows[input].next() else { return Ok(None) };
            Ok(Some(Reverse((inputs[input].key(row)?, Reverse(inputs[input].version(row)?), input, row))))
        };
        let heads = (0..inputs.len()).filter_map(|input| next(input).transpose());
        let mut heads = heads.collect::<Result<BinaryHeap<_>, _>>()?;

        let mut picks = Vec::with_capacity(masks.iter().map(RowMask::count).sum());
        let mut mappings: Vec<_> = inputs.iter().map(|input| vec![DROPPED; input.rows()]).collect();
        while let Some(mut head) = heads.peek_mut() {
            let Reverse((_, _, input, row)) = *head;
            mappings[input][row as usize] = picks.len() as u32;
            picks.push((input as u32, row));
            give_way_at(picks.len());
            match next(input)? {
                Some(successor) => *head = successor,
                None => drop(PeekMut::pop(head)),
            }
        }
        Ok(Self { inputs, columns, picks, mappings })
    }

    pub fn rows(&self) -> usize {
        self.picks.len()
    }

    pub fn family(&self) -> Family {
        self.inputs[0].family
    }

    pub fn version(&self, row: usize) -> Result<Position, Corrupt> {
        let (source, row) = self.origin(row);
        source.version(row)
    }

    pub fn cells(&self, gather: &mut Gather, row: usize) -> Result<Cells, Corrupt> {
        let (source, row) = self.origin(row);
        gather.stored(source, row).map(Cells::Whole)
    }

    /// The vector columns that are NULL in some of these rows.
    pub fn columns_lacking_vectors(&self) -> Result<Vec<ColumnId>, Corrupt> {
        let mut lacking = Vec::new();
        for column in self.columns.iter().filter(|column| column.ty.dimensions().is_some()) {
            let mut cells =
                (0..self.rows()).map(|row| self.origin(row)).map(|(source, row)| source.vector(column.id, row));
            lacking.extend(cells.find(|cell| !matches!(cell, Ok(Some(_)))).transpose()?.map(|_| column.id));
        }
        Ok(lacking)
    }

    pub fn encode_keys(&self) -> Result<Vec<u8>, Corrupt> {
        Keys::encode(self.rows(), |row| {
            let (source, row) = self.origin(row);
            Ok((source.key(row)?, source.version(row)?))
        })
    }

    pub fn to_run(&self, block_rows: usize) -> Result<Source, StorageError> {
        let mut gather = Gather::new(self.columns.clone(), Form::Packed);
        gather
            .run(self.family(), Blob::in_memory(self.encode_keys()?), block_rows, |gather, row| self.cells(gather, row))
    }

    /// The index of `output` from those of the inputs; `None` if so few have one that building it is cheaper.
    pub fn merge_side(&self, index: &dyn AnySideIndex, output: &Source) -> Result<Option<Vec<u8>>, StorageError> {
        let inputs = self.inputs.iter().zip(&self.mappings).map(|(input, mapping)| (&**input, &mapping[..]));
        let inputs: Vec<_> = inputs.filter(|(_, mapping)| mapping.iter().any(|&row| row != DROPPED)).collect();
        let lacking = inputs.iter().filter(|(input, _)| !input.sides.has(index.side_key()));
        if lacking.map(|(input, _)| input.rows()).sum::<usize>() > self.rows() / 2 {
            return Ok(None);
        }
        Ok(Some(index.merge_from(&inputs, output)?))
    }

    fn origin(&self, row: usize) -> (&'a Source, u32) {
        let (input, row) = self.picks[row];
        (&self.inputs[input as usize], row)
    }
}

/// Finished outputs that wait to take the place of their inputs.
pub struct Replacement<'a> {
    pub inputs: &'a [Arc<Source>],
    outputs: Vec<(Arc<Source>, Vec<Vec<u32>>)>,
    /// The outputs have every hide up to here.
    carried: Position,
}

impl<'a> Replacement<'a> {
    pub fn new(inputs: &'a [Arc<Source>]) -> Self {
        Self { inputs, outputs: Vec::new(), carried: Position(0) }
    }

    pub fn push(&mut self, selection: Selection<'_>, output: Arc<Source>) {
        self.outputs.push((output, selection.mappings));
    }

    pub fn outputs(&self) -> impl Iterator<Item = &Arc<Source>> {
        self.outputs.iter().map(|(output, _)| output)
    }

    #[cfg(feature = "planted-bugs")]
    pub fn skip_hides(&mut self, position: Position) {
        self.carried = position;
    }

    /// Hides in the outputs what the inputs had hidden by `position`, which must be applied.
    pub fn carry_hides(&mut self, position: Position) {
        let hides: Vec<_> = self.inputs.iter().map(|input| input.hides.between(self.carried, position)).collect();
        for (output, mappings) in &self.outputs {
            let mapped = hides.iter().zip(mappings).flat_map(|(hides, mapping)| {
                hides.iter().map(|hide| Hide { position: hide.position, row: mapping[hide.row as usize] })
            });
            let mut mapped: Vec<_> = mapped.filter(|hide| hide.row != DROPPED).collect();
            mapped.sort_unstable();
            output.hides.extend(mapped);
        }
        self.carried = self.carried.max(position);
    }
}
