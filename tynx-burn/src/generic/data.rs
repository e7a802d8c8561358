//! One tensor type over Burn's float and int tensors.

use burn_backend::tensor::{BoolTensor, FloatTensor, IntTensor};
use burn_backend::{Backend, BoolDType, DType, Scalar, Shape, TensorData, TensorMetadata};

use crate::{Compare, Error, ErrorKind, Result};

/// A Burn tensor with one or more axes and elements. Bools are held as the integers 0 and 1.
#[derive(Clone, Debug)]
pub enum Data<B: Backend> {
    Float(FloatTensor<B>),
    Int(IntTensor<B>),
}

/// Calls Burn's float or int function on a tensor, with the same further arguments.
macro_rules! map {
    ($x:expr, $float:ident, $int:ident $(, $argument:expr)*) => {
        match $x {
            Data::Float(x) => Data::<B>::Float(B::$float(x $(, $argument)*)),
            Data::Int(x) => Data::<B>::Int(B::$int(x $(, $argument)*)),
        }
    };
}

/// Calls Burn's float or int function on two tensors of one dtype.
macro_rules! zip {
    ($a:expr, $b:expr, $float:ident, $int:ident) => {
        match $a {
            Data::Float(a) => Data::<B>::Float(B::$float(a, $b.float())),
            Data::Int(a) => Data::<B>::Int(B::$int(a, $b.int())),
        }
    };
}

pub(super) use {map, zip};

/// Burn has no 0-d tensors, so they get one axis.
pub(super) fn burn_shape(shape: &[usize]) -> Shape {
    if shape.is_empty() { vec![1].into() } else { shape.to_vec().into() }
}

pub(super) fn runtime_error(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Runtime, cause.to_string())
}

impl<B: Backend> Data<B> {
    pub(super) fn from_host(data: TensorData, device: &B::Device) -> Self {
        match data.dtype().is_float() {
            true => Self::Float(B::float_from_data(data, device)),
            false => Self::Int(B::int_from_data(data, device)),
        }
    }

    pub(super) fn into_host(self) -> Result<TensorData> {
        match self {
            Self::Float(x) => burn_backend::read_sync(B::float_into_data(x)),
            Self::Int(x) => burn_backend::read_sync(B::int_into_data(x)),
        }
        .map_err(runtime_error)
    }

    pub fn float(self) -> FloatTensor<B> {
        match self {
            Self::Float(x) => x,
            Self::Int(_) => unreachable!("the dtype rules admit only floats here"),
        }
    }

    pub fn int(self) -> IntTensor<B> {
        match self {
            Self::Int(x) => x,
            Self::Float(_) => unreachable!("the dtype rules admit no floats here"),
        }
    }

    pub(super) fn dtype(&self) -> DType {
        match self {
            Self::Float(x) => x.dtype(),
            Self::Int(x) => x.dtype(),
        }
    }

    pub(super) fn shape(&self) -> Shape {
        match self {
            Self::Float(x) => x.shape(),
            Self::Int(x) => x.shape(),
        }
    }

    pub(super) fn reshape(self, shape: &[usize]) -> Self {
        let shape = burn_shape(shape);
        if self.shape() == shape { self } else { map!(self, float_reshape, int_reshape, shape) }
    }

    /// Adds leading axes of size 1.
    pub(super) fn with_rank(self, rank: usize) -> Self {
        let own = self.shape();
        let mut shape = vec![1; rank.saturating_sub(own.len())];
        shape.extend(own.iter());
        self.reshape(&shape)
    }

    pub(super) fn expand(self, shape: &[usize]) -> Self {
        let (x, shape) = (self.with_rank(shape.len()), burn_shape(shape));
        if x.shape() == shape { x } else { map!(x, float_expand, int_expand, shape) }
    }

    pub(super) fn cast(self, dtype: DType) -> Self {
        match (self, dtype.is_float()) {
            (x, _) if x.dtype() == dtype => x,
            (Self::Float(x), true) => Self::Float(B::float_cast(x, dtype.into())),
            (Self::Float(x), false) => Self::Int(B::float_into_int(x, dtype.into())),
            (Self::Int(x), true) => Self::Float(B::int_into_float(x, dtype.into())),
            (Self::Int(x), false) => Self::Int(B::int_cast(x, dtype.into())),
        }
    }

    /// 16-bit floats compute in float32.
    pub(super) fn widen(self) -> Self {
        if matches!(self.dtype(), DType::F16 | DType::BF16) { self.cast(DType::F32) } else { self }
    }

    /// `other` where `mask` is set, and `self` elsewhere. All three have one shape.
    pub(super) fn replace(self, mask: BoolTensor<B>, other: Self) -> Self {
        match self {
            Self::Float(x) => Self::Float(B::float_mask_where(x, mask, other.float())),
            Self::Int(x) => Self::Int(B::int_mask_where(x, mask, other.int())),
        }
    }

    pub(super) fn fill(self, mask: BoolTensor<B>, value: Scalar) -> Self {
        map!(self, float_mask_fill, int_mask_fill, mask, value)
    }

    pub(super) fn compare(&self, kind: Compare, other: &Self, mask: BoolDType) -> BoolTensor<B> {
        let other = other.clone();
        match (self.clone(), kind) {
            (Self::Float(x), Compare::Eq) => B::float_equal(x, other.float(), mask),
            (Self::Float(x), Compare::Lt) => B::float_lower(x, other.float(), mask),
            (Self::Float(x), Compare::Le) => B::float_lower_equal(x, other.float(), mask),
            (Self::Int(x), Compare::Eq) => B::int_equal(x, other.int(), mask),
            (Self::Int(x), Compare::Lt) => B::int_lower(x, other.int(), mask),
            (Self::Int(x), Compare::Le) => B::int_lower_equal(x, other.int(), mask),
        }
    }

    /// Where the tensor is NaN; `None` for integers.
    pub(super) fn nans(&self, mask: BoolDType) -> Option<BoolTensor<B>> {
        match self {
            Self::Float(x) => Some(B::float_is_nan(x.clone(), mask)),
            Self::Int(_) => None,
        }
    }
}
