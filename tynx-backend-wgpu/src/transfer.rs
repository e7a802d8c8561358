//! Copies between the host and the GPU, through staging buffers that are reused.

use std::thread;

use tynx_burn::{Error, ErrorKind, Result};
use wgpu::{BufferUsages, MapMode};

use crate::driver::Driver;
use crate::stream::Stream;
use crate::waiting::lock;

/// The size of a staging buffer.
const PIECE: usize = 2 << 20;
/// How many pieces the host copies at once, each on a thread: one core cannot fill the bus.
const LANES: usize = 4;
/// The least that is worth a thread.
const LEAST_PIECE: usize = 512 << 10;

/// Staging buffers that are used together, and the submission that last used them.
#[derive(Clone, Default)]
struct Bank {
    buffers: Vec<wgpu::Buffer>,
    submission: Option<wgpu::SubmissionIndex>,
}

/// Two banks each way, so that the host works on one while the GPU works on the other.
#[derive(Default)]
pub struct Staging {
    uploads: [Bank; 2],
    downloads: [Bank; 2],
}

impl Bank {
    /// Enough buffers for `bytes`, and how many bytes go in each.
    fn prepare(
        &mut self,
        driver: &Driver,
        bytes: usize,
        usage: BufferUsages,
    ) -> Result<(Self, usize)> {
        let piece = bytes.div_ceil(LANES).max(LEAST_PIECE).next_multiple_of(256);
        let count = bytes.div_ceil(piece);
        while self.buffers.len() < count {
            self.buffers.push(driver.create_buffer(PIECE as u64, usage)?);
        }
        let buffers = self.buffers[..count].to_vec();
        Ok((Self { buffers, submission: self.submission.clone() }, piece))
    }

    /// Maps each buffer, passes it to `copy` with its piece, and unmaps it.
    fn exchange<P: Send>(
        &self,
        driver: &Driver,
        mode: MapMode,
        pieces: impl Iterator<Item = P>,
        copy: impl Fn(&wgpu::Buffer, P) -> std::result::Result<(), wgpu::MapRangeError> + Sync,
    ) -> Result<()> {
        driver.map(&self.buffers, mode, self.submission.clone())?;
        let jobs = std::sync::Mutex::new(self.buffers.iter().zip(pieces).collect::<Vec<_>>());
        let next = || lock(&jobs).pop();
        let work = || std::iter::from_fn(next).try_for_each(|(buffer, piece)| copy(buffer, piece));
        let copied = thread::scope(|scope| {
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
            let helpers: Vec<_> = (1..self.buffers.len()).filter_map(spawn).collect();
            let joined = |helper: thread::ScopedJoinHandle<'_, _>| {
                helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            work().and(helpers.into_iter().try_for_each(joined))
        });
        self.buffers.iter().for_each(wgpu::Buffer::unmap);
        copied.map_err(|error| Error::new(ErrorKind::Runtime, format!("staging failed: {error}")))
    }
}

/// The start and the length of each piece.
fn spans(bytes: usize, piece: usize) -> impl Iterator<Item = (u64, u64)> {
    (0..bytes).step_by(piece).map(move |start| (start as u64, piece.min(bytes - start) as u64))
}

impl Staging {
    /// Queues a copy of `bytes`, whose length is a multiple of four, to the start of `target`.
    pub fn upload(
        &mut self,
        stream: &mut Stream,
        target: &wgpu::Buffer,
        bytes: &[u8],
    ) -> Result<()> {
        let driver = stream.driver;
        let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
        for (round, chunk) in bytes.chunks(LANES * PIECE).enumerate() {
            self.uploads.swap(0, 1);
            let (bank, piece) = self.uploads[0].prepare(driver, chunk.len(), usage)?;
            bank.exchange(driver, MapMode::Write, chunk.chunks(piece), |buffer, piece| {
                buffer.get_mapped_range_mut(..piece.len() as u64)?.copy_from_slice(piece);
                Ok(())
            })?;
            let offset = (round * LANES * PIECE) as u64;
            self.uploads[0].submission = Some(stream.submit(|encoder| {
                for (buffer, (start, size)) in bank.buffers.iter().zip(spans(chunk.len(), piece)) {
                    encoder.copy_buffer_to_buffer(buffer, 0, target, offset + start, size);
                }
            })?);
        }
        Ok(())
    }

    /// Fills `bytes` from `source`, starting at `offset`, once all earlier work has finished.
    pub fn download(
        &mut self,
        stream: &mut Stream,
        source: &wgpu::Buffer,
        offset: u64,
        bytes: &mut [u8],
    ) -> Result<()> {
        let driver = stream.driver;
        let (total, usage) = (bytes.len(), BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        let mut request = |round: usize| {
            let done = round * LANES * PIECE;
            if done >= total {
                return Result::Ok(None);
            }
            let size = (total - done).min(LANES * PIECE);
            let (mut bank, piece) = self.downloads[round % 2].prepare(driver, size, usage)?;
            bank.submission = Some(stream.submit(|encoder| {
                for (buffer, (start, size)) in bank.buffers.iter().zip(spans(size, piece)) {
                    encoder.copy_buffer_to_buffer(
                        source,
                        offset + done as u64 + start,
                        buffer,
                        0,
                        size,
                    );
                }
            })?);
            Ok(Some((bank, piece)))
        };
        let mut next = request(0)?;
        for (round, chunk) in bytes.chunks_mut(LANES * PIECE).enumerate() {
            if let Some((bank, piece)) = std::mem::replace(&mut next, request(round + 1)?) {
                bank.exchange(driver, MapMode::Read, chunk.chunks_mut(piece), |buffer, piece| {
                    piece.copy_from_slice(&buffer.get_mapped_range(..piece.len() as u64)?);
                    Ok(())
                })?;
            }
        }
        if total == 0 { Ok(()) } else { stream.verify() }
    }
}
