//! Names for allocations.

use std::cell::RefCell;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

thread_local! {
    static TAG: RefCell<Option<Arc<str>>> = const { RefCell::new(None) };
}

/// A tag names no device, so it is formatted while any has a recorder.
static RECORDERS: AtomicUsize = AtomicUsize::new(0);

/// One recorder's place in that count.
pub(super) struct TagsWanted(());

impl TagsWanted {
    pub(super) fn new() -> Self {
        RECORDERS.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for TagsWanted {
    fn drop(&mut self) {
        RECORDERS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Runs `work`, and tags the buffers that this thread allocates meanwhile. An inner tag replaces an
/// outer one.
///
/// If no recorder is running when this is called, the tag is not even formatted.
pub fn with_tag<R>(tag: impl Display, work: impl FnOnce() -> R) -> R {
    struct OuterTag(Option<Arc<str>>);

    impl Drop for OuterTag {
        fn drop(&mut self) {
            replace(self.0.take());
        }
    }

    let _outer = (RECORDERS.load(Ordering::Relaxed) > 0)
        .then(|| OuterTag(replace(Some(tag.to_string().into()))));
    work()
}

// Both do nothing while the thread's locals are being destroyed.
fn replace(tag: Option<Arc<str>>) -> Option<Arc<str>> {
    TAG.try_with(|current| current.replace(tag)).ok().flatten()
}

pub(super) fn current() -> Option<Arc<str>> {
    TAG.try_with(|current| current.borrow().clone()).ok().flatten()
}
