//! `matmul` in float32, and `matmul_integer`.

use std::sync::Arc;

use tynx_burn::{DType, Dims, Result, Spec};

use super::epilogue::Epilogue;
use super::gemm::micro::Kernels;
use super::gemm::{Product, Stack};
use crate::axis::Axis;
use crate::memory::Block;
use crate::packed::Form;
use crate::simd::{Simd, vectorized};
use crate::tensor::Tensor;
use crate::threads::{SyncPtr, parallel_rows};

/// A product's three stacks. If `b` is one matrix, the batch joins the rows.
#[inline]
fn stacks(a: &Tensor, b: &Tensor, c: &Tensor) -> [Stack; 3] {
    let rank = c.rank();
    let shared = (0..rank - 2).all(|axis| b.broadcast_stride(axis, rank) == 0);
    let first_row = if shared { 0 } else { rank - 2 };
    let over = |x: &Tensor, axes: std::ops::Range<usize>| {
        Axis::new(axes.map(|axis| (c.shape()[axis], x.broadcast_stride(axis, rank))))
    };
    let stack = |x: &Tensor, rows: Axis| {
        let (size, stride) = x.dim(x.rank() - 1);
        Stack {
            start: SyncPtr(x.ptr()),
            batch: over(x, 0..first_row),
            rows,
            columns: Axis::strided(size, stride),
        }
    };
    let (depth, stride) = b.dim(b.rank() - 2);
    [
        stack(a, over(a, first_row..rank - 1)),
        stack(b, Axis::strided(depth, stride)),
        stack(c, over(c, first_row..rank - 1)),
    ]
}

pub fn matmul(a: &Tensor, b: &Tensor, mut epilogue: Epilogue, spec: &Spec) -> Result<Tensor> {
    let result = Tensor::empty(spec)?;
    let finish = epilogue.finish(&(0..spec.rank()).collect::<Dims>())?;
    let [left, right, target] = &stacks(a, b, &result);
    // SAFETY: the stacks walk their tensors' own indices, the result is new, and the finish is laid
    // out for it.
    unsafe {
        // Small and in order, B is as good as packed.
        let plain = right.columns.is_contiguous()
            && right.columns.run == Kernels::get().padded(right.columns.run)
            && right.columns.run <= 64;
        let packed = if plain || right.batch.len() > 1 {
            None
        } else {
            b.packed(&[Form::Panels as isize], || right.pack())?
        };
        Product {
            packed: packed.as_deref(),
            finish,
            function: epilogue.function,
            ..Product::new(left, right, target)
        }
        .run()?;
    }
    Ok(result)
}

fn widen(byte: u8, dtype: DType) -> i16 {
    if dtype == DType::I8 { i16::from(byte as i8) } else { i16::from(byte) }
}

/// `x - zeros` as pairs of `i16` along the last axis, which is padded with a zero if it is odd.
/// `zeros` has one element, or one for each row of a matrix.
fn pairs(x: Tensor, zeros: &[u8]) -> Result<Tensor> {
    let (x, mut spec) = (x.clone().contiguous()?, x.spec);
    let (last, dtype) = (spec.rank() - 1, spec.dtype);
    let (depth, width) = (spec.shape[last], spec.shape[last].next_multiple_of(2));
    (spec.shape[last], spec.dtype) = (width / 2, DType::I32);
    let mut result = Tensor::empty(&spec)?;
    parallel_rows(result.memory_mut::<i16>(), width, 1, |first, rows| {
        for (row, out) in (first..).zip(rows.chunks_exact_mut(width)) {
            out[width - 1] = 0;
            subtract(
                &x.memory()[row * depth..][..depth],
                widen(zeros[row % zeros.len()], dtype),
                dtype,
                out,
            );
        }
    });
    Ok(result)
}

vectorized!(fn subtract(row: &[u8], zero: i16, dtype: DType, out: &mut [i16]) = subtract_with);

#[inline(always)]
#[expect(clippy::extra_unused_type_parameters, reason = "the compiler vectorises it")]
fn subtract_with<V: Simd>(row: &[u8], zero: i16, dtype: DType, out: &mut [i16]) {
    for (out, &byte) in out.iter_mut().zip(row) {
        *out = widen(byte, dtype) - zero;
    }
}

/// Subtracts the zero points into 16 bits, where products are exact and cannot saturate.
pub fn matmul_integer([a, b, a_zero, b_zero]: [Tensor; 4], spec: &Spec) -> Result<Tensor> {
    let (a, b_zero) = (pairs(a, a_zero.memory())?, b_zero.contiguous()?);
    let result = Tensor::empty(spec)?;
    let [left, mut right, target] = stacks(&a, &b, &result);
    right.rows = Axis::strided(left.columns.len(), 1);
    let pack = || -> Result<Block> {
        let mut swapped: Dims = (0..b.rank()).collect();
        swapped.swap(b.rank() - 2, b.rank() - 1);
        let mut wide = pairs(b.clone().permute(&swapped), b_zero.memory())?.permute(&swapped);
        // A batch that is only broadcast must stay so, or the stacks would differ.
        for axis in (0..b.rank() - 2).filter(|&axis| b.strides[axis] == 0) {
            wide.strides[axis] = 0;
        }
        // SAFETY: the stack walks the indices of `wide`.
        unsafe { stacks(&a, &wide, &result)[1].pack() }
    };
    let zeros = b_zero
        .memory::<u8>()
        .chunks(4)
        .map(|four| four.iter().fold(0, |word, &byte| word << 8 | byte as isize));
    let form: Vec<isize> =
        [Form::Pairs as isize, b_zero.rank() as isize].into_iter().chain(zeros).collect();
    let kept = if right.batch.len() == 1 { b.packed(&form, pack)? } else { None };
    let packed = kept.map_or_else(|| pack().map(Arc::new), Ok)?;
    // SAFETY: `left` and `target` walk their tensors' own indices, and B is read only as packed.
    unsafe {
        Product { packed: Some(&packed), integer: true, ..Product::new(&left, &right, &target) }
            .run()?
    };
    Ok(result)
}
