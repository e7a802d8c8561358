//! One thread's part of a product of bfloat16, on AMX.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::pack::pack_panel;
use super::{Finish, Matrix, Right, Target};
use crate::memory::Scratch;
use crate::simd::amx::{SIDE, Tiles, prefetch_lines};
use crate::simd::x86::Avx512;
use crate::simd::{Simd, steps};

/// The columns of a whole panel with AVX-512, which AMX comes with.
const WIDTH: usize = 4 * SIDE;
/// The words of the longest block of the depth.
const DEPTH: usize = 24 * SIDE;

/// One panel of B over one block of the depth.
struct Panel<'a> {
    tiles: &'a Tiles,
    /// The whole steps of the depth, then what is left of it, padded with zeros to a step.
    parts: [(*const f32, usize); 2],
    width: usize,
    /// The next line of the next panel to fetch, and how many to fetch in each step.
    ahead: (*const u8, usize),
}

/// As [`super::multiply`], without the target's function.
///
/// # Safety
/// As for that, on a CPU with tiles, and with some depth. `c_rows` are the offsets of `rows` in `c`.
#[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")]
pub unsafe fn multiply(
    a: Matrix,
    b: Right,
    c: Target,
    c_rows: &[isize],
    rows: Range<usize>,
    columns: Range<usize>,
) {
    let depth = a.columns.len();
    let block = depth.div_ceil(depth.div_ceil(DEPTH)).next_multiple_of(SIDE);
    // The rows that fill up the last tile hold anything, and their sums are dropped.
    let mut left = Scratch::new(rows.len().next_multiple_of(SIDE) * block);
    let mut right = Scratch::new((block + SIDE) * WIDTH);
    let (right, tail) = right.split_at_mut(block * WIDTH);
    // SAFETY: the caller vouches for the tiles, and this starts no task while it holds them.
    let tiles = unsafe { Tiles::new(SIDE) };
    for range in (0..depth).step_by(block).map(|start| start..depth.min(start + block)) {
        let (whole, stride) = (range.len() / SIDE, range.len().next_multiple_of(SIDE));
        // SAFETY: the scratch holds these rows of the longest block.
        unsafe { pack_panel(a, rows.clone(), range.clone(), left.as_mut_ptr()) };
        for column in columns.clone().step_by(WIDTH) {
            let count = WIDTH.min(columns.end - column);
            let width = count.next_multiple_of(SIDE);
            let (start, ahead) = match b {
                Right::Packed(panels) => {
                    let start = panels.wrapping_add(column * depth + range.start * width);
                    let blocks = rows.len().div_ceil(2 * SIDE) * width.div_ceil(2 * SIDE);
                    (start, (start.wrapping_add(WIDTH * depth).cast(), width.div_ceil(blocks)))
                }
                Right::Strided(b) => {
                    // SAFETY: the scratch holds a whole panel of the longest block.
                    unsafe {
                        pack_panel(b, range.clone(), column..column + count, right.as_mut_ptr())
                    };
                    (right.as_ptr(), (std::ptr::null(), 0))
                }
            };
            let rest = range.len() % SIDE * width;
            if rest > 0 {
                // SAFETY: these are the panel's last rows in this block.
                let last =
                    unsafe { std::slice::from_raw_parts(start.add(whole * SIDE * width), rest) };
                tail[..rest].copy_from_slice(last);
                tail[rest..].fill(0.0);
            }
            let parts = [(start, whole), (tail.as_ptr(), usize::from(rest > 0))];
            let mut panel = Panel { tiles: &tiles, parts, width, ahead };
            let finish = if range.end == depth { c.finish.moved(0, column) } else { Finish::NONE };
            let (start, accumulate) =
                (c.start.wrapping_add(column), c.accumulate || range.start > 0);
            let target = Target { start, accumulate, finish, ..c };
            for (a, c_rows) in left.chunks(2 * SIDE * stride).zip(c_rows.chunks(2 * SIDE)) {
                // SAFETY: the scratch has whole tiles of these rows, whose part of C is this task's.
                unsafe { panel.multiply((a.as_ptr(), stride), target, c_rows, count) };
            }
        }
    }
}

impl Panel<'_> {
    /// Multiplies up to two tiles of rows into the first `columns` of `c`.
    ///
    /// # Safety
    /// `a` must have whole tiles of the padded depth, and those elements of `c` be this task's.
    #[inline(always)]
    unsafe fn multiply(
        &mut self,
        a: (*const f32, usize),
        c: Target,
        c_rows: &[isize],
        columns: usize,
    ) {
        let mut sums = MaybeUninit::<[[Avx512; WIDTH / SIDE]; 2 * SIDE]>::uninit();
        let sums = sums.as_mut_ptr().cast::<f32>();
        // SAFETY: the blocks fill the sums of these rows, and the caller vouches for the rest.
        unsafe {
            for first in (0..self.width).step_by(2 * SIDE) {
                match (c_rows.len() > SIDE, self.width - first > SIDE) {
                    (true, true) => self.block::<2, 2>(a, first, sums),
                    (true, false) => self.block::<2, 1>(a, first, sums),
                    (false, true) => self.block::<1, 2>(a, first, sums),
                    (false, false) => self.block::<1, 1>(a, first, sums),
                }
            }
            for (index, &row) in c_rows.iter().enumerate() {
                for at in steps::<Avx512>(columns) {
                    let (to, count) = (c.start.offset(row).add(at), columns - at);
                    let mut sum = Avx512::load(sums.add(index * WIDTH + at));
                    if c.accumulate {
                        sum = sum + Avx512::load_up_to(to, count);
                    }
                    c.finish.apply(sum, row, at, count).store_up_to(to, count);
                }
            }
        }
    }

    /// Stores `M` by `N` tiles of sums, from the column `first` on.
    ///
    /// # Safety
    /// `a` must have `M * SIDE` rows of the padded depth, and `sums` as many of `WIDTH`.
    #[inline(always)]
    unsafe fn block<const M: usize, const N: usize>(
        &mut self,
        (mut a, stride): (*const f32, usize),
        first: usize,
        sums: *mut f32,
    ) {
        let Self { tiles, parts, width, ahead: (mut ahead, lines) } = *self;
        tiles.clear_sums();
        for (start, count) in parts {
            for step in 0..count {
                let rows = std::array::from_fn(|tile| a.wrapping_add(tile * SIDE * stride).cast());
                let b = start.wrapping_add(step * SIDE * width + first).cast();
                // SAFETY: the caller vouches for A, and each part has its steps of `width` columns.
                unsafe { tiles.add_products::<true, M, N>((rows, 4 * stride), (b, 4 * width)) };
                a = a.wrapping_add(SIDE);
                ahead = prefetch_lines(ahead, lines);
            }
        }
        // SAFETY: the caller vouches for the sums.
        unsafe { tiles.store_sums::<M, N>(sums.add(first).cast(), 4 * WIDTH) };
        self.ahead.0 = ahead;
    }
}
