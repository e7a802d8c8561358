//! Attention and its gradient, a block of queries at a time, so that scores never leave the cache.

use std::ops::Range;

use tynx_burn::{Buffers, Result, Spec};

use super::gemm::{Matrix, Right, Stack, Target, multiply};
use super::rows::{softmax_backward_in_place, softmax_of};
use crate::axis::Axis;
use crate::memory::Scratch;
use crate::simd::{Simd, vectorized};
use crate::tensor::Tensor;
use crate::threads::{SyncPtr, parallel_ranges};

/// Results hold the heads innermost but one, so that merging them afterwards is a view.
const HEADS_INSIDE: [usize; 4] = [0, 2, 1, 3];
const MAX_QUERIES: usize = 132;

fn heads(x: &Tensor) -> Stack {
    Stack {
        start: SyncPtr(x.ptr()),
        batch: x.axis(0..2),
        rows: x.axis(2..3),
        columns: x.axis(3..4),
    }
}

struct Attention {
    q: Stack,
    k: Stack,
    v: Stack,
    mask: Option<(Tensor, Stack)>,
    scale: f32,
    /// The rows and columns of a block of scores.
    score_rows: Axis,
    score_columns: Axis,
    /// The queries in one block.
    block: usize,
}

impl Attention {
    /// `inputs` must outlive it.
    fn new(inputs: &[Tensor], scale: f32) -> Result<Self> {
        let (q, k, v) = (&inputs[0], &inputs[1], &inputs[2]);
        let (queries, keys) = (q.shape()[2], k.shape()[2]);
        let mask = inputs.get(3).map(|mask| {
            let mut shape = mask.spec.shape.clone();
            shape[3] = keys;
            let mut mask = mask.clone().expand(&shape);
            if keys > 1 && mask.strides[3] != 1 {
                mask = mask.contiguous()?;
            }
            let mask = mask.expand(&[q.shape()[0], q.shape()[1], queries, keys]);
            Ok((mask.clone(), heads(&mask)))
        });
        let block = queries.div_ceil(queries.div_ceil(MAX_QUERIES));
        Ok(Self {
            q: heads(q),
            k: heads(k),
            v: heads(v),
            mask: mask.transpose()?,
            scale,
            // An odd number of cache lines keeps the rows in different sets.
            score_rows: Axis::new([(block.max(2), ((keys.div_ceil(16) | 1) * 16) as isize)]),
            score_columns: Axis::strided(keys, 1),
            block,
        })
    }

    fn queries(&self, block: usize) -> Range<usize> {
        block * self.block..self.q.rows.len().min((block + 1) * self.block)
    }

    fn new_scores(&self) -> Scratch {
        Scratch::new(self.block * self.score_rows.step as usize)
    }

    fn scores(&self, scores: &[f32]) -> Matrix<'_> {
        Matrix { start: scores.as_ptr(), rows: &self.score_rows, columns: &self.score_columns }
    }

    /// `left[queries] rightᵀ`, for one head.
    fn score(&self, left: &Stack, right: &Stack, head: usize, queries: &Range<usize>) -> Scratch {
        let mut scores = self.new_scores();
        let (a, b) = (
            from_row(left.matrix(head), queries.start),
            Right::Strided(right.matrix(head).transposed()),
        );
        let c = Target::new(scores.as_mut_ptr(), &self.score_rows);
        // SAFETY: the shape rule makes the depths equal, and the scratch holds a block of scores.
        unsafe { multiply(a, b, c, 0..queries.len(), 0..self.score_columns.len()) };
        scores
    }

    fn probabilities(&self, head: usize, queries: &Range<usize>) -> Scratch {
        let mut scores = self.score(&self.q, &self.k, head, queries);
        let mask = self.mask.as_ref().map(|(_, mask)| from_row(mask.matrix(head), queries.start));
        let rows = &mut scores[..queries.len() * self.score_rows.step as usize];
        // SAFETY: the mask is alive, and has a contiguous row of keys for each head and query.
        unsafe { normalize(self, rows, mask) };
        scores
    }

    /// The work of one block, in elements of a simple loop.
    fn cost(&self) -> usize {
        let depth = self.q.columns.len() + self.v.columns.len();
        self.score_columns.len() * (self.block * (4 + depth / 8) + depth)
    }
}

fn from_row(matrix: Matrix, row: usize) -> Matrix {
    Matrix { start: matrix.start.wrapping_offset(matrix.rows.offset(row)), ..matrix }
}

/// The rows of one head of a result, from `row` on.
fn target(result: &Stack, head: usize, row: usize) -> Target<'_> {
    Target::new(from_row(result.matrix(head), row).start.cast_mut(), &result.rows)
}

vectorized!(unsafe fn normalize(attention: &Attention, scores: &mut [f32], mask: Option<Matrix>) = normalize_with);

#[inline(always)]
unsafe fn normalize_with<V: Simd>(attention: &Attention, scores: &mut [f32], mask: Option<Matrix>) {
    let (stride, keys, scale) = (
        attention.score_rows.step as usize,
        attention.score_columns.len(),
        V::splat(attention.scale),
    );
    let mask = mask.map(|mask| (mask.start, mask.rows.step));
    softmax_of(
        scores,
        stride,
        keys,
        #[inline(always)]
        |query, at, row| {
            let added = match mask {
                // SAFETY: the caller vouches for this query's row.
                Some((start, step)) => unsafe {
                    V::load_up_to(start.offset(query as isize * step).add(at.start), at.len())
                },
                None => V::zero(),
            };
            V::read(&row[at]) * scale + added
        },
    );
}

vectorized!(fn score_gradient(g: &mut [f32], y: &[f32], scale: f32) = softmax_backward_in_place);

pub fn attention(inputs: &[Tensor], scale: f32, spec: &Spec) -> Result<Tensor> {
    let attention = Attention::new(inputs, scale)?;
    let result = Tensor::empty_in(spec, HEADS_INSIDE.into_iter())?;
    let (out, blocks) = (heads(&result), spec.shape[2].div_ceil(attention.block));
    parallel_ranges(out.batch.len() * blocks, attention.cost(), |tasks| {
        for (head, queries) in tasks.map(|task| (task / blocks, attention.queries(task % blocks))) {
            let weights = attention.probabilities(head, &queries);
            let (v, c) =
                (Right::Strided(attention.v.matrix(head)), target(&out, head, queries.start));
            // SAFETY: there is a row of `v` for each key, and no other task has these result rows.
            unsafe {
                multiply(attention.scores(&weights), v, c, 0..queries.len(), 0..spec.shape[3])
            };
        }
    });
    Ok(result)
}

/// `inputs` starts with the gradient of the result.
pub fn attention_backward(
    inputs: &[Tensor],
    scale: f32,
    specs: &[Spec],
) -> Result<Buffers<Tensor>> {
    let (g, attention) = (heads(&inputs[0]), Attention::new(&inputs[1..], scale)?);
    let results = specs.iter().map(|spec| Tensor::empty_in(spec, HEADS_INSIDE.into_iter()));
    let results = results.collect::<Result<Buffers<_>>>()?;
    let [dq, dk, dv] = [0, 1, 2].map(|i| heads(&results[i]));
    let (keys, stride) = (attention.score_columns.len(), attention.score_rows.step);
    let blocks = g.rows.len().div_ceil(attention.block);
    parallel_ranges(g.batch.len(), 3 * blocks * attention.cost(), |heads| {
        for (head, block) in heads.flat_map(|head| (0..blocks).map(move |block| (head, block))) {
            let queries = attention.queries(block);
            let weights = attention.probabilities(head, &queries);
            let mut slopes = attention.score(&g, &attention.v, head, &queries);
            for start in (0..queries.len()).map(|row| row * stride as usize) {
                score_gradient(&mut slopes[start..start + keys], &weights[start..], scale);
            }
            let (k, c) =
                (Right::Strided(attention.k.matrix(head)), target(&dq, head, queries.start));
            // SAFETY: there is a row of `k` for each key, and no other task has this head.
            unsafe {
                multiply(attention.scores(&slopes), k, c, 0..queries.len(), 0..dq.columns.len())
            };

            let depth = Axis::strided(queries.len(), stride);
            for (scores, right, result) in [(&weights, &g, &dv), (&slopes, &attention.q, &dk)] {
                let a = Matrix { columns: &depth, ..attention.scores(scores).transposed() };
                let b = Right::Strided(from_row(right.matrix(head), queries.start));
                let c = Target { accumulate: block > 0, ..target(result, head, 0) };
                // SAFETY: the depth is this block's queries in both, and no other task has this head.
                unsafe { multiply(a, b, c, 0..keys, 0..result.columns.len()) };
            }
        }
    });
    Ok(results)
}
