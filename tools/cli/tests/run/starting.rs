//! `ferrule run` becomes the program.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::ExitStatusExt;

use cuda_test_utils::require;

use crate::{Host, OUT_OF_MEMORY, Puppet, ferrule_path};

#[test]
fn it_has_the_same_id_streams_signals_and_status() {
    let host = Host::new();
    let mut puppet = host.start("--cap 1GiB");
    assert_eq!(puppet.ask("pid"), i64::from(puppet.pid()));
    puppet.tell("exit 42");
    assert_eq!(puppet.process.wait().unwrap().code(), Some(42));

    let status = host.ferrule("run sh -c").arg("kill -TERM $$").status().unwrap();
    assert_eq!(status.signal(), Some(15));
    for trap in ["", "trap '' PIPE;"] {
        let script = format!(
            "{trap} grep ^SigI /proc/self/status; exec \"$0\" run grep ^SigI /proc/self/status"
        );
        let output = host.command("sh").args(["-c", &script]).arg(ferrule_path()).output().unwrap();
        let lines = String::from_utf8(output.stdout).unwrap();
        assert!(
            matches!(Vec::from_iter(lines.lines())[..], [plain, run] if plain == run),
            "{lines}"
        );
    }
    assert_eq!(host.succeeds("run echo --cap --json -h"), "--cap --json -h\n");
}

#[test]
fn a_bad_option_fails_by_name_before_it_starts() {
    let host = Host::new();
    for (options, words) in [
        ("--cap lots", "--cap"),
        ("--cap 8", "is the unit missing?"),
        ("--cap 99999999999TiB", "--cap"),
        ("--sleep-after soon", "--sleep-after"),
        ("--release-context", "--sleep-after"),
        ("--record absent/run.pickle", "--record"),
        ("--record .", "--record"),
        ("--cup 8GiB", "--cup"),
    ] {
        host.fails(&format!("run {options} -- touch started"), 2, words);
    }
    assert!(!host.0.file("started").exists());
    host.fails("run ./absent", 127, "cannot run ./absent");
    host.fails("run ./puppet.c", 126, "cannot run ./puppet.c");
}

#[test]
fn a_program_that_would_lose_the_hook_as_it_starts_is_refused() {
    require!(rustix::process::geteuid().is_root(), "needs root");
    let host = Host::new();
    chown(host.0.file("puppet"), Some(65534), None).unwrap();
    fs::set_permissions(host.0.file("puppet"), Permissions::from_mode(0o4700)).unwrap();
    host.fails("run --cap 64MiB ./puppet dlsym", 2, "gains privileges");
}

#[test]
fn a_folder_that_others_can_enter_is_refused() {
    let host = Host::new();
    let puppet = host.start("");
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let folder = host.0.file("programs");
    let mut files = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    let socket = files.find(|path| path.extension().is_some_and(|it| it == "socket")).unwrap();
    assert_eq!([mode(folder.clone()), mode(socket)], [0o700, 0o600]);

    fs::set_permissions(folder, Permissions::from_mode(0o755)).unwrap();
    for command in ["run true", "ps", &format!("sleep {}", puppet.pid())] {
        host.fails(command, 2, "nobody else can enter");
    }
}

#[test]
fn a_folder_whose_path_is_too_long_for_sockets_is_refused() {
    let host = Host::new();
    let mut command = host.ferrule("run true");
    let output = command.env("FERRULE_RUNTIME_DIR", host.0.file(&"x".repeat(80))).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(2) && said.contains("too long"), "{said}");
}

#[test]
fn children_share_the_cap_and_a_killed_one_gives_its_part_back() {
    let host = Host::new();
    let mut parent = Puppet::new(host.ferrule("run --cap 64MiB ./puppet dlsym"));
    let first = (parent.ask("child"), parent.ask("pid")).1;
    assert_eq!([parent.ask("start"), parent.ask("mib 40")], [0; 2]);

    // As a second child would be started.
    let environment = fs::read(format!("/proc/{first}/environ")).unwrap();
    let environment = String::from_utf8(environment).unwrap();
    let mut command = host.command("./puppet");
    command.arg("dlsym").envs(environment.split('\0').filter_map(|it| it.split_once('=')));
    let mut second = Puppet::new(command);
    assert_eq!(["start", "mib 40", "mib 20"].map(|line| second.ask(line)), [0, OUT_OF_MEMORY, 0]);

    second.kill();
    assert_eq!(parent.ask("mib 20"), 0);
    assert_eq!(host.start("--cap 64MiB").ask("mib 60"), 0, "another run has a cap of its own");
}

#[test]
fn a_child_that_is_given_another_environment_keeps_the_cap() {
    let host = Host::new();
    let python = "import os, subprocess; args = ['./puppet', 'dlsym']; \
                  env = {k: v for k, v in os.environ.items() if k not in ('LD_PRELOAD', 'FERRULE_RUN')}; ";
    let starts = [
        "subprocess.run(args, env=env)",
        "os.waitpid(os.posix_spawn(args[0], args, env), 0)",
        "os.waitpid(os.posix_spawnp(args[0], args, env), 0)",
        "os.execve(os.open(args[0], os.O_RDONLY), args, env)",
        "del os.environ['LD_PRELOAD']; os.execv(args[0], args)",
    ];
    let scripts = starts.map(|start| format!("{python}{start}"));
    let mut commands = Vec::from_iter(scripts.iter().map(|it| vec!["python3", "-c", it]));
    commands.push(vec!["env", "-u", "LD_PRELOAD", "-u", "FERRULE_RUN", "./puppet", "dlsym"]);
    commands.push(vec!["sh", "-c", "LD_PRELOAD=libm.so.6 FERRULE_RUN= ./puppet dlsym"]);
    for arguments in commands {
        let mut command = host.ferrule("run --cap 64MiB");
        command.args(&arguments);
        let mut puppet = Puppet::new(command);
        let answers = ["start", "total", "mib 100"].map(|line| puppet.ask(line));
        assert_eq!(answers, [0, 64, OUT_OF_MEMORY], "{arguments:?}");
    }
}

#[test]
fn a_child_keeps_its_own_variables_and_may_turn_the_hook_off() {
    let host = Host::new();
    let mended = host.succeeds("run env -i A=1 LD_PRELOAD=libm.so.6 /usr/bin/env");
    let has = |start, end| mended.lines().any(|it| it.starts_with(start) && it.ends_with(end));
    assert!(
        has("A=1", "") && has("LD_PRELOAD=/", ":libm.so.6") && has("FERRULE_RUN=[", "]"),
        "{mended}"
    );
    assert_eq!(host.succeeds("run env -i FERRULE_HOOK=off /usr/bin/env"), "FERRULE_HOOK=off\n");

    let many = String::from_iter((0..2048).map(|number| format!("V{number}=1 ")));
    host.fails(&format!("run env -i {many} /usr/bin/env"), 126, "too long");
}

#[test]
fn an_inner_run_cannot_raise_the_cap() {
    let host = Host::new();
    let mut command = host.ferrule("run --cap 64MiB");
    command.arg(ferrule_path()).args(["run", "--cap", "1GiB", "./puppet", "dlsym"]);
    let mut puppet = Puppet::new(command);
    assert_eq!(["start", "total", "mib 100"].map(|line| puppet.ask(line)), [0, 64, OUT_OF_MEMORY]);
}

#[test]
fn each_process_has_a_record_of_its_own_lines() {
    let host = Host::new();
    host.compile(&["-g", "-o", "puppet"]);
    let script = "for size in 8 4; do printf 'start\\nmib %s\\n' $size | ./puppet dlsym; done";
    assert!(
        host.ferrule("run --record run.pickle sh -c")
            .arg(script)
            .output()
            .unwrap()
            .status
            .success()
    );
    let report = host.succeeds("replay run.pickle");
    assert!(
        report.contains("8.0 MiB") && report.contains("obey at ") && report.contains("puppet.c:"),
        "{report}"
    );
    let names = fs::read_dir(host.0.file("")).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.filter(|name| name.to_string_lossy().starts_with("run.pid")).count(), 1);
}

#[test]
fn a_refusal_is_put_down_to_the_cap_and_the_cap_that_is_found_is_enough() {
    let host = Host::new();
    let granted = |options: &str| {
        let mut puppet = host.start(options);
        (0..8).take_while(|_| puppet.ask("kib 1100") == 0).count()
    };
    assert_eq!(granted("--cap 14MiB --record run.pickle"), 7);
    let report = host.succeeds("replay run.pickle --find-cap");
    assert!(report.contains("a limit on the job") && !report.contains("orch"), "{report}");
    let report = host.succeeds("replay run.pickle --find-cap --json");
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert_eq!(granted(&format!("--cap {}", report["smallest_cap"])), 8);
}
