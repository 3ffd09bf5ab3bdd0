use crate::handle::{Destroy, Handle};
use crate::{Context, DevicePtr, Result};

/// A range of addresses, with no memory behind it until some is mapped.
///
/// ```
/// # let device = cuda_test_utils::device();
/// # let context = device.context();
/// let range = cuda_driver::Reservation::reserve(context, 1 << 30, 0, None)?;
/// assert_eq!(range.end(), range.address().byte_add(1 << 30));
/// # Ok::<(), cuda_driver::Error>(())
/// ```
#[derive(Debug)]
pub struct Reservation {
    handle: Handle<Reserved>,
}

static_assertions::assert_impl_all!(Reservation: Send, Sync);

#[derive(Debug, Clone, Copy)]
struct Reserved {
    address: DevicePtr,
    bytes: usize,
}

impl Destroy for Reserved {
    unsafe fn destroy(self, context: &Context) -> Result<()> {
        // SAFETY: the caller owns exactly this range.
        unsafe { call!(context.driver(), cuMemAddressFree(self.address.as_raw(), self.bytes)) }
    }
}

impl Reservation {
    extent_methods!(Reserved);

    /// Reserves `bytes`, a multiple of the granularity. An `alignment` of zero means the default.
    ///
    /// A `hint` that cannot be met is no error: compare it with [`Reservation::address`].
    pub fn reserve(
        context: &Context,
        bytes: usize,
        alignment: usize,
        hint: Option<DevicePtr>,
    ) -> Result<Self> {
        context.driver().destroy_due_pools();
        let (mut raw, hint) = (0, hint.unwrap_or_default().as_raw());
        // SAFETY: `raw` is writable, and the range that it receives is ours alone.
        unsafe {
            call!(context.driver(), cuMemAddressReserve(&mut raw, bytes, alignment, hint, 0))?;
            Ok(Self::from_raw(context, DevicePtr::from_raw(raw), bytes))
        }
    }

    /// The address just past the range.
    pub fn end(&self) -> DevicePtr {
        self.address().byte_add(self.size())
    }
}
