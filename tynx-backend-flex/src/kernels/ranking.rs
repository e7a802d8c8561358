//! `argsort`, `top_k` and `suppress_boxes`. All three order scores as integers.

use smallvec::smallvec;
use tynx_burn::{Buffers, DType, Result, Settings, Spec, Specs, bail, ensure};

use super::numbers::{self, Number, by_number};
use super::reduce::with_last;
use crate::primitives::Primitive;
use crate::simd::{Simd, lane_bits, steps, vectorized};
use crate::tensor::Tensor;
use crate::threads::parallel_rows;

/// The candidates that are gathered beyond twice as many as are wanted, before any are dropped.
const SLACK: usize = 16;

/// Rises with the value, or falls if `descending`. NaN is the greatest, and the zeros are equal.
#[inline(always)]
fn rank(value: f32, descending: bool) -> u32 {
    let bits = (value + 0.0).to_bits();
    let rising =
        if value.is_nan() { u32::MAX } else { bits ^ ((bits as i32 >> 31) as u32 | 1 << 31) };
    if descending { !rising } else { rising }
}

/// Sorts as its rank, and then by its position, which is the low half.
#[inline(always)]
fn key(rank: u32, position: usize) -> u64 {
    u64::from(rank) << 32 | position as u64
}

vectorized!(fn first_keys(row: &[f32], k: usize, descending: bool, keys: &mut Vec<u64>) = first_keys_with);

/// Leaves in `keys` the first `k` of the row, in order.
#[inline(always)]
fn first_keys_with<V: Simd>(row: &[f32], k: usize, descending: bool, keys: &mut Vec<u64>) {
    keys.clear();
    let trim = |keys: &mut Vec<u64>| {
        let worst = *keys.select_nth_unstable(k - 1).1;
        keys.truncate(k);
        worst
    };
    let room = 2 * k + SLACK;
    let (head, rest) = row.split_at(row.len().min(room));
    keys.extend(head.iter().enumerate().map(|(i, &value)| key(rank(value, descending), i)));
    let mut worst = trim(keys);
    let mut bar = V::splat(row[worst as u32 as usize]);
    for start in steps::<V>(rest.len()) {
        // This lets NaN through whichever way the order goes, so the keys decide.
        let values = V::read(&rest[start..]);
        let failing = V::bits(if descending { values.le(bar) } else { bar.le(values) });
        let passing = !failing & lane_bits::<V>(rest.len() - start);
        if passing == 0 {
            continue;
        }
        let found = ones(passing).map(|i| key(rank(rest[start + i], descending), room + start + i));
        keys.extend(found.filter(|&key| key < worst));
        if keys.len() >= room {
            worst = trim(keys);
            bar = V::splat(row[worst as u32 as usize]);
        }
    }
    if keys.len() > k {
        trim(keys);
    }
    keys.sort_unstable();
}

/// The positions of the first `k` in each row of `size`, from the element `start` of `x` on.
fn first_numbers<T: Number>(
    x: &Tensor,
    start: usize,
    [size, k]: [usize; 2],
    descending: bool,
    out: &mut [i64],
) {
    let (mut keys, flip) = (Vec::new(), if descending { u64::MAX } else { 0 });
    for (out, row) in out.chunks_exact_mut(k).zip(x.memory::<T>()[start..].chunks_exact(size)) {
        keys.clear();
        let mut worst = u64::MAX;
        for (value, position) in row.iter().zip(0..) {
            // One that only ties with the worst comes after it.
            let rank = value.rank() ^ flip;
            if rank < worst || keys.len() < k {
                keys.push((rank, position));
                if keys.len() >= 2 * k + SLACK {
                    worst = keys.select_nth_unstable(k - 1).1.0;
                    keys.truncate(k);
                }
            }
        }
        keys.sort_unstable();
        out.iter_mut().zip(&keys).for_each(|(out, key)| *out = key.1);
    }
}

/// The positions of the bits that are set.
#[inline(always)]
fn ones(mut bits: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        position
    })
}

pub fn fits(x: &Spec, axis: usize) -> bool {
    (x.dtype == DType::F32 || numbers::takes(x.dtype))
        && axis < x.rank()
        && x.shape[axis] <= u32::MAX as usize
}

/// The positions of the first elements in order along `axis`, as many as `spec` has there.
pub fn first_positions(x: Tensor, axis: usize, descending: bool, spec: &Spec) -> Result<Tensor> {
    let order = with_last(x.rank(), axis);
    let (size, k, x) = (x.shape()[axis], spec.shape[axis], x.dense_in(&order)?);
    let mut result = Tensor::empty_in(spec, order.iter().copied())?;
    parallel_rows(result.memory_mut::<i64>(), k, size / k + 64, |first, out| {
        if x.dtype() != DType::F32 {
            return by_number!(
                x.dtype(),
                first_numbers(&x, first * size, [size, k], descending, out)
            );
        }
        let mut keys = Vec::new();
        for (out, row) in out.chunks_exact_mut(k).zip(x.memory()[first * size..].chunks_exact(size))
        {
            first_keys(row, k, descending, &mut keys);
            out.iter_mut().zip(&keys).for_each(|(out, &key)| *out = i64::from(key as u32));
        }
    });
    Ok(result)
}

#[derive(Debug)]
pub struct TopK {
    k: usize,
    axis: usize,
    descending: bool,
}

impl Primitive for TopK {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        let descending = settings.flag("descending")?;
        Ok(Self { k: settings.size("k")?, axis: settings.size("axis")?, descending })
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let &[x] = inputs else { bail!(Value, "expected 1 operand, got {}", inputs.len()) };
        let has_k =
            fits(x, self.axis) && x.count() > 0 && (1..=x.shape[self.axis]).contains(&self.k);
        ensure!(
            has_k,
            Value,
            "expected {} or more numbers along axis {}, got {x}",
            self.k,
            self.axis
        );
        let mut spec = Spec::new(&x.shape, DType::I64);
        spec.shape[self.axis] = self.k;
        Ok(smallvec![spec])
    }

    fn run(&self, mut inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        Ok(smallvec![first_positions(
            inputs.swap_remove(0),
            self.axis,
            self.descending,
            &outputs[0]
        )?])
    }
}

#[derive(Clone, Copy, Debug)]
pub struct SuppressBoxes {
    limit: usize,
    overlap: f32,
    floor: f32,
}

/// The boxes kept so far, one vector for each coordinate and one for the areas.
type Chosen = [Vec<f32>; 5];

vectorized!(fn suppress(settings: SuppressBoxes, boxes: &[[f32; 4]], scores: &[f32], keys: &mut Vec<u64>, chosen: &mut Chosen, out: &mut [i64]) = suppress_with);

#[inline(always)]
fn suppress_with<V: Simd>(
    settings: SuppressBoxes,
    boxes: &[[f32; 4]],
    scores: &[f32],
    keys: &mut Vec<u64>,
    chosen: &mut Chosen,
    out: &mut [i64],
) {
    keys.clear();
    chosen.iter_mut().for_each(Vec::clear);
    out.fill(-1);
    for start in steps::<V>(scores.len()) {
        let passing = V::bits(V::splat(settings.floor).lt(V::read(&scores[start..])));
        for i in ones(passing & lane_bits::<V>(scores.len() - start)) {
            keys.push(key(rank(scores[start + i], true), start + i));
        }
    }
    // The limit is often reached early, so only so many are put in order at a time.
    let (mut rest, mut batch) = (&mut keys[..], 2 * out.len() + SLACK);
    while !rest.is_empty() {
        if batch < rest.len() {
            rest.select_nth_unstable(batch);
        }
        let (best, later) = rest.split_at_mut(batch.min(rest.len()));
        best.sort_unstable();
        for &key in &*best {
            let [a, b, c, d] = boxes[key as u32 as usize];
            let new = [a.min(c), b.min(d), a.max(c), b.max(d), ((c - a) * (d - b)).abs()];
            if !overlaps::<V>(chosen, new, settings.overlap) {
                out[chosen[0].len()] = i64::from(key as u32);
                chosen.iter_mut().zip(new).for_each(|(column, value)| column.push(value));
                if chosen[0].len() == out.len() {
                    return;
                }
            }
        }
        (rest, batch) = (later, 4 * batch);
    }
}

#[inline(always)]
fn overlaps<V: Simd>(chosen: &Chosen, new: [f32; 5], limit: f32) -> bool {
    let (count, mut found) = (chosen[0].len(), V::zero());
    for start in (0..count).step_by(V::LANES) {
        macro_rules! pair {
            ($index:literal, $combine:ident) => {
                V::read(&chosen[$index][start..]).$combine(V::splat(new[$index]))
            };
        }
        let shared = V::zero().max(pair!(2, min) - pair!(0, max))
            * V::zero().max(pair!(3, min) - pair!(1, max));
        let ratio = shared / (V::read(&chosen[4][start..]) + V::splat(new[4]) - shared);
        let hit = V::select(V::splat(limit).lt(ratio), V::splat(1.0), V::zero());
        found = found + hit.first_or(count - start, V::zero());
    }
    found.total().lanes()[0] > 0.0
}

impl Primitive for SuppressBoxes {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        let (overlap, floor) = (settings.float("overlap")? as f32, settings.float("floor")? as f32);
        Ok(Self { limit: settings.size("limit")?, overlap, floor })
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let &[boxes, scores] = inputs else {
            bail!(Value, "expected 2 operands, got {}", inputs.len())
        };
        let matches = scores.rank() == 3
            && fits(scores, 2)
            && *boxes == Spec::new(&[scores.shape[0], scores.shape[2], 4], DType::F32);
        let has_work = scores.count() > 0 && self.limit > 0;
        ensure!(
            matches && has_work,
            Value,
            "expected boxes and their scores, got {boxes} and {scores}"
        );
        Ok(smallvec![Spec::new(&[scores.shape[0], scores.shape[1], self.limit], DType::I64)])
    }

    fn flops(&self, inputs: &[&Spec], _output: &Spec) -> f64 {
        4.0 * inputs[1].count() as f64
    }

    fn run(&self, inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let (boxes, scores) = (inputs[0].clone().contiguous()?, inputs[1].clone().contiguous()?);
        let (classes, count) = (scores.shape()[1], scores.shape()[2]);
        let mut result = Tensor::empty(&outputs[0])?;
        parallel_rows(
            result.memory_mut::<i64>(),
            self.limit,
            count / self.limit + 16,
            |first, out| {
                let (mut keys, mut chosen) = Default::default();
                for (row, out) in (first..).zip(out.chunks_exact_mut(self.limit)) {
                    let boxes = &boxes.memory().as_chunks().0[row / classes * count..][..count];
                    let scores = &scores.memory()[row * count..][..count];
                    suppress(*self, boxes, scores, &mut keys, &mut chosen, out);
                }
            },
        );
        Ok(smallvec![result])
    }
}
