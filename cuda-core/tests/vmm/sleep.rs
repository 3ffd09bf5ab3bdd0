use cuda_core::{Access, ErrorKind, MIB, Result, SleepContents};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Rig, stream};

use crate::support::*;

#[test]
fn saved_contents_come_back_at_the_same_address() -> Result<()> {
    let stream = stream();
    let mut buffer = stamped(&stream, &Bytes::builder(&stream), CHUNK + 100)?;
    let (address, calls) = (buffer.address(), stream.rig().calls());
    calls.clear();
    buffer.sleep(SleepContents::Save)?;
    assert_eq!((calls.count_of("cuMemRelease"), buffer.mapped_bytes()), (2, 0));
    assert!(buffer.is_asleep());
    buffer.wake()?;
    assert_eq!((buffer.address(), buffer.len()), (address, CHUNK + 100));
    assert_stamped(&stream, &buffer, CHUNK + 100);
    Ok(())
}

#[test]
fn sleeping_twice_waking_twice_and_dropping_asleep_are_harmless() -> Result<()> {
    let stream = stream();
    let mut buffer = stamped(&stream, &Bytes::builder(&stream), 64)?;
    buffer.sleep(SleepContents::Save)?;
    buffer.sleep(SleepContents::Discard)?;
    buffer.wake()?;
    buffer.wake()?;
    assert_stamped(&stream, &buffer, 64);
    buffer.sleep(SleepContents::Save)?;
    buffer.close()
}

#[test]
fn every_use_while_asleep_is_an_error() -> Result<()> {
    let stream = stream();
    let other = stream.device().new_stream()?;
    let mut buffer = stamped(&stream, &Bytes::builder(&stream), 64)?;
    buffer.sleep(SleepContents::Discard)?;
    let outcomes = [
        stream.fill(&mut buffer, 1),
        stream.download(&buffer).map(drop),
        other.download(&buffer).map(drop),
        stream.acquire(&buffer).map(drop),
        buffer.grow(1).map(drop),
        buffer.shrink(1),
    ];
    for outcome in outcomes {
        refused(outcome, ErrorKind::Asleep, "wake it first");
    }
    Ok(())
}

#[test]
fn a_wake_with_too_little_memory_leaves_it_asleep_until_there_is_enough() -> Result<()> {
    let rig = Rig::simulated(Machine::builder().memory(4 * LARGE).build());
    let stream = rig.device().new_stream()?;
    let mut buffer = stamped(&stream, &Bytes::builder(&stream), 2 * CHUNK)?;
    buffer.sleep(SleepContents::Save)?;
    let mut rival = Bytes::builder(&stream).build()?;
    rival.grow(rig.device().memory_info()?.free - CHUNK)?;

    refused(buffer.wake(), ErrorKind::OutOfMemory, "virtual buffer");
    assert!(buffer.is_asleep());
    assert_eq!(rig.device().memory_info()?.free, 2 * MIB);
    drop(rival);
    buffer.wake()?;
    assert_stamped(&stream, &buffer, 2 * CHUNK);
    Ok(())
}

#[test]
fn a_read_only_buffer_wakes_still_read_only() -> Result<()> {
    let stream = stream();
    let mut buffer = Bytes::builder(&stream).access(Access::Read).build()?;
    buffer.grow(64)?;
    buffer.sleep(SleepContents::Save).and_then(|()| buffer.wake())?;
    assert_eq!(stream.download(&buffer)?, [0; 64]);
    buffer.sleep(SleepContents::Discard).and_then(|()| buffer.wake())?;
    refused(stream.download(&buffer), ErrorKind::Discarded, "lost");
    assert_eq!(granted(&stream, &buffer, stream.device().location()), Access::Read);
    refused(stream.fill(&mut buffer, 1), ErrorKind::InvalidArgument, "read-only");
    Ok(())
}
