//! A dense set of row numbers: which rows of one source a read may use.
//!
//! Invariant: bits at and past `len` are zero, so words can be counted and combined as they are.

use std::ops::Range;

use crate::simd::vectorized;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowMask {
    words: Vec<u64>,
    len: usize,
}

impl RowMask {
    pub fn none(len: usize) -> Self {
        Self { words: vec![0; len.div_ceil(64)], len }
    }

    pub fn all(len: usize) -> Self {
        Self::from_words(vec![u64::MAX; len.div_ceil(64)], len)
    }

    /// Row `r` is bit `r % 64` of word `r / 64`. Missing words are empty and extra bits are dropped.
    pub fn from_words(mut words: Vec<u64>, len: usize) -> Self {
        words.resize(len.div_ceil(64), 0);
        if !len.is_multiple_of(64) {
            words[len / 64] &= (1 << (len % 64)) - 1;
        }
        Self { words, len }
    }

    pub fn from_rows(len: usize, rows: impl IntoIterator<Item = u32>) -> Self {
        let mut mask = Self::none(len);
        rows.into_iter().for_each(|row| mask.insert(row));
        mask
    }

    /// The number of rows that the mask describes, in the set or not.
    pub fn universe(&self) -> usize {
        self.len
    }

    pub fn words(&self) -> &[u64] {
        &self.words
    }

    #[inline]
    pub fn contains(&self, row: u32) -> bool {
        self.words.get(row as usize / 64).is_some_and(|word| word >> (row % 64) & 1 == 1)
    }

    /// Rows outside the universe are ignored.
    #[inline]
    pub fn insert(&mut self, row: u32) {
        if (row as usize) < self.len {
            self.words[row as usize / 64] |= 1 << (row % 64);
        }
    }

    #[inline]
    pub fn remove(&mut self, row: u32) {
        if let Some(word) = self.words.get_mut(row as usize / 64) {
            *word &= !(1 << (row % 64));
        }
    }

    pub fn count(&self) -> usize {
        vectorized(
            #[inline(always)]
            || self.words.iter().map(|word| word.count_ones() as usize).sum(),
        )
    }

    pub fn any(&self) -> bool {
        self.words.iter().any(|&word| word != 0)
    }

    pub fn intersect(&mut self, other: &Self) {
        self.words.iter_mut().zip(&other.words).for_each(|(word, other)| *word &= other);
        self.words.iter_mut().skip(other.words.len()).for_each(|word| *word = 0);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.words.iter_mut().zip(&other.words).for_each(|(word, other)| *word &= !other);
    }

    /// Adds the rows of a mask over the same universe.
    pub fn union(&mut self, other: &Self) {
        debug_assert_eq!(self.len, other.len);
        self.words.iter_mut().zip(&other.words).for_each(|(word, other)| *word |= other);
    }

    /// Adds a range of rows. Those outside the universe are ignored.
    pub fn insert_range(&mut self, range: Range<u32>) {
        let (mut start, end) = (range.start as usize, self.len.min(range.end as usize));
        while start < end {
            let bits = (end - start).min(64 - start % 64);
            self.words[start / 64] |= u64::MAX >> (64 - bits) << (start % 64);
            start += bits;
        }
    }

    /// The rows in `range`, numbered from its start.
    pub fn slice(&self, range: Range<u32>) -> Self {
        let (first, shift) = (range.start as usize / 64, range.start % 64);
        let word = |number: usize| u128::from(self.words.get(number).copied().unwrap_or(0));
        let words =
            (first..first + range.len().div_ceil(64)).map(|at| ((word(at + 1) << 64 | word(at)) >> shift) as u64);
        Self::from_words(words.collect(), range.len())
    }

    /// The inverse of [`RowMask::slice`]: adds the rows of `slice`, which lies within the universe from `start` on.
    pub fn union_at(&mut self, start: u32, slice: &Self) {
        debug_assert!(start as usize + slice.len <= self.len);
        let mut carry = 0;
        for (word, &bits) in self.words[start as usize / 64..].iter_mut().zip(slice.words.iter().chain([&0])) {
            let shifted = u128::from(bits) << (start % 64);
            *word |= shifted as u64 | carry;
            carry = (shifted >> 64) as u64;
        }
    }

    /// The least row of the set that lies in `range`.
    pub fn first_in(&self, range: Range<u32>) -> Option<u32> {
        let (start, end) = (range.start as usize, self.len.min(range.end as usize));
        let (first, rest) = self.words.get(start / 64..end.div_ceil(64))?.split_first()?;
        let row = match first >> (start % 64) {
            0 => rest
                .iter()
                .position(|&word| word != 0)
                .map(|at| (start / 64 + 1 + at) * 64 + rest[at].trailing_zeros() as usize)?,
            word => start + word.trailing_zeros() as usize,
        };
        (row < end).then_some(row as u32)
    }

    /// The rows in the set, ascending.
    pub fn rows(&self) -> impl Iterator<Item = u32> + '_ {
        self.rows_in(0..self.len as u32)
    }

    /// The rows in the set that lie in `range`, ascending.
    pub fn rows_in(&self, range: Range<u32>) -> impl Iterator<Item = u32> + '_ {
        let (start, end) = (range.start as usize, self.len.min(range.end as usize));
        (start / 64..end.div_ceil(64)).flat_map(move |number| {
            let base = number * 64;
            let mut word = self.words[number] & u64::MAX << start.saturating_sub(base);
            if end - base < 64 {
                word &= (1 << (end - base)) - 1;
            }
            std::iter::from_fn(move || {
                let bit = (word != 0).then(|| word.trailing_zeros())?;
                word &= word - 1;
                Some(base as u32 + bit)
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn a_range_of_rows_equals_testing_each_row() {
        for seed in 0..500 {
            let mut rng = StdRng::seed_from_u64(seed);
            let len = rng.random_range(0..200);
            let mask = RowMask::from_words((0..4).map(|_| rng.random()).collect(), len);
            let range = rng.random_range(0..220)..rng.random_range(0..220);
            let obvious: Vec<u32> = range.clone().filter(|&row| mask.contains(row)).collect();
            assert_eq!(mask.rows_in(range.clone()).collect::<Vec<_>>(), obvious, "seed {seed}");
            assert_eq!(mask.first_in(range.clone()), obvious.first().copied(), "seed {seed}");
            let mut filled = RowMask::none(len);
            filled.insert_range(range.clone());
            assert_eq!(filled, RowMask::from_rows(len, range.clone()), "seed {seed}");
            let mut copy = RowMask::none(220);
            copy.union_at(range.start, &mask.slice(range));
            assert_eq!(copy.rows().collect::<Vec<_>>(), obvious, "seed {seed}");
            assert_eq!(mask.count(), (0..len as u32).filter(|&row| mask.contains(row)).count(), "seed {seed}");
        }
    }
}
