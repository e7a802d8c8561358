//! Joins the steps of convolutions that follow one another, for [`bands`].

use tynx_burn::{DType, Extent, Graph, Kernel, Op, Step};

use super::{Fused, Layer};
use crate::kernels::conv::bands;
use crate::tensor::Tensor;

/// Whether a step is one convolution that bands can take.
fn is_link(graph: &Graph<Tensor>, step: &Step<Fused>) -> bool {
    let node = &graph.nodes[step.nodes[0]];
    let Op::Conv { window, .. } = &node.op else { return false };
    let weight = &graph.values[node.inputs[1]];
    weight.dtype == DType::F32 && node.varying.is_none() && bands::takes(weight, window)
}

fn may_be_large(graph: &Graph<Tensor>, image: usize) -> bool {
    let varies = graph.extents(image)[2..].iter().any(|size| matches!(size, Extent::Bound(_)));
    varies || bands::is_large(&graph.values[image])
}

fn layers_of(step: Step<Fused>) -> Vec<Layer> {
    match step.kernel {
        Kernel::Fused(Fused::Series(layers)) => layers,
        Kernel::Fused(Fused::Layer(layer)) => vec![layer],
        Kernel::Primitive(op) => vec![Layer::bare(op, step.inputs.len())],
        Kernel::Fused(_) => unreachable!("a step that starts with a convolution is a layer"),
    }
}

/// `second` reads the result of `first`, as its image.
fn joined(first: Step<Fused>, second: Step<Fused>) -> Step<Fused> {
    Step {
        inputs: first.inputs.iter().chain(&second.inputs[1..]).copied().collect(),
        outputs: second.outputs.clone(),
        name: format!("{}+{}", first.name, second.name).into(),
        label: first.label.clone(),
        nodes: first.nodes.iter().chain(&second.nodes).copied().collect(),
        kernel: Kernel::Fused(Fused::Series(
            [first, second].into_iter().flat_map(layers_of).collect(),
        )),
    }
}

/// Each series stands where the last of its steps did.
pub fn join(graph: &Graph<Tensor>, steps: Vec<Step<Fused>>) -> Vec<Step<Fused>> {
    let mut reads = vec![0; graph.values.len()];
    let read = steps.iter().flat_map(|step| &step.inputs).chain(&graph.outputs);
    read.for_each(|&value| reads[value] += 1);
    // The step that makes each value, if that may join its reader.
    let mut open = vec![None::<usize>; graph.values.len()];
    let mut planned: Vec<Option<Step<Fused>>> = Vec::with_capacity(steps.len());
    for mut step in steps {
        if is_link(graph, &step) {
            if let Some(earlier) = open[step.inputs[0]].and_then(|place| planned[place].take()) {
                step = joined(earlier, step);
            }
            let result = step.outputs[0];
            if reads[result] == 1 && may_be_large(graph, result) {
                open[result] = Some(planned.len());
            }
        }
        planned.push(Some(step));
    }
    planned.into_iter().flatten().collect()
}
