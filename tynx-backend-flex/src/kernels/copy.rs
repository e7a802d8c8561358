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
    let across = across.filter(|_| source.dtype().size() == 4 && inner.1.abs() > 1 && inner.2 == 1);
    let across = across.map(|axis| dims.remove(axis));
    let outer = [
        Axis::new(dims.iter().map(|dim| (dim.0, dim.1))),
        Axis::new(dims.iter().map(|dim| (dim.0, dim.2))),
    ];
    // SAFETY: the axes are those of `source` and `strides`, regrouped.
    unsafe {
        match across {
            Some(across) => copy_transposed(source, target.cast(), &outer, across, inner),
            None => by_size!(source.dtype(), copy_rows(source, target, &outer, inner)),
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
            _ => (0..len as isize)
                .for_each(|i| *to.offset(i * to_step) = *from.offset(i * from_step)),
        }
    }
}

unsafe fn copy_rows<T: Element>(
    source: &Tensor,
    target: *mut u8,
    outer: &[Axis; 2],
    (len, from_step, to_step): Dim,
) {
    let (from, to) = (SyncPtr(source.ptr::<T>()), SyncPtr(target.cast::<T>()));
    let flat = Axis::new([(outer[0].len(), 2 * len as isize + 1), (len, 1)]);
    parallel_ranges(outer[0].len() * len, 1, |elements| {
        let (mut row, mut column) = (elements.start / len, (elements.start % len) as isize);
        for (_, _, count) in flat.runs(elements) {
            let from = from.at(outer[0].offset(row) + column * from_step);
            // SAFETY: this is part of one row of the copy, and no other task has it.
            unsafe {
                copy_run(
                    from,
                    from_step,
                    to.at(outer[1].offset(row) + column * to_step),
                    to_step,
                    count,
                )
            };
            (row, column) = (row + 1, 0);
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
