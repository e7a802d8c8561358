//! A best-fit heap over large regions.
//!
//! The system allocator hands big blocks back to the OS, so each replay would fault its pages in
//! again. Here freed blocks merge with their neighbours and serve requests of any size, so memory
//! stays bounded even when shapes never repeat.

use std::alloc::{self, Layout};
use std::collections::{BTreeMap, BTreeSet};
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};

use super::{Life, Locked};

const ALIGN: usize = 64;
const REGION_BYTES: usize = 64 << 20;
/// A region that has been wholly free for this long goes back to the OS.
const IDLE_LIMIT: Duration = Duration::from_secs(3);

/// So many blocks, of up to so many bytes, wait unmerged for a request of their very size.
const SPARES: usize = 48;
const SPARE_BYTES: usize = 64 << 10;
/// After this many releases they are merged, and regions that are idle too long are returned.
const SWEEP_INTERVAL: usize = 4096;
/// What the release of a block that is too large to be a spare counts as.
const LARGE_RELEASE: usize = 64;

struct Region {
    allocation: usize,
    layout: Layout,
    /// The aligned part. It stops short of the allocation's end, so blocks of two regions never merge.
    start: usize,
    bytes: usize,
    idle_since: Option<Instant>,
}

struct Heap {
    regions: Vec<Region>,
    free_by_address: BTreeMap<usize, usize>,
    free_by_size: BTreeSet<(usize, usize)>,
    releases: usize,
    /// Sizes and starts. Searching the trees would take a small step a tenth of its time.
    spares: Vec<(usize, usize)>,
}

/// One for each [`Life`].
static HEAPS: [Locked<Heap>; 2] = [const { Locked::new(Heap::new()) }; 2];

pub fn allocate(bytes: usize, life: Life) -> Option<NonNull<u8>> {
    let bytes = bytes.checked_next_multiple_of(ALIGN)?;
    let start = HEAPS[life as usize].with(|heap| heap.allocate(bytes))?;
    NonNull::new(ptr::with_exposed_provenance_mut(start))
}

/// # Safety
/// `allocate(bytes, life)` must have given `start`, which is not used again.
pub unsafe fn release(start: NonNull<u8>, bytes: usize, life: Life) {
    let (start, bytes) = (start.addr().get(), bytes.next_multiple_of(ALIGN));
    // One heap may fall silent, so the other's releases count for both.
    if HEAPS[life as usize].with(|heap| heap.release(start, bytes)) {
        HEAPS.iter().for_each(|heap| heap.with(Heap::sweep));
    }
}

impl Region {
    fn new(bytes: usize) -> Option<Self> {
        // With so small an alignment this is `calloc`, whose fresh pages cost nothing until used.
        let layout = Layout::from_size_align(bytes.checked_add(2 * ALIGN)?, 8).ok()?;
        // SAFETY: the size is not zero.
        let allocation =
            NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?.as_ptr().expose_provenance();
        let start = allocation.next_multiple_of(ALIGN);
        Some(Self { allocation, layout, start, bytes, idle_since: None })
    }

    /// They spare the TLB, and are faulted in sooner.
    fn ask_for_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        {
            const HUGE_PAGE: usize = 2 << 20;
            let first = self.start.next_multiple_of(HUGE_PAGE);
            let length = (self.start + self.bytes).saturating_sub(first) / HUGE_PAGE * HUGE_PAGE;
            // SAFETY: the range lies in this allocation, and the advice changes no contents.
            unsafe {
                libc::madvise(ptr::with_exposed_provenance_mut(first), length, libc::MADV_HUGEPAGE)
            };
        }
    }
}

impl Heap {
    const fn new() -> Self {
        Self {
            regions: Vec::new(),
            free_by_address: BTreeMap::new(),
            free_by_size: BTreeSet::new(),
            releases: 0,
            spares: Vec::new(),
        }
    }

    fn insert(&mut self, start: usize, bytes: usize) {
        self.free_by_address.insert(start, bytes);
        self.free_by_size.insert((bytes, start));
    }

    fn remove(&mut self, start: usize, bytes: usize) {
        self.free_by_address.remove(&start);
        self.free_by_size.remove(&(bytes, start));
    }

    fn merge_spares(&mut self) {
        while let Some((bytes, start)) = self.spares.pop() {
            self.merge(start, bytes);
        }
    }

    fn allocate(&mut self, bytes: usize) -> Option<usize> {
        if bytes > SPARE_BYTES {
            self.merge_spares();
        } else if let Some(index) = self.spares.iter().rposition(|spare| spare.0 == bytes) {
            return Some(self.spares.remove(index).1);
        }
        let (size, start) = match self.free_by_size.range((bytes, 0)..).next() {
            Some(&(size, start)) => {
                self.remove(start, size);
                if size >= REGION_BYTES {
                    self.set_idle(start, size, || None);
                }
                (size, start)
            }
            None => {
                // Whatever is idle is too small.
                self.return_regions(Duration::ZERO);
                let region = Region::new(bytes.max(REGION_BYTES)).or_else(|| Region::new(bytes))?;
                // A virtual machine gives its free huge pages back to the host, and then waits
                // milliseconds for each. A small program is better off without them.
                if !self.regions.is_empty() || bytes > REGION_BYTES {
                    region.ask_for_huge_pages();
                }
                let found = (region.bytes, region.start);
                self.regions.push(region);
                found
            }
        };
        if size > bytes {
            self.insert(start + bytes, size - bytes);
        }
        Some(start)
    }

    fn sweep(&mut self) {
        self.releases = 0;
        self.merge_spares();
        self.return_regions(IDLE_LIMIT);
    }

    /// Says whether a sweep is due.
    fn release(&mut self, start: usize, bytes: usize) -> bool {
        self.releases += if bytes <= SPARE_BYTES { 1 } else { LARGE_RELEASE };
        if self.spares.len() == SPARES {
            self.merge_spares();
        }
        if bytes <= SPARE_BYTES {
            self.spares.push((bytes, start));
        } else {
            self.merge_spares();
            self.merge(start, bytes);
        }
        self.releases >= SWEEP_INTERVAL
    }

    fn merge(&mut self, mut start: usize, mut bytes: usize) {
        if let Some(&after) = self.free_by_address.get(&(start + bytes)) {
            self.remove(start + bytes, after);
            bytes += after;
        }
        if let Some((&before, &size)) = self.free_by_address.range(..start).next_back()
            && before + size == start
        {
            self.remove(before, size);
            (start, bytes) = (before, bytes + size);
        }
        self.insert(start, bytes);
        if bytes >= REGION_BYTES {
            self.set_idle(start, bytes, || Some(Instant::now()));
        }
    }

    /// Notes the state of the region that is exactly this block, if there is one.
    fn set_idle(&mut self, start: usize, bytes: usize, since: impl Fn() -> Option<Instant>) {
        if let Some(region) =
            self.regions.iter_mut().find(|region| (region.start, region.bytes) == (start, bytes))
        {
            region.idle_since = since();
        }
    }

    fn return_regions(&mut self, idle_for: Duration) {
        let expired =
            |region: &Region| region.idle_since.is_some_and(|since| since.elapsed() >= idle_for);
        while let Some(index) = self.regions.iter().position(expired) {
            let region = self.regions.swap_remove(index);
            self.remove(region.start, region.bytes);
            // SAFETY: `Region::new` allocated it with this layout, and no block of it is in use.
            unsafe {
                alloc::dealloc(ptr::with_exposed_provenance_mut(region.allocation), region.layout)
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::for_seeds;

    #[test]
    fn blocks_never_overlap_and_all_memory_goes_back() {
        for_seeds(10, |random| {
            let (mut heap, mut live) = (Heap::new(), Vec::<(usize, usize)>::new());
            for _ in 0..400 {
                if random.within(0..=2) == 0 && !live.is_empty() {
                    let (start, bytes) = live.swap_remove(random.within(0..=live.len() - 1));
                    heap.release(start, bytes);
                    continue;
                }
                let bytes = (random.within(1..=3) * ALIGN) << random.within(0..=19);
                let start = heap.allocate(bytes).unwrap();
                let holds = |r: &Region| r.start <= start && start + bytes <= r.start + r.bytes;
                assert!(start.is_multiple_of(ALIGN) && heap.regions.iter().any(holds));
                assert!(live.iter().all(|&(at, len)| at + len <= start || start + bytes <= at));
                live.push((start, bytes));
            }
            live.into_iter().for_each(|(start, bytes)| _ = heap.release(start, bytes));
            heap.merge_spares();
            assert_eq!(heap.free_by_address.len(), heap.regions.len());
            heap.return_regions(Duration::ZERO);
            assert!(heap.regions.is_empty() && heap.free_by_size.is_empty());
        });
    }

    #[test]
    fn the_shared_heap_serves_threads_at_once() {
        let user = |mark: u8| {
            for bytes in (2000..90_000).step_by(997) {
                let start = allocate(bytes, Life::Any).unwrap();
                // SAFETY: the block is this thread's until it is released.
                unsafe {
                    start.write_bytes(mark, bytes);
                    std::thread::yield_now();
                    assert_eq!([start.read(), start.add(bytes - 1).read()], [mark; 2]);
                    release(start, bytes, Life::Any);
                }
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|mark| _ = scope.spawn(move || user(mark))));
    }
}
