//! Loops whose lanes never mix, written as plain Rust and compiled once for each instruction set.
//!
//! Invariant: the compiler neither reorders nor fuses float operations, so every copy gives the same bits.

use super::{BLOCK_ROWS, Coefficients, Cost, GROUP, Lane, TERM_BYTES, TableScale, WORDS};

/// Expands to the caller's copies of these loops, and to its `KERNELS`.
macro_rules! kernel_set {
    ($(#[$features:meta])* $name:literal) => {
        $(#[$features])*
        fn load_short_halves(bits: &[u16]) -> Lanes {
            load_halves(&super::sums::padded(bits))
        }

        $(#[$features])*
        fn first_lowest(values: &[u32]) -> usize {
            super::lanewise::first_lowest(values)
        }

        $(#[$features])*
        fn bounds(
            sums: &[u16; BLOCK_ROWS],
            terms: &[u8; super::TERM_BYTES],
            by: &super::Coefficients,
            limit: f32,
            bounds: &mut [f32; BLOCK_ROWS],
        ) -> u32 {
            super::lanewise::bounds(sums, terms, by, limit, bounds)
        }

        $(#[$features])*
        fn narrow(values: &[f32], steps: &mut [i8]) -> f32 {
            super::lanewise::narrow(values, steps)
        }

        $(#[$features])*
        fn nearest_words(point: &[super::Lane], words: &[super::Lane], code: &mut [u8]) {
            super::lanewise::nearest_words(point, words, code)
        }

        $(#[$features])*
        fn lookup_table(point: &[super::Lane], words: &[super::Lane], cost: super::Cost, table: &mut [u8]) -> super::TableScale {
            super::lanewise::lookup_table(point, words, cost, table)
        }

        pub(super) static KERNELS: super::Kernels = super::Kernels {
            name: $name,
            floats: sum_kernels!($(#[$features])* f32, load, load_short),
            halves: sum_kernels!($(#[$features])* u16, load_halves, load_short_halves),
            first_lowest,
            bounds,
            narrow,
            centroid_products,
            nearest_words,
            lookup_table,
            estimate,
        };
    };
}

/// Below this a range counts as zero, since dividing by it could overflow.
const NEGLIGIBLE: f32 = 1e-35;

/// The low byte of `value` rounded to the nearest integer. Unlike a cast, it vectorises.
#[inline(always)]
fn round_to_byte(value: f32) -> u8 {
    const PUSHES_OUT_THE_FRACTION: f32 = (3 << 22) as f32;
    (value + PUSHES_OUT_THE_FRACTION).to_bits() as u8
}

#[inline(always)]
pub(super) fn narrow(values: &[f32], steps: &mut [i8]) -> f32 {
    let largest = f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)));
    let scale = if largest < NEGLIGIBLE { 0.0 } else { 127.0 / largest };
    for (step, value) in steps.iter_mut().zip(values) {
        *step = round_to_byte(value * scale) as i8;
    }
    largest / 127.0
}

#[inline(always)]
pub(super) fn first_lowest(values: &[u32]) -> usize {
    let lowest = values.iter().fold(u32::MAX, |lowest, &value| lowest.min(value));
    // Looking through whole groups without stopping early is what vectorises.
    let holds_lowest = |group: &&[u32; GROUP]| group.iter().fold(false, |found, &value| found | (value == lowest));
    let start = GROUP * values.as_chunks().0.iter().take_while(|group| !holds_lowest(group)).count();
    start + values[start..].iter().position(|&value| value == lowest).unwrap_or(0)
}

#[inline(always)]
fn costs(point: &[Lane], word: &[Lane], cost: Cost) -> Lane {
    let mut sums = [0.0; GROUP];
    for (point, word) in point.iter().zip(word) {
        for lane in 0..GROUP {
            sums[lane] += match cost {
                Cost::SquaredDistance => (point[lane] - word[lane]) * (point[lane] - word[lane]),
                Cost::NegatedProduct => -point[lane] * word[lane],
            };
        }
    }
    sums
}

#[inline(always)]
pub(super) fn nearest_words(point: &[Lane], words: &[Lane], code: &mut [u8]) {
    let code = code.as_chunks_mut::<GROUP>().0;
    let width = point.len() / code.len();
    for ((point, words), code) in point.chunks_exact(width).zip(words.chunks_exact(width * WORDS)).zip(code) {
        // A distance's bits sort as it does. Its last four make room for the word, so `min` finds both.
        let mut best = [u32::MAX; GROUP];
        for (number, word) in (0..).zip(words.chunks_exact(width)) {
            let distances = costs(point, word, Cost::SquaredDistance);
            for lane in 0..GROUP {
                best[lane] = best[lane].min(distances[lane].to_bits() & !15 | number);
            }
        }
        for lane in 0..GROUP {
            code[lane] = best[lane] as u8 & 15;
        }
    }
}

#[inline(always)]
pub(super) fn lookup_table(point: &[Lane], words: &[Lane], cost: Cost, table: &mut [u8]) -> TableScale {
    let subspaces = table.len() / WORDS;
    let width = point.len() / (subspaces / GROUP);
    let mut groups = vec![[[0.0; GROUP]; WORDS]; subspaces / GROUP];
    let (mut widest, mut range_sums, mut low_sums) = ([0.0; GROUP], [0.0; GROUP], [0.0; GROUP]);
    for ((point, words), group) in point.chunks_exact(width).zip(words.chunks_exact(width * WORDS)).zip(&mut groups) {
        let (mut low, mut high) = ([f32::INFINITY; GROUP], [f32::NEG_INFINITY; GROUP]);
        for (slot, word) in group.iter_mut().zip(words.chunks_exact(width)) {
            *slot = match cost {
                Cost::SquaredDistance => costs(point, word, Cost::SquaredDistance),
                Cost::NegatedProduct => costs(point, word, Cost::NegatedProduct),
            };
            for lane in 0..GROUP {
                low[lane] = if slot[lane] < low[lane] { slot[lane] } else { low[lane] };
                high[lane] = if slot[lane] > high[lane] { slot[lane] } else { high[lane] };
            }
        }
        for lane in 0..GROUP {
            let range = high[lane] - low[lane];
            widest[lane] = if range > widest[lane] { range } else { widest[lane] };
            range_sums[lane] += range;
            low_sums[lane] += low[lane];
        }
        for costs in group {
            for lane in 0..GROUP {
                costs[lane] -= low[lane];
            }
        }
    }
    let widest = widest.into_iter().fold(0.0, f32::max);
    // Rounding adds at most a half to each subspace's entry.
    let room = f64::from(u16::MAX) - subspaces as f64;
    let fitting = room / range_sums.into_iter().map(f64::from).sum::<f64>();
    let scale = if widest < NEGLIGIBLE { 0.0 } else { (255.0 / widest).min(fitting as f32) };
    for (group, table) in groups.iter().zip(table.as_chunks_mut::<{ GROUP * WORDS }>().0) {
        // Four words of a subspace share an integer, which leaves a quarter as much to transpose.
        let mut fours = [[0_u32; GROUP]; WORDS / 4];
        for (word, costs) in group.iter().enumerate() {
            for lane in 0..GROUP {
                fours[word / 4][lane] |= u32::from(round_to_byte(costs[lane] * scale)) << (word % 4 * 8);
            }
        }
        let table = table.as_chunks_mut::<4>().0;
        for lane in 0..GROUP {
            for four in 0..WORDS / 4 {
                table[lane * WORDS / 4 + four] = fours[four][lane].to_le_bytes();
            }
        }
    }
    TableScale { floor: low_sums.into_iter().sum(), step: if scale > 0.0 { 1.0 / scale } else { 0.0 } }
}

#[inline(always)]
pub(super) fn bounds(
    sums: &[u16; BLOCK_ROWS],
    terms: &[u8; TERM_BYTES],
    by: &Coefficients,
    limit: f32,
    bounds: &mut [f32; BLOCK_ROWS],
) -> u32 {
    let (biases, factors) = terms.as_chunks::<4>().0.split_at(BLOCK_ROWS);
    let mut within = 0;
    for row in 0..BLOCK_ROWS {
        let factors = u32::from_le_bytes(factors[row]);
        let (scale, error) = (f32::from_bits(factors & !0xFFFF), f32::from_bits(factors << 16));
        let coded = scale * (f32::from(sums[row]) * by.step + by.floor);
        let bound = by.cell + f32::from_le_bytes(biases[row]) + coded - error * by.margin;
        // A sum that has overflowed rules nothing out, and a NaN's bits differ between processors.
        bounds[row] = if bound.abs() < f32::INFINITY { bound } else { f32::MIN };
        within |= u32::from(bounds[row] <= limit) << row;
    }
    within
}
