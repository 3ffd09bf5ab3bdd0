//! A graph does not run while its device lacks a grant that it was captured with.

use cuda_core::{
    Access, Arena, Buffer, Device, ErrorKind, Graph, Grid, MemoryResource, PlainDevice, Result,
    SleepContents, Stream,
};
use cuda_test_utils::kernels::Kernels;
use rstest::rstest;

use crate::support::*;

#[track_caller]
fn assert_refused(graph: &mut Graph, stream: &Stream) {
    let error = graph.replay(stream).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
    assert!(error.to_string().contains("taken from device 1; grant it again"), "{error}");
}

type SetAccess = Box<dyn Fn(&Device, Access) -> Result<()>>;

/// One zero on the stream's device, and what grants it.
fn grantable(kind: Kind, stream: &Stream) -> Result<(Buffer<u32>, SetAccess)> {
    let device = stream.device().clone();
    Ok(match kind {
        Kind::Pool => {
            let pool = pool_of(&device)?;
            (stream.upload_in(&pool, &[0])?, Box::new(move |to, it| pool.set_access(to, it)))
        }
        Kind::Plain => {
            let set = move |to: &Device, access| match access {
                Access::None => to.context().disable_peer_access(device.context()),
                _ => to.context().enable_peer_access(device.context()),
            };
            (stream.upload_in(&PlainDevice::new(), &[0])?, Box::new(move |to, it| Ok(set(to, it)?)))
        }
        _ => (stream.zeros(1)?, Box::new(move |to, it| device.arena()?.set_access(to, it))),
    })
}

#[derive(Debug, Clone, Copy)]
enum Made {
    Captured,
    Embedded,
    Updated,
}

#[rstest]
fn a_replay_is_refused_until_the_grant_is_back(
    #[values(Kind::Arena, Kind::Pool, Kind::Plain)] kind: Kind,
    #[values(Made::Captured, Made::Embedded, Made::Updated)] made: Made,
) -> Result<()> {
    let (rig, [here, there, _]) = three_devices(Peers::Possible);
    let (peer, (mut far, set_access)) = (there.device(), grantable(kind, &here)?);
    let (kernels, mut near) = (Kernels::load_on(&rig, peer)?, there.zeros::<u32>(1)?);
    set_access(peer, Access::ReadWrite)?;
    let add = |it: &Stream| kernels.add_constant(it, &mut far, 1);
    let mut graph = match made {
        Made::Captured => Graph::capture(peer, add)?,
        Made::Embedded => {
            let mut child = Graph::capture(peer, add)?;
            Graph::capture(peer, |it| it.embed(&mut child))?
        }
        Made::Updated => {
            let mut graph = Graph::capture(peer, |it| kernels.add_constant(it, &mut near, 1))?;
            graph.update(add).map(|()| graph)?
        }
    };
    graph.replay(&there)?;
    there.synchronize()?;

    set_access(peer, Access::None)?;
    assert_refused(&mut graph, &there);
    set_access(peer, Access::ReadWrite)?;
    graph.replay(&there)?;
    assert_eq!(here.download(&far)?, [2]);
    Ok(())
}

#[test]
fn only_the_graphs_that_need_the_lost_access_are_refused() -> Result<()> {
    let (_rig, [here, there, _]) = three_devices(Peers::Possible);
    let (peer, arena) = (there.device(), Arena::builder(here.device()).build()?);
    let (mut far, mut near) = (arena.alloc::<u32>(&here, 1)?, there.zeros::<u32>(1)?);
    arena.grant_peers()?;
    let mut reader = Graph::capture(peer, |it| it.copy(&far, &mut near))?;
    let mut writer = Graph::capture(peer, |it| it.fill(&mut far, 1))?;
    let mut owner = Graph::capture(here.device(), |it| it.fill(&mut far, 2))?;

    arena.sleep(SleepContents::Save)?;
    arena.set_access(peer, Access::Read)?;
    assert_eq!(writer.replay(&there).unwrap_err().kind(), ErrorKind::Asleep);
    arena.wake()?;
    assert_refused(&mut writer, &there);
    owner.replay(&here)?;
    reader.replay(&there)?;
    assert_eq!(there.download(&near)?, [2]);
    Ok(())
}

#[test]
fn a_changed_launch_needs_the_grants_of_its_new_buffers() -> Result<()> {
    let (rig, [here, there, _]) = three_devices(Peers::Possible);
    let (peer, arena) = (there.device(), here.device().arena()?);
    let (saxpy, grid) = (Kernels::load_on(&rig, peer)?.saxpy, Grid::for_len(1));
    let (far, near) = (here.upload(&[1.0f32])?, there.upload(&[2.0f32])?);
    let mut y = there.zeros::<f32>(1)?;
    arena.set_access(peer, Access::Read)?;
    // SAFETY: here and below, the kernel reads one float, and updates one of `y`.
    let (mut graph, node) = Graph::builder(peer).capture_with(|it| unsafe {
        it.launch_node(&saxpy, grid, (1.0f32, &near, &mut y, 1u32))
    })?;
    // SAFETY: as above.
    unsafe { graph.set_launch(node, &saxpy, grid, (1.0f32, &far, &mut y, 1u32))? };
    arena.set_access(peer, Access::None)?;
    assert_refused(&mut graph, &there);
    // SAFETY: as above.
    unsafe { graph.set_launch(node, &saxpy, grid, (1.0f32, &near, &mut y, 1u32))? };
    graph.replay(&there)?;
    assert_eq!(there.download(&y)?, [2.0]);
    Ok(())
}
