//! Strided views of shared storage.
//!
//! Layout rides on strides: a convolution returns an NCHW shape over channels-last memory, and
//! other kernels keep the order of their operand. Every index of a tensor lies in its storage:
//! only this file can make or change a view, and each method checks its settings.

use std::ops::{Deref, Range};
use std::sync::Arc;

use smallvec::SmallVec;
use tynx_burn::{Array, DType, Dims, Result, Scalar, Spec};

use crate::axis::Axis;
use crate::kernels::copy::copy;
use crate::memory::{Block, Element, Life};
use crate::packed::{Cache, Key};
use crate::storage::{Growth, Storage};

pub type Strides = SmallVec<[isize; 6]>;

/// An upload of this size may be a weight that is worth holding only as it is packed.
const YIELDING_BYTES: usize = 64 << 10;

/// One pointer, since calls clone and move tensors far more often than they make them.
#[derive(Clone)]
pub struct Tensor(Arc<View>);

/// Kernels read it through a tensor, which never lends it mutably.
pub struct View {
    storage: Arc<Storage>,
    pub spec: Spec,
    /// In elements, as is `offset`.
    pub strides: Strides,
    offset: isize,
}

impl Array for Tensor {
    #[inline]
    fn spec(&self) -> &Spec {
        &self.spec
    }
}

impl Deref for Tensor {
    type Target = View;

    #[inline]
    fn deref(&self) -> &View {
        &self.0
    }
}

impl Clone for View {
    #[inline]
    fn clone(&self) -> Self {
        let strides = Strides::from_slice(&self.strides);
        Self {
            storage: self.storage.clone(),
            spec: self.spec.clone(),
            strides,
            offset: self.offset,
        }
    }
}

/// The strides of dense memory whose axes come in `order`, the outermost first.
#[inline]
pub fn dense_strides(shape: &[usize], order: impl DoubleEndedIterator<Item = usize>) -> Strides {
    // Filling a whole inline array is a few stores, where `from_elem` calls `memset`.
    let mut strides = match shape.len() {
        rank @ ..=6 => Strides::from_buf_and_len([0; 6], rank),
        rank => Strides::from_elem(0, rank),
    };
    let mut stride = 1;
    for axis in order.rev() {
        strides[axis] = stride;
        stride *= shape[axis] as isize;
    }
    strides
}

/// The order of axes in which axis 1 is innermost.
pub fn channels_last(rank: usize) -> Dims {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

impl Tensor {
    /// A tensor with arbitrary contents, whose axes lie in memory in `order`.
    #[inline]
    pub fn empty_in(spec: &Spec, order: impl DoubleEndedIterator<Item = usize>) -> Result<Self> {
        let storage = Storage::new(Block::new(spec.bytes())?);
        Ok(Self::over(storage, spec, dense_strides(&spec.shape, order)))
    }

    #[inline]
    fn over(storage: Storage, spec: &Spec, strides: Strides) -> Self {
        Self(Arc::new(View { storage: Arc::new(storage), spec: spec.clone(), strides, offset: 0 }))
    }

    #[inline]
    fn view_mut(&mut self) -> &mut View {
        Arc::make_mut(&mut self.0)
    }

    /// A contiguous tensor of `block`, which [`Tensor::packed_instead`] may free.
    pub fn uploaded(spec: &Spec, block: Block) -> Self {
        assert!(block.bytes() == spec.bytes());
        let is_large = block.bytes() >= YIELDING_BYTES;
        let storage = if is_large { Storage::yielding(block) } else { Storage::new(block) };
        Self::over(storage, spec, dense_strides(&spec.shape, 0..spec.rank()))
    }

    /// A contiguous tensor over another's memory, which no kernel writes.
    ///
    /// # Safety
    /// `bytes` must stay readable for as long as `owner` lives.
    pub unsafe fn borrowed(spec: &Spec, bytes: &[u8], owner: Box<dyn Send + Sync>) -> Self {
        assert!(bytes.len() == spec.bytes() && bytes.as_ptr().addr().is_multiple_of(8));
        // SAFETY: the caller vouches for the lifetime.
        let storage = unsafe { Storage::borrowed(bytes, owner) };
        Self::over(storage, spec, dense_strides(&spec.shape, 0..spec.rank()))
    }

    /// `parts` one after another along `axis`, in storage with `room` for more along it.
    pub fn joined(
        parts: &[Self],
        axis: usize,
        spec: &Spec,
        order: Dims,
        room: usize,
    ) -> Result<Self> {
        let mut whole = spec.clone();
        whole.shape[axis] += room;
        let strides = dense_strides(&whole.shape, order.iter().copied());
        let mut storage = Storage::new(Block::new(whole.bytes())?);
        storage.growth = Some(Box::new(Growth::new(axis, whole.shape, order, spec.shape[axis])));
        let (mut result, mut starts) =
            (Self::over(storage, spec, strides), Dims::from_elem(0, spec.rank()));
        for part in parts {
            result.assign(&starts, None, part);
            starts[axis] += part.shape()[axis];
        }
        Ok(result)
    }

    /// Whether it is the result of [`Tensor::joined`] along `axis`, or the start of one.
    pub fn was_joined_along(&self, axis: usize) -> bool {
        self.storage.growth.as_deref().is_some_and(
            |Growth { capacity, order, axis: own, .. }| {
                let strides = dense_strides(capacity, order.iter().copied());
                let agrees = |i: usize| {
                    let (size, stride) = self.dim(i);
                    (i == axis || size == capacity[i]) && (size == 1 || stride == strides[i])
                };
                *own == axis
                    && self.offset == 0
                    && self.rank() == capacity.len()
                    && (0..self.rank()).all(agrees)
            },
        )
    }

    /// This tensor and then `parts`, if its storage has room that no other tensor has taken.
    pub fn appended(&self, axis: usize, parts: &[Self]) -> Option<Self> {
        let growth = self.storage.growth.as_ref().filter(|_| self.was_joined_along(axis))?;
        let fits = |part: &Self| {
            let sizes = part.shape().iter().zip(self.shape()).enumerate();
            part.dtype() == self.dtype()
                && part.rank() == self.rank()
                && sizes.into_iter().all(|(i, (size, own))| i == axis || size == own)
        };
        assert!(parts.iter().all(fits));
        let mut end = self.shape()[axis];
        if !growth.claim(end, end + parts.iter().map(|part| part.shape()[axis]).sum::<usize>()) {
            return None;
        }
        let strides = dense_strides(&growth.capacity, growth.order.iter().copied());
        for part in parts.iter().filter(|part| part.spec.count() > 0) {
            let offset = end * strides[axis] as usize * self.dtype().size();
            // SAFETY: the claim gave this call these elements of the storage, which no view covers.
            unsafe { copy(part, self.storage.start().add(offset), &strides) };
            end += part.shape()[axis];
        }
        let mut result = self.clone();
        let view = result.view_mut();
        (view.spec.shape[axis], view.strides) = (end, strides);
        Some(result)
    }

    #[inline]
    pub fn empty(spec: &Spec) -> Result<Self> {
        Self::empty_in(spec, 0..spec.rank())
    }

    /// For temporaries, whose sizes no shape rule has checked.
    pub fn temporary(shape: &[usize], order: &[usize]) -> Result<Self> {
        let spec = Spec::new(shape, DType::F32);
        spec.check(usize::MAX)?;
        Self::empty_in(&spec, order.iter().copied())
    }

    /// One element, seen at every index.
    pub fn full(spec: &Spec, value: Scalar) -> Result<Self> {
        let mut one = Self::empty(&Spec::new(&[], spec.dtype))?;
        one.memory_mut().copy_from_slice(&value.to_bytes(spec.dtype)[..spec.dtype.size()]);
        Ok(one.expand(&spec.shape))
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.spec.shape
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.spec.rank()
    }

    #[inline]
    pub fn dtype(&self) -> DType {
        self.spec.dtype
    }

    /// The size and stride of an axis.
    #[inline]
    pub fn dim(&self, axis: usize) -> (usize, isize) {
        (self.spec.shape[axis], self.strides[axis])
    }

    #[inline]
    pub fn axis(&self, axes: Range<usize>) -> Axis {
        Axis::new(axes.map(|axis| self.dim(axis)))
    }

    /// The address of the element at index zero.
    #[inline]
    pub fn ptr<T: Element>(&self) -> *mut T {
        self.storage.start().wrapping_offset(self.offset * self.dtype().size() as isize).cast()
    }

    /// The elements of a dense tensor, in memory order.
    #[inline]
    pub fn memory<T: Element>(&self) -> &[T] {
        let (first, bytes) = (self.offset as usize * self.dtype().size(), self.spec.bytes());
        assert!(first + bytes <= self.storage.bytes() && first.is_multiple_of(size_of::<T>()));
        // SAFETY: the range lies in the storage, which is initialised and aligned for any `Element`.
        unsafe { std::slice::from_raw_parts(self.ptr(), bytes / size_of::<T>()) }
    }

    /// The whole storage of a tensor that [`Tensor::is_exclusive`], as a new one is.
    #[inline]
    pub fn memory_mut<T: Element>(&mut self) -> &mut [T] {
        let storage = self.unshared();
        // SAFETY: as in `memory`, and the storage is this tensor's alone for the length of the borrow.
        unsafe {
            std::slice::from_raw_parts_mut(storage.start().cast(), storage.bytes() / size_of::<T>())
        }
    }

    #[inline]
    fn unshared(&mut self) -> &mut Storage {
        let storage = Arc::get_mut(&mut self.view_mut().storage);
        storage
            .filter(|storage| !storage.is_borrowed())
            .expect("only an unshared tensor is written")
    }

    /// Whether it fills its storage, is the only view of it, and has no more than `handles` handles.
    pub fn is_exclusive(&self, handles: usize) -> bool {
        let exclusive = Arc::strong_count(&self.0) <= handles
            && Arc::strong_count(&self.storage) == 1
            && self.storage.bytes() == self.spec.bytes()
            && !self.storage.is_borrowed()
            && self.is_dense_in(&self.order());
        // Pairs with the release of a handle dropped on another thread, as `Arc::get_mut` does.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        exclusive
    }

    pub fn cache(&self) -> &Cache {
        &self.storage.cache
    }

    /// A repacking of this tensor, if it is worth keeping. `form` tells the repackings of one
    /// view apart.
    #[inline]
    pub fn packed(
        &self,
        form: &[isize],
        pack: impl FnOnce() -> Result<Block>,
    ) -> Result<Option<Arc<Block>>> {
        let key = Key { offset: self.offset, shape: self.shape(), strides: &self.strides, form };
        self.storage.cache.get(key, self.storage.bytes(), pack)
    }

    /// [`Tensor::packed`], for a packing that loses nothing. A weight that has been read in no other
    /// way is then held only as it is packed, and `unpack` makes it again if it ever is.
    ///
    /// `pack` must read the tensor that it is given: taking this one's address keeps its memory.
    /// `unpack` gets a tensor of this one's shape and strides to fill.
    #[inline]
    pub fn packed_instead(
        &self,
        form: &[isize],
        pack: impl FnOnce(&Self) -> Result<Block>,
        unpack: impl Fn(&Block, &mut Self) + Send + Sync + 'static,
    ) -> Result<Option<Arc<Block>>> {
        let mut may_release = false;
        let packed = self.packed(form, || {
            may_release = self.cache().is_stable() && !self.is_released();
            pack(&self.for_one_read()?)
        })?;
        if let Some(packed) = packed.as_ref().filter(|_| may_release).cloned()
            && self.storage.bytes() == self.spec.bytes()
            && self.is_dense_in(&self.order())
        {
            let (spec, strides) = (self.spec.clone(), self.strides.clone());
            self.storage.release(Arc::new(move || {
                let storage = Storage::new(Block::new(spec.bytes())?);
                let mut plain = Self::over(storage, &spec, strides.clone());
                unpack(&packed, &mut plain);
                let storage =
                    Arc::into_inner(plain.0).and_then(|view| Arc::into_inner(view.storage));
                Ok(storage.and_then(Storage::into_block).expect("`unpack` keeps no handle"))
            }));
        }
        Ok(packed)
    }

    /// The same view, whose address can be taken and yet leave this one free to be released.
    pub fn for_one_read(&self) -> Result<Self> {
        let Some(storage) = self.storage.detached()? else { return Ok(self.clone()) };
        Ok(Self(Arc::new(View { storage: Arc::new(storage), ..View::clone(self) })))
    }

    /// Whether reading it where it lies would first have to unpack it.
    #[inline]
    pub fn is_released(&self) -> bool {
        self.storage.is_released()
    }

    /// The axes from the outermost in memory to the innermost. Broadcast axes and those of size 1
    /// keep their places.
    pub fn order(&self) -> Dims {
        if self.rank() <= 6 && self.is_contiguous() {
            return Dims::from_buf_and_len([0, 1, 2, 3, 4, 5], self.rank());
        }
        let real = |&axis: &usize| self.spec.shape[axis] > 1 && self.strides[axis] != 0;
        let mut sorted: Dims = (0..self.rank()).filter(real).collect();
        sorted.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis].abs()));
        let mut sorted = sorted.into_iter();
        (0..self.rank())
            .map(|axis| if real(&axis) { sorted.next().unwrap_or(axis) } else { axis })
            .collect()
    }

    #[inline]
    fn is_dense_along(&self, order: impl DoubleEndedIterator<Item = usize>) -> bool {
        let mut expected = 1;
        order.rev().all(|axis| {
            let (size, stride) = self.dim(axis);
            let fits = size == 1 || stride == expected;
            expected *= size as isize;
            fits
        })
    }

    pub fn is_dense_in(&self, order: &[usize]) -> bool {
        self.is_dense_along(order.iter().copied())
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.is_dense_along(0..self.rank())
    }

    /// An unshared copy, dense in `order`.
    pub fn copy_in(&self, order: &[usize]) -> Result<Self> {
        self.copy_for(Life::Any, order)
    }

    pub fn copy_for(&self, life: Life, order: &[usize]) -> Result<Self> {
        let storage = Storage::new(Block::with_life(self.spec.bytes(), life)?);
        let strides = dense_strides(self.shape(), order.iter().copied());
        let mut result = Self::over(storage, &self.spec, strides);
        result.assign(&Dims::from_elem(0, self.rank()), None, self);
        Ok(result)
    }

    pub fn dense_in(self, order: &[usize]) -> Result<Self> {
        if self.is_dense_in(order) { Ok(self) } else { self.copy_in(order) }
    }

    #[inline]
    pub fn contiguous(self) -> Result<Self> {
        if self.is_contiguous() {
            Ok(self)
        } else {
            self.copy_in(&(0..self.rank()).collect::<Dims>())
        }
    }

    /// The same elements in dense memory that may be written: its own if nothing shares it.
    pub fn into_writable(self, order: &[usize]) -> Result<Self> {
        if !self.is_exclusive(1) || !self.is_dense_in(order) {
            return self.copy_in(order);
        }
        self.cache().clear();
        Ok(self)
    }

    /// Overwrites a slice of an exclusive tensor. `steps` are 1 unless given.
    pub fn assign(&mut self, starts: &[usize], steps: Option<&[usize]>, source: &Self) {
        if source.spec.count() == 0 {
            return;
        }
        self.unshared();
        assert!(self.dtype() == source.dtype() && self.rank() == source.rank());
        let (mut offset, mut strides) = (0, self.strides.clone());
        for (axis, &size) in source.shape().iter().enumerate() {
            let step = steps.filter(|_| size > 1).map_or(1, |steps| steps[axis]);
            assert!(starts[axis] + (size - 1) * step < self.spec.shape[axis]);
            offset += starts[axis] as isize * strides[axis];
            strides[axis] *= step as isize;
        }
        // SAFETY: the slice was just checked to lie in this tensor, which nothing else shares.
        unsafe {
            copy(source, self.ptr::<u8>().offset(offset * self.dtype().size() as isize), &strides)
        }
    }

    pub fn permute(mut self, axes: &[usize]) -> Self {
        let seen = axes.iter().fold(0u64, |seen, &axis| seen | 1 << axis.min(63));
        assert!(axes.len() == self.rank() && seen.count_ones() as usize == axes.len());
        let view = self.view_mut();
        view.strides = axes.iter().map(|&axis| view.strides[axis]).collect();
        view.spec.shape = axes.iter().map(|&axis| view.spec.shape[axis]).collect();
        self
    }

    /// The strides of this tensor when broadcast to `rank` axes.
    #[inline]
    pub fn broadcast_stride(&self, axis: usize, rank: usize) -> isize {
        match (axis + self.rank()).checked_sub(rank) {
            Some(own) if self.spec.shape[own] != 1 => self.strides[own],
            _ => 0,
        }
    }

    pub fn expand(mut self, shape: &[usize]) -> Self {
        let mut sizes = self.shape().iter().rev().zip(shape.iter().rev());
        assert!(self.rank() <= shape.len() && sizes.all(|(&own, &size)| own == size || own == 1));
        let strides =
            (0..shape.len()).map(|axis| self.broadcast_stride(axis, shape.len())).collect();
        let view = self.view_mut();
        (view.strides, view.spec.shape) = (strides, Dims::from_slice(shape));
        self
    }

    /// Needs a tensor with elements, as do the other views.
    pub fn flip(mut self, axes: &[usize]) -> Self {
        assert!(self.spec.count() > 0);
        let view = self.view_mut();
        for &axis in axes {
            view.offset += (view.spec.shape[axis] as isize - 1) * view.strides[axis];
            view.strides[axis] *= -1;
        }
        self
    }

    /// Keeps `size` elements of one axis, `step` apart.
    pub fn narrow(mut self, axis: usize, start: usize, size: usize, step: usize) -> Self {
        assert!(size > 0 && start + (size - 1) * step < self.spec.shape[axis]);
        if size < self.spec.shape[axis] {
            let view = self.view_mut();
            view.offset += start as isize * view.strides[axis];
            view.strides[axis] *= if size > 1 { step as isize } else { 1 };
            view.spec.shape[axis] = size;
        }
        self
    }

    /// Each two 16-bit neighbours along `axis` as one word, if all such pairs are aligned.
    pub fn as_words(&self, axis: usize) -> Option<Self> {
        assert!(self.dtype().size() == 2);
        let ((size, stride), mut result) = (self.dim(axis), self.clone());
        let is_even = |other| other == axis || self.dim(other).0 == 1 || self.dim(other).1 % 2 == 0;
        if stride != 1 || size % 2 != 0 || self.offset % 2 != 0 || !(0..self.rank()).all(is_even) {
            return None;
        }
        let view = result.view_mut();
        view.strides.iter_mut().for_each(|stride| *stride /= 2);
        (view.spec.shape[axis], view.strides[axis]) = (size / 2, 1);
        (view.spec.dtype, view.offset) = (DType::U32, self.offset / 2);
        Some(result)
    }

    /// A view if the strides allow one, or else a copy.
    pub fn reshape(mut self, shape: &[usize]) -> Result<Self> {
        assert!(shape.iter().product::<usize>() == self.spec.count());
        let strides = match self.view_strides(shape) {
            Some(strides) => strides,
            // An image whose pixels are repeated keeps its channels last, as its readers want them.
            None if self.rank() > 3
                && self.strides[1] == 1
                && self.strides[2..].contains(&0)
                && shape.get(..2) == Some(&self.shape()[..2]) =>
            {
                self = self.copy_in(&channels_last(self.rank()))?;
                dense_strides(shape, channels_last(shape.len()).into_iter())
            }
            None => {
                self = self.contiguous()?;
                dense_strides(shape, 0..shape.len())
            }
        };
        let view = self.view_mut();
        (view.strides, view.spec.shape) = (strides, Dims::from_slice(shape));
        Ok(self)
    }

    /// Deals out the new axes, innermost first, from runs of old axes that follow on in memory.
    fn view_strides(&self, shape: &[usize]) -> Option<Strides> {
        let mut old =
            (0..self.rank()).rev().map(|axis| self.dim(axis)).filter(|&(size, _)| size != 1);
        let mut strides = Strides::from_elem(0, shape.len());
        let (mut left, mut stride) = (1, 1);
        for (axis, &size) in shape.iter().enumerate().rev() {
            while size > left || left % size != 0 {
                let (next_size, next_stride) = old.next()?;
                if left == 1 {
                    stride = next_stride;
                } else if next_stride != stride * left as isize {
                    return None;
                }
                left *= next_size;
            }
            strides[axis] = stride;
            (left, stride) = (left / size, stride * size as isize);
        }
        Some(strides)
    }
}
