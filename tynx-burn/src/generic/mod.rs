//! Every required primitive on any Burn backend.
//!
//! Burn's own operations differ from the contract on 0-d and empty tensors, NaN, ties, remainders,
//! shifts and bad indices, so each is composed here from the parts that behave.

mod arithmetic;
mod data;
mod indexing;
mod reductions;

use std::convert::Infallible;

use burn_backend::tensor::BoolTensor;
use burn_backend::{self as burn, Backend, BoolDType, DeviceOps, TensorData};
use smallvec::smallvec;

pub use data::Data;
use data::{burn_shape, map, runtime_error};

use crate::{Array, Buffers, Compare, DType, Engine, Op, Result, Scalar, Spec, bail};

/// An [`Engine`] for one device of the Burn backend `B`.
pub struct BurnEngine<B: Backend> {
    device: B::Device,
    dtypes: Vec<DType>,
    max_buffer_bytes: usize,
    mask: BoolDType,
    /// The integer dtype that holds bools.
    bool_storage: burn::DType,
}

#[derive(Clone, Debug)]
pub struct BurnBuffer<B: Backend> {
    pub spec: Spec,
    /// `None` if there are no elements.
    pub data: Option<Data<B>>,
}

impl<B: Backend> Array for BurnBuffer<B> {
    fn spec(&self) -> &Spec {
        &self.spec
    }
}

fn burn_dtype(dtype: DType) -> burn::DType {
    match dtype {
        DType::Bool | DType::U8 => burn::DType::U8,
        DType::U16 => burn::DType::U16,
        DType::U32 => burn::DType::U32,
        DType::U64 => burn::DType::U64,
        DType::I8 => burn::DType::I8,
        DType::I16 => burn::DType::I16,
        DType::I32 => burn::DType::I32,
        DType::I64 => burn::DType::I64,
        DType::F16 => burn::DType::F16,
        DType::BF16 => burn::DType::BF16,
        DType::F32 => burn::DType::F32,
        DType::F64 => burn::DType::F64,
    }
}

impl<B: Backend> BurnEngine<B> {
    /// `max_buffer_bytes` is the largest allocation that the device can make.
    pub fn new(device: B::Device, max_buffer_bytes: usize) -> Self {
        let supported = |dtype: DType| B::supports_dtype(&device, burn_dtype(dtype));
        Self {
            dtypes: DType::ALL
                .iter()
                .copied()
                .filter(|&dtype| dtype == DType::Bool || supported(dtype))
                .collect(),
            bool_storage: if supported(DType::U8) { burn::DType::U8 } else { burn::DType::U32 },
            mask: device.defaults().bool_dtype,
            max_buffer_bytes,
            device,
        }
    }

    pub fn device(&self) -> &B::Device {
        &self.device
    }

    /// The Burn dtype that holds `dtype` on this device.
    pub fn storage(&self, dtype: DType) -> burn::DType {
        if dtype == DType::Bool { self.bool_storage } else { burn_dtype(dtype) }
    }

    fn upload_data(&self, shape: &[usize], dtype: DType, bytes: &[u8]) -> Data<B> {
        let data = match dtype {
            DType::Bool => {
                TensorData::new(bytes.iter().map(|&byte| byte.min(1)).collect(), burn_shape(shape))
                    .convert_dtype(self.bool_storage)
            }
            _ => TensorData::from_bytes_vec(bytes.to_vec(), burn_shape(shape), burn_dtype(dtype)),
        };
        Data::from_host(data, &self.device)
    }

    /// Goes through bytes, since Burn's scalars lose infinities and the ends of the 64-bit ranges.
    fn full(&self, shape: &[usize], value: Scalar, dtype: DType) -> Data<B> {
        self.upload_data(&[], dtype, &value.to_bytes(dtype)[..dtype.size()]).expand(shape)
    }

    /// `value` in the shape and dtype of `x`.
    fn like(&self, x: &Data<B>, value: i128) -> Data<B> {
        let held = |dtype: &&DType| **dtype != DType::Bool && burn_dtype(**dtype) == x.dtype();
        let dtype = DType::ALL.iter().find(held).expect("every tensor has one of our dtypes");
        self.full(&x.shape(), Scalar::Int(value), *dtype)
    }

    fn equals(&self, x: &Data<B>, value: i128) -> BoolTensor<B> {
        x.compare(Compare::Eq, &self.like(x, value), self.mask)
    }

    fn is_negative(&self, x: &Data<B>) -> BoolTensor<B> {
        x.compare(Compare::Lt, &self.like(x, 0), self.mask)
    }

    fn bools(&self, mask: BoolTensor<B>) -> Data<B> {
        Data::Int(B::bool_into_int(mask, self.bool_storage.into()))
    }

    /// Reads whether any of `mask` is set, which waits for the device.
    fn any(&self, mask: BoolTensor<B>) -> Result<bool> {
        Ok(self.bools(mask).into_host()?.as_bytes().iter().any(|&byte| byte != 0))
    }

    fn arange(&self, size: usize) -> Data<B> {
        Data::Int(B::int_arange(0..size as i64, &self.device, burn::IntDType::I64))
    }

    /// Computes a result that has elements, in any shape of that many.
    fn compute(&self, op: &Op, inputs: Buffers<BurnBuffer<B>>, output: &Spec) -> Result<Data<B>> {
        let shape = &output.shape[..];
        let dtype = inputs.first().map_or(output.dtype, |x| x.spec.dtype);
        let any_empty = inputs.iter().any(|x| x.data.is_none());
        let mut operands = inputs.into_iter().filter_map(|x| x.data);
        let mut next =
            || operands.next().expect("a result with elements has operands with elements");
        Ok(match op {
            Op::SliceAssign { .. } | Op::Scatter { .. } if any_empty => next(),
            Op::Reduce { kind, .. } if any_empty => {
                self.full(shape, Scalar::Int((*kind == crate::Reduce::Prod).into()), dtype)
            }
            Op::Matmul if any_empty => self.full(shape, Scalar::Int(0), dtype),
            Op::Gather { .. } if any_empty => {
                bail!(Index, "every index is out of range for an axis of size 0")
            }

            Op::Full { value, .. } => self.full(shape, *value, dtype),
            Op::Arange { size } => self.arange(*size),
            Op::Cast { dtype: DType::Bool } => self.bools(B::bool_not(self.equals(&next(), 0))),
            Op::Cast { .. } => next(),
            Op::Unary(kind) => self.unary(*kind, next().widen(), dtype),
            Op::Binary(kind) => self.binary(
                *kind,
                next().widen().expand(shape),
                next().widen().expand(shape),
                dtype,
            )?,
            Op::Compare(kind) => {
                self.bools(next().expand(shape).compare(*kind, &next().expand(shape), self.mask))
            }
            Op::Where => {
                let unset = self.equals(&next().expand(shape), 0);
                next().expand(shape).replace(unset, next().expand(shape))
            }
            Op::Reshape { .. } => next(),
            Op::Permute { .. } | Op::Flip { .. } | Op::Slice { .. } if shape.is_empty() => next(),
            Op::Permute { axes } => map!(next(), float_permute, int_permute, axes),
            Op::Expand { .. } => next().expand(shape),
            Op::Flip { axes } => map!(next(), float_flip, int_flip, axes),
            Op::Slice { starts, steps, .. } => {
                map!(next(), float_slice, int_slice, &indexing::slices(starts, shape, steps))
            }
            Op::SliceAssign { starts, steps } => {
                indexing::slice_assign(next(), next(), starts, steps)
            }
            Op::Concat { axis } if dtype.is_float() => {
                Data::Float(B::float_cat(operands.map(Data::float).collect(), *axis))
            }
            Op::Concat { axis } => Data::Int(B::int_cat(operands.map(Data::int).collect(), *axis)),
            Op::Reduce { kind, axes, .. } => {
                axes.iter().rev().fold(next().widen(), |x, &axis| self.reduce(*kind, x, axis))
            }
            Op::Argmax { axis } => self.first_extreme(crate::Reduce::Max, next().widen(), *axis),
            Op::Argmin { axis } => self.first_extreme(crate::Reduce::Min, next().widen(), *axis),
            Op::Cumsum { axis } => map!(next().widen(), float_cumsum, int_cumsum, *axis),
            Op::Argsort { axis, descending } => self.argsort(next(), *axis, *descending)?,
            Op::Gather { axis } => self.gather(next(), next(), *axis)?,
            Op::Scatter { axis, combine } => {
                self.scatter(next().widen(), next(), next().widen(), *axis, *combine)?
            }
            Op::Matmul => arithmetic::matmul(next().widen(), next().widen(), shape),
            _ => bail!(NotImplemented, "it is not a required primitive"),
        })
    }
}

impl<B: Backend> Engine for BurnEngine<B> {
    type Buffer = BurnBuffer<B>;
    type Fused = Infallible;

    fn supports(&self, dtype: DType) -> bool {
        self.dtypes.contains(&dtype)
    }

    fn max_buffer_bytes(&self) -> usize {
        self.max_buffer_bytes
    }

    fn upload(&self, spec: &Spec, bytes: &[u8]) -> Result<Self::Buffer> {
        let data = (!bytes.is_empty()).then(|| self.upload_data(&spec.shape, spec.dtype, bytes));
        Ok(BurnBuffer { spec: spec.clone(), data })
    }

    fn download(&self, buffer: &Self::Buffer, bytes: &mut [u8]) -> Result<()> {
        if let Some(data) = &buffer.data {
            let host = data.clone().into_host()?.convert_dtype(burn_dtype(buffer.spec.dtype));
            bytes.copy_from_slice(host.as_bytes());
        }
        Ok(())
    }

    fn run(
        &self,
        op: &Op,
        inputs: Buffers<Self::Buffer>,
        outputs: &[Spec],
    ) -> Result<Buffers<Self::Buffer>> {
        let spec = outputs[0].clone();
        if spec.count() == 0 {
            if matches!(op, Op::Scatter { .. }) && inputs[1].data.is_some() {
                bail!(Index, "every index is out of range for an axis of size 0");
            }
            return Ok(smallvec![BurnBuffer { spec, data: None }]);
        }
        let data =
            self.compute(op, inputs, &spec)?.cast(self.storage(spec.dtype)).reshape(&spec.shape);
        Ok(smallvec![BurnBuffer { spec, data: Some(data) }])
    }

    fn synchronize(&self) -> Result<()> {
        B::sync(&self.device).map_err(runtime_error)
    }

    fn describe(&self) -> Vec<(String, String)> {
        vec![("burn".into(), B::name(&self.device))]
    }
}
