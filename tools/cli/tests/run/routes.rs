//! Every way to the driver leads through the cap and the gate.

use std::fs;

use cuda_test_utils::require;

use crate::place::is_simulated;
use crate::{Host, OUT_OF_MEMORY, Puppet};

fn assert_capped_and_gated(host: &Host, program: &str) {
    let mut puppet = Puppet::new(host.ferrule(&format!("run --cap 64MiB -- {program}")));
    assert_eq!([puppet.ask("start"), puppet.ask("total")], [0, 64], "{program}");
    puppet.hold("mib 40", 7);
    assert_eq!(puppet.ask("mib 40"), OUT_OF_MEMORY, "{program}");
    host.succeeds(&format!("sleep {}", puppet.pid()));
    puppet.assert_waits_on("read");
    host.succeeds(&format!("wake {}", puppet.pid()));
    assert_eq!(puppet.answer(), 7, "{program}");
}

fn drivers_path(host: &Host) -> String {
    let puppet = host.start("");
    let maps = fs::read_to_string(format!("/proc/{}/maps", puppet.pid())).unwrap();
    maps.split_whitespace().find(|word| word.contains("libcuda.so")).unwrap().to_owned()
}

#[test]
fn by_either_name_by_path_and_by_lookup() {
    let host = Host::new();
    for route in ["dlsym", "deep", "lookup", &drivers_path(&host)] {
        assert_capped_and_gated(&host, &format!("./puppet {route}"));
    }
}

#[test]
fn by_linking_lazily_or_not() {
    let host = Host::new();
    for binding in ["-Wl,-z,lazy", "-Wl,-z,now,-z,relro"] {
        host.compile(&["-DLINKED", binding, &drivers_path(&host), "-o", "linked"]);
        assert_capped_and_gated(&host, "./linked linked");
    }
}

#[test]
fn from_a_library_that_starts_before_the_hook() {
    let host = Host::new();
    host.compile(&["-DEARLY", "-shared", "-fPIC", "-o", "libearly.so"]);
    host.compile(&["-Wl,--no-as-needed", "./libearly.so", "-o", "early"]);
    assert_capped_and_gated(&host, "./early dlsym");
}

#[test]
fn a_function_that_is_newer_than_the_hook_is_gated_and_gets_its_arguments() {
    require!(is_simulated(), "needs the simulator");
    let host = Host::new();
    for route in ["dlsym", "lookup"] {
        let mut puppet = Puppet::new(host.ferrule(&format!("run ./puppet {route}")));
        assert_eq!([puppet.ask("start"), puppet.ask("mib 4")], [0; 2]);
        host.succeeds(&format!("sleep {}", puppet.pid()));
        puppet.assert_waits_on("newer");
        host.succeeds(&format!("wake {}", puppet.pid()));
        assert_eq!([puppet.answer(), puppet.ask("read")], [0, 570]);
    }
}

#[test]
fn a_second_copy_of_the_driver_is_refused_a_sleep_and_a_cap() {
    require!(is_simulated(), "needs the simulator");
    let host = Host::new();
    fs::copy(host.0.file("libcuda.so.1"), host.0.file("copy.so")).unwrap();
    let output = host.ferrule("run --cap 64MiB ./puppet ./copy.so").output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.contains("second copy"), "{said}");

    let mut puppet = Puppet::new(host.ferrule("run ./puppet ./copy.so"));
    assert_eq!(puppet.ask("start"), 0);
    host.fails(&format!("sleep {}", puppet.pid()), 1, "second copy");
}
