//! Lays out an index, given its posting lists in term order.

use lockstep_env::give_way_at;

use super::dictionary::{DictionaryWriter, Entry};
use super::postings::{Lengths, ListWriter};
use super::{Footer, MAGIC, TextIndex};

pub(super) struct IndexWriter<'a> {
    lengths: Lengths<'a>,
    dictionary: DictionaryWriter,
    bytes: Vec<u8>,
    terms: usize,
}

impl<'a> IndexWriter<'a> {
    pub fn new(lengths: Lengths<'a>, expected_bytes: usize) -> Self {
        Self { lengths, dictionary: DictionaryWriter::default(), bytes: Vec::with_capacity(expected_bytes), terms: 0 }
    }

    /// Takes the postings out of `list`. A term with none is left out.
    pub fn push(&mut self, term: &[u8], list: &mut ListWriter) {
        self.terms += 1;
        give_way_at(self.terms);
        if list.len() > 0 {
            let start = self.bytes.len();
            list.encode(self.lengths, &mut self.bytes);
            let middle = self.bytes.len();
            self.bytes.extend_from_slice(&list.positions);
            let entry = Entry { rows: list.len() as u32, postings: start..middle, positions: middle..self.bytes.len() };
            self.dictionary.push(term, &entry);
            list.clear();
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        let sections = [&self.dictionary.groups, &self.dictionary.directory, self.lengths.0.as_flattened()];
        let lists_end = self.bytes.len() as u64;
        let groups_end = lists_end + sections[0].len() as u64;
        let tokens: u64 = self.lengths.0.iter().map(|&length| u64::from(u32::from_le_bytes(length))).sum();
        let footer = Footer {
            lists_end: lists_end.to_le_bytes(),
            groups_end: groups_end.to_le_bytes(),
            directory_end: (groups_end + sections[1].len() as u64).to_le_bytes(),
            tokens: tokens.to_le_bytes(),
            version: TextIndex::VERSION.to_le_bytes(),
            magic: MAGIC,
        };
        self.bytes.reserve_exact(sections.iter().map(|section| section.len()).sum::<usize>() + size_of::<Footer>());
        sections.iter().for_each(|section| self.bytes.extend_from_slice(section));
        self.bytes.extend_from_slice(bytemuck::bytes_of(&footer));
        self.bytes.shrink_to_fit();
        self.bytes
    }
}
