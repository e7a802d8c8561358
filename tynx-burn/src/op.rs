//! The primitives of `docs/primitives.md`, with their settings.

use crate::{DType, Dims, Own, Scalar, Spec};

macro_rules! named {
    ($(#[$doc:meta])* $enum:ident { $($variant:ident $name:literal),+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $enum { $($variant),+ }

        impl $enum {
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }

            #[inline]
            pub fn from_name(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)+ _ => None }
            }
        }
    };
}

named!(Unary {
    Neg "neg", Abs "abs", Exp "exp", Log "log", Log1p "log1p", Sqrt "sqrt", Sin "sin", Cos "cos",
    Tanh "tanh", Erf "erf", Floor "floor", Round "round", BitwiseNot "bitwise_not",
    Relu "relu", Sigmoid "sigmoid"
});

named!(Binary {
    Add "add", Sub "sub", Mul "mul", Div "div", Rem "rem", Maximum "maximum", Minimum "minimum",
    Pow "pow", Atan2 "atan2", BitwiseAnd "bitwise_and", BitwiseOr "bitwise_or",
    BitwiseXor "bitwise_xor", ShiftLeft "shift_left", ShiftRight "shift_right"
});

named!(Compare { Eq "eq", Lt "lt", Le "le" });

named!(Reduce { Sum "sum", Prod "prod", Max "max", Min "min" });

named!(
    /// How `scatter` combines an update with what is there.
    Combine { Set "set", Add "add", Mul "mul", Max "max", Min "min" }
);

named!(
    /// The `approximate` setting of `gelu`.
    Gelu { Erf "none", Tanh "tanh" }
);

/// How a kernel slides over the spatial axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub strides: Dims,
    pub pads_before: Dims,
    pub pads_after: Dims,
    pub dilations: Dims,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Full { shape: Dims, value: Scalar, dtype: DType },
    Arange { size: usize },
    Cast { dtype: DType },
    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    Where,
    Reshape { shape: Dims },
    Permute { axes: Dims },
    Expand { shape: Dims },
    Flip { axes: Dims },
    Slice { starts: Dims, sizes: Dims, steps: Dims },
    SliceAssign { starts: Dims, steps: Dims },
    Concat { axis: usize },
    Reduce { kind: Reduce, axes: Dims, keepdims: bool },
    Argmax { axis: usize },
    Argmin { axis: usize },
    Cumsum { axis: usize },
    Argsort { axis: usize, descending: bool },
    Gather { axis: usize },
    Scatter { axis: usize, combine: Combine },
    Matmul,

    ReluBackward,
    Gelu(Gelu),
    GeluBackward(Gelu),
    Softmax { axis: usize },
    LogSoftmax { axis: usize },
    SoftmaxBackward { axis: usize },
    LayerNorm { eps: f64 },
    LayerNormBackward { eps: f64 },
    BatchNorm { eps: f64 },
    Attention { scale: f64 },
    AttentionBackward { scale: f64 },
    Conv { window: Box<Window>, groups: usize },
    ConvInputGrad { window: Box<Window>, groups: usize, size: Dims },
    ConvWeightGrad { window: Box<Window>, groups: usize, kernel: Dims },
    MaxPool { window: Box<Window>, kernel: Dims },
    MaxPoolBackward { window: Box<Window>, kernel: Dims },
    AvgPool { window: Box<Window>, kernel: Dims },
    AvgPoolBackward { window: Box<Window>, kernel: Dims, size: Dims },
    Pad { before: Dims, after: Dims, value: Scalar },
    Take { axis: usize },
    IndexAdd { axis: usize },
    MatmulInteger,
    RandomUniform { shape: Dims },
    AdamUpdate,
    Own(Own),
}

impl Op {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Full { .. } => "full",
            Self::Arange { .. } => "arange",
            Self::Cast { .. } => "cast",
            Self::Unary(kind) => kind.name(),
            Self::Binary(kind) => kind.name(),
            Self::Compare(kind) => kind.name(),
            Self::Where => "where",
            Self::Reshape { .. } => "reshape",
            Self::Permute { .. } => "permute",
            Self::Expand { .. } => "expand",
            Self::Flip { .. } => "flip",
            Self::Slice { .. } => "slice",
            Self::SliceAssign { .. } => "slice_assign",
            Self::Concat { .. } => "concat",
            Self::Reduce { kind, .. } => kind.name(),
            Self::Argmax { .. } => "argmax",
            Self::Argmin { .. } => "argmin",
            Self::Cumsum { .. } => "cumsum",
            Self::Argsort { .. } => "argsort",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::Matmul => "matmul",
            Self::ReluBackward => "relu_backward",
            Self::Gelu(_) => "gelu",
            Self::GeluBackward(_) => "gelu_backward",
            Self::Softmax { .. } => "softmax",
            Self::LogSoftmax { .. } => "log_softmax",
            Self::SoftmaxBackward { .. } => "softmax_backward",
            Self::LayerNorm { .. } => "layer_norm",
            Self::LayerNormBackward { .. } => "layer_norm_backward",
            Self::BatchNorm { .. } => "batch_norm",
            Self::Attention { .. } => "attention",
            Self::AttentionBackward { .. } => "attention_backward",
            Self::Conv { .. } => "conv",
            Self::ConvInputGrad { .. } => "conv_input_grad",
            Self::ConvWeightGrad { .. } => "conv_weight_grad",
            Self::MaxPool { .. } => "max_pool",
            Self::MaxPoolBackward { .. } => "max_pool_backward",
            Self::AvgPool { .. } => "avg_pool",
            Self::AvgPoolBackward { .. } => "avg_pool_backward",
            Self::Pad { .. } => "pad",
            Self::Take { .. } => "take",
            Self::IndexAdd { .. } => "index_add",
            Self::MatmulInteger => "matmul_integer",
            Self::RandomUniform { .. } => "random_uniform",
            Self::AdamUpdate => "adam_update",
            Self::Own(own) => own.0.name(),
        }
    }

    /// Whether every backend must run it.
    pub fn is_required(&self) -> bool {
        match self {
            Self::Unary(kind) => !matches!(kind, Unary::Relu | Unary::Sigmoid),
            Self::Full { .. }
            | Self::Arange { .. }
            | Self::Cast { .. }
            | Self::Binary(_)
            | Self::Compare(_)
            | Self::Where
            | Self::Reshape { .. }
            | Self::Permute { .. }
            | Self::Expand { .. }
            | Self::Flip { .. }
            | Self::Slice { .. }
            | Self::SliceAssign { .. }
            | Self::Concat { .. }
            | Self::Reduce { .. }
            | Self::Argmax { .. }
            | Self::Argmin { .. }
            | Self::Cumsum { .. }
            | Self::Argsort { .. }
            | Self::Gather { .. }
            | Self::Scatter { .. }
            | Self::Matmul => true,
            _ => false,
        }
    }

    /// The arithmetic of the direct algorithm, for operands that [`Op::infer`] has passed.
    pub fn flops(&self, inputs: &[&Spec], output: &Spec) -> f64 {
        let count = |spec: &Spec| spec.count() as f64;
        let last = |spec: &Spec| spec.shape[spec.rank() - 1] as f64;
        let per_filter = |weight: &Spec| weight.shape[1..].iter().product::<usize>() as f64;
        let scores = |q: &Spec, k: &Spec| count(q) / last(q).max(1.0) * k.shape[2] as f64;
        match self {
            Self::Own(own) => own.0.flops(inputs, output),
            Self::Matmul | Self::MatmulInteger => 2.0 * count(output) * last(inputs[0]),
            Self::Conv { .. } => 2.0 * count(output) * per_filter(inputs[1]),
            Self::ConvInputGrad { .. } => 2.0 * count(inputs[0]) * per_filter(inputs[1]),
            Self::ConvWeightGrad { .. } => 2.0 * count(inputs[0]) * per_filter(output),
            Self::Attention { .. } => {
                2.0 * scores(inputs[0], inputs[1]) * (last(inputs[0]) + last(inputs[2]))
            }
            Self::AttentionBackward { .. } => {
                2.0 * scores(inputs[1], inputs[2]) * (3.0 * last(inputs[1]) + 2.0 * last(inputs[3]))
            }
            Self::Reshape { .. } | Self::Permute { .. } | Self::Expand { .. } => 0.0,
            Self::Slice { .. } | Self::Flip { .. } => 0.0,
            Self::Take { .. } | Self::Gather { .. } => count(output),
            _ => inputs.first().map_or(0.0, |x| count(x)).max(count(output)),
        }
    }
}
