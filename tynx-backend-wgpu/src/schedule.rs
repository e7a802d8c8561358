//! A list of launches over numbered slots of memory, run with one call.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::Mutex;

use tynx_burn::{Result, bail, ensure};
use wgpu::BufferUsages;

use crate::dispatch::Dispatch;
use crate::gpu::{Block, FAULT_BYTES, Gpu, Work};
use crate::kernel::Kernel;
use crate::stream::Stream;
use crate::timing::time_each;
use crate::transfer::Part;
use crate::waiting::lock;

/// How many blocks each slot, and bind groups each launch, remembers. A training step's results are
/// the next step's inputs, so its buffers alternate.
const REMEMBERED: usize = 6;
/// A run that waits for its faults also reads this many outputs, of as few bytes as a fault has:
/// a token or a loss is about to be asked for.
const READ_ALONG: usize = 4;

pub struct Launch {
    pub kernel: Kernel,
    /// The slot behind each storage binding. `None` is the fault buffer.
    pub slots: Vec<Option<usize>>,
    pub parameters: Vec<u32>,
    pub grid: [u32; 3],
    /// An estimate, which errs on the long side.
    pub seconds: f32,
}

/// What a kernel reported: the site of the failed check, and the value's two words.
pub type Fault = (u32, u32, u32);

pub struct Schedule {
    gpu: &'static Gpu,
    /// The bytes of each slot. The inputs come first.
    sizes: Vec<u64>,
    inputs: usize,
    /// The inputs that it writes to.
    overwritten: Vec<usize>,
    outputs: Vec<usize>,
    /// Each with the offset of its parameters.
    launches: Vec<(Launch, u64)>,
    parameters: wgpu::Buffer,
    can_fault: bool,
    history: Mutex<History>,
}

/// The blocks of earlier runs. Asking for them again keeps the bind groups valid.
struct History {
    blocks: Vec<Vec<u64>>,
    bindings: Vec<VecDeque<(Vec<u64>, wgpu::BindGroup)>>,
}

impl Schedule {
    pub fn new(
        gpu: &'static Gpu,
        sizes: Vec<u64>,
        inputs: usize,
        overwritten: Vec<usize>,
        outputs: Vec<usize>,
        launches: Vec<Launch>,
    ) -> Result<Self> {
        gpu.driver.check()?;
        let own = inputs..sizes.len();
        ensure!(
            inputs <= sizes.len() && outputs.iter().all(|slot| own.contains(slot)),
            Value,
            "an output is not a slot of its own"
        );
        ensure!(
            overwritten.iter().all(|&slot| slot < inputs),
            Value,
            "only inputs are overwritten"
        );
        let alignment = gpu.driver.limits.min_uniform_buffer_offset_alignment as usize;
        let (mut bytes, mut offsets) = (Vec::new(), Vec::new());
        for launch in &launches {
            let valid = |(slot, &written): (&Option<usize>, &bool)| {
                slot.is_none_or(|slot| {
                    own.contains(&slot)
                        || slot < inputs && (!written || overwritten.contains(&slot))
                })
            };
            ensure!(
                launch.slots.len() == launch.kernel.writes.len()
                    && launch.slots.iter().zip(&launch.kernel.writes).all(valid),
                Value,
                "a launch's slots do not fit its kernel"
            );
            let most = gpu.driver.limits.max_compute_workgroups_per_dimension;
            ensure!(
                launch.grid.iter().all(|&count| count <= most),
                Value,
                "a launch has too many workgroups"
            );
            offsets.push(bytes.len() as u64);
            bytes.extend(launch.parameters.iter().flat_map(|word| word.to_le_bytes()));
            bytes.resize(bytes.len().next_multiple_of(alignment), 0);
        }
        let usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
        let parameters = gpu.driver.create_buffer(bytes.len().max(16) as u64, usage)?;
        gpu.work()?.stream.write(&parameters, &bytes)?;
        let history = History {
            blocks: vec![Vec::new(); sizes.len()],
            bindings: vec![VecDeque::new(); launches.len()],
        };
        Ok(Self {
            can_fault: launches.iter().any(|launch| launch.slots.contains(&None)),
            launches: launches.into_iter().zip(offsets).collect(),
            history: Mutex::new(history),
            gpu,
            sizes,
            inputs,
            overwritten,
            outputs,
            parameters,
        })
    }

    fn bind(
        &self,
        launch: &Launch,
        offset: u64,
        blocks: &[&Block],
        faults: &wgpu::Buffer,
    ) -> Result<wgpu::BindGroup> {
        let size = NonZeroU64::new(4 * launch.parameters.len() as u64);
        let uniform = wgpu::BindingResource::Buffer(wgpu::BufferBinding {
            buffer: &self.parameters,
            offset,
            size,
        });
        let buffers =
            launch.slots.iter().map(|slot| slot.map_or(faults, |slot| blocks[slot].buffer()));
        let entries: Vec<_> = (0..)
            .zip([uniform].into_iter().chain(buffers.map(wgpu::Buffer::as_entire_binding)))
            .map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource })
            .collect();
        let descriptor = wgpu::BindGroupDescriptor {
            label: None,
            layout: &launch.kernel.layout,
            entries: &entries,
        };
        let driver = self.gpu.driver;
        match driver.if_room(|| driver.device.create_bind_group(&descriptor)) {
            Some(bindings) => Ok(bindings),
            None => bail!(Memory, "out of GPU memory for a bind group"),
        }
    }

    /// Allocates the slots after the inputs, and binds each launch.
    fn record(
        &self,
        stream: &mut Stream,
        inputs: &[&Block],
        report: Option<&Block>,
    ) -> Result<(Vec<Block>, Vec<Dispatch>)> {
        ensure!(
            report.is_none_or(|block| block.holds(self.gpu, FAULT_BYTES)),
            Value,
            "expected a buffer of this device for the faults"
        );
        let faults = report.map_or(&self.gpu.fault, Block::buffer);
        let fits = |(block, &size): (&&Block, &u64)| block.holds(self.gpu, size);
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
            if !earlier.contains(&block.id()) {
                earlier.truncate(REMEMBERED - 1);
                earlier.insert(0, block.id());
            }
            own.push(block);
        }
        let blocks: Vec<&Block> = inputs.iter().copied().chain(&own).collect();
        let mut dispatches = Vec::with_capacity(self.launches.len());
        for ((launch, offset), known) in self.launches.iter().zip(&mut history.bindings) {
            let id = |slot: &Option<usize>| slot.map(|slot| blocks[slot]).or(report).map(Block::id);
            let ids = || launch.slots.iter().map(|slot| id(slot).unwrap_or(0));
            let bindings = match known.iter().find(|(key, _)| ids().eq(key.iter().copied())) {
                Some((_, bindings)) => bindings.clone(),
                None => {
                    let bindings = self.bind(launch, *offset, &blocks, faults)?;
                    known.truncate(REMEMBERED - 1);
                    known.push_front((ids().collect(), bindings.clone()));
                    bindings
                }
            };
            let Launch { kernel, grid, seconds, .. } = launch;
            let pipeline = kernel.pipeline.clone();
            dispatches.push(Dispatch { pipeline, bindings, grid: *grid, seconds: *seconds });
        }
        self.overwritten.iter().for_each(|&slot| lock(&inputs[slot].on_host).clear());
        Ok((own, dispatches))
    }

    /// Waits for the launches that were recorded, if any of them can fail, and clears their report.
    fn take_fault(&self, work: &mut Work, own: &[Block]) -> Result<Option<Fault>> {
        if !self.can_fault {
            return Ok(None);
        }
        let small = self.outputs.iter().filter(|&&slot| self.sizes[slot] <= FAULT_BYTES);
        let mut along: Vec<_> = small
            .map(|&slot| (&own[slot - self.inputs], [0; FAULT_BYTES as usize]))
            .take(READ_ALONG)
            .collect();
        let mut bytes = [0; FAULT_BYTES as usize];
        let others = along.iter_mut().map(|(block, bytes)| (block.buffer(), bytes));
        let parts = others.chain([(&self.gpu.fault, &mut bytes)]);
        work.download(
            parts
                .map(|(buffer, bytes)| Part { buffer, offset: 0, bytes: &mut bytes[..] })
                .collect(),
        )?;
        along.into_iter().for_each(|(block, bytes)| *lock(&block.on_host) = bytes.into());
        let word = |position: usize| u32::from_le_bytes(bytes.as_chunks().0[position]);
        if word(0) == 0 {
            return Ok(None);
        }
        work.stream.submit(|encoder| encoder.clear_buffer(&self.gpu.fault, 0, None))?;
        Ok(Some((word(1), word(2), word(3))))
    }

    /// Queues the launches. The stream stays locked until a fault is read, so it is this run's own.
    ///
    /// Given a `report`, faults go there instead, for the caller to read, and nothing waits.
    pub fn run(
        &self,
        inputs: &[&Block],
        flush: bool,
        report: Option<&Block>,
    ) -> Result<(Vec<Block>, Option<Fault>)> {
        let work = &mut *self.gpu.work()?;
        let (own, dispatches) = self.record(&mut work.stream, inputs, report)?;
        work.stream.push_all(dispatches)?;
        inputs
            .iter()
            .copied()
            .chain(&own)
            .chain(report)
            .for_each(|block| block.mark_used(work.stream.batch()));
        let fault = if report.is_some() { None } else { self.take_fault(work, &own)? };
        if flush {
            work.stream.flush()?;
        }
        let mut own: Vec<_> = own.into_iter().map(Some).collect();
        let outputs = self.outputs.iter().filter_map(|slot| own[slot - self.inputs].take());
        Ok((outputs.collect(), fault))
    }

    /// Runs the launches and returns the seconds that each took.
    pub fn profile(&self, inputs: &[&Block]) -> Result<(Vec<f64>, Option<Fault>)> {
        let work = &mut *self.gpu.work()?;
        let (own, dispatches) = self.record(&mut work.stream, inputs, None)?;
        Ok((time_each(work, dispatches)?, self.take_fault(work, &own)?))
    }
}
