//! A weight `[rows, depth]` as codes in blocks, and its unpacking to floats.

use std::ops::Range;

use tynx_burn::{DType, Result, Spec, bail, ensure};

use super::activations::RUN;
use crate::primitives::expect;
use crate::simd::ints::{Ints, layout};
use crate::simd::vectorized;
use crate::tensor::Tensor;
use crate::threads::parallel_rows;

/// Checks a weight's operands, and gives its rows. A block is a power of two of whole words.
pub fn expect_weight(weight: &[&Spec], bits: usize, depth: usize) -> Result<usize> {
    let [codes, scales, more @ ..] = weight else { bail!(Value, "expected codes and scales") };
    let (&[rows @ (1..), blocks @ (1..), bytes @ (4..)], 2 | 4 | 8) = (&codes.shape[..], bits)
    else {
        bail!(Value, "expected blocks of 2, 4 or 8 bits and a word or more, got {bits} and {codes}")
    };
    ensure!(bytes.is_power_of_two(), Value, "expected a power of two of bytes, got {bytes}");
    expect("codes", codes, &[rows, depth.div_ceil(bytes * 8 / bits), bytes], DType::U8)?;
    expect("scales", scales, &[rows, blocks], DType::F32)?;
    match more {
        [] => {}
        [levels] if levels.rank() == 1 && bits < 8 => {
            expect("levels", levels, &[1 << bits], DType::F32)?
        }
        [zeros] if zeros.dtype == DType::U8 => {
            expect("zero points", zeros, &[rows, blocks], DType::U8)?
        }
        [zeros] => expect("zero points", zeros, &[rows, blocks], DType::F32)?,
        _ => bail!(Value, "expected a weight of 2 or 3 operands, got {}", weight.len()),
    }
    Ok(rows)
}

/// What a field stands for, before its block's scale.
pub enum Meaning {
    Centred,
    ByteZeros(Tensor),
    FloatZeros(Tensor),
    Levels([f32; 16]),
}

pub struct Weight {
    codes: Tensor,
    scales: Tensor,
    pub meaning: Meaning,
    pub bits: usize,
    pub rows: usize,
    pub blocks: usize,
    pub block_words: usize,
}

impl Weight {
    pub fn new(operands: &[Tensor], bits: usize) -> Result<Self> {
        let dense = |index: usize| operands[index].clone().contiguous();
        let mut codes = dense(0)?;
        if !codes.ptr::<u32>().is_aligned() {
            codes = codes.copy_in(&[0, 1, 2])?;
        }
        let meaning = match operands.get(2) {
            None => Meaning::Centred,
            Some(zeros) if zeros.dtype() == DType::U8 => Meaning::ByteZeros(dense(2)?),
            Some(zeros) if zeros.rank() == 2 => Meaning::FloatZeros(dense(2)?),
            Some(_) => {
                let mut levels = [0.0; 16];
                levels[..1 << bits].copy_from_slice(dense(2)?.memory());
                Meaning::Levels(levels)
            }
        };
        let [rows, blocks, bytes] = [0, 1, 2].map(|axis| codes.shape()[axis]);
        Ok(Self { codes, scales: dense(1)?, meaning, bits, rows, blocks, block_words: bytes / 4 })
    }

    /// Of one row.
    #[inline(always)]
    pub fn words(&self) -> usize {
        self.blocks * self.block_words
    }

    /// With the last block whole.
    pub fn depth(&self) -> usize {
        self.words() * 32 / self.bits
    }

    /// The words of the codes, as the floats that vectors load.
    #[inline(always)]
    pub fn codes(&self) -> &[f32] {
        self.codes.memory()
    }

    #[inline(always)]
    pub fn scales(&self) -> &[f32] {
        self.scales.memory()
    }

    #[inline(always)]
    pub fn centre(&self) -> i32 {
        1 << (self.bits - 1)
    }

    /// Whether its fields can be multiplied, exactly, by activations that are rounded to bytes.
    pub fn takes_bytes(&self) -> bool {
        let is_linear = !matches!(self.meaning, Meaning::Levels(_));
        is_linear && self.depth() / self.blocks >= RUN && (self.bits < 8 || layout().per_word == 4)
    }

    /// Whether each field less its zero point is a signed byte, no wider than it by more than a bit.
    pub fn fits_bytes(&self) -> bool {
        match &self.meaning {
            Meaning::Centred => true,
            Meaning::ByteZeros(zeros) if self.bits == 8 => {
                zeros.memory::<u8>().iter().all(|&zero| zero == 128)
            }
            Meaning::ByteZeros(zeros) => {
                zeros.memory::<u8>().iter().fold(0, |any, zero| any | zero) >> self.bits == 0
            }
            _ => false,
        }
    }

    /// Ranges of rows, each of about `floats` elements.
    pub fn slabs(&self, floats: usize) -> impl Iterator<Item = Range<usize>> {
        let count = (self.rows * self.depth()).div_ceil(floats);
        let (rows, height) = (self.rows, self.rows.div_ceil(count).next_multiple_of(64));
        (0..rows).step_by(height).map(move |first| first..rows.min(first + height))
    }

    /// `[rows, depth]` in floats.
    pub fn unpacked(&self, rows: Range<usize>, depth: usize) -> Result<Tensor> {
        let mut floats = Tensor::temporary(&[rows.len(), self.depth()], &[0, 1])?;
        parallel_rows(floats.memory_mut(), self.depth(), 1, |first, out| {
            unpack_blocks(self, (rows.start + first) * self.blocks, out);
        });
        Ok(floats.narrow(1, 0, depth, 1))
    }
}

vectorized!(fn unpack_blocks(weight: &Weight, first: usize, out: &mut [f32]) = unpack);

#[inline(always)]
fn unpack<V: Ints>(weight: &Weight, first: usize, out: &mut [f32]) {
    match weight.bits {
        2 => unpack_fields::<V, 4>(weight, first, out),
        4 => unpack_fields::<V, 2>(weight, first, out),
        _ => unpack_fields::<V, 1>(weight, first, out),
    }
}

/// A byte has `FIELDS` fields.
#[inline(always)]
fn unpack_fields<V: Ints, const FIELDS: usize>(weight: &Weight, first: usize, out: &mut [f32]) {
    let (bytes, bits) = (4 * weight.block_words, 8 / FIELDS as u32);
    let (codes, scales) = (weight.codes.memory::<u8>(), weight.scales());
    for (block, out) in (first..).zip(out.chunks_exact_mut(bytes * FIELDS)) {
        let zero = V::splat(match &weight.meaning {
            Meaning::ByteZeros(zeros) => zeros.memory::<u8>()[block].into(),
            Meaning::FloatZeros(zeros) => zeros.memory()[block],
            _ => weight.centre() as f32,
        });
        let codes = codes[block * bytes..][..bytes].chunks(V::LANES);
        for (codes, out) in codes.zip(out.chunks_mut(V::LANES * FIELDS)) {
            // SAFETY: the slice has that many bytes.
            let packed = unsafe { V::load_bytes(codes.as_ptr(), codes.len()) };
            let mut planes = [packed; FIELDS];
            for (index, plane) in planes.iter_mut().enumerate() {
                let fields = packed.field(index as u32 * bits, (1 << bits) - 1);
                *plane = V::splat(scales[block])
                    * match &weight.meaning {
                        Meaning::Levels(levels) => fields.pick(levels),
                        _ => fields.to_floats() - zero,
                    };
            }
            for _ in 0..FIELDS.ilog2() {
                let before = planes;
                for index in 0..FIELDS / 2 {
                    (planes[2 * index], planes[2 * index + 1]) =
                        before[index].interleave(before[index + FIELDS / 2]);
                }
            }
            for (plane, out) in planes.into_iter().zip(out.chunks_mut(V::LANES)) {
                plane.write(out);
            }
        }
    }
}
