//! Windows that slide over channels-last images, with any number of spatial axes.

use std::ops::Range;

use smallvec::SmallVec;
use tynx_burn::Window;

use crate::tensor::Tensor;

/// How a kernel slides along one spatial axis.
#[derive(Clone, Copy)]
pub struct Slide {
    /// The size of the source, and its stride in memory.
    pub size: usize,
    pub source_stride: isize,
    /// The number of positions, and their stride in the memory of the result.
    pub count: usize,
    pub result_stride: isize,
    pub kernel: usize,
    pub step: usize,
    pub dilation: usize,
    /// The index in the source of the first position's first tap; negative in the padding.
    pub origin: isize,
}

impl Slide {
    /// One past the last index of the source that a tap reaches.
    pub fn end(&self) -> isize {
        self.origin
            + ((self.count - 1) * self.step + (self.kernel - 1) * self.dilation + 1) as isize
    }

    /// The index of a position's first tap, and those of its taps that lie in the source.
    #[inline]
    pub fn taps(&self, position: usize) -> (isize, Range<usize>) {
        let first = self.origin + (position * self.step) as isize;
        let taps_below = |index: isize| match (index - first).max(0) as usize {
            distance if self.dilation == 1 => distance.min(self.kernel),
            distance => distance.div_ceil(self.dilation).min(self.kernel),
        };
        (first, taps_below(0)..taps_below(self.size as isize))
    }
}

/// A tap inside the source: its offset there, and its index in the flattened kernel.
pub type Tap = (isize, usize);

/// Positions that follow on along the last axis, and whose windows have the same taps inside.
pub struct Stretch<'a> {
    /// The taps of the first position.
    pub taps: &'a [Tap],
    pub result: isize,
    pub count: usize,
    /// From one position to the next.
    pub source_step: isize,
    pub result_step: isize,
}

#[derive(Clone)]
pub struct Windows {
    pub batch: usize,
    /// From one image to the next.
    pub source_stride: isize,
    pub result_stride: isize,
    pub axes: SmallVec<[Slide; 3]>,
}

impl Windows {
    pub fn new(source: &Tensor, result: &Tensor, kernel: &[usize], window: &Window) -> Self {
        let slide = |axis: usize| {
            let ((size, source_stride), (count, result_stride)) =
                (source.dim(axis + 2), result.dim(axis + 2));
            let (step, dilation) = (window.strides[axis], window.dilations[axis]);
            let origin = -(window.pads_before[axis] as isize);
            Slide {
                size,
                source_stride,
                count,
                result_stride,
                kernel: kernel[axis],
                step,
                dilation,
                origin,
            }
        };
        let axes = (0..kernel.len()).map(slide).collect();
        Self {
            batch: source.shape()[0],
            source_stride: source.strides[0],
            result_stride: result.strides[0],
            axes,
        }
    }

    pub fn last(&self) -> &Slide {
        &self.axes[self.axes.len() - 1]
    }

    /// The taps of a whole window.
    pub fn taps(&self) -> usize {
        self.axes.iter().fold(1, |taps, axis| taps.saturating_mul(axis.kernel))
    }

    pub fn positions(&self) -> usize {
        self.axes.iter().map(|axis| axis.count).product::<usize>() * self.batch
    }

    /// Visits a range of positions, counted over all images, in order.
    pub fn for_each(&self, positions: Range<usize>, mut visit: impl FnMut(&Stretch)) {
        let (last, outer) = (self.last(), &self.axes[..self.axes.len() - 1]);
        let (mut line, mut grown, mut taps) = (Vec::<Tap>::new(), Vec::new(), Vec::new());
        let mut next = positions.start;
        while next < positions.end {
            // The taps that every position of this row has along the outer axes.
            let (mut row, mut column) = (next / last.count, next % last.count);
            let (mut result, mut below) = (0, last.kernel);
            line.clear();
            line.push((0, 0));
            for axis in outer.iter().rev() {
                let (first, inside) = axis.taps(row % axis.count);
                result += (row % axis.count) as isize * axis.result_stride;
                grown.clear();
                for tap in inside {
                    let offset = (first + (tap * axis.dilation) as isize) * axis.source_stride;
                    grown.extend(line.iter().map(|&(inner, index)| {
                        (offset + inner, tap.wrapping_mul(below).wrapping_add(index))
                    }));
                }
                std::mem::swap(&mut line, &mut grown);
                (row, below) = (row / axis.count, below.wrapping_mul(axis.kernel));
            }
            let (image, result) =
                (row as isize * self.source_stride, result + row as isize * self.result_stride);
            let end = last.count.min(column + positions.end - next);
            next += end - column;
            while column < end {
                let (first, inside) = last.taps(column);
                let room =
                    last.size as isize - 1 - first - ((last.kernel - 1) * last.dilation) as isize;
                let count = if inside.len() == last.kernel {
                    (room as usize / last.step + 1).min(end - column)
                } else {
                    1
                };
                taps.clear();
                for &(offset, index) in &line {
                    let along =
                        |tap: usize| (first + (tap * last.dilation) as isize) * last.source_stride;
                    taps.extend(
                        inside
                            .clone()
                            .map(|tap| (image + offset + along(tap), index.wrapping_add(tap))),
                    );
                }
                visit(&Stretch {
                    taps: &taps,
                    result: result + column as isize * last.result_stride,
                    count,
                    source_step: last.step as isize * last.source_stride,
                    result_step: last.result_stride,
                });
                column += count;
            }
        }
    }
}
