//! Views, the pool, the packed cache and the kernels, against naive versions on seeded random cases.

mod bands;
mod kernels;
mod packing;
mod quantized;
mod threads;
mod views;

use std::ops::RangeInclusive;
use std::sync::Once;

use tynx_burn::{DType, Dims, Engine, Op, Spec, check_op};

use crate::engine::Cpu;
use crate::tensor::Tensor;

/// SplitMix64.
pub struct Random(pub u64);

/// Runs `case` with each of `count` seeds, and names the one that fails.
pub fn for_seeds(count: u64, case: impl Fn(&mut Random)) {
    static OPEN: Once = Once::new();
    OPEN.call_once(|| {
        crate::simd::choose().unwrap();
        crate::threads::set_count(4).unwrap();
    });
    for seed in 0..count {
        println!("seed {seed}");
        case(&mut Random(seed));
    }
}

impl Random {
    pub fn within(&mut self, range: RangeInclusive<usize>) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        range.start() + (mixed ^ mixed >> 31) as usize % (range.end() - range.start() + 1)
    }

    pub fn flag(&mut self) -> bool {
        self.within(0..=1) == 1
    }

    pub fn shape(&mut self, ranks: RangeInclusive<usize>, longest: usize) -> Dims {
        (0..self.within(ranks)).map(|_| self.within(1..=longest)).collect()
    }

    pub fn order(&mut self, rank: usize) -> Dims {
        let mut order: Dims = (0..rank).collect();
        (1..rank).for_each(|axis| order.swap(axis, self.within(0..=axis)));
        order
    }

    /// Floats in any layout: contiguous, or permuted, with gaps, reversed or broadcast.
    pub fn tensor(&mut self, shape: &[usize]) -> Tensor {
        let kind = self.within(0..=3);
        let steps: Dims =
            shape.iter().map(|_| if kind == 3 { self.within(0..=2) } else { 1 }).collect();
        let whole: Dims =
            shape.iter().zip(&steps).map(|(size, step)| (size - 1) * step + 1).collect();
        let order = if kind < 2 { (0..shape.len()).collect() } else { self.order(shape.len()) };
        let mut x = Tensor::temporary(&whole, &order).unwrap();
        x.memory_mut().fill_with(|| self.within(0..=2000) as f32 / 1000.0 - 1.0);
        for (axis, &step) in steps.iter().enumerate().filter(|(_, step)| **step > 0) {
            x = x.narrow(axis, 0, shape[axis], step);
            x = if kind == 3 && self.flag() { x.flip(&[axis]) } else { x };
        }
        x.expand(shape)
    }

    pub fn indices(&mut self, shape: &[usize], below: usize) -> Tensor {
        let mut indices = Tensor::empty(&Spec::new(shape, DType::I64)).unwrap();
        indices.memory_mut().fill_with(|| self.within(0..=below - 1) as i64);
        indices
    }
}

/// Every index of a shape, in C order.
pub fn indices_of(shape: &[usize]) -> impl Iterator<Item = Dims> {
    (0..shape.iter().product()).map(move |mut flat: usize| {
        let mut index = Dims::from_slice(shape);
        for place in index.iter_mut().rev() {
            (*place, flat) = (flat % *place, flat / *place);
        }
        index
    })
}

/// One element, with broadcasting.
pub fn at(x: &Tensor, index: &[usize]) -> f64 {
    let place = |(axis, &i): (usize, &usize)| i as isize * x.broadcast_stride(axis, index.len());
    let offset = index.iter().enumerate().map(place).sum();
    // SAFETY: the tests pass indices of the tensor, and a guard page stops any other.
    unsafe {
        match x.dtype() {
            DType::I64 => *x.ptr::<i64>().offset(offset) as f64,
            DType::U8 => f64::from(*x.ptr::<u8>().offset(offset)),
            DType::I8 => f64::from(*x.ptr::<i8>().offset(offset)),
            DType::I32 => f64::from(*x.ptr::<i32>().offset(offset)),
            _ => f64::from(*x.ptr::<f32>().offset(offset)),
        }
    }
}

pub fn elements(x: &Tensor) -> Vec<f64> {
    indices_of(x.shape()).map(|index| at(x, &index)).collect()
}

pub fn with(index: &[usize], axis: usize, place: usize) -> Dims {
    let mut index = Dims::from_slice(index);
    index[axis] = place;
    index
}

/// The results of a primitive, which the engine must accept.
pub fn run(op: &Op, inputs: &[&Tensor]) -> Vec<Tensor> {
    let (cpu, specs) = (Cpu::new(), inputs.iter().map(|x| &x.spec).collect::<Vec<_>>());
    let outputs = check_op(&cpu, op, &specs).unwrap();
    cpu.run(op, inputs.iter().map(|&x| x.clone()).collect(), &outputs).unwrap().into_vec()
}

#[track_caller]
pub fn expect(result: &Tensor, naive: impl Fn(&[usize]) -> f64) {
    for index in indices_of(result.shape()) {
        let (got, wanted) = (at(result, &index), naive(&index));
        let is_close = (got - wanted).abs() <= 2e-4 * (1.0 + wanted.abs());
        assert!(is_close, "{} at {index:?}: expected {wanted}, got {got}", result.spec);
    }
}
