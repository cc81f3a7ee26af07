//! The postings of a prefix that many tokens begin with, merged once and cached.
//!
//! Everyone's first keystrokes are such prefixes, and opening thousands of short lists costs far more than reading them.

use std::sync::Arc;

use lockstep_model::{Corrupt, RowMask};

use super::TextIndex;
use super::lanes::from_row;
use super::occurrences::in_order;

/// A prefix with more tokens than this is broad.
pub(super) const FEW_TOKENS: usize = if cfg!(test) { 2 } else { 8 };

/// A prefix that one row in this many holds gets a frequency for every row.
const DENSE: usize = if cfg!(test) { 3 } else { 32 };

pub(crate) struct BroadPrefix {
    /// Each row, with the frequency of its most frequent token.
    pub(super) postings: Vec<(u32, u32)>,
    /// The same, in the order that a threshold wants: those with a frequency above one, and then the others by length.
    pub weightiest_first: Vec<(u32, u32)>,
    /// The same by row, with zero for the rest. Empty if few rows hold it, or a frequency does not fit.
    pub(super) frequencies: Vec<u8>,
    /// Each row and position, in ascending order.
    occurrences: Vec<(u32, u32)>,
}

impl TextIndex {
    pub(super) fn broad_prefix(&self, start: &str) -> Result<Arc<BroadPrefix>, Corrupt> {
        let merge = || {
            let apart = self.holders_of(self.expand(start, None, usize::MAX)?);
            let (all, mut postings) = (RowMask::all(self.rows() as usize), Vec::new());
            apart.for_each_in(&all, |row, frequency| postings.push((row, frequency)))?;
            postings.sort_unstable_by_key(|&(row, frequency)| in_order(row, !frequency));
            postings.dedup_by_key(|&mut (row, _)| row);
            postings.shrink_to_fit();
            let (lengths, mut weightiest_first) = (self.lengths()?, postings.clone());
            weightiest_first
                .sort_by_cached_key(|&(row, frequency)| in_order((frequency == 1).into(), lengths.get(row)));
            let frequencies = by_row(&postings, all.universe()).unwrap_or_default();
            Ok(BroadPrefix { postings, weightiest_first, frequencies, occurrences: self.occurrences(&apart.entries)? })
        };
        self.cached("broad prefix", start.as_bytes(), merge, BroadPrefix::bytes)
    }
}

fn by_row(postings: &[(u32, u32)], rows: usize) -> Option<Vec<u8>> {
    let mut frequencies = (postings.len() * DENSE >= rows).then(|| vec![0; rows])?;
    for &(row, frequency) in postings {
        frequencies[row as usize] = frequency.try_into().ok()?;
    }
    Some(frequencies)
}

impl BroadPrefix {
    fn bytes(&self) -> usize {
        size_of::<(u32, u32)>() * (2 * self.postings.len() + self.occurrences.capacity()) + self.frequencies.len()
    }

    /// `rows` must ascend.
    pub(super) fn occurrences_among(&self, mut rows: &[u32]) -> Vec<(u32, u32)> {
        let (mut found, mut rest) = (Vec::new(), &self.occurrences[..]);
        while let Some(&(next, _)) = rest.first() {
            rows = from_row(rows, next, |&row| row);
            let Some(&row) = rows.first() else { break };
            rest = from_row(rest, row, |pair| pair.0);
            let (own, later) = rest.split_at(rest.iter().take_while(|&&(other, _)| other == row).count());
            found.extend_from_slice(own);
            rest = later;
        }
        found
    }
}
