//! The memory under a tensor's views.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use tynx_burn::{Dims, Result};

use crate::memory::{Block, Locked};
use crate::packed::Cache;

/// Makes a weight's plain memory again, from a packed copy.
pub type Restore = Arc<dyn Fn() -> Result<Block> + Send + Sync>;

enum Memory {
    Owned(Block),
    /// Another's, which is never written. It lives as long as this owner.
    Borrowed {
        _owner: Box<dyn Send + Sync>,
    },
    /// Gives way to a packed copy, unless its address has been handed out.
    Yielding(Box<Locked<Plain>>),
}

#[derive(Clone)]
enum Plain {
    Held(Arc<Block>),
    Released(Restore),
}

/// How the result of a `concat` lies in its storage, which may have room for more.
pub struct Growth {
    pub axis: usize,
    /// The shape and the order of axes of the whole storage.
    pub capacity: Dims,
    pub order: Dims,
    /// How far along `axis` any view reaches. Nobody can read what lies beyond.
    filled: AtomicUsize,
}

impl Growth {
    pub fn new(axis: usize, capacity: Dims, order: Dims, filled: usize) -> Self {
        Self { axis, capacity, order, filled: AtomicUsize::new(filled) }
    }

    /// Gives `from..to` of the axis to the one caller that first asks for it.
    pub fn claim(&self, from: usize, to: usize) -> bool {
        (from..=self.capacity[self.axis]).contains(&to)
            && self.filled.compare_exchange(from, to, Relaxed, Relaxed).is_ok()
    }
}

pub struct Storage {
    /// Null until yielding memory is first read where it lies. It never changes afterwards.
    start: AtomicPtr<u8>,
    bytes: usize,
    memory: Memory,
    pub cache: Cache,
    pub growth: Option<Box<Growth>>,
}

impl Storage {
    #[inline]
    fn of(start: *mut u8, bytes: usize, memory: Memory) -> Self {
        Self { start: AtomicPtr::new(start), bytes, memory, cache: Cache::default(), growth: None }
    }

    #[inline]
    pub fn new(block: Block) -> Self {
        Self::of(block.ptr(), block.bytes(), Memory::Owned(block))
    }

    pub fn yielding(block: Block) -> Self {
        let (bytes, plain) = (block.bytes(), Plain::Held(Arc::new(block)));
        Self::of(ptr::null_mut(), bytes, Memory::Yielding(Box::new(Locked::new(plain))))
    }

    /// # Safety
    /// `bytes` must be aligned to 8, and stay readable for as long as `owner` lives.
    pub unsafe fn borrowed(bytes: &[u8], owner: Box<dyn Send + Sync>) -> Self {
        Self::of(bytes.as_ptr().cast_mut(), bytes.len(), Memory::Borrowed { _owner: owner })
    }

    pub fn into_block(self) -> Option<Block> {
        if let Memory::Owned(block) = self.memory { Some(block) } else { None }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn is_borrowed(&self) -> bool {
        matches!(self.memory, Memory::Borrowed { .. })
    }

    /// The address of the memory, which stays valid for the life of the storage.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        let start = self.start.load(Acquire);
        if start.is_null() { self.pin() } else { start }
    }

    /// A failure unwinds to the guard, which raises it as it is.
    #[cold]
    fn pin(&self) -> *mut u8 {
        let plain = self.plain().expect("other memory has its address from the first");
        let block =
            plain.block().unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)));
        self.replace(Plain::Held(block.clone()), block.ptr());
        self.start.load(Acquire)
    }

    fn plain(&self) -> Option<Plain> {
        let Memory::Yielding(plain) = &self.memory else { return None };
        Some(plain.with(|plain| plain.clone()))
    }

    /// Does nothing once the address has been handed out.
    fn replace(&self, mut other: Plain, start: *mut u8) {
        if let Memory::Yielding(plain) = &self.memory {
            plain.with(|plain| {
                if self.start.load(Relaxed).is_null() {
                    std::mem::swap(plain, &mut other);
                    self.start.store(start, Release);
                }
            });
        }
    }

    /// Whether only a packed copy is held.
    #[inline]
    pub fn is_released(&self) -> bool {
        self.start.load(Relaxed).is_null() && matches!(self.plain(), Some(Plain::Released(_)))
    }

    /// The same bytes as storage of their own, if reading them there leaves this one free to yield.
    pub fn detached(&self) -> Result<Option<Self>> {
        let plain = self.plain().filter(|_| self.start.load(Relaxed).is_null());
        let Some(block) = plain.map(Plain::block).transpose()? else { return Ok(None) };
        let (start, owner) = (block.ptr(), Box::new(block));
        Ok(Some(Self::of(start, self.bytes, Memory::Borrowed { _owner: owner })))
    }

    /// Frees yielding memory whose address nobody has. `restore` must give the same bytes.
    pub fn release(&self, restore: Restore) {
        self.replace(Plain::Released(restore), ptr::null_mut());
    }
}

impl Plain {
    fn block(self) -> Result<Arc<Block>> {
        match self {
            Self::Held(block) => Ok(block),
            Self::Released(restore) => restore().map(Arc::new),
        }
    }
}
