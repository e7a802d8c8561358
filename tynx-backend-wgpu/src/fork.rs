//! A child of `fork()` has the drivers' state but not their threads, so it must not call them.

use std::sync::OnceLock;

/// The process that loaded the drivers.
static OWNER: OnceLock<u32> = OnceLock::new();

pub fn is_forked() -> bool {
    OWNER.get().is_some_and(|&owner| owner != std::process::id())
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
