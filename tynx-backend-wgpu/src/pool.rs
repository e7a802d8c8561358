//! GPU memory: one buffer per array, recycled by size class.
//!
//! Whole buffers, not slices of pages, because wgpu tracks usage per buffer: two slices of one page
//! could not be bound as a kernel's read-only input and its output.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use burn_wgpu::wgpu::{self, BufferUsages};
use tynx_burn::{Result, bail, ensure};

use crate::gpu::{Gpu, Stream, create_buffer, lock};

/// Idle bytes that are kept even if that is more than was ever in use at once.
const SLACK: u64 = 256 << 20;

#[derive(Default)]
pub struct Pool {
    /// Idle buffers by size and id, each with the last batch that used it.
    idle: BTreeMap<(u64, u64), (wgpu::Buffer, u64)>,
    next_id: u64,
    limit: u64,
    peak: u64,
    pub in_use: u64,
    pub reserved: u64,
}

/// A buffer, which returns to the pool when dropped.
pub struct Block {
    pub buffer: wgpu::Buffer,
    pub gpu: &'static Gpu,
    /// Never reused, so it can key a cache of bind groups.
    pub id: u64,
    pub size: u64,
    pub last_batch: AtomicU64,
}

impl Drop for Block {
    fn drop(&mut self) {
        // A thread that does not exist in a forked child may have held the lock.
        if !self.gpu.is_forked() {
            let mut pool = lock(&self.gpu.pool);
            pool.in_use -= self.size;
            let entry = (self.buffer.clone(), self.last_batch.load(Ordering::Relaxed));
            pool.idle.insert((self.size, self.id), entry);
        }
    }
}

impl Pool {
    pub fn new(limit: u64) -> Self {
        Self { limit, ..Self::default() }
    }

    fn reuse(&mut self, size: u64, preferred: &[u64]) -> Option<(u64, wgpu::Buffer, u64)> {
        let wanted = preferred.iter().map(|&id| (size, id)).find(|key| self.idle.contains_key(key));
        let key = wanted.or_else(|| Some(*self.idle.range((size, 0)..(size + 1, 0)).next()?.0))?;
        self.idle.remove(&key).map(|(buffer, batch)| (key.1, buffer, batch))
    }
}

/// Rounds up to one of eight sizes per doubling.
fn size_class(bytes: u64) -> u64 {
    bytes.max(1).next_multiple_of((bytes.next_power_of_two() / 16).max(256))
}

impl Gpu {
    /// Takes a block of at least `bytes`, one of the `preferred` ids if that is idle.
    pub fn allocate(
        &'static self,
        stream: &mut Stream,
        bytes: u64,
        preferred: &[u64],
    ) -> Result<Block> {
        let most = self.max_buffer_bytes();
        ensure!(
            bytes <= most,
            Memory,
            "{bytes} bytes exceed this adapter's limit of {most} per buffer"
        );
        let size = size_class(bytes).min(most);
        let reused = lock(&self.pool).reuse(size, preferred);
        let (id, buffer, batch) = match reused {
            Some(found) => found,
            None => {
                let buffer = self.grow(stream, size)?;
                let mut pool = lock(&self.pool);
                pool.reserved += size;
                pool.next_id += 1;
                (pool.next_id, buffer, 0)
            }
        };
        let mut pool = lock(&self.pool);
        pool.in_use += size;
        pool.peak = pool.peak.max(pool.in_use);
        Ok(Block { buffer, gpu: self, id, size, last_batch: AtomicU64::new(batch) })
    }

    fn grow(&self, stream: &mut Stream, size: u64) -> Result<wgpu::Buffer> {
        let create = || {
            let (reserved, limit) = {
                let pool = lock(&self.pool);
                (pool.reserved, pool.limit)
            };
            let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
            (reserved + size <= limit).then(|| create_buffer(&self.device, size, usage).ok())?
        };
        let hoarding = {
            let pool = lock(&self.pool);
            pool.reserved - pool.in_use > 2 * pool.peak + SLACK
        };
        if !hoarding && let Some(buffer) = create() {
            return Ok(buffer);
        }
        self.release_idle(stream)?;
        match create() {
            Some(buffer) => Ok(buffer),
            None => {
                let in_use = lock(&self.pool).in_use;
                bail!(Memory, "out of GPU memory: {size} bytes were needed, with {in_use} in use")
            }
        }
    }

    /// Gives every idle buffer back to the driver.
    fn release_idle(&self, stream: &mut Stream) -> Result<()> {
        stream.synchronize(self)?;
        let mut pool = lock(&self.pool);
        for ((size, _), (buffer, _)) in std::mem::take(&mut pool.idle) {
            // Cached bind groups may still hold the handle, so dropping it would free nothing.
            buffer.destroy();
            pool.reserved -= size;
        }
        drop(pool);
        stream.synchronize(self)
    }
}
