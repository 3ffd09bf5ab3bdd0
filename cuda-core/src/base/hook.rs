//! Calling the user's code from inside ours.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::holds_lock;

thread_local! {
    /// The addresses of the hooks that this thread is inside.
    static RUNNING: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn is_in_hook() -> bool {
    RUNNING.try_with(|running| !running.borrow().is_empty()).unwrap_or(false)
}

/// Calls `hook` through `call`. It is `None` if the hook panics, or if this thread is inside that
/// hook already, or is ending.
pub(crate) fn call_hook<H: ?Sized, R>(hook: &Arc<H>, call: impl FnOnce(&H) -> R) -> Option<R> {
    debug_assert!(!holds_lock(), "a hook was called under a lock");
    let address = Arc::as_ptr(hook).addr();
    let entered = RUNNING.try_with(|running| {
        let mut running = running.borrow_mut();
        (!running.contains(&address)).then(|| running.push(address))
    });
    entered.ok().flatten()?;
    let outcome = catch_unwind(AssertUnwindSafe(|| call(hook)));
    _ = RUNNING.try_with(|running| running.borrow_mut().pop());
    outcome.ok()
}
