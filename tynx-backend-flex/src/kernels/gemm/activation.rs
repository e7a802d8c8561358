//! The activations that are cheap enough to apply to a sum while it is in a register.

use crate::simd::Simd;

/// `slope x + offset`, kept between `low` and `high`.
#[derive(Clone, Copy, PartialEq)]
pub struct Ramp {
    pub slope: f32,
    pub offset: f32,
    pub low: f32,
    pub high: f32,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Activation {
    #[default]
    None,
    /// To a least and a greatest value.
    Clamp(f32, f32),
    /// `x` times a ramp of it, as hard swish is.
    Gated(Ramp),
}

#[inline(always)]
pub fn clamped<V: Simd>(x: V, low: f32, high: f32) -> V {
    V::splat(high).min(V::splat(low).max(x))
}

#[inline(always)]
pub fn gated<V: Simd>(x: V, Ramp { slope, offset, low, high }: Ramp) -> V {
    x * clamped(x.mul_add(V::splat(slope), V::splat(offset)), low, high)
}

impl Activation {
    #[inline(always)]
    pub fn apply<V: Simd>(self, x: V) -> V {
        match self {
            Self::None => x,
            Self::Clamp(low, high) => clamped(x, low, high),
            Self::Gated(ramp) => gated(x, ramp),
        }
    }
}
