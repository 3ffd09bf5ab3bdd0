//! Budgets that are paid for in advance.

use std::sync::Arc;

use super::account::{Charge, Funding};
use super::holding::Form;
use super::request::Request;
use super::{Budget, Holding, Taker};
use crate::base::{Error, Result};
use crate::spill::SpillStore;

/// Ends a reservation when its last handle goes. Buffers do not hold it.
pub(super) struct ReservationEnd {
    holding: Arc<Holding>,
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
        Ok(self.reservation(self.request(bytes, None).now()?, Taker::of_call(None)))
    }

    /// Like [`Budget::reserve`], and [waits](#waiting) for the room.
    pub async fn reserve_async(&self, bytes: usize) -> Result<Self> {
        let charge = self.request(bytes, None).in_turn().await?;
        Ok(self.reservation(charge, Taker::of_task(None).await))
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

    fn reservation(&self, charge: Charge<'_>, taker: Taker) -> Self {
        let account = self.account.child(charge.keep(), Funding::Prepaid);
        let holding = Holding::new(&account, Form::Reservation, taker, None);
        let mut reservation = self.with_account(account);
        reservation.leases.push(Arc::new(ReservationEnd { holding, store: self.store().cloned() }));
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
        let account = self.holding.account();
        if account.family().driver.is_forked() {
            return;
        }
        account.end_reservation();
        if let Some(store) = &self.store {
            store.note_reservation_ended(account.id());
        }
        account.wake_waiters();
    }
}
