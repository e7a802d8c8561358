//! tynx-burn's shape rules, for a backend whose kernels are planned in Python.

use pyo3::prelude::*;
use tynx_burn::python::parse;
use tynx_burn::{Array, Buffers, DType, Engine, Op, Result, Spec, Specs};

/// The parser asks an engine for its own primitives. This one has none, and never exists.
#[derive(Clone)]
enum NoEngine {}

impl Array for NoEngine {
    fn spec(&self) -> &Spec {
        match *self {}
    }
}

impl Engine for NoEngine {
    type Buffer = Self;
    type Fused = ();

    fn supports(&self, _: DType) -> bool {
        match *self {}
    }

    fn max_buffer_bytes(&self) -> usize {
        match *self {}
    }

    fn upload(&self, _: &Spec, _: &[u8]) -> Result<Self> {
        match *self {}
    }

    fn download(&self, _: &Self, _: &mut [u8]) -> Result<()> {
        match *self {}
    }

    fn run(&self, _: &Op, _: Buffers<Self>, _: &[Spec]) -> Result<Buffers<Self>> {
        match *self {}
    }
}

/// Checks a primitive's operands and settings, and returns what its results are.
pub fn results(primitive: &str, inputs: &[Spec], settings: &Bound<'_, PyAny>) -> Result<Specs> {
    inputs.iter().try_for_each(|spec| spec.check(isize::MAX as usize))?;
    let op = parse::known_op::<NoEngine>(primitive, settings)?;
    let outputs = op.infer(&inputs.iter().collect::<Vec<_>>())?;
    outputs.iter().try_for_each(|spec| spec.check(isize::MAX as usize))?;
    Ok(outputs)
}
