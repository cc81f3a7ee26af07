//! What the values of one column, in one file, say about its type and about how it was written.
//!
//! Invariant: a type stays possible only while it could hold every value seen without loss.

use lockstep_model::{ColumnType, quoted};

use super::convert;
use super::fractions::Fractions;
use crate::files::{Cell, json};
use crate::spelling::number::{self, EXACT_INTEGERS, SAFE_LENGTH};
use crate::spelling::{self, DateOrder, DecimalMark, Style, date, list};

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
/// An array as PostgreSQL prints it; one without NULLs; and one of numbers.
const ARRAY: Readings = 1 << 13;
const STRING_ARRAY: Readings = 1 << 14;
const NUMBER_ARRAY: Readings = 1 << 15;
/// A number that a spreadsheet would show as a day of these decades.
const SERIAL: Readings = 1 << 16;
const TIME: Readings = DAY_FIRST | MONTH_FIRST;
const NUMBER: Readings = INT | WHOLE | FLOAT;

/// After this many values that are only text, a column is text, and is no longer examined.
const ODD_VALUES: u64 = 100;

/// 2000 to 2039, as days since 1900.
const SERIAL_DAYS: std::ops::Range<f64> = 36_526.0..51_136.0;

/// The kinds of value whose first is remembered, for a decision or a message.
#[derive(Clone, Copy)]
pub enum Kind {
    /// `1.234`, `1/2/2024` and `1.2.2024` have two readings.
    DoubtfulNumber,
    DoubtfulDate,
    DottedDate,
    /// `2,5`
    DecimalComma,
    /// `01234`
    Code,
    /// `12E3`
    BareExponent,
    /// `(1.5)`, `1.5-`
    Debit,
    /// `2024.3.1`, which may be a version.
    DottedYear,
    /// `3.10` in a column that has `3.1`.
    Twin,
    ShortYear,
    /// `n/a`
    Missing,
    /// `$5`, which is a number only if the column is said to hold numbers.
    Amount,
    /// `['a']`, or `{a,b}`. A lone `{a}` is as likely a template.
    List,
    /// A number that no float64 holds.
    Precise,
    /// The first of all.
    Any,
    /// Only text.
    Odd,
}

pub struct Evidence {
    pub name: String,
    pub stated: Option<ColumnType>,
    /// The length of the first value, if that is a vector.
    pub dimensions: Option<u32>,
    /// The conventions of the first values that had just one reading.
    pub shown: Style,
    firsts: [Option<(u64, String)>; Kind::Odd as usize + 1],
    readings: Readings,
    values: u64,
    odd_values: u64,
    /// As read with a decimal point, and with a decimal comma.
    fractions: [Fractions; 2],
}

impl Evidence {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            stated: None,
            dimensions: None,
            shown: Style::default(),
            firsts: Default::default(),
            readings: Readings::MAX,
            values: 0,
            odd_values: 0,
            fractions: Default::default(),
        }
    }

    /// The first value of a kind, and its line.
    pub fn first(&self, kind: Kind) -> Option<(u64, &str)> {
        self.firsts[kind as usize].as_ref().map(|(line, text)| (*line, text.as_str()))
    }

    fn remember(&mut self, kind: Kind, line: u64, text: &str) {
        self.firsts[kind as usize].get_or_insert_with(|| (line, text.chars().take(200).collect()));
    }

    pub fn see(&mut self, cell: &Cell, line: u64) {
        let readings = match cell {
            Cell::Null | Cell::Unreadable(_) => return,
            Cell::Text(text) if spelling::is_missing(text.trim()) => return self.remember(Kind::Missing, line, text),
            Cell::Text(_) if self.odd_values > ODD_VALUES => 0,
            Cell::Text(text) => self.read_text(text.trim(), line),
            Cell::Json(text) => self.read_json(text, line) | JSON,
            Cell::Bool(_) => BOOL | JSON,
            Cell::Int(number) if number.unsigned_abs() > EXACT_INTEGERS => both_marks(INT | WHOLE) | JSON,
            Cell::Int(_) => both_marks(NUMBER) | JSON,
            Cell::Float(number) => both_marks(if number.fract() == 0.0 { WHOLE | FLOAT } else { FLOAT }) | JSON,
            Cell::Decimal(digits) => both_marks(self.read_decimal(digits, line)),
            Cell::String(text) => self.read_odd(text, line) | JSON_STRING | JSON,
            Cell::Binary(_) => BINARY,
            Cell::Timestamp(_) => TIME,
            Cell::Floats(_) => JSON,
        };
        let is_serial = || cell.to_text().parse().is_ok_and(|days| SERIAL_DAYS.contains(&days));
        let readings = readings | if self.readings & SERIAL != 0 && is_serial() { SERIAL } else { 0 };
        if self.values == 0 {
            self.remember(Kind::Any, line, &cell.to_text());
            self.dimensions = convert::vector(cell).map(|vector| vector.len() as u32);
        }
        self.values += 1;
        self.readings &= readings;
    }

    fn read_decimal(&mut self, digits: &str, line: u64) -> Readings {
        let Some(number) = number::parse(digits, DecimalMark::Point) else { return 0 };
        if number.survives_float() {
            return of_number(number) | FLOAT;
        }
        self.remember(Kind::Precise, line, digits);
        of_number(number) & !FLOAT
    }

    fn read_text(&mut self, text: &str, line: u64) -> Readings {
        let [point, comma] = [DecimalMark::Point, DecimalMark::Comma].map(|mark| number::parse(text, mark));
        match (&point, &comma) {
            (Some(point), Some(comma)) if point == comma => {}
            (Some(_), Some(_)) => self.remember(Kind::DoubtfulNumber, line, text),
            (Some(_), None) => _ = self.shown.decimal.get_or_insert(DecimalMark::Point),
            (None, Some(_)) => {
                self.shown.decimal.get_or_insert(DecimalMark::Comma);
                self.remember(Kind::DecimalComma, line, text);
            }
            (None, None) => return self.read_word(text, line),
        }
        if point.as_ref().or(comma.as_ref()).is_some_and(number::Number::is_code) {
            self.remember(Kind::Code, line, text);
        }
        if text.ends_with([')', '-']) {
            self.remember(Kind::Debit, line, text);
        }
        if text.contains(['e', 'E']) && text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            self.remember(Kind::BareExponent, line, text);
        }
        let mut readings = |mark: usize, number: Option<number::Number>| match number {
            Some(number) if self.fractions[mark].has_twin(&number, text, line) => {
                self.remember(Kind::Twin, line, text);
                0
            }
            Some(number) if !number.is_code() => self.read_number(number, text, line),
            _ => 0,
        };
        readings(0, point) | readings(1, comma) << COMMA
    }

    fn read_number(&mut self, number: number::Number, text: &str, line: u64) -> Readings {
        let readings = of_number(number);
        if text.len() > SAFE_LENGTH && readings & FLOAT == 0 {
            self.remember(Kind::Precise, line, text);
        }
        readings
    }

    /// Holds one column's values in each file against those in the others, since 3.1 and 3.10 may be apart.
    pub fn compare(files: &mut [&mut Self]) {
        for (mark, numbers) in [NUMBER, NUMBER << COMMA].into_iter().enumerate() {
            let mut all = Fractions::default();
            for column in files.iter_mut() {
                if let Some((line, text)) = all.absorb(&column.fractions[mark]) {
                    column.remember(Kind::Twin, line, &text);
                    column.readings &= !numbers;
                }
            }
            files.iter_mut().for_each(|column| column.fractions[mark].learn_from(&all));
        }
    }

    fn read_word(&mut self, text: &str, line: u64) -> Readings {
        if spelling::plain_bool(text).is_some() {
            return BOOL;
        }
        if text.starts_with(['[', '{']) || text == "set()" {
            return self.read_list(text, line);
        }
        if let Some(plain) = number::undecorated(text) {
            self.remember(Kind::Amount, line, text);
            self.read_text(&plain, line);
            return 0;
        }
        let Some(date) = date::parse(text) else { return self.read_odd(text, line) };
        if date::starts_with_year(text, '.') && !text.contains(':') {
            self.remember(Kind::DottedYear, line, text);
        }
        if date.lacks_century {
            self.remember(Kind::ShortYear, line, text);
        }
        let (order, reading) = match (date.day_first, date.month_first) {
            (Some(one), Some(other)) => {
                if one != other {
                    self.remember(if date.is_dotted { Kind::DottedDate } else { Kind::DoubtfulDate }, line, text);
                }
                return TIME;
            }
            (Some(_), None) => (DateOrder::Dmy, DAY_FIRST),
            (None, _) => (DateOrder::Mdy, MONTH_FIRST),
        };
        self.shown.dates.get_or_insert(order);
        reading
    }

    fn read_odd(&mut self, text: &str, line: u64) -> Readings {
        self.odd_values += 1;
        self.remember(Kind::Odd, line, text);
        0
    }

    fn read_list(&mut self, text: &str, line: u64) -> Readings {
        if json::is_valid(text) {
            return self.read_json(text, line)
                | JSON
                | if text == "{}" { ARRAY | STRING_ARRAY | NUMBER_ARRAY } else { 0 };
        }
        if let Some(json) = list::python(text) {
            self.remember(Kind::List, line, text);
            return self.read_json(&json, line) | JSON;
        }
        if list::set(text).is_some() {
            self.remember(Kind::List, line, text);
            return ARRAY | STRING_ARRAY;
        }
        let Some(items) = list::postgres(text) else { return self.read_odd(text, line) };
        if items.len() > 1 {
            self.remember(Kind::List, line, text);
        }
        let strings = if items.iter().all(Option::is_some) { STRING_ARRAY } else { 0 };
        ARRAY | strings | if list::are_numbers(&items) { NUMBER_ARRAY } else { 0 }
    }

    fn read_json(&mut self, text: &str, line: u64) -> Readings {
        match text.as_bytes().first() {
            Some(b'"') if self.readings & TIME != 0 && is_instant(text.trim_matches('"')) => JSON_STRING | TIME,
            Some(b'"') => JSON_STRING,
            Some(b't' | b'f') => BOOL,
            Some(b'[') if self.readings & STRING_LIST != 0 && serde_json::from_str::<Vec<String>>(text).is_ok() => {
                STRING_LIST
            }
            _ => both_marks(number::parse(text, DecimalMark::Point).map_or(0, |it| self.read_number(it, text, line))),
        }
    }

    /// Whether the values are numbers, so that their decimal mark says something about the whole file.
    pub fn is_numeric(&self) -> bool {
        self.readings & both_marks(NUMBER) != 0
    }

    /// Whether the values are lists in a spelling other than JSON's.
    pub fn has_lists(&self) -> bool {
        self.first(Kind::List).is_some() && self.readings & (ARRAY | JSON) != 0
    }

    /// The types that could hold the values, if they are read in `style`.
    pub fn types(&self, style: Style, is_sheet: bool) -> Types {
        let numbers = if style.decimal == Some(DecimalMark::Comma) { self.readings >> COMMA } else { self.readings };
        let order = if style.dates == Some(DateOrder::Mdy) { MONTH_FIRST } else { DAY_FIRST };
        let time = if self.readings & order == 0 { 0 } else { TIME };
        let arrays = match self.readings & (ARRAY | STRING_ARRAY | NUMBER_ARRAY) {
            found if found == 0 || !self.has_lists() => 0,
            found if found == ARRAY | STRING_ARRAY => STRING_LIST | JSON,
            _ => JSON,
        };
        // In a sheet, a column of both 1001 and "A-7" holds codes.
        let json = if is_sheet { 0 } else { JSON };
        let readings =
            self.readings & (BOOL | BINARY | STRING_LIST | JSON_STRING | json) | numbers & NUMBER | time | arrays;
        Types { readings, stated: self.stated, has_values: self.values > 0 }
    }

    /// How a column of type `ty` may hold values otherwise than they were meant: the first line of each kind, and why.
    pub fn caveats(&self, ty: ColumnType, style: Style) -> Vec<(u64, String)> {
        use ColumnType as T;
        let is_number = matches!(ty, T::Int64 | T::Float64);
        let fractions = &self.fractions[usize::from(style.decimal == Some(DecimalMark::Comma))];
        let zero = fractions.uneven_zero().filter(|_| is_number);
        let zero = zero.map(|first| (first, "loses its last zero as a number; a string column keeps it"));
        let is_null_mark = self.first(Kind::Missing).is_some_and(|(_, text)| text == "\\N");
        let caveats = [
            (Kind::Code, is_number, "loses its leading zero or plus as a number; a string column keeps it"),
            (Kind::BareExponent, is_number, "is read as a number with an exponent; a string column keeps it"),
            (Kind::Debit, is_number, "is read as a negative number; a string column keeps it"),
            (Kind::Amount, is_number, "is read as a plain number"),
            (Kind::Precise, ty == T::Json && self.stated.is_none(), "stays JSON, since a float64 would round it"),
            (Kind::DottedYear, ty == T::Timestamp, "is read as a date; a string column keeps a version"),
            (
                Kind::Any,
                ty == T::String && self.readings & STRING_ARRAY != 0 && !self.has_lists(),
                "is kept as text; a string_list column reads it as PostgreSQL's array",
            ),
            (Kind::ShortYear, ty == T::Timestamp, "has no century, and is read as 1969 to 2068"),
            (Kind::Missing, ty != T::String, "is read as NULL; a string column keeps it"),
            (Kind::Missing, ty == T::String && is_null_mark, "is kept as text; --null '\\N' reads it as NULL"),
            (
                Kind::List,
                matches!(ty, T::StringList | T::Json) && self.has_lists(),
                "is read as a list or an object; a string column keeps it",
            ),
        ];
        let caveats = caveats.into_iter().filter(|(_, applies, _)| *applies);
        let caveats = caveats.filter_map(|(kind, _, why)| Some((self.first(kind)?, why))).chain(zero);
        caveats.map(|((line, text), why)| (line, format!("{} {why}", quoted(text)))).collect()
    }

    /// What a spreadsheet may have made of the column: dates saved as plain numbers, or numbers and dates as text.
    pub fn spreadsheet_caveat(&self, ty: ColumnType, is_sheet: bool) -> Option<(u64, String)> {
        let (line, text) = self.first(Kind::Any)?;
        let is_value = || number::undecorated(text).is_some() || date::parse(text).is_some();
        let why = match ty {
            ColumnType::Int64 | ColumnType::Float64 if self.readings & SERIAL != 0 => {
                "and the rest are loaded as numbers; if they are a spreadsheet's dates, format them as dates"
            }
            ColumnType::String if is_sheet && self.readings & JSON_STRING != 0 && is_value() => {
                "is text in the sheet, and stays so; --type reads it as a number or a date"
            }
            ColumnType::String if is_sheet && self.readings & JSON_STRING == 0 && self.surprise().is_none() => {
                let (line, text) = self.first(Kind::Odd)?;
                let why = "is text in the sheet, so the column's other values become text too; --type changes that";
                return Some((line, format!("{} {why}", quoted(text))));
            }
            _ => return None,
        };
        Some((line, format!("{} {why}", quoted(text))))
    }

    /// Why the column is text, if most of its values are not.
    pub fn surprise(&self) -> Option<String> {
        if self.odd_values > ODD_VALUES || 2 * self.odd_values >= self.values {
            return None;
        }
        let causes = [
            (Kind::Odd, ""),
            (Kind::Amount, ""),
            (Kind::Twin, ", which as a number would equal another value"),
            (Kind::Precise, ", which a float64 would round"),
            (Kind::DecimalComma, ", and the decimal mark is taken to be a point"),
        ];
        let cause = causes.iter().find_map(|&(kind, why)| Some((self.first(kind)?, why)));
        let is_misordered = self.shown.dates.is_some() && self.shown.decimal.is_none();
        let cause = cause.map(|((line, text), why)| format!("line {line} has {}{why}", quoted(text)));
        cause.or_else(|| {
            is_misordered.then(|| "not all of its values are dates in the same order of day and month".into())
        })
    }
}

/// In JSON, which has strings for text, only a time with its zone is taken for a timestamp.
pub fn is_instant(text: &str) -> bool {
    text.contains(':') && date::parse(text).is_some_and(|date| date.has_zone && date.day_first == date.month_first)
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
            (Some(T::Float64), _) if !ordered && self.readings & FLOAT != 0 => T::Float64,
            (Some(ty @ (T::Json | T::Binary | T::Vector { .. } | T::HalfVector { .. })), _) => ty,
            (stated, _) if !self.has_values => stated.unwrap_or(T::String),
            (_, Some(ty)) => ty,
            _ if !ordered && self.readings & JSON != 0 && self.readings & JSON_STRING == 0 => T::Json,
            _ => T::String,
        }
    }
}
