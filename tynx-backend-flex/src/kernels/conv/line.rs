//! Correlations along one axis at stride 1 by Winograd's algorithm, with about half the products.
//!
//! Four positions and four taps meet in seven points. A longer kernel is cut into segments of four
//! taps, and each segment reads the next tile's points, so the input is transformed only once. With
//! a dilation, a tile takes every so-manyth position, and as many tiles are interleaved.

use std::ops::Range;

use smallvec::SmallVec;
use tynx_burn::Result;

use super::{Filters, Output, Source};
use crate::kernels::gemm::micro::{Kernels, Panel, TILE_ROWS};
use crate::kernels::gemm::{Finish, Words};
use crate::kernels::window::{Slide, Windows};
use crate::memory::{Block, Scratch};
use crate::packed::Form;
use crate::simd::{Simd, steps, vectorized};
use crate::threads::{self, SyncPtr, parallel, parallel_ranges};

const TILE: usize = 4;
/// The last point is infinity, which meets only the last tap of a segment.
const POINTS: usize = 2 * TILE - 1;
const ROOTS: [f32; POINTS - 1] = [0.0, 1.0, -1.0, 2.0, -2.0, 0.5];
/// The most tiles of a task, whose points then stay in L2.
const TASK_TILES: usize = 96;
/// Transformed filters are kept beside the plain ones, so large layers would cost much memory.
const MAX_WEIGHTS: usize = 1 << 19;

/// For each point, the coefficients of the polynomial whose roots are all the other finite ones.
const INPUT: [[f32; POINTS]; POINTS] = [
    [-2.0, 4.0, 2.5, -5.0, -0.5, 1.0, 0.0],
    [0.0, 2.0, -2.0, -4.5, 0.5, 1.0, 0.0],
    [0.0, -2.0, 6.0, -3.5, -1.5, 1.0, 0.0],
    [0.0, 1.0, -1.5, -2.0, 1.5, 1.0, 0.0],
    [0.0, -1.0, 2.5, 0.0, -2.5, 1.0, 0.0],
    [0.0, 4.0, 0.0, -5.0, 0.0, 1.0, 0.0],
    [0.0, -2.0, 4.0, 2.5, -5.0, -0.5, 1.0],
];
/// For each position, the points to its power.
const OUTPUT: [[f32; POINTS]; TILE] = [
    [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.0],
    [0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 0.0],
    [0.0, 1.0, 1.0, 4.0, 4.0, 0.25, 0.0],
    [0.0, 1.0, -1.0, 8.0, -8.0, 0.125, 1.0],
];

/// How many segments of a kernel meet a point.
fn segments(kernel: usize, point: usize) -> usize {
    if point == POINTS - 1 { kernel / TILE } else { kernel.div_ceil(TILE) }
}

/// Whether it beats the direct product, with filters that are small beside the images.
pub fn suits(windows: &Windows, filters: &Filters) -> bool {
    let [Slide { kernel, step: 1, dilation, count, .. }] = windows.axes[..] else { return false };
    let (inputs, outputs) = (filters.inputs(), filters.outputs());
    let weights = POINTS * segments(kernel, 0) * inputs * outputs;
    // The tiles beyond a task's own, which it transforms for its later segments.
    let halo = segments(kernel, 0).saturating_sub(1) * dilation;
    (3..=32).contains(&kernel)
        && filters.groups() == 1
        && inputs.min(outputs) >= 32
        && halo <= TASK_TILES / 2
        && count >= 16 * TILE * dilation.max(2)
        && weights <= MAX_WEIGHTS.min(4 * windows.positions() * (inputs + outputs))
}

/// Lays the transformed filters out as `[panel, point, segment, input, output in the panel]`.
fn pack_filters(filters: &Filters) -> Result<Block> {
    let (kernels, inputs, outputs) = (Kernels::get(), filters.inputs(), filters.outputs());
    let view = filters.view.clone().contiguous()?;
    let (taps, kernel) = (view.memory::<f32>(), view.shape()[1]);
    let depth = segments(kernel, 0) * inputs;
    let mut block = Block::floats(POINTS * depth * kernels.padded(outputs))?;
    block.slice_mut::<f32>().fill(0.0);
    let to = SyncPtr(block.ptr::<f32>());
    let factors: [[f32; TILE]; POINTS] = std::array::from_fn(|point| {
        let Some(&root) = ROOTS.get(point) else { return [0.0, 0.0, 0.0, 1.0] };
        let scale: f32 = ROOTS.iter().filter(|&&other| other != root).map(|x| root - x).product();
        [1.0, root, root * root, root * root * root].map(|power| power / scale)
    });
    parallel_ranges(depth, POINTS * outputs, |rows| {
        for row in rows {
            let (first, input) = (row / inputs * TILE, row % inputs);
            for column in (0..outputs).step_by(kernels.width) {
                let count = kernels.width.min(outputs - column);
                for (point, factors) in factors.iter().enumerate() {
                    let at =
                        column * POINTS * depth + (point * depth + row) * kernels.padded(count);
                    // SAFETY: these elements are in the block, and no other row has them.
                    let sums = unsafe { std::slice::from_raw_parts_mut(to.at(at as isize), count) };
                    for (tap, factor) in (first..kernel).zip(factors).filter(|(_, x)| **x != 0.0) {
                        let weights = &taps[(tap * inputs + input) * outputs + column..];
                        sums.iter_mut().zip(weights).for_each(|(sum, x)| *sum += factor * x);
                    }
                }
            }
        }
    });
    Ok(block)
}

/// # Safety
/// As for [`super::correlate`]. The source's channels must be contiguous, and it must pass [`suits`].
pub unsafe fn correlate(source: &Source, filters: &Filters, output: Output) -> Result<()> {
    let packed = filters.packed(Form::Winograd, 1, || pack_filters(filters))?;
    let (windows, slide) = (&source.windows, source.windows.axes[0]);
    let tiles = slide.count.div_ceil(TILE * slide.dilation) * slide.dilation;
    let groups = tiles.div_ceil(TILE_ROWS);
    let blocks = tiles.div_ceil(TASK_TILES).next_multiple_of(threads::count()).min(groups);
    let edge = |block: usize| tiles.min(groups * block / blocks * TILE_ROWS);
    let (image, weights) = (SyncPtr(source.image.ptr::<f32>()), SyncPtr(packed.ptr::<f32>()));
    let (inputs, outputs) = (filters.inputs(), filters.outputs());
    parallel(windows.batch * blocks, |task| {
        let (index, block) = ((task / blocks) as isize, task % blocks);
        let (image, result) =
            (image.at(index * windows.source_stride), index * windows.result_stride);
        let line = Line { slide, image, weights: weights.at(0), inputs, outputs, result, output };
        // SAFETY: the caller vouches for the memory, and the tasks' tiles are disjoint.
        unsafe { line.run(edge(block)..edge(block + 1)) };
    });
    Ok(())
}

/// One image of the batch.
struct Line {
    slide: Slide,
    image: *const f32,
    weights: *const f32,
    inputs: usize,
    outputs: usize,
    /// The offset of its first position in the output.
    result: isize,
    output: Output,
}

/// A matrix for each point, with a row for each of some tiles.
struct Points {
    start: *mut f32,
    tiles: Range<usize>,
    row_len: usize,
}

impl Points {
    /// The extra line keeps the matrices in different sets of the cache.
    fn stride(tiles: usize, row_len: usize) -> usize {
        ((tiles * row_len).div_ceil(16) | 1) * 16
    }

    #[inline(always)]
    fn at(&self, point: usize, row: usize) -> *mut f32 {
        let stride = Self::stride(self.tiles.len(), self.row_len);
        self.start.wrapping_add(point * stride + row * self.row_len)
    }

    fn rows(&self, count: usize) -> SmallVec<[isize; TASK_TILES]> {
        (0..count).map(|row| (row * self.row_len) as isize).collect()
    }
}

impl Line {
    #[inline(always)]
    fn first_position(&self, tile: usize) -> usize {
        tile + tile / self.slide.dilation * (TILE - 1) * self.slide.dilation
    }

    /// # Safety
    /// No other thread may write the positions of these tiles.
    unsafe fn run(&self, tiles: Range<usize>) {
        let (kernels, Slide { kernel, dilation, .. }) = (Kernels::get(), self.slide);
        let (most, inputs) = (segments(kernel, 0), self.inputs);
        let read = tiles.start..tiles.end + (most - 1) * dilation;
        let mut a = Scratch::new(POINTS * Points::stride(read.len(), inputs));
        let mut c = Scratch::new(POINTS * Points::stride(tiles.len(), kernels.width));
        let a = Points { start: a.as_mut_ptr(), tiles: read, row_len: inputs };
        let sums = Points { start: c.as_mut_ptr(), tiles, row_len: kernels.width };
        let (a_rows, c_rows) = (a.rows(sums.tiles.len()), sums.rows(sums.tiles.len()));
        let stretches: SmallVec<[_; 8]> =
            (0..most).map(|segment| ((segment * dilation * inputs) as isize, inputs)).collect();
        // SAFETY: reads of the image are clipped to it, and the scratch has each tile's rows.
        unsafe { to_points(self, &a) };
        for column in (0..self.outputs).step_by(kernels.width) {
            let columns = kernels.width.min(self.outputs - column);
            let matrix = most * inputs * kernels.padded(columns);
            for point in 0..POINTS {
                let b = self.weights.wrapping_add(column * POINTS * most * inputs + point * matrix);
                let panel = Panel {
                    a: a.at(point, 0),
                    a_step: 1,
                    segments: &stretches[..segments(kernel, point)],
                    b,
                    b_step: kernels.padded(columns),
                    columns,
                    c: sums.at(point, 0),
                    accumulate: false,
                    finish: Finish::NONE,
                    words: Words::Floats,
                    next: b.wrapping_add(matrix),
                };
                // SAFETY: these are one point's matrices in the scratch and in the packed filters.
                unsafe { kernels.sweep(&panel, &a_rows, &c_rows) };
            }
            // SAFETY: writes are clipped to the result, and the caller vouches for them.
            unsafe { from_points(self, &sums, column, columns) };
        }
    }
}

/// The factors are constants, so that only those which aren't zero cost anything.
#[inline(always)]
fn combined<V: Simd>(factors: &[f32; POINTS], x: &[V; POINTS]) -> V {
    let mut sum = V::zero();
    for i in 0..POINTS {
        if factors[i] != 0.0 {
            sum = x[i].mul_add(V::splat(factors[i]), sum);
        }
    }
    sum
}

vectorized!(unsafe fn to_points(line: &Line, points: &Points) = to_points_with);

#[inline(always)]
unsafe fn to_points_with<V: Simd>(line: &Line, points: &Points) {
    let Slide { origin, dilation, size, source_stride, .. } = line.slide;
    for (row, tile) in points.tiles.clone().enumerate() {
        let first = origin + line.first_position(tile) as isize;
        for channel in steps::<V>(line.inputs) {
            let (left, mut x) = (line.inputs - channel, [V::zero(); POINTS]);
            for (i, x) in x.iter_mut().enumerate() {
                let place = first + (i * dilation) as isize;
                if (place as usize) < size {
                    let pixel = line.image.wrapping_offset(place * source_stride);
                    // SAFETY: the pixel is in the image, and has `left` channels from here.
                    *x = unsafe { V::load_up_to(pixel.add(channel), left) };
                }
            }
            macro_rules! each {
                ($($point:literal)+) => {$(
                    let to = points.at($point, row).wrapping_add(channel);
                    // SAFETY: the row has as many channels.
                    unsafe { combined(&INPUT[$point], &x).store_up_to(to, left) };
                )+};
            }
            each!(0 1 2 3 4 5 6);
        }
    }
}

vectorized!(unsafe fn from_points(
    line: &Line, points: &Points, column: usize, columns: usize,
) = from_points_with);

#[inline(always)]
unsafe fn from_points_with<V: Simd>(line: &Line, points: &Points, column: usize, columns: usize) {
    let (Slide { count, dilation, result_stride, .. }, output) = (line.slide, line.output);
    for (row, tile) in points.tiles.clone().enumerate() {
        let first = line.first_position(tile);
        for own in steps::<V>(columns) {
            let (left, mut x) = (columns - own, [V::zero(); POINTS]);
            for (point, x) in x.iter_mut().enumerate() {
                // SAFETY: the row has `columns` sums.
                *x = unsafe { V::load_up_to(points.at(point, row).add(own), left) };
            }
            macro_rules! each {
                ($($i:literal)+) => {$(
                    let position = first + usize::wrapping_mul($i, dilation);
                    if position < count {
                        let at = line.result + position as isize * result_stride;
                        let (sum, channel) = (combined(&OUTPUT[$i], &x), column + own);
                        // SAFETY: the position is one of the output's, which has these channels.
                        unsafe {
                            let to = output.start.at(at + channel as isize);
                            output.finish.apply(sum, at, channel, left).store_up_to(to, left);
                        }
                    }
                )+};
            }
            each!(0 1 2 3);
        }
    }
}
