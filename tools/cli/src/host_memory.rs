//! Ends the program with an error when the host has no memory left, where Rust would abort.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Write};
use std::process;

use ferrule_cli::Status;

pub(crate) struct ExitWhenFull;

fn checked(memory: *mut u8, bytes: usize) -> *mut u8 {
    if memory.is_null() {
        // Standard error has no buffer, so this allocates nothing.
        _ = writeln!(
            io::stderr(),
            "error: out of host memory, asking for {bytes} bytes. Raise the limit of `ulimit -v`, \
             or use a larger host: a snapshot needs up to three times its unzipped size"
        );
        process::exit(Status::Failed as i32);
    }
    memory
}

// SAFETY: the system's allocator does the work, and nothing here unwinds.
unsafe impl GlobalAlloc for ExitWhenFull {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is the same.
        checked(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is the same.
        checked(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the caller's promise is the same.
        checked(unsafe { System.realloc(memory, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(memory, layout) }
    }
}
