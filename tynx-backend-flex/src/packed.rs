//! Repacked weights, kept on the storage that they came from.
//!
//! Storage is immutable, so a repacking is valid for its whole life, in every graph and in eager
//! calls. The few kernels that overwrite unshared storage clear it first.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use tynx_burn::Result;

use crate::memory::Block;

const MAX_ENTRIES: usize = 64;
/// The repackings of one storage hold at most this many times its bytes, plus `SLACK_BYTES`.
const MAX_GROWTH: usize = 7;
const SLACK_BYTES: usize = 1 << 20;

/// The first word of [`Key::form`].
pub enum Form {
    Panels,
    /// No repacking: a mark that the tensor's indices are in range.
    Checked,
    Bfloats,
    Filters,
    Depthwise,
    Winograd,
    Quads,
    Taps,
}

/// A view of the storage, and the form that it is packed in.
#[derive(Clone, Copy)]
pub struct Key<'a> {
    pub offset: isize,
    pub shape: &'a [usize],
    pub strides: &'a [isize],
    pub form: &'a [isize],
}

impl Key<'_> {
    #[inline]
    fn words(self) -> impl Iterator<Item = isize> {
        let view = self
            .shape
            .iter()
            .zip(self.strides)
            .flat_map(|(&size, &stride)| [size as isize, stride]);
        [self.offset, self.shape.len() as isize]
            .into_iter()
            .chain(view)
            .chain(self.form.iter().copied())
    }
}

struct Entry {
    key: Vec<isize>,
    asked: usize,
    /// `None` until it has been asked for often enough.
    packed: Option<Arc<Block>>,
}

#[derive(Default)]
pub struct Cache {
    stable: AtomicBool,
    entries: Mutex<Vec<Entry>>,
}

impl Cache {
    #[inline]
    pub fn mark_stable(&self) {
        if !self.is_stable() {
            self.stable.store(true, Ordering::Relaxed);
        }
    }

    /// Whether a graph expects this storage in every run.
    #[inline]
    pub fn is_stable(&self) -> bool {
        self.stable.load(Ordering::Relaxed)
    }

    /// Gives up in the end, since after a `fork` the holder may be a thread that is gone.
    fn lock(&self) -> Option<MutexGuard<'_, Vec<Entry>>> {
        (0..1000)
            .find_map(|_| self.entries.try_lock().inspect_err(|_| std::thread::yield_now()).ok())
    }

    /// Needs storage that no other thread can reach.
    pub fn clear(&self) {
        self.stable.store(false, Ordering::Relaxed);
        // A lock that cannot be had now can never be had, so its entries are never read.
        if let Some(mut entries) = self.lock() {
            entries.clear();
        }
    }

    /// Packs and keeps stable storage at once, and any other when it is asked for a third time. A
    /// step that recomputes asks twice for each weight, and then replaces it.
    #[inline]
    pub fn get(
        &self,
        key: Key,
        storage_bytes: usize,
        pack: impl FnOnce() -> Result<Block>,
    ) -> Result<Option<Arc<Block>>> {
        let matches = |entry: &Entry| key.words().eq(entry.key.iter().copied());
        let Some(entries) = self.lock() else { return Ok(None) };
        let asked = match entries.iter().find(|entry| matches(entry)) {
            Some(Entry { packed: Some(packed), .. }) => return Ok(Some(packed.clone())),
            found => found.map_or(1, |entry| entry.asked + 1),
        };
        drop(entries);
        let packed = if asked > 2 || self.is_stable() { Some(Arc::new(pack()?)) } else { None };
        if let Some(mut entries) = self.lock() {
            entries.retain(|entry| !matches(entry));
            entries.push(Entry { key: key.words().collect(), asked, packed: packed.clone() });
            let bytes = |entry: &Entry| entry.packed.as_ref().map_or(0, |block| block.bytes());
            let limit = MAX_GROWTH * storage_bytes + SLACK_BYTES;
            while entries.len() > MAX_ENTRIES
                || (entries.len() > 1 && entries.iter().map(bytes).sum::<usize>() > limit)
            {
                entries.remove(0);
            }
        }
        Ok(packed)
    }
}
