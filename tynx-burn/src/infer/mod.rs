//! Shape and dtype rules. Kernels rely on them: no operand reaches one unchecked.

mod layers;

use smallvec::{SmallVec, smallvec};

use crate::spec::dims;
use crate::{Binary, Combine, DType, Dims, Op, Reduce, Result, Scalar, Spec, Unary};
use crate::{bail, broadcast, ensure};

/// The specs of a primitive's results.
pub type Specs = SmallVec<[Spec; 1]>;

/// The dtypes that an operand may have.
#[derive(Clone, Copy)]
enum Class {
    Any,
    Number,
    Float,
    Int,
    Bits,
}

/// Checks that `operands` share one dtype of `class`, and returns it.
#[inline]
fn common(class: Class, operands: &[&Spec]) -> Result<DType> {
    let dtype = operands[0].dtype;
    let (allowed, expected) = match class {
        Class::Any => (true, ""),
        Class::Number => (dtype != DType::Bool, "a numeric"),
        Class::Float => (dtype.is_float(), "a float"),
        Class::Int => (dtype.is_int(), "an integer"),
        Class::Bits => (!dtype.is_float(), "an integer or bool"),
    };
    ensure!(allowed, Type, "expected {expected} dtype, got {dtype}");
    for other in operands {
        ensure!(other.dtype == dtype, Type, "expected one dtype, got {dtype} and {}", other.dtype);
    }
    Ok(dtype)
}

#[inline]
fn operands<'a, const N: usize>(inputs: &[&'a Spec]) -> Result<[&'a Spec; N]> {
    match inputs.try_into() {
        Ok(operands) => Ok(operands),
        Err(_) => bail!(Value, "expected {N} operands, got {}", inputs.len()),
    }
}

fn expect_dtype(role: &str, x: &Spec, dtype: DType) -> Result<()> {
    ensure!(x.dtype == dtype, Type, "expected {role} of {dtype}, got {}", x.dtype);
    Ok(())
}

fn expect_shape(role: &str, x: &Spec, shape: &[usize]) -> Result<()> {
    ensure!(x.shape.as_slice() == shape, Value, "expected {role} of shape {shape:?}, got {x}");
    Ok(())
}

fn expect_axis(x: &Spec, axis: usize) -> Result<()> {
    ensure!(axis < x.rank(), Value, "axis {axis} is out of range for {x}");
    Ok(())
}

fn expect_distinct_axes(x: &Spec, axes: &[usize]) -> Result<()> {
    for (i, &axis) in axes.iter().enumerate() {
        expect_axis(x, axis)?;
        ensure!(!axes[..i].contains(&axis), Value, "expected distinct axes, got {axes:?}");
    }
    Ok(())
}

fn expect_equal_except(a: &Spec, b: &Spec, axis: usize) -> Result<()> {
    expect_axis(a, axis)?;
    let equal =
        a.rank() == b.rank() && (0..a.rank()).all(|i| i == axis || a.shape[i] == b.shape[i]);
    ensure!(equal, Value, "expected shapes that differ only along axis {axis}, got {a} and {b}");
    Ok(())
}

fn expect_fits(value: Scalar, dtype: DType) -> Result<()> {
    if dtype.is_int() {
        let (least, greatest) = dtype.int_range();
        let float = value.to_f64();
        let fits = float.is_finite() && (least..=greatest).contains(&value.to_i128());
        ensure!(fits, Overflow, "the value {float} does not fit {dtype}");
    }
    Ok(())
}

fn expect_slice(x: &Spec, starts: &[usize], sizes: &[usize], steps: &[usize]) -> Result<()> {
    let within = |axis: usize| {
        let span = (sizes[axis].max(1) - 1).checked_mul(steps[axis]);
        let last = span.and_then(|span| span.checked_add(starts[axis]));
        steps[axis] >= 1 && (sizes[axis] == 0 || last.is_some_and(|last| last < x.shape[axis]))
    };
    let ranks = [starts, sizes, steps].iter().all(|setting| setting.len() == x.rank());
    ensure!(
        ranks && (0..x.rank()).all(within),
        Value,
        "starts {starts:?}, sizes {sizes:?} and steps {steps:?} are not a slice of {x}"
    );
    Ok(())
}

fn product_shape(a: &Spec, b: &Spec) -> Result<Dims> {
    let ([a_batch @ .., m, k], [b_batch @ .., rows, n]) = (&a.shape[..], &b.shape[..]) else {
        bail!(Value, "expected operands of rank 2 or more, got {a} and {b}");
    };
    ensure!(k == rows, Value, "the inner sizes of {a} and {b} differ");
    let mut shape = broadcast(a_batch, b_batch)?;
    shape.extend([*m, *n]);
    Ok(shape)
}

fn reduced(x: &Spec, axes: &[usize], keepdims: bool) -> Dims {
    let size =
        |axis| if axes.contains(&axis) { keepdims.then_some(1) } else { Some(x.shape[axis]) };
    (0..x.rank()).filter_map(size).collect()
}

fn expect_elements(x: &Spec, axes: &[usize]) -> Result<()> {
    let filled = axes.iter().all(|&axis| x.shape[axis] > 0);
    ensure!(filled, Value, "expected elements along axes {axes:?}, got {x}");
    Ok(())
}

impl Op {
    /// Checks the operands and settings, and returns the specs of the results.
    ///
    /// The inputs must have passed [`Spec::check`]; the results have yet to.
    pub fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let (shape, dtype) = match self {
            Self::Full { shape, value, dtype } => {
                operands::<0>(inputs)?;
                expect_fits(*value, *dtype)?;
                (shape.clone(), *dtype)
            }
            Self::Arange { size } => {
                operands::<0>(inputs)?;
                (smallvec![*size], DType::I64)
            }
            Self::Cast { dtype } => (operands::<1>(inputs)?[0].shape.clone(), *dtype),
            Self::Unary(kind) => {
                let [x] = operands(inputs)?;
                let class = match kind {
                    Unary::Neg | Unary::Abs => Class::Number,
                    Unary::BitwiseNot => Class::Bits,
                    _ => Class::Float,
                };
                (dims(&x.shape), common(class, inputs)?)
            }
            Self::Binary(kind) => {
                let [a, b] = operands(inputs)?;
                let class = match kind {
                    Binary::Pow | Binary::Atan2 => Class::Float,
                    Binary::BitwiseAnd | Binary::BitwiseOr | Binary::BitwiseXor => Class::Bits,
                    Binary::ShiftLeft | Binary::ShiftRight => Class::Int,
                    _ => Class::Number,
                };
                (broadcast(&a.shape, &b.shape)?, common(class, inputs)?)
            }
            Self::Compare(_) => {
                let [a, b] = operands(inputs)?;
                common(Class::Any, inputs)?;
                (broadcast(&a.shape, &b.shape)?, DType::Bool)
            }
            Self::Where => {
                let [condition, a, b] = operands(inputs)?;
                expect_dtype("a condition", condition, DType::Bool)?;
                let shape = broadcast(&condition.shape, &broadcast(&a.shape, &b.shape)?)?;
                (shape, common(Class::Any, &[a, b])?)
            }
            Self::Reshape { shape } => {
                let [x] = operands(inputs)?;
                let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
                ensure!(count == x.count(), Value, "cannot reshape {x} to {shape:?}");
                (shape.clone(), x.dtype)
            }
            Self::Permute { axes } => {
                let [x] = operands(inputs)?;
                ensure!(axes.len() == x.rank(), Value, "expected every axis of {x}, got {axes:?}");
                expect_distinct_axes(x, axes)?;
                (axes.iter().map(|&axis| x.shape[axis]).collect(), x.dtype)
            }
            Self::Expand { shape } => {
                let [x] = operands(inputs)?;
                let fits = broadcast(&x.shape, shape).is_ok_and(|joint| joint == *shape);
                ensure!(fits, Value, "cannot expand {x} to {shape:?}");
                (shape.clone(), x.dtype)
            }
            Self::Flip { axes } => {
                let [x] = operands(inputs)?;
                expect_distinct_axes(x, axes)?;
                (x.shape.clone(), x.dtype)
            }
            Self::Slice { starts, sizes, steps } => {
                let [x] = operands(inputs)?;
                expect_slice(x, starts, sizes, steps)?;
                (sizes.clone(), x.dtype)
            }
            Self::SliceAssign { starts, steps } => {
                let [x, update] = operands(inputs)?;
                expect_slice(x, starts, &update.shape, steps)?;
                (x.shape.clone(), common(Class::Any, inputs)?)
            }
            Self::Concat { axis } => {
                ensure!(!inputs.is_empty(), Value, "expected one or more operands, got none");
                let mut size = 0usize;
                for x in inputs {
                    expect_equal_except(inputs[0], x, *axis)?;
                    size = size.saturating_add(x.shape[*axis]);
                }
                let mut shape = inputs[0].shape.clone();
                shape[*axis] = size;
                (shape, common(Class::Any, inputs)?)
            }
            Self::Reduce { kind, axes, keepdims } => {
                let [x] = operands(inputs)?;
                let sorted = !axes.is_empty() && axes.is_sorted();
                ensure!(sorted, Value, "expected one or more sorted axes, got {axes:?}");
                expect_distinct_axes(x, axes)?;
                if matches!(kind, Reduce::Max | Reduce::Min) {
                    expect_elements(x, axes)?;
                }
                (reduced(x, axes, *keepdims), common(Class::Number, inputs)?)
            }
            Self::Argmax { axis } | Self::Argmin { axis } => {
                let [x] = operands(inputs)?;
                common(Class::Number, inputs)?;
                expect_axis(x, *axis)?;
                expect_elements(x, &[*axis])?;
                (reduced(x, &[*axis], false), DType::I64)
            }
            Self::Cumsum { axis } | Self::Argsort { axis, .. } => {
                let [x] = operands(inputs)?;
                expect_axis(x, *axis)?;
                let dtype = common(Class::Number, inputs)?;
                (
                    x.shape.clone(),
                    if matches!(self, Self::Cumsum { .. }) { dtype } else { DType::I64 },
                )
            }
            Self::Gather { axis } => {
                let [x, indices] = operands(inputs)?;
                expect_dtype("indices", indices, DType::I64)?;
                expect_equal_except(x, indices, *axis)?;
                (indices.shape.clone(), x.dtype)
            }
            Self::Scatter { axis, combine } => {
                let [x, indices, updates] = operands(inputs)?;
                expect_dtype("indices", indices, DType::I64)?;
                expect_equal_except(x, indices, *axis)?;
                expect_shape("updates", updates, &indices.shape)?;
                let class = if *combine == Combine::Set { Class::Any } else { Class::Number };
                (x.shape.clone(), common(class, &[x, updates])?)
            }
            Self::Matmul => {
                let [a, b] = operands(inputs)?;
                (product_shape(a, b)?, common(Class::Number, inputs)?)
            }
            _ => return layers::infer(self, inputs),
        };
        Ok(SmallVec::from_buf([Spec { shape, dtype }]))
    }
}
