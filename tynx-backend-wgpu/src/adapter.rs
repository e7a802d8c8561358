//! Finding adapters, best first, and opening one.

use std::sync::OnceLock;

use tynx_burn::{Error, ErrorKind, Result, ensure};
use wgpu::{Adapter, Backends, DeviceType, Features};

use crate::waiting::ready;

/// The name of a kind of adapter, and its place in the order of preference.
pub fn kind(device_type: DeviceType) -> (u8, &'static str) {
    match device_type {
        DeviceType::DiscreteGpu => (0, "discrete"),
        DeviceType::IntegratedGpu => (1, "integrated"),
        DeviceType::VirtualGpu => (2, "virtual"),
        DeviceType::Other => (3, "other"),
        DeviceType::Cpu => (4, "software"),
    }
}

fn adapters_of(backends: Backends) -> Vec<Adapter> {
    let descriptor = wgpu::InstanceDescriptor {
        backends,
        // Debug builds would otherwise load validation layers, and indirect calls are not used.
        flags: wgpu::InstanceFlags::empty(),
        // DirectX 12 takes DXC if that is on the PATH, or as `WGPU_DX12_COMPILER` says, or else FXC.
        backend_options: wgpu::BackendOptions::from_env_or_default(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    };
    let mut adapters = ready(wgpu::Instance::new(descriptor).enumerate_adapters(backends));
    crate::fork::bypass_drivers_after_fork();
    adapters.sort_by_key(|adapter| kind(adapter.get_info().device_type));
    adapters
}

/// The adapters of the first graphics API that has a real GPU, so that no card is listed twice.
///
/// They are never dropped: unloading a driver while the process exits is known to crash.
pub fn adapters() -> &'static [Adapter] {
    static ADAPTERS: OnceLock<Vec<Adapter>> = OnceLock::new();
    ADAPTERS.get_or_init(|| {
        let mut software = Vec::new();
        for api in [Backends::METAL, Backends::VULKAN, Backends::DX12] {
            let found = adapters_of(api);
            if found.iter().any(|adapter| adapter.get_info().device_type != DeviceType::Cpu) {
                return found;
            }
            software.extend(found.into_iter().take(1));
        }
        software
    })
}

/// The optional features that the backend uses, by the names that `tynx info` shows.
const OPTIONAL: [(&str, Features); 4] = [
    ("float16", Features::SHADER_F16),
    ("float64", Features::SHADER_F64),
    ("timestamps", Features::TIMESTAMP_QUERY),
    (
        "matrix units",
        Features::EXPERIMENTAL_COOPERATIVE_MATRIX
            .union(Features::SHADER_F16)
            .union(Features::SUBGROUP)
            .union(Features::SUBGROUP_BARRIER),
    ),
];

/// The names of the optional features that an adapter has.
pub fn features(adapter: &Adapter) -> Vec<&'static str> {
    let usable = |(name, features): &(&str, Features)| {
        adapter.features().contains(*features)
            && (*name != "matrix units" || matrix_side(adapter).is_some())
    };
    OPTIONAL.into_iter().filter(usable).map(|(name, _)| name).collect()
}

/// The side of the largest float16 matrices that subgroups of 32 multiply into float32.
///
/// WGSL has types for 16×16 and 8×8 only.
pub fn matrix_side(adapter: &Adapter) -> Option<u32> {
    use wgpu::CooperativeScalarType::{F16, F32};
    let info = adapter.get_info();
    // wgpu gives a range for Metal as a whole, but Apple's own GPUs all have 32.
    let apple = info.backend == wgpu::Backend::Metal && info.name.starts_with("Apple");
    let fixed = apple || (info.subgroup_min_size, info.subgroup_max_size) == (32, 32);
    let shapes = adapter.cooperative_matrix_properties();
    [16, 8].into_iter().filter(|_| fixed).find(|&side| {
        shapes.iter().any(|shape| {
            (shape.m_size, shape.n_size, shape.k_size, shape.ab_type, shape.cr_type)
                == (side, side, side, F16, F32)
        })
    })
}

pub fn numbered(index: usize) -> Result<&'static Adapter> {
    ensure!(index < adapters().len(), Runtime, "there is no adapter {index}");
    Ok(&adapters()[index])
}

/// Opens a device with some of [`features`], and with the adapter's limits or WebGPU's lowest.
pub fn open(
    adapter: &Adapter,
    features: &[&str],
    lowest_limits: bool,
) -> Result<(wgpu::Device, wgpu::Queue)> {
    let chosen = OPTIONAL.into_iter().filter(|(name, _)| features.contains(name));
    let descriptor = wgpu::DeviceDescriptor {
        required_features: chosen.fold(Features::empty(), |all, (_, more)| all | more),
        required_limits: match lowest_limits {
            true => wgpu::Limits::defaults().or_worse_values_from(&adapter.limits()),
            false => adapter.limits(),
        },
        // The pool keeps freed buffers, so wgpu need not hold large blocks in reserve as well.
        memory_hints: wgpu::MemoryHints::MemoryUsage,
        // SAFETY: the one experimental feature is cooperative matrices, whose loads and stores the
        // generator keeps inside their arrays.
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        ..Default::default()
    };
    ready(adapter.request_device(&descriptor)).map_err(|error| {
        let name = adapter.get_info().name;
        Error::new(ErrorKind::Runtime, format!("{name} would not open: {error}"))
    })
}

/// How many multiprocessors or compute units an adapter has. Only some Vulkan drivers say.
#[cfg(not(target_vendor = "apple"))]
pub fn units(adapter: &Adapter) -> Option<u32> {
    use ash::vk;
    // SAFETY: the handles are only read, and not kept.
    let vulkan = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let has = |extension| vulkan.physical_device_capabilities().supports_extension(extension);
    let mut nvidia = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
    let mut amd = vk::PhysicalDeviceShaderCoreProperties2AMD::default();
    let mut properties = if has(ash::nv::shader_sm_builtins::NAME) {
        vk::PhysicalDeviceProperties2::default().push_next(&mut nvidia)
    } else if has(ash::amd::shader_core_properties2::NAME) {
        vk::PhysicalDeviceProperties2::default().push_next(&mut amd)
    } else {
        return None;
    };
    let instance = vulkan.shared_instance().raw_instance();
    // SAFETY: the device is this instance's, and has the extension whose structure is chained.
    // Both extensions came after Vulkan 1.1, which has this function.
    unsafe {
        instance.get_physical_device_properties2(vulkan.raw_physical_device(), &mut properties)
    };
    Some(nvidia.shader_sm_count + amd.active_compute_unit_count).filter(|&count| count > 0)
}

#[cfg(target_vendor = "apple")]
pub fn units(_adapter: &Adapter) -> Option<u32> {
    None
}
