//! Values borrowed from Arrow arrays, and what the language does with one or two of them.
//!
//! Invariant: a float is finite, and [`Scalar::cmp_total`] is the order of [`Value`].

use std::borrow::Cow;
use std::cmp::Ordering;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type, TimestampMicrosecondType};
use arrow_array::{Array, BinaryArray, BooleanArray, StringArray};
use arrow_buffer::NullBuffer;
use lockstep_model::{ColumnType, PathStep, Value, cmp_digits, cmp_digits_float, cmp_int_float};

use crate::json::{self, Integers};
use crate::time::Interval;

/// A [`Value`] that is not copied out of its array.
#[derive(Clone, Debug)]
pub enum Scalar<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    BigInt(Cow<'a, str>),
    String(Cow<'a, str>),
    Binary(&'a [u8]),
    Timestamp(i64),
    /// Only ever a step of a calculation.
    Interval(Interval),
    /// A range of these strings.
    List(&'a StringArray, u32, u32),
    /// The text of a JSON array or object.
    Json(&'a str, Integers),
    /// A list: the text of each JSON value that a path with `[*]` found.
    Found(Box<[&'a str]>, Integers),
    /// Not NULL, and nothing more is known: a vector.
    Opaque,
}

impl<'a> Scalar<'a> {
    /// The nearest float, if that is finite.
    pub(crate) fn parse_float(text: &str) -> Option<Self> {
        Self::finite(text.parse().ok()?)
    }

    pub(crate) fn finite(number: f64) -> Option<Self> {
        number.is_finite().then_some(Self::Float(number))
    }

    pub fn into_value(self) -> Value {
        match self {
            Self::Null | Self::Interval(_) | Self::Opaque => Value::Null,
            Self::Bool(flag) => Value::Bool(flag),
            Self::Int(number) => Value::Int(number),
            Self::Float(number) => Value::Float(number),
            Self::String(text) => Value::String(text.into_owned()),
            Self::Binary(bytes) => Value::Binary(bytes.to_vec()),
            Self::Timestamp(micros) => Value::Timestamp(micros),
            Self::BigInt(digits) => Value::BigInt(digits.into_owned()),
            Self::List(..) | Self::Found(..) => {
                Value::List(self.elements().into_iter().flatten().map(Self::into_value).collect())
            }
            Self::Json(text, _) => Value::Json(text.to_owned()),
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// The elements of a `string_list`; none for anything else.
    pub fn list(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let list = if let Self::List(strings, start, end) = *self { Some((strings, start..end)) } else { None };
        list.into_iter().flat_map(|(strings, range)| range.map(move |at| strings.value(at as usize)))
    }

    /// The integer that a number equals exactly.
    pub fn exact_int(&self) -> Option<i64> {
        match *self {
            Self::Int(number) => Some(number),
            Self::Float(number) => Some(number as i64).filter(|&int| cmp_int_float(int, number).is_eq()),
            _ => None,
        }
    }

    /// SQL's comparison: unknown for NULL, across kinds, and for arrays and objects.
    #[inline]
    pub fn compare(&self, other: &Scalar<'_>) -> Option<Ordering> {
        Some(match (self, other) {
            (Self::Int(a), Scalar::Int(b)) | (Self::Timestamp(a), Scalar::Timestamp(b)) => a.cmp(b),
            (Self::Float(a), Scalar::Float(b)) => a.partial_cmp(b)?,
            (Self::Int(a), Scalar::Float(b)) => cmp_int_float(*a, *b),
            (Self::Float(a), Scalar::Int(b)) => cmp_int_float(*b, *a).reverse(),
            (Self::String(a), Scalar::String(b)) => a.as_ref().cmp(b.as_ref()),
            (Self::Binary(a), Scalar::Binary(b)) => a.cmp(b),
            (Self::Bool(a), Scalar::Bool(b)) => a.cmp(b),
            _ => return self.compare_rare_kinds(other),
        })
    }

    #[inline(never)]
    fn compare_rare_kinds(&self, other: &Scalar<'_>) -> Option<Ordering> {
        Some(match (self, other) {
            (Self::BigInt(a), Scalar::BigInt(b)) => cmp_digits(a, b),
            (Self::BigInt(a), Scalar::Int(_)) => cmp_digits(a, "0"),
            (Self::BigInt(a), Scalar::Float(b)) => cmp_digits_float(a, *b),
            (Self::Int(_) | Self::Float(_), Scalar::BigInt(_)) => other.compare_rare_kinds(self)?.reverse(),
            (Self::Interval(a), Scalar::Interval(b)) => a.total_micros().cmp(&b.total_micros()),
            _ => return None,
        })
    }

    /// Compares as [`Value`]s do.
    #[inline]
    pub fn cmp_total(&self, other: &Value) -> Ordering {
        self.compare(&other.into()).unwrap_or_else(|| match (self, other) {
            (Self::Json(a, _), Value::Json(b)) => (*a).cmp(b),
            // Only the kinds matter for these three, so nothing needs copying.
            (Self::String(_), _) => Value::String(String::new()).cmp(other),
            (Self::Binary(_), _) => Value::Binary(Vec::new()).cmp(other),
            (Self::Json(..), _) => Value::Json(String::new()).cmp(other),
            _ => self.clone().into_value().cmp(other),
        })
    }

    pub(crate) fn truth(&self) -> Option<bool> {
        if let Self::Bool(flag) = *self { Some(flag) } else { None }
    }

    pub(crate) fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    /// The float that is nearest to a number, if it is finite.
    pub fn as_float(&self) -> Option<f64> {
        match self {
            Self::Int(number) => Some(*number as f64),
            Self::Float(number) => Some(*number),
            Self::BigInt(digits) => digits.parse().ok().filter(|number: &f64| number.is_finite()),
            _ => None,
        }
    }

    /// Whether a list or a JSON array has an element that passes `test`; unknown for anything else.
    pub(crate) fn any_element(&self, mut test: impl FnMut(Self) -> bool) -> Option<bool> {
        match self {
            Self::List(..) => Some(self.list().any(|text| test(Self::String(text.into())))),
            Self::Json(text, integers) => Some(json::elements(text, *integers)?.any(test)),
            Self::Found(texts, integers) => Some(texts.iter().any(|text| test(json::scalar(text, *integers)))),
            _ => None,
        }
    }

    /// Gives `visit` each element of a list or a JSON array, and says whether this is one.
    #[inline]
    pub fn for_each_element(&self, mut visit: impl FnMut(Self)) -> bool {
        let never = |element| {
            visit(element);
            false
        };
        self.any_element(never).is_some()
    }

    /// What `steps` lead to inside JSON, or an element of a list.
    pub fn descend(self, steps: &[PathStep]) -> Self {
        match (&self, steps) {
            (_, []) => self,
            (Self::Json(text, integers), _) => json::descend(text, steps, *integers),
            (_, [PathStep::Index(index)]) => {
                self.list().nth(*index).map_or(Self::Null, |text| Self::String(text.into()))
            }
            _ => Self::Null,
        }
    }

    /// `None` unless it is a list or a JSON array.
    pub fn elements(&self) -> Option<Vec<Self>> {
        let mut elements = Vec::new();
        self.for_each_element(|element| elements.push(element)).then_some(elements)
    }
}

impl<'a> From<&'a Value> for Scalar<'a> {
    #[inline]
    fn from(value: &'a Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(flag) => Self::Bool(*flag),
            Value::Int(number) => Self::Int(*number),
            Value::Float(number) => Self::Float(*number),
            Value::String(text) => Self::String(text.into()),
            Value::Binary(bytes) => Self::Binary(bytes),
            Value::Timestamp(micros) => Self::Timestamp(*micros),
            Value::List(_) => Self::Opaque,
            Value::Json(text) => Self::Json(text, Integers::Exact),
            Value::BigInt(digits) => Self::BigInt(digits.into()),
        }
    }
}

/// An array of one column, downcast once so that its cells are cheap to read.
#[derive(Clone, Copy)]
pub struct Cells<'a> {
    pub(crate) nulls: Option<&'a NullBuffer>,
    pub(crate) values: Typed<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Typed<'a> {
    Bool(&'a BooleanArray),
    Int(&'a [i64]),
    Float(&'a [f64]),
    String(&'a StringArray),
    Binary(&'a BinaryArray),
    Timestamp(&'a [i64]),
    List(&'a [i32], &'a StringArray),
    Json(&'a StringArray, Integers),
    Opaque,
    Null,
}

impl<'a> Cells<'a> {
    /// Those of a column that is not stored.
    pub const NULL: Self = Self { nulls: None, values: Typed::Null };

    /// `array` has the Arrow type of `ty`.
    pub fn new(array: &'a dyn Array, ty: ColumnType, integers: Integers) -> Self {
        let typed = || {
            Some(match ty {
                ColumnType::Bool => Typed::Bool(array.as_boolean_opt()?),
                ColumnType::Int64 => Typed::Int(array.as_primitive_opt::<Int64Type>()?.values()),
                ColumnType::Float64 => Typed::Float(array.as_primitive_opt::<Float64Type>()?.values()),
                ColumnType::String => Typed::String(array.as_string_opt()?),
                ColumnType::Binary => Typed::Binary(array.as_binary_opt()?),
                ColumnType::Timestamp => {
                    Typed::Timestamp(array.as_primitive_opt::<TimestampMicrosecondType>()?.values())
                }
                ColumnType::StringList => {
                    let lists = array.as_list_opt::<i32>()?;
                    Typed::List(lists.value_offsets(), lists.values().as_string_opt()?)
                }
                ColumnType::Json => Typed::Json(array.as_string_opt()?, integers),
                ColumnType::Vector { .. } | ColumnType::HalfVector { .. } => Typed::Opaque,
            })
        };
        Self { nulls: array.nulls(), values: typed().unwrap_or(Typed::Opaque) }
    }

    /// The cell at `row`; of a JSON column, what is at `path` in it.
    #[inline]
    pub fn get(&self, row: usize, path: &[String]) -> Scalar<'a> {
        if self.nulls.is_some_and(|nulls| nulls.is_null(row)) {
            return Scalar::Null;
        }
        match self.values {
            Typed::Bool(array) => Scalar::Bool(array.value(row)),
            Typed::Int(numbers) => Scalar::Int(numbers[row]),
            Typed::Float(numbers) => Scalar::Float(numbers[row]),
            Typed::String(array) => Scalar::String(array.value(row).into()),
            Typed::Binary(array) => Scalar::Binary(array.value(row)),
            Typed::Timestamp(micros) => Scalar::Timestamp(micros[row]),
            Typed::List(offsets, strings) => Scalar::List(strings, offsets[row] as u32, offsets[row + 1] as u32),
            Typed::Json(array, integers) => json::extract(array.value(row), path, integers),
            Typed::Null => Scalar::Null,
            Typed::Opaque => Scalar::Opaque,
        }
    }
}
