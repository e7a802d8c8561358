//! `fold`: the image that the elements of its windows add up to.

use tynx_burn::{Buffers, DType, Dims, Result, Settings, Spec, Specs, Window, ensure};

use crate::primitives::{Primitive, expect, one, operands};
use crate::simd::{Simd, steps, vectorized};
use crate::tensor::Tensor;
use crate::threads::parallel_rows;

#[derive(Debug)]
pub struct Fold {
    window: Window,
    kernel: Dims,
    size: Dims,
}

/// One tap of some windows in a row, and where in a plane of the image the first of them falls.
struct Run {
    from: usize,
    to: usize,
    len: usize,
}

impl Fold {
    /// The runs of one plane. They are the same in all.
    fn runs(&self) -> Result<Vec<Run>> {
        let Self { window, kernel, size } = self;
        let (counts, last) = (window.output(size, kernel)?, size.len() - 1);
        // The taps and the windows are each numbered in C order. A place in the image is as well.
        let mut lines = vec![(0, 0, 0)];
        let mut runs = Vec::new();
        for axis in 0..=last {
            let (stride, before) = (window.strides[axis], window.pads_before[axis]);
            for (tap, position, place) in std::mem::take(&mut lines) {
                for own in 0..kernel[axis] {
                    let (tap, reach) = (tap * kernel[axis] + own, own * window.dilations[axis]);
                    let below =
                        |end: usize| end.saturating_sub(reach).div_ceil(stride).min(counts[axis]);
                    let inside = below(before)..below(before + size[axis]);
                    let line = |at: usize| {
                        let place = place * size[axis] + at * stride + reach - before;
                        (tap, position * counts[axis] + at, place)
                    };
                    if axis < last {
                        lines.extend(inside.map(line));
                    } else if !inside.is_empty() {
                        let (tap, position, to) = line(inside.start);
                        let from = tap * counts.iter().product::<usize>() + position;
                        runs.push(Run { from, to, len: inside.len() });
                    }
                }
            }
        }
        // A sum that follows one at an overlapping place would wait for its store.
        runs.sort_unstable_by_key(|run| run.from);
        Ok(runs)
    }
}

impl Primitive for Fold {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        let (kernel, size) = (settings.dims("kernel")?, settings.dims("size")?);
        Ok(Self { window: settings.window()?, kernel, size })
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let [x] = operands(inputs)?;
        let has_elements = x.count() > 0 && !self.size.is_empty() && !self.size.contains(&0);
        ensure!(x.rank() == 4 && has_elements, Value, "expected some windows, got {x}");
        let counts = self.window.output(&self.size, &self.kernel)?;
        let [taps, windows] = [&self.kernel, &counts]
            .map(|sizes| sizes.iter().copied().fold(1, usize::saturating_mul));
        expect("columns", x, &[x.shape[0], x.shape[1], taps, windows], DType::F32)?;
        let shape = x.shape[..2].iter().chain(&self.size).copied().collect();
        Ok([Spec { shape, dtype: DType::F32 }].into())
    }

    fn run(&self, mut inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let (x, mut result) = (inputs.swap_remove(0).contiguous()?, Tensor::empty(&outputs[0])?);
        let (runs, step) = (self.runs()?, self.window.strides[self.size.len() - 1]);
        let (elements, area) = (x.shape()[2] * x.shape()[3], self.size.iter().product());
        parallel_rows(result.memory_mut(), area, 1 + elements / area, |first, planes| {
            let columns = x.memory()[first * elements..].chunks_exact(elements);
            for (plane, columns) in planes.chunks_exact_mut(area).zip(columns) {
                add_runs(&runs, step, columns, plane);
            }
        });
        Ok(one(result))
    }
}

vectorized!(fn add_runs(runs: &[Run], step: usize, columns: &[f32], plane: &mut [f32]) = runs_added);

#[inline(always)]
fn runs_added<V: Simd>(runs: &[Run], step: usize, columns: &[f32], plane: &mut [f32]) {
    plane.fill(0.0);
    for &Run { from, to, len } in runs {
        let terms = &columns[from..from + len];
        if step > 1 {
            plane[to..].iter_mut().step_by(step).zip(terms).for_each(|(sum, term)| *sum += term);
            continue;
        }
        let sums = &mut plane[to..to + len];
        for i in steps::<V>(len) {
            (V::read(&sums[i..]) + V::read(&terms[i..])).write(&mut sums[i..]);
        }
    }
}
