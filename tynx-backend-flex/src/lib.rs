//! The CPU backend of tynx.

use burn_flex::Flex;
use pyo3::prelude::*;
use tynx_burn::BurnEngine;

tynx_burn::python_classes!("tynx_backend_flex._native", BurnEngine<Flex>);

#[pyfunction]
fn open() -> Backend {
    Backend::new(BurnEngine::new(Default::default(), 1 << 34))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_classes(module)?;
    module.add_function(wrap_pyfunction!(open, module)?)
}
