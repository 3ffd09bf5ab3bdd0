//! The other processes on a device, in reports and errors.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cuda_core::driver::ProcessListError;
use cuda_core::{Arena, GIB, GpuProcess, MIB, MemoryResource, Result};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Rig, Sweep, require, rig};
use rstest::rstest;

fn crowded_rig() -> Rig {
    let rig = Rig::simulated(Machine::builder().memory(GIB).build());
    rig.machine().unwrap().set_memory_of_other_processes(768 * MIB);
    rig
}

#[test]
fn a_report_and_a_full_devices_error_name_the_other_processes() -> Result<()> {
    let rig = crowded_rig();
    let stream = rig.device().new_stream()?;
    let report = stream.device().memory_report()?;
    let error = stream.alloc::<u8>(512 * MIB).unwrap_err();
    let [other] = report.other_processes() else { panic!("{report}") };
    assert_eq!((other.bytes, other.may_be_this_one), (Some(768 * MIB), false));
    assert_eq!(error.out_of_memory().unwrap().other_processes(), report.other_processes());
    let line = format!("768 MiB held by process {} {:?}", other.id, other.name.as_ref().unwrap());
    assert!(report.to_string().contains(&line), "{report}");
    assert!(error.to_string().contains(&line), "{error}");
    Ok(())
}

#[test]
fn only_a_full_devices_error_asks_and_only_once_it_is_read() -> Result<()> {
    let rig = crowded_rig();
    let stream = rig.device().new_stream()?;
    // The rig's own hook prints errors.
    stream.device().on_out_of_memory(|_| ());
    let asked = Arc::new(AtomicUsize::new(0));
    let count = asked.clone();
    rig.driver().set_process_probe(move |_| {
        count.fetch_add(1, SeqCst);
        Err(ProcessListError("no NVML".into()))
    });
    let capped = Arena::builder(stream.device()).cap(2 * MIB).build()?;
    let over_cap = capped.alloc::<u8>(&stream, 4 * MIB).unwrap_err().to_string();
    let full = stream.alloc::<u8>(512 * MIB).unwrap_err();
    assert_eq!(asked.load(SeqCst), 0, "{over_cap}");
    for _ in 0..2 {
        assert!(full.to_string().contains("the device is full"));
    }
    assert_eq!(asked.load(SeqCst), 1);
    Ok(())
}

#[test]
fn in_a_container_this_process_is_not_passed_off_as_another() -> Result<()> {
    let rig = crowded_rig();
    let report_with = |count: u32| {
        let process = |id| GpuProcess::new(u32::MAX - id, Some("a\nb".into()), Some(id as usize));
        rig.driver().set_process_probe(move |_| Ok((0..count).map(process).collect()));
        rig.device().memory_report().map(|report| (report.to_string(), report))
    };
    assert_eq!(report_with(1)?.1.other_processes(), []);
    let (text, report) = report_with(11)?;
    assert!(report.other_processes().iter().all(|it| it.may_be_this_one));
    let sizes = Vec::from_iter(report.other_processes().iter().filter_map(|it| it.bytes));
    assert_eq!(sizes, Vec::from_iter((0..11).rev()));
    assert_eq!(text.matches(r#""a\nb" (its id on the host; it may be this one)"#).count(), 8);
    assert!(text.ends_with("3 smaller processes"), "{text}");
    Ok(())
}

#[test]
fn an_error_that_outlives_its_device_still_names_them() -> Result<()> {
    let machine = Machine::builder().memory(GIB).build();
    machine.set_memory_of_other_processes(768 * MIB);
    let driver = cuda_test_utils::TestDriver::simulated(machine.clone())?;
    let error = driver.open(0)?.new_stream()?.alloc::<u8>(512 * MIB).unwrap_err();
    assert_eq!(machine.leaks(), []);
    assert!(error.to_string().contains("768 MiB held by process"), "{error}");
    Ok(())
}

#[test]
fn a_list_that_cannot_be_had_leaves_the_report_whole() {
    let failures = Sweep::run_on(Machine::new, |sweep| {
        sweep.rig().machine().unwrap().set_memory_of_other_processes(GIB);
        let report = sweep.rig().device().memory_report().unwrap();
        let text = sweep.attempt(|| report.to_string());
        assert!(text.contains("unexplained"));
        assert_eq!(text.contains("held by process"), sweep.failed_call().is_none());
    });
    assert!(failures > 0);
}

#[test]
#[ignore = "another test runs it"]
fn hold_memory_until_the_input_ends() -> Result<()> {
    let stream = cuda_core::Device::open(0)?.new_stream()?;
    let _held = stream.alloc::<u8>(2 * GIB)?;
    println!("holding");
    std::io::stdin().read_to_end(&mut Vec::new())?;
    Ok(())
}

#[rstest]
fn nvml_finds_a_real_process_and_its_memory(rig: Rig) -> Result<()> {
    require!(rig.machine().is_none(), "needs a GPU");
    let device = rig.device();
    let mut child = Command::new(std::env::current_exe()?)
        .args(["--ignored", "--nocapture", "hold_memory_until_the_input_ends"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(output.any(|line| line.unwrap().contains("holding")));
    let listed = device.context().device().other_processes();
    drop(child.stdin.take());
    assert!(child.wait()?.success());
    let listed = listed.unwrap();
    let is_child = |it: &GpuProcess| it.id == child.id() || it.may_be_this_one;
    assert!(listed.iter().any(|it| is_child(it) && it.bytes >= Some(2 * GIB)), "{listed:?}");
    Ok(())
}
