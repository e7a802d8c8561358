//! `rotary`: pairs of a head's elements, each turned by its angle.

use tynx_burn::{Buffers, DType, Result, Settings, Spec, Specs, ensure};

use super::{Rows, expect_floats};
use crate::primitives::{Primitive, expect, one, operands};
use crate::simd::{Simd, for_vectors, vectorized};
use crate::tensor::Tensor;
use crate::threads::parallel_rows;

#[derive(Debug)]
pub struct Rotary {
    interleaved: bool,
}

impl Primitive for Rotary {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        Ok(Self { interleaved: settings.flag("interleaved")? })
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let [x, cos, sin] = operands(inputs)?;
        expect_floats(&[x], Some(4))?;
        expect_floats(&[cos], Some(3))?;
        expect("sines", sin, &cos.shape, DType::F32)?;
        let suits = [1, x.shape[0]].contains(&cos.shape[0]) && cos.shape[1] == x.shape[2];
        ensure!(suits && 2 * cos.shape[2] <= x.shape[3], Value, "the angles {cos} do not suit {x}");
        Ok([x.clone()].into())
    }

    fn run(&self, inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let (x, angles) =
            (Rows::new(&inputs[0])?, [Rows::new(&inputs[1])?, Rows::new(&inputs[2])?]);
        let mut result = Tensor::empty(&outputs[0])?;
        parallel_rows(result.memory_mut(), outputs[0].shape[3], 2, |first, out| {
            turn_rows(&x, &angles, self.interleaved, first, out);
        });
        Ok(one(result))
    }
}

vectorized!(fn turn_rows(x: &Rows<3>, angles: &[Rows<2>; 2], interleaved: bool, first: usize, out: &mut [f32]) = turn);

#[inline(always)]
fn turn<V: Simd>(
    x: &Rows<3>,
    angles: &[Rows<2>; 2],
    interleaved: bool,
    first: usize,
    out: &mut [f32],
) {
    let [heads, count, width] = [1, 2, 3].map(|axis| x.0.shape()[axis]);
    for (row, out) in (first..).zip(out.chunks_exact_mut(width)) {
        let (batch, head, position) = (row / count / heads, row / count % heads, row % count);
        let x = x.at([batch, head, position]);
        let (cos, sin) = (angles[0].at([batch, position]), angles[1].at([batch, position]));
        let (out, rest) = out.split_at_mut(2 * cos.len());
        if !rest.is_empty() {
            rest.copy_from_slice(&x[out.len()..]);
        }
        if interleaved {
            let pairs = out.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0);
            for ((out, &[u, w]), (cos, sin)) in pairs.zip(cos.iter().zip(sin)) {
                *out = [u * cos - w * sin, w * cos + u * sin];
            }
            continue;
        }
        let ((low, high), halves) = (out.split_at_mut(cos.len()), x.split_at(cos.len()));
        for_vectors::<V>(
            0..cos.len(),
            #[inline(always)]
            |at| {
                let (u, w) = (V::read(&halves.0[at.clone()]), V::read(&halves.1[at.clone()]));
                let (cos, sin) = (V::read(&cos[at.clone()]), V::read(&sin[at.clone()]));
                (u * cos - w * sin).write(&mut low[at.clone()]);
                (w * cos + u * sin).write(&mut high[at]);
            },
        );
    }
}
