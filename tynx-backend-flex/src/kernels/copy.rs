//! Copies between any two layouts.

use std::ops::Range;
use std::slice;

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
    let gathers = inner.0 > 4 && inner.1.abs() > 1 && inner.1 != 2 && inner.2 == 1;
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
            (0, 1) => slice::from_raw_parts_mut(to, len).fill(*from),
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
    let count = down * along;
    parallel_ranges(outer[0].len() * count, height * width, |pieces| {
        let planes = pieces.start / count..pieces.end.div_ceil(count);
        let starts = outer[0].walk(planes.clone()).zip(outer[1].walk(planes.clone()));
        for (first, (source, target)) in planes.map(|plane| plane * count).zip(starts) {
            for piece in pieces.start.saturating_sub(first)..count.min(pieces.end - first) {
                let (row, column) = match along {
                    1 => (piece * height, 0),
                    _ => (piece / along * height, piece % along * width),
                };
                let from = from.at(source + row as isize * rows.1 + column as isize * columns.1);
                let to = to.at(target + row as isize * rows.2 + column as isize * columns.2);
                let loops = [
                    (height.min(rows.0 - row), rows.1, rows.2),
                    (width.min(columns.0 - column), columns.1, columns.2),
                ];
                // SAFETY: these are the lines of the piece, and no other task has it.
                unsafe { copy_piece(from, to, loops) };
            }
        }
    });
}

/// # Safety
/// Each index of the two loops must be readable in `from`, and writable in `to`.
#[inline(always)]
unsafe fn copy_piece<T: Element>(from: *const T, to: *mut T, mut loops: [Dim; 2]) {
    // SAFETY: each branch touches only the elements that the caller vouches for.
    unsafe {
        match loops {
            // Nearest-neighbour upsampling.
            [(count, 1, 2), (2, 0, 1)] if size_of::<T>() == 4 => {
                return double(from.cast(), to.cast(), count);
            }
            [rows, (len @ 8.., 2, 1)] if size_of::<T>() == 4 => {
                return halve(from.cast(), to.cast(), rows, len);
            }
            // An image's planes of colour, into pixels.
            [(count, 1, 3), (3, apart, 1)] if size_of::<T>() == 4 => {
                return mix_three(from.cast(), apart, to.cast(), count);
            }
            // A loop over a very short row is all overhead.
            [(height, ..), (width @ ..8, ..)] if height > width => loops.reverse(),
            _ => {}
        }
        let [(count, from_stride, to_stride), (len, from_step, to_step)] = loops;
        for i in 0..count as isize {
            let (from, to) = (from.offset(i * from_stride), to.offset(i * to_stride));
            copy_run(from, from_step, to, to_step, len);
        }
    }
}

vectorized!(unsafe fn double(from: *const f32, to: *mut f32, count: usize) = doubled);

/// Writes each of `count` elements twice.
#[inline(always)]
unsafe fn doubled<V: Simd>(from: *const f32, to: *mut f32, count: usize) {
    for i in steps::<V>(count) {
        // SAFETY: the caller vouches for `count` elements, and for twice as many to write.
        unsafe {
            let (values, left) = (V::load_up_to(from.add(i), count - i), 2 * (count - i));
            let (low, high) = values.interleave(values);
            low.store_up_to(to.add(2 * i), left);
            if left > V::LANES {
                high.store_up_to(to.add(2 * i + V::LANES), left - V::LANES);
            }
        }
    }
}

vectorized!(unsafe fn mix_three(from: *const f32, apart: isize, to: *mut f32, count: usize) = three_mixed);

/// Writes the elements of three rows in turn. LLVM makes shuffles of the loop.
#[inline(always)]
unsafe fn three_mixed<V: Simd>(from: *const f32, apart: isize, to: *mut f32, count: usize) {
    // SAFETY: the caller vouches for three rows of `count`, and for as many elements to write.
    let ([a, b, c], pixels) = unsafe {
        let rows = [0, 1, 2].map(|row| slice::from_raw_parts(from.offset(row * apart), count));
        (rows, slice::from_raw_parts_mut(to.cast::<[f32; 3]>(), count))
    };
    for (i, pixel) in pixels.iter_mut().enumerate() {
        *pixel = [a[i], b[i], c[i]];
    }
}

vectorized!(unsafe fn halve(from: *const f32, to: *mut f32, rows: Dim, len: usize) = halved);

/// Writes every other element of each row, `len` in all.
#[inline(always)]
unsafe fn halved<V: Simd>(from: *const f32, to: *mut f32, rows: Dim, len: usize) {
    for row in 0..rows.0 as isize {
        for i in steps::<V>(len) {
            // SAFETY: what lies between two elements of a row is in the same storage.
            unsafe {
                let (from, left) = (from.offset(row * rows.1).add(2 * i), 2 * (len - i) - 1);
                let high = match left > V::LANES {
                    true => V::load_up_to(from.add(V::LANES), left - V::LANES),
                    false => V::zero(),
                };
                let values = V::load_up_to(from, left).evens(high);
                values.store_up_to(to.offset(row * rows.2).add(i), len - i);
            }
        }
    }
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
