//! Packs operands of any layout for the kernel.

use std::ops::Range;

use smallvec::SmallVec;

use super::Matrix;
use super::micro::TILE_ROWS;
use crate::simd::{Simd, prefetch, steps, transpose, vectorized};

vectorized!(pub unsafe fn pack_panel(b: Matrix, depth: Range<usize>, columns: Range<usize>, to: *mut f32) = pack_panel_with);

/// Writes part of B as rows of whole vectors, padded with zeros.
///
/// # Safety
/// The ranges must lie in `b`, and `to` must have room for the padded rows.
#[inline(always)]
unsafe fn pack_panel_with<V: Simd>(
    b: Matrix,
    depth: Range<usize>,
    columns: Range<usize>,
    to: *mut f32,
) {
    let (count, step) = (columns.len(), b.rows.step);
    let width = count.next_multiple_of(V::LANES);
    let contiguous = b.columns.is_contiguous();
    let mut offsets = SmallVec::<[isize; 64]>::new();
    if !contiguous {
        b.columns.offsets(columns.clone(), &mut offsets);
    }
    for (position, offset, len) in b.rows.runs(depth) {
        let (from, to) = (b.start.wrapping_offset(offset), to.wrapping_add(position * width));
        // SAFETY: each branch reads `len` rows of `count` columns, and writes `len` rows of `width`.
        unsafe {
            if contiguous {
                for i in 0..len {
                    let row = from.offset(i as isize * step).add(columns.start);
                    for j in steps::<V>(count) {
                        prefetch(row.wrapping_offset(16 * step).wrapping_add(j).cast());
                        V::load_up_to(row.add(j), count - j).store(to.add(i * width + j));
                    }
                }
            } else if step == 1 && len > 2 {
                for j in steps::<V>(count) {
                    for i in steps::<V>(len) {
                        let column =
                            |lane: usize| from.wrapping_offset(offsets[j + lane]).wrapping_add(i);
                        transpose::<V>(
                            column,
                            (count - j, len - i),
                            to.add(i * width + j),
                            width as isize,
                            V::LANES,
                        );
                    }
                }
            } else {
                for block in (0..len).step_by(16).map(|start| start..len.min(start + 16)) {
                    for (j, &column) in offsets.iter().enumerate() {
                        for i in block.clone() {
                            *to.add(i * width + j) = *from.offset(column + i as isize * step);
                        }
                    }
                    for i in block {
                        to.add(i * width + count).write_bytes(0, width - count);
                    }
                }
            }
        }
    }
}

/// The elements from one packed tile of A to the next.
pub fn tile_stride(depth: usize) -> usize {
    depth * TILE_ROWS
}

/// Writes the rows of A at `rows` as tiles, in which the rows' elements take turns.
///
/// # Safety
/// The rows and the depth must lie in `a`, and `to` must have room for whole tiles.
pub unsafe fn pack_tiles(a: Matrix, rows: &[isize], depth: Range<usize>, to: *mut f32) {
    // Few enough lines that they stay in L1 even if their stride puts them all in one set.
    const STEPS: usize = 8;
    let (stride, step) = (tile_stride(depth.len()), a.columns.step);
    let adjacent = |tile: &[isize]| {
        tile.len() == TILE_ROWS && tile.windows(2).all(|pair| pair[1] == pair[0] + 1)
    };
    let adjacent: SmallVec<[bool; 128]> = rows.chunks(TILE_ROWS).map(adjacent).collect();
    for (position, offset, len) in a.columns.runs(depth) {
        for block in (0..len).step_by(STEPS).map(|start| start..len.min(start + STEPS)) {
            for (index, tile) in rows.chunks(TILE_ROWS).enumerate() {
                let to = to.wrapping_add(index * stride + position * TILE_ROWS);
                let from = |row: isize, i: usize| {
                    a.start.wrapping_offset(row + offset + i as isize * step)
                };
                // SAFETY: each element read is in a row and a run of `a`, and has its place in a tile.
                unsafe {
                    if adjacent[index] {
                        for i in block.clone() {
                            prefetch(from(tile[0], i + STEPS).cast());
                            from(tile[0], i)
                                .copy_to_nonoverlapping(to.add(i * TILE_ROWS), TILE_ROWS);
                        }
                    } else {
                        for (lane, &row) in tile.iter().enumerate() {
                            block
                                .clone()
                                .for_each(|i| *to.add(i * TILE_ROWS + lane) = *from(row, i));
                        }
                    }
                }
            }
        }
    }
}
