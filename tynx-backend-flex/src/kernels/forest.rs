//! `forest`: the sum of the leaves that each row reaches in some decision trees.
//!
//! A step down a tree has no branch, and several walks take their steps in turn, so that the loads
//! of one hide behind those of the others.

use smallvec::smallvec;
use tynx_burn::{Buffers, DType, Error, Result, Settings, Spec, Specs, bail, ensure};

use crate::memory::{Block, Scratch};
use crate::packed::Form;
use crate::primitives::Primitive;
use crate::tensor::Tensor;
use crate::threads::parallel_rows;

const WALKS: usize = 8;
/// The columns of the rows that go through one tree together, so that it is read once for all.
const BLOCK_COLUMNS: usize = 16 << 10;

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

impl Trees<'_> {
    /// Takes each walk from its node to a leaf. `rows` has each one's columns.
    #[inline(always)]
    fn descend(&self, mut at: [u32; WALKS], rows: [&[f32]; WALKS]) -> [u32; WALKS] {
        assert!(rows.iter().all(|row| row.len() >= self.columns));
        let last = self.nodes.len() as u32 - 1;
        for _ in 0..self.depth {
            let mut moved = 0;
            for (at, row) in at.iter_mut().zip(rows) {
                // SAFETY: a root was checked, and a child is capped at the last node, which has a
                // threshold. Each node's column was checked, and each row holds all the columns.
                let next = unsafe {
                    let [column, child, _] = *self.nodes.get_unchecked(*at as usize);
                    let threshold = *self.thresholds.get_unchecked(*at as usize);
                    child + u32::from(*row.get_unchecked(column as usize) >= threshold)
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

    #[inline(always)]
    fn add(&self, leaf: u32, sums: &mut [f32]) {
        let row = self.nodes[leaf as usize][2] as usize;
        if self.width == 1 {
            sums[0] += self.values[row];
        } else {
            let values = &self.values[row * self.width..][..self.width];
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
        }
    }

    /// Each row adds its trees in order, however the walks are grouped.
    fn sum(&self, rows: &[f32], sums: &mut [f32], targets: usize) {
        let count = sums.len() / targets;
        let row = |index: usize| &rows[index * self.columns..][..self.columns];
        let grouped = count - count % WALKS;
        for &[root, target] in if grouped > 0 { self.roots } else { &[] } {
            for first in (0..grouped).step_by(WALKS) {
                let leaves = self.descend([root; WALKS], std::array::from_fn(|i| row(first + i)));
                for (index, leaf) in (first..).zip(leaves) {
                    self.add(leaf, &mut sums[index * targets + target as usize..]);
                }
            }
        }
        for index in grouped..count {
            for roots in self.roots.chunks(WALKS) {
                let starts = std::array::from_fn(|i| roots[i.min(roots.len() - 1)][0]);
                for (&[_, target], leaf) in
                    roots.iter().zip(self.descend(starts, [row(index); WALKS]))
                {
                    self.add(leaf, &mut sums[index * targets + target as usize..]);
                }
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
        let block = (BLOCK_COLUMNS / trees.columns).clamp(1, 512).next_multiple_of(WALKS);
        let cost = (trees.roots.len().saturating_mul(4 * self.depth + width) / self.targets).max(1);
        let mut result = Tensor::empty(&outputs[0])?;
        parallel_rows(result.memory_mut::<f32>(), self.targets, cost, |first, sums| {
            sums.fill(0.0);
            let mut rows = Scratch::new(block.min(sums.len() / self.targets) * trees.columns);
            let mut given = x.memory::<f32>()[first * features..].chunks_exact(features);
            for sums in sums.chunks_mut(block * self.targets) {
                let signed = rows.chunks_exact_mut(trees.columns).take(sums.len() / self.targets);
                for (row, given) in signed.zip(&mut given) {
                    row[..features].copy_from_slice(given);
                    row[features..].iter_mut().zip(given).for_each(|(to, from)| *to = -from);
                }
                trees.sum(&rows, sums, self.targets);
            }
        });
        Ok(smallvec![result])
    }
}
