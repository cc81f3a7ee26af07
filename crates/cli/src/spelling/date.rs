//! Dates and times in their common spellings, as microseconds since 1970. A time without a zone is UTC.

use chrono::{NaiveDate, NaiveTime};
use lockstep_model::timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DateOrder {
    /// 31/01/2024
    Dmy,
    /// 01/31/2024
    Mdy,
}

/// Both readings of a date. They are equal when the spelling leaves no choice, and at least one exists.
#[derive(Debug, PartialEq)]
pub struct Date {
    pub day_first: Option<i64>,
    pub month_first: Option<i64>,
    pub has_zone: bool,
    pub lacks_century: bool,
}

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const WEEKDAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const LONGEST: usize = 64;

pub fn parse(text: &str) -> Option<Date> {
    if !(6..=LONGEST).contains(&text.len()) {
        return None;
    }
    let mut rest = Scanner(text);
    let ((day_first, month_first), year) = rest.date()?;
    let (time, offset) = if rest.0.is_empty() { (NaiveTime::MIN, None) } else { rest.time()? };
    let micros = |date: Option<NaiveDate>| {
        let micros = date?.and_time(time).and_utc().timestamp_micros() - offset.unwrap_or(0) * 1_000_000;
        timestamp::RANGE.contains(&micros).then_some(micros)
    };
    let (has_zone, lacks_century) = (offset.is_some(), year.len() == 2);
    let date = Date { day_first: micros(day_first), month_first: micros(month_first), has_zone, lacks_century };
    (rest.0.is_empty() && date.day_first.or(date.month_first).is_some()).then_some(date)
}

/// The date if the day comes first, and if the month does.
type Readings = (Option<NaiveDate>, Option<NaiveDate>);

/// The text that is still to be read.
struct Scanner<'a>(&'a str);

impl<'a> Scanner<'a> {
    fn take(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.0.split_at(self.0.find(|c| !wanted(c)).unwrap_or(self.0.len()));
        self.0 = rest;
        taken
    }

    fn digits(&mut self) -> &'a str {
        self.take(|c| c.is_ascii_digit())
    }

    fn token(&mut self) -> &'a str {
        let digits = self.digits();
        if digits.is_empty() { self.take(|c| c.is_ascii_alphabetic()) } else { digits }
    }

    fn separator(&mut self) -> &'a str {
        self.take(|c| matches!(c, '-' | '/' | '.' | ',' | ' '))
    }

    fn skip(&mut self, prefixes: &[&str]) -> bool {
        let starts = |prefix: &&&str| self.0.get(..prefix.len()).is_some_and(|head| head.eq_ignore_ascii_case(prefix));
        prefixes.iter().find(starts).map(|prefix| self.0 = &self.0[prefix.len()..]).is_some()
    }

    /// The date's readings, and its year as written.
    fn date(&mut self) -> Option<(Readings, &'a str)> {
        let mut a = self.token();
        if named(a, &WEEKDAYS).is_some() {
            self.separator();
            a = self.token();
        }
        let (first_gap, b, second_gap, c) = (self.separator(), self.token(), self.separator(), self.token());
        let date =
            |year: &str, month: Option<u32>, day: &str| NaiveDate::from_ymd_opt(full_year(year)?, month?, small(day)?);
        let year = if a.len() == 4 && named(a, &MONTHS).is_none() { a } else { c };
        let certain = match (named(a, &MONTHS), named(b, &MONTHS)) {
            (Some(month), None) => date(c, Some(month), b),
            (None, Some(month)) if a.len() == 4 => date(a, Some(month), c),
            (None, Some(month)) => date(c, Some(month), a),
            _ if first_gap != second_gap || !matches!(first_gap, "-" | "/" | ".") => return None,
            _ if a.len() == 4 => date(a, small(b), c),
            // 1.2.10 is a version, and 12-01-24 may be a bank's code or start with its year.
            _ if c.len() == 2 && (first_gap == "-" || (first_gap == "." && a.len() + b.len() < 4)) => return None,
            _ if first_gap == "." => date(c, small(b), a),
            _ => return Some(((date(c, small(b), a), date(c, small(a), b)), year)),
        };
        Some(((certain, certain), year))
    }

    /// The time of day, and the zone's offset in seconds.
    fn time(&mut self) -> Option<(NaiveTime, Option<i64>)> {
        self.skip(&["T", ", ", " "]).then_some(())?;
        let mut hour = small(self.digits())?;
        self.skip(&[":"]).then_some(())?;
        let minute = small(self.digits())?;
        let second = if self.skip(&[":"]) { small(self.digits())? } else { 0 };
        let fraction = if self.skip(&[".", ","]) { self.digits() } else { "" };
        let micro = fraction.bytes().chain([b'0'; 6]).take(6).fold(0, |sum, digit| sum * 10 + u32::from(digit - b'0'));
        self.take(char::is_whitespace);
        let afternoon = self.skip(&["pm"]);
        if afternoon || self.skip(&["am"]) {
            hour = (1..=12).contains(&hour).then_some(hour % 12 + if afternoon { 12 } else { 0 })?;
            self.take(char::is_whitespace);
        }
        Some((NaiveTime::from_hms_micro_opt(hour, minute, second, micro)?, self.zone()?))
    }

    fn zone(&mut self) -> Option<Option<i64>> {
        let utc = self.skip(&["Z", "UTC", "GMT"]);
        let west = self.skip(&["-"]);
        if !west && !self.skip(&["+"]) {
            return Some(utc.then_some(0));
        }
        let (hours, minutes) = match self.digits() {
            both if both.len() == 4 => both.split_at(2),
            hours => (hours, if self.skip(&[":"]) { self.digits() } else { "0" }),
        };
        let (hours, minutes) = (small(hours).filter(|&h| h < 24)?, small(minutes).filter(|&m| m < 60)?);
        Some(Some(i64::from(hours * 3600 + minutes * 60) * if west { -1 } else { 1 }))
    }
}

/// The place, from 1, of the name that `word` is or abbreviates.
fn named(word: &str, names: &[&str]) -> Option<u32> {
    let abbreviates = |name: &&str| name.get(..word.len()).is_some_and(|head| head.eq_ignore_ascii_case(word));
    (word.len() >= 3).then(|| names.iter().position(abbreviates))?.map(|index| index as u32 + 1)
}

fn small(digits: &str) -> Option<u32> {
    digits.parse().ok().filter(|_| digits.len() <= 2)
}

/// Two digits are 1969 to 2068, as in POSIX.
fn full_year(digits: &str) -> Option<i32> {
    match (digits.len(), digits.parse().ok()?) {
        (4, year) => Some(year),
        (2, year) => Some(year + if year < 69 { 2000 } else { 1900 }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn readings(text: &str) -> Option<[Option<String>; 2]> {
        parse(text).map(|date| [date.day_first, date.month_first].map(|micros| micros.map(timestamp::format)))
    }

    #[test]
    fn spellings_that_leave_no_choice() {
        let midnight =
            ["2024-02-01", "2024/2/1", "01.02.2024", "01.02.24", "1 Feb 2024", "February 1, 2024", "01-FEB-24"];
        let afternoon = [
            "2024-02-01T15:04:00Z",
            "2024-02-01 15:04",
            "2024-02-01 20:34:00+05:30",
            "2024-02-01T10:04:00.0000009-0500",
            "Feb 1, 2024, 3:04\u{202f}PM",
            "Thu, 01 Feb 2024 15:04:00 GMT",
        ];
        for (texts, expected) in [(&midnight[..], "2024-02-01T00:00:00Z"), (&afternoon[..], "2024-02-01T15:04:00Z")] {
            for text in texts {
                assert_eq!(readings(text), Some([Some(expected.into()), Some(expected.into())]), "{text}");
            }
        }
    }

    #[test]
    fn slashes_have_two_readings_until_a_number_is_over_twelve() {
        let day = |date: &str| Some(format!("2024-{date}T00:00:00Z"));
        assert_eq!(readings("1/2/2024"), Some([day("02-01"), day("01-02")]));
        assert_eq!(readings("1/31/24"), Some([None, day("01-31")]));
    }

    #[test]
    fn lookalikes_are_not_dates() {
        for text in
            ["1.2.10", "12-01-24", "2024-02-30", "10.0.0.1", "2024-02-01 x", "555-123-4567", "2024-02-01 1:00 CET"]
        {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
