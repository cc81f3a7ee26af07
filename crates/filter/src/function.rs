//! What each function gives for single values.
//!
//! Invariant: a result has the same bits on every CPU, since whatever IEEE 754 leaves open comes from `libm`. What has
//! no result (an overflow, the logarithm of 0, a JSON value of another kind) is NULL.

use std::borrow::Cow;
use std::cmp::Ordering;

use lockstep_model::{Value, limits, timestamp};

use crate::Scalar;
use crate::time::{self, Unit};

/// The mean radius of the Earth, in metres.
const EARTH_RADIUS: f64 = 6_371_008.8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Function {
    Lower,
    Upper,
    /// What `ILIKE` compares.
    FoldCase,
    Length,
    ArrayLength,
    Trim {
        start: bool,
        end: bool,
    },
    Substring,
    StartsWith,
    EndsWith,
    Concat,
    Abs,
    Round,
    Floor,
    Ceil,
    Ln,
    Log10,
    Exp,
    Sqrt,
    Power,
    GeoDistance,
    Coalesce,
    NullIf,
    IsDistinct,
    /// `least` or `greatest`: the argument that stands in this order to the others.
    Extreme(Ordering),
    Extract(Unit),
    Truncate(Unit),
    Cast(Cast),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cast {
    Bool,
    Int,
    Float,
    String,
    Timestamp,
    Date,
}

impl Function {
    /// `arguments` are evaluated as they are taken, so those that are not needed cost nothing.
    pub fn apply<'a>(self, mut arguments: impl Iterator<Item = Scalar<'a>>) -> Scalar<'a> {
        let result = match self {
            Self::Coalesce => arguments.find(|argument| !argument.is_null()),
            Self::Extreme(wanted) => extreme(arguments, wanted),
            Self::Concat => concat(arguments),
            _ => self.of_few(&arguments.collect::<Vec<_>>()),
        };
        result.unwrap_or(Scalar::Null)
    }

    fn of_few<'a>(self, arguments: &[Scalar<'a>]) -> Option<Scalar<'a>> {
        use Scalar::{Bool, Float, Int, String as Text};
        match (self, arguments) {
            (Self::Lower, [Text(text)]) => Some(Text(text.to_lowercase().into())),
            (Self::Upper, [Text(text)]) => Some(Text(text.to_uppercase().into())),
            (Self::FoldCase, [Text(text)]) => Some(Text(text.chars().map(fold_case).collect())),
            (Self::Length, [Text(text)]) => Some(Int(text.chars().count() as i64)),
            (Self::Length, [Scalar::Binary(bytes)]) => Some(Int(bytes.len() as i64)),
            (Self::Length, [list @ (Scalar::List(..) | Scalar::Found(..))]) | (Self::ArrayLength, [list]) => {
                let mut count = 0;
                list.for_each_element(|_| count += 1).then_some(Int(count))
            }
            (Self::Trim { start, end }, [Text(text)]) => Some(trim(text, " ", start, end)),
            (Self::Trim { start, end }, [Text(text), Text(unwanted)]) => Some(trim(text, unwanted, start, end)),
            (Self::Substring, [Text(text), start]) => substring(text, start.exact_int()?, None),
            (Self::Substring, [Text(text), start, count]) => {
                substring(text, start.exact_int()?, Some(count.exact_int()?))
            }
            (Self::StartsWith, [Text(text), Text(start)]) => Some(Bool(text.starts_with(&**start))),
            (Self::EndsWith, [Text(text), Text(end)]) => Some(Bool(text.ends_with(&**end))),
            (Self::Abs, [Int(number)]) => number.checked_abs().map(Int),
            (Self::Round | Self::Floor | Self::Ceil, [Int(number)]) => Some(Int(*number)),
            (Self::Round, [Int(number), digits]) => round_int(*number, digits.exact_int()?).map(Int),
            (Self::Round, [number, digits]) => Some(Float(round_float(number.as_float()?, digits.exact_int()?))),
            (Self::Power, [base, exponent]) => Scalar::finite(libm::pow(base.as_float()?, exponent.as_float()?)),
            (Self::GeoDistance, [a, b, c, d]) => {
                geo_distance((a.as_float()?, b.as_float()?), (c.as_float()?, d.as_float()?))
            }
            (Self::NullIf, [value, other]) => (value.compare(other) != Some(Ordering::Equal)).then(|| value.clone()),
            (Self::IsDistinct, [a, b]) => Some(Bool(total_order(a, b).is_ne())),
            (Self::Extract(unit), [value]) => unit.extract(value),
            (Self::Truncate(unit), [Scalar::Timestamp(time)]) => unit.truncate(*time).map(Scalar::Timestamp),
            (Self::Cast(cast), [value]) => cast.apply(value),
            (_, [number]) => Scalar::finite(self.of_float(number.as_float()?)?),
            _ => None,
        }
    }

    fn of_float(self, number: f64) -> Option<f64> {
        Some(match self {
            Self::Abs => number.abs(),
            Self::Round => number.round(),
            Self::Floor => number.floor(),
            Self::Ceil => number.ceil(),
            Self::Sqrt => number.sqrt(),
            Self::Ln => libm::log(number),
            Self::Log10 => libm::log10(number),
            Self::Exp => libm::exp(number),
            _ => return None,
        })
    }
}

impl Cast {
    fn apply<'a>(self, value: &Scalar<'a>) -> Option<Scalar<'a>> {
        match (self, value) {
            (Self::String, _) => spell(value).map(Scalar::String),
            (Self::Bool, Scalar::Bool(_)) | (Self::Int, Scalar::Int(_)) | (Self::Timestamp, Scalar::Timestamp(_)) => {
                Some(value.clone())
            }
            (Self::Bool, Scalar::String(text)) => text.trim().to_ascii_lowercase().parse().ok().map(Scalar::Bool),
            (Self::Bool, _) => Some(Scalar::Bool(value.as_float()? != 0.0)),
            (Self::Int | Self::Float, Scalar::Bool(flag)) => self.apply(&Scalar::Int((*flag).into())),
            (Self::Int, Scalar::String(text)) => match Value::parse_integer(text.trim()) {
                Some(integer) => Scalar::from(&integer).exact_int().map(Scalar::Int),
                None => self.apply(&Scalar::parse_float(text.trim())?),
            },
            (Self::Int, Scalar::Float(number)) => Scalar::Float(number.round_ties_even()).exact_int().map(Scalar::Int),
            (Self::Float, Scalar::String(text)) => Scalar::parse_float(text.trim()),
            (Self::Float, _) => value.as_float().map(Scalar::Float),
            (Self::Timestamp, Scalar::String(text)) => time::parse(text.trim()).ok().map(Scalar::Timestamp),
            (Self::Date, _) => Function::Truncate(Unit::Day).of_few(&[Self::Timestamp.apply(value)?]),
            (Self::Int | Self::Timestamp, _) => None,
        }
    }
}

/// A value as a JSON reply spells it, without quotes.
fn spell<'a>(value: &Scalar<'a>) -> Option<Cow<'a, str>> {
    Some(match value {
        Scalar::String(text) | Scalar::BigInt(text) => text.clone(),
        Scalar::Json(text, _) => Cow::Borrowed(*text),
        Scalar::Bool(flag) => flag.to_string().into(),
        Scalar::Int(number) => number.to_string().into(),
        Scalar::Float(number) => serde_json::Value::from(number + 0.0).to_string().into(),
        Scalar::Timestamp(time) => timestamp::format(*time).into(),
        _ => return None,
    })
}

/// A result that is longer than any row is NULL, or a short expression could fill the memory.
fn concat<'a>(mut parts: impl Iterator<Item = Scalar<'a>>) -> Option<Scalar<'a>> {
    let joined = parts.try_fold(String::new(), |joined, part| {
        spell(&part).filter(|part| joined.len() + part.len() <= limits::ROW_BYTES).map(|part| joined + &*part)
    });
    Some(Scalar::String(joined?.into()))
}

/// Passes over NULLs. Values of different kinds have no extreme.
fn extreme<'a>(values: impl Iterator<Item = Scalar<'a>>, wanted: Ordering) -> Option<Scalar<'a>> {
    let mut values = values.filter(|value| !value.is_null());
    let first = values.next()?;
    values.try_fold(first, |best, value| Some(if value.compare(&best)? == wanted { value } else { best }))
}

fn total_order(a: &Scalar<'_>, b: &Scalar<'_>) -> Ordering {
    match (a, b) {
        // As a `Value` an interval would be NULL.
        (Scalar::Interval(_), Scalar::Null) | (Scalar::Null, Scalar::Interval(_)) => Ordering::Less,
        _ => a.compare(b).unwrap_or_else(|| a.cmp_total(&b.clone().into_value())),
    }
}

/// One character for each, so that `_` counts the same. The way through upper case makes `ς` and `σ` alike.
pub(crate) fn fold_case(letter: char) -> char {
    let mut upper = letter.to_uppercase();
    let upper = if upper.len() == 1 { upper.next().unwrap_or(letter) } else { letter };
    upper.to_lowercase().next().unwrap_or(upper)
}

fn trim(mut text: &str, unwanted: &str, start: bool, end: bool) -> Scalar<'static> {
    // Sorted, or two long strings would cost the product of their lengths.
    let mut unwanted: Vec<char> = unwanted.chars().collect();
    unwanted.sort_unstable();
    let is_unwanted = |letter: char| unwanted.binary_search(&letter).is_ok();
    if start {
        text = text.trim_start_matches(is_unwanted);
    }
    if end {
        text = text.trim_end_matches(is_unwanted);
    }
    Scalar::String(text.to_owned().into())
}

/// Characters count from 1, and those before the first count as empty.
fn substring(text: &str, start: i64, count: Option<i64>) -> Option<Scalar<'static>> {
    let end = count.map_or(Some(i64::MAX), |count| (count >= 0).then(|| start.saturating_add(count)))?;
    let (start, end) = (start.max(1), end.max(1));
    Some(Scalar::String(text.chars().skip(start as usize - 1).take((end - start) as usize).collect()))
}

/// Halves go away from zero, here and in [`round_float`].
fn round_int(number: i64, digits: i64) -> Option<i64> {
    let (number, step) = (i128::from(number), 10_i128.pow(digits.clamp(-20, 0).unsigned_abs() as u32));
    ((number + number.signum() * (step / 2)) / step * step).try_into().ok()
}

fn round_float(number: f64, digits: i64) -> f64 {
    let scale = libm::pow(10.0, digits.unsigned_abs().min(308) as f64);
    let rounded = if digits < 0 { (number / scale).round() * scale } else { (number * scale).round() / scale };
    if rounded.is_finite() { rounded } else { number }
}

/// Along a sphere, by the haversine formula. Each point is a latitude and a longitude in degrees.
fn geo_distance(from: (f64, f64), to: (f64, f64)) -> Option<Scalar<'static>> {
    let haversine = |degrees: f64| {
        let sine = libm::sin(degrees.to_radians() / 2.0);
        sine * sine
    };
    let narrowing = libm::cos(from.0.to_radians()) * libm::cos(to.0.to_radians());
    let share = haversine(to.0 - from.0) + narrowing * haversine(to.1 - from.1);
    let metres = 2.0 * EARTH_RADIUS * libm::asin(share.clamp(0.0, 1.0).sqrt());
    Scalar::finite(metres).filter(|_| from.0.abs() <= 90.0 && to.0.abs() <= 90.0)
}
