use tynx_burn::{Dims, Op, Spec, Window};

use super::{Random, elements, for_seeds};
use crate::kernels::conv::bands::{self, Convolution};
use crate::kernels::conv::conv;
use crate::kernels::epilogue::Epilogue;
use crate::kernels::gemm::activation::Activation;
use crate::tensor::Tensor;

struct Layer {
    weight: Tensor,
    window: Window,
    groups: usize,
    operands: [Option<Tensor>; 2],
    result: Spec,
}

impl Layer {
    /// A depthwise, a pointwise or a narrow layer, whose window fits an image of `input`.
    fn random(random: &mut Random, input: &Spec) -> Self {
        let (channels, sizes) = (input.shape[1], &input.shape[2..]);
        let (groups, outputs, longest) = match random.within(0..=2) {
            0 => (channels, channels, 5),
            _ => (1, random.within(1..=24), if channels < 16 { 3 } else { 1 }),
        };
        let axes = sizes.iter().map(|&size| {
            let (kernel, dilation) = (random.within(1..=longest.min(size)), random.within(1..=2));
            let dilation = if (kernel - 1) * dilation < size { dilation } else { 1 };
            let [before, after] = [0; 2].map(|_| random.within(0..=(kernel - 1) * dilation));
            [kernel, random.within(1..=5).div_ceil(3), before, after, dilation]
        });
        let axes: Vec<_> = axes.collect();
        let [kernel, strides, pads_before, pads_after, dilations] =
            [0, 1, 2, 3, 4].map(|field| axes.iter().map(|axis| axis[field]).collect::<Dims>());
        let window = Window { strides, pads_before, pads_after, dilations };
        let weight = random.tensor(&[&[outputs, channels / groups], &kernel[..]].concat());
        let op = Op::Conv { window: Box::new(window.clone()), groups };
        let result = op.infer(&[input, &weight.spec]).unwrap().remove(0);
        let operands = [&[outputs], &result.shape[..]]
            .map(|shape| random.flag().then(|| random.tensor(shape)));
        Self { weight, window, groups, operands, result }
    }

    fn convolution(&self) -> Convolution<'_> {
        let [bias, residual] = self.operands.clone();
        Convolution {
            weight: self.weight.clone(),
            window: &self.window,
            groups: self.groups,
            epilogue: Epilogue {
                bias,
                residual,
                activation: Activation::Clamp(-2.0, 3.0),
                function: None,
            },
            result: self.result.clone(),
        }
    }
}

#[test]
fn bands_give_the_bits_of_whole_layers() {
    for_seeds(60, |random| {
        let mut shape = [1..=3, 1..=20, 1..=30, 1..=10].map(|range| random.within(range)).to_vec();
        shape.extend((random.within(0..=5) == 0).then_some(2));
        let (x, mut layers) = (random.tensor(&shape), Vec::<Layer>::new());
        for _ in 0..random.within(2..=4) {
            layers.push(Layer::random(random, layers.last().map_or(&x.spec, |last| &last.result)));
        }
        let whole = layers.iter().map(Layer::convolution).fold(x.clone(), |x, own| {
            assert!(bands::takes(&own.weight.spec, own.window));
            conv(x, &own.weight, own.window, own.groups, own.epilogue, &own.result).unwrap()
        });
        let mut series: Vec<_> = layers.iter().map(Layer::convolution).collect();
        assert_eq!(elements(&bands::convolve(&x, &mut series).unwrap()), elements(&whole));
    });
}
