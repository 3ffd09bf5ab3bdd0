//! Contexts, and the size of their devices.

use cuda_core::driver::sys::{CUcontext, CUdevice, CUlimit};
use cuda_core::{DeviceAttribute, GIB, Result};

use super::Call;
use crate::contexts::Home;
use crate::failure::{is_full, real};
use crate::gpu::Gpu;
use crate::hook::Hook;
use crate::memory::{ArenaKind, Charged, Owner};
use crate::record;
use crate::sleep::turns;

/// What is made room for when a device is too full for a context.
const CONTEXT_BYTES: usize = GIB;

fn creating_context(hook: &'static Hook, gpu: Option<&'static Gpu>, call: &Call<'_>) -> Result<()> {
    let created = {
        let _turn = turns::share(hook);
        call.forward()
    };
    match gpu.filter(|_| is_full(&created)) {
        Some(gpu) => hook.with_room_for_driver(gpu, CONTEXT_BYTES, || call.forward()),
        None => created,
    }
}

pub(super) unsafe fn retain_primary(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: here and in each handler, these are the function's arguments.
    let Ok(gpu) = hook.gpu(unsafe { call.get(1) }) else { return call.forward() };
    if gpu.is_primary_active()? {
        call.forward()?
    } else {
        creating_context(hook, Some(gpu), call)?
    }
    hook.note_use(gpu);
    Ok(())
}

pub(super) unsafe fn create(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    let position = match call.function.version {
        3 => 4,
        4 => 3,
        _ => 2,
    };
    // SAFETY: as above.
    creating_context(hook, hook.gpu(unsafe { call.get(position) }).ok(), call)?;
    // It has become the current one.
    let (gpu, created) = (hook.current_home()?.gpu, Some(Hook::current_context()? as usize));
    hook.contexts.add(Home { gpu, created });
    Ok(())
}

pub(super) unsafe fn end_primary(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    let Ok(gpu) = hook.gpu(unsafe { call.get(0) }) else { return call.forward() };
    let Some(context) = gpu.primary_context()? else { return call.forward() };
    let (home, history) = (Home { gpu, created: None }, record::history(gpu));
    if !hook.contexts.end(home, || call.forward().and_then(|()| Ok(!gpu.is_primary_active()?)))? {
        return Ok(());
    }
    if let Ok(Some(history)) = history {
        record::keep(gpu, history);
    }
    if let Some(heap) = gpu.take_heap() {
        heap.end();
    }
    free_memory_of(hook, home, context);
    let has_orphans = hook.blocks.has_orphans_on(gpu);
    let mut ledger = hook.ledger();
    // As the driver's does, stream-ordered memory outlives its context.
    ledger.change_owner(gpu, Owner::OrderedArena, Owner::Orphan);
    // SAFETY: the context's work has ended with it, and these have no live blocks.
    unsafe {
        ledger.free_all_of(gpu, Owner::LinearArena)?;
        if has_orphans { Ok(()) } else { ledger.free_all_of(gpu, Owner::Orphan) }
    }
}

pub(super) unsafe fn destroy(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    let context: CUcontext = unsafe { call.get(0) };
    let Some(home) = hook.contexts.created(context as usize) else { return call.forward() };
    hook.contexts.end(home, || call.forward().map(|()| true))?;
    free_memory_of(hook, home, context);
    Ok(())
}

fn free_memory_of(hook: &Hook, home: Home, context: CUcontext) {
    hook.ledger().forget_pins_of(context);
    hook.linears.remove_all_in(home);
    hook.charges.remove_all_in(home);
}

pub(super) unsafe fn create_green(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    call.forward()?;
    // SAFETY: as above. The driver has just written the handle.
    let (green, device) = unsafe { (call.get::<*const usize>(0).read(), call.get::<CUdevice>(2)) };
    hook.contexts.add_green(green, hook.note_use(hook.gpu(device)?));
    Ok(())
}

pub(super) unsafe fn destroy_green(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    hook.contexts.remove_green(unsafe { call.get(0) });
    call.forward()
}

pub(super) unsafe fn enable_peer_access(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    call.forward()?;
    hook.current_home()?.gpu.note_peer_access();
    Ok(())
}

/// What a context starts with is the driver's. What the program asks for beyond that counts.
pub(super) unsafe fn set_limit(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    let (limit, value) = unsafe { (call.get::<CUlimit>(0), call.get::<usize>(1)) };
    let Ok(home) = hook.current_home() else { return call.forward() };
    let count = |attribute| Result::<_>::Ok(home.gpu.device.attribute(attribute)? as usize);
    let copies = match limit {
        CUlimit::CU_LIMIT_STACK_SIZE => {
            count(DeviceAttribute::MultiprocessorCount)?
                * count(DeviceAttribute::MaxThreadsPerMultiprocessor)?
        }
        CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE | CUlimit::CU_LIMIT_PRINTF_FIFO_SIZE => 1,
        _ => return call.forward(),
    };
    let holder = Charged::Limit { context: Hook::current_context()? as usize, limit: limit.0 };
    let (charged, mut old) = (hook.charges.bytes_of(holder), 0);
    // SAFETY: `old` is writable.
    unsafe { real!(cuCtxGetLimit(&mut old, limit))? };
    let bytes = charged.saturating_add(value.saturating_mul(copies)).saturating_sub(old * copies);
    let set = |bytes| hook.charges.set(holder, (home.gpu, Some(home)), || Ok(bytes));
    hook.with_room((home.gpu, bytes.saturating_sub(charged)), &call.site, || {
        set(bytes.max(charged))?;
        let _turn = turns::share(hook);
        let outcome = call.forward();
        set(if outcome.is_ok() { bytes } else { charged }).and(outcome)
    })
}

pub(super) unsafe fn total_memory(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    call.forward()?;
    // SAFETY: as above. The driver has just written the total.
    let (total, device) = unsafe { (&mut *call.get::<*mut usize>(0), call.get(1)) };
    *total = hook.gpu(device)?.account.cap().unwrap_or(usize::MAX).min(*total);
    Ok(())
}

/// Programs size their caches by it. So it stops at the cap, and the arenas' idle memory is free.
pub(super) unsafe fn memory_info(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    call.forward()?;
    let gpu = hook.current_home()?.gpu;
    for cache in hook.charges.caches_on(gpu) {
        _ = hook.driver.with_relaxed_capture(|| hook.charges.measure_again(cache, gpu));
    }
    let mut idle = 0;
    if let Some(heap) = gpu.existing_heap() {
        heap.pending().poll(heap.device().driver(), usize::MAX)?;
        let stats = heap.stats(|kind| kind != ArenaKind::Linear);
        idle = stats.reserved.saturating_sub(stats.live);
    }
    // What is asleep will be back before the program can use any of it.
    let room = gpu.account.room().saturating_sub(gpu.account.asleep.now());
    // SAFETY: as above. The driver has just written to each that is not null.
    let [free, total] = [0, 1].map(|position| unsafe { call.get::<*mut usize>(position).as_mut() });
    if let Some(free) = free {
        *free = room.min(*free) + idle;
    }
    if let Some(total) = total {
        *total = gpu.account.cap().unwrap_or(usize::MAX).min(*total);
    }
    Ok(())
}
