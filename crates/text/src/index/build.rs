//! Builds an index from text.
//!
//! Each word becomes a number as it is read, and a counting sort then inverts the stream of numbers, so there
//! is no allocation per term. A long input is inverted in batches, which are merged at the end.

use foldhash::HashMap;
use lockstep_env::{give_way, give_way_at};
use lockstep_model::{Analyzer, Blob, Corrupt};

use super::dictionary::head;
use super::postings::{Lengths, ListWriter};
use super::writer::IndexWriter;
use super::{MergeInput, TextIndex, merge};
use crate::analysis::{Splitter, is_stacked, term_of};

/// A batch takes twelve bytes a word while it is inverted.
const BATCH_WORDS: usize = 2 << 20;

/// In the stream of words: a stop word.
const STOP: u32 = u32::MAX;
/// In the stream of words: the border between two values of one row.
const BORDER: u32 = u32::MAX - 1;
/// The positions that a border takes, so that a phrase does not run from one value into the next.
const BORDER_POSITIONS: u32 = 128;

pub struct IndexBuilder {
    analyzer: Analyzer,
    splitter: Splitter,
    batch: Batch,
    batch_words: usize,
    sealed: Vec<Vec<u8>>,
}

impl IndexBuilder {
    pub fn new(analyzer: Analyzer) -> Self {
        Self::with_batches_of(BATCH_WORDS, analyzer)
    }

    pub(crate) fn with_batches_of(batch_words: usize, analyzer: Analyzer) -> Self {
        Self { analyzer, splitter: Splitter::new(analyzer), batch: Batch::default(), batch_words, sealed: Vec::new() }
    }

    /// Adds the next row. It has no value if it is NULL, and several if it is a list.
    pub fn push_row(&mut self, values: impl IntoIterator<Item = impl AsRef<str>>) {
        give_way();
        if self.batch.stream.len() >= self.batch_words {
            self.sealed.push(std::mem::take(&mut self.batch).invert(self.analyzer));
        }
        let Batch { vocabulary, stream, row_ends } = &mut self.batch;
        for (number, value) in values.into_iter().enumerate() {
            if number > 0 {
                stream.push(BORDER);
            }
            self.splitter.split(value.as_ref(), |word, _| stream.push(vocabulary.number(self.analyzer, word)));
        }
        row_ends.push(stream.len());
    }

    /// The bytes that [`TextIndex::open`] reads.
    pub fn finish(mut self) -> Result<Vec<u8>, Corrupt> {
        let last = self.batch.invert(self.analyzer);
        if self.sealed.is_empty() {
            return Ok(last);
        }
        self.sealed.push(last);
        let (mut batches, mut rows) = (Vec::new(), 0);
        for bytes in self.sealed {
            let index = TextIndex::open(&Blob::in_memory(bytes))?;
            let new_rows: Vec<u32> = (rows..rows + index.rows()).collect();
            rows += index.rows();
            batches.push((index, new_rows));
        }
        let inputs: Vec<_> = batches.iter().map(|(index, new_rows)| MergeInput { index, new_rows }).collect();
        merge(&inputs, rows)
    }
}

#[derive(Default)]
struct Batch {
    vocabulary: Vocabulary,
    /// The number of every word, in reading order.
    stream: Vec<u32>,
    row_ends: Vec<usize>,
}

impl Batch {
    fn invert(self, analyzer: Analyzer) -> Vec<u8> {
        let (terms, term_of_word) = self.vocabulary.sorted_terms();
        // Stacked terms sort before all others.
        let stacked = terms.partition_point(|term| is_stacked(analyzer, term)) as u32;
        let mut stream = self.stream;
        // First each term's count, then its next free place, and at last the end of its occurrences.
        let mut places = vec![0u32; terms.len()];
        for word in stream.iter_mut().filter(|word| **word < BORDER) {
            *word = term_of_word[*word as usize];
            places[*word as usize] += 1;
        }
        let total = places.iter_mut().fold(0, |start, place| start + std::mem::replace(place, start));

        let mut occurrences = vec![(0, 0); total as usize];
        let mut lengths = Vec::with_capacity(self.row_ends.len());
        let mut start = 0;
        for (row, &end) in (0..).zip(&self.row_ends) {
            give_way_at(row as usize);
            let (mut position, mut length) = (0u32, 0u32);
            for &term in &stream[start..end] {
                if let Some(place) = places.get_mut(term as usize) {
                    occurrences[*place as usize] = (row, position);
                    *place += 1;
                    if term < stacked {
                        continue;
                    }
                    length += 1;
                }
                position = position.saturating_add(if term == BORDER { BORDER_POSITIONS } else { 1 });
            }
            lengths.push(length.to_le_bytes());
            start = end;
        }
        drop(stream);

        let (mut writer, mut list, mut start) = (IndexWriter::new(Lengths(&lengths), 0), ListWriter::default(), 0);
        for (term, end) in terms.into_iter().zip(places) {
            list.push_occurrences(&occurrences[start..end as usize]);
            writer.push(term, &mut list);
            start = end as usize;
        }
        writer.finish()
    }
}

/// Numbers the distinct words, and keeps the term of each.
#[derive(Default)]
struct Vocabulary {
    short: HashMap<ShortWord, u32>,
    long: HashMap<Box<str>, u32>,
    terms: Terms,
}

#[derive(Default)]
struct Terms {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Terms {
    #[inline(never)]
    fn add(&mut self, analyzer: Analyzer, word: &str) -> u32 {
        let Some(term) = term_of(analyzer, word) else { return STOP };
        self.bytes.extend_from_slice(term.as_bytes());
        self.ends.push(self.bytes.len());
        self.ends.len() as u32 - 1
    }

    fn get(&self, word: u32) -> &[u8] {
        let start = word.checked_sub(1).map_or(0, |before| self.ends[before as usize]);
        &self.bytes[start..self.ends[word as usize]]
    }
}

impl Vocabulary {
    #[inline]
    fn number(&mut self, analyzer: Analyzer, word: &str) -> u32 {
        if let Some(short) = ShortWord::new(word.as_bytes()) {
            return match self.short.get(&short) {
                Some(&number) => number,
                None => *self.short.entry(short).or_insert(self.terms.add(analyzer, word)),
            };
        }
        match self.long.get(word) {
            Some(&number) => number,
            None => *self.long.entry(word.into()).or_insert(self.terms.add(analyzer, word)),
        }
    }

    /// The distinct terms in order, and each word's place among them. Words with one stem share a place.
    fn sorted_terms(&self) -> (Vec<&[u8]>, Vec<u32>) {
        let term = |word| self.terms.get(word);
        let mut words: Vec<_> = (0..self.terms.ends.len() as u32).map(|word| (head(term(word)), word)).collect();
        words.sort_unstable_by_key(|&(head, _)| head);
        words.chunk_by_mut(|a, b| a.0 == b.0).for_each(|tied| tied.sort_unstable_by_key(|&(_, word)| term(word)));
        let (mut terms, mut places) = (Vec::with_capacity(words.len()), vec![0; words.len()]);
        for same in words.chunk_by(|a, b| a.0 == b.0 && term(a.1) == term(b.1)) {
            same.iter().for_each(|&(_, word)| places[word as usize] = terms.len() as u32);
            terms.push(term(same[0].1));
        }
        (terms, places)
    }
}

/// A word of at most 15 bytes and its length, packed so that hashing and comparing follow no pointer.
#[derive(PartialEq, Eq, Hash)]
struct ShortWord(u64, u64);

impl ShortWord {
    /// Two loads that may overlap cover the word, which is cheaper than a copy of varying length.
    #[inline]
    fn new(word: &[u8]) -> Option<Self> {
        let (first, last) = match word.len() {
            16.. => return None,
            8.. => (u64::from_le_bytes(*word.first_chunk()?), u64::from_le_bytes(*word.last_chunk()?)),
            4.. => (
                u32::from_le_bytes(*word.first_chunk()?).into(),
                u64::from(u32::from_le_bytes(*word.last_chunk()?)) << 8,
            ),
            length => (u64::from(*word.first()?) << 8 | u64::from(word[length / 2]), u64::from(*word.last()?) << 8),
        };
        // The low byte of `last` is either empty or also in `first`.
        Some(Self(first, last & !0xff | word.len() as u64))
    }
}
