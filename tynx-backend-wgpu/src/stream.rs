//! The one ordered stream of work. Memory is reused without fences because of that order.

use std::collections::VecDeque;

use tynx_burn::{Result, ensure};

use crate::audit::Audit;
use crate::dispatch::{Dispatch, encode_pass};
use crate::driver::Driver;
use crate::repeats::Repeats;

/// Dispatches per submission: the GPU starts on one batch while the next is encoded.
const BATCH: usize = 48;
/// The most estimated seconds in a submission. Windows resets a GPU that takes 2 over one.
pub const BATCH_SECONDS: f32 = 0.1;
/// Submissions that may be in flight before the host waits.
const DEPTH: usize = 64;

pub struct Stream {
    pub driver: &'static Driver,
    /// A run that was encoded ahead. It comes before `pending`.
    encoded: Option<wgpu::CommandBuffer>,
    repeats: Repeats,
    pending: Vec<Dispatch>,
    pending_seconds: f32,
    in_flight: VecDeque<wgpu::SubmissionIndex>,
    batch: u64,
    /// How many small writes wait for a submission, each holding staging memory.
    writes: usize,
    audit: Option<Audit>,
}

impl Stream {
    pub fn new(driver: &'static Driver, audited: bool) -> Result<Self> {
        Ok(Self {
            driver,
            encoded: None,
            repeats: Repeats::default(),
            pending: Vec::new(),
            pending_seconds: 0.0,
            in_flight: VecDeque::new(),
            batch: 1,
            writes: 0,
            audit: audited.then(|| Audit::new(driver)).transpose()?,
        })
    }

    /// The number of the next submission, from 1.
    pub fn batch(&self) -> u64 {
        self.batch
    }

    pub fn push(&mut self, dispatch: Dispatch) -> Result<()> {
        if self.pending.len() >= BATCH || self.pending_seconds + dispatch.seconds > BATCH_SECONDS {
            self.send_pending()?;
        }
        self.pending_seconds += dispatch.seconds;
        self.pending.push(dispatch);
        Ok(())
    }

    /// Queues a schedule's dispatches, as one submission if they have been encoded ahead.
    pub fn push_all(&mut self, run: Vec<Dispatch>) -> Result<()> {
        let seconds: f32 = run.iter().map(|dispatch| dispatch.seconds).sum();
        // An audit counts only the command buffers that it ends.
        let may_repeat = seconds <= BATCH_SECONDS && self.audit.is_none();
        match may_repeat.then(|| self.repeats.take(&run)).flatten() {
            Some(commands) => {
                self.send_pending()?;
                (self.encoded, self.pending_seconds) = (Some(commands), seconds);
                Ok(())
            }
            None => run.into_iter().try_for_each(|dispatch| self.push(dispatch)),
        }
    }

    /// Must come before any buffer is destroyed, since a run that binds it cannot be encoded.
    pub fn forget_runs(&mut self) {
        self.repeats = Repeats::default();
    }

    /// Writes a few bytes at the start of a buffer, ahead of the pending dispatches.
    pub fn write(&mut self, buffer: &wgpu::Buffer, bytes: &[u8]) -> Result<()> {
        let written = self.driver.if_room(|| self.driver.queue.write_buffer(buffer, 0, bytes));
        ensure!(written.is_some(), Memory, "out of GPU memory for a copy to it");
        self.writes += 1;
        if self.writes >= BATCH { self.submit(|_| ()).map(drop) } else { Ok(()) }
    }

    fn encode(&mut self, then: impl FnOnce(&mut wgpu::CommandEncoder)) -> wgpu::CommandBuffer {
        let mut encoder = self.driver.device.create_command_encoder(&Default::default());
        if !self.pending.is_empty() || self.audit.is_some() {
            encode_pass(&mut encoder, &std::mem::take(&mut self.pending), |pass| {
                self.audit.iter_mut().for_each(|audit| audit.count(pass));
            });
        }
        self.pending_seconds = 0.0;
        then(&mut encoder);
        self.audit.iter().for_each(|audit| audit.carry(&mut encoder));
        encoder.finish()
    }

    /// Submits the pending dispatches, and after them whatever `then` encodes.
    pub fn submit(
        &mut self,
        then: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<wgpu::SubmissionIndex> {
        let index = self.send(then)?;
        self.repeats.prepare(&self.driver.device);
        Ok(index)
    }

    fn send(
        &mut self,
        then: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<wgpu::SubmissionIndex> {
        let commands = self.encoded.take().into_iter().chain([self.encode(then)]);
        let index = self.driver.queue.submit(commands);
        self.batch += 1;
        self.writes = 0;
        self.in_flight.push_back(index.clone());
        if self.in_flight.len() > DEPTH {
            self.driver.wait(self.in_flight.pop_front())?;
        }
        Ok(index)
    }

    /// Loses the pending dispatches without a word, as Metal can. Only tests do this.
    pub fn abandon(&mut self) {
        drop(self.encode(|_| ()));
    }

    fn is_pending(&self) -> bool {
        self.encoded.is_some() || !self.pending.is_empty()
    }

    fn send_pending(&mut self) -> Result<()> {
        if self.is_pending() { self.send(|_| ()).map(drop) } else { Ok(()) }
    }

    pub fn flush(&mut self) -> Result<()> {
        if self.is_pending() { self.submit(|_| ()).map(drop) } else { Ok(()) }
    }

    /// Fails if a submission so far is known not to have finished.
    pub fn verify(&self) -> Result<()> {
        self.audit.as_ref().map_or(Ok(()), |audit| audit.verify(self.driver))
    }

    pub fn synchronize(&mut self) -> Result<()> {
        // Submitting even nothing carries out queued writes.
        let index = self.submit(|_| ())?;
        self.in_flight.clear();
        self.driver.wait(Some(index))?;
        self.verify()
    }
}
