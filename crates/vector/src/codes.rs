//! The cells and codes of one source's rows, in a form that is scanned where it lies.
//!
//! Invariant: the bytes are a function of the codebook and the rows, however they were produced.
//!
//! Rows take *slots* in (cell, row) order, and 32 slots form a block. Cells are not padded to whole
//! blocks, so a source of a few rows stays small. A row without a vector has no slot.
//!
//! | section | holds, little-endian |
//! |---|---|
//! | header, 64 bytes | format `u32`, slots `u32`, the codebook's fingerprint `u64` |
//! | blocks | 16 bytes for each subspace |
//! | rows | the row in each slot, `u32` |
//! | cell starts | the first slot of each cell, then the number of slots, `u32` |

use std::ops::Range;

use lockstep_model::{Blob, Corrupt};

use crate::codebook::{Codebook, point_of};
use crate::kernel::{BLOCK_ROWS, nibble_of};

const FORMAT: u32 = 1;
/// A whole cache line, so that blocks are aligned if the file is.
const HEADER_BYTES: usize = 64;
const SUBSPACE_BYTES: usize = BLOCK_ROWS / 2;

/// Where the sections lie.
#[derive(Clone, Copy, Debug)]
struct Layout {
    slots: usize,
    block_bytes: usize,
    rows_at: usize,
    starts_at: usize,
    end: usize,
}

impl Layout {
    fn new(codebook: &Codebook, slots: usize) -> Self {
        let block_bytes = codebook.quantizer.subspaces() * SUBSPACE_BYTES;
        let rows_at = HEADER_BYTES + slots.div_ceil(BLOCK_ROWS) * block_bytes;
        let starts_at = rows_at + 4 * slots;
        Self { slots, block_bytes, rows_at, starts_at, end: starts_at + 4 * (codebook.cell_count() + 1) }
    }

    /// The bytes of the blocks that hold `slots`.
    fn blocks(&self, slots: &Range<usize>) -> Range<usize> {
        let at = |block| HEADER_BYTES + block * self.block_bytes;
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
    /// Opens what an [`Encoder`] or [`Codes::merge`] wrote with the same codebook.
    pub fn open(codebook: &Codebook, blob: Blob) -> Result<Self, Corrupt> {
        let header = blob.read(0..16)?;
        let (format, slots) = (u32_at(header, 0), u32_at(header, 1));
        if format != FORMAT {
            return Err(blob.corrupt(format!("its vector codes have format {format}, and this build reads {FORMAT}")));
        }
        if header[8..] != codebook.fingerprint.to_le_bytes() {
            return Err(blob.corrupt("its vector codes belong to another codebook"));
        }
        let layout = Layout::new(codebook, slots as usize);
        if layout.end != blob.len() {
            return Err(blob.corrupt(format!("{slots} vector codes take {} bytes, not {}", layout.end, blob.len())));
        }
        Ok(Self { blob, layout })
    }

    /// The codes of a source made from `inputs`. `new_row(input, row)` is where a row went, if it was kept.
    pub fn merge(
        codebook: &Codebook,
        inputs: &[&Codes],
        new_row: &dyn Fn(usize, u32) -> Option<u32>,
    ) -> Result<Vec<u8>, Corrupt> {
        let mut kept = Vec::new();
        for (number, input) in inputs.iter().enumerate() {
            for cell in 0..codebook.cell_count() as u32 {
                let slots = input.slots_of(cell)?;
                for (slot, row) in slots.clone().zip(input.rows_in(&slots)?) {
                    let row = new_row(number, u32::from_le_bytes(*row));
                    kept.extend(row.map(|row| Entry { cell, row, origin: (number as u32, slot as u32) }));
                }
            }
        }
        let blocks = inputs.iter().map(|input| input.blob.read(HEADER_BYTES..input.layout.rows_at));
        let blocks = blocks.collect::<Result<Vec<_>, _>>()?;
        Ok(write(codebook, kept, &blocks))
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
        let at = self.layout.starts_at + 4 * cell as usize;
        let bounds = self.blob.read(at..at + 8)?;
        let (start, end) = (u32_at(bounds, 0) as usize, u32_at(bounds, 1) as usize);
        if start > end || end > self.layout.slots {
            return Err(self.blob.corrupt(format!("cell {cell} lies outside its vector codes")));
        }
        Ok(start..end)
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

/// Encodes the rows of one source.
pub struct Encoder<'a> {
    codebook: &'a Codebook,
    entries: Vec<Entry>,
    /// The codes so far, in the order of their arrival.
    blocks: Vec<u8>,
}

impl<'a> Encoder<'a> {
    pub fn new(codebook: &'a Codebook) -> Self {
        Self { codebook, entries: Vec::new(), blocks: Vec::new() }
    }

    /// Adds a row that has a vector, which must have the codebook's dimensions.
    pub fn push(&mut self, row: u32, vector: &[f32]) {
        debug_assert_eq!(vector.len(), self.codebook.dimensions());
        let point = point_of(self.codebook.metric, vector);
        let (slot, code) = (self.entries.len(), self.codebook.quantizer.encode(&point));
        self.blocks.resize((slot / BLOCK_ROWS + 1) * code.len() * SUBSPACE_BYTES, 0);
        put_code(&mut self.blocks, slot, code.into_iter());
        self.entries.push(Entry { cell: self.codebook.cells.assign(&point), row, origin: (0, slot as u32) });
    }

    /// The bytes for [`Codes::open`].
    pub fn finish(self) -> Vec<u8> {
        write(self.codebook, self.entries, &[&self.blocks])
    }
}

/// A row to be written.
struct Entry {
    cell: u32,
    row: u32,
    /// Which run of blocks has its code, and in which slot.
    origin: (u32, u32),
}

fn write(codebook: &Codebook, mut entries: Vec<Entry>, origins: &[&[u8]]) -> Vec<u8> {
    entries.sort_unstable_by_key(|entry| u64::from(entry.cell) << 32 | u64::from(entry.row));
    let layout = Layout::new(codebook, entries.len());
    let mut bytes = Vec::with_capacity(layout.end);
    bytes.extend([FORMAT, entries.len() as u32].into_iter().flat_map(u32::to_le_bytes));
    bytes.extend(codebook.fingerprint.to_le_bytes());
    bytes.resize(layout.rows_at, 0);
    for (slot, Entry { origin, .. }) in entries.iter().enumerate() {
        let code = get_code(origins[origin.0 as usize], origin.1 as usize, codebook.quantizer.subspaces());
        put_code(&mut bytes[HEADER_BYTES..], slot, code);
    }
    bytes.extend(entries.iter().flat_map(|entry| entry.row.to_le_bytes()));
    let mut start = 0;
    for cell in 0..=codebook.cell_count() as u32 {
        start += entries[start..].iter().take_while(|entry| entry.cell < cell).count();
        bytes.extend((start as u32).to_le_bytes());
    }
    bytes
}

fn get_code(blocks: &[u8], slot: usize, subspaces: usize) -> impl ExactSizeIterator<Item = u8> {
    let (byte, shift) = nibble_of(slot % BLOCK_ROWS);
    let block = &blocks.as_chunks::<SUBSPACE_BYTES>().0[slot / BLOCK_ROWS * subspaces..][..subspaces];
    block.iter().map(move |words| words[byte] >> shift & 15)
}

/// Writes a code into a slot that is still zero.
fn put_code(blocks: &mut [u8], slot: usize, code: impl ExactSizeIterator<Item = u8>) {
    let (byte, shift) = nibble_of(slot % BLOCK_ROWS);
    let block = &mut blocks.as_chunks_mut::<SUBSPACE_BYTES>().0[slot / BLOCK_ROWS * code.len()..];
    block.iter_mut().zip(code).for_each(|(words, word)| words[byte] |= word << shift);
}

#[cfg(test)]
mod tests {
    use lockstep_model::Metric;
    use rand::prelude::*;

    use super::*;
    use crate::Budget;
    use crate::testing::{Case, coded};

    #[test]
    fn merging_codes_equals_encoding_the_merged_rows() {
        let case = Case::new(2, Metric::L2, 70, 600);
        for seed in 0..40 {
            let mut rng = StdRng::seed_from_u64(seed);
            let sources = case.scatter(&mut rng);
            let inputs: Vec<Codes> = sources.iter().map(|keys| case.codes(keys)).collect();
            let kept: Vec<usize> = (0..case.rows.len()).filter(|_| rng.random_ratio(seed as u32, 40)).collect();
            let new_row = |input: usize, row: u32| kept.binary_search(&sources[input][row as usize]).ok();
            let merged = Codes::merge(&case.codebook, &Vec::from_iter(&inputs), &|input, row| {
                new_row(input, row).map(|row| row as u32)
            });
            assert_eq!(merged.unwrap(), case.encode(&kept), "seed {seed}");
        }
    }

    #[test]
    fn damaged_codes_never_panic_and_foreign_ones_are_refused() {
        let case = Case::new(3, Metric::Dot, 3, 600);
        let bytes = case.encode(&Vec::from_iter(0..40));
        let foreign = Case::new(4, Metric::Dot, 3, 600).codebook;
        assert!(Codes::open(&foreign, Blob::in_memory(bytes.clone())).unwrap_err().reason.contains("another codebook"));
        for at in 0..bytes.len() {
            assert!(Codes::open(&case.codebook, Blob::in_memory(bytes[..at].to_vec())).is_err());
            let mut damaged = bytes.clone();
            damaged[at] ^= 0x81;
            let Ok(codes) = Codes::open(&case.codebook, Blob::in_memory(damaged)) else { continue };
            let mask = lockstep_model::RowMask::all(40);
            let budget = Budget { candidates: 40, shortlist: 40 };
            if let Ok(found) = case.codebook.shortlist(&case.rows[0], &[coded(0, &codes, &mask)], budget) {
                assert!(found.rows.iter().all(|address| address.row < 40));
            }
        }
    }
}
