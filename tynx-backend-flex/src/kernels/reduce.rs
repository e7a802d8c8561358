//! Float32 reductions.
//!
//! Long axes are reduced in fixed chunks, and then the chunks' results in turn. That keeps sums
//! accurate, and the same for any number of threads.

use tynx_burn::{Dims, Reduce, Result, Spec};

use crate::simd::{MAX_LANES, Simd, lane_bits, steps, vectorized};
use crate::tensor::Tensor;
use crate::threads::parallel_rows;

/// The chunk along an axis that is contiguous, and along one that is not.
const RUN_CHUNK: usize = 2048;
const ROW_CHUNK: usize = 64;
/// Longer rows are read in the order of their memory, which hardware fetches best.
const NARROW: usize = 256;
/// A shorter row would leave most of a vector empty.
const SHORT: usize = 6;

pub fn reduce(kind: Reduce, x: Tensor, axes: &[usize], spec: &Spec) -> Result<Tensor> {
    let order = x.order();
    let mut x = x.dense_in(&order)?;
    // Each pass takes the innermost group of reduced axes that lie side by side in memory.
    let pending = |x: &Tensor, axis: &usize| axes.contains(axis) && x.shape()[*axis] > 1;
    while let Some(last) = order.iter().rposition(|axis| pending(&x, axis)) {
        let kept =
            order[..last].iter().rposition(|axis| !axes.contains(axis) && x.shape()[*axis] > 1);
        let group = &order[kept.map_or(0, |kept| kept + 1)..=last];
        let count = |axes: &[usize]| axes.iter().map(|&axis| x.shape()[axis]).product::<usize>();
        let (size, inner) = (count(group), count(&order[last + 1..]));
        let chunk = if inner == 1 { RUN_CHUNK } else { ROW_CHUNK };
        let chunks = size.div_ceil(chunk);

        let mut partial = x.spec.clone();
        group.iter().for_each(|&axis| partial.shape[axis] = 1);
        partial.shape[order[last]] = chunks;
        let mut result = Tensor::empty_in(&partial, order.iter().copied())?;
        let pass = Pass { kind, source: x.memory(), size, inner, chunk, chunks };
        parallel_rows(result.memory_mut(), 1, size.min(chunk), |first, out| {
            reduce_chunks(&pass, first, out)
        });
        x = result;
    }
    x.reshape(&spec.shape)
}

/// Reduces `[outer, size, inner]` to `[outer, chunks, inner]`.
struct Pass<'a> {
    kind: Reduce,
    source: &'a [f32],
    size: usize,
    inner: usize,
    chunk: usize,
    chunks: usize,
}

vectorized!(fn reduce_chunks(pass: &Pass, first: usize, out: &mut [f32]) = reduce_chunks_with);

#[inline(always)]
fn reduce_chunks_with<V: Simd>(pass: &Pass, first: usize, out: &mut [f32]) {
    match pass.kind {
        Reduce::Sum => fold_chunks::<V>(
            pass,
            first,
            out,
            0.0,
            #[inline(always)]
            |a, b| a + b,
        ),
        Reduce::Prod => fold_chunks::<V>(
            pass,
            first,
            out,
            1.0,
            #[inline(always)]
            |a, b| a * b,
        ),
        Reduce::Max => fold_chunks::<V>(
            pass,
            first,
            out,
            f32::NEG_INFINITY,
            #[inline(always)]
            |a, b| a.maximum(b),
        ),
        Reduce::Min => fold_chunks::<V>(
            pass,
            first,
            out,
            f32::INFINITY,
            #[inline(always)]
            |a, b| a.minimum(b),
        ),
    }
}

#[inline(always)]
fn fold_chunks<V: Simd>(
    pass: &Pass,
    first: usize,
    mut out: &mut [f32],
    identity: f32,
    combine: impl Fn(V, V) -> V + Copy,
) {
    let &Pass { source, size, inner, chunk, chunks, .. } = pass;
    let identity = V::splat(identity);
    if inner == 1 && size < V::LANES.min(SHORT) {
        // Each lane takes a row.
        let rows = source[first * size..].chunks(V::LANES * size);
        for (out, rows) in out.chunks_mut(V::LANES).zip(rows) {
            let mut sum = identity;
            for column in 0..size {
                let mut lanes = [0.0; MAX_LANES];
                let values = rows[column..].iter().step_by(size);
                lanes.iter_mut().zip(values).for_each(|(lane, &value)| *lane = value);
                sum = combine(sum, V::read(&lanes));
            }
            sum.write(out);
        }
        return;
    }
    let (mut plane, mut part, mut column) =
        (first / inner / chunks, first / inner % chunks, first % inner);
    while !out.is_empty() {
        let rows = &source[(plane * size + part * chunk) * inner..]
            [..chunk.min(size - part * chunk) * inner];
        let (now, later) = out.split_at_mut((inner - column).min(out.len()));
        if inner == 1 {
            let mut sums = [identity; 4];
            let mut wide = rows.chunks_exact(4 * V::LANES);
            for four in &mut wide {
                for (i, sum) in sums.iter_mut().enumerate() {
                    *sum = combine(*sum, V::read(&four[i * V::LANES..]));
                }
            }
            let mut sum = combine(combine(sums[0], sums[1]), combine(sums[2], sums[3]));
            for rest in wide.remainder().chunks(V::LANES) {
                sum = combine(sum, V::read_or(rest, identity));
            }
            now[0] = sum.fold(combine).lanes()[0];
        } else if inner > NARROW {
            now.copy_from_slice(&rows[column..][..now.len()]);
            for row in rows.chunks_exact(inner).skip(1) {
                let row = &row[column..][..now.len()];
                for i in steps::<V>(now.len()) {
                    combine(V::read(&now[i..]), V::read(&row[i..])).write(&mut now[i..]);
                }
            }
        } else {
            // Four vectors of columns stay in registers, and their sums don't wait on each other.
            let (wide, narrow) = now.split_at_mut(now.len() - now.len() % (4 * V::LANES));
            for (index, out) in wide.chunks_exact_mut(4 * V::LANES).enumerate() {
                let rows = &rows[column + index * 4 * V::LANES..];
                fold_columns::<V, 4>(rows, inner, out, combine);
            }
            for (index, out) in narrow.chunks_mut(V::LANES).enumerate() {
                let rows = &rows[column + wide.len() + index * V::LANES..];
                fold_columns::<V, 1>(rows, inner, out, combine);
            }
        }
        (plane, part) = if part + 1 == chunks { (plane + 1, 0) } else { (plane, part + 1) };
        (out, column) = (later, 0);
    }
}

/// Combines the first `out.len()` columns, in `N` vectors, of rows that are `stride` apart.
#[inline(always)]
fn fold_columns<V: Simd, const N: usize>(
    rows: &[f32],
    stride: usize,
    out: &mut [f32],
    combine: impl Fn(V, V) -> V,
) {
    let (mut sums, width) = ([V::zero(); N], if N > 1 { N * V::LANES } else { out.len() });
    for (i, sum) in sums.iter_mut().enumerate() {
        *sum = V::read(&rows[i * V::LANES..width]);
    }
    for row in rows.chunks(stride).skip(1) {
        for (i, sum) in sums.iter_mut().enumerate() {
            *sum = combine(*sum, V::read(&row[i * V::LANES..width]));
        }
    }
    for (i, sum) in sums.into_iter().enumerate() {
        sum.write(&mut out[i * V::LANES..]);
    }
}

/// The order of axes in which `axis` is innermost.
pub fn with_last(rank: usize, axis: usize) -> Dims {
    (0..rank).filter(|&other| other != axis).chain([axis]).collect()
}

/// `argmax`, or `argmin` if `sign` is -1.
pub fn first_extreme(x: Tensor, axis: usize, sign: f32, spec: &Spec) -> Result<Tensor> {
    let (size, order) = (x.shape()[axis], with_last(x.rank(), axis));
    let x = x.dense_in(&order)?;
    let mut result = Tensor::empty(spec)?;
    parallel_rows(result.memory_mut::<i64>(), 1, size + 16, |first, out| {
        first_peaks(&x.memory()[first * size..], size, sign, out);
    });
    Ok(result)
}

vectorized!(fn first_peaks(rows: &[f32], size: usize, sign: f32, out: &mut [i64]) = first_peaks_with);

#[inline(always)]
fn first_peaks_with<V: Simd>(rows: &[f32], size: usize, sign: f32, out: &mut [i64]) {
    let (lowest, sign) = (V::splat(f32::NEG_INFINITY), V::splat(sign));
    for (position, row) in out.iter_mut().zip(rows.chunks_exact(size)) {
        // A NaN is set aside, and so keeps out of the chain of maxima.
        let (mut peak, mut ordered) = (lowest, lane_bits::<V>(V::LANES));
        for i in steps::<V>(size) {
            let values = (V::read(&row[i..]) * sign).first_or(size - i, lowest);
            (peak, ordered) = (values.max(peak), ordered & V::bits(values.eq(values)));
        }
        if ordered != lane_bits::<V>(V::LANES) {
            *position = row.iter().take_while(|value| !value.is_nan()).count() as i64;
            continue;
        }
        let peak = sign
            * peak.fold(
                #[inline(always)]
                |a, b| a.max(b),
            );
        for i in steps::<V>(size) {
            let hits = V::bits(V::read(&row[i..]).eq(peak));
            if hits != 0 {
                *position = i as i64 + i64::from(hits.trailing_zeros());
                break;
            }
        }
    }
}
