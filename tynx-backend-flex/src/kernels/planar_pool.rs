//! Pooling of images that lie plane by plane, vectorised along their rows.
//!
//! A sum and a maximum both separate: the rows under a window are combined first, then its columns.

use tynx_burn::{Result, Spec};

use super::window::Slide;
use crate::memory::Scratch;
use crate::simd::{MAX_LANES, Simd, steps, vectorized};
use crate::tensor::Tensor;
use crate::threads::parallel_rows;

/// Rows are combined this many floats ahead, so that no load waits on a store that it straddles.
const BAND: usize = 2048;

struct Planes<'a> {
    x: &'a [f32],
    down: Slide,
    across: Slide,
    /// The weight of each tap of an average, or `None` for a maximum.
    weight: Option<f32>,
}

/// Whether this beats turning the image to channels last, and filling vectors with its channels.
pub fn suits(x: &Tensor, axes: &[Slide]) -> bool {
    let across = &axes[axes.len() - 1];
    let padded = across.end().max(across.size as isize) - across.origin;
    axes.len() <= 2
        && x.is_contiguous()
        && across.step <= 2
        && across.count >= 8
        && padded <= 2 * across.size as isize
}

pub fn pool(x: &Tensor, axes: &[Slide], weight: Option<f32>, spec: &Spec) -> Result<Tensor> {
    let across = axes[axes.len() - 1];
    let one_row = Slide { size: 1, count: 1, kernel: 1, origin: 0, ..across };
    let down = if axes.len() == 2 { axes[0] } else { one_row };
    let (planes, mut result) =
        (Planes { x: x.memory(), down, across, weight }, Tensor::empty(spec)?);
    let cost = (down.kernel + across.kernel) * across.step;
    parallel_rows(result.memory_mut(), across.count, cost, |first, out| match weight {
        Some(_) => average_rows(&planes, first, out),
        None => maximum_rows(&planes, first, out),
    });
    Ok(result)
}

vectorized!(fn average_rows(planes: &Planes, first: usize, out: &mut [f32]) = averages);
vectorized!(fn maximum_rows(planes: &Planes, first: usize, out: &mut [f32]) = maxima);

#[inline(always)]
fn averages<V: Simd>(planes: &Planes, first: usize, out: &mut [f32]) {
    pooled::<V, true>(planes, first, out);
}

#[inline(always)]
fn maxima<V: Simd>(planes: &Planes, first: usize, out: &mut [f32]) {
    pooled::<V, false>(planes, first, out);
}

#[inline(always)]
fn combined<V: Simd, const SUMS: bool>(so_far: V, value: V) -> V {
    if SUMS { so_far + value } else { value.maximum(so_far) }
}

#[inline(always)]
fn pooled<V: Simd, const SUMS: bool>(planes: &Planes, first: usize, out: &mut [f32]) {
    let Planes { x, down, across, weight } = planes;
    let (width, before) = (across.size, -across.origin as usize);
    let pitch = before + width.max(across.end().max(0) as usize) + 2 * MAX_LANES;
    let (rows, neutral) = ((BAND / pitch).max(1), if SUMS { 0.0 } else { f32::NEG_INFINITY });
    let mut band = Scratch::new(rows * pitch);
    band.fill(neutral);
    let (neutral, weight) = (V::splat(neutral), V::splat(weight.unwrap_or(1.0)));
    let (mut plane, mut row) = (first / down.count, first % down.count);
    for out in out.chunks_mut(rows * across.count) {
        for line in band.chunks_exact_mut(pitch).take(out.len() / across.count) {
            let (top, taps) = down.taps(row);
            for column in steps::<V>(width) {
                let mut result = neutral;
                for tap in taps.clone() {
                    let at = plane * down.size + (top + (tap * down.dilation) as isize) as usize;
                    let source = &x[at * width + column..(at + 1) * width];
                    result = combined::<V, SUMS>(result, V::read(source));
                }
                result.first_or(width - column, neutral).write(&mut line[before + column..]);
            }
            (plane, row) = if row + 1 == down.count { (plane + 1, 0) } else { (plane, row + 1) };
        }
        for (out, line) in out.chunks_exact_mut(across.count).zip(band.chunks_exact(pitch)) {
            for column in steps::<V>(across.count) {
                let mut halves = [neutral; 2];
                for tap in 0..across.kernel {
                    let source = &line[column * across.step + tap * across.dilation..];
                    halves[0] = combined::<V, SUMS>(halves[0], V::read(source));
                    if across.step == 2 {
                        halves[1] = combined::<V, SUMS>(halves[1], V::read(&source[V::LANES..]));
                    }
                }
                let result = if across.step == 2 { halves[0].evens(halves[1]) } else { halves[0] };
                (result * weight).write(&mut out[column..]);
            }
        }
    }
}
