//! Intel's matrix unit, AMX: eight tiles of up to 16 rows of 16 words.
//!
//! Tiles 0 to 3 hold two by two blocks of sums, 4 and 5 the left operand, and 6 and 7 the right.
//! The compiler never uses them, so they keep their values from one `asm!` to the next.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::sync::OnceLock;

use super::{Isa, ints, isa, prefetch};

/// The rows of a tile of sums, and its columns.
pub const SIDE: usize = 16;

/// Whether the tiles are there, are wanted, and may be used.
pub fn has_tiles() -> bool {
    const BFLOATS_TILES_AND_BYTES: u32 = 1 << 22 | 1 << 24 | 1 << 25;
    static HAS_TILES: OnceLock<bool> = OnceLock::new();
    *HAS_TILES.get_or_init(|| {
        isa() == Isa::Avx512
            && ints::has_dot()
            && __cpuid_count(7, 0).edx & BFLOATS_TILES_AND_BYTES == BFLOATS_TILES_AND_BYTES
            && std::env::var_os("TYNX_FLEX_AMX").is_none_or(|value| value != "0")
            && is_permitted()
    })
}

/// Linux saves the tiles only for a process that has asked. All its threads and forks then have them.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: this request takes no pointer.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}

/// The longest step that covers a depth of `words` exactly, if it is long enough to beat vectors.
pub fn step_for(words: usize) -> Option<usize> {
    (4..=SIDE).rev().find(|&step| words.is_multiple_of(step)).filter(|_| has_tiles())
}

/// Asks for `count` cache lines from `start` on, and gives the next one.
#[inline(always)]
pub fn prefetch_lines(start: *const u8, count: usize) -> *const u8 {
    (0..count).for_each(|line| prefetch(start.wrapping_add(64 * line)));
    start.wrapping_add(64 * count)
}

/// Where the rows of a tile lie: the first, and the bytes from each to the next.
pub type Strided = (*const u8, usize);

/// The calling thread's tiles, shaped for one step of the depth. They are released on drop, so that
/// the OS needn't save them.
pub struct Tiles(());

#[repr(C, align(64))]
struct Shapes {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

macro_rules! load {
    ($tile:literal, $start:expr, $stride:expr $(, $hint:literal)?) => {
        asm!(
            concat!("tileloadd", $($hint,)? " tmm", $tile, ", [{} + {} * 1]"),
            in(reg) $start, in(reg) $stride, options(nostack, readonly, preserves_flags),
        )
    };
}

macro_rules! store {
    ($tile:literal, $start:expr, $stride:expr) => {
        asm!(
            concat!("tilestored [{} + {} * 1], tmm", $tile),
            in(reg) $start, in(reg) $stride, options(nostack, preserves_flags),
        )
    };
}

/// Runs `$move!` on each of the `$m` by `$n` tiles of sums, in a matrix of words.
macro_rules! each_sum {
    ($move:ident, $m:ident, $n:ident, $start:expr, $stride:expr) => {{
        let (upper, lower) = ($start, $start.wrapping_add(SIDE * $stride));
        $move!(0, upper, $stride);
        if $n > 1 {
            $move!(1, upper.add(4 * SIDE), $stride);
        }
        if $m > 1 {
            $move!(2, lower, $stride);
        }
        if $m > 1 && $n > 1 {
            $move!(3, lower.add(4 * SIDE), $stride);
        }
    }};
}

impl Tiles {
    /// # Safety
    /// `step` must be from 1 to `SIDE`, [`has_tiles`] must hold, and the thread have no other `Tiles`.
    pub unsafe fn new(step: usize) -> Self {
        let mut shapes =
            Shapes { palette: 1, reserved: [0; 15], row_bytes: [0; 16], rows: [0; 16] };
        shapes.row_bytes[..8].fill(4 * SIDE as u16);
        shapes.rows[..8].fill(SIDE as u8);
        shapes.row_bytes[4..6].fill(4 * step as u16);
        shapes.rows[6..8].fill(step as u8);
        // SAFETY: the caller vouches for the tiles, and these shapes are within the first palette's.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &raw const shapes, options(nostack, readonly)) };
        Self(())
    }

    #[inline(always)]
    pub fn clear_sums(&self) {
        // SAFETY: `new` shaped these tiles, and no memory is touched.
        unsafe {
            asm!(
                "tilezero tmm0",
                "tilezero tmm1",
                "tilezero tmm2",
                "tilezero tmm3",
                options(nostack, nomem, preserves_flags),
            );
        }
    }

    /// # Safety
    /// `M * SIDE` rows of `N * SIDE` words must be readable.
    #[inline(always)]
    pub unsafe fn load_sums<const M: usize, const N: usize>(&self, (start, stride): Strided) {
        // SAFETY: the caller vouches for the rows.
        unsafe { each_sum!(load, M, N, start, stride) }
    }

    /// # Safety
    /// `M * SIDE` rows of `N * SIDE` words, `stride` bytes apart, must be writable.
    #[inline(always)]
    pub unsafe fn store_sums<const M: usize, const N: usize>(&self, start: *mut u8, stride: usize) {
        // SAFETY: the caller vouches for the rows.
        unsafe { each_sum!(store, M, N, start, stride) }
    }

    /// Adds one step's products: of pairs of bfloat16, or of unsigned bytes in `a` and signed ones in `b`.
    ///
    /// # Safety
    /// Each of `a` must have `SIDE` readable rows of a step's words, and `b` a row of `N * SIDE`
    /// words for each of those words.
    #[inline(always)]
    pub unsafe fn add_products<const BFLOATS: bool, const M: usize, const N: usize>(
        &self,
        (a, a_stride): ([*const u8; M], usize),
        (b, b_stride): Strided,
    ) {
        macro_rules! multiply {
            ($tiles:literal) => {
                match BFLOATS {
                    true => asm!(concat!("tdpbf16ps ", $tiles), options(nostack, nomem)),
                    false => asm!(concat!("tdpbusd ", $tiles), options(nostack, nomem)),
                }
            };
        }
        // `t1` streams `b` past the nearest cache, which keeps `a` for the next columns.
        // SAFETY: the caller vouches for the rows, and `new` shaped the tiles to fit each other.
        unsafe {
            load!(4, a[0], a_stride);
            load!(6, b, b_stride, "t1");
            multiply!("tmm0, tmm4, tmm6");
            if N > 1 {
                load!(7, b.add(4 * SIDE), b_stride, "t1");
                multiply!("tmm1, tmm4, tmm7");
            }
            if M > 1 {
                load!(5, a[M - 1], a_stride);
                multiply!("tmm2, tmm5, tmm6");
            }
            if M > 1 && N > 1 {
                multiply!("tmm3, tmm5, tmm7");
            }
        }
    }
}

impl Drop for Tiles {
    fn drop(&mut self) {
        // SAFETY: `new` had the tiles, and nothing uses them after this.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}
