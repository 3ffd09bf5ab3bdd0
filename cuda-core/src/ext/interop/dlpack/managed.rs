//! Ownership of a tensor in transit.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use super::DataType;
use super::abi::{self, Description, Legacy, Versioned};
use crate::base::{Error, ErrorKind, Result};
use crate::context::Gate;
use crate::runtime::Stream;

/// A DLPack tensor, with the stream that may use it. Dropping it calls the producer's deleter.
#[derive(Debug)]
pub struct ManagedTensor {
    raw: Owned,
    stream: Stream,
    /// Of the arena that it came from, so that importing it here gives a buffer that can sleep.
    pub(super) gate: Option<Arc<Gate>>,
    /// Whether a graph of ours had a conflicting use of it, which an import would know nothing of.
    pub(super) is_in_graph: bool,
}

static_assertions::assert_impl_all!(ManagedTensor: Send, Sync);

#[derive(Debug)]
struct Owned(NonNull<Versioned>);

// SAFETY: the struct is only read, and DLPack lets any thread call its deleter.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        let raw = self.0.as_ptr();
        // SAFETY: the tensor is ours, and every version has its deleter in this place.
        unsafe { (*raw).deleter.into_iter().for_each(|deleter| deleter(raw)) }
    }
}

struct OwnedLegacy(NonNull<Legacy>);

// SAFETY: as for `Owned`.
unsafe impl Send for OwnedLegacy {}

impl Drop for OwnedLegacy {
    fn drop(&mut self) {
        let raw = self.0.as_ptr();
        // SAFETY: the tensor is ours.
        unsafe { (*raw).deleter.into_iter().for_each(|deleter| deleter(raw)) }
    }
}

/// A C struct, and what keeps its pointers valid. The two share an address.
#[repr(C)]
struct Parcel<H, K> {
    header: H,
    _kept: K,
}

impl<H, K: Send + 'static> Parcel<H, K> {
    fn send(header: H, kept: K) -> NonNull<H> {
        NonNull::from(Box::leak(Box::new(Self { header, _kept: kept }))).cast()
    }

    /// # Safety
    /// `header` is null, or came from [`Parcel::send`] and is not used again.
    unsafe extern "C" fn delete(header: *mut H) {
        if !header.is_null() {
            // SAFETY: the caller vouches for the box.
            drop(unsafe { Box::from_raw(header.cast::<Self>()) });
        }
    }
}

fn non_null<H>(raw: *mut c_void) -> Result<NonNull<H>> {
    NonNull::new(raw.cast()).ok_or_else(|| Error::invalid("the DLPack tensor is a null pointer"))
}

impl ManagedTensor {
    /// # Safety
    /// As [`ManagedTensor::from_raw`], of `description` for as long as `kept` lives.
    pub(super) unsafe fn pack<K: Send + 'static>(
        description: Description,
        flags: u64,
        kept: K,
        stream: &Stream,
    ) -> Self {
        let header = Versioned {
            version: abi::VERSION,
            owner: std::ptr::null_mut(),
            deleter: Some(Parcel::<_, K>::delete),
            flags,
            description,
        };
        Self {
            raw: Owned(Parcel::send(header, kept)),
            stream: stream.clone(),
            gate: None,
            is_in_graph: false,
        }
    }

    /// Takes over a `DLManagedTensorVersioned`, which Python passes in a capsule named
    /// `dltensor_versioned`.
    ///
    /// # Errors
    /// `raw` is null, or its major version is not 1. Its deleter has then been called.
    ///
    /// # Safety
    /// - `raw` is a valid tensor that nothing else will delete, and any thread may delete it.
    /// - The producer has ordered `stream` after its own work on the tensor.
    /// - Nothing else writes the memory from the tensor's lowest element to its highest while this
    ///   crate uses it, or reads it while this crate writes.
    pub unsafe fn from_raw(raw: *mut c_void, stream: &Stream) -> Result<Self> {
        let raw = Owned(non_null(raw)?);
        // SAFETY: every version begins with its number.
        let abi::Version { major, minor } = unsafe { (*raw.0.as_ptr()).version };
        if major != abi::VERSION.major {
            let reason = format!("the tensor is of DLPack {major}.{minor}, but only 1.x is known");
            return Err(Error::of(ErrorKind::NotSupported, reason));
        }
        Ok(Self { raw, stream: stream.clone(), gate: None, is_in_graph: false })
    }

    /// Takes over an unversioned `DLManagedTensor`, whose capsule is named `dltensor`.
    ///
    /// # Errors
    /// `raw` is null.
    ///
    /// # Safety
    /// As [`ManagedTensor::from_raw`].
    pub unsafe fn from_legacy_raw(raw: *mut c_void, stream: &Stream) -> Result<Self> {
        let legacy = OwnedLegacy(non_null(raw)?);
        // SAFETY: the caller vouches for the tensor, which is kept.
        Ok(unsafe { Self::pack(legacy.0.as_ref().description, 0, legacy, stream) })
    }

    /// A `DLManagedTensorVersioned`. The consumer uses it on [`ManagedTensor::stream`], or orders
    /// that stream after its work, and then calls its deleter once.
    #[must_use = "the tensor leaks unless its deleter is called"]
    pub fn into_raw(self) -> *mut c_void {
        std::mem::ManuallyDrop::new(self.raw).0.as_ptr().cast()
    }

    /// Like [`ManagedTensor::into_raw`], as a `DLManagedTensor` for consumers before DLPack 1.
    ///
    /// # Errors
    /// The tensor is read-only, which that format cannot say.
    pub fn into_legacy_raw(self) -> Result<*mut c_void> {
        if self.is_read_only() {
            let reason = "a read-only tensor needs a consumer of DLPack 1 or later";
            return Err(Error::of(ErrorKind::NotSupported, reason));
        }
        let header = Legacy {
            description: *self.description(),
            owner: std::ptr::null_mut(),
            deleter: Some(Parcel::<_, Owned>::delete),
        };
        Ok(Parcel::send(header, self.raw).as_ptr().cast())
    }

    /// The stream that is ordered after the producer's work.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The type of the elements, which tells what to import it as.
    pub fn data_type(&self) -> DataType {
        self.description().data_type
    }

    /// Whether the producer forbids writes.
    pub fn is_read_only(&self) -> bool {
        self.header().flags & abi::READ_ONLY != 0
    }

    /// DLPack's device type and device number, which is what `__dlpack_device__` returns.
    pub fn device(&self) -> (i32, i32) {
        (self.description().device_type, self.description().device_id)
    }

    pub(super) fn description(&self) -> &Description {
        &self.header().description
    }

    fn header(&self) -> &Versioned {
        // SAFETY: the struct is ours, and of the version that we know.
        unsafe { self.raw.0.as_ref() }
    }
}
