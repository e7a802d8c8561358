//! NEON, which every AArch64 CPU has.

use std::arch::aarch64::*;

use super::ints::{Dot, Ints};
use super::{Simd, intrinsics, operators};

#[derive(Clone, Copy)]
pub struct Neon(float32x4_t);

operators!(Neon, vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32);

impl Neon {
    intrinsics! {
        fn ints(self) -> int32x4_t = vreinterpretq_s32_f32(self.0);
        fn of_ints(ints: int32x4_t) -> Self = Self(vreinterpretq_f32_s32(ints));
    }
}

impl Simd for Neon {
    const LANES: usize = 4;
    type Mask = uint32x4_t;

    intrinsics! {
        fn splat(value: f32) -> Self = Self(vdupq_n_f32(value));
        fn mul_add(self, factor: Self, term: Self) -> Self = Self(vfmaq_f32(term.0, self.0, factor.0));
        fn max(self, other: Self) -> Self = Self(vmaxq_f32(self.0, other.0));
        fn min(self, other: Self) -> Self = Self(vminq_f32(self.0, other.0));
        fn sqrt(self) -> Self = Self(vsqrtq_f32(self.0));
        fn floor(self) -> Self = Self(vrndmq_f32(self.0));
        fn round(self) -> Self = Self(vrndnq_f32(self.0));
        fn abs(self) -> Self = Self(vabsq_f32(self.0));
        fn with_sign(self, other: Self) -> Self = Self(vbslq_f32(vdupq_n_u32(1 << 31), other.0, self.0));
        fn lt(self, other: Self) -> uint32x4_t = vcltq_f32(self.0, other.0);
        fn le(self, other: Self) -> uint32x4_t = vcleq_f32(self.0, other.0);
        fn eq(self, other: Self) -> uint32x4_t = vceqq_f32(self.0, other.0);
        fn select(mask: uint32x4_t, set: Self, unset: Self) -> Self = Self(vbslq_f32(mask, set.0, unset.0));
        fn bits(mask: uint32x4_t) -> u32 = vaddvq_u32(vandq_u32(mask, vld1q_u32([1, 2, 4, 8].as_ptr())));
        fn shift_to_exponent(self) -> Self = Self::of_ints(vshlq_n_s32::<23>(self.ints()));
        fn add_ints(self, other: Self) -> Self = Self::of_ints(vaddq_s32(self.ints(), other.ints()));
        fn add_pair_products(self, a: Self, b: Self) -> Self = {
            let (a, b) = (vreinterpretq_s16_f32(a.0), vreinterpretq_s16_f32(b.0));
            let products = vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
            self.add_ints(Self::of_ints(products))
        };
        fn interleave(self, other: Self) -> (Self, Self) =
            (Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0)));
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller vouches for the memory.
        unsafe { Self(vld1q_f32(from)) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { vst1q_f32(to, self.0) }
    }
}

impl Ints for Neon {
    intrinsics! {
        fn to_floats(self) -> Self = Self(vcvtq_f32_s32(self.ints()));
        fn to_ints(self) -> Self = Self::of_ints(vcvtnq_s32_f32(self.0));
        fn mul_ints(self, other: Self) -> Self = Self::of_ints(vmulq_s32(self.ints(), other.ints()));
        fn field(self, shift: u32, mask: i32) -> Self = {
            let shifted = vshlq_u32(vreinterpretq_u32_f32(self.0), vdupq_n_s32(-(shift as i32)));
            Self::of_ints(vandq_s32(vreinterpretq_s32_u32(shifted), vdupq_n_s32(mask)))
        };
        fn sub_bytes(self, other: Self) -> Self =
            Self(vreinterpretq_f32_u8(vsubq_u8(vreinterpretq_u8_f32(self.0), vreinterpretq_u8_f32(other.0))));
    }
}

/// The dot product takes two signed operands, so the unsigned one loses 128.
pub struct SignedDot;

#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction is that extension's, and touches only these registers.
    unsafe {
        std::arch::asm!(
            "sdot {sum:v}.4s, {a:v}.16b, {b:v}.16b",
            sum = inout(vreg) sum,
            a = in(vreg) a,
            b = in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl Dot for SignedDot {
    type V = Neon;
    const PER_WORD: usize = 4;
    const BIAS: i32 = 128;
    const ROOMY: bool = true;

    intrinsics! {
        fn dot(sum: Neon, a: Neon, b: Neon) -> Neon = {
            let signed = veorq_s32(a.ints(), vdupq_n_s32(0x8080_8080_u32 as i32));
            Neon::of_ints(signed_dot(sum.ints(), signed, b.ints()))
        };
    }
}
