//! What an approximate search is given, and what it gives back.

use lockstep_model::vectors::Vector;
use lockstep_model::{Corrupt, RowMask};

use crate::codes::{Cell, Codes};
use crate::nearest::{Address, Neighbour};

/// Fewer neighbours than this are searched for as this many: chance moves the nearest few the most.
pub(crate) const FEWEST_NEIGHBOURS: usize = 10;
/// About how many codes can be estimated in the time that it takes to measure one row.
pub(crate) const ESTIMATES_PER_MEASUREMENT: f64 = 32.0;

/// What one shard is asked for. The counts are of visible rows.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub k: usize,
    pub effort: f64,
    pub overfetch: f64,
    pub rows: usize,
    /// The rows that pass the filter.
    pub matches: usize,
}

/// The codes of one source, and which of its rows may be chosen.
pub struct CodedSource<'a> {
    /// What an [`Address`](crate::Address) calls it.
    pub number: u32,
    pub codes: &'a Codes,
    pub mask: &'a RowMask,
    /// About what share of the coded rows is in the mask. It changes only the cost, but 1 promises that all are.
    pub share: f32,
}

impl CodedSource<'_> {
    #[inline]
    pub(crate) fn has(&self, row: &[u8; 4]) -> bool {
        self.mask.contains(u32::from_le_bytes(*row))
    }

    pub(crate) fn matches_in(&self, cell: &Cell) -> usize {
        if self.share >= 1.0 {
            return cell.rows.len();
        }
        cell.rows.iter().filter(|row| self.has(row)).count()
    }
}

/// The vectors behind the codes. An error from either method ends the search.
pub trait Rows<'v> {
    type Error: From<Corrupt>;

    /// Asked once for each row that is re-ranked.
    fn vector(&mut self, address: Address) -> Result<Option<Vector<'v>>, Self::Error>;

    /// Comes before a scan of codes that takes about as long as measuring this many rows.
    fn before_scan(&mut self, rows: usize) -> Result<(), Self::Error>;
}

#[derive(Debug, Default)]
pub struct Found {
    /// As [`Nearest::finish`](crate::Nearest::finish) gives them, for `k` or more.
    pub neighbours: Vec<Neighbour>,
    pub cells: usize,
    /// The codes that were estimated.
    pub estimated: usize,
}
