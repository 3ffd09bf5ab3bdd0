//! Green contexts, and the splits of multiprocessors that they are made from.

use super::attributes::MULTIPROCESSORS;
use super::prelude::*;
use super::{context, event, stream};

const SM: CUdevResourceType = CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
const ALIGNMENT: u32 = 8;
/// Groups are made of whole clusters, so some multiprocessors are only ever in the rest.
const IN_CLUSTERS: u32 = 120;
const CONTEXT_BYTES: u64 = 4 << 20;

/// A green context, or the description of one.
#[derive(Clone)]
pub(crate) struct Green {
    device: i32,
    pub(crate) multiprocessors: Arc<[u32]>,
}

/// What a resource holds in the bytes that are the driver's own.
#[derive(Clone, Copy)]
struct Group {
    device: i32,
    first: u32,
    count: u32,
    /// The split that made it, or 0.
    split: u32,
}

impl Group {
    fn to_raw(self) -> CUdevResource {
        let mut raw = CUdevResource::default();
        let words = [self.device as u32, self.first, self.count, self.split];
        raw._internal_padding[..16].copy_from_slice(bytemuck::bytes_of(&words));
        raw.__bindgen_anon_1.sm = CUdevSmResource { smCount: self.count, ..Default::default() };
        raw.type_ = if self.count > 0 { SM } else { raw.type_ };
        raw
    }

    fn of(raw: CUdevResource) -> Res<Self> {
        require(raw.type_ == SM, INVALID_RESOURCE_TYPE)?;
        let [device, first, count, split]: [u32; 4] =
            bytemuck::pod_read_unaligned(&raw._internal_padding[..16]);
        Ok(Self { device: device as i32, first, count, split })
    }
}

impl Call<'_> {
    fn green(&mut self, handle: usize) -> Res<Green> {
        let green = self.greens.get(&handle).cloned();
        green.ok_or_else(|| self.stale("green context", handle))
    }

    /// The multiprocessors of a green context, or of the whole device.
    pub(super) fn multiprocessors(&mut self, green: Option<usize>) -> Res<u32> {
        green.map_or(Ok(MULTIPROCESSORS), |it| Ok(self.green(it)?.multiprocessors.len() as u32))
    }

    /// The primary context, if `handle` is a green one's.
    pub(super) fn primary_of_green(&self, handle: usize) -> Option<usize> {
        Some(self.primaries[self.greens.get(&handle)?.device as usize].handle)
    }
}

pub(super) fn device_resource(
    c: &mut Call<'_>,
    device: i32,
    out: Ptr<CUdevResource>,
    kind: CUdevResourceType,
) -> Res {
    c.device(device)?;
    require(kind == SM, INVALID_RESOURCE_TYPE)?;
    out.put(Group { device, first: 0, count: MULTIPROCESSORS, split: 0 }.to_raw())
}

pub(super) fn split(
    c: &mut Call<'_>,
    out: Ptr<CUdevResource>,
    count: Ptr<u32>,
    whole: Ptr<CUdevResource>,
    rest: Ptr<CUdevResource>,
    flags: u32,
    least: u32,
) -> Res {
    let whole = Group::of(whole.get()?)?;
    require(whole.split == 0, INVALID_RESOURCE_CONFIGURATION)?;
    require(least <= whole.count, INVALID_VALUE)?;
    if flags != 0 || whole.count != MULTIPROCESSORS {
        return Err(c.unmodelled("a split with flags, or of a green context"));
    }
    let size = least.max(1).next_multiple_of(ALIGNMENT);
    if out.is_null() {
        return count.put(IN_CLUSTERS / size);
    }
    let (made, split) = (count.get()?.min(IN_CLUSTERS / size), c.new_handle() as u32);
    require(count.get()? > 0, INVALID_VALUE)?;
    require(made > 0, INVALID_RESOURCE_CONFIGURATION)?;
    let group = |first, count| Group { first, count, split, ..whole }.to_raw();
    (0..made).try_for_each(|index| out.at(index as usize).put(group(index * size, size)))?;
    rest.offer(group(made * size, whole.count - made * size));
    count.put(made)
}

pub(super) fn describe(
    c: &mut Call<'_>,
    out: Ptr<CUdevResourceDesc>,
    resources: Ptr<CUdevResource>,
    count: u32,
) -> Res {
    let groups = resources.to_vec(count as usize)?.into_iter().map(Group::of);
    let groups = groups.collect::<Res<Vec<_>>>()?;
    let first = *groups.first().ok_or(INVALID_VALUE)?;
    require(groups.iter().all(|it| it.split == first.split), INVALID_RESOURCE_CONFIGURATION)?;
    let multiprocessors = groups.iter().flat_map(|it| it.first..it.first + it.count).collect();
    let handle = c.new_handle();
    out.put_handle(handle)?;
    c.green_descriptions.insert(handle, Green { device: first.device, multiprocessors });
    Ok(())
}

pub(super) fn create(
    c: &mut Call<'_>,
    out: Ptr<CUgreenCtx>,
    description: usize,
    device: i32,
    flags: u32,
) -> Res {
    let green = c.green_descriptions.get(&description).cloned().ok_or(INVALID_VALUE)?;
    require(flags == 1 && green.device == device, INVALID_VALUE)?;
    let handle = c.new_handle();
    out.check()?;
    c.space.charge(Place::Device(device as usize), CONTEXT_BYTES)?;
    context::retain_primary(c, out.cast(), device)?;
    let primary = c.primaries[device as usize].handle;
    c.contexts.entry(primary).and_modify(|context| context.green_memory += CONTEXT_BYTES);
    c.greens.insert(handle, green);
    out.put_handle(handle)
}

pub(super) fn destroy(c: &mut Call<'_>, handle: usize) -> Res {
    let device = c.green(handle)?.device;
    let is_its = |lane: &LaneId| c.schedule.lanes[*lane].green == Some(handle);
    let is_busy = !c.schedule.unseen_tails(|lane| lane.green == Some(handle)).is_empty();
    if is_busy || c.streams.values().any(is_its) {
        let message = "a green context is destroyed before its streams and their work".into();
        c.report(FindingKind::UseAfterFree, None, message);
    }
    c.greens.remove(&handle);
    context::release_primary(c, device)
}

pub(super) fn resource(
    c: &mut Call<'_>,
    handle: usize,
    out: Ptr<CUdevResource>,
    kind: CUdevResourceType,
) -> Res {
    let Green { device, multiprocessors } = c.green(handle)?;
    require(kind == SM, INVALID_RESOURCE_TYPE)?;
    let (first, count) = (multiprocessors[0], multiprocessors.len() as u32);
    out.put(Group { device, first, count, split: 0 }.to_raw())
}

pub(super) fn create_stream(
    c: &mut Call<'_>,
    out: Ptr<CUstream>,
    handle: usize,
    flags: u32,
    priority: i32,
) -> Res {
    c.green(handle)?;
    require(flags == stream::NON_BLOCKING, INVALID_VALUE)?;
    let primary = c.primary_of_green(handle).ok_or(INVALID_CONTEXT)?;
    c.context_status(primary)?;
    let lane = c.add_stream(primary, out, flags, priority)?;
    c.schedule.lanes[lane].green = Some(handle);
    Ok(())
}

pub(super) fn record_event(c: &mut Call<'_>, handle: usize, event: usize) -> Res {
    c.green(handle)?;
    let primary = c.primary_of_green(handle).ok_or(INVALID_CONTEXT)?;
    event::record_all(c, primary, event, |c| {
        let state = &mut **c;
        let lanes = &state.schedule.lanes;
        state.captures.ruin(CAPTURE_UNSUPPORTED, |it| lanes[it.lanes[0]].green == Some(handle))?;
        Ok(state.schedule.unseen_tails(|lane| lane.green == Some(handle)))
    })
}

/// Making the result current makes the primary context current.
pub(super) fn as_context(c: &mut Call<'_>, out: Ptr<CUcontext>, handle: usize) -> Res {
    c.green(handle)?;
    out.put_handle(handle)
}
