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
