//! Green contexts.

use std::ptr::null_mut;

use crate::conform;
use crate::raw::*;

#[test]
fn destroying_a_green_context_frees_none_of_its_memory() {
    conform(|g| {
        let kind = CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
        let (mut whole, mut group) = Default::default();
        ok!(g.cuDeviceGetDevResource(0, &mut whole, kind));
        ok!(g.cuDevSmResourceSplitByCount(&mut group, &mut 1, &whole, null_mut(), 0, 1));
        let description = get!(g.cuDevResourceGenerateDesc(&mut group, 1));
        let free = || -> usize { get!(g.cuMemGetInfo_v2(&mut 0)) };
        let mut losses = [(); 21].map(|()| {
            let (before, green) = (free(), get!(g.cuGreenCtxCreate(description, 0, 1)));
            ok!(g.cuGreenCtxDestroy(green));
            before.saturating_sub(free())
        });
        // The median, since other processes take and free memory meanwhile.
        losses.sort_unstable();
        assert!(losses[losses.len() / 2] >= 2 * MIB, "{losses:?}");
    });
}

#[test]
fn a_graph_on_a_green_stream_is_covered_by_that_contexts_event() {
    conform(|g| {
        let kind = CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
        let (mut whole, mut group) = Default::default();
        ok!(g.cuDeviceGetDevResource(0, &mut whole, kind));
        ok!(g.cuDevSmResourceSplitByCount(&mut group, &mut 1, &whole, null_mut(), 0, 1));
        let green =
            get!(g.cuGreenCtxCreate(get!(g.cuDevResourceGenerateDesc(&mut group, 1)), 0, 1));
        let (stream, event) =
            (get!(g.cuGreenCtxStreamCreate(green, 1, 0)), get!(g.cuEventCreate(NO_TIMING)));
        let mut latch = None;
        let (_, graph) = g.capture_in(RELAXED, || latch = Some(g.hold(g.a)));
        let exec = get!(g.cuGraphInstantiateWithFlags(graph, 0));
        ok!(g.cuGraphLaunch(exec, stream));
        ok!(g.cuGreenCtxRecordEvent(green, event));
        gives!(NOT_READY, g.cuEventQuery(event));
        assert!(latch.as_ref().is_some_and(Latch::is_held));
        drop(latch);
        ok!(g.cuEventSynchronize(event));
        g.sync(stream);
        ok!(g.cuStreamDestroy_v2(stream));
        ok!(g.cuGreenCtxDestroy(green));
    });
}
