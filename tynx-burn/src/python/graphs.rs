//! Reads a graph from Python, and binds the `tynx.backend.Size`s in it anew.

use std::collections::HashMap;
use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyString, PyTuple};

use super::parse::{collect, fields, for_each, invalid, known_op, size, spec, text};
use crate::{Engine, Extent, Extents, Graph, Node, Op, Schedule, ensure, guard};

type Object<'py> = Bound<'py, PyAny>;

/// A call whose settings hold sizes that are bound.
struct Template {
    name: String,
    settings: Py<PyDict>,
    /// The positions of those sizes.
    reads: Vec<usize>,
}

/// A schedule, with what it takes to give it other sizes.
pub struct Compiled<E: Engine> {
    pub schedule: Schedule<E>,
    sizes: Vec<usize>,
    templates: Arc<[Template]>,
}

/// The position of `object` among `count` bound sizes, if it is one.
fn position(object: &Object<'_>, count: usize) -> PyResult<Option<usize>> {
    if count == 0 || object.is_exact_instance_of::<PyInt>() || !object.is_instance_of::<PyInt>() {
        return Ok(None);
    }
    match object.getattr_opt(intern!(object.py(), "position"))?.as_ref().map(size).transpose()? {
        Some(position) if position >= count => Err(invalid("one of the graph's sizes", object)),
        found => Ok(found),
    }
}

/// A setting with `bind(position)` in the place of each bound size.
fn substituted<'py>(
    setting: Object<'py>,
    count: usize,
    bind: &mut impl FnMut(usize) -> i128,
) -> PyResult<Object<'py>> {
    let py = setting.py();
    if let Ok(tuple) = setting.cast::<PyTuple>() {
        let items = tuple.iter().map(|item| substituted(item, count, bind));
        return Ok(PyTuple::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any());
    }
    Ok(match position(&setting, count)? {
        Some(position) => bind(position).into_pyobject(py)?.into_any(),
        None => setting,
    })
}

impl Template {
    fn find(name: &str, settings: &Object<'_>, count: usize) -> PyResult<Option<Self>> {
        if count == 0 {
            return Ok(None);
        }
        let (copy, mut reads) = (PyDict::new(settings.py()), Vec::new());
        copy.update(settings.cast()?)?;
        for setting in copy.values() {
            substituted(setting, count, &mut |position| {
                reads.push(position);
                0
            })?;
        }
        let found = Self { name: name.to_owned(), settings: copy.unbind(), reads };
        Ok((!found.reads.is_empty()).then_some(found))
    }

    fn op<E: Engine>(&self, py: Python<'_>, sizes: &[usize]) -> PyResult<Option<Op>> {
        let (settings, mut bind) = (PyDict::new(py), |at: usize| sizes[at] as isize as i128);
        for (key, setting) in self.settings.bind(py) {
            settings.set_item(key, substituted(setting, sizes.len(), &mut bind)?)?;
        }
        Ok(known_op::<E>(&self.name, &settings).ok())
    }
}

/// Only a setting can be negative. As a shape it is then too large to pass any check.
fn bound_sizes(sizes: &Object<'_>) -> PyResult<Vec<usize>> {
    collect(sizes, |size| Ok(size.extract::<isize>()? as usize))
}

fn extents(spec: &Object<'_>, count: usize) -> PyResult<Extents> {
    collect(&spec.get_item(0)?, |axis| match position(axis, count)? {
        Some(position) => Ok(Extent::Bound(position)),
        None => size(axis).map(Extent::Fixed),
    })
}

/// Reads nodes, and each distinct call once.
#[derive(Default)]
struct Calls<'py> {
    /// By the primitive and the address of the settings, which `calls` keeps alive.
    known: HashMap<(String, usize), usize>,
    calls: Vec<(Op, Option<usize>, Object<'py>)>,
    templates: Vec<Template>,
    varying: Vec<Op>,
}

impl<'py> Calls<'py> {
    fn node<E: Engine>(&mut self, object: &Object<'py>, count: usize) -> PyResult<Node> {
        let node = fields(object, 5, "a Node")?;
        let (name, settings, label) = (node.get_item(0)?, node.get_item(3)?, node.get_item(4)?);
        let (name, label) = (text(&name)?, label.cast::<PyString>()?.to_string_lossy());
        let key = (name.to_owned(), settings.as_ptr().addr());
        let call = *self.known.entry(key).or_insert(self.calls.len());
        if call == self.calls.len() {
            let op = known_op::<E>(name, &settings).map_err(|error| error.within(name, &label))?;
            let varying = Template::find(name, &settings, count)?.map(|template| {
                self.templates.push(template);
                self.varying.push(op.clone());
                self.varying.len() - 1
            });
            self.calls.push((op, varying, settings));
        }
        Ok(Node {
            op: self.calls[call].0.clone(),
            inputs: collect(&node.get_item(1)?, size)?,
            outputs: collect(&node.get_item(2)?, size)?,
            label: label.into_owned(),
            call,
            varying: self.calls[call].1,
        })
    }
}

impl<E: Engine> Compiled<E> {
    pub fn new(
        engine: &E,
        graph: &Object<'_>,
        buffer: impl Fn(&Object<'_>) -> PyResult<E::Buffer>,
    ) -> PyResult<Self> {
        let sizes = graph.getattr_opt("sizes")?.as_ref().map(bound_sizes).transpose()?;
        let (sizes, values) = (sizes.unwrap_or_default(), graph.getattr("values")?);
        let (mut calls, mut nodes) = (Calls::default(), Vec::new());
        for_each(&graph.getattr("nodes")?, |node| {
            calls.node::<E>(&node, sizes.len()).map(|node| nodes.push(node))
        })?;
        let constant =
            |item: &Object<'_>| Ok((size(&item.get_item(0)?)?, buffer(&item.get_item(1)?)?));
        let parsed = Graph {
            values: collect(&values, spec)?,
            varying_extents: match sizes.len() {
                0 => Vec::new(),
                count => collect(&values, |spec| extents(spec, count))?,
            },
            inputs: collect(&graph.getattr("inputs")?, size)?,
            nodes,
            outputs: collect(&graph.getattr("outputs")?, size)?,
            constants: collect(&graph.getattr("constants")?.call_method0("items")?, constant)?,
            stable: collect(&graph.getattr("stable")?, size)?,
            varying: calls.varying,
        };
        let schedule = graph.py().detach(|| guard(|| Schedule::compile(engine, parsed)))?;
        Ok(Self { schedule, sizes, templates: calls.templates.into() })
    }

    /// The same graph at other sizes, or `None` if a node does not pass its rule there.
    pub fn resized(&self, engine: &E, sizes: &Object<'_>) -> PyResult<Option<Self>> {
        let (py, sizes) = (sizes.py(), bound_sizes(sizes)?);
        guard(|| {
            let (expected, got) = (self.sizes.len(), sizes.len());
            ensure!(expected == got, Value, "resized: expected {expected} sizes, got {got}");
            Ok(())
        })?;
        let mut ops = Vec::with_capacity(self.templates.len());
        for (template, op) in self.templates.iter().zip(self.schedule.varying()) {
            let is_same = template.reads.iter().all(|&at| sizes[at] == self.sizes[at]);
            let op = if is_same { Some(op.clone()) } else { template.op::<E>(py, &sizes)? };
            let Some(op) = op else { return Ok(None) };
            ops.push(op);
        }
        let schedule = guard(|| self.schedule.resized(engine, &sizes, ops)).ok();
        Ok(schedule.map(|schedule| Self { schedule, sizes, templates: self.templates.clone() }))
    }
}
