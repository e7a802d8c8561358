//! `rms_norm`, and the gradient of its input.

use tynx_burn::{Buffers, DType, Result, Settings, Spec, Specs, ensure};

use super::expect_floats;
use crate::primitives::{Primitive, expect, one};
use crate::simd::{Simd, for_vectors, vectorized};
use crate::tensor::Tensor;
use crate::threads::parallel_rows;

/// With `BACKWARD`, a gradient comes before the input and the weight.
#[derive(Debug)]
pub struct RmsNorm<const BACKWARD: bool> {
    eps: f32,
}

impl<const BACKWARD: bool> Primitive for RmsNorm<BACKWARD> {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        Ok(Self { eps: settings.float("eps")? as f32 })
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let count = 2 + usize::from(BACKWARD);
        ensure!(inputs.len() == count, Value, "expected {count} operands, got {}", inputs.len());
        expect_floats(inputs, None)?;
        let x = inputs[count - 2];
        expect("a gradient", inputs[0], &x.shape, DType::F32)?;
        expect("a weight", inputs[count - 1], &x.shape[x.rank() - 1..], DType::F32)?;
        Ok([x.clone()].into())
    }

    fn run(&self, inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let inputs = inputs.into_iter().map(Tensor::contiguous).collect::<Result<Buffers<_>>>()?;
        let [x, weight] = [2, 1].map(|back| inputs[inputs.len() - back].memory::<f32>());
        let mut result = Tensor::empty(&outputs[0])?;
        parallel_rows(result.memory_mut(), weight.len(), 2, |row, out| {
            let g = BACKWARD.then(|| &inputs[0].memory()[row * weight.len()..]);
            normalise(g, &x[row * weight.len()..], weight, self.eps, out);
        });
        Ok(one(result))
    }
}

vectorized!(fn normalise(g: Option<&[f32]>, x: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) = rows);

#[inline(always)]
fn rows<V: Simd>(g: Option<&[f32]>, x: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    let (width, share) = (weight.len(), V::splat(1.0 / weight.len() as f32));
    for (row, (x, out)) in x.chunks_exact(width).zip(out.chunks_exact_mut(width)).enumerate() {
        let (g, mut squares, mut along) =
            (g.map(|g| &g[row * width..][..width]), V::zero(), V::zero());
        for_vectors::<V>(
            0..width,
            #[inline(always)]
            |at| {
                let x = V::read(&x[at.clone()]);
                squares = x.mul_add(x, squares);
                if let Some(g) = g {
                    along = (V::read(&g[at.clone()]) * V::read(&weight[at])).mul_add(x, along);
                }
            },
        );
        let factor = V::splat(1.0) / squares.total().mul_add(share, V::splat(eps)).sqrt();
        let along = along.total() * share * factor * factor;
        for_vectors::<V>(
            0..width,
            #[inline(always)]
            |at| {
                let (x, weight) = (V::read(&x[at.clone()]), V::read(&weight[at.clone()]));
                match g {
                    Some(g) => (V::read(&g[at.clone()]) * weight - x * along) * factor,
                    None => x * factor * weight,
                }
                .write(&mut out[at]);
            },
        );
    }
}
