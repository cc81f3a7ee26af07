//! Finds rows in one block of postings, and single values in one that is still packed.

use super::postings::BLOCK;

/// The place of a row that a block lacks.
pub(super) const ABSENT: u8 = u8::MAX;
const STRIPE: usize = 16;

/// How many of the block's rows lie below `row`, which must not exceed the last of them.
#[inline(always)]
pub(super) fn rank(block: &[u32; BLOCK], row: u32) -> usize {
    // Two rounds of independent comparisons beat seven dependent ones.
    let stripes = block.as_chunks::<STRIPE>().0;
    let stripe = stripes[..7].iter().map(|stripe| usize::from(stripe[STRIPE - 1] < row)).sum::<usize>();
    stripe * STRIPE + stripes[stripe].iter().map(|&other| u32::from(other < row)).sum::<u32>() as usize
}

/// Gives each of `rows` its place in the block, or [`ABSENT`].
#[inline(always)]
pub(super) fn intersect(block: &[u32; BLOCK], rows: &[u32], places: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if lockstep_model::simd::has_avx2() {
        #[allow(unsafe_code)]
        // SAFETY: the processor has these instructions.
        return unsafe { intersect_with_avx2(block, rows, places) };
    }
    intersect_anywhere(block, rows, places);
}

fn intersect_anywhere(block: &[u32; BLOCK], rows: &[u32], places: &mut [u8]) {
    for (&row, place) in rows.iter().zip(places) {
        let rank = rank(block, row) % BLOCK;
        *place = if block[rank] == row { rank as u8 } else { ABSENT };
    }
}

/// One comparison chooses a row's stripe, and two more search it.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,bmi1")]
#[inline]
fn intersect_with_avx2(block: &[u32; BLOCK], rows: &[u32], places: &mut [u8]) {
    use std::arch::x86_64::*;

    let stripes = block.as_chunks::<STRIPE>().0;
    let ends: __m256i = bytemuck::cast(std::array::from_fn::<u32, 8, _>(|stripe| stripes[stripe][STRIPE - 1]));
    let equal = |a, b| _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_cmpeq_epi32(a, b)));
    for (&row, place) in rows.iter().zip(places) {
        let row = _mm256_set1_epi32(row as i32);
        let stripe = equal(_mm256_max_epu32(ends, row), ends).trailing_zeros() as usize % 8;
        let [low, high]: [__m256i; 2] = bytemuck::cast(stripes[stripe]);
        let found = equal(low, row) | equal(high, row) << 8;
        *place = if found == 0 { ABSENT } else { (stripe * STRIPE) as u8 + found.trailing_zeros() as u8 };
    }
}

/// The value at `place` of a block that `BitPacker4x` packed. It deals the values out to four lanes, and interleaves the lanes'
/// 32-bit words.
#[inline(always)]
pub(super) fn unpack_one(packed: &[u8], bits: u8, place: usize) -> u32 {
    let (words, start) = (packed.as_chunks().0, place / 4 * usize::from(bits));
    let word = |number: usize| words.get(4 * number + place % 4).map_or(0, |&word| u64::from(u32::from_le_bytes(word)));
    let both = word(start / 32) | word(start / 32 + 1) << 32;
    (both >> (start % 32) & ((1 << bits.min(32)) - 1)) as u32
}

#[cfg(test)]
mod tests {
    use bitpacking::{BitPacker, BitPacker4x};
    use rand::prelude::*;

    use super::*;

    #[test]
    fn both_intersections_equal_a_search_for_each_row() {
        for seed in 0..50 {
            let rng = &mut StdRng::seed_from_u64(seed);
            // Some straddle the sign bit, and some are padded.
            let (first, filled) = (*[0, (1 << 31) - 100].choose(rng).unwrap(), rng.random_range(1..200).min(BLOCK));
            let mut last = first;
            let block = std::array::from_fn(|at| {
                last += if at < filled { rng.random_range(1..4) } else { 0 };
                if at < filled { last } else { u32::MAX }
            });
            let rows = Vec::from_iter(first..=last);
            let obvious = Vec::from_iter(rows.iter().map(|row| block.binary_search(row).map_or(ABSENT, |at| at as u8)));
            for intersect in [intersect, intersect_anywhere] {
                let mut places = vec![0; rows.len()];
                intersect(&block, &rows, &mut places);
                assert_eq!(places, obvious, "seed {seed}");
            }
        }
    }

    #[test]
    fn one_value_is_unpacked_as_the_whole_block_would_be() {
        let rng = &mut StdRng::seed_from_u64(0);
        for bits in 0..=32 {
            let values: [u32; BLOCK] = std::array::from_fn(|_| (rng.random::<u64>() % (1 << bits)) as u32);
            // What follows the block must not show.
            let mut packed = [0xFF; 4 * BLOCK + 16];
            BitPacker4x::new().compress(&values, &mut packed, bits);
            assert_eq!(std::array::from_fn(|place| unpack_one(&packed, bits, place)), values, "{bits} bits");
        }
    }
}
