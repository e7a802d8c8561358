//! A few rows times a weight in blocks, as in decoding: one pass over the codes, at memory's speed.
//!
//! A lane takes one word of a row of codes. The activations are laid out to match, a record for each
//! vector of words.

use std::ops::Range;

use tynx_burn::Result;

use super::activations::{Places, RUN, RUN_WORDS, round_row};
use super::weight::{Meaning, Weight};
use crate::memory::{Block, Scratch};
use crate::simd::ints::{Dot, Ints, dotted, layout, totals};
use crate::simd::{MAX_LANES, Simd, prefetch};
use crate::threads::{SyncPtr, parallel_ranges};

/// How far ahead of the codes that are read the next are asked for, in bytes.
const AHEAD: usize = 2048;

/// A record's vectors: the planes, and then for bytes their scales and each lane's sum.
fn record_vectors(bits: usize, rounds: bool) -> usize {
    if rounds { 8 / bits + 2 } else { 32 / bits }
}

fn lay_out_floats(x: &[f32], bits: usize, lanes: usize, records: &mut [f32]) {
    let fields = 32 / bits;
    for (x, record) in x.chunks(fields * lanes).zip(records.chunks_exact_mut(fields * lanes)) {
        for (lane, x) in x.chunks(fields).enumerate() {
            x.iter().enumerate().for_each(|(field, &x)| record[field * lanes + lane] = x);
        }
    }
}

dotted!(unsafe fn lay_out_bytes(x: &[f32], weight: &Weight, records: &mut [f32]) = bytes_laid_out);

#[inline(always)]
fn bytes_laid_out<D: Dot>(x: &[f32], weight: &Weight, records: &mut [f32]) {
    let (lanes, planes) = (D::V::LANES, 8 / weight.bits);
    let runs = (weight.words().next_multiple_of(lanes) * planes).div_ceil(RUN_WORDS);
    let mut scratch = Scratch::new(runs * (RUN_WORDS + 1) + lanes);
    let places = Places { runs, words: (0, RUN_WORDS), scales: (runs * RUN_WORDS, 1) };
    round_row(x, weight.bits, places, &mut scratch);
    let (words, scales) = scratch.split_at(runs * RUN_WORDS);
    let run_of = |word: usize| word * planes * 4 / RUN;
    let spread = D::V::from_ints(|lane| run_of(lane) as i32);
    for (index, record) in records.chunks_exact_mut((planes + 2) * lanes).enumerate() {
        let mut vectors = [D::V::zero(); 4];
        for (plane, vector) in vectors[..planes].iter_mut().enumerate() {
            let unsigned = D::V::read(&words[(index * planes + plane) * lanes..]);
            *vector = unsigned.sub_bytes(D::V::splat_int(0x8080_8080_u32 as i32));
        }
        // Interleaving often enough comes full circle, and so sorts the words by plane.
        for _ in 0..if planes > 1 { lanes.ilog2() } else { 0 } {
            let before = vectors;
            for pair in 0..planes / 2 {
                (vectors[2 * pair], vectors[2 * pair + 1]) =
                    before[pair].interleave(before[pair + planes / 2]);
            }
        }
        let mut sum = D::V::zero();
        for (plane, vector) in vectors[..planes].iter().enumerate() {
            vector.write(&mut record[plane * lanes..]);
            sum = D::dot_narrow(
                sum,
                D::V::splat_int((D::BIAS + 1).wrapping_mul(0x0101_0101)),
                *vector,
            );
        }
        D::V::read(&scales[run_of(index * lanes)..])
            .permute(spread)
            .write(&mut record[planes * lanes..]);
        // For centred codes, the very term that takes the centre off.
        let factor =
            if matches!(weight.meaning, Meaning::Centred) { D::BIAS - weight.centre() } else { 1 };
        sum.mul_ints(D::V::splat_int(factor)).write(&mut record[(planes + 1) * lanes..]);
    }
}

/// `out` is `[rows of x, rows of the weight]`.
pub fn multiply(
    x: &[f32],
    depth: usize,
    weight: &Weight,
    rounds: bool,
    out: &mut [f32],
) -> Result<()> {
    let (lanes, count) = (layout().lanes, x.len() / depth);
    let length = weight.words().next_multiple_of(lanes) * record_vectors(weight.bits, rounds);
    let mut records = Block::floats(count * length)?;
    for (x, records) in x.chunks_exact(depth).zip(records.slice_mut().chunks_exact_mut(length)) {
        if rounds {
            // SAFETY: it touches memory only through slices.
            unsafe { lay_out_bytes(x, weight, records) };
        } else {
            records.fill(0.0);
            lay_out_floats(x, weight.bits, lanes, records);
        }
    }
    assert!(out.len() == count * weight.rows);
    let pass =
        Pass { weight, records: records.slice(), length, rounds, out: SyncPtr(out.as_mut_ptr()) };
    // SAFETY: each task writes its own columns of `out`, and the records are laid out for `weight`.
    parallel_ranges(weight.rows.div_ceil(lanes), count * lanes * weight.words(), |groups| unsafe {
        run_groups(&pass, groups);
    });
    Ok(())
}

struct Pass<'a> {
    weight: &'a Weight,
    records: &'a [f32],
    /// Of one row's records.
    length: usize,
    rounds: bool,
    out: SyncPtr<f32>,
}

dotted!(unsafe fn run_groups(pass: &Pass, groups: Range<usize>) = groups_of);

#[inline(always)]
unsafe fn groups_of<D: Dot>(pass: &Pass, groups: Range<usize>) {
    let is_centred = matches!(pass.weight.meaning, Meaning::Centred);
    // SAFETY: the caller vouches for the groups.
    unsafe {
        match (pass.weight.bits, pass.rounds) {
            (4, true) if is_centred => pass.run::<D, 4, true, true>(groups),
            (4, false) if is_centred => pass.run::<D, 4, false, true>(groups),
            (2, true) => pass.run::<D, 2, true, false>(groups),
            (4, true) => pass.run::<D, 4, true, false>(groups),
            (_, true) => pass.run::<D, 8, true, false>(groups),
            (2, false) => pass.run::<D, 2, false, false>(groups),
            (4, false) => pass.run::<D, 4, false, false>(groups),
            (_, false) => pass.run::<D, 8, false, false>(groups),
        }
    }
}

impl Pass<'_> {
    /// Each group is a vector of the weight's rows. `CENTRED` spares the look at their meaning.
    ///
    /// # Safety
    /// The groups' columns of `out` must be this task's.
    #[inline(always)]
    unsafe fn run<D: Dot, const BITS: usize, const ROUNDS: bool, const CENTRED: bool>(
        &self,
        groups: Range<usize>,
    ) {
        let (weight, lanes) = (self.weight, D::V::LANES);
        let (words, blocks, shift) = (weight.words(), weight.blocks, weight.block_words.ilog2());
        let (codes, scales) = (weight.codes().as_ptr(), weight.scales().as_ptr());
        let reader = Reader {
            meaning: if CENTRED { &Meaning::Centred } else { &weight.meaning },
            spread: D::V::from_ints(|lane| (lane >> shift) as i32),
        };
        let step = record_vectors(BITS, ROUNDS) * lanes;
        for first in groups.map(|group| group * lanes) {
            let rows = first..weight.rows.min(first + lanes);
            for (index, records) in self.records.chunks_exact(self.length).enumerate() {
                let mut sums = [D::V::zero(); MAX_LANES];
                for (row, out) in rows.clone().zip(&mut sums) {
                    let (mut sum, mut record, mut word) = (D::V::zero(), records.as_ptr(), 0);
                    // Past a row's last block come the next row's, but for the weight's last rows.
                    let spare = (weight.rows - row - 1) * blocks >= lanes;
                    prefetch(scales.wrapping_add(row * blocks + AHEAD / 16).cast());
                    // SAFETY: each load is of this row's words and blocks, or of the spare blocks
                    // after them, and a record has `step` floats.
                    unsafe {
                        let codes = codes.add(row * words);
                        while spare && word + lanes <= words {
                            prefetch(codes.wrapping_add(word + AHEAD / 4).cast());
                            let block = (row * blocks + (word >> shift), lanes);
                            sum = reader.add::<D, BITS, ROUNDS>(
                                sum,
                                D::V::load(codes.add(word)),
                                scales,
                                block,
                                record,
                            );
                            (word, record) = (word + lanes, record.add(step));
                        }
                        while word < words {
                            prefetch(codes.wrapping_add(word + AHEAD / 4).cast());
                            let block = (row * blocks + (word >> shift), blocks - (word >> shift));
                            let codes = D::V::load_up_to(codes.add(word), words - word);
                            sum = reader.add::<D, BITS, ROUNDS>(sum, codes, scales, block, record);
                            (word, record) = (word + lanes, record.add(step));
                        }
                    }
                    *out = sum;
                }
                // SAFETY: the caller vouches for these columns.
                totals(&mut sums)
                    .write(unsafe { self.out.slice(index * weight.rows + first, rows.len()) });
            }
        }
    }
}

struct Reader<'a, V> {
    meaning: &'a Meaning,
    /// For each lane, its block among those that a vector's words begin with.
    spread: V,
}

impl<V: Ints> Reader<'_, V> {
    /// Adds the products of one vector of words, whose first block is `block`.
    ///
    /// # Safety
    /// `count` blocks from `block` on, and a whole record, must be readable.
    #[inline(always)]
    unsafe fn add<D: Dot<V = V>, const BITS: usize, const ROUNDS: bool>(
        &self,
        sum: V,
        codes: V,
        scales: *const f32,
        (block, count): (usize, usize),
        record: *const f32,
    ) -> V {
        // SAFETY: the caller vouches for the blocks and the record.
        unsafe {
            let scale = V::load_up_to(scales.add(block), count).permute(self.spread);
            let zero = match self.meaning {
                Meaning::ByteZeros(zeros) => V::load_bytes(zeros.ptr::<u8>().add(block), count)
                    .permute(self.spread)
                    .to_floats(),
                Meaning::FloatZeros(zeros) => {
                    V::load_up_to(zeros.ptr::<f32>().add(block), count).permute(self.spread)
                }
                _ => V::splat((1 << (BITS - 1)) as f32),
            };
            let mask = (1_i32 << BITS) - 1;
            if !ROUNDS {
                let mut dot = V::zero();
                for index in 0..32 / BITS {
                    let fields = codes.field((index * BITS) as u32, mask);
                    let steps = match self.meaning {
                        Meaning::Levels(levels) => fields.pick(levels),
                        _ => fields.to_floats() - zero,
                    };
                    dot = steps.mul_add(V::load(record.add(index * V::LANES)), dot);
                }
                return dot.mul_add(scale, sum);
            }
            let (planes, is_centred) = (8 / BITS, matches!(self.meaning, Meaning::Centred));
            let total = V::load(record.add((planes + 1) * V::LANES));
            let mut dot = if is_centred { total } else { V::zero() };
            for plane in 0..planes {
                let fields = codes.field((plane * BITS) as u32, mask.wrapping_mul(0x0101_0101));
                dot = D::dot_narrow(dot, fields, V::load(record.add(plane * V::LANES)));
            }
            let dot = match is_centred {
                true => dot.to_floats(),
                false => {
                    total.to_floats().mul_add(V::splat(D::BIAS as f32) - zero, dot.to_floats())
                }
            };
            dot.mul_add(scale * V::load(record.add(planes * V::LANES)), sum)
        }
    }
}
