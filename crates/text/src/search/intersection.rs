//! The rows that several lists all hold, a block of the rarest list at a time.
//!
//! The other sparse lists are searched with SIMD, rarest first, and each dense one is a test of a bit.

use std::ops::Range;

use lockstep_model::simd::vectorized;
use lockstep_model::{Corrupt, RowMask};

use super::next_in;
use crate::index::{BLOCK, Bitmap, Cursor, END, List};

pub(super) struct Intersection<'a> {
    /// The one that leads, and then the other sparse lists.
    pub sparse: Vec<Member<'a>>,
    dense: Vec<Bitmap<'a>>,
    allowed: &'a RowMask,
    /// No earlier row is left to look at.
    next: u32,
    pub common: Common,
}

pub(super) struct Member<'a> {
    /// Its place among the lists that were given.
    pub number: usize,
    pub cursor: Cursor<'a>,
    /// By slot, each less one.
    pub repeats: [u32; BLOCK],
}

/// The rows that remain of one block. Each has a *slot*, which stays its own as others drop out.
pub(super) struct Common {
    len: usize,
    rows: [u32; BLOCK],
    slots: [u8; BLOCK],
}

impl Common {
    #[inline(always)]
    pub fn rows(&self) -> &[u32] {
        &self.rows[..self.len]
    }

    #[inline(always)]
    pub fn slot(&self, at: usize) -> usize {
        usize::from(self.slots[at % BLOCK]) % BLOCK
    }

    /// `keep` gets each row and its slot. There is no branch on its outcome, which is as good as random.
    #[inline(always)]
    pub fn retain(&mut self, mut keep: impl FnMut(u32, usize) -> bool) {
        let mut kept = 0;
        for at in 0..self.len.min(BLOCK) {
            let (row, slot) = (self.rows[at], self.slot(at));
            (self.rows[kept % BLOCK], self.slots[kept % BLOCK]) = (row, slot as u8);
            kept += usize::from(keep(row, slot));
        }
        self.len = kept;
    }
}

impl<'a> Intersection<'a> {
    /// There must be a list.
    pub fn new(lists: impl Iterator<Item = &'a List<'a>>, allowed: &'a RowMask) -> Self {
        let mut lists = Vec::from_iter(lists.enumerate());
        lists.sort_by_key(|(_, list)| list.rows);
        let (mut sparse, mut dense) = (Vec::with_capacity(lists.len()), Vec::new());
        for (number, list) in lists {
            match list.bitmap().filter(|_| !sparse.is_empty()) {
                Some(bitmap) => dense.push(bitmap),
                None => sparse.push(Member { number, cursor: list.cursor(), repeats: [0; BLOCK] }),
            }
        }
        Self { sparse, dense, allowed, next: 0, common: Common { len: 0, rows: [0; BLOCK], slots: [0; BLOCK] } }
    }

    /// Moves the leading list to its next block that may hold a common row, and gives the rows to look at there.
    #[inline]
    pub fn next_stretch(&mut self) -> Option<Range<u32>> {
        let first = next_in(self.allowed, self.next);
        let start = self.sparse.iter_mut().fold(first, |start, member| member.cursor.earliest(start).max(start));
        let lead = &mut self.sparse[0].cursor;
        lead.skip_to(start);
        self.next = lead.block_end().max(start).saturating_add(1);
        (start != END && lead.block_end() != END).then_some(start..self.next)
    }

    /// Fills `common`, and the repeats of the sparse lists.
    pub fn intersect(&mut self, stretch: Range<u32>) {
        let (common, [lead, others @ ..]) = (&mut self.common, &mut self.sparse[..]) else { return };
        let (rows, repeats) = lead.cursor.block_postings(stretch.start, END);
        common.len = rows.len();
        common.rows[..rows.len()].copy_from_slice(rows);
        common.slots = const { slots() };
        lead.repeats[..rows.len()].copy_from_slice(repeats);
        vectorized(
            #[inline(always)]
            || {
                for &bitmap in &self.dense {
                    common.retain(|row, _| bitmap.contains(row));
                }
                for Member { cursor, repeats, .. } in others {
                    let (mut places, mut kept) = ([0; BLOCK], 0);
                    cursor.look_up(common.rows(), |at, frequency| {
                        (places[kept % BLOCK], repeats[common.slot(at)]) = (at as u8, frequency.wrapping_sub(1));
                        kept += 1;
                    });
                    for (to, &at) in places[..kept].iter().enumerate() {
                        (common.rows[to], common.slots[to]) = (common.rows[at as usize], common.slots[at as usize]);
                    }
                    common.len = kept;
                }
                common.retain(|row, _| self.allowed.contains(row));
            },
        );
    }

    /// Calls `visit` with all the common rows, a few at a time and in ascending order.
    pub fn for_each(mut self, mut visit: impl FnMut(&[u32])) -> Result<(), Corrupt> {
        while let Some(stretch) = self.next_stretch() {
            self.intersect(stretch);
            visit(self.common.rows());
        }
        self.check()
    }

    pub fn check(&self) -> Result<(), Corrupt> {
        self.sparse.iter().try_for_each(|member| member.cursor.check())
    }
}

const fn slots() -> [u8; BLOCK] {
    let (mut slots, mut slot) = ([0; BLOCK], 0);
    while slot < BLOCK {
        slots[slot] = slot as u8;
        slot += 1;
    }
    slots
}
