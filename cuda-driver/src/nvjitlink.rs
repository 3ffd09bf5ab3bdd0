//! nvJitLink, the run-time linker for device code. It needs neither a driver nor a GPU.
//!
//! ```no_run
//! use cuda_driver::nvjitlink::{Input, Link, NvJitLink};
//!
//! # let ptx = c"";
//! // SAFETY: whatever is installed under this name is nvJitLink.
//! let library = unsafe { NvJitLink::load_from("libnvJitLink.so.13")? };
//! let mut link = Link::create(&library, &[c"-arch=sm_90"]).map_err(|(error, _log)| error)?;
//! // SAFETY: the text ends in a NUL, and this is the thread's first link.
//! unsafe { link.add(Input::Ptx, ptx.to_bytes_with_nul(), c"kernel.ptx")? };
//! let cubin = link.complete()?;
//! # Ok::<(), cuda_driver::nvjitlink::Error>(())
//! ```

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use cuda_sys::MissingSymbol;
use cuda_sys::nvjitlink::{
    NvJitLinkApi, nvJitLinkHandle, nvJitLinkInputType, nvJitLinkResult, symbols,
};

use crate::Version;
use crate::device::text_before_nul;
use crate::library_file::file_holding;
pub use crate::nvrtc::Error;
use crate::nvrtc::{Cause, count_of, output};

/// Makes one call and maps its outcome. Needs an `unsafe` block.
macro_rules! link_call {
    ($library:expr, $name:ident($($argument:expr),*)) => {
        outcome(stringify!($name), $library.api.$name($($argument),*))
    };
}

fn outcome(
    call: &'static str,
    outcome: Result<nvJitLinkResult, MissingSymbol>,
) -> Result<(), Error> {
    let code = outcome.map_err(|missing| Error(Cause::Missing(missing)))?;
    if code == nvJitLinkResult::NVJITLINK_SUCCESS {
        return Ok(());
    }
    let name = code.name().unwrap_or("unknown error").into();
    Err(Error(Cause::Failed { call, name, code: code.0 }))
}

/// A loaded nvJitLink. Clones are cheap, and the library is never unloaded.
#[derive(Debug, Clone)]
pub struct NvJitLink {
    api: NvJitLinkApi,
}

static_assertions::assert_impl_all!(NvJitLink: Send, Sync);

impl NvJitLink {
    /// Loads the library at `path`, or by that name from the loader's search path.
    ///
    /// # Safety
    /// The library is NVIDIA's. Loading runs its initialisers.
    pub unsafe fn load_from(path: impl AsRef<Path>) -> Result<Self, Error> {
        // SAFETY: the caller vouches for the library.
        let api = unsafe { NvJitLinkApi::load_from(path) };
        Ok(Self { api: api.map_err(|error| Error(Cause::NoLibrary(error)))? })
    }

    /// The raw function table, for calls that this crate does not wrap.
    pub fn api(&self) -> &NvJitLinkApi {
        &self.api
    }

    /// The file that was loaded, if the system can tell.
    pub fn path(&self) -> Option<PathBuf> {
        file_holding(self.api.address(&symbols::nvJitLinkCreate))
    }

    /// The CUDA version that it belongs to, or `None` for 12.0 to 12.2, which cannot tell.
    pub fn version(&self) -> Result<Option<Version>, Error> {
        if !self.api.has(&symbols::nvJitLinkVersion) {
            return Ok(None);
        }
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both are writable.
        unsafe { link_call!(self, nvJitLinkVersion(&mut major, &mut minor))? };
        Ok(Some(Version::new(major as u16, minor as u8)))
    }

    /// The options that keep a link from initialising CUDA, which it does from 12.3 to reach the
    /// driver's cache.
    pub fn driverless_options(&self) -> &'static [&'static CStr] {
        if self.api.has(&symbols::nvJitLinkVersion) { &[c"-no-cache"] } else { &[] }
    }
}

/// The format of one input.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Input {
    /// A relocatable cubin. Any other cubin is ignored without a word.
    Cubin,
    /// PTX, with a NUL at its end.
    Ptx,
    /// What NVRTC makes with `-dlto`. The link needs the option `-lto`.
    LtoIr,
    /// Any of those, for several architectures.
    Fatbin,
}

/// One link: its inputs, and what linking them produced.
#[derive(Debug)]
pub struct Link {
    raw: nvJitLinkHandle,
    library: NvJitLink,
}

impl Link {
    /// Begins a link. `-arch` is required. An error comes with the linker's log.
    pub fn create(library: &NvJitLink, options: &[&CStr]) -> Result<Self, (Error, String)> {
        let mut pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let count = count_of(options).map_err(|error| (error, String::new()))?.unsigned_abs();
        let mut link = Self { raw: null_mut(), library: library.clone() };
        // SAFETY: `raw` is writable, and the list holds `count` strings.
        let created = unsafe {
            link_call!(library, nvJitLinkCreate(&mut link.raw, count, pointers.as_mut_ptr()))
        };
        match created {
            Ok(()) => Ok(link),
            Err(error) if link.raw.is_null() => Err((error, String::new())),
            // A refused option still leaves a handle, which holds the reason.
            Err(error) => Err((error, link.error_log().unwrap_or_default())),
        }
    }

    /// The raw link, which stays owned by `self`.
    pub fn as_raw(&self) -> nvJitLinkHandle {
        self.raw
    }

    /// Copies one input. Messages call it `name`.
    ///
    /// A symbol that two cubins define is reported on stderr, and the link still succeeds. A cubin
    /// that is refused, as for its architecture, leaves a lock held: later links on other threads
    /// never end. So check both beforehand.
    ///
    /// # Safety
    /// `code` is whole and well formed. Unless it is [`Input::LtoIr`], this thread has run no link
    /// with `-lto`: after one, nvJitLink 13 crashes when it has a fault in such an input to report.
    pub unsafe fn add(&mut self, format: Input, code: &[u8], name: &CStr) -> Result<(), Error> {
        let format = match format {
            Input::Cubin => nvJitLinkInputType::NVJITLINK_INPUT_CUBIN,
            Input::Fatbin => nvJitLinkInputType::NVJITLINK_INPUT_FATBIN,
            Input::Ptx => nvJitLinkInputType::NVJITLINK_INPUT_PTX,
            Input::LtoIr => nvJitLinkInputType::NVJITLINK_INPUT_LTOIR,
        };
        let (start, name) = (code.as_ptr().cast(), name.as_ptr());
        // SAFETY: the link is live, and the caller vouches for the code.
        unsafe {
            link_call!(self.library, nvJitLinkAddData(self.raw, format, start, code.len(), name))
        }
    }

    /// Links the inputs, and gives the cubin. If that fails, see [`Link::error_log`].
    pub fn complete(&mut self) -> Result<Vec<u8>, Error> {
        // SAFETY: the link is live, and `output` makes room for the size that nvJitLink gave.
        unsafe {
            link_call!(self.library, nvJitLinkComplete(self.raw))?;
            output(
                |size| link_call!(self.library, nvJitLinkGetLinkedCubinSize(self.raw, size)),
                |bytes| link_call!(self.library, nvJitLinkGetLinkedCubin(self.raw, bytes.cast())),
            )
        }
    }

    /// The linker's errors.
    pub fn error_log(&self) -> Result<String, Error> {
        // SAFETY: as in `complete`.
        let log = unsafe {
            output(
                |size| link_call!(self.library, nvJitLinkGetErrorLogSize(self.raw, size)),
                |text| link_call!(self.library, nvJitLinkGetErrorLog(self.raw, text)),
            )
        };
        Ok(text_before_nul(&log?))
    }

    /// The linker's other messages.
    pub fn info_log(&self) -> Result<String, Error> {
        // SAFETY: as in `complete`.
        let log = unsafe {
            output(
                |size| link_call!(self.library, nvJitLinkGetInfoLogSize(self.raw, size)),
                |text| link_call!(self.library, nvJitLinkGetInfoLog(self.raw, text)),
            )
        };
        Ok(text_before_nul(&log?))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: the link is ours, and is not used again.
            _ = unsafe { self.library.api.nvJitLinkDestroy(&mut self.raw) };
        }
    }
}
