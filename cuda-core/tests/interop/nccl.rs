//! NCCL's groups. cudarc needs a real GPU; the grants and loans are tested on the simulator in the crate.

use cuda_core::interop::cudarc::{Nccl, SharedStream};
use cuda_core::{Device, Error, ErrorKind, Result, SleepContents};
use cuda_test_utils::{Rig, isolated, require, rig};
use cudarc::nccl::{Id, ReduceOp};
use rstest::rstest;

#[rstest]
fn devices_and_ranks_that_make_no_communicator_are_refused(rig: Rig) {
    let id = Id::uninit([0; 128]);
    for made in [
        Nccl::new(&[]),
        Nccl::new(&[rig.device(), rig.device()]),
        Nccl::join(&rig.device(), id, 2, 2),
    ] {
        assert_eq!(made.unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}

#[test]
fn a_group_is_ordered_with_other_streams_and_a_failed_loan_queues_nothing() {
    require!(rig().machine().is_none(), "cudarc needs a real GPU");
    // SAFETY: the library under NCCL's name is trusted to be NCCL.
    require!(unsafe { cudarc::nccl::sys::is_culib_present() }, "NCCL is not installed");
    isolated(|| {
        // NCCL's first use opens a descriptor for the life of the process. A rig would count it.
        let device = Device::open(0).unwrap();
        drop(Nccl::new(std::slice::from_ref(&device)).unwrap());
        drop(device);
        reduce_in_groups(&rig()).unwrap();
    });
}

fn reduce_in_groups(rig: &Rig) -> Result<()> {
    let count = rig.driver().device_count()?;
    let devices = (0..count).map(|ordinal| rig.open(ordinal)).collect::<Result<Vec<_>>>()?;
    let (nccl, mut streams, mut pairs) = (Nccl::new(&devices)?, Vec::new(), Vec::new());
    for device in &devices {
        let stream = device.new_stream()?;
        pairs.push((stream.upload(&[3u32; 1024])?, stream.zeros::<u32>(1024)?));
        streams.push(stream);
    }
    for fails in [true, false] {
        let outcome = nccl.group(
            &mut pairs,
            |rank, (source, target)| {
                let lent = (rank.lend(&*source)?, rank.lend_mut(target)?);
                if fails { Err(Error::new(ErrorKind::Other, "a mistake")) } else { Ok(lent) }
            },
            |comm, (source, target)| comm.all_reduce(source, target, &ReduceOp::Sum),
        );
        assert_eq!(outcome.is_err(), fails, "{outcome:?}");
        for (stream, (_, target)) in streams.iter().zip(&pairs) {
            assert_eq!(stream.download(target)?, [if fails { 0 } else { 3 * count as u32 }; 1024]);
        }
    }
    Ok(())
}

#[rstest]
fn a_lent_buffer_keeps_its_address_while_a_sleep_waits_for_it(rig: Rig) -> Result<()> {
    require!(rig.machine().is_none(), "cudarc needs a real GPU");
    let device = rig.device();
    let shared = SharedStream::adopt(&device, &device.to_cudarc()?.new_stream()?)?;
    let (arena, buffer) = (device.arena()?, shared.stream().upload(&[7u32; 4])?);
    let copied = std::thread::scope(|scope| {
        let lent = shared.lend(&buffer)?;
        let sleeper = scope.spawn(|| arena.sleep(SleepContents::Save));
        while shared.stream().acquire(&buffer).is_ok() {
            std::thread::yield_now();
        }
        let copied = shared.cudarc().clone_dtoh(&lent);
        drop(lent);
        sleeper.join().unwrap().and_then(|()| Ok(copied?))
    })?;
    assert_eq!(copied, [7; 4]);
    arena.wake()
}
