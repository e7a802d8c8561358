//! Copies between the host and the GPU, through staging buffers that are reused.

use std::sync::atomic::Ordering;

use burn_wgpu::wgpu::{self, BufferUsages, MapMode};
use tynx_burn::{Error, ErrorKind, Result};

use crate::gpu::{Gpu, Stream, create_buffer};
use crate::pool::Block;

/// Large arrays go in chunks, so that the host copies one while the GPU copies another.
const CHUNK: usize = 2 << 20;
/// Below this, a write rides on the next submission.
const SMALL: usize = 64 << 10;

pub struct Staging {
    /// Each with the submission that last read it.
    uploads: Vec<(wgpu::Buffer, Option<wgpu::SubmissionIndex>)>,
    downloads: [wgpu::Buffer; 2],
}

impl Staging {
    pub fn new(device: &wgpu::Device) -> Result<Self> {
        let create = |usage| create_buffer(device, CHUNK as u64, usage);
        let upload = |_| Ok((create(BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?, None));
        let download = || create(BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        Ok(Self {
            uploads: (0..4).map(upload).collect::<Result<_>>()?,
            downloads: [download()?, download()?],
        })
    }
}

fn unmapped(error: wgpu::MapRangeError) -> Error {
    Error::new(ErrorKind::Runtime, format!("a staging buffer was not mapped: {error}"))
}

impl Stream {
    /// Makes a block of `bytes`, whose length is a multiple of four.
    pub fn upload(&mut self, gpu: &'static Gpu, bytes: &[u8]) -> Result<Block> {
        let block = gpu.allocate(self, bytes.len() as u64, &[])?;
        if bytes.len() <= SMALL {
            // The queue's writes come before the dispatches that have not been submitted.
            if block.last_batch.load(Ordering::Relaxed) == self.batch {
                self.flush(gpu)?;
            }
            gpu.queue.write_buffer(&block.buffer, 0, bytes);
            return Ok(block);
        }
        for (position, chunk) in bytes.chunks(CHUNK).enumerate() {
            let (size, offset) = (chunk.len() as u64, (position * CHUNK) as u64);
            self.staging.uploads.rotate_left(1);
            let (staging, last_read) = self.staging.uploads[0].clone();
            gpu.map(&staging, MapMode::Write, size, last_read)?;
            staging.get_mapped_range_mut(..size).map_err(unmapped)?.copy_from_slice(chunk);
            staging.unmap();
            let copied = self.submit(gpu, |encoder| {
                encoder.copy_buffer_to_buffer(&staging, 0, &block.buffer, offset, size);
            })?;
            self.staging.uploads[0].1 = Some(copied);
        }
        Ok(block)
    }

    /// Fills `bytes` from `source`, starting at `offset`, once all earlier work has finished.
    pub fn download(
        &mut self,
        gpu: &Gpu,
        source: &wgpu::Buffer,
        offset: u64,
        bytes: &mut [u8],
    ) -> Result<()> {
        let (total, buffers) = (bytes.len(), self.staging.downloads.clone());
        let mut request = |position: usize| {
            let start = position * CHUNK;
            let (from, size) =
                (offset + start as u64, total.saturating_sub(start).min(CHUNK) as u64);
            let copy = |encoder: &mut wgpu::CommandEncoder| {
                encoder.copy_buffer_to_buffer(source, from, &buffers[position % 2], 0, size);
            };
            (size > 0).then(|| self.submit(gpu, copy)).transpose()
        };
        let mut next = request(0)?;
        for (position, chunk) in bytes.chunks_mut(CHUNK).enumerate() {
            let (staging, size) = (&buffers[position % 2], chunk.len() as u64);
            let copied = std::mem::replace(&mut next, request(position + 1)?);
            gpu.map(staging, MapMode::Read, size, copied)?;
            chunk.copy_from_slice(&staging.get_mapped_range(..size).map_err(unmapped)?);
            staging.unmap();
        }
        Ok(())
    }
}
