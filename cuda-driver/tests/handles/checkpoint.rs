//! A checkpoint stops the whole process, so these run on the simulator. The hook's tests take one on a GPU.

use std::error::Error;
use std::thread;
use std::time::Duration;

use cuda_driver::{DeviceMemory, Driver, ErrorCode, ManagedMemory, Process, RunningProcess};
use cuda_test_utils::sim::{FindingKind, Machine};
use cuda_test_utils::{Latch, TestDriver};

use crate::MIB;

type Outcome = Result<(), Box<dyn Error>>;

const PATIENCE: Duration = Duration::from_secs(30);

fn this_process(driver: &Driver) -> Process {
    driver.process(std::process::id()).unwrap()
}

fn running(driver: &Driver) -> RunningProcess {
    match this_process(driver) {
        Process::Running(running) => running,
        other => panic!("the process is {other:?}"),
    }
}

#[test]
fn a_checkpointed_process_holds_nothing_and_its_calls_wait() -> Outcome {
    let machine = Machine::new();
    let device = TestDriver::simulated(machine.clone())?.open(0)?;
    let stream = device.new_stream()?;
    let buffer = stream.upload(&[1u32, 2, 3])?;
    drop(running(device.driver()).lock(PATIENCE)?.checkpoint()?);
    assert_eq!(machine.usage().device_memory, 0);

    thread::scope(|scope| {
        let reader = scope.spawn(|| stream.download(&buffer));
        thread::sleep(Duration::from_millis(20));
        assert!(!reader.is_finished());
        let Process::Checkpointed(found) = this_process(device.driver()) else { panic!() };
        found.restore()?.unlock()?;
        assert_eq!(reader.join().unwrap()?, [1, 2, 3]);
        Outcome::Ok(())
    })?;
    assert_eq!(machine.findings(), []);
    Ok(())
}

#[test]
fn a_lock_times_out_behind_work_and_ends_with_its_handle() -> Outcome {
    let device = TestDriver::simulated(Machine::new())?.open(0)?;
    let latch = Latch::hold(&device.new_stream()?);
    let error = running(device.driver()).lock(Duration::ZERO).unwrap_err();
    assert_eq!(error.code(), Some(ErrorCode::NOT_READY));
    latch.release();
    drop(running(device.driver()).lock(PATIENCE)?);
    running(device.driver());
    Ok(())
}

#[test]
fn looking_at_a_locked_process_does_not_unlock_it() -> Outcome {
    let device = TestDriver::simulated(Machine::new())?.open(0)?;
    std::mem::forget(running(device.driver()).lock(PATIENCE)?);
    assert!(matches!(this_process(device.driver()), Process::Locked(_)));
    let Process::Locked(found) = this_process(device.driver()) else { panic!("it was unlocked") };
    found.unlock()?;
    running(device.driver());
    Ok(())
}

#[test]
fn a_refused_checkpoint_gives_the_lock_back() -> Outcome {
    let device = TestDriver::simulated(Machine::new())?.open(0)?;
    let _managed = ManagedMemory::allocate(device.context(), MIB)?;
    let rejected = running(device.driver()).lock(PATIENCE)?.checkpoint().unwrap_err();
    assert_eq!(rejected.error.code(), Some(ErrorCode::NOT_SUPPORTED));
    rejected.value.unlock()?;
    Ok(())
}

#[test]
fn a_restore_without_room_cannot_be_tried_again() -> Outcome {
    let machine = Machine::builder().memory(64 * MIB).deadlock_after(Duration::ZERO).build();
    let device = TestDriver::simulated(machine.clone())?.open(0)?;
    let memory = DeviceMemory::allocate(device.context(), 40 * MIB)?;
    let checkpointed = running(device.driver()).lock(PATIENCE)?.checkpoint()?;
    machine.set_memory_of_other_processes(40 * MIB);
    let rejected = checkpointed.restore().unwrap_err();
    assert_eq!(rejected.error.code(), Some(ErrorCode::OUT_OF_MEMORY));

    machine.set_memory_of_other_processes(0);
    rejected.value.restore().unwrap_err();
    assert!(matches!(this_process(device.driver()), Process::Failed));
    memory.close().unwrap_err();
    assert_eq!(machine.findings()[0].kind, FindingKind::Deadlock);
    std::mem::forget(device);
    Ok(())
}
