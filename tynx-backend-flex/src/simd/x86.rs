//! AVX2 with FMA and F16C, and AVX-512.

use std::arch::x86_64::*;

use super::ints::{Dot, Ints};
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
        fn bits(mask: __m256) -> u32 = _mm256_movemask_ps(mask) as u32;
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
    unsafe fn load_halves(from: *const u16) -> Self {
        // SAFETY: the caller vouches for the memory.
        unsafe { Self(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn store_halves(self, to: *mut u16) {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0)) }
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
        fn bits(mask: __mmask16) -> u32 = u32::from(mask);
        fn shift_to_exponent(self) -> Self = Self::of_ints(_mm512_slli_epi32::<23>(self.ints()));
        fn add_ints(self, other: Self) -> Self = Self::of_ints(_mm512_add_epi32(self.ints(), other.ints()));
        fn add_pair_products(self, a: Self, b: Self) -> Self = match VNNI {
            true => Self::of_ints(_mm512_dpwssd_epi32(self.ints(), a.ints(), b.ints())),
            false => self.add_ints(Self::of_ints(_mm512_madd_epi16(a.ints(), b.ints()))),
        };
        fn evens(self, other: Self) -> Self = {
            let places = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            Self(_mm512_permutex2var_ps(self.0, places, other.0))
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
    unsafe fn load_halves(from: *const u16) -> Self {
        // SAFETY: the caller vouches for the memory.
        unsafe { Self(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn store_halves(self, to: *mut u16) {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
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

impl Ints for Avx2 {
    intrinsics! {
        fn to_floats(self) -> Self = Self(_mm256_cvtepi32_ps(self.ints()));
        fn to_ints(self) -> Self = Self::of_ints(_mm256_cvtps_epi32(self.0));
        fn at_least(self, low: Self) -> Self = self.max(low);
        fn max_ints(self, other: Self) -> Self = Self::of_ints(_mm256_max_epi32(self.ints(), other.ints()));
        fn mul_ints(self, other: Self) -> Self = Self::of_ints(_mm256_mullo_epi32(self.ints(), other.ints()));
        fn field(self, shift: u32, mask: i32) -> Self = {
            let shifted = _mm256_srlv_epi32(self.ints(), _mm256_set1_epi32(shift as i32));
            Self::of_ints(_mm256_and_si256(shifted, _mm256_set1_epi32(mask)))
        };
        fn sub_bytes(self, other: Self) -> Self = Self::of_ints(_mm256_sub_epi8(self.ints(), other.ints()));
        fn permute(self, indices: Self) -> Self = Self(_mm256_permutevar8x32_ps(self.0, indices.ints()));
        fn pick(self, table: &[f32; 16]) -> Self = {
            let (low, high) = (Self::read(table).permute(self), Self::read(&table[8..]).permute(self));
            Self(_mm256_blendv_ps(low.0, high.0, Self::of_ints(_mm256_slli_epi32::<28>(self.ints())).0))
        };
        fn add_narrow_products(self, a: Self, b: Self) -> Self = {
            let pairs = _mm256_maddubs_epi16(a.ints(), b.ints());
            Self::of_ints(add_pair_products(self.ints(), pairs, _mm256_set1_epi16(1)))
        };
    }

    #[inline(always)]
    unsafe fn load_bytes(from: *const u8, count: usize) -> Self {
        // SAFETY: each branch reads only what the caller vouches for.
        unsafe {
            let word = match count {
                8.. => from.cast::<i64>().read_unaligned(),
                _ => (0..count).fold(0, |word, at| word | i64::from(*from.add(at)) << (8 * at)),
            };
            Self::of_ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(word)))
        }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, to: *mut u8, count: usize) {
        // SAFETY: each branch writes only what the caller vouches for.
        unsafe {
            let (low, high) =
                (_mm256_castsi256_si128(self.ints()), _mm256_extracti128_si256::<1>(self.ints()));
            let shorts = _mm_packs_epi32(low, high);
            let word = _mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts));
            match count {
                8.. => to.cast::<i64>().write_unaligned(word),
                _ => to.copy_from_nonoverlapping(word.to_le_bytes().as_ptr(), count),
            }
        }
    }
}

impl<const VNNI: bool> Ints for Wide<VNNI>
where
    Self: Simd,
{
    intrinsics! {
        fn to_floats(self) -> Self = Self(_mm512_cvtepi32_ps(self.ints()));
        fn to_ints(self) -> Self = Self::of_ints(_mm512_cvtps_epi32(self.0));
        fn at_least(self, low: Self) -> Self = self.max(low);
        fn max_ints(self, other: Self) -> Self = Self::of_ints(_mm512_max_epi32(self.ints(), other.ints()));
        fn mul_ints(self, other: Self) -> Self = Self::of_ints(_mm512_mullo_epi32(self.ints(), other.ints()));
        fn field(self, shift: u32, mask: i32) -> Self = {
            let shifted = _mm512_srlv_epi32(self.ints(), _mm512_set1_epi32(shift as i32));
            Self::of_ints(_mm512_and_si512(shifted, _mm512_set1_epi32(mask)))
        };
        fn sub_bytes(self, other: Self) -> Self = Self::of_ints(_mm512_sub_epi8(self.ints(), other.ints()));
        fn permute(self, indices: Self) -> Self = Self(_mm512_permutexvar_ps(indices.ints(), self.0));
        fn pick(self, table: &[f32; 16]) -> Self = Self::read(table).permute(self);
        fn add_narrow_products(self, a: Self, b: Self) -> Self = {
            let pairs = Self::of_ints(_mm512_maddubs_epi16(a.ints(), b.ints()));
            self.add_pair_products(pairs, Self::splat_int(0x0001_0001))
        };
    }

    #[inline(always)]
    unsafe fn load_bytes(from: *const u8, count: usize) -> Self {
        // SAFETY: lanes outside the mask are not read.
        unsafe {
            Self::of_ints(_mm512_cvtepu8_epi32(match count {
                16.. => _mm_loadu_si128(from.cast()),
                _ => _mm_maskz_loadu_epi8((1 << count) - 1, from.cast()),
            }))
        }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, to: *mut u8, count: usize) {
        // SAFETY: lanes outside the mask are not written.
        unsafe {
            let bytes = _mm512_cvtepi32_epi8(self.ints());
            match count {
                16.. => _mm_storeu_si128(to.cast(), bytes),
                _ => _mm_mask_storeu_epi8(to.cast(), (1 << count) - 1, bytes),
            }
        }
    }
}

/// Declares `vpdpbusd` in assembly, for the reason that [`add_pair_products`] has.
macro_rules! dot_instruction {
    ($name:ident, $feature:literal, $ints:ty, $register:ident, $instruction:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sum: $ints, a: $ints, b: $ints) -> $ints {
            // SAFETY: the instruction is that feature's, and touches only these registers.
            unsafe {
                std::arch::asm!(
                    $instruction,
                    inout($register) sum,
                    in($register) a,
                    in($register) b,
                    options(nostack, preserves_flags),
                );
            }
            sum
        }
    };
}

dot_instruction!(add_wide_quads, "avx512f,avx512vnni", __m512i, zmm_reg, "vpdpbusd {}, {}, {}");
dot_instruction!(add_quads, "avx2,avxvnni", __m256i, ymm_reg, "{{vex}} vpdpbusd {}, {}, {}");

dot_instruction!(add_bfloat_pairs, "avx512f,avx512bf16", __m512, zmm_reg, "vdpbf16ps {}, {}, {}");

impl Avx512 {
    /// Adds to each lane the dot product of the pairs of bfloat16 in those of `a` and `b`.
    ///
    /// # Safety
    /// The CPU must have AVX-512 BF16.
    #[inline(always)]
    pub unsafe fn add_bfloat_products(self, a: Self, b: Self) -> Self {
        // SAFETY: the caller vouches for the instruction.
        Self(unsafe { add_bfloat_pairs(self.0, a.0, b.0) })
    }
}

impl Dot for Avx512Vnni {
    type V = Self;
    const PER_WORD: usize = 4;
    const ROOMY: bool = true;

    intrinsics! {
        fn dot(sum: Self, a: Self, b: Self) -> Self = Self::of_ints(add_wide_quads(sum.ints(), a.ints(), b.ints()));
    }
}

pub struct AvxVnni;

impl Dot for AvxVnni {
    type V = Avx2;
    const PER_WORD: usize = 4;
    const ROOMY: bool = false;

    intrinsics! {
        fn dot(sum: Avx2, a: Avx2, b: Avx2) -> Avx2 = Avx2::of_ints(add_quads(sum.ints(), a.ints(), b.ints()));
    }
}
