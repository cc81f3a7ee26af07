//! Reads the postings of a term a window of rows at a time, wherever they are kept.

use std::borrow::Cow;
use std::ops::Range;

use lockstep_model::Corrupt;

use super::broad::BroadPrefix;
use super::cursor::malformed;
use super::postings::{BLOCK, take_short_block};
use super::{Cursor, END, Entry, Holders, Picked};

/// Looking one row up in a list costs about as much as reading this many postings.
pub(super) const POSTINGS_PER_PROBE: usize = if cfg!(test) { 2 } else { 16 };

/// Rows in ascending order, each with a frequency.
pub(crate) enum Lane<'a> {
    /// With a row before which nothing is left to read.
    Stored(u32, Box<Cursor<'a>>),
    /// With the number that have been read, and the prefix whose postings they are, if they are a broad one's.
    Listed(usize, Cow<'a, [(u32, u32)]>, Option<&'a BroadPrefix>),
}

/// The list of one token.
pub(super) enum Stored<'a> {
    /// With each row and frequency. A search reads a list several times, and a cursor costs more than a few postings do.
    Short(&'a Entry, &'a [(u32, u32)]),
    Long(&'a Entry),
}

fn is_short(entry: &Entry) -> bool {
    (entry.rows as usize) < BLOCK
}

impl Holders<'_> {
    /// One for each token, or one for all with the frequency of each row's most frequent.
    pub(crate) fn lanes(&self) -> Result<impl Iterator<Item = Result<Lane<'_>, Corrupt>>, Corrupt> {
        let listed = |postings, broad| Ok(Lane::Listed(0, Cow::Borrowed(postings), broad));
        let stored = self.lists()?.map(move |list| match list {
            Stored::Short(_, postings) => listed(postings, None),
            Stored::Long(entry) => Ok(Lane::Stored(0, self.index.cursor(entry, false)?.into())),
        });
        Ok(stored.chain(self.broad.iter().map(move |broad| listed(&broad.postings, Some(broad)))))
    }

    pub(super) fn lists(&self) -> Result<impl Iterator<Item = Stored<'_>>, Corrupt> {
        let mut short = match self.short.get() {
            Some(known) => &known[..],
            None => self.decode_short_lists().map(|postings| self.short.get_or_init(|| postings))?,
        };
        Ok(self.entries.iter().map(move |entry| match is_short(entry) {
            true => Stored::Short(entry, short.split_off(..entry.rows as usize).unwrap_or_default()),
            false => Stored::Long(entry),
        }))
    }

    fn decode_short_lists(&self) -> Result<Vec<(u32, u32)>, Corrupt> {
        let entries = self.entries.iter().filter(|entry| is_short(entry));
        let mut postings = Vec::with_capacity(entries.clone().map(|entry| entry.rows as usize).sum());
        for entry in entries {
            let push = |_, row, repeats: u32| postings.push((row, repeats.wrapping_add(1)));
            take_short_block(self.index.lists.read(entry.postings.clone())?, None, entry.rows as usize, push)
                .ok_or_else(|| malformed(&self.index.lists))?;
        }
        Ok(postings)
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
            Self::Listed(read, postings, _) => {
                let rest = from_row(&postings[*read..], window.start, |pair| pair.0);
                let within = match rest.last() {
                    Some(&(last, _)) if last >= window.end => &rest[..rest.partition_point(|pair| pair.0 < window.end)],
                    _ => rest,
                };
                *read = postings.len() - rest.len() + within.len();
                for &(row, frequency) in within {
                    visit(row, frequency);
                }
            }
        }
    }

    /// Appends its postings in `rows`, which are a stretch of those that are `picked`. Stretches must not go back.
    /// A damaged list may give other picked rows too.
    pub fn read_among(&mut self, picked: &Picked, rows: &[u32], found: &mut Vec<(u32, u32)>) {
        let (Some(&first), Some(&last)) = (rows.first(), rows.last()) else { return };
        if let Self::Listed(.., Some(broad)) = self
            && !broad.frequencies.is_empty()
            && picked.rows().len() < broad.postings.len()
        {
            let postings = rows.iter().filter_map(|&row| Some((row, u32::from(*broad.frequencies.get(row as usize)?))));
            return found.extend(postings.filter(|&(_, frequency)| frequency > 0));
        }
        if picked.rows().len() * POSTINGS_PER_PROBE < self.postings() {
            return self.probe(rows, |row, frequency| found.push((row, frequency)));
        }
        let mask = picked.mask().words();
        self.read(&(first..last + 1), |row, frequency| {
            if mask.get(row as usize / 64).is_some_and(|word| word >> (row % 64) & 1 == 1) {
                found.push((row, frequency));
            }
        });
    }

    /// As [`Lane::read`], for a few ascending rows. It decodes only the blocks that they lie in.
    #[inline(always)]
    pub(super) fn probe(&mut self, rows: &[u32], mut visit: impl FnMut(u32, u32)) {
        for &row in rows {
            match self {
                Self::Stored(next, _) if *next > row => {}
                Self::Stored(next, cursor) => {
                    *next = cursor.seek(row);
                    if *next == row {
                        visit(row, cursor.frequency());
                    }
                }
                Self::Listed(read, postings, _) => {
                    let rest = from_row(&postings[*read..], row, |pair| pair.0);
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

    /// All its postings, if it has them in the order of [`BroadPrefix::weightiest_first`].
    pub fn weightiest_first(&self) -> Option<&[(u32, u32)]> {
        if let Self::Listed(.., Some(broad)) = self { Some(&broad.weightiest_first) } else { None }
    }

    /// How many it has, read or not.
    pub fn postings(&self) -> usize {
        match self {
            Self::Stored(_, cursor) => cursor.postings,
            Self::Listed(_, postings, _) => postings.len(),
        }
    }

    /// No row before this one is left to read. `END` if none is.
    pub fn next_row(&self) -> u32 {
        match self {
            Self::Stored(next, _) => *next,
            Self::Listed(read, postings, _) => postings.get(*read).map_or(END, |&(row, _)| row),
        }
    }

    /// Whether what was read can be trusted.
    pub fn check(&self) -> Result<(), Corrupt> {
        if let Self::Stored(_, cursor) = self { cursor.check() } else { Ok(()) }
    }
}

/// The items from the first of `row` or a later one on. It looks nearby first, by doubling steps.
#[inline]
pub(super) fn from_row<T>(items: &[T], row: u32, row_of: impl Fn(&T) -> u32) -> &[T] {
    let mut end = 1;
    while items.get(end - 1).is_some_and(|item| row_of(item) < row) {
        end *= 2;
    }
    let nearby = &items[end / 2..items.len().min(end - 1)];
    &items[end / 2 + nearby.partition_point(|item| row_of(item) < row)..]
}
