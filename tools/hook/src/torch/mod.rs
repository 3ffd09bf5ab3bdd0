//! The functions that `ferrule_torch.py` calls, and those that it gives to PyTorch's allocator.

mod raise;

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use cuda_core::driver::Event;
use cuda_core::driver::sys::CUstream;
use cuda_core::{Error, ErrorKind, Result};
use ferrule_control::{State, variables};

use crate::contexts::is_capturing;
use crate::control::reply_in_c;
use crate::failure::{contain, contain_and_tell};
use crate::gate::{self, Class};
use crate::gpu::Gpu;
use crate::hook::Hook;
use crate::memory::{ArenaKind, Block, GraphPools, Heap, Lane, PoolId, PoolKey, ProgramStream};
use crate::record::{self, CallSite};
use crate::settings::Settings;
use crate::tags::{self, Planner};
use crate::{attach, calls, sleep};

/// PyTorch may allocate before it has made a context.
fn heap_of(device: c_int) -> Result<(&'static Hook, &'static Heap)> {
    let hook = Hook::get()?;
    let gpu = hook.gpu(device)?;
    if gpu.existing_heap().is_none() {
        std::mem::forget(gpu.device.primary_context()?);
    }
    Ok((hook, hook.note_use(gpu).heap()?))
}

fn heaps() -> impl Iterator<Item = &'static Heap> {
    Hook::started().into_iter().flat_map(|hook| hook.gpus.iter().filter_map(Gpu::existing_heap))
}

/// `install`. `cap` and `record` take the place of their variables. It does not start CUDA.
///
/// # Safety
/// Each of those is null or a C string, and `reply` is null or has room for `capacity` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferrule_torch_start(
    cap: *const c_char,
    record: *const c_char,
    planner: Planner,
    reply: *mut c_char,
    capacity: usize,
) -> c_int {
    static HAS_STARTED: AtomicBool = AtomicBool::new(false);
    let start = || {
        if HAS_STARTED.load(SeqCst) {
            return Err(Error::new(ErrorKind::InUse, "install has been called already"));
        }
        attach::attach();
        attach::check()?;
        let given = [(variables::CAP, cap), (variables::RECORD, record)];
        let given = given.into_iter().filter(|(_, text)| !text.is_null()).map(|(name, text)| {
            // SAFETY: the caller vouches for the text.
            (name, OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes()).into())
        });
        let settings = Settings::set(given.collect())?;
        record::start(&settings);
        for gpu in Hook::started().into_iter().flat_map(|hook| &hook.gpus) {
            gpu.account.lower_cap(settings.cap.unwrap_or(usize::MAX));
        }
        tags::PLANNER.get_or_init(|| planner);
        HAS_STARTED.store(true, SeqCst);
        Ok(String::new())
    };
    // SAFETY: the caller vouches for the room.
    unsafe { reply_in_c(contain(start), reply, capacity) }
}

/// For the module's import, which has to come before the driver's even if `FERRULE_HOOK` is off.
#[unsafe(no_mangle)]
extern "C" fn ferrule_torch_attach() {
    attach::attach();
}

/// The planner's answer: a range to discard, or one to save in any case.
#[unsafe(no_mangle)]
extern "C" fn ferrule_torch_plan(address: u64, bytes: usize, is_kept: bool) {
    tags::plan_range(address, bytes, is_kept);
}

/// For the whole allocator. PyTorch would take null for an address, so a failure is a C++ exception.
///
/// # Safety
/// `stream` is one of `device`'s, and outlives the memory. The caller is C++.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ferrule_torch_alloc(
    bytes: usize,
    device: c_int,
    stream: CUstream,
) -> *mut c_void {
    if bytes == 0 {
        return null_mut();
    }
    let site = CallSite::above((&raw const bytes).addr());
    // SAFETY: the caller vouches for the stream.
    match contain(|| unsafe { allocate(bytes, device, stream, site) }) {
        Ok(address) => without_provenance_mut(address as usize),
        Err(error) => raise::raise(&error),
    }
}

/// # Safety
/// `stream` is one of `device`'s.
unsafe fn allocate(bytes: usize, device: c_int, stream: CUstream, site: CallSite) -> Result<u64> {
    Hook::get()?;
    let _pass = gate::enter(Class::Work)?;
    let (hook, heap) = heap_of(device)?;
    // SAFETY: the caller vouches for the stream.
    if let Some(program) = unsafe { running(hook, heap, stream)? } {
        let allocate = || heap.allocate(PoolKey::Default, &program, bytes, &site);
        let (buffer, lane) = hook.with_room((heap.gpu(), bytes), &site, allocate)?;
        return Ok(hook.blocks.insert(buffer, heap, lane));
    }
    loop {
        let outcome = heap.graph_pools().allocate(stream.addr(), bytes);
        let bytes = match outcome {
            Ok(address) => return Ok(address),
            Err(bytes) => bytes,
        };
        let allocate = || heap.allocate_unordered(ArenaKind::Pool(PoolKey::Default), bytes, &site);
        let segment = hook.with_room((heap.gpu(), bytes), &site, allocate)?;
        heap.graph_pools().add_segment(stream.addr(), segment);
    }
}

/// The stream, unless it is capturing. The default one is taken to be `heap`'s.
///
/// # Safety
/// `stream` is live, and of a primary context.
unsafe fn running(
    hook: &'static Hook,
    heap: &Heap,
    stream: CUstream,
) -> Result<Option<ProgramStream>> {
    // SAFETY: the caller vouches for the stream, which is borrowed only if it is not capturing.
    heap.device().context().with_current(|| unsafe {
        if is_capturing(stream)? {
            return Ok(None);
        }
        let foreign = || Error::new(ErrorKind::NotSupported, "the stream's context is not primary");
        let owner = hook.place_of(stream)?.1.ok_or_else(foreign)?;
        ProgramStream::borrow(owner.device(), stream).map(Some)
    })?
}

/// # Safety
/// `stream` is the one that it was allocated for. That one is live, and so is each that was recorded.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferrule_torch_free(
    address: *mut c_void,
    _: usize,
    _: c_int,
    stream: CUstream,
) {
    _ = contain_and_tell(|| {
        let (Some(hook), address) = (Hook::started(), address.addr() as u64) else { return Ok(()) };
        let _pass = gate::enter(Class::Upkeep)?;
        let Some(block) = hook.blocks.remove(address) else {
            heaps().for_each(|heap| heap.graph_pools().free(address));
            return Ok(());
        };
        if block.heap.has_ended() {
            return calls::free_block(hook, block, None);
        }
        let Block { buffer, heap, lane, mut other_streams } = block;
        other_streams.retain(|&other| other != stream.addr());
        // When the order is in doubt, the memory is leaked.
        let buffer = ManuallyDrop::new(buffer);
        // SAFETY: the caller vouches for the streams.
        let events = unsafe { last_uses(hook, heap, &lane, stream, &other_streams)? };
        match (ManuallyDrop::into_inner(buffer), events) {
            (buffer, None) => heap.graph_pools().retire(buffer),
            (buffer, Some(events)) if events.is_empty() => drop(buffer),
            (buffer, Some(events)) => heap.pending().add(buffer, events),
        }
        Ok(())
    });
}

/// Has the lane follow its own stream, and marks each other. `None` if any of them is capturing.
///
/// # Safety
/// The streams are live.
unsafe fn last_uses(
    hook: &'static Hook,
    heap: &Heap,
    lane: &Lane,
    own: CUstream,
    others: &[usize],
) -> Result<Option<Vec<Event>>> {
    let mut events = Vec::new();
    for stream in [own].into_iter().chain(others.iter().map(|&it| without_provenance_mut(it))) {
        // SAFETY: the caller vouches for the stream.
        match unsafe { running(hook, heap, stream)? } {
            None => return Ok(None),
            Some(program) if lane.serves(&program) => lane.follow(&program)?,
            Some(program) => events.push(program.mark()?),
        }
    }
    Ok(Some(events))
}

/// `Tensor.record_stream`: the free must wait for that stream too.
#[unsafe(no_mangle)]
extern "C" fn ferrule_torch_record_stream(address: *mut c_void, stream: CUstream) {
    let (address, stream) = (address.addr() as u64, stream.addr());
    if Hook::started().is_some_and(|hook| !hook.blocks.add_stream(address, stream)) {
        heaps().for_each(|heap| heap.graph_pools().add_stream(address, stream));
    }
}

/// `torch.cuda.empty_cache`. It waits for each device, as PyTorch's does, unless that is capturing.
#[unsafe(no_mangle)]
extern "C" fn ferrule_torch_empty_cache() {
    // A sleep has left nothing idle.
    for heap in heaps().filter(|_| sleep::state() == State::Awake) {
        _ = contain_and_tell(|| {
            let _pass = gate::enter(Class::Upkeep)?;
            let Some(wait) = Hook::get()?.begin_wait() else { return Ok(0) };
            heap.settle(&wait).and_then(|()| heap.trim(|_| true))
        });
    }
}

/// PyTorch also passes a filter, which says which streams are the capture's. We ask the driver.
#[unsafe(no_mangle)]
extern "C" fn ferrule_torch_begin_capture(device: c_int, first: u64, second: u64) {
    with_pools(device, |pools| pools.begin_capture(PoolId(first, second)));
}

#[unsafe(no_mangle)]
extern "C" fn ferrule_torch_end_capture(device: c_int, first: u64, second: u64) {
    with_pools(device, |pools| pools.end_capture(PoolId(first, second)));
}

#[unsafe(no_mangle)]
extern "C" fn ferrule_torch_release_pool(device: c_int, first: u64, second: u64) {
    with_pools(device, |pools| pools.release(PoolId(first, second)));
}

fn with_pools(device: c_int, change: impl FnOnce(&mut GraphPools)) {
    _ = contain_and_tell(|| {
        let open = || gate::enter(Class::Work).and_then(|_pass| heap_of(device)).map(|it| it.1);
        let heap = Hook::get()?.gpu(device)?.existing_heap().map_or_else(open, Ok)?;
        change(&mut heap.graph_pools());
        Ok(())
    });
}
