//! WGSL into pipelines.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use tynx_burn::{Result, bail, guard};
use wgpu::BufferBindingType;

use crate::driver::Driver;
use crate::waiting::ready;

/// A kernel's WGSL, and for each storage binding whether it is written. Binding 0 is a uniform
/// buffer of parameters, and these follow it.
pub type Source = (String, Vec<bool>);

#[derive(Clone)]
pub struct Kernel {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    pub writes: Vec<bool>,
}

fn compile(device: &wgpu::Device, (wgsl, writes): &Source) -> Result<Kernel> {
    use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
    let scopes = [Validation, Internal, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let source = wgpu::ShaderSource::Wgsl(wgsl.as_str().into());
    // SAFETY: the source comes from this wheel's generator, which checks the range of every address
    // against its buffer, checks indices and divisors in the kernel, and writes no endless loop.
    let module = unsafe {
        device.create_shader_module_trusted(
            wgpu::ShaderModuleDescriptor { label: None, source },
            wgpu::ShaderRuntimeChecks::unchecked(),
        )
    };
    let storage = writes.iter().map(|written| BufferBindingType::Storage { read_only: !written });
    let entries: Vec<_> = (0..)
        .zip([BufferBindingType::Uniform].into_iter().chain(storage))
        .map(|(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        })
        .collect();
    let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    });
    let layouts = wgpu::PipelineLayoutDescriptor {
        bind_group_layouts: &[Some(&layout)],
        ..Default::default()
    };
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: Some(&device.create_pipeline_layout(&layouts)),
        module: &module,
        entry_point: Some("main"),
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    });
    let errors: Vec<_> = scopes.into_iter().rev().filter_map(|scope| ready(scope.pop())).collect();
    if let Some(error) = errors.last() {
        bail!(Runtime, "the driver refused a kernel: {error}");
    }
    Ok(Kernel { pipeline, layout, writes: writes.clone() })
}

/// Compiles on every core: a driver takes tens of milliseconds over each kernel.
pub fn compile_all(driver: &Driver, sources: &[Source]) -> Result<Vec<Kernel>> {
    driver.check()?;
    let next = AtomicUsize::new(0);
    let work = || {
        let claim = || {
            let position = next.fetch_add(1, Ordering::Relaxed);
            let source = sources.get(position)?;
            Some((position, guard(|| compile(&driver.device, source))))
        };
        std::iter::from_fn(claim).collect::<Vec<_>>()
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(sources.len());
    let mut results = thread::scope(|scope| {
        // The shader compilers recurse deeply. A thread that cannot start leaves its share to the rest.
        let spawn = |_| thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (1..threads).filter_map(spawn).collect();
        let mut results = work();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_by_key(|(position, _)| *position);
    results.into_iter().map(|(_, kernel)| kernel).collect()
}
