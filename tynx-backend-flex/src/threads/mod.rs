//! How many threads a call uses, and loops that are split among them.

mod pool;

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use tynx_burn::{Result, bail, ensure};

pub use pool::prepare_for_fork;

const MAX_THREADS: usize = 1024;
/// The least work worth a task of its own, in elements of a simple loop.
const GRAIN: usize = 16 << 10;

static REQUESTED: AtomicUsize = AtomicUsize::new(1);
/// The cores that affinity and cgroups leave to this process. More threads would only contend.
static CORES: AtomicUsize = AtomicUsize::new(1);

thread_local! {
    /// Overrules `REQUESTED` for this thread's calls, unless it is 0.
    static LIMIT: Cell<usize> = const { Cell::new(0) };
}

/// The threads that a call from this thread uses.
#[inline]
pub fn count() -> usize {
    match LIMIT.get() {
        0 => requested(),
        limit => limit,
    }
    .min(CORES.load(Relaxed))
}

#[inline]
pub fn requested() -> usize {
    REQUESTED.load(Relaxed)
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS)
}

pub fn set_count(count: i64) -> Result<()> {
    ensure!(
        (1..=MAX_THREADS as i64).contains(&count),
        Value,
        "expected 1 to {MAX_THREADS} threads, got {count}"
    );
    REQUESTED.store(count as usize, Relaxed);
    CORES.store(cores(), Relaxed);
    Ok(())
}

/// Sets the count for this thread's calls alone, or with 0 lifts it. Returns the one before.
pub fn set_own_count(count: usize) -> usize {
    LIMIT.replace(count)
}

/// Takes `TYNX_NUM_THREADS`, or else every core.
pub fn set_default_count() -> Result<()> {
    match std::env::var("TYNX_NUM_THREADS").ok().filter(|text| !text.is_empty()) {
        None => set_count(cores() as i64),
        Some(text) => match text.trim().parse() {
            Ok(count) => set_count(count).map_err(|error| error.within("TYNX_NUM_THREADS", "")),
            Err(_) => bail!(Value, "expected TYNX_NUM_THREADS to be a whole number, got {text:?}"),
        },
    }
}

/// Spins, and soon yields too, in case the thread waited for needs this core.
#[inline]
pub fn wait_until(mut ready: impl FnMut() -> bool) {
    let mut spins = 0usize;
    while !ready() {
        spins += 1;
        if spins < 2000 { std::hint::spin_loop() } else { thread::yield_now() }
    }
}

fn run_tasks(tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    match count() {
        1 => (0..tasks).for_each(task),
        threads => pool::run(tasks, threads, CORES.load(Relaxed) - 1, task),
    }
}

/// Calls `task` with each index below `tasks`, in any order and on any thread.
#[inline]
pub fn parallel(tasks: usize, task: impl Fn(usize) + Sync) {
    match tasks {
        0 => {}
        1 => task(0),
        _ => run_tasks(tasks, &task),
    }
}

/// How many of `items` make one task, when each costs `cost` elements of a simple loop.
#[inline]
fn task_size(items: usize, cost: usize) -> usize {
    let work = items.saturating_mul(cost);
    let threads = if work < 2 * GRAIN { 1 } else { count() };
    if threads == 1 {
        return items.max(1);
    }
    let tasks = (work / GRAIN).min(8 * threads);
    items.div_ceil(if tasks > threads { tasks - tasks % threads } else { tasks })
}

/// Covers `0..items` with ranges, in parallel if the work is worth it.
#[inline]
pub fn parallel_ranges(items: usize, cost: usize, task: impl Fn(Range<usize>) + Sync) {
    match task_size(items, cost) {
        size if size == items => task(0..items),
        size => parallel(items.div_ceil(size), |index| {
            task(index * size..items.min((index + 1) * size))
        }),
    }
}

/// Splits `out` into rows of `width`, and calls `task` with the index of a row and it and some
/// that follow. `cost` is that of one element.
#[inline]
pub fn parallel_rows<T: Send>(
    out: &mut [T],
    width: usize,
    cost: usize,
    task: impl Fn(usize, &mut [T]) + Sync,
) {
    let start = SyncPtr(out.as_mut_ptr());
    parallel_ranges(out.len() / width.max(1), width * cost, |rows| {
        // SAFETY: the ranges are disjoint and lie in `out`, which is borrowed exclusively.
        task(rows.start, unsafe { start.slice(rows.start * width, rows.len() * width) });
    });
}

/// A pointer that tasks share. Each use must show that no two tasks touch one element.
pub struct SyncPtr<T>(pub *mut T);

// SAFETY: it is only an address, and using it takes an `unsafe` block.
unsafe impl<T> Sync for SyncPtr<T> {}

impl<T> Clone for SyncPtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for SyncPtr<T> {}

impl<T> SyncPtr<T> {
    #[inline(always)]
    pub fn at(&self, offset: isize) -> *mut T {
        self.0.wrapping_offset(offset)
    }

    /// # Safety
    /// The elements must be valid, and nothing else may touch them while the slice lives.
    #[inline(always)]
    pub unsafe fn slice<'a>(&self, start: usize, len: usize) -> &'a mut [T] {
        // SAFETY: the caller vouches for the range.
        unsafe { std::slice::from_raw_parts_mut(self.0.add(start), len) }
    }
}
