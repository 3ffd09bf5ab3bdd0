//! The driver's own thread may not call the driver, so what is dropped there is freed later. The
//! rig's teardown fails each of these tests on a leak, or on an error in a drop.

use std::pin::Pin;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use cuda_core::{
    Arena, Budget, DeviceAttribute, Event, Graph, MIB, MemoryResource, PagePool, PinnedCache,
    PlainDevice, PlainManaged, PlainPinned, Pool, Result, Stream, VirtualBuffer,
};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::{Latch, require};
use rstest::rstest;

use self::Thing::*;
use crate::support::{LEN, Server, filled, sole_value};

type Owned = Box<dyn Send>;
type IsFreed = Box<dyn Fn() -> bool>;

#[derive(Debug, Clone, Copy)]
enum DroppedBy {
    Callback,
    Waker,
}

struct Dropper(Mutex<Option<Owned>>, Sender<()>);

impl Wake for Dropper {
    fn wake(self: Arc<Self>) {
        drop(self.0.lock().unwrap().take());
        _ = self.1.send(());
    }
}

impl DroppedBy {
    /// Returns once the driver's thread has dropped `owned`. It makes no wait of the library's.
    fn drop_on(self, stream: &Stream, owned: Owned) -> Result<()> {
        let (tell, dropped) = mpsc::channel();
        let dropper = Arc::new(Dropper(Mutex::new(Some(owned)), tell));
        let _completion = match self {
            Self::Callback => stream.add_callback(move |_| dropper.wake()).map(|()| None)?,
            Self::Waker => {
                // Holds the stream until the waker is in place.
                let (_polling, polled) = mpsc::channel::<()>();
                stream.add_callback(move |_| _ = polled.recv())?;
                let (mut completion, waker) = (stream.completion()?, Waker::from(dropper));
                let poll = Pin::new(&mut completion).poll(&mut Context::from_waker(&waker));
                assert!(poll.is_pending());
                Some(completion)
            }
        };
        dropped.recv().expect("the drop panicked");
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Thing {
    ArenaBuffer,
    PoolBuffer,
    CachedPinnedBuffer,
    BudgetedBuffer,
    PlainBuffer,
    PinnedBuffer,
    ManagedBuffer,
    RegisteredBuffer,
    GrownBuffer,
    BusyStream,
    RecordedEvent,
    ReplayedGraph,
    LaunchedModule,
    WholeArena,
    WholePool,
    WholePinnedCache,
    WholePagePool,
}

impl Thing {
    /// One that `stream` has used, and a way to tell that it has been freed.
    fn make(self, server: &Server, stream: &Stream) -> Result<(Owned, IsFreed)> {
        let device = &server.device;
        let used = |resource: &dyn MemoryResource| filled(&resource, stream, LEN, 1);
        let freed_by = |call: &'static str, owned: Owned| {
            let (rig, before) = (server.rig.clone(), server.count_of(call));
            (owned, Box::new(move || rig.calls().count_of(call) > before) as IsFreed)
        };
        let pool = || Pool::builder(device).cap(MIB).build();
        Ok(match self {
            ArenaBuffer => {
                let arena = server.arena()?;
                (Box::new(used(&arena)?), Box::new(move || arena.stats().live == 0))
            }
            PoolBuffer => {
                let pool = pool()?;
                (Box::new(used(&pool)?), Box::new(move || pool.stats().unwrap().live == 0))
            }
            CachedPinnedBuffer => {
                let cache = PinnedCache::new(device, MIB);
                (Box::new(used(&cache)?), Box::new(move || cache.usage().unwrap().live == 0))
            }
            BudgetedBuffer => {
                let budget = Budget::new(server.arena()?, MIB);
                let buffer = used(&budget)?;
                (
                    Box::new(buffer),
                    Box::new(move || budget.used() + budget.inner().stats().live == 0),
                )
            }
            PlainBuffer => freed_by("cuMemFree", Box::new(used(&PlainDevice::new())?)),
            PinnedBuffer => freed_by("cuMemFreeHost", Box::new(used(&PlainPinned::new())?)),
            ManagedBuffer => freed_by("cuMemFree", Box::new(used(&PlainManaged::new())?)),
            RegisteredBuffer => {
                let mut registered = stream.register(vec![0u32; MIB])?;
                stream.fill(registered.slice_mut(..LEN)?, 1)?;
                freed_by("cuMemHostUnregister", Box::new(registered))
            }
            GrownBuffer => {
                let mut buffer = VirtualBuffer::<u32>::builder(stream).build()?;
                buffer.grow(LEN)?;
                stream.fill(&mut buffer, 1)?;
                freed_by("cuMemAddressFree", Box::new(buffer))
            }
            BusyStream => {
                let other = device.new_stream()?;
                drop(other.zeros::<u32>(LEN)?);
                stream.wait(&other)?;
                freed_by("cuStreamDestroy", Box::new(other))
            }
            RecordedEvent => {
                let mut event = Event::timed(device)?;
                event.record(stream)?;
                freed_by("cuEventDestroy", Box::new(event))
            }
            ReplayedGraph => {
                let mut buffer = used(device)?;
                let mut graph = Graph::capture(device, |inside| {
                    inside.copy(&inside.upload(&[2; LEN])?, &mut buffer)
                })?;
                graph.replay(stream)?;
                freed_by("cuGraphExecDestroy", Box::new(graph))
            }
            LaunchedModule => {
                let kernels = Kernels::load_on(&server.rig, device)?;
                kernels.add_constant(stream, &mut used(device)?, 1)?;
                freed_by("cuModuleUnload", Box::new(kernels))
            }
            WholeArena => {
                let arena = server.arena()?;
                freed_by("cuMemAddressFree", Box::new((used(&arena)?, arena)))
            }
            WholePool => {
                let pool = pool()?;
                freed_by("cuMemPoolDestroy", Box::new((used(&pool)?, pool)))
            }
            WholePinnedCache => {
                let cache = PinnedCache::new(device, MIB);
                freed_by("cuMemHostUnregister", Box::new((used(&cache)?, cache)))
            }
            WholePagePool => {
                let pages = PagePool::builder(device).cap(2 * MIB).build()?;
                pages.prefill(2 * MIB)?;
                freed_by("cuMemRelease", Box::new(pages))
            }
        })
    }
}

#[derive(Debug, Clone, Copy)]
enum Chance {
    DeviceSync,
    StreamSync,
    Trim,
    Close,
}

#[rstest]
fn what_the_drivers_thread_drops_is_freed_at_the_next_chance(
    #[values(
        ArenaBuffer,
        PoolBuffer,
        CachedPinnedBuffer,
        BudgetedBuffer,
        PlainBuffer,
        PinnedBuffer,
        ManagedBuffer,
        RegisteredBuffer,
        GrownBuffer,
        BusyStream,
        RecordedEvent,
        ReplayedGraph,
        LaunchedModule,
        WholeArena,
        WholePool,
        WholePinnedCache,
        WholePagePool
    )]
    thing: Thing,
    #[values(Chance::DeviceSync, Chance::StreamSync, Chance::Trim, Chance::Close)] chance: Chance,
    #[values(DroppedBy::Callback, DroppedBy::Waker)] by: DroppedBy,
) -> Result<()> {
    let server = Server::start()?;
    let has_managed = server.device.supports(DeviceAttribute::ManagedMemory)?;
    require!(has_managed || thing != ManagedBuffer, "the device has no managed memory");
    // A trim would otherwise free what the warm-up left, and make the calls that are looked for.
    server.device.trim()?;
    let [stream, bystander] = server.streams();
    let (owned, is_freed) = thing.make(&server, &stream)?;

    by.drop_on(&stream, owned)?;
    if thing == WholePool && matches!(chance, Chance::StreamSync | Chance::Trim) {
        // A pool outlives its frees. This queues the buffer's, and the callback shows that it has run.
        bystander.synchronize()?;
        DroppedBy::Callback.drop_on(&stream, Box::new(()))?;
    }

    match chance {
        Chance::DeviceSync => server.device.synchronize()?,
        Chance::StreamSync => bystander.synchronize()?,
        Chance::Trim => drop(server.device.trim()?),
        Chance::Close => {
            let rig = server.rig.clone();
            drop((is_freed, stream, bystander, server));
            let count = |call| rig.calls().count_of(call);
            let open = count("cuDevicePrimaryCtxRetain") - count("cuDevicePrimaryCtxRelease");
            assert_eq!(open, 0, "the device is still open");
            return Ok(());
        }
    }
    assert!(is_freed(), "it has not been freed");
    Ok(())
}

/// The driver's pools hold a multiple of this.
const CAP: usize = 32 * MIB;

fn capped(kind: &str, server: &Server) -> Result<Box<dyn MemoryResource>> {
    let device = &server.device;
    Ok(match kind {
        "arena" => Box::new(Arena::builder(device).cap(CAP).build()?),
        "pool" => Box::new(Pool::builder(device).cap(CAP).build()?),
        "pinned cache" => Box::new(PinnedCache::new(device, CAP)),
        _ => Box::new(Budget::new(server.arena()?, CAP)),
    })
}

#[rstest]
fn an_allocation_at_the_cap_gets_what_the_drivers_thread_dropped(
    #[values("arena", "pool", "pinned cache", "budget")] kind: &str,
    #[values(false, true)] on_same_stream: bool,
    #[values(DroppedBy::Callback, DroppedBy::Waker)] by: DroppedBy,
) -> Result<()> {
    let server = Server::start()?;
    let ([stream, other], resource) = (server.streams(), capped(kind, &server)?);
    let mut all = resource.alloc::<u8>(&stream, CAP)?;
    stream.fill(all.slice_mut(..4)?, 1)?;

    by.drop_on(&stream, Box::new(all))?;

    let stream = if on_same_stream { stream } else { other };
    let mut again = resource.alloc::<u8>(&stream, CAP)?;
    stream.fill(again.slice_mut(..4)?, 2)?;
    assert_eq!(stream.download(again.slice(..4)?)?, [2; 4]);
    Ok(())
}

#[test]
fn a_grow_at_the_page_pools_cap_gets_what_a_callback_dropped() -> Result<()> {
    let server = Server::start()?;
    let ([stream], pages) =
        (server.streams(), PagePool::builder(&server.device).cap(2 * MIB).build()?);
    let builder = VirtualBuffer::<u32>::builder(&stream).page_pool(&pages);
    let (mut first, mut second) = (builder.build()?, builder.build()?);
    first.grow(LEN)?;
    stream.fill(&mut first, 1)?;

    DroppedBy::Callback.drop_on(&stream, Box::new(first))?;

    second.grow(LEN)?;
    stream.fill(&mut second, 2)?;
    assert_eq!(sole_value(&stream.download(&second)?), 2);
    Ok(())
}

#[test]
fn a_dropped_streams_last_buffer_strands_no_memory_when_a_callback_drops_it() -> Result<()> {
    let server = Server::start()?;
    let ([request, other], arena) = (server.streams(), server.arena()?);
    drop(arena.alloc::<u8>(&request, CAP)?);
    let last = filled(&arena, &request, LEN, 1)?;
    other.wait(&request)?;
    drop(request);

    DroppedBy::Callback.drop_on(&other, Box::new(last))?;

    server.device.synchronize()?;
    arena.trim()?;
    assert_eq!((arena.stats().live, arena.stats().reserved), (0, 0));
    Ok(())
}

#[rstest]
fn what_a_callback_drops_is_reused_only_after_other_streams_have_read_it(
    #[values("arena", "pool", "pinned cache")] kind: &str,
) -> Result<()> {
    let server = Server::start()?;
    let ([stream, reader], resource) = (server.streams(), capped(kind, &server)?);
    let (mut all, mut seen) = (resource.alloc::<u32>(&stream, CAP / 4)?, reader.zeros(LEN)?);
    stream.fill(all.slice_mut(..LEN)?, 1)?;
    let latch = Latch::hold(&reader);
    reader.copy(all.slice(..LEN)?, &mut seen)?;

    DroppedBy::Callback.drop_on(&stream, Box::new(all))?;

    latch.assert_blocks(|| {
        let mut again = resource.alloc::<u32>(&stream, CAP / 4)?;
        stream.fill(again.slice_mut(..LEN)?, 2)?;
        stream.synchronize()
    })?;
    assert_eq!(sole_value(&reader.download(&seen)?), 1);
    Ok(())
}
