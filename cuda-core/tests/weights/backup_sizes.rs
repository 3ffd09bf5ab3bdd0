//! What a backup costs in host memory and in copies, however the live bytes lie.

use cuda_core::{
    Arena, Buffer, Frozen, GIB, HostBackup, KIB, MIB, MemoryResource, Result, SleepContents,
    Stream, View,
};
use cuda_sys::CUresult;
use cuda_test_utils::{Fixture, isolated, stream};
use rstest::rstest;

use crate::{heap, pattern};

/// Buffers with known contents, of which some are frozen.
#[derive(Default)]
struct Tensors {
    frozen: Vec<(Frozen<u8>, usize)>,
    changing: Vec<(Buffer<u8>, usize)>,
}

#[derive(Debug, Clone, Copy)]
enum Fate {
    Freeze,
    Keep,
    Drop,
}

/// A tensor's contents start at its index in this.
fn all_contents() -> Vec<u8> {
    pattern(7, 2 * MIB)
}

impl Tensors {
    /// Allocates `count` neighbours, whose fates repeat.
    fn new(arena: &Arena, stream: &Stream, count: usize, bytes: usize, fates: &[Fate]) -> Self {
        let (mut tensors, contents) = (Self::default(), all_contents());
        let all = Vec::from_iter((0..count).map(|_| arena.alloc::<u8>(stream, bytes).unwrap()));
        for ((index, mut buffer), fate) in all.into_iter().enumerate().zip(fates.iter().cycle()) {
            if !matches!(fate, Fate::Drop) {
                stream.upload_into(&contents[index..][..bytes], &mut buffer).unwrap();
            }
            match fate {
                Fate::Freeze => tensors.frozen.push((buffer.freeze().unwrap(), index)),
                Fate::Keep => tensors.changing.push((buffer, index)),
                Fate::Drop => {}
            }
        }
        stream.synchronize().unwrap();
        tensors
    }

    fn views(&self) -> impl Iterator<Item = (View<'_, u8>, usize)> {
        let frozen = self.frozen.iter().map(|(it, index)| (it.view(), *index));
        frozen.chain(self.changing.iter().map(|(it, index)| (it.view(), *index)))
    }

    fn assert_intact(&self, stream: &Stream) {
        let contents = all_contents();
        for (view, index) in self.views() {
            assert!(stream.download(view).unwrap() == contents[index..][..view.len()], "{index}");
        }
    }
}

fn copies_during(stream: &Fixture<Stream>, work: impl FnOnce() -> Result<()>) -> usize {
    stream.rig().calls().clear();
    work().unwrap();
    stream.rig().calls().count_of("cuMemcpyAsync")
}

const SCATTERED: &[Fate] = &[Fate::Keep, Fate::Drop, Fate::Drop, Fate::Drop];

#[rstest]
#[case::frozen(20, 768 * 768 * 2, &[Fate::Freeze])]
#[case::scattered(400, 64 * KIB, SCATTERED)]
#[case::finely_scattered(4000, 300, SCATTERED)]
#[case::frozen_and_scattered(1000, 5000, &[Fate::Freeze, Fate::Drop])]
#[case::interleaved(1000, 5000, &[Fate::Freeze, Fate::Keep])]
#[case::few_frozen_among_scattered(200, 5000, &[Fate::Keep, Fate::Freeze, Fate::Keep, Fate::Drop])]
fn a_backup_pins_the_live_bytes_and_no_more(
    stream: Fixture<Stream>,
    #[case] count: usize,
    #[case] bytes: usize,
    #[case] fates: &[Fate],
) -> Result<()> {
    let arena = Arena::builder(stream.device()).build()?;
    let tensors = Tensors::new(&arena, &stream, count, bytes, fates);
    let live = arena.stats().live;
    for cap in [GIB, live] {
        let backup = HostBackup::new(stream.device(), cap);
        for _ in 0..2 {
            let copies = copies_during(&stream, || arena.sleep_to(&backup));
            let usage = backup.usage()?;
            assert!(usage.live == live && usage.cached < 4 * KIB, "{usage:?} for {live}");
            let copies = copies.max(copies_during(&stream, || arena.wake()));
            assert!(copies <= 64 + count * bytes / (128 * KIB), "{copies} copies");
        }
    }
    arena.sleep(SleepContents::Save).and_then(|()| arena.wake())?;
    tensors.assert_intact(&stream);
    Ok(())
}

#[test]
fn a_plain_sleep_takes_the_live_bytes_and_no_more() {
    isolated(|| {
        let stream = stream();
        let arena = Arena::builder(stream.device()).build().unwrap();
        let tensors = Tensors::new(&arena, &stream, 1000, 32 * KIB, SCATTERED);
        let before = heap::live();
        arena.sleep(SleepContents::Save).unwrap();
        assert!(heap::live().saturating_sub(before) <= arena.stats().live / 10 * 11);
        arena.wake().unwrap();
        tensors.assert_intact(&stream);
    });
}

#[rstest]
fn many_frozen_tensors_cost_the_copies_of_one(stream: Fixture<Stream>) -> Result<()> {
    let arena = Arena::builder(stream.device()).build()?;
    let backup = HostBackup::new(stream.device(), GIB);
    let mut tensors = Tensors::new(&arena, &stream, 2000, 6000, &[Fate::Freeze]);
    let cycle = || {
        let down = copies_during(&stream, || arena.sleep_to(&backup));
        [down, copies_during(&stream, || arena.wake())]
    };
    assert_eq!([cycle(), cycle()], [[1, 1], [0, 1]]);

    // Another buffer takes the place of one, and must not wake with its contents.
    let address = tensors.frozen.remove(1000).0.address();
    let mut next = Vec::new();
    while next.last().is_none_or(|last: &Buffer<u8>| last.address() != address) {
        next.push(stream.upload_in(&arena, &all_contents()[..6000])?);
        assert!(next.len() < 1000, "the hole is never reused");
    }
    tensors.changing.extend(next.pop().map(|buffer| (buffer, 0)));
    drop(next);
    assert_eq!([cycle()[0], cycle()[0]], [3, 1]);
    assert!(backup.usage()?.live <= arena.stats().live);
    tensors.assert_intact(&stream);
    Ok(())
}

#[rstest]
fn scattered_buffers_wake_right_after_most_were_dropped_asleep(
    stream: Fixture<Stream>,
    #[values(false, true)] can_stage: bool,
) -> Result<()> {
    let arena = Arena::builder(stream.device()).build()?;
    let (backup, calls) = (HostBackup::new(stream.device(), 16 * MIB), stream.rig().calls());
    backup.prefill(8 * MIB)?;
    if !can_stage {
        calls.fail_always("cuMemHostRegister", CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    }
    let mut tensors = Tensors::new(&arena, &stream, 1200, 10_000, &[Fate::Keep, Fate::Drop]);
    arena.sleep_to(&backup)?;
    assert_eq!(backup.usage().map(|it| it.live + it.cached)?, 8 * MIB);
    tensors.changing.drain(50..500);
    arena.wake()?;
    tensors.assert_intact(&stream);
    Ok(())
}
