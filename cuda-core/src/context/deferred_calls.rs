//! Another library's calls that it queues only later, as NCCL does at the end of a group.

use std::cell::Cell;
use std::marker::PhantomData;

use crate::base::{Error, ErrorKind, Result};

thread_local! {
    static IS_OPEN: Cell<bool> = const { Cell::new(false) };
}

/// While this exists, its thread may have made such calls. Other threads wait for its loans, but it
/// cannot wait for its own, so it is refused whatever would have to.
pub(crate) struct DeferredCalls(PhantomData<*const ()>);

impl DeferredCalls {
    #[cfg(feature = "nccl")]
    pub(crate) fn open() -> Result<Self> {
        Self::refuse("another group")?;
        IS_OPEN.set(true);
        Ok(Self(PhantomData))
    }

    #[inline]
    pub(crate) fn refuse(what: &str) -> Result<()> {
        #[cold]
        fn refusal(what: &str) -> Error {
            let problem = format!("{what} must wait until this thread's NCCL group has ended");
            Error::of(ErrorKind::InUse, problem)
        }
        if IS_OPEN.get() { Err(refusal(what)) } else { Ok(()) }
    }
}

impl Drop for DeferredCalls {
    fn drop(&mut self) {
        IS_OPEN.set(false);
    }
}
