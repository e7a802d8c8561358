//! Softmax and layer norm, with their gradients.

use std::ops::Range;

use tynx_burn::{Buffers, Reduce, Result, Spec, Unary};

use super::columns;
use super::elementwise::{Function, apply};
use super::reduce::{reduce, with_last};
use crate::simd::{Simd, for_vectors, math, vectorized};
use crate::tensor::Tensor;
use crate::threads::{SyncPtr, parallel_ranges, parallel_rows};

/// The greatest `value` of the vectors over `len` elements, in each lane. A NaN may be missed; it
/// spoils the row's sum anyway.
#[inline(always)]
fn peak_over<V: Simd>(len: usize, mut value: impl FnMut(Range<usize>) -> V) -> V {
    let least = V::splat(f32::NEG_INFINITY);
    let mut peak = least;
    for_vectors::<V>(
        0..len,
        #[inline(always)]
        |at| peak = peak.max(value(at.clone()).first_or(at.len(), least)),
    );
    peak.fold(
        #[inline(always)]
        |a, b| a.max(b),
    )
}

/// Sums `term` of the vectors over `len` elements, into each lane. Blocks keep it accurate.
#[inline(always)]
fn sum_over<V: Simd>(len: usize, mut term: impl FnMut(Range<usize>) -> V) -> V {
    const BLOCK: usize = 512;
    let mut total = V::zero();
    for block in 0..len.div_ceil(BLOCK) {
        let mut sum = V::zero();
        let range = block * BLOCK..len.min((block + 1) * BLOCK);
        for_vectors::<V>(
            range,
            #[inline(always)]
            |at| sum = sum + term(at.clone()).first_or(at.len(), V::zero()),
        );
        total = total + sum;
    }
    total.total()
}

/// Writes the softmax of each row of `width`, `stride` apart. `logits` is given a row's index, a
/// range of its columns, and the row as it was.
#[inline(always)]
pub fn softmax_of<V: Simd>(
    rows: &mut [f32],
    stride: usize,
    width: usize,
    logits: impl Fn(usize, Range<usize>, &[f32]) -> V,
) {
    // Each pass over a short row waits on the last, so a group of rows takes them side by side.
    const GROUP: usize = 8;
    let group_rows = if width <= 1024 { GROUP } else { 1 };
    for (index, group) in rows.chunks_mut(group_rows * stride).enumerate() {
        let mut totals = [V::zero(); GROUP];
        for (i, (row, peak)) in group.chunks_exact_mut(stride).zip(&mut totals).enumerate() {
            let row = &mut row[..width];
            *peak = peak_over(
                width,
                #[inline(always)]
                |at| {
                    let logits = logits(index * group_rows + i, at.clone(), row);
                    logits.write(&mut row[at]);
                    logits
                },
            );
        }
        for (row, total) in group.chunks_exact_mut(stride).zip(&mut totals) {
            let (row, peak) = (&mut row[..width], *total);
            *total = sum_over(
                width,
                #[inline(always)]
                |at| {
                    let weight = math::decay(V::read(&row[at.clone()]) - peak);
                    weight.write(&mut row[at]);
                    weight
                },
            );
        }
        for (row, total) in group.chunks_exact_mut(stride).zip(totals) {
            let (row, scale) = (&mut row[..width], V::splat(1.0) / total);
            for_vectors::<V>(
                0..width,
                #[inline(always)]
                |at| (V::read(&row[at.clone()]) * scale).write(&mut row[at]),
            );
        }
    }
}

/// Turns the gradient of `y = softmax(x)` into `scale` times that of `x`.
#[inline(always)]
pub fn softmax_backward_in_place<V: Simd>(g: &mut [f32], y: &[f32], scale: f32) {
    let y = &y[..g.len()];
    let dot = sum_over(
        g.len(),
        #[inline(always)]
        |at| V::read(&g[at.clone()]) * V::read(&y[at.clone()]),
    );
    for_vectors::<V>(
        0..g.len(),
        #[inline(always)]
        |at| {
            ((V::read(&g[at.clone()]) - dot) * V::read(&y[at.clone()]) * V::splat(scale))
                .write(&mut g[at]);
        },
    );
}

#[derive(Clone, Copy)]
pub enum Softmax {
    Plain,
    Log,
    Backward,
}

/// `inputs` is `x`, or `g` and `y`.
pub fn softmax(kind: Softmax, inputs: Buffers<Tensor>, axis: usize, spec: &Spec) -> Result<Tensor> {
    if let Softmax::Plain = kind
        && let Some(order) = columns::softmax_order(&inputs[0], axis)
    {
        return columns::softmax(inputs[0].clone(), &order, axis);
    }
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
    if let Softmax::Plain = kind {
        return softmax_of(
            out,
            width,
            width,
            #[inline(always)]
            |row, at, _| V::read(&x[row * width..][at]),
        );
    }
    if let Softmax::Log = kind {
        return log_softmax::<V>(x, out, width);
    }
    for (out, (x, y)) in
        out.chunks_exact_mut(width).zip(x.chunks_exact(width).zip(y.chunks_exact(width)))
    {
        out.copy_from_slice(x);
        softmax_backward_in_place::<V>(out, y, 1.0);
    }
}

#[inline(always)]
fn log_softmax<V: Simd>(x: &[f32], out: &mut [f32], width: usize) {
    // Short rows take their logarithms together.
    const GROUP: usize = 32;
    let group = if width <= 128 { GROUP * width } else { width };
    for (out, x) in out.chunks_mut(group).zip(x.chunks(group)) {
        let (mut peaks, mut logs) = ([0.0; GROUP], [0.0; GROUP]);
        for (i, x) in x[..out.len()].chunks_exact(width).enumerate() {
            let peak = peak_over(
                width,
                #[inline(always)]
                |at| V::read(&x[at]),
            );
            // The peaks are counted apart, so that a sum of barely over 1 keeps its small part.
            let mut count = V::zero();
            let rest = sum_over(
                width,
                #[inline(always)]
                |at| {
                    let below = V::read_or(&x[at.clone()], V::splat(f32::NEG_INFINITY)) - peak;
                    count = count + V::select(below.eq(V::zero()), V::splat(1.0), V::zero());
                    V::select(below.eq(V::zero()), V::zero(), math::decay(below))
                },
            );
            (peaks[i], logs[i]) =
                (peak.lanes()[0], (rest + (count.total() - V::splat(1.0))).lanes()[0]);
        }
        let (sums, log1p) = (logs, Function::Unary(Unary::Log1p));
        // SAFETY: both arrays have an element for each row of the group.
        unsafe { apply(log1p, &[sums.as_ptr(); 3], logs.as_mut_ptr(), out.len() / width) };
        for (i, (out, x)) in out.chunks_exact_mut(width).zip(x.chunks_exact(width)).enumerate() {
            let (peak, log) = (V::splat(peaks[i]), V::splat(logs[i]));
            for_vectors::<V>(
                0..width,
                #[inline(always)]
                |at| (V::read(&x[at.clone()]) - peak - log).write(&mut out[at]),
            );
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
        |at| V::read(&row[at.clone()]),
    ) / count;
    let squares = sum_over(
        row.len(),
        #[inline(always)]
        |at| {
            let deviation = V::read(&row[at.clone()]) - mean;
            deviation * deviation
        },
    );
    (mean, V::splat(1.0) / (squares / count + V::splat(eps)).sqrt())
}

pub fn layer_norm([x, weight, bias]: [Tensor; 3], eps: f32) -> Result<Tensor> {
    let (weight, bias) = (weight.contiguous()?, bias.contiguous()?);
    if let Some(order) = columns::order_of(&x) {
        return columns::layer_norm(&x, &order, [weight.memory(), bias.memory()], eps);
    }
    let (x, width) = (x.contiguous()?, weight.spec.count());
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
        for_vectors::<V>(
            0..width,
            #[inline(always)]
            |at| {
                ((V::read(&x[at.clone()]) - mean) * scale)
                    .mul_add(V::read(&weight[at.clone()]), V::read(&bias[at.clone()]))
                    .write(&mut out[at]);
            },
        );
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
    Ok(Buffers::from_iter([dx, total(weight_sums)?, total(bias_sums)?]))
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
            |at| V::read(&g[at.clone()]) * V::read(&weight[at.clone()]),
        ) / count;
        let slope = sum_over(
            width,
            #[inline(always)]
            |at| {
                V::read(&g[at.clone()])
                    * V::read(&weight[at.clone()])
                    * ((V::read(&x[at.clone()]) - mean) * scale)
            },
        ) / count;
        for_vectors::<V>(
            0..width,
            #[inline(always)]
            |at| {
                let (g, normal) =
                    (V::read(&g[at.clone()]), (V::read(&x[at.clone()]) - mean) * scale);
                ((g * V::read(&weight[at.clone()]) - shift - normal * slope) * scale)
                    .write(&mut dx[at.clone()]);
                g.mul_add(normal, V::read(&dw[at.clone()])).write(&mut dw[at.clone()]);
                (g + V::read(&db[at.clone()])).write(&mut db[at]);
            },
        );
    }
}
