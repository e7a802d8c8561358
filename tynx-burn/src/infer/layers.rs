//! The rules of the optional primitives.

use smallvec::smallvec;

use super::{Class, Specs, common, operands, product_shape};
use super::{expect_axis, expect_dtype, expect_fits, expect_shape};
use crate::{DType, Dims, Op, Result, Spec, Window, bail, broadcast, ensure};

/// Keeps every sum and product of window settings far from overflow.
const MAX_WINDOW_SETTING: usize = i32::MAX as usize;

impl Window {
    /// The spatial shape of the result of sliding `kernel` over `size`.
    pub fn output(&self, size: &[usize], kernel: &[usize]) -> Result<Dims> {
        let settings = [
            ("kernel", kernel, 1),
            ("strides", &self.strides, 1),
            ("dilations", &self.dilations, 1),
            ("pads_before", &self.pads_before, 0),
            ("pads_after", &self.pads_after, 0),
        ];
        for (name, values, least) in settings {
            let valid = values.iter().all(|value| (least..=MAX_WINDOW_SETTING).contains(value));
            ensure!(
                valid && values.len() == size.len(),
                Value,
                "expected {name} of {} values from {least} to {MAX_WINDOW_SETTING}, got {values:?}",
                size.len()
            );
        }
        let length = |axis: usize| {
            let padded = size[axis].saturating_add(self.pads_before[axis] + self.pads_after[axis]);
            let reach = (kernel[axis] - 1).saturating_mul(self.dilations[axis]).saturating_add(1);
            ensure!(
                reach <= padded,
                Value,
                "the kernel spans {reach} along spatial axis {axis}, and the padded input only {padded}"
            );
            Ok((padded - reach) / self.strides[axis] + 1)
        };
        (0..size.len()).map(length).collect()
    }
}

/// Splits a shape into its first two sizes and its spatial ones.
fn image(x: &Spec) -> Result<(usize, usize, &[usize])> {
    ensure!(x.rank() >= 3, Value, "expected an operand of rank 3 or more, got {x}");
    Ok((x.shape[0], x.shape[1], &x.shape[2..]))
}

fn image_spec(first: usize, second: usize, spatial: &[usize], dtype: DType) -> Spec {
    Spec { shape: [first, second].iter().chain(spatial).copied().collect(), dtype }
}

fn convolved(x: &Spec, weight: &Spec, window: &Window, groups: usize) -> Result<Spec> {
    let ((batch, channels, size), (filters, depth, kernel)) = (image(x)?, image(weight)?);
    ensure!(
        groups > 0 && depth.checked_mul(groups) == Some(channels) && filters.is_multiple_of(groups),
        Value,
        "the input {x} and the weight {weight} do not make {groups} groups of channels"
    );
    Ok(image_spec(batch, filters, &window.output(size, kernel)?, x.dtype))
}

fn pooled(x: &Spec, window: &Window, kernel: &[usize]) -> Result<Spec> {
    let (batch, channels, size) = image(x)?;
    Ok(image_spec(batch, channels, &window.output(size, kernel)?, x.dtype))
}

fn attended(inputs: &[&Spec]) -> Result<Spec> {
    let ([q, k, v] | [q, k, v, _]) = inputs else {
        bail!(Value, "expected q, k, v and an optional mask, got {} operands", inputs.len());
    };
    let (&[b, h, m, d], &[_, _, n, e]) = (&q.shape[..], &v.shape[..]) else {
        bail!(Value, "expected q and v of rank 4, got {q} and {v}");
    };
    expect_shape("k", k, &[b, h, n, d])?;
    expect_shape("v", v, &[b, h, n, e])?;
    if let Some(mask) = inputs.get(3) {
        let scores = [b, h, m, n];
        let fits =
            mask.rank() == 4 && broadcast(&mask.shape, &scores).is_ok_and(|s| s[..] == scores);
        ensure!(fits, Value, "expected a mask of rank 4 that broadcasts to {scores:?}, got {mask}");
    }
    Ok(Spec::new(&[b, h, m, e], common(Class::Float, inputs)?))
}

fn expect_per_feature(x: &Spec, axis: usize, vectors: &[&Spec]) -> Result<()> {
    expect_axis(x, axis)?;
    vectors
        .iter()
        .try_for_each(|vector| expect_shape("a per-feature operand", vector, &[x.shape[axis]]))
}

pub(super) fn infer(op: &Op, inputs: &[&Spec]) -> Result<Specs> {
    let result = match op {
        Op::Gelu(_) => Spec::new(&operands::<1>(inputs)?[0].shape, common(Class::Float, inputs)?),
        Op::Softmax { axis } | Op::LogSoftmax { axis } => {
            let [x] = operands(inputs)?;
            expect_axis(x, *axis)?;
            Spec::new(&x.shape, common(Class::Float, inputs)?)
        }
        Op::ReluBackward | Op::GeluBackward(_) | Op::SoftmaxBackward { .. } => {
            let [g, x] = operands(inputs)?;
            if let Op::SoftmaxBackward { axis } = op {
                expect_axis(x, *axis)?;
            }
            expect_shape("a gradient", g, &x.shape)?;
            Spec::new(&x.shape, common(Class::Float, inputs)?)
        }
        Op::LayerNorm { .. } => {
            let [x, weight, bias] = operands(inputs)?;
            expect_per_feature(x, x.rank().saturating_sub(1), &[weight, bias])?;
            Spec::new(&x.shape, common(Class::Float, inputs)?)
        }
        Op::LayerNormBackward { .. } => {
            let [g, x, weight] = operands(inputs)?;
            common(Class::Float, inputs)?;
            expect_per_feature(x, x.rank().saturating_sub(1), &[weight])?;
            expect_shape("a gradient", g, &x.shape)?;
            return Ok(smallvec![x.clone(), weight.clone(), weight.clone()]);
        }
        Op::BatchNorm { .. } => {
            let [x, vectors @ ..] = operands::<5>(inputs)?;
            expect_per_feature(x, 1, &vectors)?;
            Spec::new(&x.shape, common(Class::Float, inputs)?)
        }
        Op::Attention { .. } => attended(inputs)?,
        Op::AttentionBackward { .. } => {
            let result = attended(inputs.get(1..).unwrap_or_default())?;
            common(Class::Float, inputs)?;
            expect_shape("a gradient", inputs[0], &result.shape)?;
            return Ok(inputs[1..4].iter().map(|&x| x.clone()).collect());
        }
        Op::Conv { window, groups } => {
            let ([x, weight] | [x, weight, _]) = inputs else {
                bail!(Value, "expected 2 or 3 operands, got {}", inputs.len());
            };
            common(Class::Float, inputs)?;
            expect_per_feature(weight, 0, &inputs[2..])?;
            convolved(x, weight, window, *groups)?
        }
        Op::ConvInputGrad { window, groups, size } => {
            let [g, weight] = operands(inputs)?;
            let channels = image(weight)?.1.saturating_mul(*groups);
            let x = image_spec(image(g)?.0, channels, size, common(Class::Float, inputs)?);
            expect_shape("a gradient", g, &convolved(&x, weight, window, *groups)?.shape)?;
            x
        }
        Op::ConvWeightGrad { window, groups, kernel } => {
            let [g, x] = operands(inputs)?;
            let depth = image(x)?.1 / (*groups).max(1);
            let weight = image_spec(image(g)?.1, depth, kernel, common(Class::Float, inputs)?);
            expect_shape("a gradient", g, &convolved(x, &weight, window, *groups)?.shape)?;
            weight
        }
        Op::MaxPool { window, kernel } | Op::AvgPool { window, kernel } => {
            let [x] = operands(inputs)?;
            common(
                if matches!(op, Op::MaxPool { .. }) { Class::Number } else { Class::Float },
                inputs,
            )?;
            pooled(x, window, kernel)?
        }
        Op::MaxPoolBackward { window, kernel } => {
            let [g, x] = operands(inputs)?;
            expect_shape("a gradient", g, &pooled(x, window, kernel)?.shape)?;
            Spec::new(&x.shape, common(Class::Float, inputs)?)
        }
        Op::AvgPoolBackward { window, kernel, size } => {
            let [g] = operands(inputs)?;
            let (batch, channels, _) = image(g)?;
            let x = image_spec(batch, channels, size, common(Class::Float, inputs)?);
            expect_shape("a gradient", g, &pooled(&x, window, kernel)?.shape)?;
            x
        }
        Op::Pad { before, after, value } => {
            let [x] = operands(inputs)?;
            let ranks = before.len() == x.rank() && after.len() == x.rank();
            ensure!(
                ranks,
                Value,
                "expected amounts for each axis of {x}, got {before:?} and {after:?}"
            );
            expect_fits(*value, x.dtype)?;
            let size = |i: usize| x.shape[i].saturating_add(before[i]).saturating_add(after[i]);
            Spec { shape: (0..x.rank()).map(size).collect(), dtype: x.dtype }
        }
        Op::Take { axis } => {
            let [x, indices] = operands(inputs)?;
            expect_axis(x, *axis)?;
            expect_dtype("indices", indices, DType::I64)?;
            let sizes = x.shape[..*axis].iter().chain(&indices.shape).chain(&x.shape[axis + 1..]);
            Spec { shape: sizes.copied().collect(), dtype: x.dtype }
        }
        Op::IndexAdd { axis } => {
            let [x, indices, updates] = operands(inputs)?;
            expect_axis(x, *axis)?;
            expect_dtype("indices", indices, DType::I64)?;
            expect_shape("indices", indices, &[indices.count()])?;
            let mut shape = x.shape.clone();
            shape[*axis] = indices.count();
            expect_shape("updates", updates, &shape)?;
            Spec::new(&x.shape, common(Class::Number, &[x, updates])?)
        }
        Op::MatmulInteger => {
            let [a, b, a_zero, b_zero] = operands(inputs)?;
            for (x, zero) in [(a, a_zero), (b, b_zero)] {
                let dtype = common(Class::Int, &[x, zero])?;
                ensure!(dtype.size() == 1, Type, "expected int8 or uint8, got {dtype}");
            }
            let shape = product_shape(a, b)?;
            expect_shape("a_zero", a_zero, &[])?;
            if b_zero.rank() > 0 {
                expect_shape("b_zero", b_zero, &shape[shape.len() - 1..])?;
            }
            Spec { shape, dtype: DType::I32 }
        }
        Op::RandomUniform { shape } => {
            let [state] = operands(inputs)?;
            expect_dtype("a state", state, DType::U32)?;
            expect_shape("a state", state, &[3])?;
            Spec::new(shape, DType::F32)
        }
        Op::Own(own) => return own.0.infer(inputs),
        Op::AdamUpdate => {
            let [param, grad, m, v, step, rates] = operands(inputs)?;
            let dtype = common(Class::Float, &inputs[..4])?;
            for x in [grad, m, v] {
                expect_shape("a gradient and moments", x, &param.shape)?;
            }
            let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
            for (role, x, shape) in [("a step", step, &[][..]), ("rates", rates, &[6])] {
                expect_dtype(role, x, wide)?;
                expect_shape(role, x, shape)?;
            }
            return Ok([param, m, v, step].into_iter().cloned().collect());
        }
        _ => unreachable!("{} is a required primitive", op.name()),
    };
    Ok(smallvec![result])
}
