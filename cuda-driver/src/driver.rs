use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use cuda_sys::{
    CUmemGenericAllocationHandle, CUresult, DriverApi, LoadError, MissingSymbol, Symbol,
};

#[cfg(doc)]
use crate::ErrorKind;
use crate::context_mark::GreenContexts;
use crate::drop_hook::DropHook;
use crate::error::Cause;
use crate::fork::Lineage;
use crate::host_memory::HostProbe;
use crate::log::{self, Listener};
use crate::open_captures::OpenCaptures;
use crate::pool::Gate;
use crate::processes::ProcessProbe;
use crate::{Error, Result, Version, callback, closing};

/// A loaded and initialised driver. Clones are equal, and share one function table.
///
/// ```
/// # let rig = cuda_test_utils::rig();
/// # let driver = rig.driver();
/// // let driver = Driver::load()?;
/// assert!(driver.version() >= cuda_driver::Version::new(12, 0));
/// for ordinal in 0..driver.device_count()? {
///     println!("{}", driver.device(ordinal)?.name()?);
/// }
/// # Ok::<(), cuda_driver::Error>(())
/// ```
#[derive(Clone)]
pub struct Driver(Arc<Loaded>);

type PlaceholderWatcher = Box<dyn Fn(CUmemGenericAllocationHandle, bool) + Send + Sync>;

struct Loaded {
    api: DriverApi,
    version: Version,
    lineage: Lineage,
    drop_hook: DropHook,
    host_probe: HostProbe,
    process_probe: ProcessProbe,
    gate: Gate,
    open_captures: OpenCaptures,
    green_contexts: GreenContexts,
    placeholder_watcher: OnceLock<PlaceholderWatcher>,
    listener: Option<Listener>,
}

impl Drop for Loaded {
    fn drop(&mut self) {
        let may_call = self.lineage.is_this_process() && !callback::is_running();
        if let Some(listener) = self.listener.take().filter(|_| may_call) {
            // SAFETY: this table registered it.
            unsafe { listener.unregister(&self.api) };
        }
    }
}

static_assertions::assert_impl_all!(Driver: Send, Sync);

impl Driver {
    /// The system's driver. It is loaded once, and every call returns the same one.
    ///
    /// # Errors
    /// [`ErrorKind::NoDriver`], [`ErrorKind::NoDevice`] or [`ErrorKind::DriverTooOld`].
    pub fn load() -> Result<Self> {
        static SYSTEM: OnceLock<Driver> = OnceLock::new();
        let driver = match SYSTEM.get() {
            Some(driver) => driver,
            None => {
                // SAFETY: the library under the driver's own name is trusted to be the driver.
                let driver = unsafe { Self::from_loaded(DriverApi::load())? };
                SYSTEM.get_or_init(|| driver)
            }
        };
        driver.check_process()?;
        Ok(driver.clone())
    }

    /// The driver in the library at `path`.
    ///
    /// # Safety
    /// The library is a CUDA driver. Loading runs its initialisers.
    pub unsafe fn load_from(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the caller vouches for the library.
        unsafe { Self::from_loaded(DriverApi::load_from(path.as_ref())) }
    }

    /// # Safety
    /// As [`Driver::from_api`].
    unsafe fn from_loaded(api: Result<DriverApi, LoadError>) -> Result<Self> {
        let api = api.map_err(|error| Error::new(Cause::NoLibrary(error)))?;
        // SAFETY: passed on to the caller.
        unsafe { Self::from_api(api) }
    }

    /// Initialises the driver behind a function table.
    ///
    /// # Safety
    /// The table's functions behave as `cuda.h` describes.
    pub unsafe fn from_api(api: DriverApi) -> Result<Self> {
        let mut raw = 0;
        let symbol = &cuda_sys::symbols::cuDriverGetVersion;
        // SAFETY: `raw` is writable, and this call needs no initialisation.
        match unsafe { api.cuDriverGetVersion(&mut raw) } {
            Ok(CUresult::CUDA_SUCCESS) => {}
            Ok(code) => return Err(Error::failed(symbol, code)),
            Err(missing) => return Err(Error::new(Cause::NotADriver(missing))),
        }
        let version = Version::from_raw(raw.max(0).unsigned_abs());
        let lineage = Lineage::watch();
        let (drop_hook, host_probe, gate, open_captures, green_contexts) = Default::default();
        let loaded = Loaded {
            api,
            version,
            lineage,
            drop_hook,
            host_probe,
            process_probe: ProcessProbe::default(),
            gate,
            open_captures,
            green_contexts,
            placeholder_watcher: OnceLock::new(),
            listener: None,
        };
        let mut driver = Self(Arc::new(loaded));
        driver.require("this library", Version::OLDEST_SUPPORTED)?;
        // SAFETY: zero is the only valid argument.
        unsafe { call!(&driver, cuInit(0))? };
        if let Some(loaded) = Arc::get_mut(&mut driver.0) {
            loaded.listener = Listener::register(&loaded.api);
        }
        Ok(driver)
    }

    /// The raw function table, for calls that this crate does not wrap.
    #[inline]
    pub fn api(&self) -> &DriverApi {
        &self.0.api
    }

    /// The newest CUDA version that the driver supports.
    #[inline]
    pub fn version(&self) -> Version {
        self.0.version
    }

    /// Fails, naming `what` and both versions, if the driver is older than `needed`.
    pub fn require(&self, what: &'static str, needed: Version) -> Result<()> {
        let found = self.version();
        if found < needed { Err(Error::new(Cause::TooOld { what, needed, found })) } else { Ok(()) }
    }

    /// Fails in a forked child of the process that loaded the driver. Every call checks this.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.is_forked() { Err(Error::forked()) } else { Ok(()) }
    }

    /// Whether this process is a forked child of the one that loaded the driver.
    #[inline]
    pub fn is_forked(&self) -> bool {
        !self.0.lineage.is_this_process()
    }

    /// Whether this thread is inside a [callback](crate::Stream::add_callback), where every call is
    /// refused.
    #[inline]
    pub fn is_in_callback(&self) -> bool {
        callback::is_running()
    }

    /// Fails where every call would: in a forked child, or in a callback.
    #[inline]
    pub fn check_thread(&self) -> Result<()> {
        // Any other call would begin with this one.
        self.admit(&cuda_sys::symbols::cuCtxGetCurrent)
    }

    /// Drops `owner`, and returns the first driver error that this raises, in place of sending it to
    /// the hook. It gives a `close` to a type that holds several handles.
    pub fn close<T>(owner: T) -> Result<()> {
        closing::first_error(|| drop(owner))
    }

    /// For cuda-core. Like [`Driver::close`], and also takes an error from [`Driver::raise_drop_error`].
    #[doc(hidden)]
    pub fn close_any<T>(owner: T) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        closing::catch(closing::Takes::AllErrors, || drop(owner)).map_or(Ok(()), Err)
    }

    /// For the simulator. `watcher` hears of each
    /// [`PhysicalMemory::annotate_as_placeholder`](crate::PhysicalMemory::annotate_as_placeholder).
    #[doc(hidden)]
    pub fn watch_placeholders(
        &self,
        watcher: impl Fn(CUmemGenericAllocationHandle, bool) + Send + Sync + 'static,
    ) {
        self.0.placeholder_watcher.get_or_init(|| Box::new(watcher));
    }

    pub(crate) fn placeholder_watcher(&self) -> Option<&PlaceholderWatcher> {
        self.0.placeholder_watcher.get().filter(|_| !self.is_forked())
    }

    pub(crate) fn drop_hook(&self) -> &DropHook {
        &self.0.drop_hook
    }

    pub(crate) fn process_probe(&self) -> &ProcessProbe {
        &self.0.process_probe
    }

    pub(crate) fn host_probe(&self) -> &HostProbe {
        &self.0.host_probe
    }

    pub(crate) fn gate(&self) -> &Gate {
        &self.0.gate
    }

    pub(crate) fn open_captures(&self) -> &OpenCaptures {
        &self.0.open_captures
    }

    pub(crate) fn green_contexts(&self) -> &GreenContexts {
        &self.0.green_contexts
    }

    /// Refuses calls from where they would crash or deadlock the driver.
    #[inline]
    pub(crate) fn admit(&self, symbol: &'static Symbol) -> Result<()> {
        if self.is_forked() || callback::is_running() { Err(self.refusal(symbol)) } else { Ok(()) }
    }

    #[cold]
    fn refusal(&self, symbol: &'static Symbol) -> Error {
        let call = symbol.base_name();
        if self.is_forked() { Error::forked() } else { Error::new(Cause::InCallback { call }) }
    }

    #[inline]
    pub(crate) fn outcome(
        &self,
        symbol: &'static Symbol,
        outcome: Result<CUresult, MissingSymbol>,
    ) -> Result<()> {
        match outcome {
            Ok(CUresult::CUDA_SUCCESS) => Ok(()),
            Ok(code) => Err(Self::failure(symbol, code)),
            Err(missing) => Err(self.missing(missing)),
        }
    }

    #[cold]
    fn failure(symbol: &'static Symbol, code: CUresult) -> Error {
        let log = log::take(symbol, code);
        Error::new(Cause::Failed { call: symbol.base_name(), code: code.into(), log })
    }

    #[cold]
    fn missing(&self, source: MissingSymbol) -> Error {
        let symbol = source.symbol();
        let (call, needed) = (symbol.base_name(), Version::from_raw(symbol.since()));
        Error::new(Cause::Missing { call, needed, found: self.version(), source })
    }
}

impl PartialEq for Driver {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Driver {}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Driver(CUDA {})", self.version())
    }
}
