//! Sine, cosine, logarithm and power as series without branches, which the compiler vectorises.
//!
//! They work in float64, so that a result is the correctly rounded one or its neighbour. Each has
//! a domain, outside which the standard library answers.

use std::f64::consts::{FRAC_1_PI, LN_2, LOG2_E, PI};

/// Adding this rounds to an integer, which is left in the low bits.
const ROUNDER: f64 = (3u64 << 51) as f64;
/// π in two parts. The first has so few bits that its product with a count of turns is exact.
const PI_HIGH: f64 = std::f32::consts::PI as f64;
const PI_LOW: f64 = PI - PI_HIGH + 1.2246467991473532e-16;

#[inline(always)]
fn polynomial<const N: usize>(x: f64, highest_first: [f64; N]) -> f64 {
    let mut sum = highest_first[0];
    for coefficient in &highest_first[1..] {
        sum = sum * x + coefficient;
    }
    sum
}

#[inline(always)]
pub fn is_angle(x: f32) -> bool {
    x.abs() < 1e8 && x != 0.0
}

/// `sin(x + shift π)`.
#[inline(always)]
pub fn sine(x: f32, shift: f64) -> f32 {
    const TERMS: [f64; 6] = [
        1.0 / 6227020800.0,
        -1.0 / 39916800.0,
        1.0 / 362880.0,
        -1.0 / 5040.0,
        1.0 / 120.0,
        -1.0 / 6.0,
    ];
    let biased = f64::from(x) * FRAC_1_PI + shift + ROUNDER;
    let turns = biased - ROUNDER - shift;
    let r = f64::from(x) - turns * PI_HIGH - turns * PI_LOW;
    let value = r + r * r * r * polynomial(r * r, TERMS);
    f64::from_bits(value.to_bits() ^ biased.to_bits() << 63) as f32
}

#[inline(always)]
pub fn is_positive(x: f32) -> bool {
    (f32::MIN_POSITIVE..=f32::MAX).contains(&x)
}

#[inline(always)]
pub fn logarithm(x: f32) -> f64 {
    const TERMS: [f64; 6] = [2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0];
    // The power of two that leaves a fraction between √½ and √2.
    let bits = x.to_bits() as i32;
    let power = bits.wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let fraction = f64::from(f32::from_bits(bits.wrapping_sub(power << 23) as u32));
    let s = (fraction - 1.0) / (fraction + 1.0);
    f64::from(power) * LN_2 + s * polynomial(s * s, TERMS)
}

/// For a positive base and a finite exponent.
#[inline(always)]
pub fn power(base: f32, exponent: f32) -> f32 {
    const TERMS: [f64; 10] = [
        1.0 / 362880.0,
        1.0 / 40320.0,
        1.0 / 5040.0,
        1.0 / 720.0,
        1.0 / 120.0,
        1.0 / 24.0,
        1.0 / 6.0,
        0.5,
        1.0,
        1.0,
    ];
    let x = (logarithm(base) * f64::from(exponent)).clamp(-200.0, 200.0);
    let biased = x * LOG2_E + ROUNDER;
    let scale = f64::from_bits(biased.to_bits().wrapping_add(1023) << 52);
    (polynomial(x - (biased - ROUNDER) * LN_2, TERMS) * scale) as f32
}
