//! Checking indices, and `from_front`, which counts negative ones from the end.

use smallvec::smallvec;
use tynx_burn::{Buffers, DType, Result, Settings, Spec, Specs, bail};

use crate::primitives::Primitive;
use crate::simd::{Simd, vectorized};
use crate::tensor::Tensor;

#[derive(Debug)]
pub struct FromFront(i64);

vectorized!(fn find_greatest(indices: &[i64], greatest: &mut u64) = greatest_found);

/// As unsigned numbers, among which a negative index is greater than any size.
#[inline(always)]
fn greatest_found<V: Simd>(indices: &[i64], greatest: &mut u64) {
    *greatest = indices.iter().fold(0, |greatest, &index| greatest.max(index as u64));
}

/// The first index that is negative, or not below `size`.
pub fn first_outside(indices: &[i64], size: usize) -> Option<i64> {
    let (size, mut greatest) = (size as u64, 0);
    find_greatest(indices, &mut greatest);
    let mut outside = indices.iter().copied().filter(|&index| index as u64 >= size);
    if greatest < size { None } else { outside.next() }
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
        let indices = inputs.swap_remove(0).contiguous()?;
        if first_outside(indices.memory(), self.0 as usize).is_none() {
            return Ok(smallvec![indices]);
        }
        let mut result = Tensor::empty(&outputs[0])?;
        for (out, &index) in result.memory_mut().iter_mut().zip(indices.memory::<i64>()) {
            *out = if (-self.0..0).contains(&index) { index + self.0 } else { index };
        }
        Ok(smallvec![result])
    }
}
