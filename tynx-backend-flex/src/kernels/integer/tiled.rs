//! The integer matrix product on AMX. It reads the same rows and panels as the kernel for vectors.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::ending::Ending;
use super::product::{Panel, Product};
use super::rows::Rows;
use crate::simd::amx::{self, SIDE, Tiles, prefetch_lines};
use crate::simd::x86::Avx512;

pub const ROW_STEP: usize = 2 * SIDE;

/// The words of one step of the depth, if the tiles serve this product.
pub fn step_of(product: &Product) -> Option<usize> {
    let Product { rows, panels, .. } = product;
    // A strip must fit between the first row and the last, and narrow lines would waste most of it.
    let is_long = last_of(rows) >= SIDE * rows.strides[2] && rows.counts[2] >= 4;
    is_long.then(|| amx::step_for(panels.segment_words()))?
}

fn last_of(rows: &Rows) -> usize {
    rows.counts.iter().zip(rows.strides).map(|(count, stride)| (count - 1) * stride).sum()
}

/// A tile's worth of evenly spaced places. Those between two lines of an image hold no row, and their
/// sums are dropped.
#[derive(Clone, Copy)]
struct Strip {
    offset: usize,
    /// A bit for each place that holds a row. Those rows follow on from `row`.
    held: u32,
    row: usize,
}

fn strips_of(source: &Rows, rows: Range<usize>) -> Vec<Strip> {
    let ([_, height, width], [image_stride, line_stride, stride]) = (source.counts, source.strides);
    let (latest, mut row) = (last_of(source) - (SIDE - 1) * stride, rows.start);
    let (mut image, mut y, mut x) = (row / width / height, row / width % height, row % width);
    let mut strips: Vec<Strip> = Vec::with_capacity(rows.len().div_ceil(SIDE / 2));
    while row < rows.end {
        let offset = image * image_stride + y * line_stride + x * stride;
        let place_in = |strip: &Strip| {
            let gap = offset.checked_sub(strip.offset).filter(|&gap| gap < SIDE * stride)?;
            gap.is_multiple_of(stride).then_some(gap / stride)
        };
        let place = strips.last().and_then(place_in).unwrap_or_else(|| {
            // Near the end a strip starts early, so that it reads nothing past the last row.
            let early = offset.saturating_sub(latest).div_ceil(stride);
            strips.push(Strip { offset: offset - early * stride, held: 0, row });
            early
        });
        let count = (SIDE - place).min(width - x).min(rows.end - row);
        strips.last_mut().expect("one was pushed").held |= ((1 << count) - 1) << place;
        (row, x) = (row + count, x + count);
        if x == width {
            (x, y) = (0, y + 1);
            if y == height {
                (y, image) = (0, image + 1);
            }
        }
    }
    strips
}

/// # Safety
/// As for [`Product::run`], with these rows of these panels alone, and the product's [`step_of`].
#[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")]
pub unsafe fn run_part(
    product: &Product,
    step: usize,
    sums: &[i32],
    rows: Range<usize>,
    panels: Range<usize>,
) {
    /// The bytes of rows that stay in cache while every panel passes over them.
    const KEPT: usize = 256 << 10;
    let (count, strips) = (product.panels.count(), strips_of(&product.rows, rows));
    let kept = 2 * KEPT.div_ceil(ROW_STEP * 4 * product.panels.segment_words());
    // SAFETY: the caller vouches for the step, and this starts no task while it holds the tiles.
    let tiles = unsafe { Tiles::new(step) };
    for strips in strips.chunks(kept) {
        for index in panels.clone() {
            let (group, span) = (index / count, product.panels.span(index % count));
            let panel = Panel { product, sums, group, vector: span.start };
            // SAFETY: the caller vouches for these rows of this panel, which has this width.
            unsafe {
                match span.len() {
                    4 => sweep::<4>(&panel, &tiles, step, strips),
                    3 => sweep::<3>(&panel, &tiles, step, strips),
                    2 => sweep::<2>(&panel, &tiles, step, strips),
                    _ => sweep::<1>(&panel, &tiles, step, strips),
                }
            }
        }
    }
}

/// One panel's walk along the depth.
struct Walk<'a> {
    tiles: &'a Tiles,
    rows: (*const u8, usize),
    segments: &'a [usize],
    /// In bytes: a segment, and a step.
    depth: (usize, usize),
    /// The bytes of a row of the panel, and of the sums.
    width: usize,
    weights: *const u8,
    first: *const u8,
    /// The next line of the next panel to fetch, and how many to fetch in each step.
    ahead: (*const u8, usize),
}

impl Walk<'_> {
    /// Stores the sums of `M` strips and of `N` vectors from `vector` on.
    ///
    /// # Safety
    /// The strips and the vectors must be the product's, and `out` hold `M * SIDE` rows of sums.
    #[inline(always)]
    unsafe fn block<const M: usize, const N: usize>(
        &mut self,
        strips: &[Strip],
        vector: usize,
        out: *mut u8,
    ) {
        let Self { tiles, rows: (start, stride), depth: (segment, step), width, .. } = *self;
        let (column, (mut ahead, lines)) = (4 * SIDE * vector, self.ahead);
        let mut weights = self.weights.wrapping_add(column);
        let starts: [_; M] = std::array::from_fn(|index| start.wrapping_add(strips[index].offset));
        // SAFETY: a strip's places lie between the first row and the last, the steps cover each
        // segment exactly, and the panel has a row for each of their words.
        unsafe {
            tiles.load_sums::<M, N>((self.first.add(column), 0));
            for &offset in self.segments {
                let mut at = offset;
                while at < offset + segment {
                    let rows = starts.map(|start| start.add(at));
                    tiles.add_products::<false, M, N>((rows, stride), (weights, width));
                    (at, weights) = (at + step, weights.wrapping_add(step / 4 * width));
                    ahead = prefetch_lines(ahead, lines);
                }
            }
            tiles.store_sums::<M, N>(out.add(column), width);
        }
        self.ahead.0 = ahead;
    }
}

/// # Safety
/// As for [`run_part`], with a panel of `W` vectors.
#[inline(always)]
unsafe fn sweep<const W: usize>(panel: &Panel, tiles: &Tiles, step: usize, strips: &[Strip]) {
    let Product { rows, panels, .. } = panel.product;
    let (ending, weights) = (Ending::<Avx512, W>::new(panel, 0), panel.weights().cast::<u8>());
    let (width, mut sums) = (4 * SIDE * W, MaybeUninit::<[[Avx512; W]; ROW_STEP]>::uninit());
    let lines = (W * step).div_ceil(strips.len().div_ceil(2) * W.div_ceil(2));
    let mut walk = Walk {
        tiles,
        rows: (rows.start.wrapping_add(panel.group * rows.group_stride), rows.strides[2]),
        segments: rows.segments,
        depth: (4 * panels.segment_words(), 4 * step),
        width,
        weights,
        first: ending.first.as_ptr().cast(),
        ahead: (weights.wrapping_add(panels.words() * width), lines),
    };
    for pair in strips.chunks(2) {
        let out = sums.as_mut_ptr().cast::<[Avx512; W]>();
        // SAFETY: the blocks fill all the sums of these strips, whose rows are this task's.
        unsafe {
            for vector in (0..W).step_by(2) {
                match (pair.len(), W - vector) {
                    (2, 2..) => walk.block::<2, 2>(pair, vector, out.cast()),
                    (2, _) => walk.block::<2, 1>(pair, vector, out.cast()),
                    (_, 2..) => walk.block::<1, 2>(pair, vector, out.cast()),
                    _ => walk.block::<1, 1>(pair, vector, out.cast()),
                }
            }
            let sums = std::slice::from_raw_parts_mut(out, pair.len() * SIDE);
            let (mut held, mut row) = (
                pair.iter().rfold(0, |held, strip| held << SIDE | u64::from(strip.held)),
                pair[0].row,
            );
            while held != 0 {
                let place = held.trailing_zeros() as usize;
                let count = (held >> place).trailing_ones() as usize;
                ending.put(&mut sums[place..place + count], row);
                (held, row) = (held & u64::MAX << (place + count), row + count);
            }
        }
    }
}
