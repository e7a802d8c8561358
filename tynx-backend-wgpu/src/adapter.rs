//! Finding adapters, best first, and opening one through Burn.

use std::pin::pin;
use std::sync::OnceLock;
use std::task::{Context, Poll, Waker};

use burn_wgpu::graphics::AutoGraphicsApi;
use burn_wgpu::wgpu::{self, Adapter, Backends, DeviceType};
use burn_wgpu::{RuntimeOptions, WgpuBackend, WgpuDevice, WgpuSetup};
use cubecl::device_handle::DeviceHandle;
use cubecl::wgpu::WgpuDeviceKind;
use tynx_burn::burn_backend::Device;
use tynx_burn::{Error, ErrorKind, Result, ensure};

/// Waits for one of wgpu's futures. Outside a browser they are ready when they are made.
pub fn ready<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return value;
        }
        std::thread::yield_now();
    }
}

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
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    };
    let mut adapters = ready(wgpu::Instance::new(descriptor).enumerate_adapters(backends));
    crate::exit::bypass_drivers_after_fork();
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

/// Opens one of [`adapters`], with all of its features and limits.
pub fn open(index: usize) -> Result<WgpuSetup> {
    let adapters = adapters();
    ensure!(index < adapters.len(), Runtime, "there is no adapter {index}");
    let info = adapters[index].get_info();
    let alike = |other: &&Adapter| other.get_info().device_type == info.device_type;
    let rank = adapters[..index].iter().filter(alike).count();
    let kind = match info.device_type {
        DeviceType::DiscreteGpu => WgpuDeviceKind::DiscreteGpu(rank),
        DeviceType::IntegratedGpu => WgpuDeviceKind::IntegratedGpu(rank),
        DeviceType::VirtualGpu => WgpuDeviceKind::VirtualGpu(rank),
        DeviceType::Other => WgpuDeviceKind::Other(rank),
        DeviceType::Cpu => WgpuDeviceKind::Cpu,
    };
    let api = match info.backend {
        wgpu::Backend::Vulkan => WgpuBackend::Vulkan,
        wgpu::Backend::Dx12 => WgpuBackend::Dx12,
        // Naming Metal would ask for Burn's own shader compiler, which this wheel leaves out.
        _ => WgpuBackend::Auto,
    };
    let device = WgpuDevice::new(kind).on(api);
    let setup = RuntimeOptions::try_default()
        .and_then(|options| burn_wgpu::try_init_setup::<AutoGraphicsApi>(&device, options));
    // Burn's own queue of kernels is not used, and its thread would wake every 150 µs for good.
    DeviceHandle::<()>::shutdown(device.to_id());
    setup.map_err(|error| {
        Error::new(ErrorKind::Runtime, format!("{} would not open: {error}", info.name))
    })
}

/// The names of the optional shader features that kernels may use.
pub fn features(adapter: &wgpu::Adapter) -> Vec<&'static str> {
    use wgpu::CooperativeScalarType::{F16, F32};
    use wgpu::Features;
    let has = |features| adapter.features().contains(features);
    let info = adapter.get_info();
    // Kernels that use the matrix units are laid out for subgroups of 32.
    let matrices =
        has(Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16 | Features::SUBGROUP)
            && (info.subgroup_min_size, info.subgroup_max_size) == (32, 32)
            && adapter.cooperative_matrix_properties().iter().any(|shape| {
                (shape.m_size, shape.n_size, shape.k_size, shape.ab_type, shape.cr_type)
                    == (16, 16, 16, F16, F32)
            });
    let known = [("float64", has(Features::SHADER_F64)), ("matrix units", matrices)];
    known.into_iter().filter_map(|(name, present)| present.then_some(name)).collect()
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
