//! The runtime of tynx's GPU backend: adapters, memory, pipelines and submission.
//!
//! The wheel's Python package generates the kernels and plans the schedules that run here.

mod adapter;
mod audit;
mod dispatch;
mod driver;
mod exit;
mod fork;
mod gpu;
mod kernel;
mod pool;
mod repeats;
mod rules;
mod schedule;
mod stream;
mod timing;
mod transfer;
mod translate;
mod waiting;

use pyo3::prelude::*;
use tynx_burn::python::{host, parse};
use tynx_burn::{Result, Spec, ensure, guard};

use driver::Driver;
use gpu::{Block, Gpu};
use schedule::{Fault, Launch};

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
    let outputs = guard(|| rules::results(primitive, &inputs, settings));
    let outputs = outputs.map_err(|error| error.within(primitive, ""))?;
    Ok(outputs.iter().map(|spec| (spec.shape.to_vec(), spec.dtype.name())).collect())
}

/// A kernel's WGSL in each of some other shading languages.
#[pyfunction]
fn translations(py: Python<'_>, wgsl: &str, languages: Vec<String>) -> PyResult<Vec<String>> {
    Ok(call(py, || translate::translate(wgsl, &languages))?)
}

/// GPU memory.
#[pyclass(frozen, module = "tynx_backend_wgpu._native")]
struct Storage(Block);

#[pyclass(frozen, module = "tynx_backend_wgpu._native")]
struct Kernel(kernel::Kernel);

#[pyclass(frozen, module = "tynx_backend_wgpu._native")]
struct Schedule(schedule::Schedule);

#[pyclass(frozen, module = "tynx_backend_wgpu._native")]
struct Device {
    gpu: &'static Gpu,
    #[pyo3(get)]
    features: Vec<&'static str>,
    #[pyo3(get)]
    units: Option<u32>,
    #[pyo3(get)]
    matrix_side: Option<u32>,
}

/// A kernel, its slots, its parameters, its grid and its estimated seconds.
type LaunchTuple<'py> = (Bound<'py, Kernel>, Vec<Option<usize>>, Vec<u32>, [u32; 3], f32);

#[pymethods]
impl Device {
    /// Opens an adapter `without` some features. An `audited` one checks that its work finishes.
    #[new]
    fn new(
        py: Python<'_>,
        index: usize,
        memory_limit: u64,
        without: Vec<String>,
        lowest_limits: bool,
        audited: bool,
    ) -> PyResult<Self> {
        let device = call(py, || {
            let found = adapter::numbered(index)?;
            let mut features = adapter::features(found);
            features.retain(|name| !without.iter().any(|unwanted| unwanted == name));
            let (device, queue) = adapter::open(found, &features, lowest_limits)?;
            let gpu = Gpu::new(Driver::new(device, queue), memory_limit, audited)?;
            Ok(Self {
                gpu,
                features,
                units: adapter::units(found),
                matrix_side: adapter::matrix_side(found),
            })
        })?;
        fork::bypass_drivers_after_fork();
        exit::drain_at_exit(py, device.gpu);
        Ok(device)
    }

    /// The most bytes in a buffer, storage bindings in a kernel, and bytes shared by a workgroup.
    #[getter]
    fn limits(&self) -> (u64, u32, u32) {
        let limits = &self.gpu.driver.limits;
        let bindings = limits.max_storage_buffers_per_shader_stage;
        (self.gpu.driver.max_buffer_bytes(), bindings, limits.max_compute_workgroup_storage_size)
    }

    /// The bytes in use, and those taken from the driver.
    fn memory(&self) -> PyResult<(u64, u64)> {
        Ok(self.gpu.memory()?)
    }

    /// How many submissions there have been.
    fn submissions(&self, py: Python<'_>) -> PyResult<u64> {
        Ok(call(py, || Ok(self.gpu.work()?.stream.batch() - 1))?)
    }

    /// Loses the work that has not been submitted, as Metal can. Only tests do this.
    fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        Ok(call(py, || self.gpu.work().map(|mut work| work.stream.abandon()))?)
    }

    fn upload(&self, py: Python<'_>, arrays: Vec<Bound<'_, PyAny>>) -> PyResult<Vec<Storage>> {
        let blocks = host::read_all(&arrays, |arrays| {
            for (spec, _) in &arrays {
                ensure!(
                    spec.dtype.size() >= 4,
                    Type,
                    "expected elements of whole words, got {}",
                    spec.dtype
                );
            }
            let bytes: Vec<_> = arrays.into_iter().map(|(_, bytes)| bytes).collect();
            call(py, || self.gpu.upload(&bytes))
        })?;
        Ok(blocks.into_iter().map(Storage).collect())
    }

    /// Reads an array of each spec, which starts that many elements into its storage.
    fn download<'py>(
        &self,
        py: Python<'py>,
        wanted: Vec<(Bound<'py, Storage>, u32, Bound<'py, PyAny>)>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let specs = wanted.iter().map(|(_, _, spec)| parse::spec(spec));
        let specs = specs.collect::<std::result::Result<Vec<_>, _>>()?;
        host::create_all(py, &specs, |arrays| {
            let mut parts = Vec::new();
            for (((storage, offset, _), spec), bytes) in wanted.iter().zip(&specs).zip(arrays) {
                let (block, start) =
                    (&storage.get().0, u64::from(*offset) * spec.dtype.size() as u64);
                let end = if bytes.is_empty() { 0 } else { start + bytes.len() as u64 };
                ensure!(
                    spec.dtype.size() >= 4 && block.holds(self.gpu, end),
                    Value,
                    "expected a buffer of this device that holds {spec} at {offset}"
                );
                parts.push((block, start, bytes));
            }
            call(py, || self.gpu.download(parts))
        })
    }

    fn compile(&self, py: Python<'_>, sources: Vec<kernel::Source>) -> PyResult<Vec<Kernel>> {
        Ok(call(py, || kernel::compile_all(self.gpu.driver, &sources))?
            .into_iter()
            .map(Kernel)
            .collect())
    }

    fn schedule(
        &self,
        py: Python<'_>,
        sizes: Vec<u64>,
        inputs: usize,
        overwritten: Vec<usize>,
        outputs: Vec<usize>,
        launches: Vec<LaunchTuple<'_>>,
    ) -> PyResult<Schedule> {
        let launch = |(kernel, slots, parameters, grid, seconds): LaunchTuple<'_>| Launch {
            kernel: kernel.get().0.clone(),
            slots,
            parameters,
            grid,
            seconds,
        };
        let launches = launches.into_iter().map(launch).collect();
        Ok(Schedule(call(py, || {
            schedule::Schedule::new(self.gpu, sizes, inputs, overwritten, outputs, launches)
        })?))
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        Ok(call(py, || self.gpu.work()?.synchronize())?)
    }
}

#[pymethods]
impl Schedule {
    /// Queues the schedule, and with `flush` submits it at once. Returns the outputs and any fault.
    fn run(
        &self,
        py: Python<'_>,
        inputs: Vec<Bound<'_, Storage>>,
        flush: bool,
        report: Option<&Storage>,
    ) -> PyResult<(Vec<Storage>, Option<Fault>)> {
        let blocks: Vec<_> = inputs.iter().map(|storage| &storage.get().0).collect();
        let (outputs, fault) =
            call(py, || self.0.run(&blocks, flush, report.map(|storage| &storage.0)))?;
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
    module.add_class::<Schedule>()?;
    module.add_class::<Storage>()?;
    module.add_function(wrap_pyfunction!(adapters, module)?)?;
    module.add_function(wrap_pyfunction!(translations, module)?)?;
    module.add_function(wrap_pyfunction!(infer, module)?)
}
