//! Under a limit on address space. Each test has a process to itself, where no default pool exists.

use cuda_core::{Device, GIB, KIB, MIB, MemoryResource, OutOfMemoryCause, Pool};
use cuda_driver::{MemoryPool, PoolLimit, PoolProperties};
use cuda_test_utils::sim::FindingKind;
use cuda_test_utils::{Latch, Rig, isolated, require, rig};

use crate::support::*;

/// Leaves `room` beyond what is in use, for the rest of the process.
fn leave_room(rig: &Rig, room: usize) {
    let limit = rig.address_space() + room;
    if let Some(machine) = rig.machine() {
        return machine.set_address_space_budget(limit);
    }
    set_ulimit(limit);
}

fn set_ulimit(limit: usize) {
    let limit = libc::rlimit { rlim_cur: limit as _, rlim_max: limit as _ };
    // SAFETY: the pointer is valid.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
}

fn total(device: &Device) -> usize {
    device.memory_info().unwrap().total
}

#[test]
fn opening_a_device_and_allocating_adds_at_most_a_gibibyte() {
    isolated(|| {
        let rig = rig();
        let _context = rig.driver().device(0).unwrap().primary_context().unwrap();
        let before = rig.address_space();
        let stream = rig.device().new_stream().unwrap();
        let _buffer = stream.alloc::<u8>(KIB).unwrap();
        let added = rig.address_space().saturating_sub(before);
        assert!(added <= GIB, "{added} bytes were added");
    });
}

#[test]
fn measuring_under_a_ulimit_takes_no_addresses_from_other_threads() {
    isolated(|| {
        let rig = rig();
        let device = rig.device();
        let limit = 16 * 1024 * GIB;
        set_ulimit(limit);
        rig.calls().clear();
        let headroom = device.address_space().unwrap().headroom.unwrap();
        assert!((limit / 2..limit).contains(&headroom), "{headroom}");
        assert_eq!(rig.calls().count_of("cuMemAddressReserve"), 0);
    });
}

#[test]
fn a_capped_pool_reserves_in_proportion_to_its_cap() {
    isolated(|| {
        let (rig, device, _stream) = setup();
        require!(is_at_least(&device, 12, 2), "older drivers reserve the same for every pool");
        drop(capped(&device, MIB));
        let before = rig.address_space();
        let _pool = capped(&device, GIB);
        let added = rig.address_space() - before;
        let booked = device.address_space().unwrap().holders[0].bytes;
        assert!(added <= 5 * GIB / 2 && added.abs_diff(booked) <= 128 * MIB, "{added}, {booked}");
    });
}

#[test]
fn the_default_pool_is_found_where_the_bare_lookup_fails() {
    isolated(|| {
        let (rig, device, stream) = setup();
        require!(
            rig.machine().is_some(),
            "a pool's destruction with a free queued can crash the driver"
        );
        let context = device.context();
        leave_room(&rig, 3 * total(&device));
        // uncapped-pool-ok: it is what takes the room
        let properties = PoolProperties::new(device.location(), PoolLimit::Uncapped);
        let doomed = MemoryPool::create(context, &properties).unwrap();
        // SAFETY: `stream` outlives the handle.
        let raw = unsafe { cuda_driver::Stream::borrow_raw(context, stream.as_raw()) };
        let address = raw.allocate_from(&doomed, KIB).unwrap();
        let latch = Latch::hold(&stream);
        // SAFETY: the memory is ours. Destroying the pool next harms only the destruction of a
        // later one, and this process destroys no other.
        unsafe { raw.free(address).unwrap() };
        doomed.close().unwrap();

        // uncapped-pool-ok: the lookup is under test
        let bare = context.default_pool().unwrap_err();
        assert_eq!(bare.kind(), cuda_driver::ErrorKind::OutOfMemory);
        latch.release();
        // uncapped-pool-ok: the lookup is under test
        let pool = Pool::driver_default(&device).unwrap();
        assert_works(&pool, &stream);

        if let Some(machine) = rig.machine() {
            let findings = machine.take_findings();
            assert!(
                findings.iter().all(|it| it.kind == FindingKind::PoolDestroyedWithFreeQueued),
                "{findings:?}"
            );
        }
    });
}

#[test]
fn with_no_room_the_error_names_address_space_and_a_capped_pool_still_works() {
    isolated(|| {
        let (rig, device, stream) = setup();
        leave_room(&rig, total(&device));
        // uncapped-pool-ok: both are meant to fail
        for outcome in [Pool::driver_default(&device), Pool::builder(&device).uncapped().build()] {
            let report = diagnosis(outcome);
            assert_eq!(report.cause, OutOfMemoryCause::AddressSpaceExhausted, "{report}");
            assert!(report.addresses_left.is_some_and(|left| left <= total(&device)), "{report}");
            assert!(report.device.unwrap().free > GIB, "{report}");
            let message = report.to_string();
            assert!(message.starts_with("out of address space"), "{message}");
            assert!(message.contains("give pools a cap") && !message.contains("full"), "{message}");
        }
        require!(is_at_least(&device, 12, 2), "older drivers reserve the same for every pool");
        assert_works(&capped(&device, 64 * MIB), &stream);
    });
}

#[test]
fn the_error_on_an_empty_device_says_who_holds_the_address_space() {
    isolated(|| {
        let (rig, device, _stream) = setup();
        leave_room(&rig, 5 * total(&device));
        // uncapped-pool-ok: they are what takes the room
        let uncapped = || Pool::builder(&device).uncapped().build();
        let hogs = [uncapped().unwrap(), uncapped().unwrap()];
        let report = diagnosis(uncapped());
        let held: usize = report.address_holders.iter().map(|holder| holder.bytes).sum();
        assert!(held >= 4 * total(&device), "{report}");
        assert!(report.to_string().contains("an uncapped pool and 1 more like it"), "{report}");
        drop(hogs);
        assert_eq!(device.address_space().unwrap().holders, []);
        uncapped().unwrap();
    });
}

#[test]
fn probing_finds_the_headroom_and_leaves_nothing_reserved() {
    isolated(|| {
        let (rig, device, _stream) = setup();
        leave_room(&rig, 40 * GIB);
        let before = rig.address_space();
        let headroom = device.address_space().unwrap().headroom.unwrap();
        assert!((38 * GIB..=41 * GIB).contains(&headroom), "the headroom is {headroom}");
        let (after, noise) =
            (rig.address_space(), if rig.machine().is_some() { 0 } else { 128 * MIB });
        assert!(after <= before + noise, "from {before} to {after}");
    });
}

#[test]
fn the_default_pool_stays_on_the_books_once_and_keeps_its_settings() {
    isolated(|| {
        let (_rig, device, stream) = setup();
        for _ in 0..2 {
            // uncapped-pool-ok: its cost is under test
            let pool = Pool::driver_default(&device).unwrap();
            assert_eq!((pool.cap(), pool.release_threshold().unwrap()), (None, 0));
            assert_eq!(pool.alloc::<u8>(&stream, KIB).unwrap().len(), KIB);
        }
        let space = device.address_space().unwrap();
        let holders: Vec<_> = space.holders.iter().map(|it| (it.name, it.bytes)).collect();
        assert_eq!(holders, [("the driver's default pool", space.uncapped_pool_cost)]);
    });
}

#[test]
fn the_holders_of_addresses_are_listed_without_a_probe() -> cuda_core::Result<()> {
    let rig = cuda_test_utils::rig();
    let (device, _buffer) = (rig.device(), rig.device().new_stream()?.alloc::<u8>(1)?);
    rig.calls().clear();
    let holders = device.address_holders()?;
    assert_eq!(rig.calls().count_of("cuMemAddressReserve"), 0);
    assert!(!holders.is_empty() && holders == device.address_space()?.holders);
    Ok(())
}
