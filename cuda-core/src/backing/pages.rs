//! Pinning new pages of the host's, on Linux.
//!
//! `cuMemHostAlloc` faults small pages in on one thread, under the driver's lock. Most of its time goes
//! in those faults, so here several threads take them, in huge pages, and the driver only registers the
//! result. That takes about as long again, so it overlaps the faults of the next slab.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use cuda_driver::{DeviceAttribute, DevicePtr, HostRegistration, RegisterFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use super::Threads;
use super::host_copy::{HUGE_PAGE, prefer_huge_pages};
use super::slab::PAGE;
use crate::base::{ErrorKind, Result};
use crate::context::{DeviceState, Entered};

/// Anonymous memory, with room to start on a huge page.
#[derive(Debug)]
struct Pages {
    mapping: DevicePtr,
    bytes: usize,
}

impl Pages {
    fn map(bytes: usize) -> std::io::Result<Self> {
        let length = bytes.saturating_add(HUGE_PAGE);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping replaces nothing.
        let mapping = unsafe { mmap_anonymous(null_mut(), length, access, MapFlags::PRIVATE)? };
        let pages = Self { mapping: DevicePtr::from_host(mapping), bytes };
        // SAFETY: the mapping is ours, has `bytes` after the start, and is of no use to a forked child.
        unsafe {
            // A fork would copy all pinned pages, or on old kernels part them from the device's.
            madvise(mapping, length, Advice::LinuxDontFork)?;
            let start = pages.start().as_host::<MaybeUninit<u8>>();
            prefer_huge_pages(std::slice::from_raw_parts_mut(start, bytes));
        }
        Ok(pages)
    }

    fn start(&self) -> DevicePtr {
        DevicePtr::from_raw(self.mapping.as_raw().next_multiple_of(HUGE_PAGE as u64))
    }

    /// # Safety
    /// Nothing else uses the huge page at `offset`.
    unsafe fn fault_in(&self, offset: usize) {
        for page in (offset..self.bytes.min(offset + HUGE_PAGE)).step_by(PAGE) {
            // SAFETY: the byte is mapped. The store is volatile since only its fault matters.
            unsafe { self.start().byte_add(page).as_host::<u8>().write_volatile(0) };
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, which nothing uses any more.
        _ = unsafe { munmap(self.mapping.as_host(), self.bytes + HUGE_PAGE) };
    }
}

/// The two are taken by the drop.
#[derive(Debug)]
pub(crate) struct RegisteredPages(Option<(HostRegistration, Pages)>);

impl RegisteredPages {
    pub(super) fn address(&self) -> DevicePtr {
        self.0.as_ref().expect("only the drop takes the pages").1.start()
    }
}

impl Drop for RegisteredPages {
    fn drop(&mut self) {
        let Some((registration, pages)) = self.0.take() else { return };
        let driver = registration.context().driver().clone();
        if let Err(error) = registration.close() {
            // The driver would take whatever is mapped there next for these pages.
            std::mem::forget(pages);
            driver.report_drop_error(&error);
        }
    }
}

/// A slab that threads are faulting in. The last of them registers it.
struct NewSlab {
    /// Dropped before the pages.
    registration: OnceLock<Result<HostRegistration>>,
    pages: Pages,
    huge_pages_left: AtomicUsize,
}

/// A slab of each size, in order. It is `None`, or missing from the end, where this system or this device
/// cannot register one.
pub(super) fn register_new_pages(
    gpu: &DeviceState,
    entered: &Entered,
    sizes: &[usize],
) -> Result<Vec<Option<Result<RegisteredPages>>>> {
    if !gpu.device().supports(DeviceAttribute::HostRegisterSupported)?
        || !gpu.device().supports(DeviceAttribute::CanUseHostPointerForRegisteredMem)?
    {
        return Ok(Vec::new());
    }
    let slabs = Vec::from_iter(sizes.iter().map_while(|&bytes| {
        let huge_pages_left = bytes.div_ceil(HUGE_PAGE).into();
        Some(NewSlab {
            registration: OnceLock::new(),
            pages: Pages::map(bytes).ok()?,
            huge_pages_left,
        })
    }));
    // A slab's end goes first, as it may be in small pages, which are slower.
    let huge_pages = slabs.iter().flat_map(|slab| {
        (0..slab.pages.bytes).step_by(HUGE_PAGE).rev().map(move |offset| (slab, offset))
    });
    Threads::PageFaults.pace(sizes.iter().sum()).share_out(huge_pages, |huge_pages| {
        for (NewSlab { registration, pages, huge_pages_left }, offset) in huge_pages {
            // SAFETY: the pages are new, and each offset is drawn once.
            unsafe { pages.fault_in(offset) };
            if huge_pages_left.fetch_sub(1, Ordering::AcqRel) == 1 {
                let flags = RegisterFlags::PORTABLE | RegisterFlags::DEVICE_MAP;
                // SAFETY: the pages are unmapped only once the registration has ended.
                _ = registration.set(gpu.call(entered, |context| unsafe {
                    HostRegistration::register(context, pages.start().as_host(), pages.bytes, flags)
                }));
            }
        }
        Ok(())
    })?;
    let finish = |NewSlab { registration, pages, .. }| match registration.into_inner()? {
        Ok(registration) => Some(Ok(RegisteredPages(Some((registration, pages))))),
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Some(Err(error)),
        // A sandbox may refuse to pin memory that the driver did not allocate.
        Err(_) => None,
    };
    Ok(slabs.into_iter().map(finish).collect())
}
