//! Each driver call and each file operation fails in turn, and nothing is lost.

use cuda_core::driver::ErrorCode;
use cuda_core::{Budget, ErrorKind, MemoryResource, Pool, Result, SpillStore, Spillable};
use cuda_test_utils::{block_on, fail_each_call, isolated, rig};
use rstest::rstest;

use crate::faulty_file::{Fault, with_fault};
use crate::support::*;

/// Sends the pieces down through every tier, and brings each back.
fn churn(engine: &Engine, parts: &mut [Spillable<u32>]) -> Result<()> {
    let Engine { budget, stream, .. } = engine;
    drop(budget.alloc::<u8>(stream, PIECE)?);
    drop(block_on(budget.reserve_async(2 * PIECE))?);
    parts[1].prefetch(budget);
    for part in parts.iter() {
        drop(block_on(part.get(budget, stream))?);
    }
    drop(block_on(parts[0].get_mut(budget, stream))?);
    engine.spill_all()
}

#[rstest]
#[case::pinned([2, 4, 0])]
#[case::both([2, 1, 4])]
#[case::disk([2, 0, 4])]
fn a_failed_driver_call_loses_nothing(#[case] pieces: [usize; 3]) {
    let calls = fail_each_call(|sweep| {
        let engine = Engine::on(sweep.rig().clone(), pieces, 0.0).unwrap();
        let mut parts = engine.pieces(2).unwrap();
        let outcome = sweep.attempt(|| churn(&engine, &mut parts));
        assert!(outcome.is_ok() || sweep.failed_call().is_some(), "{outcome:?}");
        // A free that could not be ordered is leaked, and stays counted.
        let roomy = engine.store.budget(engine.budget.inner().clone(), 2 * PIECE);
        for (part, seed) in parts.iter().zip(0..) {
            let back = block_on(part.get(&roomy, &engine.stream)).unwrap();
            assert!(engine.stream.download(&back).unwrap() == words(seed, PIECE / 4));
        }
        // One of the store's threads may report the failure only after the attempt.
        drop((parts, roomy, engine));
        if sweep.failed_call().is_some() && !sweep.rig().take_drop_errors().is_empty() {
            sweep.rig().allow_leaks();
        }
    });
    assert!(calls > 10);
}

#[test]
fn a_store_that_fails_to_start_leaves_nothing() {
    fail_each_call(|sweep| {
        let folder = tempfile::tempdir().unwrap();
        let builder = SpillStore::builder(&sweep.rig().device()).directory(folder.path(), PIECE);
        let built = sweep.attempt(|| builder.build());
        assert!(built.is_ok() || crate::faulty_file::open_file_in(folder.path()).is_none());
    });
}

#[rstest]
fn a_failed_file_operation_names_the_path_and_loses_nothing(
    #[values(0, 1)] pinned: usize,
    #[values(Fault::Errno(libc::ENOSPC), Fault::Errno(libc::EIO), Fault::Nothing)] fault: Fault,
) -> Result<()> {
    let mut errors = 0;
    for index in 0.. {
        let engine = Engine::new(2, pinned, 8)?;
        let mut parts = engine.pieces(4)?;
        let folder = engine.folder.path();
        let (outcome, has_failed) = with_fault(folder, index, fault, || churn(&engine, &mut parts));
        if let Err(error) = outcome {
            assert!(has_failed && error.kind() == ErrorKind::Io, "{error}");
            assert!(error.to_string().contains(folder.to_str().unwrap()), "{error}");
            errors += 1;
        }
        engine.assert_intact(&parts);
        if !has_failed {
            break;
        }
    }
    assert!(errors >= 2, "only {errors} operations failed");
    Ok(())
}

#[test]
fn a_failed_write_is_counted_and_the_data_stays_where_it_was() -> Result<()> {
    let engine = Engine::new(1, 1, 8)?;
    let parts = engine.pieces(2)?;
    let before = tiers(&parts);
    let full = Fault::Errno(libc::ENOSPC);
    let (outcome, _) = with_fault(engine.folder.path(), 0, full, || engine.piece(2, 0));
    assert!(outcome.unwrap_err().to_string().contains("No space left"));
    assert_eq!((tiers(&parts), engine.store.stats().failed_writes), (before, 1));
    engine.assert_intact(&parts);
    Ok(())
}

#[test]
fn a_forked_child_is_refused_and_its_drops_wait_for_no_thread() {
    isolated(|| {
        let engine = Engine::on(rig(), [1, 1, 4], 0.0).unwrap();
        let parts = engine.pieces(3).unwrap();
        // SAFETY: the child only uses this crate, and leaves by `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let outcomes = [engine.read(&parts[0]).map(drop), engine.spill_all()];
            let is_refused =
                outcomes.map(|it| it.is_err_and(|error| error.kind() == ErrorKind::Forked));
            drop((parts, engine.budget, engine.store));
            // SAFETY: ending the process is always allowed.
            unsafe { libc::_exit(i32::from(is_refused != [true; 2])) };
        }
        let mut status = -1;
        // SAFETY: `status` is writable.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(status, 0);
        engine.assert_intact(&parts);
    });
}

#[test]
fn a_waiter_does_not_wait_for_memory_that_had_to_be_leaked() -> Result<()> {
    let rig = rig();
    let stream = rig.device().new_stream()?;
    let budget = Budget::new(Pool::builder(stream.device()).cap(PIECE).build()?, 1000);
    let held = budget.alloc::<u8>(&stream, 600)?;
    let waiter = Task::waiting(budget.reserve_async(600));
    rig.calls().fail_once("cuMemFreeAsync", ErrorCode::UNKNOWN);
    assert!(held.close().is_err());
    assert_eq!(waiter.finish().unwrap_err().kind(), ErrorKind::OutOfMemory);
    drop(budget);
    rig.take_drop_errors();
    rig.allow_leaks();
    Ok(())
}
