//! `cumsum` and `cumprod`, in the order of the elements.

use tynx_burn::{Buffers, DType, Result, Settings, Spec, Specs, ensure};

use crate::memory::Element;
use crate::primitives::{Primitive, one, operands};
use crate::tensor::Tensor;
use crate::threads::parallel_rows;

/// Rows whose sums are made side by side, since each addition waits for the one before it.
const ROWS: usize = 4;

pub fn takes(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F64 | DType::I32 | DType::I64)
}

pub fn cumsum(x: Tensor, axis: usize, spec: &Spec) -> Result<Tensor> {
    let (x, mut result) = (x.contiguous()?, Tensor::empty(spec)?);
    let sizes = (spec.shape[axis], spec.shape[axis + 1..].iter().product());
    match spec.dtype {
        DType::F32 => run(x.memory(), result.memory_mut(), sizes, |a: f32, b| a + b),
        DType::F64 => run(x.memory(), result.memory_mut(), sizes, |a: f64, b| a + b),
        DType::I32 => run(x.memory(), result.memory_mut(), sizes, i32::wrapping_add),
        _ => run(x.memory(), result.memory_mut(), sizes, i64::wrapping_add),
    }
    Ok(result)
}

#[derive(Debug)]
pub struct Cumprod(usize);

impl Primitive for Cumprod {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        Ok(Self(settings.size("axis")?))
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let [x] = operands(inputs)?;
        let fits = self.0 < x.rank() && x.count() > 0 && x.dtype == DType::F32;
        ensure!(fits, Value, "expected float32 elements along axis {}, got {x}", self.0);
        Ok([x.clone()].into())
    }

    fn run(&self, mut inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let (x, mut result) = (inputs.swap_remove(0).contiguous()?, Tensor::empty(&outputs[0])?);
        let sizes = (x.shape()[self.0], x.shape()[self.0 + 1..].iter().product());
        run(x.memory(), result.memory_mut(), sizes, |a: f32, b| a * b);
        Ok(one(result))
    }
}

fn run<T: Element + Send + Sync>(
    x: &[T],
    out: &mut [T],
    (size, inner): (usize, usize),
    add: impl Fn(T, T) -> T + Sync,
) {
    let plane = size * inner;
    parallel_rows(out, plane, 2, |first, out| {
        let groups = x[first * plane..].chunks(ROWS * plane).zip(out.chunks_mut(ROWS * plane));
        for (x, out) in groups {
            if inner == 1 && out.len() == ROWS * size {
                let mut sums: [T; ROWS] = std::array::from_fn(|row| x[row * size]);
                (0..ROWS).for_each(|row| out[row * size] = sums[row]);
                for i in 1..size {
                    for (row, sum) in sums.iter_mut().enumerate() {
                        *sum = add(*sum, x[row * size + i]);
                        out[row * size + i] = *sum;
                    }
                }
                continue;
            }
            for (x, out) in x.chunks_exact(plane).zip(out.chunks_exact_mut(plane)) {
                out[..inner].copy_from_slice(&x[..inner]);
                if inner == 1 {
                    let mut sum = x[0];
                    for (out, &term) in out[1..].iter_mut().zip(&x[1..]) {
                        sum = add(sum, term);
                        *out = sum;
                    }
                    continue;
                }
                for start in (inner..plane).step_by(inner) {
                    let (done, next) = out.split_at_mut(start);
                    let pairs = done[start - inner..].iter().zip(&x[start..]);
                    next.iter_mut()
                        .zip(pairs)
                        .for_each(|(out, (&sum, &term))| *out = add(sum, term));
                }
            }
        }
    });
}
