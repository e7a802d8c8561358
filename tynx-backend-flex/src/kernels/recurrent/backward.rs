//! `recurrent_backward`: the gradients of every step's gates, and of the first states.

use std::ops::Range;

use tynx_burn::{Buffers, DType, Result, Settings, Spec, Specs, ensure};

use super::{Cell, Functions, Layer, Panels, Sequence, expect, gate, is_live, over_samples};
use crate::memory::Scratch;
use crate::primitives::Primitive;
use crate::simd::{Simd, for_vectors, vectorized};
use crate::tensor::Tensor;

#[derive(Debug)]
pub struct Backward(Layer);

/// One sample at one step: the gradient of its output, and what the forward pass kept.
#[derive(Clone, Copy)]
struct Kept<'a> {
    gy: &'a [f32],
    gates: &'a [f32],
    before: &'a [f32],
    extra: &'a [f32],
}

impl Primitive for Backward {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        Layer::parse(settings).map(Self)
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        ensure!(inputs.first().is_some_and(|gy| gy.rank() == 3), Value, "expected a 3-d gradient");
        let y @ [steps, batch, size] = [0, 1, 2].map(|axis| inputs[0].shape[axis]);
        let rows = size.saturating_mul(self.0.gates());
        let (state, gates) = ([batch, size], [steps, batch, rows]);
        expect(inputs, &[&y, &state, &state, &gates, &y, &y, &[rows, size]], batch)?;
        let shapes: [&[usize]; 4] = [&gates, &gates, &state, &state];
        Ok(shapes.iter().map(|shape| Spec::new(shape, DType::F32)).collect())
    }

    fn flops(&self, inputs: &[&Spec], output: &Spec) -> f64 {
        2.0 * output.count() as f64 * inputs[0].shape[2] as f64
    }

    fn run(&self, inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let (layer, cell) = (self.0, self.0.cell);
        let [steps, batch, size] = [0, 1, 2].map(|axis| inputs[0].shape()[axis]);
        let width = layer.gates() * size;
        let dense = |index: usize| inputs[index].clone().contiguous();
        let (gy, gates, before, extra) = (dense(0)?, dense(3)?, dense(4)?, dense(5)?);
        let lengths = (inputs.len() > 7).then(|| dense(7)).transpose()?;
        let lengths = lengths.as_ref().map(Tensor::memory::<i64>);
        let weight = inputs[6].clone();
        let (weight, late_weight) = match cell {
            Cell::GruResetFirst => (
                Panels::of(weight.clone().narrow(0, 0, 2 * size, 1))?,
                Some(Panels::of(weight.narrow(0, 2 * size, size, 1))?),
            ),
            _ => (Panels::of(weight)?, None),
        };
        let (mut gh, mut gc) = (inputs[1].copy_in(&[0, 1])?, inputs[2].copy_in(&[0, 1])?);
        let mut fed = Tensor::empty(&outputs[0])?;
        let mut recalled = (cell == Cell::Gru).then(|| Tensor::empty(&outputs[0])).transpose()?;
        let [all_fed, all_gh, all_gc] = [&mut fed, &mut gh, &mut gc].map(Sequence::of);
        let all_recalled = recalled.as_mut().map(Sequence::of);

        over_samples(batch, steps, width * size, |samples, share| {
            let count = samples.len();
            let mut scaled = Scratch::new(count * size);
            for step in (0..steps).rev().map(|index| layer.step(index, steps)) {
                // SAFETY: the tensors are distinct, and no other task has these samples.
                let rows = |all: Sequence, step: usize| unsafe { all.rows(step, &samples) };
                let (fed, gh, gc) = (rows(all_fed, step), rows(all_gh, 0), rows(all_gc, 0));
                let kept = |row: usize| {
                    let at = step * batch + samples.start + row;
                    Kept {
                        gy: &gy.memory()[at * size..][..size],
                        gates: &gates.memory()[at * width..][..width],
                        before: &before.memory()[at * size..][..size],
                        extra: &extra.memory()[at * size..][..size],
                    }
                };
                let live = |&row: &usize| is_live(lengths, samples.start + row, step);
                let state = |row: usize| row * size..(row + 1) * size;
                for (row, fed) in fed.chunks_exact_mut(width).enumerate() {
                    match live(&row) {
                        true => through_gates(
                            layer,
                            kept(row),
                            fed,
                            &mut gh[state(row)],
                            &mut gc[state(row)],
                        ),
                        false => fed.fill(0.0),
                    }
                }
                if let Some(late_weight) = &late_weight {
                    scaled.fill(0.0);
                    late_weight.add_product(
                        (&fed[2 * size..], width),
                        (&mut scaled, size),
                        count,
                        share,
                    );
                    for row in (0..count).filter(live) {
                        let (fed, gh) = (&mut fed[row * width..], &mut gh[state(row)]);
                        through_reset(layer.functions, kept(row), &scaled[state(row)], fed, gh);
                    }
                }
                let recalled = all_recalled.map(|all| {
                    let recalled = rows(all, step);
                    recalled.copy_from_slice(fed);
                    for row in (0..count).filter(live) {
                        let candidate = &mut recalled[row * width + 2 * size..][..size];
                        candidate
                            .iter_mut()
                            .zip(kept(row).gates)
                            .for_each(|(g, reset)| *g *= reset);
                    }
                    recalled
                });
                weight.add_product((recalled.unwrap_or(fed), width), (gh, size), count, share);
            }
        });
        let recalled = recalled.unwrap_or_else(|| fed.clone());
        Ok(Buffers::from_buf([fed, recalled, gh, gc]))
    }
}

vectorized!(fn through_gates(layer: Layer, kept: Kept, fed: &mut [f32], gh: &mut [f32], gc: &mut [f32]) = through_gates_with);

/// Writes the gradients of the gates' sums, and leaves in `gh` and `gc` what reaches the earlier
/// states without passing the weights.
#[inline(always)]
fn through_gates_with<V: Simd>(
    Layer { cell, functions: f, .. }: Layer,
    kept: Kept,
    fed: &mut [f32],
    gh: &mut [f32],
    gc: &mut [f32],
) {
    let (size, one) = (gh.len(), V::splat(1.0));
    for_vectors::<V>(
        0..size,
        #[inline(always)]
        |at: Range<usize>| {
            macro_rules! read {
                ($index:literal) => {
                    V::read(&kept.gates[gate(&at, $index, size)])
                };
            }
            let g = V::read(&gh[at.clone()]) + V::read(&kept.gy[at.clone()]);
            let extra = V::read(&kept.extra[at.clone()]);
            let mut direct = V::zero();
            match cell {
                Cell::Plain => f.through_squash(g, read!(0)).write(&mut fed[at.clone()]),
                Cell::Gru | Cell::GruResetFirst => {
                    let (reset, keep, candidate) = (read!(0), read!(1), read!(2));
                    let change = V::read(&kept.before[at.clone()]) - candidate;
                    let of_candidate = f.through_squash(g * (one - keep), candidate);
                    f.through_gate(of_candidate * extra, reset).write(&mut fed[at.clone()]);
                    f.through_gate(g * change, keep).write(&mut fed[gate(&at, 1, size)]);
                    of_candidate.write(&mut fed[gate(&at, 2, size)]);
                    direct = g * keep;
                }
                Cell::Lstm => {
                    let (admit, keep, candidate, emit) = (read!(0), read!(1), read!(2), read!(3));
                    let shown = f.squash(keep.mul_add(extra, admit * candidate));
                    let of_c = f.through_squash(g * emit, shown) + V::read(&gc[at.clone()]);
                    f.through_gate(of_c * candidate, admit).write(&mut fed[at.clone()]);
                    f.through_gate(of_c * extra, keep).write(&mut fed[gate(&at, 1, size)]);
                    f.through_squash(of_c * admit, candidate).write(&mut fed[gate(&at, 2, size)]);
                    f.through_gate(g * shown, emit).write(&mut fed[gate(&at, 3, size)]);
                    (of_c * keep).write(&mut gc[at.clone()]);
                }
            }
            direct.write(&mut gh[at]);
        },
    );
}

vectorized!(fn through_reset(f: Functions, kept: Kept, g: &[f32], fed: &mut [f32], gh: &mut [f32]) = through_reset_with);

/// Shares `g`, the gradient of a GRU's scaled state, between its reset gate and that state.
#[inline(always)]
fn through_reset_with<V: Simd>(
    f: Functions,
    kept: Kept,
    g: &[f32],
    fed: &mut [f32],
    gh: &mut [f32],
) {
    for_vectors::<V>(
        0..g.len(),
        #[inline(always)]
        |at: Range<usize>| {
            let (g, reset) = (V::read(&g[at.clone()]), V::read(&kept.gates[at.clone()]));
            g.mul_add(reset, V::read(&gh[at.clone()])).write(&mut gh[at.clone()]);
            f.through_gate(g * V::read(&kept.before[at.clone()]), reset).write(&mut fed[at]);
        },
    );
}
