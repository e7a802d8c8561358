//! Proof that every submission ran to its end.
//!
//! Metal can abandon a command buffer, after a time-out or for lack of memory, and wgpu then reports
//! it as finished (gfx-rs/wgpu#9545). So the GPU counts: a submission's last dispatch adds one, and
//! its last copy carries the sum on to the next. If either is dropped, the count lags for good.

use tynx_burn::Result;
use wgpu::BufferUsages;

use crate::driver::{Driver, STORAGE};

const COUNT: &str = "
    @group(0) @binding(0) var<storage, read> carried: u32;
    @group(0) @binding(1) var<storage, read_write> counted: u32;
    @compute @workgroup_size(1) fn main() { counted = carried + 1u; }";

pub struct Audit {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    carried: wgpu::Buffer,
    counted: wgpu::Buffer,
    receipt: wgpu::Buffer,
    expected: u32,
}

impl Audit {
    pub fn new(driver: &Driver) -> Result<Self> {
        let source = wgpu::ShaderSource::Wgsl(COUNT.into());
        let module = wgpu::ShaderModuleDescriptor { label: None, source };
        let pipeline = driver.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &driver.device.create_shader_module(module),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let (carried, counted) =
            (driver.create_buffer(4, STORAGE)?, driver.create_buffer(4, STORAGE)?);
        let entries = [(0, &carried), (1, &counted)].map(|(binding, buffer)| {
            wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() }
        });
        let bindings = driver.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &entries,
        });
        let receipt = driver.create_buffer(4, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
        Ok(Self { pipeline, bindings, carried, counted, receipt, expected: 0 })
    }

    /// Ends a submission's compute pass.
    pub fn count(&mut self, pass: &mut wgpu::ComputePass<'_>) {
        self.expected = self.expected.wrapping_add(1);
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bindings, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }

    /// Ends a submission's copies.
    pub fn carry(&self, encoder: &mut wgpu::CommandEncoder) {
        encoder.copy_buffer_to_buffer(&self.counted, 0, &self.carried, 0, 4);
        encoder.copy_buffer_to_buffer(&self.counted, 0, &self.receipt, 0, 4);
    }

    /// Waits for all submissions, and fails the device unless each of them was counted.
    pub fn verify(&self, driver: &Driver) -> Result<()> {
        driver.map(std::slice::from_ref(&self.receipt), wgpu::MapMode::Read, None)?;
        let range = self.receipt.get_mapped_range(..);
        let complete = range.is_ok_and(|bytes| *bytes == self.expected.to_le_bytes());
        self.receipt.unmap();
        match complete {
            true => Ok(()),
            false => driver.fail("it left work unfinished, as after a time-out or out of memory"),
        }
    }
}
