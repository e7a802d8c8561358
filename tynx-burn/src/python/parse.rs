//! Reads primitives and their settings from Python objects.

use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyList, PyString, PyTuple};
use pyo3::{PyErr, intern};

use crate::{Binary, Combine, Compare, DType, Dims, Error, ErrorKind, Gelu, Op};
use crate::{Engine, Reduce, Result, Scalar, Settings, Spec, Unary, Window};

type Object<'py> = Bound<'py, PyAny>;

/// Calls `visit` on each item of an iterable, without an iterator object for a tuple or a list.
#[inline]
pub fn for_each<'py>(
    items: &Object<'py>,
    mut visit: impl FnMut(Object<'py>) -> PyResult<()>,
) -> PyResult<()> {
    if let Ok(list) = items.cast_exact::<PyList>() {
        list.iter().try_for_each(visit)
    } else if let Ok(tuple) = items.cast::<PyTuple>() {
        tuple.iter().try_for_each(visit)
    } else {
        items.try_iter()?.try_for_each(|item| visit(item?))
    }
}

pub fn collect<'py, T, C: Default + Extend<T>>(
    items: &Object<'py>,
    read: impl Fn(&Object<'py>) -> PyResult<T>,
) -> PyResult<C> {
    let mut all = C::default();
    for_each(items, |item| read(&item).map(|value| all.extend([value])))?;
    Ok(all)
}

pub fn text<'a>(object: &'a Object<'_>) -> PyResult<&'a str> {
    object.cast::<PyString>()?.to_str()
}

pub fn invalid(expected: &str, got: &Object<'_>) -> PyErr {
    Error::new(ErrorKind::Value, format!("expected {expected}, got {got:?}")).into()
}

pub fn size(object: &Object<'_>) -> PyResult<usize> {
    object.extract().map_err(|_| invalid("an int that is not negative", object))
}

fn dims(object: &Object<'_>) -> PyResult<Dims> {
    collect(object, size)
}

fn float(object: &Object<'_>) -> PyResult<f64> {
    object.extract()
}

fn flag(object: &Object<'_>) -> PyResult<bool> {
    object.is_truthy()
}

fn dtype(object: &Object<'_>) -> PyResult<DType> {
    Ok(DType::from_name(text(object)?)?)
}

fn scalar(object: &Object<'_>) -> PyResult<Scalar> {
    if !object.is_instance_of::<PyFloat>()
        && let Ok(value) = object.extract()
    {
        return Ok(Scalar::Int(value));
    }
    float(object).map(Scalar::Float)
}

fn combine(object: &Object<'_>) -> PyResult<Combine> {
    Combine::from_name(text(object)?).ok_or_else(|| invalid("set, add, mul, max or min", object))
}

fn gelu(object: &Object<'_>) -> PyResult<Gelu> {
    Gelu::from_name(text(object)?).ok_or_else(|| invalid("none or tanh", object))
}

fn setting<T>(
    settings: &Object<'_>,
    name: &Bound<'_, PyString>,
    read: fn(&Object<'_>) -> PyResult<T>,
) -> Result<T> {
    let value = settings.get_item(name).and_then(|value| read(&value));
    value.map_err(|cause| Error::new(ErrorKind::Value, format!("bad setting {name:?} ({cause})")))
}

struct Named<'a, 'py>(&'a Object<'py>);

impl Named<'_, '_> {
    fn get<T>(&self, name: &str, read: fn(&Object<'_>) -> PyResult<T>) -> Result<T> {
        setting(self.0, &PyString::new(self.0.py(), name), read)
    }
}

impl Settings for Named<'_, '_> {
    fn size(&self, name: &str) -> Result<usize> {
        self.get(name, size)
    }

    fn dims(&self, name: &str) -> Result<Dims> {
        self.get(name, dims)
    }

    fn float(&self, name: &str) -> Result<f64> {
        self.get(name, float)
    }

    fn flag(&self, name: &str) -> Result<bool> {
        self.get(name, flag)
    }

    fn text(&self, name: &str) -> Result<String> {
        self.get(name, |object| text(object).map(str::to_owned))
    }
}

/// The primitive of this name, or `None` if there is none.
pub fn op<E: Engine>(name: &str, settings: &Object<'_>) -> Result<Option<Op>> {
    macro_rules! get {
        ($name:literal, $read:ident) => {
            setting(settings, intern!(settings.py(), $name), $read)?
        };
    }
    if let Some(kind) = Binary::from_name(name) {
        return Ok(Some(Op::Binary(kind)));
    }
    if let Some(kind) = Unary::from_name(name) {
        return Ok(Some(Op::Unary(kind)));
    }
    if let Some(kind) = Compare::from_name(name) {
        return Ok(Some(Op::Compare(kind)));
    }
    if let Some(kind) = Reduce::from_name(name) {
        return Ok(Some(Op::Reduce {
            kind,
            axes: get!("axes", dims),
            keepdims: get!("keepdims", flag),
        }));
    }
    let axis = || Ok(get!("axis", size));
    let shape = || Ok(get!("shape", dims));
    let eps = || Ok(get!("eps", float));
    let kernel = || Ok(get!("kernel", dims));
    let groups = || Ok(get!("groups", size));
    let window = || {
        Ok(Box::new(Window {
            strides: get!("strides", dims),
            pads_before: get!("pads_before", dims),
            pads_after: get!("pads_after", dims),
            dilations: get!("dilations", dims),
        }))
    };
    Ok(Some(match name {
        "full" => {
            Op::Full { shape: shape()?, value: get!("value", scalar), dtype: get!("dtype", dtype) }
        }
        "arange" => Op::Arange { size: get!("size", size) },
        "cast" => Op::Cast { dtype: get!("dtype", dtype) },
        "where" => Op::Where,
        "reshape" => Op::Reshape { shape: shape()? },
        "permute" => Op::Permute { axes: get!("axes", dims) },
        "expand" => Op::Expand { shape: shape()? },
        "flip" => Op::Flip { axes: get!("axes", dims) },
        "slice" => Op::Slice {
            starts: get!("starts", dims),
            sizes: get!("sizes", dims),
            steps: get!("steps", dims),
        },
        "slice_assign" => {
            Op::SliceAssign { starts: get!("starts", dims), steps: get!("steps", dims) }
        }
        "concat" => Op::Concat { axis: axis()? },
        "argmax" => Op::Argmax { axis: axis()? },
        "argmin" => Op::Argmin { axis: axis()? },
        "cumsum" => Op::Cumsum { axis: axis()? },
        "argsort" => Op::Argsort { axis: axis()?, descending: get!("descending", flag) },
        "gather" => Op::Gather { axis: axis()? },
        "scatter" => Op::Scatter { axis: axis()?, combine: get!("reduce", combine) },
        "matmul" => Op::Matmul,
        "relu_backward" => Op::ReluBackward,
        "gelu" => Op::Gelu(get!("approximate", gelu)),
        "gelu_backward" => Op::GeluBackward(get!("approximate", gelu)),
        "softmax" => Op::Softmax { axis: axis()? },
        "log_softmax" => Op::LogSoftmax { axis: axis()? },
        "softmax_backward" => Op::SoftmaxBackward { axis: axis()? },
        "layer_norm" => Op::LayerNorm { eps: eps()? },
        "layer_norm_backward" => Op::LayerNormBackward { eps: eps()? },
        "batch_norm" => Op::BatchNorm { eps: eps()? },
        "attention" => Op::Attention { scale: get!("scale", float) },
        "attention_backward" => Op::AttentionBackward { scale: get!("scale", float) },
        "conv" => Op::Conv { window: window()?, groups: groups()? },
        "conv_input_grad" => {
            Op::ConvInputGrad { window: window()?, groups: groups()?, size: get!("size", dims) }
        }
        "conv_weight_grad" => {
            Op::ConvWeightGrad { window: window()?, groups: groups()?, kernel: kernel()? }
        }
        "max_pool" => Op::MaxPool { window: window()?, kernel: kernel()? },
        "max_pool_backward" => Op::MaxPoolBackward { window: window()?, kernel: kernel()? },
        "avg_pool" => Op::AvgPool { window: window()?, kernel: kernel()? },
        "avg_pool_backward" => {
            Op::AvgPoolBackward { window: window()?, kernel: kernel()?, size: get!("size", dims) }
        }
        "pad" => Op::Pad {
            before: get!("before", dims),
            after: get!("after", dims),
            value: get!("value", scalar),
        },
        "take" => Op::Take { axis: axis()? },
        "index_add" => Op::IndexAdd { axis: axis()? },
        "matmul_integer" => Op::MatmulInteger,
        "random_uniform" => Op::RandomUniform { shape: shape()? },
        "adam_update" => Op::AdamUpdate,
        _ => return Ok(E::own_op(name, &Named(settings))?.map(Op::Own)),
    }))
}

#[inline]
pub fn known_op<E: Engine>(name: &str, settings: &Object<'_>) -> Result<Op> {
    op::<E>(name, settings)?
        .ok_or_else(|| Error::new(ErrorKind::NotImplemented, "there is no such primitive"))
}

pub fn fields<'a, 'py>(
    record: &'a Object<'py>,
    count: usize,
    expected: &str,
) -> PyResult<&'a Bound<'py, PyTuple>> {
    let tuple = record.cast::<PyTuple>().ok().filter(|tuple| tuple.len() == count);
    tuple.ok_or_else(|| invalid(expected, record))
}

pub fn spec(object: &Object<'_>) -> PyResult<Spec> {
    let spec = fields(object, 2, "a Spec")?;
    Ok(Spec { shape: dims(&spec.get_item(0)?)?, dtype: dtype(&spec.get_item(1)?)? })
}
