//! The transforms of Winograd's F(2×2, 3×3) and F(4×4, 3×3), vectorised over channels.
//!
//! F(4×4) interpolates at 0, ±√½, ±√2 and ∞, which rounds less than the usual 0, ±1, ±2 and ∞.

use std::f32::consts::{FRAC_1_SQRT_2 as A, SQRT_2 as B};
use std::ops::Range;

use crate::kernels::gemm::Finish;
use crate::simd::{Simd, steps, vectorized};

/// The side of a tile of outputs.
#[derive(Clone, Copy, PartialEq)]
pub enum Tile {
    Two = 2,
    Four = 4,
}

#[derive(Clone, Copy)]
pub enum Transform {
    Input,
    Filter,
    Output,
    /// The transposes of the last two, which carry gradients back.
    FilterGrad,
    OutputGrad,
}

/// A square of pixels whose channels are contiguous. Those outside `inside` are zero when read, and
/// skipped when written.
pub struct Square {
    pub start: *mut f32,
    pub strides: [isize; 2],
    pub inside: [Range<usize>; 2],
}

impl Square {
    /// A whole square of `side` by `side` pixels that are `stride` apart.
    pub fn whole(start: *mut f32, side: usize, stride: usize) -> Self {
        Self {
            start,
            strides: [(side * stride) as isize, stride as isize],
            inside: [0..side, 0..side],
        }
    }
}

/// What the filter transform divides each point's value by.
const NORM_A: f32 = 1.0 / -1.5;
const NORM_B: f32 = 1.0 / 6.0;

/// Each transform along one axis.
mod line {
    use super::{A, B, NORM_A, NORM_B, Simd};

    #[inline(always)]
    fn add_scaled<V: Simd>(term: V, factor: f32, x: V) -> V {
        x.mul_add(V::splat(factor), term)
    }

    #[inline(always)]
    pub fn input_2<V: Simd>(d: [V; 4]) -> [V; 4] {
        [d[0] - d[2], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    }

    #[inline(always)]
    pub fn filter_2<V: Simd>(g: [V; 3]) -> [V; 4] {
        let even = (g[0] + g[2]) * V::splat(0.5);
        [g[0], add_scaled(even, 0.5, g[1]), add_scaled(even, -0.5, g[1]), g[2]]
    }

    #[inline(always)]
    pub fn output_2<V: Simd>(m: [V; 4]) -> [V; 2] {
        [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    }

    #[inline(always)]
    pub fn filter_grad_2<V: Simd>(u: [V; 4]) -> [V; 3] {
        let sum = u[1] + u[2];
        [add_scaled(u[0], 0.5, sum), (u[1] - u[2]) * V::splat(0.5), add_scaled(u[3], 0.5, sum)]
    }

    #[inline(always)]
    pub fn output_grad_2<V: Simd>(y: [V; 2]) -> [V; 4] {
        [y[0], y[0] + y[1], y[0] - y[1], y[1]]
    }

    #[inline(always)]
    pub fn input_4<V: Simd>(d: [V; 6]) -> [V; 6] {
        let (even_a, odd_a) = (add_scaled(d[4], -2.0, d[2]), add_scaled(d[3], -2.0, d[1]));
        let (even_b, odd_b) = (add_scaled(d[4], -0.5, d[2]), add_scaled(d[3], -0.5, d[1]));
        [
            add_scaled(d[0] + d[4], -2.5, d[2]),
            add_scaled(even_a, A, odd_a),
            add_scaled(even_a, -A, odd_a),
            add_scaled(even_b, B, odd_b),
            add_scaled(even_b, -B, odd_b),
            add_scaled(d[1] + d[5], -2.5, d[3]),
        ]
    }

    #[inline(always)]
    pub fn filter_4<V: Simd>(g: [V; 3]) -> [V; 6] {
        let even_a = add_scaled(g[0], 0.5, g[2]) * V::splat(NORM_A);
        let even_b = add_scaled(g[0], 2.0, g[2]) * V::splat(NORM_B);
        [
            g[0],
            add_scaled(even_a, A * NORM_A, g[1]),
            add_scaled(even_a, -A * NORM_A, g[1]),
            add_scaled(even_b, B * NORM_B, g[1]),
            add_scaled(even_b, -B * NORM_B, g[1]),
            g[2],
        ]
    }

    #[inline(always)]
    pub fn output_4<V: Simd>(m: [V; 6]) -> [V; 4] {
        let (even_a, odd_a) = (m[1] + m[2], (m[1] - m[2]) * V::splat(A));
        let (even_b, odd_b) = (m[3] + m[4], (m[3] - m[4]) * V::splat(B));
        [
            m[0] + even_a + even_b,
            odd_a + odd_b,
            add_scaled(even_b + even_b, 0.5, even_a),
            add_scaled(add_scaled(m[5], 0.5, odd_a), 2.0, odd_b),
        ]
    }

    #[inline(always)]
    pub fn filter_grad_4<V: Simd>(u: [V; 6]) -> [V; 3] {
        let (even_a, even_b) = ((u[1] + u[2]) * V::splat(NORM_A), (u[3] + u[4]) * V::splat(NORM_B));
        [
            u[0] + even_a + even_b,
            add_scaled((u[1] - u[2]) * V::splat(A * NORM_A), B * NORM_B, u[3] - u[4]),
            add_scaled(add_scaled(u[5], 0.5, even_a), 2.0, even_b),
        ]
    }

    #[inline(always)]
    pub fn output_grad_4<V: Simd>(y: [V; 4]) -> [V; 6] {
        let (even_a, odd_a) = (add_scaled(y[0], 0.5, y[2]), add_scaled(y[1], 0.5, y[3]));
        let (even_b, odd_b) = (add_scaled(y[0], 2.0, y[2]), add_scaled(y[1], 2.0, y[3]));
        [
            y[0],
            add_scaled(even_a, A, odd_a),
            add_scaled(even_a, -A, odd_a),
            add_scaled(even_b, B, odd_b),
            add_scaled(even_b, -B, odd_b),
            y[3],
        ]
    }
}

vectorized!(pub unsafe fn transform(
    tile: Tile, kind: Transform, from: &Square, to: &Square, channels: usize, finish: &Finish,
) = transform_with);

/// Transforms a square along both axes. Only [`Transform::Output`] applies `finish`.
///
/// # Safety
/// The pixels inside each square must have `channels` valid elements, as must the finish.
#[inline(always)]
unsafe fn transform_with<V: Simd>(
    tile: Tile,
    kind: Transform,
    from: &Square,
    to: &Square,
    channels: usize,
    finish: &Finish,
) {
    macro_rules! with {
        ($line:ident, $finish:expr) => {
            // SAFETY: the caller's promises are passed on.
            unsafe {
                both_axes(
                    from,
                    to,
                    channels,
                    $finish,
                    #[inline(always)]
                    |x| line::$line::<V>(x),
                )
            }
        };
    }
    match (tile, kind) {
        (Tile::Two, Transform::Input) => with!(input_2, Finish::NONE),
        (Tile::Two, Transform::Filter) => with!(filter_2, Finish::NONE),
        (Tile::Two, Transform::Output) => with!(output_2, *finish),
        (Tile::Two, Transform::FilterGrad) => with!(filter_grad_2, Finish::NONE),
        (Tile::Two, Transform::OutputGrad) => with!(output_grad_2, Finish::NONE),
        (Tile::Four, Transform::Input) => with!(input_4, Finish::NONE),
        (Tile::Four, Transform::Filter) => with!(filter_4, Finish::NONE),
        (Tile::Four, Transform::Output) => with!(output_4, *finish),
        (Tile::Four, Transform::FilterGrad) => with!(filter_grad_4, Finish::NONE),
        (Tile::Four, Transform::OutputGrad) => with!(output_grad_4, Finish::NONE),
    }
}

#[inline(always)]
unsafe fn both_axes<V: Simd, const IN: usize, const OUT: usize>(
    from: &Square,
    to: &Square,
    channels: usize,
    finish: Finish,
    line: impl Fn([V; IN]) -> [V; OUT] + Copy,
) {
    let whole = from.inside == [0..IN, 0..IN]
        && to.inside == [0..OUT, 0..OUT]
        && channels.is_multiple_of(V::LANES);
    // SAFETY: the caller's promises are passed on, and checks are dropped only where all is inside.
    unsafe {
        if whole {
            vectors::<V, IN, OUT, true>(from, to, channels, finish, line);
        } else {
            vectors::<V, IN, OUT, false>(from, to, channels, finish, line);
        }
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices are also coordinates")]
unsafe fn vectors<V: Simd, const IN: usize, const OUT: usize, const WHOLE: bool>(
    from: &Square,
    to: &Square,
    channels: usize,
    finish: Finish,
    line: impl Fn([V; IN]) -> [V; OUT],
) {
    let bits = |square: &Square| {
        square.inside.clone().map(|range| (1u32 << range.end) - (1 << range.start.min(range.end)))
    };
    let inside = |[rows, columns]: [u32; 2], i: usize, j: usize| {
        WHOLE || (rows >> i) & (columns >> j) & 1 == 1
    };
    let offset =
        |strides: [isize; 2], i: usize, j: usize| i as isize * strides[0] + j as isize * strides[1];
    let (source, source_strides, read) = (from.start, from.strides, bits(from));
    let (target, target_strides, written) = (to.start, to.strides, bits(to));
    for channel in steps::<V>(channels) {
        let count = if WHOLE { V::LANES } else { channels - channel };
        let mut half = [[V::zero(); IN]; OUT];
        for i in 0..IN {
            let mut row = [V::zero(); IN];
            for j in 0..IN {
                if inside(read, i, j) {
                    // SAFETY: this pixel is inside.
                    row[j] = unsafe {
                        V::load_up_to(
                            source.wrapping_offset(offset(source_strides, i, j)).add(channel),
                            count,
                        )
                    };
                }
            }
            let row = line(row);
            for j in 0..OUT {
                half[j][i] = row[j];
            }
        }
        for j in 0..OUT {
            let column = line(half[j]);
            for i in 0..OUT {
                if inside(written, i, j) {
                    let at = offset(target_strides, i, j);
                    // SAFETY: this pixel is inside.
                    unsafe {
                        finish
                            .apply(column[i], at, channel, count)
                            .store_up_to(target.offset(at).add(channel), count)
                    };
                }
            }
        }
    }
}
