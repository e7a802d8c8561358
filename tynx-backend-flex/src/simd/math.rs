//! Vectorised transcendentals, within a few units in the last place.
//!
//! Each polynomial is a least-squares fit of the relative error at Chebyshev nodes of its interval.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use super::Simd;

/// `(exp(r) - 1 - r) / r²` for `|r| <= ln(2) / 2`.
const EXP: [f32; 5] = [0.0013893832, 0.0083631305, 0.041666944, 0.16666578, 0.5];
/// `erf(x) / x` in `x²`, for `|x| <= 1`.
const ERF: [f32; 7] = [
    7.847259e-05,
    -0.0008008189,
    0.005188099,
    -0.026853692,
    0.112835824,
    -0.37612626,
    FRAC_2_SQRT_PI,
];
/// `erfc(x) exp(x²) / u` in `u = 1 / (1 + 0.4 x)`, for `0 <= x <= 10`.
const ERFC: [f32; 9] = [
    0.041941803,
    -0.14358912,
    0.090559445,
    0.080683574,
    0.0846027,
    0.19141513,
    0.20236965,
    0.22637913,
    0.22563776,
];

/// `ln(2)` in two parts. The first has so few bits that its product with an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
/// Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
const ROUNDER: f32 = (3 << 22) as f32 + 127.0;

const SQRT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f32 = 0.044715;

/// The highest power comes first.
#[inline(always)]
fn polynomial<V: Simd, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = V::splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, V::splat(coefficient));
    }
    sum
}

/// `exp(x) / 2ⁿ - 1`, for the `n` nearest to `x / ln(2)`.
#[inline(always)]
fn exp_excess<V: Simd>(x: V, n: V) -> V {
    let r = n.mul_add(V::splat(-LN_2_LOW), n.mul_add(V::splat(-LN_2_HIGH), x));
    polynomial(r, EXP).mul_add(r * r, r)
}

#[inline(always)]
fn exp_fraction<V: Simd>(x: V, n: V) -> V {
    exp_excess(x, n) + V::splat(1.0)
}

#[inline(always)]
pub fn exp<V: Simd>(x: V) -> V {
    let x = V::splat(89.0).min(V::splat(-105.0).max(x));
    let rounder = V::splat(ROUNDER);
    let n = x.mul_add(V::splat(LOG2_E), rounder) - rounder;
    // Two factors reach both infinity and the subnormals.
    let first = n.mul_add(V::splat(0.5), rounder);
    let second = n - (first - rounder) + rounder;
    exp_fraction(x, n) * first.shift_to_exponent() * second.shift_to_exponent()
}

/// `exp` for `x <= 0`. Results under 2e-35 become 0, since subnormals would slow what follows.
#[inline(always)]
pub fn decay<V: Simd>(x: V) -> V {
    let least = V::splat(-80.0);
    let bounded = least.max(x);
    let biased = bounded.mul_add(V::splat(LOG2_E), V::splat(ROUNDER));
    let result = exp_fraction(bounded, biased - V::splat(ROUNDER)) * biased.shift_to_exponent();
    V::select(x.lt(least), V::zero(), result)
}

#[inline(always)]
pub fn sigmoid<V: Simd>(x: V) -> V {
    let (one, small) = (V::splat(1.0), decay(V::zero() - x.abs()));
    V::select(x.lt(V::zero()), small, one) / (one + small)
}

#[inline(always)]
pub fn tanh<V: Simd>(x: V) -> V {
    // With `exp(2 |x|) - 1` as such, nothing cancels near 0. From 10 on, the result is 1.
    let doubled = V::splat(20.0).min((x + x).abs());
    let biased = doubled.mul_add(V::splat(LOG2_E), V::splat(ROUNDER));
    let power = biased.shift_to_exponent();
    let excess =
        exp_excess(doubled, biased - V::splat(ROUNDER)).mul_add(power, power - V::splat(1.0));
    (excess / (excess + V::splat(2.0))).abs().with_sign(x)
}

/// `erfc(size) / exp(-size²)` for `size >= 0`.
#[inline(always)]
fn scaled_erfc<V: Simd>(size: V) -> V {
    let u = V::splat(1.0) / size.mul_add(V::splat(0.4), V::splat(1.0));
    polynomial(u, ERFC) * u
}

#[inline(always)]
pub fn erf<V: Simd>(x: V) -> V {
    let (one, size, square) = (V::splat(1.0), x.abs(), x * x);
    let far = one - scaled_erfc(size) * decay(V::zero() - square);
    V::select(size.lt(one), polynomial(square, ERF) * size, far).abs().with_sign(x)
}

/// The standard normal distribution function at `x`, and `exp(-x² / 2)`.
#[inline(always)]
fn normal<V: Simd>(x: V) -> (V, V) {
    let bell = decay(x * x * V::splat(-0.5));
    let tail = scaled_erfc(x.abs() * V::splat(FRAC_1_SQRT_2)) * V::splat(0.5) * bell;
    (V::select(x.lt(V::zero()), tail, V::splat(1.0) - tail), bell)
}

#[inline(always)]
pub fn gelu<V: Simd>(x: V) -> V {
    x * normal(x).0
}

#[inline(always)]
pub fn gelu_slope<V: Simd>(x: V) -> V {
    let (distribution, bell) = normal(x);
    (x * V::splat(0.5 * SQRT_2_OVER_PI)).mul_add(bell, distribution)
}

/// `(1 + tanh(z)) / 2`, which is `sigmoid(2 z)`, at GELU's cubic `z`.
#[inline(always)]
fn cubic_gate<V: Simd>(x: V) -> V {
    sigmoid(x * polynomial(x * x, [2.0 * SQRT_2_OVER_PI * GELU_CUBIC, 2.0 * SQRT_2_OVER_PI]))
}

#[inline(always)]
pub fn gelu_tanh<V: Simd>(x: V) -> V {
    x * cubic_gate(x)
}

#[inline(always)]
pub fn gelu_tanh_slope<V: Simd>(x: V) -> V {
    let gate = cubic_gate(x);
    let inner = polynomial(x * x, [6.0 * SQRT_2_OVER_PI * GELU_CUBIC, 2.0 * SQRT_2_OVER_PI]);
    (gate * (V::splat(1.0) - gate) * x).mul_add(inner, gate)
}
