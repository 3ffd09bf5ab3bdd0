//! Choosing between the real driver and the simulated one.

use std::cell::Cell;
use std::env::{self, VarError};
use std::thread;

use cuda_core::{Device, DevicePtr, Error, ErrorKind, Result, Stream};
use cuda_driver::Driver;
use cuda_sys::DriverApi;

use crate::sim::{Capability, DriverVersion, Launch, Machine, Touch};
use crate::skip;

/// The driver that the environment asks for.
///
/// | Variable | Values |
/// |---|---|
/// | `CUDA_TEST_DRIVER` | `gpu`, which fails without one; `sim`; unset for the GPU if there is one |
/// | `CUDA_TEST_SIM` | The simulated driver's version, such as `12.2` |
/// | `CUDA_TEST_SIM_DEVICES` | How many devices it has |
/// | `CUDA_TEST_SIM_WITHOUT` | `peer-access`, for devices that cannot reach each other's memory |
///
/// ```
/// let driver = cuda_test_utils::TestDriver::from_env()?;
/// println!("{}", driver.describe()?);
/// let device = driver.open(0)?;
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct TestDriver {
    driver: Driver,
    backend: Backend,
}

static_assertions::assert_impl_all!(TestDriver: Send, Sync);

#[derive(Debug, Clone)]
enum Backend {
    Gpu,
    Simulator(Machine),
    /// The simulator, since no GPU was found.
    StandIn(Machine),
}

impl TestDriver {
    /// Reads the variables above. Each simulated driver is a machine of its own.
    ///
    /// # Errors
    /// A variable has a value that is not listed, or a GPU was asked for and there is none.
    pub fn from_env() -> Result<Self> {
        let gpu = || Ok(Self { driver: real_driver()?, backend: Backend::Gpu });
        match setting("CUDA_TEST_DRIVER")?.as_deref() {
            Some("gpu") => gpu(),
            Some("sim") => Self::simulated(machine_from_env()?),
            Some(other) => Err(bad_setting("CUDA_TEST_DRIVER", other, "`gpu` or `sim`")),
            None => gpu().or_else(|error: Error| match error.kind() {
                ErrorKind::NoDriver | ErrorKind::NoDevice => {
                    let machine = machine_from_env()?;
                    Self::new(machine.api(), Backend::StandIn(machine))
                }
                _ => Err(error),
            }),
        }
    }

    /// The driver of a simulated machine, whatever the environment says.
    pub fn simulated(machine: Machine) -> Result<Self> {
        Self::new(machine.api(), Backend::Simulator(machine))
    }

    /// The driver.
    pub fn driver(&self) -> &Driver {
        &self.driver
    }

    /// The simulated machine, or `None` on a real GPU.
    pub fn machine(&self) -> Option<&Machine> {
        match &self.backend {
            Backend::Gpu => None,
            Backend::Simulator(machine) | Backend::StandIn(machine) => Some(machine),
        }
    }

    /// Opens the device at `ordinal`.
    pub fn open(&self, ordinal: usize) -> Result<Device> {
        Device::open_with(&self.driver, ordinal)
    }

    /// Tells the simulator, which runs no PTX, what the kernel called `name` does.
    /// On a real GPU it does nothing.
    pub fn register_kernel(
        &self,
        name: &str,
        kernel: impl Fn(&mut Launch<'_>) + Send + Sync + 'static,
    ) {
        if let Some(machine) = self.machine() {
            machine.register_kernel(name, kernel);
        }
    }

    /// [`Machine::stand_in_for_kernel`]. On a real GPU it does nothing.
    pub fn stand_in_for_kernel(&self, name: &str, params: impl IntoIterator<Item = Touch<usize>>) {
        if let Some(machine) = self.machine() {
            machine.stand_in_for_kernel(name, params);
        }
    }

    /// [`Machine::stand_in_for_call`]. On a real GPU it does nothing.
    pub fn stand_in_for_call(
        &self,
        name: &str,
        stream: &Stream,
        ranges: impl IntoIterator<Item = Touch<(DevicePtr, usize)>>,
    ) -> Result<()> {
        self.machine().map_or(Ok(()), |machine| machine.stand_in_for_call(name, stream, ranges))
    }

    /// One line that names the first GPU, or says that it is simulated.
    pub fn describe(&self) -> Result<String> {
        let version = self.driver.version();
        Ok(match self.backend {
            Backend::Gpu => format!("{} (CUDA {version})", self.driver.device(0)?.name()?),
            Backend::Simulator(_) => format!("Running on the simulator (CUDA {version})"),
            Backend::StandIn(_) => {
                format!("No GPU found: running on the simulator (CUDA {version})")
            }
        })
    }

    /// The same driver behind a table of its own, and so with its own hook and open devices.
    #[cfg(feature = "driver")]
    pub(crate) fn rewired(self, wrap: impl FnOnce(DriverApi) -> DriverApi) -> Result<Self> {
        Self::new(wrap(self.driver.api().clone()), self.backend)
    }

    fn new(api: DriverApi, backend: Backend) -> Result<Self> {
        // SAFETY: the table is the real driver's or the simulator's, which follows `cuda.h` too.
        let made = Self { driver: unsafe { Driver::from_api(api)? }, backend };
        if let Some(machine) = made.machine() {
            machine.stand_in_for_host(&made.driver);
            machine.stand_in_for_nvml(&made.driver);
            machine.watch_placeholders_of(&made.driver);
        }
        Ok(made)
    }
}

fn real_driver() -> Result<Driver> {
    let driver = Driver::load()?;
    driver.device(0)?;
    Ok(driver)
}

/// A test that uses a simulated machine when a GPU was asked for has not tested that GPU.
pub(crate) fn report_if_pinned() {
    thread_local!(static IS_CHECKED: Cell<bool> = const { Cell::new(false) });
    let is_test = || thread::current().name().is_some_and(|name| name != "main");
    let wants_gpu = || setting("CUDA_TEST_DRIVER").is_ok_and(|it| it.as_deref() == Some("gpu"));
    if !IS_CHECKED.replace(true) && is_test() && wants_gpu() {
        skip::skip("pinned to the simulator")
    }
}

pub(crate) fn machine_from_env() -> Result<Machine> {
    skip::log("reads-sim-settings", "");
    let mut machine = Machine::builder();
    if let Some(text) = setting("CUDA_TEST_SIM")? {
        let parts = text
            .split_once('.')
            .and_then(|(major, minor)| Some((major.parse().ok()?, minor.parse().ok()?)));
        let version = parts.filter(|&(major, minor)| (12..=13).contains(&major) && minor < 100);
        let (major, minor) = version
            .ok_or_else(|| bad_setting("CUDA_TEST_SIM", &text, "a version from 12.0 to 13.x"))?;
        machine = machine.driver_version(DriverVersion::new(major, minor));
    }
    if let Some(text) = setting("CUDA_TEST_SIM_DEVICES")? {
        let count = text.parse().ok().filter(|count| (1..=16).contains(count));
        machine =
            machine.devices(count.ok_or_else(|| {
                bad_setting("CUDA_TEST_SIM_DEVICES", &text, "a count from 1 to 16")
            })?);
    }
    match setting("CUDA_TEST_SIM_WITHOUT")?.as_deref() {
        None => {}
        Some("peer-access") => machine = machine.without(Capability::PeerAccess),
        Some(other) => return Err(bad_setting("CUDA_TEST_SIM_WITHOUT", other, "`peer-access`")),
    }
    Ok(machine.build())
}

fn setting(name: &str) -> Result<Option<String>> {
    match env::var(name) {
        Ok(value) => Ok(Some(value.trim().to_ascii_lowercase()).filter(|value| !value.is_empty())),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(value)) => {
            Err(bad_setting(name, &value.to_string_lossy(), "text"))
        }
    }
}

fn bad_setting(name: &str, value: &str, expected: &str) -> Error {
    Error::new(ErrorKind::InvalidArgument, format!("{name} is {value:?}, but must be {expected}"))
}
