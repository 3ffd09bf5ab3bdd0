//! Changing one copy or fill of a graph.

use cuda_core::{Arena, ErrorKind, Graph, GraphPool, MIB, MemoryResource, Metered, PinnedCache};
use cuda_core::{PlainDevice, Pool, Result, VirtualBuffer};
use cuda_test_utils::{Latch, Rig, require, rig};
use rstest::rstest;

use crate::{LEN, assert_refused, has_cuda};

#[rstest]
fn each_side_of_a_copy_changes_beside_a_pools_temporary(rig: Rig) -> Result<()> {
    let stream = rig.device().new_stream()?;
    let (player, meter) = (stream.fork()?, Metered::new(stream.device().clone()));
    let pool = GraphPool::builder(stream.device()).build()?;
    let (ones, mut twos) = (stream.upload_in(&meter, &[1u32; LEN])?, stream.zeros::<u32>(LEN)?);
    let (mut first, mut second) = (stream.zeros(LEN)?, stream.zeros::<u32>(2 * LEN)?);
    let options = Graph::builder(stream.device()).pool(&pool);
    let (mut graph, (inward, outward)) = options.capture_with(|it| {
        let mut temporary = it.alloc(LEN)?;
        let inward = it.copy_node(&ones, &mut temporary)?;
        it.copy_node(&temporary, &mut first).map(|outward| (inward, outward))
    })?;
    graph.replay(&player)?;
    let latch = Latch::hold(&player);
    graph.replay(&player)?;
    stream.fill(&mut twos, 2)?;
    graph.set_copy_source(inward, &twos)?;
    graph.set_copy_target(outward, second.slice_mut(LEN..)?)?;
    drop((ones, twos));
    graph.replay(&player)?;
    assert_eq!(meter.usage()?.live, 4 * LEN);
    latch.release();
    assert_eq!(stream.download(&first)?, [1; LEN]);
    assert_eq!(stream.download(&second)?, [[0; LEN], [2; LEN]].concat());
    assert_eq!(meter.usage()?.live, 0);
    Ok(())
}

#[rstest]
fn a_copy_takes_any_length_once_its_old_memory_is_gone(
    rig: Rig,
    #[values(false, true)] is_from_host: bool,
) -> Result<()> {
    let stream = rig.device().new_stream()?;
    let upload = |values: &[u8]| match is_from_host {
        true => stream.upload_in(&PinnedCache::new(stream.device(), 16 * MIB), values),
        false => stream.upload_in(&Arena::builder(stream.device()).build()?, values),
    };
    let mut target = stream.zeros::<u8>(4 * MIB)?;
    let (mut graph, node) = {
        let source = upload(&[9; 64])?;
        Graph::builder(stream.device())
            .capture_with(|it| it.copy_node(&source, target.slice_mut(..64)?))?
    };
    for (value, len) in [(1, 3 * MIB + 1), (2, 1), (3, 4099)] {
        graph.set_copy(node, &upload(&vec![value; len])?, target.slice_mut(..len)?)?;
        graph.replay(&stream)?;
        let around_end = stream.download(target.slice(len - 1..=len)?)?;
        assert_eq!(around_end, [value, u8::from(value > 1)]);
        stream.synchronize()?;
    }
    Ok(())
}

#[rstest]
fn a_copy_moves_between_device_resources_unless_just_one_is_plain(rig: Rig) -> Result<()> {
    let stream = rig.device().new_stream()?;
    let pool = Pool::builder(stream.device()).cap(32 * MIB).build()?;
    let sources = [
        stream.upload(&[0u32; LEN])?,
        stream.upload_in(&pool, &[1; LEN])?,
        stream.upload_in(&PlainDevice::new(), &[2; LEN])?,
        stream.upload_in(&PlainDevice::new(), &[3; LEN])?,
    ];
    let is_plain = |index: usize| index >= 2;
    let mut target = stream.zeros(LEN)?;
    for (old, new) in (0..4).flat_map(|old| (0..4).map(move |new| (old, new))) {
        let mut updated =
            Graph::capture(stream.device(), |it| it.copy(&sources[old], &mut target))?;
        let is_allowed = is_plain(old) == is_plain(new);
        assert_eq!(updated.update(|it| it.copy(&sources[new], &mut target)).is_ok(), is_allowed);

        let (mut graph, node) = Graph::builder(stream.device())
            .capture_with(|it| it.copy_node(&sources[old], &mut target))?;
        let outcome = graph.set_copy_source(node, &sources[new]);
        if !is_allowed {
            assert_refused(outcome, ErrorKind::InvalidArgument, "same sort of resource");
        }
        graph.replay(&stream)?;
        assert_eq!(stream.download(&target)?, [if is_allowed { new } else { old } as u32; LEN]);
    }
    Ok(())
}

#[rstest]
fn a_fill_changes_its_value_and_its_target(rig: Rig) -> Result<()> {
    let stream = rig.device().new_stream()?;
    let (mut words, mut others) = (stream.upload(&[5u32; LEN])?, stream.zeros::<u32>(LEN + 1)?);
    let (mut halves, mut bytes) = (stream.zeros::<u16>(3)?, stream.zeros::<u8>(3)?);
    let (mut graph, nodes) = Graph::builder(stream.device()).capture_with(|it| {
        let nodes = [
            it.fill_node(&mut words, 0),
            it.fill_node(&mut halves, 1),
            it.fill_node(&mut bytes, 1),
        ];
        nodes.into_iter().collect::<Result<Vec<_>>>()
    })?;
    graph.replay(&stream)?;
    graph.set_fill_value(nodes[0], 0x0102_0304u32)?;
    graph.set_fill_target(nodes[0], others.slice_mut(1..)?)?;
    graph.set_fill_value(nodes[1], 0x0506u16)?;
    graph.set_fill_value(nodes[2], 7u8)?;
    graph.set_enabled(nodes[2], false)?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&words)?, [0; LEN]);
    assert_eq!(stream.download(&others)?, [vec![0], vec![0x0102_0304; LEN]].concat());
    assert_eq!(
        (stream.download(&halves)?, stream.download(&bytes)?),
        (vec![0x0506; 3], vec![1; 3])
    );
    graph.set_enabled(nodes[2], true)?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&bytes)?, [7; 3]);
    Ok(())
}

#[rstest]
fn a_copy_and_a_fill_change_in_a_body(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let stream = rig.device().new_stream()?;
    let (go, mut first) = (stream.upload(&[1u32])?, stream.zeros::<u32>(LEN)?);
    let (mut second, mut nodes) = (stream.zeros::<u32>(LEN)?, None);
    let mut graph = Graph::capture(stream.device(), |capture| {
        capture.when(&go, |body| {
            let mut temporary = body.alloc(LEN)?;
            nodes =
                Some((body.fill_node(&mut temporary, 1)?, body.copy_node(&temporary, &mut first)?));
            Ok(())
        })
    })?;
    let (fill, copy) = nodes.unwrap();
    graph.replay(&stream)?;
    graph.set_fill_value(fill, 2u32)?;
    graph.set_copy_target(copy, &mut second)?;
    graph.replay(&stream)?;
    assert_eq!([stream.download(&first)?, stream.download(&second)?], [[1; LEN], [2; LEN]]);
    Ok(())
}

#[rstest]
fn a_change_that_would_go_wrong_is_refused_and_changes_nothing(rig: Rig) -> Result<()> {
    let stream = rig.device().new_stream()?;
    let (ones, mut target) = (stream.upload(&[1u32; LEN])?, stream.zeros::<u32>(2 * LEN)?);
    let pinned = stream.zeros_in::<u32>(&PinnedCache::new(stream.device(), 4 * MIB), LEN)?;
    let (mut theirs, mut filled) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
    let refused = |outcome, words| assert_refused::<()>(outcome, ErrorKind::InvalidArgument, words);
    let (mut graph, (copy, fill)) = Graph::builder(stream.device()).capture_with(|it| {
        refused(it.fill_node(&mut it.alloc::<u64>(1)?, 0).map(drop), "1, 2 or 4 bytes");
        refused(it.fill_node(&mut it.alloc::<u8>(0)?, 0).map(drop), "needs an element");
        let mut odd = it.alloc::<u8>(9)?;
        refused(it.fill_node(odd.slice_mut(1..)?.cast()?, [0u8; 4]).map(drop), "aligned");
        it.fork()?.fill(&mut theirs, 4)?;
        let copy = it.copy_node(&ones, target.slice_mut(..LEN)?)?;
        it.fill_node(&mut filled, 3).map(|fill| (copy, fill))
    })?;
    refused(graph.set_copy_source(copy, ones.slice(1..)?), "would have 1020 bytes");
    refused(graph.set_copy_source(copy, target.slice(1..=LEN)?), "overlap");
    refused(graph.set_copy_source(copy, &pinned), "Pinned memory");
    refused(graph.set_copy_source(copy, &theirs), "another branch");
    refused(graph.set_fill_target(fill, &mut target), "of 1024 bytes");
    refused(graph.set_fill_value(fill, 1u16), "have 4 bytes");
    refused(
        Graph::capture(stream.device(), |_| Ok(()))?.set_fill_value(fill, 1u32),
        "another graph's",
    );
    assert_refused(stream.copy_node(&ones, &mut filled), ErrorKind::Capture, "capture");
    graph.replay(&stream)?;
    assert_eq!(stream.download(&target)?, [[1; LEN], [0; LEN]].concat());
    assert_eq!(stream.download(&filled)?, [3; LEN]);
    Ok(())
}

#[rstest]
fn a_replay_is_refused_while_a_changed_fill_has_no_memory(rig: Rig) -> Result<()> {
    let stream = rig.device().new_stream()?;
    let mut pages = VirtualBuffer::<u8>::builder(&stream).reserve_elements(4 * MIB).build()?;
    pages.grow(4 * MIB)?;
    pages.decommit(2 * MIB..)?;
    let (mut graph, node) = Graph::builder(stream.device())
        .capture_with(|it| it.fill_node(pages.slice_mut(..LEN)?, 1))?;
    graph.replay(&stream)?;
    graph.set_fill_target(node, pages.slice_mut(2 * MIB..2 * MIB + LEN)?)?;
    assert_refused(graph.replay(&stream), ErrorKind::InvalidArgument, "not committed");
    pages.commit(2 * MIB..)?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(pages.slice(2 * MIB..2 * MIB + LEN)?)?, [1; LEN]);
    Ok(())
}
