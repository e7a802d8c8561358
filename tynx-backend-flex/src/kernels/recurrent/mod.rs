//! A recurrent layer over a whole sequence, forward and backward, in float32.
//!
//! The samples of a batch never meet, so each thread takes some of them through every step. A
//! small batch with large weights shares out the columns of each step's product instead.

mod backward;
mod forward;
mod functions;

use std::ops::Range;
use std::sync::Arc;

use tynx_burn::{DType, Result, Settings, Spec, bail, ensure};

pub use backward::Backward;
pub use forward::Forward;
use functions::Functions;

use super::gemm::micro::{Kernels, TILE_ROWS};
use super::gemm::{Matrix, Right, Stack, Target, multiply};
use crate::axis::Axis;
use crate::memory::Block;
use crate::packed::Form;
use crate::tensor::Tensor;
use crate::threads::{self, SyncPtr, parallel};

/// The least weights that are worth waking other threads for at every step.
const SHARED_WEIGHTS: usize = 100_000;
/// The least multiply-adds of a sequence that are worth a second thread.
const PARALLEL_WORK: usize = 600_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cell {
    Plain,
    Gru,
    GruResetFirst,
    Lstm,
}

#[derive(Clone, Copy, Debug)]
struct Layer {
    cell: Cell,
    functions: Functions,
    reverse: bool,
}

impl Layer {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        let name = settings.text("cell")?;
        let (kind, variant) = name.split_once('+').unwrap_or((&name, ""));
        let cell = match (kind, variant) {
            ("rnn_tanh" | "rnn_relu", "") => Cell::Plain,
            ("gru", "" | "relu" | "hard") => Cell::Gru,
            ("gru_reset_first", "" | "relu" | "hard") => Cell::GruResetFirst,
            ("lstm", "" | "relu" | "hard") => Cell::Lstm,
            _ => bail!(Value, "expected a kind of recurrent cell, got {name:?}"),
        };
        let functions = Functions { is_hard: variant == "hard", is_relu: name.ends_with("relu") };
        Ok(Self { cell, functions, reverse: settings.flag("reverse")? })
    }

    fn gates(self) -> usize {
        match self.cell {
            Cell::Plain => 1,
            Cell::Gru | Cell::GruResetFirst => 3,
            Cell::Lstm => 4,
        }
    }

    /// The position in the sequence of the step that runs as number `index`.
    fn step(self, index: usize, steps: usize) -> usize {
        if self.reverse { steps - 1 - index } else { index }
    }
}

/// Expects float32 operands of these shapes, with elements, and then perhaps the lengths.
fn expect(inputs: &[&Spec], shapes: &[&[usize]], batch: usize) -> Result<()> {
    let count = shapes.len();
    ensure!(
        matches!(inputs.len().checked_sub(count), Some(0 | 1)),
        Value,
        "expected {count} operands"
    );
    for (&input, shape) in inputs.iter().zip(shapes) {
        let wanted = Spec::new(shape, DType::F32);
        ensure!(*input == wanted && input.count() > 0, Value, "expected {wanted}, got {input}");
    }
    let wanted = Spec::new(&[batch], DType::I64);
    ensure!(inputs[count..].iter().all(|&x| *x == wanted), Value, "expected lengths as {wanted}");
    Ok(())
}

fn is_live(lengths: Option<&[i64]>, sample: usize, step: usize) -> bool {
    lengths.is_none_or(|lengths| lengths[sample] > step as i64)
}

/// Calls `task` on ranges that cover the batch, and tells it if it may use other threads itself.
fn over_samples(
    batch: usize,
    steps: usize,
    weights: usize,
    task: impl Fn(Range<usize>, bool) + Sync,
) {
    let threads = threads::count();
    if batch < threads * TILE_ROWS / 2 && weights >= SHARED_WEIGHTS {
        return task(0..batch, threads > 1);
    }
    let is_brief = weights.saturating_mul(batch * steps) < PARALLEL_WORK;
    let parts = if is_brief { 1 } else { threads.min(batch) };
    parallel(parts, |part| task(batch * part / parts..batch * (part + 1) / parts, false));
}

/// A matrix, packed as the second operand of a product.
struct Panels {
    block: Arc<Block>,
    depth: usize,
    columns: usize,
}

impl Panels {
    fn of(matrix: Tensor) -> Result<Self> {
        let pack = || {
            let (rows, columns) = (matrix.axis(0..1), matrix.axis(1..2));
            let start = SyncPtr(matrix.ptr());
            // SAFETY: the stack walks the indices of `matrix`.
            unsafe { Stack { start, batch: Axis::strided(1, 1), rows, columns }.pack() }
        };
        let kept = matrix.packed(&[Form::Panels as isize], pack)?;
        let block = kept.map_or_else(|| pack().map(Arc::new), Ok)?;
        Ok(Self { block, depth: matrix.shape()[0], columns: matrix.shape()[1] })
    }

    /// Adds to `rows` rows of `to` the products of those of `from` with this matrix. Each slice
    /// comes with the distance between its rows.
    fn add_product(
        &self,
        from: (&[f32], usize),
        to: (&mut [f32], usize),
        rows: usize,
        share: bool,
    ) {
        assert!((rows - 1) * from.1 + self.depth <= from.0.len());
        assert!((rows - 1) * to.1 + self.columns <= to.0.len() && self.columns <= to.1);
        let (from_rows, to_rows) =
            (Axis::strided(rows, from.1 as isize), Axis::strided(rows, to.1 as isize));
        let (depth, to) = (Axis::strided(self.depth, 1), SyncPtr(to.0.as_mut_ptr()));
        let width = Kernels::get().width;
        let panels = self.columns.div_ceil(width);
        let parts = if share { threads::count().min(panels) } else { 1 };
        parallel(parts, |part| {
            let edge = |part: usize| self.columns.min(panels * part / parts * width);
            let left = Matrix { start: from.0.as_ptr(), rows: &from_rows, columns: &depth };
            let target = Target { accumulate: true, ..Target::new(to.at(0), &to_rows) };
            let right = Right::Packed(self.block.ptr());
            // SAFETY: both slices hold the rows, as asserted, and each task has its own columns.
            unsafe { multiply(left, right, target, 0..rows, edge(part)..edge(part + 1)) };
        });
    }
}

/// A contiguous tensor `[steps, batch, width]`, of which each task writes its own samples.
#[derive(Clone, Copy)]
struct Sequence {
    start: SyncPtr<f32>,
    steps: usize,
    batch: usize,
    width: usize,
}

impl Sequence {
    /// A state `[batch, width]` counts as one step.
    fn of(tensor: &mut Tensor) -> Self {
        let [.., batch, width] = *tensor.shape() else { unreachable!("the shape rule has passed") };
        let memory = tensor.memory_mut::<f32>();
        let steps = memory.len() / (batch * width);
        Self { start: SyncPtr(memory.as_mut_ptr()), steps, batch, width }
    }

    /// # Safety
    /// The tensor must be alive, and nothing else may touch these rows while the slice is.
    unsafe fn rows<'a>(self, step: usize, samples: &Range<usize>) -> &'a mut [f32] {
        assert!(step < self.steps && samples.end <= self.batch);
        let start = (step * self.batch + samples.start) * self.width;
        // SAFETY: the rows lie in the tensor, and the caller vouches for the rest.
        unsafe { self.start.slice(start, samples.len() * self.width) }
    }
}

/// A range of positions in the first gate, moved to another.
#[inline(always)]
fn gate(at: &Range<usize>, index: usize, size: usize) -> Range<usize> {
    index * size + at.start..index * size + at.end
}
