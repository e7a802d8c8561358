//! The register-blocked kernel: up to six rows of A times one panel of B.
//!
//! A is read where it lies, through a table of row offsets and a list of segments along the depth.
//! That is what makes a convolution a product without copying patches.

use super::Finish;
use super::activation::{Activation, clamped, gated};
use super::words::{Floats, Multiply, Words};
use crate::simd::{self, Isa, Simd, prefetch};

pub const TILE_ROWS: usize = 6;
/// The step along the depth in a packed tile of A.
const PACKED_STEP: isize = TILE_ROWS as isize;
/// The steps of the depth in one round of the inner loop.
const ROUND: usize = 4;

/// One panel of B over one block of the depth, and where its products go.
pub struct Panel<'a> {
    pub a: *const f32,
    pub a_step: isize,
    /// The offset in each row of A, and the length, of each stretch of the depth. None is empty.
    pub segments: &'a [(isize, usize)],
    /// Each row holds `columns` rounded up to whole vectors.
    pub b: *const f32,
    pub b_step: usize,
    pub columns: usize,
    pub c: *mut f32,
    /// Whether to add to C, instead of replacing it.
    pub accumulate: bool,
    pub finish: Finish,
    pub words: Words,
    /// The panel that comes next, to be fetched meanwhile, or null.
    pub next: *const f32,
}

/// The address to prefetch next, and the bytes that it moves on for each step of the depth.
type Ahead = (*const u8, usize);
type Kernel = unsafe fn(&Panel, &[isize], &[isize], &mut Ahead);

/// The kernels of one instruction set.
pub struct Kernels {
    pub lanes: usize,
    /// The columns of a whole panel.
    pub width: usize,
    /// The longest block of the depth.
    pub depth: usize,
    float: Table,
}

/// By the number of vectors, then of rows, each less one.
type Table = &'static [[Kernel; TILE_ROWS]];

macro_rules! kernels {
    ($float:ty, depth $depth:literal, vectors $vectors:tt $(, $features:literal)?) => {{
        const FLOAT: Table = kernels!(@ table Floats<$float>, $vectors $(, $features)?);
        const KERNELS: Kernels = Kernels {
            lanes: <$float>::LANES,
            width: <$float>::LANES * FLOAT.len(),
            depth: $depth,
            float: FLOAT,
        };
        &KERNELS
    }};
    (@ table $multiply:ty, [$($vectors:literal),+] $(, $features:literal)*) => {{
        $(#[target_feature(enable = $features)])*
        unsafe fn kernel<const M: usize, const N: usize>(panel: &Panel, a: &[isize], c: &[isize], ahead: &mut Ahead) {
            // SAFETY: the caller's promises are passed on.
            unsafe { tiles::<$multiply, M, N>(panel, a, c, ahead) }
        }
        &[$(kernels!(@ kernel $vectors)),+]
    }};
    (@ $kernel:ident $n:literal) => {
        [$kernel::<1, $n>, $kernel::<2, $n>, $kernel::<3, $n>, $kernel::<4, $n>, $kernel::<5, $n>, $kernel::<6, $n>]
    };
}

#[cfg(target_arch = "x86_64")]
const BFLOAT: Table =
    kernels!(@ table super::words::Bfloats, [1, 2, 3, 4], "avx512f,avx512dq,avx512vl,avx512bf16");
#[cfg(not(target_arch = "x86_64"))]
const BFLOAT: Table = &[];

impl Kernels {
    #[inline]
    pub fn get() -> &'static Self {
        #[cfg(target_arch = "aarch64")]
        use simd::neon::Neon;
        use simd::portable::Portable;
        #[cfg(target_arch = "x86_64")]
        use simd::x86::{Avx2, Avx512};
        match simd::isa() {
            Isa::Portable => kernels!(Portable, depth 384, vectors [1, 2]),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => kernels!(Neon, depth 384, vectors [1, 2, 3, 4]),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => kernels!(Avx2, depth 384, vectors [1, 2], "avx2,fma"),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => {
                kernels!(Avx512, depth 384, vectors [1, 2, 3, 4], "avx512f,avx512dq,avx512vl")
            }
        }
    }

    /// The elements in a row of a packed panel of `columns`.
    #[inline]
    pub fn padded(&self, columns: usize) -> usize {
        (columns + self.lanes - 1) & !(self.lanes - 1)
    }

    /// Multiplies the rows of A at `a_rows` by the panel, into the rows of C at `c_rows`.
    ///
    /// # Safety
    /// Every element that `panel` and the offsets describe must be valid, and no other thread may
    /// touch those of C. `panel.columns` is from 1 to `self.width`.
    #[inline]
    pub unsafe fn sweep(&self, panel: &Panel, a_rows: &[isize], c_rows: &[isize]) {
        let (rows, width) = (a_rows.len(), self.padded(panel.columns));
        let table = match panel.words {
            Words::Floats => self.float,
            Words::Bfloats if simd::has_bfloat_dot() => BFLOAT,
            Words::Bfloats => unreachable!("only AVX-512 BF16 multiplies pairs of bfloat16"),
        };
        let kernels = &table[(width >> self.lanes.trailing_zeros()) - 1];
        let mut ahead = match panel.next.is_null() {
            true => (panel.b.cast(), 0),
            false => (panel.next.cast(), (4 * width).div_ceil(rows.div_ceil(TILE_ROWS)).min(64)),
        };
        // A tile of one or two rows has too few sums to hide their latency, so the end is shared out.
        let tail = match rows % TILE_ROWS {
            tail @ (1 | 2) if rows > TILE_ROWS => [4, tail + 2],
            tail => [tail, 0],
        };
        let mut start = 0;
        for count in [rows - tail[0] - tail[1], tail[0], tail[1]] {
            if count > 0 {
                let range = start..start + count;
                // SAFETY: the caller vouches for the memory, and `get` for the instruction set.
                unsafe {
                    kernels[count.min(TILE_ROWS) - 1](
                        panel,
                        &a_rows[range.clone()],
                        &c_rows[range],
                        &mut ahead,
                    )
                };
                start += count;
            }
        }
    }
}

/// Hides `offset` from LLVM, which would else trade it for a pointer to increment for each row.
#[inline(always)]
#[allow(unused_mut)]
fn opaque(mut offset: isize) -> isize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction in it.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) offset, options(pure, nomem, nostack, preserves_flags));
    }
    offset
}

/// Adds the products of one step of the depth.
///
/// # Safety
/// Each row of A must have an element at `offset`, and `b` must have `N` vectors.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices name registers")]
unsafe fn step<P: Multiply, const M: usize, const N: usize>(
    sums: &mut [[P::V; N]; M],
    a: &[*const f32; M],
    offset: isize,
    b: *const f32,
) {
    let mut row = [P::V::zero(); N];
    for j in 0..N {
        // SAFETY: the caller vouches for `N` vectors.
        row[j] = unsafe { P::V::load(b.add(j * P::V::LANES)) };
    }
    for i in 0..M {
        // SAFETY: the caller vouches for this element.
        let x = P::V::splat(unsafe { *a[i].wrapping_offset(offset) });
        for j in 0..N {
            sums[i][j] = P::add_product(sums[i][j], x, row[j]);
        }
    }
}

/// Runs tiles of `M` rows and `N` vectors.
///
/// The loop's own instructions count: a core that runs two threads decodes only half as many.
#[inline(always)]
unsafe fn tiles<P: Multiply, const M: usize, const N: usize>(
    panel: &Panel,
    a_rows: &[isize],
    c_rows: &[isize],
    ahead: &mut Ahead,
) {
    // SAFETY: the caller's promises are passed on. Constant steps become parts of the addresses.
    unsafe {
        match (panel.a_step, panel.b_step == N * P::V::LANES) {
            (1, true) if M >= 4 => tiles_by::<P, M, N, 1>(panel, a_rows, c_rows, ahead),
            (PACKED_STEP, true) if M == TILE_ROWS => {
                tiles_by::<P, M, N, PACKED_STEP>(panel, a_rows, c_rows, ahead)
            }
            _ => tiles_by::<P, M, N, 0>(panel, a_rows, c_rows, ahead),
        }
    }
}

/// Unless `A_STEP` is 0, it is the panel's, and B's rows follow on.
#[inline(always)]
unsafe fn tiles_by<P: Multiply, const M: usize, const N: usize, const A_STEP: isize>(
    panel: &Panel,
    a_rows: &[isize],
    c_rows: &[isize],
    ahead: &mut Ahead,
) {
    let (a_step, b_step) =
        if A_STEP == 0 { (panel.a_step, panel.b_step) } else { (A_STEP, N * P::V::LANES) };
    // A row of B of one cache line is fetched ahead in time by one request in each round.
    let requests = if N * P::V::LANES <= 16 { 1 } else { ROUND };
    let (mut next, next_step) = (ahead.0, (ahead.1 * ROUND / requests).min(64));
    for (a_rows, c_rows) in a_rows.as_chunks::<M>().0.iter().zip(c_rows.as_chunks::<M>().0) {
        let mut sums = [[P::V::zero(); N]; M];
        let mut a = [panel.a; M];
        for i in 0..M {
            a[i] = panel.a.wrapping_offset(a_rows[i]);
        }
        let mut b = panel.b;
        for &(mut offset, len) in panel.segments {
            for _ in 0..len / ROUND {
                for turn in 0..ROUND {
                    // SAFETY: `offset` is within the segment, and `b` is its row of the panel.
                    unsafe { step::<P, M, N>(&mut sums, &a, offset, b) };
                    if turn < requests {
                        prefetch(next);
                        next = next.wrapping_add(next_step);
                    }
                    (offset, b) = (offset + a_step, b.wrapping_add(b_step));
                    if A_STEP == 0 || turn + 1 == ROUND {
                        offset = opaque(offset);
                    }
                }
            }
            // The opaque count keeps LLVM from copying this loop's body three times.
            for _ in 0..opaque((len % ROUND) as isize) {
                // SAFETY: as above.
                unsafe { step::<P, M, N>(&mut sums, &a, offset, b) };
                (offset, b) = (opaque(offset + a_step), b.wrapping_add(b_step));
            }
        }
        // SAFETY: the caller vouches for `columns` elements in each of these rows of C.
        unsafe {
            match panel.columns - (N - 1) * P::V::LANES {
                last if last == P::V::LANES => store::<P, M, N>(panel, sums, c_rows, P::V::LANES),
                last => store::<P, M, N>(panel, sums, c_rows, last),
            }
        }
    }
    ahead.0 = next;
}

/// `last` is the number of columns in the last vector.
#[inline(always)]
unsafe fn store<P: Multiply, const M: usize, const N: usize>(
    panel: &Panel,
    mut sums: [[P::V; N]; M],
    c_rows: &[isize; M],
    last: usize,
) {
    macro_rules! each {
        (|$sum:ident, $row:ident, $column:ident, $count:ident| $body:expr) => {
            for i in 0..M {
                for j in 0..N {
                    let ($sum, $row, $column) = (&mut sums[i][j], c_rows[i], j * P::V::LANES);
                    let $count = if j + 1 < N { P::V::LANES } else { last };
                    $body
                }
            }
        };
    }
    let (c, Finish { bias, residual, activation }) = (panel.c, panel.finish);
    // SAFETY: C, and the bias and the residual if they are not null, have `columns` elements here.
    unsafe {
        if panel.accumulate {
            each!(|sum, row, column, count| {
                let held = P::V::load_up_to(c.offset(row).add(column), count);
                *sum = *sum + held;
            });
        }
        if !bias.is_null() {
            each!(
                |sum, _row, column, count| *sum = *sum + P::V::load_up_to(bias.add(column), count)
            );
        }
        if !residual.is_null() {
            each!(|sum, row, column, count| *sum =
                *sum + P::V::load_up_to(residual.offset(row).add(column), count));
        }
        match activation {
            Activation::None => {}
            Activation::Clamp(low, high) => {
                each!(|sum, _row, _column, _count| *sum = clamped(*sum, low, high))
            }
            Activation::Gated(ramp) => each!(|sum, _row, _column, _count| *sum = gated(*sum, ramp)),
        }
        each!(|sum, row, column, count| sum.store_up_to(c.offset(row).add(column), count));
    }
}
