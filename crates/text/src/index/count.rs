//! Counts what BM25 needs from one source: tokens, and the rows that hold a term.
//!
//! Invariant: the counts are exact integers, so sources can be summed in any order, and a count taken under one
//! mask can be moved to another by counting only the rows in which they differ.

use std::cell::OnceCell;
use std::sync::Arc;

use lockstep_model::simd::vectorized;
use lockstep_model::{Corrupt, RowMask};

use super::broad::{BroadPrefix, FEW_TOKENS};
use super::{END, Entries, TextIndex};
use crate::Term;

/// The rows of one index that hold a term.
pub struct Holders<'a> {
    pub(super) index: &'a TextIndex,
    /// None if `broad` stands for them.
    pub(super) entries: Entries,
    pub(super) broad: Option<Arc<BroadPrefix>>,
    /// The postings of the short lists among `entries`, list after list, once a search has read them.
    pub(super) short: OnceCell<Vec<(u32, u32)>>,
}

impl TextIndex {
    /// The total length of `rows`.
    pub fn tokens_in(&self, rows: impl IntoIterator<Item = u32>) -> Result<u64, Corrupt> {
        let lengths = self.lengths()?;
        Ok(rows.into_iter().map(|row| u64::from(lengths.get(row))).sum())
    }

    pub fn holders(&self, term: &Term) -> Result<Holders<'_>, Corrupt> {
        let (Term::Prefix { start, stem: None }, Some(_)) = (term, &self.cache) else {
            return Ok(self.holders_of(self.entries(term)?));
        };
        Ok(match self.expand(start, None, FEW_TOKENS + 1)? {
            entries if entries.len() <= FEW_TOKENS => self.holders_of(entries),
            _ => Holders { broad: Some(self.broad_prefix(start)?), ..self.holders_of(Entries::new()) },
        })
    }

    pub(super) fn holders_of(&self, entries: Entries) -> Holders<'_> {
        Holders { index: self, entries, broad: None, short: OnceCell::new() }
    }
}

impl Holders<'_> {
    /// How many postings [`Holders::count_in`] reads.
    pub fn postings(&self) -> u64 {
        self.entries.iter().map(|entry| u64::from(entry.rows)).sum::<u64>() + self.broad_postings().len() as u64
    }

    /// How many there are, hidden or not. Only a single list can tell.
    pub fn stored(&self) -> Option<u64> {
        (self.entries.len() <= 1).then(|| self.postings())
    }

    /// How many of them are in `mask`.
    pub fn count_in(&self, mask: &RowMask) -> Result<u64, Corrupt> {
        if let [entry] = &self.entries[..]
            && let Some(bitmap) = self.index.list_of(entry, false)?.bitmap()
        {
            let common = bitmap.words_from(0).zip(mask.words()).map(|(word, other)| (word & other).count_ones());
            return Ok(vectorized(
                #[inline(always)]
                || common.map(u64::from).sum(),
            ));
        }
        if self.entries.len() <= 1 {
            let mut count = self.broad_postings().iter().filter(|&&(row, _)| mask.contains(row)).count() as u64;
            self.for_each_block(|rows| count += rows.iter().map(|&row| u64::from(mask.contains(row))).sum::<u64>())?;
            return Ok(count);
        }
        let mut union = RowMask::none(mask.universe());
        self.for_each_block(|rows| rows.iter().for_each(|&row| union.insert(row)))?;
        union.intersect(mask);
        Ok(union.count() as u64)
    }

    /// How many of them are among `rows`, which must ascend. The cost follows `rows`, not the term's list.
    pub fn count_among(&self, rows: &[u32]) -> Result<u64, Corrupt> {
        if rows.is_empty() {
            return Ok(0);
        }
        let mut holds = Vec::from_iter(
            rows.iter().map(|row| self.broad_postings().binary_search_by_key(row, |&(row, _)| row).is_ok()),
        );
        for entry in &self.entries {
            let mut cursor = self.index.cursor(entry, false)?;
            let mut at = 0;
            while let Some(&row) = rows.get(at) {
                let found = cursor.seek(row);
                holds[at] |= found == row;
                at += 1;
                if rows.get(at).is_some_and(|&next| next < found) {
                    at += rows[at..].partition_point(|&next| next < found);
                }
            }
            cursor.check()?;
        }
        Ok(holds.into_iter().map(u64::from).sum())
    }

    fn broad_postings(&self) -> &[(u32, u32)] {
        self.broad.as_ref().map_or(&[], |broad| &broad.postings)
    }

    fn for_each_block(&self, mut visit: impl FnMut(&[u32])) -> Result<(), Corrupt> {
        self.entries.iter().try_for_each(|entry| {
            let mut cursor = self.index.cursor(entry, false)?;
            while cursor.block_end() != END {
                visit(cursor.block_rows());
                cursor.next_block();
            }
            cursor.check()
        })
    }
}
