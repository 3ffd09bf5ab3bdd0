//! Each driver call of each feature fails in turn, and nothing leaks or changes.

use cuda_core::{Graph, Grid, MIB, PinnedCache, Stream, TensorMap};
use cuda_test_utils::Sweep;
use cuda_test_utils::sim::Machine;

use crate::launch_nodes::{record_double, set_double};
use crate::single_changes::{record_offset, set_input};
use crate::{LEN, set_up};

fn sweep(mut test: impl FnMut(&Sweep) -> cuda_core::Result<()>) {
    assert!(Sweep::run_on(Machine::new, |sweep| test(sweep).unwrap()) > 0);
}

#[test]
fn in_making_a_partition_and_using_it() {
    sweep(|sweep| {
        let device = sweep.rig().device();
        let zeros = device.new_stream()?.zeros::<u32>(LEN)?;
        let outcome =
            sweep.attempt(|| device.partition(&[16, 116])?[1].new_stream()?.download(&zeros));
        assert!(outcome.map_or(sweep.failed_call().is_some(), |words| words == [0; LEN]));
        Ok(())
    });
}

#[test]
fn in_capturing_every_kind_of_node() {
    sweep(|sweep| {
        let (stream, kernels) = set_up(sweep.rig())?;
        let (mut go, mut sum, mut twice) =
            (stream.upload(&[1u32])?, stream.zeros::<u32>(LEN)?, stream.zeros(LEN)?);
        let mut staged = stream.zeros_in::<u32>(&PinnedCache::new(stream.device(), 4 * MIB), 1)?;
        let mut child =
            Graph::capture(stream.device(), |it| kernels.add_constant(it, &mut sum, 1))?;
        let captured = sweep.attempt(|| {
            Graph::capture(stream.device(), |capture| {
                // A failure that is passed over must leave the node out, or fail the capture.
                let is_looped = capture.repeat_while(&mut go, 3, |body, go| {
                    let _temporary = body.zeros::<u32>(1)?;
                    body.when(&go, |body| body.embed(&mut child))
                });
                if is_looped.is_err() {
                    kernels.add_constant(capture, &mut sum, 3)?;
                }
                capture.run_on_host(&mut staged, |word| word[0] = 1)?;
                record_double(capture, &kernels, &sum, &mut twice).map(drop)
            })
        });
        match captured {
            Ok(mut graph) => graph.replay(&stream)?,
            Err(_) => stream.fill(&mut twice, 6 + stream.download(&sum)?[0])?,
        }
        assert_eq!(stream.download(&twice)?, [6; LEN]);
        Ok(())
    });
}

#[test]
fn in_changing_a_launch() {
    sweep(|sweep| {
        let (stream, kernels) = set_up(sweep.rig())?;
        let (ones, fours, mut sum) =
            (stream.upload(&[1u32; LEN])?, stream.upload(&[4u32; LEN])?, stream.zeros(LEN)?);
        let (mut graph, node) = Graph::builder(stream.device())
            .capture_with(|it| record_double(it, &kernels, &ones, &mut sum))?;
        let changed = sweep.attempt(|| set_double(&mut graph, node, &kernels, &fours, &mut sum));
        drop((ones, fours));
        let _others = [stream.zeros::<u32>(LEN)?, stream.zeros(LEN)?];
        graph.replay(&stream)?;
        let expected = if changed.is_ok() { 8 } else { 2 };
        assert_eq!(stream.download(&sum)?, [expected; LEN]);
        Ok(())
    });
}

#[test]
fn in_changing_listing_embedding_and_updating_single_nodes() {
    sweep(|sweep| {
        let (stream, kernels) = set_up(sweep.rig())?;
        let (go, mut output) = (stream.upload(&[1u32])?, stream.zeros::<u32>(LEN)?);
        let (mut copied, mut filled) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
        let inputs = [1, 2, 3].map(|value| stream.upload(&[value; LEN]).unwrap());
        let mut record = |it: &Stream, value: u32| {
            let input = &inputs[value as usize - 1];
            let mut launch = None;
            it.when(&go, |body| {
                record_offset(&body.fork()?, &kernels, input, &mut output)
                    .map(|it| launch = Some(it))?;
                body.when(&go, |_| Ok(()))
            })?;
            let copy = it.copy_node(input, &mut copied)?;
            it.fill_node(&mut filled, value).map(|fill| (launch.unwrap(), copy, fill))
        };
        let options = Graph::builder(stream.device());
        let (mut graph, (launch, copy, fill)) = options.clone().capture_with(|it| record(it, 1))?;
        let (mut child, in_child) =
            options.capture_with(|it| it.fill_node(&mut it.alloc(1)?, 0u8))?;
        let expected = sweep.attempt(|| {
            let first = if graph.update(|it| record(it, 2).map(drop)).is_ok() { 2 } else { 1 };
            let changes = [
                set_input(&mut graph, launch, &inputs[2]),
                graph.set_copy_source(copy, &inputs[2]),
                graph.set_fill_value(fill, 3u32),
            ];
            let embedded = child
                .set_fill_value(in_child, 1u8)
                .and_then(|()| Graph::capture(stream.device(), |it| it.embed(&mut child)));
            let is_whole = embedded.is_ok() && graph.nodes().is_ok();
            (changes.map(|change| if change.is_ok() { 3 } else { first }), is_whole)
        });
        assert!(expected == ([3; 3], true) || sweep.failed_call().is_some());
        drop(inputs);
        let _others = [stream.zeros::<u32>(LEN)?, stream.zeros(LEN)?, stream.zeros(LEN)?];
        graph.replay(&stream)?;
        let seen = [&output, &copied, &filled].map(|it| stream.download(it).unwrap()[0] % 100);
        assert_eq!(seen, expected.0);
        Ok(())
    });
}

#[test]
fn in_encoding_a_tensor_map() {
    sweep(|sweep| {
        let (map, words) = (
            TensorMap::tiled(&[LEN], &[64]).build()?,
            sweep.rig().device().new_stream()?.zeros::<u32>(LEN)?,
        );
        let encoded = sweep.attempt(|| map.over(&words));
        assert!(encoded.is_ok() || sweep.failed_call().is_some());
        map.over(&words).map(drop)
    });
}

#[test]
fn in_asking_what_fits_and_what_a_module_holds() {
    sweep(|sweep| {
        let ask = |module: &cuda_core::Module| -> cuda_core::Result<_> {
            let kernel = module.kernel("add_constant")?;
            let clusters = kernel.active_clusters(Grid::new(64, 128).cluster(2))?;
            Ok((clusters, kernel.available_shared_memory(2, 128)?, module.kernel_names()?))
        };
        let load = || sweep.rig().device().load_ptx(cuda_test_utils::kernels::PTX);
        let (expected, module) = (ask(&load()?)?, load()?);
        assert_eq!(sweep.attempt(|| ask(&module)).or_else(|_| ask(&module))?, expected);
        Ok(())
    });
}
