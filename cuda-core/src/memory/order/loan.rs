//! Lending a resource to another library, whose calls we cannot see begin or end.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;

use super::replay_lock::OwnedReplayGuard;
use crate::context::{DeferredCalls, Pass};

type LoanGuards = (Option<OwnedReplayGuard>, SmallVec<[Pass; 1]>);

thread_local! {
    static LOANS: RefCell<Vec<(u64, LoanGuards)>> = const { RefCell::new(Vec::new()) };
}

/// Keeps other threads' replays and sleeps off a resource while another library has its address.
/// It borrows nothing, so holding one lengthens no borrow.
#[derive(Debug)]
pub(crate) struct Loan(u64, PhantomData<*const ()>);

impl Loan {
    pub(super) fn new(guard: Option<OwnedReplayGuard>, passes: SmallVec<[Pass; 1]>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        _ = LOANS.try_with(|loans| loans.borrow_mut().push((id, (guard, passes))));
        Self(id, PhantomData)
    }

    /// Whether it still keeps sleeps off.
    #[cfg_attr(not(feature = "cudarc"), expect(dead_code))]
    pub(crate) fn is_held(&self) -> bool {
        LOANS.try_with(|loans| loans.borrow().iter().any(|(id, _)| *id == self.0)).unwrap_or(false)
    }

    /// For a call that waits for other threads, which may be waiting for these. The thread is in
    /// no call of the other library's then, unless it has a group open. That keeps its loans, and the
    /// call is refused.
    pub(crate) fn end_all_of_this_thread() {
        if DeferredCalls::refuse("ending a loan").is_ok() {
            drop(LOANS.try_with(RefCell::take));
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let ended = LOANS.try_with(|loans| {
            let mut loans = loans.borrow_mut();
            loans.iter().rposition(|(id, _)| *id == self.0).map(|at| loans.swap_remove(at))
        });
        drop(ended);
    }
}
