//! The compact form of a log entry: any number of writes of a few rows each. It is part of the stored format.
//!
//! For so few rows, Arrow's schema and buffers cost more than the values. Here a write is a record that stands alone, so
//! entries are joined by copying bytes, and a replica makes one set of arrays for all their rows.
//!
//! | part of a record | content |
//! |---|---|
//! | a byte | the number of its ops, or 0 if one of them copies stored rows |
//! | header | a `u32` length, then the fields of a [`ShardWrite`] in the [`codec`] |
//! | cells | a `u32` length, then for each cell that is not NULL: its row and its column's place as `u16`s, a `u32` length and its bytes |
//!
//! Integers and floats are little-endian. A list's strings each follow a `u32` length.

use std::sync::Arc;

use arrow_array::builder::{ListBuilder, StringBuilder};
use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type, TimestampMicrosecondType};
use arrow_array::{
    Array, ArrayRef, BinaryArray, BooleanArray, Float64Array, Int64Array, RecordBatch, StringArray,
    TimestampMicrosecondArray,
};
use arrow_schema::{DataType, Field, Schema};
use bytes::Bytes;

use crate::schema::item;
use crate::vectors::{self, Form, Vector};
use crate::{ColumnType, Error, Op, Result, ShardWrite, Table, codec, ipc, quoted};

const MOST_ROWS: usize = 16;
const MOST_RECORD_BYTES: usize = 32 << 10;

/// One record.
#[derive(Clone, Debug)]
pub struct SmallWrite {
    /// Without its rows, which only the table's schema can decode.
    pub write: ShardWrite,
    cells: Bytes,
}

/// Appends the record of a write that was validated against `table`. `None`, with `out` spoilt, if it is not small.
pub(crate) fn put(table: &Table, write: &ShardWrite, out: &mut Vec<u8>) -> Option<()> {
    let ShardWrite { id, digest, schema, ops, rows, params, all_or_nothing, copy_limit } = write;
    if ops.is_empty() || ops.len() > MOST_ROWS || ops.len() != rows.num_rows() || !ops.iter().all(Op::takes_row) {
        return None;
    }
    out.push(if ops.iter().any(Op::copies_rows) { 0 } else { ops.len() as u8 });
    with_length(out, |out| {
        codec::encode_into(out, &(id, digest, schema, ops, params, all_or_nothing, copy_limit));
        Some(())
    })?;
    let names = table.column_names();
    with_length(out, |out| {
        for (field, array) in rows.schema_ref().fields().iter().zip(rows.columns()) {
            let place = names.place(field.name())?;
            for row in (0..array.len()).filter(|&row| array.is_valid(row)) {
                out.extend([row, place].map(|number| (number as u16).to_le_bytes()).as_flattened());
                with_length(out, |out| put_cell(array, table.columns[place].ty, row, out))?;
            }
        }
        Some(())
    })
}

fn with_length(out: &mut Vec<u8>, put: impl FnOnce(&mut Vec<u8>) -> Option<()>) -> Option<()> {
    let start = out.len() + size_of::<u32>();
    out.resize(start, 0);
    put(out).filter(|()| out.len() <= MOST_RECORD_BYTES)?;
    let length = (out.len() - start) as u32;
    out[start - size_of::<u32>()..start].copy_from_slice(&length.to_le_bytes());
    Some(())
}

fn put_cell(array: &dyn Array, ty: ColumnType, row: usize, out: &mut Vec<u8>) -> Option<()> {
    let put =
        |bytes: &[u8], out: &mut Vec<u8>| (bytes.len() <= MOST_RECORD_BYTES).then(|| out.extend_from_slice(bytes));
    match ty {
        ColumnType::Bool => put(&[array.as_boolean_opt()?.value(row).into()], out),
        ColumnType::Int64 => put(&array.as_primitive_opt::<Int64Type>()?.value(row).to_le_bytes(), out),
        ColumnType::Float64 => put(&array.as_primitive_opt::<Float64Type>()?.value(row).to_le_bytes(), out),
        ColumnType::Timestamp => {
            put(&array.as_primitive_opt::<TimestampMicrosecondType>()?.value(row).to_le_bytes(), out)
        }
        ColumnType::String | ColumnType::Json => put(array.as_string_opt::<i32>()?.value(row).as_bytes(), out),
        ColumnType::Binary => put(array.as_binary_opt::<i32>()?.value(row), out),
        ColumnType::StringList => {
            let list = array.as_list_opt::<i32>()?.value(row);
            list.as_string_opt::<i32>()?.iter().try_for_each(|text| with_length(out, |out| put(text?.as_bytes(), out)))
        }
        ColumnType::Vector { .. } | ColumnType::HalfVector { .. } => put(vectors::cell(array, row)?.bytes(), out),
    }
}

/// Each record's first byte, its header and its cells.
pub(crate) fn records(mut bytes: &[u8]) -> impl Iterator<Item = Option<(u8, &[u8], &[u8])>> {
    std::iter::from_fn(move || {
        let first = *bytes.split_off_first()?;
        Some(take(&mut bytes).zip(take(&mut bytes)).map(|(header, cells)| (first, header, cells)))
    })
}

/// The bytes that follow their length.
fn take<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    bytes.split_off(..u32::from_le_bytes(*length) as usize)
}

impl SmallWrite {
    pub(crate) fn decode_all(bytes: &Bytes) -> Result<Vec<Self>> {
        let decode = |record: Option<(u8, &[u8], &[u8])>| {
            let (_, header, cells) = record.ok_or_else(malformed)?;
            let (id, digest, schema, ops, params, all_or_nothing, copy_limit) = codec::decode(header)?;
            let write =
                ShardWrite { id, digest, schema, ops, rows: ipc::no_rows(), params, all_or_nothing, copy_limit };
            Ok(Self { write, cells: bytes.slice_ref(cells) })
        };
        records(bytes).map(decode).collect()
    }

    /// The rows of all `writes` in order, one for each op. Those that were made for another schema have only NULLs.
    pub fn rows(table: &Table, writes: &[Self]) -> Result<RecordBatch> {
        let rows = writes.iter().map(|small| small.write.ops.len()).sum();
        let (mut columns, mut first) = (vec![Vec::new(); table.columns.len()], 0);
        for Self { write, cells } in writes {
            let mut cells = if write.schema == table.version { &cells[..] } else { &[] };
            while let Some((&[a, b, c, d], rest)) = cells.split_first_chunk() {
                let [row, place] = [[a, b], [c, d]].map(|bytes| usize::from(u16::from_le_bytes(bytes)));
                let column = columns.get_mut(place).filter(|_| row < write.ops.len()).ok_or_else(malformed)?;
                column.resize(rows, None);
                cells = rest;
                column[first + row] = Some(take(&mut cells).ok_or_else(malformed)?);
            }
            first += write.ops.len();
        }
        let (mut fields, mut arrays) = (Vec::new(), Vec::new());
        for (column, cells) in table.columns.iter().zip(columns).filter(|(_, cells)| !cells.is_empty()) {
            let array = array_of(column.ty, &cells).ok_or_else(|| malformed().at(quoted(&column.name)))?;
            fields.push(Field::new(&column.name, array.data_type().clone(), true));
            arrays.push(array);
        }
        if arrays.is_empty() {
            return Ok(ipc::no_rows());
        }
        Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays)?)
    }
}

fn array_of(ty: ColumnType, cells: &[Option<&[u8]>]) -> Option<ArrayRef> {
    /// Fails if one cell does.
    fn each<'a, T>(cells: &[Option<&'a [u8]>], read: impl Fn(&'a [u8]) -> Option<T>) -> Option<Vec<Option<T>>> {
        cells.iter().map(|cell| cell.map_or(Some(None), |bytes| read(bytes).map(Some))).collect()
    }
    let integers = || each(cells, |bytes| bytes.try_into().ok().map(i64::from_le_bytes));
    let whole = |bytes: &[u8]| (Some(bytes.len()) == ty.vector_bytes()).then_some(());
    Some(match ty {
        ColumnType::Bool => Arc::new(BooleanArray::from(each(cells, |bytes| Some(bytes == [1]))?)),
        ColumnType::Int64 => Arc::new(Int64Array::from(integers()?)),
        ColumnType::Timestamp => Arc::new(TimestampMicrosecondArray::from(integers()?).with_data_type(ty.data_type())),
        ColumnType::Float64 => {
            Arc::new(Float64Array::from(each(cells, |bytes| bytes.try_into().ok().map(f64::from_le_bytes))?))
        }
        ColumnType::String | ColumnType::Json => {
            Arc::new(StringArray::from(each(cells, |bytes| str::from_utf8(bytes).ok())?))
        }
        ColumnType::Binary => Arc::new(BinaryArray::from_iter(cells)),
        ColumnType::StringList => {
            let mut lists = ListBuilder::new(StringBuilder::new()).with_field(item(DataType::Utf8));
            for cell in cells {
                let mut bytes = cell.unwrap_or_default();
                while !bytes.is_empty() {
                    lists.values().append_value(str::from_utf8(take(&mut bytes)?).ok()?);
                }
                lists.append(cell.is_some());
            }
            Arc::new(lists.finish())
        }
        ColumnType::Vector { .. } => {
            let values = each(cells, |bytes| whole(bytes).map(|()| bytemuck::pod_collect_to_vec(bytes)))?;
            let cells = Vec::from_iter(values.iter().map(|values| values.as_deref().map(Vector::F32)));
            vectors::collect(ty, Form::Packed, &cells).ok()?
        }
        ColumnType::HalfVector { .. } => {
            let values = each(cells, |bytes| whole(bytes).map(|()| bytemuck::pod_collect_to_vec(bytes)))?;
            let cells = Vec::from_iter(values.iter().map(|values| values.as_deref().map(Vector::F16)));
            vectors::collect(ty, Form::Packed, &cells).ok()?
        }
    })
}

fn malformed() -> Error {
    Error::internal("a log entry has a malformed small write")
}
