//! What turns one panel's sums of codes into results: zero points, scales and the sink.

use super::product::{Panel, Product};
use super::sink::{ANY, CODES, FLOATS, JOINED_CODES, Kind, Sink};
use crate::simd::ints::Ints;

pub struct Ending<'a, V, const W: usize> {
    /// Where each sum starts, so that it takes off the rows' zero point.
    pub first: [V; W],
    zeros: [V; W],
    affine: [(V, V); W],
    /// This group's, or none.
    row_sums: &'a [i32],
    sink: Sink,
    /// The sink's element for the first row, and the step to the next.
    place: (usize, usize),
    /// The group's columns from this panel's first on.
    left: usize,
}

impl<'a, V: Ints, const W: usize> Ending<'a, V, W> {
    /// The panel has `W` vectors. `bias` is what the kernel takes off each unsigned byte.
    #[inline(always)]
    pub fn new(panel: &Panel<'a>, bias: i32) -> Self {
        let Panel { product, sums, group, vector } = *panel;
        let Product { rows, panels, packed, columns, .. } = product;
        let (lanes, zero) = (V::LANES, V::zero());
        let (left, column) =
            (panels.columns - vector * lanes, group * panels.columns + vector * lanes);
        let column_sums =
            &panels.column_sums(packed)[(group * panels.vectors() + vector) * lanes..];
        let (mut first, mut affine, mut zeros) = ([zero; W], [(zero, zero); W], [zero; W]);
        for index in 0..W {
            let at = column + index * lanes;
            first[index] = V::read_ints(&column_sums[index * lanes..])
                .mul_ints(V::splat_int(bias - rows.zero));
            if !columns.zeros.is_empty() {
                zeros[index] = V::read_ints(&columns.zeros[at..]);
            }
            if !columns.scales.is_empty() {
                affine[index] = (V::read(&columns.scales[at..]), V::read(&columns.biases[at..]));
            }
        }
        let row_sums = if sums.is_empty() { sums } else { &sums[group * rows.len()..] };
        let place = (product.first + column, panels.groups * panels.columns);
        Self { first, zeros, affine, row_sums, sink: product.sink, place, left }
    }

    /// Writes the results of the rows from `row` on.
    ///
    /// # Safety
    /// Those rows of the panel's columns must be this task's.
    #[inline(always)]
    pub unsafe fn put(&self, sums: &mut [[V; W]], row: usize) {
        if !self.row_sums.is_empty() {
            for (sums, &total) in sums.iter_mut().zip(&self.row_sums[row..]) {
                for (sum, zero) in sums.iter_mut().zip(self.zeros) {
                    *sum = sum.add_ints(zero.mul_ints(V::splat_int(total.wrapping_neg())));
                }
            }
        }
        let (sink, affine, (start, stride)) = (self.sink, self.affine, self.place);
        let (place, whole) = ((start + row * stride, stride), W * V::LANES);
        // SAFETY: the caller vouches for the elements.
        unsafe {
            match (sink.kind(), self.left >= whole) {
                (CODES, true) => finish::<_, W, CODES>(sink, sums, affine, place, whole),
                (JOINED_CODES, true) => {
                    finish::<_, W, JOINED_CODES>(sink, sums, affine, place, whole)
                }
                (FLOATS, true) => finish::<_, W, FLOATS>(sink, sums, affine, place, whole),
                _ => finish::<_, W, ANY>(sink, sums, affine, place, self.left),
            }
        }
    }
}

/// # Safety
/// The sink's `columns` elements from `at`, and so on for each row, must be this task's.
#[inline(always)]
unsafe fn finish<V: Ints, const W: usize, const KIND: Kind>(
    sink: Sink,
    sums: &[[V; W]],
    affine: [(V, V); W],
    (at, stride): (usize, usize),
    columns: usize,
) {
    for (row, sums) in sums.iter().enumerate() {
        for index in 0..W {
            let (at, count) = (at + row * stride + index * V::LANES, columns - index * V::LANES);
            // SAFETY: the caller vouches for these elements.
            unsafe { sink.put_sums::<V, KIND>(sums[index], affine[index], at, count) };
        }
    }
}
