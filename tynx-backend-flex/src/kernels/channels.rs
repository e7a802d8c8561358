//! `channel_products`: the sums that batch norm needs for its variance and its gradient.

use tynx_burn::{Buffers, DType, Result, Settings, Spec, Specs, ensure};

use crate::primitives::{Primitive, expect, one, operands};
use crate::simd::{Simd, steps, vectorized};
use crate::tensor::Tensor;
use crate::threads::parallel_rows;

/// About the elements whose sums one task finds. It is fixed, so that sums keep their order.
const PIECE: usize = 4096;

#[derive(Debug)]
pub struct ChannelProducts;

impl Primitive for ChannelProducts {
    fn parse(_: &dyn Settings) -> Result<Self> {
        Ok(Self)
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let [a, b, a_centre, b_centre] = operands(inputs)?;
        ensure!(a.rank() >= 2 && a.count() > 0, Value, "expected some channels, got {a}");
        for (factor, centre) in [(a, a_centre), (b, b_centre)] {
            expect("a factor", factor, &a.shape, DType::F32)?;
            expect("a centre", centre, &a.shape[1..2], DType::F32)?;
        }
        Ok([a_centre.clone()].into())
    }

    fn run(&self, inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let (order, channels) = (inputs[1].order(), outputs[0].count());
        let [a, b] = [0, 1].map(|index| inputs[index].clone().dense_in(&order));
        let [a_centre, b_centre] = [2, 3].map(|index| inputs[index].clone().contiguous());
        let (factors, centres) = ([a?, b?], [a_centre?, b_centre?]);
        let inside = order.iter().rev().take_while(|&&axis| axis != 1);
        let run: usize = inside.map(|&axis| factors[0].shape()[axis]).product();
        let (factors, centres) =
            (factors.each_ref().map(Tensor::memory::<f32>), centres.each_ref().map(Tensor::memory));
        let piece = PIECE.max(16 * channels).next_multiple_of(channels * run);
        let mut sums = Tensor::temporary(&[factors[0].len().div_ceil(piece), channels], &[0, 1])?;
        parallel_rows(sums.memory_mut(), channels, piece / channels, |first, sums| {
            for (index, out) in (first..).zip(sums.chunks_exact_mut(channels)) {
                let own = factors.map(|x| &x[index * piece..x.len().min((index + 1) * piece)]);
                sum_piece(own, centres, run, out);
            }
        });
        let mut totals = vec![0.0; channels];
        for sums in sums.memory::<f32>().chunks_exact(channels) {
            totals.iter_mut().zip(sums).for_each(|(total, &sum)| *total += f64::from(sum));
        }
        let mut result = Tensor::empty(&outputs[0])?;
        result.memory_mut().iter_mut().zip(totals).for_each(|(out, total)| *out = total as f32);
        Ok(one(result))
    }
}

vectorized!(fn sum_piece(factors: [&[f32]; 2], centres: [&[f32]; 2], run: usize, out: &mut [f32]) = piece_summed);

/// The channels take turns in memory, each with `run` elements.
#[inline(always)]
fn piece_summed<V: Simd>([a, b]: [&[f32]; 2], centres: [&[f32]; 2], run: usize, out: &mut [f32]) {
    let channels = out.len();
    out.fill(0.0);
    if run == 1 {
        for (a, b) in a.chunks_exact(channels).zip(b.chunks_exact(channels)) {
            for i in steps::<V>(channels) {
                let x = V::read(&a[i..]) - V::read(&centres[0][i..]);
                let y = V::read(&b[i..]) - V::read(&centres[1][i..]);
                x.mul_add(y, V::read(&out[i..])).write(&mut out[i..]);
            }
        }
        return;
    }
    for (channel, (a, b)) in (0..channels).cycle().zip(a.chunks_exact(run).zip(b.chunks_exact(run)))
    {
        let mut total = 0.0;
        for (a, b) in a.chunks(PIECE).zip(b.chunks(PIECE)) {
            let mut sum = V::zero();
            for i in steps::<V>(a.len()) {
                let x = V::read(&a[i..]) - V::splat(centres[0][channel]);
                let y = V::read(&b[i..]) - V::splat(centres[1][channel]);
                sum = sum + (x * y).first_or(a.len() - i, V::zero());
            }
            total += f64::from(sum.total().lanes()[0]);
        }
        out[channel] += total as f32;
    }
}
