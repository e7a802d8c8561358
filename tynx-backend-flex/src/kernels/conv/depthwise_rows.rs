//! Depthwise correlation with the usual kernel widths, where neighbouring positions share loads.
//!
//! A block of positions reads its pixels through a table of addresses, in which padding is a pixel
//! of zeros. So the edges of an image cost no more than its middle.

use smallvec::SmallVec;

use super::depthwise::Depthwise;
use crate::kernels::gemm::Finish;
use crate::kernels::gemm::activation::{Activation, clamped, gated};
use crate::kernels::gemm::micro::Kernels;
use crate::kernels::window::{Slide, Stretch, Windows};
use crate::memory::Scratch;
use crate::simd::{Simd, steps, vectorized};
use crate::threads::parallel_ranges;

/// The positions of a block: whichever of 7 and 8 covers a row with less to spare.
fn block_len(count: usize) -> usize {
    if count >= 8 && count.next_multiple_of(8) <= count.next_multiple_of(7) { 8 } else { 7 }
}

pub fn fits(windows: &Windows, channels: usize) -> bool {
    let Slide { count, kernel, step, dilation, .. } = *windows.last();
    matches!((kernel, step, dilation), (3 | 5, 1 | 2, 1) | (7, 1, 1))
        && count >= 7
        && channels >= Kernels::get().lanes
}

/// Some positions of one row.
struct Block<'a> {
    /// For each row of the kernel that lies in the image, its weights and then the pixels under it.
    table: &'a [*const f32],
    result: isize,
    /// The positions at the start that an earlier block has, and that this one does not write.
    skipped: usize,
}

/// # Safety
/// As for [`super::correlate`], and the windows must pass [`fits`].
pub unsafe fn correlate(job: &Depthwise, windows: &Windows) {
    let (last, mut rows) = (*windows.last(), windows.clone());
    *rows.axes.last_mut().expect("there is an axis") =
        Slide { count: 1, kernel: 1, origin: 0, ..last };
    let len = block_len(last.count);
    let (blocks, pixels) = (last.count.div_ceil(len), (len - 1) * last.step + last.kernel);
    let cost = len * job.channels * windows.taps() / 6;
    parallel_ranges(rows.positions() * blocks, cost, |range| {
        let mut zeros = Scratch::new(job.channels);
        zeros.fill(0.0);
        let padding = zeros.as_ptr();
        let (mut table, mut row) = (SmallVec::<[_; 128]>::new(), range.start / blocks);
        rows.for_each(row..range.end.div_ceil(blocks), |&Stretch { taps, result, .. }| {
            let own =
                range.start.saturating_sub(row * blocks)..blocks.min(range.end - row * blocks);
            table.resize(taps.len() * (1 + pixels), padding);
            for wanted in own.map(|block| block * len) {
                let first = wanted.min(last.count - len);
                let left = last.origin + (first * last.step) as isize;
                let inside = (-left).clamp(0, pixels as isize) as usize
                    ..(last.size as isize - left).clamp(0, pixels as isize) as usize;
                for (&(offset, tap), entries) in taps.iter().zip(table.chunks_exact_mut(1 + pixels))
                {
                    entries[0] = job.weights.at((tap * last.kernel * job.channels) as isize);
                    let (entries, mut at) = (&mut entries[1..], offset + left * last.source_stride);
                    for entry in entries.iter_mut() {
                        (*entry, at) = (job.image.at(at), at + last.source_stride);
                    }
                    entries[..inside.start].fill(padding);
                    entries[inside.end..].fill(padding);
                }
                let result = result + first as isize * last.result_stride;
                let block = Block { table: &table, result, skipped: wanted - first };
                // SAFETY: each address has all the channels, and no other task writes these positions.
                unsafe { forward(job, &last, len, &block) };
            }
            row += 1;
        });
    });
}

vectorized!(unsafe fn forward(job: &Depthwise, slide: &Slide, len: usize, block: &Block) = forward_with);

#[inline(always)]
unsafe fn forward_with<V: Simd>(job: &Depthwise, slide: &Slide, len: usize, block: &Block) {
    macro_rules! with {
        ($($width:literal by $step:literal),+) => {
            // SAFETY: the caller's promises are passed on.
            unsafe {
                match (slide.kernel, slide.step, len) {
                    $(($width, $step, 7) => positions::<V, $width, $step, 7>(job, slide, block),
                    ($width, $step, _) => positions::<V, $width, $step, 8>(job, slide, block),)+
                    _ => unreachable!("the windows fit"),
                }
            }
        };
    }
    with!(3 by 1, 3 by 2, 5 by 1, 5 by 2, 7 by 1);
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices name registers")]
unsafe fn positions<V: Simd, const WIDTH: usize, const STEP: usize, const N: usize>(
    job: &Depthwise,
    slide: &Slide,
    block: &Block,
) {
    let (channels, result_step) = (job.channels, slide.result_stride);
    let (start, Finish { bias, residual, activation }) = (job.output.start, job.output.finish);
    let pixels = (N - 1) * STEP + WIDTH;
    // The last vector overlaps the one before, whose results it writes again.
    for channel in steps::<V>(channels).map(|channel| channel.min(channels - V::LANES)) {
        let at = |i: usize| block.result + i as isize * result_step + channel as isize;
        // SAFETY: the weights, the pixels, the finish and the result have a vector at `channel`.
        unsafe {
            let mut sums = [if bias.is_null() { V::zero() } else { V::load(bias.add(channel)) }; N];
            for entries in block.table.chunks_exact(1 + pixels) {
                let mut weights = [V::zero(); WIDTH];
                for tap in 0..WIDTH {
                    weights[tap] = V::load(entries[0].add(tap * channels + channel));
                }
                // LLVM unrolls only small loops, and the sums stay in registers only if it does.
                macro_rules! columns {
                    ($($column:literal)+) => {$(
                        if $column < pixels {
                            let x = V::load(entries[1 + $column].add(channel));
                            for i in 0..N {
                                if let Some(&weight) = weights.get(usize::wrapping_sub($column, i * STEP)) {
                                    sums[i] = x.mul_add(weight, sums[i]);
                                }
                            }
                        }
                    )+};
                }
                columns!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
            }
            if !residual.is_null() {
                for i in 0..N {
                    sums[i] = sums[i] + V::load(residual.offset(at(i)));
                }
            }
            match activation {
                Activation::None => {}
                Activation::Clamp(low, high) => {
                    for i in 0..N {
                        sums[i] = clamped(sums[i], low, high);
                    }
                }
                Activation::Gated(ramp) => {
                    for i in 0..N {
                        sums[i] = gated(sums[i], ramp);
                    }
                }
            }
            for i in 0..N {
                if i >= block.skipped {
                    sums[i].store(start.at(at(i)));
                }
            }
        }
    }
}
