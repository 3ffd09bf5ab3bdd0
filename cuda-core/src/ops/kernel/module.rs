#![allow(unsafe_code)]

use std::any::type_name;
use std::collections::{HashMap, HashSet};
use std::ffi::CString;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::{DevicePtr, Function};

use super::Kernel;
use super::image::{Image, Outline, linking_advice, needs_linking};
use crate::base::{Error, ErrorKind, MemoryKind, Mutex, Rank, Result, close};
use crate::context::{Blocking, DeferredDrop, DeviceState, Need, Teardown};
use crate::memory::{Allocation, Buffer, Extent, Readiness};
use crate::runtime::{Device, Stream};

/// Code loaded on a device. Clones are cheap.
///
/// Its kernels, its globals and the graphs that use them keep it loaded. The driver waits for all
/// running work to load or unload a module, so load at start-up and keep what you load.
///
/// ```
/// # let device = cuda_test_utils::device();
/// # let ptx = cuda_test_utils::kernels::PTX;
/// let module = device.load_ptx(ptx)?;
/// assert_eq!(module.kernel("saxpy")?.name(), "saxpy");
/// assert_eq!(module.kernel("sapxy").unwrap_err().kind(), cuda_core::ErrorKind::NotFound);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Module(Arc<Loaded>);

pub(crate) struct Loaded {
    /// Each function has a share too, but its kernel drops that before this.
    raw: DeferredDrop<Arc<cuda_driver::Module>>,
    /// The globals that a buffer stands for at present.
    lent_globals: Mutex<HashSet<DevicePtr>>,
    outline: Outline,
    /// The symbols behind C++ name expressions.
    symbols: HashMap<String, String>,
    device: Device,
}

static_assertions::assert_impl_all!(Module: Send, Sync);

impl Teardown for Arc<cuda_driver::Module> {
    fn blocking(&self) -> Blocking {
        Blocking::OnDevice
    }
}

/// Dropped once the buffer's work has finished, since the next buffer knows nothing of that.
struct LentGlobal(Module, DevicePtr);

impl Drop for LentGlobal {
    fn drop(&mut self) {
        self.0.0.lent_globals.lock().remove(&self.1);
    }
}

impl DeviceState {
    /// # Safety
    /// As [`cuda_driver::Module::load_image`].
    pub(crate) unsafe fn load_module(
        &self,
        image: &[u8],
    ) -> Result<DeferredDrop<Arc<cuda_driver::Module>>> {
        self.await_flag_holds(&self.enter()?, "loading a module")?;
        // SAFETY: passed on to the caller.
        let load = |context: &_| unsafe { cuda_driver::Module::load_image(context, image) };
        Ok(self.deferred_drop(Arc::new(self.with_recovery(Need::unknown("a module"), load)?)))
    }
}

impl Device {
    /// Compiles PTX for this device, and loads it.
    ///
    /// # Errors
    /// [`ErrorKind::Compile`], with the driver's log in the message.
    pub fn load_ptx(&self, ptx: &str) -> Result<Module> {
        self.load_image(ptx.as_bytes())
    }

    /// Loads a cubin, a fatbin or PTX, told apart by their contents.
    ///
    /// The driver takes no length, so the image's own sizes and offsets are first checked against
    /// the slice.
    ///
    /// # Errors
    /// [`ErrorKind::Compile`] if the image is truncated, damaged, has no code for this device,
    /// or still needs linking.
    pub fn load_image(&self, image: &[u8]) -> Result<Module> {
        self.load_with_symbols(image, HashMap::new())
    }

    pub(crate) fn load_with_symbols(
        &self,
        image: &[u8],
        symbols: HashMap<String, String>,
    ) -> Result<Module> {
        let image = Image::check(image)?;
        image.check_linked()?;
        // SAFETY: text ends in a NUL, and a binary's extents all lie within the copy.
        let raw =
            unsafe { self.gpu().load_module(image.terminated()) }.map_err(with_linking_advice)?;
        Ok(Module(Arc::new(Loaded {
            raw,
            lent_globals: Mutex::new(Rank::ModuleGlobals, HashSet::new()),
            outline: image.outline,
            symbols,
            device: self.clone(),
        })))
    }
}

impl Module {
    /// The kernel with this symbol, or with a name expression that the module was compiled with.
    ///
    /// This reads all that launches check, so look a kernel up once and keep it.
    ///
    /// # Errors
    /// [`ErrorKind::NotFound`], with the names that the module is known to have.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let Outline { kernels, is_relocatable, .. } = &self.0.outline;
        let declared = kernels.get(self.symbol(name)).copied();
        let Some(function) = self.find(name, |symbol| self.0.raw.function(symbol))? else {
            if *is_relocatable && declared.is_some() {
                return Err(needs_linking(&format!("the driver left its kernel `{name}` out")));
            }
            let mut known: Vec<_> = kernels.keys().map(String::as_str).collect();
            known.sort_unstable();
            return Err(not_found("kernel", name, &known));
        };
        Kernel::inspect(self, name, function, declared.unwrap_or_default())
    }

    /// The symbol of each kernel, sorted. A C++ kernel's is mangled.
    ///
    /// # Errors
    /// [`ErrorKind::DriverTooOld`] before CUDA 12.4.
    pub fn kernel_names(&self) -> Result<Vec<String>> {
        let functions = self.0.raw.functions()?;
        let mut names = functions.iter().map(Function::name).collect::<Result<Vec<_>, _>>()?;
        names.sort_unstable();
        Ok(names)
    }

    /// The `__device__` or `__constant__` variable called `name`, as a buffer at home on `stream`.
    ///
    /// The buffer keeps the module loaded, and is ordered like any other. Name it with
    /// [`Indirect`](crate::Indirect) in the launches that use the variable. Dropping it waits for
    /// those, and leaves the contents in place.
    ///
    /// # Errors
    /// - [`ErrorKind::InUse`] while an earlier buffer for the variable, or a graph that uses that
    ///   buffer, exists: the two would not be ordered against each other.
    /// - [`ErrorKind::InvalidArgument`] if the variable is not a whole, aligned array of `T`.
    pub fn global<T: Pod>(&self, stream: &Stream, name: &str) -> Result<Buffer<T>> {
        self.check_device_of(stream)?;
        let stream = stream.for_allocation()?;
        let found = self.find(name, |symbol| self.0.raw.global(symbol))?;
        let (address, bytes) = found.ok_or_else(|| not_found("global", name, &[]))?;
        if bytes.checked_rem(size_of::<T>()) != Some(0) {
            return Err(Error::invalid(format!(
                "the global `{name}` has {bytes} bytes, which are not a whole number of {}",
                type_name::<T>()
            )));
        }
        if !self.0.lent_globals.lock().insert(address) {
            let message = format!("a buffer for the global `{name}` exists already; use that one");
            return Err(Error::of(ErrorKind::InUse, message));
        }
        let extent = Extent { address, bytes, kind: MemoryKind::Device };
        let lent = LentGlobal(self.clone(), address);
        // SAFETY: the variable lives as long as its module, and no other buffer stands for it.
        let allocation =
            unsafe { Allocation::holding(stream, extent, address, Readiness::StreamOrdered, lent) };
        // Kernels use it without naming it.
        allocation.resource().expose();
        Buffer::from_allocation(allocation, bytes / size_of::<T>())
    }

    /// The device that the code is loaded on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The raw module, valid while `self` is.
    pub fn as_raw(&self) -> cuda_driver::sys::CUmodule {
        self.0.raw.as_raw()
    }

    /// Drops this handle. If it is the last owner, returns the error that dropping sends to the
    /// hook.
    pub fn close(self) -> Result<()> {
        close(self.device().driver().clone(), self)
    }

    /// For a graph to keep.
    #[inline]
    pub(crate) fn loaded(&self) -> &Arc<Loaded> {
        &self.0
    }

    fn symbol<'a>(&'a self, name: &'a str) -> &'a str {
        self.0.symbols.get(name).map_or(name, String::as_str)
    }

    fn find<T>(
        &self,
        name: &str,
        ask: impl Fn(&std::ffi::CStr) -> cuda_driver::Result<T>,
    ) -> Result<Option<T>> {
        let symbol = CString::new(self.symbol(name)).ok().filter(|symbol| !symbol.is_empty());
        let Some(symbol) = symbol else { return Ok(None) };
        // With lazy loading, this is when the code or the variable takes its memory.
        match self.device().gpu().with_recovery(Need::unknown("a module"), |_| ask(&symbol)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    #[inline]
    pub(super) fn check_device_of(&self, stream: &Stream) -> Result<()> {
        #[cold]
        fn elsewhere(ours: &Device, theirs: &Device) -> Error {
            Error::invalid(format!(
                "the module is loaded on {ours:?}, but the stream is of another device, {theirs:?}"
            ))
        }
        let ours = self.device();
        let theirs = stream.device();
        if ours == theirs { Ok(()) } else { Err(elsewhere(ours, theirs)) }
    }
}

fn with_linking_advice(error: Error) -> Error {
    match error.driver().and_then(|error| linking_advice(error.log()?)) {
        Some(advice) => Error::of(ErrorKind::Compile, format!("{error}\nnote: {advice}")),
        None => error,
    }
}

fn not_found(what: &str, name: &str, known: &[&str]) -> Error {
    const MOST_LISTED: usize = 12;
    let listed = match known.len() {
        0 => String::new(),
        1..=MOST_LISTED => format!(" (it has {})", known.join(", ")),
        all => format!(" (it has {all}, such as {})", known[..MOST_LISTED].join(", ")),
    };
    let advice = "a C++ name needs `extern \"C\"`, or a name expression";
    Error::of(ErrorKind::NotFound, format!("the module has no {what} {name:?}{listed}; {advice}"))
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Module({:?} on {:?})", self.as_raw(), self.device())
    }
}
