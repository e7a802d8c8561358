//! Finding adapters, best first, and opening one through Burn.

use std::pin::pin;
use std::sync::OnceLock;
use std::task::{Context, Poll, Waker};

use burn_wgpu::graphics::AutoGraphicsApi;
use burn_wgpu::wgpu::{self, Adapter, Backends, DeviceType};
use burn_wgpu::{RuntimeOptions, WgpuBackend, WgpuDevice, WgpuSetup};
use cubecl::wgpu::WgpuDeviceKind;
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
    RuntimeOptions::try_default()
        .and_then(|options| burn_wgpu::try_init_setup::<AutoGraphicsApi>(&device, options))
        .map_err(|error| {
            Error::new(ErrorKind::Runtime, format!("{} would not open: {error}", info.name))
        })
}
