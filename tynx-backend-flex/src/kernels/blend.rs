//! Weighted sums of slices that are taken from one tensor, as resizing and sampling make them.

use tynx_burn::{Result, Spec};

use super::movement::{checked_indices, laid_out_to_take};
use crate::simd::{Simd, for_vectors, vectorized};
use crate::tensor::Tensor;
use crate::threads::parallel_rows;

/// The operands are a float32 tensor, and then each term's indices and weights. Weights broadcast to
/// the result, and vary only along the axes of the indices.
pub fn blend(inputs: &[Tensor], axis: usize, spec: &Spec) -> Result<Tensor> {
    let (x, places) = (&inputs[0], &inputs[1].spec);
    let others = || (0..axis).chain(axis + places.rank()..spec.rank());
    let laid_out = |term: &[Tensor]| {
        let weights = term[1].clone().expand(&spec.shape);
        let weights = others().fold(weights, |weights, own| weights.narrow(own, 0, 1, 1));
        Ok((checked_indices(term[0].clone(), x.shape()[axis])?, weights.contiguous()?))
    };
    let terms = inputs[1..].chunks_exact(2).map(laid_out).collect::<Result<Vec<_>>>()?;
    let terms: Vec<Term> =
        terms.iter().map(|(at, weights)| (at.memory(), weights.memory())).collect();

    let (x, axis, mut result) = laid_out_to_take(x, places, axis, spec)?;
    let (x, count) = (x.contiguous()?, places.count());
    let width: usize = x.shape()[axis + 1..].iter().product();
    let planes = x.memory::<f32>().chunks_exact(x.shape()[axis] * width);
    parallel_rows(result.memory_mut::<f32>(), width, terms.len(), |first, mut rows| {
        let mut position = first % count;
        for plane in planes.clone().skip(first / count) {
            let (now, later) = rows.split_at_mut(rows.len().min((count - position) * width));
            blend_rows(plane, width, &terms, position, now);
            (rows, position) = (later, 0);
            if rows.is_empty() {
                break;
            }
        }
    });
    Ok(result)
}

/// An index and a weight for each row of the result.
type Term<'a> = (&'a [i64], &'a [f32]);

vectorized!(fn blend_rows(plane: &[f32], width: usize, terms: &[Term], first: usize, out: &mut [f32]) = blend_rows_with);

#[inline(always)]
fn blend_rows_with<V: Simd>(
    plane: &[f32],
    width: usize,
    terms: &[Term],
    first: usize,
    out: &mut [f32],
) {
    // Adding to -0 changes nothing, not even the sign of a zero.
    if width == 1 {
        out.fill(-0.0);
        for (indices, weights) in terms {
            let pairs = indices[first..].iter().zip(&weights[first..]);
            for (sum, (&index, weight)) in out.iter_mut().zip(pairs) {
                *sum += plane[index as usize] * weight;
            }
        }
        return;
    }
    let mut sources = Vec::with_capacity(terms.len());
    for (row, out) in (first..).zip(out.chunks_exact_mut(width)) {
        let source = |(indices, weights): &Term| {
            (&plane[indices[row] as usize * width..][..width], weights[row])
        };
        sources.clear();
        sources.extend(terms.iter().map(source));
        for_vectors::<V>(
            0..width,
            #[inline(always)]
            |lanes| {
                let mut sum = V::splat(-0.0);
                for &(source, weight) in &sources {
                    sum = sum + V::read(&source[lanes.clone()]) * V::splat(weight);
                }
                sum.write(&mut out[lanes]);
            },
        );
    }
}
