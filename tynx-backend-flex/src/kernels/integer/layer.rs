//! Convolutions and products of codes: their operands, laid out for the kernels.

use tynx_burn::{Buffers, DType, Op, Result, Settings, Spec, Specs, Window, bail, ensure};

use super::depthwise::Depthwise;
use super::filters::{Filters, signing};
use super::image::{Geometry, Image, expect_image};
use super::panels::Panels;
use super::product::{Columns, Product};
use super::rows::Rows;
use super::sink::{Joining, Output, Sink};
use crate::axis::Axis;
use crate::memory::{Block, Element};
use crate::primitives::{Primitive, expect, one};
use crate::simd::ints::layout;
use crate::tensor::{Tensor, channels_last};
use crate::threads::{self, parallel_ranges, parallel_rows};

/// With `SCALED`, the sums go on to a scale, a bias and an [`Output`].
#[derive(Debug)]
pub struct Layer<const CONV: bool, const SCALED: bool> {
    window: Option<(Window, usize)>,
    output: Output,
    joining: Option<Joining>,
}

impl<const CONV: bool, const SCALED: bool> Primitive for Layer<CONV, SCALED> {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        Ok(Self {
            window: if CONV { Some((settings.window()?, settings.size("groups")?)) } else { None },
            output: if SCALED { Output::parse(settings)? } else { Output::SUMS },
            joining: Joining::parse(settings).ok(),
        })
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let [x, weight, x_zero, weight_zero, rest @ ..] = inputs else {
            bail!(Value, "expected at least 4 operands, got {}", inputs.len())
        };
        let floats = [x, weight].map(|codes| Spec::new(&codes.shape, DType::F32));
        let op = match &self.window {
            Some((window, groups)) => {
                expect_image(x)?;
                Op::Conv { window: Box::new(window.clone()), groups: *groups }
            }
            None => Op::Matmul,
        };
        let shape = op.infer(&floats.each_ref())?.swap_remove(0).shape;
        let channels = [shape[if CONV { 1 } else { shape.len() - 1 }]];
        for codes in [x, weight] {
            let is_byte = matches!(codes.dtype, DType::U8 | DType::I8);
            ensure!(is_byte && codes.count() > 0, Type, "expected some 8-bit codes, got {codes}");
        }
        expect("x_zero", x_zero, &[], x.dtype)?;
        expect("weight_zero", weight_zero, &channels[..weight_zero.rank().min(1)], weight.dtype)?;
        match (SCALED, rest) {
            (false, []) => {}
            (true, [scale, bias, residual @ ..]) if residual.len() <= self.joining.iter().len() => {
                expect("a scale", scale, &channels, DType::F32)?;
                expect("a bias", bias, &channels, DType::F32)?;
                residual
                    .iter()
                    .try_for_each(|codes| expect("a residual", codes, &shape, DType::U8))?;
            }
            _ => bail!(Value, "expected other operands or settings, got {} operands", inputs.len()),
        }
        Ok([Spec::new(&shape, self.output.dtype)].into())
    }

    fn flops(&self, inputs: &[&Spec], output: &Spec) -> f64 {
        let [x, weight] = [inputs[0], inputs[1]];
        let depth = if CONV { weight.count() / weight.shape[0] } else { x.shape[x.rank() - 1] };
        2.0 * output.count() as f64 * depth as f64
    }

    fn run(&self, inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let (spec, rank) = (&outputs[0], outputs[0].rank());
        let order = if CONV { channels_last(rank) } else { (0..rank).collect() };
        let result = Tensor::empty_in(spec, order.iter().copied())?;
        let residual = inputs.get(6).map(|codes| codes.clone().dense_in(&order)).transpose()?;
        let sink = Sink::new(&result, self.output, residual.as_ref().zip(self.joining));

        let dense = |index: usize| inputs.get(index).cloned().map(Tensor::contiguous).transpose();
        let (scales, biases) = (dense(4)?, dense(5)?);
        let (x, weight, zeros) = (&inputs[0], &inputs[1], inputs[3].clone().contiguous()?);
        let (zeros, flip) = (zeros.memory::<u8>(), signing(weight));
        let channels = spec.shape[if CONV { 1 } else { rank - 1 }];
        let zeros: Vec<i32> = match zeros.iter().fold(0, |any, zero| any | (zero ^ flip)) {
            0 => Vec::new(),
            _ => zeros
                .iter()
                .cycle()
                .take(channels)
                .map(|zero| ((zero ^ flip) as i8).into())
                .collect(),
        };
        let [scales, biases] =
            [&scales, &biases].map(|x| x.as_ref().map_or(&[][..], Tensor::memory));
        let call = Call { x, weight, x_zero: inputs[2].memory::<u8>()[0], sink, spec };
        let columns = Columns { zeros: &zeros, scales, biases };
        match &self.window {
            Some((window, groups)) => call.conv(window, *groups, columns)?,
            None => call.matmul(columns)?,
        }
        Ok(one(result))
    }
}

/// Its shape rule is that of a layer without a window or a scale.
pub fn matmul_integer(inputs: Buffers<Tensor>, spec: &Spec) -> Result<Tensor> {
    let layer = Layer::<false, false> { window: None, output: Output::SUMS, joining: None };
    Ok(layer.run(inputs, std::slice::from_ref(spec))?.swap_remove(0))
}

/// Operands that [`Layer::infer`] has passed, and the sink of a new result of `spec`.
struct Call<'a> {
    x: &'a Tensor,
    weight: &'a Tensor,
    x_zero: u8,
    sink: Sink,
    spec: &'a Spec,
}

/// Whole padded images with the channels last, and a word to spare.
fn padded<T: Element + From<u8>>(
    image: Image,
    [batch, height, width]: [usize; 3],
    before: [usize; 2],
) -> Result<Block> {
    let row = width * image.channels;
    let mut block =
        Block::new((batch * height).saturating_mul(row * size_of::<T>()).saturating_add(4))?;
    parallel_rows(&mut block.slice_mut::<T>()[..batch * height * row], row, 1, |first, rows| {
        for (index, out) in (first..).zip(rows.chunks_exact_mut(row)) {
            let y = index % height;
            // SAFETY: the caller holds the tensor, which has `batch` images.
            unsafe { image.copy_rows(index / height, y..y + 1, (before, width), out) };
        }
    });
    Ok(block)
}

/// The codes as the kernel reads them, in a copy if they aren't so already.
fn readable(
    x: &Tensor,
    image: Image,
    sizes: [usize; 3],
    before: [usize; 2],
    fits: bool,
) -> Result<Option<Block>> {
    match layout().per_word {
        4 if fits && x.dtype() == DType::U8 && x.is_dense_in(&channels_last(x.rank())) => Ok(None),
        4 => padded::<u8>(image, sizes, before).map(Some),
        _ => padded::<u16>(image, sizes, before).map(Some),
    }
}

impl Call<'_> {
    fn conv(&self, window: &Window, groups: usize, columns: Columns) -> Result<()> {
        let Self { x, weight, sink, spec, .. } = *self;
        let geometry = Geometry::new(&x.spec, &weight.shape()[2..], window, spec);
        let Geometry { kernel, strides, dilations, before, output, .. } = geometry;
        let (image, batch, depth) = (Image::new(x, self.x_zero), x.shape()[0], weight.shape()[1]);
        let (channels, taps) = (image.channels, kernel[0] * kernel[1]);
        let filters = Filters {
            start: 0,
            stride: weight.strides[0],
            taps: weight.axis(2..weight.rank()),
            channels: weight.dim(1),
        };
        if depth == 1 && weight.shape()[0] == groups && groups > 1 {
            // SAFETY: the filters are the weight's own axes, one for each channel.
            let packed = unsafe { filters.taps(weight, channels) }?;
            // SAFETY: the sink is the new result's, whose shape gave the geometry.
            unsafe {
                Depthwise { image, geometry, weights: packed.slice(), columns, sink }.run(batch)
            };
            return Ok(());
        }

        // Without groups or dilation, a row of the window is one run of memory.
        let run = if groups == 1 && dilations[1] == 1 { kernel[1] } else { 1 };
        let panels = Panels {
            layout: layout(),
            groups,
            columns: weight.shape()[0] / groups,
            segments: taps / run,
            segment: run * depth,
        };
        // SAFETY: the filters are the weight's own axes.
        let packed = unsafe { filters.panels(weight, panels) }?;

        let reach = [0, 1].map(|axis| geometry.reach(axis, output[axis]));
        let fits = !geometry.has_padding() && panels.segment.is_multiple_of(4);
        let copy = readable(x, image, [batch, reach[0], reach[1]], before, fits)?;
        let [height, width] = if copy.is_some() { reach } else { geometry.size };
        let (size, start) = (4 / panels.layout.per_word, copy.as_ref().map_or(x.ptr(), Block::ptr));
        let (pixel, row) = (channels * size, width * channels * size);
        let place = |tap: usize| {
            tap / kernel[1] * dilations[0] * row + tap % kernel[1] * dilations[1] * pixel
        };
        let segments: Vec<_> = (0..taps).step_by(run).map(place).collect();
        let rows = Rows {
            start,
            counts: [batch, output[0], output[1]],
            strides: [height * row, strides[0] * row, strides[1] * pixel],
            segments: &segments,
            group_stride: depth * size,
            zero: image.zero.into(),
        };
        // SAFETY: each window lies in the padded images, and the sink is the new result's.
        unsafe { Product { rows, panels, packed: &packed, columns, sink, first: 0 }.run() };
        Ok(())
    }

    fn matmul(&self, columns: Columns) -> Result<()> {
        let Self { x, weight, sink, spec, .. } = *self;
        let (rank, depth) = (spec.rank(), x.shape()[x.rank() - 1]);
        let is_matrix = weight.shape()[..weight.rank() - 2].iter().all(|&size| size == 1);
        let (total, width) = (spec.count() / spec.shape[rank - 1], spec.shape[rank - 1]);
        let height = if is_matrix { total } else { spec.shape[rank - 2] };

        let shape = [&spec.shape[..rank - 1], &[depth]].concat();
        let x = x.clone().expand(&shape).reshape(&[1, total, depth])?.permute(&[0, 2, 1]);
        let image = Image::new(&x, self.x_zero);
        let copy = readable(&x, image, [1, 1, total], [0; 2], depth.is_multiple_of(4))?;
        let panels =
            Panels { layout: layout(), groups: 1, columns: width, segments: 1, segment: depth };
        let row = depth * 4 / panels.layout.per_word;
        let entries = Axis::new(
            (0..rank - 2).map(|axis| (spec.shape[axis], weight.broadcast_stride(axis, rank))),
        );
        let filters = |entry| Filters {
            start: entries.offset(entry),
            stride: weight.strides[weight.rank() - 1],
            taps: Axis::strided(1, 1),
            channels: weight.dim(weight.rank() - 2),
        };
        let multiply = |entry: usize, packed: &Block| {
            let start =
                copy.as_ref().map_or(x.ptr::<u8>(), Block::ptr).wrapping_add(entry * height * row);
            let (counts, zero) = ([1, 1, height], image.zero.into());
            let rows =
                Rows { start, counts, strides: [0, 0, row], segments: &[0], group_stride: 0, zero };
            // SAFETY: these are the rows of this entry alone, in the codes and in the new result.
            unsafe {
                Product { rows, panels, packed, columns, sink, first: entry * height * width }.run()
            };
        };
        if is_matrix {
            // SAFETY: the filters are the weight's last two axes, and any others are of size 1.
            multiply(0, &*unsafe { filters(0).panels(weight, panels) }?);
            return Ok(());
        }
        let count = total / height;
        let cost = if count < threads::count() { 0 } else { depth * width * (1 + height / 32) };
        parallel_ranges(count, cost, |entries| {
            for entry in entries {
                // SAFETY: the filters are the last two axes of one of the weight's matrices.
                let packed = unsafe { filters(entry).pack(weight, &panels) };
                // Tasks return nothing, so a failure unwinds to the guard, which raises it as it is.
                multiply(
                    entry,
                    &packed.unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error))),
                );
            }
        });
        Ok(())
    }
}
