//! Reads a posting list forwards, decoding only the blocks, frequencies and positions that are asked for.
//!
//! Invariant: malformed bytes end the list early and are reported by [`Cursor::check`], which keeps error
//! handling out of the inner loops. Whoever uses a cursor checks it before trusting what it gave.

use std::borrow::Cow;

use bitpacking::{BitPacker, BitPacker4x};
use lockstep_model::{Blob, Corrupt};

use super::bitmap::Bitmap;
use super::block::{self, ABSENT};
use super::postings::{BLOCK, Peak, Skip, skip_table_bytes, take_short_block};
use super::varint;

/// The row of a cursor that has run out. No source has a row with this number.
pub(crate) const END: u32 = u32::MAX;

pub(super) fn malformed(origin: &Blob) -> Corrupt {
    origin.corrupt("a text index has a malformed posting list")
}

/// One term's encoded postings: in place in an index, or assembled for a prefix.
#[derive(Clone)]
pub(crate) struct List<'a> {
    pub(super) origin: &'a Blob,
    /// The number of postings.
    pub rows: u32,
    pub(super) postings: Cow<'a, [u8]>,
    /// Empty unless they were asked for.
    pub(super) positions: Cow<'a, [u8]>,
}

impl List<'_> {
    pub fn cursor(&self) -> Cursor<'_> {
        Cursor::new(self.origin, self.rows, &self.postings, &self.positions)
    }

    /// Only a dense term has one.
    pub fn bitmap(&self) -> Option<Bitmap<'_>> {
        let (skips, blocks) = sections(self.rows, &self.postings);
        bitmap_among(skips, blocks)
    }

    pub fn has_positions(&self) -> bool {
        !self.positions.is_empty()
    }
}

/// The skip table, and all that follows it.
fn sections(postings: u32, bytes: &[u8]) -> (&[Skip], &[u8]) {
    let (table, blocks) = bytes.split_at_checked(skip_table_bytes(postings as usize)).unwrap_or_default();
    (bytemuck::cast_slice(table), blocks)
}

fn bitmap_among<'a>(skips: &[Skip], blocks: &'a [u8]) -> Option<Bitmap<'a>> {
    Bitmap::open(blocks.get(..skips.first()?.start())?)
}

pub(crate) struct Cursor<'a> {
    origin: &'a Blob,
    packer: BitPacker4x,
    pub(super) postings: usize,
    skips: &'a [Skip],
    blocks: &'a [u8],
    bitmap: Option<Bitmap<'a>>,
    positions: &'a [u8],
    block: usize,
    /// The last row of `block`, or `END` past the last block.
    last_row: u32,
    /// The number of postings in `rows`; zero until the block is decoded.
    filled: usize,
    /// The current posting.
    at: usize,
    /// Padded with `END`.
    rows: [u32; BLOCK],
    repeats: [u32; BLOCK],
    /// Whether `repeats` are this block's. A short block's come with its rows.
    has_repeats: bool,
    /// A posting of this block, and the positions from its first onwards.
    unread_positions: Option<(usize, &'a [u8])>,
    damaged: bool,
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    pub(super) fn new(origin: &'a Blob, postings: u32, bytes: &'a [u8], positions: &'a [u8]) -> Self {
        let (skips, blocks) = sections(postings, bytes);
        let mut cursor = Self {
            origin,
            packer: BitPacker4x::new(),
            postings: postings as usize,
            skips,
            blocks,
            bitmap: bitmap_among(skips, blocks),
            positions,
            block: 0,
            last_row: END,
            filled: 0,
            at: 0,
            rows: [END; BLOCK],
            repeats: [0; BLOCK],
            has_repeats: false,
            unread_positions: None,
            damaged: false,
        };
        match cursor.skips.first() {
            Some(skip) => cursor.last_row = skip.last_row(),
            None if cursor.postings == 0 => {}
            None if cursor.postings < BLOCK && cursor.decode_short(blocks, None).is_some() => {}
            None => cursor.give_up(),
        }
        cursor
    }

    pub fn check(&self) -> Result<(), Corrupt> {
        if self.damaged { Err(malformed(self.origin)) } else { Ok(()) }
    }

    /// The last row of the current block, or `END`.
    #[inline]
    pub fn block_end(&self) -> u32 {
        self.last_row
    }

    /// Moves to the first block that reaches `row`, without decoding it.
    #[inline]
    pub fn skip_to(&mut self, row: u32) {
        if self.last_row < row {
            let later = self.skips.get(self.block + 1..).unwrap_or_default();
            // Long jumps go by strides.
            let mut passed = 0;
            while later.get(passed + 16).is_some_and(|skip| skip.last_row() < row) {
                passed += 16;
            }
            passed += later[passed..].iter().take_while(|skip| skip.last_row() < row).count();
            self.enter(self.block + 1 + passed);
        }
    }

    #[inline]
    pub fn next_block(&mut self) {
        self.enter(self.block + 1);
    }

    #[inline]
    fn enter(&mut self, block: usize) {
        self.last_row = self.skips.get(block).map_or(END, Skip::last_row);
        (self.block, self.filled, self.at, self.has_repeats, self.unread_positions) = (block, 0, 0, false, None);
    }

    /// No posting lies from `row` up to the result. Decodes nothing, so the result need not be a posting.
    #[inline]
    pub fn earliest(&mut self, row: u32) -> u32 {
        self.skip_to(row);
        if self.filled == 0 && self.last_row != END { row } else { self.seek(row) }
    }

    /// Moves to the first posting at or after `row`, and gives its row or `END`. Targets must not go back.
    #[inline]
    pub fn seek(&mut self, row: u32) -> u32 {
        self.skip_to(row);
        if !self.decode() {
            return END;
        }
        self.at = self.rank(row);
        self.rows[self.at % BLOCK]
    }

    /// How many of the block's rows lie below `row`, which must not exceed the last of them.
    #[inline]
    fn rank(&self, row: u32) -> usize {
        block::rank(&self.rows, row)
    }

    /// Calls `visit` with the place and the frequency of each of the ascending `rows` that the list holds. As targets, they
    /// must not go back.
    #[inline(always)]
    pub fn look_up(&mut self, rows: &[u32], mut visit: impl FnMut(usize, u32)) {
        let (mut done, mut places) = (0, [0; BLOCK]);
        if let Some(bitmap) = self.bitmap {
            for stretch in rows.chunks(BLOCK) {
                // First without a branch, since whether a row has the term is as good as random.
                let mut held = 0;
                for (place, &row) in stretch.iter().enumerate() {
                    places[held % BLOCK] = place as u8;
                    held += usize::from(bitmap.contains(row));
                }
                for &place in &places[..held] {
                    let (row, place) = (stretch[usize::from(place)], done + usize::from(place));
                    let posting = bitmap.rank(row);
                    if posting / BLOCK < self.postings / BLOCK {
                        visit(place, self.packed_frequency(posting / BLOCK, posting % BLOCK));
                    } else if self.seek(row) == row {
                        visit(place, self.frequency());
                    }
                }
                done += stretch.len();
            }
            return;
        }
        while let Some(&first) = rows.get(done) {
            self.skip_to(first);
            if !self.decode() {
                return;
            }
            let later = rows[done + 1..].iter().take(BLOCK - 1).take_while(|&&row| row <= self.last_row).count();
            block::intersect(&self.rows, &rows[done..=done + later], &mut places);
            for (place, &found) in places[..=later].iter().enumerate().filter(|&(_, &found)| found != ABSENT) {
                self.at = found.into();
                visit(done + place, self.frequency());
            }
            done += 1 + later;
        }
    }

    #[inline(always)]
    fn packed_frequency(&self, block: usize, place: usize) -> u32 {
        let Some(skip) = self.skips.get(block) else { return 1 };
        let packed = self.blocks.get(skip.frequencies_start()..).unwrap_or_default();
        block::unpack_one(packed, skip.frequency_bits, place).wrapping_add(1)
    }

    /// The frequency of the posting that `seek` found.
    #[inline(always)]
    pub fn frequency(&self) -> u32 {
        match self.has_repeats {
            true => self.repeats[self.at % BLOCK].wrapping_add(1),
            false => self.packed_frequency(self.block, self.at % BLOCK),
        }
    }

    /// The rows of the current block; none past the last block.
    #[inline]
    pub fn block_rows(&mut self) -> &[u32] {
        self.decode();
        &self.rows[..self.filled]
    }

    /// The current block's rows within `start..end`, and each one's frequency less one.
    #[inline]
    pub fn block_postings(&mut self, start: u32, end: u32) -> (&[u32], &[u32]) {
        if !self.decode() || self.last_row < start {
            return (&[], &[]);
        }
        self.decode_repeats();
        let to = if self.last_row < end { self.filled } else { self.rank(end).min(self.filled) };
        let from = if self.rows[0] >= start { 0 } else { self.rank(start).min(to) };
        (&self.rows[from..to], &self.repeats[from..to])
    }

    #[inline]
    pub fn block_peak(&self) -> Peak {
        self.skips.get(self.block).map_or(Peak::UNKNOWN, Skip::peak)
    }

    /// Calls `visit` with the peak of the current block, and of each later one that may hold a row before `end`.
    #[inline]
    pub fn peaks_before(&self, end: u32, mut visit: impl FnMut(Peak)) {
        let Some(skips @ [_, ..]) = self.skips.get(self.block..) else {
            return visit(Peak::UNKNOWN);
        };
        for skip in skips {
            visit(skip.peak());
            if skip.last_row() >= end - 1 {
                break;
            }
        }
    }

    /// The positions in a row that holds the term. Rows must not go back.
    #[inline]
    pub fn positions_in(&mut self, row: u32) -> impl Iterator<Item = u32> + use<'a> {
        match self.bitmap.map(|bitmap| bitmap.rank(row)).filter(|posting| posting / BLOCK < self.postings / BLOCK) {
            Some(posting) => {
                if posting / BLOCK != self.block {
                    self.enter(posting / BLOCK);
                }
                self.at = posting % BLOCK;
            }
            None => _ = self.seek(row),
        }
        varint::running_sums(self.find_positions().unwrap_or_else(|| {
            self.give_up();
            &[]
        }))
    }

    /// Calls `visit` with the row, frequency and encoded positions of every posting.
    pub(super) fn for_each_with_positions(&mut self, mut visit: impl FnMut(u32, u32, &'a [u8])) {
        let mut unread = self.positions;
        while self.decode() {
            self.decode_repeats();
            for (&row, &repeats) in self.rows[..self.filled].iter().zip(&self.repeats) {
                match varint::take_raw(&mut unread, u64::from(repeats) + 1) {
                    Some(positions) => visit(row, repeats.wrapping_add(1), positions),
                    None => return self.give_up(),
                }
            }
            self.next_block();
        }
    }

    /// Of the current posting.
    #[inline]
    fn find_positions(&mut self) -> Option<&'a [u8]> {
        self.decode_repeats();
        let posting = self.at;
        let (from, mut unread) = match self.unread_positions {
            Some(known) => known,
            None => (0, self.positions.get(self.skips.get(self.block).map_or(0, Skip::positions_start)..)?),
        };
        let passed = self.repeats.get(from..posting)?.iter().fold(0_u32, |sum, &repeats| sum.wrapping_add(repeats));
        varint::take_raw(&mut unread, u64::from(passed) + (posting - from) as u64)?;
        self.unread_positions = Some((posting, unread));
        varint::take_raw(&mut unread, u64::from(*self.repeats.get(posting)?) + 1)
    }

    /// Decodes the current block's rows, and says whether there is such a block.
    #[inline]
    fn decode(&mut self) -> bool {
        if self.filled == 0 && self.last_row != END && self.decode_block().is_none() {
            self.give_up();
        }
        self.filled > 0
    }

    fn decode_block(&mut self) -> Option<()> {
        let skip = self.skips.get(self.block)?;
        let previous = self.block.checked_sub(1).map(|before| self.skips[before].last_row());
        let bytes = self.blocks.get(skip.start()..)?;
        if self.postings - self.block * BLOCK < BLOCK {
            self.decode_short(bytes, previous)?;
        } else {
            let packed = packed(bytes, skip.row_bits)?;
            self.packer.decompress_strictly_sorted(previous, packed, &mut self.rows, skip.row_bits);
            self.filled = BLOCK;
        }
        (self.rows[self.filled - 1] == skip.last_row()).then_some(())
    }

    fn decode_short(&mut self, bytes: &[u8], previous: Option<u32>) -> Option<()> {
        let count = self.postings % BLOCK;
        take_short_block(bytes, previous, count, |at, row, repeats| {
            (self.rows[at % BLOCK], self.repeats[at % BLOCK]) = (row, repeats);
        })?;
        self.rows[count..].fill(END);
        (self.filled, self.last_row, self.has_repeats) = (count, self.rows[count - 1], true);
        Some(())
    }

    #[inline]
    fn decode_repeats(&mut self) {
        if let Some(skip) = self.skips.get(self.block).filter(|_| !self.has_repeats) {
            match self.blocks.get(skip.frequencies_start()..).and_then(|bytes| packed(bytes, skip.frequency_bits)) {
                Some(packed) => _ = self.packer.decompress(packed, &mut self.repeats, skip.frequency_bits),
                None => self.damaged = true,
            }
            self.has_repeats = true;
        }
    }

    #[cold]
    fn give_up(&mut self) {
        self.damaged = true;
        self.enter(self.skips.len());
    }
}

/// The block of values of this width with which `bytes` begin.
fn packed(bytes: &[u8], bits: u8) -> Option<&[u8]> {
    bytes.get(..BitPacker4x::compressed_block_size(bits)).filter(|_| bits <= 32)
}
