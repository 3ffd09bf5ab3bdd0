use std::fmt;
use std::sync::{Arc, OnceLock, Weak};

use cuda_driver::{
    ComputeCapability, Context, DeviceAttribute, DeviceId, Driver, Function, Location, MemoryInfo,
    Uuid,
};

use crate::alloc::DefaultResource;
use crate::arena::SharedGraphHeap;
use crate::backing::Staging;
use crate::base::{Error, ErrorKind, Mutex, Rank, Result};
use crate::context::{DeferredDrop, DeviceState, DriverState, HostLink, WeakDeviceState};

/// An open GPU, in its primary context. Clones are cheap, and equal.
///
/// ```
/// # let device = cuda_test_utils::device();
/// println!("{} has {} bytes free", device.name()?, device.memory_info()?.free);
/// let stream = device.new_stream()?;
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<OpenDevice>);

struct OpenDevice {
    made_at_first_use: MadeAtFirstUse,
    staging: Arc<Staging>,
    gpu: DeviceState,
}

#[derive(Default)]
pub(crate) struct MadeAtFirstUse {
    /// On some devices it is a pool, which opening a device must not make.
    pub(crate) default_resource: OnceLock<DefaultResource>,
    /// The arena of graphs' temporaries.
    pub(crate) graph_heap: SharedGraphHeap,
    /// The kernel that steers conditional nodes.
    pub(crate) condition_setter: OnceLock<DeferredDrop<Function>>,
}

static_assertions::assert_impl_all!(Device: Send, Sync);

/// Lets every part of a program that opens a device share one default arena.
static OPEN: Mutex<Vec<Known>> = Mutex::new(Rank::Devices, Vec::new());

struct Known {
    identity: Identity,
    device: Weak<OpenDevice>,
    /// A resource keeps this past the device's last handle, and must still recognise its streams.
    gpu: WeakDeviceState,
    /// What a callback dropped keeps this, and is freed when the driver is next used.
    shared: Weak<DriverState>,
}

/// The addresses of a driver's table and of a context. Comparing these, rather than the devices,
/// never keeps another thread's device open past its last drop.
type Identity = (usize, usize);

impl Device {
    /// Opens the GPU at `ordinal` with the system's driver. It touches no pool.
    ///
    /// While a device is open, opening it again returns the same one.
    ///
    /// # Errors
    /// [`ErrorKind::NoDriver`], [`ErrorKind::NoDevice`] or [`ErrorKind::DriverTooOld`].
    pub fn open(ordinal: usize) -> Result<Self> {
        Self::open_with(&Driver::load()?, ordinal)
    }

    /// Like [`Device::open`], with a driver of your choice, such as a simulated one.
    pub fn open_with(driver: &Driver, ordinal: usize) -> Result<Self> {
        let context = driver.device(ordinal)?.primary_context()?;
        let host_link = HostLink::of(context.device())?;
        let identity = (std::ptr::from_ref(driver.api()).addr(), context.as_raw().addr());
        let mut open = OPEN.lock();
        open.retain(|known| known.shared.strong_count() > 0);
        let known = open.iter().find(|known| known.identity == identity);
        if let Some(same) = known.and_then(|known| known.device.upgrade()) {
            drop(open);
            same.gpu.shared().run_deferred();
            return Ok(Self(same));
        }
        let gpu = known.and_then(|known| known.gpu.upgrade()).unwrap_or_else(|| {
            let mut siblings = open.iter().filter(|known| known.identity.0 == identity.0);
            let shared = siblings.find_map(|known| known.shared.upgrade());
            DeviceState::new(
                context,
                host_link,
                &shared.unwrap_or_else(|| DriverState::new(driver)),
            )
        });
        let staging = Arc::new(Staging::new(&gpu));
        let weak = gpu.downgrade();
        let shared = Arc::downgrade(gpu.shared());
        let device =
            Arc::new(OpenDevice { made_at_first_use: MadeAtFirstUse::default(), staging, gpu });
        open.retain(|known| known.identity != identity);
        open.push(Known { identity, device: Arc::downgrade(&device), gpu: weak, shared });
        drop(open);
        device.gpu.shared().run_deferred();
        Ok(Self(device))
    }

    /// How many GPUs the system's driver sees.
    pub fn count() -> Result<usize> {
        Ok(Driver::load()?.device_count()?)
    }

    /// The device's name within this process.
    pub fn id(&self) -> DeviceId {
        self.context().device().id()
    }

    /// The device, as a place for memory.
    pub fn location(&self) -> Location {
        self.gpu().location()
    }

    /// The product name.
    pub fn name(&self) -> Result<String> {
        Ok(self.context().device().name()?)
    }

    /// The device's name between processes.
    pub fn uuid(&self) -> Result<Uuid> {
        Ok(self.context().device().uuid()?)
    }

    /// The architecture.
    pub fn compute_capability(&self) -> Result<ComputeCapability> {
        Ok(self.context().device().compute_capability()?)
    }

    /// The value of one attribute.
    pub fn attribute(&self, attribute: DeviceAttribute) -> Result<i32> {
        Ok(self.context().device().attribute(attribute)?)
    }

    /// A yes-or-no attribute. One that is newer than the driver is `false`.
    pub fn supports(&self, attribute: DeviceAttribute) -> Result<bool> {
        Ok(self.context().device().supports(attribute)?)
    }

    /// Free and total memory, across all processes. On an integrated GPU, the page cache counts as free.
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        self.gpu().memory_info(&self.gpu().enter()?)
    }

    /// Waits for all work on the device, other libraries' included.
    ///
    /// # Errors
    /// [`ErrorKind::Capture`] while a capture is open, which the wait would ruin.
    /// [`ErrorKind::Aborted`] once for each piece of work that was, unless a stream has reported it.
    pub fn synchronize(&self) -> Result<()> {
        if self.gpu().synchronize(&self.gpu().enter()?)? {
            return self.gpu().report_failures();
        }
        Err(Error::of(ErrorKind::Capture, "a device cannot be synchronised during a capture"))
    }

    /// The driver, which has its version and the hook for errors in drops.
    #[inline]
    pub fn driver(&self) -> &Driver {
        self.gpu().driver()
    }

    /// The context, for use with the layers below.
    #[inline]
    pub fn context(&self) -> &Context {
        self.gpu().raw_context()
    }

    #[inline]
    pub(crate) fn gpu(&self) -> &DeviceState {
        &self.0.gpu
    }

    pub(crate) fn staging(&self) -> &Arc<Staging> {
        &self.0.staging
    }

    #[inline]
    pub(crate) fn made_at_first_use(&self) -> &MadeAtFirstUse {
        &self.0.made_at_first_use
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // What a callback dropped may be all that keeps the device now.
        self.gpu().shared().run_deferred();
    }
}

impl From<&Device> for Location {
    fn from(device: &Device) -> Self {
        device.location()
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.id().ordinal())
    }
}
