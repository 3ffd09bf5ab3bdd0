//! Naming the program's own line, for a record.

use std::ffi::{CStr, c_void};
use std::fmt;
use std::mem::MaybeUninit;
use std::path::Path;
use std::sync::{LazyLock, Mutex};

use rustc_hash::FxHashMap;

use crate::lock;

const MOST_FRAMES: usize = 96;
const MOST_CACHED_STACKS: usize = 1 << 16;
/// How many addresses stand for a stack that has no symbols.
const BARE_FRAMES: usize = 8;

/// Crates that allocate for their callers, and the folders of their sources.
const PLUMBING: [&str; 9] = [
    "std",
    "core",
    "alloc",
    "cuda_core",
    "cuda_driver",
    "cuda_sys",
    "cudarc",
    "candle_core",
    "candle_nn",
];
const PLUMBING_FOLDERS: [&str; 8] = [
    "/ferrule-cuda-",
    "cuda-sys/src/",
    "/rustc/",
    "/rustlib/",
    "/cudarc-",
    "/candle-core",
    "/candle-nn",
    "/cuda_runtime.h",
];
/// How the functions of the CUDA runtime begin.
const RUNTIME: [&str; 4] = ["cudaMalloc", "cudart", "libcudart", "__cudart"];
/// The C library may have debug information where the program has none.
const DEPENDENCY_FOLDERS: [&str; 6] =
    ["/registry/src/", "/git/checkouts/", "/include/", "/csu/", "/sysdeps/", "/nptl/"];

/// An address on the stack. The frames beyond it are the program's, which tells them from ours even
/// with no symbols.
#[derive(Clone, Copy)]
pub(crate) struct CallSite(usize);

impl CallSite {
    pub(crate) fn above(stack: usize) -> Self {
        Self(stack)
    }
}

impl fmt::Display for CallSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        static NAMES: LazyLock<Mutex<FxHashMap<Vec<usize>, String>>> =
            LazyLock::new(Mutex::default);
        if let Some(site) = super::python::call_site() {
            return f.write_str(&site);
        }
        let mut stack = Vec::with_capacity(MOST_FRAMES);
        backtrace::trace(|frame| {
            if frame.sp().addr() >= self.0 && !frame.ip().is_null() {
                stack.push(frame.ip().expose_provenance());
            }
            stack.len() < MOST_FRAMES
        });
        let mut names = lock(&NAMES);
        if names.len() == MOST_CACHED_STACKS {
            names.clear();
        }
        f.write_str(names.entry(stack).or_insert_with_key(|stack| describe(stack)))
    }
}

struct Frame {
    address: usize,
    name: String,
    /// The file and the line, where the program has debug information.
    source: Option<(String, u32)>,
}

impl Frame {
    fn is_in(&self, folders: &[&str]) -> bool {
        self.source.as_ref().is_some_and(|(file, _)| folders.iter().any(|it| file.contains(it)))
    }

    fn is_plumbing(&self) -> bool {
        let before_path = self.name.split_once("::").map_or("", |(start, _)| start);
        let first_crate = before_path.rsplit(|c: char| !c.is_alphanumeric() && c != '_').next();
        match self.source {
            Some(_) => self.is_in(&PLUMBING_FOLDERS),
            None if RUNTIME.iter().any(|start| self.name.starts_with(start)) => true,
            None => first_crate.is_some_and(|name| PLUMBING.contains(&name)),
        }
    }

    fn is_programs_own(&self) -> bool {
        self.source.is_some() && !self.is_in(&DEPENDENCY_FOLDERS)
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source {
            Some((file, line)) => write!(f, "{} at {file}:{line}", self.name),
            None => write!(f, "{} at {}", self.name, offset(self.address)),
        }
    }
}

/// The innermost caller that is not plumbing, and the program's own line if that is another.
fn describe(stack: &[usize]) -> String {
    let mut callers = stack.iter().flat_map(|&at| resolve(at)).filter(|frame| !frame.is_plumbing());
    // With no symbols of the program's, only the C library's start-up code would have a name.
    let is_named = stack.iter().take(BARE_FRAMES).any(|&address| !resolve(address).is_empty());
    match callers.next().filter(|_| is_named) {
        Some(inner) if inner.is_programs_own() => inner.to_string(),
        Some(inner) => match callers.find(Frame::is_programs_own) {
            Some(own) => format!("{} from {own}", inner.name),
            None => inner.to_string(),
        },
        None => {
            let offsets = stack.iter().take(BARE_FRAMES).map(|&address| offset(address));
            format!("no symbols at {}", Vec::from_iter(offsets).join(" "))
        }
    }
}

/// A frame, and those that were inlined into it, innermost first.
fn resolve(address: usize) -> Vec<Frame> {
    let mut frames = Vec::new();
    backtrace::resolve(std::ptr::with_exposed_provenance_mut(address), |symbol| {
        let file = symbol.filename().map(|file| file.display().to_string());
        frames.extend(symbol.name().map(|name| Frame {
            address,
            name: format!("{name:#}"),
            source: file.zip(symbol.lineno()),
        }));
    });
    frames
}

/// `server+0x1a2b`, which `addr2line` takes. The address is that after a call, so it steps back.
fn offset(address: usize) -> String {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` takes any address. On success it fills `info`, with a C string or null.
    unsafe {
        let found =
            libc::dladdr(std::ptr::without_provenance::<c_void>(address), info.as_mut_ptr());
        let Some(info) =
            (found != 0).then(|| info.assume_init()).filter(|it| !it.dli_fname.is_null())
        else {
            return format!("+{address:#x}");
        };
        let file = CStr::from_ptr(info.dli_fname).to_string_lossy();
        let name = Path::new(&*file).file_name().unwrap_or_default().display();
        format!("{name}+{:#x}", address - 1 - info.dli_fbase.addr())
    }
}

#[cfg(test)]
mod tests {
    use super::Frame;

    #[test]
    fn frames_are_told_apart_by_their_file_or_else_their_name() {
        for (name, file, is_plumbing, is_own) in [
            ("main", Some("/job/src/main.rs"), false, true),
            ("alloc", Some("/u/.cargo/registry/src/x/cudarc-0.19.10/src/core.rs"), true, false),
            ("forward", Some("/u/.cargo/git/checkouts/models-1/2/src/llama.rs"), false, false),
            ("__libc_start_main_impl", Some("../csu/libc-start.c"), false, false),
            ("step", Some("/job/solver.cu"), false, true),
            ("libcudart_static_1f2e", None, true, false),
            ("<&[S] as candle_core::device::NdArray>::shape", None, true, false),
            ("<job::Model as candle_core::Module>::forward", None, false, false),
        ] {
            let source = file.map(|file| (file.to_owned(), 1));
            let frame = Frame { address: 0, name: name.to_owned(), source };
            assert_eq!(
                (frame.is_plumbing(), frame.is_programs_own()),
                (is_plumbing, is_own),
                "{name}"
            );
        }
    }
}
