//! The kernels in plain Rust: the definition that the others must equal, and the fallback.

use std::array::from_fn;

use super::sums::{LANES, padded as load_short};
use super::{BLOCK_ROWS, GROUP, QUAD, WORDS, nibble_of};

kernel_set!("scalar");

type Lanes = [f32; LANES];

fn zero() -> Lanes {
    [0.0; LANES]
}

fn load(values: &Lanes) -> Lanes {
    *values
}

fn load_halves(bits: &[u16; LANES]) -> Lanes {
    // Moves each field to its place in an `f32`, and then corrects the exponent's bias by a power of two.
    const BIAS: f32 = f32::from_bits((127 + 112) << 23);
    bits.map(|bits| f32::from_bits(u32::from(bits & 0x8000) << 16 | u32::from(bits & 0x7FFF) << 13) * BIAS)
}

fn add(a: Lanes, b: Lanes) -> Lanes {
    from_fn(|lane| a[lane] + b[lane])
}

fn sub(a: Lanes, b: Lanes) -> Lanes {
    from_fn(|lane| a[lane] - b[lane])
}

fn mul(a: Lanes, b: Lanes) -> Lanes {
    from_fn(|lane| a[lane] * b[lane])
}

fn total(mut lanes: Lanes) -> f32 {
    for half in [16, 8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
    }
    lanes[0]
}

fn centroid_products(point: &[i8], centroids: &[u8], products: &mut [i32]) {
    for (group, products) in centroids.chunks_exact(point.len() * GROUP).zip(products.chunks_exact_mut(GROUP)) {
        for (centroid, product) in products.iter_mut().enumerate() {
            let value = |dimension| group[(dimension / QUAD * GROUP + centroid) * QUAD + dimension % QUAD];
            *product = (0..point.len()).map(|at| i32::from(point[at]) * i32::from(value(at))).sum();
        }
    }
}

fn estimate(table: &[u8], block: &[u8], _next: &[u8], limit: u16, sums: &mut [u16; BLOCK_ROWS]) -> u32 {
    let subspaces = table.as_chunks::<WORDS>().0.iter().zip(block.as_chunks::<16>().0);
    *sums = from_fn(|row| {
        let (byte, shift) = nibble_of(row);
        let costs = subspaces.clone().map(|(costs, words)| u16::from(costs[usize::from(words[byte] >> shift & 15)]));
        costs.fold(0, u16::wrapping_add)
    });
    (0..BLOCK_ROWS).map(|row| u32::from(sums[row] <= limit) << row).sum()
}
