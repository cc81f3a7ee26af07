//! Calendar arithmetic on timestamps, which are microseconds since 1970. All of it is in UTC.

use chrono::{DateTime, Datelike, Months, NaiveDate};
use lockstep_model::{Error, Result, nearest_hint, quoted, timestamp};

use crate::Scalar;
use crate::expr::Arithmetic;

const SECOND: i64 = 1_000_000;
const MINUTE: i64 = 60 * SECOND;
const HOUR: i64 = 60 * MINUTE;
const DAY: i64 = 24 * HOUR;

/// Months are kept apart, since their length depends on where they start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Interval {
    months: i32,
    micros: i64,
}

/// Each unit of an interval, as months and microseconds.
const LENGTHS: [(&str, i32, i64); 10] = [
    ("year", 12, 0),
    ("quarter", 3, 0),
    ("month", 1, 0),
    ("week", 0, 7 * DAY),
    ("day", 0, DAY),
    ("hour", 0, HOUR),
    ("minute", 0, MINUTE),
    ("second", 0, SECOND),
    ("millisecond", 0, 1000),
    ("microsecond", 0, 1),
];

impl Interval {
    /// Reads `7 days`, or `1 year -1.5 hours`.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let (lowered, mut sum) = (text.to_ascii_lowercase(), Self::default());
        let words: Vec<&str> = lowered.split_whitespace().collect();
        let refuse = |hint: &str| {
            Error::invalid_argument(format!(
                "{} is not an interval such as '7 days' or '1 hour 30 minutes'{hint}",
                quoted(text)
            ))
        };
        let (pairs @ [_, ..], []) = words.as_chunks::<2>() else { return Err(refuse("")) };
        for [count, unit] in pairs {
            let known = LENGTHS.iter().find(|(name, ..)| *name == unit.strip_suffix('s').unwrap_or(unit));
            let &(_, months, micros) =
                known.ok_or_else(|| refuse(&nearest_hint(unit, LENGTHS.map(|(name, ..)| name))))?;
            let fraction = || {
                let micros = Scalar::Float((count.parse::<f64>().ok()? * micros as f64).round()).exact_int();
                Some(Self { months: 0, micros: micros.filter(|_| months == 0)? })
            };
            let part = count.parse().map_or_else(|_| fraction(), |count| Self { months, micros }.times(count));
            sum = part.and_then(|part| sum.plus(part)).ok_or_else(|| refuse(""))?;
        }
        Ok(sum)
    }

    /// Its length, with 30 days to a month.
    pub(crate) fn total_micros(self) -> i128 {
        i128::from(self.months) * i128::from(30 * DAY) + i128::from(self.micros)
    }

    fn plus(self, other: Self) -> Option<Self> {
        Some(Self { months: self.months.checked_add(other.months)?, micros: self.micros.checked_add(other.micros)? })
    }

    fn times(self, factor: i64) -> Option<Self> {
        let months = i64::from(self.months).checked_mul(factor)?.try_into().ok()?;
        Some(Self { months, micros: self.micros.checked_mul(factor)? })
    }

    /// The months come first, and stop at the end of a shorter month.
    fn after(self, time: i64) -> Option<i64> {
        let (start, months) = (DateTime::from_timestamp_micros(time)?, Months::new(self.months.unsigned_abs()));
        let moved = if self.months < 0 { start.checked_sub_months(months) } else { start.checked_add_months(months) };
        moved?.timestamp_micros().checked_add(self.micros).filter(|time| timestamp::RANGE.contains(time))
    }
}

/// `None` if the operands are not times and intervals, or the result is out of range.
pub(crate) fn calculate(left: &Scalar<'_>, operator: Arithmetic, right: &Scalar<'_>) -> Option<Scalar<'static>> {
    use Arithmetic::{Add, Multiply, Subtract};
    use Scalar::{Int, Interval as Span, Timestamp};
    Some(match (left, operator, right) {
        (Timestamp(time), Add, Span(span)) | (Span(span), Add, Timestamp(time)) => Timestamp(span.after(*time)?),
        (Timestamp(time), Subtract, Span(span)) => Timestamp(span.times(-1)?.after(*time)?),
        (Timestamp(a), Subtract, Timestamp(b)) => Span(Interval { months: 0, micros: a.checked_sub(*b)? }),
        (Span(a), Add, Span(b)) => Span(a.plus(*b)?),
        (Span(a), Subtract, Span(b)) => Span(a.plus(b.times(-1)?)?),
        (Span(span), Multiply, Int(factor)) | (Int(factor), Multiply, Span(span)) => Span(span.times(*factor)?),
        _ => return None,
    })
}

/// RFC 3339, or a date, which stands for its midnight.
pub(crate) fn parse_strictly(text: &str) -> Result<i64> {
    timestamp::parse(text).or_else(|error| timestamp::parse(&format!("{text}T00:00:00Z")).or(Err(error)))
}

/// Also takes a time without its zone or its seconds, and a zone without its minutes.
pub(crate) fn parse(text: &str) -> Result<i64> {
    let completed = |rest| timestamp::parse(&format!("{text}{rest}")).ok();
    parse_strictly(text).or_else(|error| ["Z", ":00Z", ":00"].into_iter().find_map(completed).ok_or(error))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    Year,
    Quarter,
    Month,
    Week,
    Day,
    Hour,
    Minute,
    Second,
    DayOfWeek,
    IsoDayOfWeek,
    DayOfYear,
    Epoch,
}

impl Unit {
    pub const ALL: &[(&str, Self)] = &[
        ("year", Self::Year),
        ("quarter", Self::Quarter),
        ("month", Self::Month),
        ("week", Self::Week),
        ("day", Self::Day),
        ("hour", Self::Hour),
        ("minute", Self::Minute),
        ("second", Self::Second),
        ("dow", Self::DayOfWeek),
        ("isodow", Self::IsoDayOfWeek),
        ("doy", Self::DayOfYear),
        ("epoch", Self::Epoch),
    ];
    /// Those that a time can be cut to.
    pub const PERIODS: &[(&str, Self)] = Self::ALL.split_at(8).0;

    pub fn extract(self, value: &Scalar<'_>) -> Option<Scalar<'static>> {
        let time = match *value {
            Scalar::Interval(span) => return Some(Scalar::Float(span.total_micros() as f64 / SECOND as f64)),
            Scalar::Timestamp(time) => time,
            _ => return None,
        };
        let date = DateTime::from_timestamp_micros(time)?.date_naive();
        Some(Scalar::Int(match self {
            Self::Year => date.year().into(),
            Self::Quarter => (date.month0() / 3 + 1).into(),
            Self::Month => date.month().into(),
            Self::Week => date.iso_week().week().into(),
            Self::Day => date.day().into(),
            Self::Hour => time.rem_euclid(DAY) / HOUR,
            Self::Minute => time.rem_euclid(HOUR) / MINUTE,
            Self::Second => time.rem_euclid(MINUTE) / SECOND,
            Self::DayOfWeek => date.weekday().num_days_from_sunday().into(),
            Self::IsoDayOfWeek => date.weekday().number_from_monday().into(),
            Self::DayOfYear => date.ordinal().into(),
            Self::Epoch => return Some(Scalar::Float(time as f64 / SECOND as f64)),
        }))
    }

    /// The start of the period that `time` is in. A week starts on Monday.
    pub fn truncate(self, time: i64) -> Option<i64> {
        let date = DateTime::from_timestamp_micros(time)?.date_naive();
        let down_to = |length: i64| time - time.rem_euclid(length);
        let first_of = |month0: u32| {
            Some(
                NaiveDate::from_ymd_opt(date.year(), month0 + 1, 1)?.and_hms_opt(0, 0, 0)?.and_utc().timestamp_micros(),
            )
        };
        let start = match self {
            Self::Year => first_of(0)?,
            Self::Quarter => first_of(date.month0() / 3 * 3)?,
            Self::Month => first_of(date.month0())?,
            Self::Week => down_to(DAY) - DAY * i64::from(date.weekday().num_days_from_monday()),
            Self::Day => down_to(DAY),
            Self::Hour => down_to(HOUR),
            Self::Minute => down_to(MINUTE),
            Self::Second => down_to(SECOND),
            Self::DayOfWeek | Self::IsoDayOfWeek | Self::DayOfYear | Self::Epoch => return None,
        };
        timestamp::RANGE.contains(&start).then_some(start)
    }
}
