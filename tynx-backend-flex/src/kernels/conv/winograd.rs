//! 3×3 correlations at stride 1 by Winograd's algorithm, with up to four times fewer products.
//!
//! Tiles of the image and the filters are transformed to 16 or 36 points. At each point the channels
//! are mixed by a matrix product, and the results are transformed back.

use std::ops::Range;

use smallvec::SmallVec;
use tynx_burn::Result;

use super::transforms::{Square, Tile, Transform, transform};
use super::{Filters, Output, Source};
use crate::axis::Axis;
use crate::kernels::gemm::Words;
use crate::kernels::gemm::micro::{Kernels, Panel, TILE_ROWS};
use crate::kernels::gemm::{Finish, Product, Stack};
use crate::kernels::window::Windows;
use crate::memory::{Block, Scratch};
use crate::packed::Form;
use crate::tensor::Tensor;
use crate::threads::{self, SyncPtr, parallel, parallel_ranges};

/// The tiles of one task: enough to repay fetching the filters, and few enough to stay in L2.
const TASK_TILES: Range<usize> = 30..96;
const TASK_BYTES: usize = 640 << 10;

impl Tile {
    /// The side of a transformed tile.
    fn side(self) -> usize {
        self as usize + 2
    }

    fn points(self) -> usize {
        self.side() * self.side()
    }
}

/// The distance between the matrices of two points. The extra line keeps them in different sets.
fn spaced(len: usize) -> usize {
    (len.div_ceil(16) | 1) * 16
}

/// With fewer, the transforms cost more than they save.
pub const MIN_CHANNELS: usize = 16;

/// The tile that should be fastest, if any beats the direct product.
pub fn choose(windows: &Windows, filters: &Filters, prepacked: bool) -> Option<Tile> {
    let fits = windows.axes.iter().all(|axis| (axis.kernel, axis.step, axis.dilation) == (3, 1, 1));
    let (inputs, outputs) = (filters.inputs() as f64, filters.outputs() as f64);
    if !fits
        || windows.axes.len() != 2
        || filters.groups() > 1
        || filters.inputs().min(filters.outputs()) < MIN_CHANNELS
    {
        return None;
    }
    // Costs are in multiply-adds. Fetching a weight takes as long as using it this many times:
    const FETCH: f64 = 30.0;
    // Transforming one element of the image or of the result, and one of the filters:
    const TRANSFORM: f64 = 20.0;
    let prepare = if prepacked { 0.0 } else { 50.0 };
    let direct = 9.0 * inputs * outputs * ((windows.positions() as f64).max(FETCH) + prepare);
    let cost = |tile: Tile| {
        let tiles = Tiling { tile, windows }.count() as f64;
        tile.points() as f64
            * (inputs * outputs * (tiles.max(FETCH) + prepare)
                + tiles * TRANSFORM * (inputs + outputs))
    };
    // The smaller tile rounds less and takes less memory, so the larger must win clearly.
    let best = if cost(Tile::Four) < 0.9 * cost(Tile::Two) { Tile::Four } else { Tile::Two };
    (cost(best) < 0.9 * direct).then_some(best)
}

/// The tiles that cover the positions of every image.
#[derive(Clone, Copy)]
struct Tiling<'a> {
    tile: Tile,
    windows: &'a Windows,
}

impl Tiling<'_> {
    fn along(&self, axis: usize) -> usize {
        self.windows.axes[axis].count.div_ceil(self.tile as usize)
    }

    fn count(&self) -> usize {
        self.windows.batch * self.along(0) * self.along(1)
    }

    /// A tile's image, and its first position along each axis.
    fn locate(&self, index: usize) -> (isize, [usize; 2]) {
        let (row, column) = (index / self.along(1), index % self.along(1));
        (
            (row / self.along(0)) as isize,
            [row % self.along(0), column].map(|tile| tile * self.tile as usize),
        )
    }

    fn source(&self, index: usize, start: SyncPtr<f32>) -> Square {
        let ((image, corner), axes) = (self.locate(index), &self.windows.axes);
        let first = [0, 1].map(|axis| axes[axis].origin + corner[axis] as isize);
        let strides = [0, 1].map(|axis| axes[axis].source_stride);
        let clip = |index: isize| index.clamp(0, self.tile.side() as isize) as usize;
        let inside =
            [0, 1].map(|axis| clip(-first[axis])..clip(axes[axis].size as isize - first[axis]));
        let offset =
            image * self.windows.source_stride + first[0] * strides[0] + first[1] * strides[1];
        Square { start: start.at(offset), strides, inside }
    }

    /// Also returns the square's offset from `start`.
    fn result(&self, index: usize, start: *mut f32) -> (Square, isize) {
        let ((image, corner), axes) = (self.locate(index), &self.windows.axes);
        let strides = [0, 1].map(|axis| axes[axis].result_stride);
        let inside =
            [0, 1].map(|axis| 0..(axes[axis].count - corner[axis]).min(self.tile as usize));
        let offset = image * self.windows.result_stride
            + corner[0] as isize * strides[0]
            + corner[1] as isize * strides[1];
        (Square { start: start.wrapping_offset(offset), strides, inside }, offset)
    }
}

/// The 3×3 taps of one input channel, from the output `column` on. Outputs must be contiguous.
fn taps(view: &Tensor, input: usize, column: usize) -> Square {
    let start =
        view.ptr::<f32>().wrapping_offset(input as isize * view.strides[3] + column as isize);
    Square { start, strides: [view.strides[1], view.strides[2]], inside: [0..3, 0..3] }
}

/// Lays the transformed filters out as `[panel, point, input, output in the panel]`.
fn pack_filters(tile: Tile, filters: &Filters) -> Result<Block> {
    let (kernels, inputs, outputs) = (Kernels::get(), filters.inputs(), filters.outputs());
    let (width, panel_len) = (kernels.width, tile.points() * spaced(inputs * kernels.width));
    let panels = outputs.div_ceil(width);
    let mut block = Block::floats(panels * panel_len)?;
    if outputs < kernels.padded(outputs) {
        // Leftovers in the unused lanes could be subnormal, and slow.
        block.slice_mut::<f32>()[(panels - 1) * panel_len..].fill(0.0);
    }
    let view = if filters.view.strides[4] == 1 {
        filters.view.clone()
    } else {
        filters.view.clone().contiguous()?
    };
    let to = SyncPtr(block.ptr::<f32>());
    parallel_ranges(panels * inputs, 2 * tile.points() * width, |rows| {
        for (panel, input) in rows.map(|row| (row / inputs, row % inputs)) {
            let count = width.min(outputs - panel * width);
            let start = to.at((panel * panel_len + input * kernels.padded(count)) as isize);
            let points = Square::whole(start, tile.side(), spaced(inputs * width));
            // SAFETY: the taps are in the view, and each row has its own part of the block.
            unsafe {
                transform(
                    tile,
                    Transform::Filter,
                    &taps(&view, input, panel * width),
                    &points,
                    count,
                    &Finish::NONE,
                )
            };
        }
    });
    Ok(block)
}

/// # Safety
/// As for [`super::correlate`]. The source's channels must be contiguous, and [`choose`] must
/// have given `tile`.
pub unsafe fn correlate(
    tile: Tile,
    source: &Source,
    filters: &Filters,
    output: Output,
) -> Result<()> {
    let packed = filters.packed(Form::Winograd, tile as usize, || pack_filters(tile, filters))?;
    let job = Job {
        tiling: Tiling { tile, windows: &source.windows },
        image: SyncPtr(source.image.ptr()),
        filters: SyncPtr(packed.ptr()),
        inputs: filters.inputs(),
        outputs: filters.outputs(),
        output,
    };
    let (threads, width, tiles) = (threads::count(), Kernels::get().width, job.tiling.count());
    let (groups, panels) = (tiles.div_ceil(TILE_ROWS), job.outputs.div_ceil(width));
    let most = (TASK_BYTES / (4 * tile.points() * (job.inputs + width)))
        .clamp(TASK_TILES.start, TASK_TILES.end);
    // Split the panels too when tiles are few, though each part then transforms the input again.
    let least = groups.div_ceil(most / TILE_ROWS).min((tiles / TASK_TILES.start).max(1));
    let time = |&(blocks, parts): &(usize, usize)| {
        let (rows, columns) = (groups.div_ceil(blocks) * TILE_ROWS, panels.div_ceil(parts) * width);
        (8 * (blocks * parts).div_ceil(threads) + usize::from(threads > 1))
            * ((rows + 10) * columns + 24 * rows)
    };
    let blocks = (least..least + 2 * threads).map(|blocks| blocks.min(groups));
    let options =
        blocks.flat_map(|blocks| (1..=panels.min(threads)).map(move |parts| (blocks, parts)));
    let (blocks, parts) = options.min_by_key(time).expect("there are options");
    parallel(blocks * parts, |task| {
        let (block, part) = (task % blocks, task / blocks);
        let edge = |block: usize| tiles.min(groups * block / blocks * TILE_ROWS);
        // SAFETY: the caller vouches for the memory, and the tasks' tiles or panels are disjoint.
        unsafe {
            job.run(
                edge(block)..edge(block + 1),
                panels * part / parts..panels * (part + 1) / parts,
            )
        };
    });
    Ok(())
}

struct Job<'a> {
    tiling: Tiling<'a>,
    image: SyncPtr<f32>,
    filters: SyncPtr<f32>,
    inputs: usize,
    outputs: usize,
    output: Output,
}

impl Job<'_> {
    /// # Safety
    /// No other thread may write these tiles of these panels.
    unsafe fn run(&self, tiles: Range<usize>, panels: Range<usize>) {
        let (kernels, tile, inputs) = (Kernels::get(), self.tiling.tile, self.inputs);
        let (width, points, side) = (kernels.width, tile.points(), tile.side());
        let [a_stride, b_stride, c_stride] =
            [tiles.len() * inputs, inputs * width, tiles.len() * width].map(spaced);
        let (mut a, mut c) = (Scratch::new(points * a_stride), Scratch::new(points * c_stride));
        let (a, c) = (a.as_mut_ptr(), c.as_mut_ptr());
        for (row, index) in tiles.clone().enumerate() {
            let to = Square::whole(a.wrapping_add(row * inputs), side, a_stride);
            // SAFETY: the source is clipped to the image, and the scratch has this row at each point.
            unsafe {
                transform(
                    tile,
                    Transform::Input,
                    &self.tiling.source(index, self.image),
                    &to,
                    inputs,
                    &Finish::NONE,
                )
            };
        }
        let rows = |stride: usize| {
            (0..tiles.len()).map(|row| (row * stride) as isize).collect::<SmallVec<[_; 128]>>()
        };
        let (a_rows, c_rows) = (rows(inputs), rows(width));
        for (index, column) in panels.map(|index| (index, index * width)) {
            let columns = width.min(self.outputs - column);
            for point in 0..points {
                let b = self.filters.at(((index * points + point) * b_stride) as isize);
                let panel = Panel {
                    a: a.wrapping_add(point * a_stride),
                    a_step: 1,
                    segments: &[(0, inputs)],
                    b,
                    b_step: kernels.padded(columns),
                    columns,
                    c: c.wrapping_add(point * c_stride),
                    accumulate: false,
                    finish: Finish::NONE,
                    words: Words::Floats,
                    next: b.wrapping_add(b_stride),
                };
                // SAFETY: these are one point's matrices in the scratch and in the packed filters.
                unsafe { kernels.sweep(&panel, &a_rows, &c_rows) };
            }
            for (row, index) in tiles.clone().enumerate() {
                let (to, offset) = self.tiling.result(index, self.output.start.at(column as isize));
                let from = Square::whole(c.wrapping_add(row * width), side, c_stride);
                // SAFETY: the target is clipped to the result, and the caller vouches for it.
                unsafe {
                    transform(
                        tile,
                        Transform::Output,
                        &from,
                        &to,
                        columns,
                        &self.output.finish.moved(offset, column),
                    )
                };
            }
        }
    }
}

/// # Safety
/// The source's channels must be contiguous, `g` channels-last with its positions, and `result` an
/// unshared view whose outputs are contiguous. [`choose`] must have given `tile`.
pub unsafe fn filter_grad(tile: Tile, source: &Source, g: &Tensor, result: &Filters) -> Result<()> {
    let tiling = Tiling { tile, windows: &source.windows };
    let (tiles, inputs, outputs) = (tiling.count(), result.inputs(), result.outputs());
    // A matrix for each point.
    let stack = |rows: usize, columns: usize| {
        let block = Block::floats(tile.points() * spaced(rows * columns))?;
        let batch = Axis::strided(tile.points(), spaced(rows * columns) as isize);
        let (start, rows, columns) = (
            SyncPtr(block.ptr()),
            Axis::new([(rows, columns as isize)]),
            Axis::strided(columns, 1),
        );
        Ok((block, Stack { start, batch, rows, columns }))
    };
    let row = |stack: &Stack, index: usize| {
        Square::whole(
            stack.start.at(stack.rows.offset(index)),
            tile.side(),
            stack.batch.step as usize,
        )
    };
    let ((_images, images), (_slopes, slopes), (_sums, sums)) =
        (stack(tiles, inputs)?, stack(tiles, outputs)?, stack(inputs, outputs)?);
    let (image, g) = (SyncPtr(source.image.ptr::<f32>()), SyncPtr(g.ptr::<f32>()));
    parallel_ranges(tiles, 2 * tile.points() * (inputs + outputs), |tiles| {
        for index in tiles {
            // SAFETY: the squares are clipped to their images, and each tile has its own rows.
            unsafe {
                transform(
                    tile,
                    Transform::Input,
                    &tiling.source(index, image),
                    &row(&images, index),
                    inputs,
                    &Finish::NONE,
                );
                transform(
                    tile,
                    Transform::OutputGrad,
                    &tiling.result(index, g.at(0)).0,
                    &row(&slopes, index),
                    outputs,
                    &Finish::NONE,
                );
            }
        }
    });
    let transposed = Stack { rows: images.columns, columns: images.rows, ..images };
    // SAFETY: each stack describes its own block.
    unsafe { Product::new(&transposed, &slopes, &sums).run()? };
    parallel_ranges(inputs, 2 * tile.points() * outputs, |inputs| {
        for input in inputs {
            // SAFETY: each input channel has its own taps in the result.
            unsafe {
                transform(
                    tile,
                    Transform::FilterGrad,
                    &row(&sums, input),
                    &taps(&result.view, input, 0),
                    outputs,
                    &Finish::NONE,
                )
            };
        }
    });
    Ok(())
}
