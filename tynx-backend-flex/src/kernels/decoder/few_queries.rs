//! Attention while decoding. Tasks take stretches of the keys, and their softmaxes are then joined.

use tynx_burn::Result;

use super::causal::Attention;
use crate::memory::Block;
use crate::simd::ints::totals;
use crate::simd::{MAX_LANES, Simd, for_vectors, math, prefetch, vectorized};
use crate::threads::parallel_rows;

/// The keys of a stretch, which stay in the nearest cache for all of a group's queries.
const STRETCH: usize = 64;

pub fn forward(call: &Attention, out: &mut [f32]) -> Result<()> {
    let (stretches, queries, width) = (call.keys.div_ceil(STRETCH), call.queries(), call.width);
    // For each stretch and query: the weighted values, the greatest score, and the weights' sum.
    let (groups, part) = (call.batch * call.groups, width + 2);
    let mut parts = Block::floats(groups * stretches * queries * part)?;
    parallel_rows(parts.slice_mut(), queries * part, STRETCH, |first, parts| {
        for (task, parts) in (first..).zip(parts.chunks_exact_mut(queries * part)) {
            attend(call, task / stretches, task % stretches * STRETCH, parts);
        }
    });
    for (group, parts) in parts.slice::<f32>().chunks_exact(stretches * queries * part).enumerate()
    {
        for query in 0..queries {
            let out = &mut out[call.result_row(group, query) * width..][..width];
            join(&parts[query * part..], queries * part, out);
        }
    }
    Ok(())
}

vectorized!(fn join(parts: &[f32], stride: usize, out: &mut [f32]) = joined);

#[inline(always)]
fn joined<V: Simd>(parts: &[f32], stride: usize, out: &mut [f32]) {
    let width = out.len();
    let peak = parts.chunks(stride).fold(f32::NEG_INFINITY, |peak, part| peak.max(part[width]));
    let mut total = V::zero();
    out.fill(0.0);
    for part in parts.chunks(stride).filter(|part| part[width + 1] != 0.0) {
        let weight = math::decay(V::splat(part[width] - peak));
        total = weight.mul_add(V::splat(part[width + 1]), total);
        for_vectors::<V>(
            0..width,
            #[inline(always)]
            |at| {
                V::read(&part[at.clone()])
                    .mul_add(weight, V::read(&out[at.clone()]))
                    .write(&mut out[at])
            },
        );
    }
    for_vectors::<V>(
        0..width,
        #[inline(always)]
        |at| (V::read(&out[at.clone()]) / total).write(&mut out[at]),
    );
}

vectorized!(fn attend(call: &Attention, group: usize, first: usize, parts: &mut [f32]) = attended);

#[inline(always)]
fn attended<V: Simd>(call: &Attention, group: usize, first: usize, parts: &mut [f32]) {
    let (key_stride, value_stride) = (call.k.0.strides[2], call.v.0.strides[2]);
    for (query, part) in parts.chunks_exact_mut(call.width + 2).enumerate() {
        let (seen, (out, facts)) = (call.seen(group, query), part.split_at_mut(call.width));
        let (start, end) = (seen.start.max(first), seen.end.min(first + STRETCH));
        if start >= end {
            facts.copy_from_slice(&[f32::NEG_INFINITY, 0.0]);
            continue;
        }
        let (q, count) = (call.q.at(call.place(group, query)), end - start);
        let [keys, values] = [&call.k, &call.v].map(|x| x.at(call.key(group, start)).as_ptr());
        let (mut weights, lowest) = ([0.0; STRETCH], V::splat(f32::NEG_INFINITY));
        let mut peak = lowest;
        // A long cache comes from memory, so the next stretch is fetched meanwhile: its keys beside
        // the first query, and its values beside the last.
        let [next_keys, next_values] = [(keys, key_stride), (values, value_stride)]
            .map(|(start, stride)| start.wrapping_offset(STRETCH as isize * stride));
        let (is_first, is_last) = (query == 0, query + 1 == call.queries());
        for block in (0..count).step_by(V::LANES) {
            let mut dots = [V::zero(); MAX_LANES];
            for_vectors::<V>(
                0..call.depth,
                #[inline(always)]
                |at| {
                    let q = V::read(&q[at.clone()]);
                    for (index, dot) in dots[..V::LANES].iter_mut().enumerate() {
                        let key = (block + index).min(count - 1) as isize;
                        if is_first {
                            prefetch(
                                next_keys
                                    .wrapping_offset(key * key_stride + at.start as isize)
                                    .cast(),
                            );
                        }
                        if is_last {
                            prefetch(
                                next_values
                                    .wrapping_offset(key * value_stride + at.start as isize)
                                    .cast(),
                            );
                        }
                        // SAFETY: the key is one of those seen, and has `depth` elements.
                        let key = unsafe {
                            V::load_up_to(keys.offset(key * key_stride).add(at.start), at.len())
                        };
                        *dot = key.mul_add(q, *dot);
                    }
                },
            );
            let scores = (totals(&mut dots) * V::splat(call.scale)).first_or(count - block, lowest);
            scores.write(&mut weights[block..]);
            peak = peak.max(scores);
        }
        // Finite, so that keys which all score minus infinity weigh nothing.
        peak = V::splat(f32::MIN).max(peak).fold(
            #[inline(always)]
            |a, b| a.max(b),
        );
        let mut total = V::zero();
        for block in (0..count).step_by(V::LANES) {
            let weight = math::decay(V::read(&weights[block..]) - peak);
            weight.write(&mut weights[block..]);
            total = total + weight;
        }
        facts.copy_from_slice(&[peak.lanes()[0], total.total().lanes()[0]]);
        for (chunk, out) in out.chunks_mut(4 * V::LANES).enumerate() {
            let (values, mut sums) = (values.wrapping_add(chunk * 4 * V::LANES), [V::zero(); 4]);
            // SAFETY: the values are those of the keys seen, and have these columns.
            unsafe {
                match out.len() == 4 * V::LANES {
                    true => weigh(&mut sums, &weights[..count], values, value_stride, 4 * V::LANES),
                    false => weigh(&mut sums, &weights[..count], values, value_stride, out.len()),
                }
            }
            for (sum, out) in sums.into_iter().zip(out.chunks_mut(V::LANES)) {
                sum.write(out);
            }
        }
    }
}

/// # Safety
/// A row of `columns` values must be readable for each weight.
#[inline(always)]
unsafe fn weigh<V: Simd>(
    sums: &mut [V; 4],
    weights: &[f32],
    values: *const f32,
    stride: isize,
    columns: usize,
) {
    for (key, &weight) in weights.iter().enumerate() {
        for (index, sum) in sums.iter_mut().enumerate() {
            let at = values.wrapping_offset(key as isize * stride).wrapping_add(index * V::LANES);
            if index * V::LANES < columns {
                // SAFETY: the caller vouches for the columns that are left.
                *sum = unsafe { V::load_up_to(at, columns - index * V::LANES) }
                    .mul_add(V::splat(weight), *sum);
            }
        }
    }
}
