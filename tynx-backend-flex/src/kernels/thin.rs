//! A few rows times a large matrix, as in decoding.
//!
//! Such a product waits on memory however the matrix is laid out. So it is read where it lies, and
//! no packed copy has to be made or kept.

use std::ops::Range;

use tynx_burn::Result;

use super::elementwise::{Function, apply};
use super::gemm::Finish;
use crate::memory::Block;
use crate::simd::{Simd, for_vectors, prefetch, steps, vectorized};
use crate::tensor::Tensor;
use crate::threads::{SyncPtr, parallel, parallel_ranges};

const MAX_ROWS: usize = 6;
/// A matrix with fewer elements stays in L2, where packing pays.
const MIN_ELEMENTS: usize = 256 << 10;
const MIN_SIDE: usize = 128;
/// The rows of a row-major matrix in one task. It is fixed, so that sums keep their order.
const PART: usize = 64;

/// Whether this kernel suits `rows` rows times the last two axes of `b`.
pub fn suits(rows: usize, b: &Tensor) -> bool {
    let ((depth, row_step), (columns, column_step)) = (b.dim(b.rank() - 2), b.dim(b.rank() - 1));
    rows <= MAX_ROWS
        && depth * columns >= MIN_ELEMENTS
        && depth.min(columns) >= MIN_SIDE
        && (row_step == 1 || column_step == 1)
}

struct Thin {
    a: SyncPtr<f32>,
    b: SyncPtr<f32>,
    /// From one of B's contiguous rows or columns to the next.
    b_step: isize,
    /// The sums over each part of the depth, laid out as `[part, row, column]`.
    sums: SyncPtr<f32>,
    rows: usize,
    depth: usize,
    columns: usize,
}

/// # Safety
/// `a` must be contiguous, and `b` one matrix that [`suits`] its rows. `result` must be their new,
/// contiguous product, and `finish` laid out for it.
pub unsafe fn multiply(
    a: &Tensor,
    b: &Tensor,
    finish: Finish,
    function: Option<Function>,
    result: &Tensor,
) -> Result<()> {
    let ((depth, row_step), (columns, column_step)) = (b.dim(b.rank() - 2), b.dim(b.rank() - 1));
    // Either way, each task reads one stretch of B's memory.
    let (parts, b_step) =
        if column_step == 1 { (depth.div_ceil(PART), row_step) } else { (1, column_step) };
    let (rows, sums) = (result.spec.count() / columns, Block::floats(parts * result.spec.count())?);
    let [a, b, c] = [a, b, result].map(|x| SyncPtr(x.ptr::<f32>()));
    let job = Thin { a, b, b_step, sums: SyncPtr(sums.ptr()), rows, depth, columns };
    // SAFETY: the caller vouches for the memory, and each task has its own part or columns.
    unsafe {
        match column_step {
            1 => parallel(parts, |part| by_rows(&job, part)),
            _ => parallel_ranges(columns, depth, |own| by_columns(&job, own)),
        }
        parallel_ranges(columns, rows * parts, |own| {
            total(&job, parts, own.clone(), &finish, c);
            for row in (0..rows).map(|row| c.at((row * columns + own.start) as isize)) {
                function.inspect(|&f| apply(f, &[row.cast_const(); 3], row, own.len()));
            }
        });
    }
    Ok(())
}

vectorized!(unsafe fn total(job: &Thin, parts: usize, own: Range<usize>, finish: &Finish, c: SyncPtr<f32>) = total_with);

#[inline(always)]
unsafe fn total_with<V: Simd>(
    job: &Thin,
    parts: usize,
    own: Range<usize>,
    finish: &Finish,
    c: SyncPtr<f32>,
) {
    for row in (0..job.rows).map(|row| (row * job.columns) as isize) {
        for column in steps::<V>(own.len()).map(|j| own.start + j) {
            let (at, count, mut sum) = (row + column as isize, own.end - column, V::zero());
            // SAFETY: each part, the finish and the result have `count` elements from here.
            unsafe {
                for part in (0..parts).map(|part| (part * job.rows * job.columns) as isize) {
                    sum = sum + V::load_up_to(job.sums.at(part + at), count);
                }
                finish.apply(sum, row, column, count).store_up_to(c.at(at), count);
            }
        }
    }
}

vectorized!(unsafe fn by_rows(job: &Thin, part: usize) = by_rows_with);

/// Sums multiples of some of B's rows, which are contiguous.
#[inline(always)]
unsafe fn by_rows_with<V: Simd>(job: &Thin, part: usize) {
    const GROUP: usize = 8;
    let (start, end) = (part * PART, job.depth.min((part + 1) * PART));
    let (whole, len) = (end - end % GROUP, job.rows * job.columns);
    let sums = job.sums.at((part * len) as isize);
    // SAFETY: the groups cover this part of the depth, whose sums are the caller's alone.
    unsafe {
        sums.write_bytes(0, len);
        for first in (start..whole).step_by(GROUP) {
            add_rows::<V, GROUP>(job, first, sums);
        }
        for first in whole..end {
            add_rows::<V, 1>(job, first, sums);
        }
    }
}

#[inline(always)]
unsafe fn add_rows<V: Simd, const N: usize>(job: &Thin, first: usize, sums: *mut f32) {
    let &Thin { a, b, b_step, rows, depth, columns, .. } = job;
    let b = b.at(first as isize * b_step);
    // The next group is fetched in the order of its memory, which hardware follows best.
    let mut next = b.wrapping_offset(N as isize * b_step);
    for_vectors::<V>(
        0..columns,
        #[inline(always)]
        |at| {
            for line in (0..N * V::LANES).step_by(16) {
                prefetch(next.wrapping_add(line).cast());
            }
            next = next.wrapping_add(N * V::LANES);
            let mut vectors = [V::zero(); N];
            // SAFETY: A and B have `N` steps of the depth from `first`, and these columns exist.
            unsafe {
                for (k, vector) in (0..).zip(&mut vectors) {
                    *vector = V::load_up_to(b.offset(k * b_step).add(at.start), at.len());
                }
                for row in 0..rows {
                    let (factors, to) =
                        (a.at((row * depth + first) as isize), sums.add(row * columns + at.start));
                    let mut sum = V::load_up_to(to, at.len());
                    for (k, &vector) in vectors.iter().enumerate() {
                        sum = V::splat(*factors.add(k)).mul_add(vector, sum);
                    }
                    sum.store_up_to(to, at.len());
                }
            }
        },
    );
}

vectorized!(unsafe fn by_columns(job: &Thin, columns: Range<usize>) = by_columns_with);

#[inline(always)]
unsafe fn by_columns_with<V: Simd>(job: &Thin, columns: Range<usize>) {
    // SAFETY: the caller vouches for these columns of every row.
    unsafe {
        match job.rows {
            1 => dots::<V, 1, 4>(job, columns),
            2 => dots::<V, 2, 4>(job, columns),
            3 => dots::<V, 3, 2>(job, columns),
            4 => dots::<V, 4, 2>(job, columns),
            5 => dots::<V, 5, 2>(job, columns),
            _ => dots::<V, MAX_ROWS, 2>(job, columns),
        }
    }
}

/// Takes the dot products of A's `M` rows with `N` of B's contiguous columns at a time.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices name registers")]
unsafe fn dots<V: Simd, const M: usize, const N: usize>(job: &Thin, columns: Range<usize>) {
    let &Thin { a, b, b_step: step, sums: c, depth, columns: width, .. } = job;
    for first in columns.clone().step_by(N) {
        // A short group repeats its last column.
        let group: [usize; N] = std::array::from_fn(|j| (first + j).min(columns.end - 1));
        let mut sums = [[V::zero(); N]; M];
        // SAFETY: each row of A and each column of B has `depth` contiguous elements.
        unsafe {
            for k in steps::<V>(depth) {
                for j in 0..N {
                    let from = b.at(group[j] as isize * step + k as isize);
                    prefetch(from.wrapping_offset(N as isize * step).cast());
                    let vector = V::load_up_to(from, depth - k);
                    for i in 0..M {
                        let x = V::load_up_to(a.at((i * depth + k) as isize), depth - k);
                        sums[i][j] = x.mul_add(vector, sums[i][j]);
                    }
                }
            }
            for i in 0..M {
                for j in 0..N {
                    *c.at((i * width + group[j]) as isize) = sums[i][j].total().lanes()[0];
                }
            }
        }
    }
}
