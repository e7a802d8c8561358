//! The graph executor: a list of steps over a table of values, each freed at its last use.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;

use crate::sizes::{Binding, Gatherer, Rules};
use crate::{Array, Buffers, Engine, Graph, Node, Op, Result, Spec, Values, ensure, guard};

pub enum Kernel<F> {
    Primitive(Op),
    Fused(F),
}

/// One call of a kernel.
pub struct Step<F> {
    pub kernel: Kernel<F>,
    pub inputs: Values,
    pub outputs: Values,
    /// The name and the label go into errors and profiles.
    pub name: Cow<'static, str>,
    pub label: String,
    /// The nodes that it stands for, in order.
    pub nodes: Values,
}

impl<F> Step<F> {
    /// The step that runs one node as it is.
    pub fn of(index: usize, node: &Node) -> Self {
        Self {
            kernel: Kernel::Primitive(node.op.clone()),
            inputs: node.inputs.clone(),
            outputs: node.outputs.clone(),
            name: node.op.name().into(),
            label: node.label.clone(),
            nodes: Values::from_slice(&[index]),
        }
    }
}

impl Node {
    pub fn flops(&self, values: &[Spec]) -> f64 {
        let inputs: SmallVec<[_; 6]> = self.inputs.iter().map(|&value| &values[value]).collect();
        self.op.flops(&inputs, &values[self.outputs[0]])
    }
}

/// Where a value is while a graph runs.
#[derive(Clone, Copy)]
enum Source {
    Input(usize),
    Constant(usize),
    /// A register that is read again later.
    Shared(usize),
    /// A register at its last use.
    Moved(usize),
}

struct Scheduled<F> {
    step: Step<F>,
    sources: SmallVec<[Source; 4]>,
    /// The register of each result, or `None` if nothing reads it.
    targets: SmallVec<[Option<usize>; 1]>,
    /// Where a binding has the results' specs, and the operation if that varies.
    specs: Range<usize>,
    varying: Option<usize>,
}

/// What a compiled graph is at all sizes.
struct Sequence<E: Engine> {
    /// Where a binding has each input's spec.
    inputs: Vec<usize>,
    stable: Vec<usize>,
    constants: Vec<E::Buffer>,
    steps: Vec<Scheduled<E::Fused>>,
    outputs: Vec<Source>,
    registers: usize,
    rules: Rules,
}

/// A compiled graph at one set of sizes. Any number of threads may run it at once.
pub struct Schedule<E: Engine> {
    sequence: Arc<Sequence<E>>,
    binding: Binding,
    work: f64,
}

/// What a step costs besides its arithmetic, in the same unit.
const STEP_OVERHEAD: f64 = 1000.0;

impl<E: Engine> Schedule<E> {
    pub fn compile(engine: &E, mut graph: Graph<E::Buffer>) -> Result<Self> {
        graph.validate(engine)?;
        let planned = engine.plan(&mut graph)?;

        let mut places = vec![None; graph.values.len()];
        for (position, &value) in graph.inputs.iter().enumerate() {
            places[value] = Some(Source::Input(position));
        }
        for (position, (value, buffer)) in graph.constants.iter().enumerate() {
            places[*value] = Some(Source::Constant(position));
            engine.mark_stable(buffer);
        }
        let position = |&value: &usize| match places[value] {
            Some(Source::Input(position)) => Some(position),
            _ => None,
        };
        let stable = graph.stable.iter().filter_map(position).collect();

        // Going backward, the first read met is the last use, and a definition frees its register.
        let mut registers = Registers { places, free: Vec::new(), count: 0 };
        let outputs = registers.read(&graph.outputs);
        let mut gatherer = Gatherer::new(&graph);
        let mut steps = Vec::with_capacity(planned.len());
        for step in planned.into_iter().rev() {
            let targets = step.outputs.iter().map(|&value| registers.release(value)).collect();
            let sources = registers.read(&step.inputs).into();
            let (specs, varying) =
                (gatherer.place(&step.outputs), graph.nodes[step.nodes[0]].varying);
            steps.push(Scheduled { step, sources, targets, specs, varying });
        }
        steps.reverse();
        let inputs = graph.inputs.iter().map(|&value| gatherer.place(&[value]).start).collect();
        let (rules, binding) = gatherer.finish();
        let constants = graph.constants.into_iter().map(|(_, buffer)| buffer).collect();
        let registers = registers.count;
        let sequence = Sequence { inputs, stable, constants, steps, outputs, registers, rules };
        Ok(Self::new(Arc::new(sequence), binding))
    }

    fn new(sequence: Arc<Sequence<E>>, binding: Binding) -> Self {
        let work =
            sequence.rules.total_flops(&binding) + STEP_OVERHEAD * sequence.steps.len() as f64;
        Self { sequence, binding, work }
    }

    /// The same steps at other sizes. `varying` takes the place of [`Graph::varying`].
    pub fn resized(&self, engine: &E, sizes: &[usize], varying: Vec<Op>) -> Result<Self> {
        let binding = self.sequence.rules.bind(engine, &self.binding, sizes, varying)?;
        Ok(Self::new(self.sequence.clone(), binding))
    }

    pub fn inputs(&self) -> impl ExactSizeIterator<Item = &Spec> {
        self.sequence.inputs.iter().map(|&place| &self.binding.specs[place])
    }

    pub fn varying(&self) -> &[Op] {
        &self.binding.ops
    }

    /// The cost of a run, for [`Engine::is_brief`].
    pub fn work(&self) -> f64 {
        self.work
    }

    /// Each step, with its arithmetic.
    pub fn steps(&self) -> impl Iterator<Item = (&Step<E::Fused>, f64)> {
        let flops = |&node: &usize| self.sequence.rules.node_flops(&self.binding, node);
        self.sequence
            .steps
            .iter()
            .map(move |Scheduled { step, .. }| (step, step.nodes.iter().map(flops).sum()))
    }

    /// Checks the arguments of a run, and sets it up.
    pub fn start<'a>(
        &'a self,
        engine: &'a E,
        inputs: &'a [&'a E::Buffer],
        donated: &'a [usize],
    ) -> Result<Run<'a, E>> {
        let (sequence, binding) = (&*self.sequence, &self.binding);
        let count = sequence.inputs.len();
        ensure!(
            inputs.len() == count,
            Value,
            "expected {count} graph inputs, got {}",
            inputs.len()
        );
        for (position, (&place, input)) in sequence.inputs.iter().zip(inputs).enumerate() {
            let (expected, got): (&Spec, _) = (&binding.specs[place], input.spec());
            ensure!(
                got == expected,
                Value,
                "expected {expected} as graph input {position}, got {got}"
            );
        }
        for position in donated {
            ensure!(*position < count, Value, "cannot donate input {position} of {count}");
        }
        for &position in &sequence.stable {
            engine.mark_stable(inputs[position]);
        }
        let registers = (0..sequence.registers).map(|_| None).collect();
        Ok(Run { sequence, binding, engine, inputs, donated, registers, next: 0 })
    }
}

struct Registers {
    places: Vec<Option<Source>>,
    free: Vec<usize>,
    count: usize,
}

impl Registers {
    fn read(&mut self, values: &[usize]) -> Vec<Source> {
        let mut sources: Vec<_> = values.iter().rev().map(|&value| self.read_one(value)).collect();
        sources.reverse();
        sources
    }

    fn read_one(&mut self, value: usize) -> Source {
        self.places[value].unwrap_or_else(|| {
            let register = self.free.pop().unwrap_or(self.count);
            self.count = self.count.max(register + 1);
            self.places[value] = Some(Source::Shared(register));
            Source::Moved(register)
        })
    }

    fn release(&mut self, value: usize) -> Option<usize> {
        let Some(Source::Shared(register)) = self.places[value] else { return None };
        self.free.push(register);
        Some(register)
    }
}

/// A run in progress. It can pause between steps, so that the caller can look for signals.
pub struct Run<'a, E: Engine> {
    sequence: &'a Sequence<E>,
    binding: &'a Binding,
    engine: &'a E,
    inputs: &'a [&'a E::Buffer],
    donated: &'a [usize],
    registers: Vec<Option<E::Buffer>>,
    next: usize,
}

impl<E: Engine> Run<'_, E> {
    pub fn is_finished(&self) -> bool {
        self.next == self.sequence.steps.len()
    }

    /// Runs steps until none is left, or `deadline` has passed. It runs at least one.
    pub fn advance(&mut self, deadline: Option<Instant>) -> Result<()> {
        let result = guard(|| {
            while !self.is_finished() {
                self.step()?;
                self.next += 1;
                if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                    break;
                }
            }
            Ok(())
        });
        result.map_err(|error| {
            let step = &self.sequence.steps[self.next].step;
            error.within(&step.name, &step.label)
        })
    }

    /// The outputs of a finished run.
    pub fn outputs(mut self) -> impl ExactSizeIterator<Item = E::Buffer> {
        self.sequence.outputs.iter().map(move |&source| self.fetch(source))
    }

    #[inline]
    fn fetch(&mut self, source: Source) -> E::Buffer {
        let value = match source {
            Source::Input(position) => return self.inputs[position].clone(),
            Source::Constant(position) => return self.sequence.constants[position].clone(),
            Source::Shared(register) => self.registers[register].clone(),
            Source::Moved(register) => self.registers[register].take(),
        };
        value.expect("a plan defines each value before its use")
    }

    fn step(&mut self) -> Result<()> {
        let Scheduled { step, sources, targets, specs, varying } = &self.sequence.steps[self.next];
        let (specs, varying) =
            (&self.binding.specs[specs.clone()], varying.map(|index| &self.binding.ops[index]));
        let mut inputs = Buffers::with_capacity(sources.len());
        for &source in sources {
            inputs.push(self.fetch(source));
        }
        let results = match &step.kernel {
            Kernel::Primitive(op) => self.engine.run(varying.unwrap_or(op), inputs, specs)?,
            Kernel::Fused(kernel) => {
                self.engine.run_fused(kernel, varying, inputs, specs, &self.given_up(sources))?
            }
        };
        for (target, result) in targets.iter().zip(results) {
            if let Some(register) = target {
                self.registers[*register] = Some(result);
            }
        }
        Ok(())
    }

    /// Only the last step may overwrite inputs: after it the run can no longer fail.
    fn given_up(&self, sources: &[Source]) -> Vec<bool> {
        if self.donated.is_empty() || self.next + 1 < self.sequence.steps.len() {
            return Vec::new();
        }
        let mut free = vec![false; self.inputs.len()];
        for &position in self.donated {
            free[position] = true;
        }
        for source in &self.sequence.outputs {
            if let Source::Input(position) = source {
                free[*position] = false;
            }
        }
        sources
            .iter()
            .map(|source| matches!(source, Source::Input(position) if free[*position]))
            .collect()
    }
}
