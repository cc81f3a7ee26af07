//! Lays out an index, given its posting lists in term order.

use std::io::{self, Write};

use super::dictionary::{DictionaryWriter, Entry};
use super::postings::{Lengths, ListWriter};
use super::{FORMAT_VERSION, Footer, MAGIC};
use crate::analysis;

const SPILL_BYTES: usize = 1 << 20;

pub(super) struct IndexWriter<'a> {
    lengths: Lengths<'a>,
    dictionary: DictionaryWriter,
    pending: Vec<u8>,
    spilled: usize,
}

impl<'a> IndexWriter<'a> {
    pub fn new(lengths: Lengths<'a>) -> Self {
        Self { lengths, dictionary: DictionaryWriter::default(), pending: Vec::new(), spilled: 0 }
    }

    /// Takes the postings out of `list`. A term with none is left out.
    pub fn push(&mut self, term: &[u8], list: &mut ListWriter) {
        if list.len() > 0 {
            let start = self.offset();
            list.encode(self.lengths, &mut self.pending);
            let middle = self.offset();
            self.pending.extend_from_slice(&list.positions);
            let entry = Entry { rows: list.len() as u32, postings: start..middle, positions: middle..self.offset() };
            self.dictionary.push(term, &entry);
            list.clear();
        }
    }

    /// Moves finished lists to `out` once there are enough of them.
    pub fn spill(&mut self, out: &mut dyn Write) -> io::Result<()> {
        if self.pending.len() >= SPILL_BYTES {
            out.write_all(&self.pending)?;
            self.spilled += self.pending.len();
            self.pending.clear();
        }
        Ok(())
    }

    /// All the bytes that were not spilled.
    pub fn finish(mut self) -> Vec<u8> {
        let sections = [&self.dictionary.groups, &self.dictionary.directory, self.lengths.0.as_flattened()];
        let lists_end = self.offset() as u64;
        let groups_end = lists_end + sections[0].len() as u64;
        let tokens: u64 = self.lengths.0.iter().map(|&length| u64::from(u32::from_le_bytes(length))).sum();
        let footer = Footer {
            lists_end: lists_end.to_le_bytes(),
            groups_end: groups_end.to_le_bytes(),
            directory_end: (groups_end + sections[1].len() as u64).to_le_bytes(),
            tokens: tokens.to_le_bytes(),
            analysis_version: analysis::VERSION,
            format_version: FORMAT_VERSION.to_le_bytes(),
            magic: MAGIC,
        };
        self.pending.reserve_exact(sections.iter().map(|section| section.len()).sum::<usize>() + size_of::<Footer>());
        sections.iter().for_each(|section| self.pending.extend_from_slice(section));
        self.pending.extend_from_slice(bytemuck::bytes_of(&footer));
        self.pending.shrink_to_fit();
        self.pending
    }

    fn offset(&self) -> usize {
        self.spilled + self.pending.len()
    }
}
