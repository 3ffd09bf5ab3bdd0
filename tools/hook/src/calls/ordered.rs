//! Stream-ordered memory, and its pools.

use std::mem::ManuallyDrop;
use std::ptr::null_mut;

use cuda_core::Result;
use cuda_core::driver::sys::{
    CUdeviceptr, CUmemAllocationHandleType, CUmemAllocationType, CUmemLocation, CUmemLocationType,
    CUmemPool_attribute as Attribute, CUmemPoolProps, CUmemoryPool, CUstream,
};

use super::{Call, graphs, linear};
use crate::contexts::{context_of, is_capturing};
use crate::failure::{invalid_value, real};
use crate::gpu::Gpu;
use crate::hook::Hook;
use crate::memory::{
    ArenaKind, Block, Charged, Charges, Heap, Owner, Pool, PoolKey, ProgramStream,
};
use crate::sleep::turns;

impl Hook {
    /// The device of a stream, and its heap if the stream is of the primary context.
    ///
    /// # Safety
    /// `stream` is live, and is not capturing.
    pub(crate) unsafe fn place_of(
        &'static self,
        stream: CUstream,
    ) -> Result<(&'static Gpu, Option<&'static Heap>)> {
        // SAFETY: the caller vouches for the stream, and so for its context.
        let context = unsafe { context_of(stream)? };
        let mut heaps = self.gpus.iter().filter_map(Gpu::existing_heap);
        if let Some(heap) = heaps.find(|heap| heap.device().context().as_raw() == context) {
            return Ok((heap.gpu(), Some(heap)));
        }
        self.driver.with_relaxed_capture(|| {
            // SAFETY: as above.
            let gpu = unsafe { self.home_of(context)? }.gpu;
            let is_primary = gpu.primary_context()? == Some(context);
            Ok((gpu, is_primary.then(|| gpu.heap()).transpose()?))
        })?
    }
}

pub(super) unsafe fn allocate(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: here and in each handler, these are the function's arguments.
    unsafe { serve(hook, call, None, call.stream(2)) }
}

pub(super) unsafe fn allocate_from(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    unsafe { serve(hook, call, Some(call.get(2)), call.stream(3)) }
}

unsafe fn serve(
    hook: &'static Hook,
    call: &Call<'_>,
    named: Option<CUmemoryPool>,
    stream: CUstream,
) -> Result<()> {
    // SAFETY: as above. The stream is borrowed only if it is not capturing.
    unsafe {
        let (out, bytes) = (call.get::<*mut CUdeviceptr>(0), call.get::<usize>(1));
        // A bad request gets the driver's code.
        match is_capturing(stream).ok().filter(|_| bytes > 0 && !out.is_null()) {
            None => return call.forward(),
            Some(true) => return graphs::capture_allocation(hook, call, stream),
            Some(false) => {}
        }
        let (gpu, heap) = hook.place_of(stream)?;
        let handle = named.or_else(|| hook.pools.current(gpu));
        let default = Pool { gpu: Some(gpu), key: Some(PoolKey::Default) };
        let Some(pool) = handle.map_or(Some(default), |handle| hook.pools.get(handle)) else {
            return call.forward();
        };
        let owner = pool.gpu.unwrap_or(gpu);
        let heap = heap.filter(|_| owner.is(gpu) && gpu.granularity.is_some());
        let Some((heap, key)) = heap.zip(pool.key) else {
            return hook.with_room((owner, bytes), &call.site, || {
                hook.driver
                    .with_relaxed_capture(|| leave_to_driver(hook, call, owner, handle, stream))?
            });
        };
        let program = ProgramStream::borrow(heap.device(), stream)?;
        let allocate = || heap.allocate(key, &program, bytes, &call.site);
        let (buffer, lane) = hook.with_room((gpu, bytes), &call.site, allocate)?;
        out.write(hook.blocks.insert(buffer, heap, lane));
    }
    Ok(())
}

/// Only the driver knows by how much its pool will grow, so that is checked afterwards too.
unsafe fn leave_to_driver(
    hook: &'static Hook,
    call: &Call<'_>,
    gpu: &'static Gpu,
    pool: Option<CUmemoryPool>,
    stream: CUstream,
) -> Result<()> {
    // SAFETY: as above. The address is the driver's, and the program has yet to see it.
    unsafe {
        let mut pool = pool.unwrap_or(null_mut());
        if pool.is_null() {
            real!(cuDeviceGetMemPool(&mut pool, gpu.device.as_raw()))?;
        }
        let holder = Charged::Pool(pool as usize);
        hook.charges.measure(holder, gpu)?;
        let least = gpu
            .account
            .charge(call.get::<usize>(1).saturating_sub(Charges::pool_idle_bytes(pool)?))?;
        let turn = turns::share(hook);
        call.forward()?;
        drop((least, turn));
        let address = call.get::<*const CUdeviceptr>(0).read();
        if let Err(error) = hook.charges.measure(holder, gpu) {
            real!(cuMemFreeAsync(address, stream))?;
            real!(cuStreamSynchronize(stream))?;
            return hook.charges.trim(holder, gpu).and(Err(error));
        }
        hook.charges.note_pooled(address, holder);
        Ok(())
    }
}

pub(super) unsafe fn free(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above. The stream is borrowed only if it is not capturing.
    unsafe {
        let (address, stream) = (call.get(0), call.stream(1));
        let is_block = hook.blocks.contains(address);
        if !is_block && !hook.linears.live().contains_key(&address) {
            graphs::note_free(address);
            hook.charges.note_free(address);
            return call.forward();
        }
        // As the driver does, refuse to capture the free of older memory, which stays allocated.
        if is_capturing(stream)? {
            return Err(invalid_value());
        }
        if !is_block {
            return linear::free_if_linear(hook, call, address);
        }
        let program = match hook.place_of(stream)? {
            (_, Some(heap)) => Some(ProgramStream::borrow(heap.device(), stream)?),
            // An event of that context might outlive it.
            (_, None) => real!(cuStreamSynchronize(stream)).map(|()| None)?,
        };
        free_block(hook, hook.blocks.remove(address).ok_or_else(invalid_value)?, program.as_ref())
    }
}

/// Frees it after what `program` has been given so far, or else at once.
pub(crate) fn free_block(
    hook: &'static Hook,
    block: Block,
    program: Option<&ProgramStream>,
) -> Result<()> {
    if block.heap.has_ended() {
        let gpu = block.heap.gpu();
        std::mem::forget(block);
        if let Some(wait) = hook.begin_wait().filter(|_| !hook.blocks.has_orphans_on(gpu)) {
            wait.for_all_work()?;
            // SAFETY: none of them has a live block, and their work is over.
            unsafe { hook.ledger().free_all_of(gpu, Owner::Orphan)? };
        }
        return Ok(());
    }
    let Some(program) = program else { return Ok(()) };
    // When the order is in doubt, the memory is leaked.
    let Block { buffer, heap, lane, .. } = block;
    let buffer = ManuallyDrop::new(buffer);
    if lane.serves(program) {
        lane.follow(program)?;
        drop(ManuallyDrop::into_inner(buffer));
    } else {
        let events = vec![program.mark()?];
        heap.pending().add(ManuallyDrop::into_inner(buffer), events);
    }
    Ok(())
}

/// `None` for the host's memory.
unsafe fn pool_at(
    hook: &'static Hook,
    location: CUmemLocation,
    kind: CUmemAllocationType,
    key: Option<PoolKey>,
) -> Option<Pool> {
    let is_device = location.type_ == CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    // SAFETY: the driver has accepted the location.
    let gpu = is_device.then(|| hook.gpu(unsafe { location.id() }).ok()).flatten();
    match kind {
        CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED => gpu.map(|_| Pool { gpu, key }),
        _ => Some(Pool { gpu, key: None }),
    }
}

pub(super) unsafe fn create_pool(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    call.forward()?;
    // SAFETY: as above. The driver has just written the handle, and read the properties.
    unsafe {
        let (handle, of) =
            (call.get::<*const CUmemoryPool>(0).read(), &*call.get::<*const CUmemPoolProps>(1));
        let is_ordinary = of.handleTypes == CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE
            && (of.usage, of.gpuDirectRDMACapable) == (0, 0);
        // The driver rounds a pool's cap up so.
        let cap = of.maxSize.checked_next_multiple_of(32 * cuda_core::MIB).filter(|&cap| cap > 0);
        let key = is_ordinary.then_some(PoolKey::Created { handle: handle as usize, cap });
        if let Some(pool) = pool_at(hook, of.location, of.allocType, key) {
            hook.pools.add(handle, pool);
        }
    }
    Ok(())
}

/// The heap and the arenas that stand in for a pool.
fn stand_in(pool: Option<Pool>) -> Option<(&'static Heap, ArenaKind)> {
    Some((pool?.gpu?.existing_heap()?, ArenaKind::Pool(pool?.key?)))
}

pub(super) unsafe fn destroy_pool(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    let handle: CUmemoryPool = unsafe { call.get(0) };
    if hook.pools.get(handle).is_none_or(|pool| pool.key == Some(PoolKey::Default)) {
        return call.forward();
    }
    // Another thread may be the next to get that handle.
    if let Some((heap, kind)) = stand_in(hook.pools.remove(handle)) {
        heap.drop_arenas(kind);
    }
    hook.charges.remove(Charged::Pool(handle as usize), || call.forward())
}

/// A pool that the program has not created is a default one.
pub(super) unsafe fn pool_of_device(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    call.forward()?;
    // SAFETY: as above. The driver has just written the handle.
    let (handle, device) = unsafe { (call.get::<*const CUmemoryPool>(0).read(), call.get(1)) };
    hook.pools.add(handle, Pool { gpu: Some(hook.gpu(device)?), key: Some(PoolKey::Default) });
    Ok(())
}

pub(super) unsafe fn pool_of_location(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    call.forward()?;
    // SAFETY: as above. The driver has just written the handle, and read the location.
    unsafe {
        let location = call.get::<*const CUmemLocation>(1).read();
        if let Some(pool) = pool_at(hook, location, call.get(2), Some(PoolKey::Default)) {
            hook.pools.add(call.get::<*const CUmemoryPool>(0).read(), pool);
        }
    }
    Ok(())
}

pub(super) unsafe fn set_pool_of_device(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    call.forward()?;
    // SAFETY: as above.
    unsafe { hook.pools.set_current(hook.gpu(call.get(0))?, call.get(1)) };
    Ok(())
}

pub(super) unsafe fn set_pool_of_location(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    call.forward()?;
    // SAFETY: as above. The driver has just read the location.
    unsafe {
        let (location, kind) = (call.get::<*const CUmemLocation>(0).read(), call.get(1));
        if let Some(Pool { gpu: Some(gpu), key: Some(_) }) =
            pool_at(hook, location, kind, Some(PoolKey::Default))
        {
            hook.pools.set_current(gpu, call.get(2));
        }
    }
    Ok(())
}

pub(super) unsafe fn pool_attribute(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    call.forward()?;
    // SAFETY: as above.
    let (handle, attribute, out) =
        unsafe { (call.get(0), call.get::<Attribute>(1), call.get::<*mut u64>(2)) };
    let Some((heap, kind)) = stand_in(hook.pools.get(handle)) else { return Ok(()) };
    let stats = heap.stats(|it| it == kind);
    let more = match attribute {
        Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT => stats.live,
        Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH => stats.peak_live,
        Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT => stats.reserved,
        Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => stats.peak_reserved,
        _ => return Ok(()),
    };
    // SAFETY: the driver has just written that counter.
    unsafe { out.write_unaligned(out.read_unaligned() + more as u64) };
    Ok(())
}

pub(super) unsafe fn set_pool_attribute(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    call.forward()?;
    // SAFETY: as above.
    let (handle, attribute) = unsafe { (call.get(0), call.get::<Attribute>(1)) };
    let peaks =
        [Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH, Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH];
    if let Some((heap, kind)) =
        stand_in(hook.pools.get(handle)).filter(|_| peaks.contains(&attribute))
    {
        heap.reset_peaks(|it| it == kind);
    }
    Ok(())
}

pub(super) unsafe fn trim_pool(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    call.forward()?;
    // SAFETY: as above.
    let (handle, keep) = unsafe { (call.get(0), call.get::<usize>(1)) };
    if let Some((heap, kind)) = stand_in(hook.pools.get(handle))
        && heap.stats(|it| it == kind).reserved > keep
    {
        heap.trim(|it| it == kind)?;
    }
    Ok(())
}
