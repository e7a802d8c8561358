//! Reductions of the integers that masks, lengths and token numbers come in. They wrap.

use tynx_burn::{DType, Dims, Reduce, Result, Spec};

use super::reduce::with_last;
use crate::memory::Element;
use crate::tensor::Tensor;
use crate::threads::parallel_rows;

pub fn takes(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I32 | DType::I64)
}

/// Calls a macro with the Rust type of a dtype that [`takes`] admits.
macro_rules! by_dtype {
    ($dtype:expr, $body:ident) => {
        match $dtype {
            DType::U8 => $body!(u8),
            DType::I32 => $body!(i32),
            _ => $body!(i64),
        }
    };
}

/// One element of the result for each row of `x`, whose memory holds them in turn.
fn by_rows<T: Element, R: Element>(
    x: &Tensor,
    spec: &Spec,
    reduced: impl Fn(&[T]) -> R + Sync,
) -> Result<Tensor> {
    let (mut result, size) = (Tensor::empty(spec)?, x.spec.count() / spec.count());
    parallel_rows(result.memory_mut(), 1, size, |first, out| {
        let rows = x.memory()[first * size..].chunks_exact(size);
        out.iter_mut().zip(rows).for_each(|(out, row)| *out = reduced(row));
    });
    Ok(result)
}

pub fn reduce(kind: Reduce, x: Tensor, axes: &[usize], spec: &Spec) -> Result<Tensor> {
    let kept = (0..x.rank()).filter(|axis| !axes.contains(axis));
    let order: Dims = kept.chain(axes.iter().copied()).collect();
    let x = x.dense_in(&order)?;
    macro_rules! fold {
        ($type:ty) => {
            match kind {
                Reduce::Sum => fold!($type, 0, <$type>::wrapping_add),
                Reduce::Prod => fold!($type, 1, <$type>::wrapping_mul),
                Reduce::Max => fold!($type, <$type>::MIN, Ord::max),
                Reduce::Min => fold!($type, <$type>::MAX, Ord::min),
            }
        };
        ($type:ty, $start:expr, $combine:expr) => {
            by_rows(&x, spec, |row: &[$type]| row.iter().copied().fold($start, $combine))
        };
    }
    by_dtype!(spec.dtype, fold)
}

/// `argmax` if `greatest`, or else `argmin`.
pub fn first_extreme(x: Tensor, axis: usize, greatest: bool, spec: &Spec) -> Result<Tensor> {
    let order = with_last(x.rank(), axis);
    let x = x.dense_in(&order)?;
    macro_rules! search {
        ($type:ty) => {
            by_rows(&x, spec, |row: &[$type]| {
                let values = row.iter().copied();
                let extreme = if greatest { values.max() } else { values.min() };
                row.iter().take_while(|&&value| Some(value) != extreme).count() as i64
            })
        };
    }
    by_dtype!(x.dtype(), search)
}
