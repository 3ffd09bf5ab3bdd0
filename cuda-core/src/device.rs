use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use cuda_driver::{
    ComputeCapability, Context, DeviceAttribute, DeviceId, Driver, Location, MemoryInfo, Uuid,
};

use crate::gpu::{Gpu, WeakGpu};
use crate::resource::DefaultResource;
use crate::stream::PoolsMade;
use crate::sync::lock;
use crate::transfer::Staging;
use crate::{Error, ErrorKind, Result};

/// An open GPU, in its primary context. Clones are cheap, and equal.
///
/// ```
/// # let device = cuda_test_utils::device();
/// println!("{} has {} bytes free", device.name()?, device.memory_info()?.free);
/// let stream = device.new_stream()?;
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<Open>);

struct Open {
    default_resource: OnceLock<DefaultResource>,
    staging: OnceLock<Staging>,
    gpu: Gpu,
}

static_assertions::assert_impl_all!(Device: Send, Sync);

/// Lets every part of a program that opens a device share one default arena.
static OPEN: Mutex<Vec<Known>> = Mutex::new(Vec::new());

struct Known {
    identity: Identity,
    device: Weak<Open>,
    /// A resource keeps this past the device's last handle, and must still recognise its streams.
    gpu: WeakGpu,
    pools_made: PoolsMade,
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
        let identity = (std::ptr::from_ref(driver.api()).addr(), context.as_raw().addr());
        let mut open = lock(&OPEN);
        open.retain(|known| known.gpu.is_alive());
        let known = open.iter().find(|known| known.identity == identity);
        if let Some(same) = known.and_then(|known| known.device.upgrade()) {
            return Ok(Self(same));
        }
        let gpu = known.and_then(|known| known.gpu.upgrade());
        let sibling = open.iter().find(|known| known.identity.0 == identity.0);
        let pools_made = sibling.map(|known| known.pools_made.clone()).unwrap_or_default();
        let device = Arc::new(Open {
            default_resource: OnceLock::new(),
            staging: OnceLock::new(),
            gpu: gpu.unwrap_or_else(|| Gpu::new(context, pools_made.clone())),
        });
        open.retain(|known| known.identity != identity);
        let gpu = device.gpu.downgrade();
        open.push(Known { identity, device: Arc::downgrade(&device), gpu, pools_made });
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

    /// Free and total memory, across all processes.
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        Ok(self.context().memory_info()?)
    }

    /// Waits for all work on the device, other libraries' included.
    ///
    /// # Errors
    /// [`ErrorKind::Capture`] while a capture is open, which the wait would ruin.
    pub fn synchronize(&self) -> Result<()> {
        if self.gpu().drain()? {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Capture, "a device cannot be synchronised during a capture"))
    }

    /// The driver, which has its version and the hook for errors in drops.
    #[inline]
    pub fn driver(&self) -> &Driver {
        self.gpu().driver()
    }

    /// The context, for use with the layers below.
    #[inline]
    pub fn context(&self) -> &Context {
        self.gpu().context()
    }

    #[inline]
    pub(crate) fn gpu(&self) -> &Gpu {
        &self.0.gpu
    }

    pub(crate) fn staging(&self) -> &Staging {
        self.0.staging.get_or_init(|| Staging::new(self.gpu()))
    }

    /// Chosen at first use, since on some devices it is a pool.
    #[inline]
    pub(crate) fn default_resource(&self) -> Result<&DefaultResource> {
        match self.0.default_resource.get() {
            Some(resource) => Ok(resource),
            None => self.choose_default_resource(),
        }
    }

    /// The default resource, if it has been used yet.
    #[inline]
    pub(crate) fn chosen_resource(&self) -> Option<&DefaultResource> {
        self.0.default_resource.get()
    }

    #[cold]
    fn choose_default_resource(&self) -> Result<&DefaultResource> {
        let resource = DefaultResource::choose(self)?;
        Ok(self.0.default_resource.get_or_init(|| resource))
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
