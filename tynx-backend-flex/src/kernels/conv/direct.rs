//! Correlation as one matrix product, whose first operand is the patches of a padded image.

use std::sync::Arc;

use tynx_burn::Result;

use super::{Filters, Output, Source};
use crate::axis::Axis;
use crate::kernels::gemm::{Product, Stack};
use crate::kernels::window::Windows;
use crate::memory::Block;
use crate::packed::Form;
use crate::tensor::Tensor;
use crate::threads::SyncPtr;

/// A row for each position, and a column for each tap and channel of a group.
fn patches(source: &Source, filters: &Filters) -> Stack {
    let (Windows { batch, source_stride, axes, .. }, inputs) = (&source.windows, filters.inputs());
    let positions = axes.iter().map(|axis| (axis.count, axis.step as isize * axis.source_stride));
    let taps = axes.iter().map(|axis| (axis.kernel, axis.dilation as isize * axis.source_stride));
    let origin = axes.iter().map(|axis| axis.origin * axis.source_stride).sum();
    Stack {
        start: SyncPtr(source.image.ptr::<f32>().wrapping_offset(origin)),
        batch: Axis::strided(filters.groups(), inputs as isize),
        rows: Axis::new([(*batch, *source_stride)].into_iter().chain(positions)),
        columns: Axis::new(taps.chain([(inputs, 1)])),
    }
}

fn weights(view: &Tensor, start: *mut f32) -> Stack {
    let last = view.rank() - 1;
    Stack {
        start: SyncPtr(start),
        batch: view.axis(0..1),
        rows: view.axis(1..last),
        columns: view.axis(last..last + 1),
    }
}

/// A row for each position, and a column for each output channel of a group.
fn pixels(start: SyncPtr<f32>, windows: &Windows, groups: usize, outputs: usize) -> Stack {
    let positions = windows.axes.iter().map(|axis| (axis.count, axis.result_stride));
    Stack {
        start,
        batch: Axis::strided(groups, outputs as isize),
        rows: Axis::new([(windows.batch, windows.result_stride)].into_iter().chain(positions)),
        columns: Axis::strided(outputs, 1),
    }
}

/// The filters as panels, if they are worth keeping.
pub fn kept(filters: &Filters) -> Result<Option<Arc<Block>>> {
    filters.view.packed_instead(
        &[Form::Filters as isize],
        // SAFETY: the stack walks the indices of `view`.
        |view| unsafe { weights(view, view.ptr()).pack() },
        // SAFETY: likewise, and this `view` is new and dense.
        |panels, view| unsafe { weights(view, view.ptr()).unpack(panels) },
    )
}

/// The [`kept`] panels, or else new ones.
pub fn packed(filters: &Filters) -> Result<Arc<Block>> {
    let view = &filters.view;
    // SAFETY: the stack walks the indices of `view`.
    kept(filters)?.map_or_else(|| unsafe { weights(view, view.ptr()).pack() }.map(Arc::new), Ok)
}

/// # Safety
/// As for [`super::correlate`]. `source` must be padded, and `packed` the panels of `filters`.
pub unsafe fn correlate(
    source: &Source,
    filters: &Filters,
    packed: Option<&Block>,
    output: Output,
) -> Result<()> {
    let (a, view) = (patches(source, filters), &filters.view);
    let c = pixels(output.start, &source.windows, filters.groups(), filters.outputs());
    // SAFETY: with the padding every tap lies in the image, and the caller vouches for the output.
    unsafe {
        let b = weights(view, if packed.is_some() { std::ptr::null_mut() } else { view.ptr() });
        let product = Product::new(&a, &b, &c);
        Product { packed, finish: output.finish, bias_step: filters.outputs(), ..product }.run()
    }
}

/// Writes the finish of a zero sum at each position.
///
/// # Safety
/// As for [`super::correlate`].
pub unsafe fn finish_zeros(windows: &Windows, channels: usize, output: Output) -> Result<()> {
    let c = pixels(output.start, windows, 1, channels);
    let nothing = |rows, columns| Stack {
        start: output.start,
        batch: Axis::strided(1, 1),
        rows: Axis::strided(rows, 1),
        columns: Axis::strided(columns, 1),
    };
    // SAFETY: a product of no depth reads neither operand.
    unsafe {
        Product {
            finish: output.finish,
            ..Product::new(&nothing(c.rows.len(), 0), &nothing(0, channels), &c)
        }
        .run()
    }
}

/// # Safety
/// `source` must be padded, `g` channels-last with its positions, and `result` an unshared view
/// whose outputs are contiguous.
pub unsafe fn filter_grad(source: &Source, g: &Tensor, result: &Filters) -> Result<()> {
    let Stack { start, batch, rows, columns } = patches(source, result);
    let a = Stack { start, batch, rows: columns, columns: rows };
    let b = pixels(SyncPtr(g.ptr()), &source.windows, result.groups(), result.outputs());
    // SAFETY: with the padding every tap lies in the image, and the caller vouches for the rest.
    unsafe { Product::new(&a, &b, &weights(&result.view, result.view.ptr())).run() }
}
