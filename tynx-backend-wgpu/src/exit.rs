//! Ending the process. Drivers tear themselves down then, and hang or crash if they are in use.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use pyo3::{Python, ffi};
use tynx_burn::guard;

use crate::fork::is_forked;
use crate::gpu::Gpu;
use crate::waiting::lock;

/// How long the exit waits for a daemon thread to come out of the driver.
const PATIENCE: Duration = Duration::from_secs(30);

static CALLS: AtomicUsize = AtomicUsize::new(0);
static DEVICES: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());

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
            drop(guard(|| gpu.work()?.synchronize()));
        }
    }
    let mut devices = lock(&DEVICES);
    if devices.is_empty() {
        // SAFETY: the GIL is held, and `drain` calls nothing of Python's.
        unsafe { ffi::Py_AtExit(Some(drain)) };
    }
    devices.push(gpu);
}
