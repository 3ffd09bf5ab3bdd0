//! Streams and graphs on a part of the device's multiprocessors.

use std::collections::BTreeSet;
use std::sync::Arc;

use cuda_core::driver::GreenContext;
use cuda_core::{
    Buffer, DeviceAttribute, ErrorKind, Graph, Grid, Kernel, MIB, Result, Stream, StreamPriority,
};
use cuda_test_utils::sim::{DriverVersion, Machine};
use cuda_test_utils::{Latch, Rig, TestDriver, require, rig};
use rstest::rstest;

use crate::{LEN, assert_refused, has_cuda, set_up};

/// Each block marks its multiprocessor, and lingers so that the blocks spread.
const MARK: &str = "
.version 7.0
.target sm_70
.address_size 64
.visible .entry mark(.param .u64 seen)
{
    .reg .u32 %sm;
    .reg .u64 %at;
    mov.u32 %sm, %smid;
    ld.param.u64 %at, [seen];
    mad.wide.u32 %at, %sm, 4, %at;
    st.u32 [%at], 1;
    nanosleep.u32 20000;
    ret;
}";

struct Marks {
    kernel: Kernel,
    seen: Buffer<u32>,
}

fn wide() -> Grid {
    Grid::new(4096, 256)
}

impl Marks {
    fn new(rig: &Rig, stream: &Stream) -> Result<Self> {
        rig.register_kernel("mark", |launch| {
            for sm in launch.multiprocessors() {
                launch.write(launch.address(0) + 4 * u64::from(sm), &[1u32]);
            }
        });
        Ok(Self { kernel: rig.device().load_ptx(MARK)?.kernel("mark")?, seen: stream.zeros(1024)? })
    }

    fn launch(&mut self, stream: &Stream, grid: Grid) -> Result<()> {
        // SAFETY: there is a word for each multiprocessor.
        unsafe { stream.launch(&self.kernel, grid, (&mut self.seen,)) }
    }

    fn take(&mut self, stream: &Stream) -> Result<BTreeSet<usize>> {
        let seen = stream.download(&self.seen)?;
        stream.fill(&mut self.seen, 0)?;
        Ok((0..seen.len()).filter(|&sm| seen[sm] == 1).collect())
    }

    fn of(&mut self, stream: &Stream) -> Result<BTreeSet<usize>> {
        self.launch(stream, wide())?;
        self.take(stream)
    }
}

fn all_sms(rig: &Rig) -> Result<u32> {
    rig.device().attribute(DeviceAttribute::MultiprocessorCount).map(i32::unsigned_abs)
}

#[rstest]
#[case::rounded_up(|_| vec![1, 17, 24])]
#[case::the_rest(|all| vec![16, all - 16])]
#[case::everything(|all| vec![all])]
fn partitions_are_disjoint_and_as_large_as_asked(
    rig: Rig,
    #[case] counts: fn(u32) -> Vec<u32>,
) -> Result<()> {
    require!(has_cuda(&rig, 5) && all_sms(&rig)? >= 80, "needs CUDA 12.5 and 80 multiprocessors");
    let (counts, mut marks, mut taken) =
        (counts(all_sms(&rig)?), Marks::new(&rig, &rig.device().new_stream()?)?, BTreeSet::new());
    for (part, asked) in rig.device().partition(&counts)?.iter().zip(counts) {
        let stream = part.new_stream_with_priority(StreamPriority::HIGHEST)?;
        let used = marks.of(&stream)?;
        assert!((asked..asked + 8).contains(&part.sm_count()), "{part:?} for {asked}");
        assert_eq!(used.len(), part.sm_count() as usize);
        assert_eq!(marks.of(&stream.fork()?)?, used);
        assert!(taken.is_disjoint(&used));
        taken.extend(used);
    }
    Ok(())
}

#[rstest]
fn partitions_stay_disjoint_whatever_was_made_before(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 5) && all_sms(&rig)? >= 80, "needs CUDA 12.5 and 80 multiprocessors");
    let (all, mut marks) = (all_sms(&rig)?, Marks::new(&rig, &rig.device().new_stream()?)?);
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..24 {
        let mut counts = Vec::from_iter((0..random.usize(1..4)).map(|_| 8 * random.u32(1..3)));
        if random.bool() {
            counts.push(all - counts.iter().sum::<u32>());
        }
        let mut taken = BTreeSet::new();
        for (part, &asked) in rig.device().partition(&counts)?.iter().zip(&counts) {
            let used = marks.of(&part.new_stream()?)?;
            assert_eq!((used.len(), part.sm_count()), (asked as usize, asked), "in {counts:?}");
            assert!(taken.is_disjoint(&used), "in {counts:?}");
            taken.extend(used);
        }
    }
    Ok(())
}

#[rstest]
fn a_partition_asked_for_again_takes_no_more_memory(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 5) && all_sms(&rig)? >= 80, "needs CUDA 12.5 and 80 multiprocessors");
    let (device, all) = (rig.device(), all_sms(&rig)?);
    let come_and_go = || -> Result<()> {
        for counts in [&[8, 16][..], &[8], &[16, all - 16]].repeat(20) {
            device.partition(counts)?.iter().try_for_each(|it| it.new_stream()?.synchronize())?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(come_and_go)).into_iter().try_for_each(|it| it.join().unwrap())
    })?;
    assert_eq!(rig.calls().count_of("cuGreenCtxCreate"), 4);
    if let Some(machine) = rig.machine() {
        assert_eq!(machine.usage().device_memory, 4 * 4 * MIB);
    }
    Ok(())
}

#[test]
fn closing_the_device_ends_its_partitions_after_their_work() -> Result<()> {
    let machine = Machine::new();
    let device = TestDriver::simulated(machine.clone())?.open(0)?;
    let stream = device.partition(&[8, 8])?[1].new_stream()?;
    let words = stream.zeros::<u32>(LEN)?;
    drop((stream, device, words));
    assert_eq!(machine.usage().device_memory, 0);
    assert!(machine.leaks().is_empty(), "{:?}", machine.leaks());
    assert!(machine.findings().is_empty(), "{:?}", machine.findings());
    Ok(())
}

#[test]
fn a_partition_on_a_full_device_gets_idle_memory() -> Result<()> {
    let rig = Rig::simulated(Machine::builder().memory(64 * MIB).build());
    let (device, stream) = (rig.device(), rig.device().new_stream()?);
    let all_of_it = stream.alloc::<u8>(64 * MIB)?;
    assert_eq!(device.partition(&[8]).unwrap_err().kind(), ErrorKind::OutOfMemory);
    drop(all_of_it);
    assert_eq!(device.partition(&[8])?[0].sm_count(), 8);
    Ok(())
}

#[rstest]
fn counts_that_do_not_fit_are_refused_with_the_devices_figures(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 5), "needs CUDA 12.5");
    let (device, all) = (rig.device(), all_sms(&rig)?);
    for counts in [vec![all + 1], vec![all, 1], vec![1, all], vec![u32::MAX; 3], vec![1; 200]] {
        assert_refused(
            device.partition(&counts),
            ErrorKind::InvalidArgument,
            &format!("has {all} multi"),
        );
    }
    assert_refused(device.partition(&[]), ErrorKind::InvalidArgument, "at least 1");
    assert_refused(device.partition(&[8, 0]), ErrorKind::InvalidArgument, "at least 1");
    Ok(())
}

#[rstest]
fn buffers_order_partitions_which_outlive_their_work(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 5), "needs CUDA 12.5");
    let (plain, kernels) = set_up(&rig)?;
    let parts = rig.device().partition(&[8, 8])?;
    let (first, second, mut sum) =
        (parts[0].new_stream()?, parts[1].new_stream()?, plain.zeros::<u32>(LEN)?);
    [&first, &second]
        .into_iter()
        .try_for_each(|stream| kernels.add_constant(stream, &mut sum, 0))?;
    let latch = Latch::hold(&plain);
    plain.fill(&mut sum, 0)?;
    let mut ones = first.alloc::<u32>(LEN)?;
    first.copy(&sum, &mut ones)?;
    std::thread::scope(|scope| {
        scope.spawn(|| kernels.add_constant(&first, &mut ones, 1)).join().unwrap()
    })?;
    kernels.add_pairs(&second, &ones, &ones, &mut sum)?;
    let done = second.record_event()?;
    drop((parts, first, second, ones));
    latch.release();
    assert_eq!(plain.download(&sum)?, [2; LEN]);
    plain.fill(&mut sum, 0)?;
    drop(sum);
    rig.device().synchronize()?;
    assert!(done.is_finished()?);
    plain.wait_event(&done)
}

#[rstest]
fn a_graph_keeps_to_the_partition_that_it_was_built_for(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 5), "needs CUDA 12.5");
    let (device, plain) = (rig.device(), rig.device().new_stream()?);
    let (mut marks, part) = (Marks::new(&rig, &plain)?, device.partition(&[16])?.remove(0));
    let own = marks.of(&part.new_stream()?)?;
    let mut whole = Graph::capture(&device, |it| marks.launch(it, wide()))?;
    whole.replay(&part.new_stream()?)?;
    assert_eq!(marks.take(&plain)?.len(), all_sms(&rig)? as usize);

    let mut confined =
        Graph::builder(&device).partition(&part).capture(|it| marks.launch(&it.fork()?, wide()))?;
    let mut parent = Graph::capture(&device, |it| it.embed(&mut confined))?;
    drop((part, whole));
    confined.replay(&plain)?;
    drop(confined);
    parent.replay(&plain)?;
    assert_eq!(marks.take(&plain)?, own);
    Ok(())
}

#[rstest]
fn a_changed_launch_keeps_to_the_partition(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 5), "needs CUDA 12.5");
    let (device, plain) = (rig.device(), rig.device().new_stream()?);
    let (mut marks, part) = (Marks::new(&rig, &plain)?, device.partition(&[16])?.remove(0));
    let (own, builder) = (marks.of(&part.new_stream()?)?, Graph::builder(&device).partition(&part));
    // SAFETY: there is a word for each multiprocessor.
    let mut graph = unsafe {
        let (mut graph, node) = builder.capture_with(|it| {
            it.launch_node(&marks.kernel, Grid::new(1, 1), (&mut marks.seen,))
        })?;
        graph.set_launch(node, &marks.kernel, wide(), (&mut marks.seen,))?;
        graph
    };
    graph.replay(&plain)?;
    assert_eq!(marks.take(&plain)?, own);
    Ok(())
}

#[rstest]
fn a_loop_keeps_to_the_partition(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 5), "needs CUDA 12.5");
    let (device, plain) = (rig.device(), rig.device().new_stream()?);
    let (mut marks, part) = (Marks::new(&rig, &plain)?, device.partition(&[16])?.remove(0));
    let (own, mut go) = (marks.of(&part.new_stream()?)?, plain.upload(&[1u32])?);
    let mut graph = Graph::builder(&device).partition(&part).capture(|capture| {
        capture
            .repeat_while(&mut go, 2, |body, go| body.when(&go, |body| marks.launch(body, wide())))
    })?;
    graph.replay(&plain)?;
    assert_eq!(marks.take(&plain)?, own);
    Ok(())
}

#[rstest]
fn partitions_come_and_go_during_a_capture(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 5), "needs CUDA 12.5");
    let (plain, _) = set_up(&rig)?;
    let mut words = plain.zeros::<u32>(LEN)?;
    let mut graph = Graph::capture(plain.device(), |capture| {
        plain.device().partition(&[8])?[0].new_stream()?.synchronize()?;
        capture.fill(&mut words, 6)
    })?;
    graph.replay(&plain)?;
    assert_eq!(plain.download(&words)?, [6; LEN]);
    Ok(())
}

#[rstest]
fn cooperative_and_cluster_limits_are_the_partitions(rig: Rig) -> Result<()> {
    require!(
        has_cuda(&rig, 5) && rig.device().supports(DeviceAttribute::ClusterLaunch)?,
        "needs CUDA 12.5 and clusters"
    );
    let (part, plain) = (rig.device().partition(&[8])?.remove(0), rig.device().new_stream()?);
    let (stream, mut marks) = (part.new_stream()?, Marks::new(&rig, &plain)?);
    let most = marks.kernel.blocks_per_multiprocessor(1024, 0)? * part.sm_count();
    marks.launch(&stream, Grid::new(most, 1024).cooperative())?;
    marks.launch(&plain, Grid::new(most + 1, 1024).cooperative())?;
    let refused = marks.launch(&stream, Grid::new(most + 1, 1024).cooperative());
    assert_refused(refused, ErrorKind::InvalidArgument, &format!("{most} resident"));
    marks.launch(&stream, Grid::new(16, 1024).cluster(2))?;
    let refused = marks.launch(&stream, Grid::new(16, 1024).shared_memory(200 << 10).cluster(16));
    assert_refused(refused, ErrorKind::InvalidArgument, "blocks per cluster");
    stream.synchronize()
}

#[rstest]
fn another_librarys_green_stream_is_adopted(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 5), "needs CUDA 12.5");
    let (device, mut marks) = (rig.device(), Marks::new(&rig, &rig.device().new_stream()?)?);
    let (groups, _) = device.context().device().multiprocessors()?.split(16, 1)?;
    let green = GreenContext::create(device.context(), &groups)?;
    // SAFETY: a pair drops its stream first, and the adopted stream keeps the pair.
    let (adopted, theirs) = unsafe {
        let theirs = Arc::new((green.create_stream(StreamPriority::DEFAULT)?, green));
        (device.adopt_stream(theirs.0.as_raw(), theirs.clone())?, theirs)
    };
    let own = marks.of(&adopted)?;
    assert_eq!(own.len(), theirs.1.sm_count()? as usize);
    let fork = adopted.fork()?;
    adopted.synchronize()?;
    drop((adopted, theirs));
    assert_eq!(marks.of(&fork)?, own);
    Ok(())
}

#[test]
fn an_old_driver_names_both_versions() {
    let rig = Rig::simulated(Machine::builder().driver_version(DriverVersion::new(12, 4)).build());
    for version in ["12.4", "12.5"] {
        assert_refused(rig.device().partition(&[8]), ErrorKind::DriverTooOld, version);
    }
}
