//! The thread pool.
//!
//! One caller at a time owns the workers, and any other runs its tasks alone. Each thread starts on
//! its own share of the tasks, which keeps data in the cache that made it, and then helps the others.
//! The caller never waits for a worker to wake.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tynx_burn::{Error, Result, bail, ensure, guard};

const MAX_THREADS: usize = 1024;
/// How long an idle worker looks for work before it parks, and before it offers its core to others.
const SPIN_TIME: Duration = Duration::from_micros(1000);
const YIELD_TIME: Duration = Duration::from_micros(30);
/// The least work worth a task of its own, in elements of a simple loop.
const GRAIN: usize = 16 << 10;

static THREADS: AtomicUsize = AtomicUsize::new(1);
/// Set while a caller owns `POOL`.
static BUSY: AtomicBool = AtomicBool::new(false);
static POOL: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());

#[inline]
pub fn count() -> usize {
    THREADS.load(Relaxed)
}

pub fn set_count(count: i64) -> Result<()> {
    ensure!(
        (1..=MAX_THREADS as i64).contains(&count),
        Value,
        "expected 1 to {MAX_THREADS} threads, got {count}"
    );
    THREADS.store(count as usize, Relaxed);
    Ok(())
}

/// Takes `TYNX_NUM_THREADS`, or the cores that affinity and cgroups leave to this process.
pub fn set_default_count() -> Result<()> {
    match std::env::var("TYNX_NUM_THREADS").ok().filter(|text| !text.is_empty()) {
        None => {
            set_count(thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS) as i64)
        }
        Some(text) => match text.trim().parse() {
            Ok(count) => set_count(count).map_err(|error| error.within("TYNX_NUM_THREADS", "")),
            Err(_) => bail!(Value, "expected TYNX_NUM_THREADS to be a whole number, got {text:?}"),
        },
    }
}

/// Makes a forked child, which has none of the workers, start a pool of its own. Call it once.
pub fn prepare_for_fork() {
    #[cfg(unix)]
    {
        extern "C" fn forget_pool() {
            POOL.store(ptr::null_mut(), Relaxed);
            BUSY.store(false, Relaxed);
        }
        // SAFETY: the handler only stores to atomics.
        unsafe { libc::pthread_atfork(None, None, Some(forget_pool)) };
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

/// Has a cache line to itself.
#[repr(align(128))]
#[derive(Default)]
struct Counter(AtomicUsize);

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    tasks: usize,
    shares: usize,
    failure: OnceLock<Error>,
}

#[derive(Default)]
struct Shared {
    /// Counts jobs; workers watch it.
    epoch: Counter,
    /// The workers that may be reading `job`.
    inside: Counter,
    job: AtomicPtr<Job<'static>>,
    /// How many tasks of each share have been claimed.
    claimed: Vec<Counter>,
    parked: AtomicUsize,
    retired: AtomicBool,
}

struct Pool {
    shared: Arc<Shared>,
    workers: Vec<Thread>,
}

impl Shared {
    fn work(&self, job: &Job, thread: usize) {
        let outcome = guard(|| {
            for share in (0..job.shares).map(|turn| (thread + turn) % job.shares) {
                let (first, end) =
                    (job.tasks * share / job.shares, job.tasks * (share + 1) / job.shares);
                let claimed = &self.claimed[share].0;
                while first + claimed.load(Relaxed) < end {
                    let index = first + claimed.fetch_add(1, Relaxed);
                    if index < end {
                        (job.task)(index);
                    }
                }
            }
            Ok(())
        });
        if let Err(error) = outcome {
            job.failure.get_or_init(|| error);
        }
    }

    fn await_job(&self, seen: usize) -> usize {
        loop {
            // Only time on the core counts. A worker woken on the caller's own core thus stays
            // runnable, and the scheduler moves it.
            let mut spun = Duration::ZERO;
            while spun < SPIN_TIME {
                let start = Instant::now();
                for _ in 0..128 {
                    let epoch = self.epoch.0.load(Acquire);
                    if epoch != seen {
                        return epoch;
                    }
                    std::hint::spin_loop();
                }
                if spun > YIELD_TIME {
                    thread::yield_now();
                }
                spun += start.elapsed().min(YIELD_TIME);
            }
            self.parked.fetch_add(1, SeqCst);
            if self.epoch.0.load(SeqCst) == seen {
                thread::park();
            }
            self.parked.fetch_sub(1, SeqCst);
        }
    }

    fn serve(&self, thread: usize) {
        let mut seen = 0;
        loop {
            seen = self.await_job(seen);
            if self.retired.load(SeqCst) {
                return;
            }
            self.inside.0.fetch_add(1, SeqCst);
            // SAFETY: the caller clears `job`, then waits for `inside` to reach 0, before it drops
            // the job. So a job seen after `inside` was raised outlives this use.
            if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() } {
                self.work(job, thread);
            }
            self.inside.0.fetch_sub(1, SeqCst);
        }
    }
}

impl Pool {
    /// The shares of workers that cannot be started fall to the other threads.
    fn new(threads: usize) -> Self {
        let claimed = (0..threads).map(|_| Counter::default()).collect();
        let shared = Arc::new(Shared { claimed, ..Shared::default() });
        let spawn = |index| {
            let shared = shared.clone();
            let worker = thread::Builder::new()
                .name(format!("tynx-{index}"))
                .spawn(move || shared.serve(index));
            Some(worker.ok()?.thread().clone())
        };
        Self { workers: (1..threads).map_while(spawn).collect(), shared }
    }

    fn announce(&self) {
        self.shared.epoch.0.fetch_add(1, SeqCst);
        if self.shared.parked.load(SeqCst) > 0 {
            self.workers.iter().for_each(Thread::unpark);
        }
    }

    fn run(&self, job: &Job) {
        let shared = &self.shared;
        shared.claimed[..job.shares].iter().for_each(|claimed| claimed.0.store(0, Relaxed));
        shared.job.store(ptr::from_ref(job).cast_mut().cast(), SeqCst);
        self.announce();
        shared.work(job, 0);
        shared.job.store(ptr::null_mut(), SeqCst);
        wait_until(|| shared.inside.0.load(SeqCst) == 0);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.retired.store(true, SeqCst);
        self.announce();
    }
}

fn run_tasks(tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    let threads = count();
    if threads == 1 || BUSY.swap(true, Acquire) {
        return (0..tasks).for_each(task);
    }
    let stored = POOL.swap(ptr::null_mut(), Relaxed);
    // SAFETY: `POOL` is null or came from `Box::into_raw` below, and `BUSY` keeps others from it.
    let pool = (!stored.is_null()).then(|| unsafe { Box::from_raw(stored) });
    let pool = pool.filter(|pool| pool.shared.claimed.len() == threads);
    let pool = pool.unwrap_or_else(|| Box::new(Pool::new(threads)));
    let job = Job { task, tasks, shares: threads.min(tasks), failure: OnceLock::new() };
    pool.run(&job);
    POOL.store(Box::into_raw(pool), Relaxed);
    BUSY.store(false, Release);
    if let Some(error) = job.failure.into_inner() {
        std::panic::resume_unwind(Box::new(error));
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
    let (threads, work) = (count(), items.saturating_mul(cost));
    if threads == 1 || work < 2 * GRAIN {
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
