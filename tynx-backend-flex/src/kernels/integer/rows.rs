//! The left operand of an integer product. A row is a few runs of memory, so a convolution needs no
//! patches.

use super::panels::Panels;
use crate::threads::parallel_rows;

/// Unsigned codes, as bytes or widened. Row `(image, y, x)` starts at the sum of those times
/// `strides`. All offsets are in bytes, and each segment is readable to the end of its last word.
/// So is all that lies between the first row and the last.
pub struct Rows<'a> {
    pub start: *const u8,
    pub counts: [usize; 3],
    pub strides: [usize; 3],
    pub segments: &'a [usize],
    pub group_stride: usize,
    pub zero: i32,
}

// SAFETY: the codes are only read.
unsafe impl Sync for Rows<'_> {}

impl Rows<'_> {
    pub fn len(&self) -> usize {
        self.counts.iter().product()
    }

    #[inline(always)]
    pub fn starts(&self, group: usize, first: usize) -> impl FnMut() -> *const u8 {
        let ([_, height, width], strides) = (self.counts, self.strides);
        let (mut image, mut y, mut x) =
            (first / width / height, first / width % height, first % width);
        let start = self.start.wrapping_add(group * self.group_stride);
        #[inline(always)]
        move || {
            let row = start.wrapping_add(image * strides[0] + y * strides[1] + x * strides[2]);
            x += 1;
            if x == width {
                (x, y) = (0, y + 1);
                if y == height {
                    (y, image) = (0, image + 1);
                }
            }
            row
        }
    }

    /// For each group and row, the sum of its codes less the zero point.
    ///
    /// # Safety
    /// The rows must be readable.
    pub unsafe fn sums(&self, panels: &Panels) -> Vec<i32> {
        let (rows, segment) = (self.len(), panels.segment);
        let depth = segment * self.segments.len();
        // The high bytes of widened codes are zero.
        let bytes = segment * 4 / panels.layout.per_word;
        let mut sums = vec![0; panels.groups * rows];
        for (group, sums) in sums.chunks_exact_mut(rows).enumerate() {
            parallel_rows(sums, 1, depth.div_ceil(8), |first, sums| {
                let mut next = self.starts(group, first);
                for sum in sums {
                    let row = next();
                    *sum = self.zero.wrapping_mul(depth as i32).wrapping_neg();
                    for &offset in self.segments {
                        // SAFETY: the caller vouches for each segment.
                        let codes = unsafe { std::slice::from_raw_parts(row.add(offset), bytes) };
                        *sum = codes.iter().fold(*sum, |sum, &code| sum.wrapping_add(code.into()));
                    }
                }
            });
        }
        sums
    }
}
