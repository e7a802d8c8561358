//! Float32 matrix products whose rows, columns and depth may each span several strided axes.
//!
//! Linear layers, convolutions and their gradients are all such products.

pub mod activation;
mod block;
pub mod micro;
mod pack;
#[cfg(target_arch = "x86_64")]
mod tiled;
mod words;

use std::ops::Range;
use std::ptr;

use smallvec::SmallVec;
use tynx_burn::Result;

use activation::Activation;
pub use block::{Right, Target, multiply};
use micro::{Kernels, TILE_ROWS};
pub use words::Words;

use super::elementwise::Function;
use crate::axis::Axis;
use crate::memory::{Block, out_of_memory};
use crate::simd::Simd;
use crate::threads::{self, SyncPtr, parallel, parallel_ranges};

/// The most rows and columns of a task, so that its block of A stays in L2.
const TASK_ROWS: usize = 264;
const TASK_COLUMNS: usize = 1024;
/// The least multiply-adds worth a second thread.
const PARALLEL_WORK: usize = 600_000;
/// B is packed ahead, for all tasks, only up to this many elements.
const SHARED_PACK_LIMIT: usize = 4 << 20;

#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub start: *const f32,
    pub rows: &'a Axis,
    pub columns: &'a Axis,
}

impl Matrix<'_> {
    pub fn transposed(self) -> Self {
        Self { start: self.start, rows: self.columns, columns: self.rows }
    }
}

/// What is done to each sum before it is stored.
#[derive(Clone, Copy)]
pub struct Finish {
    /// One for each column, or null.
    pub bias: *const f32,
    /// Laid out as the result, or null.
    pub residual: *const f32,
    pub activation: Activation,
}

// SAFETY: the pointers are only read through.
unsafe impl Sync for Finish {}

impl Finish {
    pub const NONE: Self =
        Self { bias: ptr::null(), residual: ptr::null(), activation: Activation::None };

    /// The finish of the part of the result that starts at the row offset `row`, and at `column`.
    #[inline(always)]
    pub fn moved(self, row: isize, column: usize) -> Self {
        let moved = |start: *const f32, by: isize| {
            if start.is_null() { start } else { start.wrapping_offset(by) }
        };
        let (bias, residual) =
            (moved(self.bias, column as isize), moved(self.residual, row + column as isize));
        Self { bias, residual, ..self }
    }

    /// Finishes the sums of `count` columns from `column`, in the row at the offset `row`.
    ///
    /// # Safety
    /// Those elements of the bias and of the residual must be readable, unless they are null.
    #[inline(always)]
    pub unsafe fn apply<V: Simd>(&self, mut sum: V, row: isize, column: usize, count: usize) -> V {
        // SAFETY: the caller vouches for both.
        unsafe {
            if !self.bias.is_null() {
                sum = sum + V::load_up_to(self.bias.add(column), count);
            }
            if !self.residual.is_null() {
                sum = sum + V::load_up_to(self.residual.offset(row).add(column), count);
            }
        }
        self.activation.apply(sum)
    }
}

/// A batch of matrices.
pub struct Stack {
    pub start: SyncPtr<f32>,
    pub batch: Axis,
    pub rows: Axis,
    pub columns: Axis,
}

impl Stack {
    #[inline]
    pub fn matrix(&self, index: usize) -> Matrix<'_> {
        Matrix {
            start: self.start.at(self.batch.offset(index)),
            rows: &self.rows,
            columns: &self.columns,
        }
    }

    /// The elements of one matrix once packed.
    pub fn packed_len(&self) -> usize {
        self.rows.len().saturating_mul(Kernels::get().padded(self.columns.len()))
    }

    /// Packs each matrix as the second operand of a product.
    ///
    /// # Safety
    /// Every element that the axes describe must be readable.
    pub unsafe fn pack(&self) -> Result<Block> {
        let (width, len) = (Kernels::get().width, self.packed_len());
        let (depth, columns) = (self.rows.len(), self.columns.len());
        let block = Block::floats(
            len.checked_mul(self.batch.len()).ok_or_else(|| out_of_memory(usize::MAX))?,
        )?;
        let (to, panels) = (SyncPtr(block.ptr::<f32>()), columns.div_ceil(width));
        parallel_ranges(self.batch.len() * panels, 2 * depth * width, |tasks| {
            for (index, column) in tasks.map(|task| (task / panels, task % panels * width)) {
                let to = to.at((index * len + column * depth) as isize);
                // SAFETY: the caller vouches for the source, and each panel has its own part of the block.
                unsafe {
                    pack::pack_panel(
                        self.matrix(index),
                        0..depth,
                        column..columns.min(column + width),
                        to,
                    )
                };
            }
        });
        Ok(block)
    }

    /// Undoes [`Stack::pack`].
    ///
    /// # Safety
    /// Every element that the axes describe must be distinct and writable.
    pub unsafe fn unpack(&self, packed: &Block) {
        let (kernels, depth, columns) = (Kernels::get(), self.rows.len(), self.columns.len());
        let (len, panels) = (self.packed_len(), columns.div_ceil(kernels.width));
        parallel_ranges(self.batch.len() * panels, 4 * depth * kernels.width, |tasks| {
            for (index, first) in tasks.map(|task| (task / panels, task % panels * kernels.width)) {
                let count = kernels.width.min(columns - first);
                let offsets: Vec<_> =
                    (first..first + count).map(|j| self.columns.offset(j)).collect();
                let panel = packed.slice::<f32>()[index * len + first * depth..]
                    .chunks(kernels.padded(count));
                for (row, values) in panel.take(depth).enumerate() {
                    let start = self.batch.offset(index) + self.rows.offset(row);
                    for (offset, &value) in offsets.iter().zip(values) {
                        // SAFETY: the caller vouches for the element, and no other task has it.
                        unsafe { *self.start.at(start + offset) = value };
                    }
                }
            }
        });
    }
}

/// `c = a b` for each matrix of a batch.
pub struct Product<'a> {
    pub a: &'a Stack,
    pub b: &'a Stack,
    /// The result of `b.pack()`, if it is at hand.
    pub packed: Option<&'a Block>,
    pub words: Words,
    /// Its columns are contiguous.
    pub c: &'a Stack,
    pub finish: Finish,
    /// How far the bias moves from one matrix to the next.
    pub bias_step: usize,
    pub function: Option<Function>,
}

impl<'a> Product<'a> {
    pub fn new(a: &'a Stack, b: &'a Stack, c: &'a Stack) -> Self {
        Self {
            a,
            b,
            c,
            packed: None,
            words: Words::Floats,
            finish: Finish::NONE,
            bias_step: 0,
            function: None,
        }
    }

    /// # Safety
    /// Every element that the stacks and the finish describe must be valid. Those of `c` must be
    /// distinct, and nothing else may touch them.
    pub unsafe fn run(&self) -> Result<()> {
        let (batch, rows, columns) = (self.c.batch.len(), self.c.rows.len(), self.c.columns.len());
        let (depth, width) = (self.a.columns.len(), Kernels::get().width);
        let packs_right =
            self.packed.is_none() && !block::reads_right_in_place(self.b.matrix(0), rows);
        let shared = packs_right
            && rows > TASK_ROWS
            && self.b.packed_len().saturating_mul(batch) <= SHARED_PACK_LIMIT;
        // SAFETY: the caller vouches for `b`.
        let shared = shared.then(|| unsafe { self.b.pack() }).transpose()?;
        let packed = self.packed.or(shared.as_ref()).map(|block| SyncPtr(block.ptr::<f32>()));

        let task = |index: usize, rows: Range<usize>, columns: Range<usize>| {
            let b = match packed.map(|panels| panels.at((index * self.b.packed_len()) as isize)) {
                Some(panels) => Right::Packed(panels),
                None => Right::Strided(self.b.matrix(index)),
            };
            let (offset, bias) = (self.c.batch.offset(index), index * self.bias_step);
            let finish = self.finish.moved(offset - bias as isize, bias);
            let c = Target {
                words: self.words,
                finish,
                function: self.function,
                ..Target::new(self.c.start.at(offset), &self.c.rows)
            };
            // SAFETY: the caller vouches for the memory, and the tasks' parts of `c` are disjoint.
            unsafe { multiply(self.a.matrix(index), b, c, rows, columns) }
        };
        // Few rows wait on memory, not on arithmetic.
        let work = (batch * rows.max(12) * columns.max(width)).saturating_mul(depth + 8);
        if work < PARALLEL_WORK && rows <= TASK_ROWS {
            (0..batch).for_each(|index| task(index, 0..rows, 0..columns));
            return Ok(());
        }
        let costs = [
            !block::reads_left_in_place(&self.a.columns, columns),
            packs_right && packed.is_none(),
        ];
        let (row_blocks, column_blocks) = split(batch, rows, columns, costs);
        let (tiles, panels) = (rows.div_ceil(TILE_ROWS), columns.div_ceil(width));
        let part = |block: usize, blocks: usize, units: usize, unit: usize, end: usize| {
            units * block / blocks * unit..end.min(units * (block + 1) / blocks * unit)
        };
        parallel(batch * row_blocks * column_blocks, |index| {
            let (matrix, block) =
                (index / (row_blocks * column_blocks), index % (row_blocks * column_blocks));
            // Each thread starts on tasks that follow on, so that it reads its own part of the larger operand.
            let (i, j) = match rows > columns {
                true => (block / column_blocks, block % column_blocks),
                false => (block % row_blocks, block / row_blocks),
            };
            task(
                matrix,
                part(i, row_blocks, tiles, TILE_ROWS, rows),
                part(j, column_blocks, panels, width, columns),
            );
        });
        Ok(())
    }
}

/// The blocks of rows and of columns that finish soonest, given which operands each task must pack.
fn split(
    batch: usize,
    rows: usize,
    columns: usize,
    [packs_left, packs_right]: [bool; 2],
) -> (usize, usize) {
    let (threads, kernels) = (threads::count(), Kernels::get());
    // What fetching one element costs, in multiply-adds.
    let (left, right) = (if packs_left { 24 } else { 12 }, if packs_right { 32 } else { 12 });
    // Numbers of blocks, each with the size of the largest.
    let options = |size: usize, unit: usize, most: usize| {
        let (least, units) = (size.div_ceil(most), size.div_ceil(unit));
        let multiples = (0..4).map(|more| (least.div_ceil(threads) + more) * threads);
        let mut options = SmallVec::<[(usize, usize); 12]>::new();
        for blocks in (0..8).map(|doublings| least << doublings).chain(multiples) {
            let blocks = blocks.min(units);
            if options.iter().all(|option| option.0 != blocks) {
                // The last block is never the smaller one, but its last unit may be short.
                let short = if units % blocks <= 1 { units * unit - size } else { 0 };
                options.push((
                    blocks,
                    (units.div_ceil(blocks) * unit - short).max(size.div_ceil(blocks)),
                ));
            }
        }
        options
    };
    let across = options(kernels.padded(columns), kernels.width, TASK_COLUMNS);
    let mut best = (usize::MAX, (1, 1));
    for (row_blocks, m) in options(rows, TILE_ROWS, TASK_ROWS) {
        for &(column_blocks, n) in &across {
            let rounds = (batch * row_blocks * column_blocks).div_ceil(threads);
            // An eighth of a task stands for the wait on whichever thread is late.
            let time = (8 * rounds + usize::from(threads > 1)) * (m * n + m * left + n * right);
            if time < best.0 {
                best = (time, (row_blocks, column_blocks));
            }
        }
    }
    best.1
}
