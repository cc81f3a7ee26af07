//! The kernels in NEON.

use std::arch::aarch64::*;

use super::sums::{LANES, padded};
use super::{BLOCK_ROWS, GROUP, QUAD};

kernel_set!(
    #[target_feature(enable = "neon")]
    "neon"
);

/// The casts between arrays and registers assume little-endian lanes.
pub(super) fn detected() -> bool {
    cfg!(target_endian = "little") && std::arch::is_aarch64_feature_detected!("neon")
}

type Lanes = [float32x4_t; 8];

#[inline]
#[target_feature(enable = "neon")]
fn zero() -> Lanes {
    [vdupq_n_f32(0.0); 8]
}

#[inline]
#[target_feature(enable = "neon")]
fn load(values: &[f32; LANES]) -> Lanes {
    bytemuck::cast(*values)
}

#[inline]
#[target_feature(enable = "neon")]
fn load_short(values: &[f32]) -> Lanes {
    load(&padded(values))
}

#[inline]
#[target_feature(enable = "neon")]
fn load_halves(bits: &[u16; LANES]) -> Lanes {
    let fours: [uint16x4_t; 8] = bytemuck::cast(*bits);
    std::array::from_fn(|at| vcvt_f32_f16(vreinterpret_f16_u16(fours[at])))
}

macro_rules! lane_by_lane {
    ($name:ident, $op:ident) => {
        #[inline]
        #[target_feature(enable = "neon")]
        fn $name(a: Lanes, b: Lanes) -> Lanes {
            std::array::from_fn(|at| $op(a[at], b[at]))
        }
    };
}

lane_by_lane!(add, vaddq_f32);
lane_by_lane!(sub, vsubq_f32);
lane_by_lane!(mul, vmulq_f32);

#[inline]
#[target_feature(enable = "neon")]
fn total(mut lanes: Lanes) -> f32 {
    for half in [4, 2, 1] {
        for at in 0..half {
            lanes[at] = vaddq_f32(lanes[at], lanes[at + half]);
        }
    }
    vpadds_f32(vadd_f32(vget_low_f32(lanes[0]), vget_high_f32(lanes[0])))
}

#[target_feature(enable = "neon")]
fn centroid_products(point: &[i8], centroids: &[u8], products: &mut [i32]) {
    for (group, products) in centroids.chunks_exact(point.len() * GROUP).zip(products.as_chunks_mut::<GROUP>().0) {
        // Each register holds two centroids, with two partial sums for each.
        let mut sums = [vdupq_n_s32(0); 8];
        for (quad, values) in point.as_chunks::<QUAD>().0.iter().zip(group.as_chunks::<{ GROUP * QUAD }>().0) {
            let quad: int8x8_t = bytemuck::cast([*quad; 2]);
            let values: [int8x8_t; 8] = bytemuck::cast(*values);
            for at in 0..8 {
                sums[at] = vpadalq_s16(sums[at], vmull_s8(values[at], quad));
            }
        }
        let totals: [int32x4_t; 4] = std::array::from_fn(|at| vpaddq_s32(sums[2 * at], sums[2 * at + 1]));
        *products = bytemuck::cast(totals);
    }
}

#[target_feature(enable = "neon")]
fn estimate(table: &[u8], block: &[u8], next: &[u8], limit: u16, sums: &mut [u16; BLOCK_ROWS]) -> u32 {
    // Byte pairs are added whole, and their high bytes again by themselves, to be taken out later.
    let (mut pairs, mut highs) = ([vdupq_n_u16(0); 2], [vdupq_n_u16(0); 2]);
    for (number, (costs, words)) in table.as_chunks::<16>().0.iter().zip(block.as_chunks::<16>().0).enumerate() {
        super::prefetch_line(next.as_ptr().wrapping_add(16 * number).cast());
        let (costs, words): (uint8x16_t, uint8x16_t) = (bytemuck::cast(*costs), bytemuck::cast(*words));
        let halves = [vandq_u8(words, vdupq_n_u8(15)), vshrq_n_u8::<4>(words)];
        for half in 0..2 {
            let found = vreinterpretq_u16_u8(vqtbl1q_u8(costs, halves[half]));
            pairs[half] = vaddq_u16(pairs[half], found);
            highs[half] = vsraq_n_u16::<8>(highs[half], found);
        }
    }
    let lows = |half: usize| vsubq_u16(pairs[half], vshlq_n_u16::<8>(highs[half]));
    let rows = [lows(0), highs[0], lows(1), highs[1]];
    *sums = bytemuck::cast(rows);
    let bits: uint16x8_t = bytemuck::cast([1_u16, 2, 4, 8, 16, 32, 64, 128]);
    let within = rows.map(|rows| vaddvq_u16(vandq_u16(vcleq_u16(rows, vdupq_n_u16(limit)), bits)) as u8);
    u32::from_le_bytes(within)
}
