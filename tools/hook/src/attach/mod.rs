//! Standing between a program and the driver.
//!
//! The driver is loaded as usual, and each function in its symbol table is pointed at a thunk. So
//! linking and `dlsym` both give thunks, by whatever name or path the driver is opened, and for
//! functions that are newer than the hook. `cuGetProcAddress` is one of them, and gives more.
//!
//! NVML gets thunks too. Its calls wait while the context is released, so they must bring that back.

mod early;
mod elf;
pub(crate) mod thunks;

use std::ffi::{CStr, c_void};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use cuda_core::driver::sys::{CUresult, DriverApi, signatures};
use cuda_core::{Error, ErrorKind, Result};
use elf::{Export, Object, for_each_object};
use rustc_hash::FxHashMap;

use crate::control::{COMMAND_SYMBOL, CommandFunction};
use crate::failure::tell;
use crate::hook::Hook;
use crate::settings::{self, Settings};
use crate::{calls, lock};

const DRIVER: &CStr = c"libcuda.so.1";
const NVML: &CStr = c"libnvidia-ml.so.1";

static ATTACHED: OnceLock<Attachment> = OnceLock::new();

enum Attachment {
    Ours {
        /// The driver's own functions.
        api: DriverApi,
        /// Why some calls may not pass through the hook.
        gap: Option<String>,
    },
    /// A program that links the hook has another under `ferrule run`. The first to attach serves both.
    Other(Option<CommandFunction>),
}

fn is_driver_function(name: &[u8]) -> bool {
    matches!(name, [b'c', b'u', third, ..] if third.is_ascii_uppercase())
}

/// All of those return a code, as the driver's do.
fn is_nvml_function(name: &[u8]) -> bool {
    name.starts_with(b"nvml") && !name.starts_with(b"nvmlInternal") && name != b"nvmlErrorString"
}

fn attach_unless_off() {
    if ATTACHED.get().is_none() && !settings::is_switched_off() {
        attach();
    }
}

/// Does nothing if there is no driver.
pub(crate) fn attach() {
    static ATTACHING: Mutex<()> = Mutex::new(());
    if ATTACHED.get().is_some() {
        return;
    }
    let was_loaded = is_loaded(DRIVER);
    // SAFETY: the library under the driver's name is trusted to be the driver. It is never closed.
    if unsafe { libc::dlopen(DRIVER.as_ptr(), libc::RTLD_NOW) }.is_null() {
        // SAFETY: it has no precondition. The program must not find our error there.
        unsafe { libc::dlerror() };
        return;
    }
    stay_loaded();
    let attaching = lock(&ATTACHING);
    let (mut is_after_hook, mut is_first) = (false, false);
    for_each_object(|object| {
        if is_driver(&object) && ATTACHED.get().is_none() {
            redirect(&object, was_loaded, is_after_hook);
            is_first = true;
        }
        is_after_hook |= object.contains(thunks::address(0));
    });
    drop(attaching);
    if is_first && matches!(ATTACHED.get(), Some(Attachment::Ours { .. })) {
        attach_nvml();
    }
}

fn attach_nvml() {
    let was_loaded = is_loaded(NVML);
    // SAFETY: as for the driver. The program must not find our error afterwards.
    let inside = unsafe {
        let library = libc::dlopen(NVML.as_ptr(), libc::RTLD_NOW);
        let found = (!library.is_null()).then(|| libc::dlsym(library, c"nvmlInit_v2".as_ptr()));
        libc::dlerror();
        found
    };
    for_each_object(|object| {
        if inside.is_some_and(|address| object.contains(address.addr())) {
            let mut exports = object.exports();
            exports.retain(|export| is_nvml_function(export.name.as_bytes()));
            // Whatever could refuse this has refused the driver's too, which is reported.
            _ = lead_to_thunks(&object, &exports, was_loaded);
        }
    });
}

/// If the library `was_loaded`, others may have been bound to it already.
fn lead_to_thunks(
    library: &Object<'_>,
    exports: &[Export<'_>],
    was_loaded: bool,
) -> io::Result<()> {
    let pair = |it: &Export<'_>| (it.address, calls::thunk_for(it.name, it.address));
    let pairs: FxHashMap<_, _> = exports.iter().map(|it| (it.name, pair(it))).collect();
    // SAFETY: a thunk takes the place of the function that it was made for.
    let mut outcome =
        exports.iter().try_for_each(|it| unsafe { library.redirect(it, pairs[it.name].1) });
    if was_loaded {
        let replacement = |name: &str, bound| {
            pairs.get(name).filter(|&&(real, _)| real == bound).map(|&(_, thunk)| thunk)
        };
        for_each_object(|object| {
            // SAFETY: as above.
            if let Err(error) = unsafe { object.rebind(replacement) } {
                outcome = Err(error);
            }
        });
    }
    outcome
}

fn is_driver(object: &Object<'_>) -> bool {
    object.soname().is_some_and(|name| name.as_bytes() == DRIVER.to_bytes())
}

/// Whether a library with that soname is in the process.
pub(crate) fn is_loaded(soname: &CStr) -> bool {
    let mut is_found = false;
    for_each_object(|it| is_found |= it.soname().map(str::as_bytes) == Some(soname.to_bytes()));
    is_found
}

/// The file that this code is in, as the loader was given it.
pub(crate) fn own_path() -> Option<&'static CStr> {
    // SAFETY: `dladdr` fills the structure with null, or a C string that lasts as long as this code.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(thunks::address(0) as _, &mut info);
        (!info.dli_fname.is_null()).then(|| CStr::from_ptr(info.dli_fname))
    }
}

/// The driver is about to point into this library.
fn stay_loaded() {
    let path = own_path().map_or(std::ptr::null(), CStr::as_ptr);
    // SAFETY: `dlopen` takes a C string or null.
    unsafe {
        libc::dlopen(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        libc::dlerror();
    }
}

fn redirect(driver: &Object<'_>, was_loaded: bool, is_after_hook: bool) {
    let mut exports = driver.exports();
    exports.retain(|export| is_driver_function(export.name.as_bytes()));
    let real: FxHashMap<_, _> = exports.iter().map(|it| (it.name, it.address)).collect();
    if let Some(&lookup) = real.get("cuGetProcAddress_v2").filter(|&&at| !driver.contains(at)) {
        ATTACHED.get_or_init(|| Attachment::Other(commands_behind(lookup)));
        return;
    }
    let address = |name| real.get(name).map_or(0, |&address| address) as *const c_void;
    // SAFETY: each is the driver's export of that name.
    let api = unsafe { DriverApi::from_resolver(|symbol| address(symbol.name())) };

    let outcome = lead_to_thunks(driver, &exports, was_loaded);
    let mut devices = 0;
    // SAFETY: `devices` is writable.
    let has_started =
        was_loaded && unsafe { api.cuDeviceGetCount(&mut devices) } == Ok(CUresult::CUDA_SUCCESS);
    let gap = match outcome {
        Err(error) => Some(format!("the driver's functions could not be redirected ({error})")),
        Ok(()) if has_started => Some("CUDA was started before the hook was loaded".to_owned()),
        Ok(()) if !is_after_hook => Some(
            "the driver was loaded before the hook; start the program with `ferrule run`"
                .to_owned(),
        ),
        Ok(()) => None,
    };
    ATTACHED.get_or_init(|| Attachment::Ours { api, gap });
}

/// Asks another hook's `cuGetProcAddress` for its commands.
fn commands_behind(lookup: usize) -> Option<CommandFunction> {
    let mut found: Option<CommandFunction> = None;
    // SAFETY: it takes the place of that function, and a hook answers this name with that type.
    unsafe {
        let lookup = std::mem::transmute::<usize, signatures::cuGetProcAddress_v2>(lookup);
        lookup(COMMAND_SYMBOL.as_ptr(), (&raw mut found).cast(), 0, 0, std::ptr::null_mut());
    }
    found
}

/// The driver's own functions. It is only for code that a thunk, or [`check`], has led to.
pub(crate) fn real() -> &'static DriverApi {
    match ATTACHED.wait() {
        Attachment::Ours { api, .. } => api,
        Attachment::Other(_) => unreachable!("this hook made no thunks"),
    }
}

/// The commands of the hook that serves this process, if that is another.
pub(crate) fn other_hook() -> Option<CommandFunction> {
    if let Some(Attachment::Other(commands)) = ATTACHED.get() { *commands } else { None }
}

/// Fails unless every call to the driver passes through this hook.
pub(crate) fn check() -> Result<()> {
    let gap = match ATTACHED.get() {
        Some(Attachment::Ours { gap: None, .. }) => return Ok(()),
        Some(Attachment::Ours { gap: Some(gap), .. }) => gap,
        Some(Attachment::Other(_)) => "another library has taken the place of its functions",
        None if settings::is_switched_off() => "FERRULE_HOOK is off",
        None => return Err(Error::new(ErrorKind::NoDriver, "no CUDA driver could be loaded")),
    };
    Err(unseen(gap))
}

/// Like [`check`], and also looks for a second copy of the driver, which a path can bring in.
pub(crate) fn check_again() -> Result<()> {
    let mut drivers = 0;
    for_each_object(|object| drivers += usize::from(is_driver(&object)));
    if drivers > 1 { Err(unseen("the program has loaded a second copy of it")) } else { check() }
}

/// Calls to that copy would escape a cap, so a capped program ends here. Any other is refused a sleep.
fn notice_second_driver() {
    static NOTICED: AtomicBool = AtomicBool::new(false);
    if check().is_ok()
        && let Err(error) = check_again()
        && !NOTICED.swap(true, Ordering::Relaxed)
    {
        if Settings::read().is_ok_and(|settings| settings.needs_the_hook()) {
            tell(format_args!("{error}; stopping, since the cap cannot be kept"));
            // SAFETY: it has no precondition.
            unsafe { libc::_exit(2) };
        }
        // So that it has a socket on which to refuse.
        _ = Hook::get();
    }
}

fn unseen(gap: &str) -> Error {
    Error::new(
        ErrorKind::NotSupported,
        format!("the hook cannot see every call to the driver: {gap}"),
    )
}
