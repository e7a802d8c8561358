//! Signed 8-bit weights, packed so that a kernel reads them in one stream.
//!
//! Columns go in vectors, and a few vectors make a panel. A panel holds, for each word of the depth,
//! that word of each column. The sum of each column follows the last panel.

use std::ops::Range;

use tynx_burn::Result;

use crate::memory::Block;
use crate::simd::ints::Layout;
use crate::threads::{SyncPtr, parallel_ranges};

/// The sizes of a product whose depth comes in equal segments, each padded to whole words.
#[derive(Clone, Copy)]
pub struct Panels {
    pub layout: Layout,
    pub groups: usize,
    /// Of one group.
    pub columns: usize,
    pub segments: usize,
    pub segment: usize,
}

impl Panels {
    pub fn segment_words(&self) -> usize {
        self.segment.div_ceil(self.layout.per_word)
    }

    pub fn words(&self) -> usize {
        self.segments * self.segment_words()
    }

    /// Of one group.
    pub fn vectors(&self) -> usize {
        self.columns.div_ceil(self.layout.lanes)
    }

    /// Of one group.
    pub fn count(&self) -> usize {
        self.vectors().div_ceil(if self.layout.roomy { 4 } else { 2 })
    }

    /// A panel's vectors within its group. Widths are even, since a narrow panel is slow.
    pub fn span(&self, panel: usize) -> Range<usize> {
        let (vectors, count) = (self.vectors(), self.count());
        panel * vectors / count..(panel + 1) * vectors / count
    }

    /// In words: where the panel that begins with this vector starts.
    pub fn start(&self, group: usize, vector: usize) -> usize {
        (group * self.vectors() + vector) * self.layout.lanes * self.words()
    }

    /// `vectors() * lanes` for each group.
    pub fn column_sums<'a>(&self, packed: &'a Block) -> &'a [i32] {
        &packed.slice()[self.start(self.groups, 0)..]
    }

    /// `element(group, column, index)` gives a weight, where `index` runs over the unpadded depth.
    pub fn pack(&self, element: impl Fn(usize, usize, usize) -> i8 + Sync) -> Result<Block> {
        let Layout { lanes, per_word, .. } = self.layout;
        let (sums_start, padded) = (self.start(self.groups, 0), self.vectors() * lanes);
        let packed = Block::floats(sums_start + self.groups * padded)?;
        let (out, count, bits) = (SyncPtr(packed.ptr::<u32>()), self.count(), 32 / per_word);
        parallel_ranges(self.groups * count, 8 * lanes * self.words() * per_word, |panels| {
            for (group, span) in panels.map(|index| (index / count, self.span(index % count))) {
                let (first, width) = (span.start * lanes, span.len() * lanes);
                // SAFETY: each panel has its own words and sums in the new block.
                let (words, sums) = unsafe {
                    let words = out.slice(self.start(group, span.start), width * self.words());
                    (words, out.slice(sums_start + group * padded + first, width))
                };
                words.fill(0);
                sums.fill(0);
                for (word, row) in words.chunks_exact_mut(width).enumerate() {
                    let (segment, at) = (word / self.segment_words(), word % self.segment_words());
                    for part in 0..per_word.min(self.segment - at * per_word) {
                        let index = segment * self.segment + at * per_word + part;
                        for (column, (out, sum)) in
                            (first..self.columns).zip(row.iter_mut().zip(&mut *sums))
                        {
                            let weight = i32::from(element(group, column, index)) as u32;
                            *out |= (weight & u32::MAX >> (32 - bits)) << (part * bits);
                            *sum = sum.wrapping_add(weight);
                        }
                    }
                }
            }
        });
        Ok(packed)
    }

    /// The weight that [`Panels::pack`] was given for this place.
    pub fn element(&self, packed: &Block, group: usize, column: usize, index: usize) -> i8 {
        let Layout { lanes, per_word, .. } = self.layout;
        let span = self.span(((column / lanes + 1) * self.count() - 1) / self.vectors());
        let (segment, at) = (index / self.segment, index % self.segment);
        let word = (segment * self.segment_words() + at / per_word) * span.len() * lanes;
        let place = self.start(group, span.start) + word + column - span.start * lanes;
        (packed.slice::<u32>()[place] >> (at % per_word * 32 / per_word)) as i8
    }
}
