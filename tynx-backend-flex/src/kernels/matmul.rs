//! `matmul` in float32, and `matmul_integer`.

use std::sync::Arc;

use tynx_burn::{DType, Dims, Result, Spec};

use super::elementwise::apply;
use super::epilogue::Epilogue;
use super::gemm::micro::{Kernels, Panel};
use super::gemm::{Finish, Product, Stack, Words};
use super::thin;
use crate::axis::Axis;
use crate::memory::Block;
use crate::packed::Form;
use crate::simd::{Simd, vectorized};
use crate::tensor::Tensor;
use crate::threads::{SyncPtr, parallel_rows};

/// A product's three stacks. If `b` is one matrix, the batch joins the rows. If it `is_packed`, its
/// stack has no address.
#[inline]
pub fn stacks(a: &Tensor, b: &Tensor, c: &Tensor, is_packed: bool) -> [Stack; 3] {
    let rank = c.rank();
    let shared = (0..rank - 2).all(|axis| b.broadcast_stride(axis, rank) == 0);
    let first_row = if shared { 0 } else { rank - 2 };
    let over = |x: &Tensor, axes: std::ops::Range<usize>| {
        Axis::new(axes.map(|axis| (c.shape()[axis], x.broadcast_stride(axis, rank))))
    };
    let stack = |x: &Tensor, start: *mut f32, rows: Axis| {
        let (size, stride) = x.dim(x.rank() - 1);
        Stack {
            start: SyncPtr(start),
            batch: over(x, 0..first_row),
            rows,
            columns: Axis::strided(size, stride),
        }
    };
    let (depth, stride) = b.dim(b.rank() - 2);
    [
        stack(a, a.ptr(), over(a, first_row..rank - 1)),
        stack(
            b,
            if is_packed { std::ptr::null_mut() } else { b.ptr() },
            Axis::strided(depth, stride),
        ),
        stack(c, c.ptr(), over(c, first_row..rank - 1)),
    ]
}

/// Whether B's rows are one panel of whole vectors, which is as good as packed.
#[inline]
fn is_panel(b: &Tensor) -> bool {
    let (kernels, (columns, step)) = (Kernels::get(), b.dim(b.rank() - 1));
    step == 1 && columns <= kernels.width && columns == kernels.padded(columns)
}

/// The panels of a matrix `b`, if they are worth keeping.
#[inline]
fn kept_panels(b: &Tensor) -> Result<Option<Arc<Block>>> {
    fn matrix(b: &Tensor) -> Stack {
        let last = b.rank() - 1;
        let (rows, columns) = (b.axis(last - 1..last), b.axis(last..last + 1));
        Stack { start: SyncPtr(b.ptr()), batch: Axis::strided(1, 1), rows, columns }
    }
    b.packed_instead(
        &[Form::Panels as isize],
        // SAFETY: the stack walks the indices of `b`.
        |b| unsafe { matrix(b).pack() },
        // SAFETY: likewise, and this `b` is new and dense.
        |panels, b| unsafe { matrix(b).unpack(panels) },
    )
}

/// One row times a small matrix, as in a policy or a recurrent cell. Setting up a general product
/// would take longer than this does.
///
/// # Safety
/// `panels` must hold `b` as packed, `result` must be new, and `finish` laid out for it.
#[inline]
unsafe fn multiply_row(a: &Tensor, panels: *const f32, finish: Finish, result: &Tensor) {
    let (kernels, (depth, a_step), columns) =
        (Kernels::get(), a.dim(a.rank() - 1), result.spec.count());
    for column in (0..columns).step_by(kernels.width) {
        let count = kernels.width.min(columns - column);
        let panel = Panel {
            a: a.ptr(),
            a_step,
            segments: &[(0, depth)],
            b: panels.wrapping_add(column * depth),
            b_step: kernels.padded(count),
            columns: count,
            c: result.ptr::<f32>().wrapping_add(column),
            accumulate: false,
            finish: finish.moved(0, column),
            words: Words::Floats,
            next: std::ptr::null(),
        };
        // SAFETY: the caller vouches for the panels and the result, and `a` has one row of `depth`.
        unsafe { kernels.sweep(&panel, &[0], &[0]) };
    }
}

pub fn matmul(a: &Tensor, b: &Tensor, mut epilogue: Epilogue, spec: &Spec) -> Result<Tensor> {
    const SMALL_MATRIX: usize = 16 << 10;
    let (result, rank) = (Tensor::empty(spec)?, spec.rank());
    let order = if epilogue.residual.is_some() { (0..rank).collect() } else { Dims::new() };
    let finish = epilogue.finish(&order)?;
    let is_matrix = (0..rank - 2).all(|axis| b.broadcast_stride(axis, rank) == 0);
    let (columns, depth) = (spec.shape[rank - 1], a.shape()[a.rank() - 1]);
    if is_matrix && thin::suits(spec.count() / columns, b) && !b.is_released() {
        let a = a.clone().expand(&[&spec.shape[..rank - 1], &[depth]].concat()).contiguous()?;
        // SAFETY: `a` has a row for each of the new result's, and the finish is laid out for that.
        unsafe { thin::multiply(&a, &b.for_one_read()?, finish, epilogue.function, &result)? };
        return Ok(result);
    }
    let in_place = is_panel(b) && b.strides[b.rank() - 2] == spec.shape[rank - 1] as isize;
    let packed = if is_matrix && !in_place { kept_panels(b)? } else { None };
    let panels = packed.as_ref().map(|block| block.ptr::<f32>()).or(in_place.then(|| b.ptr()));
    // SAFETY: the panels and the stacks are those of these tensors, the result is new, and the
    // finish is laid out for it.
    unsafe {
        match panels {
            Some(panels)
                if spec.count() == columns
                    && columns * depth <= SMALL_MATRIX
                    && depth <= Kernels::get().depth =>
            {
                multiply_row(a, panels, finish, &result);
                if let Some(function) = epilogue.function {
                    apply(function, &[result.ptr::<f32>().cast_const(); 3], result.ptr(), columns);
                }
            }
            _ => {
                let [left, right, target] = &stacks(a, b, &result, packed.is_some());
                let product = Product::new(left, right, target);
                Product {
                    packed: packed.as_deref(),
                    finish,
                    function: epilogue.function,
                    ..product
                }
                .run()?;
            }
        }
    }
    Ok(result)
}

fn widen(byte: u8, dtype: DType) -> i16 {
    if dtype == DType::I8 { i16::from(byte as i8) } else { i16::from(byte) }
}

/// `x - zeros` as pairs of `i16` along the last axis, which is padded with a zero if it is odd.
/// `zeros` has one element, or one for each row of a matrix.
fn pairs(x: Tensor, zeros: &[u8]) -> Result<Tensor> {
    let (mut spec, x) = (x.spec.clone(), x.contiguous()?);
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

// Plain loops, which the compiler vectorises for each instruction set.
#[inline(always)]
fn subtract_with<V: Simd>(row: &[u8], zero: i16, dtype: DType, out: &mut [i16]) {
    for (out, &byte) in out.iter_mut().zip(row) {
        *out = widen(byte, dtype) - zero;
    }
}

/// Subtracts the zero points into 16 bits, where products are exact and cannot saturate.
pub fn matmul_integer([a, b, a_zero, b_zero]: [Tensor; 4], spec: &Spec) -> Result<Tensor> {
    let (a, b_zero) = (pairs(a, a_zero.memory())?, b_zero.contiguous()?);
    let result = Tensor::empty(spec)?;
    let [left, mut right, target] = stacks(&a, &b, &result, true);
    right.rows = Axis::strided(left.columns.len(), 1);
    let pack = || -> Result<Block> {
        let mut swapped: Dims = (0..b.rank()).collect();
        swapped.swap(b.rank() - 2, b.rank() - 1);
        let mut wide = pairs(b.clone().permute(&swapped), b_zero.memory())?.permute(&swapped);
        // A batch that is only broadcast must stay so, or the stacks would differ.
        for axis in (0..b.rank() - 2).filter(|&axis| b.strides[axis] == 0) {
            let shape = wide.spec.shape.clone();
            wide = wide.narrow(axis, 0, 1, 1).expand(&shape);
        }
        // SAFETY: the stack walks the indices of `wide`.
        unsafe { stacks(&a, &wide, &result, false)[1].pack() }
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
        Product {
            packed: Some(&packed),
            words: Words::Shorts,
            ..Product::new(&left, &right, &target)
        }
        .run()?
    };
    Ok(result)
}
