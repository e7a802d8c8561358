//! The workers, which the jobs of several callers share.
//!
//! Each thread starts on its own share of a job's tasks, which keeps data in the cache that made it,
//! and then helps the others. A caller never waits for a worker to wake.

use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use tynx_burn::{Error, guard};

use super::{LIMIT, MAX_THREADS, wait_until};

/// How long an idle worker looks for work before it parks, and before it offers its core to others.
const SPIN_TIME: Duration = Duration::from_micros(1000);
const YIELD_TIME: Duration = Duration::from_micros(30);
/// The jobs that can run at once. A caller that finds no slot runs its tasks alone.
const SLOTS: usize = 16;

/// Null, or a pool that is never freed.
static POOL: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());

/// Makes a forked child, which has none of the workers, start a pool of its own. Call it once.
pub fn prepare_for_fork() {
    #[cfg(unix)]
    {
        extern "C" fn forget_pool() {
            POOL.store(ptr::null_mut(), Relaxed);
        }
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::pthread_atfork(None, None, Some(forget_pool)) };
    }
}

/// Has a cache line to itself.
#[repr(align(128))]
#[derive(Default)]
struct Counter(AtomicUsize);

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    tasks: usize,
    /// How many tasks of each share have been claimed. The first share is the caller's.
    claimed: SmallVec<[Counter; 8]>,
    /// The other shares go to the workers from `first_worker` on, in a ring of `workers`.
    first_worker: usize,
    workers: usize,
    failure: OnceLock<Error>,
}

impl Job<'_> {
    fn share_of(&self, worker: usize) -> Option<usize> {
        let share = (worker + self.workers - self.first_worker) % self.workers + 1;
        (worker < self.workers && share < self.claimed.len()).then_some(share)
    }

    fn work(&self, own: usize) {
        let shares = self.claimed.len();
        let outcome = guard(|| {
            for share in (0..shares).map(|turn| (own + turn) % shares) {
                let (first, end) = (self.tasks * share / shares, self.tasks * (share + 1) / shares);
                let claimed = &self.claimed[share].0;
                while first + claimed.load(Relaxed) < end {
                    let index = first + claimed.fetch_add(1, Relaxed);
                    if index < end {
                        (self.task)(index);
                    }
                }
            }
            Ok(())
        });
        if let Err(error) = outcome {
            self.failure.get_or_init(|| error);
        }
    }
}

#[repr(align(128))]
#[derive(Default)]
struct Slot {
    job: AtomicPtr<Job<'static>>,
    /// The workers that may be reading `job`.
    inside: AtomicUsize,
}

#[derive(Default)]
struct Worker {
    /// `None` if it could not be started. Its shares then fall to the other threads.
    thread: OnceLock<Option<Thread>>,
    is_parked: AtomicBool,
}

#[repr(align(128))]
#[derive(Default)]
struct Board {
    /// Counts jobs; workers watch it.
    epoch: AtomicUsize,
    /// A bit for each slot in use.
    taken: AtomicUsize,
}

struct Pool {
    board: Board,
    slots: [Slot; SLOTS],
    workers: Vec<Worker>,
}

impl Pool {
    fn get() -> &'static Self {
        if POOL.load(Acquire).is_null() {
            let workers = (0..MAX_THREADS).map(|_| Worker::default()).collect();
            let pool =
                Box::new(Self { board: Board::default(), slots: Default::default(), workers });
            // Of two threads that come here at once, one leaks a pool without workers.
            _ = POOL.compare_exchange(ptr::null_mut(), Box::into_raw(pool), AcqRel, Acquire);
        }
        // SAFETY: it was just seen to be set, and only a child that has not run yet clears it.
        unsafe { &*POOL.load(Acquire) }
    }

    /// Works on every open job that has a share for this worker, and says if there was one.
    fn help(&self, worker: usize) -> bool {
        let (mut open, mut helped) = (self.board.taken.load(SeqCst), false);
        while open != 0 {
            let slot = &self.slots[open.trailing_zeros() as usize];
            open &= open - 1;
            slot.inside.fetch_add(1, SeqCst);
            // SAFETY: the caller clears `job`, then waits for `inside` to reach 0, before it drops
            // the job. So a job seen after `inside` was raised outlives this use.
            if let Some(job) = unsafe { slot.job.load(SeqCst).as_ref() }
                && let Some(share) = job.share_of(worker)
            {
                job.work(share);
                helped = true;
            }
            slot.inside.fetch_sub(1, SeqCst);
        }
        helped
    }

    /// Looks for a job after the epoch `seen`, and returns once it has helped or given up.
    fn spin(&self, worker: usize, seen: &mut usize) -> bool {
        // Only time on the core counts. A worker woken on the caller's own core thus stays
        // runnable, and the scheduler moves it.
        let mut spun = Duration::ZERO;
        while spun < SPIN_TIME {
            let start = Instant::now();
            for _ in 0..128 {
                let now = self.board.epoch.load(SeqCst);
                if std::mem::replace(seen, now) != now && self.help(worker) {
                    return true;
                }
                std::hint::spin_loop();
            }
            if spun > YIELD_TIME {
                thread::yield_now();
            }
            spun += start.elapsed().min(YIELD_TIME);
        }
        false
    }

    fn serve(&self, worker: usize) -> ! {
        LIMIT.set(1);
        let (is_parked, mut seen) = (&self.workers[worker].is_parked, usize::MAX);
        loop {
            while self.spin(worker, &mut seen) {}
            is_parked.store(true, SeqCst);
            if !self.help(worker) {
                thread::park();
            }
            is_parked.store(false, SeqCst);
        }
    }

    fn wake(&'static self, index: usize) {
        let worker = &self.workers[index];
        let thread = worker.thread.get_or_init(|| {
            let builder = thread::Builder::new().name(format!("tynx-{}", index + 1));
            Some(builder.spawn(move || self.serve(index)).ok()?.thread().clone())
        });
        if let Some(thread) = thread.as_ref().filter(|_| worker.is_parked.load(SeqCst)) {
            thread.unpark();
        }
    }
}

/// Runs every task, on the caller and up to `threads - 1` of the first `workers` workers.
pub fn run(tasks: usize, threads: usize, workers: usize, task: &(dyn Fn(usize) + Sync)) {
    let (pool, helpers) = (Pool::get(), (threads.min(tasks) - 1).min(workers));
    let take = |taken: usize| {
        (helpers > 0 && (taken.trailing_ones() as usize) < SLOTS).then(|| taken | (taken + 1))
    };
    let Ok(taken) = pool.board.taken.try_update(SeqCst, SeqCst, take) else {
        return (0..tasks).for_each(task);
    };
    let index = taken.trailing_ones() as usize;
    let (slot, first_worker) = (&pool.slots[index], index * (threads - 1) % workers);
    let claimed = (0..=helpers).map(|_| Counter::default()).collect();
    let job = Job { task, tasks, claimed, first_worker, workers, failure: OnceLock::new() };
    slot.job.store(ptr::from_ref(&job).cast_mut().cast(), SeqCst);
    pool.board.epoch.fetch_add(1, SeqCst);
    (0..helpers).for_each(|helper| pool.wake((first_worker + helper) % workers));
    // A task that is parallel itself runs on the thread that has it.
    let limit = LIMIT.replace(1);
    job.work(0);
    LIMIT.set(limit);
    slot.job.store(ptr::null_mut(), SeqCst);
    wait_until(|| slot.inside.load(SeqCst) == 0);
    pool.board.taken.fetch_and(!(1 << index), SeqCst);
    if let Some(error) = job.failure.into_inner() {
        std::panic::resume_unwind(Box::new(error));
    }
}
