//! A column that an update sets, and which values fit it.
//!
//! Invariant: a value is stored as an upsert that spells it in JSON would store it. Nothing is cut or rounded to
//! make it fit, except to the precision of a float.

use base64::prelude::{BASE64_STANDARD, Engine};
use lockstep_model::rows::{check_json, check_range, check_vector};
use lockstep_model::vectors::f16;
use lockstep_model::{Column, ColumnType, Error, IndexKind, Metric, Result, Table, Value, timestamp};

use crate::json::{self, Integers};
use crate::{Scalar, constant_as};

#[derive(Debug)]
pub(crate) struct Target {
    pub column: Column,
    pub is_sequence: bool,
    /// Of the column's vector index.
    metric: Option<Metric>,
}

impl Target {
    pub fn new(table: &Table, column: &Column) -> Self {
        let metric = table.indexes.iter().find_map(|index| match index.kind {
            IndexKind::Vector { metric, .. } if index.target.column == column.id => Some(metric),
            _ => None,
        });
        Self { column: column.clone(), is_sequence: table.sequence == Some(column.id), metric }
    }

    /// The value as [`Value::of_cell`] would read it back from the column.
    pub fn fit(&self, value: Value) -> Result<Value> {
        let ty = self.column.ty;
        match (ty, value) {
            (_, Value::Null) => Ok(Value::Null),
            (ColumnType::Json, value) => json_cell(&value),
            (_, Value::Json(text)) => {
                check_json(&text).map_err(Error::invalid_argument)?;
                let scalar = json::extract(&text, &[], Integers::Exact);
                match scalar.elements() {
                    Some(elements) => self.fit(Value::List(elements.into_iter().map(Scalar::into_value).collect())),
                    None if matches!(scalar, Scalar::Json(..)) => Err(mismatch(ty, "a JSON object")),
                    None => self.fit(scalar.into_value()),
                }
            }
            (ColumnType::Bool, value @ Value::Bool(_))
            | (ColumnType::String, value @ Value::String(_))
            | (ColumnType::Binary, value @ Value::Binary(_)) => Ok(value),
            (ColumnType::Int64, number @ (Value::Int(_) | Value::Float(_) | Value::BigInt(_))) => {
                Scalar::from(&number).exact_int().map(Value::Int).ok_or_else(|| match number {
                    Value::Float(float) if float.fract() != 0.0 => {
                        Error::invalid_argument(format!("{float:?} is not a whole number; use round, floor or CAST"))
                    }
                    _ => Error::invalid_argument("the number overflows int64"),
                })
            }
            (ColumnType::Float64, number @ (Value::Int(_) | Value::Float(_) | Value::BigInt(_))) => {
                float(&number).map(Value::Float)
            }
            (ColumnType::Timestamp, Value::Timestamp(time)) => match timestamp::RANGE.contains(&time) {
                true => Ok(Value::Timestamp(time)),
                false => Err(Error::invalid_argument("the timestamp lies outside the years 0000 to 9999")),
            },
            (ColumnType::Timestamp | ColumnType::Binary, text @ Value::String(_)) => constant_as(&text, ty),
            (ColumnType::StringList, Value::List(elements)) => {
                match elements.iter().find(|element| !matches!(element, Value::String(_))) {
                    Some(other) => Err(mismatch("a list of strings", &format!("{} in it", other.kind_name()))),
                    None => Ok(Value::List(elements)),
                }
            }
            (ColumnType::Vector { dimensions } | ColumnType::HalfVector { dimensions }, Value::List(elements)) => {
                self.vector(dimensions as usize, &elements)
            }
            (_, other) => Err(mismatch(ty, other.kind_name())),
        }
    }

    fn vector(&self, dimensions: usize, elements: &[Value]) -> Result<Value> {
        if elements.len() != dimensions {
            return Err(mismatch(format_args!("{dimensions} dimensions"), &elements.len().to_string()));
        }
        let mut vector = elements.iter().map(|element| Ok(float(element)? as f32)).collect::<Result<Vec<_>>>()?;
        check_range(&vector, self.column.ty)?;
        if matches!(self.column.ty, ColumnType::HalfVector { .. }) {
            vector.iter_mut().for_each(|element| *element = f16::from_f32(*element).to_f32());
        }
        check_vector(&vector, self.metric)?;
        Ok(Value::List(vector.into_iter().map(|element| Value::Float(element.into())).collect()))
    }
}

/// What a fitted value counts toward the limit on a row, as [`lockstep_model::rows::cell_bytes`] counts its cell.
pub(super) fn cell_bytes(value: &Value, ty: ColumnType) -> usize {
    match value {
        Value::Null => 0,
        Value::Bool(_) => 1,
        Value::Int(_) | Value::Float(_) | Value::Timestamp(_) | Value::BigInt(_) => 8,
        Value::String(text) | Value::Json(text) => text.len(),
        Value::Binary(bytes) => bytes.len(),
        Value::List(elements) => ty.vector_bytes().unwrap_or_else(|| {
            elements.iter().map(|element| size_of::<i32>() + cell_bytes(element, ColumnType::String)).sum()
        }),
    }
}

fn mismatch(expected: impl std::fmt::Display, found: &str) -> Error {
    Error::invalid_argument(format!("expected {expected}, found {found}"))
}

fn float(number: &Value) -> Result<f64> {
    Scalar::from(number).as_float().filter(|float| float.is_finite()).ok_or_else(|| match number {
        Value::Float(_) | Value::BigInt(_) => Error::invalid_argument("the number overflows float64"),
        other => mismatch("a number", other.kind_name()),
    })
}

fn json_cell(value: &Value) -> Result<Value> {
    let mut text = String::new();
    write_json(value, &mut text);
    check_json(&text).map_err(Error::invalid_argument)?;
    Ok(if text.trim_ascii() == "null" { Value::Null } else { Value::Json(text) })
}

/// As a reply spells the value.
fn write_json(value: &Value, out: &mut String) {
    let leaf: serde_json::Value = match value {
        Value::Null => serde_json::Value::Null,
        Value::Bool(flag) => (*flag).into(),
        Value::Int(number) => (*number).into(),
        Value::Float(number) => (*number).into(),
        Value::String(text) => text.as_str().into(),
        Value::Binary(bytes) => BASE64_STANDARD.encode(bytes).into(),
        Value::Timestamp(time) => timestamp::format(*time).into(),
        Value::Json(text) | Value::BigInt(text) => return out.push_str(text),
        Value::List(elements) => {
            out.push('[');
            for (number, element) in elements.iter().enumerate() {
                out.push_str(if number > 0 { "," } else { "" });
                write_json(element, out);
            }
            return out.push(']');
        }
    };
    out.push_str(&leaf.to_string());
}
