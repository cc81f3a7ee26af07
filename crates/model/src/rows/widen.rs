//! Brings an array to a column's own Arrow type, where no value changes its meaning on the way.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Int64Type};
use arrow_array::{Array, ArrayRef, FixedSizeListArray, Float32Array, TimestampMicrosecondArray};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{DataType, TimeUnit};

use super::Fault;
use crate::schema::item;
use crate::{ColumnType, Error, limits};

pub(super) fn widen(array: &ArrayRef, ty: ColumnType) -> Result<ArrayRef, Fault> {
    use DataType::{Binary, FixedSizeList, LargeBinary, LargeList, LargeUtf8, List, Timestamp, Utf8};
    let (from, to) = (array.data_type(), ty.data_type());
    if *from == to {
        return Ok(array.clone());
    }
    let is_number = |ty: &DataType| ty.is_integer() || ty.is_floating();
    match (ty, from) {
        (ColumnType::Int64, from) if from.is_integer() => cast(array, &to),
        (ColumnType::Float64, from) if is_number(from) => cast(array, &to),
        (ColumnType::String | ColumnType::Json, LargeUtf8) | (ColumnType::Binary, LargeBinary | Binary) => {
            cast(array, &to)
        }
        (ColumnType::Timestamp, Timestamp(unit, _)) => timestamps(array, *unit),
        (ColumnType::StringList, List(item) | LargeList(item)) if matches!(item.data_type(), Utf8 | LargeUtf8) => {
            cast(array, &to)
        }
        (ColumnType::Vector { dimensions }, List(item) | LargeList(item) | FixedSizeList(item, _))
            if is_number(item.data_type()) =>
        {
            vectors(array, dimensions as usize)
        }
        _ => Err(Error::invalid_argument(format!("expected {ty}, got Arrow's {from}")).into()),
    }
}

fn cast(array: &dyn Array, to: &DataType) -> Result<ArrayRef, Fault> {
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    cast_with_options(array, to, &strict).map_err(|error| Error::invalid_argument(error.to_string()).into())
}

/// A timestamp without a zone is taken as UTC. One that overflows lands outside the range that is checked next.
fn timestamps(array: &dyn Array, unit: TimeUnit) -> Result<ArrayRef, Fault> {
    let micros: TimestampMicrosecondArray =
        cast(array, &DataType::Int64)?.as_primitive::<Int64Type>().unary(|ticks| match unit {
            TimeUnit::Second => ticks.saturating_mul(1_000_000),
            TimeUnit::Millisecond => ticks.saturating_mul(1000),
            TimeUnit::Microsecond => ticks,
            TimeUnit::Nanosecond => ticks.div_euclid(1000),
        });
    Ok(Arc::new(micros.with_timezone("UTC")))
}

fn vectors(array: &dyn Array, dimensions: usize) -> Result<ArrayRef, Fault> {
    // A NULL vector takes its full width in memory, though it took none on the wire.
    if array.len() * dimensions * size_of::<f32>() > 4 * limits::REQUEST_BYTES {
        return Err(Error::too_large(format!("{} vectors are too many for one request", array.len())).into());
    }
    let lists = cast(array, &DataType::LargeList(item(DataType::Float32)))?;
    let lists = lists.as_list::<i64>();
    let mut values = Vec::with_capacity(lists.len() * dimensions);
    for (row, vector) in lists.iter().enumerate() {
        match vector {
            None => values.resize(values.len() + dimensions, 0.0),
            Some(vector) if vector.len() != dimensions => {
                return Err(Fault::in_row(row, format!("expected {dimensions} dimensions, got {}", vector.len())));
            }
            Some(vector) if vector.null_count() > 0 => return Err(Fault::in_row(row, "a vector cannot hold NULL")),
            Some(vector) => values.extend_from_slice(vector.as_primitive::<Float32Type>().values()),
        }
    }
    let (values, nulls) = (Arc::new(Float32Array::from(values)), lists.nulls().cloned());
    Ok(Arc::new(FixedSizeListArray::try_new(item(DataType::Float32), dimensions as i32, values, nulls)?))
}
