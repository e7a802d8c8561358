//! The specs of a compiled graph, and how they follow from sizes that are bound when it runs.
//!
//! The layers of a model repeat a few shapes and calls. Each is kept once, so binding new sizes
//! costs in proportion to how many differ, not to the length of the graph.

use std::collections::HashMap;
use std::ops::Range;

use smallvec::SmallVec;

use crate::engine::{check_op, check_spec};
use crate::{DType, Engine, Graph, Op, Result, Spec, ensure};

/// The size of an axis, in terms that hold at every binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Extent {
    Fixed(usize),
    /// The size at this position among those that are bound.
    Bound(usize),
}

pub type Extents = SmallVec<[Extent; 6]>;

/// The nodes that make one call on operands of the same extents.
struct Check {
    op: Op,
    varying: Option<usize>,
    /// Places in [`Binding::specs`].
    inputs: SmallVec<[usize; 4]>,
    outputs: Range<usize>,
    /// Whether no binding changes it.
    is_fixed: bool,
    nodes: usize,
}

/// What every binding of one graph shares.
#[derive(Default)]
pub(crate) struct Rules {
    forms: Vec<(Extents, DType)>,
    checks: Vec<Check>,
    /// The check of each node.
    node_checks: Vec<usize>,
}

/// A graph's specs and varying operations at one set of sizes. Every node has passed its rule.
#[derive(Default)]
pub(crate) struct Binding {
    pub specs: Vec<Spec>,
    pub ops: Vec<Op>,
    /// The arithmetic of one node of each check.
    flops: Vec<f64>,
}

/// Gathers the rules of a valid graph, and the binding that it came with.
pub(crate) struct Gatherer<'a, T> {
    graph: &'a Graph<T>,
    rules: Rules,
    binding: Binding,
    /// A number for each value, equal among those of the same extents and dtype.
    classes: Vec<usize>,
    places: HashMap<SmallVec<[usize; 4]>, usize>,
}

impl<'a, T> Gatherer<'a, T> {
    pub fn new(graph: &'a Graph<T>) -> Self {
        let mut known = HashMap::new();
        let class = |value: usize| {
            let count = known.len();
            *known.entry((graph.extents(value), graph.values[value].dtype)).or_insert(count)
        };
        let classes = (0..graph.values.len()).map(class).collect();
        let binding = Binding { ops: graph.varying.clone(), ..Binding::default() };
        Self { graph, rules: Rules::default(), binding, classes, places: HashMap::new() }
    }

    /// Where the specs of these values stand, side by side, in any binding.
    pub fn place(&mut self, values: &[usize]) -> Range<usize> {
        let key = values.iter().map(|&value| self.classes[value]).collect();
        let start = *self.places.entry(key).or_insert_with(|| {
            for &value in values {
                let spec = &self.graph.values[value];
                self.rules.forms.push((self.graph.extents(value), spec.dtype));
                self.binding.specs.push(spec.clone());
            }
            self.rules.forms.len() - values.len()
        });
        start..start + values.len()
    }

    pub fn finish(mut self) -> (Rules, Binding) {
        let (graph, mut known) = (self.graph, HashMap::new());
        for node in &graph.nodes {
            let inputs: SmallVec<_> = node.inputs.iter().map(|&x| self.place(&[x]).start).collect();
            let outputs = self.place(&node.outputs);
            let Rules { forms, checks, node_checks } = &mut self.rules;
            let index =
                *known.entry((node.call, inputs.clone(), outputs.start)).or_insert_with(|| {
                    let is_fixed = |place: usize| {
                        forms[place].0.iter().all(|extent| matches!(extent, Extent::Fixed(_)))
                    };
                    let is_fixed = node.varying.is_none()
                        && inputs.iter().copied().chain(outputs.clone()).all(is_fixed);
                    let (op, varying) = (node.op.clone(), node.varying);
                    checks.push(Check { op, varying, inputs, outputs, is_fixed, nodes: 0 });
                    self.binding.flops.push(node.flops(&graph.values));
                    checks.len() - 1
                });
            checks[index].nodes += 1;
            node_checks.push(index);
        }
        (self.rules, self.binding)
    }
}

impl Rules {
    /// Checks every node again, at these sizes and with these varying operations.
    pub fn bind<E: Engine>(
        &self,
        engine: &E,
        earlier: &Binding,
        sizes: &[usize],
        ops: Vec<Op>,
    ) -> Result<Binding> {
        let size = |extent: &Extent| match *extent {
            Extent::Fixed(size) => size,
            Extent::Bound(position) => sizes[position],
        };
        let spec = |(extents, dtype): &(Extents, DType)| Spec {
            shape: extents.iter().map(size).collect(),
            dtype: *dtype,
        };
        let specs: Vec<Spec> = self.forms.iter().map(spec).collect();
        specs.iter().try_for_each(|spec| check_spec(engine, spec))?;
        let mut flops = earlier.flops.clone();
        for (check, flops) in self.checks.iter().zip(&mut flops).filter(|(c, _)| !c.is_fixed) {
            let op = check.varying.map_or(&check.op, |index| &ops[index]);
            let inputs: SmallVec<[_; 6]> = check.inputs.iter().map(|&at| &specs[at]).collect();
            let (results, declared) =
                (check_op(engine, op, &inputs)?, &specs[check.outputs.clone()]);
            ensure!(results[..] == *declared, Value, "{} does not give {}", op.name(), declared[0]);
            *flops = op.flops(&inputs, &results[0]);
        }
        Ok(Binding { specs, ops, flops })
    }

    pub fn node_flops(&self, binding: &Binding, node: usize) -> f64 {
        binding.flops[self.node_checks[node]]
    }

    pub fn total_flops(&self, binding: &Binding) -> f64 {
        self.checks.iter().zip(&binding.flops).map(|(c, flops)| c.nodes as f64 * flops).sum()
    }
}
