//! What the 32-bit words of a product's operands hold, and how two of them multiply.

use crate::simd::Simd;

#[derive(Clone, Copy)]
pub enum Words {
    Floats,
    /// Pairs of bfloat16 along the depth. Only where [`crate::simd::has_bfloat_dot`].
    Bfloats,
}

pub trait Multiply {
    type V: Simd;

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
