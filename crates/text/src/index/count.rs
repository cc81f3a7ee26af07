//! Counts what BM25 needs from one source: tokens, and the rows that hold a term.
//!
//! Invariant: the counts are exact integers, so sources can be summed in any order, and a count taken under one
//! mask can be moved to another by counting only the rows in which they differ.

use lockstep_model::{Corrupt, RowMask};

use super::{END, TextIndex};
use crate::Term;

impl TextIndex {
    /// The total length of `rows`.
    pub fn tokens_in(&self, rows: impl IntoIterator<Item = u32>) -> Result<u64, Corrupt> {
        let lengths = self.lengths()?;
        Ok(rows.into_iter().map(|row| u64::from(lengths.get(row))).sum())
    }

    /// How many rows hold the term, among those in `visible`, or among all that are stored.
    pub fn count_visible(&self, term: &Term, visible: Option<&RowMask>) -> Result<u64, Corrupt> {
        let entries = self.entries(term)?;
        if entries.len() > 1 {
            let mut holders = RowMask::none(self.rows() as usize);
            for entry in &entries {
                self.for_each_block(entry, |rows| rows.iter().for_each(|&row| holders.insert(row)))?;
            }
            visible.inspect(|visible| holders.intersect(visible));
            return Ok(holders.count() as u64);
        }
        let Some(entry) = entries.first() else { return Ok(0) };
        let Some(visible) = visible else { return Ok(entry.rows.into()) };
        let mut count = 0;
        self.for_each_block(entry, |rows| {
            count += rows.iter().map(|&row| u64::from(visible.contains(row))).sum::<u64>()
        })?;
        Ok(count)
    }

    /// How many of `rows`, which must ascend, hold the term. The cost follows `rows`, not the term's list.
    pub fn count_among(&self, term: &Term, rows: &[u32]) -> Result<u64, Corrupt> {
        if rows.is_empty() {
            return Ok(0);
        }
        let mut holds = vec![false; rows.len()];
        for entry in self.entries(term)? {
            let mut cursor = self.cursor(&entry, false)?;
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

    fn for_each_block(&self, entry: &super::Entry, mut visit: impl FnMut(&[u32])) -> Result<(), Corrupt> {
        let mut cursor = self.cursor(entry, false)?;
        while cursor.block_end() != END {
            visit(cursor.block_rows());
            cursor.next_block();
        }
        cursor.check()
    }
}
