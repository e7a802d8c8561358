//! Writing at positions that a tensor gives.

use tynx_burn::{Combine, DType, Dims, Result};

use super::copy::by_size;
use super::movement::{checked_indices, gather};
use super::numbers::Number;
use crate::memory::Element;
use crate::tensor::Tensor;
use crate::threads::{SyncPtr, parallel_ranges, parallel_rows};

/// `x` in contiguous memory that may be written, and its sizes along `axis` and after it.
fn target(x: Tensor, axis: usize) -> Result<(Tensor, usize, usize)> {
    let (size, inner) = (x.shape()[axis], x.shape()[axis + 1..].iter().product());
    let order: Dims = (0..x.rank()).collect();
    Ok((x.into_writable(&order)?, size, inner))
}

pub fn takes(combine: Combine, dtype: DType) -> bool {
    combine == Combine::Set || matches!(dtype, DType::F32 | DType::F64 | DType::I32 | DType::I64)
}

pub fn scatter(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: usize,
    combine: Combine,
) -> Result<Tensor> {
    // Where the last axes only repeat the indices, each one stands for a run of elements.
    let repeats = |&own: &usize| matches!(indices.dim(own), (1, _) | (_, 0));
    let repeated = (axis + 1..x.rank()).rev().take_while(repeats);
    let distinct = repeated.fold(indices.clone(), |indices, own| indices.narrow(own, 0, 1, 1));
    let (distinct, updates) = (checked_indices(distinct, x.shape()[axis])?, updates.contiguous()?);
    // A cache is shared with its earlier values, so writing to it would take a copy of it all.
    let is_slight = updates.spec.count() <= x.spec.count() / 4;
    if combine == Combine::Set && is_slight && !x.is_exclusive(1) {
        let holds = |lines: usize| -> Result<bool> {
            let [indices, updates] =
                [&indices, &updates].map(|x| x.clone().narrow(axis, 0, lines, 1));
            let present = gather(&x, indices, axis, &updates.spec)?;
            Ok(present.memory::<u8>() == updates.contiguous()?.memory::<u8>())
        };
        if holds(1)? && holds(updates.shape()[axis])? {
            return Ok(x);
        }
    }
    let (mut result, size, inner) = target(x, axis)?;
    let writes = Writes { indices: &distinct, updates: &updates, axis, size, inner };
    macro_rules! numbers {
        ($add:expr, $mul:expr, $max:expr, $min:expr) => {
            match combine {
                Combine::Add => writes.combine(&mut result, $add),
                Combine::Mul => writes.combine(&mut result, $mul),
                Combine::Max => writes.combine(&mut result, $max),
                _ => writes.combine(&mut result, $min),
            }
        };
    }
    match updates.dtype() {
        dtype if combine == Combine::Set => by_size!(dtype, set(&writes, &mut result)),
        DType::I32 => numbers!(i32::wrapping_add, i32::wrapping_mul, i32::max, i32::min),
        DType::I64 => numbers!(i64::wrapping_add, i64::wrapping_mul, i64::max, i64::min),
        DType::F64 => numbers!(f64::plus, f64::times, f64::greater, f64::lesser),
        _ => numbers!(
            |a: f32, b| a + b,
            |a: f32, b| a * b,
            |a: f32, b| if a >= b || a.is_nan() { a } else { b },
            |a: f32, b| if a <= b || a.is_nan() { a } else { b }
        ),
    }
    Ok(result)
}

/// Contiguous operands for a target of `[planes, size, inner]`, whose indices have been checked.
struct Writes<'a> {
    indices: &'a Tensor,
    updates: &'a Tensor,
    axis: usize,
    size: usize,
    inner: usize,
}

fn set<T: Element>(writes: &Writes, result: &mut Tensor) {
    writes.combine(result, |_, update: T| update);
}

impl Writes<'_> {
    fn combine<T: Element>(&self, result: &mut Tensor, combine: impl Fn(T, T) -> T + Sync) {
        let &Self { size, inner, .. } = self;
        let run = self.updates.spec.count() / self.indices.spec.count();
        let (lines, columns) = (self.indices.shape()[self.axis], inner / run);
        let cost = 1 + (1 + 3 / run) * lines / size;
        parallel_rows(result.memory_mut::<T>(), size * inner, cost, |first, planes| {
            let indices = &self.indices.memory::<i64>()[first * lines * columns..];
            if inner == 1 {
                let updates = self.updates.memory()[first * lines..].chunks_exact(lines);
                let writes = indices.chunks_exact(lines).zip(updates);
                for (out, (indices, updates)) in planes.chunks_exact_mut(size).zip(writes) {
                    for (&index, &update) in indices.iter().zip(updates) {
                        out[index as usize] = combine(out[index as usize], update);
                    }
                }
                return;
            }
            let mut writes = indices
                .iter()
                .zip(self.updates.memory()[first * lines * inner..].chunks_exact(run));
            for out in planes.chunks_exact_mut(size * inner) {
                let mut column = 0;
                for (&index, updates) in writes.by_ref().take(lines * columns) {
                    let start = index as usize * inner + column;
                    if let &[update] = updates {
                        out[start] = combine(out[start], update);
                    } else {
                        let pairs = out[start..start + run].iter_mut().zip(updates);
                        pairs.for_each(|(slot, &update)| *slot = combine(*slot, update));
                    }
                    column = if column + run == inner { 0 } else { column + run };
                }
            }
        });
    }
}

/// Float32 only. Tasks own columns, so each sum is made in the order of the indices.
pub fn index_add(x: Tensor, indices: Tensor, updates: Tensor, axis: usize) -> Result<Tensor> {
    const COLUMNS: usize = 128;
    let (indices, updates) = (checked_indices(indices, x.shape()[axis])?, updates.contiguous()?);
    let (mut result, size, inner) = target(x, axis)?;
    let (indices, updates) = (indices.memory::<i64>(), updates.memory::<f32>());
    if inner == 1 {
        parallel_rows(
            result.memory_mut::<f32>(),
            size,
            1 + 2 * indices.len() / size,
            |first, out| {
                let lines = updates[first * indices.len()..].chunks_exact(indices.len());
                for (sums, line) in out.chunks_exact_mut(size).zip(lines) {
                    indices
                        .iter()
                        .zip(line)
                        .for_each(|(&index, update)| sums[index as usize] += update);
                }
            },
        );
        return Ok(result);
    }
    let (planes, strips) = (result.spec.count() / (size * inner), inner.div_ceil(COLUMNS));
    let out = SyncPtr(result.memory_mut::<f32>().as_mut_ptr());
    parallel_ranges(planes * strips, indices.len() * inner.min(COLUMNS), |tasks| {
        for (plane, column) in tasks.map(|task| (task / strips, task % strips * COLUMNS)) {
            for (i, &index) in indices.iter().enumerate() {
                // SAFETY: the index was checked, and no other task has these columns of this plane.
                let sums = unsafe {
                    out.slice(
                        (plane * size + index as usize) * inner + column,
                        COLUMNS.min(inner - column),
                    )
                };
                let update = &updates[(plane * indices.len() + i) * inner + column..];
                sums.iter_mut().zip(update).for_each(|(sum, update)| *sum += update);
            }
        }
    });
    Ok(result)
}
