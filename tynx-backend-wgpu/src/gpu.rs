//! An open device, and the queue of work that has not been submitted yet.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use burn_wgpu::WgpuSetup;
use burn_wgpu::wgpu::{self, BufferUsages};
use tynx_burn::{Result, bail, ensure};

use crate::adapter::ready;
use crate::pool::Pool;
use crate::transfer::Staging;

/// Dispatches per submission: the GPU starts on one batch while the next is encoded.
const BATCH: usize = 48;
/// Submissions that may be in flight before the host waits.
const DEPTH: usize = 64;
/// The words in which a kernel reports a bad index or divisor: a count, a site and a value.
pub const FAULT_BYTES: u64 = 16;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Dispatch {
    pub pipeline: wgpu::ComputePipeline,
    pub bindings: wgpu::BindGroup,
    pub grid: [u32; 3],
}

pub struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub limits: wgpu::Limits,
    pub fault: wgpu::Buffer,
    pub pool: Mutex<Pool>,
    stream: Mutex<Stream>,
    /// What went wrong outside any error scope. No result can be trusted afterwards.
    failure: Arc<Mutex<Option<String>>>,
    process: u32,
}

/// The one ordered stream of work. Memory is reused without fences because of that order.
pub struct Stream {
    pending: Vec<Dispatch>,
    in_flight: VecDeque<wgpu::SubmissionIndex>,
    /// How many times `pending` has been submitted.
    pub batch: u64,
    /// How many small writes wait for a submission, each holding staging memory.
    writes: usize,
    pub staging: Staging,
}

impl Gpu {
    /// Takes over a device for good: see [`crate::adapter::adapters`].
    pub fn new(setup: WgpuSetup, memory_limit: u64) -> Result<&'static Self> {
        let WgpuSetup { device, queue, .. } = setup;
        let limits = device.limits();
        let failure = Arc::new(Mutex::new(None));
        let (uncaptured, lost) = (failure.clone(), failure.clone());
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            lock(&uncaptured).get_or_insert(error.to_string());
        }));
        device.set_device_lost_callback(move |_, reason| {
            lock(&lost).get_or_insert(format!("the device was lost: {reason}"));
        });
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let stream = Stream {
            pending: Vec::new(),
            in_flight: VecDeque::new(),
            batch: 1,
            writes: 0,
            staging: Staging::default(),
        };
        Ok(Box::leak(Box::new(Self {
            fault: create_buffer(&device, FAULT_BYTES, usage)?,
            pool: Mutex::new(Pool::new(memory_limit)),
            stream: Mutex::new(stream),
            process: std::process::id(),
            device,
            queue,
            limits,
            failure,
        })))
    }

    pub fn max_buffer_bytes(&self) -> u64 {
        self.limits.max_buffer_size.min(self.limits.max_storage_buffer_binding_size) & !15
    }

    /// Whether this is a child of the process that opened the device, which it must not touch.
    pub fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            !self.is_forked(),
            Runtime,
            "the GPU cannot be used after fork(); start processes with the \"spawn\" method"
        );
        if let Some(reason) = &*lock(&self.failure) {
            bail!(Runtime, "the GPU has failed, and only a new process can use it: {reason}");
        }
        Ok(())
    }

    pub fn stream(&self) -> Result<MutexGuard<'_, Stream>> {
        self.check()?;
        Ok(lock(&self.stream))
    }

    fn wait(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Result<()> {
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

/// Creates a buffer, or says that there is no memory for it.
pub fn create_buffer(
    device: &wgpu::Device,
    size: u64,
    usage: BufferUsages,
) -> Result<wgpu::Buffer> {
    let scope = device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
    let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
    let buffer = device.create_buffer(&descriptor);
    ensure!(ready(scope.pop()).is_none(), Memory, "the GPU has no room for {size} more bytes");
    Ok(buffer)
}

impl Dispatch {
    pub fn encode(&self, pass: &mut wgpu::ComputePass<'_>) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bindings, &[]);
        pass.dispatch_workgroups(self.grid[0], self.grid[1], self.grid[2]);
    }
}

impl Stream {
    pub fn push(&mut self, gpu: &Gpu, dispatch: Dispatch) -> Result<()> {
        self.pending.push(dispatch);
        if self.pending.len() >= BATCH { self.flush(gpu) } else { Ok(()) }
    }

    /// Writes a few bytes at the start of a buffer, ahead of the pending dispatches.
    pub fn write(&mut self, gpu: &Gpu, buffer: &wgpu::Buffer, bytes: &[u8]) -> Result<()> {
        let scope = gpu.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        gpu.queue.write_buffer(buffer, 0, bytes);
        ensure!(ready(scope.pop()).is_none(), Memory, "out of GPU memory for a copy to it");
        self.writes += 1;
        if self.writes >= BATCH { self.submit(gpu, |_| ()).map(drop) } else { Ok(()) }
    }

    /// Submits the pending dispatches, and after them whatever `then` encodes.
    pub fn submit(
        &mut self,
        gpu: &Gpu,
        then: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<wgpu::SubmissionIndex> {
        let mut encoder = gpu.device.create_command_encoder(&Default::default());
        if !self.pending.is_empty() {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            self.pending.drain(..).for_each(|dispatch| dispatch.encode(&mut pass));
        }
        then(&mut encoder);
        let index = gpu.queue.submit([encoder.finish()]);
        self.batch += 1;
        self.writes = 0;
        self.in_flight.push_back(index.clone());
        if self.in_flight.len() > DEPTH {
            gpu.wait(self.in_flight.pop_front())?;
        }
        Ok(index)
    }

    pub fn flush(&mut self, gpu: &Gpu) -> Result<()> {
        if self.pending.is_empty() { Ok(()) } else { self.submit(gpu, |_| ()).map(drop) }
    }

    pub fn synchronize(&mut self, gpu: &Gpu) -> Result<()> {
        // Submitting even nothing carries out queued writes.
        let index = self.submit(gpu, |_| ())?;
        self.in_flight.clear();
        gpu.wait(Some(index))
    }
}
