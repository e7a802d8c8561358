//! Copies between any two layouts.

use std::ops::Range;

use smallvec::SmallVec;

use crate::axis::Axis;
use crate::memory::Element;
use crate::simd::{Simd, steps, transpose, vectorized};
use crate::tensor::Tensor;
use crate::threads::{SyncPtr, parallel_ranges};

/// Calls a generic function with the unsigned integer of a dtype's size.
macro_rules! by_size {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype.size() {
            1 => $function::<u8>($($argument),*),
            2 => $function::<u16>($($argument),*),
            4 => $function::<u32>($($argument),*),
            _ => $function::<u64>($($argument),*),
        }
    };
}

pub(crate) use by_size;

/// One axis of a copy: its size, and its strides in the source and in the target.
type Dim = (usize, isize, isize);

/// The side of the square that one task of a transposition moves at a time.
const TILE: usize = 64;

/// Writes `source` to the memory at `target`, laid out by `strides`.
///
/// # Safety
/// Every index of `source`'s shape must map to its own writable element, outside `source`.
pub unsafe fn copy(source: &Tensor, target: *mut u8, strides: &[isize]) {
    let mut sorted: SmallVec<[Dim; 6]> = (0..source.rank())
        .map(|axis| (source.shape()[axis], source.strides[axis], strides[axis]))
        .collect();
    sorted.retain(|dim| dim.0 != 1);
    sorted.sort_by_key(|dim| std::cmp::Reverse(dim.2));
    let mut dims = SmallVec::<[Dim; 6]>::new();
    for (size, from, to) in sorted {
        match dims.last_mut() {
            Some(last) if (last.1, last.2) == (from * size as isize, to * size as isize) => {
                *last = (last.0 * size, from, to)
            }
            _ => dims.push((size, from, to)),
        }
    }
    let inner = dims.pop().unwrap_or((1, 1, 1));
    let across = dims.iter().position(|dim| dim.1 == 1);
    // Rows as short as a pixel's colours would take masked stores, which are slow on AMD.
    let gathers = inner.0 > 4 && inner.1.abs() > 1 && inner.2 == 1;
    let across = across.filter(|_| source.dtype().size() == 4 && gathers);
    let transposed = across.is_some();
    let across = across.map(|axis| dims.remove(axis)).or_else(|| dims.pop()).unwrap_or((1, 0, 0));
    let outer = [
        Axis::new(dims.iter().map(|dim| (dim.0, dim.1))),
        Axis::new(dims.iter().map(|dim| (dim.0, dim.2))),
    ];
    // SAFETY: the axes are those of `source` and `strides`, regrouped.
    unsafe {
        match transposed {
            true => copy_transposed(source, target.cast(), &outer, across, inner),
            false => by_size!(source.dtype(), copy_rows(source, target, &outer, across, inner)),
        }
    }
}

/// # Safety
/// `len` elements at each address and stride must be valid, and the two must not overlap.
#[inline(always)]
pub unsafe fn copy_run<T: Copy>(
    from: *const T,
    from_step: isize,
    to: *mut T,
    to_step: isize,
    len: usize,
) {
    // SAFETY: each branch touches only the elements that the caller vouches for.
    unsafe {
        match (from_step, to_step) {
            (1, 1) if len > 4 => from.copy_to_nonoverlapping(to, len),
            (0, 1) => std::slice::from_raw_parts_mut(to, len).fill(*from),
            // With a constant step the loop vectorises.
            (2, 1) => (0..len).for_each(|i| *to.add(i) = *from.add(2 * i)),
            _ => (0..len as isize)
                .for_each(|i| *to.offset(i * to_step) = *from.offset(i * from_step)),
        }
    }
}

/// Copies planes of `rows` by `columns`.
unsafe fn copy_rows<T: Element>(
    source: &Tensor,
    target: *mut u8,
    outer: &[Axis; 2],
    rows: Dim,
    columns: Dim,
) {
    // The elements of one piece, which is some whole rows or a part of one.
    const PIECE: usize = 2048;
    let (from, to) = (SyncPtr(source.ptr::<T>()), SyncPtr(target.cast::<T>()));
    let (height, width) = ((PIECE / columns.0).clamp(1, rows.0), columns.0.min(PIECE));
    let (down, along) = (rows.0.div_ceil(height), columns.0.div_ceil(width));
    parallel_ranges(outer[0].len() * down * along, height * width, |pieces| {
        for piece in pieces {
            let (plane, row, column) =
                (piece / (down * along), piece / along % down * height, piece % along * width);
            let from = from
                .at(outer[0].offset(plane) + row as isize * rows.1 + column as isize * columns.1);
            let to =
                to.at(outer[1].offset(plane) + row as isize * rows.2 + column as isize * columns.2);
            let mut loops = [
                (height.min(rows.0 - row), rows.1, rows.2),
                (width.min(columns.0 - column), columns.1, columns.2),
            ];
            if let [(count, 1, 2), (2, 0, 1)] = loops {
                // Nearest-neighbour upsampling: each element twice.
                // SAFETY: these are the lines of the piece, and no other task has it.
                (0..count).for_each(|i| unsafe { *to.cast::<[T; 2]>().add(i) = [*from.add(i); 2] });
                continue;
            }
            // A loop over a very short row is all overhead.
            if width < 8 && height > width {
                loops.reverse();
            }
            let [(count, from_stride, to_stride), (len, from_step, to_step)] = loops;
            for i in 0..count as isize {
                // SAFETY: this is one line of the piece, and no other task has it.
                unsafe {
                    copy_run(
                        from.offset(i * from_stride),
                        from_step,
                        to.offset(i * to_stride),
                        to_step,
                        len,
                    )
                };
            }
        }
    });
}

/// `across` is contiguous in the source, and `inner` in the target.
unsafe fn copy_transposed(
    source: &Tensor,
    target: *mut f32,
    outer: &[Axis; 2],
    across: Dim,
    inner: Dim,
) {
    let (from, to) = (SyncPtr(source.ptr::<f32>()), SyncPtr(target));
    let (strips, tiles) = (across.0.div_ceil(TILE), inner.0.div_ceil(TILE));
    let span = |index: usize, size: usize| index * TILE..size.min((index + 1) * TILE);
    parallel_ranges(
        outer[0].len() * strips * tiles,
        2 * across.0.min(TILE) * inner.0.min(TILE),
        |tasks| {
            for task in tasks {
                let plane = task / (strips * tiles);
                let (from, to) = (from.at(outer[0].offset(plane)), to.at(outer[1].offset(plane)));
                // SAFETY: the tile lies in one plane of the copy, and no other task has it.
                unsafe {
                    transpose_tile(
                        from,
                        inner.1,
                        to,
                        across.2,
                        span(task % tiles, inner.0),
                        span(task / tiles % strips, across.0),
                    )
                };
            }
        },
    );
}

vectorized!(unsafe fn transpose_tile(
    from: *const f32, from_stride: isize, to: *mut f32, to_stride: isize, rows: Range<usize>, columns: Range<usize>,
) = transpose_tile_with);

#[inline(always)]
unsafe fn transpose_tile_with<V: Simd>(
    from: *const f32,
    from_stride: isize,
    to: *mut f32,
    to_stride: isize,
    rows: Range<usize>,
    columns: Range<usize>,
) {
    for column in steps::<V>(columns.len()).map(|j| columns.start + j) {
        for row in steps::<V>(rows.len()).map(|i| rows.start + i) {
            let source =
                |i: usize| from.wrapping_offset((row + i) as isize * from_stride + column as isize);
            let target = to.wrapping_offset(column as isize * to_stride + row as isize);
            // SAFETY: the block is clipped to the tile, which the caller vouches for.
            unsafe {
                transpose::<V>(
                    source,
                    (rows.end - row, columns.end - column),
                    target,
                    to_stride,
                    rows.end - row,
                )
            };
        }
    }
}
