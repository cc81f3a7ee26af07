//! Writes Arrow rows and single values as JSON, through serde and without copying them.
//!
//! Invariant: a float is written in the fewest digits that read back as the same bits, and JSON text keeps its
//! own digits. No output has a line break.

use std::collections::BTreeMap;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type, TimestampMicrosecondType};
use arrow_array::{Array, RecordBatch};
use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD;
use lockstep_model::vectors::{self, Vector};
use lockstep_model::{ColumnType, Error, Highlight, Result, Value, quoted, timestamp};
use serde::ser::{self, Serialize, SerializeMap, Serializer};
use serde_json::value::RawValue;

/// A batch whose fields are made by [`ColumnType::field`].
pub struct Rows<'a> {
    columns: Vec<(&'a str, ColumnType, &'a dyn Array)>,
    len: usize,
}

impl<'a> Rows<'a> {
    pub fn new(batch: &'a RecordBatch) -> Result<Self> {
        let columns = batch.schema_ref().fields().iter().zip(batch.columns()).map(|(field, array)| {
            let ty = ColumnType::of_field(field).ok_or_else(|| {
                Error::internal(format!("column {} has the Arrow type {}", quoted(field.name()), field.data_type()))
            })?;
            Ok((field.name().as_str(), ty, array.as_ref()))
        });
        Ok(Self { columns: columns.collect::<Result<_>>()?, len: batch.num_rows() })
    }

    pub fn iter(&self) -> impl Iterator<Item = Row<'_>> {
        (0..self.len).map(|index| Row { rows: self, index, highlights: None, key: None })
    }
}

/// Serializes as a flat object.
pub struct Row<'a> {
    rows: &'a Rows<'a>,
    index: usize,
    highlights: Option<&'a BTreeMap<String, Highlight>>,
    /// If set, only these columns and `_version` are written.
    key: Option<&'a [String]>,
}

super::schema!(Row<'_>, "Row", {
    "description": "The selected columns by name, and the fields that start with '_'.",
    "type": "object",
    "properties": {
        "_version": {"type": "integer"},
        "_score": {"type": "number"},
        "_distance": {"type": "number"},
        "_highlights": {"type": "object", "additionalProperties": {
            "type": "object",
            "required": ["text", "matches"],
            "properties": {
                "text": {"type": "string"},
                "matches": {"type": "array", "items": {"type": "array", "items": {"type": "integer"}}},
            },
        }},
    },
});

impl<'a> Row<'a> {
    pub fn cells(&self) -> impl Iterator<Item = (&'a str, Cell<'a>)> {
        self.rows.columns.iter().map(|&(name, ty, array)| (name, Cell { array, ty, row: self.index }))
    }

    /// Adds `_highlights`.
    pub fn with_highlights(self, highlights: Option<&'a BTreeMap<String, Highlight>>) -> Self {
        Self { highlights, ..self }
    }

    /// Leaves out all but the columns of `key`, and `_version`.
    pub(super) fn only_key(self, key: &'a [String]) -> Self {
        Self { key: Some(key), ..self }
    }
}

impl Serialize for Row<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        let is_shown = |name| self.key.is_none_or(|key| name == "_version" || key.iter().any(|column| column == name));
        self.cells()
            .filter(|&(name, _)| is_shown(name))
            .try_for_each(|(name, cell)| object.serialize_entry(name, &cell))?;
        if let Some(highlights) = self.highlights {
            object.serialize_entry("_highlights", highlights)?;
        }
        object.end()
    }
}

/// One cell of [`Rows`].
pub struct Cell<'a> {
    array: &'a dyn Array,
    ty: ColumnType,
    row: usize,
}

impl Serialize for Cell<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let &Self { array, ty, row } = self;
        if array.is_null(row) {
            return out.serialize_none();
        }
        match ty {
            ColumnType::Bool => out.serialize_bool(array.as_boolean().value(row)),
            ColumnType::Int64 => out.serialize_i64(array.as_primitive::<Int64Type>().value(row)),
            ColumnType::Float64 => out.serialize_f64(array.as_primitive::<Float64Type>().value(row)),
            ColumnType::String => out.serialize_str(array.as_string::<i32>().value(row)),
            ColumnType::Json => verbatim(array.as_string::<i32>().value(row), out),
            ColumnType::Binary => out.collect_str(&Base64Display::new(array.as_binary::<i32>().value(row), &STANDARD)),
            ColumnType::Timestamp => {
                out.serialize_str(&timestamp::format(array.as_primitive::<TimestampMicrosecondType>().value(row)))
            }
            ColumnType::StringList => out.collect_seq(array.as_list::<i32>().value(row).as_string::<i32>()),
            ColumnType::Vector { .. } | ColumnType::HalfVector { .. } => {
                out.collect_seq(&*vectors::cell(array, row).map(Vector::widened).unwrap_or_default())
            }
        }
    }
}

fn verbatim<S: Serializer>(json: &str, out: S) -> Result<S::Ok, S::Error> {
    // In valid JSON a line break can only be space between tokens.
    if json.bytes().any(|byte| byte == b'\n' || byte == b'\r') {
        return verbatim(&json.replace(['\n', '\r'], " "), out);
    }
    serde_json::from_str::<&RawValue>(json).map_err(ser::Error::custom)?.serialize(out)
}

/// A [`Value`], spelled as a cell of its type is.
pub struct JsonValue<'a>(pub &'a Value);

super::schema!(JsonValue<'_>, "Value", {"description": "A value of the column, as a row spells it."});

impl Serialize for JsonValue<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Null => out.serialize_none(),
            Value::Bool(x) => out.serialize_bool(*x),
            Value::Int(x) => out.serialize_i64(*x),
            Value::Float(x) => out.serialize_f64(*x),
            Value::String(x) => out.serialize_str(x),
            Value::Binary(x) => out.collect_str(&Base64Display::new(x, &STANDARD)),
            Value::Timestamp(x) => out.serialize_str(&timestamp::format(*x)),
            Value::List(values) => out.collect_seq(values.iter().map(JsonValue)),
            Value::Json(x) | Value::BigInt(x) => verbatim(x, out),
        }
    }
}
