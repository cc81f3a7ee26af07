//! The cells and codes of one source's rows, in a form that is scanned where it lies.
//!
//! Invariant: the bytes are a function of the codebook and the rows, however they were produced.
//!
//! A row takes a *slot* in each of its cells, in (cell, row) order, and 32 slots form a block. Cells are not padded to
//! whole blocks, so a source of a few rows stays small. A row without a vector has no slot.
//!
//! | section | holds, little-endian |
//! |---|---|
//! | header, 64 bytes | format `u32`, slots `u32`, the codebook's fingerprint `u64` |
//! | blocks | 16 bytes for each subspace; from format 2, the slots' [`Terms`] after them |
//! | rows | the row in each slot, `u32` |
//! | cell starts | the first slot of each cell, then the number of slots, `u32` |
//!
//! From format 2, a source with far fewer slots than there are cells lists the cell of each slot in place of the starts.

use std::ops::Range;

use lockstep_env::give_way_at;
use lockstep_model::{Blob, Corrupt};

use crate::kernel::{BLOCK_ROWS, TERM_BYTES, nibble_of};

/// A whole cache line, so that blocks are aligned if the file is.
const HEADER_BYTES: usize = 64;
const SUBSPACE_BYTES: usize = BLOCK_ROWS / 2;
/// With this many cells for each slot, the cell starts would take more room than the codes.
const SPARSE: usize = 16;

/// What the layout of codes takes from their codebook.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub format: u32,
    pub fingerprint: u64,
    pub cells: usize,
    pub subspaces: usize,
}

impl Shape {
    fn has_terms(&self) -> bool {
        self.format > 1
    }

    fn code_bytes(&self) -> usize {
        self.subspaces * SUBSPACE_BYTES
    }

    pub fn block_bytes(&self) -> usize {
        self.code_bytes() + if self.has_terms() { TERM_BYTES } else { 0 }
    }

    fn code(&self, blocks: &[u8], slot: usize) -> impl Iterator<Item = u8> {
        let (byte, shift) = nibble_of(slot % BLOCK_ROWS);
        let block = &blocks[slot / BLOCK_ROWS * self.block_bytes()..][..self.code_bytes()];
        block.as_chunks::<SUBSPACE_BYTES>().0.iter().map(move |words| words[byte] >> shift & 15)
    }

    fn terms(&self, blocks: &[u8], slot: usize) -> Option<Terms> {
        self.has_terms().then(|| Terms(self.term_places(slot).map(|at| blocks[at..].as_chunks().0[0])))
    }

    /// Fills a slot that is still zero.
    fn put(&self, blocks: &mut [u8], slot: usize, code: impl Iterator<Item = u8>, terms: Option<Terms>) {
        let (byte, shift) = nibble_of(slot % BLOCK_ROWS);
        let block = &mut blocks[slot / BLOCK_ROWS * self.block_bytes()..][..self.code_bytes()];
        let subspaces = block.as_chunks_mut::<SUBSPACE_BYTES>().0.iter_mut();
        subspaces.zip(code).for_each(|(words, word)| words[byte] |= word << shift);
        for (at, term) in self.term_places(slot).into_iter().zip(terms.into_iter().flat_map(|terms| terms.0)) {
            blocks[at..at + 4].copy_from_slice(&term);
        }
    }

    fn term_places(&self, slot: usize) -> [usize; 2] {
        let first = slot / BLOCK_ROWS * self.block_bytes() + self.code_bytes() + 4 * (slot % BLOCK_ROWS);
        [first, first + TERM_BYTES / 2]
    }
}

/// What turns a slot's sum into a bound: see [`Coefficients`](crate::kernel::Coefficients).
#[derive(Clone, Copy)]
pub(crate) struct Terms([[u8; 4]; 2]);

impl Terms {
    pub fn new(bias: f32, scale: f32, error: f32) -> Self {
        let factors = Self::rounded(scale).to_bits() | Self::rounded(error).to_bits() >> 16;
        Self([bias.to_le_bytes(), factors.to_le_bytes()])
    }

    /// A scale or an error as it is stored, in the upper half of a float's bits.
    pub fn rounded(factor: f32) -> f32 {
        f32::from_bits(factor.to_bits() & !0xFFFF)
    }
}

/// Where the sections lie.
#[derive(Clone, Copy, Debug)]
struct Layout {
    shape: Shape,
    slots: usize,
    is_sparse: bool,
    rows_at: usize,
    cells_at: usize,
    end: usize,
}

impl Layout {
    fn new(shape: Shape, slots: usize) -> Self {
        let rows_at = HEADER_BYTES + slots.div_ceil(BLOCK_ROWS) * shape.block_bytes();
        let (cells_at, is_sparse) = (rows_at + 4 * slots, shape.has_terms() && slots * SPARSE < shape.cells);
        let end = cells_at + 4 * if is_sparse { slots } else { shape.cells + 1 };
        Self { shape, slots, is_sparse, rows_at, cells_at, end }
    }

    /// The bytes of the blocks that hold `slots`.
    fn blocks(&self, slots: &Range<usize>) -> Range<usize> {
        let at = |block| HEADER_BYTES + block * self.shape.block_bytes();
        at(slots.start / BLOCK_ROWS)..at(slots.end.div_ceil(BLOCK_ROWS))
    }
}

#[derive(Clone, Debug)]
pub struct Codes {
    blob: Blob,
    layout: Layout,
}

/// One source's part of one cell.
pub(crate) struct Cell<'a> {
    /// The blocks that the cell touches. The first and last may hold other cells' rows too.
    pub blocks: &'a [u8],
    /// The slots of the first block that belong to earlier cells.
    pub skipped: usize,
    pub rows: &'a [[u8; 4]],
}

impl Codes {
    pub(crate) fn open(shape: Shape, blob: Blob) -> Result<Self, Corrupt> {
        let header = blob.read(0..16)?;
        let (format, slots) = (u32_at(header, 0), u32_at(header, 1));
        if format != shape.format || header[8..] != shape.fingerprint.to_le_bytes() {
            return Err(blob.corrupt("its vector codes belong to another codebook"));
        }
        let layout = Layout::new(shape, slots as usize);
        if layout.end != blob.len() {
            return Err(blob.corrupt(format!("{slots} vector codes take {} bytes, not {}", layout.end, blob.len())));
        }
        Ok(Self { blob, layout })
    }

    /// The codes of a source made from `inputs`, of which there is at least one, all of one codebook.
    /// `new_row(input, row)` is where a row went, if it was kept.
    pub fn merge(inputs: &[&Codes], new_row: &dyn Fn(usize, u32) -> Option<u32>) -> Result<Vec<u8>, Corrupt> {
        let mut kept = Vec::new();
        for (number, input) in inputs.iter().enumerate() {
            let rows = input.rows_in(&(0..input.layout.slots))?;
            for (slot, (cell, row)) in input.cell_of_each_slot()?.into_iter().zip(rows).enumerate() {
                let row = new_row(number, u32::from_le_bytes(*row));
                kept.extend(row.map(|row| Entry { cell, row, origin: (number as u32, slot as u32) }));
            }
        }
        let blocks = inputs.iter().map(|input| input.blob.read(HEADER_BYTES..input.layout.rows_at));
        let blocks = blocks.collect::<Result<Vec<_>, _>>()?;
        Ok(write(inputs[0].layout.shape, kept, &blocks))
    }

    #[inline]
    pub(crate) fn cell(&self, cell: u32) -> Result<Option<Cell<'_>>, Corrupt> {
        let slots = self.slots_of(cell)?;
        if slots.is_empty() {
            return Ok(None);
        }
        let blocks = self.blob.read(self.layout.blocks(&slots))?;
        Ok(Some(Cell { blocks, skipped: slots.start % BLOCK_ROWS, rows: self.rows_in(&slots)? }))
    }

    #[inline]
    fn slots_of(&self, cell: u32) -> Result<Range<usize>, Corrupt> {
        if self.layout.is_sparse {
            let cells = self.listed_cells()?;
            let start = cells.partition_point(|other| u32::from_le_bytes(*other) < cell);
            return Ok(start..start + cells[start..].iter().take_while(|other| **other == cell.to_le_bytes()).count());
        }
        let at = self.layout.cells_at + 4 * cell as usize;
        let bounds = self.blob.read(at..at + 8)?;
        let (start, end) = (u32_at(bounds, 0) as usize, u32_at(bounds, 1) as usize);
        if start > end || end > self.layout.slots {
            return Err(self.blob.corrupt(format!("cell {cell} lies outside its vector codes")));
        }
        Ok(start..end)
    }

    fn listed_cells(&self) -> Result<&[[u8; 4]], Corrupt> {
        Ok(self.blob.read(self.layout.cells_at..self.layout.end)?.as_chunks().0)
    }

    fn cell_of_each_slot(&self) -> Result<Vec<u32>, Corrupt> {
        if self.layout.is_sparse {
            return Ok(self.listed_cells()?.iter().copied().map(u32::from_le_bytes).collect());
        }
        let mut cells = Vec::with_capacity(self.layout.slots);
        for cell in 0..self.layout.shape.cells as u32 {
            cells.resize(self.slots_of(cell)?.end, cell);
        }
        Ok(cells)
    }

    #[inline]
    fn rows_in(&self, slots: &Range<usize>) -> Result<&[[u8; 4]], Corrupt> {
        let at = |slot| self.layout.rows_at + 4 * slot;
        Ok(self.blob.read(at(slots.start)..at(slots.end))?.as_chunks().0)
    }
}

#[inline]
fn u32_at(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[index])
}

/// Takes the slots of one source in any order.
pub(crate) struct CodeWriter {
    shape: Shape,
    entries: Vec<Entry>,
    /// The codes so far, in the order of their arrival.
    blocks: Vec<u8>,
}

impl CodeWriter {
    pub fn new(shape: Shape) -> Self {
        Self { shape, entries: Vec::new(), blocks: Vec::new() }
    }

    pub fn push(&mut self, cell: u32, row: u32, code: &[u8], terms: Option<Terms>) {
        let slot = self.entries.len();
        self.blocks.resize((slot / BLOCK_ROWS + 1) * self.shape.block_bytes(), 0);
        self.shape.put(&mut self.blocks, slot, code.iter().copied(), terms);
        self.entries.push(Entry { cell, row, origin: (0, slot as u32) });
    }

    pub fn finish(self) -> Vec<u8> {
        write(self.shape, self.entries, &[&self.blocks])
    }
}

/// A slot to be written.
struct Entry {
    cell: u32,
    row: u32,
    /// Which run of blocks has its code, and in which slot.
    origin: (u32, u32),
}

fn write(shape: Shape, mut entries: Vec<Entry>, origins: &[&[u8]]) -> Vec<u8> {
    entries.sort_unstable_by_key(|entry| u64::from(entry.cell) << 32 | u64::from(entry.row));
    let layout = Layout::new(shape, entries.len());
    let mut bytes = Vec::with_capacity(layout.end);
    bytes.extend([shape.format, entries.len() as u32].into_iter().flat_map(u32::to_le_bytes));
    bytes.extend(shape.fingerprint.to_le_bytes());
    bytes.resize(layout.rows_at, 0);
    for (slot, Entry { origin, .. }) in entries.iter().enumerate() {
        give_way_at(slot);
        let (blocks, from) = (origins[origin.0 as usize], origin.1 as usize);
        shape.put(&mut bytes[HEADER_BYTES..], slot, shape.code(blocks, from), shape.terms(blocks, from));
    }
    bytes.extend(entries.iter().flat_map(|entry| entry.row.to_le_bytes()));
    if layout.is_sparse {
        bytes.extend(entries.iter().flat_map(|entry| entry.cell.to_le_bytes()));
        return bytes;
    }
    let mut start = 0;
    for cell in 0..=shape.cells as u32 {
        start += entries[start..].iter().take_while(|entry| entry.cell < cell).count();
        bytes.extend((start as u32).to_le_bytes());
    }
    bytes
}
