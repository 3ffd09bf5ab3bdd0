//! Moving the ledger's memory to the host and back. The gate is closed, and the devices are idle.

use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use cuda_core::driver::sys::CUcontext;
use cuda_core::driver::{
    self, Context, Event, EventFlags, PhysicalMemory, Reservation, Stream, StreamFlags,
};
use cuda_core::{Access, DevicePtr, Location, Result};
use rangemap::RangeSet;

use super::Ledger;
use super::ledger::{Physical, Residence, is_same, read_write};
use crate::failure::{invalid_value, is_full, real};
use crate::gpu::Gpu;
use crate::hook::Hook;
use crate::tags::Discards;

/// How soon a wake asks again for memory that another program is giving up.
const RETRY: Duration = Duration::from_micros(200);

/// A part of some physical memory, and its offset in the backup.
pub(super) struct Saved {
    part: Range<usize>,
    offset: usize,
}

/// A stream on each device that has memory to move. Dropping it waits for them.
struct Copier {
    streams: Vec<(&'static Gpu, Stream)>,
    /// Of memory that the program has not mapped, or may not write.
    windows: Vec<driver::Mapping>,
}

/// A sleep for which all that is likely to fail has been done.
pub(crate) struct Prepared {
    copier: Copier,
    handles: Vec<u64>,
}

impl Copier {
    fn new(contexts: &[(&'static Gpu, Context)]) -> Result<Self> {
        let mut streams = Vec::new();
        for (gpu, context) in contexts {
            let stream = Stream::create(context, StreamFlags::NON_BLOCKING, Default::default())?;
            streams.push((*gpu, stream));
        }
        Ok(Self { streams, windows: Vec::new() })
    }

    fn stream(&self, gpu: &Gpu) -> Result<&Stream> {
        let found = self.streams.iter().find(|(owner, _)| owner.is(gpu));
        found.map(|(_, stream)| stream).ok_or_else(invalid_value)
    }

    /// An address at which its own device can read and write it.
    fn address_of(&mut self, physical: &Physical) -> Result<DevicePtr> {
        let own = read_write(physical.gpu);
        for mapping in physical.mappings.iter().filter(|mapping| mapping.is_present) {
            if mapping
                .grants
                .iter()
                .any(|it| is_same(&it.location, &own.location) && it.flags == own.flags)
            {
                return Ok(DevicePtr::from_raw(mapping.address));
            }
        }
        let context = self.stream(physical.gpu)?.context();
        let range = Arc::new(Reservation::reserve(context, physical.bytes, 0, None)?);
        let (start, bytes, mut handle) = (range.address().as_raw(), physical.bytes, 0);
        let borrowed = physical.drivers_handle().ok_or_else(invalid_value)?;
        // SAFETY: the range is ours. The window gets a reference of its own to the memory.
        let window = unsafe {
            real!(cuMemMap(start, bytes, 0, borrowed, 0))?;
            real!(cuMemRetainAllocationHandle(&mut handle, start as _))?;
            let memory = Arc::new(PhysicalMemory::from_raw(context, handle, bytes));
            driver::Mapping::from_raw(range.address(), range, memory)
        };
        window.set_access(&[(Location::Device(physical.gpu.device.id()), Access::ReadWrite)])?;
        self.windows.push(window);
        Ok(DevicePtr::from_raw(start))
    }

    fn finish(&self) -> Result<()> {
        Ok(self.streams.iter().try_for_each(|(_, stream)| stream.synchronize())?)
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        _ = self.finish();
    }
}

impl Physical {
    fn parts_to_save(&self, discards: &Discards) -> Vec<Range<usize>> {
        let is_discarded = self.tag.is_some_and(|tag| discards.covers(tag));
        let mut parts = RangeSet::from_iter((!is_discarded).then_some(0..self.bytes));
        for (ranges, is_kept) in [(&discards.ranges, false), (&discards.kept, true)] {
            for mapping in &self.mappings {
                let whole = mapping.address..mapping.address + self.bytes as u64;
                let offset = |at: u64| (at.clamp(whole.start, whole.end) - whole.start) as usize;
                for part in ranges.overlapping(&whole).map(|it| offset(it.start)..offset(it.end)) {
                    if is_kept { parts.insert(part) } else { parts.remove(part) }
                }
            }
        }
        parts.into_iter().collect()
    }

    fn loses_contents(&self) -> bool {
        self.saved.iter().map(|saved| saved.part.len()).sum::<usize>() < self.bytes
    }

    fn evict(&mut self) -> Result<()> {
        let Some(handle) = self.drivers_handle() else { return Ok(()) };
        // SAFETY: no work is using the memory, and the ledger's reference to it ends here.
        unsafe {
            for mapping in self.mappings.iter_mut().filter(|mapping| mapping.is_present) {
                real!(cuMemUnmap(mapping.address, self.bytes))?;
                mapping.is_present = false;
            }
            real!(cuMemRelease(handle))?;
        }
        self.residence = Residence::Asleep { _counted: self.gpu.account.asleep.count(self.bytes) };
        Ok(())
    }

    fn remap(&mut self) -> Result<()> {
        let handle = self.drivers_handle().ok_or_else(invalid_value)?;
        for mapping in self.mappings.iter_mut().filter(|mapping| !mapping.is_present) {
            let (address, grants) = (mapping.address, &mapping.grants);
            // SAFETY: the range is still reserved, and the list has that length.
            unsafe {
                real!(cuMemMap(address, self.bytes, 0, handle, 0))?;
                mapping.is_present = true;
                if !grants.is_empty() {
                    real!(cuMemSetAccess(address, self.bytes, grants.as_ptr(), grants.len()))?;
                }
            }
        }
        Ok(())
    }
}

impl Ledger {
    /// Decides what to save, and finds the host memory for it. The program's memory is untouched.
    pub(crate) fn prepare(&mut self, hook: &'static Hook, discards: &Discards) -> Result<Prepared> {
        let mut contexts = Vec::new();
        for gpu in hook.used_gpus() {
            contexts.extend(hook.contexts_on(gpu)?.into_iter().next().map(|it| (gpu, it)));
        }
        let copier = Copier::new(&contexts)?;
        let (mut handles, mut total) = (Vec::new(), 0);
        for (&handle, physical) in &mut self.physicals {
            if physical.is_shared || copier.stream(physical.gpu).is_err() {
                continue;
            }
            handles.push(handle);
            let place = |part: Range<usize>| {
                total += part.len();
                Saved { offset: total - part.len(), part }
            };
            physical.saved = physical.parts_to_save(discards).into_iter().map(place).collect();
        }
        self.backup.resize(&hook.driver, total)?;
        if let Some((_, context)) = contexts.first() {
            self.backup.pin(context);
        }
        // Until these go, a failure can be undone.
        handles.sort_by_key(|handle| self.physicals[handle].loses_contents());
        Ok(Prepared { copier, handles })
    }

    /// Releases each piece as soon as it is saved, so that another program can wake meanwhile.
    /// After a failure, [`Ledger::restore`] brings back those that have gone.
    pub(crate) fn evict(&mut self, Prepared { mut copier, handles }: Prepared) -> Result<()> {
        let mut copies = Vec::new();
        for handle in &handles {
            let physical = &self.physicals[handle];
            for Saved { part, offset } in &physical.saved {
                let start = copier.address_of(physical)?.byte_add(part.start);
                for (done, host, bytes) in self.backup.pieces(*offset, part.len()) {
                    // SAFETY: both ranges stay until the copier has waited.
                    unsafe {
                        copier.stream(physical.gpu)?.copy_to_host(
                            start.byte_add(done),
                            host,
                            bytes,
                        )?
                    };
                }
            }
            let stream = copier.stream(physical.gpu)?;
            let copied = Event::create(stream.context(), EventFlags::DISABLE_TIMING)?;
            copied.record(stream)?;
            copies.push(copied);
        }
        for (handle, copied) in handles.iter().zip(copies) {
            copied.synchronize()?;
            self.physicals.get_mut(handle).map_or(Ok(()), Physical::evict)?;
        }
        Ok(())
    }

    /// Brings all back, or else none. While `is_room_coming`, it waits for memory.
    pub(crate) fn restore(
        &mut self,
        hook: &'static Hook,
        is_room_coming: &dyn Fn() -> bool,
    ) -> Result<()> {
        let (mut contexts, mut has_own_context) = (Vec::new(), false);
        for gpu in hook.gpus.iter().filter(|gpu| gpu.account.asleep.now() > 0) {
            // Physical memory outlives the contexts of its device.
            let context = hook.contexts_on(gpu)?.into_iter().next();
            has_own_context |= context.is_none();
            contexts.push((gpu, context.map_or_else(|| gpu.device.primary_context(), Ok)?));
        }
        let mut copier = Copier::new(&contexts)?;
        if let Some((_, context)) = contexts.first() {
            self.backup.pin(context);
        }
        let mut created = Vec::new();
        let restored = self.refill(&mut copier, &mut created, is_room_coming);
        let restored = restored.and_then(|()| copier.finish());
        drop(copier);
        if has_own_context {
            self.backup.unpin();
        }
        if restored.is_err() {
            for handle in created {
                self.physicals.get_mut(&handle).map_or(Ok(()), Physical::evict)?;
            }
        }
        restored
    }

    fn refill(
        &mut self,
        copier: &mut Copier,
        created: &mut Vec<u64>,
        is_room_coming: &dyn Fn() -> bool,
    ) -> Result<()> {
        for (&handle, physical) in &mut self.physicals {
            if physical.drivers_handle().is_some() {
                physical.remap()?;
                continue;
            }
            physical.residence = loop {
                let may_wait = is_room_coming();
                match Residence::create(physical.gpu, physical.bytes, &physical.properties) {
                    full if may_wait && is_full(&full) => thread::sleep(RETRY),
                    outcome => break outcome?,
                }
            };
            created.push(handle);
            physical.remap()?;
            for Saved { part, offset } in &physical.saved {
                let start = copier.address_of(physical)?.byte_add(part.start);
                for (done, host, bytes) in self.backup.pieces(*offset, part.len()) {
                    // SAFETY: both ranges stay until the copier has waited.
                    unsafe {
                        copier.stream(physical.gpu)?.copy_from_host(
                            host,
                            start.byte_add(done),
                            bytes,
                        )?
                    };
                }
            }
        }
        Ok(())
    }

    pub(crate) fn unpin_backup(&mut self) {
        self.backup.unpin();
    }

    pub(crate) fn forget_pins_of(&mut self, context: CUcontext) {
        self.backup.forget_pins_of(context);
    }

    /// Gives the backup back to the host, unless something is asleep in it.
    pub(crate) fn trim_backup(&mut self) {
        if self.physicals.values().all(|physical| physical.drivers_handle().is_some()) {
            self.backup.clear();
        }
    }
}
