//! What the hook has for the whole process, from the start of CUDA. None of it is ever dropped.

use std::sync::{Mutex, MutexGuard, OnceLock};

use cuda_core::driver::sys::{DriverApi, symbols};
use cuda_core::{Driver, Error, ErrorKind, Result};
use ferrule_control::Folder;

use crate::contexts::Contexts;
use crate::failure::{io_error, tell};
use crate::gpu::Gpu;
use crate::memory::{Blocks, Charges, Ledger, Linears, Pools};
use crate::settings::Settings;
use crate::{attach, control, gate, lock, process, record, sleep};

static HOOK: OnceLock<Hook> = OnceLock::new();

pub(crate) struct Hook {
    /// Its calls go straight to the driver.
    pub(crate) driver: Driver,
    pub(crate) settings: Settings,
    /// Without it, other programs cannot find this one.
    pub(crate) folder: Option<Folder>,
    /// A random number, which names this process in the folder.
    pub(crate) key: u64,
    /// By ordinal.
    pub(crate) gpus: Box<[Gpu]>,
    pub(crate) contexts: Contexts,
    pub(crate) blocks: Blocks,
    pub(crate) linears: Linears,
    pub(crate) charges: Charges,
    pub(crate) pools: Pools,
    ledger: Mutex<Ledger>,
}

impl Hook {
    /// The hook, if it has started in this very process.
    #[inline]
    pub(crate) fn started() -> Option<&'static Self> {
        HOOK.get().filter(|_| !process::is_forked())
    }

    /// Starts the hook, and CUDA, if need be.
    pub(crate) fn get() -> Result<&'static Self> {
        static STARTING: Mutex<()> = Mutex::new(());
        if let Some(hook) = HOOK.get() {
            return Ok(hook.driver.check_process().map(|()| hook)?);
        }
        let _starting = lock(&STARTING);
        if let Some(hook) = HOOK.get() {
            return Ok(hook);
        }
        let hook = Self::new()?;
        process::watch();
        gate::start(hook.settings.idle_job().is_some());
        record::start(&hook.settings);
        // In this order, a `ferrule sleep` finds the socket or has left its marker.
        let listeners = control::bind(&hook);
        sleep::hold_if_marked(&hook);
        let hook = HOOK.get_or_init(|| hook);
        control::serve(listeners);
        sleep::watch_idleness(hook);
        Ok(hook)
    }

    fn new() -> Result<Self> {
        attach::check()?;
        let settings = Settings::read()?;
        let driver = driver_with(|_| None)?;
        let folder = match Folder::open() {
            Ok(folder) => Some(folder),
            Err(error) if settings.jobs.is_empty() => {
                tell(format_args!("`ferrule ps` will not find this program: {error}"));
                None
            }
            Err(error) => return Err(io_error(error)),
        };
        let open = |ordinal| Gpu::open(&driver, ordinal, &settings, folder.as_ref());
        let gpus = (0..driver.device_count()?).map(open).collect::<Result<_>>()?;
        Ok(Self {
            driver,
            settings,
            folder,
            key: std::hash::BuildHasher::hash_one(
                &std::hash::RandomState::new(),
                std::process::id(),
            ),
            gpus,
            contexts: Contexts::default(),
            blocks: Blocks::default(),
            linears: Linears::default(),
            charges: Charges::default(),
            pools: Pools::default(),
            ledger: Mutex::default(),
        })
    }

    pub(crate) fn gpu(&self, ordinal: i32) -> Result<&Gpu> {
        let unknown = || Error::new(ErrorKind::NoDevice, format!("there is no device {ordinal}"));
        usize::try_from(ordinal).ok().and_then(|at| self.gpus.get(at)).ok_or_else(unknown)
    }

    /// Those that the program has had a context or memory on.
    pub(crate) fn used_gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.gpus.iter().filter(|gpu| gpu.is_used())
    }

    pub(crate) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }
}

/// A handle to the real driver, apart from the functions that `replacement` gives for their names.
pub(crate) fn driver_with(replacement: impl Fn(&str) -> Option<usize>) -> Result<Driver> {
    let resolve = |symbol: &'static _| {
        // The driver's log is left to the program.
        if std::ptr::eq(symbol, &symbols::cuLogsRegisterCallback) {
            return std::ptr::null();
        }
        replacement(symbol.name()).map_or_else(|| attach::real().address(symbol), |it| it as _)
    };
    // SAFETY: each function is the driver's, or one of ours that behaves as that does.
    Ok(unsafe { Driver::from_api(DriverApi::from_resolver(resolve)) }?)
}
