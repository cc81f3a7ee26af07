//! The kernels in AVX2.

use std::arch::x86_64::*;

use super::sums::{LANES, padded};
use super::{BLOCK_ROWS, GROUP, QUAD};

kernel_set!(
    #[target_feature(enable = "avx2,f16c")]
    "avx2"
);

pub(super) fn detected() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

type Lanes = [__m256; 4];

#[inline]
#[target_feature(enable = "avx2")]
fn zero() -> Lanes {
    [_mm256_setzero_ps(); 4]
}

#[inline]
#[target_feature(enable = "avx2")]
fn load(values: &[f32; LANES]) -> Lanes {
    bytemuck::cast(*values)
}

#[inline]
#[target_feature(enable = "avx2")]
fn load_short(values: &[f32]) -> Lanes {
    load(&padded(values))
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn load_halves(bits: &[u16; LANES]) -> Lanes {
    let [a, b, c, d] = bytemuck::cast(*bits);
    [_mm256_cvtph_ps(a), _mm256_cvtph_ps(b), _mm256_cvtph_ps(c), _mm256_cvtph_ps(d)]
}

macro_rules! lane_by_lane {
    ($name:ident, $op:ident) => {
        #[inline]
        #[target_feature(enable = "avx2")]
        fn $name(a: Lanes, b: Lanes) -> Lanes {
            [$op(a[0], b[0]), $op(a[1], b[1]), $op(a[2], b[2]), $op(a[3], b[3])]
        }
    };
}

lane_by_lane!(add, _mm256_add_ps);
lane_by_lane!(sub, _mm256_sub_ps);
lane_by_lane!(mul, _mm256_mul_ps);

#[inline]
#[target_feature(enable = "avx2")]
fn total(lanes: Lanes) -> f32 {
    total_of_eight(_mm256_add_ps(_mm256_add_ps(lanes[0], lanes[2]), _mm256_add_ps(lanes[1], lanes[3])))
}

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn total_of_eight(eight: __m256) -> f32 {
    let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
}

#[target_feature(enable = "avx2")]
fn centroid_products(point: &[i8], centroids: &[u8], products: &mut [i32]) {
    for (group, products) in centroids.chunks_exact(point.len() * GROUP).zip(products.as_chunks_mut::<GROUP>().0) {
        let mut sums = [_mm256_setzero_si256(); 2];
        for (quad, values) in point.as_chunks::<QUAD>().0.iter().zip(group.as_chunks::<{ GROUP * QUAD }>().0) {
            let quad = _mm256_set1_epi32(bytemuck::cast(*quad));
            let values: [__m256i; 2] = bytemuck::cast(*values);
            for half in 0..2 {
                // Centroid values are below 128, so the 16-bit pair sums cannot saturate.
                let pairs = _mm256_maddubs_epi16(values[half], quad);
                sums[half] = _mm256_add_epi32(sums[half], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
            }
        }
        *products = bytemuck::cast(sums);
    }
}

#[target_feature(enable = "avx2")]
fn estimate(table: &[u8], block: &[u8], next: &[u8], limit: u16, sums: &mut [u16; BLOCK_ROWS]) -> u32 {
    let nibble = _mm256_set1_epi8(15);
    // Byte pairs are added whole, and their high bytes again by themselves, to be taken out later.
    let (mut pairs, mut highs) = ([_mm256_setzero_si256(); 2], [_mm256_setzero_si256(); 2]);
    for (number, (costs, words)) in table.as_chunks::<32>().0.iter().zip(block.as_chunks::<32>().0).enumerate() {
        super::prefetch_line(next.as_ptr().wrapping_add(32 * number).cast());
        let (costs, words): (__m256i, __m256i) = (bytemuck::cast(*costs), bytemuck::cast(*words));
        let halves = [words, _mm256_srli_epi16::<4>(words)];
        for half in 0..2 {
            let found = _mm256_shuffle_epi8(costs, _mm256_and_si256(halves[half], nibble));
            pairs[half] = _mm256_add_epi16(pairs[half], found);
            highs[half] = _mm256_add_epi16(highs[half], _mm256_srli_epi16::<8>(found));
        }
    }
    finish_estimates(pairs, highs, limit, sums)
}

/// Turns the running sums of two interleaved sets of subspaces into one sum for each row.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn finish_estimates(
    pairs: [__m256i; 2],
    highs: [__m256i; 2],
    limit: u16,
    sums: &mut [u16; BLOCK_ROWS],
) -> u32 {
    let limit = _mm256_set1_epi16(limit as i16);
    let (mut rows, mut within) = (pairs, pairs);
    for half in 0..2 {
        let lows = _mm256_sub_epi16(pairs[half], _mm256_slli_epi16::<8>(highs[half]));
        let first = _mm256_permute2x128_si256::<0x20>(lows, highs[half]);
        rows[half] = _mm256_add_epi16(first, _mm256_permute2x128_si256::<0x31>(lows, highs[half]));
        within[half] = _mm256_cmpeq_epi16(_mm256_min_epu16(rows[half], limit), rows[half]);
    }
    *sums = bytemuck::cast(rows);
    _mm256_movemask_epi8(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi16(within[0], within[1]))) as u32
}
