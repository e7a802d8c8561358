//! `recurrent`, and `recurrent_forward`, which also keeps what the gradient needs.

use std::ops::Range;

use tynx_burn::{Buffers, DType, Result, Settings, Spec, Specs, ensure};

use super::{Cell, Functions, Layer, Panels, Sequence, expect, gate, is_live, over_samples};
use crate::kernels::epilogue::Epilogue;
use crate::kernels::matmul::matmul;
use crate::memory::Scratch;
use crate::primitives::Primitive;
use crate::simd::{Simd, for_vectors, vectorized};
use crate::tensor::Tensor;

#[derive(Debug)]
pub struct Forward<const KEEPS: bool>(Layer);

impl<const KEEPS: bool> Primitive for Forward<KEEPS> {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        Layer::parse(settings).map(Self)
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let has_sizes = inputs.len() > 2 && inputs[0].rank() == 3 && inputs[2].rank() == 2;
        ensure!(has_sizes, Value, "expected a 3-d input and a 2-d hidden weight");
        let ([steps, batch, features], size) =
            ([0, 1, 2].map(|axis| inputs[0].shape[axis]), inputs[2].shape[1]);
        let (rows, state) = (size.saturating_mul(self.0.gates()), [batch, size]);
        let x = [steps, batch, features];
        expect(
            inputs,
            &[&x, &[rows, features], &[rows, size], &[rows], &[rows], &state, &state],
            batch,
        )?;
        let (y, gates) = ([steps, batch, size], [steps, batch, rows]);
        Spec::new(&gates, DType::F32).check(usize::MAX)?;
        let shapes: [&[usize]; 6] = [&y, &state, &state, &gates, &y, &y];
        Ok(shapes[..if KEEPS { 6 } else { 3 }].iter().map(|s| Spec::new(s, DType::F32)).collect())
    }

    fn flops(&self, inputs: &[&Spec], output: &Spec) -> f64 {
        let rows = (output.shape[0] * output.shape[1]) as f64;
        2.0 * rows * (inputs[1].count() + inputs[2].count()) as f64
    }

    fn run(&self, inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let (layer, cell) = (self.0, self.0.cell);
        let [steps, batch, size] = [0, 1, 2].map(|axis| outputs[0].shape[axis]);
        let width = layer.gates() * size;
        let hidden_bias = inputs[4].clone().contiguous()?;
        let mut gates = fed(&inputs, hidden_bias.memory(), cell, &[steps, batch, width])?;
        let weight = inputs[2].clone().permute(&[1, 0]);
        let (weight, late_weight) = match cell {
            Cell::GruResetFirst => (
                Panels::of(weight.clone().narrow(1, 0, 2 * size, 1))?,
                Some(Panels::of(weight.narrow(1, 2 * size, size, 1))?),
            ),
            _ => (Panels::of(weight)?, None),
        };
        let lengths = inputs.get(7).map(|lengths| lengths.clone().contiguous()).transpose()?;
        let lengths = lengths.as_ref().map(Tensor::memory::<i64>);
        let mut results = Buffers::new();
        results.extend([
            Tensor::empty(&outputs[0])?,
            inputs[5].copy_in(&[0, 1])?,
            inputs[6].copy_in(&[0, 1])?,
        ]);
        // Unless they are kept, these two hold only the step in hand.
        let kept = &outputs[if KEEPS { 0 } else { 1 }];
        let (mut before, mut extra) = (Tensor::empty(kept)?, Tensor::empty(kept)?);
        let [all_y, all_h, all_c] = [0, 1, 2].map(|index| Sequence::of(&mut results[index]));
        let [all_gates, all_before, all_extra] =
            [&mut gates, &mut before, &mut extra].map(Sequence::of);

        over_samples(batch, steps, width * size, |samples, share| {
            let count = samples.len();
            let mut recalled = Scratch::new(if cell == Cell::Gru { count * width } else { 0 });
            for step in (0..steps).map(|index| layer.step(index, steps)) {
                let slot = if KEEPS { step } else { 0 };
                let places = [
                    (all_y, step),
                    (all_h, 0),
                    (all_c, 0),
                    (all_gates, step),
                    (all_before, slot),
                    (all_extra, slot),
                ];
                // SAFETY: the tensors are distinct, and no other task has these samples.
                let [y, h, c, gates, before, extra] =
                    places.map(|(all, at)| unsafe { all.rows(at, &samples) });
                before.copy_from_slice(h);
                if cell == Cell::Gru {
                    recalled
                        .chunks_exact_mut(width)
                        .for_each(|row| row.copy_from_slice(hidden_bias.memory()));
                    weight.add_product((h, size), (&mut recalled, width), count, share);
                } else {
                    weight.add_product((h, size), (gates, width), count, share);
                }
                if let Some(late_weight) = &late_weight {
                    reset(layer.functions, size, gates, h, extra);
                    late_weight.add_product(
                        (extra, size),
                        (&mut gates[2 * size..], width),
                        count,
                        share,
                    );
                }
                activate(layer, size, gates, &recalled, h, c, extra);
                y.copy_from_slice(h);
                for sample in samples.clone().filter(|&sample| !is_live(lengths, sample, step)) {
                    let row = (sample - samples.start) * size..(sample - samples.start + 1) * size;
                    y[row.clone()].fill(0.0);
                    h[row.clone()].copy_from_slice(&before[row.clone()]);
                    if cell == Cell::Lstm {
                        c[row.clone()].copy_from_slice(&extra[row]);
                    }
                }
            }
        });
        if KEEPS {
            results.extend([gates, before, extra]);
        }
        Ok(results)
    }
}

/// The input's share of every step's gates. A GRU's reset gate scales its hidden bias.
fn fed(inputs: &[Tensor], hidden_bias: &[f32], cell: Cell, shape: &[usize]) -> Result<Tensor> {
    let mut bias = inputs[3].copy_in(&[0])?;
    if cell != Cell::Gru {
        bias.memory_mut::<f32>().iter_mut().zip(hidden_bias).for_each(|(sum, term)| *sum += term);
    }
    let epilogue = Epilogue { bias: Some(bias), ..Epilogue::default() };
    matmul(&inputs[0], &inputs[1].clone().permute(&[1, 0]), epilogue, &Spec::new(shape, DType::F32))
}

vectorized!(fn reset(f: Functions, size: usize, gates: &mut [f32], h: &[f32], scaled: &mut [f32]) = reset_with);

/// Activates a GRU's first two gates, and scales the state by the first.
#[inline(always)]
fn reset_with<V: Simd>(
    f: Functions,
    size: usize,
    gates: &mut [f32],
    h: &[f32],
    scaled: &mut [f32],
) {
    for (row, gates) in gates.chunks_exact_mut(3 * size).enumerate() {
        for_vectors::<V>(
            0..size,
            #[inline(always)]
            |at| {
                let (state, second) = (gate(&at, row, size), gate(&at, 1, size));
                let reset = f.gate(V::read(&gates[at.clone()]));
                reset.write(&mut gates[at]);
                f.gate(V::read(&gates[second.clone()])).write(&mut gates[second]);
                (reset * V::read(&h[state.clone()])).write(&mut scaled[state]);
            },
        );
    }
}

vectorized!(fn activate(layer: Layer, size: usize, gates: &mut [f32], recalled: &[f32], h: &mut [f32], c: &mut [f32], extra: &mut [f32]) = activate_with);

/// Activates the gates in place, and moves the states on by one step.
#[inline(always)]
fn activate_with<V: Simd>(
    Layer { cell, functions: f, .. }: Layer,
    size: usize,
    gates: &mut [f32],
    recalled: &[f32],
    h: &mut [f32],
    c: &mut [f32],
    extra: &mut [f32],
) {
    let width = gates.len() / (h.len() / size);
    for (row, gates) in gates.chunks_exact_mut(width).enumerate() {
        let state = row * size..(row + 1) * size;
        let (h, c, extra) = (&mut h[state.clone()], &mut c[state.clone()], &mut extra[state]);
        for_vectors::<V>(
            0..size,
            #[inline(always)]
            |at: Range<usize>| {
                macro_rules! activated {
                    ($index:literal, |$sum:ident| $result:expr) => {{
                        let lanes = &mut gates[gate(&at, $index, size)];
                        let $sum = V::read(lanes);
                        let result = $result;
                        result.write(lanes);
                        result
                    }};
                }
                let old = V::read(&h[at.clone()]);
                let new = match cell {
                    Cell::Plain => {
                        V::zero().write(&mut extra[at.clone()]);
                        activated!(0, |x| f.squash(x))
                    }
                    Cell::Gru => {
                        let recalled = &recalled[row * width..];
                        let reset = activated!(0, |x| f.gate(x + V::read(&recalled[at.clone()])));
                        let keep =
                            activated!(1, |x| f.gate(x + V::read(&recalled[gate(&at, 1, size)])));
                        let memory = V::read(&recalled[gate(&at, 2, size)]);
                        memory.write(&mut extra[at.clone()]);
                        let candidate = activated!(2, |x| f.squash(reset.mul_add(memory, x)));
                        keep.mul_add(old - candidate, candidate)
                    }
                    Cell::GruResetFirst => {
                        let candidate = activated!(2, |x| f.squash(x));
                        V::read(&gates[gate(&at, 1, size)]).mul_add(old - candidate, candidate)
                    }
                    Cell::Lstm => {
                        let (admit, keep) =
                            (activated!(0, |x| f.gate(x)), activated!(1, |x| f.gate(x)));
                        let memory = V::read(&c[at.clone()]);
                        memory.write(&mut extra[at.clone()]);
                        let memory = keep.mul_add(memory, admit * activated!(2, |x| f.squash(x)));
                        memory.write(&mut c[at.clone()]);
                        activated!(3, |x| f.gate(x)) * f.squash(memory)
                    }
                };
                new.write(&mut h[at]);
            },
        );
    }
}
