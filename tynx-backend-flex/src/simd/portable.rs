//! Four lanes in plain Rust, for any CPU.

use std::ops::{Add, Div, Mul, Sub};

use super::Simd;

#[derive(Clone, Copy)]
pub struct Portable([f32; 4]);

impl Portable {
    #[inline(always)]
    fn zip<T>(self, other: Self, lane: impl Fn(f32, f32) -> T) -> [T; 4] {
        let (a, b) = (self.0, other.0);
        [lane(a[0], b[0]), lane(a[1], b[1]), lane(a[2], b[2]), lane(a[3], b[3])]
    }
}

/// Implements methods from what they do to one lane.
macro_rules! lanewise {
    ($($name:ident(|$a:ident| $lane:expr);)+) => {$(
        #[inline(always)]
        fn $name(self) -> Self {
            Self(self.zip(self, |$a, _| $lane))
        }
    )+};
    ($($name:ident(|$a:ident, $b:ident| $lane:expr) -> $result:ty = $wrap:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, other: Self) -> $result {
            $wrap(self.zip(other, |$a, $b| $lane))
        }
    )+};
}

macro_rules! operator {
    ($($trait:ident $method:ident),+) => {$(
        impl $trait for Portable {
            type Output = Self;
            lanewise! { $method(|a, b| a.$method(b)) -> Self = Self; }
        }
    )+};
}

operator!(Add add, Sub sub, Mul mul, Div div);

#[inline(always)]
fn pair_product(a: f32, b: f32) -> f32 {
    let (a, b) = (a.to_bits() as i32, b.to_bits() as i32);
    f32::from_bits(
        ((a >> 16) * (b >> 16)).wrapping_add(i32::from(a as i16) * i32::from(b as i16)) as u32
    )
}

impl Simd for Portable {
    const LANES: usize = 4;
    type Mask = [bool; 4];

    lanewise! {
        sqrt(|a| a.sqrt());
        floor(|a| a.floor());
        round(|a| a.round_ties_even());
        abs(|a| a.abs());
        shift_to_exponent(|a| f32::from_bits(a.to_bits() << 23));
    }

    lanewise! {
        max(|a, b| if a > b { a } else { b }) -> Self = Self;
        min(|a, b| if a < b { a } else { b }) -> Self = Self;
        with_sign(|a, b| a.copysign(b)) -> Self = Self;
        add_ints(|a, b| f32::from_bits(a.to_bits().wrapping_add(b.to_bits()))) -> Self = Self;
        lt(|a, b| a < b) -> [bool; 4] = std::convert::identity;
        le(|a, b| a <= b) -> [bool; 4] = std::convert::identity;
        eq(|a, b| a == b) -> [bool; 4] = std::convert::identity;
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    /// Not fused: without the instruction that would be a slow library call.
    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        self * factor + term
    }

    #[inline(always)]
    fn select(mask: [bool; 4], set: Self, unset: Self) -> Self {
        Self(std::array::from_fn(|i| if mask[i] { set.0[i] } else { unset.0[i] }))
    }

    #[inline(always)]
    fn bits(mask: [bool; 4]) -> u32 {
        mask.iter().rev().fold(0, |bits, &set| bits << 1 | u32::from(set))
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> (Self, Self) {
        let (a, b) = (self.0, other.0);
        (Self([a[0], b[0], a[1], b[1]]), Self([a[2], b[2], a[3], b[3]]))
    }

    #[inline(always)]
    fn add_pair_products(self, a: Self, b: Self) -> Self {
        self.add_ints(Self(a.zip(b, pair_product)))
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller vouches for the memory.
        Self(unsafe { from.cast::<[f32; 4]>().read() })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { to.cast::<[f32; 4]>().write(self.0) }
    }
}
