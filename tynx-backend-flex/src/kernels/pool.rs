//! Pooling and its gradients, vectorised over channels.

use tynx_burn::{Result, Spec, Window};

use super::planar_pool;
use super::window::{Stretch, Windows};
use crate::simd::{Simd, steps, vectorized};
use crate::tensor::{Tensor, channels_last};
use crate::threads::{SyncPtr, parallel_ranges};

/// The channels of one image that a task of a gradient owns.
const CHANNEL_BLOCK: usize = 64;

#[derive(Clone, Copy)]
struct Pool {
    /// The weight of each tap of an average, or `None` for a maximum.
    weight: Option<f32>,
    channels: usize,
    x: SyncPtr<f32>,
    /// The result, or its gradient.
    y: SyncPtr<f32>,
    dx: SyncPtr<f32>,
}

pub fn pool(
    x: Tensor,
    average: bool,
    kernel: &[usize],
    window: &Window,
    spec: &Spec,
) -> Result<Tensor> {
    let order = channels_last(spec.rank());
    let result = Tensor::empty_in(spec, order.iter().copied())?;
    let as_given = Windows::new(&x, &result, kernel, window);
    let weight = average.then(|| 1.0 / as_given.taps() as f32);
    if planar_pool::suits(&x, &as_given.axes) {
        drop(result);
        return planar_pool::pool(x, &as_given.axes, weight, spec);
    }
    let x = x.dense_in(&order)?;
    let (windows, channels) = (Windows::new(&x, &result, kernel, window), spec.shape[1]);
    let pool = Pool {
        weight,
        channels,
        x: SyncPtr(x.ptr()),
        y: SyncPtr(result.ptr()),
        dx: SyncPtr(std::ptr::null_mut()),
    };
    parallel_ranges(
        windows.positions(),
        channels.max(16).saturating_mul(windows.taps()) / 2,
        |positions| {
            // SAFETY: the taps lie in `x`, and no other task has these positions of the new result.
            windows.for_each(positions, |stretch| unsafe { forward(&pool, stretch) });
        },
    );
    Ok(result)
}

vectorized!(unsafe fn forward(pool: &Pool, stretch: &Stretch) = forward_with);

#[inline(always)]
unsafe fn forward_with<V: Simd>(pool: &Pool, stretch: &Stretch) {
    let Pool { weight, channels, x, y, .. } = *pool;
    for position in 0..stretch.count as isize {
        let (x, y) = (
            x.at(position * stretch.source_step),
            y.at(stretch.result + position * stretch.result_step),
        );
        for channel in steps::<V>(channels) {
            let (x, left) = (x.wrapping_add(channel), channels - channel);
            let mut result = V::splat(if weight.is_some() { 0.0 } else { f32::NEG_INFINITY });
            for &(tap, _) in stretch.taps {
                // SAFETY: each tap has `channels` contiguous elements.
                let value = unsafe { V::load_up_to(x.wrapping_offset(tap), left) };
                result = if weight.is_some() { result + value } else { value.maximum(result) };
            }
            // SAFETY: so has each position of the result.
            unsafe { (result * V::splat(weight.unwrap_or(1.0))).store_up_to(y.add(channel), left) };
        }
    }
}

/// The gradient of a maximum if `x` is given, or else of an average.
pub fn pool_backward(
    g: Tensor,
    x: Option<Tensor>,
    kernel: &[usize],
    window: &Window,
    spec: &Spec,
) -> Result<Tensor> {
    let order = channels_last(spec.rank());
    let (g, x) = (g.dense_in(&order)?, x.map(|x| x.dense_in(&order)).transpose()?);
    let result = Tensor::empty_in(spec, order.iter().copied())?;
    let (windows, channels) = (Windows::new(&result, &g, kernel, window), spec.shape[1]);
    let weight = x.is_none().then(|| 1.0 / windows.taps() as f32);
    let [x, y, dx] =
        [x.as_ref().unwrap_or(&result), &g, &result].map(|tensor| SyncPtr(tensor.ptr::<f32>()));
    let (blocks, positions) =
        (channels.div_ceil(CHANNEL_BLOCK), windows.positions() / windows.batch);
    let pixels = spec.count() / (windows.batch * channels);
    parallel_ranges(
        windows.batch * blocks,
        (positions * CHANNEL_BLOCK).saturating_mul(windows.taps()),
        |tasks| {
            for (image, first) in tasks.map(|task| (task / blocks, task % blocks * CHANNEL_BLOCK)) {
                let [x, y, block] = [x, y, dx].map(|start| SyncPtr(start.at(first as isize)));
                let pool =
                    Pool { weight, channels: CHANNEL_BLOCK.min(channels - first), x, y, dx: block };
                // SAFETY: no other task has these channels of this image. `x` and the result are laid
                // out alike, and the taps lie in both.
                unsafe {
                    for pixel in image * pixels..(image + 1) * pixels {
                        block.slice(pixel * channels, pool.channels).fill(0.0);
                    }
                    windows.for_each(image * positions..(image + 1) * positions, |stretch| {
                        backward(&pool, stretch)
                    });
                }
            }
        },
    );
    Ok(result)
}

vectorized!(unsafe fn backward(pool: &Pool, stretch: &Stretch) = backward_with);

#[inline(always)]
unsafe fn backward_with<V: Simd>(pool: &Pool, stretch: &Stretch) {
    let Pool { weight, channels, x, y, dx } = *pool;
    let zero = V::zero();
    for position in 0..stretch.count as isize {
        for channel in steps::<V>(channels) {
            let (at, left) =
                (position * stretch.source_step + channel as isize, channels - channel);
            // SAFETY: each tap, and each position of the gradient, has `channels` contiguous elements.
            unsafe {
                let mut g = V::load_up_to(
                    y.at(stretch.result + position * stretch.result_step + channel as isize),
                    left,
                );
                let mut peak = V::splat(f32::NEG_INFINITY);
                if weight.is_none() {
                    for &(tap, _) in stretch.taps {
                        peak = V::load_up_to(x.at(at + tap), left).maximum(peak);
                    }
                }
                for &(tap, _) in stretch.taps {
                    let share = match weight {
                        Some(weight) => g * V::splat(weight),
                        None => {
                            // Only the peak, or a NaN, is neither below the peak nor beside a NaN.
                            let value = V::load_up_to(x.at(at + tap), left);
                            let missed = V::select(peak.eq(peak), peak, V::splat(f32::INFINITY));
                            let below = V::select(
                                peak.eq(peak),
                                value,
                                V::select(value.eq(value), zero, value),
                            )
                            .lt(missed);
                            let share = V::select(below, zero, g);
                            g = V::select(below, g, zero);
                            share
                        }
                    };
                    (V::load_up_to(dx.at(at + tap), left) + share)
                        .store_up_to(dx.at(at + tap), left);
                }
            }
        }
    }
}
