//! Budgets by name: in the report, in errors, and to a pressure callback.

use cuda_core::{Budget, Error, ErrorKind, MemoryResource, OnPressure, Result, Stream};
use cuda_test_utils::{Fixture, stream};
use rstest::rstest;

use crate::support::*;

#[rstest]
fn the_report_has_a_line_for_each_labelled_budget(stream: Fixture<Stream>) -> Result<()> {
    let device = stream.device();
    let root = Budget::new(device.clone(), 1000).label("server");
    let _buffer = root.child(500).alloc::<u8>(&stream, 100)?;
    let before = device.memory_report()?.unexplained;
    let query = root.child(300).label("replaced").label("q17");
    let job = query.reserve(200)?;
    let lines = || -> Result<Vec<_>> {
        let nested = device.memory_report()?.holders.into_iter().filter(|it| it.is_nested);
        Ok(nested.map(|it| (it.label.unwrap(), it.usage.live, it.usage.cap)).collect())
    };
    assert_eq!(lines()?, [("server".into(), 300, Some(1000)), ("q17".into(), 200, Some(300))]);
    let report = device.memory_report()?;
    assert!(report.to_string().contains("200 B held by a budget \"q17\""), "{report}");
    assert!(stream.rig().machine().is_none() || report.unexplained == before);
    drop((job, query));
    assert_eq!(lines()?, [("server".into(), 100, Some(1000))]);
    Ok(())
}

#[rstest]
fn an_error_names_the_budget_that_refused(stream: Fixture<Stream>) -> Result<()> {
    let root = Budget::new(stream.device().clone(), 1000).label("server");
    let query = root.child(2000).label("q17");
    let job = query.reserve(200)?;
    for (error, label) in [
        (query.reserve(900).unwrap_err(), "server"),
        (job.alloc::<u8>(&stream, 201).unwrap_err(), "q17"),
        (at_once(job.reserve_async(201)).unwrap_err(), "q17"),
    ] {
        assert_eq!(error.out_of_memory().unwrap().budget.as_deref(), Some(label));
        assert!(error.to_string().contains(&format!("a budget {label:?} could not")), "{error}");
    }
    Ok(())
}

#[rstest]
fn an_error_gives_the_remedy_for_its_mistake(stream: Fixture<Stream>) -> Result<()> {
    let root = Budget::new(stream.device().clone(), 1000);
    let job = root.reserve(200)?;
    let _rows = job.alloc::<u8>(&stream, 150)?;
    for (error, reason, remedy) in [
        (root.reserve(1001).unwrap_err(), "more than its whole cap", "smaller pieces"),
        (root.reserve(900).unwrap_err(), "the budget is spent", "drop some buffers"),
        (at_once(job.alloc_async::<u8>(&stream, 99)).unwrap_err(), "reservation is spent", "grow"),
    ] {
        let message = error.to_string();
        assert!(message.contains(reason) && message.contains(remedy), "{message}");
    }
    Ok(())
}

#[rstest]
fn a_pressure_callback_is_told_the_budget_and_may_fail(stream: Fixture<Stream>) {
    let query = Budget::new(stream.device().clone(), 1000).child(10).label("q17");
    let memory = OnPressure::fallible(query, |pressure| {
        Err(Error::new(ErrorKind::Io, format!("no disk for {:?}", pressure.budget)))
    });
    let error = memory.alloc::<u8>(&stream, 11).unwrap_err();
    assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::Io, "no disk for Some(\"q17\")"));
}
