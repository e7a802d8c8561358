//! Layers: a product or a convolution, with what can be done to its sums on their way out.

use tynx_burn::{Binary, DType, Extent, Graph, Op, Unary, Values};

use super::{Fused, Planner, Readers};
use crate::kernels::bfloat;
use crate::kernels::elementwise::Function;
use crate::kernels::gemm::activation::{Activation, Ramp};

pub struct Layer {
    pub op: Op,
    pub bias: bool,
    pub residual: bool,
    pub activation: Activation,
    pub function: Option<Function>,
}

impl Layer {
    pub(super) fn bare(op: Op, operands: usize) -> Self {
        Self {
            op,
            bias: operands == 3,
            residual: false,
            activation: Activation::None,
            function: None,
        }
    }
}

const IDENTITY: Ramp =
    Ramp { slope: 1.0, offset: 0.0, low: f32::NEG_INFINITY, high: f32::INFINITY };

/// `ramp` and then `op`, whose other operand is the constant `by`, as one ramp.
fn followed_by(ramp: Ramp, op: &Op, by: Option<f32>) -> Option<Ramp> {
    let Ramp { slope, offset, low, high } = ramp;
    let at_least = |least: f32| Ramp { low: low.max(least), high: high.max(least), ..ramp };
    let scaled = |scale: &dyn Fn(f32) -> f32| {
        let [slope, offset, low, high] = [slope, offset, low, high].map(scale);
        slope.is_normal().then_some(Ramp { slope, offset, low, high })
    };
    match (op, by.filter(|by| !by.is_nan())) {
        (Op::Unary(Unary::Relu), _) => Some(at_least(0.0)),
        (Op::Binary(Binary::Maximum), Some(by)) => Some(at_least(by)),
        (Op::Binary(Binary::Minimum), Some(by)) => Some(Ramp { high: high.min(by), ..ramp }),
        (Op::Binary(Binary::Add), Some(by)) if by.is_finite() => {
            Some(Ramp { slope, offset: offset + by, low: low + by, high: high + by })
        }
        (Op::Binary(Binary::Mul), Some(by)) if by > 0.0 => scaled(&|x| x * by),
        (Op::Binary(Binary::Div), Some(by)) if by > 0.0 => scaled(&|x| x / by),
        _ => None,
    }
}

impl Planner<'_> {
    pub(super) fn fuse_layer(&mut self, first: usize) {
        let Graph { nodes, values, .. } = self.graph;
        let (node, mut result) = (&nodes[first], nodes[first].outputs[0]);
        let spec = &values[result];
        let channel_axis = match node.op {
            Op::Matmul => spec.rank() - 1,
            Op::Conv { .. } | Op::ConvInputGrad { .. } => 1,
            _ => return,
        };
        let is_narrow = node.op == Op::Matmul && bfloat::takes(spec.dtype);
        if !(spec.dtype == DType::F32 || is_narrow) || !self.is_free(first) {
            return;
        }
        let channels = self.graph.extents(result)[channel_axis];
        let is_per_channel = |shape: &[Extent]| {
            let own = (channel_axis + shape.len()).checked_sub(spec.rank());
            own.is_some_and(|axis| {
                (0..shape.len())
                    .all(|i| shape[i] == if i == axis { channels } else { Extent::Fixed(1) })
            })
        };
        let mut layer = Layer::bare(node.op.clone(), node.inputs.len());
        let (mut members, mut inputs) = (vec![first], node.inputs.clone());
        while let Some(index) = self.sole_reader(result) {
            let reader = &nodes[index];
            let other = reader.inputs.iter().copied().find(|&value| value != result);
            match (&reader.op, other) {
                (Op::Binary(Binary::Add), Some(other))
                    if !layer.bias
                        && !layer.residual
                        && is_per_channel(&self.graph.extents(other)) =>
                {
                    layer.bias = true;
                    inputs.push(other);
                }
                (Op::Binary(Binary::Add), Some(other))
                    if !layer.residual && self.is_alike(other, result) =>
                {
                    layer.residual = true;
                    inputs.push(other);
                }
                (Op::Cast { .. }, _) => {}
                _ => break,
            }
            members.push(index);
            result = reader.outputs[0];
        }
        if let Some((activation, more)) = self.gate(result).or_else(|| self.clamp(result)) {
            (layer.activation, result) = (activation, nodes[more[more.len() - 1]].outputs[0]);
            members.extend(more);
        }
        if let Some(index) = self.sole_reader(result).filter(|_| node.op == Op::Matmul)
            && let op @ (Op::Unary(_) | Op::Gelu(_)) = &nodes[index].op
        {
            (layer.function, result) = (Function::of(op, DType::F32), nodes[index].outputs[0]);
            members.push(index);
        }
        if let Some(index) = self.sole_reader(result).filter(|_| layer.function.is_none())
            && matches!(nodes[index].op, Op::Cast { .. })
        {
            result = nodes[index].outputs[0];
            members.push(index);
        }
        if members.len() > 1 {
            self.emit(&members, Fused::Layer(layer), inputs, Values::from_slice(&[result]));
        }
    }

    /// Takes node `index`, which reads `value`, into a ramp. It may not divide by that value.
    fn extended(&self, ramp: Ramp, index: usize, value: usize) -> Option<Ramp> {
        let node = &self.graph.nodes[index];
        let other = node.inputs.iter().copied().find(|&other| other != value);
        let fits = self.is_free(index)
            && self.is_alike(node.outputs[0], value)
            && (node.inputs[0] == value || node.op != Op::Binary(Binary::Div));
        followed_by(ramp, &node.op, other.and_then(|other| self.scalars[other])).filter(|_| fits)
    }

    /// Follows the sole readers of `value` that `joins` lets into the ramp, and returns their result.
    fn follow(
        &self,
        mut value: usize,
        (ramp, members): (&mut Ramp, &mut Values),
        joins: impl Fn(&Op) -> bool,
    ) -> usize {
        while let Some(index) = self.sole_reader(value)
            && joins(&self.graph.nodes[index].op)
            && let Some(longer) = self.extended(*ramp, index, value)
        {
            (*ramp, value) = (longer, self.graph.nodes[index].outputs[0]);
            members.push(index);
        }
        value
    }

    /// The bounds that are put on `sum`, and the nodes that do it.
    fn clamp(&self, sum: usize) -> Option<(Activation, Values)> {
        let (mut ramp, mut members) = (IDENTITY, Values::new());
        let bounds = |op: &Op| !matches!(op, Op::Binary(Binary::Add | Binary::Mul | Binary::Div));
        self.follow(sum, (&mut ramp, &mut members), bounds);
        (!members.is_empty()).then_some((Activation::Clamp(ramp.low, ramp.high), members))
    }

    /// The product of `sum` and a ramp of it, however an exporter spells that, and its nodes.
    fn gate(&self, sum: usize) -> Option<(Activation, Values)> {
        let Readers { nodes, is_output: false } = &self.readers[sum] else { return None };
        let &[first, product] = &nodes[..] else { return None };
        let (mut ramp, mut members) =
            (self.extended(IDENTITY, first, sum)?, Values::from_slice(&[first]));
        let factor =
            self.follow(self.graph.nodes[first].outputs[0], (&mut ramp, &mut members), |_| true);
        let node = &self.graph.nodes[product];
        if self.sole_reader(factor) != Some(product) || node.op != Op::Binary(Binary::Mul) {
            return None;
        }
        members.push(product);
        let scales = |op: &Op| matches!(op, Op::Binary(Binary::Mul | Binary::Div));
        self.follow(node.outputs[0], (&mut ramp, &mut members), scales);
        Some((Activation::Gated(ramp), members))
    }
}
