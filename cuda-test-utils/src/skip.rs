//! Skipping a test out loud, which Rust's test harness cannot do by itself.

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::{env, thread};

const PREFIX: &str = "skipped: ";

/// Unless the condition holds, reports a skip with its reason, and returns from the test.
///
/// The report is a line on stderr that the harness does not capture, and one in the file that
/// `CUDA_TEST_LOG` names, if any. The test may return `()` or `Result<(), E>`.
///
/// ```
/// # fn test() -> cuda_core::Result<()> {
/// let rig = cuda_test_utils::rig();
/// cuda_test_utils::require!(rig.driver().device_count()? >= 2, "needs two devices");
/// let peer = rig.open(1)?;
/// # Ok(())
/// # }
/// # test().unwrap();
/// ```
#[macro_export]
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return $crate::skip(::std::format_args!($($reason)+));
        }
    };
}

/// What a test that skips may return: `()` or `Result<(), E>`. This trait is sealed.
pub trait TestOutcome: Pass {}

impl<O: Pass> TestOutcome for O {}

#[expect(unnameable_types, reason = "it seals a public trait")]
pub trait Pass {
    #[doc(hidden)]
    fn passed() -> Self;
}

impl Pass for () {
    fn passed() {}
}

impl<E> Pass for Result<(), E> {
    fn passed() -> Self {
        Ok(())
    }
}

/// Reports a skip with its reason, and gives the value for the test to return. See [`require!`].
pub fn skip<O: TestOutcome>(reason: impl Display) -> O {
    let reason = reason.to_string();
    report(&format!("{PREFIX}{}: {reason}", thread::current().name().unwrap_or("a test")));
    log("skipped", &reason);
    O::passed()
}

/// Appends the event, the binary, the test and the detail to `CUDA_TEST_LOG`, with tabs between.
pub(crate) fn log(event: &str, detail: &str) {
    let Some(path) = env::var_os("CUDA_TEST_LOG").filter(|path| !path.is_empty()) else { return };
    let (binary, thread) = (env::current_exe().unwrap_or_default(), thread::current());
    let binary = binary.file_name().unwrap_or_default().to_string_lossy();
    // Nextest's name for the test reaches its other threads and its children too.
    let test = env::var("NEXTEST_TEST_NAME");
    let fields =
        [event, &binary, test.as_deref().unwrap_or(thread.name().unwrap_or("a test")), detail];
    let line = fields.map(|field| field.replace(char::is_control, " ")).join("\t") + "\n";
    // One write, so that the lines of parallel tests do not mix.
    let file = File::options().append(true).create(true).open(&path);
    if let Err(error) = file.and_then(|mut file| file.write_all(line.as_bytes())) {
        panic!("cannot write to CUDA_TEST_LOG, {path:?}: {error}");
    }
}

/// Repeats the skips in a child process's output.
#[cfg(all(feature = "driver", target_os = "linux"))]
pub(crate) fn pass_on(output: &str) {
    output.lines().filter(|line| line.starts_with(PREFIX)).for_each(report);
}

pub(crate) fn report(text: &str) {
    _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
}
