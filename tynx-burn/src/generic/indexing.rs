//! Slices, gather and scatter.

use burn_backend::tensor::IndexingUpdateOp;
use burn_backend::{Backend, Slice};

use super::BurnEngine;
use super::data::Data;
use crate::{Combine, Error, Result};

/// Burn's slices for a selection that has elements.
pub(super) fn slices(starts: &[usize], sizes: &[usize], steps: &[usize]) -> Vec<Slice> {
    let slice = |axis: usize| {
        let step = if sizes[axis] == 1 { 1 } else { steps[axis] };
        let end = starts[axis] + (sizes[axis] - 1) * step + 1;
        Slice::new(starts[axis] as isize, Some(end as isize), step as isize)
    };
    (0..starts.len()).map(slice).collect()
}

pub(super) fn slice_assign<B: Backend>(
    x: Data<B>,
    update: Data<B>,
    starts: &[usize],
    steps: &[usize],
) -> Data<B> {
    if x.shape() == update.shape() {
        return update;
    }
    let slices = slices(starts, &update.shape(), steps);
    match x {
        Data::Float(x) => Data::Float(B::float_slice_assign(x, &slices, update.float())),
        Data::Int(x) => Data::Int(B::int_slice_assign(x, &slices, update.int())),
    }
}

/// Burn checks no index on a GPU, so they are read back first.
fn checked<B: Backend>(indices: Data<B>, size: usize) -> Result<B::IntTensorPrimitive> {
    let host = indices.clone().into_host()?;
    match host.iter::<i64>().find(|&index| index as u64 >= size as u64) {
        Some(index) => Err(Error::index(index, size)),
        None => Ok(indices.int()),
    }
}

impl<B: Backend> BurnEngine<B> {
    pub(super) fn gather(&self, x: Data<B>, indices: Data<B>, axis: usize) -> Result<Data<B>> {
        let indices = checked(indices, x.shape()[axis])?;
        Ok(match x {
            Data::Float(x) => Data::Float(B::float_gather(axis, x, indices)),
            Data::Int(x) => Data::Int(B::int_gather(axis, x, indices)),
        })
    }

    pub(super) fn scatter(
        &self,
        x: Data<B>,
        indices: Data<B>,
        updates: Data<B>,
        axis: usize,
        combine: Combine,
    ) -> Result<Data<B>> {
        let indices = checked(indices, x.shape()[axis])?;
        let update = match combine {
            Combine::Set => IndexingUpdateOp::Assign,
            Combine::Add => IndexingUpdateOp::Add,
            Combine::Mul => IndexingUpdateOp::Mul,
            Combine::Max => IndexingUpdateOp::Max,
            Combine::Min => IndexingUpdateOp::Min,
        };
        let (x, updates) = match x {
            Data::Int(x) => {
                return Ok(Data::Int(B::int_scatter(axis, x, indices, updates.int(), update)));
            }
            Data::Float(x) => (x, updates.float()),
        };
        let nans = matches!(combine, Combine::Max | Combine::Min).then(|| {
            let [held, added] =
                [&x, &updates].map(|x| self.ones_at(B::float_is_nan(x.clone(), self.mask)));
            B::float_scatter(axis, held, indices.clone(), added, IndexingUpdateOp::Add)
        });
        let result = Data::Float(B::float_scatter(axis, x, indices, updates, update));
        Ok(nans.into_iter().fold(result, |result, counts| self.poison(result, counts)))
    }
}
