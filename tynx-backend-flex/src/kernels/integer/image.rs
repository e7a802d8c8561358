//! Images of codes, and windows over them. One spatial axis counts as two, the first of size 1.

use std::ops::Range;

use tynx_burn::{DType, Result, Spec, Window, ensure};

use crate::tensor::Tensor;

/// Each pair is along the height, then the width.
#[derive(Clone, Copy)]
pub struct Geometry {
    pub size: [usize; 2],
    pub kernel: [usize; 2],
    pub strides: [usize; 2],
    pub dilations: [usize; 2],
    pub before: [usize; 2],
    pub output: [usize; 2],
}

fn pair<T: Copy>(values: &[T], filler: T) -> [T; 2] {
    match *values {
        [height, width] => [height, width],
        _ => [filler, values[0]],
    }
}

pub fn expect_image(x: &Spec) -> Result<()> {
    ensure!(
        (3..=4).contains(&x.rank()) && x.count() > 0,
        Value,
        "expected a 1-d or 2-d image, got {x}"
    );
    Ok(())
}

impl Geometry {
    pub fn new(x: &Spec, kernel: &[usize], window: &Window, result: &Spec) -> Self {
        Self {
            size: pair(&x.shape[2..], 1),
            kernel: pair(kernel, 1),
            strides: pair(&window.strides, 1),
            dilations: pair(&window.dilations, 1),
            before: pair(&window.pads_before, 0),
            output: pair(&result.shape[2..], 1),
        }
    }

    /// How many padded positions `outputs` neighbouring windows read along an axis.
    pub fn reach(&self, axis: usize, outputs: usize) -> usize {
        (outputs - 1) * self.strides[axis] + (self.kernel[axis] - 1) * self.dilations[axis] + 1
    }

    pub fn has_padding(&self) -> bool {
        (0..2).any(|axis| {
            self.before[axis] > 0 || self.reach(axis, self.output[axis]) > self.size[axis]
        })
    }
}

/// An image in any layout, read as unsigned codes.
#[derive(Clone, Copy)]
pub struct Image {
    start: *const u8,
    pub channels: usize,
    size: [usize; 2],
    /// Of the batch, the channels, the rows and the columns.
    strides: [isize; 4],
    /// 128 for signed codes.
    flip: u8,
    pub zero: u8,
}

// SAFETY: it is only read, through `unsafe` methods.
unsafe impl Sync for Image {}

pub fn flip_of(codes: &Tensor) -> u8 {
    if codes.dtype() == DType::I8 { 128 } else { 0 }
}

impl Image {
    /// `zero` is in the dtype of `x`.
    pub fn new(x: &Tensor, zero: u8) -> Self {
        let ([rows, columns], flip) = (pair(&x.strides[2..], 0), flip_of(x));
        let strides = [x.strides[0], x.strides[1], rows, columns];
        let (channels, size) = (x.shape()[1], pair(&x.shape()[2..], 1));
        Self { start: x.ptr(), channels, size, strides, flip, zero: zero ^ flip }
    }

    /// Writes `rows` of one padded image, each `width` pixels with the channels last.
    ///
    /// # Safety
    /// The tensor must be alive, and have this `image`.
    pub unsafe fn copy_rows<T: Copy + From<u8>>(
        &self,
        image: usize,
        rows: Range<usize>,
        (before, width): ([usize; 2], usize),
        out: &mut [T],
    ) {
        let (channels, zero, flip) = (self.channels, T::from(self.zero), self.flip);
        let [image_stride, channel_stride, row_stride, column_stride] = self.strides;
        let left = before[1].min(width);
        let columns = self.size[1].min(width - left);
        for (row, out) in rows.zip(out.chunks_exact_mut(width * channels)) {
            let Some(row) = row.checked_sub(before[0]).filter(|&row| row < self.size[0]) else {
                out.fill(zero);
                continue;
            };
            let (margin, rest) = out.split_at_mut(left * channels);
            let (inside, rest) = rest.split_at_mut(columns * channels);
            margin.fill(zero);
            rest.fill(zero);
            let offset = image as isize * image_stride + row as isize * row_stride;
            // SAFETY: the image, the row, and each column and channel below are the tensor's.
            unsafe {
                let start = self.start.offset(offset);
                if (channel_stride == 1 || channels == 1) && column_stride == channels as isize {
                    let from = std::slice::from_raw_parts(start, inside.len());
                    inside.iter_mut().zip(from).for_each(|(out, code)| *out = T::from(code ^ flip));
                    continue;
                }
                for channel in 0..channels {
                    let from = start.offset(channel as isize * channel_stride);
                    for (column, pixel) in inside.chunks_exact_mut(channels).enumerate() {
                        pixel[channel] =
                            T::from(*from.offset(column as isize * column_stride) ^ flip);
                    }
                }
            }
        }
    }
}
