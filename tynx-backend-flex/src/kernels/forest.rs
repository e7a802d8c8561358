//! `forest`: the sum of the leaves that each row reaches in some decision trees.
//!
//! A step down a tree has no branch, and several walks take their steps in turn, so that the loads
//! of one hide behind those of the others. For many rows, a small tree is quicker still if every
//! one of its tests is made, on whole vectors.

use smallvec::smallvec;
use tynx_burn::{Buffers, DType, Error, Result, Settings, Spec, Specs, bail, ensure};

use crate::memory::{Block, Scratch};
use crate::packed::Form;
use crate::primitives::Primitive;
use crate::simd::{Simd, steps, vectorized};
use crate::tensor::Tensor;
use crate::threads::parallel_rows;

const WALKS: usize = 8;
/// The rows that go through one tree together, so that it is read once for all of them.
const BLOCK: usize = 128;
/// With fewer rows or more columns than these, each row goes through the trees alone.
const FEWEST_IN_BLOCK: usize = 24;
const MOST_COLUMNS: usize = 8192;
/// The most nodes of a tree whose tests are all made, for each lane of a vector.
const NODES_PER_LANE: usize = 24;
const DEEPEST: usize = 64;

#[derive(Debug)]
pub struct Forest {
    depth: usize,
    targets: usize,
}

/// Tables whose every entry is in range.
struct Trees<'a> {
    /// The column to test, the first of two children, and the row of values.
    nodes: &'a [[u32; 3]],
    thresholds: &'a [f32],
    /// The root, and the first target.
    roots: &'a [[u32; 2]],
    values: &'a [f32],
    columns: usize,
    width: usize,
    depth: usize,
}

/// A tree in postfix order. A test chooses, for each row, one of the two results before it.
#[derive(Clone, Copy)]
enum Term {
    Leaf(f32),
    Test { column: u32, threshold: f32 },
}

impl Trees<'_> {
    /// Takes each walk from its node to a leaf. Walk `i` reads `cells[column * STRIDE + i * STEP]`.
    #[inline(always)]
    fn descend<const STRIDE: usize, const STEP: usize>(
        &self,
        mut at: [u32; WALKS],
        cells: &[f32],
    ) -> [u32; WALKS] {
        assert!((self.columns - 1) * STRIDE + (WALKS - 1) * STEP < cells.len());
        let last = self.nodes.len() as u32 - 1;
        for _ in 0..self.depth {
            let mut moved = 0;
            for (i, at) in at.iter_mut().enumerate() {
                // SAFETY: a root was checked, and a child is capped at the last node, which has a
                // threshold. Each node's column was checked, and `cells` holds all the columns.
                let next = unsafe {
                    let [column, child, _] = *self.nodes.get_unchecked(*at as usize);
                    let threshold = *self.thresholds.get_unchecked(*at as usize);
                    let cell = *cells.get_unchecked(column as usize * STRIDE + i * STEP);
                    child + u32::from(cell >= threshold)
                };
                moved |= next ^ *at;
                *at = next.min(last);
            }
            if moved == 0 {
                break;
            }
        }
        at
    }

    fn leaf(&self, node: u32) -> &[f32] {
        &self.values[self.nodes[node as usize][2] as usize * self.width..][..self.width]
    }

    fn sum_row(&self, x: &[f32], signed: &mut [f32], sums: &mut [f32]) {
        signed[..x.len()].copy_from_slice(x);
        signed[x.len()..].iter_mut().zip(x).for_each(|(to, from)| *to = -from);
        sums.fill(0.0);
        for roots in self.roots.chunks(WALKS) {
            let starts = std::array::from_fn(|i| roots[i.min(roots.len() - 1)][0]);
            for (&[_, target], node) in roots.iter().zip(self.descend::<1, 0>(starts, signed)) {
                let pairs = sums[target as usize..].iter_mut().zip(self.leaf(node));
                pairs.for_each(|(sum, value)| *sum += value);
            }
        }
    }

    /// Appends the tree below `node`, unless it has over `limit` terms or goes too deep. A leaf is
    /// its value, or the number of its node if it has several values.
    fn write(&self, node: u32, depth: usize, limit: usize, terms: &mut Vec<Term>) -> Option<()> {
        let ([column, child, _], threshold) =
            (*self.nodes.get(node as usize)?, self.thresholds[node as usize]);
        if child == node && threshold.is_nan() && node < 1 << f32::MANTISSA_DIGITS {
            terms.push(Term::Leaf(if self.width == 1 { self.leaf(node)[0] } else { node as f32 }));
        } else {
            self.write(child, depth.checked_sub(1)?, limit, terms)?;
            self.write(child + 1, depth - 1, limit, terms)?;
            terms.push(Term::Test { column, threshold });
        }
        (terms.len() <= limit).then_some(())
    }

    /// The terms of each tree that is small enough.
    fn postfix(&self) -> Vec<Option<Vec<Term>>> {
        let limit = NODES_PER_LANE * super::gemm::micro::Kernels::get().lanes;
        let of_tree = |&[root, _]: &[u32; 2]| {
            let mut terms = Vec::new();
            self.write(root, self.depth.min(DEEPEST), limit, &mut terms).map(|()| terms)
        };
        self.roots.iter().map(of_tree).collect()
    }

    /// Up to `BLOCK` rows. Each adds its trees in order, as in `sum_row`.
    fn sum_block(&self, x: &[f32], postfix: &[Option<Vec<Term>>], sums: &mut [f32]) {
        let features = self.columns / 2;
        let (count, targets) = (x.len() / features, sums.len() / (x.len() / features));
        let (mut cells, mut totals) =
            (Scratch::new(self.columns * BLOCK), Scratch::new(targets * BLOCK));
        let mut stack = Scratch::new((DEEPEST + 1) * BLOCK);
        totals.fill(0.0);
        for (row, x) in x.chunks_exact(features).cycle().take(BLOCK).enumerate() {
            for (column, &value) in x.iter().enumerate() {
                (cells[column * BLOCK + row], cells[(features + column) * BLOCK + row]) =
                    (value, -value);
            }
        }
        for (&[root, target], terms) in self.roots.iter().zip(postfix) {
            let totals = &mut totals[target as usize * BLOCK..];
            let mut add = |row: usize, node: u32| {
                for (index, value) in self.leaf(node).iter().enumerate() {
                    totals[index * BLOCK + row] += value;
                }
            };
            let Some(terms) = terms else {
                for first in (0..count).step_by(WALKS) {
                    let nodes = self.descend::<BLOCK, 1>([root; WALKS], &cells[first..]);
                    (first..).zip(nodes).for_each(|(row, node)| add(row, node));
                }
                continue;
            };
            evaluate(terms, cells.as_chunks().0, stack.as_chunks_mut().0);
            match self.width {
                1 => totals.iter_mut().zip(&stack[..BLOCK]).for_each(|(sum, value)| *sum += value),
                _ => {
                    stack[..count].iter().enumerate().for_each(|(row, &node)| add(row, node as u32))
                }
            }
        }
        for (row, sums) in sums.chunks_exact_mut(targets).enumerate() {
            sums.iter_mut()
                .enumerate()
                .for_each(|(target, sum)| *sum = totals[target * BLOCK + row]);
        }
    }
}

vectorized!(fn evaluate(terms: &[Term], cells: &[[f32; BLOCK]], stack: &mut [[f32; BLOCK]]) = evaluate_with);

/// Leaves each row's leaf at the bottom of the stack.
#[inline(always)]
fn evaluate_with<V: Simd>(terms: &[Term], cells: &[[f32; BLOCK]], stack: &mut [[f32; BLOCK]]) {
    let mut height = 0;
    for &term in terms {
        match term {
            Term::Leaf(value) => {
                for i in steps::<V>(BLOCK) {
                    V::splat(value).write(&mut stack[height][i..]);
                }
                height += 1;
            }
            Term::Test { column, threshold } => {
                let [.., low, high] = &mut stack[..height] else {
                    unreachable!("a test has two children")
                };
                for i in steps::<V>(BLOCK) {
                    let passes = V::splat(threshold).le(V::read(&cells[column as usize][i..]));
                    V::select(passes, V::read(&high[i..]), V::read(&low[i..])).write(&mut low[i..]);
                }
                height -= 1;
            }
        }
    }
}

/// Checks each column of a table against its limit, once for as long as the table lives.
fn check<const N: usize>(table: &Tensor, limits: [usize; N]) -> Result<()> {
    let scan = || {
        let entries = table.memory::<i32>().iter().zip(limits.into_iter().cycle());
        match entries.into_iter().find(|&(&entry, limit)| entry < 0 || entry as usize >= limit) {
            Some((&entry, limit)) => Err(Error::index(entry.into(), limit)),
            None => Block::new(1),
        }
    };
    let mut form = [Form::Checked as isize; 4];
    form[1..].iter_mut().zip(limits).for_each(|(word, limit)| *word = limit as isize);
    if table.packed(&form, scan)?.is_none() {
        scan()?;
    }
    Ok(())
}

impl Primitive for Forest {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        Ok(Self { depth: settings.size("depth")?, targets: settings.size("targets")? })
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let &[x, nodes, thresholds, roots, values] = inputs else {
            bail!(Value, "expected 5 operands, got {}", inputs.len());
        };
        let is = |spec: &Spec, dtype: DType, rank: usize| {
            spec.dtype == dtype && spec.rank() == rank && spec.count() > 0
        };
        let fits = is(x, DType::F32, 2)
            && is(thresholds, DType::F32, 1)
            && is(values, DType::F32, 2)
            && is(roots, DType::I32, 2)
            && *nodes == Spec::new(&[thresholds.count(), 3], DType::I32)
            && nodes.count() <= i32::MAX as usize
            && roots.shape[1] == 2
            && values.shape[1] <= self.targets;
        ensure!(
            fits,
            Value,
            "expected float32 rows and the tables of some trees, got {x} and {nodes}"
        );
        Ok(smallvec![Spec::new(&[x.shape[0], self.targets], DType::F32)])
    }

    fn flops(&self, inputs: &[&Spec], output: &Spec) -> f64 {
        8.0 * output.shape[0] as f64 * inputs[3].shape[0] as f64 * (self.depth + 1) as f64
    }

    fn run(&self, inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let dense = |index: usize| inputs[index].clone().contiguous();
        let (x, nodes, thresholds, roots, values) =
            (dense(0)?, dense(1)?, dense(2)?, dense(3)?, dense(4)?);
        let (features, count, width) = (x.shape()[1], nodes.shape()[0], values.shape()[1]);
        check(&nodes, [2 * features, count, values.shape()[0]])?;
        check(&roots, [count, self.targets - width + 1])?;
        let trees = Trees {
            nodes: nodes.memory().as_chunks().0,
            thresholds: thresholds.memory(),
            roots: roots.memory().as_chunks().0,
            values: values.memory(),
            columns: 2 * features,
            width,
            depth: self.depth,
        };
        let cost = (trees.roots.len().saturating_mul(self.depth + width) / self.targets).max(1);
        let in_blocks = |rows: usize| rows >= FEWEST_IN_BLOCK && trees.columns <= MOST_COLUMNS;
        // Writing the trees out costs about as much as walking a block of rows.
        let postfix = match x.shape()[0] {
            rows if rows >= BLOCK => trees.postfix(),
            rows => vec![None; if in_blocks(rows) { trees.roots.len() } else { 0 }],
        };
        let mut result = Tensor::empty(&outputs[0])?;
        parallel_rows(result.memory_mut::<f32>(), self.targets, cost, |first, sums| {
            let mut x = &x.memory::<f32>()[first * features..];
            for sums in sums.chunks_mut(BLOCK * self.targets) {
                let rows = sums.len() / self.targets;
                let block;
                (block, x) = x.split_at(rows * features);
                if in_blocks(rows) {
                    trees.sum_block(block, &postfix, sums);
                    continue;
                }
                let mut signed = Scratch::new(trees.columns);
                for (row, sums) in
                    block.chunks_exact(features).zip(sums.chunks_exact_mut(self.targets))
                {
                    trees.sum_row(row, &mut signed, sums);
                }
            }
        });
        Ok(smallvec![result])
    }
}
