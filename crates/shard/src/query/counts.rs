//! How many rows have each value. Facets, ranges, the totals of a collapsed search and distinct counts are all this.
//!
//! A column may have millions of values, so they are packed into chunks, with no allocation for each. An entry is its
//! rows as a `u64`, the length of its spelling as a `u32`, and that spelling: a tag and the value's bytes.
//!
//! Invariant: counts are exact and values have one form each, so merging shares in any order gives the same result.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fmt;
use std::hash::BuildHasher;

use foldhash::quality::RandomState;
use lockstep_filter::Scalar;
use lockstep_model::{Error, Result, Value, codec};
use serde::de::{SeqAccess, Visitor};
use serde::ser::SerializeSeq;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::field;
use super::places::Places;

/// An entry's place is its chunk's number, and then this many bits for where it starts there.
const OFFSET_BITS: u32 = 20;
const CHUNK_BYTES: usize = 1 << OFFSET_BITS;
/// Any two neighbouring chunks hold more than [`CHUNK_BYTES`], so under this size every place fits in 32 bits.
const MOST_BYTES: usize = 1 << 30;
const ROWS_BYTES: usize = size_of::<u64>();
const HEADER_BYTES: usize = ROWS_BYTES + size_of::<u32>();
/// How many values are looked up together.
const GROUP: usize = 32;

const INT: u8 = 0;
const FLOAT: u8 = 1;
const TIMESTAMP: u8 = 2;
const STRING: u8 = 3;
/// Any other value, in the codec.
const ENCODED: u8 = 4;

#[derive(Clone, Default)]
pub struct Counts {
    chunks: Vec<Vec<u8>>,
    chunk_bytes: usize,
    places: Places,
    hasher: RandomState,
    /// Kept so that counting a row allocates nothing.
    scratch: Vec<u8>,
}

/// Values of single rows, as entries, that wait for [`Counts::add_batch`]. That is quicker than adding each.
#[derive(Default)]
pub(super) struct Batch(Vec<u8>);

impl Batch {
    const BYTES: usize = 8 << 10;

    pub fn is_full(&self) -> bool {
        self.0.len() >= Self::BYTES
    }

    /// Takes a value of [`BlockField::get`](field::BlockField::get), where a JSON array is a list.
    #[inline]
    pub fn push_whole(&mut self, value: Scalar<'_>) {
        self.push(value, field::to_value);
    }

    /// Takes a value of [`BlockField::spread`](field::BlockField::spread).
    #[inline]
    pub fn push_element(&mut self, value: Scalar<'_>) {
        self.push(value, Scalar::into_value);
    }

    #[inline]
    fn push<'a>(&mut self, value: Scalar<'a>, copy: fn(Scalar<'a>) -> Value) {
        self.0.extend(1_u64.to_le_bytes());
        self.0.extend(0_u32.to_le_bytes());
        let start = self.0.len();
        match value {
            Scalar::String(text) => push(STRING, text.as_bytes(), &mut self.0),
            other => spell(&copy(other), &mut self.0),
        }
        let length = (self.0.len() - start) as u32;
        self.0[start - size_of::<u32>()..start].copy_from_slice(&length.to_le_bytes());
    }
}

impl Counts {
    pub fn add(&mut self, value: &Value, rows: u64) {
        let mut spelling = std::mem::take(&mut self.scratch);
        spelling.clear();
        spell(value, &mut spelling);
        self.add_spelled(self.hash(&spelling), &spelling, rows);
        self.scratch = spelling;
    }

    /// Leaves the batch empty.
    pub(super) fn add_batch(&mut self, batch: &mut Batch) {
        self.add_entries(&batch.0);
        batch.0.clear();
    }

    /// Counts one row as a facet does: a list once under each distinct element, and NULL not at all.
    pub fn add_row(&mut self, value: Value) {
        let mut values = if let Value::List(elements) = value { elements } else { vec![value] };
        values.sort_unstable();
        values.dedup();
        values.iter().filter(|value| !value.is_null()).for_each(|value| self.add(value, 1));
    }

    pub fn merge(&mut self, other: Self) -> Result<()> {
        if self.is_empty() {
            *self = other;
            return Ok(());
        }
        if self.chunk_bytes + other.chunk_bytes > MOST_BYTES {
            return Err(Error::too_large(format!("the distinct values come to over {} GiB", MOST_BYTES >> 30)));
        }
        drop(other.places);
        // Each chunk is freed as soon as it is copied.
        other.chunks.into_iter().for_each(|chunk| self.add_entries(&chunk));
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.distinct() == 0
    }

    pub fn distinct(&self) -> usize {
        self.places.len()
    }

    pub fn of(&self, value: &Value) -> u64 {
        let mut spelling = Vec::new();
        spell(value, &mut spelling);
        self.find(self.hash(&spelling), &spelling).map_or(0, |place| entry_at(&self.chunks, place).1)
    }

    /// The number of rows, if no value counts more than `most`.
    pub fn total_capped_at(&self, most: u64) -> u64 {
        self.entries().map(|(_, rows)| rows.min(most)).sum()
    }

    /// Ties go by value.
    pub fn most_frequent(&self, limit: usize) -> Vec<(Value, u64)> {
        let mut best = BinaryHeap::<(Reverse<u64>, Value)>::new();
        for (spelling, rows) in self.entries() {
            if best.len() < limit {
                best.push((Reverse(rows), value_of(spelling)));
            } else if let Some(mut worst) = best.peek_mut().filter(|worst| Reverse(rows) <= worst.0)
                && (Reverse(rows) < worst.0 || !is_later_string(spelling, &worst.1))
                && let candidate = (Reverse(rows), value_of(spelling))
                && candidate < *worst
            {
                *worst = candidate;
            }
        }
        best.into_sorted_vec().into_iter().map(|(Reverse(rows), value)| (value, rows)).collect()
    }

    /// About what it takes in memory.
    pub fn bytes(&self) -> usize {
        self.chunk_bytes + Places::BYTES * self.places.len()
    }

    fn add_entries(&mut self, bytes: &[u8]) {
        let (mut entries, mut group) = (entries(bytes).peekable(), Vec::with_capacity(GROUP));
        while entries.peek().is_some() {
            group.extend(entries.by_ref().take(GROUP).map(|(spelling, rows)| (self.hash(spelling), spelling, rows)));
            self.places.warm(group.iter().map(|&(hash, ..)| hash));
            group.drain(..).for_each(|(hash, spelling, rows)| self.add_spelled(hash, spelling, rows));
        }
    }

    #[inline]
    fn add_spelled(&mut self, hash: u64, spelling: &[u8], rows: u64) {
        if let Some(place) = self.find(hash, spelling) {
            let (all, (chunk, start)) = (entry_at(&self.chunks, place).1 + rows, locate(place));
            self.chunks[chunk][start..start + ROWS_BYTES].copy_from_slice(&all.to_le_bytes());
            return;
        }
        if !self.places.has_room() {
            self.grow();
        }
        let size = HEADER_BYTES + spelling.len();
        if self.chunks.last().is_none_or(|last| last.len() + size > CHUNK_BYTES) {
            // Most counts are small, so the first chunk grows as it is needed.
            self.chunks.push(Vec::with_capacity(if self.chunks.is_empty() { size } else { size.max(CHUNK_BYTES) }));
        }
        let Self { chunks, places, chunk_bytes, .. } = self;
        let number = chunks.len() - 1;
        let place = (number << OFFSET_BITS | chunks[number].len()) as u32;
        chunks[number].extend(rows.to_le_bytes());
        chunks[number].extend((spelling.len() as u32).to_le_bytes());
        chunks[number].extend_from_slice(spelling);
        *chunk_bytes += size;
        places.insert(hash, place);
    }

    /// Doubles the table, reading the entries in their order.
    #[cold]
    fn grow(&mut self) {
        let Self { chunks, places, hasher, .. } = self;
        // The old one goes first, so that both are never held.
        let room = std::mem::take(places).len() + 1;
        *places = Places::with_room_for(room);
        let mut group = Vec::new();
        for (number, chunk) in chunks.iter().enumerate() {
            let (mut entries, mut place) = (entries(chunk).peekable(), (number << OFFSET_BITS) as u32);
            while entries.peek().is_some() {
                group.extend(
                    entries.by_ref().take(GROUP).map(|(spelling, _)| (hasher.hash_one(spelling), spelling.len())),
                );
                places.warm(group.iter().map(|&(hash, _)| hash));
                for (hash, length) in group.drain(..) {
                    places.insert(hash, place);
                    place += (HEADER_BYTES + length) as u32;
                }
            }
        }
    }

    #[inline]
    fn hash(&self, spelling: &[u8]) -> u64 {
        self.hasher.hash_one(spelling)
    }

    #[inline]
    fn find(&self, hash: u64, spelling: &[u8]) -> Option<u32> {
        self.places.find(hash, |place| entry_at(&self.chunks, place).0 == spelling)
    }

    /// In the order in which they were first counted.
    fn entries(&self) -> impl Iterator<Item = (&[u8], u64)> {
        self.chunks.iter().flat_map(|chunk| entries(chunk))
    }
}

fn locate(place: u32) -> (usize, usize) {
    ((place >> OFFSET_BITS) as usize, place as usize % CHUNK_BYTES)
}

#[inline]
fn entry_at(chunks: &[Vec<u8>], place: u32) -> (&[u8], u64) {
    let (chunk, start) = locate(place);
    entries(&chunks[chunk][start..]).next().unwrap_or_default()
}

#[inline]
fn entries(mut chunk: &[u8]) -> impl Iterator<Item = (&[u8], u64)> {
    std::iter::from_fn(move || {
        let (rows, rest) = chunk.split_first_chunk()?;
        let (length, rest) = rest.split_first_chunk()?;
        let (spelling, rest) = rest.split_at(u32::from_le_bytes(*length) as usize);
        chunk = rest;
        Some((spelling, u64::from_le_bytes(*rows)))
    })
}

#[inline]
fn push(tag: u8, bytes: &[u8], out: &mut Vec<u8>) {
    out.push(tag);
    out.extend_from_slice(bytes);
}

#[inline]
fn spell(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::Int(number) => push(INT, &number.to_le_bytes(), out),
        Value::Float(number) => push(FLOAT, &number.to_le_bytes(), out),
        Value::Timestamp(micros) => push(TIMESTAMP, &micros.to_le_bytes(), out),
        Value::String(text) => push(STRING, text.as_bytes(), out),
        other => {
            out.push(ENCODED);
            codec::encode_into(out, other);
        }
    }
}

/// Spares copying each of a million strings that tie.
#[inline]
fn is_later_string(spelling: &[u8], other: &Value) -> bool {
    matches!((spelling, other), ([STRING, text @ ..], Value::String(other)) if text > other.as_bytes())
}

fn value_of(spelling: &[u8]) -> Value {
    let (tag, bytes) = (spelling[0], &spelling[1..]);
    match tag {
        INT => Value::Int(i64::from_le_bytes(bytes.as_chunks().0[0])),
        FLOAT => Value::Float(f64::from_le_bytes(bytes.as_chunks().0[0])),
        TIMESTAMP => Value::Timestamp(i64::from_le_bytes(bytes.as_chunks().0[0])),
        STRING => Value::String(String::from_utf8_lossy(bytes).into_owned()),
        _ => codec::decode(bytes).expect("it was encoded here, from a value"),
    }
}

impl fmt::Debug for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.most_frequent(usize::MAX).fmt(f)
    }
}

/// As a list of pairs, which is how the first release sends a facet.
impl Serialize for Counts {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut pairs = out.serialize_seq(Some(self.distinct()))?;
        self.entries().try_for_each(|(spelling, rows)| pairs.serialize_element(&(value_of(spelling), rows)))?;
        pairs.end()
    }
}

impl<'de> Deserialize<'de> for Counts {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_seq(Self::default())
    }
}

/// Takes in one pair at a time.
impl<'de> Visitor<'de> for Counts {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("values with their counts")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut pairs: A) -> Result<Self, A::Error> {
        while let Some((value, rows)) = pairs.next_element::<(Value, u64)>()? {
            self.add(&value, rows);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::prelude::*;

    use super::*;

    fn value(rng: &mut StdRng) -> Value {
        let number = rng.random_range(-20..20);
        match rng.random_range(0..9) {
            0 => Value::Int(number),
            1 => Value::Float(number as f64 + 0.5),
            2 => Value::Timestamp(number),
            3 => Value::Bool(number > 0),
            4 => Value::Binary(number.to_string().into()),
            5 => Value::List(vec![Value::Int(number), Value::Null]),
            6 => Value::Json(format!("[{number}]")),
            // Some fill most of a chunk, and some more than one.
            7 if number > 17 => Value::String("x".repeat((number as usize - 17) * 700_000)),
            _ => Value::String(format!("é{number}")),
        }
    }

    #[test]
    fn shares_that_are_sent_and_merged_equal_one_map() {
        for seed in 0..8 {
            let (rng, mut merged, mut obvious) = (&mut StdRng::seed_from_u64(seed), Counts::default(), BTreeMap::new());
            for _ in 0..3 {
                let mut share = Counts::default();
                for value in (0..rng.random_range(0..300)).map(|_| value(rng)) {
                    share.add(&value, 1);
                    *obvious.entry(value).or_insert(0) += 1;
                }
                merged.merge(codec::decode(&codec::encode(&share)).unwrap()).unwrap();
            }
            assert!(obvious.iter().all(|(value, &rows)| merged.of(value) == rows), "seed {seed}");
            let mut obvious = Vec::from_iter(obvious);
            obvious.sort_by_key(|&(_, rows)| Reverse(rows));
            for limit in [0, 1, 10, usize::MAX] {
                assert!(merged.most_frequent(limit) == obvious[..limit.min(obvious.len())], "seed {seed}");
            }
        }
    }
}
