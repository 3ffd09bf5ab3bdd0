//! On the simulator, teardown also reports any missing wait as a race.

use std::thread;

use cuda_core::{Buffer, MIB, MemoryResource, Pool, Result, Stream};
use cuda_test_utils::{DEFAULT_CAP, Latch, Rig, rig};
use rstest::rstest;

fn streams<const N: usize>(rig: &Rig) -> [Stream; N] {
    std::array::from_fn(|_| rig.device().new_stream().unwrap())
}

fn filled(stream: &Stream, value: u32) -> Result<Buffer<u32>> {
    let mut buffer = stream.alloc(1024)?;
    stream.fill(&mut buffer, value)?;
    Ok(buffer)
}

#[rstest]
fn memory_last_used_on_another_stream_is_not_reused_before_that_is_done(
    rig: Rig,
    #[values("arena", "pool")] resource: &str,
    #[values("read", "written")] last_use: &str,
) -> Result<()> {
    let [a, b] = streams(&rig);
    let resource: Box<dyn MemoryResource> = match resource {
        "pool" if rig.device().supports(cuda_core::DeviceAttribute::MemoryPoolsSupported)? => {
            Box::new(Pool::builder(&rig.device()).cap(DEFAULT_CAP).build()?)
        }
        _ => Box::new(rig.device()),
    };
    let mut copy = b.zeros::<u32>(MIB)?;
    let mut buffer = resource.alloc::<u32>(&a, MIB)?;
    a.fill(&mut buffer, 1)?;

    let latch = Latch::hold(&b);
    if last_use == "written" {
        b.fill(&mut buffer, 1)?;
    }
    b.copy(&buffer, &mut copy)?;
    drop(buffer);
    let mut next = resource.alloc::<u32>(&a, MIB)?;
    a.fill(&mut next, 2)?;
    latch.release();

    assert!(b.download(&copy)?.iter().all(|&value| value == 1));
    assert!(a.download(&next)?.iter().all(|&value| value == 2));
    Ok(())
}

#[rstest]
fn both_readers_are_waited_for(
    rig: Rig,
    #[values("write", "drop")] ending: &str,
    #[values(0, 1)] slow_reader: usize,
) -> Result<()> {
    let [home, first, second] = streams(&rig);
    let readers = [first, second];
    let mut source = filled(&home, 1)?;
    let mut copies = [readers[0].zeros::<u32>(1024)?, readers[1].zeros::<u32>(1024)?];

    let latch = Latch::hold(&readers[slow_reader]);
    for (reader, copy) in readers.iter().zip(&mut copies) {
        reader.copy(&source, copy)?;
    }
    if ending == "drop" {
        drop(source);
        source = home.alloc(1024)?;
    }
    home.fill(&mut source, 2)?;
    if ending == "write" {
        assert!(!home.is_idle()?, "the home stream did not wait for reader {slow_reader}");
    } else {
        home.synchronize()?;
    }
    latch.release();

    for copy in &copies {
        assert_eq!(home.download(copy)?, [1; 1024]);
    }
    Ok(())
}

#[rstest]
fn a_read_on_another_stream_waits_for_the_write(rig: Rig) -> Result<()> {
    let [writer, reader] = streams(&rig);
    let (mut buffer, mut copy) = (filled(&writer, 1)?, filled(&reader, 0)?);
    reader.copy(&buffer, &mut copy)?;

    let latch = Latch::hold(&writer);
    writer.fill(&mut buffer, 2)?;
    reader.copy(&buffer, &mut copy)?;
    assert!(!reader.is_idle()?);
    latch.release();

    assert_eq!(reader.download(&copy)?, [2; 1024]);
    Ok(())
}

#[rstest]
fn a_write_moves_the_home_and_a_read_does_not(rig: Rig) -> Result<()> {
    let [a, b] = streams(&rig);
    let mut buffer = filled(&a, 1)?;
    b.download(&buffer)?;
    assert_eq!(buffer.home(), a);
    b.fill(&mut buffer, 2)?;
    assert_eq!(buffer.home(), b);
    assert_eq!(a.download(&buffer)?, [2; 1024]);
    Ok(())
}

#[rstest]
fn only_a_change_of_stream_costs_an_event(rig: Rig) -> Result<()> {
    let [a, b] = streams(&rig);
    let (mut buffer, mut copy) = (filled(&a, 1)?, filled(&b, 0)?);
    let waits = || rig.calls().count_of("cuStreamWaitEvent");

    (0..10).try_for_each(|value| a.fill(&mut buffer, value))?;
    assert_eq!((waits(), rig.calls().count_of("cuEventRecord")), (0, 0));
    (0..10).try_for_each(|_| b.copy(&buffer, &mut copy))?;
    assert_eq!(waits(), 1, "only the first read waits");
    (0..10).try_for_each(|value| b.fill(&mut buffer, value))?;
    assert_eq!(waits(), 1, "the reader is behind every other use already");
    Ok(())
}

#[rstest]
fn a_new_stream_with_a_dropped_streams_raw_handle_is_still_ordered(rig: Rig) -> Result<()> {
    let [first] = streams(&rig);
    let buffer = filled(&first, 7)?;
    drop(first);
    for _ in 0..40 {
        let [reader] = streams(&rig);
        assert_eq!(reader.download(&buffer)?, [7; 1024]);
    }
    Ok(())
}

#[rstest]
fn a_buffer_that_is_only_read_lets_go_of_finished_streams(rig: Rig) -> Result<()> {
    let [home] = streams(&rig);
    let weights = filled(&home, 7)?;
    for _ in 0..200 {
        rig.device().new_stream()?.download(&weights)?;
    }
    assert!(rig.calls().count_of("cuStreamDestroy") >= 150);
    Ok(())
}

#[rstest]
fn threads_share_a_buffer_and_its_next_write_follows_them_all(rig: Rig) -> Result<()> {
    let [home] = streams(&rig);
    let mut shared = filled(&home, 0)?;
    for round in 1..=10 {
        home.fill(&mut shared, round)?;
        let read = || {
            let stream = home.device().new_stream()?;
            let mut copy = stream.alloc(1024)?;
            stream.copy(&shared, &mut copy).map(|()| copy)
        };
        let copies =
            thread::scope(|scope| [(); 4].map(|()| scope.spawn(read)).map(|t| t.join().unwrap()));
        home.fill(&mut shared, 0)?;
        for copy in copies {
            assert_eq!(home.download(&copy?)?, [round; 1024]);
        }
    }
    Ok(())
}

#[rstest]
fn random_work_on_many_streams_agrees_with_a_sequential_model(
    rig: Rig,
    #[values(1, 2, 3)] seed: u64,
) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(seed);
    let streams: [Stream; 4] = streams(&rig);
    let mut model = [0u32; 6];
    let mut buffers: Vec<_> =
        model.iter().map(|_| filled(&streams[0], 0)).collect::<Result<_>>()?;
    for step in 1..600 {
        let stream = &streams[random.usize(..streams.len())];
        let (to, from) = (random.usize(..model.len()), random.usize(..model.len()));
        match (random.u8(..8), buffers.get_disjoint_mut([to, from])) {
            (0, _) => assert_eq!(stream.download(&buffers[to])?, [model[to]; 1024]),
            (1, _) => (buffers[to], model[to]) = (filled(stream, step)?, step),
            (2, _) | (_, Err(_)) => {
                model[to] = stream.fill(&mut buffers[to], step).map(|()| step)?
            }
            (_, Ok([target, source])) => {
                model[to] = stream.copy(&*source, target).map(|()| model[from])?
            }
        }
    }
    for (buffer, value) in buffers.iter().zip(model) {
        assert_eq!(streams[0].download(buffer)?, [value; 1024]);
    }
    Ok(())
}

#[rstest]
fn work_queued_through_an_acquired_address_is_ordered(rig: Rig) -> Result<()> {
    let [home, other] = streams(&rig);
    let mut buffer = filled(&home, 1)?;
    let address = other.acquire_mut(&mut buffer)?;
    // SAFETY: `other` outlives the handle, and the range is the acquired buffer.
    unsafe {
        cuda_core::driver::Stream::borrow_raw(home.device().context(), other.as_raw())
            .fill_u32(address, 9, 1024)?;
    }
    assert_eq!(home.download(&buffer)?, [9; 1024]);
    Ok(())
}
