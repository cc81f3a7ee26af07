//! The postings of a prefix that many tokens begin with, merged once and cached.
//!
//! Everyone's first keystrokes are such prefixes, and opening thousands of short lists costs far more than reading them.

use std::cmp::Reverse;
use std::sync::Arc;

use lockstep_model::{Corrupt, RowMask};

use super::lanes::from_row;
use super::{Holders, TextIndex};

/// A prefix with more tokens than this is broad.
pub(super) const FEW_TOKENS: usize = if cfg!(test) { 2 } else { 8 };

pub(super) struct BroadPrefix {
    /// Each row, with the frequency of its most frequent token.
    pub postings: Vec<(u32, u32)>,
    /// Each row and position, in ascending order.
    occurrences: Vec<(u32, u32)>,
}

impl TextIndex {
    pub(super) fn broad_prefix(&self, start: &str) -> Result<Arc<BroadPrefix>, Corrupt> {
        let merge = || {
            let apart = Holders { index: self, entries: self.expand(start, None, usize::MAX)?, broad: None };
            let (all, mut postings) = (RowMask::all(self.rows() as usize), Vec::new());
            apart.for_each_in(&all, |row, frequency| postings.push((row, frequency)))?;
            postings.sort_unstable_by_key(|&(row, frequency)| (row, Reverse(frequency)));
            postings.dedup_by_key(|&mut (row, _)| row);
            Ok(BroadPrefix { postings, occurrences: apart.occurrences_in(&all)? })
        };
        let bytes = |it: &BroadPrefix| size_of::<(u32, u32)>() * (it.postings.capacity() + it.occurrences.capacity());
        self.cached("broad prefix", start.as_bytes(), merge, bytes)
    }
}

impl BroadPrefix {
    pub fn occurrences_in(&self, mask: &RowMask) -> Vec<(u32, u32)> {
        let (mut found, mut rest) = (Vec::new(), &self.occurrences[..]);
        while let Some(row) = rest.first().and_then(|&(row, _)| mask.first_in(row..u32::MAX)) {
            rest = from_row(rest, row);
            let (own, later) = rest.split_at(rest.iter().take_while(|&&(other, _)| other == row).count());
            found.extend_from_slice(own);
            rest = later;
        }
        found
    }
}
