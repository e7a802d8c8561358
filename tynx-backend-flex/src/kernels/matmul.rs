//! `matmul` in float32.

use std::sync::Arc;

use tynx_burn::{Dims, Result, Spec};

use super::elementwise::apply;
use super::epilogue::Epilogue;
use super::gemm::micro::{Kernels, Panel};
use super::gemm::{Finish, Product, Stack, Words};
use super::thin;
use crate::axis::Axis;
use crate::memory::Block;
use crate::packed::Form;
use crate::tensor::Tensor;
use crate::threads::SyncPtr;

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
    const SMALL_MATRIX: usize = 64 << 10;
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
