//! Sends each primitive to a tuned kernel, or else to Burn Flex.

use burn_flex::Flex;
use smallvec::SmallVec;
use tynx_burn::{
    Buffers, BurnEngine, DType, Dims, Engine, Graph, Op, Own, Result, Scalar, Settings, Spec, Step,
};

use crate::kernels::conv::bands::{self, Convolution};
use crate::kernels::copy::copy;
use crate::kernels::elementwise::{self, Function, Link, bits};
use crate::kernels::epilogue::Epilogue;
use crate::kernels::rows::{self, Softmax};
use crate::kernels::{
    adam, attention, bfloat, concat, conv, matmul, movement, pool, random, reduce,
};
use crate::kernels::{blend, integer, numbers, ranking, scan, scatter};
use crate::memory::{self, Block, out_of_memory};
use crate::plan::{Fused, Layer, plan};
use crate::tensor::{Tensor, dense_strides};
use crate::threads::{self, parallel_rows};
use crate::{primitives, simd};

/// About 20 µs of arithmetic, or of bytes moved.
const BRIEF_WORK: f64 = 100_000.0;

pub struct Cpu {
    burn: BurnEngine<Flex>,
}

#[inline]
fn one(result: Tensor) -> Buffers<Tensor> {
    let mut results = Buffers::new();
    results.push(result);
    results
}

/// Moves out the first `N` operands.
#[inline]
fn first<const N: usize>(inputs: Buffers<Tensor>) -> [Tensor; N] {
    let mut inputs = inputs.into_iter();
    std::array::from_fn(|_| inputs.next().expect("the shape rule counts the operands"))
}

/// A product or a convolution, whose `inputs` go on with what the flags say.
fn layer(
    op: &Op,
    mut inputs: Buffers<Tensor>,
    [bias, residual]: [bool; 2],
    mut epilogue: Epilogue,
    spec: &Spec,
) -> Result<Tensor> {
    epilogue.residual = if residual { inputs.pop() } else { None };
    epilogue.bias = if bias { inputs.pop() } else { None };
    let (x, weight) = (&inputs[0], &inputs[1]);
    let product = if bfloat::takes(x.dtype()) { bfloat::matmul } else { matmul::matmul };
    match op {
        Op::Conv { window, groups } => {
            conv::conv(x.clone(), weight, window, *groups, epilogue, spec)
        }
        Op::ConvInputGrad { window, groups, .. } => {
            conv::conv_input_grad(x.clone(), weight, window, *groups, epilogue, spec)
        }
        // A depth that is bound at run time may be 0, and the sums are then those of one zero.
        _ if x.spec.count() == 0 => {
            let zeros = |x: &Tensor, depth: usize| {
                let mut spec = x.spec.clone();
                spec.shape[x.rank() - depth] = 1;
                Tensor::full(&spec, Scalar::Int(0))
            };
            product(&zeros(x, 1)?, &zeros(weight, 2)?, epilogue, spec)
        }
        _ => product(x, weight, epilogue, spec),
    }
}

/// Convolutions that each read the one before: in bands, if their sizes suit that.
fn series(layers: &[Layer], inputs: Buffers<Tensor>) -> Result<Tensor> {
    let mut operands = inputs.into_iter();
    let mut next = || operands.next().expect("the plan counts the operands");
    let (x, mut all) = (next(), Vec::<Convolution>::new());
    for Layer { op, bias, residual, activation, .. } in layers {
        let Op::Conv { window, groups } = op else { unreachable!("only convolutions are joined") };
        let (weight, bias, residual) = (next(), bias.then(&mut next), residual.then(&mut next));
        let image = all.last().map_or(&x.spec, |last| &last.result);
        let result = op.infer(&[image, &weight.spec])?.swap_remove(0);
        let epilogue = Epilogue { bias, residual, activation: *activation, function: None };
        all.push(Convolution { weight, window, groups: *groups, epilogue, result });
    }
    if bands::suit(&x, &all) {
        return bands::convolve(&x, &mut all);
    }
    all.into_iter().try_fold(x, |x, own| match own.result.count() {
        0 => Tensor::empty(&own.result),
        _ => conv::conv(x, &own.weight, own.window, own.groups, own.epilogue, &own.result),
    })
}

impl Cpu {
    pub fn new() -> Self {
        Self { burn: BurnEngine::new(Default::default(), memory::capacity()) }
    }

    /// Runs a required primitive that has no tuned kernel, on copies of the operands.
    fn run_on_burn(&self, op: &Op, inputs: Buffers<Tensor>, spec: &Spec) -> Result<Tensor> {
        // Burn aborts when memory runs out, so first see that there is room for its temporaries.
        let room = inputs
            .iter()
            .map(|x| x.spec.count())
            .fold(spec.count(), usize::saturating_add)
            .saturating_mul(32);
        if room > 1 << 20 {
            let mut probe = Vec::<u8>::new();
            probe.try_reserve_exact(room).map_err(|_| out_of_memory(room))?;
            std::hint::black_box(&probe);
        }
        let upload = |x: Tensor| match x.spec.count() {
            0 => self.burn.upload(&x.spec, &[]),
            _ => x.contiguous().and_then(|x| self.burn.upload(&x.spec, x.memory())),
        };
        let inputs = inputs.into_iter().map(upload).collect::<Result<_>>()?;
        let results = self.burn.run(op, inputs, std::slice::from_ref(spec))?;
        let mut result = Tensor::empty(spec)?;
        self.burn.download(&results[0], result.memory_mut())?;
        Ok(result)
    }

    /// Runs a primitive on 16-bit floats through its float32 kernel.
    fn run_widened(
        &self,
        op: &Op,
        inputs: Buffers<Tensor>,
        outputs: &[Spec],
    ) -> Result<Buffers<Tensor>> {
        let wide = |dtype: DType| if dtype.is_half() { DType::F32 } else { dtype };
        let convert = |dtype: DType, x: Tensor| {
            if x.dtype() == dtype { Ok(x) } else { elementwise::convert(x, dtype) }
        };
        let inputs =
            inputs.into_iter().map(|x| convert(wide(x.dtype()), x)).collect::<Result<_>>()?;
        let specs: Vec<Spec> =
            outputs.iter().map(|spec| Spec::new(&spec.shape, wide(spec.dtype))).collect();
        self.run(op, inputs, &specs)?
            .into_iter()
            .zip(outputs)
            .map(|(x, spec)| convert(spec.dtype, x))
            .collect()
    }

    /// Runs a primitive that has one result.
    #[inline]
    fn run_single(&self, op: &Op, mut inputs: Buffers<Tensor>, spec: &Spec) -> Result<Tensor> {
        // Only a scatter can fail and yet have no elements.
        if spec.count() == 0 && !matches!(op, Op::Scatter { .. }) {
            return Tensor::empty(spec);
        }
        if let Op::Concat { axis } = op {
            return concat::concat(&inputs, *axis, spec);
        }
        if spec.count() == 0 || inputs.iter().any(|x| x.spec.count() == 0) {
            return self.run_on_burn(op, inputs, spec);
        }
        let dtype = inputs.last().map_or(spec.dtype, Tensor::dtype);
        if matches!(op, Op::Cast { .. }) && dtype == spec.dtype {
            return Ok(inputs.swap_remove(0));
        }
        if bits::takes(op, &inputs, spec) {
            return bits::run(op, &inputs, spec);
        }
        if let Some(function) = Function::of(op, dtype) {
            return elementwise::run(&[Link { function, slots: [0, 1, 2] }], &mut inputs, spec);
        }
        if elementwise::numbers::takes(op, dtype, spec.dtype) {
            return elementwise::numbers::run(op, &inputs, spec);
        }
        let float = dtype == DType::F32;
        macro_rules! with {
            (|$($operand:ident),+| $result:expr) => {{
                let [$($operand),+] = first(inputs);
                $result
            }};
        }
        match op {
            Op::Full { value, .. } => Tensor::full(spec, *value),
            Op::Arange { .. } => {
                let mut result = Tensor::empty(spec)?;
                result
                    .memory_mut::<i64>()
                    .iter_mut()
                    .zip(0..)
                    .for_each(|(out, index)| *out = index);
                Ok(result)
            }
            Op::Reshape { shape } => with!(|x| x.reshape(shape)),
            Op::Permute { axes } => with!(|x| Ok(x.permute(axes))),
            Op::Expand { shape } => with!(|x| Ok(x.expand(shape))),
            Op::Flip { axes } => with!(|x| Ok(x.flip(axes))),
            Op::Slice { starts, sizes, steps } => {
                with!(|x| Ok((0..spec.rank()).fold(x, |x, axis| x.narrow(
                    axis,
                    starts[axis],
                    sizes[axis],
                    steps[axis]
                ))))
            }
            Op::SliceAssign { starts, steps } => {
                with!(|x, update| movement::slice_assign(x, &update, starts, steps))
            }
            Op::Pad { before, value, .. } => movement::pad(&inputs[0], before, *value, spec),
            Op::Gather { axis } => with!(|x, indices| movement::gather(&x, indices, *axis, spec)),
            Op::Take { axis } => with!(|x, indices| movement::take(&x, indices, *axis, spec)),
            Op::Cumsum { axis } if scan::takes(dtype) => with!(|x| scan::cumsum(x, *axis, spec)),
            Op::Argsort { axis, descending } if ranking::fits(&inputs[0].spec, *axis) => {
                with!(|x| ranking::first_positions(x, *axis, *descending, spec))
            }
            Op::Scatter { axis, combine } if scatter::takes(*combine, dtype) => {
                with!(|x, indices, updates| scatter::scatter(x, indices, updates, *axis, *combine))
            }
            Op::Reduce { kind, axes, .. } if numbers::takes(dtype) => {
                with!(|x| numbers::reduce::reduce(*kind, x, axes, spec))
            }
            Op::Argmax { axis } | Op::Argmin { axis } if numbers::takes(dtype) => {
                let greatest = matches!(op, Op::Argmax { .. });
                with!(|x| numbers::reduce::first_extreme(x, *axis, greatest, spec))
            }
            Op::Matmul if numbers::takes(dtype) => {
                with!(|a, b| numbers::matmul::matmul(a, b, spec))
            }
            Op::MatmulInteger => integer::layer::matmul_integer(inputs, spec),
            Op::RandomUniform { .. } => with!(|state| random::random_uniform(state, spec)),
            Op::Matmul if bfloat::takes(dtype) => {
                with!(|a, b| bfloat::matmul(&a, &b, Epilogue::default(), spec))
            }
            _ if dtype.is_half() && !matches!(op, Op::Cast { .. }) => {
                Ok(self.run_widened(op, inputs, std::slice::from_ref(spec))?.swap_remove(0))
            }
            _ if !float => self.run_on_burn(op, inputs, spec),

            Op::IndexAdd { axis } => {
                with!(|x, indices, updates| scatter::index_add(x, indices, updates, *axis))
            }
            Op::Reduce { kind, axes, .. } => with!(|x| reduce::reduce(*kind, x, axes, spec)),
            Op::Argmax { axis } => with!(|x| reduce::first_extreme(x, *axis, 1.0, spec)),
            Op::Argmin { axis } => with!(|x| reduce::first_extreme(x, *axis, -1.0, spec)),
            Op::Matmul | Op::Conv { .. } | Op::ConvInputGrad { .. } => {
                let bias = inputs.len() == 3;
                layer(op, inputs, [bias, false], Epilogue::default(), spec)
            }
            Op::ConvWeightGrad { window, groups, .. } => {
                with!(|g, x| conv::conv_weight_grad(g, x, window, *groups, spec))
            }
            Op::Softmax { axis } => rows::softmax(Softmax::Plain, inputs, *axis, spec),
            Op::LogSoftmax { axis } => rows::softmax(Softmax::Log, inputs, *axis, spec),
            Op::SoftmaxBackward { axis } => rows::softmax(Softmax::Backward, inputs, *axis, spec),
            Op::LayerNorm { eps } => rows::layer_norm(first(inputs), *eps as f32),
            Op::Attention { scale } => attention::attention(&inputs, *scale as f32, spec),
            Op::MaxPool { window, kernel } => with!(|x| pool::pool(x, false, kernel, window, spec)),
            Op::AvgPool { window, kernel } => with!(|x| pool::pool(x, true, kernel, window, spec)),
            Op::MaxPoolBackward { window, kernel } => {
                with!(|g, x| pool::pool_backward(g, Some(x), kernel, window, spec))
            }
            Op::AvgPoolBackward { window, kernel, .. } => {
                with!(|g| pool::pool_backward(g, None, kernel, window, spec))
            }
            _ => self.run_on_burn(op, inputs, spec),
        }
    }
}

impl Engine for Cpu {
    type Buffer = Tensor;
    type Fused = Fused;

    #[inline]
    fn supports(&self, _dtype: DType) -> bool {
        true
    }

    #[inline]
    fn max_buffer_bytes(&self) -> usize {
        self.burn.max_buffer_bytes()
    }

    fn upload(&self, spec: &Spec, bytes: &[u8]) -> Result<Tensor> {
        const LINE: usize = 64;
        let mut block = Block::new(bytes.len())?;
        let (lines, rest) = block.slice_mut::<u8>().as_chunks_mut::<LINE>();
        let fill = |first: usize, out: &mut [u8]| {
            let bytes = &bytes[first * LINE..][..out.len()];
            match spec.dtype {
                DType::Bool => {
                    out.iter_mut().zip(bytes).for_each(|(out, &byte)| *out = byte.min(1))
                }
                _ => out.copy_from_slice(bytes),
            }
        };
        fill(lines.len(), rest);
        parallel_rows(lines, 1, 8, |first, lines| fill(first, lines.as_flattened_mut()));
        Ok(Tensor::uploaded(spec, block))
    }

    /// Not wide integers, since another thread could change an index after it has been checked.
    unsafe fn borrow(
        &self,
        spec: &Spec,
        bytes: &[u8],
        owner: Box<dyn Send + Sync>,
    ) -> Option<Tensor> {
        let suits = bytes.as_ptr().addr().is_multiple_of(8)
            && match spec.dtype {
                DType::Bool => bits::are_bools(bytes),
                dtype => dtype.is_float() || dtype.size() < 4,
            };
        // SAFETY: the caller vouches for the lifetime.
        suits.then(|| unsafe { Tensor::borrowed(spec, bytes, owner) })
    }

    fn unshared(buffer: Tensor) -> Result<Tensor> {
        let order: Dims = (0..buffer.rank()).collect();
        buffer.into_writable(&order)
    }

    fn own_bytes(buffer: &mut Tensor) -> Option<&mut [u8]> {
        (buffer.is_contiguous() && buffer.is_exclusive(1)).then(|| buffer.memory_mut())
    }

    fn download(&self, buffer: &Tensor, bytes: &mut [u8]) -> Result<()> {
        assert!(bytes.len() == buffer.spec.bytes());
        if bytes.is_empty() {
            return Ok(());
        }
        if bytes.len() < 1 << 16 && buffer.is_contiguous() {
            bytes.copy_from_slice(buffer.memory());
            return Ok(());
        }
        assert!(bytes.as_ptr().addr().is_multiple_of(buffer.dtype().size()));
        // SAFETY: `bytes` is aligned, and holds the tensor's elements densely.
        unsafe {
            copy(buffer, bytes.as_mut_ptr(), &dense_strides(buffer.shape(), 0..buffer.rank()))
        };
        Ok(())
    }

    fn host_bytes(buffer: &Tensor) -> Option<&[u8]> {
        (buffer.spec.count() > 0 && buffer.is_contiguous()).then(|| buffer.memory())
    }

    /// Core decomposes the rest, and chains fuse `batch_norm` again.
    fn accepts(&self, op: &Op, inputs: &[&Spec]) -> bool {
        let any_dtype = matches!(
            op,
            Op::Pad { .. } | Op::Take { .. } | Op::MatmulInteger | Op::RandomUniform { .. }
        );
        let has_elements = |specs: SmallVec<[Spec; 1]>| specs.iter().all(|spec| spec.count() > 0);
        let may_be_empty = matches!(
            op,
            Op::RandomUniform { .. } | Op::ConvInputGrad { .. } | Op::AvgPoolBackward { .. }
        );
        (any_dtype || inputs[0].dtype == DType::F32 || inputs[0].dtype.is_half())
            && !matches!(op, Op::BatchNorm { .. })
            && inputs.iter().all(|spec| spec.count() > 0)
            && (!may_be_empty || op.infer(inputs).is_ok_and(has_elements))
    }

    #[inline]
    fn run(&self, op: &Op, inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        match op {
            Op::Own(own) => primitives::run(own, inputs, outputs),
            _ if outputs.len() > 1 && outputs[0].dtype.is_half() => {
                self.run_widened(op, inputs, outputs)
            }
            Op::LayerNormBackward { eps } => rows::layer_norm_backward(first(inputs), *eps as f32),
            Op::AttentionBackward { scale } => {
                attention::attention_backward(&inputs, *scale as f32, outputs)
            }
            Op::AdamUpdate => adam::adam(&inputs, &[]),
            _ => self.run_single(op, inputs, &outputs[0]).map(one),
        }
    }

    fn own_op(name: &str, settings: &dyn Settings) -> Result<Option<Own>> {
        primitives::parse(name, settings)
    }

    fn plan(&self, graph: &mut Graph<Tensor>) -> Result<Vec<Step<Fused>>> {
        Ok(plan(graph))
    }

    #[inline]
    fn run_fused(
        &self,
        kernel: &Fused,
        varying: Option<&Op>,
        mut inputs: Buffers<Tensor>,
        outputs: &[Spec],
        donated: &[bool],
    ) -> Result<Buffers<Tensor>> {
        match kernel {
            Fused::Chain(_) | Fused::Layer(_) | Fused::Blend(_) if outputs[0].count() == 0 => {
                Tensor::empty(&outputs[0]).map(one)
            }
            Fused::Chain(links) => elementwise::run(links, &mut inputs, &outputs[0]).map(one),
            Fused::Layer(fused) => {
                let epilogue = Epilogue {
                    activation: fused.activation,
                    function: fused.function,
                    ..Epilogue::default()
                };
                layer(
                    varying.unwrap_or(&fused.op),
                    inputs,
                    [fused.bias, fused.residual],
                    epilogue,
                    &outputs[0],
                )
                .map(one)
            }
            Fused::Series(layers) => series(layers, inputs).map(one),
            Fused::Blend(axis) => blend::blend(&inputs, *axis, &outputs[0]).map(one),
            Fused::Adam => adam::adam(&inputs, donated),
        }
    }

    #[inline]
    fn mark_stable(&self, buffer: &Tensor) {
        buffer.cache().mark_stable();
    }

    fn describe(&self) -> Vec<(String, String)> {
        let facts = [
            ("instruction set", simd::isa().name().to_string()),
            ("instruction sets available", simd::available().join(", ")),
            ("threads", threads::requested().to_string()),
        ];
        facts.map(|(name, value)| (name.to_string(), value)).into()
    }

    #[inline]
    fn is_brief(&self, work: f64) -> bool {
        work < BRIEF_WORK
    }
}
