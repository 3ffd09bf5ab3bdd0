//! The header that travels with exported descriptors. `docs/sharing.md` has its layout.

use std::fmt;

use cuda_driver::{ShareHandle, Uuid};

use crate::base::{Error, ErrorKind, Result};

/// The version of the header that this crate writes and reads.
pub(super) const VERSION: u16 = 1;
/// The length of a header in bytes.
pub(super) const HEADER_LEN: usize = 128;
/// The most descriptors in one export. A virtual buffer needs one for each chunk.
pub(super) const MAX_DESCRIPTORS: usize = 4096;
/// The largest size that a header may claim, 16 TiB.
pub(super) const MAX_BYTES: u64 = 1 << 44;

const MAGIC: [u8; 4] = *b"FRLX";
/// The magic, the version and the length, which every later version starts with too.
pub(super) const PREFIX_LEN: usize = 8;
pub(super) const NO_HANDLE: ShareHandle = ShareHandle([0; 64]);

/// What was exported.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ExportKind {
    /// A [`Pool`](crate::Pool).
    Pool = 1,
    /// A [`Buffer`](crate::Buffer) of an exported pool.
    PoolBuffer = 2,
    /// An [`Event`](crate::Event).
    Event = 3,
    /// A [`VirtualBuffer`](crate::VirtualBuffer).
    VirtualBuffer = 4,
    /// `safetensors::Weights`: their memory, and each tensor's name, type and shape.
    Weights = 5,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Device = 1,
    Host = 2,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Header {
    pub(super) kind: ExportKind,
    pub(super) place: Place,
    pub(super) descriptors: u32,
    pub(super) device: Uuid,
    /// A buffer's length, or a pool's cap.
    pub(super) bytes: u64,
    pub(super) chunk_size: u64,
    /// Tells the exporting process from others.
    pub(super) process: u64,
    /// Tells a pool from the exporter's others.
    pub(super) pool: u64,
    pub(super) handle: ShareHandle,
}

impl fmt::Display for ExportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pool => "a pool",
            Self::PoolBuffer => "a pool's buffer",
            Self::Event => "an event",
            Self::VirtualBuffer => "a virtual buffer",
            Self::Weights => "a set of weights",
        })
    }
}

pub(super) fn malformed(problem: impl fmt::Display) -> Error {
    Error::invalid(format!("the export is malformed: {problem}"))
}

/// Reads fields from the front of a header.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn next<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (field, rest) =
            self.0.split_first_chunk().ok_or_else(|| malformed("its header is truncated"))?;
        self.0 = rest;
        Ok(*field)
    }

    fn prefix(&mut self) -> Result<()> {
        if self.next()? != MAGIC {
            return Err(malformed("it does not start with FRLX"));
        }
        let version = u16::from_le_bytes(self.next()?);
        let len = u16::from_le_bytes(self.next()?);
        if version != VERSION {
            let problem = format!("the export has version {version}, but only {VERSION} is known");
            return Err(Error::of(ErrorKind::NotSupported, problem));
        }
        if usize::from(len) != HEADER_LEN {
            return Err(malformed(format!("its header's length is {len}, not {HEADER_LEN}")));
        }
        Ok(())
    }
}

impl Header {
    pub(super) fn encode(&self) -> Vec<u8> {
        [
            &MAGIC[..],
            &VERSION.to_le_bytes(),
            &(HEADER_LEN as u16).to_le_bytes(),
            &(self.kind as u16).to_le_bytes(),
            &(self.place as u16).to_le_bytes(),
            &self.descriptors.to_le_bytes(),
            &self.device.0,
            &self.bytes.to_le_bytes(),
            &self.chunk_size.to_le_bytes(),
            &self.process.to_le_bytes(),
            &self.pool.to_le_bytes(),
            &self.handle.0,
        ]
        .concat()
    }

    /// Lets a reader refuse another version before it waits for bytes that may never come.
    pub(super) fn check_prefix(prefix: &[u8]) -> Result<()> {
        Fields(prefix).prefix()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        let mut fields = Fields(bytes);
        fields.prefix()?;
        let header = Self {
            kind: match u16::from_le_bytes(fields.next()?) {
                1 => ExportKind::Pool,
                2 => ExportKind::PoolBuffer,
                3 => ExportKind::Event,
                4 => ExportKind::VirtualBuffer,
                5 => ExportKind::Weights,
                other => return Err(malformed(format!("its kind, {other}, is unknown"))),
            },
            place: match u16::from_le_bytes(fields.next()?) {
                1 => Place::Device,
                2 => Place::Host,
                other => return Err(malformed(format!("its place, {other}, is unknown"))),
            },
            descriptors: u32::from_le_bytes(fields.next()?),
            device: Uuid(fields.next()?),
            bytes: u64::from_le_bytes(fields.next()?),
            chunk_size: u64::from_le_bytes(fields.next()?),
            process: u64::from_le_bytes(fields.next()?),
            pool: u64::from_le_bytes(fields.next()?),
            handle: ShareHandle(fields.next()?),
        };
        if !fields.0.is_empty() {
            return Err(malformed(format!("{} bytes follow its header", fields.0.len())));
        }
        header.check().map(|()| header)
    }

    /// Holds the fields against the limits, and against each other.
    pub(super) fn check(&self) -> Result<()> {
        let Self { kind, bytes, chunk_size, descriptors, .. } = *self;
        let size = bytes.max(chunk_size);
        if size > MAX_BYTES {
            return Err(malformed(format!("its size of {size} is past the limit of {MAX_BYTES}")));
        }
        if descriptors as usize > MAX_DESCRIPTORS {
            let problem =
                format!("{descriptors} descriptors are past the limit of {MAX_DESCRIPTORS}");
            return Err(malformed(problem));
        }
        // A field that a kind does not use is zero.
        let no_handle = self.handle == NO_HANDLE;
        let no_pool = self.pool == 0;
        let needed = match kind {
            ExportKind::Pool if no_handle && chunk_size == 0 => 1,
            ExportKind::PoolBuffer if bytes > 0 && chunk_size == 0 => 0,
            ExportKind::Event if no_pool && size == 0 && self.place == Place::Device => 0,
            ExportKind::VirtualBuffer if no_handle && no_pool && chunk_size > 0 => {
                bytes.div_ceil(chunk_size)
            }
            // The last descriptor lists the tensors.
            ExportKind::Weights if no_handle && no_pool && chunk_size > 0 => {
                bytes.div_ceil(chunk_size) + 1
            }
            _ => return Err(malformed(format!("its fields are not those of {kind}"))),
        };
        if u64::from(descriptors) != needed {
            return Err(malformed(format!(
                "it counts {descriptors} descriptors, but {kind} of {bytes} bytes needs {needed}"
            )));
        }
        Ok(())
    }
}
