//! Another API's memory and semaphores, which are known by the inodes of their descriptors.

use std::os::fd::{FromRawFd, OwnedFd};

use crate::sim::driver::prelude::*;
use crate::sim::model::exports::shared_inode;
use crate::sim::model::state::State;

#[derive(Clone)]
pub(crate) struct OtherMemory {
    pub(crate) block: Arc<Block>,
    pub(crate) len: u64,
    pub(crate) is_dedicated: bool,
}

pub(crate) struct OtherSemaphore {
    /// Keeps its inode from being reused.
    pub(crate) _file: Arc<Block>,
    pub(crate) is_timeline: bool,
    pub(crate) value: u64,
    pub(crate) last_signal: Option<Point>,
}

pub(super) struct ImportedMemory {
    memory: OtherMemory,
    /// The ids of the regions that have been mapped from it.
    mappings: Vec<u64>,
}

/// A queued wait or signal.
#[derive(Clone, Copy)]
pub(crate) struct SemaphoreUse {
    import: usize,
    inode: u64,
    pub(crate) is_signal: bool,
    value: u64,
}

fn inode_of(descriptor: i32) -> Option<u64> {
    shared_inode(format!("/proc/self/fd/{descriptor}").as_ref())
}

fn close(descriptor: i32) {
    if descriptor >= 0 {
        // SAFETY: the caller of an import gives its descriptor away.
        drop(unsafe { OwnedFd::from_raw_fd(descriptor) });
    }
}

impl State {
    pub(crate) fn is_held_by(&self, work: &SemaphoreUse) -> bool {
        let semaphore = &self.graphics.other_semaphores[&work.inode];
        !work.is_signal && semaphore.value < if semaphore.is_timeline { work.value } else { 1 }
    }

    pub(crate) fn use_semaphore(&mut self, work: &SemaphoreUse, point: &Point) -> Res {
        self.use_object(work.import, point.stamp, "a wait or a signal")?;
        let semaphore = self.graphics.other_semaphores.get_mut(&work.inode).ok_or(UNKNOWN)?;
        if work.is_signal {
            let value = if semaphore.is_timeline { work.value } else { 1 };
            let old = std::mem::replace(&mut semaphore.value, value);
            semaphore.last_signal = Some(point.clone());
            if value <= old {
                let message = format!("a signal of {value} does not raise a semaphore at {old}");
                self.report(FindingKind::Race, None, message);
            }
            return Ok(());
        }
        if !semaphore.is_timeline {
            semaphore.value = 0;
        }
        for stamp in semaphore.last_signal.clone().iter().flat_map(Point::stamps) {
            self.schedule.note(stamp, point.stamp.ticket - 1);
        }
        Ok(())
    }
}

/// Like the driver, it closes the descriptor even if it fails, and does not check the size.
pub(crate) fn import_memory(
    c: &mut Call<'_>,
    out: Ptr<CUexternalMemory>,
    description: Ptr<CUDA_EXTERNAL_MEMORY_HANDLE_DESC>,
) -> Res {
    c.current()?;
    let description = description.get()?;
    if description.type_ != CUexternalMemoryHandleType::CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD {
        return Err(c.unmodelled("external memory other than opaque descriptors"));
    }
    require(description.size > 0 && !out.is_null(), INVALID_VALUE)?;
    // SAFETY: the type names this member.
    let descriptor = unsafe { description.handle.fd };
    let memory =
        inode_of(descriptor).and_then(|inode| c.graphics.other_memory.get(&inode)).cloned();
    close(descriptor);
    let memory = memory.ok_or(UNKNOWN)?;
    if memory.is_dedicated != (description.flags & CUDA_EXTERNAL_MEMORY_DEDICATED != 0) {
        let message = "memory is imported with a dedicated flag that differs from its allocation's";
        c.report(FindingKind::IllegalAccess, None, message.to_owned());
    }
    let handle = c.new_handle();
    c.graphics.imported_memory.insert(handle, ImportedMemory { memory, mappings: Vec::new() });
    out.put_handle(handle)
}

pub(crate) fn map_memory(
    c: &mut Call<'_>,
    out: Ptr<u64>,
    handle: usize,
    range: Ptr<CUDA_EXTERNAL_MEMORY_BUFFER_DESC>,
) -> Res {
    let range = range.get()?;
    let memory = c.graphics.imported_memory.get(&handle).map(|it| it.memory.clone());
    let memory = memory.ok_or_else(|| c.stale("external memory", handle))?;
    if range.offset != 0 {
        return Err(c.unmodelled("a mapping of external memory from an offset"));
    }
    require((1..=memory.len).contains(&range.size) && !out.is_null(), INVALID_VALUE)?;
    let start = c.space.take_window(range.size)?;
    c.show(memory.block, start, range.size, Origin::External)?;
    let id = c.allocation(start)?.id;
    c.graphics.imported_memory.entry(handle).and_modify(|import| import.mappings.push(id));
    out.put(start)
}

pub(crate) fn destroy_memory(c: &mut Call<'_>, handle: usize) -> Res {
    c.current()?;
    let import = c.graphics.imported_memory.remove(&handle);
    let import = import.ok_or_else(|| c.stale("external memory", handle))?;
    let mapped = c.memory.regions.values().filter(|region| import.mappings.contains(&region.id));
    // A mapping that is left is a leak, and can no longer be used.
    for start in Vec::from_iter(mapped.map(|region| region.start)) {
        c.evict(start, "cuDestroyExternalMemory", None);
    }
    Ok(())
}

/// Like the driver, it closes the descriptor only if it succeeds.
pub(crate) fn import_semaphore(
    c: &mut Call<'_>,
    out: Ptr<CUexternalSemaphore>,
    description: Ptr<CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC>,
) -> Res {
    use CUexternalSemaphoreHandleType as Kind;
    c.current()?;
    out.check()?;
    let description = description.get()?;
    let is_timeline = match description.type_ {
        Kind::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD => false,
        Kind::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_TIMELINE_SEMAPHORE_FD => true,
        _ => return Err(c.unmodelled("semaphores other than opaque descriptors")),
    };
    // SAFETY: both types name this member.
    let descriptor = unsafe { description.handle.fd };
    let inode = inode_of(descriptor).ok_or(UNKNOWN)?;
    let semaphore = c.graphics.other_semaphores.get(&inode);
    require(semaphore.is_some_and(|it| it.is_timeline == is_timeline), UNKNOWN)?;
    close(descriptor);
    let handle = c.new_object();
    c.graphics.imported_semaphores.insert(handle, inode);
    out.put_handle(handle)
}

pub(crate) fn destroy_semaphore(c: &mut Call<'_>, handle: usize) -> Res {
    c.current()?;
    c.destroy_object("semaphore", handle)?;
    c.graphics.imported_semaphores.remove(&handle);
    Ok(())
}

impl Call<'_> {
    fn queue_semaphores(
        &mut self,
        semaphores: Ptr<CUexternalSemaphore>,
        values: Vec<u64>,
        is_signal: bool,
        stream: usize,
    ) -> Res {
        let lane = self.lane(stream)?;
        require(self.schedule.lanes[lane].green.is_none(), INVALID_HANDLE)?;
        for (semaphore, value) in semaphores.to_vec(values.len())?.into_iter().zip(values) {
            let import = semaphore.addr();
            let inode = self.graphics.imported_semaphores.get(&import).copied();
            let inode = inode.ok_or_else(|| self.stale("semaphore", import))?;
            self.queue(lane, Work::Semaphore(SemaphoreUse { import, inode, is_signal, value }))?;
        }
        Ok(())
    }
}

pub(crate) fn wait(
    c: &mut Call<'_>,
    semaphores: Ptr<CUexternalSemaphore>,
    waits: Ptr<CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS>,
    count: u32,
    stream: usize,
) -> Res {
    let values = waits.to_vec(count as usize)?.iter().map(|it| it.params.fence.value).collect();
    c.queue_semaphores(semaphores, values, false, stream)
}

pub(crate) fn signal(
    c: &mut Call<'_>,
    semaphores: Ptr<CUexternalSemaphore>,
    signals: Ptr<CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS>,
    count: u32,
    stream: usize,
) -> Res {
    let values = signals.to_vec(count as usize)?.iter().map(|it| it.params.fence.value).collect();
    c.queue_semaphores(semaphores, values, true, stream)
}
