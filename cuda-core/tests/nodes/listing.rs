//! A graph's nodes, as a list.

use cuda_core::{DeviceAttribute, Graph, Grid, NodeKind, Result};
use cuda_test_utils::{Rig, require, rig};
use rstest::rstest;

use crate::launch_nodes::record_double;
use crate::{LEN, has_cuda, set_up};

#[rstest]
fn the_list_has_each_nodes_kind_edges_kernel_and_name(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let (mut left, mut right) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
    let mut child = Graph::capture(stream.device(), |it| it.zeros::<u8>(1).map(drop))?;
    let (mut graph, launch) = Graph::builder(stream.device()).capture_with(|it| {
        let branch = it.fork()?;
        it.fill(&mut left, 1)?;
        branch.copy(&it.outside_capture(|it| it.zeros(LEN))?, &mut right)?;
        let launch = record_double(it, &kernels, &left, &mut right)?;
        it.embed(&mut child).map(|()| launch)
    })?;
    let mut nodes = graph.nodes()?;
    let kinds = Vec::from_iter(nodes.iter().map(|node| node.kind));
    assert_eq!(kinds, [NodeKind::Fill, NodeKind::Copy, NodeKind::Kernel, NodeKind::Child]);
    nodes[2].after.sort_unstable();
    let edges = Vec::from_iter(nodes.iter().map(|node| &node.after[..]));
    assert_eq!(edges, [&[][..], &[], &[0, 1], &[2]]);
    let names = Vec::from_iter(nodes.iter().map(|node| node.changeable));
    assert_eq!(names, [None, None, Some(launch.into()), None]);
    let has_names = has_cuda(&rig, 3);
    assert_eq!(nodes[2].kernel.as_deref(), has_names.then_some("add_pairs"));

    let arguments = (&mut right, 1u32, LEN);
    // SAFETY: the buffer has `LEN` words.
    unsafe { graph.set_launch(launch, &kernels.add_constant, Grid::for_len(LEN), arguments)? };
    assert_eq!(graph.nodes()?[2].kernel.as_deref(), has_names.then_some("add_constant"));
    assert!(graph.to_dot()?.contains("add_constant"));
    assert_eq!(Graph::capture(stream.device(), |_| Ok(()))?.nodes()?, []);
    Ok(())
}

#[rstest]
fn conditional_nodes_and_programmatic_edges_are_listed(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    require!(rig.device().supports(DeviceAttribute::ClusterLaunch)?, "needs compute capability 9");
    let (stream, kernels) = set_up(&rig)?;
    let go = stream.zeros::<u32>(1)?;
    let mut graph = Graph::capture(stream.device(), |it| {
        for grid in [Grid::new(1, 1), Grid::new(1, 1).programmatic_dependent()] {
            // SAFETY: the kernel touches no memory.
            unsafe { it.launch(&kernels.spin, grid, (0u64,))? };
        }
        it.when(&go, |body| body.zeros::<u8>(1).map(drop))
    })?;
    let nodes = graph.nodes()?;
    let kinds = Vec::from_iter(nodes.iter().map(|node| node.kind));
    assert_eq!(kinds, [NodeKind::Kernel, NodeKind::Kernel, NodeKind::Child, NodeKind::Conditional]);
    assert_eq!([&nodes[1].after, &nodes[3].after], [&[0], &[2]]);
    Ok(())
}
