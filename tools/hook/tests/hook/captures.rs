use std::thread;

use cuda_core::MIB;
use cuda_core::driver::sys::CUresult;
use ferrule_hook::SleepContents;

use crate::program::{PER_THREAD, Raw, cu, live, open};
use crate::support::run;

#[test]
fn a_graph_has_its_own_temporaries_and_replays_after_a_wake() {
    run(&[], || {
        let created = open(0).new_stream().unwrap();
        let stream = Raw::from(&created);
        let (input, output) = (stream.alloc(MIB), stream.alloc(MIB));
        let launch = stream.capture(|| {
            let temporary = stream.alloc(4 * MIB);
            assert_eq!(live(), 2 * MIB);
            stream.copy(input, temporary);
            stream.copy(temporary, output);
            stream.free(temporary);
        });
        stream.fill(input, 5);
        ferrule_hook::sleep(SleepContents::Save).unwrap();
        ferrule_hook::wake().unwrap();
        launch(stream);
        stream.assert_holds(output, 5);
    });
}

#[test]
fn a_capture_survives_another_threads_first_allocation_and_its_shortage() {
    run(&[("FERRULE_CAP", "64MiB")], || {
        let created = open(0).new_stream().unwrap();
        let stream = Raw::from(&created);
        let (output, earlier) = (stream.alloc(MIB), stream.alloc(40 * MIB));
        stream.fill(earlier, 1);
        stream.free(earlier);
        let launch = stream.capture(|| {
            let other = || {
                open(0);
                PER_THREAD.free(PER_THREAD.alloc(50 * MIB));
                PER_THREAD.try_alloc(64 * MIB).unwrap_err();
            };
            thread::spawn(other).join().unwrap();
            stream.fill(output, 9);
        });
        launch(stream);
        stream.assert_holds(output, 9);
    });
}

#[test]
fn older_memory_cannot_be_freed_in_a_capture_as_with_the_driver() {
    run(&[], || {
        let created = open(0).new_stream().unwrap();
        let stream = Raw::from(&created);
        let older = stream.alloc(MIB);
        let launch = stream.capture(|| {
            stream.fill(older, 3);
            assert_eq!(
                cu!(cuMemFreeAsync(older, stream.handle())),
                CUresult::CUDA_ERROR_INVALID_VALUE
            );
        });
        launch(stream);
        stream.assert_holds(older, 3);
        stream.free(older);
        assert_eq!(live(), 0);
    });
}
