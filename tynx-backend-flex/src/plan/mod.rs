//! The graph compiler: which nodes run as one kernel.
//!
//! It compares extents, not sizes, so a plan holds for whatever sizes are bound later.

mod layers;
mod series;

use smallvec::SmallVec;
use tynx_burn::{Binary, DType, Extent, Graph, Kernel, Node, Op, Scalar, Step, Values};

pub use layers::Layer;

use crate::kernels::elementwise::{Function, Link, MAX_SLOTS, bits, is_held};
use crate::tensor::Tensor;

pub enum Fused {
    /// Elementwise functions in one loop.
    Chain(Vec<Link>),
    /// A product or a convolution. Its two operands are followed by the bias and the residual.
    Layer(Layer),
    /// Convolutions that each read the one before. After the image come the other operands of each.
    Series(Vec<Layer>),
    /// A sum of weighted `take`s along this axis. After the tensor come indices and weights in turn.
    Blend(usize),
    /// Several `adam_update`s, with their operands and results in turn.
    Adam,
}

/// Who reads a value.
#[derive(Clone, Default)]
struct Readers {
    nodes: SmallVec<[usize; 2]>,
    is_output: bool,
}

struct Planner<'a> {
    graph: &'a Graph<Tensor>,
    readers: Vec<Readers>,
    producers: Vec<Option<usize>>,
    /// The values that are one known float32.
    scalars: Vec<Option<f32>>,
    /// The nodes that belong to a step.
    taken: Vec<bool>,
    /// Each step stands where the last of its nodes did, when all its operands exist.
    steps: Vec<Option<Step<Fused>>>,
}

pub fn plan(graph: &Graph<Tensor>) -> Vec<Step<Fused>> {
    let mut planner = Planner::new(graph);
    planner.fuse_updates();
    (0..graph.nodes.len()).for_each(|index| planner.fuse_layer(index));
    (0..graph.nodes.len()).for_each(|index| planner.fuse_blend(index));
    (0..graph.nodes.len()).rev().for_each(|index| planner.fuse_chain(index));
    let steps = planner.steps.into_iter().zip(planner.taken).zip(&graph.nodes).enumerate();
    let steps = steps.filter_map(
        |(index, ((step, taken), node))| if taken { step } else { Some(Step::of(index, node)) },
    );
    series::join(graph, steps.collect())
}

impl<'a> Planner<'a> {
    fn new(graph: &'a Graph<Tensor>) -> Self {
        let (values, nodes) = (graph.values.len(), graph.nodes.len());
        let (mut readers, mut producers, mut scalars) =
            (vec![Readers::default(); values], vec![None; values], vec![None; values]);
        for (index, node) in graph.nodes.iter().enumerate() {
            node.inputs.iter().for_each(|&value| readers[value].nodes.push(index));
            node.outputs.iter().for_each(|&value| producers[value] = Some(index));
            if let Op::Full { value: value @ Scalar::Float(_), dtype: DType::F32, .. } = node.op {
                scalars[node.outputs[0]] = Some(value.to_f64() as f32);
            }
        }
        graph.outputs.iter().for_each(|&value| readers[value].is_output = true);
        for (value, constant) in
            graph.constants.iter().filter(|(_, x)| x.dtype() == DType::F32 && x.spec.count() == 1)
        {
            scalars[*value] = Some(constant.memory()[0]);
        }
        Self {
            graph,
            readers,
            producers,
            scalars,
            taken: vec![false; nodes],
            steps: (0..nodes).map(|_| None).collect(),
        }
    }

    /// What is always empty is left alone.
    fn is_free(&self, index: usize) -> bool {
        let node = &self.graph.nodes[index];
        !self.taken[index]
            && node
                .inputs
                .iter()
                .chain(&node.outputs)
                .all(|&value| !self.graph.extents(value).contains(&Extent::Fixed(0)))
    }

    /// Makes one step of `members`, which are in order.
    fn emit(&mut self, members: &[usize], kernel: Fused, inputs: Values, outputs: Values) {
        let nodes = || members.iter().map(|&index| &self.graph.nodes[index]);
        let mut names: Vec<_> = nodes().map(|node| node.op.name()).collect();
        names.dedup();
        let step = Step {
            kernel: Kernel::Fused(kernel),
            inputs,
            outputs,
            name: names.join("+").into(),
            label: nodes()
                .map(|node| &node.label)
                .find(|label| !label.is_empty())
                .cloned()
                .unwrap_or_default(),
            nodes: members.into(),
        };
        self.steps[members[members.len() - 1]] = Some(step);
        members.iter().for_each(|&index| self.taken[index] = true);
    }

    /// Joins the updates whose results only leave the graph. As its last step they may overwrite
    /// donated inputs.
    fn fuse_updates(&mut self) {
        let nodes = &self.graph.nodes;
        let is_update = |node: &Node| {
            let is_fixed = |extent: &Extent| matches!(extent, Extent::Fixed(_));
            node.op == Op::AdamUpdate
                && self.graph.values[node.inputs[0]].dtype == DType::F32
                && self.graph.extents(node.inputs[0]).iter().all(is_fixed)
        };
        let is_final =
            |node: &Node| node.outputs.iter().all(|&value| self.readers[value].nodes.is_empty());
        let joins = |&index: &usize| {
            is_update(&nodes[index]) && self.is_free(index) && is_final(&nodes[index])
        };
        let members: Vec<usize> = (0..nodes.len()).filter(joins).collect();
        if !members.is_empty() {
            let all = |values: fn(&Node) -> &Values| {
                members.iter().flat_map(|&index| values(&nodes[index])).copied().collect()
            };
            self.emit(&members, Fused::Adam, all(|node| &node.inputs), all(|node| &node.outputs));
        }
    }

    fn is_alike(&self, a: usize, b: usize) -> bool {
        let graph = self.graph;
        graph.values[a].dtype == graph.values[b].dtype && graph.extents(a) == graph.extents(b)
    }

    /// The one node that reads `value`, if nothing else does and it keeps or only widens it.
    fn sole_reader(&self, value: usize) -> Option<usize> {
        let Readers { nodes, is_output: false } = &self.readers[value] else { return None };
        let &[index] = &nodes[..] else { return None };
        let node = &self.graph.nodes[index];
        let keeps =
            self.is_alike(node.outputs[0], value) || node.op == Op::Cast { dtype: DType::F32 };
        (keeps && self.is_free(index)).then_some(index)
    }

    /// The float32 product that alone reads a `take`, and its other factor, if that varies only along
    /// the axes of the indices.
    fn weighted(&self, take: usize) -> Option<(usize, usize)> {
        let Graph { nodes, values, .. } = self.graph;
        let Op::Take { axis } = nodes[take].op else { return None };
        let (taken, places) = (nodes[take].outputs[0], values[nodes[take].inputs[1]].rank());
        let product = self.sole_reader(taken).filter(|_| self.is_free(take))?;
        let weights = nodes[product].inputs.iter().copied().find(|&value| value != taken)?;
        let mut sizes =
            (0..values[taken].rank()).rev().zip(self.graph.extents(weights).into_iter().rev());
        let fits = nodes[product].op == Op::Binary(Binary::Mul)
            && values[taken].dtype == DType::F32
            && sizes.all(|(own, size)| {
                size == Extent::Fixed(1) || (axis..axis + places).contains(&own)
            });
        fits.then_some((product, weights))
    }

    /// Follows the sum that starts with a weighted `take`, for as long as it adds others like it.
    fn fuse_blend(&mut self, first: usize) {
        let nodes = &self.graph.nodes;
        let (Op::Take { axis }, Some((product, weights))) =
            (&nodes[first].op, self.weighted(first))
        else {
            return;
        };
        let (mut members, mut sum) = (vec![first, product], nodes[product].outputs[0]);
        let mut inputs: Values = nodes[first].inputs.iter().copied().chain([weights]).collect();
        let next = |sum: usize| {
            let add =
                self.sole_reader(sum).filter(|&at| nodes[at].op == Op::Binary(Binary::Add))?;
            let term = nodes[add].inputs.iter().copied().find(|&value| value != sum)?;
            let product = self.producers[term].filter(|_| self.sole_reader(term).is_some())?;
            let mut takes = nodes[product].inputs.iter().filter_map(|&value| self.producers[value]);
            takes.find_map(|take| {
                let (own, weights) = self.weighted(take)?;
                let is_like =
                    (&nodes[take].op, nodes[take].inputs[0]) == (&nodes[first].op, inputs[0]);
                (is_like && own == product && self.is_alike(term, sum))
                    .then_some(([take, product, add], weights))
            })
        };
        let mut terms = Vec::new();
        while let Some((term @ [take, _, add], weights)) = next(sum) {
            members.extend(term);
            terms.extend([nodes[take].inputs[1], weights]);
            sum = nodes[add].outputs[0];
        }
        if !terms.is_empty() {
            members.sort_unstable();
            inputs.extend(terms);
            self.emit(&members, Fused::Blend(*axis), inputs, Values::from_slice(&[sum]));
        }
    }

    fn function(&self, index: usize) -> Option<Function> {
        let node = &self.graph.nodes[index];
        Function::of(&node.op, self.graph.values[*node.inputs.last()?].dtype)
            .filter(|_| self.is_free(index))
    }

    /// Grows a chain backward from `root`, over the nodes that nothing outside it reads.
    fn fuse_chain(&mut self, root: usize) {
        let Graph { nodes, values, .. } = self.graph;
        if self.function(root).is_none() {
            return;
        }
        let operands = |members: &[usize]| {
            let mut operands = Values::new();
            for &value in members.iter().flat_map(|&index| &nodes[index].inputs) {
                if !operands.contains(&value)
                    && self.producers[value].is_none_or(|index| !members.contains(&index))
                {
                    operands.push(value);
                }
            }
            operands
        };
        let mut members = vec![root];
        loop {
            let inputs = operands(&members);
            let joins = |&value: &usize| {
                let (index, readers, spec) =
                    (self.producers[value]?, &self.readers[value], &values[value]);
                let inside = !readers.is_output
                    && readers.nodes.iter().all(|reader| members.contains(reader));
                let alike = is_held(spec.dtype)
                    && self.graph.extents(value) == self.graph.extents(nodes[root].outputs[0]);
                let room = members.len() + inputs.len() + nodes[index].inputs.len() <= MAX_SLOTS;
                (inside && alike && room && self.function(index).is_some()).then_some(index)
            };
            let Some(index) = inputs.iter().find_map(joins) else { break };
            members.insert(members.partition_point(|&member| member < index), index);
        }
        if members.len() == 1 && bits::is_bitwise(&nodes[root].op) {
            return;
        }
        let inputs = operands(&members);
        let slots: Vec<usize> = inputs
            .iter()
            .copied()
            .chain(members.iter().map(|&index| nodes[index].outputs[0]))
            .collect();
        let link = |&index: &usize| {
            let slot = |position| {
                slots
                    .iter()
                    .position(|slot| Some(slot) == nodes[index].inputs.get(position))
                    .unwrap_or(0) as u8
            };
            Link {
                function: self.function(index).expect("only functions join a chain"),
                slots: [0, 1, 2].map(slot),
            }
        };
        let links = members.iter().map(link).collect();
        self.emit(&members, Fused::Chain(links), inputs, nodes[root].outputs.clone());
    }
}
