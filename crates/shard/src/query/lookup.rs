//! Answers what it can of a filter's [`Condition`] from a source's sorted keys and its value indexes,
//! without opening a block.
//!
//! Invariant: every row that passes the filter is `possible`, and every `certain` row passes.

use std::ops::{Bound, Range};

use lockstep_filter::{Condition, Scalar, Test};
use lockstep_model::{ColumnType, Corrupt, Key, RowMask, Target, Value};

use super::selector::Shortcuts;
use super::value_index::ValueIndex;
use crate::{ReadError, Reader, Source};

/// Comparing a column of numbers beats following more postings than this, if they cover much of the source.
const MANY_POSTINGS: usize = 1 << 15;

pub struct Found {
    pub possible: RowMask,
    /// A subset of `possible`.
    pub certain: RowMask,
}

pub struct Lookup<'a> {
    pub reader: &'a Reader,
    pub source: &'a Source,
    pub shortcuts: Shortcuts,
    /// The names of the indexes that were used.
    pub used: &'a mut Vec<String>,
}

impl Lookup<'_> {
    /// `None` if nothing is known about any row.
    pub fn find(&mut self, condition: &Condition) -> Result<Option<Found>, ReadError> {
        self.reader.check_cancelled()?;
        match condition {
            Condition::Unknown => Ok(None),
            Condition::All(parts) => self.all(parts),
            Condition::Any(parts) => self.any(parts),
            Condition::Test(target, test) => match self.in_index(target, test)? {
                None => Ok(self.in_keys(target, test)?),
                found => Ok(found),
            },
        }
    }

    fn all(&mut self, parts: &[Condition]) -> Result<Option<Found>, ReadError> {
        let (mut whole, mut complete) = (None::<Found>, true);
        for part in parts {
            match (self.find(part)?, &mut whole) {
                (None, _) => complete = false,
                (Some(found), Some(whole)) => {
                    whole.possible.intersect(&found.possible);
                    whole.certain.intersect(&found.certain);
                }
                (found, None) => whole = found,
            }
        }
        Ok(whole.map(|whole| if complete { whole } else { Found { certain: self.no_rows(), ..whole } }))
    }

    fn any(&mut self, parts: &[Condition]) -> Result<Option<Found>, ReadError> {
        let (mut whole, used) = (Found { possible: self.no_rows(), certain: self.no_rows() }, self.used.len());
        for part in parts {
            let Some(found) = self.find(part)? else {
                self.used.truncate(used);
                return Ok(None);
            };
            whole.possible.union(&found.possible);
            whole.certain.union(&found.certain);
        }
        Ok(Some(whole))
    }

    fn in_index(&mut self, target: &Target, test: &Test) -> Result<Option<Found>, ReadError> {
        let table = self.reader.table();
        let on_target = table.indexes.iter().filter(|index| index.target == *target);
        let mut usable = on_target.filter_map(|index| Some((&index.name, ValueIndex::of(table, index)?)));
        let Some((name, index)) = usable.next() else { return Ok(None) };
        let ty = index.column_type();
        // Any other column has a bitmap of its NULLs.
        if matches!(test, Test::Null | Test::NotNull) && ty != ColumnType::Json {
            return Ok(None);
        }
        let Some(postings) = self.shortcuts.open(self.source, &index)? else { return Ok(None) };
        let spans = match test {
            Test::Null | Test::NotNull => vec![postings.all()],
            _ => ranges(test).map(|(low, high)| postings.span(low, high)).collect::<Result<_, _>>()?,
        };
        let numeric = matches!(ty, ColumnType::Int64 | ColumnType::Float64 | ColumnType::Timestamp);
        if numeric && spans.iter().map(Range::len).sum::<usize>() > MANY_POSTINGS.max(self.source.rows() / 4) {
            return Ok(None);
        }
        let mut certain = self.no_rows();
        spans.into_iter().try_for_each(|span| postings.add_rows(span, &mut certain))?;
        let mut possible = certain.clone();
        postings.add_others(&mut possible)?;
        if !self.used.contains(name) {
            self.used.push(name.clone());
        }
        Ok(Some(match test {
            Test::NotNull => Found::exactly(possible),
            Test::Null => {
                let mut nulls = RowMask::all(self.source.rows());
                nulls.subtract(&possible);
                Found::exactly(nulls)
            }
            _ => Found { possible, certain },
        }))
    }

    /// Rows are sorted by the key's first column, so a test on it selects ranges of them.
    fn in_keys(&self, target: &Target, test: &Test) -> Result<Option<Found>, Corrupt> {
        let worthwhile = match test {
            Test::Null | Test::NotNull => false,
            Test::OneOf(values) => values.len() <= self.source.rows(),
            Test::Range(..) => true,
        };
        if !worthwhile || self.reader.table().key.first() != Some(&target.column) {
            return Ok(None);
        }
        let mut rows = self.no_rows();
        for (low, high) in ranges(test) {
            let (Some(start), Some(end)) = (self.rows_before(low, false)?, self.rows_before(high, true)?) else {
                return Ok(None);
            };
            rows.insert_range(start..end);
        }
        Ok(Some(Found::exactly(rows)))
    }

    /// `None` for a bound that is not a key, such as 7.5.
    fn rows_before(&self, bound: Bound<&Value>, is_high: bool) -> Result<Option<u32>, Corrupt> {
        let (value, equal_is_before) = match bound {
            Bound::Unbounded => return Ok(Some(if is_high { self.source.rows() as u32 } else { 0 })),
            Bound::Included(value) => (value, is_high),
            Bound::Excluded(value) => (value, !is_high),
        };
        let whole = Scalar::from(value).exact_int().map(Value::Int);
        let Some(Key(prefix)) = Key::of_values([whole.as_ref().unwrap_or(value)]) else { return Ok(None) };
        self.source.partition_point(|key| key < &prefix[..] || equal_is_before && key.starts_with(&prefix)).map(Some)
    }

    fn no_rows(&self) -> RowMask {
        RowMask::none(self.source.rows())
    }
}

impl Found {
    fn exactly(rows: RowMask) -> Self {
        Self { possible: rows.clone(), certain: rows }
    }
}

fn ranges(test: &Test) -> impl Iterator<Item = (Bound<&Value>, Bound<&Value>)> {
    let (values, range) = match test {
        Test::Null | Test::NotNull => (&[][..], None),
        Test::OneOf(values) => (&values[..], None),
        Test::Range(low, high) => (&[][..], Some((low.as_ref(), high.as_ref()))),
    };
    values.iter().map(|value| (Bound::Included(value), Bound::Included(value))).chain(range)
}
