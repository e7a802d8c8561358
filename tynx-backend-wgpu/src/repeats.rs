//! Encodes a run ahead of time, if it is likely to come again.
//!
//! wgpu cannot submit a command buffer twice, and takes microseconds over each dispatch. A loop of
//! short runs, such as a decoder's, would leave the GPU waiting for that.

use crate::dispatch::{Dispatch, encode_pass};

/// Fewer dispatches are encoded about as quickly as they are compared.
const LEAST: usize = 8;

#[derive(Default)]
pub struct Repeats {
    /// The last run and the one before. A caller that holds its last results makes them alternate.
    recent: [Vec<Dispatch>; 2],
    is_periodic: bool,
    /// The commands of `recent[1]`, which is then due next.
    spare: Option<wgpu::CommandBuffer>,
}

impl Repeats {
    /// Notes a run, and gives its commands if they are ready.
    pub fn take(&mut self, run: &[Dispatch]) -> Option<wgpu::CommandBuffer> {
        if run.len() < LEAST {
            return None;
        }
        self.recent.swap(0, 1);
        self.is_periodic = self.recent[0] == run;
        if !self.is_periodic {
            self.recent[0] = run.to_vec();
        }
        self.spare.take().filter(|_| self.is_periodic)
    }

    /// Encodes the run that is due. Call it when the GPU has been given its work.
    pub fn prepare(&mut self, device: &wgpu::Device) {
        if std::mem::take(&mut self.is_periodic) {
            let mut encoder = device.create_command_encoder(&Default::default());
            encode_pass(&mut encoder, &self.recent[1], |_| ());
            self.spare = Some(encoder.finish());
        }
    }
}
