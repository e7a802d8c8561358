//! Reductions, a row at a time.

use std::ops::Range;

use tynx_burn::{Dims, Reduce, Result, Spec};

use super::{Number, by_number};
use crate::kernels::reduce::with_last;
use crate::simd::{Simd, vectorized};
use crate::tensor::Tensor;
use crate::threads::{SyncPtr, parallel_ranges};

/// The partial results of a long row. They are as many on every instruction set.
const PARTS: usize = 32;

/// One element of the result for each row of `x`, whose memory holds them in turn.
struct Rows {
    x: Tensor,
    size: usize,
    kind: Reduce,
    /// Whether the result is the extreme's first position, and not its value.
    locates: bool,
    out: SyncPtr<u8>,
}

fn by_rows(x: Tensor, kind: Reduce, locates: bool, spec: &Spec) -> Result<Tensor> {
    let (result, size) = (Tensor::empty(spec)?, x.spec.count() / spec.count());
    let rows = Rows { x, size, kind, locates, out: SyncPtr(result.ptr()) };
    // SAFETY: the result is new and has an element for each row, and the ranges are disjoint.
    parallel_ranges(spec.count(), size, |range| unsafe { reduce_rows(&rows, range) });
    Ok(result)
}

pub fn reduce(kind: Reduce, x: Tensor, axes: &[usize], spec: &Spec) -> Result<Tensor> {
    let kept = (0..x.rank()).filter(|axis| !axes.contains(axis));
    let order: Dims = kept.chain(axes.iter().copied()).collect();
    by_rows(x.dense_in(&order)?, kind, false, spec)
}

/// `argmax` if `greatest`, or else `argmin`.
pub fn first_extreme(x: Tensor, axis: usize, greatest: bool, spec: &Spec) -> Result<Tensor> {
    let (order, kind) =
        (with_last(x.rank(), axis), if greatest { Reduce::Max } else { Reduce::Min });
    by_rows(x.dense_in(&order)?, kind, true, spec)
}

vectorized!(unsafe fn reduce_rows(rows: &Rows, range: Range<usize>) = reduce_rows_with);

#[inline(always)]
unsafe fn reduce_rows_with<V: Simd>(rows: &Rows, range: Range<usize>) {
    // SAFETY: the caller's promises are passed on.
    unsafe { by_number!(rows.x.dtype(), reduce_rows_of(rows, range)) }
}

/// # Safety
/// The result must have the elements of `range`, which nothing else may touch.
#[inline(always)]
unsafe fn reduce_rows_of<T: Number>(rows: &Rows, range: Range<usize>) {
    let given = rows.x.memory::<T>()[range.start * rows.size..].chunks_exact(rows.size);
    for (index, row) in range.zip(given) {
        let result = match rows.kind {
            Reduce::Sum => fold(row, T::ZERO, T::plus),
            Reduce::Prod => fold(row, T::ONE, T::times),
            Reduce::Max => fold(row, T::LEAST, T::greater),
            Reduce::Min => fold(row, T::GREATEST, T::lesser),
        };
        let before = row.iter().take_while(|&&x| x != result && !x.is_unordered());
        // SAFETY: the caller vouches for this element, which has the dtype that is written.
        unsafe {
            match rows.locates {
                true => *rows.out.0.cast::<i64>().add(index) = before.count() as i64,
                false => *rows.out.0.cast::<T>().add(index) = result,
            }
        }
    }
}

#[inline(always)]
fn fold<T: Number>(row: &[T], identity: T, combine: impl Fn(T, T) -> T + Copy) -> T {
    let ((groups, rest), mut parts) = (row.as_chunks::<PARTS>(), [identity; PARTS]);
    for group in groups {
        for (part, &x) in parts.iter_mut().zip(group) {
            *part = combine(*part, x);
        }
    }
    let parts = &parts[..if groups.is_empty() { 0 } else { PARTS }];
    rest.iter().copied().fold(parts.iter().copied().fold(identity, combine), combine)
}
