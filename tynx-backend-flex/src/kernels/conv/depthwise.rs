//! Correlation with one filter for each channel, vectorised over channels.

use std::sync::Arc;

use tynx_burn::{Dims, Reduce, Result, Spec};

use super::{Filters, Output, Source, depthwise_rows};
use crate::kernels::copy::copy;
use crate::kernels::gemm::Finish;
use crate::kernels::reduce::reduce;
use crate::kernels::window::{Stretch, Tap};
use crate::memory::Block;
use crate::packed::Form;
use crate::simd::{Simd, prefetch, steps, vectorized};
use crate::tensor::{Tensor, dense_strides};
use crate::threads::{SyncPtr, parallel_ranges, parallel_rows};

pub struct Depthwise {
    pub channels: usize,
    pub image: SyncPtr<f32>,
    /// Laid out as `[taps, channels]`.
    pub weights: SyncPtr<f32>,
    pub output: Output,
}

pub fn packed(filters: &Filters) -> Result<Arc<Block>> {
    let view = &filters.view;
    filters.packed(Form::Depthwise, 0, || {
        let block = Block::floats(view.spec.count())?;
        let order: Dims = (1..view.rank()).chain([0]).collect();
        // SAFETY: the strides are dense, and the new block has as many elements.
        unsafe { copy(view, block.ptr(), &dense_strides(view.shape(), order.into_iter())) };
        Ok(block)
    })
}

/// # Safety
/// As for [`super::correlate`]. The source's channels must be contiguous, and `weights` the
/// [`packed`] filters.
pub unsafe fn correlate(source: &Source, filters: &Filters, weights: &Block, output: Output) {
    let (windows, channels) = (&source.windows, filters.groups());
    let job = Depthwise {
        channels,
        image: SyncPtr(source.image.ptr()),
        weights: SyncPtr(weights.ptr()),
        output,
    };
    if depthwise_rows::fits(windows, channels) {
        // SAFETY: the caller's promises are passed on.
        return unsafe { depthwise_rows::correlate(&job, windows) };
    }
    parallel_ranges(windows.positions(), channels.max(16) * windows.taps() / 3, |positions| {
        // SAFETY: the taps lie in the image, and no other task has these positions.
        windows.for_each(positions, |stretch| unsafe { forward(&job, stretch) });
    });
}

vectorized!(unsafe fn forward(job: &Depthwise, stretch: &Stretch) = forward_with);

#[inline(always)]
unsafe fn forward_with<V: Simd>(job: &Depthwise, stretch: &Stretch) {
    let mut position = 0;
    // SAFETY: each call stays within the stretch.
    unsafe {
        if job.channels == 1 && stretch.source_step == 1 && stretch.result_step == 1 {
            return along_one_channel::<V>(job, stretch);
        }
        while position + 6 <= stretch.count {
            positions::<V, 6>(job, stretch, position);
            position += 6;
        }
        while position + 2 <= stretch.count {
            positions::<V, 2>(job, stretch, position);
            position += 2;
        }
        if position < stretch.count {
            positions::<V, 1>(job, stretch, position);
        }
    }
}

/// A filter of a sound or a grey image, whose vectors hold positions.
#[inline(always)]
unsafe fn along_one_channel<V: Simd>(job: &Depthwise, stretch: &Stretch) {
    const VECTORS: usize = 4;
    let Output { start, finish } = job.output;
    let unbiased = Finish { bias: std::ptr::null(), ..finish };
    for first in (0..stretch.count).step_by(VECTORS * V::LANES) {
        // A short group repeats its last vector.
        let last = (stretch.count - 1) / V::LANES * V::LANES;
        let places: [usize; VECTORS] = std::array::from_fn(|i| last.min(first + i * V::LANES));
        // SAFETY: each tap, and the result, has the stretch's positions side by side.
        unsafe {
            let bias = if finish.bias.is_null() { 0.0 } else { *finish.bias };
            let mut sums = [V::splat(bias); VECTORS];
            for &(offset, tap) in stretch.taps {
                let weight = V::splat(*job.weights.at(tap as isize));
                for (sum, at) in sums.iter_mut().zip(places) {
                    let x = V::load_up_to(job.image.at(offset + at as isize), stretch.count - at);
                    *sum = x.mul_add(weight, *sum);
                }
            }
            for (sum, at) in sums.into_iter().zip(places) {
                let (row, left) = (stretch.result + at as isize, stretch.count - at);
                unbiased.apply(sum, row, 0, left).store_up_to(start.at(row), left);
            }
        }
    }
}

/// Computes `N` positions together, so that they share each weight.
#[inline(always)]
unsafe fn positions<V: Simd, const N: usize>(job: &Depthwise, stretch: &Stretch, first: usize) {
    let whole = job.channels - job.channels % V::LANES;
    // SAFETY: the channels of each call are below `job.channels`.
    unsafe {
        for channel in steps::<V>(whole) {
            vector::<V, N>(job, stretch, first as isize, channel, V::LANES);
        }
        if whole < job.channels {
            vector::<V, N>(job, stretch, first as isize, whole, job.channels - whole);
        }
    }
}

#[inline(always)]
unsafe fn vector<V: Simd, const N: usize>(
    job: &Depthwise,
    stretch: &Stretch,
    first: isize,
    channel: usize,
    count: usize,
) {
    let &Stretch { taps, result, source_step, result_step, .. } = stretch;
    let image = job.image.at(first * source_step + channel as isize);
    let mut sums = [V::zero(); N];
    // SAFETY: each tap, weight and position has `count` contiguous elements from `channel` on.
    unsafe {
        for &(offset, tap) in taps {
            let weight =
                V::load_up_to(job.weights.at((tap * job.channels + channel) as isize), count);
            for (i, sum) in sums.iter_mut().enumerate() {
                *sum =
                    V::load_up_to(image.wrapping_offset(offset + i as isize * source_step), count)
                        .mul_add(weight, *sum);
            }
        }
        let Output { start, finish } = job.output;
        for (i, sum) in sums.into_iter().enumerate() {
            let row = result + (first + i as isize) * result_step;
            finish
                .apply(sum, row, channel, count)
                .store_up_to(start.at(row + channel as isize), count);
        }
    }
}

/// # Safety
/// The source's channels must be contiguous, `g` channels-last with its positions, and `result` an
/// unshared view that lies in memory as `[taps, channels]`.
pub unsafe fn filter_grad(source: &Source, g: &Tensor, result: &Filters) -> Result<()> {
    // Each part of the positions has its own sums, added up afterwards.
    const POSITIONS: usize = 392;
    let (windows, channels, count) = (&source.windows, result.groups(), result.view.spec.count());
    let mut parts = Tensor::temporary(&[windows.positions().div_ceil(POSITIONS), count], &[0, 1])?;
    let down = windows.axes[windows.axes.len().saturating_sub(2)];
    let job = Gradient {
        channels,
        image: SyncPtr(source.image.ptr()),
        g: SyncPtr(g.ptr()),
        next_row: [down.step as isize * down.source_stride, down.result_stride],
    };
    parallel_rows(parts.memory_mut::<f32>(), count, POSITIONS / 2, |first, parts| {
        for (start, sums) in
            (first * POSITIONS..).step_by(POSITIONS).zip(parts.chunks_exact_mut(count))
        {
            sums.fill(0.0);
            windows.for_each(start..windows.positions().min(start + POSITIONS), |stretch| {
                // SAFETY: the taps lie in the image, and the positions in `g`.
                unsafe { accumulate(&job, stretch, sums) }
            });
        }
    });
    let total = reduce(Reduce::Sum, parts.clone(), &[0], &Spec::new(&[count], parts.dtype()))?;
    // SAFETY: the caller vouches for `count` dense elements.
    unsafe { total.ptr::<f32>().copy_to_nonoverlapping(result.view.ptr(), count) };
    Ok(())
}

struct Gradient {
    channels: usize,
    image: SyncPtr<f32>,
    g: SyncPtr<f32>,
    /// In the image and in `g`. Hardware does not fetch ahead of reads that skip the other channels.
    next_row: [isize; 2],
}

vectorized!(unsafe fn accumulate(job: &Gradient, stretch: &Stretch, sums: &mut [f32]) = accumulate_with);

#[inline(always)]
unsafe fn accumulate_with<V: Simd>(job: &Gradient, stretch: &Stretch, sums: &mut [f32]) {
    let (whole, rest) = stretch.taps.split_at(stretch.taps.len() / 9 * 9);
    for channel in steps::<V>(job.channels) {
        // SAFETY: these are taps of the stretch, for which the caller vouches.
        unsafe {
            for taps in whole.chunks(9) {
                accumulate_taps::<V, 9>(job, stretch, taps, channel, sums);
            }
            for taps in rest.chunks(3) {
                accumulate_taps::<V, 3>(job, stretch, taps, channel, sums);
            }
        }
    }
}

/// Up to `N` taps share each load of the gradient; a short group repeats its last tap.
#[inline(always)]
unsafe fn accumulate_taps<V: Simd, const N: usize>(
    job: &Gradient,
    stretch: &Stretch,
    taps: &[Tap],
    channel: usize,
    sums: &mut [f32],
) {
    let (channels, left) = (job.channels, job.channels - channel);
    let offsets: [isize; N] = std::array::from_fn(|i| taps[i.min(taps.len() - 1)].0);
    let mut own = [V::zero(); N];
    for position in 0..stretch.count as isize {
        let image = job.image.at(position * stretch.source_step + channel as isize);
        let g = job.g.at(stretch.result + position * stretch.result_step + channel as isize);
        prefetch(image.wrapping_offset(offsets[N - 1] + job.next_row[0]).cast());
        prefetch(g.wrapping_offset(job.next_row[1]).cast());
        // SAFETY: each tap and position has `channels` contiguous elements.
        unsafe {
            let g = V::load_up_to(g, left);
            for (sum, offset) in own.iter_mut().zip(offsets) {
                *sum = V::load_up_to(image.wrapping_offset(offset), left).mul_add(g, *sum);
            }
        }
    }
    for (&(_, tap), sum) in taps.iter().zip(own) {
        let held = &mut sums[tap * channels + channel..(tap + 1) * channels];
        (V::read(held) + sum).write(held);
    }
}
