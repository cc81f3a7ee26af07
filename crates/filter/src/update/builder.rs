//! Collects one column's new values into an array, a value at a time, since a [`Value`] can take many times its cell.

use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_array::builder::{
    BinaryBuilder, BooleanBuilder, Float64Builder, Int64Builder, ListBuilder, StringBuilder,
    TimestampMicrosecondBuilder,
};
use lockstep_model::vectors::{self, Form, Vector};
use lockstep_model::{ColumnType, Result, Value};

pub(super) enum Builder {
    Bool(BooleanBuilder),
    Int(Int64Builder),
    Float(Float64Builder),
    Timestamp(TimestampMicrosecondBuilder),
    /// Of strings or of JSON.
    Text(StringBuilder),
    Binary(BinaryBuilder),
    List(ListBuilder<StringBuilder>),
    Vector(ColumnType, Vec<Option<Vec<f32>>>),
}

/// What a value holds if it is of one of these variants.
macro_rules! inner {
    ($value:expr, $($variant:ident)|+) => {
        match $value {
            $(Value::$variant(inner))|+ => Some(inner),
            _ => None,
        }
    };
}

impl Builder {
    pub fn new(ty: ColumnType, rows: usize) -> Self {
        match ty {
            ColumnType::Bool => Self::Bool(BooleanBuilder::with_capacity(rows)),
            ColumnType::Int64 => Self::Int(Int64Builder::with_capacity(rows)),
            ColumnType::Float64 => Self::Float(Float64Builder::with_capacity(rows)),
            ColumnType::Timestamp => {
                Self::Timestamp(TimestampMicrosecondBuilder::with_capacity(rows).with_timezone("UTC"))
            }
            ColumnType::String | ColumnType::Json => Self::Text(StringBuilder::with_capacity(rows, 0)),
            ColumnType::Binary => Self::Binary(BinaryBuilder::with_capacity(rows, 0)),
            ColumnType::StringList => Self::List(ListBuilder::with_capacity(StringBuilder::with_capacity(0, 0), rows)),
            ColumnType::Vector { .. } | ColumnType::HalfVector { .. } => Self::Vector(ty, Vec::with_capacity(rows)),
        }
    }

    /// `value` has been fitted to the column, so it is NULL or of the column's own variant.
    pub fn append(&mut self, value: &Value) {
        match self {
            Self::Bool(cells) => cells.append_option(inner!(value, Bool).copied()),
            Self::Int(cells) => cells.append_option(inner!(value, Int).copied()),
            Self::Float(cells) => cells.append_option(inner!(value, Float).copied()),
            Self::Timestamp(cells) => cells.append_option(inner!(value, Timestamp).copied()),
            Self::Text(cells) => cells.append_option(inner!(value, String | Json)),
            Self::Binary(cells) => cells.append_option(inner!(value, Binary)),
            Self::List(cells) => {
                cells.append_option(inner!(value, List).map(|list| list.iter().map(|text| inner!(text, String))));
            }
            Self::Vector(_, cells) => {
                let narrow = |number: &Value| inner!(number, Float).map_or(0.0, |&number| number as f32);
                cells.push(inner!(value, List).map(|list| list.iter().map(narrow).collect()));
            }
        }
    }

    pub fn finish(self) -> Result<ArrayRef> {
        Ok(match self {
            Self::Bool(mut cells) => Arc::new(cells.finish()),
            Self::Int(mut cells) => Arc::new(cells.finish()),
            Self::Float(mut cells) => Arc::new(cells.finish()),
            Self::Timestamp(mut cells) => Arc::new(cells.finish()),
            Self::Text(mut cells) => Arc::new(cells.finish()),
            Self::Binary(mut cells) => Arc::new(cells.finish()),
            Self::List(mut cells) => Arc::new(cells.finish()),
            Self::Vector(ty, cells) => {
                let cells = Vec::from_iter(cells.iter().map(|cell| cell.as_deref().map(Vector::F32)));
                vectors::collect(ty, Form::Packed, &cells)?
            }
        })
    }
}
