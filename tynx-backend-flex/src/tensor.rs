//! Strided views of shared storage.
//!
//! Layout rides on strides: a convolution returns an NCHW shape over channels-last memory, and
//! other kernels keep the order of their operand. Every index of a tensor lies in its storage,
//! since the view methods take only settings that `Op::infer` has passed.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use smallvec::SmallVec;
use tynx_burn::{Array, DType, Dims, Result, Scalar, Spec};

use crate::axis::Axis;
use crate::kernels::copy::copy;
use crate::memory::{Block, Element};
use crate::packed::{Cache, Key};

pub type Strides = SmallVec<[isize; 6]>;

struct Storage {
    block: Block,
    cache: Cache,
}

/// One pointer, since calls clone and move tensors far more often than they make them.
#[derive(Clone)]
pub struct Tensor(Arc<View>);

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

impl DerefMut for Tensor {
    #[inline]
    fn deref_mut(&mut self) -> &mut View {
        Arc::make_mut(&mut self.0)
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
        let storage =
            Arc::new(Storage { block: Block::new(spec.bytes())?, cache: Cache::default() });
        let strides = dense_strides(&spec.shape, order);
        Ok(Self(Arc::new(View { storage, spec: spec.clone(), strides, offset: 0 })))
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
        self.storage
            .block
            .ptr::<u8>()
            .wrapping_offset(self.offset * self.dtype().size() as isize)
            .cast()
    }

    /// The elements of a dense tensor, in memory order.
    #[inline]
    pub fn memory<T: Element>(&self) -> &[T] {
        let size = self.dtype().size();
        let start = self.offset as usize * size / size_of::<T>();
        &self.storage.block.slice()[start..start + self.spec.count() * size / size_of::<T>()]
    }

    /// The whole storage of a tensor that [`Tensor::is_exclusive`], as a new one is.
    #[inline]
    pub fn memory_mut<T: Element>(&mut self) -> &mut [T] {
        Arc::get_mut(&mut self.storage)
            .expect("only an unshared tensor is written")
            .block
            .slice_mut()
    }

    /// Whether it fills its storage, is the only view of it, and has no more than `handles` handles.
    pub fn is_exclusive(&self, handles: usize) -> bool {
        let exclusive = Arc::strong_count(&self.0) <= handles
            && Arc::strong_count(&self.storage) == 1
            && self.storage.block.bytes() == self.spec.bytes()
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
        self.storage.cache.get(key, self.storage.block.bytes(), pack)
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
        let mut result = Self::empty_in(&self.spec, order.iter().copied())?;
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
        assert!(Arc::get_mut(&mut self.storage).is_some() && self.dtype() == source.dtype());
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
        let view = &mut *self;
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
        self.strides =
            (0..shape.len()).map(|axis| self.broadcast_stride(axis, shape.len())).collect();
        self.spec.shape = Dims::from_slice(shape);
        self
    }

    /// Needs a tensor with elements, as do the other views.
    pub fn flip(mut self, axes: &[usize]) -> Self {
        for &axis in axes {
            self.offset += (self.spec.shape[axis] as isize - 1) * self.strides[axis];
            self.strides[axis] *= -1;
        }
        self
    }

    /// Keeps `size` elements of one axis, `step` apart.
    pub fn narrow(mut self, axis: usize, start: usize, size: usize, step: usize) -> Self {
        assert!(size > 0 && start + (size - 1) * step < self.spec.shape[axis]);
        if size < self.spec.shape[axis] {
            let view = &mut *self;
            view.offset += start as isize * view.strides[axis];
            view.strides[axis] *= if size > 1 { step as isize } else { 1 };
            view.spec.shape[axis] = size;
        }
        self
    }

    /// A view if the strides allow one, or else a copy.
    pub fn reshape(mut self, shape: &[usize]) -> Result<Self> {
        match self.view_strides(shape) {
            Some(strides) => self.strides = strides,
            None => {
                self = self.contiguous()?;
                self.strides = dense_strides(shape, 0..shape.len());
            }
        }
        self.spec.shape = Dims::from_slice(shape);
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
