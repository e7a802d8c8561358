//! Pooling of images that lie plane by plane, vectorised along their rows.
//!
//! A sum and a maximum both separate: the rows under a window are combined first, then its columns.

use tynx_burn::{Result, Spec};

use super::window::Slide;
use crate::memory::Scratch;
use crate::simd::{MAX_LANES, Simd, for_vectors, steps, vectorized};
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
        && (x.is_contiguous() || x.shape()[1] <= 2)
        && across.step <= 2
        && across.count >= 8
        && padded <= 2 * across.size as isize
}

pub fn pool(x: Tensor, axes: &[Slide], weight: Option<f32>, spec: &Spec) -> Result<Tensor> {
    let (x, across) = (x.contiguous()?, axes[axes.len() - 1]);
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
    let Planes { x, down, across, weight } = *planes;
    let (width, before) = (across.size, -across.origin as usize);
    let reach = (across.kernel - 1) * across.dilation;
    let pitch = before + width.max(across.end().max(0) as usize) + 2 * MAX_LANES;
    let (rows, neutral) = ((BAND / pitch).max(1), if SUMS { 0.0 } else { f32::NEG_INFINITY });
    let mut band = Scratch::new(rows * pitch);
    band.fill(neutral);
    let (neutral, weight) = (V::splat(neutral), V::splat(weight.unwrap_or(1.0)));
    let (mut plane, mut row) = (first / down.count, first % down.count);
    for out in out.chunks_mut(rows * across.count) {
        for line in band.chunks_exact_mut(pitch).take(out.len() / across.count) {
            let (top, taps) = down.taps(row);
            let start =
                |tap: usize| plane * down.size + (top + (tap * down.dilation) as isize) as usize;
            let source = match taps.is_empty() {
                true => &[],
                false => &x[start(taps.start) * width..(start(taps.end - 1) + 1) * width],
            };
            let (line, apart) = (&mut line[before..][..width + V::LANES], down.dilation * width);
            for_vectors::<V>(
                0..width,
                #[inline(always)]
                |columns| {
                    let mut result = neutral;
                    for at in (0..taps.len()).map(|tap| tap * apart + columns.start) {
                        // SAFETY: `source` runs from the first tap's row to the end of the last one's.
                        let value =
                            unsafe { V::load_up_to(source.as_ptr().add(at), columns.len()) };
                        result = combined::<V, SUMS>(result, value);
                    }
                    let line = &mut line[columns.start..][..V::LANES];
                    result.first_or(columns.len(), neutral).write(line);
                },
            );
            (plane, row) = if row + 1 == down.count { (plane + 1, 0) } else { (plane, row + 1) };
        }
        for (out, line) in out.chunks_exact_mut(across.count).zip(band.chunks_exact(pitch)) {
            for column in steps::<V>(across.count) {
                let source = line[column * across.step..][..reach + 2 * V::LANES].as_ptr();
                let mut halves = [neutral; 2];
                for at in (0..across.kernel).map(|tap| tap * across.dilation) {
                    // SAFETY: `source` has two vectors from the last tap on.
                    let [low, high] =
                        unsafe { [V::load(source.add(at)), V::load(source.add(at + V::LANES))] };
                    halves[0] = combined::<V, SUMS>(halves[0], low);
                    if across.step == 2 {
                        halves[1] = combined::<V, SUMS>(halves[1], high);
                    }
                }
                let result = if across.step == 2 { halves[0].evens(halves[1]) } else { halves[0] };
                (result * weight).write(&mut out[column..]);
            }
        }
    }
}
