//! Gives a cell its column's type, or says why it cannot have it.

use std::borrow::Cow;

use base64::prelude::*;
use lockstep_model::rows::check_json;
use lockstep_model::{ColumnType, quoted};

use crate::files::{Cell, json};
use crate::spelling::number::{EXACT_INTEGERS, Number, SAFE_LENGTH, undecorated};
use crate::spelling::{self, DecimalMark, Style, date, list};

/// A value of a column's type. `Int` serves timestamps too, and `Text` JSON.
#[derive(Clone, Debug, PartialEq)]
pub enum Datum<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Cow<'a, str>),
    Binary(Cow<'a, [u8]>),
    Strings(Vec<String>),
    Vector(Vec<f32>),
}

impl Datum<'_> {
    pub fn into_owned(self) -> Datum<'static> {
        match self {
            Self::Null => Datum::Null,
            Self::Bool(flag) => Datum::Bool(flag),
            Self::Int(number) => Datum::Int(number),
            Self::Float(number) => Datum::Float(number),
            Self::Text(text) => Datum::Text(text.into_owned().into()),
            Self::Binary(bytes) => Datum::Binary(bytes.into_owned().into()),
            Self::Strings(list) => Datum::Strings(list),
            Self::Vector(vector) => Datum::Vector(vector),
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Null => 0,
            Self::Bool(_) => 1,
            Self::Int(_) | Self::Float(_) => 8,
            Self::Text(text) => text.len(),
            Self::Binary(bytes) => bytes.len(),
            Self::Strings(list) => list.iter().map(|text| text.len() + 4).sum(),
            Self::Vector(vector) => 4 * vector.len(),
        }
    }
}

pub fn convert<'a>(cell: &'a Cell, ty: ColumnType, style: Style) -> Result<Datum<'a>, String> {
    use ColumnType as T;
    cell.fault().map_or(Ok(()), Err)?;
    let numbers = || number_style(cell, style);
    let datum = match (cell, ty) {
        (Cell::Null, _) => Some(Datum::Null),
        (Cell::Text(text), _) if ty != T::String && spelling::is_missing(text.trim()) => Some(Datum::Null),
        (Cell::Int(number), T::Int64) | (Cell::Timestamp(number), T::Timestamp) => Some(Datum::Int(*number)),
        (Cell::Float(number), T::Int64) if number.fract() == 0.0 && number.abs() <= EXACT_INTEGERS as f64 => {
            Some(Datum::Int(*number as i64))
        }
        (Cell::String(_) | Cell::Json(_), T::Float64) if cell.to_text().eq_ignore_ascii_case("nan") => {
            Some(Datum::Null)
        }
        (Cell::Float(number), T::Float64) => Some(Datum::Float(*number)),
        (Cell::Binary(bytes), T::Binary) => Some(Datum::Binary(Cow::Borrowed(bytes))),
        (Cell::Binary(bytes), T::String) => str::from_utf8(bytes).ok().map(|text| Datum::Text(text.into())),
        (Cell::Json(text), T::String) if text.starts_with('"') => {
            Some(Datum::Text(json::unquote(text).ok_or("the string holds half of a surrogate pair")?))
        }
        (_, T::String) => Some(Datum::Text(cell.to_text())),
        (_, T::Bool) => spelling::any_bool(cell.to_text().trim()).map(Datum::Bool),
        (_, T::Int64) => read_number(&cell.to_text(), numbers(), |number| number.whole())?.map(Datum::Int),
        (_, T::Float64) => read_number(&cell.to_text(), numbers(), |number| number.float())?.map(Datum::Float),
        (_, T::Timestamp) => style.date(cell.to_text().trim())?.map(Datum::Int),
        (_, T::Binary) => BASE64_STANDARD.decode(&*cell.to_text()).ok().map(|bytes| Datum::Binary(bytes.into())),
        (_, T::StringList) => strings(cell.to_text().trim()).map(Datum::Strings),
        (Cell::Text(text), T::Json)
            if style.lists
                && let Some(json) = list::to_json(text.trim()) =>
        {
            Some(document(json.into())?)
        }
        (Cell::Text(text), T::Json) if json::is_valid(text) => Some(document(text.trim().into())?),
        (_, T::Json) => Some(document(cell.to_json())?),
        (_, T::Vector { dimensions } | T::HalfVector { dimensions }) => match vector(cell) {
            Some(vector) if vector.len() != dimensions as usize => {
                return Err(format!("expected a vector of {dimensions} numbers, found {}", vector.len()));
            }
            vector => vector.map(Datum::Vector),
        },
    };
    datum.ok_or_else(|| {
        let spelled = match ty {
            T::Binary => " in base64",
            T::StringList => r#" such as ["a", "b"]"#,
            T::Timestamp => " such as 2024-05-31T12:00:00Z",
            _ => "",
        };
        format!("expected {ty}{spelled}, found {}", quoted(&cell.to_text()))
    })
}

/// Refuses a string of Parquet or Arrow that only the rules for text could give the type `ty`, unless `flags` ask for them.
pub fn check_plain(cell: &Cell, ty: ColumnType, flags: Style) -> Result<(), String> {
    use ColumnType as T;
    let Cell::String(text) = cell else { return Ok(()) };
    let (is_plain, remedy) = match ty {
        T::String | T::Json | T::Binary => return Ok(()),
        T::Timestamp => (flags.dates.is_some() || date::starts_with_year(text, '-'), ", or pass --dates"),
        T::Int64 | T::Float64 => (flags.decimal.is_some() || json::is_valid(text), ", or pass --decimal"),
        _ => (json::is_valid(text), ""),
    };
    let why = || format!("expected {ty}, found the string {}; cast the column in the file{remedy}", quoted(text));
    is_plain.then_some(()).ok_or_else(why)
}

/// How `datum`, which [`convert`] made of `cell`, may differ from what was meant.
/// A stream has no survey, so this is asked of every value. The survey speaks for the rules that text went through.
pub fn caveat(cell: &Cell, datum: &Datum, ty: ColumnType, style: Style) -> Option<&'static str> {
    let is_exact = matches!((cell, datum), (Cell::Float(_) | Cell::Timestamp(_), _) | (Cell::Int(_), Datum::Int(_)));
    if is_exact || !matches!(datum, Datum::Int(_) | Datum::Float(_)) {
        return None;
    }
    let text = cell.to_text();
    let is_rounded =
        || read_number(&text, number_style(cell, style), |number| Some(number.is_printed_float())) == Ok(Some(false));
    match (ty, datum) {
        (ColumnType::Timestamp, _) if date::has_nanoseconds(&text) => Some("has its nanoseconds cut to microseconds"),
        (ColumnType::Timestamp, _) => (is_string(cell) && !date::starts_with_year(text.trim(), '-'))
            .then_some("is not an ISO 8601 date, so the rules for text apply"),
        (_, Datum::Float(float)) if (text.len() > SAFE_LENGTH || !float.is_normal()) && is_rounded() => {
            Some("is rounded to a float64")
        }
        _ => {
            (is_string(cell) && !json::is_valid(&text)).then_some("is not a plain number, so the rules for text apply")
        }
    }
}

/// Whether it is a string in a format that has types.
fn is_string(cell: &Cell) -> bool {
    matches!(cell, Cell::String(_)) || matches!(cell, Cell::Json(text) if text.starts_with('"'))
}

/// Only people write numbers in local styles. A program's string, such as Debezium's "1.250", has a decimal point.
fn number_style(cell: &Cell, style: Style) -> Style {
    match cell {
        Cell::Text(_) => style,
        _ if is_string(cell) => {
            Style { decimal: style.decimal.or((!cell.to_text().contains(',')).then_some(DecimalMark::Point)), ..style }
        }
        _ => Style { decimal: Some(DecimalMark::Point), ..style },
    }
}

fn read_number<T>(text: &str, style: Style, value: fn(Number) -> Option<T>) -> Result<Option<T>, String> {
    match style.number(text.trim())? {
        Some(number) => Ok(value(number)),
        None => undecorated(text).map_or(Ok(None), |plain| Ok(style.number(&plain)?.and_then(value))),
    }
}

fn strings(text: &str) -> Option<Vec<String>> {
    let of_json = |json: &str| serde_json::from_str(json).ok();
    of_json(text)
        .or_else(|| list::set(text))
        .or_else(|| list::postgres(text)?.into_iter().collect())
        .or_else(|| of_json(&list::python(text)?))
}

/// Numbers in a list, or in text as JSON, pgvector and NumPy print them. All must be finite as f32.
pub fn vector(cell: &Cell) -> Option<Vec<f32>> {
    let vector = match cell {
        Cell::Floats(numbers) => numbers.iter().map(|&number| number as f32).collect(),
        _ => {
            let text = cell.to_text();
            let text = if text.contains("np.") { list::python(&text)?.into() } else { text };
            let list = text.trim().trim_start_matches(['[', '{', '(']).trim_end_matches([']', '}', ')']).trim();
            let parse = |number: &str| number.trim().parse().ok();
            let parsed: Option<Vec<f32>> = if list.contains(',') {
                list.split(',').map(parse).collect()
            } else {
                list.split_whitespace().map(parse).collect()
            };
            parsed?
        }
    };
    Some(vector).filter(|vector: &Vec<f32>| !vector.is_empty() && vector.iter().all(|number| number.is_finite()))
}

fn document(json: Cow<'_, str>) -> Result<Datum<'_>, String> {
    check_json(&json).map(|()| Datum::Text(json))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_takes_its_columns_type_only_without_loss() {
        let (text, json) = (|text: &'static str| Cell::Text(text.into()), Cell::of_json);
        let cases = [
            (text("n/a"), ColumnType::Int64, Some(Datum::Null)),
            (text("n/a"), ColumnType::String, Some(Datum::Text("n/a".into()))),
            (json("1.234"), ColumnType::Float64, Some(Datum::Float(1.234))),
            (json("\"42\""), ColumnType::Int64, Some(Datum::Int(42))),
            (json("2.5"), ColumnType::Int64, None),
            (json("1e999"), ColumnType::Float64, None),
            (json("1700000000"), ColumnType::Timestamp, None),
            (json("[\"a\", null]"), ColumnType::StringList, None),
            (json("\"\\ud800\""), ColumnType::String, None),
            (text("plain"), ColumnType::Json, Some(Datum::Text("\"plain\"".into()))),
            (text("[ 1.  -2.5]"), ColumnType::Vector { dimensions: 2 }, Some(Datum::Vector(vec![1.0, -2.5]))),
            (json("[1, 1e39]"), ColumnType::Vector { dimensions: 2 }, None),
            (json("[1]"), ColumnType::Vector { dimensions: 2 }, None),
        ];
        for (cell, ty, expected) in cases {
            assert_eq!(convert(&cell, ty, Style::default()).ok(), expected, "{cell:?} as {ty}");
        }
    }
}
