//! The hook lasts as long as its process, so each test runs its program in a process of its own.

pub(crate) mod place;

use std::backtrace::Backtrace;
use std::env;
use std::path::PathBuf;

use place::Place;
pub(crate) use place::is_simulated;

const CHILD: &str = "FERRULE_TEST_PROGRAM";
const FINISHED: &str = "the program finished";

pub(crate) struct Finished {
    pub(crate) stderr: String,
    place: Place,
}

impl Finished {
    /// A file in the folder where it ran.
    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.place.file(name)
    }
}

/// Runs `program` with these variables, on the GPU or else on the simulator, whose findings fail it.
pub(crate) fn run(variables: &[(&str, &str)], program: impl FnOnce()) -> Finished {
    if env::var_os(CHILD).is_some() {
        program();
        assert_eq!(place::findings(), 0);
        println!("{FINISHED}");
        std::process::exit(0);
    }
    let (place, thread) = (Place::new(), std::thread::current());
    let mut command = place.command(env::current_exe().unwrap());
    command.args([thread.name().unwrap(), "--exact", "--nocapture"]);
    let output = command.env(CHILD, "1").envs(variables.iter().copied()).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success() && stdout.contains(FINISHED), "{}\n{stderr}", output.status);
    Finished { stderr, place }
}

/// Whether `site` is at that file or line, as far as this build's debug information can tell.
pub(crate) fn is_at(site: &str, place: &str) -> bool {
    let has_lines = Backtrace::force_capture().to_string().contains("support/mod.rs:");
    site.contains(if has_lines { place } else { "+0x" })
}
