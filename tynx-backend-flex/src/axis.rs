//! Several strided axes walked as one.

use std::ops::Range;

use smallvec::SmallVec;

/// Maps a flat index over some axes to an offset in memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Axis {
    /// The sizes and strides of all but the innermost axis, the outermost first.
    outer: SmallVec<[(usize, isize); 3]>,
    /// The size of the innermost axis.
    pub run: usize,
    /// The stride of the innermost axis.
    pub step: isize,
}

impl Axis {
    #[inline]
    pub fn strided(run: usize, step: isize) -> Self {
        Self { outer: SmallVec::new(), run, step: if run == 1 { 1 } else { step } }
    }

    /// Takes sizes and strides, the outermost first, and merges those that follow on in memory.
    #[inline]
    pub fn new(axes: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let mut axis = Self::strided(1, 1);
        for (size, stride) in axes {
            if size == 1 {
                continue;
            }
            if axis.run > 1 && size > 0 && axis.step != stride.wrapping_mul(size as isize) {
                axis.outer.push((axis.run, axis.step));
                axis.run = 1;
            }
            (axis.run, axis.step) = (axis.run * size, stride);
        }
        axis
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.outer.iter().fold(self.run, |len, (size, _)| len * size)
    }

    /// Whether one stride describes it.
    #[inline]
    pub fn is_simple(&self) -> bool {
        self.outer.is_empty()
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.is_simple() && self.step == 1
    }

    /// If the innermost offsets repeat: after how many indices they do, and for how many in all.
    #[inline]
    pub fn repetition(&self) -> Option<(usize, usize)> {
        match self.outer.last() {
            _ if self.step == 0 => Some((1, self.run)),
            Some(&(count, 0)) => Some((self.run, self.run * count)),
            _ => None,
        }
    }

    /// The offset of the start of a run.
    #[inline]
    fn run_offset(&self, mut run: usize) -> isize {
        let Some(((_, outermost), rest)) = self.outer.split_first() else { return 0 };
        let mut offset = 0;
        for &(size, stride) in rest.iter().rev() {
            offset += (run % size) as isize * stride;
            run /= size;
        }
        offset + run as isize * outermost
    }

    #[inline]
    pub fn offset(&self, index: usize) -> isize {
        if self.is_simple() {
            return index as isize * self.step;
        }
        self.run_offset(index / self.run) + (index % self.run) as isize * self.step
    }

    /// Splits `range` into stretches of one stride. Each is its position in `range`, its offset and
    /// its length.
    #[inline(always)]
    pub fn runs(&self, range: Range<usize>) -> impl Iterator<Item = (usize, isize, usize)> {
        let simple = self.is_simple() || range.is_empty();
        let (mut run, mut skip) = if simple {
            (0, range.start)
        } else {
            (range.start / self.run, range.start % self.run)
        };
        let (size, stride) = self.outer.last().copied().unwrap_or((1, 0));
        let (mut base, mut left) =
            if simple { (0, 1) } else { (self.run_offset(run), size - run % size) };
        let mut position = 0;
        std::iter::from_fn(
            #[inline(always)]
            move || {
                if position == range.len() {
                    return None;
                }
                if left == 0 {
                    (base, left) = (self.run_offset(run), size);
                }
                let len = (self.run - skip).min(range.len() - position);
                let stretch = (position, base + skip as isize * self.step, len);
                (position, run, skip, base, left) =
                    (position + len, run + 1, 0, base + stride, left - 1);
                Some(stretch)
            },
        )
    }

    /// The offset of each index in `range`, with no division for most.
    #[inline(always)]
    pub fn walk(&self, range: Range<usize>) -> impl Iterator<Item = isize> {
        let step = self.step;
        self.runs(range)
            .flat_map(move |(_, start, len)| (0..len as isize).map(move |i| start + i * step))
    }

    /// The offset of each index in `range`.
    #[inline(always)]
    pub fn offsets<const N: usize>(&self, range: Range<usize>, offsets: &mut SmallVec<[isize; N]>)
    where
        [isize; N]: smallvec::Array<Item = isize>,
    {
        offsets.clear();
        offsets.resize(range.len(), 0);
        for (position, mut offset, len) in self.runs(range) {
            for entry in &mut offsets[position..position + len] {
                (*entry, offset) = (offset, offset + self.step);
            }
        }
    }
}

/// The most offsets that [`Tiles`] lists.
const TABLE: usize = 256;

/// An axis whose runs are too short to be worth a loop each, as a table of offsets that repeats.
pub struct Tiles {
    /// Those of some tiles in a row. A tile is the innermost few axes.
    offsets: SmallVec<[isize; TABLE]>,
    size: usize,
    outer: Axis,
}

impl Tiles {
    /// `None` unless the axis has many short runs.
    #[inline]
    pub fn of(axis: &Axis) -> Option<Box<Self>> {
        (!axis.is_simple() && axis.run < 16 && axis.len() >= 1024)
            .then(|| Box::new(Self::new(axis)))
    }

    fn new(axis: &Axis) -> Self {
        let (mut size, mut outer) = (axis.run, &axis.outer[..]);
        while let [rest @ .., (next, _)] = outer
            && size * next <= TABLE / 2
        {
            (size, outer) = (size * next, rest);
        }
        let (outer, mut offsets) = (Axis::new(outer.iter().copied()), SmallVec::new());
        axis.offsets(0..size * outer.run.min(TABLE / size), &mut offsets);
        Self { offsets, size, outer }
    }

    /// Covers `range` in order. Each call gets an offset, and those of some indices from it.
    #[inline(always)]
    pub fn each(&self, range: Range<usize>, mut visit: impl FnMut(isize, &[isize])) {
        let (mut skip, mut left) = (range.start % self.size, range.len());
        let tiles = range.start / self.size..range.end.div_ceil(self.size);
        let leap = (self.offsets.len() / self.size) as isize * self.outer.step;
        for (_, mut offset, len) in self.outer.runs(tiles) {
            let mut rest = len * self.size;
            while rest > 0 {
                let end = rest.min(self.offsets.len());
                let offsets = &self.offsets[skip..end.min(skip + left)];
                visit(offset, offsets);
                (rest, left, skip, offset) = (rest - end, left - offsets.len(), 0, offset + leap);
            }
        }
    }
}
