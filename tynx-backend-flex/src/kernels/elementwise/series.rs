//! Trigonometry, logarithms and powers as series without branches, which the compiler vectorises.
//!
//! Those that work in float64 give the correctly rounded result or its neighbour. Each has a domain,
//! outside which the standard library answers.

use std::f64::consts::{FRAC_1_PI, LN_2, LOG2_E, PI};

use crate::simd::Simd;

/// Adding this rounds to an integer, which is left in the low bits.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// The instruction sets with wide vectors have a fused multiply-add, which elsewhere is a call.
const fn fuses<V: Simd>() -> bool {
    V::LANES >= 8
}

#[inline(always)]
fn polynomial<V: Simd, const N: usize>(x: f64, highest_first: [f64; N]) -> f64 {
    let mut sum = highest_first[0];
    for coefficient in &highest_first[1..] {
        sum = if fuses::<V>() { sum.mul_add(x, *coefficient) } else { sum * x + coefficient };
    }
    sum
}

/// `x + x³ p(x²)`.
#[inline(always)]
fn odd_series<V: Simd, const N: usize>(x: f32, highest_first: [f32; N]) -> f32 {
    let mul_add = |a: f32, b: f32, c: f32| if fuses::<V>() { a.mul_add(b, c) } else { a * b + c };
    let mut sum = highest_first[0];
    for &coefficient in &highest_first[1..] {
        sum = mul_add(sum, x * x, coefficient);
    }
    mul_add(sum, x * x * x, x)
}

#[inline(always)]
pub fn is_angle(x: f32) -> bool {
    (x.abs() < 1e5) & (x != 0.0)
}

/// `sin(x + shift π)`.
#[inline(always)]
pub fn sine<V: Simd>(x: f32, shift: f32) -> f32 {
    const TERMS: [f32; 6] = [
        1.0 / 6227020800.0,
        -1.0 / 39916800.0,
        1.0 / 362880.0,
        -1.0 / 5040.0,
        1.0 / 120.0,
        -1.0 / 6.0,
    ];
    const TO_INTEGER: f32 = (3 << 22) as f32;
    // π in three parts, each the rest of those before it.
    const HIGH: f32 = PI as f32;
    const MIDDLE: f32 = (PI - HIGH as f64) as f32;
    const LOW: f32 = (PI - HIGH as f64 - MIDDLE as f64 + 1.2246467991473532e-16) as f32;
    let biased = x * FRAC_1_PI as f32 + shift + TO_INTEGER;
    let turns = biased - TO_INTEGER - shift;
    let r = match fuses::<V>() {
        true => turns.mul_add(-LOW, turns.mul_add(-MIDDLE, turns.mul_add(-HIGH, x))),
        false => {
            let (x, turns) = (f64::from(x), f64::from(turns));
            (x - turns * f64::from(HIGH) - turns * (f64::from(MIDDLE) + f64::from(LOW))) as f32
        }
    };
    f32::from_bits(odd_series::<V, _>(r, TERMS).to_bits() ^ biased.to_bits() << 31)
}

#[inline(always)]
pub fn is_positive(x: f32) -> bool {
    (f32::MIN_POSITIVE..=f32::MAX).contains(&x)
}

/// `ln(2^power (1 + excess))`, for `1 + excess` between √½ and √2.
#[inline(always)]
fn near_one<V: Simd>(power: i32, excess: f64) -> f64 {
    const TERMS: [f64; 6] = [2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0];
    let s = excess / (excess + 2.0);
    f64::from(power) * LN_2 + s * polynomial::<V, _>(s * s, TERMS)
}

/// The power of two that leaves a fraction between √½ and √2.
#[inline(always)]
fn nearest_power(x: f32) -> i32 {
    (x.to_bits() as i32).wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23
}

#[inline(always)]
pub fn logarithm<V: Simd>(x: f32) -> f64 {
    let power = nearest_power(x);
    let fraction = f32::from_bits(x.to_bits().wrapping_sub((power << 23) as u32));
    near_one::<V>(power, f64::from(fraction) - 1.0)
}

/// `ln(1 + x)`, where that sum is positive.
#[inline(always)]
pub fn logarithm_past_one<V: Simd>(x: f32) -> f32 {
    let power = nearest_power(1.0 + x);
    let scale = f64::from_bits((1023i64.wrapping_sub(power.into()) as u64) << 52);
    (near_one::<V>(power, f64::from(x) * scale + (scale - 1.0)) as f32).copysign(x)
}

/// `atan2(y, x)`, for all operands. The compiler would not vectorise its many choices.
#[inline(always)]
pub fn angle<V: Simd>(y: V, x: V) -> V {
    use std::f32::consts::{FRAC_PI_2, FRAC_PI_4, PI};
    const TERMS: [f32; 7] =
        [-1.0 / 15.0, 1.0 / 13.0, -1.0 / 11.0, 1.0 / 9.0, -1.0 / 7.0, 0.2, -1.0 / 3.0];
    let (zero, one, rise, run) = (V::zero(), V::splat(1.0), y.abs(), x.abs());
    let (less, more) = (rise.minimum(run), rise.maximum(run));
    let slope = V::select(more.eq(zero), zero, V::select(less.eq(more), one, less / more));
    // Past tan(π/8), the angle is measured from the diagonal.
    let is_steep = V::splat(0.4142).lt(slope);
    let t = V::select(is_steep, (slope - one) / (slope + one), slope);
    let mut sum = V::splat(TERMS[0]);
    for &term in &TERMS[1..] {
        sum = sum.mul_add(t * t, V::splat(term));
    }
    let octant = sum.mul_add(t * t * t, t) + V::select(is_steep, V::splat(FRAC_PI_4), zero);
    let quadrant = V::select(run.lt(rise), V::splat(FRAC_PI_2) - octant, octant);
    V::select(one.with_sign(x).lt(zero), V::splat(PI) - quadrant, quadrant).abs().with_sign(y)
}

/// For a positive base and a finite exponent.
#[inline(always)]
pub fn power<V: Simd>(base: f32, exponent: f32) -> f32 {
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
    let x = (logarithm::<V>(base) * f64::from(exponent)).clamp(-200.0, 200.0);
    let biased = x * LOG2_E + ROUNDER;
    let scale = f64::from_bits(biased.to_bits().wrapping_add(1023) << 52);
    (polynomial::<V, _>(x - (biased - ROUNDER) * LN_2, TERMS) * scale) as f32
}
