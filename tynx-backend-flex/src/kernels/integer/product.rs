//! The integer matrix product: its tasks, and its kernel for vectors.

use std::ops::Range;

use super::ending::Ending;
use super::panels::Panels;
use super::rows::Rows;
use super::sink::Sink;
use crate::memory::Block;
use crate::simd::ints::{Dot, dotted};
use crate::simd::{Simd, prefetch};
use crate::threads::{self, parallel};

/// Every tile's height divides this.
const ROW_STEP: usize = 24;
/// Multiplications that are worth a task.
const TASK_WORK: usize = 400_000;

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
        let sums = match self.columns.zeros {
            [] => Vec::new(),
            // SAFETY: the caller vouches for the rows.
            _ => unsafe { self.rows.sums(&self.panels) },
        };
        let depth = 4 * self.panels.words();
        #[cfg(target_arch = "x86_64")]
        if let Some(step) = super::tiled::step_of(self) {
            // Tiles take about a quarter of the time that vectors do.
            // SAFETY: the parts are disjoint, and the caller vouches for the rest.
            return self.in_parts(super::tiled::ROW_STEP, depth / 4, |rows, panels| unsafe {
                super::tiled::run_part(self, step, &sums, rows, panels)
            });
        }
        // SAFETY: the parts are disjoint, and the caller vouches for the rest.
        self.in_parts(ROW_STEP, depth, |rows, panels| unsafe {
            run_part(self, &sums, rows, panels)
        });
    }

    /// Shares out the rows and the panels. `cost` is that of one element's sum.
    fn in_parts(
        &self,
        row_step: usize,
        cost: usize,
        part: impl Fn(Range<usize>, Range<usize>) + Sync,
    ) {
        let (rows, panels) = (self.rows.len(), self.panels.groups * self.panels.count());
        let columns = self.panels.groups * self.panels.columns;
        // Finishing an element costs about as much as this much more depth.
        let work = rows * columns * (cost + 32);
        let wanted = (work / TASK_WORK).clamp(1, 8 * threads::count());
        // The larger operand is split first, so that each thread reads just its share of that.
        let by_panel = columns * self.rows.segments.len() > rows && panels > 1;
        let (bands, groups) = match by_panel {
            true => (wanted.div_ceil(panels), wanted.min(panels)),
            false => (wanted, 1),
        };
        let band = rows.div_ceil(bands).next_multiple_of(row_step);
        let bands = rows.div_ceil(band);
        parallel(bands * groups, |task| {
            let (group, first) = (task / bands, task % bands * band);
            let panels = group * panels / groups..(group + 1) * panels / groups;
            part(first..rows.min(first + band), panels);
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

/// The columns of one panel.
#[derive(Clone, Copy)]
pub struct Panel<'a> {
    pub product: &'a Product<'a>,
    /// The rows' sums, if a weight's zero point isn't 0.
    pub sums: &'a [i32],
    pub group: usize,
    /// The first, within its group.
    pub vector: usize,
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
    #[inline(always)]
    pub fn weights(&self) -> *const f32 {
        let Product { panels, packed, .. } = self.product;
        packed.slice::<f32>()[panels.start(self.group, self.vector)..].as_ptr()
    }

    /// # Safety
    /// As for [`Product::run`], with a panel of `W` vectors.
    #[inline(always)]
    unsafe fn run<D: Dot, const R: usize, const W: usize>(&self, rows: Range<usize>) {
        let Product { panels, rows: source, .. } = self.product;
        let (ending, panel) = (Ending::<D::V, W>::new(self, D::BIAS), self.weights());
        let (lanes, first) = (D::V::LANES, ending.first);
        let (depth, words) = ((source.segments, panels.segment_words()), panels.words());
        let (mut next, mut row) = (source.starts(self.group, rows.start), rows.start);
        // The next panel comes in from memory while this one is used.
        let mut ahead = panel.wrapping_add(words * W * lanes).cast::<u8>();
        let last = ahead.wrapping_add(words * (W * lanes * 4).saturating_sub(64));
        let mut sums = [[D::V::zero(); W]; R];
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
                ending.put(&mut sums[..height], row);
            }
            ahead = ahead.wrapping_add(64 * words).min(last);
            row += height;
        }
    }
}
