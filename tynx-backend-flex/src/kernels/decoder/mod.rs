//! The layers of a language model.

pub mod causal;
mod few_queries;
mod query_tiles;
pub mod rms_norm;
pub mod rotary;

use tynx_burn::{DType, Result, Spec, ensure};

use crate::tensor::Tensor;

fn expect_floats(operands: &[&Spec], rank: Option<usize>) -> Result<()> {
    for x in operands {
        let has_rank = rank.map_or(x.rank() > 0, |rank| x.rank() == rank);
        ensure!(has_rank && x.dtype == DType::F32 && x.count() > 0, Value, "cannot take {x}");
    }
    Ok(())
}

/// A tensor whose last axis is contiguous, read a row at a time.
struct Rows<const LEAD: usize>(Tensor);

impl<const LEAD: usize> Rows<LEAD> {
    fn new(x: &Tensor) -> Result<Self> {
        let is_fit = matches!(x.dim(LEAD), (1, _) | (_, 1));
        Ok(Self(if is_fit { x.clone() } else { x.clone().contiguous()? }))
    }

    /// An axis of size 1 is broadcast.
    #[inline(always)]
    fn at(&self, index: [usize; LEAD]) -> &[f32] {
        let (shape, strides) = (&self.0.shape()[..=LEAD], &self.0.strides[..LEAD]);
        let offset =
            (0..LEAD).map(|axis| index[axis].min(shape[axis] - 1) as isize * strides[axis]).sum();
        // SAFETY: the index is within the shape, and the last axis is contiguous.
        unsafe { std::slice::from_raw_parts(self.0.ptr::<f32>().offset(offset), shape[LEAD]) }
    }
}
