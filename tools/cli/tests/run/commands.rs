//! `ps`, `sleep` and `wake`.

use serde_json::json;

use crate::{Host, MIB, Puppet, eventually};

#[test]
fn ps_shows_the_state_the_cap_and_the_memory() {
    let host = Host::new();
    assert!(host.ps().is_empty());
    let mut puppet = host.start("--cap 64MiB");
    puppet.hold("mib 8", 1);
    let summary = |pid| {
        let row = host.row(pid);
        let device = &row["devices"][0];
        assert!(device["driver"].is_u64() || !crate::place::is_simulated(), "{row}");
        json!([row["state"], row["cap"], device["memory"], device["asleep"], row["command"]])
    };
    assert_eq!(
        summary(puppet.pid()),
        json!(["awake", 64 * MIB, 8 * MIB, 0, ["./puppet", "dlsym"]])
    );
    host.succeeds(&format!("sleep {}", puppet.pid()));
    assert_eq!(summary(puppet.pid()), json!(["held", 64 * MIB, 0, 8 * MIB, ["./puppet", "dlsym"]]));
    let table = Vec::from_iter(host.succeeds("ps").split_whitespace()).join(" ");
    assert!(
        table.contains(&format!("COMMAND {} held 0 64.0 MiB 0 B 8.0 MiB", puppet.pid())),
        "{table}"
    );

    puppet.kill();
    assert!(host.ps().is_empty());
    for command in ["sleep", "wake"] {
        host.fails(&format!("{command} {}", std::process::id()), 2, "not a program of yours");
    }
}

#[test]
fn the_programs_own_wake_waits_for_the_commands() {
    let host = Host::new();
    let mut puppet = host.start("");
    puppet.hold("mib 4", 3);
    assert_eq!((puppet.ask("command sleep"), host.state(&puppet)), (0, "asleep".into()));
    host.succeeds(&format!("sleep {}", puppet.pid()));
    puppet.assert_waits_on("command wake");
    host.succeeds(&format!("wake {}", puppet.pid()));
    assert_eq!([puppet.answer(), puppet.ask("read")], [0, 3]);
}

#[test]
fn children_are_held_with_their_parent_even_those_that_start_later() {
    let host = Host::new();
    let mut puppet = Puppet::new(host.ferrule("run ./puppet dlsym"));
    let (parent, child) = (puppet.pid(), (puppet.ask("child"), puppet.ask("pid") as u32).1);
    host.succeeds(&format!("sleep {parent}"));
    assert_eq!(host.state(&puppet), "held");
    puppet.assert_waits_on("start");
    host.succeeds(&format!("wake {parent}"));
    assert_eq!(puppet.answer(), 0);

    puppet.hold("mib 4", 9);
    for pid in [parent, child] {
        host.succeeds(&format!("sleep {pid}"));
        assert_eq!(
            (&host.row(child)["state"], &host.row(child)["run"]),
            (&json!("held"), &json!(parent))
        );
        host.succeeds(&format!("wake {pid}"));
        assert_eq!(puppet.ask("read"), 9);
    }
}

#[test]
fn a_held_program_exits_with_or_without_its_context() {
    let host = Host::new();
    for (option, exit) in [("", "exit"), ("--release-context", "exit"), ("", "exit-elsewhere")] {
        let mut puppet = host.start("");
        assert_eq!(["mib 4", "free-at-exit", "write-at-exit"].map(|line| puppet.ask(line)), [0; 3]);
        host.succeeds(&format!("sleep {option} {}", puppet.pid()));
        assert_eq!(host.row(puppet.pid())["context_released"], !option.is_empty());
        puppet.tell(&format!("{exit} 3"));
        eventually(|| puppet.process.try_wait().unwrap().is_some());
        assert_eq!(puppet.process.wait().unwrap().code(), Some(3));
    }
}

#[test]
fn a_call_to_nvml_brings_a_released_context_back() {
    let host = Host::new();
    let mut puppet = host.start("");
    puppet.hold("mib 4", 3);
    assert_eq!(["command sleep release-context", "nvml"].map(|line| puppet.ask(line)), [0; 2]);
    let row = host.row(puppet.pid());
    assert_eq!(json!([row["state"], row["context_released"]]), json!(["asleep", false]));
    assert_eq!(puppet.ask("read"), 3);
}

#[test]
fn it_discards_the_tags_that_are_named() {
    let host = Host::new();
    let mut puppet = host.start("");
    assert_eq!(puppet.ask("command tag cache"), 0);
    puppet.hold("mib 200", 1);
    assert_eq!(puppet.ask("command tag"), 0);
    puppet.hold("mib 4", 2);
    host.fails(&format!("sleep --discard cash {}", puppet.pid()), 1, "there is no tag");
    assert_eq!(host.state(&puppet), "awake");
    host.succeeds(&format!("sleep --discard cache {}", puppet.pid()));
    assert!(host.row(puppet.pid())["host"].as_u64().unwrap() < 100 * MIB);
    host.succeeds(&format!("wake {}", puppet.pid()));
    assert_eq!(puppet.ask("read"), 2);
}

#[test]
fn memory_that_is_shared_by_ipc_stays_awake() {
    let host = Host::new();
    for (size, awake) in [("kib 1", 2), ("mib 260", 260)] {
        let (mut owner, mut guest) = (host.start(""), host.start("--cap 16MiB"));
        owner.hold("mib 4", 1);
        owner.hold("kib 1", 1);
        owner.hold(size, 5);
        assert_eq!(owner.ask("export handle"), 0);
        host.succeeds(&format!("sleep {}", owner.pid()));
        assert_eq!(host.row(owner.pid())["devices"][0]["memory"], awake * MIB);

        let lines = ["import handle", "import handle", "close", "read", "write 6", "close"];
        assert_eq!(lines.map(|line| guest.ask(line)), [0, 0, 0, 5, 0, 0]);
        host.succeeds(&format!("wake {}", owner.pid()));
        assert_eq!([owner.ask("read"), owner.ask("free")], [6, 0]);
        assert_ne!(guest.ask("import handle"), 0, "it has been freed");
    }
}
