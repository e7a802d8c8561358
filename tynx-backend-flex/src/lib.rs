//! The CPU backend of tynx: tuned float32 kernels for the hot paths, and Burn Flex for breadth.

mod axis;
mod engine;
mod kernels;
mod memory;
mod packed;
mod plan;
mod primitives;
mod simd;
mod storage;
mod tensor;
#[cfg(test)]
mod tests;
mod threads;

use std::collections::HashMap;
use std::sync::Once;

use pyo3::prelude::*;

tynx_burn::python_classes!("tynx_backend_flex._native", engine::Cpu, {
    /// Convolutions gain as much from Winograd's algorithm, which needs float32.
    #[getter]
    fn narrow_products(&self) -> HashMap<&'static str, Vec<&'static str>> {
        simd::has_bfloat_dot().then(|| ("bfloat16", vec!["matmul"])).into_iter().collect()
    }

    #[getter]
    fn takes_unaligned(&self) -> bool {
        true
    }

    fn get_num_threads(&self) -> usize {
        threads::requested()
    }

    fn set_num_threads(&self, count: i64) -> PyResult<()> {
        Ok(threads::set_count(count)?)
    }

    fn set_own_threads(&self, count: usize) -> usize {
        threads::set_own_count(count)
    }
});

/// Reads the environment's settings, and opens the CPU.
#[pyfunction]
fn open() -> PyResult<Backend> {
    static FORK_HANDLERS: Once = Once::new();
    simd::choose()?;
    threads::set_default_count()?;
    FORK_HANDLERS.call_once(|| {
        memory::prepare_for_fork();
        threads::prepare_for_fork();
    });
    Ok(Backend::new(engine::Cpu::new()))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_classes(module)?;
    module.add_function(wrap_pyfunction!(open, module)?)
}
