//! A lock that a forked child can always take.
//!
//! A `Mutex` cannot be held across `fork` and released in both processes. So all of these share one
//! flag, which `fork` takes first.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, Ordering};

static HELD: AtomicBool = AtomicBool::new(false);

extern "C" fn lock() {
    crate::threads::wait_until(|| !HELD.swap(true, Ordering::Acquire));
}

extern "C" fn unlock() {
    HELD.store(false, Ordering::Release);
}

/// Makes `fork` wait until no thread holds the lock. Call it once.
pub fn prepare_for_fork() {
    #[cfg(unix)]
    // SAFETY: the handlers only set and clear a flag.
    unsafe {
        libc::pthread_atfork(Some(lock), Some(unlock), Some(unlock));
    }
}

pub struct Locked<T>(UnsafeCell<T>);

// SAFETY: the value is reached only in `with`, while the flag is set.
unsafe impl<T: Send> Sync for Locked<T> {}

impl<T> Locked<T> {
    pub const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// `work` must be short, and must not take such a lock: it may neither make nor drop a block.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        struct Held;
        impl Drop for Held {
            fn drop(&mut self) {
                unlock();
            }
        }
        lock();
        let _held = Held;
        // SAFETY: the flag is set.
        work(unsafe { &mut *self.0.get() })
    }
}
