//! The backend contract's methods, written once for every [`Engine`].
//!
//! `#[pyclass]` cannot be generic, so [`python_classes!`](crate::python_classes) declares a wheel's
//! classes, and each of their methods calls a function here.

mod classes;
mod graphs;
pub mod host;
pub mod parse;

use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use smallvec::SmallVec;

use crate::engine::check_spec;
use crate::{
    Array, Buffers, DType, Engine, Error, ErrorKind, Result, Schedule, Spec, check_op, guard,
};

pub use graphs::Compiled;

type Object<'py> = Bound<'py, PyAny>;
type Buffer<H> = <<H as Handle>::Engine as Engine>::Buffer;

/// How long a replay runs between looks for signals.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// A smaller array is copied sooner than its memory is borrowed or given away.
const SHARED_BYTES: usize = 16 << 10;

/// A wheel's Python class for buffers.
pub trait Handle {
    type Engine: Engine;

    fn wrap<'py>(
        py: Python<'py>,
        engine: &Arc<Self::Engine>,
        buffer: Buffer<Self>,
    ) -> PyResult<Object<'py>>;

    /// The buffer in `object`, if it is one of `engine`'s.
    fn peek<'a>(engine: &Arc<Self::Engine>, object: &'a Object<'_>) -> Option<&'a Buffer<Self>>;
}

#[inline]
fn unwrap<'a, H: Handle>(
    engine: &Arc<H::Engine>,
    object: &'a Object<'_>,
) -> PyResult<&'a Buffer<H>> {
    H::peek(engine, object).ok_or_else(|| {
        let message =
            format!("expected a buffer of this backend and device, got {}", object.get_type());
        Error::new(ErrorKind::Type, message).into()
    })
}

/// Runs `work` with panics caught and, unless it is brief, with the GIL released.
#[inline]
fn call<E: Engine, T: Send>(
    py: Python<'_>,
    engine: &E,
    cost: f64,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    if engine.is_brief(cost) { guard(work) } else { py.detach(|| guard(work)) }
}

pub fn dtypes<E: Engine>(engine: &E) -> Vec<&'static str> {
    DType::ALL.iter().filter(|&&dtype| engine.supports(dtype)).map(|dtype| dtype.name()).collect()
}

pub fn from_numpy<'py, H: Handle>(
    engine: &Arc<H::Engine>,
    array: &Object<'py>,
) -> PyResult<Object<'py>> {
    H::wrap(
        array.py(),
        engine,
        host::read(array, |spec, bytes| upload(&**engine, array, spec, bytes, false))?,
    )
}

/// A buffer that `borrows` must not outlast the call, since its array may be written afterwards.
fn upload<E: Engine>(
    engine: &E,
    array: &Object<'_>,
    spec: &Spec,
    bytes: &[u8],
    borrows: bool,
) -> Result<E::Buffer> {
    check_spec(engine, spec)?;
    if borrows && bytes.len() >= SHARED_BYTES {
        // SAFETY: an array keeps its memory for as long as another reference to it lives.
        let lent = unsafe { engine.borrow(spec, bytes, Box::new(array.clone().unbind())) };
        if let Some(buffer) = lent {
            return Ok(buffer);
        }
    }
    call(array.py(), engine, bytes.len() as f64, || engine.upload(spec, bytes))
}

fn download<'py, E: Engine>(
    py: Python<'py>,
    engine: &E,
    buffer: &E::Buffer,
) -> PyResult<Object<'py>> {
    host::create(py, buffer.spec(), |bytes| {
        call(py, engine, bytes.len() as f64, || engine.download(buffer, bytes))
    })
}

pub fn to_numpy<'py, H: Handle>(
    engine: &Arc<H::Engine>,
    buffer: &Object<'py>,
) -> PyResult<Object<'py>> {
    let (py, buffer) = (buffer.py(), unwrap::<H>(engine, buffer)?);
    match guard(|| Ok(H::Engine::host_bytes(buffer)))? {
        // The array gets a handle of its own, so that kernels see the memory as shared.
        Some(_) => host::array(py, buffer.spec(), Some(H::wrap(py, engine, buffer.clone())?)),
        None => download(py, &**engine, buffer),
    }
}

pub fn accepts<E: Engine>(
    engine: &E,
    primitive: &str,
    inputs: &Object<'_>,
    settings: &Object<'_>,
) -> PyResult<bool> {
    let Ok(Some(op)) = parse::op::<E>(primitive, settings) else { return Ok(false) };
    let specs: SmallVec<[Spec; 6]> = parse::collect(inputs, parse::spec)?;
    let specs: SmallVec<[&Spec; 6]> = specs.iter().collect();
    let checked = guard(|| {
        specs.iter().try_for_each(|spec| check_spec(engine, spec))?;
        check_op(engine, &op, &specs)
    });
    Ok(checked.is_ok())
}

pub fn run<'py, H: Handle>(
    engine: &Arc<H::Engine>,
    primitive: &str,
    inputs: &Object<'py>,
    settings: &Object<'py>,
) -> PyResult<Object<'py>> {
    let (py, device) = (inputs.py(), &**engine);
    let mut operands = Buffers::new();
    parse::for_each(inputs, |input| {
        unwrap::<H>(engine, &input).map(|buffer| operands.push(buffer.clone()))
    })?;
    let results = guard(|| {
        let op = parse::known_op::<H::Engine>(primitive, settings)?;
        let mut specs = SmallVec::<[&Spec; 6]>::new();
        operands.iter().for_each(|operand| specs.push(operand.spec()));
        let outputs = check_op(device, &op, &specs)?;
        let cost = op.flops(&specs, &outputs[0]).max(outputs[0].bytes() as f64);
        drop(specs);
        match device.is_brief(cost) {
            true => device.run(&op, operands, &outputs),
            false => py.detach(|| device.run(&op, operands, &outputs)),
        }
    });
    let mut results = results.map_err(|error| error.within(primitive, ""))?;
    if results.len() == 1 {
        return H::wrap(py, engine, results.swap_remove(0));
    }
    let results = results.into_iter().map(|buffer| H::wrap(py, engine, buffer));
    Ok(PyTuple::new(py, results.collect::<PyResult<Vec<_>>>()?)?.into_any())
}

pub fn synchronize<E: Engine>(py: Python<'_>, engine: &E) -> PyResult<()> {
    Ok(call(py, engine, 0.0, || engine.synchronize())?)
}

pub fn compile<H: Handle>(
    engine: &Arc<H::Engine>,
    graph: &Object<'_>,
) -> PyResult<Compiled<H::Engine>> {
    Compiled::new(&**engine, graph, |buffer| unwrap::<H>(engine, buffer).cloned())
}

/// Lends the buffers in the sequence `inputs` to `work`.
fn with_buffers<H: Handle, T>(
    engine: &Arc<H::Engine>,
    inputs: &Object<'_>,
    work: impl FnOnce(&[&Buffer<H>]) -> PyResult<T>,
) -> PyResult<T> {
    // Owning the objects keeps the buffers alive if another thread changes the sequence.
    let objects: SmallVec<[Object<'_>; 16]> = parse::collect(inputs, |input| Ok(input.clone()))?;
    let mut buffers = SmallVec::<[_; 16]>::with_capacity(objects.len());
    for object in &objects {
        buffers.push(unwrap::<H>(engine, object)?);
    }
    work(&buffers)
}

pub fn replay<'py, H: Handle>(
    engine: &Arc<H::Engine>,
    schedule: &Schedule<H::Engine>,
    inputs: &Object<'py>,
    donated: &Object<'py>,
) -> PyResult<Bound<'py, PyList>> {
    let py = inputs.py();
    let donated: Vec<usize> = parse::collect(donated, parse::size)?;
    with_buffers::<H, _>(engine, inputs, |inputs| {
        run_to_end(py, &**engine, schedule, inputs, &donated, |buffer| H::wrap(py, engine, buffer))
    })
}

/// The buffers in the sequence `inputs`.
pub fn buffers<H: Handle>(
    engine: &Arc<H::Engine>,
    inputs: &Object<'_>,
) -> PyResult<Vec<Buffer<H>>> {
    parse::collect(inputs, |input| unwrap::<H>(engine, input).cloned())
}

/// Runs a graph from arrays to arrays. `rest` are the inputs that follow `arrays`.
pub fn replay_arrays<'py, E: Engine>(
    engine: &E,
    schedule: &Schedule<E>,
    arrays: &Object<'py>,
    rest: &[E::Buffer],
) -> PyResult<Bound<'py, PyList>> {
    let mut uploaded = Buffers::new();
    parse::for_each(arrays, |array| {
        let buffer = host::read(&array, |spec, bytes| upload(engine, &array, spec, bytes, true));
        buffer.map(|buffer| uploaded.push(buffer))
    })?;
    run_to_arrays(arrays.py(), engine, schedule, &uploaded, rest)
}

/// [`replay_arrays`], or `None` unless `arrays` is a list of just such arrays as the graph takes.
pub fn attempt_arrays<'py, E: Engine>(
    engine: &E,
    schedule: &Schedule<E>,
    arrays: &Object<'py>,
    rest: &[E::Buffer],
) -> PyResult<Option<Bound<'py, PyList>>> {
    let (specs, mut uploaded) = (schedule.inputs(), Buffers::new());
    let arrays = arrays.cast::<PyList>()?;
    if arrays.len() + rest.len() != specs.len() {
        return Ok(None);
    }
    for (array, spec) in arrays.iter().zip(specs) {
        match host::read_if(&array, spec, |bytes| upload(engine, &array, spec, bytes, true))? {
            Some(buffer) => uploaded.push(buffer),
            None => return Ok(None),
        }
    }
    run_to_arrays(arrays.py(), engine, schedule, &uploaded, rest).map(Some)
}

#[inline]
fn run_to_arrays<'py, E: Engine>(
    py: Python<'py>,
    engine: &E,
    schedule: &Schedule<E>,
    uploaded: &[E::Buffer],
    rest: &[E::Buffer],
) -> PyResult<Bound<'py, PyList>> {
    let inputs: SmallVec<[&E::Buffer; 16]> = uploaded.iter().chain(rest).collect();
    run_to_end(py, engine, schedule, &inputs, &[], |mut buffer| {
        let (spec, is_large) = (buffer.spec().clone(), buffer.spec().bytes() >= SHARED_BYTES);
        if is_large && E::own_bytes(&mut buffer).is_none() {
            buffer = call(py, engine, spec.bytes() as f64, || E::unshared(buffer))?;
        }
        match is_large.then(|| E::own_bytes(&mut buffer)).flatten().map(std::ptr::from_mut) {
            // SAFETY: the buffer keeps these bytes where they are, and nothing else can reach it.
            Some(bytes) => unsafe { host::adopt(py, &spec, bytes, Box::new(buffer)) },
            None => download(py, engine, &buffer),
        }
    })
}

#[inline]
fn run_to_end<'py, E: Engine>(
    py: Python<'py>,
    engine: &E,
    schedule: &Schedule<E>,
    inputs: &[&E::Buffer],
    donated: &[usize],
    export: impl Fn(E::Buffer) -> PyResult<Object<'py>>,
) -> PyResult<Bound<'py, PyList>> {
    let mut run = schedule.start(engine, inputs, donated)?;
    if engine.is_brief(schedule.work()) {
        run.advance(None)?;
    }
    while !run.is_finished() {
        // A run that is far shorter than the interval need not read the clock at each step.
        let is_long = !engine.is_brief(schedule.work() / 100.0);
        py.detach(|| run.advance(is_long.then(|| Instant::now() + SIGNAL_INTERVAL)))?;
        if !run.is_finished() {
            py.check_signals()?;
        }
    }
    let outputs = PyList::empty(py);
    run.outputs().try_for_each(|buffer| outputs.append(export(buffer)?))?;
    Ok(outputs)
}

/// A step's name, label, seconds and arithmetic: `tynx.backend.StepTiming`.
pub type StepTiming = (String, String, f64, f64);

pub fn profile<H: Handle>(
    engine: &Arc<H::Engine>,
    schedule: &Schedule<H::Engine>,
    inputs: &Object<'_>,
) -> PyResult<Vec<StepTiming>> {
    let py = inputs.py();
    with_buffers::<H, _>(engine, inputs, |inputs| {
        let mut run = schedule.start(engine, inputs, &[])?;
        synchronize(py, &**engine)?;
        let mut timings = Vec::new();
        for (step, flops) in schedule.steps() {
            let elapsed = call(py, &**engine, flops, || {
                let start = Instant::now();
                run.advance(Some(start))?;
                engine.synchronize()?;
                Ok(start.elapsed())
            })?;
            timings.push((step.name.to_string(), step.label.clone(), elapsed.as_secs_f64(), flops));
            py.check_signals()?;
        }
        Ok(timings)
    })
}
