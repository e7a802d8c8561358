//! Padding, and reading at positions that a tensor gives, for every dtype.

use std::cmp::Ordering;

use tynx_burn::{Dims, Error, Result, Scalar, Spec};

use super::copy::{by_size, copy_run};
use super::indices::first_outside;
use crate::memory::Element;
use crate::tensor::Tensor;
use crate::threads::{SyncPtr, parallel_rows};

pub fn slice_assign(
    x: Tensor,
    update: &Tensor,
    starts: &[usize],
    steps: &[usize],
) -> Result<Tensor> {
    let order = if x.strides.contains(&0) { update.order() } else { x.order() };
    let mut result = x.into_writable(&order)?;
    result.assign(starts, Some(steps), update);
    Ok(result)
}

/// Writes `x` into `result`, `before` from its start, and `value` around it.
pub fn pad_into(result: &mut Tensor, x: &Tensor, before: &[usize], value: Scalar) -> Result<()> {
    let mut border = result.spec.clone();
    let mut starts = Dims::from_elem(0, x.rank());
    for axis in result.order() {
        let end = before[axis] + x.shape()[axis];
        for (start, size) in [(0, before[axis]), (end, result.shape()[axis] - end)] {
            (starts[axis], border.shape[axis]) = (start, size);
            if size > 0 {
                result.assign(&starts, None, &Tensor::full(&border, value)?);
            }
        }
        (starts[axis], border.shape[axis]) = (before[axis], x.shape()[axis]);
    }
    result.assign(before, None, x);
    Ok(())
}

pub fn pad(x: &Tensor, before: &[usize], value: Scalar, spec: &Spec) -> Result<Tensor> {
    let mut result = Tensor::empty_in(spec, x.order().into_iter())?;
    pad_into(&mut result, x, before, value)?;
    Ok(result)
}

/// Contiguous indices, each below `size`.
pub fn checked_indices(indices: Tensor, size: usize) -> Result<Tensor> {
    let indices = indices.contiguous()?;
    match first_outside(indices.memory(), size) {
        Some(index) => Err(Error::index(index, size)),
        None => Ok(indices),
    }
}

/// Keeps the layout of an image, whose channels may be innermost. Rows of a table come out whole.
pub fn take(x: &Tensor, indices: Tensor, axis: usize, spec: &Spec) -> Result<Tensor> {
    fn run<T: Element>(x: &Tensor, indices: &[i64], axis: usize, result: &mut Tensor) {
        let (outer, inner) = (x.axis(0..axis), x.axis(axis + 1..x.rank()));
        let (from, width, stride) = (SyncPtr(x.ptr::<T>()), inner.len(), x.strides[axis]);
        parallel_rows(result.memory_mut::<T>(), width, 2, |first, mut rows| {
            let (mut plane, mut position) = (first / indices.len(), first % indices.len());
            while !rows.is_empty() {
                let (now, later) =
                    rows.split_at_mut(rows.len().min((indices.len() - position) * width));
                let start = outer.offset(plane);
                let starts = indices[position..]
                    .iter()
                    .map(|&index| from.at(start + index as isize * stride));
                // SAFETY: the indices were checked, and each run lies in one row of each tensor.
                unsafe {
                    if width == 1 {
                        now.iter_mut().zip(starts).for_each(|(out, start)| *out = *start);
                    } else if inner.is_contiguous() {
                        for (row, start) in now.chunks_exact_mut(width).zip(starts) {
                            start.copy_to_nonoverlapping(row.as_mut_ptr(), width);
                        }
                    } else {
                        for (row, start) in now.chunks_exact_mut(width).zip(starts) {
                            for (at, offset, len) in inner.runs(0..width) {
                                copy_run(
                                    start.offset(offset),
                                    inner.step,
                                    row[at..].as_mut_ptr(),
                                    1,
                                    len,
                                );
                            }
                        }
                    }
                }
                (rows, plane, position) = (later, plane + 1, 0);
            }
        });
    }
    let indices = checked_indices(indices, x.shape()[axis])?;
    let (x, axis, mut result) = laid_out_to_take(x, &indices.spec, axis, spec)?;
    by_size!(spec.dtype, run(&x, indices.memory(), axis, &mut result));
    Ok(result)
}

/// `x` with its axes in the order of memory, the place of `axis` among them, and a new result that
/// lies likewise.
pub fn laid_out_to_take(
    x: &Tensor,
    indices: &Spec,
    axis: usize,
    spec: &Spec,
) -> Result<(Tensor, usize, Tensor)> {
    // Turning a table once beats gathering most of its rows an element at a time.
    let reads_most = x.rank() == 2 && axis == 0 && indices.count() >= x.shape()[0] / 2;
    let x = if reads_most && x.strides[1] > 1 { x.clone().contiguous()? } else { x.clone() };
    let order = if x.rank() > 2 { x.order() } else { (0..x.rank()).collect() };
    let result_axes = |&own: &usize| match own.cmp(&axis) {
        Ordering::Less => own..own + 1,
        Ordering::Equal => own..own + indices.rank(),
        Ordering::Greater => own + indices.rank() - 1..own + indices.rank(),
    };
    let result = Tensor::empty_in(spec, order.iter().flat_map(result_axes))?;
    let position = order.iter().position(|&own| own == axis).expect("an order has every axis");
    Ok((x.permute(&order), position, result))
}

pub fn gather(x: &Tensor, indices: Tensor, axis: usize, spec: &Spec) -> Result<Tensor> {
    /// Checks each index as it reads it, and gives the first that is out of range.
    fn run<T: Element>(
        x: &Tensor,
        indices: &Tensor,
        axis: usize,
        result: &mut Tensor,
    ) -> Option<i64> {
        let stride = |i: usize| if i == axis { 0 } else { x.strides[i] };
        let others = crate::axis::Axis::new((0..x.rank()).map(|i| (indices.shape()[i], stride(i))));
        let (from, indices, (size, stride)) =
            (SyncPtr(x.ptr::<T>()), indices.memory::<i64>(), x.dim(axis));
        let outside = std::sync::OnceLock::new();
        parallel_rows(result.memory_mut::<T>(), 1, 4, |first, out| {
            for (at, offset, len) in others.runs(first..first + out.len()) {
                let (mut line, step) = (from.at(offset), others.step);
                for (out, &index) in out[at..at + len].iter_mut().zip(&indices[first + at..]) {
                    if index as u64 >= size as u64 {
                        outside.get_or_init(|| ());
                        return;
                    }
                    // SAFETY: the index was checked, and the other axes are as long in `x`.
                    *out = unsafe { *line.offset(index as isize * stride) };
                    line = line.wrapping_offset(step);
                }
            }
        });
        outside.get().and_then(|()| first_outside(indices, size))
    }
    let (indices, mut result) = (indices.contiguous()?, Tensor::empty(spec)?);
    match by_size!(spec.dtype, run(x, &indices, axis, &mut result)) {
        Some(index) => Err(Error::index(index, x.shape()[axis])),
        None => Ok(result),
    }
}
