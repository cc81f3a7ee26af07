//! The gate that rows pass on their way in.
//!
//! Invariant: a batch that has passed [`conform`] holds only the table's columns, in the table's own
//! Arrow types or [packed](crate::vectors), with values that the contract allows. Nothing behind the gate checks again.

mod cells;
mod json;
mod widen;

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions};
use arrow_schema::Schema;

pub use cells::{cell_bytes, check_range, check_vector, hash_cell};
pub use json::check_json;

use crate::vectors::Form;
use crate::{Column, Error, Result, Table, limits, quoted};

/// What is wrong with a column, and in which row if it is one row's fault.
struct Fault {
    row: Option<usize>,
    error: Error,
}

impl Fault {
    fn in_row(row: usize, message: impl Into<String>) -> Self {
        Self { row: Some(row), error: Error::invalid_argument(message) }
    }
}

impl<E: Into<Error>> From<E> for Fault {
    fn from(error: E) -> Self {
        Self { row: None, error: error.into() }
    }
}

/// Checks `rows` against `table` and brings them to its types. Columns that are all NULL are left out.
/// `place` names a row in a message, such as `op 3`.
pub fn conform(table: &Table, rows: &RecordBatch, place: impl Fn(usize) -> String) -> Result<RecordBatch> {
    let mut kept: Vec<(&Column, ArrayRef)> = Vec::with_capacity(rows.num_columns());
    let (names, mut given) = (table.column_names(), vec![false; table.columns.len()]);
    for (field, array) in rows.schema_ref().fields().iter().zip(rows.columns()) {
        let number = names.place(field.name()).ok_or_else(|| table.unknown_column(field.name()))?;
        let column = &table.columns[number];
        if std::mem::replace(&mut given[number], true) {
            return Err(Error::invalid_argument(format!("column {} is given twice", quoted(&column.name))));
        }
        if array.logical_null_count() == array.len() {
            continue;
        }
        let checked = widen::widen(array, column.ty, Form::stored_at(table.level))
            .and_then(|array| cells::check(table, column, array));
        let array = checked.map_err(|Fault { row, error }| {
            let error = error.at(format_args!("column {}", quoted(&column.name)));
            if let Some(row) = row { error.at(place(row)) } else { error }
        })?;
        kept.push((column, array));
    }
    check_keys(table, &kept, rows.num_rows(), &place)?;
    check_sizes(&kept, rows.num_rows(), &place)?;
    let field = |(column, array): &(&Column, ArrayRef)| column.field().with_data_type(array.data_type().clone());
    let schema = Schema::new(kept.iter().map(field).collect::<Vec<_>>());
    let arrays = kept.into_iter().map(|(_, array)| array).collect();
    let options = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
    Ok(RecordBatch::try_new_with_options(Arc::new(schema), arrays, &options)?)
}

fn check_keys(table: &Table, kept: &[(&Column, ArrayRef)], rows: usize, place: impl Fn(usize) -> String) -> Result<()> {
    let mut key = Vec::with_capacity(table.key.len());
    for column in table.key_columns() {
        let array = kept.iter().find(|(other, _)| other.id == column.id).map(|(_, array)| array);
        let first_null = match array {
            Some(array) => array.nulls().and_then(|nulls| nulls.iter().position(|valid| !valid)),
            None => (rows > 0).then_some(0),
        };
        if let Some(row) = first_null {
            let message = format!("key column {} is missing or NULL", quoted(&column.name));
            return Err(Error::invalid_argument(message).at(place(row)));
        }
        key.extend(array.map(|array| (column, array.clone())));
    }
    match first_row_over(&key, rows, limits::KEY_BYTES) {
        Some((row, bytes, column)) => {
            let message = format!("the key has {bytes} bytes, most in {column}; the limit is {}", limits::KEY_BYTES);
            Err(Error::too_large(message).at(place(row)))
        }
        None => Ok(()),
    }
}

fn check_sizes(kept: &[(&Column, ArrayRef)], rows: usize, place: impl Fn(usize) -> String) -> Result<()> {
    match first_row_over(kept, rows, limits::ROW_BYTES) {
        Some((row, bytes, column)) => {
            let message = format!("the row has {bytes} bytes, most in {column}; the limit is {}", limits::ROW_BYTES);
            Err(Error::too_large(message).at(place(row)))
        }
        None => Ok(()),
    }
}

/// The first row whose cells add up to more than `limit`, with its size and its largest column.
fn first_row_over(columns: &[(&Column, ArrayRef)], rows: usize, limit: usize) -> Option<(usize, usize, String)> {
    (0..rows).find_map(|row| {
        let sizes = || columns.iter().map(|(column, array)| (cell_bytes(array, column.ty, row), &column.name));
        let bytes = Some(sizes().map(|(bytes, _)| bytes).sum()).filter(|&bytes| bytes > limit)?;
        Some((row, bytes, format!("column {}", quoted(sizes().max()?.1))))
    })
}

#[cfg(test)]
mod tests;
