//! `matmul`, with a panel of B's columns held side by side.

use std::ops::Range;

use tynx_burn::{Result, Spec};

use super::{Number, by_number};
use crate::axis::Axis;
use crate::simd::{Simd, vectorized};
use crate::tensor::Tensor;
use crate::threads::{SyncPtr, parallel_ranges};

const TILE_ROWS: usize = 4;
const WIDTH: usize = 16;
/// The rows of a task, which share one packing of a panel.
const TASK_ROWS: usize = 128;

/// Contiguous operands. If B is one matrix, A's batch has joined its rows.
struct Product {
    operands: [Tensor; 2],
    /// Where each of their matrices starts.
    batches: [Axis; 2],
    rows: usize,
    depth: usize,
    columns: usize,
    out: SyncPtr<u8>,
}

pub fn matmul(a: Tensor, b: Tensor, spec: &Spec) -> Result<Tensor> {
    let (operands, result) = ([a.contiguous()?, b.contiguous()?], Tensor::empty(spec)?);
    let (rank, [a, b]) = (spec.rank(), &operands);
    let (depth, columns) = (a.shape()[a.rank() - 1], spec.shape[rank - 1]);
    let batched = if b.spec.count() == depth * columns { 0 } else { rank - 2 };
    let batches = operands.each_ref().map(|x| {
        Axis::new((0..batched).map(|axis| (spec.shape[axis], x.broadcast_stride(axis, rank))))
    });
    let rows = spec.shape[batched..rank - 1].iter().product::<usize>();
    let tasks = batches[0].len() * rows.div_ceil(TASK_ROWS) * columns.div_ceil(WIDTH);
    let product = Product { operands, batches, rows, depth, columns, out: SyncPtr(result.ptr()) };
    // SAFETY: the result is new, and each task has its own block of it.
    parallel_ranges(tasks, rows.min(TASK_ROWS) * depth * 2, |tasks| unsafe {
        run(&product, tasks)
    });
    Ok(result)
}

vectorized!(unsafe fn run(product: &Product, tasks: Range<usize>) = run_with);

#[inline(always)]
unsafe fn run_with<V: Simd>(product: &Product, tasks: Range<usize>) {
    // SAFETY: the caller's promises are passed on.
    unsafe { by_number!(product.operands[0].dtype(), run_tasks(product, tasks)) }
}

/// # Safety
/// Nothing else may touch these tasks' blocks of the result.
#[inline(always)]
unsafe fn run_tasks<T: Number>(product: &Product, tasks: Range<usize>) {
    let &Product { ref operands, ref batches, rows, depth, columns, out } = product;
    let (blocks, panels) = (rows.div_ceil(TASK_ROWS), columns.div_ceil(WIDTH));
    let mut panel = vec![[T::ZERO; WIDTH]; depth];
    for task in tasks {
        let (matrix, top) = (task / (blocks * panels), task / panels % blocks * TASK_ROWS);
        let [a, b] =
            [0, 1].map(|i| &operands[i].memory::<T>()[batches[i].offset(matrix) as usize..]);
        let left = task % panels * WIDTH;
        let (width, bottom) = (WIDTH.min(columns - left), rows.min(top + TASK_ROWS));
        for (packed, row) in panel.iter_mut().zip(b.chunks(columns)) {
            packed[..width].copy_from_slice(&row[left..left + width]);
        }
        for first in (top..bottom).step_by(TILE_ROWS) {
            // A short tile repeats its last row.
            let row = |i: usize| &a[(first + i).min(bottom - 1) * depth..][..depth];
            let sums = tile(std::array::from_fn(row), &panel);
            for (row, sums) in (first..bottom).zip(&sums) {
                let start = (matrix * rows + row) * columns + left;
                // SAFETY: these elements are in the task's block.
                unsafe { SyncPtr(out.0.cast()).slice(start, width) }
                    .copy_from_slice(&sums[..width]);
            }
        }
    }
}

#[inline(always)]
fn tile<T: Number>(a: [&[T]; TILE_ROWS], panel: &[[T; WIDTH]]) -> [[T; WIDTH]; TILE_ROWS] {
    let mut sums = [[T::ZERO; WIDTH]; TILE_ROWS];
    for (k, b) in panel.iter().enumerate() {
        for i in 0..TILE_ROWS {
            let factor = a[i][k];
            for j in 0..WIDTH {
                sums[i][j] = sums[i][j].plus(factor.times(b[j]));
            }
        }
    }
    sums
}
