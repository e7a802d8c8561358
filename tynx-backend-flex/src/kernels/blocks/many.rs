//! Many rows, rounded to bytes, times a weight in blocks. Each panel is unpacked to bytes once.

use std::ops::Range;

use tynx_burn::Result;

use super::activations::{Places, RUN, RUN_WORDS, round_row};
use super::weight::{Meaning, Weight};
use crate::memory::{Block, Scratch};
use crate::simd::ints::{Dot, Ints, dotted, layout};
use crate::simd::{MAX_LANES, Simd, prefetch, transpose};
use crate::threads::{SyncPtr, parallel_ranges, parallel_rows};

/// The vectors of columns in a panel.
const WIDTH: usize = 2;
/// A run of a panel or of a row: its words, then its scale. A panel's also has the sums' start.
const ROW_RUN: usize = RUN_WORDS + 1;
const PANEL_RUN: usize = RUN_WORDS + 2;

const fn tile_height(roomy: bool) -> usize {
    if roomy { 6 } else { 3 }
}

/// `out` is `[rows of x, rows of the weight]`.
pub fn multiply(x: &[f32], depth: usize, weight: &Weight, out: &mut [f32]) -> Result<()> {
    let (rows, runs) = (x.len() / depth, weight.depth() / RUN);
    // Each run of a tile's rows lies together. The last tile repeats a row to be whole.
    let height = tile_height(layout().roomy);
    let (tile, stride) = (runs * height * ROW_RUN, height * ROW_RUN);
    let mut rounded = Block::floats(rows.div_ceil(height) * tile)?;
    parallel_rows(rounded.slice_mut::<f32>(), tile, 8, |first, tiles| {
        for (index, out) in (first..).zip(tiles.chunks_exact_mut(tile)) {
            for row in 0..height {
                let (x, start) =
                    (&x[(index * height + row).min(rows - 1) * depth..][..depth], row * ROW_RUN);
                round_row(
                    x,
                    weight.bits,
                    Places { runs, words: (start, stride), scales: (start + RUN_WORDS, stride) },
                    out,
                );
            }
        }
    });
    assert!(out.len() == rows * weight.rows);
    let (out, columns) = (SyncPtr(out.as_mut_ptr()), WIDTH * layout().lanes);
    // SAFETY: each task writes its own columns of `out`, which has as many rows as `rounded`.
    parallel_ranges(weight.rows.div_ceil(columns), rows * runs * columns, |panels| unsafe {
        run_panels(rounded.slice(), rows, weight, panels, out);
    });
    Ok(())
}

dotted!(unsafe fn run_panels(rounded: &[f32], rows: usize, weight: &Weight, panels: Range<usize>, out: SyncPtr<f32>) = panels_of);

#[inline(always)]
unsafe fn panels_of<D: Dot>(
    rounded: &[f32],
    rows: usize,
    weight: &Weight,
    panels: Range<usize>,
    out: SyncPtr<f32>,
) {
    let (lanes, runs) = (D::V::LANES, weight.depth() / RUN);
    let mut panel = Scratch::new(runs * PANEL_RUN * WIDTH * lanes);
    let mut turned = Scratch::new((weight.words() + 2 * weight.blocks) * lanes);
    for first in panels.map(|panel| panel * WIDTH * lanes) {
        for vector in 0..WIDTH {
            let columns = weight.rows.min(first + vector * lanes)
                ..weight.rows.min(first + (vector + 1) * lanes);
            turn::<D::V>(weight, columns, &mut turned);
            let panel = &mut panel[vector * lanes..];
            match weight.bits {
                2 => unpack::<D, 2>(weight, &turned, panel),
                4 => unpack::<D, 4>(weight, &turned, panel),
                _ => unpack::<D, 8>(weight, &turned, panel),
            }
        }
        // SAFETY: the caller vouches for these columns.
        unsafe {
            match D::ROOMY {
                true => multiply_panel::<D, { tile_height(true) }>(
                    rounded, rows, weight, &panel, first, out,
                ),
                false => multiply_panel::<D, { tile_height(false) }>(
                    rounded, rows, weight, &panel, first, out,
                ),
            }
        }
    }
}

/// Puts some rows of the weight in the lanes: a vector for each word, each scale and each zero.
#[inline(always)]
fn turn<V: Ints>(weight: &Weight, rows: Range<usize>, out: &mut [f32]) {
    let (words, rest) = out.split_at_mut(weight.words() * V::LANES);
    let (scales, zeros) = rest.split_at_mut(weight.blocks * V::LANES);
    for (from, out) in [(weight.codes(), words), (weight.scales(), scales)] {
        let length = out.len() / V::LANES;
        let from = &from[rows.start * length..rows.end * length];
        for at in (0..length).step_by(V::LANES) {
            let (to, count) = (out[at * V::LANES..].as_mut_ptr(), V::LANES.min(length - at));
            // SAFETY: each row has `count` more elements, and `out` as many more vectors.
            unsafe {
                let row = |row: usize| from.as_ptr().add(row * length + at);
                transpose::<V>(row, (rows.len(), count), to, V::LANES as isize, V::LANES);
            }
        }
    }
    let repeated = |zero: u8| f32::from_bits(u32::from_ne_bytes([zero; 4]));
    zeros.fill(repeated(weight.centre() as u8));
    if let Meaning::ByteZeros(given) = &weight.meaning {
        let given = given.memory::<u8>()[rows.start * weight.blocks..rows.end * weight.blocks]
            .chunks_exact(weight.blocks);
        for (lane, row) in given.enumerate() {
            row.iter()
                .enumerate()
                .for_each(|(block, &zero)| zeros[block * V::LANES + lane] = repeated(zero));
        }
    }
}

/// Writes one of a panel's vectors of columns, as signed bytes less their zero points.
#[inline(always)]
fn unpack<D: Dot, const BITS: usize>(weight: &Weight, turned: &[f32], panel: &mut [f32]) {
    let (lanes, planes) = (D::V::LANES, 8 / BITS);
    let (words, rest) = turned.split_at(weight.words() * lanes);
    let (scales, zeros) = rest.split_at(weight.blocks * lanes);
    let ones = D::V::splat_int((D::BIAS + 1).wrapping_mul(0x0101_0101));
    let runs = words.chunks_exact(BITS * lanes).zip(panel.chunks_mut(PANEL_RUN * WIDTH * lanes));
    for (run, (words, out)) in runs.enumerate() {
        let block = ((run * BITS) >> weight.block_words.ilog2()) * lanes;
        let (zero, mut sum) = (D::V::read(&zeros[block..][..lanes]), D::V::zero());
        for index in 0..RUN_WORDS {
            let word = D::V::read(&words[index / planes * lanes..][..lanes]);
            let mask = ((1_i32 << BITS) - 1).wrapping_mul(0x0101_0101);
            let signed = word.field((index % planes * BITS) as u32, mask).sub_bytes(zero);
            signed.write(&mut out[index * WIDTH * lanes..][..lanes]);
            sum = D::dot_narrow(sum, ones, signed);
        }
        D::V::read(&scales[block..][..lanes]).write(&mut out[RUN_WORDS * WIDTH * lanes..][..lanes]);
        sum.mul_ints(D::V::splat_int(D::BIAS - 128))
            .write(&mut out[(RUN_WORDS + 1) * WIDTH * lanes..][..lanes]);
    }
}

/// # Safety
/// The columns of `out` from `first` on, as many as a panel has, must be this task's.
#[inline(always)]
unsafe fn multiply_panel<D: Dot, const R: usize>(
    rounded: &[f32],
    rows: usize,
    weight: &Weight,
    panel: &[f32],
    first: usize,
    out: SyncPtr<f32>,
) {
    let (lanes, runs) = (D::V::LANES, weight.depth() / RUN);
    // The next panel's codes come in from memory meanwhile.
    let mut ahead = weight.codes().as_ptr().wrapping_add((first + WIDTH * lanes) * weight.words());
    let last = ahead.wrapping_add(WIDTH * lanes * weight.words());
    for (top, tile) in (0..rows).step_by(R).zip(rounded.chunks_exact(runs * R * ROW_RUN)) {
        let mut totals = [[D::V::zero(); WIDTH]; R];
        for (panel, tile) in
            panel.chunks_exact(PANEL_RUN * WIDTH * lanes).zip(tile.chunks_exact(R * ROW_RUN))
        {
            // SAFETY: a run of the panel has these vectors.
            unsafe {
                let panel = panel.as_ptr();
                let mut sums = [vectors::<D::V>(panel, RUN_WORDS + 1); R];
                for word in 0..RUN_WORDS {
                    let weights = vectors::<D::V>(panel, word);
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let codes = D::V::splat(tile[row * ROW_RUN + word]);
                        for (sum, weights) in sums.iter_mut().zip(weights) {
                            *sum = D::dot_narrow(*sum, codes, weights);
                        }
                    }
                }
                let scales = vectors::<D::V>(panel, RUN_WORDS);
                for row in 0..R {
                    let scale = D::V::splat(tile[row * ROW_RUN + RUN_WORDS]);
                    for index in 0..WIDTH {
                        totals[row][index] = sums[row][index]
                            .to_floats()
                            .mul_add(scale * scales[index], totals[row][index]);
                    }
                }
            }
            prefetch(ahead.cast());
            ahead = ahead.wrapping_add(MAX_LANES).min(last);
        }
        for (row, totals) in totals.into_iter().enumerate() {
            for (index, total) in totals.into_iter().enumerate() {
                let column = first + index * lanes;
                if top + row < rows && column < weight.rows {
                    let at = out.at(((top + row) * weight.rows + column) as isize);
                    // SAFETY: the caller vouches for these columns.
                    unsafe { total.store_up_to(at, weight.rows - column) };
                }
            }
        }
    }
}

/// # Safety
/// `panel` must point to a run of one, and `index` be below `PANEL_RUN`.
#[inline(always)]
unsafe fn vectors<V: Simd>(panel: *const f32, index: usize) -> [V; WIDTH] {
    // SAFETY: the caller vouches for them.
    unsafe {
        [
            V::load(panel.add(index * WIDTH * V::LANES)),
            V::load(panel.add((index * WIDTH + 1) * V::LANES)),
        ]
    }
}
