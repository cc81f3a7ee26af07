//! The float sums, written once over the 32-lane operations that each instruction set supplies.
//!
//! Invariant: dimension `d` is added to lane `d % 32`, in order, and `total` folds the lanes in
//! halves: 32, 16, 8, 4, 2, 1. A short last chunk is padded with zeros, which change no sum.

pub(super) const LANES: usize = 32;

/// How many chunks are added between looks at a partial distance.
pub(super) const CHUNKS_PER_CHECK: usize = 4;

/// Expands to the [`Sums`](super::Sums) over rows of `$element`, which `$load` and `$load_short` widen exactly. It uses
/// the caller's `zero`, `load`, `load_short`, `add`, `sub`, `mul` and `total`.
macro_rules! sum_kernels {
    ($(#[$features:meta])* $element:ty, $load:ident, $load_short:ident) => {{
        $(#[$features])*
        fn squared_distance(a: &[f32], b: &[$element], limit: f32) -> f32 {
            let ((a, a_rest), (b, b_rest)) = (a.as_chunks(), b.as_chunks());
            let mut sum = zero();
            for (number, (a, b)) in a.iter().zip(b).enumerate() {
                let gap = sub(load(a), $load(b));
                sum = add(sum, mul(gap, gap));
                // No term is negative and rounding is monotonic, so a part never exceeds the whole.
                if (number + 1).is_multiple_of(super::sums::CHUNKS_PER_CHECK) && total(sum) > limit {
                    return total(sum);
                }
            }
            if !a_rest.is_empty() {
                let gap = sub(load_short(a_rest), $load_short(b_rest));
                sum = add(sum, mul(gap, gap));
            }
            total(sum)
        }

        $(#[$features])*
        fn product(a: &[f32], b: &[$element]) -> f32 {
            let ((a, a_rest), (b, b_rest)) = (a.as_chunks(), b.as_chunks());
            let mut sum = zero();
            for (a, b) in a.iter().zip(b) {
                sum = add(sum, mul(load(a), $load(b)));
            }
            if !a_rest.is_empty() {
                sum = add(sum, mul(load_short(a_rest), $load_short(b_rest)));
            }
            total(sum)
        }

        $(#[$features])*
        fn product_and_square(a: &[f32], b: &[$element]) -> (f32, f32) {
            let ((a, a_rest), (b, b_rest)) = (a.as_chunks(), b.as_chunks());
            let (mut product, mut square) = (zero(), zero());
            for (a, b) in a.iter().zip(b) {
                let (a, b) = (load(a), $load(b));
                (product, square) = (add(product, mul(a, b)), add(square, mul(b, b)));
            }
            if !a_rest.is_empty() {
                let (a, b) = (load_short(a_rest), $load_short(b_rest));
                (product, square) = (add(product, mul(a, b)), add(square, mul(b, b)));
            }
            (total(product), total(square))
        }

        super::Sums { squared_distance, product, product_and_square }
    }};
}

/// Fewer than 32 values, followed by zeros.
#[inline(always)]
pub(super) fn padded<T: Copy + Default>(values: &[T]) -> [T; LANES] {
    let mut chunk = [T::default(); LANES];
    chunk[..values.len()].copy_from_slice(values);
    chunk
}
