//! Budgets that are paid for in advance.

use std::sync::Arc;

use super::account::{Charge, Funding};
use super::request::Request;
use super::{Budget, BudgetAccount};
use crate::base::{Error, Result};
use crate::spill::SpillStore;

/// Ends a reservation when its last handle goes. Buffers do not hold it.
pub(super) struct ReservationEnd {
    account: Arc<BudgetAccount>,
    store: Option<SpillStore>,
}

impl<R> Budget<R> {
    /// Charges `bytes` now, and returns a budget that only its holder can spend them from. When its
    /// last clone or child is dropped, what its buffers do not hold comes back.
    ///
    /// Under a [`SpillStore`], no request that fits in it fails while any buffer can be spilled.
    /// While other jobs read its spillable buffers, it grows to make up for them. With no store it is
    /// only a share of the budget, and the resource may still run out.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfMemory`](crate::ErrorKind) if this budget or one above it lacks the room.
    pub fn reserve(&self, bytes: usize) -> Result<Self> {
        Ok(self.reservation(self.request(bytes, None).now()?))
    }

    /// Like [`Budget::reserve`], and [waits](#waiting) for the room.
    ///
    /// A job that has a reservation gets more with [`Budget::grow_async`]. A second reservation would
    /// be taken for another job's, so the wait could be for the job itself.
    pub async fn reserve_async(&self, bytes: usize) -> Result<Self> {
        Ok(self.reservation(self.request(bytes, None).in_turn().await?))
    }

    /// Adds `bytes` to a reservation.
    ///
    /// # Errors
    /// As [`Budget::reserve`], or [`ErrorKind::InvalidArgument`](crate::ErrorKind) if this is no
    /// reservation.
    pub fn grow(&self, bytes: usize) -> Result<()> {
        self.account.raise_limit(self.growth(bytes)?.now()?);
        Ok(())
    }

    /// Like [`Budget::grow`], and [waits](#waiting) for the room.
    pub async fn grow_async(&self, bytes: usize) -> Result<()> {
        self.account.raise_limit(self.growth(bytes)?.in_turn().await?);
        Ok(())
    }

    /// Gives back up to `bytes` that a reservation has not spent, and says how much that was. Any other
    /// budget has nothing to give.
    pub fn shrink(&self, bytes: usize) -> usize {
        self.account.family().driver.settle();
        self.account.lower_limit(bytes)
    }

    fn reservation(&self, charge: Charge<'_>) -> Self {
        let account = self.account.child(charge.keep(), Funding::Prepaid);
        let mut reservation = Self { account: account.clone(), ..self.clone() };
        reservation.leases.push(Arc::new(ReservationEnd { account, store: self.store().cloned() }));
        reservation
    }

    fn growth(&self, bytes: usize) -> Result<Request<'_>> {
        let refusal = || Error::invalid("only a reservation can grow; make one with `reserve`");
        let account = self.account.reserved_from().ok_or_else(refusal)?;
        Ok(Request { account, growing: Some(&self.account), ..self.request(bytes, None) })
    }
}

impl Drop for ReservationEnd {
    fn drop(&mut self) {
        if self.account.family().driver.is_forked() {
            return;
        }
        self.account.end_reservation();
        if let Some(store) = &self.store {
            store.note_reservation_ended(self.account.id());
        }
        self.account.wake_waiters();
    }
}
