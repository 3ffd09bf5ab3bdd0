//! Streams, events, host functions, and which calls wait.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use crate::conform;
use crate::raw::*;

#[track_caller]
fn assert_waits(g: &Gpu, action: impl FnOnce()) {
    let latch = g.hold_for(g.a, Duration::from_millis(150));
    action();
    assert!(!latch.is_held(), "the call returned while a stream was held");
}

#[test]
fn plain_frees_and_module_changes_wait_for_unrelated_work() {
    conform(|g| {
        let (memory, pinned) = (g.alloc(64 * MIB), get!(g.cuMemHostAlloc(MIB, 0)));
        assert_waits(g, || ok!(g.cuMemFree_v2(memory)));
        assert_waits(g, || ok!(g.cuMemFreeHost(pinned)));
        let mut host = vec![0u8; MIB];
        ok!(g.cuMemHostRegister_v2(host.as_mut_ptr().cast(), MIB, 0));
        assert_waits(g, || ok!(g.cuMemHostUnregister(host.as_mut_ptr().cast())));
        let text = c".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry k() { ret; }";
        let mut module = null_mut();
        assert_waits(g, || ok!(g.cuModuleLoadData(&mut module, text.as_ptr().cast())));
        assert_waits(g, || ok!(g.cuModuleUnload(module)));
    });
}

#[test]
fn a_download_to_pageable_memory_and_a_large_upload_from_it_wait() {
    conform(|g| {
        let (memory, mut bytes) = (g.alloc(64 * MIB), vec![0u8; 64 * MIB]);
        let pageable = bytes.as_mut_ptr().cast();
        assert_waits(g, || ok!(g.cuMemcpyHtoDAsync_v2(memory, pageable, 64 * MIB, g.a)));
        assert_waits(g, || ok!(g.cuMemcpyDtoHAsync_v2(pageable, memory, KIB, g.a)));
    });
}

#[test]
fn a_small_upload_from_pageable_memory_takes_the_bytes_and_returns() {
    conform(|g| {
        let (memory, mut bytes) = (g.alloc(KIB), [1u8; KIB]);
        let latch = g.hold(g.a);
        ok!(g.cuMemcpyHtoDAsync_v2(memory, bytes.as_ptr().cast(), KIB, g.a));
        assert!(latch.is_held());
        std::hint::black_box(&mut bytes).fill(2);
        drop(latch);
        assert_eq!(g.word(g.a, memory), 0x0101_0101);
    });
}

#[test]
fn a_contexts_event_marks_the_earlier_work_of_every_stream() {
    conform(|g| {
        let event = get!(g.cuEventCreate(NO_TIMING));
        let (first, second) = (g.hold(g.a), g.hold(g.b));
        ok!(g.cuCtxRecordEvent(g.context, event));
        let later = g.hold(g.a);
        drop(first);
        gives!(NOT_READY, g.cuEventQuery(event));
        drop(second);
        ok!(g.cuEventSynchronize(event));
        assert!(later.is_held());
    });
}

#[test]
fn allocation_mapping_and_destruction_do_not_wait() {
    conform(|g| {
        let latch = g.hold(g.a);
        ok!(g.cuMemUnmap(g.mapped(), GRANULE));
        g.alloc(64 * MIB);
        ok!(g.cuMemHostAlloc(&mut null_mut(), MIB, 0));
        let pool = g.pool(GIB);
        ok!(g.cuMemPoolTrimTo(pool, 0));
        ok!(g.cuMemPoolDestroy(pool));
        g.take(g.pool(GIB), MIB, g.a);
        ok!(g.cuStreamDestroy_v2(g.a));
        assert!(latch.is_held());
    });
}

#[test]
fn a_held_stream_keeps_its_events_and_their_waiters_unready() {
    conform(|g| {
        let latch = g.hold(g.a);
        let event = g.record(g.a);
        ok!(g.cuStreamQuery(g.b));
        ok!(g.cuStreamWaitEvent(g.b, event, 0));
        gives!(NOT_READY, g.cuStreamQuery(g.a));
        gives!(NOT_READY, g.cuStreamQuery(g.b));
        gives!(NOT_READY, g.cuEventQuery(event));
        drop(latch);
        g.sync(g.b);
        ok!(g.cuEventQuery(event));
    });
}

#[test]
fn the_legacy_stream_is_ordered_with_blocking_streams() {
    conform(|g| {
        let (blocking, memory) = (get!(g.cuStreamCreate(0)), g.alloc(4));
        g.fill(blocking, memory, 0, 4);
        g.add(CU_STREAM_LEGACY, memory, memory, 1);
        g.add(CU_STREAM_PER_THREAD, memory, memory, 2);
        g.add(null_mut(), memory, memory, 4);
        assert_eq!(g.word(blocking, memory), 7);
    });
}

#[test]
fn a_wait_on_the_legacy_stream_holds_back_the_per_thread_one() {
    conform(|g| {
        let word = g.alloc(4);
        g.fill(g.a, word, 0, 4);
        let _latch = g.hold_for(g.a, std::time::Duration::from_millis(200));
        g.add(g.a, word, word, 5);
        g.order(g.a, CU_STREAM_LEGACY);
        assert_eq!(g.word(CU_STREAM_PER_THREAD, word), 5);
    });
}

#[test]
fn the_legacy_stream_answers_for_another_threads_default_stream() {
    conform(|g| {
        let (word, turn) = (g.alloc(4), std::sync::Barrier::new(2));
        let (latch, held) = (g.hold(g.a), g.record(g.a) as usize);
        let answers = std::thread::scope(|scope| {
            scope.spawn(|| {
                g.make_current();
                ok!(g.cuStreamWaitEvent(CU_STREAM_PER_THREAD, held as CUevent, 0));
                g.add(CU_STREAM_PER_THREAD, word, word, 1);
                turn.wait();
                turn.wait();
            });
            turn.wait();
            let stream = call!(g.cuStreamQuery(CU_STREAM_LEGACY));
            let event = call!(g.cuEventQuery(g.record(CU_STREAM_LEGACY)));
            drop(latch);
            turn.wait();
            [stream, event]
        });
        assert_eq!(answers, ["NOT_READY"; 2]);
    });
}

#[test]
fn the_legacy_stream_waits_for_the_default_stream_of_a_thread_that_has_ended() {
    conform(|g| {
        let word = g.alloc(4);
        g.fill(g.a, word, 0, 4);
        let _latch = g.hold_for(g.a, std::time::Duration::from_millis(200));
        let add = || {
            g.make_current();
            g.order(g.a, CU_STREAM_PER_THREAD);
            g.add(CU_STREAM_PER_THREAD, word, word, 5);
        };
        std::thread::scope(|scope| scope.spawn(add).join().unwrap());
        g.sync(CU_STREAM_LEGACY);
        assert_eq!(g.word(g.b, word), 5);
    });
}

#[test]
fn a_context_keeps_its_stack_size_and_refuses_one_past_local_memory() {
    conform(|g| {
        let stack = CUlimit::CU_LIMIT_STACK_SIZE;
        ok!(g.cuCtxSetLimit(stack, 2 * KIB));
        gives!(INVALID_VALUE, g.cuCtxSetLimit(stack, GIB));
        let bytes: usize = get!(g.cuCtxGetLimit(stack));
        assert_eq!(bytes, 2 * KIB);
    });
}

#[test]
fn a_stream_knows_its_context_flags_and_clamped_priority() {
    conform(|g| {
        let (mut greatest, mut priority, mut flags, mut context) = (0, 0, 0, null_mut());
        ok!(g.cuCtxGetStreamPriorityRange(&mut 0, &mut greatest));
        let stream = get!(g.cuStreamCreateWithPriority(1, -1000));
        ok!(g.cuStreamGetPriority(stream, &mut priority));
        ok!(g.cuStreamGetFlags(stream, &mut flags));
        ok!(g.cuStreamGetCtx(stream, &mut context));
        assert_eq!((priority, flags, context), (greatest, 1, g.context));
    });
}

#[test]
fn only_recorded_timing_events_have_an_elapsed_time() {
    conform(|g| {
        let [start, end]: [CUevent; 2] = [(); 2].map(|()| get!(g.cuEventCreate(0)));
        ok!(g.cuEventQuery(end));
        ok!(g.cuEventRecord(start, g.a));
        gives!(INVALID_HANDLE, g.cuEventElapsedTime(&mut 0.0, start, end));
        let latch = g.hold(g.a);
        ok!(g.cuEventRecord(end, g.a));
        gives!(NOT_READY, g.cuEventElapsedTime(&mut 0.0, start, end));
        drop(latch);
        let untimed = g.record(g.a);
        g.sync(g.a);
        let milliseconds: f32 = get!(g.cuEventElapsedTime(start, end));
        assert!(milliseconds > 0.0, "{milliseconds}");
        gives!(INVALID_HANDLE, g.cuEventElapsedTime(&mut 0.0, start, untimed));
    });
}

#[test]
fn a_host_function_runs_after_earlier_work_though_nobody_synchronises() {
    unsafe extern "system" fn report(data: *mut c_void) {
        // SAFETY: the test leaked this box for this one call.
        let (sender, word) = *unsafe { Box::from_raw(data.cast::<(Sender<u32>, *const u32)>()) };
        // SAFETY: pinned memory that the stream has finished with.
        _ = sender.send(unsafe { *word });
    }
    conform(|g| {
        let word: *mut c_void = get!(g.cuMemHostAlloc(4, 0));
        let (sender, receiver) = mpsc::channel::<u32>();
        g.fill(g.b, word as u64, 5, 4);
        g.order(g.b, g.a);
        let data = Box::into_raw(Box::new((sender, word.cast_const().cast::<u32>())));
        ok!(g.cuLaunchHostFunc(g.a, Some(report), data.cast()));
        assert_eq!(receiver.recv_timeout(Duration::from_secs(20)), Ok(0x0505_0505));
    });
}

#[test]
fn a_store_in_one_stream_ends_a_wait_in_another() {
    conform(|g| {
        let (word, memory) = (g.alloc(4), g.alloc(4));
        g.fill(g.b, word, 0, 4);
        g.sync(g.b);
        g.fill(g.b, memory, 3, 4);
        ok!(g.cuStreamWriteValue32_v2(g.b, word, 8, 0));
        ok!(g.cuStreamWaitValue32_v2(g.a, word, 7, 0));
        assert_eq!(g.word(g.a, memory), 0x0303_0303);
    });
}
