use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use bytemuck::Pod;
use cuda_driver::DevicePtr;

use super::{Access, Allocation, Buffer, Use};
use crate::base::{Error, MemoryKind, Result};
use crate::runtime::Stream;

/// Part of a buffer, borrowed for reading. Operations take `&buffer` wherever they take a view.
///
/// Views stay on the thread that made them, since ordering is tracked for the buffer as a whole.
/// Share the buffer between threads instead, and slice it on each.
///
/// ```
/// # let stream = cuda_test_utils::stream();
/// let words = stream.upload(&[0x0403_0201u32, 0x0807_0605])?;
/// let bytes = words.slice(1..)?.cast::<u8>()?;
/// assert_eq!(stream.download(bytes)?, [5, 6, 7, 8]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
pub struct View<'a, T> {
    allocation: &'a Allocation,
    address: DevicePtr,
    len: usize,
    element: PhantomData<*const T>,
}

/// Part of a buffer, borrowed for writing. Operations take `&mut buffer` wherever they take one.
///
/// ```
/// # let stream = cuda_test_utils::stream();
/// let mut buffer = stream.upload(&[1u8, 2, 3, 4])?;
/// let (front, back) = buffer.view_mut().split_at(2)?;
/// stream.copy(&back, front)?;
/// assert_eq!(stream.download(&buffer)?, [3, 4, 3, 4]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug)]
pub struct ViewMut<'a, T>(View<'a, T>);

static_assertions::assert_not_impl_any!(View<'static, u8>: Send, Sync);
static_assertions::assert_not_impl_any!(ViewMut<'static, u8>: Send, Sync, Clone);

impl<'a, T: Pod> View<'a, T> {
    #[inline]
    pub(crate) fn whole(buffer: &'a Buffer<T>) -> Self {
        let Buffer { allocation, len, .. } = buffer;
        Self { allocation, address: allocation.start(), len: *len, element: PhantomData }
    }

    /// The elements are those of an earlier view of `allocation`.
    #[inline]
    pub(crate) fn within(allocation: &'a Allocation, address: DevicePtr, len: usize) -> Self {
        Self { allocation, address, len, element: PhantomData }
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte. To use it from another library, see [`Stream::acquire`].
    #[inline]
    pub fn address(&self) -> DevicePtr {
        self.allocation.resource().expose();
        self.address
    }

    /// Where the memory lives.
    pub fn kind(&self) -> MemoryKind {
        self.allocation.kind()
    }

    /// Part of this view. A range out of bounds is an error.
    #[inline]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        // Wide enough that `..=usize::MAX` cannot wrap.
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&start) => start as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        if start > end || end > self.len as u128 {
            return Err(out_of_bounds(start, end, self.len));
        }
        let address = self.address.byte_add(start as usize * size_of::<T>());
        Ok(Self { address, len: (end - start) as usize, ..self })
    }

    /// The same bytes as elements of `U`, if they divide evenly and are aligned for it.
    pub fn cast<U: Pod>(self) -> Result<View<'a, U>> {
        let bytes = self.byte_len();
        let name = std::any::type_name::<U>();
        let Some(len) =
            bytes.checked_div(size_of::<U>()).filter(|len| len * size_of::<U>() == bytes)
        else {
            return Err(Error::invalid(format!("{bytes} bytes are not a whole number of {name}")));
        };
        let address = self.address;
        if !address.is_aligned_to(align_of::<U>()) {
            return Err(Error::invalid(format!(
                "the address {address:?} is not aligned for {name}"
            )));
        }
        Ok(View { allocation: self.allocation, address, len, element: PhantomData })
    }

    #[inline]
    pub(crate) fn byte_len(&self) -> usize {
        self.len * size_of::<T>()
    }

    #[inline]
    pub(crate) fn allocation(&self) -> &'a Allocation {
        self.allocation
    }

    /// The first byte, for a use that is declared.
    #[inline]
    pub(crate) fn start(&self) -> DevicePtr {
        self.address
    }

    /// The read to declare. There is none if the buffer has no memory.
    #[inline]
    pub(crate) fn access(&self) -> Option<Access<'a>> {
        let access = Access::read(self.allocation, self.address, self.byte_len());
        (self.allocation.size() > 0).then_some(access)
    }
}

#[cold]
fn out_of_bounds(start: u128, end: u128, len: usize) -> Error {
    Error::invalid(format!("the range {start}..{end} is out of bounds for a length of {len}"))
}

impl<'a, T: Pod> ViewMut<'a, T> {
    #[inline]
    pub(crate) fn allocation(&self) -> &'a Allocation {
        self.0.allocation
    }

    #[inline]
    pub(crate) fn whole(buffer: &'a mut Buffer<T>) -> Self {
        Self(View::whole(buffer))
    }

    /// Nothing else can use the view's allocation for as long as the result exists.
    pub(crate) fn of_exclusive(view: View<'a, T>) -> Self {
        Self(view)
    }

    /// The buffer stays borrowed mutably for as long as the result is used.
    pub(crate) fn into_view(self) -> View<'a, T> {
        self.0
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The first byte. To use it from another library, see [`Stream::acquire_mut`].
    #[inline]
    pub fn address(&self) -> DevicePtr {
        self.0.address()
    }

    /// Where the memory lives.
    pub fn kind(&self) -> MemoryKind {
        self.0.kind()
    }

    /// The same elements, to read.
    #[inline]
    pub fn view(&self) -> View<'_, T> {
        self.0
    }

    /// The same elements, for a shorter time, so that this view can be used again.
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut(self.0)
    }

    /// Part of this view. A range out of bounds is an error.
    #[inline]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self)
    }

    /// The elements before `middle`, and the rest. Writes to the two on different streams are
    /// still ordered one after the other.
    pub fn split_at(self, middle: usize) -> Result<(Self, Self)> {
        Ok((Self(self.0.slice(..middle)?), Self(self.0.slice(middle..)?)))
    }

    /// The same bytes as elements of `U`, if they divide evenly and are aligned for it.
    pub fn cast<U: Pod>(self) -> Result<ViewMut<'a, U>> {
        self.0.cast().map(ViewMut)
    }

    /// The first byte, for a use that is declared.
    #[inline]
    pub(crate) fn start(&self) -> DevicePtr {
        self.0.address
    }

    /// The write to declare. There is none if the buffer has no memory.
    #[inline]
    pub(crate) fn access(&self) -> Option<Access<'a>> {
        self.0.access().map(|access| access.with_usage(Use::Write))
    }
}

impl Stream {
    /// Orders this stream to read `source`, and returns its address, for a call to another library.
    ///
    /// Queue that work on this stream before the buffer's next use or drop, which then waits for it.
    /// A replay is a use, and so is a sleep: keep other threads from those until the work is queued.
    pub fn acquire<'a, T: Pod>(&self, source: impl Into<View<'a, T>>) -> Result<DevicePtr> {
        let source = source.into();
        self.acquire_access(source.access()).map(|()| source.start())
    }

    /// Like [`Stream::acquire`], for work that writes.
    pub fn acquire_mut<'a, T: Pod>(&self, target: impl Into<ViewMut<'a, T>>) -> Result<DevicePtr> {
        let target = target.into();
        self.acquire_access(target.access()).map(|()| target.start())
    }
}

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<'_, T> {}

impl<T> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "View([{}; {}] at {:?})", std::any::type_name::<T>(), self.len, self.address)
    }
}

impl<'a, T: Pod> From<&'a Buffer<T>> for View<'a, T> {
    #[inline]
    fn from(buffer: &'a Buffer<T>) -> Self {
        buffer.view()
    }
}

impl<'a, T: Pod> From<&'a ViewMut<'_, T>> for View<'a, T> {
    #[inline]
    fn from(view: &'a ViewMut<'_, T>) -> Self {
        view.view()
    }
}

impl<'a, T: Pod> From<&'a mut Buffer<T>> for ViewMut<'a, T> {
    #[inline]
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        buffer.view_mut()
    }
}

impl<'a, T: Pod> From<&'a mut ViewMut<'_, T>> for ViewMut<'a, T> {
    #[inline]
    fn from(view: &'a mut ViewMut<'_, T>) -> Self {
        view.view_mut()
    }
}
