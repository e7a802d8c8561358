//! A layer's weights as the columns of a product, and their packed forms.

use std::sync::Arc;

use tynx_burn::Result;

use super::image::flip_of;
use super::panels::Panels;
use crate::axis::Axis;
use crate::memory::Block;
use crate::packed::Form;
use crate::tensor::Tensor;
use crate::threads::SyncPtr;

/// Where the weights of each column lie in a tensor: tap by tap, and within a tap by channel.
#[derive(Clone)]
pub struct Filters {
    pub start: isize,
    pub stride: isize,
    pub taps: Axis,
    pub channels: (usize, isize),
}

/// What turns a weight's codes into signed ones.
pub fn signing(weight: &Tensor) -> u8 {
    flip_of(weight) ^ 128
}

impl Filters {
    fn offsets(&self) -> Vec<isize> {
        let (count, stride) = self.channels;
        let taps = (0..self.taps.len()).map(|tap| self.start + self.taps.offset(tap));
        taps.flat_map(|tap| (0..count as isize).map(move |channel| tap + channel * stride))
            .collect()
    }

    /// # Safety
    /// Every place must be an element of `weight`.
    unsafe fn reader(&self, weight: &Tensor) -> impl Fn(usize, usize) -> i8 + Sync {
        let (start, flip, stride) = (SyncPtr(weight.ptr::<u8>()), signing(weight), self.stride);
        let offsets = self.offsets();
        move |column, index| {
            // SAFETY: the caller vouches for the place.
            let code = unsafe { *start.at(column as isize * stride + offsets[index]) };
            (code ^ flip) as i8
        }
    }

    /// # Safety
    /// The places of all of the panels' columns must be elements of `weight`.
    pub unsafe fn pack(&self, weight: &Tensor, panels: &Panels) -> Result<Block> {
        // SAFETY: the caller vouches for the places.
        let read = unsafe { self.reader(weight) };
        panels.pack(|group, column, index| read(group * panels.columns + column, index))
    }

    /// As [`Filters::pack`], kept with the weight or in place of it.
    ///
    /// # Safety
    /// The places of the panels' columns must be all the elements of `weight`.
    pub unsafe fn panels(self, weight: &Tensor, panels: Panels) -> Result<Arc<Block>> {
        let (form, places) = (
            [Form::Quads as isize, panels.groups as isize, panels.segments as isize],
            self.clone(),
        );
        // SAFETY: the caller vouches for the places.
        let pack = |weight: &Tensor| unsafe { self.pack(weight, &panels) };
        let unpack = move |packed: &Block, plain: &mut Tensor| {
            let (start, flip, offsets) = (plain.ptr::<u8>(), signing(plain), places.offsets());
            for column in 0..panels.groups * panels.columns {
                for (index, offset) in offsets.iter().enumerate() {
                    let code = panels.element(
                        packed,
                        column / panels.columns,
                        column % panels.columns,
                        index,
                    );
                    // SAFETY: `plain` is new, and has the weight's shape and strides.
                    unsafe {
                        *start.offset(column as isize * places.stride + offset) = code as u8 ^ flip
                    };
                }
            }
        };
        weight.packed_instead(&form, pack, unpack)?.map_or_else(|| pack(weight).map(Arc::new), Ok)
    }

    /// `[taps, columns]`, one weight in each word, for filters of one channel.
    ///
    /// # Safety
    /// The places of `columns` columns must be elements of `weight`.
    pub unsafe fn taps(&self, weight: &Tensor, columns: usize) -> Result<Arc<Block>> {
        let pack = || {
            // SAFETY: the caller vouches for the places.
            let (read, mut packed) =
                (unsafe { self.reader(weight) }, Block::floats(self.taps.len() * columns)?);
            for (index, out) in packed.slice_mut::<i32>().iter_mut().enumerate() {
                *out = read(index % columns, index / columns).into();
            }
            Ok(packed)
        };
        weight.packed(&[Form::Taps as isize], pack)?.map_or_else(|| pack().map(Arc::new), Ok)
    }
}
