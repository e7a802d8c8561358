//! Copies between the host and the GPU, through staging buffers that are reused.
//!
//! Arrays that travel together share those buffers, their submissions and their waits.

use std::sync::Mutex;
use std::thread;

use tynx_burn::{Error, ErrorKind, Result};
use wgpu::{BufferUsages, MapMode, MapRangeError};

use crate::driver::Driver;
use crate::stream::Stream;
use crate::waiting::lock;

/// The size of a staging buffer.
const PIECE: usize = 2 << 20;
/// How many pieces the host copies at once, each on a thread: one core cannot fill the bus.
const LANES: usize = 4;
/// The least that is worth a thread.
const LEAST_PIECE: usize = 768 << 10;

/// Bytes on the host, a multiple of four of them, and their place on the GPU.
pub struct Part<'a, Bytes> {
    pub buffer: &'a wgpu::Buffer,
    pub offset: u64,
    pub bytes: Bytes,
}

/// A slice of bytes, shared or not.
trait Host: AsRef<[u8]> + Sized + Send {
    fn cut(self, at: usize) -> (Self, Self);
}

impl Host for &[u8] {
    fn cut(self, at: usize) -> (Self, Self) {
        self.split_at(at)
    }
}

impl Host for &mut [u8] {
    fn cut(self, at: usize) -> (Self, Self) {
        self.split_at_mut(at)
    }
}

/// The positions in their arrays, and the bytes, that fill each piece of at most `PIECE` bytes.
fn in_pieces<Bytes: Host>(arrays: Vec<Bytes>) -> Vec<Vec<(usize, usize, Bytes)>> {
    let total: usize = arrays.iter().map(|bytes| bytes.as_ref().len()).sum();
    let count = total.div_ceil(PIECE).next_multiple_of(LANES).min(total / LEAST_PIECE).max(1);
    let size = total.div_ceil(count).next_multiple_of(256);
    let (mut pieces, mut room) = (Vec::<Vec<_>>::new(), 0);
    for (array, mut rest) in arrays.into_iter().enumerate() {
        let mut done = 0;
        while let left @ 1.. = rest.as_ref().len() {
            if room == 0 {
                pieces.push(Vec::new());
                room = size;
            }
            let (taken, last) = (left.min(room), pieces.len() - 1);
            let (front, back) = rest.cut(taken);
            pieces[last].push((array, done, front));
            (rest, done, room) = (back, done + taken, room - taken);
        }
    }
    pieces
}

/// The parts that one staging buffer holds, each with where it starts there.
type Piece<'a, Bytes> = Vec<(usize, Part<'a, Bytes>)>;

/// The pieces of these parts, as many at a time as there are lanes.
fn in_rounds<Bytes: Host>(parts: Vec<Part<'_, Bytes>>) -> Vec<Vec<Piece<'_, Bytes>>> {
    let (places, arrays): (Vec<_>, Vec<_>) =
        parts.into_iter().map(|part| ((part.buffer, part.offset), part.bytes)).unzip();
    let mut pieces = in_pieces(arrays).into_iter().map(|piece| {
        let mut end = 0;
        let placed = |(array, done, bytes): (usize, usize, Bytes)| {
            let ((buffer, offset), start) = (places[array], end);
            end += bytes.as_ref().len();
            (start, Part { buffer, offset: offset + done as u64, bytes })
        };
        piece.into_iter().map(placed).collect()
    });
    let round = || Some(pieces.by_ref().take(LANES).collect::<Vec<_>>()).filter(|r| !r.is_empty());
    std::iter::from_fn(round).collect()
}

/// A copy between a staging buffer and an array's, each with its offset, and then its size.
type Move = (wgpu::Buffer, u64, wgpu::Buffer, u64, u64);

/// Staging buffers that are used together, and the submission that last used them.
#[derive(Default)]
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
    /// Makes a buffer for each piece, and lists the copies that the GPU has to do.
    fn prepare(
        &mut self,
        driver: &Driver,
        pieces: &[Piece<'_, impl Host>],
        usage: BufferUsages,
    ) -> Result<Vec<Move>> {
        while self.buffers.len() < pieces.len() {
            self.buffers.push(driver.create_buffer(PIECE as u64, usage)?);
        }
        let moves = self.buffers.iter().zip(pieces).flat_map(|(staging, piece)| {
            piece.iter().map(|(start, Part { buffer, offset, bytes })| {
                let size = bytes.as_ref().len() as u64;
                (staging.clone(), *start as u64, (*buffer).clone(), *offset, size)
            })
        });
        Ok(moves.collect())
    }

    /// Maps a buffer for each piece, passes it to `copy` with each of its parts, and unmaps it.
    fn exchange<Bytes: Host>(
        &self,
        driver: &Driver,
        mode: MapMode,
        pieces: Vec<Piece<'_, Bytes>>,
        copy: impl Fn(&wgpu::Buffer, usize, Bytes) -> std::result::Result<(), MapRangeError> + Sync,
    ) -> Result<()> {
        let buffers = &self.buffers[..pieces.len()];
        driver.map(buffers, mode, self.submission.clone())?;
        let jobs = Mutex::new(buffers.iter().zip(pieces).collect::<Vec<_>>());
        let next = || lock(&jobs).pop();
        let work = || {
            std::iter::from_fn(next).try_for_each(|(buffer, piece)| {
                piece.into_iter().try_for_each(|(start, part)| copy(buffer, start, part.bytes))
            })
        };
        let copied = thread::scope(|scope| {
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
            let helpers: Vec<_> = (1..buffers.len()).filter_map(spawn).collect();
            let joined = |helper: thread::ScopedJoinHandle<'_, _>| {
                helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            work().and(helpers.into_iter().try_for_each(joined))
        });
        buffers.iter().for_each(wgpu::Buffer::unmap);
        copied.map_err(|error| Error::new(ErrorKind::Runtime, format!("staging failed: {error}")))
    }
}

/// The range to map for some bytes at `start`. wgpu wants it to begin at a multiple of eight.
fn mapped(start: usize, bytes: &[u8]) -> (std::ops::Range<u64>, usize) {
    let skipped = start % wgpu::MAP_ALIGNMENT as usize;
    ((start - skipped) as u64..(start + bytes.len()) as u64, skipped)
}

impl Staging {
    /// Queues the copies of these parts to the GPU.
    pub fn upload(&mut self, stream: &mut Stream, parts: Vec<Part<'_, &[u8]>>) -> Result<()> {
        let (driver, usage) = (stream.driver, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC);
        for pieces in in_rounds(parts) {
            self.uploads.swap(0, 1);
            let bank = &mut self.uploads[0];
            let moves = bank.prepare(driver, &pieces, usage)?;
            bank.exchange(driver, MapMode::Write, pieces, |buffer, start, bytes| {
                let (range, skipped) = mapped(start, bytes);
                buffer.get_mapped_range_mut(range)?.slice(skipped..).copy_from_slice(bytes);
                Ok(())
            })?;
            bank.submission = Some(stream.submit(|encoder| {
                for (staging, start, target, offset, size) in &moves {
                    encoder.copy_buffer_to_buffer(staging, *start, target, *offset, *size);
                }
            })?);
        }
        Ok(())
    }

    /// Fills these parts from the GPU, once all earlier work has finished.
    pub fn download(&mut self, stream: &mut Stream, parts: Vec<Part<'_, &mut [u8]>>) -> Result<()> {
        let (driver, usage) = (stream.driver, BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        let mut request = |bank: &mut Bank, pieces: &[Piece<'_, &mut [u8]>]| {
            let moves = bank.prepare(driver, pieces, usage)?;
            bank.submission = Some(stream.submit(|encoder| {
                for (staging, start, source, offset, size) in &moves {
                    encoder.copy_buffer_to_buffer(source, *offset, staging, *start, *size);
                }
            })?);
            Result::Ok(())
        };
        let mut rounds = in_rounds(parts).into_iter().peekable();
        let Some(first) = rounds.peek() else { return Ok(()) };
        let [mut bank, mut other] = self.downloads.each_mut();
        request(bank, first)?;
        while let Some(pieces) = rounds.next() {
            if let Some(next) = rounds.peek() {
                request(other, next)?;
            }
            bank.exchange(driver, MapMode::Read, pieces, |buffer, start, bytes| {
                let (range, skipped) = mapped(start, bytes);
                bytes.copy_from_slice(&buffer.get_mapped_range(range)?[skipped..]);
                Ok(())
            })?;
            std::mem::swap(&mut bank, &mut other);
        }
        stream.verify()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_fit_their_buffers_and_hold_each_byte_once_in_order() {
        let bytes: Vec<u8> = (0..9 * PIECE).map(|at| (at % 251) as u8).collect();
        for lengths in [
            &[][..],
            &[0, 4, 0],
            &[2 * LEAST_PIECE - 4],
            &[LANES * PIECE],
            &[12, LANES * PIECE, 4],
            &[221_184; 60],
            &[9 * PIECE, 20],
        ] {
            let arrays: Vec<&[u8]> = lengths.iter().map(|&length| &bytes[..length]).collect();
            let mut joined = vec![Vec::new(); arrays.len()];
            for piece in in_pieces(arrays.clone()) {
                let size: usize = piece.iter().map(|(_, _, part)| part.len()).sum();
                assert!((1..=PIECE).contains(&size), "{lengths:?}");
                for (array, done, part) in piece {
                    assert_eq!((done, part.len() % 4), (joined[array].len(), 0));
                    joined[array].extend_from_slice(part);
                }
            }
            assert!(joined == arrays, "{lengths:?}");
        }
    }
}
