//! cuBLAS and other cudarc calls inside graphs. All but the refusals need a real GPU.

use cuda_core::interop::cudarc::{Blas, SharedStream};
use cuda_core::{Buffer, Error, ErrorKind, GIB, Graph, MIB, MemoryResource, PinnedCache, Result};
use cuda_core::{Stream, View};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Latch, Rig, isolated, require, rig, skip};
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{Gemm, GemmConfig};
use rstest::rstest;

const SIDE: usize = 64;
const LEN: usize = SIDE * SIDE;

macro_rules! blas {
    ($rig:expr) => {
        match Blas::new(&$rig.device()) {
            Err(error) if matches!(error.kind(), ErrorKind::NotSupported | ErrorKind::NotFound) => {
                return skip(error);
            }
            blas => blas.unwrap(),
        }
    };
}

/// A matrix that is all `x` gives one that is all `SIDE * x * x`.
fn square(blas: &mut Blas, stream: &Stream, x: View<'_, f32>, y: &mut Buffer<f32>) -> Result<()> {
    let ([transa, transb], [m, n, k, lda, ldb, ldc]) = ([CUBLAS_OP_N; 2], [SIDE as i32; 6]);
    let config = GemmConfig { transa, transb, m, n, k, alpha: 1.0, lda, ldb, beta: 0.0, ldc };
    blas.on(stream, |blas| {
        let (x, mut y) = (blas.lend(x)?, blas.lend_mut(y)?);
        // SAFETY: both are squares of that side.
        Ok(unsafe { blas.gemm(config, &x, &x, &mut y) }?)
    })
}

#[test]
fn a_simulated_device_and_a_bad_workspace_are_refused() -> Result<()> {
    let rig = Rig::simulated(Machine::new());
    let (device, stream) = (rig.device(), rig.device().new_stream()?);
    assert_eq!(Blas::new(&device).unwrap_err().kind(), ErrorKind::NotSupported);
    let pinned = PinnedCache::new(&device, 2 * MIB).alloc(&stream, MIB)?;
    for workspace in [stream.alloc(0)?, stream.alloc(MIB)?.split_at(8)?.1, pinned] {
        assert_eq!(Blas::with_workspace(workspace).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    Ok(())
}

#[rstest]
fn a_product_is_ordered_on_any_stream_and_survives_its_closures_error(rig: Rig) -> Result<()> {
    let mut blas = blas!(rig);
    let (stream, other) = (rig.device().new_stream()?, rig.device().new_stream()?);
    let (mut x, mut y) = (stream.zeros::<f32>(LEN)?, stream.zeros::<f32>(LEN)?);
    let failed = blas.on(&stream, |_| Err::<(), _>(Error::new(ErrorKind::Other, "mine")));
    assert!(failed.unwrap_err().to_string().contains("mine"));
    // The first call loads cuBLAS's kernels, which may wait for the device.
    square(&mut blas, &other, x.view(), &mut y)?;
    stream.fill(&mut x, 1.0)?;
    stream.download(&y)?;

    let latch = Latch::hold(&stream);
    stream.fill(&mut x, 2.0)?;
    square(&mut blas, &other, x.view(), &mut y)?;
    latch.assert_blocks(|| other.synchronize())?;
    assert_eq!(stream.download(&y)?, [256.0; LEN]);
    Ok(())
}

#[rstest]
fn a_captured_product_runs_at_each_replay_and_outlives_its_handle(rig: Rig) -> Result<()> {
    let mut blas = blas!(rig);
    let (stream, other) = (rig.device().new_stream()?, rig.device().new_stream()?);
    let (mut x, mut y) = (stream.upload(&[1.0f32; LEN])?, stream.zeros::<f32>(LEN)?);
    let mut graph = Graph::capture(stream.device(), |capture| {
        let mut between = capture.alloc(LEN)?;
        square(&mut blas, capture, x.view(), &mut between)?;
        square(&mut blas, capture, between.view(), &mut y)
    })?;
    assert_eq!(stream.download(&y)?, [0.0; LEN], "a capture runs nothing");
    drop(blas);
    for (value, expected) in [(0.125, 64.0), (0.25, 1024.0)] {
        stream.fill(&mut x, value)?;
        graph.replay(&other)?;
        assert_eq!(stream.download(&y)?, [expected; LEN]);
    }
    Ok(())
}

#[test]
fn a_captured_product_takes_none_of_the_drivers_graph_memory() {
    isolated(|| {
        let rig = rig();
        let (mut blas, stream) = (blas!(rig), rig.device().new_stream().unwrap());
        let (x, mut y) = (stream.upload(&[1.0f32; LEN]).unwrap(), stream.alloc(LEN).unwrap());
        square(&mut blas, &stream, x.view(), &mut y).unwrap();
        let before = rig.address_space();
        let graph = Graph::capture(stream.device(), |it| square(&mut blas, it, x.view(), &mut y));
        graph.unwrap().replay(&stream).unwrap();
        assert!(rig.address_space() < before + 8 * GIB, "{before} to {}", rig.address_space());
        assert_eq!(stream.device().graph_memory().unwrap().reserved, 0);
    });
}

#[rstest]
fn a_capture_is_not_edited_while_cublas_records_into_it(rig: Rig) -> Result<()> {
    let (mut blas, stream) = (blas!(rig), rig.device().new_stream()?);
    let mut words = stream.zeros::<u32>(4)?;
    let mut child = Graph::capture(stream.device(), |capture| capture.fill(&mut words, 7))?;
    let mut graph = Graph::capture(stream.device(), |capture| {
        let inside = blas.on(capture, |_| capture.embed(&mut child));
        assert_eq!(inside.unwrap_err().kind(), ErrorKind::Capture);
        capture.embed(&mut child)
    })?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&words)?, [7; 4]);
    Ok(())
}

#[rstest]
fn dropping_a_handle_does_not_ruin_an_open_capture(rig: Rig) -> Result<()> {
    let (blas, stream) = (blas!(rig), rig.device().new_stream()?);
    let mut words = stream.zeros::<u32>(4)?;
    let mut graph = Graph::capture(stream.device(), |capture| {
        drop(blas);
        capture.fill(&mut words, 7)
    })?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&words)?, [7; 4]);
    stream.synchronize()
}

#[rstest]
fn a_call_on_the_captures_stream_is_recorded_and_one_elsewhere_spoils_it(rig: Rig) -> Result<()> {
    require!(rig.machine().is_none(), "cudarc needs a real GPU");
    let (stream, context) = (rig.device().new_stream()?, rig.device().to_cudarc()?);
    let (elsewhere, mut words) = (context.new_stream()?, stream.upload(&[7u32; 4])?);
    let mut record = |is_elsewhere: bool| {
        Graph::capture(stream.device(), |capture| {
            // SAFETY: nothing of cudarc's outlives the closure, and the graph records none of it.
            let shared = unsafe { SharedStream::export(capture, &context)? };
            let caller = if is_elsewhere { &elsewhere } else { shared.cudarc() };
            let mut lent = shared.lend_mut(words.slice_mut(1..3)?)?;
            Ok(caller.memset_zeros(&mut lent)?)
        })
    };
    let error = record(true).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Capture);
    assert!(error.to_string().contains("another stream"), "{error}");
    let mut graph = record(false)?;
    stream.fill(&mut words, 8)?;
    graph.replay(&stream.fork()?)?;
    assert_eq!(stream.download(&words)?, [8, 0, 0, 8]);
    Ok(())
}
