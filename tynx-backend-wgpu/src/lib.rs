//! The runtime of tynx's GPU backend: adapters, memory, pipelines and submission.
//!
//! The wheel's Python package generates the kernels and plans the programs that run here.

mod adapter;
mod exit;
mod gpu;
mod kernel;
mod pool;
mod program;
mod transfer;

use burn_wgpu::wgpu;
use pyo3::prelude::*;
use tynx_burn::python::{host, parse};
use tynx_burn::{Result, Spec, ensure, guard};

use gpu::{Gpu, lock};
use program::Fault;

/// Runs `work` without the GIL, and with panics turned into errors.
fn call<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let call = exit::Call::start(py);
    py.detach(|| {
        let _call = call;
        guard(work)
    })
}

/// Each adapter's name, kind, graphics API and driver.
#[pyfunction]
fn adapters(py: Python<'_>) -> PyResult<Vec<(String, &'static str, String, String)>> {
    let describe = |adapter: &wgpu::Adapter| {
        let info = adapter.get_info();
        let driver = format!("{} {}", info.driver, info.driver_info);
        (info.name, adapter::kind(info.device_type).1, format!("{:?}", info.backend), driver)
    };
    Ok(call(py, || Ok(adapter::adapters().iter().map(describe).collect()))?)
}

/// Checks a primitive's operands and settings, and returns the shape and dtype of each result.
#[pyfunction]
fn infer(
    primitive: &str,
    inputs: &Bound<'_, PyAny>,
    settings: &Bound<'_, PyAny>,
) -> PyResult<Vec<(Vec<usize>, &'static str)>> {
    let inputs: Vec<Spec> = parse::collect(inputs, parse::spec)?;
    let outputs = guard(|| {
        inputs.iter().try_for_each(|spec| spec.check(isize::MAX as usize))?;
        let outputs =
            parse::known_op(primitive, settings)?.infer(&inputs.iter().collect::<Vec<_>>())?;
        outputs.iter().try_for_each(|spec| spec.check(isize::MAX as usize))?;
        Ok(outputs)
    });
    let outputs = outputs.map_err(|error| error.within(primitive, ""))?;
    Ok(outputs.iter().map(|spec| (spec.shape.to_vec(), spec.dtype.name())).collect())
}

/// GPU memory.
#[pyclass(frozen, module = "tynx_backend_wgpu._native")]
struct Storage(pool::Block);

#[pyclass(frozen, module = "tynx_backend_wgpu._native")]
struct Kernel(kernel::Kernel);

#[pyclass(frozen, module = "tynx_backend_wgpu._native")]
struct Program(program::Program);

#[pyclass(frozen, module = "tynx_backend_wgpu._native")]
struct Device {
    gpu: &'static Gpu,
    #[pyo3(get)]
    features: Vec<&'static str>,
    #[pyo3(get)]
    units: Option<u32>,
}

/// A kernel, its slots, its parameters and its grid.
type StepTuple<'py> = (Bound<'py, Kernel>, Vec<Option<usize>>, Vec<u32>, [u32; 3]);

#[pymethods]
impl Device {
    #[new]
    fn new(py: Python<'_>, index: usize, memory_limit: u64) -> PyResult<Self> {
        let device = call(py, || {
            let setup = adapter::open(index)?;
            let (features, units) =
                (adapter::features(&setup.adapter), adapter::units(&setup.adapter));
            Ok(Self { features, units, gpu: Gpu::new(setup, memory_limit)? })
        })?;
        exit::bypass_drivers_after_fork();
        exit::drain_at_exit(py, device.gpu);
        Ok(device)
    }

    /// The most bytes in a buffer, storage bindings in a kernel, and bytes shared by a workgroup.
    #[getter]
    fn limits(&self) -> (u64, u32, u32) {
        let limits = &self.gpu.limits;
        let bindings = limits.max_storage_buffers_per_shader_stage;
        (self.gpu.max_buffer_bytes(), bindings, limits.max_compute_workgroup_storage_size)
    }

    /// The bytes in use, and those taken from the driver.
    fn memory(&self) -> PyResult<(u64, u64)> {
        self.gpu.check()?;
        let pool = lock(&self.gpu.pool);
        Ok((pool.in_use, pool.reserved))
    }

    fn upload(&self, array: &Bound<'_, PyAny>) -> PyResult<Storage> {
        let (py, gpu) = (array.py(), self.gpu);
        host::read(array, |spec, bytes| {
            ensure!(
                spec.dtype.size() >= 4,
                Type,
                "expected elements of whole words, got {}",
                spec.dtype
            );
            call(py, || gpu.stream()?.upload(gpu, bytes)).map(Storage)
        })
    }

    /// Reads an array of `spec`, which starts `offset` elements into the storage.
    fn download<'py>(
        &self,
        storage: &Storage,
        offset: u32,
        spec: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, gpu, block) = (spec.py(), self.gpu, &storage.0);
        let spec = parse::spec(spec)?;
        let start = u64::from(offset) * spec.dtype.size() as u64;
        host::create(py, &spec, |bytes| {
            let inside = bytes.is_empty() || start + bytes.len() as u64 <= block.size;
            ensure!(std::ptr::eq(block.gpu, gpu), Type, "expected a buffer of this device");
            ensure!(
                spec.dtype.size() >= 4 && inside,
                Value,
                "the buffer holds no {spec} at {offset}"
            );
            call(py, || gpu.stream()?.download(gpu, &block.buffer, start, bytes))
        })
    }

    fn compile(&self, py: Python<'_>, sources: Vec<kernel::Source>) -> PyResult<Vec<Kernel>> {
        Ok(call(py, || kernel::compile_all(self.gpu, &sources))?.into_iter().map(Kernel).collect())
    }

    fn program(
        &self,
        py: Python<'_>,
        sizes: Vec<u64>,
        inputs: usize,
        outputs: Vec<usize>,
        steps: Vec<StepTuple<'_>>,
    ) -> PyResult<Program> {
        let step = |(kernel, slots, parameters, grid): StepTuple<'_>| program::Step {
            kernel: kernel.get().0.clone(),
            slots,
            parameters,
            grid,
        };
        let steps = steps.into_iter().map(step).collect();
        Ok(Program(call(py, || program::Program::new(self.gpu, sizes, inputs, outputs, steps))?))
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        Ok(call(py, || self.gpu.stream()?.synchronize(self.gpu))?)
    }
}

#[pymethods]
impl Program {
    /// Queues the program, and with `flush` submits it at once. Returns the outputs and any fault.
    fn run(
        &self,
        py: Python<'_>,
        inputs: Vec<Bound<'_, Storage>>,
        flush: bool,
    ) -> PyResult<(Vec<Storage>, Option<Fault>)> {
        let blocks: Vec<_> = inputs.iter().map(|storage| &storage.get().0).collect();
        let (outputs, fault) = call(py, || self.0.run(&blocks, flush))?;
        Ok((outputs.into_iter().map(Storage).collect(), fault))
    }

    fn profile(
        &self,
        py: Python<'_>,
        inputs: Vec<Bound<'_, Storage>>,
    ) -> PyResult<(Vec<f64>, Option<Fault>)> {
        let blocks: Vec<_> = inputs.iter().map(|storage| &storage.get().0).collect();
        Ok(call(py, || self.0.profile(&blocks))?)
    }
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Device>()?;
    module.add_class::<Kernel>()?;
    module.add_class::<Program>()?;
    module.add_class::<Storage>()?;
    module.add_function(wrap_pyfunction!(adapters, module)?)?;
    module.add_function(wrap_pyfunction!(infer, module)?)
}
