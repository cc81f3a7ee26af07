//! A value index: the rows of one source, sorted by a column, a list's elements or the value at a JSON path.
//!
//! All of its values have one type. A row whose value has another, or is too long, goes to a side list, and
//! the filter decides about it. Invariant: every row with a value is in one of the two, so an index never
//! loses a match, whichever type it was given.
//!
//! | section, in order, little-endian | entries |
//! |---|---|
//! | the numbers of distinct values, postings and other rows | 3 × u64 |
//! | where each value's postings start, then their end | u64 |
//! | strings and binary only: where each value's bytes start, then their end | u64 |
//! | postings, by value | u32 |
//! | other rows | u32 |
//! | the values, ascending | 8 bytes each, or their bytes |

use std::borrow::Cow;
use std::ops::{Bound, Range};

use lockstep_filter::Scalar;
use lockstep_filter::json::Integers;
use lockstep_model::{Blob, ColumnType, Corrupt, Index, IndexKind, RowMask, Table, Value, ValueType};

use super::field::Field;
use crate::{ReadError, SideIndex, SideKey, SideKind, Source};

const FORMAT: u64 = 1;
/// Marks an index of JSON numbers that keeps large integers in its side list. One without it has rounded them.
const EXACT_INTEGERS: u64 = 1 << 16;
/// Longer strings and binary values go to the side list.
const VALUE_BYTES: usize = 1024;
const SIGN: u64 = 1 << 63;

/// The numbers are part of the stored format.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Bool = 1,
    Int = 2,
    Float = 3,
    String = 4,
    Binary = 5,
    Timestamp = 6,
}

pub struct ValueIndex {
    key: SideKey,
    field: Field,
    kind: Kind,
}

impl ValueIndex {
    /// `None` unless it is a value index whose type is recorded, and known to this build.
    pub fn of(table: &Table, index: &Index) -> Option<Self> {
        let IndexKind::Value { value_type } = index.kind else { return None };
        let field = Field::stored(table, &index.target).ok()?;
        let kind = match (field.ty, value_type) {
            (ColumnType::Bool, _) | (ColumnType::Json, Some(ValueType::BOOL)) => Kind::Bool,
            (ColumnType::Int64, _) | (ColumnType::Json, Some(ValueType::INT64)) => Kind::Int,
            (ColumnType::Float64, _) | (ColumnType::Json, Some(ValueType::FLOAT64)) => Kind::Float,
            (ColumnType::String | ColumnType::StringList, _) | (ColumnType::Json, Some(ValueType::STRING)) => {
                Kind::String
            }
            (ColumnType::Binary, _) => Kind::Binary,
            (ColumnType::Timestamp, _) => Kind::Timestamp,
            (ColumnType::Json | ColumnType::Vector { .. } | ColumnType::HalfVector { .. }, _) => return None,
        };
        let has_json_numbers = field.ty == ColumnType::Json && matches!(kind, Kind::Int | Kind::Float);
        let exact = if has_json_numbers && field.integers == Integers::Exact { EXACT_INTEGERS } else { 0 };
        let key = SideKey { kind: SideKind::Value, index: index.id, variant: FORMAT << 32 | exact | kind as u64 };
        Some(Self { key, field, kind })
    }

    pub fn column_type(&self) -> ColumnType {
        self.field.ty
    }

    /// Sorts the values that `admit` takes, and lays them out with `bytes`.
    fn build_as<'a, T: Ord>(
        &'a self,
        source: &'a Source,
        admit: impl Fn(Scalar<'a>) -> Option<T>,
        bytes: impl Fn(&T, &mut Vec<u8>),
    ) -> Result<Vec<u8>, Corrupt> {
        let (mut entries, mut others) = (Vec::new(), Vec::new());
        let mut add = |value, row| match admit(value) {
            Some(value) => entries.push((value, row)),
            None => others.push(row),
        };
        for block in 0..source.blocks() {
            let field = self.field.open(source, block)?;
            for (place, row) in source.block_rows(block).enumerate() {
                field.for_each_indexed(place, |value| add(value, row));
            }
        }
        entries.sort_unstable();

        let (mut starts, mut offsets, mut values) = (vec![0], vec![0], Vec::new());
        for run in entries.chunk_by(|a, b| a.0 == b.0) {
            bytes(&run[0].0, &mut values);
            starts.push(starts[starts.len() - 1] + run.len());
            offsets.push(values.len());
        }
        let counts = [starts.len() - 1, entries.len(), others.len()];
        let numbers = counts.iter().chain(&starts).chain(offsets.iter().filter(|_| self.kind.has_offsets()));
        let mut out: Vec<u8> = numbers.flat_map(|&number| (number as u64).to_le_bytes()).collect();
        out.extend(entries.iter().map(|entry| entry.1).chain(others).flat_map(u32::to_le_bytes));
        out.extend(values);
        Ok(out)
    }
}

impl SideIndex for ValueIndex {
    type Open = Postings;

    fn key(&self) -> SideKey {
        self.key
    }

    fn build(&self, source: &Source) -> Result<Vec<u8>, ReadError> {
        let kind = self.kind;
        Ok(match kind.has_offsets() {
            true => self.build_as(source, short_bytes, |bytes, out| out.extend_from_slice(bytes))?,
            false => self.build_as(source, |value| kind.encode(&value), |word, out| out.extend(word.to_le_bytes()))?,
        })
    }

    fn open(&self, blob: Blob) -> Result<Postings, Corrupt> {
        // No count exceeds the length, which keeps the sums below from overflowing.
        let count = |at| number(&blob, at).map(|count| count.min(blob.len()));
        let (distinct, postings, others) = (count(0)?, count(1)?, count(2)?);
        let mut end = 3 * size_of::<u64>();
        let mut section = |bytes| {
            end += bytes;
            blob.slice(end - bytes..end)
        };
        let table_bytes = (distinct + 1) * size_of::<u64>();
        Ok(Postings {
            kind: self.kind,
            distinct,
            starts: section(table_bytes)?,
            offsets: section(if self.kind.has_offsets() { table_bytes } else { 0 })?,
            postings: section(postings * size_of::<u32>())?,
            others: section(others * size_of::<u32>())?,
            values: blob.slice(end..blob.len())?,
        })
    }
}

impl Kind {
    fn has_offsets(self) -> bool {
        matches!(self, Self::String | Self::Binary)
    }

    /// A word that sorts as the value does, if the value is exactly one of this kind.
    fn encode(self, value: &Scalar<'_>) -> Option<u64> {
        let float = |number: f64| (number + 0.0).to_bits() ^ if number < 0.0 { u64::MAX } else { SIGN };
        match (self, value) {
            (Self::Bool, Scalar::Bool(flag)) => Some(u64::from(*flag)),
            (Self::Int, _) => value.exact_int().map(|number| number as u64 ^ SIGN),
            (Self::Timestamp, Scalar::Timestamp(micros)) => Some(*micros as u64 ^ SIGN),
            (Self::Float, Scalar::Float(number)) => Some(float(*number)),
            (Self::Float, Scalar::Int(number)) => {
                (Scalar::Float(*number as f64).exact_int() == Some(*number)).then(|| float(*number as f64))
            }
            _ => None,
        }
    }
}

fn short_bytes(value: Scalar<'_>) -> Option<Cow<'_, [u8]>> {
    let bytes = match value {
        Scalar::String(Cow::Borrowed(text)) => Cow::Borrowed(text.as_bytes()),
        Scalar::String(Cow::Owned(text)) => Cow::Owned(text.into_bytes()),
        Scalar::Binary(bytes) => Cow::Borrowed(bytes),
        _ => return None,
    };
    Some(bytes).filter(|bytes| bytes.len() <= VALUE_BYTES)
}

/// An opened index. It finds a *span*, a range of postings, and then that span's rows.
pub struct Postings {
    kind: Kind,
    distinct: usize,
    starts: Blob,
    offsets: Blob,
    postings: Blob,
    others: Blob,
    values: Blob,
}

impl Postings {
    pub fn all(&self) -> Range<usize> {
        0..self.postings.len() / size_of::<u32>()
    }

    /// The postings of the values that lie between the bounds and are of their kind.
    pub fn span(&self, low: Bound<&Value>, high: Bound<&Value>) -> Result<Range<usize>, Corrupt> {
        let (Some(start), Some(end)) = (self.rank(low, false)?, self.rank(high, true)?) else { return Ok(0..0) };
        Ok(number(&self.starts, start)?..number(&self.starts, end.max(start))?)
    }

    pub fn add_rows(&self, span: Range<usize>, rows: &mut RowMask) -> Result<(), Corrupt> {
        add_rows(&self.postings, span, rows)
    }

    /// Adds the rows of the side list.
    pub fn add_others(&self, rows: &mut RowMask) -> Result<(), Corrupt> {
        add_rows(&self.others, 0..self.others.len() / size_of::<u32>(), rows)
    }

    /// The number of values before a bound; `None` if they cannot be compared with it.
    fn rank(&self, bound: Bound<&Value>, is_high: bool) -> Result<Option<usize>, Corrupt> {
        let (limit, equal_is_before) = match bound {
            Bound::Unbounded => return Ok(Some(if is_high { self.distinct } else { 0 })),
            Bound::Included(limit) => (Scalar::from(limit), is_high),
            Bound::Excluded(limit) => (Scalar::from(limit), !is_high),
        };
        let (mut low, mut high) = (0, self.distinct);
        while low < high {
            let middle = low.midpoint(high);
            match self.value(middle)?.compare(&limit) {
                Some(order) if order.is_lt() || order.is_eq() && equal_is_before => low = middle + 1,
                Some(_) => high = middle,
                None => return Ok(None),
            }
        }
        Ok(Some(low))
    }

    fn value(&self, at: usize) -> Result<Scalar<'_>, Corrupt> {
        let bytes = || self.values.read(number(&self.offsets, at)?..number(&self.offsets, at + 1)?);
        let word = || word(&self.values, at);
        Ok(match self.kind {
            Kind::Bool => Scalar::Bool(word()? != 0),
            Kind::Int => Scalar::Int((word()? ^ SIGN) as i64),
            Kind::Timestamp => Scalar::Timestamp((word()? ^ SIGN) as i64),
            Kind::Float => Scalar::Float(f64::from_bits(word().map(|w| if w < SIGN { !w } else { w ^ SIGN })?)),
            Kind::String => Scalar::String(String::from_utf8_lossy(bytes()?)),
            Kind::Binary => Scalar::Binary(bytes()?),
        })
    }
}

fn add_rows(section: &Blob, span: Range<usize>, rows: &mut RowMask) -> Result<(), Corrupt> {
    let offset = |at: usize| at.saturating_mul(size_of::<u32>());
    let (entries, _) = section.read(offset(span.start)..offset(span.end))?.as_chunks();
    entries.iter().for_each(|&entry| rows.insert(u32::from_le_bytes(entry)));
    Ok(())
}

fn word(section: &Blob, at: usize) -> Result<u64, Corrupt> {
    let bytes = section.read(at * size_of::<u64>()..(at + 1) * size_of::<u64>())?;
    Ok(bytes.try_into().map_or(0, u64::from_le_bytes))
}

fn number(section: &Blob, at: usize) -> Result<usize, Corrupt> {
    word(section, at).map(|word| word as usize)
}
