//! Bitwise primitives on operands that lie alike, a byte at a time whatever their dtype.

use std::sync::atomic::{AtomicU8, Ordering};

use tynx_burn::{Binary, DType, Op, Result, Spec, Unary};

use crate::simd::{Simd, vectorized};
use crate::tensor::Tensor;
use crate::threads::{parallel_ranges, parallel_rows};

/// Tasks own whole cache lines.
const PIECE: usize = 64;

pub fn is_bitwise(op: &Op) -> bool {
    use Binary::{BitwiseAnd, BitwiseOr, BitwiseXor};
    matches!(op, Op::Unary(Unary::BitwiseNot) | Op::Binary(BitwiseAnd | BitwiseOr | BitwiseXor))
}

pub fn takes(op: &Op, inputs: &[Tensor], spec: &Spec) -> bool {
    is_bitwise(op) && inputs.iter().all(|x| x.spec == *spec && x.is_contiguous())
}

pub fn run(op: &Op, inputs: &[Tensor], spec: &Spec) -> Result<Tensor> {
    let (mut result, ones) = (Tensor::empty(spec)?, if spec.dtype == DType::Bool { 1 } else { !0 });
    let [a, b] = [0, inputs.len() - 1].map(|index| inputs[index].memory::<u8>());
    let (pieces, rest) = result.memory_mut::<u8>().as_chunks_mut::<PIECE>();
    let whole = pieces.len() * PIECE;
    combine(op, ones, &a[whole..], &b[whole..], rest);
    parallel_rows(pieces, 1, PIECE / 4, |first, out| {
        combine(op, ones, &a[first * PIECE..], &b[first * PIECE..], out.as_flattened_mut());
    });
    Ok(result)
}

/// Whether each byte is 0 or 1.
pub fn are_bools(bytes: &[u8]) -> bool {
    let seen = AtomicU8::new(0);
    parallel_ranges(bytes.len().div_ceil(PIECE), PIECE / 8, |pieces| {
        union(&bytes[pieces.start * PIECE..bytes.len().min(pieces.end * PIECE)], &seen);
    });
    seen.into_inner() <= 1
}

vectorized!(fn union(bytes: &[u8], seen: &AtomicU8) = united);

#[inline(always)]
fn united<V: Simd>(bytes: &[u8], seen: &AtomicU8) {
    seen.fetch_or(bytes.iter().fold(0, |bits, byte| bits | byte), Ordering::Relaxed);
}

vectorized!(fn combine(op: &Op, ones: u8, a: &[u8], b: &[u8], out: &mut [u8]) = combined);

// Plain loops, which the compiler vectorises for each instruction set.
#[inline(always)]
fn combined<V: Simd>(op: &Op, ones: u8, a: &[u8], b: &[u8], out: &mut [u8]) {
    let bytes = out.iter_mut().zip(a.iter().zip(b));
    match op {
        Op::Binary(Binary::BitwiseAnd) => bytes.for_each(|(out, (a, b))| *out = a & b),
        Op::Binary(Binary::BitwiseOr) => bytes.for_each(|(out, (a, b))| *out = a | b),
        Op::Binary(_) => bytes.for_each(|(out, (a, b))| *out = a ^ b),
        _ => bytes.for_each(|(out, (a, _))| *out = a ^ ones),
    }
}
