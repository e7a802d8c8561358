//! Convolution and its two gradients, over channels-last images with any number of spatial axes.
//!
//! The forward pass and the input's gradient are both correlations of an image with filters. Each
//! runs as a depthwise loop, as Winograd's algorithm, or as a product that reads patches in place.

pub mod bands;
mod depthwise;
mod depthwise_rows;
mod direct;
mod line;
mod spreading;
mod transforms;
mod winograd;

use std::sync::Arc;

use smallvec::SmallVec;
use tynx_burn::{Dims, Result, Scalar, Spec, Window};

use super::epilogue::Epilogue;
use super::gemm::Finish;
use super::movement::pad_into;
use super::window::{Slide, Windows};
use crate::memory::Block;
use crate::packed::Form;
use crate::tensor::{Tensor, channels_last};
use crate::threads::SyncPtr;

/// The filters of a correlation.
struct Filters {
    /// Shaped `[groups, taps…, inputs, outputs]`, with the channels of one group.
    view: Tensor,
}

impl Filters {
    /// Takes a weight shaped `[outputs, inputs, taps…]`. The gradient swaps the channels' roles.
    fn new(weight: &Tensor, groups: usize, swapped: bool) -> Result<Self> {
        let shape: Dims = [groups, weight.shape()[0] / groups]
            .iter()
            .chain(&weight.shape()[1..])
            .copied()
            .collect();
        let channels = if swapped { [1, 2] } else { [2, 1] };
        let axes: Dims = [0].into_iter().chain(3..shape.len()).chain(channels).collect();
        Ok(Self { view: weight.clone().reshape(&shape)?.permute(&axes) })
    }

    fn groups(&self) -> usize {
        self.view.shape()[0]
    }

    fn inputs(&self) -> usize {
        self.view.shape()[self.view.rank() - 2]
    }

    fn outputs(&self) -> usize {
        self.view.shape()[self.view.rank() - 1]
    }

    fn is_depthwise(&self) -> bool {
        self.inputs() == 1 && self.outputs() == 1
    }

    /// The kept result of `pack`, or else a new one.
    fn packed(
        &self,
        form: Form,
        variant: usize,
        pack: impl Fn() -> Result<Block>,
    ) -> Result<Arc<Block>> {
        self.view
            .packed(&[form as isize, variant as isize], &pack)?
            .map_or_else(|| pack().map(Arc::new), Ok)
    }
}

/// An image whose channels are contiguous, and the windows over it.
struct Source {
    image: Tensor,
    windows: Windows,
}

impl Source {
    fn new(image: Tensor, result: &Tensor, kernel: &[usize], window: &Window) -> Self {
        Self { windows: Windows::new(&image, result, kernel, window), image }
    }

    fn replace(&mut self, image: Tensor) {
        self.windows.source_stride = image.strides[0];
        for (axis, slide) in self.windows.axes.iter_mut().enumerate() {
            (slide.size, slide.source_stride) = image.dim(axis + 2);
        }
        self.image = image;
    }

    fn make_channels_contiguous(&mut self) -> Result<()> {
        if !matches!(self.image.dim(1), (1, _) | (_, 1)) {
            self.replace(self.image.copy_in(&channels_last(self.image.rank()))?);
        }
        Ok(())
    }

    /// Puts real zeros where the windows reach past the image.
    fn pad(&mut self) -> Result<()> {
        let axes = &mut self.windows.axes;
        let before: Dims = [0, 0]
            .into_iter()
            .chain(axes.iter().map(|slide| (-slide.origin).max(0) as usize))
            .collect();
        let mut shape = self.image.spec.shape.clone();
        for (axis, slide) in axes.iter_mut().enumerate() {
            shape[axis + 2] = before[axis + 2] + slide.end().max(slide.size as isize) as usize;
            slide.origin = slide.origin.max(0);
        }
        if shape == self.image.spec.shape {
            return self.make_channels_contiguous();
        }
        let mut padded = Tensor::temporary(&shape, &channels_last(shape.len()))?;
        pad_into(&mut padded, &self.image, &before, Scalar::Int(0))?;
        self.replace(padded);
        Ok(())
    }
}

/// Where a correlation's first position goes. The channels of each are contiguous.
#[derive(Clone, Copy)]
struct Output {
    start: SyncPtr<f32>,
    finish: Finish,
}

/// # Safety
/// The positions of `source.windows` must be valid and distinct in `output`, with all the channels
/// of `filters`, whose taps and inputs must be those of `source`. Nothing else may touch them.
unsafe fn correlate(mut source: Source, filters: &Filters, output: Output) -> Result<()> {
    // SAFETY: the caller's promises are passed on, with the layout that each algorithm needs.
    unsafe {
        if filters.is_depthwise() {
            source.make_channels_contiguous()?;
            depthwise::correlate(&source, filters, &*depthwise::packed(filters)?, output);
            Ok(())
        } else if let Some(tile) =
            winograd::choose(&source.windows, filters, filters.view.cache().is_stable())
        {
            source.make_channels_contiguous()?;
            winograd::correlate(tile, &source, filters, output)
        } else if line::suits(&source.windows, filters) {
            source.make_channels_contiguous()?;
            line::correlate(&source, filters, output)
        } else {
            source.pad()?;
            direct::correlate(&source, filters, direct::kept(filters)?.as_deref(), output)
        }
    }
}

fn new_image(spec: &Spec, epilogue: &mut Epilogue) -> Result<(Tensor, Output)> {
    let order = channels_last(spec.rank());
    let result = Tensor::empty_in(spec, order.iter().copied())?;
    let output = Output { start: SyncPtr(result.ptr()), finish: epilogue.finish(&order)? };
    Ok((result, output))
}

pub fn conv(
    x: Tensor,
    weight: &Tensor,
    window: &Window,
    groups: usize,
    mut epilogue: Epilogue,
    spec: &Spec,
) -> Result<Tensor> {
    let (result, output) = new_image(spec, &mut epilogue)?;
    let source = Source::new(x, &result, &weight.shape()[2..], window);
    // SAFETY: the windows' positions are those of the new result, and the shape rule ties the rest.
    unsafe { correlate(source, &Filters::new(weight, groups, false)?, output)? };
    Ok(result)
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The inputs along one axis whose index is `phase` modulo the stride. They all meet the same taps,
/// so that their gradient is a correlation of `g` with those, in reverse and at stride 1.
///
/// Returns the slide, and the first tap and the distance between taps; `None` if they meet no tap.
fn phase_of(forward: &Slide, phase: usize) -> Option<(Slide, usize, usize)> {
    let &Slide { step, dilation, kernel, .. } = forward;
    let shift = |tap: usize| phase as isize - forward.origin - (tap * dilation) as isize;
    let apart = step / gcd(step, dilation);
    let first = (0..kernel.min(apart)).find(|&tap| shift(tap) % step as isize == 0)?;
    let taps = (kernel - first).div_ceil(apart);
    let slide = Slide {
        size: forward.count,
        source_stride: forward.result_stride,
        count: (forward.size - phase).div_ceil(step),
        result_stride: forward.source_stride * step as isize,
        kernel: taps,
        step: 1,
        dilation: dilation * apart / step,
        origin: shift(first + (taps - 1) * apart) / step as isize,
    };
    Some((slide, first, apart))
}

pub fn conv_input_grad(
    g: Tensor,
    weight: &Tensor,
    window: &Window,
    groups: usize,
    mut epilogue: Epilogue,
    spec: &Spec,
) -> Result<Tensor> {
    let (result, output) = new_image(spec, &mut epilogue)?;
    if spreading::suits(weight, window, groups, &output) {
        // SAFETY: the result is new, and the shape rule ties the rest.
        unsafe { spreading::spread(g, weight, window, &result, output)? };
        return Ok(result);
    }
    let filters = Filters::new(weight, groups, true)?;
    let forward = Windows::new(&result, &g, &weight.shape()[2..], window);
    let phases: Dims = forward.axes.iter().map(|axis| axis.step.min(axis.size)).collect();
    let axes: SmallVec<[Vec<_>; 3]> = forward
        .axes
        .iter()
        .zip(&phases)
        .map(|(axis, &phases)| (0..phases).map(|phase| phase_of(axis, phase)).collect())
        .collect();

    // Lay `g` out once for all the phases, with the padding that any of them needs.
    let mut shared = Source { image: g, windows: forward.clone() };
    let mut moved = SmallVec::<[isize; 3]>::from_elem(0, axes.len());
    if phases.iter().product::<usize>() > 1 && !filters.is_depthwise() {
        for (axis, slide) in shared.windows.axes.iter_mut().enumerate() {
            let slides = || axes[axis].iter().flatten().map(|(slide, ..)| slide);
            let origin = slides().map(|slide| slide.origin).fold(0, isize::min);
            let count = (slides().map(Slide::end).fold(1, isize::max) - origin) as usize;
            *slide = Slide { size: slide.count, count, kernel: 1, step: 1, origin, ..*slide };
            moved[axis] = -origin;
        }
        shared.pad()?;
    } else {
        shared.make_channels_contiguous()?;
    }

    for mut index in 0..phases.iter().product() {
        let mut windows = Windows { result_stride: result.strides[0], ..forward.clone() };
        let (mut view, mut offset) = (Some(filters.view.clone()), 0);
        for (axis, slide) in windows.axes.iter_mut().enumerate() {
            let phase = index % phases[axis];
            index /= phases[axis];
            offset += phase as isize * slide.source_stride;
            (slide.count, slide.result_stride) = (
                (slide.size - phase).div_ceil(slide.step),
                slide.source_stride * slide.step as isize,
            );
            view = view.zip(axes[axis][phase]).map(|(view, (own, first, apart))| {
                *slide = Slide { origin: own.origin + moved[axis], ..own };
                view.narrow(axis + 1, first, own.kernel, apart).flip(&[axis + 1])
            });
        }
        let output = Output {
            start: SyncPtr(output.start.at(offset)),
            finish: output.finish.moved(offset, 0),
        };
        let mut source = Source { image: shared.image.clone(), windows };
        source.replace(shared.image.clone());
        // SAFETY: each phase has its own positions of the new result, and the shape rule ties the rest.
        unsafe {
            match view {
                Some(view) => correlate(source, &Filters { view }, output)?,
                None => direct::finish_zeros(&source.windows, spec.shape[1], output)?,
            }
        }
    }
    Ok(result)
}

/// The result lies in memory as `[taps…, inputs, outputs]`, which is how the forward pass reads it.
pub fn conv_weight_grad(
    g: Tensor,
    x: Tensor,
    window: &Window,
    groups: usize,
    spec: &Spec,
) -> Result<Tensor> {
    let result = Tensor::empty_in(spec, (2..spec.rank()).chain([1, 0]))?;
    let g = g.dense_in(&channels_last(spec.rank()))?;
    let mut source = Source::new(x, &g, &spec.shape[2..], window);
    let filters = Filters::new(&result, groups, false)?;
    // SAFETY: the windows' positions are those of `g`, and `filters` is a view of the new result.
    unsafe {
        if filters.is_depthwise() {
            source.make_channels_contiguous()?;
            depthwise::filter_grad(&source, &g, &filters)?;
        } else if let Some(tile) = winograd::choose(&source.windows, &filters, false) {
            source.make_channels_contiguous()?;
            winograd::filter_grad(tile, &source, &g, &filters)?;
        } else {
            source.pad()?;
            direct::filter_grad(&source, &g, &filters)?;
        }
    }
    Ok(result)
}
