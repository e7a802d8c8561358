//! `layer_norm` and `softmax` along an axis that is not innermost in memory, as in instance norm after
//! a convolution. The result keeps that layout.

use tynx_burn::{Dims, Result};

use crate::simd::{Simd, math, steps, vectorized};
use crate::tensor::Tensor;
use crate::threads::{SyncPtr, parallel_ranges, parallel_rows};

/// The rows whose moments are found in one go, while they are in the cache.
const PIECE: usize = 128;

/// The order of axes in memory, if the last two are swapped and there is a vector's worth across.
pub fn order_of(x: &Tensor) -> Option<Dims> {
    let across = x.rank().checked_sub(2)?;
    let order: Dims = (0..across).chain([across + 1, across]).collect();
    (x.shape()[across] >= 16 && x.shape()[across + 1] > 1 && x.is_dense_in(&order)).then_some(order)
}

pub fn layer_norm(
    x: &Tensor,
    order: &[usize],
    [weight, bias]: [&[f32]; 2],
    eps: f32,
) -> Result<Tensor> {
    let (rows, width) = (weight.len(), x.shape()[x.rank() - 2]);
    let (pieces, planes) = (rows.div_ceil(PIECE), x.spec.count() / (rows * width));
    let piece_rows = |piece: usize| PIECE.min(rows - piece * PIECE);
    let mut moments = Tensor::temporary(&[planes * pieces, 2 * width], &[0, 1])?;
    parallel_rows(moments.memory_mut::<f32>(), 2 * width, PIECE, |first, out| {
        for (index, out) in (first..).zip(out.chunks_exact_mut(2 * width)) {
            let start = (index / pieces * rows + index % pieces * PIECE) * width;
            piece_moments(&x.memory()[start..][..piece_rows(index % pieces) * width], out);
        }
    });
    // Each plane's first piece becomes its means and the inverses of its deviations.
    for plane in moments.memory_mut::<f32>().chunks_exact_mut(pieces * 2 * width) {
        let (whole, later) = plane.split_at_mut(2 * width);
        let (means, squares) = whole.split_at_mut(width);
        for (piece, own) in (1..).zip(later.chunks_exact(2 * width)) {
            let seen = (piece * PIECE) as f32;
            let share = piece_rows(piece) as f32 / (seen + piece_rows(piece) as f32);
            for i in 0..width {
                let gap = own[i] - means[i];
                means[i] += gap * share;
                squares[i] += own[width + i] + gap * gap * seen * share;
            }
        }
        squares.iter_mut().for_each(|sum| *sum = 1.0 / (*sum / rows as f32 + eps).sqrt());
    }
    let mut result = Tensor::empty_in(&x.spec, order.iter().copied())?;
    parallel_rows(result.memory_mut::<f32>(), width, 1, |first, out| {
        for (row, out) in (first..).zip(out.chunks_exact_mut(width)) {
            let moments = &moments.memory()[row / rows * pieces * 2 * width..][..2 * width];
            normalize(
                &x.memory()[row * width..],
                moments,
                [weight[row % rows], bias[row % rows]],
                out,
            );
        }
    });
    Ok(result)
}

vectorized!(fn piece_moments(x: &[f32], out: &mut [f32]) = piece_moments_with);

/// Each column's mean, and then its sum of squares about that.
#[inline(always)]
fn piece_moments_with<V: Simd>(x: &[f32], out: &mut [f32]) {
    let (means, squares) = out.split_at_mut(out.len() / 2);
    let width = means.len();
    for i in steps::<V>(width) {
        let (mut sum, mut square) = (V::zero(), V::zero());
        for row in x.chunks_exact(width) {
            sum = sum + V::read(&row[i..]);
        }
        let mean = sum / V::splat((x.len() / width) as f32);
        for row in x.chunks_exact(width) {
            let gap = V::read(&row[i..]) - mean;
            square = gap.mul_add(gap, square);
        }
        mean.write(&mut means[i..]);
        square.write(&mut squares[i..]);
    }
}

vectorized!(fn normalize(x: &[f32], moments: &[f32], affine: [f32; 2], out: &mut [f32]) = normalize_with);

#[inline(always)]
fn normalize_with<V: Simd>(x: &[f32], moments: &[f32], affine: [f32; 2], out: &mut [f32]) {
    let (means, inverses) = moments.split_at(out.len());
    for i in steps::<V>(out.len()) {
        let normal = (V::read(&x[i..]) - V::read(&means[i..])) * V::read(&inverses[i..]);
        normal.mul_add(V::splat(affine[0]), V::splat(affine[1])).write(&mut out[i..]);
    }
}

/// The elements in the axes that come after `axis` in `order`.
fn count_inside(x: &Tensor, order: &[usize], axis: usize) -> usize {
    order.iter().rev().take_while(|&&own| own != axis).map(|&own| x.shape()[own]).product()
}

/// An order of the axes in which lanes can take neighbouring rows, if the rows are too short to fill
/// them. It is the order that `x` has, unless its rows are innermost.
pub fn softmax_order(x: &Tensor, axis: usize) -> Option<Dims> {
    let (size, mut order) = (x.shape()[axis], x.order());
    if count_inside(x, &order, axis) >= 16 {
        return (size <= 128).then_some(order);
    }
    order.sort_by_key(|&own| own != axis);
    (size <= 6 && x.spec.count() >= 64 * size).then_some(order)
}

pub fn softmax(x: Tensor, order: &[usize], axis: usize) -> Result<Tensor> {
    const STRIP: usize = 256;
    let (size, x) = (x.shape()[axis], x.dense_in(order)?);
    let inner = count_inside(&x, order, axis);
    let result = Tensor::empty_in(&x.spec, order.iter().copied())?;
    let (from, to) = (SyncPtr(x.ptr::<f32>()), SyncPtr(result.ptr::<f32>()));
    let (planes, strips) = (x.spec.count() / (size * inner), inner.div_ceil(STRIP));
    parallel_ranges(planes * strips, 4 * size * inner.min(STRIP), |tasks| {
        for (plane, column) in tasks.map(|task| (task / strips, task % strips * STRIP)) {
            let (start, count) =
                ((plane * size * inner + column) as isize, STRIP.min(inner - column));
            // SAFETY: both are dense with these columns in each row, and no other task has them.
            unsafe { softmax_columns(from.at(start), to.at(start), size, inner, count) };
        }
    });
    Ok(result)
}

vectorized!(unsafe fn softmax_columns(
    from: *const f32, to: *mut f32, rows: usize, stride: usize, count: usize,
) = softmax_columns_with);

#[inline(always)]
unsafe fn softmax_columns_with<V: Simd>(
    from: *const f32,
    to: *mut f32,
    rows: usize,
    stride: usize,
    count: usize,
) {
    for column in steps::<V>(count) {
        let (left, places) = (count - column, (0..rows).map(|row| row * stride + column));
        let (mut peak, mut total) = (V::splat(f32::NEG_INFINITY), V::zero());
        // SAFETY: the caller vouches for `count` columns of each row.
        unsafe {
            // A NaN may be missed here; it spoils the sum anyway.
            for at in places.clone() {
                peak = peak.max(V::load_up_to(from.add(at), left));
            }
            for at in places.clone() {
                let weight = math::decay(V::load_up_to(from.add(at), left) - peak);
                weight.store_up_to(to.add(at), left);
                total = total + weight;
            }
            let scale = V::splat(1.0) / total;
            for at in places {
                (V::load_up_to(to.add(at), left) * scale).store_up_to(to.add(at), left);
            }
        }
    }
}
