//! The keys and versions of a source, and the hash index that finds a key. The same bytes in memory and on disk.
//!
//! All numbers are little-endian `u64`s: a header (rows, slots, oldest version, newest version), each row's
//! version, where each key starts and the last one ends, the slots, and then the keys themselves. The slots are
//! a linear-probing table. Each is 0, or a tag from the hash above one more than the first row of a key.

use std::ops::{Range, RangeInclusive};

use lockstep_env::give_way_at;
use lockstep_model::{Blob, Corrupt, Position};
use xxhash_rust::xxh3::xxh3_64_with_seed;

const HEADER_WORDS: usize = 4;
/// One key in this many is measured, to make room for all.
const SAMPLING: usize = 64;
const PLACED_TOGETHER: usize = 32;
/// The unseeded hash picks the shard, so within one shard it is far from uniform.
const SEED: u64 = 0x4c6f_636b_7374_6570;

/// A key that is hashed once and looked up in many sources.
#[derive(Clone, Copy)]
pub struct HashedKey<'a> {
    bytes: &'a [u8],
    hash: u64,
}

impl<'a> HashedKey<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, hash: xxh3_64_with_seed(bytes, SEED) }
    }

    /// The slots to try, in order.
    fn probes(self, slots: usize) -> impl Iterator<Item = usize> {
        let first = ((u128::from(self.hash) * slots as u128) >> 64) as usize;
        (first..slots).chain(0..first)
    }

    fn tag(self) -> u64 {
        self.hash << 32
    }
}

/// Gives each key's first row the first free slot that it probes.
fn place(slots: &mut [[u8; 8]], rows: &[(HashedKey<'_>, usize)]) {
    // Read first, so that the cache misses of a large table overlap.
    let firsts = rows.iter().filter_map(|(key, _)| key.probes(slots.len()).next());
    std::hint::black_box(firsts.fold(0, |all, slot| all ^ slots[slot][0]));
    for &(key, row) in rows {
        let free = key.probes(slots.len()).find(|&slot| slots[slot] == [0; 8]).expect("there are more slots than rows");
        slots[free] = (key.tag() | (row as u64 + 1)).to_le_bytes();
    }
}

pub struct Keys {
    blob: Blob,
    rows: usize,
    slots: usize,
    versions: RangeInclusive<Position>,
}

impl Keys {
    /// Encodes `rows` rows, which `row` gives in a source's order.
    pub fn encode<'a>(
        rows: usize,
        row: impl Fn(usize) -> Result<(&'a [u8], Position), Corrupt>,
    ) -> Result<Vec<u8>, Corrupt> {
        let slots = rows + rows / 2 + 1;
        let (first_offset, first_slot) = (HEADER_WORDS + rows, HEADER_WORDS + 2 * rows + 1);
        let first_key = 8 * (first_slot + slots);
        // Growing would copy it all, and room that is never touched takes no memory.
        let sampled = (0..rows).step_by(SAMPLING).map(|number| Ok(row(number)?.0.len() * SAMPLING.min(rows - number)));
        let mut bytes = Vec::with_capacity(first_key + sampled.sum::<Result<usize, Corrupt>>()? * 5 / 4);
        bytes.resize(first_key, 0);
        let set = |bytes: &mut [u8], word: usize, value: u64| bytes.as_chunks_mut().0[word] = value.to_le_bytes();

        let (mut oldest, mut newest, mut previous) = (u64::MAX, 0, None);
        let mut unplaced = Vec::with_capacity(PLACED_TOGETHER.min(rows));
        for number in 0..rows {
            give_way_at(number);
            let (key, Position(version)) = row(number)?;
            (oldest, newest) = (oldest.min(version), newest.max(version));
            bytes.extend_from_slice(key);
            let end = bytes.len() - first_key;
            set(&mut bytes, HEADER_WORDS + number, version);
            set(&mut bytes, first_offset + number + 1, end as u64);
            if previous.replace(key) != Some(key) {
                unplaced.push((HashedKey::new(key), number));
            }
            if unplaced.len() == PLACED_TOGETHER || number + 1 == rows {
                place(&mut bytes.as_chunks_mut().0[first_slot..][..slots], &unplaced);
                unplaced.clear();
            }
        }
        for (word, value) in [rows as u64, slots as u64, oldest, newest].into_iter().enumerate() {
            set(&mut bytes, word, value);
        }
        Ok(bytes)
    }

    pub fn open(blob: Blob) -> Result<Self, Corrupt> {
        let (rows, slots) = (word(&blob, 0)?, word(&blob, 1)?);
        if rows == 0 || rows >= u64::from(u32::MAX) || rows.max(slots) > blob.len() as u64 / 8 {
            return Err(blob.corrupt(format!("it claims {rows} rows and {slots} slots")));
        }
        let versions = Position(word(&blob, 2)?)..=Position(word(&blob, 3)?);
        Ok(Self { blob, rows: rows as usize, slots: slots as usize, versions })
    }

    pub fn blob(&self) -> &Blob {
        &self.blob
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// From the oldest row's to the newest row's.
    pub fn versions(&self) -> &RangeInclusive<Position> {
        &self.versions
    }

    #[inline]
    pub fn version(&self, row: u32) -> Result<Position, Corrupt> {
        word(&self.blob, HEADER_WORDS + row as usize).map(Position)
    }

    #[inline]
    pub fn key(&self, row: u32) -> Result<&[u8], Corrupt> {
        let offset = HEADER_WORDS + self.rows + row as usize;
        let first_key = 8 * (self.first_slot() + self.slots);
        let at = |offset| word(&self.blob, offset).map(|at| first_key.saturating_add(at as usize));
        self.blob.read(at(offset)?..at(offset + 1)?)
    }

    /// The newest row of `key` that was written by `position`, hidden or not.
    pub fn newest(&self, key: HashedKey<'_>, position: Position) -> Result<Option<u32>, Corrupt> {
        let Some(first) = self.first_row(key)? else { return Ok(None) };
        if self.version(first)? <= position {
            return Ok(Some(first));
        }
        let end = self.rows as u32;
        let row = partition_point(first..end, |row| Ok(self.key(row)? == key.bytes && self.version(row)? > position))?;
        Ok((row < end && self.key(row)? == key.bytes).then_some(row))
    }

    /// The rows written after `early` and by `late`.
    pub fn written_in(&self, early: Position, late: Position) -> Result<Vec<u32>, Corrupt> {
        if early >= late.min(*self.versions.end()) {
            return Ok(Vec::new());
        }
        let versions = self.version_words()?;
        let wanted = |version: &[u8; 8]| (early.0 + 1..=late.0).contains(&u64::from_le_bytes(*version));
        Ok((0..).zip(versions).filter(|(_, version)| wanted(version)).map(|(row, _)| row).collect())
    }

    /// Every row, by version and then by key.
    pub fn rows_by_version(&self) -> Result<Vec<u32>, Corrupt> {
        let (versions, mut rows) = (self.version_words()?, Vec::from_iter(0..self.rows as u32));
        rows.sort_by_key(|&row| u64::from_le_bytes(versions[row as usize]));
        Ok(rows)
    }

    fn version_words(&self) -> Result<&[[u8; 8]], Corrupt> {
        Ok(self.blob.read(8 * HEADER_WORDS..8 * (HEADER_WORDS + self.rows))?.as_chunks().0)
    }

    fn first_row(&self, key: HashedKey<'_>) -> Result<Option<u32>, Corrupt> {
        for slot in key.probes(self.slots) {
            let entry = word(&self.blob, self.first_slot() + slot)?;
            let Some(row) = (entry as u32).checked_sub(1) else { break };
            if entry >> 32 << 32 == key.tag() && (row as usize) < self.rows && self.key(row)? == key.bytes {
                return Ok(Some(row));
            }
        }
        Ok(None)
    }

    fn first_slot(&self) -> usize {
        HEADER_WORDS + 2 * self.rows + 1
    }
}

/// The little-endian `u64` at byte `8 * number`.
#[inline]
pub fn word(blob: &Blob, number: usize) -> Result<u64, Corrupt> {
    Ok(u64::from_le_bytes(blob.read(8 * number..8 * number + 8)?.as_chunks().0[0]))
}

/// The first of `rows` that fails `is_before`, which must hold for some leading rows and no others.
pub fn partition_point(mut rows: Range<u32>, is_before: impl Fn(u32) -> Result<bool, Corrupt>) -> Result<u32, Corrupt> {
    while !rows.is_empty() {
        let middle = rows.start.midpoint(rows.end);
        rows = if is_before(middle)? { middle + 1..rows.end } else { rows.start..middle };
    }
    Ok(rows.start)
}
