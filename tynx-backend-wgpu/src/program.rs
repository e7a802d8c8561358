//! A list of dispatches over numbered slots of memory, run with one call.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use burn_wgpu::wgpu::{self, BufferUsages};
use tynx_burn::{Result, ensure};

use crate::gpu::{Dispatch, FAULT_BYTES, Gpu, Stream, create_buffer, lock};
use crate::kernel::Kernel;
use crate::pool::Block;

/// How many blocks each slot, and bind groups each step, remembers. A training step's results are
/// the next step's inputs, so its buffers alternate.
const REMEMBERED: usize = 6;

pub struct Step {
    pub kernel: Kernel,
    /// The slot behind each storage binding. `None` is the fault buffer.
    pub slots: Vec<Option<usize>>,
    pub parameters: Vec<u32>,
    pub grid: [u32; 3],
}

/// What a kernel reported: the site of the failed check, and the value's two words.
pub type Fault = (u32, u32, u32);

pub struct Program {
    gpu: &'static Gpu,
    /// The bytes of each slot. The inputs come first.
    sizes: Vec<u64>,
    inputs: usize,
    outputs: Vec<usize>,
    /// Each with the offset of its parameters.
    steps: Vec<(Step, u64)>,
    parameters: wgpu::Buffer,
    can_fault: bool,
    history: Mutex<History>,
}

/// The blocks of earlier runs. Asking for them again keeps the bind groups valid.
struct History {
    blocks: Vec<Vec<u64>>,
    bindings: Vec<VecDeque<(Vec<u64>, wgpu::BindGroup)>>,
}

impl Program {
    pub fn new(
        gpu: &'static Gpu,
        sizes: Vec<u64>,
        inputs: usize,
        outputs: Vec<usize>,
        steps: Vec<Step>,
    ) -> Result<Self> {
        gpu.check()?;
        let own = inputs..sizes.len();
        ensure!(
            inputs <= sizes.len() && outputs.iter().all(|slot| own.contains(slot)),
            Value,
            "an output is not a slot of its own"
        );
        let alignment = gpu.limits.min_uniform_buffer_offset_alignment as usize;
        let (mut bytes, mut offsets) = (Vec::new(), Vec::new());
        for step in &steps {
            let valid = |(slot, &written): (&Option<usize>, &bool)| {
                slot.is_none_or(|slot| own.contains(&slot) || slot < inputs && !written)
            };
            ensure!(
                step.slots.len() == step.kernel.writes.len()
                    && step.slots.iter().zip(&step.kernel.writes).all(valid),
                Value,
                "a step's slots do not fit its kernel"
            );
            let most = gpu.limits.max_compute_workgroups_per_dimension;
            ensure!(
                step.grid.iter().all(|&count| count <= most),
                Value,
                "a step has too many workgroups"
            );
            offsets.push(bytes.len() as u64);
            bytes.extend(step.parameters.iter().flat_map(|word| word.to_le_bytes()));
            bytes.resize(bytes.len().next_multiple_of(alignment), 0);
        }
        let usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
        let parameters = create_buffer(&gpu.device, bytes.len().max(16) as u64, usage)?;
        gpu.stream()?.write(gpu, &parameters, &bytes)?;
        let history = History {
            blocks: vec![Vec::new(); sizes.len()],
            bindings: vec![VecDeque::new(); steps.len()],
        };
        Ok(Self {
            can_fault: steps.iter().any(|step| step.slots.contains(&None)),
            steps: steps.into_iter().zip(offsets).collect(),
            history: Mutex::new(history),
            gpu,
            sizes,
            inputs,
            outputs,
            parameters,
        })
    }

    fn bind(&self, step: &Step, offset: u64, blocks: &[&Block]) -> Result<wgpu::BindGroup> {
        let size = NonZeroU64::new(4 * step.parameters.len() as u64);
        let uniform = wgpu::BindingResource::Buffer(wgpu::BufferBinding {
            buffer: &self.parameters,
            offset,
            size,
        });
        let buffers =
            step.slots.iter().map(|slot| slot.map_or(&self.gpu.fault, |slot| &blocks[slot].buffer));
        let entries: Vec<_> = (0..)
            .zip([uniform].into_iter().chain(buffers.map(wgpu::Buffer::as_entire_binding)))
            .map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource })
            .collect();
        let descriptor = wgpu::BindGroupDescriptor {
            label: None,
            layout: &step.kernel.layout,
            entries: &entries,
        };
        let scope = self.gpu.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let bindings = self.gpu.device.create_bind_group(&descriptor);
        ensure!(
            crate::adapter::ready(scope.pop()).is_none(),
            Memory,
            "out of GPU memory for a bind group"
        );
        Ok(bindings)
    }

    /// Allocates the slots and hands each step to `emit`. Returns the slots after the inputs.
    fn record(
        &self,
        stream: &mut Stream,
        inputs: &[&Block],
        mut emit: impl FnMut(&mut Stream, Dispatch) -> Result<()>,
    ) -> Result<Vec<Block>> {
        let fits = |(block, &size): (&&Block, &u64)| {
            std::ptr::eq(block.gpu, self.gpu) && block.size >= size
        };
        ensure!(
            inputs.len() == self.inputs && inputs.iter().zip(&self.sizes).all(fits),
            Value,
            "expected {} buffers of this device, as large as they were planned",
            self.inputs
        );
        let history = &mut *lock(&self.history);
        let mut own = Vec::with_capacity(self.sizes.len() - self.inputs);
        for (&size, earlier) in self.sizes.iter().zip(&mut history.blocks).skip(self.inputs) {
            let block = self.gpu.allocate(stream, size, earlier)?;
            if !earlier.contains(&block.id) {
                earlier.truncate(REMEMBERED - 1);
                earlier.insert(0, block.id);
            }
            own.push(block);
        }
        let blocks: Vec<&Block> = inputs.iter().copied().chain(&own).collect();
        for ((step, offset), known) in self.steps.iter().zip(&mut history.bindings) {
            let used = || step.slots.iter().flatten().map(|&slot| blocks[slot]);
            let ids = || used().map(|block| block.id);
            let bindings = match known.iter().find(|(key, _)| ids().eq(key.iter().copied())) {
                Some((_, bindings)) => bindings.clone(),
                None => {
                    let bindings = self.bind(step, *offset, &blocks)?;
                    known.truncate(REMEMBERED - 1);
                    known.push_front((ids().collect(), bindings.clone()));
                    bindings
                }
            };
            used().for_each(|block| block.last_batch.store(stream.batch, Ordering::Relaxed));
            emit(
                stream,
                Dispatch { pipeline: step.kernel.pipeline.clone(), bindings, grid: step.grid },
            )?;
        }
        Ok(own)
    }

    /// Waits for the steps that were recorded, if any of them can fail, and clears their report.
    fn take_fault(&self, stream: &mut Stream) -> Result<Option<Fault>> {
        let mut bytes = [0; FAULT_BYTES as usize];
        if self.can_fault {
            stream.download(self.gpu, &self.gpu.fault, 0, &mut bytes)?;
        }
        let word = |position: usize| u32::from_le_bytes(bytes.as_chunks().0[position]);
        if word(0) == 0 {
            return Ok(None);
        }
        stream.submit(self.gpu, |encoder| encoder.clear_buffer(&self.gpu.fault, 0, None))?;
        Ok(Some((word(1), word(2), word(3))))
    }

    /// Queues the steps. The stream stays locked until a fault is read, so it is this run's own.
    pub fn run(&self, inputs: &[&Block], flush: bool) -> Result<(Vec<Block>, Option<Fault>)> {
        let stream = &mut *self.gpu.stream()?;
        let own = self.record(stream, inputs, |stream, dispatch| stream.push(self.gpu, dispatch));
        let fault = self.take_fault(stream)?;
        if flush {
            stream.flush(self.gpu)?;
        }
        let mut own: Vec<_> = own?.into_iter().map(Some).collect();
        let outputs = self.outputs.iter().filter_map(|slot| own[slot - self.inputs].take());
        Ok((outputs.collect(), fault))
    }

    /// Runs the steps and returns the seconds that each took, by the GPU's clock if it has one.
    pub fn profile(&self, inputs: &[&Block]) -> Result<(Vec<f64>, Option<Fault>)> {
        let (gpu, stream) = (self.gpu, &mut *self.gpu.stream()?);
        let mut dispatches = Vec::new();
        let _own = self.record(stream, inputs, |_, dispatch| {
            dispatches.push(dispatch);
            Ok(())
        })?;
        stream.synchronize(gpu)?;
        let mut seconds = Vec::new();
        if gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            for chunk in dispatches.chunks(wgpu::QUERY_SET_MAX_QUERIES as usize / 2) {
                seconds.extend(time_on_device(gpu, stream, chunk)?);
            }
        } else {
            for dispatch in dispatches {
                let start = std::time::Instant::now();
                stream.push(gpu, dispatch)?;
                stream.synchronize(gpu)?;
                seconds.push(start.elapsed().as_secs_f64());
            }
        }
        Ok((seconds, self.take_fault(stream)?))
    }
}

fn time_on_device(gpu: &Gpu, stream: &mut Stream, dispatches: &[Dispatch]) -> Result<Vec<f64>> {
    let count = 2 * dispatches.len() as u32;
    let descriptor =
        wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count };
    let query_set = &gpu.device.create_query_set(&descriptor);
    let mut bytes = vec![0; 8 * count as usize];
    let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
    let resolved = create_buffer(&gpu.device, bytes.len() as u64, usage)?;
    stream.submit(gpu, |encoder| {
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
    stream.download(gpu, &resolved, 0, &mut bytes)?;
    let ticks: Vec<u64> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    let tick = f64::from(gpu.queue.get_timestamp_period()) * 1e-9;
    // A pass may start before the one ahead of it has drained, so count from that one's end.
    let mut clock = 0;
    let elapsed = |pair: &[u64]| {
        let start = pair[0].max(std::mem::replace(&mut clock, pair[1]));
        pair[1].saturating_sub(start) as f64 * tick
    };
    Ok(ticks.chunks(2).map(elapsed).collect())
}
