//! `matmul` in bfloat16, on a CPU that multiplies pairs of them. The sums are float32.

use tynx_burn::{DType, Dims, Result, Spec};

use super::elementwise::convert;
use super::epilogue::Epilogue;
use super::gemm::{Product, Words};
use super::matmul::stacks;
use crate::packed::Form;
use crate::simd::{self, Simd, vectorized};
use crate::tensor::Tensor;
use crate::threads::parallel_rows;

/// Whether a product of this dtype has a kernel here.
pub fn takes(dtype: DType) -> bool {
    dtype == DType::BF16 && simd::has_bfloat_dot()
}

/// Words of two neighbours along `depth`, one of the last two axes. An odd one out gets a zero.
fn paired(x: &Tensor, depth: usize) -> Result<Tensor> {
    if let Some(words) = x.as_words(depth) {
        return Ok(words);
    }
    let (mut axes, rows) = ((0..x.rank()).collect::<Dims>(), x.rank() - 2);
    axes.swap(rows, depth);
    let x = x.clone().permute(&axes).contiguous()?;
    let (height, width) = (x.shape()[rows], x.shape()[rows + 1]);
    let (mut spec, pairs) = (Spec::new(x.shape(), DType::U32), height.div_ceil(2));
    spec.shape[rows] = pairs;
    let mut words = Tensor::empty(&spec)?;
    parallel_rows(words.memory_mut(), width, 1, |first, out| {
        for (index, out) in (first..).zip(out.chunks_exact_mut(width)) {
            let (matrix, row) = (index / pairs, index % pairs * 2);
            let both = &x.memory()[(matrix * height + row) * width..];
            interleave(&both[..width * (height - row).min(2)], out);
        }
    });
    Ok(words.permute(&axes))
}

vectorized!(fn interleave(rows: &[u16], out: &mut [u32]) = interleave_with);

// Plain loops, which the compiler vectorises for each instruction set.
#[inline(always)]
fn interleave_with<V: Simd>(rows: &[u16], out: &mut [u32]) {
    let (lower, upper) = rows.split_at(out.len());
    if upper.is_empty() {
        out.iter_mut().zip(lower).for_each(|(out, &low)| *out = low.into());
    }
    for ((out, &low), &high) in out.iter_mut().zip(lower).zip(upper) {
        *out = u32::from(high) << 16 | u32::from(low);
    }
}

/// The epilogue's operands and the result may each be float32 or bfloat16.
pub fn matmul(a: &Tensor, b: &Tensor, mut epilogue: Epilogue, spec: &Spec) -> Result<Tensor> {
    let cast = |x: Tensor, dtype| if x.dtype() == dtype { Ok(x) } else { convert(x, dtype) };
    for operand in [&mut epilogue.bias, &mut epilogue.residual] {
        *operand = operand.take().map(|x| cast(x, DType::F32)).transpose()?;
    }
    let (result, rank) = (Tensor::empty(&Spec::new(&spec.shape, DType::F32))?, spec.rank());
    let finish = epilogue.finish(&(0..rank).collect::<Dims>())?;
    let (a, depth) = (paired(a, a.rank() - 1)?, b.rank() - 2);
    // SAFETY: the stack walks the indices of the words.
    let pack = || unsafe { stacks(&a, &paired(b, depth)?, &result, false)[1].pack() };
    let packed = if depth == 0 { b.packed(&[Form::Bfloats as isize], pack)? } else { None };
    // Only the shape of a packed operand is read.
    let b = match packed {
        Some(_) => b.clone().narrow(0, 0, a.shape()[a.rank() - 1], 1),
        None => paired(b, depth)?,
    };
    let [left, right, target] = &stacks(&a, &b, &result, packed.is_some());
    let product = Product {
        packed: packed.as_deref(),
        words: Words::Bfloats,
        finish,
        function: epilogue.function,
        ..Product::new(left, right, target)
    };
    // SAFETY: the stacks and the panels are those of these tensors, the result is new, and the
    // finish is laid out for it.
    unsafe { product.run()? };
    cast(result, spec.dtype)
}
