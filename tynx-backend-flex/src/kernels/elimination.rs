//! `inverse` and `determinant`, by Gaussian elimination with the largest pivot of each column.

use tynx_burn::{Buffers, DType, Result, Settings, Spec, Specs, ensure};

use crate::memory::Scratch;
use crate::primitives::{Primitive, one, operands};
use crate::simd::{Simd, steps, vectorized};
use crate::tensor::Tensor;
use crate::threads::parallel_rows;

#[derive(Debug)]
pub struct Elimination<const INVERTS: bool>;

impl<const INVERTS: bool> Primitive for Elimination<INVERTS> {
    fn parse(_: &dyn Settings) -> Result<Self> {
        Ok(Self)
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let [x] = operands(inputs)?;
        let are_square = matches!(x.shape[..], [.., rows, columns] if rows == columns);
        let fits = are_square && x.count() > 0 && x.dtype == DType::F32;
        ensure!(fits, Value, "expected some square matrices of float32, got {x}");
        Ok([Spec::new(&x.shape[..x.rank() - if INVERTS { 0 } else { 2 }], x.dtype)].into())
    }

    fn flops(&self, inputs: &[&Spec], _: &Spec) -> f64 {
        2.0 * inputs[0].count() as f64 * inputs[0].shape[inputs[0].rank() - 1] as f64
    }

    fn run(&self, mut inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let (x, mut result) = (inputs.swap_remove(0).contiguous()?, Tensor::empty(&outputs[0])?);
        let size = x.shape()[x.rank() - 1];
        let (area, work) = (size * size, size * size * size.max(16));
        let width = if INVERTS { area } else { 1 };
        parallel_rows(result.memory_mut(), width, work / width, |first, out| {
            eliminate(&x.memory()[first * area..], size, INVERTS, out);
        });
        Ok(one(result))
    }
}

vectorized!(fn eliminate(x: &[f32], size: usize, inverts: bool, out: &mut [f32]) = eliminated);

#[inline(always)]
fn eliminated<V: Simd>(x: &[f32], size: usize, inverts: bool, out: &mut [f32]) {
    // To invert, each row goes on with that of the identity, which ends as that of the inverse.
    let pitch = (if inverts { 2 * size } else { size }).next_multiple_of(V::LANES);
    let mut scratch = Scratch::new((size + 1) * pitch);
    let (pivots, rows) = scratch.split_at_mut(pitch);
    let results = out.chunks_exact_mut(if inverts { size * size } else { 1 });
    for (out, matrix) in results.zip(x.chunks_exact(size * size)) {
        let given = matrix.chunks_exact(size);
        for (i, (row, given)) in rows.chunks_exact_mut(pitch).zip(given).enumerate() {
            for j in steps::<V>(pitch) {
                V::read(&given[j.min(size)..]).write(&mut row[j..]);
            }
            if inverts {
                row[size + i] = 1.0;
            }
        }
        let mut determinant = 1.0;
        for column in 0..size {
            // The bits of a magnitude order as it does, with NaN above all.
            let magnitude = |&row: &usize| rows[row * pitch + column].abs().to_bits();
            let best = (column..size).rev().max_by_key(magnitude).unwrap_or(column);
            let (pivot, first) = (rows[best * pitch + column], column / V::LANES * V::LANES);
            determinant *= if best == column { pivot } else { -pivot };
            let divisor = V::splat(if inverts || pivot != 0.0 { pivot } else { 1.0 });
            for j in steps::<V>(pitch - first).map(|j| first + j) {
                let chosen = V::read(&rows[best * pitch + j..]) / divisor;
                V::read(&rows[column * pitch + j..]).write(&mut rows[best * pitch + j..]);
                chosen.write(&mut rows[column * pitch + j..]);
                chosen.write(&mut pivots[j..]);
            }
            let others = rows.chunks_exact_mut(pitch).enumerate();
            for (_, row) in others.filter(|&(i, _)| i > column || (inverts && i < column)) {
                let factor = V::splat(row[column]);
                let pairs = row[first..].chunks_exact_mut(V::LANES);
                for (own, pivots) in pairs.zip(pivots[first..].chunks_exact(V::LANES)) {
                    (V::read(own) - factor * V::read(pivots)).write(own);
                }
            }
        }
        if !inverts {
            out[0] = determinant;
            continue;
        }
        for (out, row) in out.chunks_exact_mut(size).zip(rows.chunks_exact(pitch)) {
            out.copy_from_slice(&row[size..2 * size]);
        }
    }
}
