//! `from_front`: negative indices, counted from the end.

use smallvec::smallvec;
use tynx_burn::{Buffers, DType, Result, Settings, Spec, Specs, bail};

use crate::primitives::Primitive;
use crate::simd::{Simd, vectorized};
use crate::tensor::Tensor;

#[derive(Debug)]
pub struct FromFront(i64);

vectorized!(fn combine_bits(indices: &[i64], bits: &mut i64) = combine_bits_with);

#[inline(always)]
fn combine_bits_with<V: Simd>(indices: &[i64], bits: &mut i64) {
    *bits = indices.iter().fold(0, |bits, index| bits | index);
}

impl Primitive for FromFront {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        Ok(Self(settings.size("size")?.try_into().unwrap_or(i64::MAX)))
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        match inputs {
            &[x] if x.dtype == DType::I64 => Ok(smallvec![x.clone()]),
            _ => bail!(Value, "expected one operand, of int64"),
        }
    }

    /// Hardly any indices are negative, and then the result is the operand itself.
    fn run(&self, mut inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        if outputs[0].count() == 0 {
            return Ok(inputs);
        }
        let (indices, mut bits) = (inputs.swap_remove(0).contiguous()?, 0);
        combine_bits(indices.memory(), &mut bits);
        if bits >= 0 {
            return Ok(smallvec![indices]);
        }
        let mut result = Tensor::empty(&outputs[0])?;
        for (out, &index) in result.memory_mut().iter_mut().zip(indices.memory::<i64>()) {
            *out = if (-self.0..0).contains(&index) { index + self.0 } else { index };
        }
        Ok(smallvec![result])
    }
}
