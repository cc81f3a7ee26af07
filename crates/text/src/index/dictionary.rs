//! The sorted terms of an index, each with the place of its posting list.
//!
//! Terms are front-coded in groups. A directory holds each group's first eight bytes and its offset, so a
//! look-up is a binary search and a scan of one group. Unlike an FST, this costs next to nothing to build,
//! and an index is built for every small batch of writes.

use std::ops::Range;

use lockstep_model::{Blob, Corrupt};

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
    pub fn get(&self, term: &[u8]) -> Result<Option<Entry>, Corrupt> {
        let terms = self.seek(term)?;
        Ok(terms.current().filter(|&(found, _)| found == term).map(|(_, entry)| entry.clone()))
    }

    /// Stands on the first term that is not below `term`.
    pub fn seek(&self, term: &[u8]) -> Result<Terms<'_>, Corrupt> {
        let directory = self.directory.read(0..self.directory.len())?.as_chunks().0.as_chunks().0;
        let mut terms = Terms {
            groups: &self.groups,
            directory,
            next_group: 0,
            unread: &[],
            term: Vec::with_capacity(32),
            entry: Entry::default(),
            exhausted: false,
        };
        // Groups before `low` start below the term. Those that share its head need their first term read.
        let wanted = head(term);
        let mut low = directory.partition_point(|group: &Group| u64::from_le_bytes(group[0]) < wanted);
        let mut high = low;
        if directory.get(low).is_some_and(|group| u64::from_le_bytes(group[0]) == wanted) {
            high = directory.partition_point(|group| u64::from_le_bytes(group[0]) <= wanted);
        }
        while low < high {
            let middle = low.midpoint(high);
            terms.enter(middle)?;
            if *terms.term <= *term { low = middle + 1 } else { high = middle }
        }
        terms.enter(low.saturating_sub(1))?;
        while !terms.exhausted && (head(&terms.term) < wanted || *terms.term < *term) {
            terms.advance()?;
        }
        Ok(terms)
    }
}

/// A group's head and its offset.
type Group = [[u8; 8]; 2];

/// Walks the terms in order.
pub(super) struct Terms<'a> {
    groups: &'a Blob,
    directory: &'a [Group],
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
        self.read_term(self.entry.positions.end).ok_or_else(|| self.malformed())
    }

    fn enter(&mut self, group: usize) -> Result<(), Corrupt> {
        let offset = |group: usize| self.directory.get(group).map(|group| u64::from_le_bytes(group[1]) as usize);
        let Some(start) = offset(group) else {
            self.exhausted = true;
            return Ok(());
        };
        self.unread = self.groups.read(start..offset(group + 1).unwrap_or(self.groups.len()))?;
        self.next_group = group + 1;
        varint::take(&mut self.unread).and_then(|start| self.read_term(start as usize)).ok_or_else(|| self.malformed())
    }

    #[inline]
    fn read_term(&mut self, start: usize) -> Option<()> {
        let mut number = || varint::take(&mut self.unread).map(|number| number as usize);
        let (shared, suffix, rows) = (number()?, number()?, number()?.try_into().ok()?);
        let middle = start.checked_add(number()?)?;
        self.entry = Entry { rows, postings: start..middle, positions: middle..middle.checked_add(number()?)? };
        self.term.truncate(shared);
        self.term.extend_from_slice(self.unread.split_off(..suffix)?);
        Some(())
    }

    fn malformed(&self) -> Corrupt {
        self.groups.corrupt("a text index has a malformed dictionary")
    }
}
