//! Elementwise primitives that make, read or combine codes. Each keeps its operand's layout.

use std::ops::Range;
use std::sync::Mutex;

use tynx_burn::{Buffers, DType, Result, Settings, Spec, Specs, broadcast, ensure};

use super::image::flip_of;
use super::sink::{ANY, Output, Sink, code};
use crate::axis::Axis;
use crate::primitives::{Primitive, expect, one, operands};
use crate::simd::ints::Ints;
use crate::simd::{for_vectors, vectorized};
use crate::tensor::Tensor;
use crate::threads::{parallel_ranges, parallel_rows};

/// `x` in dense memory, and a new tensor that is laid out alike.
fn with_result(x: Tensor, spec: &Spec) -> Result<(Tensor, Tensor)> {
    let order = x.order();
    Ok((x.dense_in(&order)?, Tensor::empty_in(spec, order.iter().copied())?))
}

fn expect_bytes(codes: &Spec) -> Result<()> {
    let is_byte = matches!(codes.dtype, DType::U8 | DType::I8);
    ensure!(is_byte && codes.count() > 0, Type, "expected some 8-bit codes, got {codes}");
    Ok(())
}

fn expect_floats(x: &Spec) -> Result<()> {
    ensure!(x.dtype == DType::F32 && x.count() > 0, Type, "expected some float32, got {x}");
    Ok(())
}

fn expect_numbers(numbers: [&Spec; 2]) -> Result<()> {
    numbers.iter().try_for_each(|x| expect("one scale and one zero point", x, &[], DType::F32))
}

#[derive(Clone, Copy)]
struct Rounding {
    scale: f32,
    zero: f32,
    low: f32,
    high: f32,
}

vectorized!(fn round_to_codes(x: &[f32], how: Rounding, out: &mut [u8]) = rounded);

#[inline(always)]
fn rounded<V: Ints>(x: &[f32], how: Rounding, out: &mut [u8]) {
    for_vectors::<V>(
        0..out.len(),
        #[inline(always)]
        |at| {
            let codes =
                (V::read(&x[at.clone()]) / V::splat(how.scale)).round() + V::splat(how.zero);
            let codes = codes.at_least(V::splat(how.low)).min(V::splat(how.high)).floor().to_ints();
            // SAFETY: the slice has that many bytes.
            unsafe { codes.store_bytes(out[at.clone()].as_mut_ptr(), at.len()) };
        },
    );
}

fn quantize(x: &Tensor, how: Rounding, result: &mut Tensor) {
    let x = x.memory::<f32>();
    let (lines, rest) = result.memory_mut::<u8>().as_chunks_mut::<64>();
    round_to_codes(&x[64 * lines.len()..], how, rest);
    parallel_rows(lines, 1, 128, |first, lines| {
        round_to_codes(&x[64 * first..], how, lines.as_flattened_mut())
    });
}

/// With one scale, to uint8. Core's decomposition of the others fuses into one chain.
#[derive(Debug)]
pub struct Quantize {
    low: f32,
    high: f32,
}

impl Primitive for Quantize {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        let dtype = settings.dtype("dtype")?;
        ensure!(dtype == DType::U8, Type, "expected uint8, got {dtype}");
        Ok(Self { low: code(settings, "low")?, high: code(settings, "high")? })
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let [x, scale, zero] = operands(inputs)?;
        expect_floats(x)?;
        expect_numbers([scale, zero])?;
        Ok([Spec::new(&x.shape, DType::U8)].into())
    }

    fn run(&self, mut inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let [scale, zero] = [1, 2].map(|index| inputs[index].memory::<f32>()[0]);
        let (x, mut result) = with_result(inputs.swap_remove(0), &outputs[0])?;
        quantize(&x, Rounding { scale, zero, low: self.low, high: self.high }, &mut result);
        Ok(one(result))
    }
}

#[derive(Debug)]
pub struct QuantizeDynamic;

vectorized!(fn widen_range(x: &[f32], range: &Mutex<[f32; 2]>) = widened);

/// NaN makes both ends NaN.
#[inline(always)]
fn widened<V: Ints>(x: &[f32], range: &Mutex<[f32; 2]>) {
    let ([mut low, mut high], mut nan) = ([[V::zero(); 4]; 2], V::zero());
    for chunk in x.chunks(4 * V::LANES) {
        for index in 0..4 {
            let x = V::read(chunk.get(index * V::LANES..).unwrap_or_default());
            (low[index], high[index]) = (low[index].min(x), high[index].max(x));
            nan = V::select(x.eq(x), nan, x);
        }
    }
    let mut range = range.lock().expect("nothing panics while it is held");
    let [mut least, mut greatest] =
        [V::splat(range[0]).minimum(nan), V::splat(range[1]).maximum(nan)];
    for index in 0..4 {
        (least, greatest) = (least.minimum(low[index]), greatest.maximum(high[index]));
    }
    for _ in 0..V::LANES.ilog2() {
        let (lows, highs) = (least.interleave(least), greatest.interleave(greatest));
        (least, greatest) = (lows.0.minimum(lows.1), highs.0.maximum(highs.1));
    }
    *range = [least.lanes()[0], greatest.lanes()[0]];
}

impl Primitive for QuantizeDynamic {
    fn parse(_: &dyn Settings) -> Result<Self> {
        Ok(Self)
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let [x] = operands(inputs)?;
        expect_floats(x)?;
        let results = [(&x.shape[..], DType::U8), (&[], DType::F32), (&[], DType::U8)];
        Ok(results.into_iter().map(|(shape, dtype)| Spec::new(shape, dtype)).collect())
    }

    fn run(&self, mut inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let (x, mut codes) = with_result(inputs.swap_remove(0), &outputs[0])?;
        let (elements, range) = (x.memory::<f32>(), Mutex::new([0.0; 2]));
        parallel_ranges(elements.len(), 1, |part| widen_range(&elements[part], &range));
        let [low, high] = range.into_inner().expect("nothing panics while it is held");
        let scale = if high == low { 1.0 } else { (high - low) / 255.0 };
        let zero = (-low / scale).round_ties_even() as u8;
        quantize(&x, Rounding { scale, zero: zero.into(), low: 0.0, high: 255.0 }, &mut codes);
        let [mut scales, mut zeros] = [Tensor::empty(&outputs[1])?, Tensor::empty(&outputs[2])?];
        (scales.memory_mut()[0], zeros.memory_mut()[0]) = (scale, zero);
        Ok([codes, scales, zeros].into_iter().collect())
    }
}

/// Of bytes with one scale.
#[derive(Debug)]
pub struct Dequantize;

vectorized!(fn scale_codes(codes: &[u8], flip: u8, numbers: [f32; 2], out: &mut [f32]) = scaled);

#[inline(always)]
fn scaled<V: Ints>(codes: &[u8], flip: u8, [scale, zero]: [f32; 2], out: &mut [f32]) {
    for_vectors::<V>(
        0..out.len(),
        #[inline(always)]
        |at| {
            // SAFETY: the slice has that many bytes.
            let codes = unsafe { V::load_bytes(codes[at.clone()].as_ptr(), at.len()) };
            let flipped = codes.sub_bytes(V::splat_int(flip.into()));
            let codes = flipped.add_ints(V::splat_int(-i32::from(flip))).to_floats();
            ((codes - V::splat(zero)) * V::splat(scale)).write(&mut out[at]);
        },
    );
}

impl Primitive for Dequantize {
    fn parse(_: &dyn Settings) -> Result<Self> {
        Ok(Self)
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let [codes, scale, zero] = operands(inputs)?;
        expect_bytes(codes)?;
        expect_numbers([scale, zero])?;
        Ok([Spec::new(&codes.shape, DType::F32)].into())
    }

    fn run(&self, mut inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let numbers = [1, 2].map(|index| inputs[index].memory::<f32>()[0]);
        let (codes, mut result) = with_result(inputs.swap_remove(0), &outputs[0])?;
        parallel_rows(result.memory_mut(), 1, 1, |first, out| {
            scale_codes(&codes.memory()[first..], flip_of(&codes), numbers, out);
        });
        Ok(one(result))
    }
}

/// In a table of bytes.
#[derive(Debug)]
pub struct Lookup;

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
fn look_up_lines(codes: &[[u8; 64]], table: &[u8; 256], out: &mut [[u8; 64]]) {
    use std::arch::x86_64::*;
    // SAFETY: each load and store is of one whole array of 64 bytes.
    unsafe {
        let quarters = table.as_ptr().cast::<[__m512i; 4]>().read_unaligned();
        for (codes, out) in codes.iter().zip(out) {
            let codes = _mm512_loadu_si512(codes.as_ptr().cast());
            let low = _mm512_permutex2var_epi8(quarters[0], codes, quarters[1]);
            let high = _mm512_permutex2var_epi8(quarters[2], codes, quarters[3]);
            let entries = _mm512_mask_blend_epi8(_mm512_movepi8_mask(codes), low, high);
            _mm512_storeu_si512(out.as_mut_ptr().cast(), entries);
        }
    }
}

/// Looks up as many leading codes as the instruction set can in vectors, and says how many.
#[allow(unused_variables)]
fn look_up_vectors(codes: &[u8], table: &[u8; 256], out: &mut [u8]) -> usize {
    #[cfg(target_arch = "x86_64")]
    if crate::simd::isa() == crate::simd::Isa::Avx512 && is_x86_feature_detected!("avx512vbmi") {
        // SAFETY: the CPU was just seen to have the instructions.
        unsafe { look_up_lines(codes.as_chunks().0, table, out.as_chunks_mut().0) };
        return out.len() / 64 * 64;
    }
    0
}

impl Primitive for Lookup {
    fn parse(_: &dyn Settings) -> Result<Self> {
        Ok(Self)
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let [codes, table] = operands(inputs)?;
        expect_bytes(codes)?;
        expect_bytes(table)?;
        expect("a table", table, &[256], table.dtype)?;
        Ok([Spec::new(&codes.shape, table.dtype)].into())
    }

    fn run(&self, mut inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let table = inputs.swap_remove(1).contiguous()?;
        let table: &[u8; 256] =
            table.memory().try_into().expect("the shape rule counts the entries");
        let (codes, mut result) = with_result(inputs.swap_remove(0), &outputs[0])?;
        parallel_rows(result.memory_mut::<u8>(), 1, 1, |first, out| {
            let codes = &codes.memory::<u8>()[first..][..out.len()];
            let done = look_up_vectors(codes, table, out);
            let rest = out[done..].iter_mut().zip(&codes[done..]);
            rest.for_each(|(out, &code)| *out = table[usize::from(code)]);
        });
        Ok(one(result))
    }
}

#[derive(Debug)]
pub struct Combine {
    multiplies: bool,
    zeros: [f32; 2],
    gains: [f32; 2],
    output: Output,
}

vectorized!(unsafe fn combine_run(how: &Combine, codes: [*const u8; 2], sink: Sink, run: Range<usize>) = combined);

/// # Safety
/// Each of `codes` must have as many bytes as `run`, which must be this task's in the sink.
#[inline(always)]
unsafe fn combined<V: Ints>(how: &Combine, codes: [*const u8; 2], sink: Sink, run: Range<usize>) {
    let Combine { multiplies, zeros, gains, .. } = *how;
    for_vectors::<V>(
        0..run.len(),
        // SAFETY: the caller vouches for the bytes and for the elements.
        #[inline(always)]
        |at| unsafe {
            let a =
                V::load_bytes(codes[0].add(at.start), at.len()).to_floats() - V::splat(zeros[0]);
            let b =
                V::load_bytes(codes[1].add(at.start), at.len()).to_floats() - V::splat(zeros[1]);
            // The codes' product is exact, so only its scaling rounds.
            let result = match multiplies {
                true => a * b * V::splat(gains[0] * gains[1]),
                false => a * V::splat(gains[0]) + b * V::splat(gains[1]),
            };
            sink.put::<V, ANY>(result, run.start + at.start, at.len());
        },
    );
}

impl Primitive for Combine {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        Ok(Self {
            multiplies: settings.flag("multiplies")?,
            zeros: [code(settings, "a_zero")?, code(settings, "b_zero")?],
            gains: [settings.float("a_gain")? as f32, settings.float("b_gain")? as f32],
            output: Output::parse(settings)?,
        })
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let [a, b] = operands(inputs)?;
        for codes in [a, b] {
            expect_bytes(codes)?;
            expect("codes", codes, &codes.shape, DType::U8)?;
        }
        Ok([Spec::new(&broadcast(&a.shape, &b.shape)?, self.output.dtype)].into())
    }

    fn run(&self, inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        /// An operand whose contiguous runs are shorter than this is copied.
        const LEAST_RUN: usize = 8;
        let spec = &outputs[0];
        let whole = [0, 1].map(|index| inputs[index].clone().expand(&spec.shape));
        let order = whole[usize::from(inputs[1].spec.count() > inputs[0].spec.count())].order();
        let places = |x: &Tensor| Axis::new(order.iter().map(|&axis| x.dim(axis)));
        let [a, b] = whole.map(|x| match places(&x) {
            Axis { step: 1, run: LEAST_RUN.., .. } => Ok(x),
            _ => x.dense_in(&order),
        });
        let (codes, result) = ([a?, b?], Tensor::empty_in(spec, order.iter().copied())?);
        let (places, sink) = (codes.each_ref().map(places), Sink::new(&result, self.output, None));
        // Both runs are products of the innermost sizes, so the shorter divides the longer.
        let run = places[0].run.min(places[1].run);
        parallel_ranges(spec.count(), 1, |Range { mut start, end }| {
            while start < end {
                let stop = end.min((start + 1).next_multiple_of(run));
                let at = |index: usize| {
                    codes[index].ptr::<u8>().wrapping_offset(places[index].offset(start))
                };
                // SAFETY: both operands are contiguous over this run of the task's own elements.
                unsafe { combine_run(self, [at(0), at(1)], sink, start..stop) };
                start = stop;
            }
        });
        Ok(one(result))
    }
}
