//! Elementwise primitives on integers, which index arithmetic and masks are made of.
//!
//! Blocks of every dtype but uint64 are widened to `i64`, and the results wrap as they are stored.

use std::ops::Range;
use std::sync::OnceLock;

use smallvec::SmallVec;
use tynx_burn::{Binary, Compare, DType, Error, Op, Result, Spec, Unary, ensure};

use super::{Operand, layout};
use crate::simd::{Simd, vectorized};
use crate::tensor::Tensor;
use crate::threads::{SyncPtr, parallel_ranges};

const BLOCK: usize = 256;

/// Calls a macro with the Rust type of a dtype that [`takes`] admits.
macro_rules! by_dtype {
    ($dtype:expr, $body:ident) => {
        match $dtype {
            DType::I8 => $body!(i8),
            DType::I16 => $body!(i16),
            DType::I32 => $body!(i32),
            DType::I64 => $body!(i64),
            DType::Bool | DType::U8 => $body!(u8),
            DType::U16 => $body!(u16),
            DType::U32 => $body!(u32),
            dtype => unreachable!("{dtype} does not fit an i64"),
        }
    };
}

/// Whether [`run`] takes `op`, whose last operand has `dtype`.
pub fn takes(op: &Op, dtype: DType, result: DType) -> bool {
    let fits = |dtype: DType| !dtype.is_float() && dtype != DType::U64;
    fits(dtype)
        && fits(result)
        && matches!(op, Op::Cast { .. } | Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Where)
}

pub fn run(op: &Op, inputs: &[Tensor], spec: &Spec) -> Result<Tensor> {
    let order = layout(inputs, spec);
    let operands: SmallVec<[Operand; 3]> =
        inputs.iter().map(|x| Operand::new(x, spec, &order)).collect();
    let result = Tensor::empty_in(spec, order.iter().copied())?;
    let (out, failure) = (SyncPtr(result.ptr::<u8>()), OnceLock::new());
    parallel_ranges(spec.count(), 2, |range| {
        // SAFETY: each operand's axis covers the result, which is new, and tasks' ranges are disjoint.
        unsafe { run_range(op, &operands, out.at(0), spec.dtype, range, &failure) }
    });
    failure.into_inner().map_or(Ok(result), Err)
}

vectorized!(unsafe fn run_range(
    op: &Op, operands: &[Operand], out: *mut u8, dtype: DType, range: Range<usize>, failure: &OnceLock<Error>,
) = run_range_with);

/// Plain loops, which the compiler vectorises for each instruction set.
///
/// # Safety
/// `range` must lie in each operand's axis and in `out`, where nothing else may touch it.
#[inline(always)]
unsafe fn run_range_with<V: Simd>(
    op: &Op,
    operands: &[Operand],
    out: *mut u8,
    dtype: DType,
    range: Range<usize>,
    failure: &OnceLock<Error>,
) {
    let mut blocks = [[0; BLOCK]; 3];
    for start in range.clone().step_by(BLOCK) {
        let len = BLOCK.min(range.end - start);
        for (operand, block) in operands.iter().zip(&mut blocks) {
            // SAFETY: the caller vouches for the range.
            unsafe {
                operand.read(
                    start..start + len,
                    #[inline(always)]
                    |operand, range| load(operand, range, block),
                )
            };
        }
        let [a, b, c] = &mut blocks;
        if let Err(error) = compute(op, operands[operands.len() - 1].dtype, &mut a[..len], b, c) {
            failure.get_or_init(|| error);
            return;
        }
        macro_rules! store {
            ($type:ty) => {{
                // SAFETY: the caller vouches for the range.
                let out = unsafe { SyncPtr(out.cast::<$type>()).slice(start, len) };
                for (out, value) in out.iter_mut().zip(a) {
                    *out = *value as $type;
                }
            }};
        }
        by_dtype!(dtype, store);
    }
}

/// # Safety
/// `range` must lie in the operand's axis.
#[inline(always)]
unsafe fn load(operand: &Operand, range: Range<usize>, block: &mut [i64; BLOCK]) {
    for (position, offset, len) in operand.axis.runs(range) {
        macro_rules! widen {
            ($type:ty) => {{
                let from = operand.start.at(0).cast::<$type>().wrapping_offset(offset);
                let to = &mut block[position..position + len];
                // SAFETY: each element read is in this run of the axis.
                let read = |at: isize| i64::from(unsafe { *from.offset(at) });
                match operand.axis.step {
                    0 => to.fill(read(0)),
                    1 => {
                        for (i, value) in to.iter_mut().enumerate() {
                            *value = read(i as isize);
                        }
                    }
                    step => {
                        for (i, value) in to.iter_mut().enumerate() {
                            *value = read(i as isize * step);
                        }
                    }
                }
            }};
        }
        by_dtype!(operand.dtype, widen);
    }
}

/// Leaves the results in `a`.
#[inline(always)]
fn compute(op: &Op, dtype: DType, a: &mut [i64], b: &[i64], c: &[i64]) -> Result<()> {
    macro_rules! each {
        (|$a:ident, $b:pat_param| $result:expr) => {
            for (slot, &$b) in a.iter_mut().zip(b) {
                let $a = *slot;
                *slot = i64::from($result);
            }
        };
    }
    if let Op::Binary(kind @ (Binary::Div | Binary::Rem)) = op {
        let least = dtype.int_range().0 as i64;
        ensure!(!b[..a.len()].contains(&0), ZeroDivision, "integer division by zero");
        let overflows = *kind == Binary::Div && a.iter().zip(b).any(|pair| pair == (&least, &-1));
        ensure!(!overflows, Overflow, "{least} / -1 does not fit {dtype}");
    }
    match op {
        Op::Cast { dtype: DType::Bool } => each!(|a, _| a != 0),
        Op::Cast { .. } => {}
        Op::Unary(Unary::Neg) => each!(|a, _| a.wrapping_neg()),
        Op::Unary(Unary::Abs) => each!(|a, _| a.wrapping_abs()),
        Op::Unary(Unary::BitwiseNot) if dtype.is_int() => each!(|a, _| !a),
        Op::Binary(Binary::Add) => each!(|a, b| a.wrapping_add(b)),
        Op::Binary(Binary::Sub) => each!(|a, b| a.wrapping_sub(b)),
        Op::Binary(Binary::Mul) => each!(|a, b| a.wrapping_mul(b)),
        Op::Binary(Binary::Div) => each!(|a, b| a / b),
        Op::Binary(Binary::Rem) => each!(|a, b| a.wrapping_rem(b)),
        Op::Binary(Binary::Maximum) => each!(|a, b| a.max(b)),
        Op::Binary(Binary::Minimum) => each!(|a, b| a.min(b)),
        Op::Binary(Binary::BitwiseAnd) => each!(|a, b| a & b),
        Op::Binary(Binary::BitwiseOr) => each!(|a, b| a | b),
        Op::Binary(Binary::BitwiseXor) => each!(|a, b| a ^ b),
        // In a narrower dtype, a count from its width to 63 shifts every bit out as well.
        Op::Binary(Binary::ShiftLeft) => each!(|a, b| if (b as u64) < 64 { a << b } else { 0 }),
        Op::Binary(Binary::ShiftRight) => each!(|a, b| a >> (b as u64).min(63)),
        Op::Compare(Compare::Eq) => each!(|a, b| a == b),
        Op::Compare(Compare::Lt) => each!(|a, b| a < b),
        Op::Compare(Compare::Le) => each!(|a, b| a <= b),
        Op::Where => {
            for (a, (&b, &c)) in a.iter_mut().zip(b.iter().zip(c)) {
                *a = if *a != 0 { b } else { c };
            }
        }
        _ => unreachable!("{} does not take {dtype}", op.name()),
    }
    Ok(())
}
