//! The driver's own explanation of a failure, from CUDA 12.9.
//!
//! The driver logs on the failing thread: any reasons, then "Returning 1 (NAME) from cuCall". A
//! callback keeps each thread's latest such entry, so a call that succeeds pays nothing.

use std::cell::RefCell;
use std::ffi::{c_char, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};

use cuda_sys::{CUlogLevel, CUlogsCallbackHandle, CUresult, DriverApi, Symbol};

const SUMMARY: &str = "Returning ";
/// The most lines kept for one failure. The oldest go first.
const MAX_LINES: usize = 16;

#[derive(Default)]
struct Entry {
    lines: Vec<String>,
    /// The [`Listener`] that heard the last line.
    listener: usize,
}

thread_local! {
    static LATEST: RefCell<Entry> = RefCell::default();
}

impl Entry {
    fn push(&mut self, listener: usize, line: &str) {
        let last = self.lines.last();
        // Each `Driver` over one library hears every line.
        if listener != self.listener && last.is_some_and(|last| last == line) {
            return;
        }
        if last.is_some_and(|last| is_summary(last)) {
            self.lines.clear();
        } else if self.lines.len() == MAX_LINES {
            self.lines.remove(0);
        }
        self.lines.push(line.into());
        self.listener = listener;
    }
}

/// Whether a line only repeats the call and its code.
pub(crate) fn is_summary(line: &str) -> bool {
    line.starts_with(SUMMARY)
}

/// What the driver logged about the call that has just failed on this thread.
#[cold]
pub(crate) fn take(symbol: &Symbol, code: CUresult) -> String {
    let lines = LATEST.try_with(RefCell::take).unwrap_or_default().lines;
    // Another library's failure on this thread leaves its entry behind.
    let is_foreign = lines.last().is_some_and(|last| {
        let is_ours =
            last.starts_with(&format!("{SUMMARY}{} ", code.0)) && last.contains(symbol.base_name());
        is_summary(last) && !is_ours
    });
    if is_foreign { String::new() } else { lines.join("\n") }
}

unsafe extern "system" fn hear(id: *mut c_void, level: CUlogLevel, text: *mut c_char, len: usize) {
    if level != CUlogLevel::CU_LOG_LEVEL_ERROR || text.is_null() {
        return;
    }
    // SAFETY: the driver passes `len` bytes, which last for this call.
    let text = String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(text.cast(), len) });
    let line = text.trim_end_matches(['\0', '\n']);
    _ = LATEST.try_with(|entry| entry.try_borrow_mut().map(|mut it| it.push(id.addr(), line)));
}

/// A registered callback.
pub(crate) struct Listener(CUlogsCallbackHandle);

// SAFETY: the handle is only ever given back to the driver, which takes it on any thread.
unsafe impl Send for Listener {}
// SAFETY: as above.
unsafe impl Sync for Listener {}

impl Listener {
    /// `None` if the driver has no log. Errors then carry none.
    pub(crate) fn register(api: &DriverApi) -> Option<Self> {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        static PINNED: Once = Once::new();
        let (id, mut raw) = (NEXT.fetch_add(1, Ordering::Relaxed), null_mut());
        // SAFETY: `raw` is writable. The callback uses no data, and its code is kept loaded below.
        let outcome =
            unsafe { api.cuLogsRegisterCallback(Some(hear), without_provenance_mut(id), &mut raw) };
        (outcome == Ok(CUresult::CUDA_SUCCESS)).then(|| {
            PINNED.call_once(|| keep_loaded(hear as *const c_void));
            Self(raw)
        })
    }

    /// # Safety
    /// `api` is the table that registered it, and may be called here.
    pub(crate) unsafe fn unregister(self, api: &DriverApi) {
        // SAFETY: the handle is live. If this fails, the callback stays and does no harm.
        _ = unsafe { api.cuLogsUnregisterCallback(self.0) };
    }
}

/// The system's driver is never dropped, so a plug-in that holds `code` must never be unloaded.
#[cfg(unix)]
fn keep_loaded(code: *const c_void) {
    let mut library = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `library` when it succeeds, and these flags load nothing new.
    unsafe {
        if libc::dladdr(code, library.as_mut_ptr()) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(library.assume_init().dli_fname, flags);
        }
    }
}

#[cfg(windows)]
fn keep_loaded(code: *const c_void) {
    const PIN_BY_ADDRESS: u32 = 1 | 4;
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GetModuleHandleExW(flags: u32, address: *const c_void, module: *mut *mut c_void) -> i32;
    }
    // SAFETY: with these flags the name is an address, and the output is writable.
    unsafe { GetModuleHandleExW(PIN_BY_ADDRESS, code, &mut null_mut()) };
}
