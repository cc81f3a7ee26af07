//! The kernels in AVX-512, with its byte and dot-product extensions.

use std::arch::x86_64::*;

use super::avx2::{finish_estimates, total_of_eight};
use super::sums::LANES;
use super::{BLOCK_ROWS, GROUP, QUAD};

kernel_set!(
    #[target_feature(enable = "avx512f,avx512bw")]
    "avx512"
);

pub(super) fn detected() -> bool {
    is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vnni")
}

type Lanes = [__m512; 2];

#[inline]
#[target_feature(enable = "avx512f")]
fn zero() -> Lanes {
    [_mm512_setzero_ps(); 2]
}

#[inline]
#[target_feature(enable = "avx512f")]
fn load(values: &[f32; LANES]) -> Lanes {
    bytemuck::cast(*values)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn load_short(values: &[f32]) -> Lanes {
    let (present, start) = ((1_u64 << values.len().min(LANES)) - 1, values.as_ptr());
    // SAFETY: a masked load touches only the lanes of its mask, and those lie within `values`.
    unsafe {
        [
            _mm512_maskz_loadu_ps(present as u16, start),
            _mm512_maskz_loadu_ps((present >> 16) as u16, start.wrapping_add(16)),
        ]
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn load_halves(bits: &[u16; LANES]) -> Lanes {
    let [low, high] = bytemuck::cast(*bits);
    [_mm512_cvtph_ps(low), _mm512_cvtph_ps(high)]
}

macro_rules! lane_by_lane {
    ($name:ident, $op:ident) => {
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn $name(a: Lanes, b: Lanes) -> Lanes {
            [$op(a[0], b[0]), $op(a[1], b[1])]
        }
    };
}

lane_by_lane!(add, _mm512_add_ps);
lane_by_lane!(sub, _mm512_sub_ps);
lane_by_lane!(mul, _mm512_mul_ps);

#[inline]
#[target_feature(enable = "avx512f")]
fn total(lanes: Lanes) -> f32 {
    let [low, high]: [__m256; 2] = bytemuck::cast(_mm512_add_ps(lanes[0], lanes[1]));
    total_of_eight(_mm256_add_ps(low, high))
}

#[target_feature(enable = "avx512f,avx512vnni")]
fn centroid_products(point: &[i8], centroids: &[u8], products: &mut [i32]) {
    /// Independent sums, which hide the latency of the multiply.
    const CHAINS: usize = 4;
    let (quads, last_quads) = point.as_chunks::<QUAD>().0.as_chunks::<CHAINS>();
    let add_quad = |sum, quad: &[i8; QUAD], values: &[u8; GROUP * QUAD]| {
        _mm512_dpbusd_epi32(sum, bytemuck::cast(*values), _mm512_set1_epi32(bytemuck::cast(*quad)))
    };
    for (group, products) in centroids.chunks_exact(point.len() * GROUP).zip(products.as_chunks_mut::<GROUP>().0) {
        let (values, last_values) = group.as_chunks().0.as_chunks::<CHAINS>();
        let mut sums = [_mm512_setzero_si512(); CHAINS];
        for (quads, values) in quads.iter().zip(values) {
            for chain in 0..CHAINS {
                sums[chain] = add_quad(sums[chain], &quads[chain], &values[chain]);
            }
        }
        let mut sum = _mm512_add_epi32(_mm512_add_epi32(sums[0], sums[1]), _mm512_add_epi32(sums[2], sums[3]));
        for (quad, values) in last_quads.iter().zip(last_values) {
            sum = add_quad(sum, quad, values);
        }
        *products = bytemuck::cast(sum);
    }
}

#[target_feature(enable = "avx512f,avx512bw")]
fn estimate(table: &[u8], block: &[u8], next: &[u8], limit: u16, sums: &mut [u16; BLOCK_ROWS]) -> u32 {
    let nibble = _mm512_set1_epi8(15);
    let (mut pairs, mut highs) = ([_mm512_setzero_si512(); 2], [_mm512_setzero_si512(); 2]);
    for (number, (costs, words)) in table.as_chunks::<64>().0.iter().zip(block.as_chunks::<64>().0).enumerate() {
        super::prefetch_line(next.as_ptr().wrapping_add(64 * number).cast());
        let (costs, words): (__m512i, __m512i) = (bytemuck::cast(*costs), bytemuck::cast(*words));
        let halves = [words, _mm512_srli_epi16::<4>(words)];
        for half in 0..2 {
            let found = _mm512_shuffle_epi8(costs, _mm512_and_si512(halves[half], nibble));
            pairs[half] = _mm512_add_epi16(pairs[half], found);
            highs[half] = _mm512_add_epi16(highs[half], _mm512_srli_epi16::<8>(found));
        }
    }
    let fold = |wide| _mm256_add_epi16(_mm512_castsi512_si256(wide), _mm512_extracti64x4_epi64::<1>(wide));
    finish_estimates([fold(pairs[0]), fold(pairs[1])], [fold(highs[0]), fold(highs[1])], limit, sums)
}
