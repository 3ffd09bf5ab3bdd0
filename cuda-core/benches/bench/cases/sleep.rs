//! Putting an arena of large tensors to sleep, and waking it. Each figure includes the mapping.

use std::cell::RefCell;

use cuda_core::{Arena, GIB, HostBackup, MIB, MemoryResource, SleepContents, View};
use cuda_test_utils::kernels::Kernels;

use super::python_peer;
use crate::measure::time;
use crate::{Bench, Result};

const ROUNDS: usize = 3;

pub(super) fn run(bench: &Bench) -> Result<()> {
    let (size, bytes, each) =
        bench.scaled(("8GiB", 8 * GIB, 256 * MIB), ("8MiB", 8 * MIB, 2 * MIB));
    if !["sleep", "wake", "sleep_kept_first", "sleep_kept", "wake_kept", "sleep_frozen"]
        .iter()
        .any(|kind| bench.wants(&format!("{kind}/{size}")))
    {
        return Ok(());
    }
    let (stream, kernels) = (&bench.stream, Kernels::load_on(&bench.driver, &bench.device)?);
    let (arena, backup) =
        (Arena::builder(&bench.device).build()?, HostBackup::new(&bench.device, bytes));
    let mut tensors = Vec::new();
    for seed in 0..(bytes / each) as u32 {
        let mut tensor = arena.alloc::<u32>(stream, each / size_of::<u32>())?;
        kernels.fill_pattern(stream, &mut tensor, seed)?;
        tensors.push(tensor);
    }
    stream.synchronize()?;

    let measure =
        |kinds: &[&str], sleep: &dyn Fn() -> cuda_core::Result<()>, views: &[View<'_, u32>]| {
            let mut rates = [Vec::new(), Vec::new()];
            for _ in 0..bench.scaled(ROUNDS, 1) {
                let times = [time(1, || Ok(sleep()?))?, time(1, || Ok(arena.wake()?))?];
                rates
                    .iter_mut()
                    .zip(times)
                    .for_each(|(all, it)| all.push(bytes as f64 / it.as_nanos() as f64));
                for (view, seed) in views.iter().zip(0..) {
                    if kernels.mismatches(stream, *view, seed)? > 0 {
                        return Err("the contents have changed".into());
                    }
                }
            }
            for (kind, rates) in kinds.iter().zip(rates) {
                bench.report.record(&format!("{kind}/{size}"), "ferrule", "GB/s", &rates);
            }
            Result::Ok(())
        };
    let to_backup = || arena.sleep_to(&backup);
    let views = Vec::from_iter(tensors.iter().map(|tensor| tensor.view()));
    // Each of these is a first sleep, since the wake before it has released the host's memory.
    measure(&["sleep", "wake"], &|| arena.sleep(SleepContents::Save), &views)?;
    let first = RefCell::new(Vec::new());
    let to_new_backup = || {
        // They are kept, so that unpinning is off the clock.
        first.borrow_mut().push(HostBackup::new(&bench.device, bytes));
        arena.sleep_to(first.borrow().last().expect("one was pushed"))
    };
    measure(&["sleep_kept_first"], &to_new_backup, &views)?;
    drop(first);
    to_backup().and_then(|()| arena.wake())?;
    measure(&["sleep_kept", "wake_kept"], &to_backup, &views)?;

    let frozen = tensors
        .into_iter()
        .map(|tensor| tensor.freeze())
        .collect::<std::result::Result<Vec<_>, _>>()?;
    to_backup().and_then(|()| arena.wake())?;
    measure(&["sleep_frozen"], &to_backup, &Vec::from_iter(frozen.iter().map(|it| it.view())))?;
    let arguments = ["sleep".into(), size.into(), bytes.to_string(), each.to_string()];
    python_peer::run(bench, &arguments.each_ref().map(|argument| argument.as_ref()));
    Ok(())
}
