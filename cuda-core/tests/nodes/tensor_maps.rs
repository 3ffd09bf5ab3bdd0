//! Our check of a tensor map, against the driver's, and a map as a kernel's argument.

use cuda_core::driver::{self, TensorLayout, TensorType, TensorWindow};
use cuda_core::{
    ErrorKind, Graph, Grid, Interleave, Kernel, Result, Swizzle, TensorElement, TensorMap,
    TensorMapBuilder, VirtualBuffer,
};
use cuda_test_utils::{Latch, Rig, require, rig};
use fastrand::Rng;
use rstest::rstest;

use crate::assert_refused;

fn has_tma(rig: &Rig) -> bool {
    rig.device().compute_capability().unwrap().major >= 9
}

#[rstest]
#[case(TensorMap::tiled(&[], &[]), "1 to 5 dimensions")]
#[case(TensorMap::tiled(&[4; 6], &[4; 6]), "1 to 5 dimensions")]
#[case(TensorMap::tiled(&[4, 0], &[4, 4]), "extents are from 1 to 2147483648, and number 1 is 0")]
#[case(TensorMap::tiled(&[(1 << 31) + 1], &[4]), "extents")]
#[case(TensorMap::tiled(&[8, 8], &[257, 4]), "sides are from 1 to 256, and number 0 is 257")]
#[case(TensorMap::tiled(&[8, 8], &[4]), "takes 2 of the tile's sides")]
#[case(TensorMap::tiled(&[8, 8], &[4, 3]), "innermost side is a multiple of 16 bytes, not 12")]
#[case(TensorMap::tiled(&[8, 7], &[4, 4]), "number 0 is 28 bytes")]
#[case(TensorMap::tiled(&[8, 8], &[4, 4]).strides(&[1 << 38, 1]), "under 2^40")]
#[case(TensorMap::tiled(&[8, 8], &[4, 4]).strides(&[1, 8]), "the last is 1")]
#[case(TensorMap::tiled(&[8, 8], &[4, 4]).steps(&[9, 1]), "steps are from 1 to 8")]
#[case(TensorMap::tiled(&[8, 8], &[4, 8]).steps(&[1, 2]), "ignores the innermost step")]
#[case(TensorMap::im2col(&[2, 8, 8], &[(0, 0)], 4, 4).steps(&[1, 1, 2]), "ignores the innermost step")]
#[case(TensorMap::tiled(&[8, 64], &[4, 16]).swizzle(Swizzle::Bytes32), "wider than its swizzle of 32")]
#[case(TensorMap::tiled(&[8, 8], &[4, 4]).interleave(Interleave::Bytes16), "at least 3 dimensions")]
#[case(TensorMap::tiled(&[8; 3], &[4; 3]).interleave(Interleave::Bytes32), "needs the swizzle of 32")]
#[case(TensorMap::tiled(&[8, 8], &[4, 4]).fill_with_nan(), "only floats")]
#[case(TensorMap::tiled(&[256, 256], &[256, 256]), "a window has at most")]
#[case(TensorMap::im2col(&[8, 8], &[], 4, 4), "at least 3 dimensions")]
#[case(TensorMap::im2col(&[2, 8, 8, 8], &[(0, 0), (-129, 0)], 4, 4), "from -128 to 127, and number 1")]
#[case(TensorMap::im2col(&[2, 8, 8], &[(4, -4)], 4, 4), "leave no pixel")]
#[case(TensorMap::im2col(&[2, 8, 8], &[(0, 0)], 4, 1025), "1 to 1024 pixels")]
fn a_broken_rule_is_named(#[case] builder: TensorMapBuilder<u32>, #[case] words: &str) {
    assert_refused(builder.build(), ErrorKind::InvalidArgument, words);
}

#[rstest]
fn the_tensor_must_fit_its_view_and_be_aligned(rig: Rig) -> Result<()> {
    require!(has_tma(&rig), "needs compute capability 9.0");
    let mut words = rig.device().new_stream()?.zeros::<u32>(1000)?;
    let map = TensorMap::tiled(&[10, 8], &[3, 4]).strides(&[20, 1]).build()?;
    map.over(words.slice(4..4 + 188)?)?;
    assert_refused(
        map.over(words.slice(..187)?),
        ErrorKind::InvalidArgument,
        "spans 752 bytes, and its view has 748",
    );
    assert_refused(map.over(words.slice(1..)?), ErrorKind::InvalidArgument, "multiple of 16 bytes");
    let ragged = TensorMap::tiled(&[5], &[16]).build()?;
    ragged.over(words.slice(..5)?)?;
    ragged.over_mut(words.slice_mut(..8)?)?;
    assert_refused(
        ragged.over_mut(words.slice_mut(..7)?),
        ErrorKind::InvalidArgument,
        "needs 32 bytes",
    );
    let sliced =
        TensorMap::tiled(&[2, 2, 3], &[1, 1, 4]).interleave(Interleave::Bytes16).build()?;
    assert_refused(sliced.over(words.slice(..47)?), ErrorKind::InvalidArgument, "spans 192 bytes");
    let vast = TensorMap::tiled(&[1 << 31; 5], &[4; 5])
        .strides(&[1 << 37, 1 << 37, 1 << 37, 1 << 37, 1])
        .build()?;
    assert_refused(vast.over(&words), ErrorKind::InvalidArgument, "spans");
    Ok(())
}

/// Mostly one of `usual`, and now and then one of `odd`.
fn pick<T: Copy>(random: &mut Rng, usual: &[T], odd: &[T]) -> T {
    let choices = if random.u8(..40) == 0 { odd } else { usual };
    choices[random.usize(..choices.len())]
}

/// One random description, for our builder and, written separately, for the driver.
fn describe<T: TensorElement>(
    random: &mut Rng,
    element: TensorType,
) -> (TensorMapBuilder<T>, TensorLayout) {
    fn reversed<T: Copy>(list: &[T]) -> Vec<T> {
        list.iter().rev().copied().collect()
    }
    let rank = pick(random, &[1, 2, 3, 3, 4, 5], &[6]);
    let mut each = |usual: &[usize], odd: &[usize]| {
        Vec::from_iter((0..rank).map(|_| pick(random, usual, odd)))
    };
    let shape = each(&[1, 3, 16, 100], &[0, 1 << 31, (1 << 31) + 1]);
    let mut strides = each(&[32, 64, 3200, 1 << 20], &[0, 2, 4, 8, 16, 33, 1 << 37, 1 << 40]);
    let narrow = |list: Vec<usize>| Vec::from_iter(list.into_iter().map(|it| it as u32));
    let (tile, steps) = (
        narrow(each(&[1, 2, 4, 8, 16, 16, 32, 64], &[0, 3, 256, 257])),
        narrow(each(&[1, 1, 2], &[0, 8, 9])),
    );
    strides[rank - 1] = 1;
    let (builder, window) = if rank < 3 || random.bool() {
        (TensorMap::tiled(&shape, &tile), TensorWindow::Tiled(reversed(&tile)))
    } else {
        let mut offset =
            || pick(random, &[-1, 0, 0, 1], &[-32769, -129, -128, -17, -16, 15, 16, 127, 128]);
        let corners = Vec::from_iter((2..rank).map(|_| (offset(), offset())));
        let (channels, pixels) = (tile[0], pick(random, &[1, 16, 128], &[0, 1024, 1025]));
        let (lower, upper) = reversed(&corners).into_iter().unzip();
        (
            TensorMap::im2col(&shape, &corners, channels, pixels),
            TensorWindow::Im2col { lower, upper, channels, pixels },
        )
    };
    let extents = shape.iter().rev().map(|&it| it as u64).collect();
    let in_bytes = strides.iter().rev().skip(1).map(|&it| (it * size_of::<T>()) as u64).collect();
    let mut layout = TensorLayout::new(element, extents, in_bytes, window);
    let (plain, sliced) = (Interleave::None, [Interleave::Bytes16, Interleave::Bytes32]);
    layout.interleave = pick(random, &[plain, plain, plain, plain, sliced[0], sliced[1]], &sliced);
    layout.swizzle = pick(
        random,
        &[Swizzle::None, Swizzle::Bytes32, Swizzle::Bytes64, Swizzle::Bytes128],
        &[Swizzle::None],
    );
    (layout.steps, layout.fills_with_nan) = (reversed(&steps), random.u8(..8) == 0);
    let builder = builder
        .strides(&strides)
        .steps(&steps)
        .interleave(layout.interleave)
        .swizzle(layout.swizzle);
    (if layout.fills_with_nan { builder.fill_with_nan() } else { builder }, layout)
}

#[rstest]
fn our_check_and_the_driver_agree(rig: Rig) -> Result<()> {
    require!(has_tma(&rig), "needs compute capability 9.0");
    fn verdict<T: TensorElement>(
        random: &mut Rng,
        element: TensorType,
    ) -> (Result<()>, TensorLayout) {
        let (builder, layout) = describe::<T>(random, element);
        (builder.build().map(drop), layout)
    }
    let (device, mut random) = (rig.device(), Rng::with_seed(20));
    let (memory, mut accepted, mut differences) =
        (device.new_stream()?.zeros::<u8>(256)?, 0, Vec::new());
    for round in 0..20_000 {
        let (ours, layout) = match round % 4 {
            0 => verdict::<u8>(&mut random, TensorType::U8),
            1 => verdict::<u16>(&mut random, TensorType::U16),
            2 => verdict::<f32>(&mut random, TensorType::F32),
            _ => verdict::<f64>(&mut random, TensorType::F64),
        };
        let theirs = driver::TensorMap::encode(device.context(), &layout, memory.address());
        accepted += usize::from(ours.is_ok());
        // The header states these rules, and driver 580 does not hold to them.
        let is_unenforced = |error: &cuda_core::Error| {
            ["to 2147483648", "needs the swizzle", "ignores the innermost"]
                .iter()
                .any(|it| error.to_string().contains(it))
        };
        if ours.is_ok() != theirs.is_ok() && !ours.as_ref().is_err_and(is_unenforced) {
            differences
                .push(format!("{layout:?}: we say {ours:?}, the driver {:?}", theirs.map(drop)));
        }
    }
    assert!(
        differences.is_empty(),
        "{} differ, such as:\n{}",
        differences.len(),
        differences[..differences.len().min(5)].join("\n")
    );
    assert!((2000..18_000).contains(&accepted), "{accepted}");
    Ok(())
}

/// One thread loads 64 words through a map, and stores them through a second.
const RELAY: &str = "
.version 8.0
.target sm_90
.address_size 64
.visible .entry NAME(.param .align 64 .b8 from[128], .param .align 64 .b8 to[128])
{
    .reg .pred %arrived;
    .reg .u16 %offset;
    .reg .u32 %words, %barrier, %zero, %one;
    .reg .u64 %from, %to;
    .shared .align 128 .b8 words[256];
    .shared .align 8 .b64 barrier;
    mov.u32 %words, words;
    mov.u32 %barrier, barrier;
    mov.u32 %zero, 0;
    mov.u32 %one, 1;
    mov.u16 %offset, 0;
    mov.u64 %from, from;
    mov.u64 %to, to;
    cvta.param.u64 %from, %from;
    cvta.param.u64 %to, %to;
    mbarrier.init.shared.b64 [%barrier], 1;
    fence.proxy.async;
    mbarrier.arrive.expect_tx.shared.b64 _, [%barrier], 256;
    LOAD;
WAIT:
    mbarrier.try_wait.parity.shared.b64 %arrived, [%barrier], 0;
    @!%arrived bra WAIT;
    cp.async.bulk.tensor.1d.global.shared::cta.tile.bulk_group [%to, {%zero}], [%words];
    cp.async.bulk.commit_group;
    cp.async.bulk.wait_group 0;
    ret;
}";

/// `sources` says which word each of the 64 is, for the simulator.
fn relay(rig: &Rig, name: &str, load: &str, sources: fn(u64) -> u64) -> Result<Kernel> {
    rig.register_kernel(name, move |launch| {
        for index in 0..64 {
            let word = launch.read::<u32>(launch.address(0) + 4 * sources(index), 1);
            launch.write(launch.address(1) + 4 * index, &word);
        }
    });
    rig.device().load_ptx(&RELAY.replace("NAME", name).replace("LOAD", load))?.kernel(name)
}

#[rstest]
fn a_map_is_ordered_held_and_follows_a_buffer_that_moves(rig: Rig) -> Result<()> {
    require!(has_tma(&rig), "needs compute capability 9.0");
    let load = "cp.async.bulk.tensor.1d.shared::cluster.global.tile.mbarrier::complete_tx::bytes [%words], [%from, {%zero}], [%barrier]";
    let (kernel, map) =
        (relay(&rig, "relay", load, |index| index)?, TensorMap::tiled(&[64], &[64]).build()?);
    let (writer, runner) = (rig.device().new_stream()?, rig.device().new_stream()?);
    let (mut from, mut to) =
        (VirtualBuffer::<u32>::builder(&writer).build()?, writer.zeros::<u32>(64)?);
    let mut run = |stream: &cuda_core::Stream, from: &VirtualBuffer<u32>| {
        // SAFETY: the kernel moves one tile of each map.
        unsafe {
            stream.launch(&kernel, Grid::new(1, 1), (map.over(from)?, map.over_mut(&mut to)?))?
        };
        if stream == &runner { writer.download(&to) } else { Ok(Vec::new()) }
    };
    from.grow(64)?;
    assert_eq!(run(&runner, &from)?, [0; 64]);
    from.grow(16 << 20)?;
    let latch = Latch::hold(&writer);
    writer.fill(from.slice_mut(..64)?, 7)?;
    assert_eq!(latch.assert_blocks(|| run(&runner, &from))?, [7; 64]);

    writer.fill(from.slice_mut(..64)?, 8)?;
    let mut graph = Graph::capture(&rig.device(), |capture| run(capture, &from).map(drop))?;
    drop(from);
    graph.replay(&runner)?;
    assert_eq!(writer.download(&to)?, [8; 64]);
    Ok(())
}

#[rstest]
fn im2col_walks_the_pixels_between_its_corners(rig: Rig) -> Result<()> {
    require!(has_tma(&rig), "needs compute capability 9.0");
    // Of an image of 8 rows of 6 pixels with 4 channels, the box leaves out the first and last column.
    let sources = |index: u64| (index / 16 * 6 + index / 4 % 4 + 1) * 4 + index % 4;
    let load = "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%words], [%from, {%zero, %one, %zero, %zero}], [%barrier], {%offset, %offset}";
    let (kernel, stream) = (relay(&rig, "gather", load, sources)?, rig.device().new_stream()?);
    let image = TensorMap::im2col(&[1, 8, 6, 4], &[(0, 0), (1, -1)], 4, 16).build()?;
    let (from, mut to) = (stream.upload(&Vec::from_iter(0..192u32))?, stream.zeros::<u32>(64)?);
    let arguments =
        (image.over(&from)?, TensorMap::tiled(&[64], &[64]).build()?.over_mut(&mut to)?);
    // SAFETY: the kernel moves one window of each map.
    unsafe { stream.launch(&kernel, Grid::new(1, 1), arguments)? };
    assert_eq!(stream.download(&to)?, Vec::from_iter((0..64).map(|index| sources(index) as u32)));
    Ok(())
}
