//! Reductions and sorting.

use std::cmp::Ordering;

use burn_backend::tensor::BoolTensor;
use burn_backend::{self as burn, Backend, TensorData};

use super::BurnEngine;
use super::data::{Data, map};
use crate::{Compare, Reduce, Result};

impl<B: Backend> BurnEngine<B> {
    /// Reduces one axis to size 1.
    pub(super) fn reduce(&self, kind: Reduce, x: Data<B>, axis: usize) -> Data<B> {
        let nans = matches!(kind, Reduce::Max | Reduce::Min).then(|| x.nans(self.mask)).flatten();
        let reduced = match kind {
            Reduce::Sum => map!(x, float_sum_dim, int_sum_dim, axis),
            Reduce::Prod => map!(x, float_prod_dim, int_prod_dim, axis),
            Reduce::Max => map!(x, float_max_dim, int_max_dim, axis),
            Reduce::Min => map!(x, float_min_dim, int_min_dim, axis),
        };
        match nans {
            Some(nans) => self.poison(reduced, B::float_sum_dim(self.ones_at(nans), axis)),
            None => reduced,
        }
    }

    pub(super) fn ones_at(&self, mask: BoolTensor<B>) -> B::FloatTensorPrimitive {
        B::bool_into_float(mask, burn::FloatDType::F32)
    }

    /// Puts NaN in `x` wherever `counts` is positive.
    pub(super) fn poison(&self, x: Data<B>, counts: B::FloatTensorPrimitive) -> Data<B> {
        x.fill(
            B::float_greater_elem(counts, burn::Scalar::Float(0.0), self.mask),
            burn::Scalar::Float(f64::NAN),
        )
    }

    /// The least position along `axis` that holds the extreme, or NaN.
    pub(super) fn first_extreme(&self, kind: Reduce, x: Data<B>, axis: usize) -> Data<B> {
        let shape = x.shape();
        let extreme = self.reduce(kind, x.clone(), axis).expand(&shape);
        let hits = x
            .nans(self.mask)
            .into_iter()
            .fold(x.compare(Compare::Eq, &extreme, self.mask), B::bool_or);
        let mut along = vec![1; shape.len()];
        along[axis] = shape[axis];
        let positions = self.arange(shape[axis]).reshape(&along).expand(&shape);
        let candidates = self.like(&positions, shape[axis] as i128).replace(hits, positions);
        self.reduce(Reduce::Min, candidates, axis)
    }

    /// Sorts on the host, as Burn does, but stably.
    pub(super) fn argsort(&self, x: Data<B>, axis: usize, descending: bool) -> Result<Data<B>> {
        let (shape, host) = (x.shape(), x.into_host()?);
        let lanes =
            Lanes { size: shape[axis], inner: shape[axis + 1..].iter().product(), descending };
        let order = match host.dtype() {
            burn::DType::U64 => lanes.order(host.iter::<u64>().collect(), Ord::cmp),
            dtype if dtype.is_float() => lanes.order(host.iter::<f64>().collect(), |a, b| {
                a.partial_cmp(b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
            }),
            _ => lanes.order(host.iter::<i64>().collect(), Ord::cmp),
        };
        Ok(Data::from_host(TensorData::new(order, shape), &self.device))
    }
}

/// Runs of `size` elements, `inner` apart, that are sorted on their own.
struct Lanes {
    size: usize,
    inner: usize,
    descending: bool,
}

impl Lanes {
    fn order<T: Copy>(&self, keys: Vec<T>, compare: impl Fn(&T, &T) -> Ordering) -> Vec<i64> {
        let mut order = vec![0; keys.len()];
        let mut lane = Vec::with_capacity(self.size);
        for index in 0..keys.len() / self.size {
            let first = index / self.inner * self.inner * self.size + index % self.inner;
            lane.clear();
            lane.extend((0..self.size).map(|i| (keys[first + i * self.inner], i as i64)));
            lane.sort_by(
                |(a, _), (b, _)| if self.descending { compare(b, a) } else { compare(a, b) },
            );
            for (i, (_, position)) in lane.iter().enumerate() {
                order[first + i * self.inner] = *position;
            }
        }
        order
    }
}
