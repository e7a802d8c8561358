//! Chains of elementwise primitives, run a block at a time so that what lies between stays in L1.

pub mod bits;
mod functions;
mod lanes;
pub mod numbers;
mod operand;
mod series;

use std::mem::MaybeUninit;
use std::ops::Range;

use smallvec::SmallVec;
use tynx_burn::{DType, Dims, Result, Spec};

use operand::Operand;

pub use functions::{Function, apply, is_held};

use crate::simd::{MAX_LANES, Simd, half, steps, vectorized};
use crate::tensor::Tensor;
use crate::threads::{SyncPtr, parallel_ranges};

/// The most operands and functions that a chain may have together.
pub const MAX_SLOTS: usize = 24;
const BLOCK: usize = 256;
/// A short chain has room in L1 for longer blocks, which spread the cost of each function's call.
const LONGEST_BLOCK: usize = 1024;

/// One function of a chain. The chain's operands take the first slots, and each result the next.
#[derive(Clone, Copy)]
pub struct Link {
    pub function: Function,
    pub slots: [u8; 3],
}

#[repr(align(64))]
struct Registers([[f32; BLOCK]; MAX_SLOTS]);

/// The operand with the most elements of its own sets the layout.
fn layout(inputs: &[Tensor], spec: &Spec) -> Dims {
    let own = |x: &&Tensor| {
        x.shape()
            .iter()
            .zip(&x.strides)
            .filter(|(_, stride)| **stride != 0)
            .map(|(size, _)| size)
            .product::<usize>()
    };
    match inputs.iter().rev().max_by_key(own) {
        Some(x) if !x.is_contiguous() => x.clone().expand(&spec.shape).order(),
        _ => (0..spec.rank()).collect(),
    }
}

/// Converts between float32 and the 16-bit floats.
pub fn convert(x: Tensor, dtype: DType) -> Result<Tensor> {
    let spec = Spec::new(x.shape(), dtype);
    run(&[Link { function: Function::Identity, slots: [0; 3] }], &mut [x], &spec)
}

/// Runs a chain whose last function gives the result.
pub fn run(links: &[Link], inputs: &mut [Tensor], spec: &Spec) -> Result<Tensor> {
    assert!(inputs.len() + links.len() <= MAX_SLOTS);
    let (count, rank) = (spec.count(), spec.rank());
    if let [link] = links
        && count <= BLOCK
        && let Some(result) = run_small(link, inputs, spec, count)
    {
        return result;
    }
    let order = if rank < 2 { (0..rank).collect() } else { layout(inputs, spec) };
    let mut operands = SmallVec::<[Operand; 3]>::new();
    for x in inputs.iter_mut() {
        let mut operand = Operand::new(x, spec, &order);
        // A tiled transposition beats reading one element of each cache line.
        if operand.axis.step.abs() > 8 && count > 1024 && x.spec.shape == spec.shape {
            *x = x.copy_in(&order)?;
            operand = Operand::new(x, spec, &order);
        }
        operands.push(operand);
    }
    // An operand at its last use is overwritten: each block of it is read before it is written.
    let spent = |x: &&Tensor| {
        count > BLOCK && x.spec == *spec && x.is_dense_in(&order) && x.is_exclusive(1)
    };
    let result = match inputs.iter().find(spent) {
        Some(x) => {
            x.cache().clear();
            x.clone()
        }
        None => Tensor::empty_in(spec, order.iter().copied())?,
    };
    let out = SyncPtr(result.ptr::<u8>());
    let cost = links.iter().map(|link| link.function.cost()).sum::<usize>();
    parallel_ranges(count.div_ceil(BLOCK), BLOCK * cost, |blocks| {
        let range = blocks.start * BLOCK..count.min(blocks.end * BLOCK);
        // SAFETY: each operand's axis covers the result's indices, and no other task has this range.
        unsafe { run_range(links, &operands, out.at(0), spec.dtype, range) }
    });
    Ok(result)
}

/// One function of float32 operands that are contiguous and alike, or scalars. Setting up the general
/// loop would take longer than this does.
#[inline]
fn run_small(link: &Link, inputs: &[Tensor], spec: &Spec, count: usize) -> Option<Result<Tensor>> {
    let mut spread = [const { MaybeUninit::<f32>::uninit() }; BLOCK];
    let (mut spread, mut operands) = (Some(&mut spread[..count]), [std::ptr::null(); 3]);
    for (operand, x) in operands.iter_mut().zip(inputs) {
        *operand = match x.spec.count() {
            _ if x.dtype() != DType::F32 || spec.dtype != DType::F32 => return None,
            own if own == count && x.is_contiguous() => x.ptr::<f32>().cast_const(),
            1 => {
                let spread = spread.take()?;
                spread.fill(MaybeUninit::new(x.memory()[0]));
                spread.as_ptr().cast()
            }
            _ => return None,
        };
    }
    let operands = link.slots.map(|slot| operands[slot as usize]);
    // SAFETY: each operand, and the new result, has `count` contiguous elements.
    Some(
        Tensor::empty(spec)
            .inspect(|result| unsafe { apply(link.function, &operands, result.ptr(), count) }),
    )
}

/// The longest block for so many registers. If it can, it holds an operand's period evenly.
#[inline]
fn block_len(operands: &[Operand], slots: usize) -> usize {
    let most = (MAX_SLOTS * BLOCK / slots / 64 * 64).min(LONGEST_BLOCK);
    let periods = operands.iter().filter_map(|operand| Some(operand.axis.repetition()?.0));
    let period = periods.filter(|&period| period <= most).max().unwrap_or(1);
    let unit = period * (MAX_LANES >> period.trailing_zeros().min(MAX_LANES.trailing_zeros()));
    if unit <= most { most / unit * unit } else { most }
}

unsafe fn run_range(
    links: &[Link],
    operands: &[Operand],
    out: *mut u8,
    dtype: DType,
    range: Range<usize>,
) {
    let mut registers = MaybeUninit::<Registers>::uninit();
    // SAFETY: this takes an address, and reads nothing.
    let registers = unsafe { &raw mut (*registers.as_mut_ptr()).0 }.cast::<f32>();
    let mut slots = [std::ptr::null::<f32>(); MAX_SLOTS];
    let last = operands.len() + links.len() - 1;
    let block = block_len(operands, last + 1);
    let register = |slot: usize| registers.wrapping_add(slot * block);
    // How far each register serves as it is: the same channels, say, come again in every block.
    let mut held_until = [0; MAX_SLOTS];
    let mut start = range.start;
    while start < range.end {
        let len = block.min(range.end - start);
        for (slot, operand) in operands.iter().enumerate() {
            let axis = &operand.axis;
            if operand.dtype == DType::F32 && axis.is_contiguous() {
                slots[slot] = operand.start.at(4 * start as isize).cast();
            } else if start + len > held_until[slot] {
                // SAFETY: the block is within the operand's axis, and fits a register.
                unsafe {
                    operand.read(start..start + len, |operand, range| {
                        load(operand, range, register(slot))
                    })
                };
                slots[slot] = register(slot);
                if let Some((period, span)) = axis.repetition()
                    && start + block < range.end
                    && block.is_multiple_of(period)
                {
                    held_until[slot] = (start / span + 1) * span;
                }
            }
        }
        for (slot, link) in (operands.len()..).zip(links) {
            let direct = slot == last && dtype == DType::F32;
            let target =
                if direct { out.cast::<f32>().wrapping_add(start) } else { register(slot) };
            // SAFETY: a link reads only earlier slots, whose first `len` elements have been written.
            unsafe {
                apply(link.function, &link.slots.map(|slot| slots[slot as usize]), target, len)
            };
            slots[slot] = target;
        }
        if dtype != DType::F32 {
            // SAFETY: the last register holds `len` results, and the caller vouches for `out`.
            unsafe { store(slots[last], out.add(start * dtype.size()), dtype, len) };
        }
        start += len;
    }
}

vectorized!(unsafe fn load(operand: &Operand, range: Range<usize>, to: *mut f32) = load_with);

#[inline(always)]
unsafe fn load_with<V: Simd>(operand: &Operand, range: Range<usize>, to: *mut f32) {
    let step = operand.axis.step;
    for (position, offset, len) in operand.axis.runs(range) {
        let (from, to) =
            (operand.start.at(offset * operand.dtype.size() as isize), to.wrapping_add(position));
        macro_rules! convert {
            ($type:ty) => {
                convert!($type, |value: $type| value as f32)
            };
            ($type:ty, $widen:expr) => {{
                let from = from.cast::<$type>();
                match step {
                    0 => {
                        let value = V::splat($widen(*from));
                        for i in steps::<V>(len) {
                            value.store_up_to(to.add(i), len - i);
                        }
                    }
                    1 => {
                        for i in 0..len {
                            *to.add(i) = $widen(*from.add(i))
                        }
                    }
                    _ => {
                        for i in 0..len {
                            *to.add(i) = $widen(*from.offset(i as isize * step))
                        }
                    }
                }
            }};
        }
        // SAFETY: the run has `len` elements of the operand's dtype, and `to` has room for them.
        unsafe {
            match operand.dtype {
                DType::F32 if step == 1 => {
                    for i in steps::<V>(len) {
                        V::load_up_to(from.cast::<f32>().add(i), len - i)
                            .store_up_to(to.add(i), len - i);
                    }
                }
                DType::F16 if step == 1 => {
                    let (from, whole) = (from.cast::<u16>(), len - len % V::LANES);
                    for i in steps::<V>(whole) {
                        V::load_halves(from.add(i)).store(to.add(i));
                    }
                    (whole..len).for_each(|i| *to.add(i) = half::from_f16(*from.add(i)));
                }
                DType::F32 => convert!(f32),
                DType::Bool | DType::U8 => convert!(u8),
                DType::F16 => convert!(u16, half::from_f16),
                DType::BF16 => convert!(u16, half::from_bf16),
                DType::I8 => convert!(i8),
                DType::I32 => convert!(i32),
                DType::I64 => convert!(i64),
                dtype => unreachable!("a chain does not load {dtype}"),
            }
        }
    }
}

vectorized!(unsafe fn store(from: *const f32, to: *mut u8, dtype: DType, len: usize) = store_with);

// Plain loops, which the compiler vectorises for each instruction set.
#[inline(always)]
unsafe fn store_with<V: Simd>(from: *const f32, to: *mut u8, dtype: DType, len: usize) {
    macro_rules! truncate {
        ($type:ty) => {
            for i in 0..len {
                let value = *from.add(i);
                let outside = if value > 0.0 { <$type>::MAX } else { <$type>::MIN };
                *to.cast::<$type>().add(i) = match value.abs() < <$type>::MAX as f32 {
                    true => value.to_int_unchecked(),
                    false if value.is_nan() => 0,
                    false => outside,
                };
            }
        };
    }
    // SAFETY: the caller vouches for `len` elements on each side. The bounds turn NaN into a
    // number, so the unchecked conversion, which unlike `as` vectorises, is in range.
    unsafe {
        match dtype {
            DType::Bool | DType::U8 | DType::I8 => {
                for i in 0..len {
                    let value = *from.add(i);
                    let bounded = if value > -128.0 { value } else { -128.0 };
                    *to.add(i) = if bounded < 255.0 { bounded } else { 255.0 }
                        .to_int_unchecked::<i32>() as u8;
                }
            }
            DType::F16 => {
                let (to, whole) = (to.cast::<u16>(), len - len % V::LANES);
                for i in steps::<V>(whole) {
                    V::load(from.add(i)).store_halves(to.add(i));
                }
                (whole..len).for_each(|i| *to.add(i) = half::to_f16(*from.add(i)));
            }
            DType::BF16 => {
                for i in 0..len {
                    *to.cast::<u16>().add(i) = half::to_bf16(*from.add(i))
                }
            }
            DType::I32 => truncate!(i32),
            DType::I64 => truncate!(i64),
            _ => unreachable!("a chain does not store {dtype}"),
        }
    }
}
