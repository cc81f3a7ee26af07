//! Brings an array to a column's own Arrow type, where no value changes its meaning on the way.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Int64Type};
use arrow_array::{Array, ArrayRef, TimestampMicrosecondArray};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{DataType, TimeUnit};

use super::Fault;
use crate::schema::item;
use crate::vectors::{self, Form, Vector};
use crate::{ColumnType, Error, limits};

/// Vectors among which some are NULL get `form`.
pub(super) fn widen(array: &ArrayRef, ty: ColumnType, form: Form) -> Result<ArrayRef, Fault> {
    use DataType::{Binary, FixedSizeList, LargeBinary, LargeList, LargeUtf8, List, Timestamp, Utf8};
    let (from, to) = (array.data_type(), ty.data_type());
    if *from == to && (array.null_count() == 0 || form.data_type(ty) == to) {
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
        (_, List(item) | LargeList(item) | FixedSizeList(item, _))
            if ty.dimensions().is_some() && is_number(item.data_type()) =>
        {
            vector_array(array, ty, form)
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

fn vector_array(array: &dyn Array, ty: ColumnType, form: Form) -> Result<ArrayRef, Fault> {
    let dimensions = ty.dimensions().unwrap_or(0) as usize;
    // A padded NULL takes its full width in memory, though it took none on the wire.
    let wide_rows = array.len() - if form == Form::Packed { array.null_count() } else { 0 };
    if wide_rows * dimensions * size_of::<f32>() > 4 * limits::REQUEST_BYTES {
        return Err(Error::too_large(format!("{wide_rows} vectors are too many for one request")).into());
    }
    let lists = cast(array, &DataType::LargeList(item(DataType::Float32)))?;
    let lists = lists.as_list::<i64>();
    let values = lists.values().as_primitive::<Float32Type>();
    let cell = |(row, bounds): (usize, &[i64])| match bounds[0] as usize..bounds[1] as usize {
        _ if lists.is_null(row) => Ok(None),
        span if span.len() != dimensions => {
            Err(Fault::in_row(row, format!("expected {dimensions} dimensions, got {}", span.len())))
        }
        span if values.null_count() > 0 && span.clone().any(|at| values.is_null(at)) => {
            Err(Fault::in_row(row, "a vector cannot hold NULL"))
        }
        span => Ok(Some(Vector::F32(&values.values()[span]))),
    };
    let cells = lists.value_offsets().windows(2).enumerate().map(cell).collect::<Result<Vec<_>, Fault>>()?;
    Ok(vectors::collect(ty, form, &cells)?)
}
