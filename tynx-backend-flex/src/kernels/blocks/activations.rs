//! Rounding rows of activations to bytes, in the order in which a weight's words hold their fields.

use crate::simd::ints::Ints;
use crate::simd::{MAX_LANES, vectorized};

/// Elements that share a scale.
pub const RUN: usize = 32;
/// Of one run.
pub const RUN_WORDS: usize = RUN / 4;

vectorized!(pub fn round_row(x: &[f32], bits: usize, words: &mut [u32], scales: &mut [f32]) = rounded);

/// Gives each element `round(x / scale) + 128`. What `x` lacks of `scales.len()` runs is zero.
///
/// A word of codes is `8 / bits` planes, of the same field of each byte. The activations of one
/// such word come as one word for each plane.
#[inline(always)]
fn rounded<V: Ints>(x: &[f32], bits: usize, words: &mut [u32], scales: &mut [f32]) {
    for (run, (words, scale)) in words.chunks_exact_mut(RUN_WORDS).zip(scales).enumerate() {
        let x = x.get(run * RUN..).unwrap_or_default();
        let (mut vectors, mut peak) = ([V::zero(); RUN / 4], V::zero());
        for (index, vector) in vectors[..RUN / V::LANES].iter_mut().enumerate() {
            *vector = V::read(x.get(index * V::LANES..).unwrap_or_default());
            peak = peak.maximum(vector.abs());
        }
        peak = peak.fold(
            #[inline(always)]
            |a, b| a.maximum(b),
        );
        *scale = peak.lanes()[0] / 127.0;
        // A scale that is not finite makes the products NaN, whatever the codes are.
        let (factor, limit) = (V::splat(127.0) / peak.at_least(V::splat(1e-36)), V::splat(127.0));
        let mut bytes = [0; RUN + MAX_LANES];
        for (index, vector) in vectors[..RUN / V::LANES].iter().enumerate() {
            let codes = (*vector * factor).at_least(V::splat(-127.0)).min(limit).to_ints();
            // SAFETY: the array has a vector to spare.
            unsafe {
                codes
                    .add_ints(V::splat_int(128))
                    .store_bytes(bytes[index * V::LANES..].as_mut_ptr(), V::LANES)
            };
        }
        match bits {
            2 => in_planes::<4>(&bytes, words),
            4 => in_planes::<2>(&bytes, words),
            _ => in_planes::<1>(&bytes, words),
        }
    }
}

#[inline(always)]
fn in_planes<const PLANES: usize>(bytes: &[u8; RUN + MAX_LANES], words: &mut [u32]) {
    let mut ordered = [0; RUN];
    for (index, out) in ordered.iter_mut().enumerate() {
        let (word, byte) = (index / 4, index % 4);
        *out = bytes[word / PLANES * PLANES * 4 + byte * PLANES + word % PLANES];
    }
    for (word, bytes) in words[..RUN_WORDS].iter_mut().zip(ordered.as_chunks().0) {
        *word = u32::from_le_bytes(*bytes);
    }
}
