//! The input's gradient as one product, whose columns are then added where their windows lie.
//!
//! This suits a stride into a few channels, as in an inverse STFT. The stride's phases would
//! each be a product of their own, with nearly empty vectors.

use tynx_burn::{DType, Result, Spec, Window};

use super::{Output, direct};
use crate::kernels::epilogue::Epilogue;
use crate::kernels::gemm::activation::Activation;
use crate::kernels::matmul::matmul;
use crate::kernels::window::{Stretch, Windows};
use crate::tensor::{Tensor, channels_last};
use crate::threads::parallel_ranges;

pub fn suits(weight: &Tensor, window: &Window, groups: usize, output: &Output) -> bool {
    let phases = window.strides.iter().copied().fold(1, usize::saturating_mul);
    groups == 1
        && weight.shape()[1] < 8
        && phases >= 4
        && output.finish.activation == Activation::None
}

/// # Safety
/// `output` must be that of `result`, which is new, channels-last, and shaped as the gradient.
pub unsafe fn spread(
    g: Tensor,
    weight: &Tensor,
    window: &Window,
    result: &Tensor,
    output: Output,
) -> Result<()> {
    let (rank, &[depth, channels, ref kernel @ ..]) = (g.rank(), weight.shape()) else {
        unreachable!("the shape rule gives a weight two axes of channels")
    };
    let (taps, last) = (kernel.iter().product::<usize>(), rank - 1);
    let rows = g.permute(&channels_last(rank));
    let mut spec = Spec::new(rows.shape(), DType::F32);
    spec.shape[last] = channels * taps;
    spec.check(usize::MAX)?;
    let matrix = weight.clone().reshape(&[depth, channels * taps])?;
    let columns = matmul(&rows, &matrix, Epilogue::default(), &spec)?;
    let columns = columns.permute(&[0, last].into_iter().chain(1..last).collect::<Vec<_>>());

    // Only the positions of these count, which are all of the result.
    let pixels = Windows::new(result, result, kernel, window);
    // SAFETY: the caller vouches for the output.
    unsafe { direct::finish_zeros(&pixels, channels, output)? };
    let windows = Windows::new(result, &columns, kernel, window);
    let (positions, terms) = (windows.positions() / windows.batch, columns.memory::<f32>());
    parallel_ranges(windows.batch, terms.len() / windows.batch, |images| {
        windows.for_each(images.start * positions..images.end * positions, |stretch| {
            let &Stretch { result, count, source_step, result_step, .. } = stretch;
            for position in 0..count as isize {
                let terms = &terms[(result + position * result_step) as usize..][..channels * taps];
                for (channel, terms) in (0..).zip(terms.chunks_exact(taps)) {
                    let sums = output.start.at(position * source_step + channel);
                    for &(offset, tap) in stretch.taps {
                        // SAFETY: the taps lie in this task's images of the result.
                        unsafe { *sums.offset(offset) += terms[tap] };
                    }
                }
            }
        });
    });
    Ok(())
}
