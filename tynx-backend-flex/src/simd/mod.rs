//! A small vector trait, and the choice of instruction set at run time.
//!
//! A vector type's methods are safe because code reaches the type only through [`vectorized!`] or
//! the GEMM kernel table, and both pick it from [`isa`], which reports only what the CPU has.

#[cfg(target_arch = "x86_64")]
pub mod amx;
pub mod half;
pub mod ints;
pub mod math;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use std::ops::{Add, Div, Mul, Range, Sub};
use std::sync::atomic::{AtomicU8, Ordering};

use tynx_burn::{Result, bail};

/// The lanes of the widest vector.
pub const MAX_LANES: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Isa {
    Portable,
    #[cfg(target_arch = "aarch64")]
    Neon,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// From the slowest to the fastest.
const ISAS: &[(Isa, &str)] = &[
    (Isa::Portable, "portable"),
    #[cfg(target_arch = "aarch64")]
    (Isa::Neon, "neon"),
    #[cfg(target_arch = "x86_64")]
    (Isa::Avx2, "avx2"),
    #[cfg(target_arch = "x86_64")]
    (Isa::Avx512, "avx512"),
];

static CHOSEN: AtomicU8 = AtomicU8::new(0);

impl Isa {
    pub fn name(self) -> &'static str {
        ISAS[self as usize].1
    }

    fn is_available(self) -> bool {
        match self {
            Self::Portable => true,
            #[cfg(target_arch = "aarch64")]
            Self::Neon => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => {
                is_x86_feature_detected!("avx2")
                    && is_x86_feature_detected!("fma")
                    && is_x86_feature_detected!("f16c")
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                Self::Avx2.is_available()
                    && is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512vl")
            }
        }
    }
}

/// The names of the instruction sets that this CPU has, the fastest last.
pub fn available() -> Vec<&'static str> {
    ISAS.iter().filter(|(isa, _)| isa.is_available()).map(|(_, name)| *name).collect()
}

/// Picks the instruction set, once: packed weights are laid out for it.
pub fn choose() -> Result<()> {
    static DONE: std::sync::Once = std::sync::Once::new();
    let forced = std::env::var("TYNX_FLEX_ISA").ok().filter(|name| !name.is_empty());
    let wanted = |(isa, name): &(Isa, &str)| {
        isa.is_available() && forced.as_ref().is_none_or(|forced| forced == name)
    };
    let Some(index) = ISAS.iter().rposition(wanted) else {
        bail!(
            Value,
            "expected TYNX_FLEX_ISA to be one of {:?}, got {:?}",
            available(),
            forced.unwrap_or_default()
        );
    };
    DONE.call_once(|| CHOSEN.store(index as u8, Ordering::Relaxed));
    Ok(())
}

#[inline]
pub fn isa() -> Isa {
    ISAS[CHOSEN.load(Ordering::Relaxed) as usize].0
}

/// Whether the chosen instruction set comes with a dot product of bfloat16.
#[inline]
pub fn has_bfloat_dot() -> bool {
    #[cfg(target_arch = "x86_64")]
    return isa() == Isa::Avx512 && is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// A vector of `f32`.
pub trait Simd:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;
    type Mask: Copy;

    fn splat(value: f32) -> Self;
    /// # Safety
    /// `LANES` elements must be readable.
    unsafe fn load(from: *const f32) -> Self;
    /// # Safety
    /// `LANES` elements must be writable.
    unsafe fn store(self, to: *mut f32);
    /// `self * factor + term`.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// The greater of the two. NaN comes through from `other`, and may not from `self`.
    fn max(self, other: Self) -> Self;
    /// The lesser of the two, with NaN as in [`Simd::max`].
    fn min(self, other: Self) -> Self;
    fn sqrt(self) -> Self;
    fn floor(self) -> Self;
    /// Halves go to the even neighbour.
    fn round(self) -> Self;
    fn abs(self) -> Self;
    /// `self`, whose sign bit is clear, with the sign of `other`.
    fn with_sign(self, other: Self) -> Self;
    fn lt(self, other: Self) -> Self::Mask;
    fn le(self, other: Self) -> Self::Mask;
    fn eq(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, set: Self, unset: Self) -> Self;
    /// A bit for each lane, the first lane's lowest.
    fn bits(mask: Self::Mask) -> u32;
    /// Moves the low 9 bits of each lane up to the sign and the exponent.
    fn shift_to_exponent(self) -> Self;
    /// The lanes of the two in turn: the first halves, then the second halves.
    fn interleave(self, other: Self) -> (Self, Self);
    /// Reads the lanes as `i32`, and adds them.
    fn add_ints(self, other: Self) -> Self;
    /// Adds to each `i32` lane the dot product of the pairs of `i16` in those of `a` and `b`.
    fn add_pair_products(self, a: Self, b: Self) -> Self;

    /// The lanes at even places: those of `self`, then those of `other`.
    #[inline(always)]
    fn evens(self, other: Self) -> Self {
        // Interleaving rotates the bits of a lane's place, so one short of a full turn undoes it.
        let mut pair = (self, other);
        for _ in 0..Self::LANES.ilog2() {
            pair = pair.0.interleave(pair.1);
        }
        pair.0
    }

    /// # Safety
    /// `LANES` elements of float16 must be readable.
    #[inline(always)]
    unsafe fn load_halves(from: *const u16) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        for (i, lane) in lanes.iter_mut().enumerate().take(Self::LANES) {
            // SAFETY: the caller vouches for `from`.
            *lane = half::from_f16(unsafe { *from.add(i) });
        }
        Self::read(&lanes)
    }

    /// # Safety
    /// `LANES` elements of float16 must be writable.
    #[inline(always)]
    unsafe fn store_halves(self, to: *mut u16) {
        for (i, lane) in self.lanes().into_iter().enumerate().take(Self::LANES) {
            // SAFETY: the caller vouches for `to`.
            unsafe { *to.add(i) = half::to_f16(lane) };
        }
    }

    /// Loads `count < LANES` elements, and zeros after them.
    ///
    /// # Safety
    /// `count` elements must be readable.
    #[inline(always)]
    unsafe fn load_partial(from: *const f32, count: usize) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the caller vouches for `from`, and `lanes` holds any vector.
        unsafe {
            from.copy_to_nonoverlapping(lanes.as_mut_ptr(), count);
            Self::load(lanes.as_ptr())
        }
    }

    /// # Safety
    /// `count < LANES` elements must be writable.
    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize) {
        let lanes = self.lanes();
        // SAFETY: the caller vouches for `to`, and there are more lanes than `count`.
        unsafe { lanes.as_ptr().copy_to_nonoverlapping(to, count) }
    }

    /// # Safety
    /// `count` elements, or `LANES` if that is fewer, must be readable.
    #[inline(always)]
    unsafe fn load_up_to(from: *const f32, count: usize) -> Self {
        // SAFETY: each branch reads only what the caller vouches for.
        unsafe {
            if count >= Self::LANES { Self::load(from) } else { Self::load_partial(from, count) }
        }
    }

    /// # Safety
    /// `count` elements, or `LANES` if that is fewer, must be writable.
    #[inline(always)]
    unsafe fn store_up_to(self, to: *mut f32, count: usize) {
        // SAFETY: each branch writes only what the caller vouches for.
        unsafe { if count >= Self::LANES { self.store(to) } else { self.store_partial(to, count) } }
    }

    /// The first elements of `from`, and zeros if it is short.
    #[inline(always)]
    fn read(from: &[f32]) -> Self {
        // SAFETY: it reads no more than the slice holds.
        unsafe { Self::load_up_to(from.as_ptr(), from.len()) }
    }

    /// The first elements of `from`, and `filler` if it is short.
    #[inline(always)]
    fn read_or(from: &[f32], filler: Self) -> Self {
        Self::read(from).first_or(from.len(), filler)
    }

    /// The first `count` lanes of `self`, and the others of `filler`.
    #[inline(always)]
    fn first_or(self, count: usize, filler: Self) -> Self {
        const POSITIONS: [f32; MAX_LANES] =
            [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        if count >= Self::LANES {
            return self;
        }
        Self::select(Self::read(&POSITIONS).lt(Self::splat(count as f32)), self, filler)
    }

    /// Writes as many lanes as fit.
    #[inline(always)]
    fn write(self, to: &mut [f32]) {
        // SAFETY: it writes no more than the slice holds.
        unsafe { self.store_up_to(to.as_mut_ptr(), to.len()) }
    }

    #[inline(always)]
    fn lanes(self) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: `lanes` holds any vector.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    /// The greater of the two, or NaN if either is.
    #[inline(always)]
    fn maximum(self, other: Self) -> Self {
        Self::select(self.eq(self), self.max(other), self)
    }

    #[inline(always)]
    fn minimum(self, other: Self) -> Self {
        Self::select(self.eq(self), self.min(other), self)
    }

    /// Combines all the lanes, and leaves the result in each.
    #[inline(always)]
    fn fold(mut self, combine: impl Fn(Self, Self) -> Self) -> Self {
        for _ in 0..Self::LANES.ilog2() {
            let (low, high) = self.interleave(self);
            self = combine(low, high);
        }
        self
    }

    /// The sum of the lanes, in each lane.
    #[inline(always)]
    fn total(self) -> Self {
        self.fold(
            #[inline(always)]
            |a, b| a + b,
        )
    }
}

/// The starts of the vectors that cover `len` elements.
#[inline(always)]
pub fn steps<V: Simd>(len: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(V::LANES)).map(|vector| vector * V::LANES)
}

/// Visits the vectors that cover `range`. The whole ones have a constant length, so that
/// their loads and stores need no check.
#[inline(always)]
pub fn for_vectors<V: Simd>(range: Range<usize>, mut visit: impl FnMut(Range<usize>)) {
    let mut start = range.start;
    for _ in 0..range.len() / V::LANES {
        visit(start..start + V::LANES);
        start += V::LANES;
    }
    if start < range.end {
        visit(start..range.end);
    }
}

/// The bits of [`Simd::bits`] that stand for the first `count` lanes.
#[inline(always)]
pub fn lane_bits<V: Simd>(count: usize) -> u32 {
    (1 << count.min(V::LANES)) - 1
}

/// Copies a block of up to `LANES` rows and columns, transposed. Columns past `rows` in the result
/// are zero, and `width` of each row's columns are written.
///
/// # Safety
/// `from(i)` must have `columns` readable elements for each `i < rows`, and `to` must have `columns`
/// rows, `to_stride` apart, of `width` writable elements.
#[inline(always)]
pub unsafe fn transpose<V: Simd>(
    from: impl Fn(usize) -> *const f32,
    (rows, columns): (usize, usize),
    to: *mut f32,
    to_stride: isize,
    width: usize,
) {
    let mut block = [V::zero(); MAX_LANES];
    for (i, row) in block.iter_mut().enumerate().take(V::LANES) {
        if i < rows {
            // SAFETY: the caller vouches for this row.
            *row = unsafe { V::load_up_to(from(i), columns) };
        }
    }
    for _ in 0..V::LANES.ilog2() {
        let before = block;
        for i in 0..V::LANES / 2 {
            (block[2 * i], block[2 * i + 1]) = before[i].interleave(before[i + V::LANES / 2]);
        }
    }
    for (j, column) in block.iter().enumerate().take(V::LANES) {
        if j < columns {
            // SAFETY: the caller vouches for this row of the result.
            unsafe { column.store_up_to(to.offset(j as isize * to_stride), width) };
        }
    }
}

/// Asks for a cache line to be brought near. Any address will do.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Declares a function that calls `generic::<V>` with the chosen instruction set's vector `V`.
///
/// `generic`, and all that it calls with vectors, must be `#[inline(always)]`, closures included:
/// only then is it compiled with the instruction set enabled.
macro_rules! vectorized {
    ($vis:vis fn $name:ident($($argument:ident: $type:ty),* $(,)?) = $generic:ident) => {
        $crate::simd::vectorized!(@ $vis [] $name($($argument: $type),*) = $generic);
    };
    ($vis:vis unsafe fn $name:ident($($argument:ident: $type:ty),* $(,)?) = $generic:ident) => {
        $crate::simd::vectorized!(@ $vis [unsafe] $name($($argument: $type),*) = $generic);
    };
    (@ $vis:vis [$($unsafe:tt)?] $name:ident($($argument:ident: $type:ty),*) = $generic:ident) => {
        #[allow(unsafe_op_in_unsafe_fn)]
        $vis $($unsafe)? fn $name($($argument: $type),*) {
            use $crate::simd::{self, Isa};

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma,f16c")]
            $($unsafe)? fn avx2($($argument: $type),*) {
                $generic::<simd::x86::Avx2>($($argument),*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")]
            $($unsafe)? fn avx512($($argument: $type),*) {
                $generic::<simd::x86::Avx512>($($argument),*)
            }

            #[inline(never)]
            $($unsafe)? fn baseline<V: simd::ints::Ints>($($argument: $type),*) {
                $generic::<V>($($argument),*)
            }

            match simd::isa() {
                Isa::Portable => baseline::<simd::portable::Portable>($($argument),*),
                #[cfg(target_arch = "aarch64")]
                Isa::Neon => baseline::<simd::neon::Neon>($($argument),*),
                #[cfg(target_arch = "x86_64")]
                // SAFETY: `isa` reports only what the CPU has.
                Isa::Avx2 => unsafe { avx2($($argument),*) },
                #[cfg(target_arch = "x86_64")]
                // SAFETY: `isa` reports only what the CPU has.
                Isa::Avx512 => unsafe { avx512($($argument),*) },
            }
        }
    };
}

/// Implements methods whose bodies are register-only intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty = $body:expr;)+) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name($($parameters)*) -> $result {
            // SAFETY: this type is used only on a CPU with its instructions, and no memory is read.
            unsafe { $body }
        }
    )+};
}

macro_rules! operators {
    ($vector:ty, $add:expr, $sub:expr, $mul:expr, $div:expr) => {
        $crate::simd::operators!(@ $vector, Add add $add);
        $crate::simd::operators!(@ $vector, Sub sub $sub);
        $crate::simd::operators!(@ $vector, Mul mul $mul);
        $crate::simd::operators!(@ $vector, Div div $div);
    };
    (@ $vector:ty, $trait:ident $method:ident $function:expr) => {
        impl std::ops::$trait for $vector {
            type Output = Self;
            $crate::simd::intrinsics! { fn $method(self, other: Self) -> Self = Self($function(self.0, other.0)); }
        }
    };
}

pub(crate) use {intrinsics, operators, vectorized};
