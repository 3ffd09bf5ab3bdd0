//! What all owning handles share: each undoes its own call, exactly once.

use crate::{Context, Result};

/// A raw driver object and the call that ends it.
pub(crate) trait Destroy: Copy {
    /// # Safety
    /// The caller owns `self`, which belongs to `context`, and never uses it again.
    unsafe fn destroy(self, context: &Context) -> Result<()>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Ownership {
    Owned,
    Borrowed,
}

#[derive(Debug)]
pub(crate) struct Handle<R: Destroy> {
    raw: R,
    context: Context,
    ownership: Ownership,
}

// SAFETY: driver objects are not tied to a thread, and the driver locks those that may be shared.
// The ones that it does not lock (graphs) are only ever used through `&mut`.
unsafe impl<R: Destroy> Send for Handle<R> {}
// SAFETY: as above.
unsafe impl<R: Destroy> Sync for Handle<R> {}

impl<R: Destroy> Handle<R> {
    /// # Safety
    /// `raw` is live, belongs to `context`, and nothing else will destroy it.
    pub(crate) unsafe fn owned(context: &Context, raw: R) -> Self {
        Self { raw, context: context.clone(), ownership: Ownership::Owned }
    }

    /// # Safety
    /// `raw` belongs to `context` and outlives the handle.
    pub(crate) unsafe fn borrowed(context: &Context, raw: R) -> Self {
        Self { raw, context: context.clone(), ownership: Ownership::Borrowed }
    }

    #[inline]
    pub(crate) fn raw(&self) -> R {
        self.raw
    }

    #[inline]
    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    /// Gives the object up without destroying it.
    pub(crate) fn disown(&mut self) -> R {
        self.ownership = Ownership::Borrowed;
        self.raw
    }

    pub(crate) fn close(&mut self) -> Result<()> {
        if self.ownership == Ownership::Borrowed {
            return Ok(());
        }
        // SAFETY: the object was ours, and `disown` makes this the only attempt.
        unsafe { self.disown().destroy(&self.context) }
    }
}

impl<R: Destroy> Drop for Handle<R> {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            self.context.driver().report_drop_error(&error);
        }
    }
}

/// Writes `context` and `close` for a type with a `handle` field. Given the raw type, it also
/// writes the conversions to and from it, which give any other fields the values listed.
macro_rules! handle_methods {
    () => {
        /// The context that this handle keeps alive.
        #[inline]
        pub fn context(&self) -> &$crate::Context {
            self.handle.context()
        }

        /// Does what dropping does, and returns the error that dropping sends to the hook.
        pub fn close(mut self) -> $crate::Result<()> {
            self.handle.close()
        }
    };
    ($raw:ty $(, $field:ident: $value:expr)*) => {
        handle_methods!();

        /// The raw handle, which stays owned by `self`.
        #[inline]
        pub fn as_raw(&self) -> $raw {
            self.handle.raw()
        }

        /// Gives up ownership. The caller destroys the raw handle, and keeps its context alive.
        pub fn into_raw(mut self) -> $raw {
            self.handle.disown()
        }

        /// Takes ownership of a raw handle.
        ///
        /// # Safety
        /// `raw` is live, belongs to `context`, and nothing else will destroy it.
        pub unsafe fn from_raw(context: &$crate::Context, raw: $raw) -> Self {
            // SAFETY: the caller's promise is the same.
            let handle = unsafe { $crate::handle::Handle::owned(context, raw) };
            Self { handle $(, $field: $value)* }
        }

        /// Uses a raw handle that someone else owns and will destroy.
        ///
        /// # Safety
        /// `raw` belongs to `context` and outlives the result.
        pub unsafe fn borrow_raw(context: &$crate::Context, raw: $raw) -> Self {
            // SAFETY: the caller's promise is the same.
            let handle = unsafe { $crate::handle::Handle::borrowed(context, raw) };
            Self { handle $(, $field: $value)* }
        }
    };
}

/// Names the call that destroys a raw handle type.
macro_rules! destroyed_by {
    ($raw:ty, $name:ident) => {
        impl $crate::handle::Destroy for $raw {
            unsafe fn destroy(self, context: &$crate::Context) -> $crate::Result<()> {
                // SAFETY: the caller owns the object and never uses it again.
                unsafe { call_in!(context, $name(self)) }
            }
        }
    };
}
