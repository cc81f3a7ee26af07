//! A sum of floats and integers with no rounding until it is read.
//!
//! Every finite float is a whole multiple of 2^−1074, so the sum is one long integer. It is kept in digits that
//! are 32 bits apart but 128 bits wide, so an addition touches one digit and 2^42 of them need no carry.
//!
//! Invariant: the result depends on the numbers alone, not on their order or on how partial sums were merged.

use serde::{Deserialize, Serialize};

const DIGIT_BITS: usize = 32;
/// The place of the bit that is worth 1.
const UNIT: usize = 1074;
const FRACTION_BITS: usize = 52;
/// Digits after the last, so that a quotient by any count has more bits than a float.
const GUARD_DIGITS: usize = 4;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ExactSum {
    /// The place of `digits[0]`, in digits. Only the span that was touched is kept.
    first: usize,
    digits: Vec<i128>,
}

impl ExactSum {
    #[inline]
    pub fn add_float(&mut self, number: f64) {
        let (exponent, fraction) =
            ((number.abs().to_bits() >> FRACTION_BITS) as usize, number.to_bits() % (1 << FRACTION_BITS));
        let mantissa = i128::from(fraction | u64::from(exponent > 0) << FRACTION_BITS);
        self.add_at(exponent.saturating_sub(1), if number < 0.0 { -mantissa } else { mantissa });
    }

    pub fn add_int(&mut self, number: i128) {
        self.add_at(UNIT, (number as u64).into());
        self.add_at(UNIT + 64, number >> 64);
    }

    pub fn merge(&mut self, other: &Self) {
        other.digits.iter().enumerate().for_each(|(at, &digit)| self.add_at((other.first + at) * DIGIT_BITS, digit));
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&self.digits[..])
    }

    /// The float nearest to the sum divided by `count`, ties to even; `None` if that is not finite.
    pub fn divided_by(&self, count: u64) -> Option<f64> {
        let (negative, mut digits) = match self.carried(1) {
            Some(digits) => (false, digits),
            None => (true, self.carried(-1)?),
        };
        let mut remainder = 0;
        for digit in digits.iter_mut().rev() {
            let dividend = remainder << DIGIT_BITS | u128::from(*digit);
            (*digit, remainder) = (dividend.checked_div(count.into())? as u32, dividend % u128::from(count));
        }
        let lowest = (self.first as isize - GUARD_DIGITS as isize) * DIGIT_BITS as isize;
        let magnitude = round(&digits, lowest, remainder != 0)?;
        Some(if negative { 0.0 - magnitude } else { magnitude })
    }

    #[inline]
    fn add_at(&mut self, bit: usize, amount: i128) {
        if amount == 0 {
            return;
        }
        let place = bit / DIGIT_BITS;
        if place.wrapping_sub(self.first) >= self.digits.len() {
            self.reach(place);
        }
        self.digits[place - self.first] += amount << (bit % DIGIT_BITS);
    }

    #[cold]
    fn reach(&mut self, place: usize) {
        if self.digits.is_empty() {
            self.first = place;
        }
        self.digits.splice(..0, std::iter::repeat_n(0, self.first.saturating_sub(place)));
        self.first = self.first.min(place);
        self.digits.resize(self.digits.len().max(place - self.first + 1), 0);
    }

    /// The sum times `sign` in plain digits, guard digits first; `None` if that is negative.
    fn carried(&self, sign: i128) -> Option<Vec<u32>> {
        let (mut digits, mut carry) = (vec![0; GUARD_DIGITS], 0);
        for digit in self.digits.iter().chain(&[0; 128 / DIGIT_BITS]) {
            carry += sign * digit;
            digits.push(carry as u32);
            carry >>= DIGIT_BITS;
        }
        (carry == 0).then_some(digits)
    }
}

/// The float nearest to `digits`, whose first bit has the place `lowest`, plus a little if `inexact`.
fn round(digits: &[u32], lowest: isize, inexact: bool) -> Option<f64> {
    let bit = |at: usize| digits.get(at / DIGIT_BITS).is_some_and(|digit| digit >> (at % DIGIT_BITS) & 1 == 1);
    let Some(top) = digits.iter().rposition(|&digit| digit != 0) else { return Some(0.0) };
    let highest = lowest + (top * DIGIT_BITS) as isize + digits[top].ilog2() as isize;
    // The place of the result's last bit, which for a subnormal is 0.
    let last = (highest - FRACTION_BITS as isize).max(0);
    let cut = (last - lowest) as usize;
    let mantissa = (0..=FRACTION_BITS).fold(0, |mantissa, at| mantissa | u64::from(bit(cut + at)) << at);
    let up = bit(cut - 1) && (mantissa % 2 == 1 || inexact || (0..cut - 1).any(bit));
    // The mantissa's leading bit, and a carry out of it, each add one to the exponent.
    let bits = ((last as u64) << FRACTION_BITS) + mantissa + u64::from(up);
    (bits < f64::INFINITY.to_bits()).then(|| f64::from_bits(bits))
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn sum_of(numbers: &[f64]) -> ExactSum {
        let mut sum = ExactSum::default();
        numbers.iter().for_each(|&number| sum.add_float(number));
        sum
    }

    fn any_float(rng: &mut StdRng) -> f64 {
        let exponent = *[0, 1, 2, 40, 1000, 1023, 1030, 1076, 2045, 2046].choose(rng).unwrap();
        let fraction = [0, 1, (1 << 52) - 1, rng.random::<u64>() >> 12].choose(rng).copied().unwrap();
        f64::from_bits(u64::from(rng.random::<bool>()) << 63 | exponent << 52 | fraction)
    }

    /// One addition or division is exactly rounded by the hardware, and numbers that cancel must not disturb it.
    #[test]
    fn rounds_as_the_hardware_does_in_any_order_and_split() {
        for seed in 0..20_000 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let (a, b, count) =
                (any_float(rng), any_float(rng), rng.random_range(1..1 << 40) >> rng.random_range(0..40) | 1);
            let mut numbers: Vec<f64> = (0..3).map(|_| any_float(rng)).flat_map(|x| [x, -x]).chain([a]).collect();
            numbers.shuffle(rng);
            let (left, right) = numbers.split_at(rng.random_range(0..numbers.len()));
            let mut sum = sum_of(left);
            sum.merge(&sum_of(right));
            let bits = |number: f64| number.is_finite().then(|| (number + 0.0).to_bits());
            assert_eq!(sum.divided_by(count).map(f64::to_bits), bits(a / count as f64), "seed {seed}");
            sum.add_float(b);
            assert_eq!(sum.divided_by(1).map(f64::to_bits), bits(a + b), "seed {seed}");
        }
    }

    #[test]
    fn integers_keep_every_digit_until_the_end() {
        for seed in 0..2000 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let numbers: Vec<i128> = (0..5).map(|_| rng.random::<i128>() >> rng.random_range(8..128)).collect();
            let mut sum = ExactSum::default();
            numbers.iter().for_each(|&number| sum.add_int(number));
            assert_eq!(sum.divided_by(1), Some(numbers.iter().sum::<i128>() as f64), "seed {seed}");
        }
    }

    #[test]
    fn a_far_smaller_number_breaks_a_tie() {
        assert_eq!(sum_of(&[1e16, 1.0]).divided_by(1), Some(1e16));
        assert_eq!(sum_of(&[1e16, 1.0, 1e-300]).divided_by(1), Some(1e16 + 2.0));
        assert_eq!(sum_of(&[f64::MAX, f64::MAX]).divided_by(2), Some(f64::MAX));
    }
}
