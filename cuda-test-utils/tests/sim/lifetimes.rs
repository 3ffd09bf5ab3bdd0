//! Memory and handles that end too early.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::time::Duration;

use cuda_test_utils::sim::FindingKind::*;
use cuda_test_utils::sim::Machine;

use crate::raw::*;
use crate::{found, simulate};

#[test]
fn an_unmap_that_does_not_wait_is_reported_and_one_that_does_is_not() {
    let (machine, g) = simulate();
    for (waits, expected) in [(true, vec![]), (false, vec![UnmapUnderPendingWork])] {
        let address = g.mapped();
        g.add(g.a, address, address, 1);
        if waits {
            g.sync(g.a);
        }
        ok!(g.cuMemUnmap(address, GRANULE));
        assert_eq!(found(&machine), expected);
    }
}

#[test]
fn an_unmap_under_a_held_stream_faults_it() {
    let (machine, g) = simulate();
    let (address, latch) = (g.mapped(), g.hold(g.a));
    g.fill(g.a, address, 1, 4);
    ok!(g.cuMemUnmap(address, GRANULE));
    drop(latch);
    gives!(ILLEGAL_ADDRESS, g.cuStreamSynchronize(g.a));
    assert_eq!(found(&machine), [UnmapUnderPendingWork]);
}

#[test]
fn fresh_memory_at_the_same_address_does_not_hide_an_early_unmap() {
    let (machine, g) = simulate();
    let (address, latch) = (g.mapped(), g.hold(g.a));
    g.fill(g.a, address, 1, 4);
    ok!(g.cuMemUnmap(address, GRANULE));
    g.map(address, GRANULE, g.physical(GRANULE));
    drop(latch);
    assert_eq!(found(&machine), [UnmapUnderPendingWork]);
}

#[test]
fn a_free_that_does_not_wait_for_another_stream_is_reported_whichever_runs_first() {
    for first in [0, 1] {
        let (machine, g) = simulate();
        let address = g.take(g.pool(MIB), KIB, g.a);
        g.sync(g.a);
        g.fill(g.b, address, 1, 4);
        ok!(g.cuMemFreeAsync(address, g.a));
        g.sync([g.a, g.b][first]);
        assert_eq!(found(&machine), [UseAfterFree], "stream {first} first");
    }
}

#[test]
fn a_kernel_given_a_freed_pointer_is_reported() {
    let (machine, g) = simulate();
    let address = g.alloc(4);
    ok!(g.cuMemFree_v2(address));
    g.add(g.a, address, address, 1);
    assert_eq!(found(&machine), [UseAfterFree]);
}

#[test]
fn a_graph_whose_module_was_unloaded_is_reported() {
    let (machine, g) = simulate();
    let word = g.alloc(4);
    let exec = g.instantiate(|| g.add(g.a, word, word, 1));
    ok!(g.cuModuleUnload(g.module));
    ok!(g.cuGraphLaunch(exec, g.a));
    assert_eq!(found(&machine), [UseAfterFree]);
}

#[test]
fn a_full_pool_makes_one_stream_wait_for_the_free_in_another() {
    let (machine, g) = simulate();
    let pool = g.pool(32 * MIB);
    let (first, latch) = (g.take(pool, 32 * MIB, g.a), g.hold(g.a));
    g.fill(g.a, first, 1, 4);
    ok!(g.cuMemFreeAsync(first, g.a));
    g.fill(g.b, g.take(pool, 32 * MIB, g.b), 2, 4);
    gives!(NOT_READY, g.cuStreamQuery(g.b));
    drop(latch);
    assert_eq!((g.word(g.b, first), found(&machine)), (0x0202_0202, vec![]));
}

#[test]
fn a_destroyed_handle_is_reported_until_the_driver_reuses_it() {
    let (machine, g) = simulate();
    let id = |stream| {
        let mut id = 0;
        ok!(g.cuStreamGetId(stream, &mut id));
        id
    };
    let old_id = id(g.b);
    ok!(g.cuStreamDestroy_v2(g.b));
    gives!(INVALID_HANDLE, g.cuStreamQuery(g.b));
    assert_eq!(found(&machine), [InvalidHandle]);
    let new: CUstream = get!(g.cuStreamCreate(1));
    assert!(new == g.b && id(new) != old_id);
}

#[test]
fn a_new_pool_inherits_the_peer_access_left_on_its_handle() {
    let g = Gpu::on(&Machine::builder().devices(2).build());
    let old = g.pool(MIB);
    ok!(g.cuMemPoolSetAccess(old, &read_write(device(1)), 1));
    ok!(g.cuMemPoolDestroy(old));
    let new = g.pool(MIB);
    let mut flags = CUmemAccess_flags(0);
    ok!(g.cuMemPoolGetAccess(&mut flags, new, &mut device(1)));
    assert_eq!((new, flags.0), (old, 3));
}

#[test]
fn a_host_function_may_not_call_the_driver() {
    unsafe extern "system" fn misbehave(gpu: *mut c_void) {
        // SAFETY: the test keeps it until the stream has finished.
        let g = unsafe { &*gpu.cast::<Gpu>() };
        gives!(NOT_PERMITTED, g.cuStreamQuery(g.b));
    }
    let (machine, g) = simulate();
    ok!(g.cuLaunchHostFunc(g.a, Some(misbehave), (&raw const g).cast_mut().cast()));
    g.sync(g.a);
    assert_eq!(found(&machine), [ForbiddenCall]);
}

#[test]
fn waiting_for_a_stream_that_nobody_releases_ends_in_a_finding() {
    let machine = Machine::builder().deadlock_after(Duration::from_millis(20)).build();
    let g = Gpu::on(&machine);
    let _latch = g.hold(g.a);
    gives!(LAUNCH_TIMEOUT, g.cuStreamSynchronize(g.a));
    assert_eq!(found(&machine), [Deadlock]);
}

#[test]
fn a_call_without_a_model_is_refused_and_reported() {
    let (machine, g) = simulate();
    gives!(NOT_SUPPORTED, g.cuTexRefDestroy(null_mut()));
    let [finding] = &machine.findings()[..] else { panic!("{:?}", machine.findings()) };
    assert!(finding.kind == Unmodelled && finding.message.contains("cuTexRefDestroy"), "{finding}");
}

#[rstest::rstest]
#[case::its_stream("cuStreamSynchronize", |g: &Gpu| g.sync(g.a), true)]
#[case::a_follower("cuStreamSynchronize", |g: &Gpu| { g.order(g.a, g.b); g.sync(g.b) }, true)]
#[case::an_event("cuEventSynchronize", |g: &Gpu| ok!(g.cuEventSynchronize(g.record(g.a))), true)]
#[case::the_context("cuCtxSynchronize", |g: &Gpu| ok!(g.cuCtxSynchronize()), true)]
#[case::another_stream("cuStreamSynchronize", |g: &Gpu| g.sync(g.b), false)]
fn a_pool_destroyed_during_a_wait_that_will_visit_it(
    #[case] call: &str,
    #[case] wait: fn(&Gpu),
    #[case] is_visited: bool,
) {
    let (machine, g) = simulate();
    let other = g.pool(MIB);
    let pools = [(); 100].map(|()| g.pool(MIB));
    pools.iter().for_each(|&pool| ok!(g.cuMemFreeAsync(g.take(pool, KIB, g.a), g.a)));
    g.sync(g.a);
    machine.calls().clear();
    std::thread::scope(|scope| {
        let _latches = (g.hold(g.a), g.hold(g.b));
        ok!(g.cuMemFreeAsync(g.take(other, KIB, g.a), g.a));
        scope.spawn(|| {
            g.make_current();
            wait(&g);
        });
        while machine.calls().count_of(call) == 0 {
            std::thread::yield_now();
        }
        // A call is counted just before it begins, so the first pools may go too early to show it.
        let mut findings = pools.iter().take(if is_visited { 100 } else { 3 }).map(|&pool| {
            std::thread::sleep(Duration::from_millis(20));
            ok!(g.cuMemPoolDestroy(pool));
            found(&machine)
        });
        let first = findings.find(|kinds| !kinds.is_empty());
        assert_eq!(first, is_visited.then(|| vec![PoolTeardownRace]));
    });
}

unsafe extern "system" fn do_nothing(_: *mut c_void) {}

#[rstest::rstest]
#[case::a_callback(|g: &Gpu| ok!(g.cuLaunchHostFunc(g.b, Some(do_nothing), null_mut())))]
#[case::a_destroyed_stream(|g: &Gpu| ok!(g.cuStreamDestroy_v2(g.b)))]
fn a_pool_destroyed_before_the_drivers_own_thread_visits_it(#[case] cause: fn(&Gpu)) {
    let (machine, g) = simulate();
    let [early, late, other, unused] = [(); 4].map(|()| g.pool(MIB));
    let use_on_a = |pool| ok!(g.cuMemFreeAsync(g.take(pool, KIB, g.a), g.a));
    [early, late].into_iter().for_each(use_on_a);
    g.sync(g.a);
    let latch = g.hold(g.a);
    use_on_a(other);
    g.order(g.a, g.b);
    cause(&g);
    ok!(g.cuMemPoolDestroy(unused));
    assert_eq!(found(&machine), []);
    ok!(g.cuMemPoolDestroy(early));
    assert_eq!(found(&machine), [PoolTeardownRace]);
    drop(latch);
    ok!(g.cuCtxSynchronize());
    ok!(g.cuMemPoolDestroy(late));
    assert_eq!(found(&machine), []);
}
