use std::ffi::{CStr, c_char, c_int};
use std::fmt;

use cuda_sys::{CUdevice, CUuuid};

use crate::{DeviceAttribute, Driver, ErrorKind, Result};

/// A GPU. It owns nothing but a share in its driver.
///
/// ```
/// # let rig = cuda_test_utils::rig();
/// # let driver = rig.driver();
/// let device = driver.device(0)?;
/// println!("{} is a {}", device.uuid()?, device.compute_capability()?);
/// assert_eq!(device.attribute(cuda_driver::DeviceAttribute::WarpSize)?, 32);
/// # Ok::<(), cuda_driver::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Device {
    driver: Driver,
    id: DeviceId,
}

static_assertions::assert_impl_all!(Device: Send, Sync);

/// Names a device within this process. Between processes, use its [`Uuid`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId(pub(crate) CUdevice);

impl DeviceId {
    /// The device's position among those that the process can see.
    pub fn ordinal(self) -> usize {
        self.0 as usize
    }
}

/// Names a device on any machine. It prints as `nvidia-smi` prints a GPU's, which for a MIG instance
/// begins with `MIG` instead.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Uuid(pub [u8; 16]);

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GPU")?;
        self.0.iter().enumerate().try_for_each(|(index, byte)| {
            let dash = if matches!(index, 0 | 4 | 6 | 8 | 10) { "-" } else { "" };
            write!(f, "{dash}{byte:02x}")
        })
    }
}

/// A GPU's architecture, such as 9.0 for Hopper.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ComputeCapability {
    /// The 9 of 9.0.
    pub major: u32,
    /// The 0 of 9.0.
    pub minor: u32,
}

impl fmt::Display for ComputeCapability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

impl Driver {
    /// How many devices the process can see.
    pub fn device_count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        unsafe { call!(self, cuDeviceGetCount(&mut count))? };
        Ok(count as usize)
    }

    /// The device at `ordinal`.
    pub fn device(&self, ordinal: usize) -> Result<Device> {
        let mut raw = 0;
        let ordinal = c_int::try_from(ordinal).unwrap_or(c_int::MAX);
        // SAFETY: `raw` is writable.
        unsafe { call!(self, cuDeviceGet(&mut raw, ordinal))? };
        Ok(Device::from_raw(self, raw))
    }
}

impl Device {
    /// From a raw device. The driver refuses calls on one that does not exist.
    pub fn from_raw(driver: &Driver, raw: CUdevice) -> Self {
        Self { driver: driver.clone(), id: DeviceId(raw) }
    }

    /// The raw device.
    pub fn as_raw(&self) -> CUdevice {
        self.id.0
    }

    /// The driver that sees this device.
    #[inline]
    pub fn driver(&self) -> &Driver {
        &self.driver
    }

    /// The device's name within this process.
    pub fn id(&self) -> DeviceId {
        self.id
    }

    /// The product name.
    pub fn name(&self) -> Result<String> {
        // SAFETY: `text` has room for `len` bytes.
        read_text(|text, len| unsafe { call!(&self.driver, cuDeviceGetName(text, len, self.id.0)) })
    }

    /// The PCI address, as `domain:bus:device.function`.
    pub fn pci_bus_id(&self) -> Result<String> {
        // SAFETY: `text` has room for `len` bytes.
        read_text(|text, len| unsafe {
            call!(&self.driver, cuDeviceGetPCIBusId(text, len, self.id.0))
        })
    }

    /// The device's name between processes.
    pub fn uuid(&self) -> Result<Uuid> {
        let mut raw = CUuuid::default();
        // SAFETY: `raw` is writable.
        unsafe { call!(&self.driver, cuDeviceGetUuid_v2(&mut raw, self.id.0))? };
        Ok(Uuid(raw.bytes.map(|byte| byte.to_ne_bytes()[0])))
    }

    /// The size of the device's memory, in bytes.
    pub fn total_memory(&self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: `bytes` is writable.
        unsafe { call!(&self.driver, cuDeviceTotalMem_v2(&mut bytes, self.id.0))? };
        Ok(bytes)
    }

    /// The value of one attribute.
    pub fn attribute(&self, attribute: DeviceAttribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: `value` is writable.
        unsafe {
            call!(&self.driver, cuDeviceGetAttribute(&mut value, attribute.as_raw(), self.id.0))?;
        }
        Ok(value)
    }

    /// A yes-or-no attribute. One that is newer than the driver is `false`.
    pub fn supports(&self, attribute: DeviceAttribute) -> Result<bool> {
        match self.attribute(attribute) {
            Err(error) if error.kind() == ErrorKind::InvalidValue => Ok(false),
            value => Ok(value? != 0),
        }
    }

    /// The two attributes that name the architecture.
    pub fn compute_capability(&self) -> Result<ComputeCapability> {
        Ok(ComputeCapability {
            major: self.attribute(DeviceAttribute::ComputeCapabilityMajor)?.unsigned_abs(),
            minor: self.attribute(DeviceAttribute::ComputeCapabilityMinor)?.unsigned_abs(),
        })
    }

    /// Whether this device can be given access to `peer`'s memory.
    pub fn can_access_peer(&self, peer: DeviceId) -> Result<bool> {
        let mut can = 0;
        // SAFETY: `can` is writable.
        unsafe { call!(&self.driver, cuDeviceCanAccessPeer(&mut can, self.id.0, peer.0))? };
        Ok(can != 0)
    }
}

fn read_text(fill: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<String> {
    const ROOM: usize = 256;
    let mut text = [0u8; ROOM + 1];
    fill(text.as_mut_ptr().cast(), ROOM as c_int)?;
    Ok(text_before_nul(&text))
}

pub(crate) fn text_before_nul(bytes: &[u8]) -> String {
    String::from_utf8_lossy(CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes)).into()
}
