//! The hook lasts as long as its process, so each test runs its program in a process of its own.

pub(crate) mod place;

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
        assert_eq!(simulated::<extern "C" fn() -> usize>("findings").map_or(0, |count| count()), 0);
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

/// One of the simulated driver's own functions, of type `T`.
pub(crate) fn simulated<T: Copy>(name: &str) -> Option<T> {
    // SAFETY: the driver is safe to load, and each caller names the function's type.
    unsafe {
        let driver = std::mem::ManuallyDrop::new(libloading::Library::new("libcuda.so.1").unwrap());
        driver.get::<T>(format!("simulated_{name}")).ok().map(|function| *function)
    }
}
