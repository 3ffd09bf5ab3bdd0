//! Contexts, and each thread's stack of them.

use std::collections::BTreeMap;

use super::attributes::{MAX_THREADS_PER_MULTIPROCESSOR, MULTIPROCESSORS};
use super::prelude::*;
use crate::sim::model::capture::GLOBAL;
use crate::sim::model::schedule::Coupling;
use crate::sim::{Leak, LeakKind};

/// Stack size, printf buffer, heap, sync depth, pending launches, L2 fetch and persisting L2.
const DEFAULT_LIMITS: [usize; 7] = [1024, 8_650_752, 8 << 20, 2, 2048, 64, 0];
const STACK: usize = CUlimit::CU_LIMIT_STACK_SIZE.0 as usize;

/// The device memory that stacks of this size take, beyond what a new context has.
fn stack_memory(bytes_each: usize) -> u64 {
    let threads = u64::from(MULTIPROCESSORS * MAX_THREADS_PER_MULTIPROCESSOR);
    bytes_each.saturating_sub(DEFAULT_LIMITS[STACK]) as u64 * threads
}

pub(crate) struct Context {
    pub(crate) device: usize,
    pub(crate) fault: Option<CUresult>,
    pub(super) legacy: LaneId,
    pub(super) per_thread: BTreeMap<u64, LaneId>,
    /// Who may reach its `cuMemAlloc` memory.
    pub(super) grants: Arc<Grants>,
    /// The bytes of all its green contexts, which destroying one does not free.
    pub(super) green_memory: u64,
    flags: u32,
    limits: [usize; 7],
    cache: CUfunc_cache,
}

pub(crate) struct Primary {
    pub(super) handle: usize,
    retains: usize,
    flags: u32,
}

impl Primary {
    pub(crate) fn new(handle: usize) -> Self {
        Self { handle, retains: 0, flags: 0 }
    }
}

pub(crate) struct Thread {
    stack: Vec<usize>,
    /// The green context that was pushed, and the height of the stack then.
    green: Option<(usize, usize)>,
    pub(crate) capture_mode: CUstreamCaptureMode,
}

impl Call<'_> {
    pub(super) fn this_thread(&mut self) -> &mut Thread {
        let thread = self.thread;
        self.threads.entry(thread).or_insert(Thread {
            stack: Vec::new(),
            green: None,
            capture_mode: GLOBAL,
        })
    }

    /// `handle`, or the current context if it is null. It may have been lost to a fault.
    fn context_or_current(&mut self, handle: usize) -> Res<&mut Context> {
        let handle = self.named_or_current(handle)?;
        self.contexts.get_mut(&handle).ok_or(CONTEXT_IS_DESTROYED)
    }

    fn named_or_current(&mut self, handle: usize) -> Res<usize> {
        match handle {
            0 => self.this_thread().stack.last().copied().ok_or(INVALID_CONTEXT),
            _ => Ok(handle),
        }
    }

    /// The current context, which must be alive.
    pub(crate) fn current(&mut self) -> Res<usize> {
        let handle = self.named_or_current(0)?;
        self.context_status(handle)?;
        Ok(handle)
    }

    pub(super) fn current_green(&mut self) -> Option<usize> {
        let thread = self.this_thread();
        thread.green.filter(|it| it.1 == thread.stack.len()).map(|it| it.0)
    }

    pub(super) fn device_of(&self, context: usize) -> Res<usize> {
        Ok(self.contexts.get(&context).ok_or(CONTEXT_IS_DESTROYED)?.device)
    }

    /// Refuses a call that open captures forbid on this thread.
    pub(super) fn outside_capture(&mut self) -> Res {
        let thread = self.thread;
        self.check_capture_modes(thread)
    }

    /// The ends of a context's busy streams. No capture mode allows asking: it would take in the
    /// captured ones.
    pub(super) fn all_work_of(&mut self, context: usize) -> Res<Vec<Point>> {
        self.context_status(context)?;
        let state = &mut **self;
        let lanes = &state.schedule.lanes;
        state.captures.ruin(CAPTURE_UNSUPPORTED, |it| lanes[it.lanes[0]].context == context)?;
        Ok(state.schedule.unseen_in_context(context))
    }

    /// Waits for the work that a wait for the context covers.
    pub(super) fn drain(&mut self, context: usize) -> Res {
        for tail in self.schedule.unseen_in_context(context) {
            self.wait_for(&tail);
        }
        self.settle_pools();
        self.context_status(context)
    }

    fn resize_stacks(&mut self, context: usize, bytes_each: usize) -> Res {
        let Context { device, limits, .. } = *self.context_or_current(context)?;
        let (old, new) = (stack_memory(limits[STACK]), stack_memory(bytes_each));
        self.space.charge(Place::Device(device), new.saturating_sub(old))?;
        self.space.refund(Place::Device(device), old.saturating_sub(new));
        self.context_or_current(context)?.limits[STACK] = bytes_each;
        Ok(())
    }

    /// Raises the stack limit to what the kernels of `work` need, as their launch does.
    pub(super) fn grow_stacks(&mut self, lane: LaneId, work: &Work) -> Res {
        let context = self.schedule.lanes[lane].context;
        match work {
            Work::Kernel(call) if call.stack > self.context_or_current(context)?.limits[STACK] => {
                self.resize_stacks(context, call.stack)
            }
            Work::Child(nodes) => nodes.iter().try_for_each(|it| self.grow_stacks(lane, &it.work)),
            _ => Ok(()),
        }
    }

    fn open_context(&mut self, handle: usize, device: usize, flags: u32) {
        let context = Context {
            device,
            fault: None,
            legacy: self.schedule.add_lane(handle, Coupling::Legacy),
            per_thread: BTreeMap::new(),
            grants: Grants::only(Place::Device(device)),
            green_memory: 0,
            flags,
            limits: DEFAULT_LIMITS,
            cache: CUfunc_cache::CU_FUNC_CACHE_PREFER_NONE,
        };
        self.contexts.insert(handle, context);
    }

    /// Destroys a context and all that belongs to it, which is noted as leaked.
    fn close_context(&mut self, handle: usize) {
        _ = self.drain(handle);
        let state = &mut **self;
        let mut abandon = |kind, object: usize, context: usize| {
            if context == handle {
                state.abandoned.push(Leak::new(kind, object as u64, 0));
            }
            context == handle
        };
        let lanes = &state.schedule.lanes;
        state.streams.retain(|&it, lane| !abandon(LeakKind::Stream, it, lanes[*lane].context));
        state.events.retain(|&it, event| !abandon(LeakKind::Event, it, event.context));
        state.modules.retain(|&it, module| !abandon(LeakKind::Module, it, module.context));
        state.functions.retain(|_, function| state.modules.contains_key(&function.module));
        let regions = state.memory.regions.values().filter(|it| it.context == Some(handle));
        for region in regions.cloned().collect::<Vec<_>>() {
            self.abandoned.extend(region.as_leak());
            self.free_now(&region);
        }
        if let Some(context) = self.contexts.remove(&handle) {
            self.space.refund(Place::Device(context.device), context.green_memory);
            self.space.refund(Place::Device(context.device), stack_memory(context.limits[STACK]));
        }
    }

    fn is_context(&self, handle: usize) -> bool {
        self.contexts.contains_key(&handle) || self.is_primary(handle)
    }

    fn is_primary(&self, handle: usize) -> bool {
        self.primaries.iter().any(|primary| primary.handle == handle)
    }
}

pub(super) fn retain_primary(c: &mut Call<'_>, out: Ptr<CUcontext>, device: i32) -> Res {
    let device = c.device(device)?;
    let Primary { handle, flags, .. } = c.primaries[device];
    out.put_handle(handle)?;
    c.primaries[device].retains += 1;
    if !c.contexts.contains_key(&handle) {
        c.open_context(handle, device, flags);
    }
    Ok(())
}

pub(super) fn release_primary(c: &mut Call<'_>, device: i32) -> Res {
    let device = c.device(device)?;
    let Primary { handle, retains, .. } = c.primaries[device];
    if retains == 1 {
        // Another thread may retain it while this one waits.
        _ = c.drain(handle);
    }
    let primary = &mut c.primaries[device];
    primary.retains = primary.retains.checked_sub(1).ok_or(INVALID_CONTEXT)?;
    if primary.retains == 0 {
        c.close_context(handle);
    }
    Ok(())
}

pub(super) fn reset_primary(c: &mut Call<'_>, device: i32) -> Res {
    let handle = c.primaries[c.device(device)?].handle;
    c.close_context(handle);
    Ok(())
}

pub(super) fn primary_state(
    c: &mut Call<'_>,
    device: i32,
    flags: Ptr<u32>,
    active: Ptr<i32>,
) -> Res {
    let primary = &c.primaries[c.device(device)?];
    flags.put(primary.flags)?;
    active.put(c.contexts.contains_key(&primary.handle).into())
}

fn check_flags(flags: u32) -> Res {
    require(flags <= 0xff && (flags & 7).count_ones() <= 1, INVALID_VALUE)
}

pub(super) fn set_primary_flags(c: &mut Call<'_>, device: i32, flags: u32) -> Res {
    let device = c.device(device)?;
    check_flags(flags)?;
    c.primaries[device].flags = flags;
    let handle = c.primaries[device].handle;
    c.contexts.entry(handle).and_modify(|context| context.flags = flags);
    Ok(())
}

pub(super) fn create(c: &mut Call<'_>, out: Ptr<CUcontext>, flags: u32, device: i32) -> Res {
    let (device, handle) = (c.device(device)?, c.new_handle());
    check_flags(flags)?;
    out.put_handle(handle)?;
    c.open_context(handle, device, flags);
    push(c, handle)
}

pub(super) fn create_v3(
    c: &mut Call<'_>,
    out: Ptr<CUcontext>,
    _affinities: Ptr<CUexecAffinityParam>,
    affinity_count: i32,
    flags: u32,
    device: i32,
) -> Res {
    if affinity_count != 0 {
        return Err(c.unmodelled("execution affinity"));
    }
    create(c, out, flags, device)
}

pub(super) fn create_v4(
    c: &mut Call<'_>,
    out: Ptr<CUcontext>,
    params: Ptr<CUctxCreateParams>,
    flags: u32,
    device: i32,
) -> Res {
    if params.get().is_ok_and(|it| it.numExecAffinityParams != 0 || !it.cigParams.is_null()) {
        return Err(c.unmodelled("execution affinity or CUDA in graphics"));
    }
    create(c, out, flags, device)
}

pub(super) fn destroy(c: &mut Call<'_>, handle: usize) -> Res {
    require(handle != 0, INVALID_VALUE)?;
    require(c.contexts.contains_key(&handle) && !c.is_primary(handle), INVALID_CONTEXT)?;
    c.close_context(handle);
    c.this_thread().stack.pop_if(|top| *top == handle);
    Ok(())
}

pub(super) fn push(c: &mut Call<'_>, handle: usize) -> Res {
    let (pushed, handle) = (handle, c.primary_of_green(handle).unwrap_or(handle));
    require(handle != 0, INVALID_VALUE)?;
    require(c.is_context(handle), INVALID_CONTEXT)?;
    let thread = c.this_thread();
    thread.stack.push(handle);
    let height = thread.stack.len();
    thread.green =
        (pushed != handle).then_some((pushed, height)).or(thread.green.filter(|it| it.1 < height));
    Ok(())
}

pub(super) fn pop(c: &mut Call<'_>, out: Ptr<CUcontext>) -> Res {
    out.offer(c.this_thread().stack.pop().ok_or(INVALID_CONTEXT)? as CUcontext);
    Ok(())
}

pub(super) fn set_current(c: &mut Call<'_>, handle: usize) -> Res {
    require(handle == 0 || c.is_context(handle), INVALID_CONTEXT)?;
    let stack = &mut c.this_thread().stack;
    stack.pop();
    stack.extend((handle != 0).then_some(handle));
    Ok(())
}

pub(super) fn get_current(c: &mut Call<'_>, out: Ptr<CUcontext>) -> Res {
    out.put_handle(c.named_or_current(0).unwrap_or(0))
}

pub(super) fn device(c: &mut Call<'_>, out: Ptr<i32>, handle: usize) -> Res {
    out.put(c.context_or_current(handle)?.device as i32)
}

pub(super) fn id(c: &mut Call<'_>, handle: usize, out: Ptr<u64>) -> Res {
    out.put(c.context_or_current(handle)?.legacy as u64 + 1)
}

pub(super) fn api_version(c: &mut Call<'_>, handle: usize, out: Ptr<u32>) -> Res {
    c.context_or_current(handle)?;
    out.put(3020)
}

pub(super) fn flags(c: &mut Call<'_>, out: Ptr<u32>) -> Res {
    out.put(c.context_or_current(0)?.flags)
}

pub(super) fn set_flags(c: &mut Call<'_>, flags: u32) -> Res {
    check_flags(flags)?;
    c.context_or_current(0)?.flags = flags;
    Ok(())
}

pub(super) fn cache_config(c: &mut Call<'_>, out: Ptr<CUfunc_cache>) -> Res {
    out.put(c.context_or_current(0)?.cache)
}

pub(super) fn set_cache_config(c: &mut Call<'_>, cache: CUfunc_cache) -> Res {
    c.context_or_current(0)?.cache = cache;
    Ok(())
}

pub(super) fn limit(c: &mut Call<'_>, out: Ptr<usize>, limit: CUlimit) -> Res {
    out.put(*c.context_or_current(0)?.limits.get(limit.0 as usize).ok_or(UNSUPPORTED_LIMIT)?)
}

pub(super) fn set_limit(c: &mut Call<'_>, limit: CUlimit, value: usize) -> Res {
    const MAX_STACK: usize = 512 << 10;
    let fits = limit != CUlimit::CU_LIMIT_STACK_SIZE || value <= MAX_STACK;
    c.insist(fits, INVALID_VALUE, "the stack is larger than a thread's local memory")?;
    if limit == CUlimit::CU_LIMIT_STACK_SIZE {
        return c.resize_stacks(0, value);
    }
    *c.context_or_current(0)?.limits.get_mut(limit.0 as usize).ok_or(UNSUPPORTED_LIMIT)? = value;
    Ok(())
}

pub(super) fn synchronize(c: &mut Call<'_>, handle: usize) -> Res {
    let context = c.named_or_current(handle)?;
    let tails = c.all_work_of(context)?;
    c.synchronize_with(&tails);
    c.context_status(context)
}

pub(super) fn memory_info(c: &mut Call<'_>, free: Ptr<usize>, total: Ptr<usize>) -> Res {
    let context = c.current()?;
    let available = c.space.available(Place::Device(c.device_of(context)?));
    free.offer(available.saturating_sub(c.config.integrated.unwrap_or(0)) as usize);
    total.offer(c.config.memory as usize);
    Ok(())
}
