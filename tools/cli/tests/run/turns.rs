//! Programs that take turns on one small device.

use std::fs;

use cuda_test_utils::require;

use crate::place::is_simulated;
use crate::{Host, OUT_OF_MEMORY, Puppet, eventually};

const PATIENT: &str = "--sleep-after 1h";

fn holding(host: &Host, options: &str, size: &str, value: i64) -> Puppet {
    let mut puppet = host.start(options);
    puppet.hold(size, value);
    puppet
}

#[test]
fn an_idle_program_sleeps_until_its_next_work() {
    let host = Host::new();
    for (option, is_released) in [("", false), ("--release-context", true)] {
        let mut puppet = holding(&host, &format!("--sleep-after 50ms {option}"), "mib 4", 4);
        // The first needs only the context.
        for line in ["total", "read", "read"] {
            eventually(|| {
                let row = host.row(puppet.pid());
                row["state"] == "asleep" && row["context_released"] == is_released
            });
            let answer = puppet.ask(line);
            assert!(line == "total" || answer == 4, "{answer}");
        }
    }
}

#[test]
fn the_least_recently_used_gives_way_to_an_allocation_and_to_a_wake() {
    require!(is_simulated(), "needs the simulator");
    let host = Host::with_small_gpu();
    let mut first = holding(&host, PATIENT, "mib 100", 1);
    let mut second = holding(&host, PATIENT, "mib 100", 2);
    std::thread::sleep(std::time::Duration::from_millis(200));
    assert_eq!(first.ask("read"), 1);
    let third = holding(&host, "", "mib 100", 3);
    assert_eq!([&first, &second, &third].map(|it| host.state(it)), ["awake", "asleep", "awake"]);
    assert_eq!(second.ask("read"), 2);
    assert_eq!([&first, &second, &third].map(|it| host.state(it)), ["asleep", "awake", "awake"]);

    assert_eq!(host.start("").ask("mib 200"), OUT_OF_MEMORY);
    assert_eq!(host.state(&second), "awake", "its sleep would not have been enough");
}

#[test]
fn two_that_ask_at_once_both_get_their_turns() {
    require!(is_simulated(), "needs the simulator");
    let host = Host::with_small_gpu();
    let _rest = holding(&host, "", "mib 226", 0);
    let mut both = [1, 2].map(|value| holding(&host, PATIENT, "mib 20", value));
    for _ in 0..5 {
        both.iter_mut().for_each(|puppet| puppet.tell("read"));
        assert_eq!(both.each_ref().map(Puppet::answer), [1, 2]);
    }
}

#[test]
fn work_waits_for_room_and_a_killed_program_blocks_nobody() {
    require!(is_simulated(), "needs the simulator");
    let host = Host::with_small_gpu();
    let mut waiting = holding(&host, PATIENT, "mib 40", 1);
    let mut hog = holding(&host, "", "mib 240", 2);
    host.fails(&format!("wake {}", waiting.pid()), 1, "no room to wake, which takes 40 MiB");
    waiting.assert_waits_on("read");

    assert_eq!(hog.ask("fork"), 0);
    hog.kill();
    assert_eq!(waiting.answer(), 1);
    assert_eq!(host.ps().len(), 1);
}

#[test]
fn a_busy_program_keeps_its_memory() {
    require!(is_simulated(), "needs the simulator");
    let host = Host::with_small_gpu();
    let mut busy = holding(&host, PATIENT, "mib 40", 1);
    busy.assert_waits_on("spin done");
    // A loaded host may leave it unscheduled for long enough to be idle.
    let is_refused = || host.start("").ask("mib 240") == OUT_OF_MEMORY;
    eventually(is_refused);
    fs::write(host.0.file("done"), "").unwrap();
    assert_eq!(busy.answer(), 1);
}

#[test]
fn a_released_context_is_restored_only_once_there_is_room() {
    require!(is_simulated(), "needs the simulator");
    let host = Host::with_small_gpu();
    let mut released = host.start("");
    // With no virtual memory, all of it is in the driver's checkpoint.
    let mut command = host.ferrule("run ./puppet dlsym");
    command.env("SIMULATED_WITHOUT", "vmm");
    let mut plain = Puppet::new(command);
    assert_eq!(plain.ask("start"), 0);
    for puppet in [&mut released, &mut plain] {
        puppet.hold("mib 40", 7);
        host.succeeds(&format!("sleep --release-context {}", puppet.pid()));
        let hog = holding(&host, "", "mib 240", 0);
        host.fails(&format!("wake {}", puppet.pid()), 1, "no room to wake");
        assert_eq!(host.row(puppet.pid())["context_released"], true);
        drop(hog);

        let _idle = holding(&host, PATIENT, "mib 240", 0);
        host.succeeds(&format!("wake {}", puppet.pid()));
        assert_eq!([puppet.ask("read"), puppet.ask("free")], [7, 0]);
    }
}
