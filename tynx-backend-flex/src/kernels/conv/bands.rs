//! Convolutions in a row, a band of the image at a time, so that what lies between them never
//! leaves a core's cache. Each sum is the one that the layer alone would give, to the bit.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use tynx_burn::{Result, Spec, Window};

use super::{Filters, Output, Source, depthwise, direct, winograd};
use crate::kernels::epilogue::Epilogue;
use crate::kernels::gemm::Finish;
use crate::memory::Block;
use crate::tensor::{Tensor, channels_last};
use crate::threads::{self, SyncPtr, parallel};

/// An image between two layers that is smaller than this stays in the cores' caches anyway.
const LARGE_BYTES: usize = 576 << 10;
/// What one thread's strips may take together. Narrower bands pay too often for setting a layer up.
const STRIP_BYTES: usize = if cfg!(test) { 4 << 10 } else { 640 << 10 };
/// The least rows for a thread, which computes again those that it shares with its neighbours.
const MIN_ROWS: usize = 12;

pub struct Convolution<'a> {
    pub weight: Tensor,
    pub window: &'a Window,
    pub groups: usize,
    pub epilogue: Epilogue,
    pub result: Spec,
}

/// The rows of the input that one row of the result spans.
fn reach(weight: &Spec, window: &Window) -> usize {
    (weight.shape[2] - 1) * window.dilations[0] + 1
}

/// Whether a layer waits on memory rather than arithmetic, and each row of its result reads some.
pub fn takes(weight: &Spec, window: &Window) -> bool {
    weight.rank() >= 4
        && weight.count() > 0
        && (weight.shape[1] < winograd::MIN_CHANNELS || weight.shape[2..].iter().all(|&n| n == 1))
        && window.pads_before[0].max(window.pads_after[0]) < reach(weight, window)
}

/// Whether a value between two layers is large enough to gain from bands.
pub fn is_large(spec: &Spec) -> bool {
    spec.bytes() >= LARGE_BYTES * spec.shape[0]
}

/// Whether bands are quicker than whole layers, at these sizes.
pub fn suit(x: &Tensor, layers: &[Convolution]) -> bool {
    let [inner @ .., last] = layers else { return false };
    x.spec.count() > 0
        && layers.iter().all(|own| own.result.count() > 0 && takes(&own.weight.spec, own.window))
        && inner.iter().any(|layer| is_large(&layer.result))
        && last.result.shape[0] * last.result.shape[2] >= MIN_ROWS * threads::count()
}

/// A layer, ready for any thread to run on any rows.
struct Stage<'a> {
    weight: &'a Spec,
    window: &'a Window,
    result: &'a Spec,
    filters: Filters,
    packed: Arc<Block>,
    finish: Finish,
    /// The rows of its input.
    height: usize,
}

impl<'a> Stage<'a> {
    fn new(layer: &'a mut Convolution, height: usize) -> Result<Self> {
        let filters = Filters::new(&layer.weight, layer.groups, false)?;
        let packed = match filters.is_depthwise() {
            true => depthwise::packed(&filters)?,
            false => direct::packed(&filters)?,
        };
        let finish = layer.epilogue.finish(&channels_last(layer.result.rank()))?;
        let (weight, window, result) = (&layer.weight.spec, layer.window, &layer.result);
        Ok(Self { weight, window, result, filters, packed, finish, height })
    }

    /// The elements in a row of the result.
    fn row_len(&self) -> usize {
        self.result.shape[1] * self.result.shape[3..].iter().product::<usize>()
    }

    /// The most rows of the input that so many rows of the result read.
    fn span(&self, rows: usize) -> usize {
        self.height.min((rows - 1) * self.window.strides[0] + reach(self.weight, self.window))
    }

    /// The rows of the input that these rows of the result read.
    fn reads(&self, rows: &Range<usize>) -> Range<usize> {
        let (step, pad) = (self.window.strides[0], self.window.pads_before[0]);
        let end = (rows.end - 1) * step + reach(self.weight, self.window) - pad;
        (rows.start * step).saturating_sub(pad)..end.min(self.height)
    }

    /// Computes `rows` of image number `image` from `input`, which has just the rows that they read.
    ///
    /// # Safety
    /// `result` must be channels-last, with room for the rows from `start`, which nothing else touches.
    unsafe fn run(
        &self,
        input: Tensor,
        (image, rows): (usize, &Range<usize>),
        (result, start): (&Tensor, usize),
    ) -> Result<()> {
        let mut source = Source::new(input, result, &self.weight.shape[2..], self.window);
        let down = &mut source.windows.axes[0];
        down.count = rows.len();
        down.origin = (down.origin + (rows.start * down.step) as isize).min(0);
        let first = (image * self.result.shape[2] + rows.start) * self.row_len();
        let output = Output {
            start: SyncPtr(result.ptr::<f32>().wrapping_add(start * self.row_len())),
            finish: self.finish.moved(first as isize, 0),
        };
        // SAFETY: the caller vouches for the output, and the residual is laid out as a whole result.
        unsafe {
            if self.filters.is_depthwise() {
                source.make_channels_contiguous()?;
                depthwise::correlate(&source, &self.filters, &self.packed, output);
                Ok(())
            } else {
                source.pad()?;
                direct::correlate(&source, &self.filters, Some(&self.packed), output)
            }
        }
    }
}

/// Some rows of one image between two layers. They move down as the bands do.
struct Strip {
    buffer: Tensor,
    held: Range<usize>,
}

impl Strip {
    /// Moves on to hold `rows`, keeping those that it has, and returns the rest.
    fn slide(&mut self, rows: Range<usize>, row_len: usize) -> Range<usize> {
        if rows.start < self.held.end {
            let kept = (rows.start - self.held.start) * row_len..self.held.len() * row_len;
            self.buffer.memory_mut::<f32>().copy_within(kept, 0);
        }
        let missing = rows.start.max(self.held.end)..rows.end;
        self.held = rows;
        missing
    }
}

/// The rows that each strip must hold, for a band of `rows` in the last result.
fn strip_heights(stages: &[Stage], mut rows: usize) -> SmallVec<[usize; 8]> {
    let mut heights = SmallVec::from_elem(0, stages.len() - 1);
    for (height, reader) in heights.iter_mut().zip(&stages[1..]).rev() {
        rows = reader.span(rows);
        *height = rows;
    }
    heights
}

/// The most rows of the last result whose strips fit the cache together.
fn band_height(stages: &[Stage], most: usize) -> usize {
    let bytes = |rows: usize| -> usize {
        let heights = strip_heights(stages, rows);
        heights.iter().zip(stages).map(|(height, stage)| 4 * height * stage.row_len()).sum()
    };
    (2..=most).take_while(|&rows| bytes(rows) <= STRIP_BYTES).last().unwrap_or(1)
}

/// Brings the strips of `stages` but the last to where the last can compute `rows`, and returns
/// its input.
fn input_for(
    x: &Tensor,
    stages: &[Stage],
    strips: &mut [Strip],
    (image, rows): (usize, &Range<usize>),
) -> Result<Tensor> {
    let reads = stages[stages.len() - 1].reads(rows);
    let Some((strip, earlier)) = strips.split_last_mut() else {
        return Ok(x.clone().narrow(0, image, 1, 1).narrow(2, reads.start, reads.len(), 1));
    };
    let writer = &stages[earlier.len()];
    let missing = strip.slide(reads.clone(), writer.row_len());
    if !missing.is_empty() {
        let input = input_for(x, &stages[..=earlier.len()], earlier, (image, &missing))?;
        assert!(reads.len() <= strip.buffer.shape()[2]);
        // SAFETY: the strip is this thread's own, and has room for all of `reads`, as asserted.
        unsafe {
            writer.run(input, (image, &missing), (&strip.buffer, missing.start - reads.start))?
        };
    }
    Ok(strip.buffer.clone().narrow(2, 0, reads.len(), 1))
}

/// Computes `rows` of `result`, counted over all its images.
///
/// # Safety
/// `result` must be the last stage's, channels-last, and nothing else may touch these rows.
unsafe fn run_part(
    x: &Tensor,
    stages: &[Stage],
    result: &Tensor,
    rows: Range<usize>,
) -> Result<()> {
    let (height, last) = (result.shape()[2], &stages[stages.len() - 1]);
    let most = band_height(stages, height.min(rows.len()));
    let strip = |(height, stage): (usize, &Stage)| {
        let mut shape = stage.result.shape.clone();
        (shape[0], shape[2]) = (1, height);
        Ok(Strip { buffer: Tensor::temporary(&shape, &channels_last(shape.len()))?, held: 0..0 })
    };
    let strips = strip_heights(stages, most).into_iter().zip(stages).map(strip);
    let mut strips = strips.collect::<Result<Vec<_>>>()?;
    let mut next = rows.start;
    while next < rows.end {
        let (image, first) = (next / height, next % height);
        if first == 0 {
            strips.iter_mut().for_each(|strip| strip.held = 0..0);
        }
        let left = (height - first).min(rows.end - next);
        let band = first..first + left.div_ceil(left.div_ceil(most));
        let input = input_for(x, stages, &mut strips, (image, &band))?;
        // SAFETY: the band is among the rows for which the caller vouches.
        unsafe { last.run(input, (image, &band), (result, next))? };
        next += band.len();
    }
    Ok(())
}

/// The last result of layers that [`suit`] bands.
pub fn convolve(x: &Tensor, layers: &mut [Convolution]) -> Result<Tensor> {
    let mut height = x.shape()[2];
    let stages = layers.iter_mut().map(|layer| {
        let input = std::mem::replace(&mut height, layer.result.shape[2]);
        Stage::new(layer, input)
    });
    let stages = stages.collect::<Result<Vec<_>>>()?;
    let spec = stages[stages.len() - 1].result;
    let result = Tensor::empty_in(spec, channels_last(spec.rank()).into_iter())?;
    let (rows, threads) = (spec.shape[0] * height, threads::count());
    let parts = threads * (spec.shape[0] / threads).clamp(1, 8);
    parallel(parts, |part| {
        // SAFETY: the result is new, and each part has its own rows.
        let outcome = unsafe {
            run_part(x, &stages, &result, rows * part / parts..rows * (part + 1) / parts)
        };
        // Tasks return nothing, so a failure unwinds to the guard, which raises it as it is.
        outcome.unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)));
    });
    Ok(result)
}
