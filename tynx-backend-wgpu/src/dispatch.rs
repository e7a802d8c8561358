//! One launch of a kernel, with its memory bound.

#[derive(Clone, PartialEq)]
pub struct Dispatch {
    pub pipeline: wgpu::ComputePipeline,
    pub bindings: wgpu::BindGroup,
    pub grid: [u32; 3],
    /// An estimate, which errs on the long side.
    pub seconds: f32,
}

impl Dispatch {
    pub fn encode(&self, pass: &mut wgpu::ComputePass<'_>) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bindings, &[]);
        pass.dispatch_workgroups(self.grid[0], self.grid[1], self.grid[2]);
    }
}

/// Encodes one pass: the dispatches, and after them whatever `then` adds.
pub fn encode_pass(
    encoder: &mut wgpu::CommandEncoder,
    dispatches: &[Dispatch],
    then: impl FnOnce(&mut wgpu::ComputePass<'_>),
) {
    let mut pass = encoder.begin_compute_pass(&Default::default());
    dispatches.iter().for_each(|dispatch| dispatch.encode(&mut pass));
    then(&mut pass);
}
