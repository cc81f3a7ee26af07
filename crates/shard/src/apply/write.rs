//! The rules of each op: `if_version` first, then the sequence, then whether the row exists.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use arrow_array::ArrayRef;
use bytes::Bytes;
use lockstep_filter::{Filter, Update};
use lockstep_model::{Corrupt, Error, NameIndex, Op, OpResult, Position, ShardWrite, Table, limits, quoted, rows};

use super::Writer;
use super::allowance::Allowance;
use super::bulk_delete::BulkDelete;
use super::incoming::Incoming;
use super::sequences::sequence_at;
use super::staging::{Current, Place, Staging};
use super::update::{Block, Updater};
use crate::StorageError;
use crate::source::gather::{Cells, Origin};

pub struct Written {
    pub results: Vec<OpResult>,
    /// What the request adds to [`View::rows_written`](crate::View::rows_written).
    pub rows: u64,
}

/// Why a request gave no results.
#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    /// It follows from the entry and the rows, so it is the outcome on every replica.
    #[error(transparent)]
    Refused(#[from] Error),
    /// Another replica may succeed, so this one must halt.
    #[error(transparent)]
    Local(#[from] StorageError),
}

impl From<Corrupt> for WriteError {
    fn from(corrupt: Corrupt) -> Self {
        Self::Local(corrupt.into())
    }
}

/// Stages one request. If it is refused, the caller rolls it back.
pub fn apply(
    writer: &Writer,
    staging: &mut Staging,
    write: &ShardWrite,
    incoming: &Incoming,
    first_row: usize,
) -> Result<Written, WriteError> {
    let (table, before, mut rows) = (staging.table.clone(), staging.len(), incoming.rows_from(first_row));
    let mut request = Request {
        writer,
        staging,
        table: &table,
        write,
        sequences: incoming.sequences.as_ref(),
        rows_written: 0,
        patched: Allowance::for_patches(write),
        updated: Allowance::for_updates(write),
        last_update: None,
        column_names: OnceCell::new(),
    };

    let mut next_row = || rows.next().ok_or_else(|| Error::internal("a write has more ops than rows"));
    let results = write.ops.iter().map(|op| match op {
        Op::DeleteWhere { filter, sequence } => request.delete_where(filter, *sequence),
        Op::UpdateWhere { filter, set, sequence } => request.update_where(filter, set, *sequence),
        Op::Update { set, if_version, sequence } => request.update(&next_row()?.0, set, *if_version, *sequence),
        Op::Upsert { if_version } | Op::Patch { if_version, .. } | Op::Delete { if_version } => {
            let (key, row) = next_row()?;
            request.keyed_op(op, *if_version, key, row)
        }
    });
    let results: Result<Vec<_>, _> = results.collect();
    request.staging.copied_bytes += request.patched.used() + request.updated.used();
    let mut results = results?;

    let applied =
        |result: &OpResult| matches!(result, OpResult::Applied(_) | OpResult::Deleted(_) | OpResult::Updated(_));
    if write.all_or_nothing && !results.iter().all(applied) {
        request.staging.roll_back(before);
        request.rows_written = 0;
        results.iter_mut().filter(|result| applied(result)).for_each(|result| *result = OpResult::Aborted);
    }
    Ok(Written { results, rows: request.rows_written })
}

struct Request<'a> {
    writer: &'a Writer,
    staging: &'a mut Staging,
    table: &'a Table,
    write: &'a ShardWrite,
    sequences: Option<&'a ArrayRef>,
    rows_written: u64,
    patched: Allowance,
    updated: Allowance,
    /// Many ops often share one `set` and sequence, which are then compiled once.
    last_update: Option<(&'a Set, Option<i64>, Rc<Updater>)>,
    column_names: OnceCell<NameIndex<'a>>,
}

type Set = BTreeMap<String, String>;

impl<'a> Request<'a> {
    fn keyed_op(
        &mut self,
        op: &Op,
        if_version: Option<Position>,
        key: Bytes,
        row: Origin,
    ) -> Result<OpResult, WriteError> {
        let current = self.staging.current(self.writer, &key)?;
        let sequence = self.sequences.and_then(|sequences| sequence_at(sequences, row.row as usize));
        if let Some(result) = unmet_condition(&current, if_version, sequence) {
            return Ok(result);
        }
        let cells = match op {
            Op::Upsert { .. } => {
                self.rows_written += 1;
                Some(Cells::Whole(row))
            }
            Op::Patch { create: false, .. } if !current.exists() => return Ok(OpResult::NotFound),
            Op::Patch { columns, .. } => Some(self.patch(columns, &current, row, sequence.is_some())?),
            // There is nothing to delete, but an older write that comes late must still lose.
            _ if !current.exists() => {
                if sequence.is_some() && sequence != current.sequence {
                    self.staging.put(key, current, self.writer.state.position, sequence, None);
                }
                return Ok(OpResult::NotFound);
            }
            _ => None,
        };
        self.staging.put(key, current, self.writer.state.position, sequence, cells);
        Ok(OpResult::Applied(self.writer.state.position))
    }

    fn patch(
        &mut self,
        names: &[String],
        current: &Current,
        row: Origin,
        sequenced: bool,
    ) -> Result<Cells, WriteError> {
        let old = self.staging.cells(self.writer, current)?;
        let (mut origins, mut bytes, mut sets_vector) = (Vec::with_capacity(self.table.columns.len()), 0, false);
        let (places, mut is_named) =
            (self.column_names.get_or_init(|| self.table.column_names()), vec![false; self.table.columns.len()]);
        names.iter().filter_map(|name| places.place(name)).for_each(|place| is_named[place] = true);
        for (place, column) in self.table.columns.iter().enumerate() {
            let is_new = match Some(column.id) == self.table.sequence {
                true => sequenced,
                false => self.table.key.contains(&column.id) || is_named[place],
            };
            let origin = if is_new { row } else { old.origin(place) };
            let array = self.staging.gather.array(origin, place);
            bytes += array.map_or(0, |array| rows::cell_bytes(array, column.ty, origin.row as usize));
            sets_vector |= is_new && column.ty.dimensions().is_some();
            origins.push(origin);
        }
        self.count_patched(names, bytes, current.version == self.writer.state.position)?;
        self.rows_written += u64::from(sets_vector);
        Ok(Cells::Patched(origins.into()))
    }

    fn count_patched(&mut self, names: &[String], row_bytes: usize, is_copied_already: bool) -> Result<(), Error> {
        if row_bytes > limits::ROW_BYTES {
            let names: Vec<String> = names.iter().map(|name| quoted(name)).collect();
            let (names, most) = (names.join(", "), limits::ROW_BYTES >> 20);
            let cause = format!("a patch of {names} makes a row of {row_bytes} bytes; the limit is {most} MiB");
            return Err(Error::too_large(cause));
        }
        self.patched.take(if is_copied_already { 0 } else { row_bytes })
    }

    fn delete_where(&mut self, filter: &str, sequence: Option<i64>) -> Result<OpResult, WriteError> {
        let filter = Filter::compile(self.table, filter, &self.write.params)?;
        let (matches, mut deleted) = (self.staging.matches(self.writer, &filter)?, 0);
        // The few rows of a small delete are staged as any others, so that it need not end its batch.
        let is_large = matches.places().nth(self.writer.resources.settings.block_rows).is_some();
        let mut bulk = BulkDelete::new(self.writer.state.position, sequence);
        for matches in &matches.0 {
            for row in matches.rows.rows() {
                let place = matches.place(row);
                let current = self.staging.at(self.writer, place)?;
                if is_stale(sequence, &current) {
                    continue;
                }
                deleted += 1;
                match place {
                    Place::Stored { source, row } if is_large => bulk.insert(source, row),
                    _ => {
                        let key = Bytes::copy_from_slice(matches.source.key(row)?);
                        self.staging.put(key, current, self.writer.state.position, sequence, None);
                    }
                }
            }
        }
        self.staging.delete_in_bulk(bulk);
        Ok(OpResult::Deleted(deleted))
    }

    fn update(
        &mut self,
        key: &[u8],
        set: &'a Set,
        if_version: Option<Position>,
        sequence: Option<i64>,
    ) -> Result<OpResult, WriteError> {
        let current = self.staging.current(self.writer, key)?;
        if let Some(result) = unmet_condition(&current, if_version, sequence) {
            return Ok(result);
        }
        if !current.exists() {
            return Ok(OpResult::NotFound);
        }
        let (updater, mut block) = (self.updater(set, sequence)?, Block::default());
        let cells = self.staging.cells(self.writer, &current)?;
        updater.reserve(&self.staging.gather, &cells, &mut self.updated)?;
        updater.add(&mut block, &self.staging.gather, key, current, cells);
        Ok(match self.stage(&updater, block)? {
            0 => OpResult::Stale,
            _ => OpResult::Applied(self.writer.state.position),
        })
    }

    fn update_where(&mut self, filter: &str, set: &'a Set, sequence: Option<i64>) -> Result<OpResult, WriteError> {
        let (filter, updater) =
            (Filter::compile(self.table, filter, &self.write.params)?, self.updater(set, sequence)?);
        let matches = self.staging.matches(self.writer, &filter)?;
        // Too many rows are refused before they take any memory. The order does not matter to a sum.
        for place in matches.places() {
            let current = self.staging.at(self.writer, place)?;
            if !is_stale(sequence, &current) {
                let cells = self.staging.cells(self.writer, &current)?;
                updater.reserve(&self.staging.gather, &cells, &mut self.updated)?;
            }
        }
        let (mut block, mut updated) = (Block::default(), 0);
        for found in matches.by_key() {
            let (key, place) = found?;
            let current = self.staging.at(self.writer, place)?;
            if !is_stale(sequence, &current) {
                let cells = self.staging.cells(self.writer, &current)?;
                updater.add(&mut block, &self.staging.gather, key, current, cells);
            }
            if block.is_full() {
                updated += self.stage(&updater, std::mem::take(&mut block))?;
            }
        }
        Ok(OpResult::Updated(updated + self.stage(&updater, block)?))
    }

    fn updater(&mut self, set: &'a Set, sequence: Option<i64>) -> Result<Rc<Updater>, Error> {
        if let Some((.., updater)) = self.last_update.as_ref().filter(|last| (last.0, last.1) == (set, sequence)) {
            return Ok(updater.clone());
        }
        let update = Update::compile(self.table, set, sequence, &self.write.params)?;
        let updater = Rc::new(Updater::new(self.staging.table.clone(), update));
        self.last_update = Some((set, sequence, updater.clone()));
        Ok(updater)
    }

    fn stage(&mut self, updater: &Updater, block: Block) -> Result<u64, WriteError> {
        let staged = updater.stage(block, self.writer, self.staging, &mut self.updated)?;
        self.rows_written += if updater.sets_a_vector() { staged } else { 0 };
        Ok(staged)
    }
}

/// The result of an op that its `if_version` or its sequence stops.
fn unmet_condition(current: &Current, if_version: Option<Position>, sequence: Option<i64>) -> Option<OpResult> {
    if if_version.is_some_and(|wanted| wanted != current.version) {
        return Some(OpResult::Conflict);
    }
    is_stale(sequence, current).then_some(OpResult::Stale)
}

pub fn is_stale(sequence: Option<i64>, current: &Current) -> bool {
    sequence.zip(current.sequence).is_some_and(|(new, last)| new < last)
}
