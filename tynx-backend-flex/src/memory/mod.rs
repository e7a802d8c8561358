//! Memory for tensors and for kernels' temporaries.

#[cfg(all(test, unix))]
mod guarded;
mod heap;
mod lock;

use std::alloc::{self, Layout};
use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::slice;

use tynx_burn::{Error, ErrorKind, Result};

#[cfg(all(test, unix))]
use guarded as large;
#[cfg(not(all(test, unix)))]
use heap as large;
pub use lock::{Locked, prepare_for_fork};

/// Up to this size the system allocator is quicker than the heap, and never page-faults.
const SMALL_BYTES: usize = 1008;
const SMALL_ALIGN: usize = 8;

/// A type for which every bit pattern is a value, aligned to at most 8 bytes.
pub trait Element: Copy + Send + Sync + 'static {}

macro_rules! elements {
    ($($type:ty),+) => { $(impl Element for $type {})+ };
}

elements!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

/// How long a block is expected to be held.
#[derive(Clone, Copy)]
pub enum Life {
    Any,
    /// It has a heap of its own: amid a step's temporaries it would leave gaps that none of them fits.
    Long,
}

/// An allocation. Its bytes are initialised, but to nothing in particular.
pub struct Block {
    start: NonNull<u8>,
    bytes: usize,
    life: Life,
}

// SAFETY: a block owns its memory, as a `Vec` does.
unsafe impl Send for Block {}
// SAFETY: a shared block gives out only shared slices and raw pointers.
unsafe impl Sync for Block {}

#[inline]
fn is_small(bytes: usize) -> bool {
    bytes <= SMALL_BYTES && !cfg!(test)
}

fn small_layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes.max(1), SMALL_ALIGN).expect("a small size is valid")
}

#[cold]
pub fn out_of_memory(bytes: usize) -> Error {
    Error::new(ErrorKind::Memory, format!("cannot allocate {bytes} bytes"))
}

impl Block {
    #[inline]
    pub fn new(bytes: usize) -> Result<Self> {
        Self::with_life(bytes, Life::Any)
    }

    #[inline]
    pub fn with_life(bytes: usize, life: Life) -> Result<Self> {
        let start = if is_small(bytes) {
            // SAFETY: the layout's size is not zero, and that many bytes are then set. `calloc`
            // would bypass glibc's per-thread cache; the opaque count stops LLVM from calling it.
            NonNull::new(unsafe { alloc::alloc(small_layout(bytes)) })
                .inspect(|start| unsafe { start.write_bytes(0, std::hint::black_box(bytes)) })
        } else {
            large::allocate(bytes, life)
        };
        Ok(Self { start: start.ok_or_else(|| out_of_memory(bytes))?, bytes, life })
    }

    pub fn floats(count: usize) -> Result<Self> {
        Self::new(count.saturating_mul(4))
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn ptr<T: Element>(&self) -> *mut T {
        self.start.as_ptr().cast()
    }

    #[inline]
    pub fn slice<T: Element>(&self) -> &[T] {
        // SAFETY: the block is initialised, and aligned for any `Element`.
        unsafe { slice::from_raw_parts(self.ptr(), self.bytes / size_of::<T>()) }
    }

    #[inline]
    pub fn slice_mut<T: Element>(&mut self) -> &mut [T] {
        // SAFETY: as in `slice`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.ptr(), self.bytes / size_of::<T>()) }
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        if is_small(self.bytes) {
            // SAFETY: `new` allocated it with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), small_layout(self.bytes)) }
        } else {
            // SAFETY: `new` took it from the heap, with this size and life.
            unsafe { large::release(self.start, self.bytes, self.life) }
        }
    }
}

/// The bytes of physical memory and swap, which no single buffer can exceed.
pub fn capacity() -> usize {
    #[cfg(target_os = "linux")]
    {
        // SAFETY: the struct is plain integers, and `sysinfo` only fills it.
        let (status, info) = unsafe {
            let mut info: libc::sysinfo = std::mem::zeroed();
            (libc::sysinfo(&mut info), info)
        };
        if status == 0 {
            return (info.totalram as usize + info.totalswap as usize)
                .saturating_mul(info.mem_unit as usize);
        }
    }
    // Elsewhere swap grows on demand. The allocator refuses what it cannot give below this bound.
    usize::try_from(1u64 << 39).unwrap_or(usize::MAX)
}

/// A thread keeps no temporary larger than this.
const KEPT_SCRATCH_BYTES: usize = 2 << 20;

thread_local! {
    static SCRATCH: RefCell<Vec<Block>> = const { RefCell::new(Vec::new()) };
}

/// A temporary from the calling thread's own stack of blocks, so that it is warm in its cache.
pub struct Scratch {
    block: Option<Block>,
    len: usize,
}

impl Scratch {
    /// Tasks return nothing, so a failure unwinds to the guard, which raises it as it is.
    pub fn new(len: usize) -> Self {
        let kept = SCRATCH.with_borrow_mut(Vec::pop).filter(|block| block.bytes / 4 >= len);
        let block = kept.map_or_else(|| Block::floats(len.max(1024)), Ok);
        Self {
            block: Some(block.unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)))),
            len,
        }
    }
}

impl Deref for Scratch {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        &self.block.as_ref().expect("it is taken only on drop").slice()[..self.len]
    }
}

impl DerefMut for Scratch {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.block.as_mut().expect("it is taken only on drop").slice_mut()[..self.len]
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(block) = self.block.take().filter(|block| block.bytes <= KEPT_SCRATCH_BYTES) {
            SCRATCH.with_borrow_mut(|blocks| blocks.push(block));
        }
    }
}
