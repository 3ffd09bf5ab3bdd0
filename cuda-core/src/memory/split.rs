//! Owned parts of a buffer.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::DevicePtr;

use super::{Allocation, Buffer, Captured, Devices, Extent, FreeWhen, Freed, Owner, Readiness};
use crate::base::{Error, Rejected, Result, RwGuard};
use crate::graph::capture::Capture;
use crate::runtime::Stream;

/// Memory that has been split. It is freed with its last part, after the work on all of them.
pub(crate) struct Whole(Allocation);

impl Owner for Whole {
    fn free_when(&self) -> FreeWhen {
        FreeWhen::AtOnce
    }

    fn free(self: Arc<Self>, freed: Freed<'_>) -> Result<()> {
        for work in freed.users() {
            self.0.resource().note_use_of_part(work);
        }
        Ok(())
    }

    fn note_new_user(&self, stream: &Stream) {
        self.0.note_new_user(stream);
    }

    fn is_slow(&self) -> bool {
        self.0.owner().is_some_and(|owner| owner.is_slow())
    }

    fn into_whole(self: Arc<Self>) -> Option<Arc<Self>> {
        Some(self)
    }

    fn devices(&self) -> Option<Devices> {
        Some(self.0.devices())
    }

    fn is_shared(&self) -> bool {
        self.0.owner().is_some_and(|owner| owner.is_shared())
    }

    fn admit_discard(&self) -> bool {
        self.0.admit_discard()
    }

    fn host_address(&self, address: DevicePtr) -> DevicePtr {
        self.0.host_address().byte_add((address.as_raw() - self.0.start().as_raw()) as usize)
    }
}

impl<T: Pod> Buffer<T> {
    /// Cuts the buffer into buffers of the given lengths, from its start. Elements that are left
    /// over are in none of them.
    ///
    /// Each part is ordered by itself, so threads and streams may write different ones at once. The
    /// memory is freed with the last of them. A part is aligned only as its offset makes it.
    ///
    /// It works in a capture too, where the parts of a temporary are temporaries.
    ///
    /// ```
    /// # let stream = cuda_test_utils::stream();
    /// let slab = stream.upload(&[1u32, 2, 3, 4, 5, 6])?;
    /// let parts = slab.split([1, 2, 3])?;
    /// assert_eq!(stream.download(&parts[1])?, [2, 3]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// The lengths add up to more than the buffer's, or [`ErrorKind::InUse`](crate::ErrorKind::InUse)
    /// while a graph holds it, other than the one being captured. The buffer comes back with the error.
    pub fn split(
        self,
        lens: impl IntoIterator<Item = usize>,
    ) -> Result<Vec<Self>, Rejected<Box<Self>>> {
        let lens = Vec::from_iter(lens);
        let resource = self.allocation.resource();
        let is_forked = resource.origin().driver().is_forked();
        let capture = if is_forked { None } else { Captured::holder_of(resource) };
        match self.prepare_split(&lens, capture.as_deref()) {
            Ok(_recording) => Ok(self.into_parts(lens, capture.as_deref())),
            Err(error) => Err(Rejected { error, value: Box::new(self) }),
        }
    }

    /// Like [`Buffer::split`], into the elements before `middle` and the rest.
    pub fn split_at(self, middle: usize) -> Result<(Self, Self), Rejected<Box<Self>>> {
        let rest = self.len.saturating_sub(middle);
        let mut parts = self.split([middle, rest])?;
        Ok((parts.remove(0), parts.remove(0)))
    }

    /// If an open capture holds the buffer, the guard keeps that open.
    fn prepare_split<'c>(
        &self,
        lens: &[usize],
        capture: Option<&'c Capture>,
    ) -> Result<Option<RwGuard<'c>>> {
        let total: u128 = lens.iter().map(|&len| len as u128).sum();
        if total > self.len as u128 {
            let problem = format!("parts of {total} elements in all do not fit in {}", self.len);
            return Err(Error::invalid(problem));
        }
        self.allocation.undo_discard()?;
        let recording = capture.map(Capture::enter).transpose()?;
        match recording {
            Some(_) => self.allocation.resource().prepare_split_in_capture()?,
            None => self.allocation.resource().prepare_split()?,
        }
        Ok(recording)
    }

    fn into_parts(self, lens: Vec<usize>, capture: Option<&Capture>) -> Vec<Self> {
        let allocation = self.allocation;
        // The parts of a temporary are temporaries, and are freed in its capture.
        let origin = match allocation.origin().capture().zip(capture) {
            Some((maker, holder)) if std::ptr::eq(&**maker, holder) => allocation.origin().clone(),
            _ => allocation.resource().home(),
        };
        let kind = allocation.kind();
        let start = allocation.start();
        // Parts of a part go back to the first whole, so that no chain of owners grows.
        let (whole, part) = match allocation.owner().and_then(Owner::into_whole) {
            Some(whole) => (whole, Some(allocation)),
            None => (Arc::new(Whole(allocation)), None),
        };
        let source = part.as_ref().unwrap_or(&whole.0).resource();
        let mut ranges = Vec::with_capacity(lens.len());
        let mut offset = 0;
        let cut = |len: usize| {
            let bytes = offset..offset + len * size_of::<T>();
            let extent = Extent { address: start.byte_add(offset), bytes: bytes.len(), kind };
            offset = bytes.end;
            // SAFETY: the parts lie apart in memory that the owner keeps, and nothing else can use
            // that. Each is ordered after the earlier uses before it is handed out.
            let allocation =
                unsafe { Allocation::owned(&origin, extent, Readiness::Idle, whole.clone()) };
            allocation.resource().inherit(source, bytes.clone());
            ranges.push(bytes);
            Self::from_allocation(allocation, len).expect("a part holds whole elements")
        };
        let parts = Vec::from_iter(lens.into_iter().map(cut));
        if let Some(capture) = capture {
            let resources = parts.iter().map(|part| part.allocation.resource());
            capture.used.add_parts(source, &Vec::from_iter(resources.zip(ranges)));
        }
        parts
    }
}
