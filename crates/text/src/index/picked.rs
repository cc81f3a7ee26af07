//! The rows that a step of a search is about.

use lockstep_model::RowMask;

/// As a mask, against which the postings of a short list are tested, and as a list, to look each up in a long one.
pub(crate) struct Picked {
    mask: RowMask,
    rows: Vec<u32>,
}

impl Picked {
    pub fn new(mask: RowMask) -> Self {
        let mut rows = Vec::with_capacity(128);
        // Most words are empty, which this loop passes sooner than the mask's own iterator does.
        for (number, mut bits) in (0..).zip(mask.words().iter().copied()) {
            while bits != 0 {
                rows.push(number * 64 + bits.trailing_zeros());
                bits &= bits - 1;
            }
        }
        Self { mask, rows }
    }

    /// `rows` may have repeats, in any order. They must be the source's, since the mask reaches to the last.
    pub fn from_rows(mut rows: Vec<u32>) -> Self {
        rows.sort_unstable();
        rows.dedup();
        let universe = rows.last().map_or(0, |&last| last as usize + 1);
        Self { mask: RowMask::from_rows(universe, rows.iter().copied()), rows }
    }

    pub fn mask(&self) -> &RowMask {
        &self.mask
    }

    /// In ascending order.
    pub fn rows(&self) -> &[u32] {
        &self.rows
    }
}
