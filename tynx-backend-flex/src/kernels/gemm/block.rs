//! One thread's part of a product.

use std::ops::Range;
use std::ptr;

use smallvec::SmallVec;

use super::micro::{Kernels, Panel, TILE_ROWS};
use super::pack::{pack_panel, pack_tiles, tile_stride};
use super::{Finish, Matrix, Words};
use crate::axis::Axis;
use crate::kernels::elementwise::{Function, apply};
use crate::memory::Scratch;

/// The second operand of a product.
#[derive(Clone, Copy)]
pub enum Right<'a> {
    Strided(Matrix<'a>),
    /// Panel after panel, each over the whole depth.
    Packed(*const f32),
}

/// Where a product goes. Its columns are contiguous.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub start: *mut f32,
    pub rows: &'a Axis,
    /// Those of both operands.
    pub words: Words,
    pub accumulate: bool,
    pub finish: Finish,
    /// Applied last, while the block is in the cache.
    pub function: Option<Function>,
}

impl<'a> Target<'a> {
    pub fn new(start: *mut f32, rows: &'a Axis) -> Self {
        Self {
            start,
            rows,
            words: Words::Floats,
            accumulate: false,
            finish: Finish::NONE,
            function: None,
        }
    }
}

/// Whether the kernel reads A well enough where it lies, when it does so for `columns`.
pub fn reads_left_in_place(depth: &Axis, columns: usize) -> bool {
    let long = depth.is_simple() || depth.run >= 3;
    long && (depth.step.abs() <= 128 || columns <= Kernels::get().width)
}

/// Whether the kernel reads B's whole vectors well enough where they lie, for so many `rows`.
pub fn reads_right_in_place(b: Matrix, rows: usize) -> bool {
    let near = b.rows.step <= 2 * Kernels::get().width as isize || b.rows.run <= 64;
    b.columns.is_contiguous()
        && b.rows.is_simple()
        && b.rows.step > 0
        && (near || rows <= TILE_ROWS)
}

/// Computes some rows and columns of `a` times `b`. `columns` starts at a panel, and ends at one or
/// at B's last column.
///
/// # Safety
/// The operands must be valid over these ranges and `a`'s whole depth, and so must the target, whose
/// elements no operand and no other thread may touch.
pub unsafe fn multiply(a: Matrix, b: Right, c: Target, rows: Range<usize>, columns: Range<usize>) {
    let mut c_rows = SmallVec::<[isize; 512]>::new();
    c.rows.offsets(rows.clone(), &mut c_rows);
    // SAFETY: the caller's promises are passed on, and the tiles are used only where they are.
    unsafe {
        match c.words {
            #[cfg(target_arch = "x86_64")]
            Words::Bfloats if a.columns.len() > 0 && crate::simd::amx::has_tiles() => {
                super::tiled::multiply(a, b, c, &c_rows, rows, columns.clone())
            }
            _ => with_vectors(a, b, c, &c_rows, rows, columns.clone()),
        }
    }
    if let Some(function) = c.function {
        for &row in &c_rows {
            let row = c.start.wrapping_offset(row).wrapping_add(columns.start);
            // SAFETY: these elements were just written.
            unsafe { apply(function, &[row.cast_const(); 3], row, columns.len()) };
        }
    }
}

/// # Safety
/// As for [`multiply`], and `c_rows` are the offsets of `rows` in the target.
#[inline(always)]
unsafe fn with_vectors(
    a: Matrix,
    b: Right,
    c: Target,
    c_rows: &[isize],
    rows: Range<usize>,
    columns: Range<usize>,
) {
    let (kernels, depth) = (Kernels::get(), a.columns.len());
    let block = match depth <= kernels.depth {
        true => depth,
        false => depth.div_ceil(depth.div_ceil(kernels.depth)).next_multiple_of(16),
    };
    let mut a_rows = SmallVec::<[isize; 512]>::new();
    a.rows.offsets(rows.clone(), &mut a_rows);
    let mut tiles = (!reads_left_in_place(a.columns, columns.len())).then(|| {
        let stride = tile_stride(block);
        (Scratch::new(rows.len().div_ceil(TILE_ROWS) * stride), SmallVec::<[isize; 512]>::new())
    });
    let b_in_place = matches!(b, Right::Strided(b) if reads_right_in_place(b, rows.len()));
    let mut packed = None;
    let mut segments = SmallVec::<[(isize, usize); 32]>::new();

    let mut start = 0;
    loop {
        let range = start..depth.min(start + block);
        segments.clear();
        let (a_start, a_step, a_offsets) = match &mut tiles {
            Some((tiles, offsets)) => {
                // SAFETY: the scratch holds whole tiles of the longest block.
                unsafe { pack_tiles(a, &a_rows, range.clone(), tiles.as_mut_ptr()) };
                let stride = tile_stride(range.len());
                offsets.clear();
                offsets.extend(
                    (0..rows.len())
                        .map(|row| (row / TILE_ROWS * stride + row % TILE_ROWS) as isize),
                );
                segments.extend((depth > 0).then_some((0, range.len())));
                (tiles.as_ptr(), TILE_ROWS as isize, &offsets[..])
            }
            None => {
                segments
                    .extend(a.columns.runs(range.clone()).map(|(_, offset, len)| (offset, len)));
                (a.start, a.columns.step, &a_rows[..])
            }
        };
        let mut column = columns.start;
        while column < columns.end {
            let count = kernels.width.min(columns.end - column);
            let width = kernels.padded(count);
            let (b_start, b_step, next) = match b {
                Right::Packed(panels) => {
                    let at = |column: usize, start: usize| {
                        panels.wrapping_add(column * depth + start * width)
                    };
                    let next = match (column + count < columns.end, range.end < depth) {
                        (true, _) => at(column + count, start),
                        (false, true) => at(columns.start, range.end),
                        (false, false) => at(column, depth),
                    };
                    (at(column, start), width, next)
                }
                Right::Strided(b) if b_in_place && count == width => (
                    b.start.wrapping_offset(b.rows.offset(start)).wrapping_add(column),
                    b.rows.step as usize,
                    ptr::null(),
                ),
                Right::Strided(b) => {
                    let to = packed
                        .get_or_insert_with(|| Scratch::new(block * kernels.width))
                        .as_mut_ptr();
                    // SAFETY: the scratch holds a whole panel of the longest block.
                    unsafe { pack_panel(b, range.clone(), column..column + count, to) };
                    (to.cast_const(), width, ptr::null())
                }
            };
            let panel = Panel {
                a: a_start,
                a_step,
                segments: &segments,
                b: b_start,
                b_step,
                columns: count,
                c: c.start.wrapping_add(column),
                accumulate: c.accumulate || start > 0,
                finish: if range.end == depth { c.finish.moved(0, column) } else { Finish::NONE },
                words: c.words,
                next,
            };
            // SAFETY: the panel describes parts of the operands, or of their packed copies.
            unsafe { kernels.sweep(&panel, a_offsets, c_rows) };
            column += count;
        }
        start = range.end;
        if start == depth {
            break;
        }
    }
}
