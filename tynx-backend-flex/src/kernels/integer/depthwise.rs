//! Convolution of each channel by a filter of its own, with the channels in the lanes.

use std::ops::Range;

use super::image::{Geometry, Image};
use super::product::Columns;
use super::sink::{ANY, CODES, Sink};
use crate::memory::Scratch;
use crate::simd::MAX_LANES;
use crate::simd::ints::{Dot, Ints, dotted};
use crate::threads::{self, parallel_ranges};

/// Neighbouring outputs, which share the codes that they load.
const PIXELS: usize = 7;
/// A band of padded input rows is about this large, so that it stays in the nearest cache.
const BAND_BYTES: usize = 28 << 10;

pub struct Depthwise<'a> {
    pub image: Image,
    pub geometry: Geometry,
    /// `[taps, channels]`, one in each word.
    pub weights: &'a [f32],
    pub columns: Columns<'a>,
    pub sink: Sink,
}

impl Depthwise<'_> {
    /// Of a padded row, in pixels. It serves whole tiles.
    fn width(&self) -> usize {
        self.geometry.reach(1, self.geometry.output[1].next_multiple_of(PIXELS))
    }

    /// # Safety
    /// The image must have `batch` entries, and the sink hold the result, which nothing else touches.
    pub unsafe fn run(&self, batch: usize) {
        let ([height, width], channels) = (self.geometry.output, self.image.channels);
        let fitting = BAND_BYTES / (self.width() * channels * self.geometry.strides[0]);
        let bands =
            height.div_ceil(fitting.max(2)).next_multiple_of(threads::count().div_ceil(batch));
        let bands = bands.min(height);
        let cost = (height / bands * width * self.weights.len()).div_ceil(4);
        parallel_ranges(batch * bands, cost, |tasks| {
            for (image, band) in tasks.map(|task| (task / bands, task % bands)) {
                // SAFETY: the bands are disjoint, and the caller vouches for the rest.
                unsafe {
                    run_band(self, image, band * height / bands..(band + 1) * height / bands)
                };
            }
        });
    }
}

dotted!(unsafe fn run_band(layer: &Depthwise, image: usize, rows: Range<usize>) = band);

#[inline(always)]
unsafe fn band<D: Dot>(layer: &Depthwise, image: usize, rows: Range<usize>) {
    let Geometry { kernel, strides, dilations, before, .. } = layer.geometry;
    let (width, channels) = (layer.width(), layer.image.channels);
    let (top, height) = (rows.start * strides[0], layer.geometry.reach(0, rows.len()));
    // The last pixel's last vector may reach past its channels.
    let mut scratch = Scratch::new((height * width * channels + MAX_LANES).div_ceil(4));
    // SAFETY: floats can be read as bytes.
    let padded = unsafe { scratch.align_to_mut::<u8>().1 };
    let first = image * layer.geometry.output[0] + rows.start;
    let row_starts = (0..kernel[0]).map(|y| y * dilations[0] * width * channels);
    // SAFETY: the caller vouches for the image and the rows, and each tile lies in the padded band.
    unsafe {
        layer.image.copy_rows(image, top..top + height, (before, width), padded);
        let band = Band { layer, codes: padded.as_ptr(), first, rows: rows.len() };
        match (kernel[1], strides[1], dilations[1]) {
            (3, 1, 1) => band.run::<D::V, 3, 1>(row_starts, channels),
            (3, 2, 1) => band.run::<D::V, 3, 2>(row_starts, channels),
            (5, 1, 1) => band.run::<D::V, 5, 1>(row_starts, channels),
            (5, 2, 1) => band.run::<D::V, 5, 2>(row_starts, channels),
            (taps, stride, dilation) => {
                let each = |start| (0..taps).map(move |x| start + x * dilation * channels);
                band.run::<D::V, 1, 1>(row_starts.flat_map(each), stride * channels);
            }
        }
    }
}

struct Band<'a> {
    layer: &'a Depthwise<'a>,
    codes: *const u8,
    /// Among the rows of all the images.
    first: usize,
    rows: usize,
}

impl Band<'_> {
    /// A filter is runs of `K` taps, each run at one of `starts`. Taps are `step` bytes apart, and
    /// outputs `S` taps.
    ///
    /// # Safety
    /// As for [`Depthwise::run`].
    #[inline(always)]
    unsafe fn run<V: Ints, const K: usize, const S: usize>(
        &self,
        starts: impl Iterator<Item = usize>,
        step: usize,
    ) {
        let Depthwise { image, geometry, weights, columns, .. } = self.layer;
        let (channels, width, sink) = (image.channels, geometry.output[1], self.layer.sink);
        let row_step = geometry.strides[0] * self.layer.width() * channels;
        let mut runs: Vec<_> = starts.map(|start| (start, [V::zero(); K])).collect();
        for channel in (0..channels).step_by(V::LANES) {
            let (count, mut first, mut lowered) = (channels - channel, V::zero(), V::zero());
            if !columns.zeros.is_empty() {
                lowered = V::read_ints(&columns.zeros[channel..]).mul_ints(V::splat_int(-1));
            }
            for (run, (_, taps)) in runs.iter_mut().enumerate() {
                for (tap, weight) in taps.iter_mut().enumerate() {
                    *weight =
                        V::read(&weights[(run * K + tap) * channels + channel..]).add_ints(lowered);
                    first = first.add_ints(*weight);
                }
            }
            first = first.mul_ints(V::splat_int(-i32::from(image.zero)));
            let affine = match columns.scales {
                [] => (first, first),
                scales => (V::read(&scales[channel..]), V::read(&columns.biases[channel..])),
            };
            for row in 0..self.rows {
                for x in (0..width).step_by(PIXELS) {
                    let mut sums = [first; PIXELS];
                    let at = ((self.first + row) * width + x) * channels + channel;
                    // SAFETY: the band is padded for whole tiles and vectors, and these outputs
                    // are in this task's rows.
                    unsafe {
                        let corner = self.codes.add(row * row_step + x * S * step + channel);
                        for (start, taps) in &runs {
                            add_run::<V, K, S>(&mut sums, corner.add(*start), step, *taps);
                        }
                        if sink.kind() == CODES && count >= V::LANES && x + PIXELS <= width {
                            for (pixel, sum) in sums.into_iter().enumerate() {
                                sink.put_sums::<V, CODES>(
                                    sum,
                                    affine,
                                    at + pixel * channels,
                                    V::LANES,
                                );
                            }
                            continue;
                        }
                        let spilled = std::hint::black_box(sums);
                        for (pixel, sum) in spilled.iter().take(width - x).enumerate() {
                            sink.put_sums::<V, ANY>(*sum, affine, at + pixel * channels, count);
                        }
                    }
                }
            }
        }
    }
}

/// # Safety
/// A vector of bytes must be readable at each of the taps that the tile's outputs read.
#[inline(always)]
unsafe fn add_run<V: Ints, const K: usize, const S: usize>(
    sums: &mut [V; PIXELS],
    codes: *const u8,
    step: usize,
    taps: [V; K],
) {
    for (pixel, sum) in sums.iter_mut().enumerate() {
        for (tap, weight) in taps.into_iter().enumerate() {
            // SAFETY: the caller vouches for it. The compiler makes one load of equal ones.
            let codes = unsafe { V::load_bytes(codes.add((pixel * S + tap) * step), V::LANES) };
            // A code's high half is zero, so this is one product.
            *sum = sum.add_pair_products(codes, weight);
        }
    }
}
