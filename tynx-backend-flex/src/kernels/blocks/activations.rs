//! Rounding rows of activations to bytes, in the order in which a weight's words hold their fields.

use crate::simd::ints::Ints;
use crate::simd::vectorized;

/// Elements that share a scale.
pub const RUN: usize = 32;
/// Of one run.
pub const RUN_WORDS: usize = RUN / 4;

/// Where a row's runs go: the words of each, and its scale, as a start and a stride.
#[derive(Clone, Copy)]
pub struct Places {
    pub runs: usize,
    pub words: (usize, usize),
    pub scales: (usize, usize),
}

vectorized!(pub fn round_row(x: &[f32], bits: usize, places: Places, out: &mut [f32]) = rounded);

/// Gives each element `round(x / scale) + 128`. What `x` lacks of the runs is zero.
///
/// A word of codes is `8 / bits` planes, of the same field of each byte. The activations of one
/// such word come as one word for each plane.
#[inline(always)]
fn rounded<V: Ints>(x: &[f32], bits: usize, places: Places, out: &mut [f32]) {
    let mut last = [0.0; RUN];
    for run in 0..places.runs {
        let rest = x.get(run * RUN..).unwrap_or_default();
        let x = rest.first_chunk().unwrap_or_else(|| {
            last.fill(0.0);
            last[..rest.len()].copy_from_slice(rest);
            &last
        });
        // As integers, magnitudes keep their order, and NaN is the greatest.
        let mut peak = V::zero();
        for x in x.chunks_exact(V::LANES) {
            peak = peak.max_ints(V::read(x).abs());
        }
        peak = peak.fold(
            #[inline(always)]
            |a, b| a.max_ints(b),
        );
        // A scale that is not finite makes the products NaN, whatever the codes are.
        let scale = peak.lanes()[0] * (1.0 / 127.0);
        out[places.scales.0 + run * places.scales.1] = scale;
        let (factor, mut bytes) = (V::splat(1.0 / scale.max(f32::MIN_POSITIVE)), [0; RUN]);
        for (x, bytes) in x.chunks_exact(V::LANES).zip(bytes.chunks_exact_mut(V::LANES)) {
            let codes = (V::read(x) * factor).to_ints().add_ints(V::splat_int(128));
            // SAFETY: the slice has a byte for each lane.
            unsafe { codes.store_bytes(bytes.as_mut_ptr(), V::LANES) };
        }
        let words = &mut out[places.words.0 + run * places.words.1..];
        match bits {
            2 => in_planes::<4>(&bytes, words),
            4 => in_planes::<2>(&bytes, words),
            _ => in_planes::<1>(&bytes, words),
        }
    }
}

#[inline(always)]
fn in_planes<const PLANES: usize>(bytes: &[u8; RUN], words: &mut [f32]) {
    let mut ordered = [0; RUN];
    for (index, out) in ordered.iter_mut().enumerate() {
        let (word, byte) = (index / 4, index % 4);
        *out = bytes[word / PLANES * PLANES * 4 + byte * PLANES + word % PLANES];
    }
    for (word, bytes) in words[..RUN_WORDS].iter_mut().zip(ordered.as_chunks().0) {
        *word = f32::from_le_bytes(*bytes);
    }
}
