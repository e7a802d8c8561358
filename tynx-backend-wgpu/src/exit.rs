//! Ending the process. Drivers tear themselves down then, and hang or crash if they are in use.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use pyo3::{Python, ffi};
use tynx_burn::guard;

use crate::gpu::{Gpu, lock};

/// How long the exit waits for a daemon thread to come out of the driver.
const PATIENCE: Duration = Duration::from_secs(30);

static CALLS: AtomicUsize = AtomicUsize::new(0);
static DEVICES: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
/// The process that loaded the drivers.
static OWNER: OnceLock<u32> = OnceLock::new();

/// A call in progress. It starts under the GIL, so none starts once Python has shut down.
pub struct Call(());

impl Call {
    pub fn start(_py: Python<'_>) -> Self {
        CALLS.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        CALLS.fetch_sub(1, SeqCst);
    }
}

fn is_forked() -> bool {
    OWNER.get().is_some_and(|&owner| owner != std::process::id())
}

/// Has the process finish a device's work before it exits.
pub fn drain_at_exit(_py: Python<'_>, gpu: &'static Gpu) {
    extern "C" fn drain() {
        if is_forked() {
            return;
        }
        let start = Instant::now();
        while CALLS.load(SeqCst) > 0 {
            if start.elapsed() > PATIENCE {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        for gpu in lock(&DEVICES).iter() {
            // Nobody is left to tell of a failure.
            drop(guard(|| gpu.stream()?.synchronize(gpu)));
        }
    }
    let mut devices = lock(&DEVICES);
    if devices.is_empty() {
        // SAFETY: the GIL is held, and `drain` calls nothing of Python's.
        unsafe { ffi::Py_AtExit(Some(drain)) };
    }
    devices.push(gpu);
}

/// Makes a forked child exit without the handlers that the drivers have registered so far.
///
/// One that waits for a driver's threads would hang, since the child does not have them.
pub fn bypass_drivers_after_fork() {
    OWNER.get_or_init(std::process::id);
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use std::ffi::{c_int, c_void};
        use std::ptr::null_mut;

        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
            fn fflush(stream: *mut c_void) -> c_int;
            fn _exit(status: c_int) -> !;
        }
        extern "C" fn leave(status: c_int, _argument: *mut c_void) {
            if is_forked() {
                // SAFETY: null means every stream, and the process is exiting anyway.
                unsafe {
                    fflush(null_mut());
                    _exit(status)
                }
            }
        }
        // SAFETY: Python never unloads an extension, so `leave` is still there at the exit.
        unsafe { on_exit(leave, null_mut()) };
    }
}
