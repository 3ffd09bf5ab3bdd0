//! The public face of a simulated machine.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Mutex};

use cuda_driver::{Driver, GpuProcess, HostMemory};
use cuda_sys::DriverApi;

use super::call::{Binder, Shared};
use super::model::memory::Place;
use super::{CallLog, Finding, Launch, Leak, MachineBuilder, Usage, driver, lock};

/// A simulated host with its GPUs and their driver. Clones are the same machine.
///
/// Machines share nothing, not even a thread's current context, so each test can have its own.
///
/// ```
/// let machine = cuda_test_utils::sim::Machine::new();
/// machine.register_kernel("double", |launch| {
///     let (address, len) = (launch.param::<u64>(0), launch.param::<u32>(1));
///     let doubled: Vec<f32> =
///         launch.read::<f32>(address, len as usize).iter().map(|x| x * 2.0).collect();
///     launch.write(address, &doubled);
/// });
/// // Run the code under test on `machine.api()`, and then:
/// assert_eq!(machine.findings(), []);
/// assert_eq!(machine.leaks(), []);
/// ```
#[derive(Clone)]
pub struct Machine {
    shared: Arc<Shared>,
    calls: Arc<CallLog>,
    api: DriverApi,
}

static_assertions::assert_impl_all!(Machine: Send, Sync);

impl Machine {
    /// A machine with the defaults of [`MachineBuilder`].
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// Starts to describe a machine.
    pub fn builder() -> MachineBuilder {
        MachineBuilder::default()
    }

    pub(crate) fn from_builder(config: MachineBuilder) -> Self {
        let version = config.version;
        let shared = Arc::new(Shared::new(config));
        let calls = Arc::new(CallLog::new());
        // SAFETY: the table checks each stand-in against its symbol's signature, and the binder
        // never lets a call through to a symbol that has none.
        let api = unsafe { DriverApi::from_resolver(|symbol| driver::resolve(symbol, version)) };
        let api = api.with_interceptor(Arc::new(Binder(shared.clone())));
        Self { shared, api: api.with_interceptor(calls.clone()), calls }
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    /// The machine's driver. It keeps the machine alive.
    pub fn api(&self) -> DriverApi {
        crate::test_driver::report_if_pinned();
        self.api.clone()
    }

    pub(crate) fn watch_placeholders_of(&self, driver: &cuda_driver::Driver) {
        let shared = self.shared.clone();
        driver.watch_placeholders(move |handle, is_placeholder| {
            if let Some(physical) = lock(&shared.state).physicals.get_mut(&handle) {
                physical.is_placeholder = is_placeholder;
            }
        });
    }

    /// The log of every call made through [`api`](Self::api), which can also fail them.
    pub fn calls(&self) -> &Arc<CallLog> {
        &self.calls
    }

    /// Says what the kernel called `name` does, in any module. The simulator does not run PTX,
    /// and refuses to launch a kernel that has not been registered.
    ///
    /// The name is the kernel's symbol, or its C++ name: `ops::sum<float>`, or `ops::sum` for every
    /// instance of the template. The closest one counts.
    ///
    /// `kernel` runs once for the whole grid, when its stream gets there, with the machine locked:
    /// it must not use the machine or wait for a thread that does. A panic is a fault.
    pub fn register_kernel(
        &self,
        name: &str,
        kernel: impl Fn(&mut Launch<'_>) + Send + Sync + 'static,
    ) {
        lock(&self.shared.state).kernels.insert(intern(name), Arc::new(kernel));
    }

    /// The faults noticed so far, up to 1,000. All queued work that can run does so first.
    pub fn findings(&self) -> Vec<Finding> {
        let mut state = lock(&self.shared.state);
        state.run_all();
        state.findings.clone()
    }

    /// Like [`findings`](Self::findings), and forgets them.
    pub fn take_findings(&self) -> Vec<Finding> {
        let mut state = lock(&self.shared.state);
        state.run_all();
        std::mem::take(&mut state.findings)
    }

    /// Everything that the program holds, and what it left for a context's destruction to clear
    /// away. Empty once a context has been lost to a fault, when nothing can be given back.
    pub fn leaks(&self) -> Vec<Leak> {
        let state = lock(&self.shared.state);
        if state.has_lost_context {
            return Vec::new();
        }
        state.inventory().into_iter().chain(state.abandoned.iter().cloned()).collect()
    }

    /// The memory, address space and objects in use now.
    pub fn usage(&self) -> Usage {
        lock(&self.shared.state).usage()
    }

    /// How many descriptors that this machine exported, or copies of them, this process has open.
    pub fn open_descriptors(&self) -> usize {
        lock(&self.shared.state).exports.open().len()
    }

    /// Has `driver` list this process, and one more that stands for all others.
    pub(crate) fn stand_in_for_nvml(&self, driver: &Driver) {
        // Linux gives no process this id.
        const OTHER_ID: u32 = 1 << 22;
        let shared = self.shared.clone();
        driver.set_process_probe(move |_| {
            let taken = lock(&shared.state).space.device_taken as usize;
            let own = GpuProcess::new(std::process::id(), None, None);
            let other = GpuProcess::new(OTHER_ID, Some("another program".into()), Some(taken));
            Ok([own].into_iter().chain((taken > 0).then_some(other)).collect())
        });
    }

    /// Has `driver` take the host's figures from this machine. Unless that has a limit or an
    /// integrated GPU, there are none.
    pub(crate) fn stand_in_for_host(&self, driver: &Driver) {
        let MachineBuilder { host_limit, integrated, .. } = lock(&self.shared.state).config;
        if host_limit.is_none() && integrated.is_none() {
            return driver.set_host_memory_probe(|| None);
        }
        let shared = self.shared.clone();
        driver.set_host_memory_probe(move || {
            let space = &lock(&shared.state).space;
            let available = match integrated {
                Some(_) => space.available(Place::Device(0)).saturating_sub(space.host_used),
                None => space.available(Place::Host),
            };
            let room = host_limit.map_or(u64::MAX, |limit| limit.saturating_sub(space.host_used));
            Some(HostMemory {
                available: available as usize,
                allowed: room.min(available) as usize,
            })
        });
    }

    /// Has other processes hold this much of each device, from now on.
    pub fn set_memory_of_other_processes(&self, bytes: usize) {
        lock(&self.shared.state).space.device_taken = bytes as u64;
    }

    /// Changes how much address space may be reserved in all, as `RLIMIT_AS` would.
    pub fn set_address_space_budget(&self, bytes: usize) {
        lock(&self.shared.state).space.budget = bytes as u64;
    }
}

/// Kernel names label every access, so each distinct name is kept for the life of the process.
pub(crate) fn intern(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut names = lock(&NAMES);
    names.get(name).copied().unwrap_or_else(|| {
        let name: &'static str = String::from(name).leak();
        names.insert(name);
        name
    })
}

impl Default for Machine {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Machine").finish_non_exhaustive()
    }
}
