//! Vectors whose lanes are read as `i32`, and the instructions that sum products of bytes.

use std::sync::OnceLock;

use super::{MAX_LANES, Simd};

/// Every method has a plain form, lane by lane, that an instruction set may replace.
pub trait Ints: Simd {
    #[inline(always)]
    fn splat_int(value: i32) -> Self {
        Self::splat(f32::from_bits(value as u32))
    }

    /// As [`Simd::read`].
    #[inline(always)]
    fn read_ints(from: &[i32]) -> Self {
        // SAFETY: it reads no more than the slice holds.
        unsafe { Self::load_up_to(from.as_ptr().cast(), from.len()) }
    }

    #[inline(always)]
    fn from_ints(lane: impl Fn(usize) -> i32) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        for (index, out) in lanes[..Self::LANES].iter_mut().enumerate() {
            *out = f32::from_bits(lane(index) as u32);
        }
        Self::read(&lanes)
    }

    #[inline(always)]
    fn int_lanes(self) -> [i32; MAX_LANES] {
        self.lanes().map(|lane| lane.to_bits() as i32)
    }

    #[inline(always)]
    fn zip_ints(self, other: Self, lane: impl Fn(i32, i32) -> i32) -> Self {
        let (a, b) = (self.int_lanes(), other.int_lanes());
        Self::from_ints(|index| lane(a[index], b[index]))
    }

    #[inline(always)]
    fn to_floats(self) -> Self {
        self.zip_ints(self, |a, _| (a as f32).to_bits() as i32)
    }

    /// Halves go to the even neighbour. The floats must fit.
    #[inline(always)]
    fn to_ints(self) -> Self {
        self.round().zip_ints(self, |a, _| f32::from_bits(a as u32) as i32)
    }

    /// The greater of two floats, and `low` for NaN.
    #[inline(always)]
    fn at_least(self, low: Self) -> Self {
        Self::select(low.le(self), self, low)
    }

    #[inline(always)]
    fn mul_ints(self, other: Self) -> Self {
        self.zip_ints(other, i32::wrapping_mul)
    }

    #[inline(always)]
    fn max_ints(self, other: Self) -> Self {
        self.zip_ints(other, i32::max)
    }

    /// `(self >> shift) & mask`.
    #[inline(always)]
    fn field(self, shift: u32, mask: i32) -> Self {
        self.zip_ints(self, |a, _| (a as u32 >> shift) as i32 & mask)
    }

    /// The wrapping differences of each lane's four bytes.
    #[inline(always)]
    fn sub_bytes(self, other: Self) -> Self {
        self.zip_ints(other, |a, b| {
            let (a, b) = (a.to_le_bytes(), b.to_le_bytes());
            i32::from_le_bytes(std::array::from_fn(|index| a[index].wrapping_sub(b[index])))
        })
    }

    /// The lanes that `indices`, each below `LANES`, name.
    #[inline(always)]
    fn permute(self, indices: Self) -> Self {
        let lanes = self.int_lanes();
        indices.zip_ints(indices, |index, _| lanes[index as usize % Self::LANES])
    }

    /// The entries that `self`, each below 16, names.
    #[inline(always)]
    fn pick(self, table: &[f32; 16]) -> Self {
        self.zip_ints(self, |index, _| table[index as usize % 16].to_bits() as i32)
    }

    /// Unsigned bytes, one to a lane, and zeros past `count`.
    ///
    /// # Safety
    /// `count` bytes, or `LANES` if that is fewer, must be readable.
    #[inline(always)]
    unsafe fn load_bytes(from: *const u8, count: usize) -> Self {
        // SAFETY: only the bytes that the caller vouches for are read.
        Self::from_ints(|index| if index < count { unsafe { *from.add(index) }.into() } else { 0 })
    }

    /// Stores lanes that are from 0 to 255.
    ///
    /// # Safety
    /// `count` bytes, or `LANES` if that is fewer, must be writable.
    #[inline(always)]
    unsafe fn store_bytes(self, to: *mut u8, count: usize) {
        for (index, &lane) in self.int_lanes()[..Self::LANES].iter().enumerate() {
            if index < count {
                // SAFETY: the caller vouches for this byte.
                unsafe { *to.add(index) = lane as u8 };
            }
        }
    }

    /// Adds to each lane the products of the unsigned bytes of `a` with the signed ones of `b`.
    /// The bytes of one of the two must have at most 6 bits, or a pair's sum may saturate.
    #[inline(always)]
    fn add_narrow_products(self, a: Self, b: Self) -> Self {
        self.add_ints(a.zip_ints(b, |a, b| {
            let pairs = a.to_le_bytes().into_iter().zip(b.to_le_bytes());
            pairs.map(|(a, b)| i32::from(a) * i32::from(b as i8)).sum()
        }))
    }
}

impl Ints for super::portable::Portable {}

/// A vector whose lane `i` is the sum of the lanes of `vectors[i]`, which it overwrites.
#[inline(always)]
pub fn totals<V: Simd>(vectors: &mut [V; MAX_LANES]) -> V {
    let mut count = V::LANES;
    for _ in 0..V::LANES.ilog2() {
        count /= 2;
        for index in 0..count {
            let (low, high) = vectors[index].interleave(vectors[index + count]);
            vectors[index] = low + high;
        }
    }
    vectors[0]
}

/// How an instruction set sums the products in a 32-bit word, exactly.
pub trait Dot {
    type V: Ints;
    /// 4 if a word holds bytes, or 2 if they are widened to `i16`.
    const PER_WORD: usize;
    /// What the sums take off each unsigned byte first.
    const BIAS: i32 = 0;
    /// Whether there are 32 vector registers, not 16.
    const ROOMY: bool;

    /// `a` is unsigned and `b` signed.
    fn dot(sum: Self::V, a: Self::V, b: Self::V) -> Self::V;

    /// As [`Ints::add_narrow_products`], but for `BIAS`.
    #[inline(always)]
    fn dot_narrow(sum: Self::V, a: Self::V, b: Self::V) -> Self::V {
        if Self::PER_WORD == 4 { Self::dot(sum, a, b) } else { sum.add_narrow_products(a, b) }
    }
}

/// For a CPU without a dot product of bytes. `vpmaddubsw` would saturate on them.
pub struct Pairs<V>(V);

impl<V: Ints> Dot for Pairs<V> {
    type V = V;
    const PER_WORD: usize = 2;
    const ROOMY: bool = V::LANES == 16 || cfg!(target_arch = "aarch64");

    #[inline(always)]
    fn dot(sum: V, a: V, b: V) -> V {
        sum.add_pair_products(a, b)
    }
}

/// Whether the chosen instruction set's dot product of bytes is there, and is wanted.
pub fn has_dot() -> bool {
    static HAS_DOT: OnceLock<bool> = OnceLock::new();
    *HAS_DOT.get_or_init(|| {
        let detected = match super::isa() {
            super::Isa::Portable => false,
            #[cfg(target_arch = "aarch64")]
            super::Isa::Neon => std::arch::is_aarch64_feature_detected!("dotprod"),
            #[cfg(target_arch = "x86_64")]
            super::Isa::Avx2 => is_x86_feature_detected!("avxvnni"),
            #[cfg(target_arch = "x86_64")]
            super::Isa::Avx512 => is_x86_feature_detected!("avx512vnni"),
        };
        detected && std::env::var_os("TYNX_FLEX_DOT").is_none_or(|value| value != "0")
    })
}

/// As [`vectorized!`](super::vectorized), for an unsafe function that is generic over [`Dot`].
macro_rules! dotted {
    ($vis:vis unsafe fn $name:ident($($argument:ident: $type:ty),* $(,)?) = $generic:ident) => {
        #[allow(unsafe_op_in_unsafe_fn)]
        $vis unsafe fn $name($($argument: $type),*) {
            use $crate::simd::ints::{Pairs, has_dot};
            use $crate::simd::{self, Isa};

            macro_rules! with {
                ($features:literal, $dot:ty) => {{
                    #[target_feature(enable = $features)]
                    unsafe fn enabled($($argument: $type),*) {
                        $generic::<$dot>($($argument),*)
                    }
                    enabled($($argument),*)
                }};
            }

            #[inline(never)]
            unsafe fn portable($($argument: $type),*) {
                $generic::<Pairs<simd::portable::Portable>>($($argument),*)
            }

            // `isa` and `has_dot` report only what the CPU has.
            match (simd::isa(), has_dot()) {
                (Isa::Portable, _) => portable($($argument),*),
                #[cfg(target_arch = "aarch64")]
                (Isa::Neon, false) => with!("neon", Pairs<simd::neon::Neon>),
                #[cfg(target_arch = "aarch64")]
                (Isa::Neon, true) => with!("neon,dotprod", simd::neon::SignedDot),
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx2, false) => with!("avx2,fma", Pairs<simd::x86::Avx2>),
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx2, true) => with!("avx2,fma,avxvnni", simd::x86::AvxVnni),
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx512, false) => {
                    with!("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl", Pairs<simd::x86::Avx512>)
                }
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx512, true) => with!(
                    "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni",
                    simd::x86::Avx512Vnni
                ),
            }
        }
    };
}

pub(crate) use dotted;

/// The constants of the chosen [`Dot`], for code that lays its operands out.
#[derive(Clone, Copy, Default)]
pub struct Layout {
    pub lanes: usize,
    pub per_word: usize,
    pub roomy: bool,
}

#[inline(always)]
fn describe<D: Dot>(layout: &mut Layout) {
    *layout = Layout { lanes: D::V::LANES, per_word: D::PER_WORD, roomy: D::ROOMY };
}

dotted!(unsafe fn describe_chosen(layout: &mut Layout) = describe);

pub fn layout() -> Layout {
    let mut layout = Layout::default();
    // SAFETY: it only reads constants.
    unsafe { describe_chosen(&mut layout) };
    layout
}
