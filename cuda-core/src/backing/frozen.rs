//! The addresses of a device whose contents cannot change, so that a backup need copy them once.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use cuda_driver::{DevicePtr, Driver};

use crate::base::{Mutex, Rank};
use crate::fit::Span;

/// By start.
#[derive(Debug)]
pub(crate) struct FrozenSpans {
    spans: Mutex<BTreeMap<u64, Weak<FrozenSpan>>>,
    driver: Driver,
}

/// It is frozen for as long as this exists. A backup knows it again by its weak references.
#[derive(Debug)]
pub(crate) struct FrozenSpan {
    pub(super) span: Span,
    list: Arc<FrozenSpans>,
}

impl FrozenSpans {
    pub(super) fn new(driver: &Driver) -> Arc<Self> {
        Arc::new(Self {
            spans: Mutex::new(Rank::FrozenSpans, BTreeMap::new()),
            driver: driver.clone(),
        })
    }

    pub(crate) fn add(self: &Arc<Self>, start: DevicePtr, bytes: usize) -> Arc<FrozenSpan> {
        let span = start.as_raw()..start.as_raw() + bytes as u64;
        let frozen = Arc::new(FrozenSpan { span, list: self.clone() });
        if bytes > 0 {
            self.spans.lock().insert(start.as_raw(), Arc::downgrade(&frozen));
        }
        frozen
    }

    /// Those that lie within `span`, in order.
    pub(crate) fn within(&self, span: &Span) -> Vec<(Span, Weak<FrozenSpan>)> {
        let found = Vec::from_iter(self.spans.lock().range(span.clone()).map(|(_, it)| it.clone()));
        let with_span = |frozen: Weak<FrozenSpan>| Some((frozen.upgrade()?.span.clone(), frozen));
        found.into_iter().filter_map(with_span).filter(|(it, _)| it.end <= span.end).collect()
    }
}

impl Drop for FrozenSpan {
    fn drop(&mut self) {
        if let Ok(mut spans) = self.list.spans.lock_unless_forked(&self.list.driver)
            && spans.get(&self.span.start).is_some_and(|listed| std::ptr::eq(listed.as_ptr(), self))
        {
            spans.remove(&self.span.start);
        }
    }
}
