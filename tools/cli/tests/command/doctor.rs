use clap::{Args, Command, FromArgMatches};
use cuda_core::driver::ErrorCode;
use cuda_core::{Device, GIB};
use cuda_test_utils::TestDriver;
use cuda_test_utils::sim::{Capability, DriverVersion, Machine};
use ferrule_cli::{Doctor, Status};
use rstest::rstest;
use serde_json::{Value, json};

use crate::{Folder, folder};

fn objects(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[rstest]
fn it_reports_the_real_driver_or_why_there_is_none(folder: Folder) {
    let (text, json) = (folder.run("doctor"), folder.run("--json doctor"));
    let driver = &objects(&json.out)[0];
    if Device::open(0).is_ok() {
        assert_eq!((text.code, &driver["devices"]), (0, &json!(Device::count().unwrap())));
    } else {
        assert_eq!((text.code, json.code), (1, 1));
        assert!(text.out.contains(driver["error"].as_str().unwrap()), "{text:?}");
    }
}

#[test]
fn a_broken_device_is_a_finding_and_hides_no_other() {
    let machine = Machine::builder().devices(2).memory(8 * GIB).without(Capability::Managed);
    let machine = machine.driver_version(DriverVersion::V12_2).build();
    machine.set_memory_of_other_processes(GIB);
    let driver = TestDriver::simulated(machine.clone()).unwrap();
    machine.calls().fail_once("cuDevicePrimaryCtxRetain", ErrorCode::OUT_OF_MEMORY);
    let arguments = Doctor::augment_args(Command::new("doctor")).get_matches_from(["", "--json"]);
    let (doctor, mut out) = (Doctor::from_arg_matches(&arguments).unwrap(), Vec::new());
    assert_eq!(doctor.run(Ok(driver.driver().clone()), &mut out).unwrap(), Status::Findings);

    let [driver, broken, sound] = &objects(str::from_utf8(&out).unwrap())[..] else { panic!() };
    assert_eq!([&driver["pool_caps"], &driver["managed_pools"]], [true, false]);
    assert!(broken["error"].as_str().unwrap().contains("cuDevicePrimaryCtxRetain"), "{broken}");
    assert_eq!([&sound["virtual_memory"], &sound["managed_memory"]], [true, false]);
    assert_eq!(sound["other_processes"][0]["bytes"], GIB);
    assert_eq!([&sound["memory"]["total"], &sound["uncapped_pool_cost"]], [8 * GIB, 16 * GIB]);
}
