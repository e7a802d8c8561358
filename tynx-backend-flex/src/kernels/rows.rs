//! Softmax and layer norm, with their gradients.

use tynx_burn::{Buffers, Reduce, Result, Spec};

use super::reduce::{reduce, with_last};
use crate::simd::{Simd, math, steps, vectorized};
use crate::tensor::Tensor;
use crate::threads::{SyncPtr, parallel_ranges, parallel_rows};

/// The greatest element of `row`, in each lane. A NaN may be missed; it spoils the row's sum anyway.
#[inline(always)]
fn peak<V: Simd>(row: &[f32]) -> V {
    let least = V::splat(f32::NEG_INFINITY);
    let mut peak = least;
    for part in row.chunks(V::LANES) {
        peak = peak.max(V::read_or(part, least));
    }
    peak.fold(
        #[inline(always)]
        |a, b| a.max(b),
    )
}

/// Sums `term` of each vector's start over `len` elements, into each lane. Blocks keep it accurate.
#[inline(always)]
fn sum_over<V: Simd>(len: usize, mut term: impl FnMut(usize) -> V) -> V {
    const BLOCK: usize = 512;
    let mut total = V::zero();
    for start in (0..len).step_by(BLOCK) {
        let mut sum = V::zero();
        for i in steps::<V>(BLOCK.min(len - start)).map(|i| start + i) {
            sum = sum + term(i).first_or(len - i, V::zero());
        }
        total = total + sum;
    }
    total.total()
}

#[inline(always)]
pub fn softmax_in_place<V: Simd>(row: &mut [f32]) {
    let peak = peak::<V>(row);
    let sum = sum_over(
        row.len(),
        #[inline(always)]
        |i| {
            let weight = math::decay(V::read(&row[i..]) - peak);
            weight.write(&mut row[i..]);
            weight
        },
    );
    let scale = V::splat(1.0) / sum;
    for part in row.chunks_mut(V::LANES) {
        (V::read(part) * scale).write(part);
    }
}

/// Turns the gradient of `y = softmax(x)` into `scale` times that of `x`.
#[inline(always)]
pub fn softmax_backward_in_place<V: Simd>(g: &mut [f32], y: &[f32], scale: f32) {
    let y = &y[..g.len()];
    let dot = sum_over(
        g.len(),
        #[inline(always)]
        |i| V::read(&g[i..]) * V::read(&y[i..]),
    );
    for i in steps::<V>(g.len()) {
        ((V::read(&g[i..]) - dot) * V::read(&y[i..]) * V::splat(scale)).write(&mut g[i..]);
    }
}

#[derive(Clone, Copy)]
pub enum Softmax {
    Plain,
    Log,
    Backward,
}

/// `inputs` is `x`, or `g` and `y`.
pub fn softmax(kind: Softmax, inputs: Buffers<Tensor>, axis: usize, spec: &Spec) -> Result<Tensor> {
    let (width, order) = (spec.shape[axis], with_last(spec.rank(), axis));
    let inputs = inputs.into_iter().map(|x| x.dense_in(&order)).collect::<Result<Buffers<_>>>()?;
    let (x, y) = (inputs[0].memory(), inputs[inputs.len() - 1].memory());
    let mut result = Tensor::empty_in(spec, order.into_iter())?;
    parallel_rows(result.memory_mut(), width, 6, |first, out| {
        softmax_rows(kind, &x[first * width..], &y[first * width..], out, width);
    });
    Ok(result)
}

vectorized!(fn softmax_rows(kind: Softmax, x: &[f32], y: &[f32], out: &mut [f32], width: usize) = softmax_rows_with);

#[inline(always)]
fn softmax_rows_with<V: Simd>(kind: Softmax, x: &[f32], y: &[f32], out: &mut [f32], width: usize) {
    for (out, (x, y)) in
        out.chunks_exact_mut(width).zip(x.chunks_exact(width).zip(y.chunks_exact(width)))
    {
        match kind {
            Softmax::Plain => {
                out.copy_from_slice(x);
                softmax_in_place::<V>(out);
            }
            Softmax::Backward => {
                out.copy_from_slice(x);
                softmax_backward_in_place::<V>(out, y, 1.0);
            }
            Softmax::Log => {
                let peak = peak::<V>(x);
                let sum = sum_over(
                    width,
                    #[inline(always)]
                    |i| math::decay(V::read(&x[i..]) - peak),
                );
                let log = V::splat(sum.lanes()[0].ln());
                for i in steps::<V>(width) {
                    (V::read(&x[i..]) - peak - log).write(&mut out[i..]);
                }
            }
        }
    }
}

/// The mean of `row`, and the reciprocal of its standard deviation.
#[inline(always)]
fn moments<V: Simd>(row: &[f32], eps: f32) -> (V, V) {
    let count = V::splat(row.len() as f32);
    let mean = sum_over(
        row.len(),
        #[inline(always)]
        |i| V::read(&row[i..]),
    ) / count;
    let squares = sum_over(
        row.len(),
        #[inline(always)]
        |i| {
            let deviation = V::read(&row[i..]) - mean;
            deviation * deviation
        },
    );
    (mean, V::splat(1.0) / (squares / count + V::splat(eps)).sqrt())
}

pub fn layer_norm([x, weight, bias]: [Tensor; 3], eps: f32) -> Result<Tensor> {
    let (x, weight, bias) = (x.contiguous()?, weight.contiguous()?, bias.contiguous()?);
    let width = weight.spec.count();
    let mut result = Tensor::empty(&x.spec)?;
    parallel_rows(result.memory_mut(), width, 3, |first, out| {
        normalize_rows(&x.memory()[first * width..], weight.memory(), bias.memory(), eps, out);
    });
    Ok(result)
}

vectorized!(fn normalize_rows(x: &[f32], weight: &[f32], bias: &[f32], eps: f32, out: &mut [f32]) = normalize_rows_with);

#[inline(always)]
fn normalize_rows_with<V: Simd>(
    x: &[f32],
    weight: &[f32],
    bias: &[f32],
    eps: f32,
    out: &mut [f32],
) {
    let width = weight.len();
    let bias = &bias[..width];
    for (out, x) in out.chunks_exact_mut(width).zip(x.chunks_exact(width)) {
        let (mean, scale) = moments::<V>(x, eps);
        for i in steps::<V>(width) {
            ((V::read(&x[i..]) - mean) * scale)
                .mul_add(V::read(&weight[i..]), V::read(&bias[i..]))
                .write(&mut out[i..]);
        }
    }
}

pub fn layer_norm_backward([g, x, weight]: [Tensor; 3], eps: f32) -> Result<Buffers<Tensor>> {
    // Each group of rows has its own sums for the weight and the bias, added up afterwards.
    const ROWS: usize = 32;
    let (g, x, weight) = (g.contiguous()?, x.contiguous()?, weight.contiguous()?);
    let (width, count) = (weight.spec.count(), x.spec.count());
    let groups = (count / width).div_ceil(ROWS);
    let sums = || Tensor::temporary(&[groups, width], &[0, 1]);
    let (dx, weight_sums, bias_sums) = (Tensor::empty(&x.spec)?, sums()?, sums()?);
    let out = [&dx, &weight_sums, &bias_sums].map(|tensor| SyncPtr(tensor.ptr::<f32>()));
    parallel_ranges(groups, 6 * ROWS * width, |groups| {
        for group in groups {
            let start = group * ROWS * width;
            // SAFETY: the three tensors are new, and each group has its own part of each.
            let out = unsafe {
                [
                    out[0].slice(start, (ROWS * width).min(count - start)),
                    out[1].slice(group * width, width),
                    out[2].slice(group * width, width),
                ]
            };
            normalize_backward(
                &g.memory()[start..],
                &x.memory()[start..],
                weight.memory(),
                eps,
                out,
            );
        }
    });
    let total = |sums| reduce(Reduce::Sum, sums, &[0], &weight.spec);
    Ok(Buffers::from_buf([dx, total(weight_sums)?, total(bias_sums)?]))
}

vectorized!(fn normalize_backward(g: &[f32], x: &[f32], weight: &[f32], eps: f32, out: [&mut [f32]; 3]) = normalize_backward_with);

#[inline(always)]
fn normalize_backward_with<V: Simd>(
    g: &[f32],
    x: &[f32],
    weight: &[f32],
    eps: f32,
    [dx, dw, db]: [&mut [f32]; 3],
) {
    let width = weight.len();
    let count = V::splat(width as f32);
    dw.fill(0.0);
    db.fill(0.0);
    for (dx, (g, x)) in
        dx.chunks_exact_mut(width).zip(g.chunks_exact(width).zip(x.chunks_exact(width)))
    {
        let (mean, scale) = moments::<V>(x, eps);
        let shift = sum_over(
            width,
            #[inline(always)]
            |i| V::read(&g[i..]) * V::read(&weight[i..]),
        ) / count;
        let slope = sum_over(
            width,
            #[inline(always)]
            |i| V::read(&g[i..]) * V::read(&weight[i..]) * ((V::read(&x[i..]) - mean) * scale),
        ) / count;
        for i in steps::<V>(width) {
            let (g, normal) = (V::read(&g[i..]), (V::read(&x[i..]) - mean) * scale);
            ((g * V::read(&weight[i..]) - shift - normal * slope) * scale).write(&mut dx[i..]);
            g.mul_add(normal, V::read(&dw[i..])).write(&mut dw[i..]);
            (g + V::read(&db[i..])).write(&mut db[i..]);
        }
    }
}
