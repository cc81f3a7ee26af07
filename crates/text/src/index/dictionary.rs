//! The sorted terms of an index, each with the place of its posting list.
//!
//! Terms are front-coded in groups. A directory holds each group's first eight bytes and its offset, so a
//! look-up is a binary search and a scan of one group. Unlike an FST, this costs next to nothing to build,
//! and an index is built for every small batch of writes.

use std::ops::Range;

use lockstep_model::{Blob, Corrupt};
use smallvec::SmallVec;

use super::varint;

const GROUP_TERMS: usize = 16;

/// Where a term's bytes lie among the lists.
#[derive(Clone, Debug, Default)]
pub(crate) struct Entry {
    /// The number of stored rows that hold the term.
    pub rows: u32,
    pub postings: Range<usize>,
    pub positions: Range<usize>,
}

/// Those of one term, which is nearly always one token.
pub(super) type Entries = SmallVec<[Entry; 1]>;

/// A number that sorts as the term's first eight bytes do.
pub(super) fn head(term: &[u8]) -> u64 {
    match term.first_chunk() {
        Some(&bytes) => u64::from_be_bytes(bytes),
        None => term.iter().zip((0..8).rev()).fold(0, |head, (&byte, place)| head | u64::from(byte) << (8 * place)),
    }
}

#[derive(Default)]
pub(super) struct DictionaryWriter {
    pub groups: Vec<u8>,
    pub directory: Vec<u8>,
    previous: Vec<u8>,
    terms: usize,
}

impl DictionaryWriter {
    /// Terms must ascend, and each entry must start where the one before ended.
    pub fn push(&mut self, term: &[u8], entry: &Entry) {
        if self.terms.is_multiple_of(GROUP_TERMS) {
            self.directory.extend(head(term).to_le_bytes());
            self.directory.extend((self.groups.len() as u64).to_le_bytes());
            varint::put(&mut self.groups, entry.postings.start as u64);
            self.previous.clear();
        }
        let shared = term.iter().zip(&self.previous).take_while(|(a, b)| a == b).count();
        for number in [shared, term.len() - shared, entry.rows as usize, entry.postings.len(), entry.positions.len()] {
            varint::put(&mut self.groups, number as u64);
        }
        self.groups.extend_from_slice(&term[shared..]);
        term.clone_into(&mut self.previous);
        self.terms += 1;
    }
}

#[derive(Clone, Debug)]
pub(super) struct Dictionary {
    pub groups: Blob,
    pub directory: Blob,
}

impl Dictionary {
    /// What [`Dictionary::seek`] would find, without spelling out the terms on the way.
    pub fn get(&self, term: &[u8]) -> Result<Option<Entry>, Corrupt> {
        let Some(mut unread) = self.group(self.group_for(term)?)? else { return Ok(None) };
        let mut start = varint::take(&mut unread).ok_or_else(|| self.malformed())? as usize;
        // The bytes that the last term, which was a smaller one, has in common with `term`.
        let mut matched = 0;
        while !unread.is_empty() {
            let (shared, suffix, entry) = take_term(&mut unread, start).ok_or_else(|| self.malformed())?;
            if shared < matched {
                break;
            }
            if shared == matched {
                let rest = &term[matched..];
                let common = suffix.iter().zip(rest).take_while(|(a, b)| a == b).count();
                match (suffix.get(common), rest.get(common)) {
                    (None, None) => return Ok(Some(entry)),
                    (theirs, ours) if theirs > ours => break,
                    _ => matched += common,
                }
            }
            start = entry.positions.end;
        }
        Ok(None)
    }

    /// Stands on the first term that is not below `term`.
    pub fn seek(&self, term: &[u8]) -> Result<Terms<'_>, Corrupt> {
        let (spelled, entry) = (Vec::with_capacity(32), Entry::default());
        let mut terms = Terms { dictionary: self, next_group: 0, unread: &[], term: spelled, entry, exhausted: false };
        terms.enter(self.group_for(term)?)?;
        while !terms.exhausted && *terms.term < *term {
            terms.advance()?;
        }
        Ok(terms)
    }

    /// The last group that does not start above `term`, or the first.
    fn group_for(&self, term: &[u8]) -> Result<usize, Corrupt> {
        let directory = self.directory()?;
        // Groups before `low` start below the term. Those that share its head need their first term read.
        let wanted = head(term);
        let mut low = directory.partition_point(|group: &Group| u64::from_le_bytes(group[0]) < wanted);
        let mut high = low;
        if directory.get(low).is_some_and(|group| u64::from_le_bytes(group[0]) == wanted) {
            high = directory.partition_point(|group| u64::from_le_bytes(group[0]) <= wanted);
        }
        while low < high {
            let middle = low.midpoint(high);
            let mut unread = self.group(middle)?.unwrap_or_default();
            let first = varint::take(&mut unread).and_then(|_| take_term(&mut unread, 0));
            if first.ok_or_else(|| self.malformed())?.1 <= term { low = middle + 1 } else { high = middle }
        }
        Ok(low.saturating_sub(1))
    }

    fn directory(&self) -> Result<&[Group], Corrupt> {
        Ok(self.directory.read(0..self.directory.len())?.as_chunks().0.as_chunks().0)
    }

    fn group(&self, number: usize) -> Result<Option<&[u8]>, Corrupt> {
        let directory = self.directory()?;
        let offset = |number: usize| directory.get(number).map(|group| u64::from_le_bytes(group[1]) as usize);
        offset(number).map(|start| self.groups.read(start..offset(number + 1).unwrap_or(self.groups.len()))).transpose()
    }

    pub fn malformed(&self) -> Corrupt {
        self.groups.corrupt("a text index has a malformed dictionary")
    }
}

/// How many bytes the next term shares with the one before, its other bytes, and its entry, which begins at `start`.
#[inline(always)]
fn take_term<'a>(unread: &mut &'a [u8], start: usize) -> Option<(usize, &'a [u8], Entry)> {
    let mut number = || varint::take(unread).map(|number| number as usize);
    let (shared, suffix, rows) = (number()?, number()?, number()?.try_into().ok()?);
    let middle = start.checked_add(number()?)?;
    let entry = Entry { rows, postings: start..middle, positions: middle..middle.checked_add(number()?)? };
    Some((shared, unread.split_off(..suffix)?, entry))
}

/// A group's head and its offset.
type Group = [[u8; 8]; 2];

/// Walks the terms in order.
pub(super) struct Terms<'a> {
    dictionary: &'a Dictionary,
    next_group: usize,
    unread: &'a [u8],
    term: Vec<u8>,
    entry: Entry,
    exhausted: bool,
}

impl Terms<'_> {
    pub fn current(&self) -> Option<(&[u8], &Entry)> {
        (!self.exhausted).then_some((&self.term, &self.entry))
    }

    pub fn advance(&mut self) -> Result<(), Corrupt> {
        if self.unread.is_empty() {
            return self.enter(self.next_group);
        }
        self.read_term(self.entry.positions.end).ok_or_else(|| self.dictionary.malformed())
    }

    fn enter(&mut self, group: usize) -> Result<(), Corrupt> {
        let Some(unread) = self.dictionary.group(group)? else {
            self.exhausted = true;
            return Ok(());
        };
        (self.unread, self.next_group) = (unread, group + 1);
        let entered = varint::take(&mut self.unread).and_then(|start| self.read_term(start as usize));
        entered.ok_or_else(|| self.dictionary.malformed())
    }

    #[inline]
    fn read_term(&mut self, start: usize) -> Option<()> {
        let (shared, suffix, entry) = take_term(&mut self.unread, start)?;
        self.term.truncate(shared);
        self.term.extend_from_slice(suffix);
        self.entry = entry;
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::prelude::*;

    use super::*;

    #[test]
    fn a_look_up_and_a_seek_equal_a_sorted_list() {
        for seed in 0..40 {
            let mut rng = StdRng::seed_from_u64(seed);
            let mut term = || {
                let stem = [&b""[..], b"the same head"].choose(&mut rng).unwrap().iter().copied();
                Vec::from_iter(stem.chain((0..rng.random_range(0..6)).map(|_| rng.random_range(0..3))))
            };
            let terms = Vec::from_iter((0..seed * 8).map(|_| term()).collect::<BTreeSet<_>>());
            let mut writer = DictionaryWriter::default();
            for (at, term) in terms.iter().enumerate() {
                writer.push(term, &Entry { rows: 1, postings: at..at + 1, positions: at + 1..at + 1 });
            }
            let [groups, directory] = [writer.groups, writer.directory].map(Blob::in_memory);
            let dictionary = Dictionary { groups, directory };
            for wanted in (0..300).map(|_| term()) {
                let place = terms.binary_search(&wanted);
                assert_eq!(dictionary.get(&wanted).unwrap().map(|entry| entry.postings.start), place.ok());
                let (Ok(next) | Err(next)) = place;
                let found = dictionary.seek(&wanted).unwrap();
                assert_eq!(found.current().map(|(term, _)| term), terms.get(next).map(Vec::as_slice), "seed {seed}");
            }
        }
    }
}
