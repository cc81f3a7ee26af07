//! RFC 3339 text to and from microseconds since 1970, UTC.

use std::ops::RangeInclusive;

use chrono::{DateTime, SecondsFormat};

use crate::{Error, Result, quoted};

/// The years 0000 to 9999, which is all that RFC 3339 can spell.
pub const RANGE: RangeInclusive<i64> = -62_167_219_200_000_000..=253_402_300_799_999_999;

/// Digits below a microsecond are cut.
pub fn parse(text: &str) -> Result<i64> {
    let micros = DateTime::parse_from_rfc3339(text).ok().map(|time| time.timestamp_micros());
    micros.filter(|micros| RANGE.contains(micros)).ok_or_else(|| {
        Error::invalid_argument(format!("{} is not an RFC 3339 timestamp such as 2024-05-31T12:00:00Z", quoted(text)))
    })
}

pub fn format(micros: i64) -> String {
    let time = DateTime::from_timestamp_micros(micros.clamp(*RANGE.start(), *RANGE.end())).unwrap_or_default();
    time.to_rfc3339_opts(SecondsFormat::AutoSi, true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_become_utc_and_nanoseconds_are_cut() {
        assert_eq!(format(parse("1969-12-31T23:59:59.9999999+01:00").unwrap()), "1969-12-31T22:59:59.999999Z");
        assert_eq!(format(*RANGE.start()), "0000-01-01T00:00:00Z");
        assert_eq!(format(*RANGE.end()), "9999-12-31T23:59:59.999999Z");
        assert!(parse("9999-12-31T23:59:59-01:00").is_err());
    }
}
