//! `concat`, which appends in place to a tensor that keeps growing, as a decoder's cache does.

use tynx_burn::{Dims, Result, Spec};

use crate::tensor::Tensor;

/// A tensor that grows gets room for a quarter more, and at least for this many steps of one.
const LEAST_ROOM: usize = 32;

pub fn concat(parts: &[Tensor], axis: usize, spec: &Spec) -> Result<Tensor> {
    let (first, rest) = parts.split_first().expect("there is an operand");
    if let Some(longer) = first.appended(axis, rest) {
        return Ok(longer);
    }
    let largest = parts.iter().max_by_key(|part| part.shape()[axis]).expect("there is an operand");
    let (mut order, size) = (largest.order(), spec.shape[axis]);
    let (added, last) = (size - first.shape()[axis], spec.rank() - 1);
    // Room along the innermost axis would leave gaps between short rows, which slow every kernel.
    let is_innermost = order[last] == axis && last > 0;
    let grows = first.was_joined_along(axis) && 8 * added <= size.max(8) && !is_innermost;
    if grows && order[last] == last {
        order = (0..=last).collect::<Dims>();
    }
    let room = if grows { (size / 4).max(LEAST_ROOM.min(size)) } else { 0 };
    Tensor::joined(parts, axis, spec, order, room)
}
