//! Where the errors that a `Drop` cannot return are sent.

use std::cell::{Cell, RefCell};
use std::error::Error as StdError;
use std::io::Write;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Driver, Error, ErrorKind, callback, closing};

type Hook = Arc<dyn Fn(&(dyn StdError + 'static)) + Send + Sync>;

thread_local! {
    static IN_HOOK: Cell<bool> = const { Cell::new(false) };
    /// How many [`PostponedErrors`] this thread has.
    static POSTPONEMENTS: Cell<usize> = const { Cell::new(0) };
    /// Whether `POSTPONED` has any. It is cheaper to read, since it has no destructor.
    static HAS_POSTPONED: Cell<bool> = const { Cell::new(false) };
    static POSTPONED: RefCell<Vec<(Hook, Box<dyn StdError>)>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub(crate) struct DropHook {
    hook: Mutex<Option<Hook>>,
    has_heard_of_loss: AtomicBool,
}

impl DropHook {
    fn lock(&self) -> MutexGuard<'_, Option<Hook>> {
        self.hook.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Once a context is lost, every drop fails in the same way.
    fn is_old_news(&self, error: &(dyn StdError + 'static)) -> bool {
        let mut causes = std::iter::successors(Some(error), |&error| error.source());
        causes.any(|cause| cause.downcast_ref().is_some_and(Error::is_context_lost))
            && self.has_heard_of_loss.swap(true, Ordering::Relaxed)
    }
}

fn call(hook: &Hook, error: &(dyn StdError + 'static)) {
    let was_in_hook = IN_HOOK.replace(true);
    callback::contain(catch_unwind(AssertUnwindSafe(|| hook(error))));
    IN_HOOK.set(was_in_hook);
}

fn print(error: &dyn StdError) {
    _ = writeln!(std::io::stderr(), "ferrule: error in a drop: {error}");
}

impl Driver {
    /// Sends the errors raised while dropping this driver's handles to `hook`.
    ///
    /// Without a hook, each goes to stderr. A hook hears of a lost context once. Nothing is
    /// reported once the driver has shut down, or in a forked child. A panic in the hook goes no
    /// further, and an error that the hook itself causes goes to stderr.
    pub fn set_drop_hook(&self, hook: impl Fn(&(dyn StdError + 'static)) + Send + Sync + 'static) {
        let previous = self.drop_hook().lock().replace(Arc::new(hook));
        self.drop_hook().has_heard_of_loss.store(false, Ordering::Relaxed);
        drop(previous);
    }

    /// Reports an error that a `Drop` cannot return. For layers built on this crate.
    #[cold]
    pub fn report_drop_error(&self, error: &(dyn StdError + 'static)) {
        let ours = error.downcast_ref::<Error>();
        if ours.is_some_and(|error| error.kind() == ErrorKind::ShutDown) || self.is_forked() {
            return;
        }
        if ours.is_some_and(|error| closing::divert(error.clone().into()).is_none())
            || self.drop_hook().is_old_news(error)
        {
            return;
        }
        let Some(hook) = self.drop_hook().lock().clone().filter(|_| !IN_HOOK.get()) else {
            return print(error);
        };
        if POSTPONEMENTS.get() == 0 {
            return call(&hook, error);
        }
        let kept = ours.map_or_else(|| error.to_string().into(), |error| error.clone().into());
        HAS_POSTPONED.set(true);
        if POSTPONED.try_with(|postponed| postponed.borrow_mut().push((hook, kept))).is_err() {
            print(error);
        }
    }

    /// For cuda-core. Like [`Driver::report_drop_error`], for an error that [`Driver::close_any`] may return.
    #[doc(hidden)]
    #[cold]
    pub fn raise_drop_error(&self, error: Box<dyn StdError + Send + Sync>) {
        let left = if error.is::<Error>() { Some(error) } else { closing::divert(error) };
        if let Some(error) = left {
            self.report_drop_error(&*error);
        }
    }
}

/// Keeps the drop hook from running on this thread, which holds a lock that the hook might want. The
/// errors are reported when the thread's last one of these is dropped.
#[derive(Debug)]
#[must_use]
#[doc(hidden)]
pub struct PostponedErrors(PhantomData<*const ()>);

impl PostponedErrors {
    /// Postpones errors from now on.
    #[inline]
    pub fn begin() -> Self {
        POSTPONEMENTS.set(POSTPONEMENTS.get() + 1);
        Self(PhantomData)
    }
}

impl Drop for PostponedErrors {
    #[inline]
    fn drop(&mut self) {
        #[cold]
        fn report() {
            HAS_POSTPONED.set(false);
            for (hook, error) in POSTPONED.try_with(RefCell::take).unwrap_or_default() {
                call(&hook, &*error);
            }
        }
        if POSTPONEMENTS.replace(POSTPONEMENTS.get() - 1) == 1 && HAS_POSTPONED.get() {
            report();
        }
    }
}
