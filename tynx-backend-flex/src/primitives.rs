//! The optional primitives that are declared beside their kernels, each as a [`Primitive`].

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use tynx_burn::{Buffers, DType, Own, OwnOp, Result, Settings, Spec, Specs, bail, ensure};

use crate::kernels::{blocks, decoder, integer};
use crate::tensor::Tensor;

/// A primitive's settings, with its shape rule and its kernel.
pub trait Primitive: Debug + Send + Sync + 'static {
    fn parse(settings: &dyn Settings) -> Result<Self>
    where
        Self: Sized;

    /// Checks all that `run` relies on. Core decomposes a call that fails here.
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs>;

    fn flops(&self, inputs: &[&Spec], output: &Spec) -> f64 {
        inputs[0].count().max(output.count()) as f64
    }

    /// The operands may have any layout, and may be empty if `infer` lets them.
    fn run(&self, inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>>;
}

pub fn operands<'a, const N: usize>(inputs: &[&'a Spec]) -> Result<[&'a Spec; N]> {
    match inputs.try_into() {
        Ok(operands) => Ok(operands),
        Err(_) => bail!(Value, "expected {N} operands, got {}", inputs.len()),
    }
}

pub fn expect(role: &str, x: &Spec, shape: &[usize], dtype: DType) -> Result<()> {
    let fits = x.shape.as_slice() == shape && x.dtype == dtype;
    ensure!(fits, Value, "expected {role} of {dtype} and shape {shape:?}, got {x}");
    Ok(())
}

pub fn one(result: Tensor) -> Buffers<Tensor> {
    [result].into_iter().collect()
}

type Parse = fn(&dyn Settings) -> Result<Box<dyn Primitive>>;

fn boxed<P: Primitive>(settings: &dyn Settings) -> Result<Box<dyn Primitive>> {
    Ok(Box::new(P::parse(settings)?))
}

const PRIMITIVES: &[(&str, Parse)] = &[
    ("quantize", boxed::<integer::codes::Quantize>),
    ("quantize_dynamic", boxed::<integer::codes::QuantizeDynamic>),
    ("dequantize", boxed::<integer::codes::Dequantize>),
    ("lookup", boxed::<integer::codes::Lookup>),
    ("combine_quantized", boxed::<integer::codes::Combine>),
    ("pool_quantized", boxed::<integer::pool::Pool>),
    ("conv_integer", boxed::<integer::layer::Layer<true, false>>),
    ("conv_quantized", boxed::<integer::layer::Layer<true, true>>),
    ("matmul_quantized", boxed::<integer::layer::Layer<false, true>>),
    ("matmul_blocks", boxed::<blocks::Product>),
    ("matmul_blocks_input_grad", boxed::<blocks::InputGradient>),
    ("rms_norm", boxed::<decoder::rms_norm::RmsNorm<false>>),
    ("rms_norm_backward", boxed::<decoder::rms_norm::RmsNorm<true>>),
    ("rotary", boxed::<decoder::rotary::Rotary>),
    ("causal_attention", boxed::<decoder::causal::Causal<false>>),
    ("causal_attention_backward", boxed::<decoder::causal::Causal<true>>),
    ("channel_products", boxed::<crate::kernels::channels::ChannelProducts>),
    ("cumprod", boxed::<crate::kernels::scan::Cumprod>),
    ("determinant", boxed::<crate::kernels::elimination::Elimination<false>>),
    ("inverse", boxed::<crate::kernels::elimination::Elimination<true>>),
    ("fold", boxed::<crate::kernels::fold::Fold>),
    ("forest", boxed::<crate::kernels::forest::Forest>),
    ("from_front", boxed::<crate::kernels::indices::FromFront>),
    ("recurrent", boxed::<crate::kernels::recurrent::Forward<false>>),
    ("recurrent_backward", boxed::<crate::kernels::recurrent::Backward>),
    ("recurrent_forward", boxed::<crate::kernels::recurrent::Forward<true>>),
    ("suppress_boxes", boxed::<crate::kernels::ranking::SuppressBoxes>),
    ("top_k", boxed::<crate::kernels::ranking::TopK>),
];

#[derive(Debug)]
struct Named(&'static str, Box<dyn Primitive>);

impl OwnOp for Named {
    fn name(&self) -> &'static str {
        self.0
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        self.1.infer(inputs)
    }

    fn flops(&self, inputs: &[&Spec], output: &Spec) -> f64 {
        self.1.flops(inputs, output)
    }
}

pub fn parse(name: &str, settings: &dyn Settings) -> Result<Option<Own>> {
    let found = PRIMITIVES.iter().find(|(known, _)| *known == name);
    found.map(|(name, parse)| Ok(Own(Arc::new(Named(name, parse(settings)?))))).transpose()
}

pub fn run(own: &Own, inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
    let named = (&*own.0 as &dyn Any).downcast_ref::<Named>();
    named.expect("`parse` makes every such operation").1.run(inputs, outputs)
}
