//! The integer matrix product. A row is a few runs of memory, so a convolution needs no patches.

use std::ops::Range;

use super::panels::Panels;
use super::sink::Sink;
use crate::memory::Block;
use crate::simd::ints::{Dot, Ints, dotted};
use crate::simd::{Simd, prefetch};
use crate::threads::{self, parallel, parallel_rows};

/// Every tile's height divides this.
const ROW_STEP: usize = 24;
/// Multiplications that are worth a task.
const TASK_WORK: usize = 400_000;

/// Unsigned codes, as bytes or widened. Row `(image, y, x)` starts at the sum of those times
/// `strides`. All offsets are in bytes, and each segment is readable to the end of its last word.
pub struct Rows<'a> {
    pub start: *const u8,
    pub counts: [usize; 3],
    pub strides: [usize; 3],
    pub segments: &'a [usize],
    pub group_stride: usize,
    pub zero: i32,
}

// SAFETY: the codes are only read.
unsafe impl Sync for Rows<'_> {}

impl Rows<'_> {
    fn len(&self) -> usize {
        self.counts.iter().product()
    }

    #[inline(always)]
    fn starts(&self, group: usize, first: usize) -> impl FnMut() -> *const u8 {
        let ([_, height, width], strides) = (self.counts, self.strides);
        let (mut image, mut y, mut x) =
            (first / width / height, first / width % height, first % width);
        let start = self.start.wrapping_add(group * self.group_stride);
        #[inline(always)]
        move || {
            let row = start.wrapping_add(image * strides[0] + y * strides[1] + x * strides[2]);
            x += 1;
            if x == width {
                (x, y) = (0, y + 1);
                if y == height {
                    (y, image) = (0, image + 1);
                }
            }
            row
        }
    }

    /// For each group and row, the sum of its codes less the zero point.
    ///
    /// # Safety
    /// The rows must be readable.
    unsafe fn sums(&self, panels: &Panels) -> Vec<i32> {
        let (rows, segment) = (self.len(), panels.segment);
        let depth = segment * self.segments.len();
        // The high bytes of widened codes are zero.
        let bytes = segment * 4 / panels.layout.per_word;
        let mut sums = vec![0; panels.groups * rows];
        for (group, sums) in sums.chunks_exact_mut(rows).enumerate() {
            parallel_rows(sums, 1, depth.div_ceil(8), |first, sums| {
                let mut next = self.starts(group, first);
                for sum in sums {
                    let row = next();
                    *sum = self.zero.wrapping_mul(depth as i32).wrapping_neg();
                    for &offset in self.segments {
                        // SAFETY: the caller vouches for each segment.
                        let codes = unsafe { std::slice::from_raw_parts(row.add(offset), bytes) };
                        *sum = codes.iter().fold(*sum, |sum, &code| sum.wrapping_add(code.into()));
                    }
                }
            });
        }
        sums
    }
}

/// What each column of the result has. The last two are empty if sums leave as they are.
#[derive(Clone, Copy)]
pub struct Columns<'a> {
    /// Of the signed weights. Empty if all are zero.
    pub zeros: &'a [i32],
    pub scales: &'a [f32],
    pub biases: &'a [f32],
}

pub struct Product<'a> {
    pub rows: Rows<'a>,
    pub panels: Panels,
    pub packed: &'a Block,
    pub columns: Columns<'a>,
    pub sink: Sink,
    /// The element of the sink at which this product's dense rows begin.
    pub first: usize,
}

impl Product<'_> {
    /// # Safety
    /// The rows must be readable, and the sink must hold the result, which nothing else touches.
    pub unsafe fn run(&self) {
        let (rows, panels) = (self.rows.len(), self.panels.groups * self.panels.count());
        let sums = match self.columns.zeros {
            [] => Vec::new(),
            // SAFETY: the caller vouches for the rows.
            _ => unsafe { self.rows.sums(&self.panels) },
        };
        let (columns, depth) = (self.panels.groups * self.panels.columns, 4 * self.panels.words());
        // Finishing an element costs about as much as this much more depth.
        let work = rows * columns * (depth + 32);
        let wanted = (work / TASK_WORK).clamp(1, 8 * threads::count());
        // The larger operand is split first, so that each thread reads just its share of that.
        let by_panel = columns * self.rows.segments.len() > rows && panels > 1;
        let (bands, groups) = match by_panel {
            true => (wanted.div_ceil(panels), wanted.min(panels)),
            false => (wanted, 1),
        };
        let band = rows.div_ceil(bands).next_multiple_of(ROW_STEP);
        let bands = rows.div_ceil(band);
        parallel(bands * groups, |task| {
            let (group, first) = (task / bands, task % bands * band);
            let panels = group * panels / groups..(group + 1) * panels / groups;
            // SAFETY: the tasks' rows and panels are disjoint, and the caller vouches for the rest.
            unsafe { run_part(self, &sums, first..rows.min(first + band), panels) };
        });
    }
}

dotted!(unsafe fn run_part(product: &Product, sums: &[i32], rows: Range<usize>, panels: Range<usize>) = part);

#[inline(always)]
unsafe fn part<D: Dot>(product: &Product, sums: &[i32], rows: Range<usize>, panels: Range<usize>) {
    /// The bytes of rows that stay in cache while every panel passes over them.
    const KEPT: usize = 96 << 10;
    let count = product.panels.count();
    let height =
        (KEPT / (4 * product.panels.segment_words())).max(1).next_multiple_of(8 * ROW_STEP);
    for first in rows.clone().step_by(height) {
        for index in panels.clone() {
            let (group, span) = (index / count, product.panels.span(index % count));
            let panel = Panel { product, sums, group, vector: span.start };
            let rows = first..rows.end.min(first + height);
            // SAFETY: the caller vouches for these rows of this panel, which has this width.
            unsafe {
                match (span.len(), D::ROOMY) {
                    (4, true) => panel.run::<D, 6, 4>(rows),
                    (3, true) => panel.run::<D, 8, 3>(rows),
                    (2, true) => panel.run::<D, 8, 2>(rows),
                    (2, false) => panel.run::<D, 6, 2>(rows),
                    _ => panel.run::<D, 8, 1>(rows),
                }
            }
        }
    }
}

struct Panel<'a> {
    product: &'a Product<'a>,
    sums: &'a [i32],
    group: usize,
    vector: usize,
}

/// The sums of `R` rows and `W` vectors of columns. Each word also fetches a line from `ahead` on.
///
/// # Safety
/// Each row's segments, and a panel of that depth and width, must be readable.
#[inline(always)]
unsafe fn tile<D: Dot, const R: usize, const W: usize>(
    rows: [*const u8; R],
    (segments, words): (&[usize], usize),
    mut panel: *const f32,
    mut ahead: *const u8,
    first: [D::V; W],
    out: &mut [[D::V; W]],
) {
    let mut sums = [first; R];
    for &offset in segments {
        for at in (offset..offset + 4 * words).step_by(4) {
            // SAFETY: the caller vouches for this word of each row, and of the panel.
            unsafe {
                let mut weights = first;
                for (index, vector) in weights.iter_mut().enumerate() {
                    *vector = D::V::load(panel.add(index * D::V::LANES));
                }
                for (row, sums) in rows.iter().zip(&mut sums) {
                    let codes = D::V::splat(row.add(at).cast::<f32>().read_unaligned());
                    for (sum, weights) in sums.iter_mut().zip(weights) {
                        *sum = D::dot(*sum, codes, weights);
                    }
                }
                panel = panel.add(W * D::V::LANES);
            }
            prefetch(ahead);
            ahead = ahead.wrapping_add(64);
        }
    }
    out[..R].copy_from_slice(&sums);
}

impl Panel<'_> {
    /// # Safety
    /// As for [`Product::run`], with a panel of `W` vectors.
    #[inline(always)]
    unsafe fn run<D: Dot, const R: usize, const W: usize>(&self, rows: Range<usize>) {
        let Product { panels, packed, columns, .. } = self.product;
        let (lanes, sink, source) = (D::V::LANES, self.product.sink, &self.product.rows);
        let (left, stride) = (panels.columns - self.vector * lanes, panels.groups * panels.columns);
        let column = self.group * panels.columns + self.vector * lanes;
        let column_sums =
            &panels.column_sums(packed)[(self.group * panels.vectors() + self.vector) * lanes..];
        let zero = D::V::zero();
        let (mut first, mut affine, mut zeros) = ([zero; W], [(zero, zero); W], [zero; W]);
        for index in 0..W {
            let (at, count) = (column + index * lanes, left - index * lanes);
            // SAFETY: sums are padded to whole vectors, and each other slice has every column.
            unsafe {
                let sums = D::V::load(column_sums[index * lanes..].as_ptr().cast());
                first[index] = sums.mul_ints(D::V::splat_int(D::BIAS - source.zero));
                if !columns.zeros.is_empty() {
                    zeros[index] = D::V::load_up_to(columns.zeros[at..].as_ptr().cast(), count);
                }
            }
            if !columns.scales.is_empty() {
                affine[index] =
                    (D::V::read(&columns.scales[at..]), D::V::read(&columns.biases[at..]));
            }
        }

        let panel = packed.slice::<f32>()[panels.start(self.group, self.vector)..].as_ptr();
        let (depth, words) = ((source.segments, panels.segment_words()), panels.words());
        let (mut next, mut row) = (source.starts(self.group, rows.start), rows.start);
        // The next panel comes in from memory while this one is used.
        let mut ahead = panel.wrapping_add(words * W * lanes).cast::<u8>();
        let last = ahead.wrapping_add(words * (W * lanes * 4).saturating_sub(64));
        let mut sums = [[zero; W]; R];
        while row < rows.end {
            let height = if rows.end - row <= 2 { 1 } else { R.min(rows.end - row) };
            let mut starts = [next(); R];
            for start in &mut starts[1..height] {
                *start = next();
            }
            // SAFETY: each start is a row's, and the results go to this task's rows and columns.
            unsafe {
                match height {
                    1 => tile::<D, 1, W>([starts[0]], depth, panel, ahead, first, &mut sums),
                    _ => tile::<D, R, W>(starts, depth, panel, ahead, first, &mut sums),
                }
                let sums = &mut sums[..height];
                if !self.sums.is_empty() {
                    let totals = &self.sums[self.group * source.len() + row..];
                    for (sums, &total) in sums.iter_mut().zip(totals) {
                        for (sum, zero) in sums.iter_mut().zip(zeros) {
                            *sum =
                                sum.add_ints(zero.mul_ints(D::V::splat_int(total.wrapping_neg())));
                        }
                    }
                }
                let at = self.product.first + row * stride + column;
                match (sink.is_plain(), left >= W * lanes) {
                    (true, true) => {
                        finish::<_, W, true>(sink, sums, &affine, (at, stride), W * lanes)
                    }
                    (false, true) => {
                        finish::<_, W, false>(sink, sums, &affine, (at, stride), W * lanes)
                    }
                    (_, false) => finish::<_, W, false>(sink, sums, &affine, (at, stride), left),
                }
            }
            ahead = ahead.wrapping_add(64 * words).min(last);
            row += height;
        }
    }
}

/// # Safety
/// The sink's `columns` elements from `at`, and so on for each row, must be this task's.
#[inline(always)]
unsafe fn finish<V: Ints, const W: usize, const PLAIN: bool>(
    sink: Sink,
    sums: &[[V; W]],
    affine: &[(V, V); W],
    (at, stride): (usize, usize),
    columns: usize,
) {
    for (row, sums) in sums.iter().enumerate() {
        for index in 0..W {
            let (at, count) = (at + row * stride + index * V::LANES, columns - index * V::LANES);
            // SAFETY: the caller vouches for these elements.
            unsafe { sink.put_sums::<V, PLAIN>(sums[index], affine[index], at, count) };
        }
    }
}
