//! Reads the postings of a term a window of rows at a time, wherever they are kept.

use std::borrow::Cow;
use std::ops::Range;

use lockstep_model::Corrupt;

use super::{Cursor, END, Holders};

/// Rows in ascending order, each with a frequency.
pub(crate) enum Lane<'a> {
    /// With a row before which nothing is left to read.
    Stored(u32, Box<Cursor<'a>>),
    /// With the number that have been read.
    Listed(usize, Cow<'a, [(u32, u32)]>),
}

impl Holders<'_> {
    /// One for each token, or one for all with the frequency of each row's most frequent.
    pub(crate) fn lanes(&self) -> impl Iterator<Item = Result<Lane<'_>, Corrupt>> {
        let stored = self.entries.iter().map(|entry| Ok(Lane::Stored(0, self.index.cursor(entry, false)?.into())));
        stored.chain(self.broad.iter().map(|broad| Ok(Lane::Listed(0, Cow::Borrowed(&broad.postings)))))
    }
}

impl Lane<'_> {
    /// Calls `visit` with each row within `window` and its frequency. Windows must not go back.
    #[inline(always)]
    pub fn read(&mut self, window: &Range<u32>, mut visit: impl FnMut(u32, u32)) {
        match self {
            Self::Stored(next, _) if *next >= window.end => {}
            Self::Stored(next, cursor) => {
                cursor.skip_to(window.start);
                while cursor.block_end() != END {
                    let (rows, repeats) = cursor.block_postings(window.start, window.end);
                    for (&row, &repeats) in rows.iter().zip(repeats) {
                        visit(row, repeats.wrapping_add(1));
                    }
                    if cursor.block_end() >= window.end {
                        break;
                    }
                    cursor.next_block();
                }
                *next = cursor.earliest(window.end);
            }
            Self::Listed(read, postings) => {
                let mut rest = from_row(&postings[*read..], window.start);
                while let [(row, frequency), later @ ..] = rest
                    && *row < window.end
                {
                    visit(*row, *frequency);
                    rest = later;
                }
                *read = postings.len() - rest.len();
            }
        }
    }

    /// As [`Lane::read`], for a few ascending rows. It decodes only the blocks that they lie in.
    #[inline(always)]
    pub fn probe(&mut self, rows: &[u32], mut visit: impl FnMut(u32, u32)) {
        for &row in rows {
            match self {
                Self::Stored(next, _) if *next > row => {}
                Self::Stored(next, cursor) => {
                    *next = cursor.seek(row);
                    if *next == row {
                        visit(row, cursor.frequency());
                    }
                }
                Self::Listed(read, postings) => {
                    let rest = from_row(&postings[*read..], row);
                    *read = postings.len() - rest.len();
                    if let [(first, frequency), ..] = *rest
                        && first == row
                    {
                        visit(row, frequency);
                    }
                }
            }
        }
    }

    /// How many it has, read or not.
    pub fn postings(&self) -> usize {
        match self {
            Self::Stored(_, cursor) => cursor.postings,
            Self::Listed(_, postings) => postings.len(),
        }
    }

    /// No row before this one is left to read. `END` if none is.
    pub fn next_row(&self) -> u32 {
        match self {
            Self::Stored(next, _) => *next,
            Self::Listed(read, postings) => postings.get(*read).map_or(END, |&(row, _)| row),
        }
    }

    /// Whether what was read can be trusted.
    pub fn check(&self) -> Result<(), Corrupt> {
        if let Self::Stored(_, cursor) = self { cursor.check() } else { Ok(()) }
    }
}

/// The pairs from the first of `row` or a later one on. It looks nearby first, by doubling steps.
#[inline]
pub(super) fn from_row(pairs: &[(u32, u32)], row: u32) -> &[(u32, u32)] {
    let mut end = 1;
    while pairs.get(end - 1).is_some_and(|pair| pair.0 < row) {
        end *= 2;
    }
    let nearby = &pairs[end / 2..pairs.len().min(end - 1)];
    &pairs[end / 2 + nearby.partition_point(|pair| pair.0 < row)..]
}
