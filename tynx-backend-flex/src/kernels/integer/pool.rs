//! `pool_quantized`: the greatest or the mean code of each window.

use std::ops::Range;

use tynx_burn::{Buffers, DType, Dims, Result, Settings, Spec, Specs, Window};

use super::image::{Geometry, expect_image};
use super::sink::{ANY, Output, Sink, code};
use crate::primitives::{Primitive, expect, one, operands};
use crate::simd::ints::Ints;
use crate::simd::vectorized;
use crate::tensor::{Tensor, channels_last};
use crate::threads::parallel_ranges;

/// The bytes of the widest vector.
const CHUNK: usize = 64;

#[derive(Debug)]
pub struct Pool {
    window: Window,
    kernel: Dims,
    mean: bool,
    zero: f32,
    gain: f32,
    output: Output,
}

impl Primitive for Pool {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        Ok(Self {
            window: settings.window()?,
            kernel: settings.dims("kernel")?,
            mean: settings.flag("mean")?,
            zero: code(settings, "x_zero")?,
            gain: settings.float("gain")? as f32,
            output: Output::parse(settings)?,
        })
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let [x] = operands(inputs)?;
        expect_image(x)?;
        expect("codes", x, &x.shape, DType::U8)?;
        let size = self.window.output(&x.shape[2..], &self.kernel)?;
        // A window's codes are summed in 32 bits.
        let inside = self.kernel.iter().zip(&x.shape[2..]).map(|(kernel, size)| kernel.min(size));
        let count: usize = inside.product();
        tynx_burn::ensure!(count < 1 << 23, Value, "expected a smaller window, got {count} codes");
        Ok([Spec::new(&[&x.shape[..2], &size].concat(), self.output.dtype)].into())
    }

    fn run(&self, mut inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let (spec, order) = (&outputs[0], channels_last(outputs[0].rank()));
        let x = inputs.swap_remove(0).dense_in(&order)?;
        let result = Tensor::empty_in(spec, order.iter().copied())?;
        let geometry = Geometry::new(&x.spec, &self.kernel, &self.window, spec);
        let (sink, channels) = (Sink::new(&result, self.output, None), spec.shape[1]);
        let cost = channels.saturating_mul(geometry.kernel[0] * geometry.kernel[1]).div_ceil(2);
        parallel_ranges(spec.count() / channels, cost, |pixels| {
            // SAFETY: the pixels are the new result's, and no other task has them.
            unsafe { pool_pixels(self, &geometry, &x, sink, pixels) }
        });
        Ok(one(result))
    }
}

vectorized!(unsafe fn pool_pixels(pool: &Pool, geometry: &Geometry, x: &Tensor, sink: Sink, pixels: Range<usize>) = pixels_of);

/// The first of a window's positions along an axis that is inside the image, and how many are.
#[inline(always)]
fn inside(geometry: &Geometry, axis: usize, output: usize) -> (usize, usize) {
    let (start, step) = (output * geometry.strides[axis], geometry.dilations[axis]);
    let taps_before = |bound: usize| match step {
        1 => bound.saturating_sub(start),
        _ => bound.saturating_sub(start).div_ceil(step),
    };
    let first = taps_before(geometry.before[axis]);
    let end = taps_before(geometry.before[axis] + geometry.size[axis]).min(geometry.kernel[axis]);
    (start + first * step - geometry.before[axis], end.saturating_sub(first))
}

#[inline(always)]
unsafe fn pixels_of<V: Ints>(
    pool: &Pool,
    geometry: &Geometry,
    x: &Tensor,
    sink: Sink,
    pixels: Range<usize>,
) {
    let (codes, channels, [height, width]) = (x.memory::<u8>(), x.shape()[1], geometry.output);
    let row = geometry.size[1] * channels;
    let steps = [geometry.dilations[0] * row, geometry.dilations[1] * channels];
    let taps = geometry.kernel[0] as f32 * geometry.kernel[1] as f32;
    let gain = V::splat(if pool.mean { pool.gain / taps } else { pool.gain });
    let (mut line, mut column) = (pixels.start / width, pixels.start % width);
    let lines = |line: usize| {
        let (top, rows) = inside(geometry, 0, line % height);
        (line / height * geometry.size[0] + top, rows)
    };
    let (mut top, mut rows) = lines(line);
    for pixel in pixels {
        if column == width {
            (line, column) = (line + 1, 0);
            (top, rows) = lines(line);
        }
        let (left, columns) = inside(geometry, 1, column);
        column += 1;
        let corner = top * row + left * channels;
        let zeros = -(pool.zero as i32) * if pool.mean { (rows * columns) as i32 } else { 1 };
        // The greatest is found among bytes, so a vector takes four times as many channels.
        let in_bytes = if pool.mean { 0 } else { channels - channels % CHUNK };
        for channel in (0..in_bytes).step_by(CHUNK) {
            let mut greatest = [0; CHUNK];
            for y in 0..rows {
                for x in 0..columns {
                    let next = &codes[corner + y * steps[0] + x * steps[1] + channel..][..CHUNK];
                    greatest.iter_mut().zip(next).for_each(|(most, &code)| *most = code.max(*most));
                }
            }
            for at in (0..CHUNK).step_by(V::LANES) {
                // SAFETY: a chunk is whole vectors, and the caller vouches for this pixel.
                unsafe {
                    let total = V::load_bytes(greatest.as_ptr().add(at), V::LANES);
                    let value = total.add_ints(V::splat_int(zeros)).to_floats() * gain;
                    sink.put::<V, ANY>(value, pixel * channels + channel + at, V::LANES);
                }
            }
        }
        for channel in (in_bytes..channels).step_by(V::LANES) {
            let (count, mut pooled) = (channels - channel, V::zero());
            for y in 0..rows {
                for x in 0..columns {
                    let at = corner + y * steps[0] + x * steps[1] + channel;
                    // SAFETY: the position is inside the image, and has `count` more channels.
                    let next = unsafe { V::load_bytes(codes.as_ptr().add(at), count) };
                    pooled = if pool.mean {
                        pooled.add_ints(next)
                    } else {
                        pooled.max(next.to_floats())
                    };
                }
            }
            let total = if pool.mean { pooled } else { pooled.to_ints() };
            let value = total.add_ints(V::splat_int(zeros)).to_floats() * gain;
            // SAFETY: the caller vouches for this pixel.
            unsafe { sink.put::<V, ANY>(value, pixel * channels + channel, count) };
        }
    }
}
