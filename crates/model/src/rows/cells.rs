//! Single cells of an array that has its column's own Arrow type: their checks, sizes and hashes.

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type, TimestampMicrosecondType};
use arrow_array::{Array, ArrayRef};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Fault, json};
use crate::vectors::{self, Vector, f16};
use crate::{Column, ColumnType, Error, IndexKind, Metric, Result, Table, limits, timestamp};

pub(super) fn check(table: &Table, column: &Column, array: ArrayRef) -> Result<ArrayRef, Fault> {
    let mut present = (0..array.len()).filter(|&row| array.is_valid(row));
    let fault = match column.ty {
        ColumnType::Bool | ColumnType::Int64 | ColumnType::String | ColumnType::Binary => None,
        ColumnType::Json => return json::check(array.as_string()),
        ColumnType::Float64 => {
            let values = array.as_primitive::<Float64Type>();
            present
                .find(|&row| !values.value(row).is_finite())
                .map(|row| Fault::in_row(row, "the number is not finite"))
        }
        ColumnType::Timestamp => {
            let values = array.as_primitive::<TimestampMicrosecondType>();
            let outside = present.find(|&row| !timestamp::RANGE.contains(&values.value(row)));
            outside.map(|row| Fault::in_row(row, "the timestamp lies outside the years 0000 to 9999"))
        }
        ColumnType::StringList => {
            let lists = array.as_list::<i32>();
            let holed = present.find(|&row| lists.values().null_count() > 0 && lists.value(row).null_count() > 0);
            holed.map(|row| Fault::in_row(row, "a list cannot hold NULL"))
        }
        ColumnType::Vector { .. } | ColumnType::HalfVector { .. } => {
            let holed = array.as_fixed_size_list_opt().filter(|padded| padded.values().null_count() > 0);
            let metric = table.indexes.iter().find_map(|index| match index.kind {
                IndexKind::Vector { metric, .. } if index.target.column == column.id => Some(metric),
                _ => None,
            });
            present.find_map(|row| {
                if holed.is_some_and(|padded| padded.value(row).null_count() > 0) {
                    return Some(Fault::in_row(row, "a vector cannot hold NULL"));
                }
                let values = vectors::cell(&array, row)?.widened();
                let checked = check_range(&values, column.ty).and_then(|()| check_vector(&values, metric));
                checked.err().map(|error| Fault { row: Some(row), error })
            })
        }
    };
    fault.map_or(Ok(array), Err)
}

/// Refuses a vector that the elements of a column of type `ty` cannot hold, even rounded.
pub fn check_range(vector: &[f32], ty: ColumnType) -> Result<()> {
    // Halfway from the largest finite value to the next power of two.
    const ROUNDS_TO_INFINITY: f32 = 65_520.0;
    match ty.element().and_then(|_| vector.iter().position(|value| value.abs() >= ROUNDS_TO_INFINITY)) {
        Some(at) => Err(Error::invalid_argument(format!("element {at} is beyond ±{}, the range of f16", f16::MAX))),
        None => Ok(()),
    }
}

/// Refuses a vector, stored or searched for, whose distances could overflow or be undefined.
pub fn check_vector(vector: &[f32], metric: Option<Metric>) -> Result<()> {
    // Separate lanes let the compiler vectorise the sum.
    let mut lanes = [0.0_f64; 8];
    let (chunks, tail) = vector.as_chunks::<8>();
    let mut add = |chunk: &[f32]| lanes.iter_mut().zip(chunk).for_each(|(sum, &x)| *sum += f64::from(x) * f64::from(x));
    chunks.iter().for_each(|chunk| add(chunk));
    add(tail);
    let norm = lanes.iter().sum::<f64>().sqrt();
    let message = if !norm.is_finite() {
        "the vector holds a number that is not finite as a 32-bit float".into()
    } else if norm > limits::MAX_VECTOR_NORM {
        format!("the vector's norm is above {:e}", limits::MAX_VECTOR_NORM)
    } else if metric == Some(Metric::Cosine) && norm < limits::MIN_COSINE_NORM {
        format!("the vector's norm is below {:e}, so it has no direction for cosine", limits::MIN_COSINE_NORM)
    } else {
        return Ok(());
    };
    Err(Error::invalid_argument(message))
}

fn strings(array: &dyn Array, row: usize) -> impl Iterator<Item = &str> {
    let lists = array.as_list::<i32>();
    let (offsets, values) = (lists.value_offsets(), lists.values().as_string::<i32>());
    (offsets[row]..offsets[row + 1]).map(|element| values.value(element as usize))
}

/// What a cell counts toward the limits on a row and a key.
pub fn cell_bytes(array: &dyn Array, ty: ColumnType, row: usize) -> usize {
    match ty {
        _ if array.is_null(row) => 0,
        ColumnType::Bool => 1,
        ColumnType::Int64 | ColumnType::Float64 | ColumnType::Timestamp => 8,
        ColumnType::String | ColumnType::Json => array.as_string::<i32>().value_length(row) as usize,
        ColumnType::Binary => array.as_binary::<i32>().value_length(row) as usize,
        ColumnType::StringList => strings(array, row).map(|element| element.len() + size_of::<i32>()).sum(),
        ColumnType::Vector { .. } | ColumnType::HalfVector { .. } => ty.vector_bytes().unwrap_or(0),
    }
}

/// A hash of a cell's value, whatever the array around it; `None` for NULL.
pub fn hash_cell(array: &dyn Array, ty: ColumnType, row: usize, seed: u64) -> Option<u64> {
    let hash = |bytes: &[u8]| xxh3_64_with_seed(bytes, seed);
    array.is_valid(row).then(|| match ty {
        ColumnType::Bool => hash(&[u8::from(array.as_boolean().value(row))]),
        ColumnType::Int64 => hash(&array.as_primitive::<Int64Type>().value(row).to_le_bytes()),
        ColumnType::Float64 => hash(&array.as_primitive::<Float64Type>().value(row).to_le_bytes()),
        ColumnType::Timestamp => hash(&array.as_primitive::<TimestampMicrosecondType>().value(row).to_le_bytes()),
        ColumnType::String | ColumnType::Json => hash(array.as_string::<i32>().value(row).as_bytes()),
        ColumnType::Binary => hash(array.as_binary::<i32>().value(row)),
        ColumnType::StringList => {
            strings(array, row).fold(hash(&[]), |sum, text| xxh3_64_with_seed(text.as_bytes(), sum))
        }
        ColumnType::Vector { .. } | ColumnType::HalfVector { .. } => {
            hash(vectors::cell(array, row).map_or(&[], Vector::bytes))
        }
    })
}
