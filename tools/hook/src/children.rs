//! Keeping a child under `ferrule run` when it is started with an environment of its own.
//!
//! These calls may come between `vfork` and `exec`, so they take no lock and allocate nothing.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::{env, mem, ptr};

use ferrule_control::variables;
use libc::{pid_t, posix_spawn_file_actions_t, posix_spawnattr_t};

use crate::attach::own_path;

/// C strings, and then a null.
type Strings = *const *const c_char;

const PRELOAD: &str = "LD_PRELOAD";
/// An environment that has to be mended is rebuilt on the stack, and is refused past these.
const MOST_VARIABLES: usize = 2048;
const LONGEST_PRELOAD: usize = 8192;

static INHERITANCE: OnceLock<Inheritance> = OnceLock::new();

/// What `ferrule run` gave this process.
struct Inheritance {
    hook: &'static [u8],
    /// Each name, with its `NAME=value`.
    variables: Vec<(&'static str, CString)>,
}

unsafe extern "C" {
    static mut environ: Strings;
}

/// Call as the library loads, before the program can change its environment.
pub(crate) fn prepare() {
    look_up_all();
    let entry = |name| {
        let value = env::var_os(name).filter(|value| !value.is_empty())?.into_vec();
        Some((name, CString::new([str::as_bytes(name), b"=", &value].concat()).ok()?))
    };
    let preloads = env::var_os(PRELOAD).unwrap_or_default().into_vec();
    if let Some(hook) = own_path().map(CStr::to_bytes).filter(|hook| lists(&preloads, hook))
        && entry(variables::JOBS).is_some()
    {
        let names = [variables::JOBS, variables::FOLDER, variables::RECORD];
        let variables = names.into_iter().filter_map(entry).collect();
        INHERITANCE.get_or_init(|| Inheritance { hook, variables });
    }
}

fn lists(preloads: &[u8], library: &[u8]) -> bool {
    preloads.split(|byte| b": ".contains(byte)).any(|listed| listed == library)
}

fn value_in<'a>(entry: &'a CStr, name: &str) -> Option<&'a [u8]> {
    entry.to_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"=")
}

/// Calls `start` with `given`, and whatever of the inheritance that lacks. `None` if that is too large.
///
/// # Safety
/// `given` is null, or a list of strings that lasts for the call.
unsafe fn with_inheritance(given: Strings, start: impl FnOnce(Strings) -> c_int) -> Option<c_int> {
    let Some(inheritance) = INHERITANCE.get() else { return Some(start(given)) };
    let entries = (0..).take_while(|_| !given.is_null()).map_while(|index| {
        // SAFETY: it stops at the list's null.
        let entry = unsafe { given.add(index).read() };
        // SAFETY: each entry before that is a C string.
        (!entry.is_null()).then(|| unsafe { CStr::from_ptr(entry) })
    });
    let value = |name| entries.clone().find_map(|entry| value_in(entry, name)).unwrap_or_default();
    let is_whole = lists(value(PRELOAD), inheritance.hook) && !value(variables::JOBS).is_empty();
    if is_whole || value(variables::SWITCH) == b"off" {
        return Some(start(given));
    }
    inheritance.mend(entries, start)
}

impl Inheritance {
    #[cold]
    #[inline(never)]
    fn mend<'a>(
        &'a self,
        given: impl Iterator<Item = &'a CStr> + Clone,
        start: impl FnOnce(Strings) -> c_int,
    ) -> Option<c_int> {
        let value = |name| given.clone().find_map(|it| value_in(it, name)).unwrap_or_default();
        let theirs = value(PRELOAD);
        let ours = if lists(theirs, self.hook) { &[][..] } else { self.hook };
        let separator = if ours.is_empty() || theirs.is_empty() { "" } else { ":" };
        let mut preload = [0; LONGEST_PRELOAD];
        let mut rest = &mut preload[..];
        for part in [PRELOAD.as_bytes(), b"=", ours, separator.as_bytes(), theirs, b"\0"] {
            rest.write_all(part).ok()?;
        }

        let lacking = self.variables.iter().filter(|(name, _)| value(name).is_empty());
        let is_replaced = |entry| {
            let mut names = lacking.clone().map(|(name, _)| *name).chain([PRELOAD]);
            names.any(|name| value_in(entry, name).is_some())
        };
        let kept = given.clone().filter(|entry| !is_replaced(entry));
        let all = kept.chain(lacking.clone().map(|(_, entry)| entry.as_c_str())).map(CStr::as_ptr);
        let mut mended = [ptr::null(); MOST_VARIABLES];
        for (index, entry) in all.chain([preload.as_ptr().cast(), ptr::null()]).enumerate() {
            *mended.get_mut(index)? = entry;
        }
        Some(start(mended.as_ptr()))
    }
}

/// The C library's function, or that of another library that stands in for it.
struct Next(&'static CStr, AtomicPtr<c_void>);

impl Next {
    fn address(&self) -> *mut c_void {
        if self.1.load(Relaxed).is_null() {
            // SAFETY: the name is a C string.
            self.1.store(unsafe { libc::dlsym(libc::RTLD_NEXT, self.0.as_ptr()) }, Relaxed);
        }
        self.1.load(Relaxed)
    }
}

fn fail_by_errno(code: c_int) -> c_int {
    // SAFETY: it is this thread's own.
    unsafe { *libc::__errno_location() = code };
    -1
}

macro_rules! stand_in {
    ($($name:ident = $symbol:literal ($($argument:ident: $type:ty),*) fails by $fail:path;)*) => {
        $(mod $name {
            pub(super) static NEXT: super::Next =
                super::Next($symbol, super::AtomicPtr::new(std::ptr::null_mut()));
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type,)* environment: Strings) -> c_int {
            type Function = unsafe extern "C" fn($($type,)* Strings) -> c_int;
            // SAFETY: the next function of this name has this signature, and the caller's contract.
            unsafe {
                let next = mem::transmute::<*mut c_void, Option<Function>>($name::NEXT.address());
                let Some(next) = next else { return $fail(libc::ENOSYS) };
                with_inheritance(environment, |environment| next($($argument,)* environment))
                    .unwrap_or_else(|| $fail(libc::E2BIG))
            }
        })*

        fn look_up_all() {
            $($name::NEXT.address();)*
        }
    };
}

stand_in! {
    execve = c"execve" (path: *const c_char, arguments: Strings) fails by fail_by_errno;
    execvpe = c"execvpe" (file: *const c_char, arguments: Strings) fails by fail_by_errno;
    fexecve = c"fexecve" (descriptor: c_int, arguments: Strings) fails by fail_by_errno;
    posix_spawn = c"posix_spawn" (
        id: *mut pid_t, path: *const c_char, actions: *const posix_spawn_file_actions_t,
        attributes: *const posix_spawnattr_t, arguments: Strings
    ) fails by std::convert::identity;
    posix_spawnp = c"posix_spawnp" (
        id: *mut pid_t, file: *const c_char, actions: *const posix_spawn_file_actions_t,
        attributes: *const posix_spawnattr_t, arguments: Strings
    ) fails by std::convert::identity;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: this is how the C library defines it.
    unsafe { execve(path, arguments, environ) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(file: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: as above.
    unsafe { execvpe(file, arguments, environ) }
}
