//! The allocator of `cargo test`: each block touches a page that cannot be read, by turns at its
//! start and at its end, so that a stray access in any kernel stops the tests.

use std::ptr::{self, NonNull};

use super::Life;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::SMALL_ALIGN;

/// A multiple of every page size in use.
const GUARD: usize = 64 << 10;

fn span(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of(GUARD)
}

pub fn allocate(bytes: usize, _: Life) -> Option<NonNull<u8>> {
    static TURN: AtomicUsize = AtomicUsize::new(0);
    let (span, flags) = (span(bytes), libc::MAP_PRIVATE | libc::MAP_ANON);
    let at_end = TURN.fetch_add(1, Ordering::Relaxed).count_ones().is_multiple_of(2);
    // SAFETY: the calls touch only the new mapping, of which one aligned span becomes readable.
    unsafe {
        let whole = libc::mmap(ptr::null_mut(), span + 3 * GUARD, libc::PROT_NONE, flags, -1, 0);
        if whole == libc::MAP_FAILED {
            return None;
        }
        let skipped = whole.align_offset(GUARD);
        let inner = whole.byte_add(skipped + GUARD);
        libc::munmap(whole, skipped);
        libc::munmap(inner.byte_add(span + GUARD), GUARD - skipped);
        assert_eq!(libc::mprotect(inner, span, libc::PROT_READ | libc::PROT_WRITE), 0);
        let offset = if at_end { span - bytes.max(1).next_multiple_of(SMALL_ALIGN) } else { 0 };
        let start = inner.cast::<u8>().add(offset);
        // As floats these are NaN, so a result that was never written shows.
        start.write_bytes(0xFF, bytes);
        NonNull::new(start)
    }
}

/// # Safety
/// `allocate(bytes)` must have given `start`, which is not used again.
pub unsafe fn release(start: NonNull<u8>, bytes: usize, _: Life) {
    let whole = start.as_ptr().map_addr(|address| address / GUARD * GUARD - GUARD);
    // SAFETY: this is what `allocate` left mapped.
    unsafe { libc::munmap(whole.cast(), span(bytes) + 2 * GUARD) };
}

#[test]
fn one_side_of_each_block_cannot_be_read() {
    let (_reader, writer) = std::io::pipe().unwrap();
    // SAFETY: the kernel checks the address, and reports one that it cannot read.
    let is_readable = |at: *mut u8| unsafe {
        libc::write(std::os::fd::AsRawFd::as_raw_fd(&writer), at.cast(), 1) == 1
    };
    for bytes in (8..4000).step_by(136) {
        let block = super::Block::new(bytes).unwrap();
        let [before, first, after] = [-1, 0, bytes as isize]
            .map(|offset| is_readable(block.ptr::<u8>().wrapping_offset(offset)));
        assert!(first && before != after);
    }
}
