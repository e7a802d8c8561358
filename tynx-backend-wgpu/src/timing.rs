//! How long each dispatch takes, for the profiler.

use std::time::Instant;

use tynx_burn::Result;
use wgpu::BufferUsages;

use crate::dispatch::Dispatch;
use crate::gpu::Work;
use crate::stream::BATCH_SECONDS;
use crate::transfer::Part;

/// Timed passes per submission. On Metal each takes two command buffers, and wgpu gives the device
/// up when 4,096 of those are outstanding.
const PASSES: usize = 256;

/// Runs the dispatches and returns the seconds that each took, by the GPU's clock if it has one.
pub fn time_each(work: &mut Work, dispatches: Vec<Dispatch>) -> Result<Vec<f64>> {
    work.synchronize()?;
    let mut seconds = Vec::new();
    if work.stream.driver.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
        while seconds.len() < dispatches.len() {
            let (rest, mut total) = (&dispatches[seconds.len()..], 0.0);
            let fits = |dispatch: &&Dispatch| {
                total += dispatch.seconds;
                total <= BATCH_SECONDS
            };
            let count = rest.iter().take(PASSES).take_while(fits).count().max(1);
            seconds.extend(time_on_device(work, &rest[..count])?);
        }
    } else {
        for dispatch in dispatches {
            let start = Instant::now();
            work.stream.push(dispatch)?;
            work.synchronize()?;
            seconds.push(start.elapsed().as_secs_f64());
        }
    }
    Ok(seconds)
}

fn time_on_device(work: &mut Work, dispatches: &[Dispatch]) -> Result<Vec<f64>> {
    let driver = work.stream.driver;
    let count = 2 * dispatches.len() as u32;
    let descriptor =
        wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count };
    let query_set = &driver.device.create_query_set(&descriptor);
    let mut bytes = vec![0; 8 * count as usize];
    let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
    let resolved = driver.create_buffer(bytes.len() as u64, usage)?;
    work.stream.submit(|encoder| {
        for (position, dispatch) in (0..).zip(dispatches) {
            let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                query_set,
                beginning_of_pass_write_index: Some(2 * position),
                end_of_pass_write_index: Some(2 * position + 1),
            });
            let descriptor = wgpu::ComputePassDescriptor { label: None, timestamp_writes };
            dispatch.encode(&mut encoder.begin_compute_pass(&descriptor));
        }
        encoder.resolve_query_set(query_set, 0..count, &resolved, 0);
    })?;
    work.download(vec![Part { buffer: &resolved, offset: 0, bytes: &mut bytes }])?;
    let ticks: Vec<u64> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    let tick = f64::from(driver.queue.get_timestamp_period()) * 1e-9;
    // A pass may start before the one ahead of it has drained, so count from that one's end.
    let mut clock = 0;
    let elapsed = |pair: &[u64]| {
        let start = pair[0].max(std::mem::replace(&mut clock, pair[1]));
        pair[1].saturating_sub(start) as f64 * tick
    };
    Ok(ticks.chunks(2).map(elapsed).collect())
}
