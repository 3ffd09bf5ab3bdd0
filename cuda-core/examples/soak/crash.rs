//! Says where a crash was. It may take minutes to come, so one run must be enough.

/// Makes a bad memory access print its thread's frames, as files and offsets, before the process dies.
pub(crate) fn print_a_backtrace() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the frames fit their array. The handler allocates nothing, once the first `backtrace`
    // has loaded the unwinder.
    unsafe {
        extern "C" fn on_signal(signal: libc::c_int) {
            const TITLE: &str = "soak: a bad memory access, at:\n";
            let mut frames = [std::ptr::null_mut(); 64];
            // SAFETY: as above, and the text is as long as it is said to be.
            unsafe {
                libc::write(libc::STDERR_FILENO, TITLE.as_ptr().cast(), TITLE.len());
                let count = libc::backtrace(frames.as_mut_ptr(), frames.len() as libc::c_int);
                libc::backtrace_symbols_fd(frames.as_ptr(), count, libc::STDERR_FILENO);
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
        }
        libc::backtrace([std::ptr::null_mut()].as_mut_ptr(), 1);
        for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL] {
            libc::signal(signal, on_signal as *const () as libc::sighandler_t);
        }
    }
}
