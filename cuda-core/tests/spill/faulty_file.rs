//! Failing this process's own reads and writes of the files in one folder. The functions here take the
//! place of the C library's, in this test binary.

use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Fault {
    Errno(c_int),
    /// The call moves no bytes, as at the end of a file.
    Nothing,
}

struct Plan {
    folder: PathBuf,
    /// The calls to let through first.
    passes: usize,
    /// Taken when it happens.
    fault: Option<Fault>,
}

static PLANS: Mutex<Vec<Plan>> = Mutex::new(Vec::new());

/// Runs `work` with the call of that index failing, and says whether there was one.
pub(crate) fn with_fault<R>(
    folder: &Path,
    index: usize,
    fault: Fault,
    work: impl FnOnce() -> R,
) -> (R, bool) {
    let folder = folder.canonicalize().unwrap();
    PLANS.lock().unwrap().push(Plan { folder: folder.clone(), passes: index, fault: Some(fault) });
    let outcome = work();
    let plan = PLANS.lock().unwrap().extract_if(.., |plan| plan.folder == folder).next();
    (outcome, plan.unwrap().fault.is_none())
}

/// The descriptor's path in `/proc`, for the one open file in `folder`.
pub(crate) fn open_file_in(folder: &Path) -> Option<PathBuf> {
    let folder = folder.canonicalize().unwrap();
    let mut open = std::fs::read_dir("/proc/self/fd").unwrap().flatten().map(|entry| entry.path());
    open.find(|path| path.read_link().is_ok_and(|target| target.starts_with(&folder)))
}

fn unless_failing(descriptor: c_int, call: impl FnOnce() -> libc::c_long) -> isize {
    let target = std::fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap_or_default();
    let mut plans = PLANS.lock().unwrap();
    let fault = plans.iter_mut().find(|plan| target.starts_with(&plan.folder)).and_then(|plan| {
        let is_due = plan.passes == 0;
        plan.passes = plan.passes.saturating_sub(1);
        plan.fault.take_if(|_| is_due)
    });
    drop(plans);
    match fault {
        None => call() as isize,
        Some(Fault::Nothing) => 0,
        Some(Fault::Errno(code)) => {
            // SAFETY: it points to this thread's `errno`.
            unsafe { *libc::__errno_location() = code };
            -1
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pwrite64(
    descriptor: c_int,
    from: *const c_void,
    len: usize,
    at: i64,
) -> isize {
    // SAFETY: the caller's own arguments go to the system call that it asked for.
    unless_failing(descriptor, || unsafe {
        libc::syscall(libc::SYS_pwrite64, descriptor, from, len, at)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pread64(descriptor: c_int, into: *mut c_void, len: usize, at: i64) -> isize {
    // SAFETY: as in `pwrite64`.
    unless_failing(descriptor, || unsafe {
        libc::syscall(libc::SYS_pread64, descriptor, into, len, at)
    })
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(descriptor: c_int) -> c_int {
    // SAFETY: the call takes no pointer.
    unless_failing(descriptor, || unsafe { libc::syscall(libc::SYS_fdatasync, descriptor) })
        as c_int
}
