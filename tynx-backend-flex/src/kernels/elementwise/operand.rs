//! An operand of an elementwise loop, walked in the order of the result's memory.

use std::mem::MaybeUninit;
use std::ops::Range;

use tynx_burn::{DType, Spec};

use super::LONGEST_BLOCK;
use crate::axis::{Axis, Tiles};
use crate::kernels::copy::by_size;
use crate::memory::Element;
use crate::tensor::Tensor;
use crate::threads::SyncPtr;

pub struct Operand {
    pub start: SyncPtr<u8>,
    pub dtype: DType,
    pub axis: Axis,
    tiles: Option<Box<Tiles>>,
}

impl Operand {
    pub fn new(x: &Tensor, result: &Spec, order: &[usize]) -> Self {
        let dims =
            order.iter().map(|&axis| (result.shape[axis], x.broadcast_stride(axis, result.rank())));
        let axis = Axis::new(dims);
        Self { start: SyncPtr(x.ptr()), dtype: x.dtype(), tiles: Tiles::of(&axis), axis }
    }

    /// Gives `load` these elements: where they lie, or side by side if they lie in short runs.
    ///
    /// # Safety
    /// `range` must lie in the axis.
    #[inline(always)]
    pub unsafe fn read(&self, range: Range<usize>, load: impl FnOnce(&Self, Range<usize>)) {
        let (mut room, gathered);
        let (operand, range) = match &self.tiles {
            None => (self, range),
            Some(tiles) => {
                assert!(range.len() <= LONGEST_BLOCK);
                room = MaybeUninit::<[u64; LONGEST_BLOCK]>::uninit();
                let (start, len) = (SyncPtr(room.as_mut_ptr().cast()), range.len());
                // SAFETY: the caller vouches for the range, and there is room for it in any dtype.
                unsafe { by_size!(self.dtype, gather(self.start.0, tiles, range, start.0)) };
                gathered =
                    Self { start, dtype: self.dtype, axis: Axis::strided(len, 1), tiles: None };
                (&gathered, 0..len)
            }
        };
        load(operand, range);
    }
}

/// # Safety
/// `range` must lie in the tiles, whose elements are readable at `from`, and fit in `to`.
unsafe fn gather<T: Element>(from: *const u8, tiles: &Tiles, range: Range<usize>, to: *mut u8) {
    let (from, mut to) = (from.cast::<T>(), to.cast::<T>());
    tiles.each(range, |start, offsets| {
        // SAFETY: these are offsets of the range's elements, which are written in turn.
        unsafe {
            for (i, offset) in offsets.iter().enumerate() {
                *to.add(i) = *from.offset(start + offset);
            }
            to = to.add(offsets.len());
        }
    });
}
