//! The rules of each op: `if_version` first, then the sequence, then whether the row exists.

use arrow_array::ArrayRef;
use bytes::Bytes;
use lockstep_filter::Filter;
use lockstep_model::{
    Corrupt, Error, KeyEncoder, Op, OpResult, Position, ShardWrite, Table, limits, quoted, rows, vectors,
};

use super::Writer;
use super::staging::{Current, Staging, sequence_at};
use crate::StorageError;
use crate::source::gather::{Cells, Chunk, Origin};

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
pub fn apply(writer: &Writer, staging: &mut Staging, write: &ShardWrite) -> Result<Written, WriteError> {
    let table = staging.table.clone();
    let chunk = typed_columns(&table, write)?;
    let sequences = table.sequence_column().and_then(|column| write.rows.column_by_name(&column.name));
    let mut keys = encode_keys(&table, write)?.zip(0..);
    let (before, chunk) = (staging.len(), staging.gather.add(chunk));
    let mut request = Request { writer, staging, table: &table, write, sequences, rows_written: 0, patched_bytes: 0 };

    let mut results = Vec::with_capacity(write.ops.len());
    for op in &write.ops {
        results.push(match op {
            Op::DeleteWhere { filter, sequence } => request.delete_where(filter, *sequence)?,
            Op::Update { .. } | Op::UpdateWhere { .. } => return Err(Error::internal("SKELETON").into()),
            Op::Upsert { if_version } | Op::Patch { if_version, .. } | Op::Delete { if_version } => {
                let (key, row) = keys.next().ok_or_else(|| Error::internal("a write has more ops than rows"))?;
                request.keyed_op(op, *if_version, key, Origin { chunk, row })?
            }
        });
    }

    let applied = |result: &OpResult| matches!(result, OpResult::Applied(_) | OpResult::Deleted(_));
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
    patched_bytes: usize,
}

impl Request<'_> {
    fn keyed_op(
        &mut self,
        op: &Op,
        if_version: Option<Position>,
        key: Bytes,
        row: Origin,
    ) -> Result<OpResult, WriteError> {
        let current = self.staging.current(self.writer, &key)?;
        let sequence = self.sequences.and_then(|sequences| sequence_at(sequences, row.row as usize));
        if if_version.is_some_and(|wanted| wanted != current.version) {
            return Ok(OpResult::Conflict);
        }
        if is_stale(sequence, &current) {
            return Ok(OpResult::Stale);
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
        for (place, column) in self.table.columns.iter().enumerate() {
            let is_new = match Some(column.id) == self.table.sequence {
                true => sequenced,
                false => self.table.key.contains(&column.id) || names.contains(&column.name),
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

    /// A patch copies its whole row, so a small request could otherwise fill every replica's memory.
    fn count_patched(&mut self, names: &[String], row_bytes: usize, is_copied_already: bool) -> Result<(), Error> {
        self.patched_bytes += if is_copied_already { 0 } else { row_bytes };
        if row_bytes > limits::ROW_BYTES {
            let names: Vec<String> = names.iter().map(|name| quoted(name)).collect();
            let (names, most) = (names.join(", "), limits::ROW_BYTES >> 20);
            let cause = format!("a patch of {names} makes a row of {row_bytes} bytes; the limit is {most} MiB");
            return Err(Error::too_large(cause));
        }
        if self.patched_bytes > limits::PATCHED_BYTES {
            let most = limits::PATCHED_BYTES >> 20;
            return Err(Error::too_large(format!("the patched rows of a shard pass {most} MiB; patch fewer at once")));
        }
        Ok(())
    }

    fn delete_where(&mut self, filter: &str, sequence: Option<i64>) -> Result<OpResult, WriteError> {
        let filter = Filter::compile(self.table, filter, &self.write.params)?;
        let mut deleted = 0;
        for key in self.staging.matching_keys(self.writer, &filter)? {
            let current = self.staging.current(self.writer, &key)?;
            if !is_stale(sequence, &current) {
                self.staging.put(key, current, self.writer.state.position, sequence, None);
                deleted += 1;
            }
        }
        Ok(OpResult::Deleted(deleted))
    }
}

fn is_stale(sequence: Option<i64>, current: &Current) -> bool {
    sequence.zip(current.sequence).is_some_and(|(new, last)| new < last)
}

/// The request's arrays in the table's order. Everything that follows relies on their types.
fn typed_columns(table: &Table, write: &ShardWrite) -> Result<Chunk, Error> {
    let arrays = table.columns.iter().map(|column| match write.rows.column_by_name(&column.name) {
        Some(array) if !vectors::fits(array, column.ty) => {
            let (name, ty) = (quoted(&column.name), array.data_type());
            Err(Error::internal(format!("a write has column {name} as {ty}, and the table as {}", column.ty)))
        }
        array => Ok(array.cloned()),
    });
    arrays.collect()
}

/// The key of each row, all in one allocation.
fn encode_keys(table: &Table, write: &ShardWrite) -> Result<impl Iterator<Item = Bytes> + use<>, Error> {
    let (mut bytes, mut ranges) = (Vec::new(), Vec::with_capacity(write.rows.num_rows()));
    if write.rows.num_rows() > 0 {
        let encoder = KeyEncoder::new(table, &write.rows)?;
        for row in 0..write.rows.num_rows() {
            let start = bytes.len();
            encoder.encode(row, &mut bytes);
            ranges.push(start..bytes.len());
        }
    }
    let bytes = Bytes::from(bytes);
    Ok(ranges.into_iter().map(move |range| bytes.slice(range)))
}
