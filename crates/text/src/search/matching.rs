//! Finds and counts the rows that match, without scoring them.

use std::borrow::Cow;

use lockstep_model::simd::vectorized;
use lockstep_model::{Corrupt, RowMask};

use super::intersection::Intersection;
use super::phrase::Phrase;
use super::{Searcher, next_in};
use crate::index::{Bitmap, END, List};

/// The words of bits that are combined at a time, so that they stay in the nearest cache.
const STRETCH_WORDS: usize = 512;

impl<'a> Searcher<'a> {
    /// Every row that matches.
    pub fn matches(&self) -> Result<RowMask, Corrupt> {
        match (&self.required[..], &self.query.required[..]) {
            ([], []) => self.matching_any(0..self.query.clauses.len()),
            ([], _) => Ok(self.allowed.clone().into_owned()),
            (required, _) => self.matching_all(required, true),
        }
    }

    /// How many rows match.
    pub fn count(&self) -> Result<u64, Corrupt> {
        if self.required.is_empty() {
            return Ok(self.matches()?.count() as u64);
        }
        let mut count = 0;
        match self.bitmaps_of(&self.required).filter(|_| !self.required.iter().any(|&it| self.is_phrase(it))) {
            Some(bitmaps) => common_words(&bitmaps, &self.allowed, |words| {
                count += words.iter().map(|word| u64::from(word.count_ones())).sum::<u64>();
            }),
            None => self.for_each_with_all(&self.required, true, |_| count += 1)?,
        }
        Ok(count)
    }

    /// Narrows `allowed` by each group of several clauses, rarest first so that the others can skip.
    pub(super) fn settle_groups(&mut self) -> Result<(), Corrupt> {
        let mut groups = Vec::from_iter(self.query.required.iter().filter(|group| group.len() > 1));
        groups.sort_by_cached_key(|group| group.iter().map(|&clause| self.most_rows(clause)).sum::<u64>());
        for group in groups {
            self.allowed = Cow::Owned(self.matching_any(group.iter().copied())?);
        }
        Ok(())
    }

    /// The rows where a phrase occurs: all such that are allowed, and perhaps others.
    pub(super) fn phrase_rows(&self, clause: usize) -> Result<&RowMask, Corrupt> {
        match self.phrases[clause].get() {
            Some(rows) => Ok(rows),
            None => self.matching_all(&[clause], true).map(|rows| self.phrases[clause].get_or_init(|| rows)),
        }
    }

    /// Unless it is `exact`, a phrase counts wherever all its words are.
    pub(super) fn matching_all(&self, clauses: &[usize], exact: bool) -> Result<RowMask, Corrupt> {
        let reads_positions = exact && clauses.iter().any(|&clause| self.is_phrase(clause));
        if let Some(bitmaps) = self.bitmaps_of(clauses).filter(|_| !reads_positions) {
            let mut all = Vec::with_capacity(self.allowed.words().len());
            common_words(&bitmaps, &self.allowed, |words| all.extend_from_slice(words));
            return Ok(RowMask::from_words(all, self.allowed.universe()));
        }
        let mut found = RowMask::none(self.allowed.universe());
        self.for_each_with_all(clauses, exact, |row| found.insert(row))?;
        Ok(found)
    }

    /// `None` if this source lacks one of its words.
    pub(super) fn phrase(&self, clause: usize) -> Option<Phrase<'_>> {
        let offsets = self.query.clauses[clause].slots.iter().map(|slot| slot.offset);
        let words = self.lists_of(clause).zip(offsets).map(|(list, offset)| Some((list?, offset)));
        words.collect::<Option<_>>().map(Phrase::new)
    }

    fn for_each_with_all(&self, clauses: &[usize], exact: bool, mut visit: impl FnMut(u32)) -> Result<(), Corrupt> {
        let lists = || clauses.iter().flat_map(|&clause| self.lists_of(clause));
        if lists().any(|list| list.is_none()) {
            return Ok(());
        }
        let phrases = clauses.iter().filter(|&&clause| exact && self.is_phrase(clause));
        let mut phrases = Vec::from_iter(phrases.filter_map(|&clause| self.phrase(clause)));
        Intersection::new(lists().flatten(), &self.allowed).for_each(|rows| {
            let rows = rows.iter().filter(|&&row| phrases.iter_mut().all(|phrase| phrase.occurs_in(row)));
            rows.for_each(|&row| visit(row));
        })?;
        phrases.iter().try_for_each(Phrase::check)
    }

    fn matching_any(&self, clauses: impl Iterator<Item = usize>) -> Result<RowMask, Corrupt> {
        let mut words = vec![0; self.allowed.words().len()];
        for clause in clauses {
            if self.is_phrase(clause) {
                add_words(self.phrase_rows(clause)?.words().iter().copied(), &mut words);
            } else if let Some(list) = self.lists_of(clause).next().flatten() {
                match list.bitmap() {
                    Some(bitmap) => add_words(bitmap.words_from(0), &mut words),
                    None => add_rows(list, &self.allowed, &mut words)?,
                }
            }
        }
        let mut found = RowMask::from_words(words, self.allowed.universe());
        found.intersect(&self.allowed);
        Ok(found)
    }

    /// `None` unless all their terms are dense.
    fn bitmaps_of(&self, clauses: &[usize]) -> Option<Vec<Bitmap<'_>>> {
        clauses.iter().flat_map(|&clause| self.lists_of(clause)).map(|list| list?.bitmap()).collect()
    }

    fn most_rows(&self, clause: usize) -> u64 {
        self.lists_of(clause).map(|list| list.map_or(0, |list| list.rows)).min().unwrap_or(0).into()
    }
}

/// Calls `visit` with the bits that `allowed` and all the bitmaps have, a stretch at a time.
fn common_words(bitmaps: &[Bitmap], allowed: &RowMask, mut visit: impl FnMut(&[u64])) {
    vectorized(
        #[inline(always)]
        || {
            let mut buffer = [0; STRETCH_WORDS];
            for (number, allowed) in allowed.words().chunks(STRETCH_WORDS).enumerate() {
                let common = &mut buffer[..allowed.len()];
                common.copy_from_slice(allowed);
                for bitmap in bitmaps {
                    common.iter_mut().zip(bitmap.words_from(number * STRETCH_WORDS)).for_each(|(all, its)| *all &= its);
                }
                visit(common);
            }
        },
    );
}

fn add_words(more: impl Iterator<Item = u64>, words: &mut [u64]) {
    vectorized(
        #[inline(always)]
        || words.iter_mut().zip(more).for_each(|(word, more)| *word |= more),
    );
}

/// Adds the rows of every block of `list` that may hold one of `wanted`.
fn add_rows(list: &List, wanted: &RowMask, words: &mut [u64]) -> Result<(), Corrupt> {
    let mut cursor = list.cursor();
    let mut row = next_in(wanted, 0);
    while row != END {
        cursor.skip_to(row);
        for &row in cursor.block_rows() {
            words.get_mut(row as usize / 64).into_iter().for_each(|word| *word |= 1 << (row % 64));
        }
        row = next_in(wanted, cursor.block_end().saturating_add(1));
    }
    cursor.check()
}
