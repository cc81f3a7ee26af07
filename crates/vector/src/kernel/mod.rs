//! The inner loops, once for each instruction set, chosen at run time.
//!
//! Invariant: every instruction set gives the bits that `scalar` gives. Float sums use 32 fixed
//! lanes, no fused multiply-add and one reduction tree; everything else is integer or lane by lane.

#![allow(unsafe_code)]

#[macro_use]
mod sums;
#[macro_use]
mod lanewise;

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

pub(crate) const CACHE_LINE: usize = 64;
/// The values that one byte shuffle can look up, and so the words of a sub-quantizer.
pub(crate) const WORDS: usize = 16;
/// The rows whose codes are interleaved in one block.
pub(crate) const BLOCK_ROWS: usize = 32;
/// The subspaces, or the cells, that are worked on side by side.
pub(crate) const GROUP: usize = 16;
/// The dimensions of one centroid that lie together.
pub(crate) const QUAD: usize = 4;

/// What follows the codes of a block: each row's bias, and then each row's scale above its error in 16 bits apiece.
pub(crate) const TERM_BYTES: usize = 8 * BLOCK_ROWS;

/// One value from each subspace of a group.
pub(crate) type Lane = [f32; GROUP];

type BoundsKernel = unsafe fn(&[u16; BLOCK_ROWS], &[u8; TERM_BYTES], &Coefficients, f32, &mut [f32; BLOCK_ROWS]) -> u32;
type EstimateKernel = unsafe fn(&[u8], &[u8], &[u8], u16, &mut [u16; BLOCK_ROWS]) -> u32;

/// What a lookup table holds for each word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cost {
    SquaredDistance,
    NegatedProduct,
}

/// A code's cost is about `floor + step × its sum over the table`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TableScale {
    pub floor: f32,
    pub step: f32,
}

/// A row's bound is `cell + bias + scale × (sum × step + floor) − error × margin`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Coefficients {
    pub cell: f32,
    pub step: f32,
    pub floor: f32,
    pub margin: f32,
}

/// The sums of a query with a row of `T`: `f32`, or the bits of finite half-precision floats.
pub(crate) struct Sums<T> {
    squared_distance: unsafe fn(&[f32], &[T], f32) -> f32,
    product: unsafe fn(&[f32], &[T]) -> f32,
    product_and_square: unsafe fn(&[f32], &[T]) -> (f32, f32),
}

/// The kernels of one instruction set. Only [`supported`] hands one out, which makes calls safe.
pub(crate) struct Kernels {
    name: &'static str,
    pub floats: Sums<f32>,
    pub halves: Sums<u16>,
    first_lowest: unsafe fn(&[u32]) -> usize,
    bounds: BoundsKernel,
    narrow: unsafe fn(&[f32], &mut [i8]) -> f32,
    centroid_products: unsafe fn(&[i8], &[u8], &mut [i32]),
    nearest_words: unsafe fn(&[Lane], &[Lane], &mut [u8]),
    lookup_table: unsafe fn(&[Lane], &[Lane], Cost, &mut [u8]) -> TableScale,
    estimate: EstimateKernel,
}

/// The instruction sets of this CPU, slowest first.
fn supported() -> Vec<&'static Kernels> {
    let sets = [
        (true, &scalar::KERNELS),
        #[cfg(target_arch = "x86_64")]
        (avx2::detected(), &avx2::KERNELS),
        #[cfg(target_arch = "x86_64")]
        (avx512::detected(), &avx512::KERNELS),
        #[cfg(target_arch = "aarch64")]
        (neon::detected(), &neon::KERNELS),
    ];
    sets.into_iter().filter_map(|(detected, kernels)| detected.then_some(kernels)).collect()
}

pub(crate) fn kernels() -> &'static Kernels {
    static FASTEST: LazyLock<&Kernels> = LazyLock::new(|| supported().pop().unwrap_or(&scalar::KERNELS));
    *FASTEST
}

/// The name of the instruction set that this process uses.
pub fn instruction_set() -> &'static str {
    kernels().name
}

impl<T> Sums<T> {
    /// `Σ (a − b)²`, or a part of that sum as soon as one is above `limit`.
    pub fn squared_distance(&self, a: &[f32], b: &[T], limit: f32) -> f32 {
        // SAFETY: the CPU has this instruction set.
        unsafe { (self.squared_distance)(a, b, limit) }
    }

    /// `Σ a b`.
    pub fn product(&self, a: &[f32], b: &[T]) -> f32 {
        // SAFETY: the CPU has this instruction set.
        unsafe { (self.product)(a, b) }
    }

    /// `Σ a b` and `Σ b²`.
    pub fn product_and_square(&self, a: &[f32], b: &[T]) -> (f32, f32) {
        // SAFETY: the CPU has this instruction set.
        unsafe { (self.product_and_square)(a, b) }
    }
}

impl Kernels {
    /// The place of the lowest value; 0 if there is none.
    pub fn first_lowest(&self, values: &[u32]) -> usize {
        // SAFETY: the CPU has this instruction set.
        unsafe { (self.first_lowest)(values) }
    }

    /// Fills in the bound of each row of a block, and returns a bit for each that is at most `limit`.
    pub fn bounds(
        &self,
        sums: &[u16; BLOCK_ROWS],
        terms: &[u8; TERM_BYTES],
        by: &Coefficients,
        limit: f32,
        bounds: &mut [f32; BLOCK_ROWS],
    ) -> u32 {
        // SAFETY: the CPU has this instruction set.
        unsafe { (self.bounds)(sums, terms, by, limit, bounds) }
    }

    /// Rounds `values` to at most ±127 steps, and returns the size of a step.
    pub fn narrow(&self, values: &[f32], steps: &mut [i8]) -> f32 {
        // SAFETY: the CPU has this instruction set.
        unsafe { (self.narrow)(values, steps) }
    }

    /// The product of `point` with each centroid. Centroids hold values below 128, laid out as
    /// `[group][quad of dimensions][centroid in group][dimension in quad]`.
    pub fn centroid_products(&self, point: &[i8], centroids: &[u8], products: &mut [i32]) {
        // SAFETY: the CPU has this instruction set.
        unsafe { (self.centroid_products)(point, centroids, products) }
    }

    /// The first nearest word in each subspace. `point` is `[group][dimension]`, `words` is
    /// `[group][word][dimension]`, and `code` has a byte for each subspace of each group.
    pub fn nearest_words(&self, point: &[Lane], words: &[Lane], code: &mut [u8]) {
        // SAFETY: the CPU has this instruction set.
        unsafe { (self.nearest_words)(point, words, code) }
    }

    /// Fills `table`, `[subspace][word]`, with costs scaled so that no code's sum passes `u16::MAX`.
    pub fn lookup_table(&self, point: &[Lane], words: &[Lane], cost: Cost, table: &mut [u8]) -> TableScale {
        // SAFETY: the CPU has this instruction set.
        unsafe { (self.lookup_table)(point, words, cost, table) }
    }

    /// Sums `table` over the code of each row of `block`, and returns a bit for each sum that is at
    /// most `limit`. A block has 16 bytes for each of a multiple of four subspaces; see [`nibble_of`].
    /// Meanwhile it asks for `next`, the block that will follow, a line at a time so that neither holds up the other.
    pub fn estimate(&self, table: &[u8], block: &[u8], next: &[u8], limit: u16, sums: &mut [u16; BLOCK_ROWS]) -> u32 {
        // SAFETY: the CPU has this instruction set.
        unsafe { (self.estimate)(table, block, next, limit, sums) }
    }
}

/// The byte, of a subspace's 16, and the shift within it, where a block keeps the word of `row`.
/// The order is the one in which 16-bit sums of shuffled bytes come out row by row.
pub(crate) const fn nibble_of(row: usize) -> (usize, usize) {
    (row % 8 * 2 + row / 8 % 2, row / 16 * 4)
}

/// Asks for `data` to be brought into the cache.
#[inline]
pub(crate) fn prefetch<T>(data: &[T]) {
    for offset in (0..size_of_val(data)).step_by(CACHE_LINE) {
        prefetch_line(data.as_ptr().cast::<i8>().wrapping_add(offset));
    }
}

#[inline]
fn prefetch_line(_line: *const i8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch reads nothing and cannot fault.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
    }
}
