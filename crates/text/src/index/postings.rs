//! The layout of one term's posting list, and its writer.
//!
//! A list is a skip table, then blocks of 128 postings: bit-packed row gaps, then bit-packed frequencies.
//! The last, short block is varints. A list with no full block has no skip table. Positions follow as
//! varint gaps that restart at each row, so a merge copies them without decoding.
//!
//! A dense term also has a [`bitmap`], between the table and the blocks. The table says where each block starts, so a
//! list without one, and a reader that knows of none, need no other format.

use bitpacking::{BitPacker, BitPacker4x};

use super::{bitmap, varint};

pub(crate) const BLOCK: usize = BitPacker4x::BLOCK_LEN;

/// The token count of each row of a source.
#[derive(Clone, Copy)]
pub(crate) struct Lengths<'a>(pub &'a [[u8; 4]]);

impl Lengths<'_> {
    #[inline]
    pub fn get(self, row: u32) -> u32 {
        self.0.get(row as usize).map_or(0, |&bytes| u32::from_le_bytes(bytes))
    }
}

/// What bounds the scores in a block, under any statistics.
///
/// BM25 grows with `tf` and falls with `length / tf`. The least ratio is a far tighter bound than the least
/// length, because the highest frequency is nearly always that of a long row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Peak {
    pub max_frequency: f32,
    pub min_length_per_occurrence: f32,
}

impl Peak {
    /// Holds for any block.
    pub const UNKNOWN: Self = Self { max_frequency: f32::INFINITY, min_length_per_occurrence: 1.0 };
}

/// A row of the skip table.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Skip {
    last_row: [u8; 4],
    /// From the end of the table.
    start: [u8; 4],
    /// 48 bits, from the list's first position.
    positions_start: [u8; 6],
    max_frequency: [u8; 4],
    min_length_per_occurrence: [u8; 4],
    pub row_bits: u8,
    pub frequency_bits: u8,
}

impl Skip {
    #[inline]
    pub fn last_row(&self) -> u32 {
        u32::from_le_bytes(self.last_row)
    }

    #[inline]
    pub fn start(&self) -> usize {
        u32::from_le_bytes(self.start) as usize
    }

    #[inline]
    pub fn frequencies_start(&self) -> usize {
        self.start() + BitPacker4x::compressed_block_size(self.row_bits)
    }

    #[inline]
    pub fn positions_start(&self) -> usize {
        let [a, b, c, d, e, f] = self.positions_start;
        u64::from_le_bytes([a, b, c, d, e, f, 0, 0]) as usize
    }

    #[inline]
    pub fn peak(&self) -> Peak {
        Peak {
            max_frequency: f32::from_le_bytes(self.max_frequency),
            min_length_per_occurrence: f32::from_le_bytes(self.min_length_per_occurrence),
        }
    }
}

pub(super) fn skip_table_bytes(postings: usize) -> usize {
    if postings < BLOCK { 0 } else { postings.div_ceil(BLOCK) * size_of::<Skip>() }
}

/// Gathers one term's postings, in ascending row order.
#[derive(Default)]
pub(super) struct ListWriter {
    rows: Vec<u32>,
    /// Each less one, so that a block of single occurrences packs into no bytes.
    repeats: Vec<u32>,
    pub positions: Vec<u8>,
    block_positions: Vec<usize>,
}

impl ListWriter {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn clear(&mut self) {
        self.rows.clear();
        self.repeats.clear();
        self.positions.clear();
        self.block_positions.clear();
    }

    /// Adds a row whose positions are already encoded.
    #[inline(always)]
    pub fn push(&mut self, row: u32, frequency: u32, positions: &[u8]) {
        if self.rows.len().is_multiple_of(BLOCK) {
            self.block_positions.push(self.positions.len());
        }
        self.rows.push(row);
        self.repeats.push(frequency.wrapping_sub(1));
        // Most rows have one byte, for which a call to copy is dear.
        match positions {
            &[only] => self.positions.push(only),
            _ => self.positions.extend_from_slice(positions),
        }
    }

    /// Adds sorted `(row, position)` pairs.
    pub fn push_occurrences(&mut self, occurrences: &[(u32, u32)]) {
        for of_row in occurrences.chunk_by(|a, b| a.0 == b.0) {
            self.push(of_row[0].0, of_row.len() as u32, &[]);
            let mut previous = 0;
            for &(_, position) in of_row {
                varint::put(&mut self.positions, (position - previous).into());
                previous = position;
            }
        }
    }

    /// Appends the skip table and the blocks, but not the positions.
    pub fn encode(&self, lengths: Lengths, out: &mut Vec<u8>) {
        if self.len() < BLOCK {
            return put_short_block(&self.rows, &self.repeats, None, out);
        }
        let table = out.len();
        let blocks = table + skip_table_bytes(self.len());
        out.resize(blocks, 0);
        bitmap::put_if_dense(&self.rows, lengths.0.len(), out);
        let (packer, mut previous) = (BitPacker4x::new(), None);
        for (number, (rows, repeats)) in self.rows.chunks(BLOCK).zip(self.repeats.chunks(BLOCK)).enumerate() {
            let start = out.len();
            let (mut row_bits, mut frequency_bits) = (0, 0);
            if rows.len() == BLOCK {
                (row_bits, frequency_bits) =
                    (packer.num_bits_strictly_sorted(previous, rows), packer.num_bits(repeats));
                out.resize(start + BitPacker4x::compressed_block_size(row_bits + frequency_bits), 0);
                let middle = start + packer.compress_strictly_sorted(previous, rows, &mut out[start..], row_bits);
                packer.compress(repeats, &mut out[middle..], frequency_bits);
            } else {
                put_short_block(rows, repeats, previous, out);
            }
            let (last_row, peak) = (rows[rows.len() - 1], peak(rows, repeats, lengths));
            let [positions_start @ .., _, _] = (self.block_positions[number] as u64).to_le_bytes();
            let skip = Skip {
                last_row: last_row.to_le_bytes(),
                start: ((start - blocks) as u32).to_le_bytes(),
                positions_start,
                max_frequency: peak.max_frequency.to_le_bytes(),
                min_length_per_occurrence: peak.min_length_per_occurrence.to_le_bytes(),
                row_bits,
                frequency_bits,
            };
            out[table + number * size_of::<Skip>()..][..size_of::<Skip>()].copy_from_slice(bytemuck::bytes_of(&skip));
            previous = Some(last_row);
        }
    }
}

fn peak(rows: &[u32], repeats: &[u32], lengths: Lengths) -> Peak {
    let mut peak = Peak { max_frequency: 1.0, min_length_per_occurrence: f32::MAX };
    for (&row, &repeats) in rows.iter().zip(repeats) {
        let frequency = repeats as f32 + 1.0;
        let ratio = lengths.get(row) as f32 / frequency;
        if frequency > peak.max_frequency {
            peak.max_frequency = frequency;
        }
        if ratio < peak.min_length_per_occurrence {
            peak.min_length_per_occurrence = ratio;
        }
    }
    peak
}

/// Each gap's low bit says whether a count of repeats follows.
fn put_short_block(rows: &[u32], repeats: &[u32], previous: Option<u32>, out: &mut Vec<u8>) {
    let mut next = previous.map_or(0, |row| row + 1);
    for (&row, &repeats) in rows.iter().zip(repeats) {
        varint::put(out, u64::from(row - next) << 1 | u64::from(repeats > 0));
        if repeats > 0 {
            varint::put(out, repeats.into());
        }
        next = row + 1;
    }
}

/// Calls `visit` with the number, the row and the repeats of each of `count` postings.
#[inline]
pub(super) fn take_short_block(
    mut bytes: &[u8],
    previous: Option<u32>,
    count: usize,
    mut visit: impl FnMut(usize, u32, u32),
) -> Option<()> {
    let mut next = previous.map_or(0, |row| u64::from(row) + 1);
    for at in 0..count {
        let gap = varint::take(&mut bytes)?;
        let row: u32 = (next + (gap >> 1)).try_into().ok()?;
        visit(at, row, if gap & 1 == 1 { varint::take(&mut bytes)? as u32 } else { 0 });
        next = u64::from(row) + 1;
    }
    Some(())
}
