//! One value outside a batch: a bound parameter, a sort rank, a group, a facet.
//!
//! Invariant: the order is total and the same on every machine. Integers and floats compare by exact
//! value, −0.0 equals 0.0, other kinds never interleave, and NULL is last.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow_array::builder::{ListBuilder, StringBuilder};
use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type, TimestampMicrosecondType};
use arrow_array::{
    Array, ArrayRef, BinaryArray, BooleanArray, Float64Array, Int64Array, StringArray, TimestampMicrosecondArray,
};
use serde::{Deserialize, Serialize};

use crate::vectors::{self, Form, Vector};
use crate::{ColumnType, Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Value {
    Null,
    Bool(bool),
    Int(i64),
    /// Always finite.
    Float(f64),
    String(String),
    Binary(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Microseconds since 1970, UTC.
    Timestamp(i64),
    /// A `string_list`, a vector, or a list bound to a parameter.
    List(Vec<Value>),
    /// JSON text: a whole `json` cell, or an array or object found at a path.
    Json(String),
    /// An integer in JSON that 64 bits cannot hold: its digits, without leading zeros, after a `-` if it is negative.
    BigInt(String),
}

impl Value {
    /// The integer that `text` spells in decimal digits, of any size.
    pub fn parse_integer(text: &str) -> Option<Self> {
        let (sign, digits) = text.split_at(usize::from(text.starts_with('-')));
        let is_integer = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
        let big = || Self::BigInt(format!("{sign}{}", digits.trim_start_matches('0')));
        is_integer.then(|| text.parse().map_or_else(|_| big(), Self::Int))
    }

    /// The cell at `row` of an array that has the Arrow type of `ty`.
    #[doc(hidden)]
    pub fn of_cell(array: &dyn Array, ty: ColumnType, row: usize) -> Self {
        if array.is_null(row) {
            return Self::Null;
        }
        match ty {
            ColumnType::Bool => Self::Bool(array.as_boolean().value(row)),
            ColumnType::Int64 => Self::Int(array.as_primitive::<Int64Type>().value(row)),
            ColumnType::Float64 => Self::Float(array.as_primitive::<Float64Type>().value(row)),
            ColumnType::String => Self::String(array.as_string::<i32>().value(row).to_owned()),
            ColumnType::Json => Self::Json(array.as_string::<i32>().value(row).to_owned()),
            ColumnType::Binary => Self::Binary(array.as_binary::<i32>().value(row).to_vec()),
            ColumnType::Timestamp => Self::Timestamp(array.as_primitive::<TimestampMicrosecondType>().value(row)),
            ColumnType::StringList => {
                let list = array.as_list::<i32>().value(row);
                Self::List(list.as_string::<i32>().iter().flatten().map(Self::from).collect())
            }
            ColumnType::Vector { .. } | ColumnType::HalfVector { .. } => {
                let values = vectors::cell(array, row).map(Vector::widened).unwrap_or_default();
                Self::List(values.iter().map(|&x| Self::Float(x.into())).collect())
            }
        }
    }

    /// The inverse of [`Value::of_cell`], for small arrays.
    #[doc(hidden)]
    pub fn to_array(ty: ColumnType, values: &[Self]) -> Result<ArrayRef> {
        macro_rules! cells {
            ($array:ty, $pattern:pat => $cell:expr) => {
                values
                    .iter()
                    .map(|value| match value {
                        Self::Null => Ok(None),
                        $pattern => Ok(Some($cell)),
                        other => Err(other.mismatch(ty)),
                    })
                    .collect::<Result<$array>>()?
            };
        }
        Ok(match ty {
            ColumnType::Bool => Arc::new(cells!(BooleanArray, Self::Bool(x) => *x)),
            ColumnType::Int64 => Arc::new(cells!(Int64Array, Self::Int(x) => *x)),
            ColumnType::Float64 => Arc::new(cells!(Float64Array, Self::Float(x) => *x)),
            ColumnType::String => Arc::new(cells!(StringArray, Self::String(x) => x)),
            ColumnType::Json => Arc::new(cells!(StringArray, Self::Json(x) => x)),
            ColumnType::Binary => Arc::new(cells!(BinaryArray, Self::Binary(x) => x)),
            ColumnType::Timestamp => {
                Arc::new(cells!(TimestampMicrosecondArray, Self::Timestamp(x) => *x).with_timezone("UTC"))
            }
            ColumnType::StringList => {
                let mut lists = ListBuilder::new(StringBuilder::new());
                for list in cells!(Vec<_>, Self::List(x) => x) {
                    for element in list.into_iter().flatten() {
                        let Self::String(text) = element else { return Err(element.mismatch(ColumnType::String)) };
                        lists.values().append_value(text);
                    }
                    lists.append(list.is_some());
                }
                Arc::new(lists.finish())
            }
            ColumnType::Vector { dimensions } | ColumnType::HalfVector { dimensions } => {
                let number = |element: &Self| match element {
                    Self::Float(x) => Ok(*x as f32),
                    other => Err(other.mismatch(ColumnType::Float64)),
                };
                let numbers = |list: &Vec<Self>| match list.len() == dimensions as usize {
                    true => list.iter().map(number).collect::<Result<Vec<f32>>>(),
                    false => Err(Error::invalid_argument(format!("expected a vector of {dimensions} numbers"))),
                };
                let lists = cells!(Vec<_>, Self::List(x) => numbers(x)?);
                let cells = Vec::from_iter(lists.iter().map(|list| list.as_deref().map(Vector::F32)));
                vectors::collect(ty, Form::Padded, &cells)?
            }
        })
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// The order of an `order_by` column: NULLs are last in both directions.
    #[doc(hidden)]
    pub fn cmp_directed(&self, other: &Self, descending: bool) -> Ordering {
        if descending && !self.is_null() && !other.is_null() { other.cmp(self) } else { self.cmp(other) }
    }

    /// About what it takes in memory.
    #[doc(hidden)]
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::String(text) | Self::Json(text) | Self::BigInt(text) => text.len(),
                Self::Binary(bytes) => bytes.len(),
                Self::List(elements) => elements.iter().map(Self::bytes).sum(),
                _ => 0,
            }
    }

    /// What this is, for a message.
    #[doc(hidden)]
    pub fn kind_name(&self) -> &'static str {
        self.kind().1
    }

    fn kind(&self) -> (u8, &'static str) {
        match self {
            Self::Bool(_) => (0, "a bool"),
            Self::Int(_) | Self::BigInt(_) => (1, "an integer"),
            Self::Float(_) => (1, "a float"),
            Self::String(_) => (2, "a string"),
            Self::Binary(_) => (3, "binary"),
            Self::Timestamp(_) => (4, "a timestamp"),
            Self::List(_) => (5, "a list"),
            Self::Json(_) => (6, "json"),
            Self::Null => (7, "null"),
        }
    }

    fn mismatch(&self, ty: ColumnType) -> Error {
        Error::invalid_argument(format!("expected {ty}, got {}", self.kind_name()))
    }
}

/// Compares by exact value, where casting either side would round.
pub fn cmp_int_float(int: i64, float: f64) -> Ordering {
    // Rounding keeps order, so only a tie needs a second look, and then the float is a whole number.
    cmp_floats(int as f64, float).then_with(|| i128::from(int).cmp(&(float as i128)))
}

/// Compares two integers that are spelled as [`Value::BigInt`] is.
pub fn cmp_digits(a: &str, b: &str) -> Ordering {
    let by_size = || (a.len(), a).cmp(&(b.len(), b));
    match (a.starts_with('-'), b.starts_with('-')) {
        (false, false) => by_size(),
        (true, true) => by_size().reverse(),
        (a_is_negative, b_is_negative) => b_is_negative.cmp(&a_is_negative),
    }
}

/// Compares a [`Value::BigInt`] by exact value. A float that is large enough to be near it has no fraction.
pub fn cmp_digits_float(digits: &str, float: f64) -> Ordering {
    cmp_digits(digits, &format!("{float:.0}"))
}

fn cmp_floats(a: f64, b: f64) -> Ordering {
    (a + 0.0).total_cmp(&(b + 0.0))
}

impl Ord for Value {
    fn cmp(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Bool(a), Self::Bool(b)) => a.cmp(b),
            (Self::Int(a), Self::Int(b)) | (Self::Timestamp(a), Self::Timestamp(b)) => a.cmp(b),
            (Self::Float(a), Self::Float(b)) => cmp_floats(*a, *b),
            (Self::Int(a), Self::Float(b)) => cmp_int_float(*a, *b),
            (Self::Float(a), Self::Int(b)) => cmp_int_float(*b, *a).reverse(),
            (Self::BigInt(a), Self::BigInt(b)) => cmp_digits(a, b),
            (Self::BigInt(a), Self::Int(_)) => cmp_digits(a, "0"),
            (Self::BigInt(a), Self::Float(b)) => cmp_digits_float(a, *b),
            (Self::Int(_) | Self::Float(_), Self::BigInt(_)) => other.cmp(self).reverse(),
            (Self::String(a), Self::String(b)) | (Self::Json(a), Self::Json(b)) => a.cmp(b),
            (Self::Binary(a), Self::Binary(b)) => a.cmp(b),
            (Self::List(a), Self::List(b)) => a.cmp(b),
            _ => self.kind().0.cmp(&other.kind().0),
        }
    }
}

impl PartialOrd for Value {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Value {}

macro_rules! value_from {
    ($($ty:ty => $variant:ident),*) => {
        $(impl From<$ty> for Value {
            fn from(value: $ty) -> Self {
                Self::$variant(value.into())
            }
        })*
    };
}

value_from!(bool => Bool, i64 => Int, f64 => Float, &str => String, String => String, Vec<Value> => List);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_compare_by_exact_value() {
        let two_53 = 1_i64 << 53;
        assert!(Value::Int(two_53 + 1) > Value::Float(two_53 as f64));
        assert!(Value::Int(i64::MAX) < Value::Float(i64::MAX as f64));
        assert_eq!(Value::Int(i64::MIN), Value::Float(i64::MIN as f64));
        assert_eq!(Value::Float(-0.0), Value::Int(0));
        assert!(Value::Int(-1) > Value::Float(-1.5));
    }

    #[test]
    fn integers_of_any_size_sort_among_the_other_numbers() {
        let integer = |text| Value::parse_integer(text).unwrap();
        let ascending = [
            Value::Float(-1e30),
            integer("-19223372036854775809"),
            integer("-9223372036854775809"),
            integer("-9223372036854775808"),
            Value::Float(-0.4),
            integer("9223372036854775807"),
            Value::Float(2_f64.powi(63)),
            integer("009223372036854775809"),
            Value::Float(1e23),
            integer("100000000000000000000000"),
            Value::String(String::new()),
        ];
        for (a, b) in (0..ascending.len()).flat_map(|a| (0..ascending.len()).map(move |b| (a, b))) {
            assert_eq!(ascending[a].cmp(&ascending[b]), a.cmp(&b), "{:?} {:?}", ascending[a], ascending[b]);
        }
        assert_eq!(integer("9223372036854775808"), Value::Float(2_f64.powi(63)));
        assert_eq!(["", "-", "1.0", "+1", "1e30"].map(Value::parse_integer), [const { None }; 5]);
    }

    #[test]
    fn null_is_last_in_both_directions() {
        for descending in [false, true] {
            assert!(Value::Int(1).cmp_directed(&Value::Null, descending).is_lt());
        }
    }
}
