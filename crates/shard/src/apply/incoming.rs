//! The rows that came in one entry, made ready for its ops.

use arrow_array::{ArrayRef, RecordBatch};
use bytes::Bytes;
use lockstep_model::{Error, KeyEncoder, NameIndex, Table, quoted, vectors};

use super::staging::Staging;
use crate::source::gather::{Chunk, Origin};

pub struct Incoming {
    /// Their number in the staging's gather.
    chunk: u32,
    /// All in one allocation. Each starts where the one before ends.
    keys: Bytes,
    key_starts: Vec<usize>,
    pub sequences: Option<ArrayRef>,
}

impl Incoming {
    pub fn new(staging: &mut Staging, rows: &RecordBatch) -> Result<Self, Error> {
        let table = &staging.table;
        let (chunk, mut keys, mut key_starts) = (typed_columns(table, rows)?, Vec::new(), vec![0]);
        if rows.num_rows() > 0 {
            let encoder = KeyEncoder::new(table, rows)?;
            key_starts.extend((0..rows.num_rows()).map(|row| {
                encoder.encode(row, &mut keys);
                keys.len()
            }));
        }
        let sequences = table.sequence_column().and_then(|column| rows.column_by_name(&column.name)).cloned();
        Ok(Self { chunk: staging.gather.add(chunk), keys: keys.into(), key_starts, sequences })
    }

    /// Each row's key, and where its cells are.
    pub fn rows_from(&self, first: usize) -> impl Iterator<Item = (Bytes, Origin)> {
        let spans = self.key_starts.windows(2).enumerate().skip(first);
        spans.map(|(row, span)| (self.keys.slice(span[0]..span[1]), Origin { chunk: self.chunk, row: row as u32 }))
    }
}

/// The arrays in the table's order. Everything that follows relies on their types.
fn typed_columns(table: &Table, rows: &RecordBatch) -> Result<Chunk, Error> {
    let given = NameIndex::new(rows.schema_ref().fields().iter().map(|field| field.name()));
    let arrays = table.columns.iter().map(|column| match given.place(&column.name).map(|place| rows.column(place)) {
        Some(array) if !vectors::fits(array, column.ty) => {
            let (name, ty) = (quoted(&column.name), array.data_type());
            Err(Error::internal(format!("a write has column {name} as {ty}, and the table as {}", column.ty)))
        }
        array => Ok(array.cloned()),
    });
    arrays.collect()
}
