//! AVX2 with FMA, and AVX-512.

use std::arch::x86_64::*;

use super::{Simd, intrinsics, operators};

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
const DOWN: i32 = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;

#[derive(Clone, Copy)]
pub struct Avx2(__m256);

operators!(Avx2, _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps);

impl Avx2 {
    intrinsics! {
        fn ints(self) -> __m256i = _mm256_castps_si256(self.0);
        fn of_ints(ints: __m256i) -> Self = Self(_mm256_castsi256_ps(ints));
        fn first(count: usize) -> __m256i =
            _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    }
}

/// In assembly that no load may pass, or LLVM would reorder a tile and run out of registers.
#[inline]
#[target_feature(enable = "avx2")]
fn add_pair_products(mut sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: both instructions are AVX2's, and touch only these registers.
    unsafe {
        std::arch::asm!(
            "vpmaddwd {products}, {a}, {b}",
            "vpaddd {sum}, {sum}, {products}",
            sum = inout(ymm_reg) sum,
            a = in(ymm_reg) a,
            b = in(ymm_reg) b,
            products = out(ymm_reg) _,
            options(nostack, preserves_flags),
        );
    }
    sum
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    type Mask = __m256;

    intrinsics! {
        fn splat(value: f32) -> Self = Self(_mm256_set1_ps(value));
        fn mul_add(self, factor: Self, term: Self) -> Self = Self(_mm256_fmadd_ps(self.0, factor.0, term.0));
        fn max(self, other: Self) -> Self = Self(_mm256_max_ps(self.0, other.0));
        fn min(self, other: Self) -> Self = Self(_mm256_min_ps(self.0, other.0));
        fn sqrt(self) -> Self = Self(_mm256_sqrt_ps(self.0));
        fn floor(self) -> Self = Self(_mm256_round_ps::<DOWN>(self.0));
        fn round(self) -> Self = Self(_mm256_round_ps::<NEAREST>(self.0));
        fn abs(self) -> Self = Self(_mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0));
        fn with_sign(self, other: Self) -> Self =
            Self(_mm256_or_ps(self.0, _mm256_and_ps(_mm256_set1_ps(-0.0), other.0)));
        fn lt(self, other: Self) -> __m256 = _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0);
        fn le(self, other: Self) -> __m256 = _mm256_cmp_ps::<_CMP_LE_OQ>(self.0, other.0);
        fn eq(self, other: Self) -> __m256 = _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0);
        fn select(mask: __m256, set: Self, unset: Self) -> Self = Self(_mm256_blendv_ps(unset.0, set.0, mask));
        fn shift_to_exponent(self) -> Self = Self::of_ints(_mm256_slli_epi32::<23>(self.ints()));
        fn add_ints(self, other: Self) -> Self = Self::of_ints(_mm256_add_epi32(self.ints(), other.ints()));
        fn add_pair_products(self, a: Self, b: Self) -> Self =
            Self::of_ints(add_pair_products(self.ints(), a.ints(), b.ints()));
        fn interleave(self, other: Self) -> (Self, Self) = {
            let (low, high) = (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            (Self(_mm256_permute2f128_ps::<0x20>(low, high)), Self(_mm256_permute2f128_ps::<0x31>(low, high)))
        };
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller vouches for the memory.
        unsafe { Self(_mm256_loadu_ps(from)) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm256_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    unsafe fn load_partial(from: *const f32, count: usize) -> Self {
        // SAFETY: lanes outside the mask are not read.
        unsafe { Self(_mm256_maskload_ps(from, Self::first(count))) }
    }

    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize) {
        // SAFETY: lanes outside the mask are not written.
        unsafe { _mm256_maskstore_ps(to, Self::first(count), self.0) }
    }
}

/// `VNNI` says whether integer products may use that extension.
#[derive(Clone, Copy)]
pub struct Wide<const VNNI: bool>(__m512);

pub type Avx512 = Wide<false>;
pub type Avx512Vnni = Wide<true>;

operators!(Avx512, _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);
operators!(Avx512Vnni, _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);

impl<const VNNI: bool> Wide<VNNI> {
    intrinsics! {
        fn ints(self) -> __m512i = _mm512_castps_si512(self.0);
        fn of_ints(ints: __m512i) -> Self = Self(_mm512_castsi512_ps(ints));
    }
}

impl<const VNNI: bool> Simd for Wide<VNNI>
where
    Self: std::ops::Add<Output = Self> + std::ops::Sub<Output = Self>,
    Self: std::ops::Mul<Output = Self> + std::ops::Div<Output = Self>,
{
    const LANES: usize = 16;
    type Mask = __mmask16;

    intrinsics! {
        fn splat(value: f32) -> Self = Self(_mm512_set1_ps(value));
        fn mul_add(self, factor: Self, term: Self) -> Self = Self(_mm512_fmadd_ps(self.0, factor.0, term.0));
        fn max(self, other: Self) -> Self = Self(_mm512_max_ps(self.0, other.0));
        fn min(self, other: Self) -> Self = Self(_mm512_min_ps(self.0, other.0));
        fn sqrt(self) -> Self = Self(_mm512_sqrt_ps(self.0));
        fn floor(self) -> Self = Self(_mm512_roundscale_ps::<DOWN>(self.0));
        fn round(self) -> Self = Self(_mm512_roundscale_ps::<NEAREST>(self.0));
        fn abs(self) -> Self = Self(_mm512_abs_ps(self.0));
        fn with_sign(self, other: Self) -> Self =
            Self(_mm512_or_ps(self.0, _mm512_and_ps(_mm512_set1_ps(-0.0), other.0)));
        fn lt(self, other: Self) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0);
        fn le(self, other: Self) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, other.0);
        fn eq(self, other: Self) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0);
        fn select(mask: __mmask16, set: Self, unset: Self) -> Self = Self(_mm512_mask_blend_ps(mask, unset.0, set.0));
        fn shift_to_exponent(self) -> Self = Self::of_ints(_mm512_slli_epi32::<23>(self.ints()));
        fn add_ints(self, other: Self) -> Self = Self::of_ints(_mm512_add_epi32(self.ints(), other.ints()));
        fn add_pair_products(self, a: Self, b: Self) -> Self = match VNNI {
            true => Self::of_ints(_mm512_dpwssd_epi32(self.ints(), a.ints(), b.ints())),
            false => self.add_ints(Self::of_ints(_mm512_madd_epi16(a.ints(), b.ints()))),
        };
        fn interleave(self, other: Self) -> (Self, Self) = {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            (Self(_mm512_permutex2var_ps(self.0, low, other.0)), Self(_mm512_permutex2var_ps(self.0, high, other.0)))
        };
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller vouches for the memory.
        unsafe { Self(_mm512_loadu_ps(from)) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm512_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    unsafe fn load_partial(from: *const f32, count: usize) -> Self {
        // SAFETY: lanes outside the mask are not read.
        unsafe { Self(_mm512_maskz_loadu_ps((1 << count) - 1, from)) }
    }

    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize) {
        // SAFETY: lanes outside the mask are not written.
        unsafe { _mm512_mask_storeu_ps(to, (1 << count) - 1, self.0) }
    }
}
