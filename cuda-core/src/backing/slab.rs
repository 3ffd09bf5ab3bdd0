//! Pinning one slab of host memory.
//!
//! `cuMemHostAlloc` faults small pages in on one thread, under the driver's lock. Most of the time of
//! pinning goes in those faults, so here several threads take them, in huge pages, and the driver only
//! registers the result.
#![allow(unsafe_code)]

use cuda_driver::{DevicePtr, PinnedFlags, PinnedMemory};

use crate::base::{KIB, Result};
use crate::context::{DeviceState, Entered, Teardown};

/// Every slab starts on a multiple of this, which is what direct I/O asks of a buffer.
pub(super) const PAGE: usize = 4 * KIB;

/// Pinned memory that every device reaches at the host's address. Dropping it waits for the device.
#[derive(Debug)]
pub(crate) enum SlabMemory {
    #[cfg(target_os = "linux")]
    Registered(linux::RegisteredPages),
    Allocated(PinnedMemory),
}

impl Teardown for SlabMemory {}

impl SlabMemory {
    /// Pins `bytes`, which is not zero, if the host has them.
    pub(super) fn pin(gpu: &DeviceState, entered: &Entered, bytes: usize) -> Result<Self> {
        gpu.pin(entered, bytes, |context| -> Result<Self> {
            #[cfg(target_os = "linux")]
            if let Some(pages) = linux::RegisteredPages::new(context, bytes)? {
                return Ok(Self::Registered(pages));
            }
            Ok(Self::Allocated(PinnedMemory::allocate(context, bytes, PinnedFlags::PORTABLE)?))
        })
    }

    pub(super) fn address(&self) -> DevicePtr {
        match self {
            #[cfg(target_os = "linux")]
            Self::Registered(pages) => pages.address(),
            Self::Allocated(memory) => memory.address(),
        }
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::mem::MaybeUninit;
    use std::ptr::null_mut;

    use cuda_driver::{Context, DeviceAttribute, DevicePtr, HostRegistration, RegisterFlags};
    use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

    use super::super::Threads;
    use super::super::host_copy::{HUGE_PAGE, prefer_huge_pages};
    use super::PAGE;
    use crate::base::{Error, ErrorKind, Result};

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
            // A fork would copy all pinned pages, or on old kernels part them from the device's.
            // SAFETY: the mapping is ours, and a forked child never uses pinned memory.
            unsafe { madvise(mapping, length, Advice::LinuxDontFork)? };
            Ok(pages)
        }

        fn start(&self) -> DevicePtr {
            DevicePtr::from_raw(self.mapping.as_raw().next_multiple_of(HUGE_PAGE as u64))
        }

        fn fault_in(&mut self) -> Result<()> {
            // SAFETY: the mapping has this many bytes after the start, and is borrowed.
            let memory: &mut [MaybeUninit<u8>] =
                unsafe { std::slice::from_raw_parts_mut(self.start().as_host(), self.bytes) };
            prefer_huge_pages(memory);
            // The end goes first, as it may be in small pages, which are slower.
            let huge_pages = memory.chunks_mut(HUGE_PAGE).rev();
            Threads::PageFaults.pace(self.bytes).share_out(huge_pages, |huge_pages| {
                for page in huge_pages.flat_map(|huge_page| huge_page.chunks_mut(PAGE)) {
                    // SAFETY: the byte is borrowed. The store is volatile since only its fault matters.
                    unsafe { page[0].as_mut_ptr().write_volatile(0) };
                }
                Ok(())
            })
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
        /// `None` if this system or this device cannot register them.
        pub(super) fn new(context: &Context, bytes: usize) -> Result<Option<Self>> {
            let device = context.device();
            if !device.supports(DeviceAttribute::HostRegisterSupported)?
                || !device.supports(DeviceAttribute::CanUseHostPointerForRegisteredMem)?
            {
                return Ok(None);
            }
            let Ok(mut pages) = Pages::map(bytes) else { return Ok(None) };
            pages.fault_in()?;
            let flags = RegisterFlags::PORTABLE | RegisterFlags::DEVICE_MAP;
            let start = pages.start().as_host();
            // SAFETY: the drop unmaps the pages only once the registration has ended.
            let registration = unsafe { HostRegistration::register(context, start, bytes, flags) };
            match registration.map_err(Error::from) {
                Ok(registration) => Ok(Some(Self(Some((registration, pages))))),
                Err(error) if error.kind() == ErrorKind::OutOfMemory => Err(error),
                // Some sandboxes and kernels refuse to pin memory that the driver did not allocate.
                Err(_) => Ok(None),
            }
        }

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
}
