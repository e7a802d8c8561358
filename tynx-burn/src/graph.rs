//! A graph as core hands it over, and the checks that make it safe to plan.

use smallvec::SmallVec;

use crate::engine::{check_op, check_spec};
use crate::{Array, Engine, Extent, Extents, Op, Result, Spec, bail, ensure};

/// Indices into [`Graph::values`].
pub type Values = SmallVec<[usize; 4]>;

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub inputs: Values,
    pub outputs: Values,
    pub label: String,
    /// Equal among nodes that are known to have the same `op` at every binding.
    pub call: usize,
    /// Its place in [`Graph::varying`], if its settings hold a bound size.
    pub varying: Option<usize>,
}

/// A pure function, at the sizes that it is compiled with: `tynx.backend.Graph`.
pub struct Graph<T> {
    pub values: Vec<Spec>,
    pub inputs: Vec<usize>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<usize>,
    pub constants: Vec<(usize, T)>,
    /// The inputs that tend to be the same buffer in every run.
    pub stable: Vec<usize>,
    /// The extents of each value, or nothing if no size is bound.
    pub varying_extents: Vec<Extents>,
    pub varying: Vec<Op>,
}

/// Which values have been defined so far.
struct Scope<'a> {
    values: &'a [Spec],
    defined: Vec<bool>,
}

impl<'a> Scope<'a> {
    fn define(&mut self, value: usize) -> Result<&'a Spec> {
        let count = self.values.len();
        ensure!(value < count, Value, "value {value} is not among the graph's {count} values");
        ensure!(!self.defined[value], Value, "value {value} is defined twice");
        self.defined[value] = true;
        Ok(&self.values[value])
    }

    fn define_as(&mut self, value: usize, actual: &Spec) -> Result<()> {
        let declared = self.define(value)?;
        ensure!(
            declared == actual,
            Value,
            "value {value} is declared as {declared}, but is {actual}"
        );
        Ok(())
    }

    fn read(&self, value: usize) -> Result<&'a Spec> {
        match self.defined.get(value) {
            Some(true) => Ok(&self.values[value]),
            _ => bail!(Value, "value {value} is used before it is defined"),
        }
    }

    fn add_node<E: Engine>(&mut self, engine: &E, node: &Node) -> Result<()> {
        let inputs = node.inputs.iter().map(|&value| self.read(value));
        let results = check_op(engine, &node.op, &inputs.collect::<Result<SmallVec<[_; 6]>>>()?)?;
        let (expected, got) = (results.len(), node.outputs.len());
        ensure!(expected == got, Value, "expected {expected} outputs, got {got}");
        node.outputs.iter().zip(&results).try_for_each(|(&value, spec)| self.define_as(value, spec))
    }
}

impl<T> Graph<T> {
    /// A value's shape at any binding.
    pub fn extents(&self, value: usize) -> Extents {
        let fixed = || self.values[value].shape.iter().map(|&size| Extent::Fixed(size)).collect();
        self.varying_extents.get(value).cloned().unwrap_or_else(fixed)
    }
}

impl<T: Array> Graph<T> {
    /// Checks that each value is defined once, before its use, with the spec that it declares.
    pub(crate) fn validate<E: Engine<Buffer = T>>(&self, engine: &E) -> Result<()> {
        let mut scope = Scope { values: &self.values, defined: vec![false; self.values.len()] };
        for &value in &self.inputs {
            check_spec(engine, scope.define(value)?)?;
        }
        for (value, buffer) in &self.constants {
            scope.define_as(*value, buffer.spec())?;
            let is_fixed = self.extents(*value).iter().all(|size| matches!(size, Extent::Fixed(_)));
            ensure!(is_fixed, Value, "value {value} is a constant, so its sizes cannot be bound");
        }
        for &value in &self.stable {
            scope.read(value)?;
        }
        for node in &self.nodes {
            scope
                .add_node(engine, node)
                .map_err(|error| error.within(node.op.name(), &node.label))?;
        }
        self.outputs.iter().try_for_each(|&value| scope.read(value).map(drop))
    }
}
