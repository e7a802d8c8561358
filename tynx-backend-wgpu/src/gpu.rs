//! A device with its memory and its queue of work.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use tynx_burn::{Result, bail, ensure};

use crate::driver::{Driver, STORAGE};
use crate::fork::is_forked;
use crate::pool::{Lease, Pool, size_class};
use crate::stream::Stream;
use crate::transfer::{Part, Staging};
use crate::waiting::lock;

/// The words in which a kernel reports a bad index or divisor: a count, a site and a value.
pub const FAULT_BYTES: u64 = 16;
/// Up to this size, a write rides on the next submission.
const SMALL: usize = 64 << 10;
/// Each such write makes a staging buffer, so more than this many share one instead.
const FEW: usize = 4;

pub struct Gpu {
    pub driver: &'static Driver,
    pub fault: wgpu::Buffer,
    /// Each idle buffer has the last submission that used it.
    pool: Mutex<Pool<(wgpu::Buffer, u64)>>,
    work: Mutex<Work>,
}

/// What one thread at a time may do to a device.
pub struct Work {
    pub stream: Stream,
    staging: Staging,
}

impl Work {
    pub fn download(&mut self, parts: Vec<Part<'_, &mut [u8]>>) -> Result<()> {
        self.staging.download(&mut self.stream, parts)
    }

    pub fn synchronize(&mut self) -> Result<()> {
        self.stream.synchronize()
    }
}

/// A buffer, which returns to the pool when dropped.
pub struct Block {
    gpu: &'static Gpu,
    buffer: wgpu::Buffer,
    /// `None` only while it is dropped.
    lease: Option<Lease>,
    last_batch: AtomicU64,
    /// A copy of its few bytes, if they were read along with a run's faults.
    pub on_host: Mutex<Vec<u8>>,
}

impl Block {
    pub fn buffer(&self) -> &wgpu::Buffer {
        &self.buffer
    }

    pub fn id(&self) -> u64 {
        self.lease.as_ref().map_or(0, Lease::id)
    }

    /// Whether it is memory of that device, and at least that large.
    pub fn holds(&self, gpu: &Gpu, bytes: u64) -> bool {
        std::ptr::eq(self.gpu, gpu)
            && self.lease.as_ref().is_some_and(|lease| lease.size() >= bytes)
    }

    pub fn mark_used(&self, batch: u64) {
        self.last_batch.store(batch, Relaxed);
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // A thread that does not exist in a forked child may have held the lock.
        if let Some(lease) = self.lease.take().filter(|_| !is_forked()) {
            lock(&self.gpu.pool)
                .give_back(lease, (self.buffer.clone(), self.last_batch.load(Relaxed)));
        }
    }
}

impl Gpu {
    pub fn new(driver: &'static Driver, memory_limit: u64, audited: bool) -> Result<&'static Self> {
        let work = Work { stream: Stream::new(driver, audited)?, staging: Staging::default() };
        Ok(Box::leak(Box::new(Self {
            driver,
            fault: driver.create_buffer(FAULT_BYTES, STORAGE)?,
            pool: Mutex::new(Pool::new(memory_limit)),
            work: Mutex::new(work),
        })))
    }

    pub fn work(&self) -> Result<MutexGuard<'_, Work>> {
        self.driver.check()?;
        Ok(lock(&self.work))
    }

    /// The bytes in use, and those taken from the driver.
    pub fn memory(&self) -> Result<(u64, u64)> {
        self.driver.check()?;
        let pool = lock(&self.pool);
        Ok((pool.in_use(), pool.reserved()))
    }

    /// Makes a block of each array, whose length is a multiple of four.
    pub fn upload(&'static self, arrays: &[&[u8]]) -> Result<Vec<Block>> {
        let Work { stream, staging } = &mut *self.work()?;
        let blocks = arrays.iter().map(|bytes| self.allocate(stream, bytes.len() as u64, &[]));
        let blocks = blocks.collect::<Result<Vec<_>>>()?;
        let pairs = blocks.iter().zip(arrays);
        if arrays.len() > FEW || arrays.iter().any(|bytes| bytes.len() > SMALL) {
            let parts =
                pairs.map(|(block, &bytes)| Part { buffer: &block.buffer, offset: 0, bytes });
            return staging.upload(stream, parts.collect()).map(|()| blocks);
        }
        for (block, bytes) in pairs {
            // The queue's writes come before the dispatches that have not been submitted.
            if block.last_batch.load(Relaxed) == stream.batch() {
                stream.flush()?;
            }
            stream.write(&block.buffer, bytes)?;
        }
        Ok(blocks)
    }

    /// Fills each array from a block, starting at an offset in bytes.
    pub fn download(&self, arrays: Vec<(&Block, u64, &mut [u8])>) -> Result<()> {
        let (mut work, mut parts) = (self.work()?, Vec::new());
        for (block, offset, bytes) in arrays {
            match lock(&block.on_host).get(offset as usize..offset as usize + bytes.len()) {
                Some(known) => bytes.copy_from_slice(known),
                None => parts.push(Part { buffer: &block.buffer, offset, bytes }),
            }
        }
        work.download(parts)
    }

    /// Takes a block of at least `bytes`, one of the `preferred` ids if that is idle.
    pub fn allocate(
        &'static self,
        stream: &mut Stream,
        bytes: u64,
        preferred: &[u64],
    ) -> Result<Block> {
        let most = self.driver.max_buffer_bytes();
        ensure!(
            bytes <= most,
            Memory,
            "{bytes} bytes exceed this adapter's limit of {most} per buffer"
        );
        let size = size_class(bytes).min(most);
        let reused = lock(&self.pool).reuse(size, preferred);
        let (lease, (buffer, batch)) = match reused {
            Some(found) => found,
            None => {
                let buffer = self.grow(stream, size)?;
                (lock(&self.pool).admit(size), (buffer, 0))
            }
        };
        let (last_batch, on_host) = (AtomicU64::new(batch), Mutex::default());
        Ok(Block { gpu: self, buffer, lease: Some(lease), last_batch, on_host })
    }

    fn grow(&self, stream: &mut Stream, size: u64) -> Result<wgpu::Buffer> {
        let create = || {
            let allowed = lock(&self.pool).has_room(size);
            allowed.then(|| self.driver.create_buffer(size, STORAGE).ok())?
        };
        let hoarding = lock(&self.pool).is_hoarding();
        if !hoarding && let Some(buffer) = create() {
            return Ok(buffer);
        }
        self.release_idle(stream)?;
        match create() {
            Some(buffer) => Ok(buffer),
            None => {
                let in_use = lock(&self.pool).in_use();
                bail!(Memory, "out of GPU memory: {size} bytes were needed, with {in_use} in use")
            }
        }
    }

    /// Gives every idle buffer back to the driver.
    fn release_idle(&self, stream: &mut Stream) -> Result<()> {
        stream.forget_runs();
        stream.synchronize()?;
        let idle = lock(&self.pool).evict();
        // Cached bind groups may still hold the handles, so dropping them would free nothing.
        idle.iter().for_each(|(buffer, _)| buffer.destroy());
        stream.synchronize()
    }
}
