//! Attention for many queries, a tile of them in the lanes.
//!
//! So laid out, the softmax needs no sum across lanes, and keys and values need no packing. A tile
//! meets only the keys that its queries see, and memory is linear in their number.

use std::ops::Range;

use tynx_burn::Result;

use super::Rows;
use super::causal::Attention;
use crate::memory::{Block, Scratch};
use crate::simd::{self, MAX_LANES, Simd, math, transpose, vectorized};
use crate::threads::{SyncPtr, parallel, parallel_rows};

/// The rows of a product that are summed together.
const ROWS: usize = 6;
/// The backward pass has at least this many tasks, if it can, whatever the threads.
const LEAST_TASKS: usize = 12;

/// The vectors of a tile.
const fn vectors<V: Simd>() -> usize {
    if V::LANES == 16 || cfg!(target_arch = "aarch64") { 4 } else { 2 }
}

const fn tile_size<V: Simd>() -> usize {
    vectors::<V>() * V::LANES
}

vectorized!(fn read_tile_size(size: &mut usize) = tile_size_into);

#[inline(always)]
fn tile_size_into<V: Simd>(size: &mut usize) {
    *size = tile_size::<V>();
}

fn chosen_tile_size() -> usize {
    let mut size = 0;
    read_tile_size(&mut size);
    size
}

pub fn forward(call: &Attention, out: &mut [f32]) {
    let (size, out) = (chosen_tile_size(), SyncPtr(out.as_mut_ptr()));
    let tiles = call.queries().div_ceil(size);
    parallel(call.batch * call.groups * tiles, |task| {
        // Late tiles see more keys, so each is followed by an early one.
        let (group, turn) = (task / tiles, task % tiles);
        let index = if turn % 2 == 0 { tiles - 1 - turn / 2 } else { turn / 2 };
        // SAFETY: each tile writes the rows of its own queries.
        unsafe { forward_tile(&Tile::new(call, group, index, size), out) };
    });
}

pub fn backward(
    call: &Attention,
    g: &Rows<3>,
    [queries, keys, values]: [&mut [f32]; 3],
) -> Result<()> {
    let (size, groups) = (chosen_tile_size(), call.batch * call.groups);
    let tiles = call.queries().div_ceil(size);
    // Each stripe of a group's tiles has sums of its own for the keys and the values.
    let stripes = LEAST_TASKS.div_ceil(groups).min(tiles);
    let widths = [call.depth, call.width].map(|width| width.next_multiple_of(size));
    let part = call.keys * (widths[0] + widths[1]);
    let (sums, out) = (Block::floats(groups * stripes * part)?, SyncPtr(queries.as_mut_ptr()));
    parallel(groups * stripes, |task| {
        // SAFETY: each task has its own sums, and each tile writes the rows of its own queries.
        unsafe {
            let sums = SyncPtr(sums.ptr::<f32>()).slice(task * part, part);
            sums.fill(0.0);
            for index in (task % stripes..tiles).step_by(stripes) {
                backward_tile(&Tile::new(call, task / stripes, index, size), g, out, sums);
            }
        }
    });
    let parts =
        [(keys, call.depth, 0, widths[0]), (values, call.width, call.keys * widths[0], widths[1])];
    for (out, width, start, stride) in parts {
        parallel_rows(out, width, stripes, |first, out| {
            out.fill(0.0);
            for (row, out) in (first..).zip(out.chunks_exact_mut(width)) {
                for task in row / call.keys * stripes..(row / call.keys + 1) * stripes {
                    let sums =
                        &sums.slice::<f32>()[task * part + start + row % call.keys * stride..];
                    out.iter_mut().zip(sums).for_each(|(out, sum)| *out += sum);
                }
            }
        });
    }
    Ok(())
}

/// A matrix that is read an element at a time.
#[derive(Clone, Copy)]
struct Factor {
    start: *const f32,
    rows: (usize, isize),
    depth: (usize, isize),
}

impl Factor {
    fn transposed(self) -> Self {
        Self { rows: self.depth, depth: self.rows, ..self }
    }
}

vectorized!(unsafe fn multiply(a: Factor, b: &[f32], out: &mut [f32], stride: usize, adds: bool) = product);

/// Sets, or adds to, a tile's width of each row of `out`. Rows of `b` and `out` are `stride` apart.
///
/// # Safety
/// `a` must be readable.
#[inline(always)]
unsafe fn product<V: Simd>(a: Factor, b: &[f32], out: &mut [f32], stride: usize, adds: bool) {
    let (width, rows) = (vectors::<V>(), a.rows.0);
    assert!(b.len() >= (a.depth.0 - 1) * stride + tile_size::<V>());
    for top in (0..rows).step_by(ROWS) {
        let start =
            |row: usize| a.start.wrapping_offset((top + row).min(rows - 1) as isize * a.rows.1);
        let (starts, mut sums) = (std::array::from_fn::<_, ROWS, _>(start), [[V::zero(); 4]; ROWS]);
        for index in 0..a.depth.0 {
            let mut factors = [V::zero(); 4];
            // SAFETY: `b` was just seen to have this row, and the caller vouches for `a`.
            unsafe {
                for (vector, factor) in factors[..width].iter_mut().enumerate() {
                    *factor = V::load(b.as_ptr().add(index * stride + vector * V::LANES));
                }
                for (start, sums) in starts.iter().zip(&mut sums) {
                    let element = V::splat(*start.offset(index as isize * a.depth.1));
                    for vector in 0..width {
                        sums[vector] = element.mul_add(factors[vector], sums[vector]);
                    }
                }
            }
        }
        for (row, sums) in sums.into_iter().enumerate() {
            if top + row < rows {
                let out = &mut out[(top + row) * stride..][..tile_size::<V>()];
                for (sum, out) in sums.into_iter().zip(out.chunks_exact_mut(V::LANES)) {
                    if adds { sum + V::read(out) } else { sum }.write(out);
                }
            }
        }
    }
}

struct Tile<'a> {
    call: &'a Attention,
    group: usize,
    size: usize,
    queries: Range<usize>,
    /// Those that any of the queries sees.
    keys: Range<usize>,
}

impl<'a> Tile<'a> {
    fn new(call: &'a Attention, group: usize, index: usize, size: usize) -> Self {
        let queries = index * size..call.queries().min((index + 1) * size);
        let keys = call.seen(group, queries.start).start..call.seen(group, queries.end - 1).end;
        Self { call, group, size, queries, keys }
    }

    /// The tile's keys or values, a row for each.
    fn cached(&self, x: &Rows<3>) -> Factor {
        let first = x.at(self.call.key(self.group, self.keys.start));
        Factor {
            start: first.as_ptr(),
            rows: (self.keys.len(), x.0.strides[2]),
            depth: (first.len(), 1),
        }
    }

    /// `a` times `b`, whose rows are tiles.
    ///
    /// # Safety
    /// `a` must be readable.
    unsafe fn times(&self, a: Factor, b: &[f32]) -> Scratch {
        let mut out = Scratch::new(a.rows.0 * self.size);
        // SAFETY: the caller vouches for `a`.
        unsafe { multiply(a, b, &mut out, self.size, false) };
        out
    }

    /// The tile's rows of `x`, with the queries in the lanes.
    #[inline(always)]
    fn turned<V: Simd>(&self, x: &Rows<3>) -> Scratch {
        let width = x.0.shape()[3];
        let mut out = Scratch::new(width * self.size);
        for lane in (0..self.size).step_by(V::LANES) {
            let queries = (self.queries.start + lane..self.queries.end).take(V::LANES);
            let rows: smallvec::SmallVec<[_; MAX_LANES]> =
                queries.map(|query| x.at(self.call.place(self.group, query))).collect();
            for at in (0..width).step_by(V::LANES) {
                let (to, sizes) = (
                    out[at * self.size + lane..].as_mut_ptr(),
                    (rows.len(), V::LANES.min(width - at)),
                );
                // SAFETY: each row has those columns, and `out` a tile for each of them.
                unsafe {
                    transpose::<V>(
                        |row| rows[row][at..].as_ptr(),
                        sizes,
                        to,
                        self.size as isize,
                        V::LANES,
                    )
                };
            }
        }
        out
    }

    /// Writes what has the queries in the lanes to their rows of a result.
    ///
    /// # Safety
    /// Those rows must be this task's.
    #[inline(always)]
    unsafe fn write<V: Simd>(&self, turned: &[f32], out: SyncPtr<f32>) {
        let width = turned.len() / self.size;
        let mut rows = Scratch::new(V::LANES * width);
        for lane in (0..self.queries.len()).step_by(V::LANES) {
            for at in (0..width).step_by(V::LANES) {
                let count = V::LANES.min(width - at);
                let from = |row: usize| turned[(at + row) * self.size + lane..].as_ptr();
                // SAFETY: each row of `turned` is a whole tile, and `rows` has these columns.
                unsafe {
                    transpose::<V>(
                        from,
                        (count, V::LANES),
                        rows[at..].as_mut_ptr(),
                        width as isize,
                        count,
                    )
                };
            }
            for (query, row) in
                (self.queries.start + lane..self.queries.end).zip(rows.chunks_exact(width))
            {
                // SAFETY: the caller vouches for this row.
                unsafe { out.slice(self.call.result_row(self.group, query) * width, width) }
                    .copy_from_slice(row);
            }
        }
    }

    /// Each key's weight for each query, and the factor that makes a query's sum to 1.
    #[inline(always)]
    fn weights<V: Simd>(&self) -> (Scratch, [V; 4]) {
        // SAFETY: the factor is of the keys' own tensor.
        let mut scores =
            unsafe { self.times(self.cached(&self.call.k), &self.turned::<V>(&self.call.q)) };
        let (lowest, mut factors) = (V::splat(f32::NEG_INFINITY), [V::zero(); 4]);
        for (vector, factor) in factors[..vectors::<V>()].iter_mut().enumerate() {
            let (lane, mut bounds) = (vector * V::LANES, [[0.0; MAX_LANES]; 2]);
            let [firsts, ends] = &mut bounds;
            for (index, (first, end)) in firsts.iter_mut().zip(ends).take(V::LANES).enumerate() {
                let seen = self.call.seen(
                    self.group,
                    (self.queries.start + lane + index).min(self.queries.end - 1),
                );
                (*first, *end) = (seen.start as f32, seen.end as f32);
            }
            let (first, end, mut peak) = (V::read(&bounds[0]), V::read(&bounds[1]), lowest);
            for (key, row) in self.keys.clone().zip(scores.chunks_exact_mut(tile_size::<V>())) {
                let (key, row) = (V::splat(key as i32 as f32), &mut row[lane..][..V::LANES]);
                let score =
                    V::select(key.lt(end), V::read(row) * V::splat(self.call.scale), lowest);
                let score = V::select(first.le(key), score, lowest);
                score.write(row);
                peak = peak.max(score);
            }
            let mut total = V::zero();
            for row in scores.chunks_exact_mut(tile_size::<V>()) {
                let weight = math::decay(V::read(&row[lane..][..V::LANES]) - peak);
                weight.write(&mut row[lane..][..V::LANES]);
                total = total + weight;
            }
            *factor = V::splat(1.0) / total;
        }
        (scores, factors)
    }

    /// Adds, to each key's row of `sums`, the tile's rows of `x` by that key's `weights`.
    fn add_to_keys(&self, weights: &[f32], x: &Rows<3>, sums: &mut [f32]) {
        let (count, stride) = (self.queries.len(), sums.len() / self.call.keys);
        let mut rows = Scratch::new(count * stride);
        for (query, out) in self.queries.clone().zip(rows.chunks_exact_mut(stride)) {
            let row = x.at(self.call.place(self.group, query));
            out[..row.len()].copy_from_slice(row);
            out[row.len()..].fill(0.0);
        }
        assert!(weights.len() == self.keys.len() * self.size);
        let a = Factor {
            start: weights.as_ptr(),
            rows: (self.keys.len(), self.size as isize),
            depth: (count, 1),
        };
        for at in (0..stride).step_by(self.size) {
            // SAFETY: the weights were just seen to have a tile for each key.
            unsafe {
                multiply(a, &rows[at..], &mut sums[self.keys.start * stride + at..], stride, true)
            };
        }
    }
}

#[inline(always)]
fn scale_lanes<V: Simd>(tiles: &mut [f32], factors: [V; 4]) {
    for tile in tiles.chunks_exact_mut(tile_size::<V>()) {
        for (lanes, factor) in tile.chunks_exact_mut(V::LANES).zip(factors) {
            (V::read(lanes) * factor).write(lanes);
        }
    }
}

vectorized!(unsafe fn forward_tile(tile: &Tile, out: SyncPtr<f32>) = attended);

/// # Safety
/// The tile's rows of `out` must be this task's.
#[inline(always)]
unsafe fn attended<V: Simd>(tile: &Tile, out: SyncPtr<f32>) {
    let (weights, factors) = tile.weights::<V>();
    // SAFETY: the factor is of the values' own tensor, and the caller vouches for the rows.
    unsafe {
        let mut result = tile.times(tile.cached(&tile.call.v).transposed(), &weights);
        scale_lanes(&mut result, factors);
        tile.write::<V>(&result, out);
    }
}

vectorized!(unsafe fn backward_tile(tile: &Tile, g: &Rows<3>, out: SyncPtr<f32>, sums: &mut [f32]) = differentiated);

/// # Safety
/// The tile's rows of `out` must be this task's.
#[inline(always)]
unsafe fn differentiated<V: Simd>(tile: &Tile, g: &Rows<3>, out: SyncPtr<f32>, sums: &mut [f32]) {
    let (call, size) = (tile.call, tile_size::<V>());
    let (mut weights, factors) = tile.weights::<V>();
    scale_lanes(&mut weights, factors);
    // SAFETY: the factor is of the values' own tensor.
    let mut slopes = unsafe { tile.times(tile.cached(&call.v), &tile.turned::<V>(g)) };
    for lanes in simd::steps::<V>(size).map(|lane| lane..lane + V::LANES) {
        let mut mean = V::zero();
        for (slopes, weights) in slopes.chunks_exact(size).zip(weights.chunks_exact(size)) {
            mean = V::read(&slopes[lanes.clone()]).mul_add(V::read(&weights[lanes.clone()]), mean);
        }
        for (slopes, weights) in slopes.chunks_exact_mut(size).zip(weights.chunks_exact(size)) {
            let (slopes, weights) = (&mut slopes[lanes.clone()], V::read(&weights[lanes.clone()]));
            ((V::read(slopes) - mean) * weights * V::splat(call.scale)).write(slopes);
        }
    }
    let (keys, values) = sums.split_at_mut(call.keys * call.depth.next_multiple_of(size));
    tile.add_to_keys(&slopes, &call.q, keys);
    tile.add_to_keys(&weights, g, values);
    // SAFETY: the factor is of the keys' own tensor, and the caller vouches for the rows.
    unsafe { tile.write::<V>(&tile.times(tile.cached(&call.k).transposed(), &slopes), out) };
}
