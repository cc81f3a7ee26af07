//! Zone maps: for each block and column, bounds on its values and whether it has NULLs.
//!
//! Invariant: the bounds hold for every stored row, so they hold for whichever of them are visible. A row is
//! hidden by a bitmap and not by a later row, so skipping a block can never bring an old value back.

use lockstep_filter::json::Integers;
use lockstep_filter::{Cells, Scalar, Zone, after_prefix};
use lockstep_model::{Blob, Column, ColumnId, ColumnType, Corrupt, IndexId, Value, codec};
use serde::{Deserialize, Serialize};

use crate::{ReadError, SideIndex, SideKey, SideKind, Source};

const FORMAT: u64 = 1;
/// A longer string or binary value is replaced by a shorter one that is further out.
const BOUND_BYTES: usize = 64;

pub struct ZoneMaps;

/// For each stored column, the bounds of each block; none for a type that has no order.
#[derive(Serialize, Deserialize)]
pub struct Zones(Vec<(ColumnId, Vec<Bounds>)>);

#[derive(Serialize, Deserialize)]
struct Bounds {
    nulls: bool,
    values: bool,
    min: Option<Value>,
    max: Option<Value>,
}

/// The bounds of a column that a source does not store.
static ALL_NULL: Bounds = Bounds { nulls: true, values: false, min: None, max: None };

impl Zones {
    pub fn zone(&self, block: usize, column: ColumnId) -> Option<Zone<'_>> {
        let bounds = match self.0.iter().find(|(id, _)| *id == column) {
            Some((_, blocks)) => blocks.get(block)?,
            None => &ALL_NULL,
        };
        Some(Zone {
            has_nulls: bounds.nulls,
            has_values: bounds.values,
            min: bounds.min.as_ref(),
            max: bounds.max.as_ref(),
        })
    }
}

impl SideIndex for ZoneMaps {
    type Open = Zones;

    fn key(&self) -> SideKey {
        SideKey { kind: SideKind::Zones, index: IndexId::default(), variant: FORMAT }
    }

    fn build(&self, source: &Source) -> Result<Vec<u8>, ReadError> {
        let columns = source.columns().iter().map(|column| {
            let ordered = column.ty != ColumnType::Json && column.ty.dimensions().is_none();
            let blocks = (0..source.blocks()).filter(|_| ordered).map(|block| Bounds::of(source, block, column));
            Ok((column.id, blocks.collect::<Result<_, Corrupt>>()?))
        });
        Ok(codec::encode(&Zones(columns.collect::<Result<_, Corrupt>>()?)))
    }

    fn open(&self, blob: Blob) -> Result<Zones, Corrupt> {
        codec::decode(blob.read(0..blob.len())?).map_err(|error| blob.corrupt(error.message))
    }
}

impl Bounds {
    fn of(source: &Source, block: usize, column: &Column) -> Result<Self, Corrupt> {
        let array = source.column(block, column)?;
        let cells = Cells::new(&array, column.ty, Integers::Exact);
        let values = (0..array.len()).map(|place| cells.get(place, &[])).filter(|value| !value.is_null());
        let extremes = match column.ty {
            ColumnType::StringList => {
                extremes(values.flat_map(|list| list.list()).map(|text| Scalar::String(text.into())))
            }
            _ => extremes(values),
        };
        let (min, max) = extremes.map_or((None, None), |(min, max)| (Some(at_most(min)), at_least(max)));
        Ok(Self { nulls: array.null_count() > 0, values: array.null_count() < array.len(), min, max })
    }
}

fn extremes<'a>(mut values: impl Iterator<Item = Scalar<'a>>) -> Option<(Scalar<'a>, Scalar<'a>)> {
    let mut min = values.next()?;
    let mut max = min.clone();
    for value in values {
        if value.compare(&max).is_some_and(|order| order.is_gt()) {
            max = value;
        } else if value.compare(&min).is_some_and(|order| order.is_lt()) {
            min = value;
        }
    }
    Some((min, max))
}

fn at_most(value: Scalar<'_>) -> Value {
    match value {
        Scalar::String(text) => text[..text.floor_char_boundary(BOUND_BYTES)].into(),
        Scalar::Binary(bytes) => Value::Binary(bytes[..bytes.len().min(BOUND_BYTES)].to_vec()),
        value => value.into_value(),
    }
}

/// `None` if no short value is high enough.
fn at_least(value: Scalar<'_>) -> Option<Value> {
    match value {
        Scalar::String(text) if text.len() > BOUND_BYTES => {
            after_prefix(&text[..text.floor_char_boundary(BOUND_BYTES)]).map(Value::String)
        }
        Scalar::Binary(bytes) if bytes.len() > BOUND_BYTES => {
            let last = bytes[..BOUND_BYTES].iter().rposition(|&byte| byte < u8::MAX)?;
            Some(Value::Binary([&bytes[..last], &[bytes[last] + 1]].concat()))
        }
        value => Some(value.into_value()),
    }
}
