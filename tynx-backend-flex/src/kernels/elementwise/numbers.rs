//! Elementwise primitives on float64, and on the integers that indices and masks are made of.
//!
//! Blocks are computed in a [`Lane`] that holds their dtype, and integers wrap as they are stored.

use std::ops::Range;
use std::sync::OnceLock;

use smallvec::SmallVec;
use tynx_burn::{DType, Error, Op, Result, Spec, Unary};

use super::lanes::Lane;
use super::{Operand, layout};
use crate::simd::{Simd, vectorized};
use crate::tensor::Tensor;
use crate::threads::{SyncPtr, parallel_ranges};

const BLOCK: usize = 512;

/// Whether [`run`] takes `op`, whose last operand has `dtype`, and which no chain takes.
pub fn takes(op: &Op, dtype: DType, result: DType) -> bool {
    let fits = |dtype: DType| !dtype.is_half() && dtype != DType::U64;
    fits(dtype)
        && fits(result)
        && *op != Op::Unary(Unary::Erf)
        && matches!(op, Op::Cast { .. } | Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Where)
}

struct Job<'a> {
    op: &'a Op,
    operands: &'a [Operand],
    out: SyncPtr<u8>,
    dtype: DType,
    failure: OnceLock<Error>,
}

pub fn run(op: &Op, inputs: &[Tensor], spec: &Spec) -> Result<Tensor> {
    let order = layout(inputs, spec);
    let operands: SmallVec<[Operand; 3]> =
        inputs.iter().map(|x| Operand::new(x, spec, &order)).collect();
    let result = Tensor::empty_in(spec, order.iter().copied())?;
    let (out, failure) = (SyncPtr(result.ptr::<u8>()), OnceLock::new());
    let job = Job { op, operands: &operands, out, dtype: spec.dtype, failure };
    let is_function = spec.dtype == DType::F64 && matches!(op, Op::Unary(_));
    parallel_ranges(
        spec.count().div_ceil(BLOCK),
        BLOCK << (3 * usize::from(is_function)),
        |blocks| {
            // SAFETY: each operand's axis covers the result, which is new, and tasks' ranges are disjoint.
            unsafe { run_range(&job, blocks.start * BLOCK..spec.count().min(blocks.end * BLOCK)) }
        },
    );
    job.failure.into_inner().map_or(Ok(result), Err)
}

vectorized!(unsafe fn run_range(job: &Job, range: Range<usize>) = run_range_with);

/// Plain loops, which the compiler vectorises for each instruction set.
#[inline(always)]
unsafe fn run_range_with<V: Simd>(job: &Job, range: Range<usize>) {
    // SAFETY: the caller's promises are passed on.
    unsafe {
        match job.operands[job.operands.len() - 1].dtype {
            DType::Bool | DType::U8 => run_blocks::<u8>(job, range),
            DType::U32 | DType::I64 => run_blocks::<i64>(job, range),
            DType::F32 | DType::F64 => run_blocks::<f64>(job, range),
            _ => run_blocks::<i32>(job, range),
        }
    }
}

/// # Safety
/// `range` must lie in each operand's axis and in the result, where nothing else may touch it.
#[inline(always)]
unsafe fn run_blocks<L: Lane>(job: &Job, range: Range<usize>) {
    let Job { op, operands, out, dtype, failure } = job;
    // Each operand's block, and then the result's.
    let longest = BLOCK.min(range.len());
    let mut blocks = SmallVec::<[L; 4 * BLOCK]>::from_elem(L::default(), 4 * longest);
    let (given, held) = blocks.split_at_mut(3 * longest);
    for start in range.clone().step_by(BLOCK) {
        let (len, mut values) = (BLOCK.min(range.end - start), [&[][..]; 3]);
        let places = given.chunks_exact_mut(longest).zip(&mut values);
        for (operand, (block, values)) in operands.iter().zip(places) {
            let Operand { axis, start: first, .. } = operand;
            if L::is(operand.dtype) && axis.is_contiguous() {
                // SAFETY: the caller vouches for the range, which nothing writes.
                *values =
                    unsafe { std::slice::from_raw_parts(first.0.cast::<L>().add(start), len) };
                continue;
            }
            if start == range.start || !(axis.is_simple() && axis.step == 0) {
                // SAFETY: the caller vouches for the range.
                unsafe {
                    operand.read(
                        start..start + len,
                        #[inline(always)]
                        |operand, range| L::load(operand, range, block),
                    )
                };
            }
            *values = &block[..len];
        }
        let (to, is_direct) = (out.at((start * dtype.size()) as isize), L::is(*dtype));
        let results = match is_direct {
            // SAFETY: the caller vouches for this part of the result.
            true => unsafe { SyncPtr(to.cast()).slice(0, len) },
            false => &mut held[..len],
        };
        if let Err(error) = L::compute(op, operands[operands.len() - 1].dtype, values, results) {
            failure.get_or_init(|| error);
            return;
        }
        if !is_direct {
            // SAFETY: likewise.
            unsafe { L::store(results, to, *dtype) };
        }
    }
}
