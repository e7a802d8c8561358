use tynx_burn::{Binary, Combine, DType, Dims, Op, Reduce, Scalar, Spec, Unary, Window};

use super::quantized::call;
use super::{Random, at, elements, expect, for_seeds, indices_of, run, with};
use crate::kernels::blend::blend;
use crate::tensor::Tensor;

fn one(op: Op, inputs: &[&Tensor]) -> Tensor {
    run(&op, inputs).remove(0)
}

/// The elements along `axis` through `index`.
fn line(x: &Tensor, index: &[usize], axis: usize) -> Vec<f64> {
    (0..x.shape()[axis]).map(|place| at(x, &with(index, axis, place))).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn softmax(row: &[f64]) -> Vec<f64> {
    let total: f64 = row.iter().map(|x| x.exp()).sum();
    row.iter().map(|x| x.exp() / total).collect()
}

/// The gradient `dx` of a linear `x -> y` satisfies `<g, y> = <dx, x>`.
#[track_caller]
fn expect_adjoint(g: &Tensor, y: &Tensor, dx: &Tensor, x: &Tensor) {
    let (forward, backward) = (dot(&elements(g), &elements(y)), dot(&elements(dx), &elements(x)));
    assert!((forward - backward).abs() < 2e-3 * (1.0 + forward.abs()), "{forward} and {backward}");
}

fn operand(random: &mut Random) -> (Tensor, usize) {
    let mut shape = random.shape(1..=3, 7);
    let long = random.within(0..=shape.len() - 1);
    shape[long] = random.within(1..=70);
    (random.tensor(&shape), random.within(0..=shape.len() - 1))
}

#[test]
fn elementwise() {
    for_seeds(150, |random| {
        let (a, axis) = operand(random);
        let b = random.tensor(&with(a.shape(), axis, 1));
        expect(&one(Op::Binary(Binary::Mul), &[&a, &b]), |i| at(&a, i) * at(&b, i));
        expect(&one(Op::Binary(Binary::Maximum), &[&b, &a]), |i| at(&a, i).max(at(&b, i)));
        expect(&one(Op::Unary(Unary::Tanh), &[&a]), |i| at(&a, i).tanh());
    });
}

#[test]
fn elementwise_in_short_runs() {
    for_seeds(60, |random| {
        let mut shape = random.shape(2..=4, 5);
        let long = random.within(0..=shape.len() - 2);
        shape[long] = 1;
        shape[long] = random.within(1024..=3000).div_ceil(shape.iter().product());
        let own: Dims = shape.iter().map(|&size| if random.flag() { size } else { 1 }).collect();
        let floats = [&shape, &own].map(|shape| random.tensor(shape));
        for [a, b] in [floats, [&shape, &own].map(|shape| random.indices(shape, 99))] {
            expect(&one(Op::Binary(Binary::Sub), &[&a, &b]), |i| at(&a, i) - at(&b, i));
        }
    });
}

#[test]
fn bits() {
    for_seeds(40, |random| {
        let shape = random.shape(1..=2, 90);
        let [a, b] = [0; 2].map(|_| random.indices(&shape, 1000));
        let whole = |x: &Tensor, index: &[usize]| at(x, index) as i64;
        let xor = one(Op::Binary(Binary::BitwiseXor), &[&a, &b]);
        expect(&xor, |i| (whole(&a, i) ^ whole(&b, i)) as f64);
        expect(&one(Op::Unary(Unary::BitwiseNot), &[&a]), |i| !whole(&a, i) as f64);
    });
}

#[test]
fn reductions_and_rows() {
    for_seeds(100, |random| {
        let (x, axis) = operand(random);
        let reduced =
            |kind| one(Op::Reduce { kind, axes: [axis][..].into(), keepdims: true }, &[&x]);
        expect(&reduced(Reduce::Sum), |i| line(&x, i, axis).iter().sum());
        expect(&reduced(Reduce::Max), |i| line(&x, i, axis).into_iter().fold(-9.0, f64::max));
        expect(&one(Op::Cumsum { axis }, &[&x]), |i| line(&x, i, axis)[..=i[axis]].iter().sum());
        expect(&one(Op::Softmax { axis }, &[&x]), |i| softmax(&line(&x, i, axis))[i[axis]]);
        let last = x.rank() - 1;
        let [weight, bias] = [0; 2].map(|_| random.tensor(&x.shape()[last..]));
        expect(&one(Op::LayerNorm { eps: 0.1 }, &[&x, &weight, &bias]), |i| {
            let row = line(&x, i, last);
            let mean = row.iter().sum::<f64>() / row.len() as f64;
            let variance = dot(&row, &row) / row.len() as f64 - mean * mean;
            (at(&x, i) - mean) / (variance + 0.1).sqrt() * at(&weight, i) + at(&bias, i)
        });
    });
}

#[test]
fn movement() {
    for_seeds(100, |random| {
        let (x, axis) = operand(random);
        let (size, shape) = (x.shape()[axis], with(x.shape(), axis, random.within(1..=9)));
        let (places, updates) = (random.indices(&shape, size), random.tensor(&shape));
        let gathered = one(Op::Gather { axis }, &[&x, &places]);
        expect(&gathered, |i| at(&x, &with(i, axis, at(&places, i) as usize)));
        expect(&one(Op::Scatter { axis, combine: Combine::Add }, &[&x, &places, &updates]), |i| {
            let pairs = line(&places, i, axis).into_iter().zip(line(&updates, i, axis));
            pairs
                .filter(|pair| pair.0 as usize == i[axis])
                .fold(at(&x, i), |sum, pair| sum + pair.1)
        });
        let rows = random.indices(&[shape[axis]], size);
        let taken = one(Op::Take { axis }, &[&x, &rows]);
        expect(&taken, |i| at(&x, &with(i, axis, at(&rows, &[i[axis]]) as usize)));
        let amounts = with(&vec![0; x.rank()], axis, 2);
        let pad = Op::Pad { before: amounts.clone(), after: amounts, value: Scalar::Int(5) };
        expect(&one(pad, &[&x]), |i| match i[axis].checked_sub(2).filter(|&own| own < size) {
            Some(own) => at(&x, &with(i, axis, own)),
            None => 5.0,
        });
    });
}

#[test]
fn positions_of_extremes() {
    for_seeds(100, |random| {
        let (floats, axis) = operand(random);
        let integers = random.indices(floats.shape(), 9);
        for x in [&floats, &integers] {
            for (op, sign) in [(Op::Argmax { axis }, 1.0), (Op::Argmin { axis }, -1.0)] {
                let found = one(op, &[x]).reshape(&with(x.shape(), axis, 1)).unwrap();
                expect(&found, |i| {
                    let row = line(x, i, axis);
                    let is_peak = |&a: &f64| row.iter().all(|b| sign * a >= sign * b);
                    row.iter().position(is_peak).unwrap() as f64
                });
            }
        }
        let sum = Op::Reduce { kind: Reduce::Sum, axes: [axis][..].into(), keepdims: true };
        expect(&one(sum, &[&integers]), |i| line(&integers, i, axis).iter().sum());
    });
}

#[test]
fn scattered_runs() {
    for_seeds(100, |random| {
        let (x, axis) = operand(random);
        let shape = with(x.shape(), axis, random.within(1..=9));
        let own: Dims = shape.iter().map(|&size| if random.flag() { size } else { 1 }).collect();
        let (places, updates) =
            (random.indices(&own, x.shape()[axis]).expand(&shape), random.tensor(&shape));
        for combine in [Combine::Set, Combine::Max] {
            let naive = |held: f64, new| if combine == Combine::Set { new } else { held.max(new) };
            expect(&one(Op::Scatter { axis, combine }, &[&x, &places, &updates]), |i| {
                let pairs = line(&places, i, axis).into_iter().zip(line(&updates, i, axis));
                let own = pairs.filter(|pair| pair.0 as usize == i[axis]).map(|pair| pair.1);
                own.fold(at(&x, i), naive)
            });
        }
    });
}

#[test]
fn blends() {
    for_seeds(100, |random| {
        let ((x, axis), count) = (operand(random), random.within(1..=40));
        let spec = Spec::new(&with(x.shape(), axis, count), DType::F32);
        let mut inputs = vec![x.clone()];
        for _ in 0..random.within(2..=5) {
            inputs.push(random.indices(&[count], x.shape()[axis]));
            inputs.push(random.tensor(&with(&vec![1; x.rank()], axis, count)));
        }
        expect(&blend(&inputs, axis, &spec).unwrap(), |i| {
            let taken = |places| at(&x, &with(i, axis, at(places, &[i[axis]]) as usize));
            inputs[1..].chunks(2).map(|term| taken(&term[0]) * at(&term[1], i)).sum()
        });
    });
}

#[test]
fn products() {
    let check = |random: &mut Random, [batch, m, k, n]: [usize; 4]| {
        let shared = if random.flag() { 1 } else { batch };
        let (a, b) = (random.tensor(&[batch, m, k]), random.tensor(&[shared, k, n]));
        // The third call finds `b` packed.
        for _ in 0..3 {
            expect(&one(Op::Matmul, &[&a, &b]), |i| dot(&line(&a, i, 2), &line(&b, i, 1)));
        }
    };
    for_seeds(50, |random| {
        let sizes = [2, 15, 35, 70].map(|most| random.within(1..=most));
        check(random, sizes);
    });
    for_seeds(3, |random| check(random, [1, 1, 515, 521]));
}

#[test]
fn attention() {
    for_seeds(30, |random| {
        let [heads, m, n, d] = [2, 8, 20, 19].map(|most| random.within(1..=most));
        let [q, k, v] = [m, n, n].map(|length| random.tensor(&[1, heads, length, d]));
        let y = one(Op::Attention { scale: 0.5 }, &[&q, &k, &v]);
        expect(&y, |i| {
            let score = |key| 0.5 * dot(&line(&q, i, 3), &line(&k, &with(i, 2, key), 3));
            dot(&softmax(&(0..n).map(score).collect::<Vec<_>>()), &line(&v, i, 2))
        });
        let g = random.tensor(y.shape());
        expect_adjoint(
            &g,
            &y,
            &run(&Op::AttentionBackward { scale: 0.5 }, &[&g, &q, &k, &v])[2],
            &v,
        );
    });
}

/// A window that fits an image of at least 5 by 5, and its kernel.
fn window(random: &mut Random) -> (Box<Window>, Dims) {
    let plain = random.flag();
    let mut pair = |range: std::ops::RangeInclusive<usize>, usual| -> Dims {
        (0..2).map(|_| if plain { usual } else { random.within(range.clone()) }).collect()
    };
    let (strides, dilations, kernel) = (pair(1..=2, 1), pair(1..=2, 1), pair(1..=3, 3));
    (
        Box::new(Window {
            strides,
            dilations,
            pads_before: pair(0..=1, 1),
            pads_after: pair(0..=1, 1),
        }),
        kernel,
    )
}

/// The element under a tap of the window at `index`, unless it is padding.
fn tapped(x: &Tensor, window: &Window, index: &[usize], tap: &[usize]) -> Option<f64> {
    let place = |axis: usize| {
        let padded = index[axis + 2] * window.strides[axis] + tap[axis] * window.dilations[axis];
        padded.checked_sub(window.pads_before[axis]).filter(|&own| own < x.shape()[axis + 2])
    };
    Some(at(x, &[index[0], index[1], place(0)?, place(1)?]))
}

#[test]
fn convolutions() {
    for_seeds(40, |random| {
        let (window, kernel) = window(random);
        let [groups, depth, filters] = match random.within(0..=7) {
            0 => [1, 32, 32],
            1 | 2 => [random.within(2..=20), 1, 1],
            _ => [2, 4, 18].map(|most| random.within(1..=most)),
        };
        let size = [0; 2].map(|_| random.within(5..=8));
        let x = random.tensor(&[1, groups * depth, size[0], size[1]]);
        let w = random.tensor(&[groups * filters, depth, kernel[0], kernel[1]]);
        w.cache().mark_stable();
        let y = one(Op::Conv { window: window.clone(), groups }, &[&x, &w]);
        expect(&y, |i| {
            let term = |tap: Dims| {
                let under =
                    tapped(&x, &window, &with(i, 1, i[1] / filters * depth + tap[0]), &tap[1..]);
                under.unwrap_or(0.0) * at(&w, &[i[1], tap[0], tap[1], tap[2]])
            };
            indices_of(&w.shape()[1..]).map(term).sum()
        });
        let g = random.tensor(y.shape());
        let dx = one(
            Op::ConvInputGrad { window: window.clone(), groups, size: size[..].into() },
            &[&g, &w],
        );
        expect_adjoint(&g, &y, &dx, &x);
        expect_adjoint(&g, &y, &one(Op::ConvWeightGrad { window, groups, kernel }, &[&g, &x]), &w);
    });
}

#[test]
fn operands_that_repeat_over_many_blocks() {
    for_seeds(40, |random| {
        let shape = [1..=3, 20..=90, 1..=100].map(|range| random.within(range));
        let x = random.tensor(&shape);
        let narrow = shape.map(|size| if random.flag() { size } else { 1 });
        let other = random.tensor(&narrow);
        let y = one(Op::Binary(Binary::Sub), &[&x, &other]);
        expect(&y, |i| at(&x, i) - at(&other, &[0, 1, 2].map(|axis| i[axis] % narrow[axis])));
    });
}

#[test]
fn long_convolutions_along_one_axis() {
    for_seeds(10, |random| {
        let [kernel, dilation, before] = [3..=12, 1..=3, 0..=9].map(|range| random.within(range));
        let [inputs, outputs] = [32..=35, 32..=70].map(|range| random.within(range));
        let (batch, size) = (random.within(1..=2), random.within(230..=260));
        let (x, w) =
            (random.tensor(&[batch, inputs, size]), random.tensor(&[outputs, inputs, kernel]));
        let [strides, dilations, pads_before, pads_after] =
            [1, dilation, before, random.within(0..=9)].map(|n| [n][..].into());
        let window = Box::new(Window { strides, dilations, pads_before, pads_after });
        let y = one(Op::Conv { window: window.clone(), groups: 1 }, &[&x, &w]);
        let (image, weights) = (elements(&x), elements(&w));
        expect(&y, |i| {
            let term = |tap: usize| {
                let place = (i[2] + tap % kernel * dilation).wrapping_sub(before);
                let row = (i[0] * inputs + tap / kernel) * size;
                let under = if place < size { image[row + place] } else { 0.0 };
                under * weights[i[1] * inputs * kernel + tap]
            };
            (0..inputs * kernel).map(term).sum()
        });
        let g = random.tensor(y.shape());
        let dx = one(Op::ConvInputGrad { window, groups: 1, size: [size][..].into() }, &[&g, &w]);
        expect_adjoint(&g, &y, &dx, &x);
    });
}

#[test]
fn pools() {
    for_seeds(60, |random| {
        let (mut window, kernel) = window(random);
        if kernel.contains(&1) {
            (window.pads_before, window.pads_after) = ([0; 2][..].into(), [0; 2][..].into());
        }
        let shape = [2, random.within(1..=20), random.within(5..=9), random.within(5..=50)];
        let x = random.tensor(&shape);
        let taps = kernel.iter().product::<usize>() as f64;
        expect(&one(Op::AvgPool { window: window.clone(), kernel: kernel.clone() }, &[&x]), |i| {
            indices_of(&kernel).filter_map(|tap| tapped(&x, &window, i, &tap)).sum::<f64>() / taps
        });
        let y = one(Op::MaxPool { window: window.clone(), kernel: kernel.clone() }, &[&x]);
        expect(&y, |i| {
            indices_of(&kernel).filter_map(|tap| tapped(&x, &window, i, &tap)).fold(-9.0, f64::max)
        });
        let g = random.tensor(y.shape());
        expect_adjoint(&g, &y, &one(Op::MaxPoolBackward { window, kernel }, &[&g, &x]), &x);
    });
}

#[test]
fn copies_that_repeat_or_skip_elements() {
    for_seeds(100, |random| {
        let [channels, height, width] = [20, 4, 40].map(|most| random.within(1..=most));
        let x = random.tensor(&[2, channels, height, width]);
        let spaced = x.clone().reshape(&[2, channels, height, 1, width, 1]).unwrap();
        let doubled = spaced.expand(&[2, channels, height, 2, width, 2]);
        let doubled = doubled.reshape(&[2, channels, 2 * height, 2 * width]).unwrap();
        expect(&doubled, |i| at(&x, &[i[0], i[1], i[2] / 2, i[3] / 2]));
        let last = x.clone().narrow(3, 1 - width % 2, width.div_ceil(2), 2);
        expect(&last.clone().contiguous().unwrap(), |i| at(&last, i));
    });
}

#[test]
fn bfloat_products() {
    for_seeds(60, |random| {
        let [rows, depth, columns] = [40, 120, 80].map(|most| random.within(1..=most));
        let lead = random.shape(0..=1, 3);
        let others = if random.flag() { &lead[..] } else { &[] };
        let cast = |x: &Tensor, dtype| one(Op::Cast { dtype }, &[x]);
        let mut operand = |lead: &[usize], rows: usize, columns: usize| {
            let skipped = random.within(0..=2);
            let whole = random.tensor(&[lead, &[rows, columns + skipped]].concat());
            cast(&whole, DType::BF16).narrow(lead.len() + 1, skipped, columns, 1)
        };
        let (a, b) = (operand(&lead, rows, depth), operand(others, depth, columns));
        let exact = one(Op::Matmul, &[&cast(&a, DType::F32), &cast(&b, DType::F32)]);
        // The third call packs `b`, and the fourth finds it packed.
        for _ in 0..4 {
            let product = cast(&one(Op::Matmul, &[&a, &b]), DType::F32);
            for (got, wanted) in elements(&product).into_iter().zip(elements(&exact)) {
                assert!((got - wanted).abs() <= wanted.abs() / 255.0 + 1e-5, "{got} for {wanted}");
            }
        }
    });
}

#[test]
fn channel_products() {
    for_seeds(100, |random| {
        let mut shape = random.shape(2..=4, 5);
        let long = random.within(0..=shape.len() - 1);
        shape[long] = random.within(1..=300);
        let [a, b] = [0; 2].map(|_| random.tensor(&shape));
        let [a_centre, b_centre] = [0; 2].map(|_| random.tensor(&shape[1..2]));
        let mut sums = vec![0.0; shape[1]];
        for i in indices_of(&shape) {
            sums[i[1]] +=
                (at(&a, &i) - at(&a_centre, &i[1..2])) * (at(&b, &i) - at(&b_centre, &i[1..2]));
        }
        expect(&call("channel_products", "", &[&a, &b, &a_centre, &b_centre]), |i| sums[i[0]]);
    });
}
