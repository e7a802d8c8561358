//! What the 32-bit words of a product's operands hold, and how two of them multiply.

use crate::simd::Simd;

#[derive(Clone, Copy)]
pub enum Words {
    Floats,
    /// Pairs of `i16` along the depth. The result is `i32`.
    Shorts,
    /// Pairs of bfloat16 along the depth. Only where [`crate::simd::has_bfloat_dot`].
    Bfloats,
}

pub trait Multiply {
    type V: Simd;
    /// Whether the sums are `i32`.
    const INTEGER: bool = false;

    fn add_product(sum: Self::V, a: Self::V, b: Self::V) -> Self::V;
}

pub struct Floats<V>(V);

impl<V: Simd> Multiply for Floats<V> {
    type V = V;

    #[inline(always)]
    fn add_product(sum: V, a: V, b: V) -> V {
        a.mul_add(b, sum)
    }
}

pub struct Shorts<V>(V);

impl<V: Simd> Multiply for Shorts<V> {
    type V = V;
    const INTEGER: bool = true;

    #[inline(always)]
    fn add_product(sum: V, a: V, b: V) -> V {
        sum.add_pair_products(a, b)
    }
}

#[cfg(target_arch = "x86_64")]
pub struct Bfloats;

#[cfg(target_arch = "x86_64")]
impl Multiply for Bfloats {
    type V = crate::simd::x86::Avx512;

    #[inline(always)]
    fn add_product(sum: Self::V, a: Self::V, b: Self::V) -> Self::V {
        // SAFETY: the kernels that call this are chosen only on a CPU with AVX-512 BF16.
        unsafe { sum.add_bfloat_products(a, b) }
    }
}
