//! What the values of one column, in one file, say about its type and about how it was written.
//!
//! Invariant: a type stays possible only while it could hold every value seen without loss.

use lockstep_model::{ColumnType, quoted};

use super::convert;
use crate::files::{Cell, json};
use crate::spelling::number::{self, EXACT_INTEGERS};
use crate::spelling::{self, DateOrder, DecimalMark, Style, date};

/// A set of readings. Those of numbers have a second bit, `<< COMMA`, for a decimal comma.
type Readings = u32;
const BOOL: Readings = 1;
const BINARY: Readings = 1 << 1;
const STRING_LIST: Readings = 1 << 2;
/// A string in a format that has types. Any text can be a `string`, which needs no bit.
const JSON_STRING: Readings = 1 << 3;
const JSON: Readings = 1 << 4;
const DAY_FIRST: Readings = 1 << 5;
const MONTH_FIRST: Readings = 1 << 6;
const INT: Readings = 1 << 7;
/// An integer, perhaps written as `12.0`.
const WHOLE: Readings = 1 << 8;
const FLOAT: Readings = 1 << 9;
const COMMA: u32 = 3;
const TIME: Readings = DAY_FIRST | MONTH_FIRST;
const NUMBER: Readings = INT | WHOLE | FLOAT;

/// After this many values that are only text, a column is text, and is no longer examined.
const ODD_VALUES: u64 = 100;

pub struct Evidence {
    pub name: String,
    pub stated: Option<ColumnType>,
    /// The length of the first value, if that is a vector.
    pub dimensions: Option<u32>,
    /// The conventions of the first values that had just one reading.
    pub shown: Style,
    /// The first number and the first date that had two readings, with their lines.
    pub doubtful_number: Option<(u64, String)>,
    pub doubtful_date: Option<(u64, String)>,
    /// The first number with a leading zero or plus, and the first date with a year of two digits.
    first_code: Option<(u64, String)>,
    first_short_year: Option<(u64, String)>,
    readings: Readings,
    values: u64,
    odd_values: u64,
    first_odd: Option<(u64, String)>,
    /// The first value that is a number only if the column is said to hold numbers, such as `$5`.
    first_amount: Option<(u64, String)>,
}

impl Evidence {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            stated: None,
            dimensions: None,
            shown: Style::default(),
            doubtful_number: None,
            doubtful_date: None,
            first_code: None,
            first_short_year: None,
            readings: Readings::MAX,
            values: 0,
            odd_values: 0,
            first_odd: None,
            first_amount: None,
        }
    }

    pub fn see(&mut self, cell: &Cell, line: u64) {
        let readings = match cell {
            Cell::Null => return,
            Cell::Text(_) if self.odd_values > ODD_VALUES => 0,
            Cell::Text(text) if spelling::is_missing(text.trim()) => return,
            Cell::Text(text) => self.read_text(text.trim(), line),
            Cell::Json(text) => self.read_json(text) | JSON,
            Cell::Bool(_) => BOOL | JSON,
            Cell::Int(number) if number.unsigned_abs() > EXACT_INTEGERS => both_marks(INT | WHOLE) | JSON,
            Cell::Int(_) => both_marks(NUMBER) | JSON,
            Cell::Float(number) => both_marks(if number.fract() == 0.0 { WHOLE | FLOAT } else { FLOAT }) | JSON,
            Cell::String(_) => JSON_STRING | JSON,
            Cell::Binary(_) => BINARY,
            Cell::Timestamp(_) => TIME,
            Cell::Floats(_) => JSON,
        };
        if self.values == 0 {
            self.dimensions = convert::vector(cell).map(|vector| vector.len() as u32);
        }
        self.values += 1;
        self.readings &= readings;
    }

    fn read_text(&mut self, text: &str, line: u64) -> Readings {
        let [point, comma] = [DecimalMark::Point, DecimalMark::Comma].map(|mark| number::parse(text, mark));
        match (&point, &comma) {
            (Some(point), Some(comma)) if point == comma => {}
            (Some(_), Some(_)) => _ = self.doubtful_number.get_or_insert_with(|| (line, text.to_owned())),
            (Some(_), None) => _ = self.shown.decimal.get_or_insert(DecimalMark::Point),
            (None, Some(_)) => _ = self.shown.decimal.get_or_insert(DecimalMark::Comma),
            (None, None) => return self.read_word(text, line),
        }
        if point.as_ref().or(comma.as_ref()).is_some_and(number::Number::is_code) {
            self.first_code.get_or_insert_with(|| (line, text.to_owned()));
        }
        let readings = |number: Option<number::Number>| number.filter(|number| !number.is_code()).map_or(0, of_number);
        readings(point) | readings(comma) << COMMA
    }

    fn read_word(&mut self, text: &str, line: u64) -> Readings {
        if spelling::plain_bool(text).is_some() {
            return BOOL;
        }
        if text.starts_with(['[', '{']) && json::is_valid(text) {
            return self.read_json(text) | JSON;
        }
        if let Some(plain) = number::undecorated(text) {
            self.first_amount.get_or_insert_with(|| (line, text.to_owned()));
            self.read_text(&plain, line);
            return 0;
        }
        let Some(date) = date::parse(text) else {
            self.odd_values += 1;
            self.first_odd.get_or_insert_with(|| (line, text.chars().take(200).collect()));
            return 0;
        };
        if date.lacks_century {
            self.first_short_year.get_or_insert_with(|| (line, text.to_owned()));
        }
        let (order, reading) = match (date.day_first, date.month_first) {
            (Some(one), Some(other)) => {
                if one != other {
                    self.doubtful_date.get_or_insert_with(|| (line, text.to_owned()));
                }
                return TIME;
            }
            (Some(_), None) => (DateOrder::Dmy, DAY_FIRST),
            (None, _) => (DateOrder::Mdy, MONTH_FIRST),
        };
        self.shown.dates.get_or_insert(order);
        reading
    }

    fn read_json(&self, text: &str) -> Readings {
        match text.as_bytes().first() {
            Some(b'"') if self.readings & TIME != 0 && is_instant(text.trim_matches('"')) => JSON_STRING | TIME,
            Some(b'"') => JSON_STRING,
            Some(b't' | b'f') => BOOL,
            Some(b'[') if self.readings & STRING_LIST != 0 && serde_json::from_str::<Vec<String>>(text).is_ok() => {
                STRING_LIST
            }
            _ => both_marks(number::parse(text, DecimalMark::Point).map_or(0, of_number)),
        }
    }

    /// Whether the values are numbers, so that their decimal mark says something about the whole file.
    pub fn is_numeric(&self) -> bool {
        self.readings & both_marks(NUMBER) != 0
    }

    /// The types that could hold the values, if they are read in `style`.
    pub fn types(&self, style: Style) -> Types {
        let numbers = if style.decimal == Some(DecimalMark::Comma) { self.readings >> COMMA } else { self.readings };
        let order = if style.dates == Some(DateOrder::Mdy) { MONTH_FIRST } else { DAY_FIRST };
        let time = if self.readings & order == 0 { 0 } else { TIME };
        let readings = self.readings & (BOOL | BINARY | STRING_LIST | JSON_STRING | JSON) | numbers & NUMBER | time;
        Types { readings, stated: self.stated, has_values: self.values > 0 }
    }

    /// The first value that a column of type `ty` may hold otherwise than it was meant: its line, and why.
    pub fn caveat(&self, ty: ColumnType) -> Option<(u64, String)> {
        let ((line, text), why) = match ty {
            ColumnType::Int64 | ColumnType::Float64 => {
                (self.first_code.as_ref()?, "loses its leading zero or plus as a number; a string column keeps it")
            }
            ColumnType::Timestamp => (self.first_short_year.as_ref()?, "has no century, and is read as 1969 to 2068"),
            _ => return None,
        };
        Some((*line, format!("{} {why}", quoted(text))))
    }

    /// Why the column is text, if most of its values are not.
    pub fn surprise(&self) -> Option<String> {
        let (line, text) = self.first_odd.as_ref().or(self.first_amount.as_ref())?;
        (self.odd_values <= ODD_VALUES && 2 * self.odd_values < self.values)
            .then(|| format!("line {line} has {}", quoted(text)))
    }
}

/// In JSON, which has strings for text, only a time with its zone is taken for a timestamp.
pub fn is_instant(text: &str) -> bool {
    date::parse(text).is_some_and(|date| date.has_zone && date.day_first == date.month_first)
}

fn both_marks(readings: Readings) -> Readings {
    readings | readings << COMMA
}

fn of_number(number: number::Number) -> Readings {
    let integer = if number.integer().is_some() { INT | WHOLE } else { number.whole().map_or(0, |_| WHOLE) };
    integer | if number.fits_float() { FLOAT } else { 0 }
}

/// The types that a column could have.
#[derive(Clone, Copy)]
pub struct Types {
    readings: Readings,
    stated: Option<ColumnType>,
    has_values: bool,
}

impl Types {
    pub fn and(self, other: Self) -> Self {
        let (stated, has_values) = (self.stated.or(other.stated), self.has_values || other.has_values);
        Self { readings: self.readings & other.readings, stated, has_values }
    }

    pub fn is_guess(self) -> bool {
        !self.has_values && self.stated.is_none()
    }

    /// The narrowest type. A key or a sequence has fewer to choose from.
    pub fn best(self, ordered: bool) -> ColumnType {
        use ColumnType as T;
        let plain = [
            (BOOL, T::Bool),
            (INT, T::Int64),
            (FLOAT, T::Float64),
            (TIME, T::Timestamp),
            (BINARY, T::Binary),
            (STRING_LIST, T::StringList),
        ];
        let orderable = [(BOOL, T::Bool), (WHOLE, T::Int64), (TIME, T::Timestamp), (BINARY, T::Binary)];
        let choices = if ordered { &orderable[..] } else { &plain[..] };
        let fitting = choices.iter().find(|(reading, _)| self.readings & reading != 0).map(|&(_, ty)| ty);
        match (self.stated, fitting) {
            (Some(ty @ (T::Json | T::Vector { .. } | T::HalfVector { .. })), _) => ty,
            (stated, _) if !self.has_values => stated.unwrap_or(T::String),
            (_, Some(ty)) => ty,
            _ if !ordered && self.readings & JSON != 0 && self.readings & JSON_STRING == 0 => T::Json,
            _ => T::String,
        }
    }
}
