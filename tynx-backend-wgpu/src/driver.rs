//! An open device: wgpu's handles, and whether they can still be trusted.

use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use tynx_burn::{Result, bail, ensure};
use wgpu::BufferUsages;

use crate::fork::is_forked;
use crate::waiting::{lock, ready};

/// The usage of a buffer that kernels read and write.
pub const STORAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

/// How long a wait polls before it sleeps. Waking up again can take as long as a small model.
const SPIN: Duration = Duration::from_millis(10);

pub struct Driver {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub limits: wgpu::Limits,
    /// Zero for a software adapter, which needs the core.
    spin: Duration,
    /// What went wrong outside any error scope. No result can be trusted afterwards.
    failure: Arc<Mutex<Option<String>>>,
}

impl Driver {
    /// Takes over a device for good: unloading a driver while the process exits is known to crash.
    pub fn new(device: wgpu::Device, queue: wgpu::Queue) -> &'static Self {
        let limits = device.limits();
        let failure = Arc::new(Mutex::new(None));
        let (uncaptured, lost) = (failure.clone(), failure.clone());
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            lock(&uncaptured).get_or_insert(error.to_string());
        }));
        device.set_device_lost_callback(move |_, reason| {
            lock(&lost).get_or_insert(format!("the device was lost: {reason}"));
        });
        let is_software = device.adapter_info().device_type == wgpu::DeviceType::Cpu;
        let spin = if is_software { Duration::ZERO } else { SPIN };
        Box::leak(Box::new(Self { device, queue, limits, spin, failure }))
    }

    pub fn max_buffer_bytes(&self) -> u64 {
        self.limits.max_buffer_size.min(self.limits.max_storage_buffer_binding_size) & !15
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            !is_forked(),
            Runtime,
            "the GPU cannot be used after fork(); start processes with the \"spawn\" method"
        );
        if let Some(reason) = &*lock(&self.failure) {
            bail!(Runtime, "the GPU has failed, and only a new process can use it: {reason}");
        }
        Ok(())
    }

    /// Makes this call and every later one fail.
    pub fn fail(&self, reason: &str) -> Result<()> {
        lock(&self.failure).get_or_insert(reason.into());
        self.check()
    }

    /// Runs `work`, and returns `None` if the device had no memory for it.
    pub fn if_room<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let result = work();
        ready(scope.pop()).is_none().then_some(result)
    }

    pub fn create_buffer(&self, size: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        match self.if_room(|| self.device.create_buffer(&descriptor)) {
            Some(buffer) => Ok(buffer),
            None => bail!(Memory, "the GPU has no room for {size} more bytes"),
        }
    }

    pub fn wait(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Result<()> {
        let look = || {
            let (submission_index, timeout) = (submission_index.clone(), Some(Duration::ZERO));
            self.device.poll(wgpu::PollType::Wait { submission_index, timeout })
        };
        let start = Instant::now();
        while start.elapsed() < self.spin && matches!(look(), Err(wgpu::PollError::Timeout)) {
            std::thread::yield_now();
        }
        let waited = self.device.poll(wgpu::PollType::Wait { submission_index, timeout: None });
        self.check()?;
        match waited {
            Ok(_) => Ok(()),
            Err(error) => bail!(Runtime, "waiting for the GPU failed: {error}"),
        }
    }

    /// Maps staging buffers, once the submission that last used them has finished.
    pub fn map(
        &self,
        buffers: &[wgpu::Buffer],
        mode: wgpu::MapMode,
        after: Option<wgpu::SubmissionIndex>,
    ) -> Result<()> {
        let (sender, receiver) = mpsc::channel();
        for (buffer, sender) in buffers.iter().zip(std::iter::repeat_n(sender, buffers.len())) {
            buffer.map_async(mode, .., move |result| drop(sender.send(result)));
        }
        self.wait(after)?;
        for _ in buffers {
            let result = match receiver.try_recv() {
                Ok(result) => Some(result),
                Err(_) => self.wait(None).map(|()| receiver.recv().ok())?,
            };
            ensure!(
                matches!(result, Some(Ok(()))),
                Runtime,
                "the GPU would not map a staging buffer"
            );
        }
        Ok(())
    }
}
