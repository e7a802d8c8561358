//! Adam, for any number of parameters in one parallel pass.

use tynx_burn::{Buffers, Result};

use crate::memory::Life;
use crate::simd::{Simd, steps, vectorized};
use crate::tensor::Tensor;
use crate::threads::{SyncPtr, parallel_ranges};

/// The operands of one `adam_update`.
pub const OPERANDS: usize = 6;

struct Update {
    /// Where its elements start, when those of all the updates are counted in turn.
    first: usize,
    count: usize,
    grad: SyncPtr<f32>,
    /// The parameter and the two moments.
    old: [SyncPtr<f32>; 3],
    new: [SyncPtr<f32>; 3],
    rates: Rates,
}

#[derive(Clone, Copy)]
struct Rates {
    m: f32,
    v: f32,
    eps: f32,
    l2: f32,
    shrink: f32,
    step_size: f32,
    v_correction: f32,
}

impl Rates {
    fn new(step: f32, rates: &[f32]) -> Self {
        let [lr, m, v, eps, l2, decay] = std::array::from_fn(|i| rates[i]);
        let correction = |rate: f32| -(f64::from(step) * f64::from(-rate).ln_1p()).exp_m1();
        let (step_size, v_correction) =
            ((f64::from(lr) / correction(m)) as f32, correction(v).sqrt().recip() as f32);
        Self { m, v, eps, l2, shrink: 1.0 - lr * decay, step_size, v_correction }
    }
}

/// Runs one update for each six `inputs`, and overwrites those that are `donated` where it can.
///
/// Results take the layout of the gradient, so that from the second step on nothing is transposed.
pub fn adam(inputs: &[Tensor], donated: &[bool]) -> Result<Buffers<Tensor>> {
    // The handles are the caller's and the one in `inputs`. Counted first, before any is cloned.
    let free: Vec<bool> =
        inputs.iter().zip(donated).map(|(x, &donated)| donated && x.is_exclusive(2)).collect();
    let count = inputs.len() / OPERANDS;
    let (mut results, mut sources, mut updates) =
        (Buffers::with_capacity(4 * count), Vec::with_capacity(count), Vec::with_capacity(count));
    let (mut total, mut last) = (0, None);
    for (index, operands) in inputs.chunks_exact(OPERANDS).enumerate() {
        let order = operands[1].order();
        let grad = operands[1].clone().dense_in(&order)?;
        let (mut old, mut new) = ([SyncPtr(grad.ptr()); 3], [SyncPtr(grad.ptr()); 3]);
        for (slot, position) in [0, 2, 3].into_iter().enumerate() {
            let x = &operands[position];
            let result = if !x.is_dense_in(&order) {
                // A caller that gives it up now will have the result overwritten in every later step.
                let lasts = donated.get(index * OPERANDS + position) == Some(&true);
                x.copy_for(if lasts { Life::Long } else { Life::Any }, &order)?
            } else if free.get(index * OPERANDS + position) == Some(&true) {
                x.cache().clear();
                x.clone()
            } else {
                Tensor::empty_in(&x.spec, order.iter().copied())?
            };
            new[slot] = SyncPtr(result.ptr());
            old[slot] = if x.is_dense_in(&order) { SyncPtr(x.ptr()) } else { new[slot] };
            results.push(result);
        }
        let step = operands[4].memory::<f32>()[0] + 1.0;
        results.push(Tensor::full(&operands[4].spec, tynx_burn::Scalar::Float(step.into()))?);
        let given = (step, operands[5].ptr::<f32>(), operands[5].strides[0]);
        let rates = match updates.last() {
            Some(Update { rates, .. }) if last == Some(given) => *rates,
            _ => Rates::new(step, operands[5].clone().contiguous()?.memory()),
        };
        last = Some(given);
        updates.push(Update {
            first: total,
            count: grad.spec.count(),
            grad: SyncPtr(grad.ptr()),
            old,
            new,
            rates,
        });
        total += grad.spec.count();
        sources.push(grad);
    }
    // Everything is allocated, so nothing can fail once the first input is overwritten.
    parallel_ranges(total, 2, |range| {
        let skipped = updates.partition_point(|update| update.first + update.count <= range.start);
        for update in updates[skipped..].iter().take_while(|update| update.first < range.end) {
            let start = range.start.saturating_sub(update.first);
            // SAFETY: all are dense with `count` elements, kept alive by `inputs`, `sources` and
            // `results`. Those written are new or given up, and no other task has this part.
            unsafe {
                update_part(update, start, update.count.min(range.end - update.first) - start)
            };
        }
    });
    Ok(results)
}

vectorized!(unsafe fn update_part(update: &Update, start: usize, len: usize) = update_part_with);

#[inline(always)]
unsafe fn update_part_with<V: Simd>(update: &Update, start: usize, len: usize) {
    let Update { grad, old, new, .. } = *update;
    let Rates { m: m_rate, v: v_rate, eps, l2, shrink, step_size, v_correction } = update.rates;
    let (zero, least) = (V::zero(), V::splat(f32::MIN_POSITIVE));
    for i in steps::<V>(len) {
        let (at, left) = ((start + i) as isize, len - i);
        // SAFETY: the caller vouches for `len` elements from `start` in each tensor.
        unsafe {
            let (param, g) = (V::load_up_to(old[0].at(at), left), V::load_up_to(grad.at(at), left));
            let (m, v) = (V::load_up_to(old[1].at(at), left), V::load_up_to(old[2].at(at), left));
            let g = param.mul_add(V::splat(l2), g);
            let m = (g - m).mul_add(V::splat(m_rate), m);
            let v = g.mul_add(g, zero - v).mul_add(V::splat(v_rate), v);
            // Without gradients a moment decays to a subnormal and sticks there, slowing every step.
            let (m, v) =
                (V::select(m.abs().lt(least), zero, m), V::select(v.abs().lt(least), zero, v));
            let direction = m / v.sqrt().mul_add(V::splat(v_correction), V::splat(eps));
            direction
                .mul_add(V::splat(-step_size), param * V::splat(shrink))
                .store_up_to(new[0].at(at), left);
            m.store_up_to(new[1].at(at), left);
            v.store_up_to(new[2].at(at), left);
        }
    }
}
