//! The rows of a dense term as one bit each, so that a row is looked up, and lists are combined, with no decoding.
//!
//! The words of bits come first. Then, for each block of 256 rows: the postings before it as a `u32`, and the postings
//! within it before each of its four words, as a byte each. Those lead from a row to its frequency and its positions.

/// A term is dense if one row in this many holds it. Its bitmap then takes at most five bytes for each posting.
const DENSE: usize = if cfg!(test) { 3 } else { 32 };
const BLOCK_WORDS: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Bitmap<'a> {
    words: &'a [[u8; 8]],
    counts: &'a [[u8; 8]],
}

/// Appends the bitmap of ascending `rows`, if they are dense in a source of `universe` rows.
pub(super) fn put_if_dense(rows: &[u32], universe: usize, out: &mut Vec<u8>) {
    if rows.len() * DENSE < universe {
        return;
    }
    let mut words = vec![0_u64; universe.div_ceil(64).next_multiple_of(BLOCK_WORDS)];
    for &row in rows {
        words.get_mut(row as usize / 64).into_iter().for_each(|word| *word |= 1 << (row % 64));
    }
    out.extend(words.iter().flat_map(|word| word.to_le_bytes()));
    let mut before = 0_u32;
    for block in words.as_chunks::<BLOCK_WORDS>().0 {
        out.extend(before.to_le_bytes());
        let start = before;
        for word in block {
            out.push((before - start) as u8);
            before += word.count_ones();
        }
    }
}

impl<'a> Bitmap<'a> {
    /// `None` for no bytes.
    pub(super) fn open(bytes: &'a [u8]) -> Option<Self> {
        let all = bytes.as_chunks().0;
        let (words, counts) = all.split_at(all.len() / (BLOCK_WORDS + 1) * BLOCK_WORDS);
        (!words.is_empty()).then_some(Self { words, counts })
    }

    /// As a [`RowMask`](lockstep_model::RowMask) has them, from the word with number `first` on.
    #[inline(always)]
    pub fn words_from(self, first: usize) -> impl Iterator<Item = u64> {
        self.words.get(first..).unwrap_or_default().iter().map(|&word| u64::from_le_bytes(word))
    }

    #[inline(always)]
    pub fn contains(self, row: u32) -> bool {
        self.word(row) >> (row % 64) & 1 == 1
    }

    /// The number of postings before `row`.
    #[inline(always)]
    pub fn rank(self, row: u32) -> usize {
        let number = row as usize / 64;
        let [a, b, c, d, within @ ..] = self.counts.get(number / BLOCK_WORDS).copied().unwrap_or_default();
        let in_word = (self.word(row) & ((1 << (row % 64)) - 1)).count_ones();
        u32::from_le_bytes([a, b, c, d]) as usize + usize::from(within[number % BLOCK_WORDS]) + in_word as usize
    }

    #[inline(always)]
    fn word(self, row: u32) -> u64 {
        self.words.get(row as usize / 64).map_or(0, |&word| u64::from_le_bytes(word))
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn a_bitmap_equals_its_list() {
        for seed in 0..20 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let (universe, share) = (rng.random_range(100..2000), *[0.6, 0.9, 1.0].choose(rng).unwrap());
            let (rows, mut bytes) = (Vec::from_iter((0..universe).filter(|_| rng.random_bool(share))), Vec::new());
            put_if_dense(&rows, universe as usize, &mut bytes);
            let bitmap = Bitmap::open(&bytes).unwrap();
            for row in 0..universe {
                let found = if bitmap.contains(row) { Ok(bitmap.rank(row)) } else { Err(bitmap.rank(row)) };
                assert_eq!(found, rows.binary_search(&row), "seed {seed}");
            }
        }
    }
}
