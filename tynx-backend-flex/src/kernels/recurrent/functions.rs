//! A cell's two functions, and their slopes in terms of their results.

use crate::kernels::gemm::activation::clamped;
use crate::simd::Simd;
use crate::simd::math::{sigmoid, tanh};

const HARD_SLOPE: f32 = 0.2;

#[derive(Clone, Copy, Debug)]
pub struct Functions {
    pub is_hard: bool,
    pub is_relu: bool,
}

impl Functions {
    #[inline(always)]
    pub fn gate<V: Simd>(self, x: V) -> V {
        match self.is_hard {
            true => clamped(x.mul_add(V::splat(HARD_SLOPE), V::splat(0.5)), 0.0, 1.0),
            false => sigmoid(x),
        }
    }

    #[inline(always)]
    pub fn squash<V: Simd>(self, x: V) -> V {
        if self.is_relu { V::zero().max(x) } else { tanh(x) }
    }

    #[inline(always)]
    pub fn through_gate<V: Simd>(self, g: V, y: V) -> V {
        let spread = y * (V::splat(1.0) - y);
        match self.is_hard {
            true => V::select(V::zero().lt(spread), g * V::splat(HARD_SLOPE), V::zero()),
            false => g * spread,
        }
    }

    #[inline(always)]
    pub fn through_squash<V: Simd>(self, g: V, y: V) -> V {
        match self.is_relu {
            true => V::select(V::zero().lt(y), g, V::zero()),
            false => g * (V::splat(1.0) - y * y),
        }
    }
}
