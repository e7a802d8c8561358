//! The kernels on codes, on packed blocks and of decoders.

use std::collections::HashMap;

use tynx_burn::{DType, Dims, Op, Result, Settings, Spec, bail};

use super::{Random, at, elements, expect, for_seeds, indices_of, run, with};
use crate::primitives;
use crate::tensor::Tensor;

/// A row and a column.
type Pixel = [usize; 2];

/// Settings as they are written in `call`: `name=1,2 other=word`.
struct Written<'a>(HashMap<&'a str, &'a str>);

impl Settings for Written<'_> {
    fn text(&self, name: &str) -> Result<String> {
        let Some(value) = self.0.get(name) else { bail!(Value, "no setting {name}") };
        Ok(value.to_string())
    }

    fn size(&self, name: &str) -> Result<usize> {
        Ok(self.dims(name)?[0])
    }

    fn dims(&self, name: &str) -> Result<Dims> {
        Ok(self.text(name)?.split(',').map(|size| size.parse().unwrap()).collect())
    }

    fn float(&self, name: &str) -> Result<f64> {
        Ok(self.text(name)?.parse().unwrap())
    }

    fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.text(name)? == "true")
    }
}

pub fn call(name: &str, settings: &str, inputs: &[&Tensor]) -> Tensor {
    let written = Written(settings.split_whitespace().filter_map(|s| s.split_once('=')).collect());
    run(&Op::Own(primitives::parse(name, &written).unwrap().unwrap()), inputs).swap_remove(0)
}

impl Random {
    /// Bytes in any order of axes, and often at the ends of their range, where sums would saturate.
    fn codes(&mut self, shape: &[usize], dtype: DType) -> Tensor {
        let mut x = Tensor::empty_in(&Spec::new(shape, dtype), self.order(shape.len()).into_iter())
            .unwrap();
        x.memory_mut().fill_with(|| {
            [0, 127, 128, 255, self.within(0..=255) as u8][self.within(0..=6).min(4)]
        });
        x
    }

    fn byte_type(&mut self) -> DType {
        if self.flag() { DType::U8 } else { DType::I8 }
    }

    /// A window's settings, and where a tap of an output lies in the image, if it does.
    fn window(
        &mut self,
        size: [usize; 2],
    ) -> (String, impl Fn(&[usize], &[usize]) -> Option<Pixel> + use<>) {
        let [s, d, b, a] =
            [1..=2, 1..=2, 0..=2, 0..=2].map(|range| [0; 2].map(|_| self.within(range.clone())));
        let named = [("strides", s), ("dilations", d), ("pads_before", b), ("pads_after", a)];
        let place = move |output: &[usize], tap: &[usize]| {
            let along = |i: usize| {
                (output[i] * s[i] + tap[i] * d[i]).checked_sub(b[i]).filter(|&at| at < size[i])
            };
            Some([along(0)?, along(1)?])
        };
        (named.map(|(name, [y, x])| format!("{name}={y},{x} ")).concat(), place)
    }
}

#[test]
fn integer_convolutions_are_exact() {
    for_seeds(80, |random| {
        let (groups, depth, filters) = match random.within(0..=3) {
            0 => (random.within(2..=20), 1, 1),
            1 => (1, random.within(1..=9), random.within(1..=70)),
            // Deep enough for a matrix unit's steps.
            2 => (random.within(1..=2), random.within(14..=48), random.within(1..=50)),
            _ => (2, random.within(1..=5), random.within(1..=18)),
        };
        let kernel = [random.within(1..=3), [1, 2, 3, 5][random.within(0..=3)]];
        let size = kernel.map(|taps| 2 * taps - 1 + random.within(0..=4));
        let (types, batch) = ([random.byte_type(), random.byte_type()], random.within(1..=2));
        let x = random.codes(&[batch, groups * depth, size[0], size[1]], types[0]);
        let weight = random.codes(&[groups * filters, depth, kernel[0], kernel[1]], types[1]);
        let zeros = [random.codes(&[], types[0]), random.codes(&[groups * filters], types[1])];
        let (window, place) = random.window(size);
        let y = call(
            "conv_integer",
            &format!("{window} groups={groups}"),
            &[&x, &weight, &zeros[0], &zeros[1]],
        );
        for i in indices_of(y.shape()) {
            let term = |tap: Dims| {
                let [row, column] = place(&i[2..], &tap[1..])?;
                let code = at(&x, &[i[0], i[1] / filters * depth + tap[0], row, column]);
                let factor = at(&weight, &[i[1], tap[0], tap[1], tap[2]]) - at(&zeros[1], &[i[1]]);
                Some((code - at(&zeros[0], &[])) * factor)
            };
            assert_eq!(at(&y, &i), indices_of(&weight.shape()[1..]).filter_map(term).sum::<f64>());
        }
    });
}

#[test]
fn integer_products_are_exact_and_a_released_weight_comes_back() {
    for_seeds(24, |random| {
        let is_large = random.within(0..=5) == 0;
        let [rows, depth, columns] = match is_large {
            true => [1, random.within(330..=340), random.within(200..=300)],
            false => [40, 140, 90].map(|most| random.within(1..=most)),
        };
        let (kind, lead) = (random.byte_type(), if is_large { 1 } else { random.within(1..=2) });
        let a = random.codes(&[2, rows, depth], DType::U8);
        let given = random.codes(&[lead, depth, columns], kind).contiguous().unwrap();
        let cpu = crate::engine::Cpu::new();
        let b = tynx_burn::Engine::upload(&cpu, &given.spec, given.memory()).unwrap();
        b.cache().mark_stable();
        let zeros = [random.codes(&[], DType::U8), random.codes(&[], kind)];
        let [scale, bias] = [0; 2].map(|_| random.tensor(&[columns]));
        let inputs = [&a, &b, &zeros[0], &zeros[1], &scale, &bias];
        let y = call("matmul_quantized", "dtype=float32 low=-inf high=inf zero=0", &inputs);
        expect(&y, |i| {
            let term = |k| {
                (at(&a, &with(i, 2, k)) - at(&zeros[0], &[]))
                    * (at(&given, &with(i, 1, k)) - at(&zeros[1], &[]))
            };
            (0..depth).map(term).sum::<f64>() * at(&scale, &i[2..]) + at(&bias, &i[2..])
        });
        assert_eq!(b.is_released(), is_large);
        assert_eq!(elements(&b), elements(&given));
    });
}

#[test]
fn codes_are_pooled_and_combined() {
    for_seeds(40, |random| {
        let shape = [
            random.within(1..=2),
            random.within(1..=20) + 60 * random.within(0..=2),
            random.within(5..=7),
            random.within(5..=7),
        ];
        let (x, floats) =
            (random.codes(&shape, DType::U8), "dtype=float32 low=-inf high=inf zero=0");
        let ((window, place), mean) = (random.window([shape[2], shape[3]]), random.flag());
        let settings = format!("{window} {floats} kernel=2,3 mean={mean} x_zero=9 gain=0.5");
        expect(&call("pool_quantized", &settings, &[&x]), |i| {
            let places = indices_of(&[2, 3]).filter_map(|tap| place(&i[2..], &tap));
            let codes = places.map(|[row, column]| at(&x, &[i[0], i[1], row, column]) - 9.0);
            0.5 * if mean { codes.sum::<f64>() / 6.0 } else { codes.fold(-9.0, f64::max) }
        });
        let narrower = shape.map(|size| if random.flag() { size } else { 1 });
        let other = random.codes(&narrower, DType::U8);
        let settings =
            format!("{floats} multiplies=true a_zero=3 a_gain=0.5 b_zero=200 b_gain=0.25");
        let product = call("combine_quantized", &settings, &[&other, &x]);
        expect(&product, |i| (at(&other, i) - 3.0) * (at(&x, i) - 200.0) / 8.0);
    });
}

#[test]
fn products_read_packed_blocks() {
    for_seeds(80, |random| {
        let (bits, block) = (2 << random.within(0..=2), 16 << random.within(0..=3));
        let [rows, depth, columns] = [9, 200, 40].map(|most| random.within(1..=most));
        let blocks = depth.div_ceil(block);
        let codes = random.codes(&[columns, blocks, block * bits / 8], DType::U8);
        let (scales, mut zeros) =
            (random.tensor(&[columns, blocks]), random.codes(&[columns, blocks], DType::U8));
        zeros.memory_mut::<u8>().iter_mut().for_each(|zero| *zero >>= 8 - bits);
        // Sixty-fourths up to 127 of them, with that much in every run, lose nothing as bytes.
        let mut x = Tensor::temporary(&[rows, depth], &[0, 1]).unwrap();
        for (index, out) in x.memory_mut::<f32>().iter_mut().enumerate() {
            let steps =
                if (index % depth).is_multiple_of(32) { 254 } else { random.within(0..=254) };
            *out = (steps as f32 - 127.0) / 64.0;
        }
        let (has_zeros, rounds) = (random.flag(), random.flag());
        let inputs = &[&x, &codes, &scales, &zeros][..3 + usize::from(has_zeros)];
        let y = call("matmul_blocks", &format!("bits={bits} rounds={rounds}"), inputs);
        for i in indices_of(y.shape()) {
            let term = |k: usize| {
                let (place, bit) = ([i[1], k / block], k % block * bits);
                let field =
                    (at(&codes, &[i[1], place[1], bit / 8]) as usize >> (bit % 8)) % (1 << bits);
                let zero = if has_zeros { at(&zeros, &place) } else { f64::from(1 << (bits - 1)) };
                at(&x, &[i[0], k]) * (field as f64 - zero) * at(&scales, &place)
            };
            let (sum, size) = (0..depth)
                .map(term)
                .fold((0.0, 1.0), |(sum, size), term| (sum + term, size + term.abs()));
            assert!(
                (at(&y, &i) - sum).abs() <= 1e-5 * size,
                "at {i:?}: expected {sum}, got {}",
                at(&y, &i)
            );
        }
    });
}

#[test]
fn causal_attention_sees_its_window_of_any_layout() {
    for_seeds(30, |random| {
        let [groups, sharing, count, keys, depth, width] =
            [2, 3, 12, 90, 20, 20].map(|most| random.within(1..=most));
        let q = random.tensor(&[2, groups * sharing, count, depth]);
        let [k, v] = [depth, width].map(|last| random.tensor(&[2, groups, keys, last]));
        let (starts, window) =
            (random.indices(&[2], keys), random.within(0..=1) * random.within(1..=70));
        let y =
            call("causal_attention", &format!("scale=0.5 window={window}"), &[&q, &k, &v, &starts]);
        let weights = |i: Dims| {
            let end = (at(&starts, &i[..1]) as usize + i[2] + 1).min(keys);
            let score = |key| {
                (0..depth)
                    .map(|d| {
                        at(&q, &[i[0], i[1], i[2], d]) * at(&k, &[i[0], i[1] / sharing, key, d])
                    })
                    .sum::<f64>()
            };
            let seen = (0..end).filter(|key| window == 0 || key + window >= end);
            (i.clone(), seen.map(|key| (key, (0.5 * score(key)).exp())).collect::<Vec<_>>())
        };
        let weights: HashMap<_, _> = indices_of(&y.shape()[..3]).map(weights).collect();
        expect(&y, |i| {
            let seen = &weights[&i[..3]];
            let sum = seen
                .iter()
                .map(|&(key, weight)| weight * at(&v, &[i[0], i[1] / sharing, key, i[3]]));
            sum.sum::<f64>() / seen.iter().map(|(_, weight)| weight).sum::<f64>()
        });
    });
}
