//! Captures, and the memory that graphs allocate.
//!
//! The driver takes that memory when a graph is uploaded or first launched, and alone knows how much
//! of it graphs can share. So a capture is refused what could never fit, and a graph is uploaded and
//! measured before it runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cuda_core::Result;
use cuda_core::driver::sys::{CUdeviceptr, CUgraphExec, CUgraphNodeType, CUstream};

use super::Call;
use crate::contexts::{context_of, is_capturing};
use crate::failure::real;
use crate::hook::Hook;
use crate::lock;
use crate::memory::Charged;
use crate::sleep::turns;

/// Until then, launches go straight to the driver.
static MAY_ALLOCATE: AtomicBool = AtomicBool::new(false);
/// By address, the size of what the open captures have allocated and not freed.
static CAPTURED: Mutex<BTreeMap<u64, usize>> = Mutex::new(BTreeMap::new());
/// The graphs that have been measured, each with a stream. It holds until graph memory is trimmed.
static MEASURED: Mutex<(u64, BTreeSet<(usize, usize)>)> = Mutex::new((0, BTreeSet::new()));

pub(super) unsafe fn begin_capture(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: here and in each handler, these are the function's arguments.
    unsafe {
        let stream = call.stream(0);
        let Ok(home) = context_of(stream).and_then(|context| hook.home_of(context)) else {
            return call.forward();
        };
        hook.contexts.begin_capture(stream, home, || call.forward())
    }
}

pub(super) unsafe fn end_capture(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    let (stream, mut outcome) = (unsafe { call.stream(0) }, Ok(()));
    hook.contexts.end_capture(stream, || {
        outcome = call.forward();
        // SAFETY: the stream is live. A capture that has failed may have ended, or not.
        outcome.is_ok() || !unsafe { is_capturing(stream) }.unwrap_or(false)
    });
    if !hook.contexts.is_any_capturing() {
        lock(&CAPTURED).clear();
    }
    outcome
}

pub(super) unsafe fn destroy_stream(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    let mut outcome = Ok(());
    // SAFETY: as above.
    hook.contexts.end_capture(unsafe { call.stream(0) }, || {
        outcome = call.forward();
        outcome.is_ok()
    });
    outcome
}

/// For `cuMemAllocAsync` on a stream that is capturing, where it becomes a node.
pub(super) unsafe fn capture_allocation(
    hook: &'static Hook,
    call: &Call<'_>,
    stream: CUstream,
) -> Result<()> {
    MAY_ALLOCATE.store(true, Relaxed);
    // SAFETY: as above.
    let (gpu, bytes) = unsafe { (hook.home_of(context_of(stream)?)?.gpu, call.get::<usize>(1)) };
    let live = lock(&CAPTURED).values().fold(bytes, |sum, &bytes| sum.saturating_add(bytes));
    let more = live.saturating_sub(hook.charges.bytes_of(Charged::Graphs(gpu.ordinal())));
    hook.with_room((gpu, more), &call.site, || gpu.account.charge(more).map(drop))?;
    call.forward()?;
    // SAFETY: the driver has just written the address.
    lock(&CAPTURED).insert(unsafe { call.get::<*const CUdeviceptr>(0).read() }, bytes);
    Ok(())
}

pub(super) fn note_free(address: u64) {
    if MAY_ALLOCATE.load(Relaxed) {
        lock(&CAPTURED).remove(&address);
    }
}

pub(super) unsafe fn add_allocation(_: &'static Hook, call: &Call<'_>) -> Result<()> {
    MAY_ALLOCATE.store(true, Relaxed);
    call.forward()
}

pub(super) unsafe fn add_node(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above. The node's parameters begin with its type.
    unsafe {
        let position = if call.function.version == 1 { 4 } else { 5 };
        match call.get::<*const CUgraphNodeType>(position).as_ref() {
            Some(&CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC) => add_allocation(hook, call),
            _ => call.forward(),
        }
    }
}

pub(super) unsafe fn launch(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    if MAY_ALLOCATE.load(Relaxed) {
        // SAFETY: as above.
        unsafe { measure(hook, call, call.get(0), call.stream(1))? };
    }
    call.forward()
}

unsafe fn measure(
    hook: &'static Hook,
    call: &Call<'_>,
    graph: CUgraphExec,
    stream: CUstream,
) -> Result<()> {
    let (key, trims) = ((graph as usize, stream as usize), hook.charges.graph_trims());
    let is_measured =
        matches!(&*lock(&MEASURED), (at, measured) if *at == trims && measured.contains(&key));
    // SAFETY: the program has passed both, and the driver will refuse bad ones again.
    let gpu = unsafe {
        if is_measured || !matches!(is_capturing(stream), Ok(false)) {
            return Ok(());
        }
        hook.home_of(context_of(stream)?)?.gpu
    };
    let holder = Charged::Graphs(gpu.ordinal());
    let upload = || {
        hook.charges.measure(holder, gpu)?;
        let _turn = turns::share(hook);
        // SAFETY: as above.
        unsafe { real!(cuGraphUpload(graph, stream))? };
        hook.charges.measure(holder, gpu).or_else(|error| {
            // SAFETY: as above. Until the upload has run, its memory is in use.
            unsafe { real!(cuStreamSynchronize(stream))? };
            hook.charges.trim(holder, gpu).and(Err(error))
        })
    };
    let need = gpu.account.room_alone().min(super::DRIVERS_NEED);
    hook.with_room((gpu, need), &call.site, || hook.driver.with_relaxed_capture(upload)?)?;
    let mut measured = lock(&MEASURED);
    if measured.0 != trims {
        *measured = (trims, BTreeSet::new());
    }
    measured.1.insert(key);
    Ok(())
}

pub(super) unsafe fn destroy_executable(_: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    let graph = unsafe { call.get::<usize>(0) };
    lock(&MEASURED).1.retain(|&(measured, _)| measured != graph);
    call.forward()
}

pub(super) unsafe fn trim(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    call.forward()?;
    // SAFETY: as above.
    let gpu = hook.gpu(unsafe { call.get(0) })?;
    hook.charges.trim(Charged::Graphs(gpu.ordinal()), gpu)
}
