//! Reserved addresses, and mapping memory at them.

use std::sync::Arc;

use cuda_driver::{Access, Context, DevicePtr, Location, Mapping, PhysicalMemory, Reservation};

use crate::base::{Error, Result};
use crate::fit::{Span, overlap};

/// What one place may do with some memory.
pub(crate) type Grant = (Location, Access);

/// Reservations in address order.
#[derive(Debug, Clone, Default)]
pub(crate) struct Addresses(Vec<Arc<Reservation>>);

pub(crate) fn span_of(mapping: &Mapping) -> Span {
    let start = mapping.address().as_raw();
    start..start + mapping.size() as u64
}

fn reserved_span(reservation: &Reservation) -> Span {
    reservation.address().as_raw()..reservation.end().as_raw()
}

impl From<Reservation> for Addresses {
    fn from(reservation: Reservation) -> Self {
        Self(vec![Arc::new(reservation)])
    }
}

impl Addresses {
    pub(crate) fn start(&self) -> DevicePtr {
        self.0.first().map_or(DevicePtr::NULL, |first| first.address())
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.iter().map(|reservation| reservation.size()).sum()
    }

    pub(crate) fn add(&mut self, reservation: Reservation) -> Span {
        let span = reserved_span(&reservation);
        self.0.insert(self.first_past(span.start), Arc::new(reservation));
        span
    }

    /// These and the `bytes` that follow them, or `None` if something else is there.
    pub(crate) fn extended(
        &self,
        context: &Context,
        bytes: usize,
    ) -> cuda_driver::Result<Option<Self>> {
        let mut extended = self.clone();
        let end = self.0.last().map(|last| last.end());
        let added = extended.add(Reservation::reserve(context, bytes, 0, end)?);
        Ok((Some(DevicePtr::from_raw(added.start)) == end).then_some(extended))
    }

    fn first_past(&self, address: u64) -> usize {
        self.0.partition_point(|reservation| reservation.end().as_raw() <= address)
    }

    /// Splits `span` where reservations meet, since a mapping belongs to one of them.
    pub(crate) fn split(&self, span: Span) -> impl Iterator<Item = Span> {
        let parts = self.0[self.first_past(span.start)..].iter();
        parts
            .map(move |whole| overlap(&span, &reserved_span(whole)))
            .take_while(|it| !it.is_empty())
    }

    /// Maps `memories` end to end from `start` on, and grants access in one call.
    pub(crate) fn map(
        &self,
        start: DevicePtr,
        memories: impl IntoIterator<Item = cuda_driver::Result<Arc<PhysicalMemory>>>,
        grants: &[Grant],
    ) -> Result<MappedRun> {
        let mut run = MappedRun::default();
        let mut address = start.as_raw();
        for memory in memories {
            let reservation = self.0.get(self.first_past(address));
            let reservation = reservation.filter(|it| it.address().as_raw() <= address);
            let reservation = reservation.ok_or_else(|| Error::invalid("no address is left"))?;
            let offset = (address - reservation.address().as_raw()) as usize;
            let mapping = Mapping::map(reservation, offset, &memory?)?;
            address = span_of(&mapping).end;
            run.0.push(mapping);
        }
        run.set_access(grants).map(|()| run)
    }

    /// Takes out the reservations that `is_unused` picks.
    pub(crate) fn split_off(&mut self, mut is_unused: impl FnMut(Span) -> bool) -> Self {
        Self(self.0.extract_if(.., |reservation| is_unused(reserved_span(reservation))).collect())
    }
}

pub(crate) enum ReplaceError {
    Unchanged(Error),
    /// The old mappings could not be put back either. The run ends where they began.
    CutShort(Error),
}

/// Mappings end to end. Dropping it unmaps them, so no work may be using them then.
#[derive(Debug, Default)]
pub(crate) struct MappedRun(Vec<Mapping>);

impl MappedRun {
    pub(crate) fn start(&self) -> DevicePtr {
        self.0.first().map_or(DevicePtr::NULL, Mapping::address)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.last().map_or(0, |last| (span_of(last).end - self.start().as_raw()) as usize)
    }

    pub(crate) fn span(&self) -> Span {
        self.start().as_raw()..self.start().as_raw() + self.bytes() as u64
    }

    /// Maps `memories`, which are as large, in place of the mappings from `first` on. No work uses
    /// those. `prepare` gets the new ones, and if it fails the old are put back.
    pub(crate) fn replace(
        &mut self,
        addresses: &Addresses,
        first: usize,
        memories: &[Arc<PhysicalMemory>],
        grants: &[Grant],
        prepare: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<(), ReplaceError> {
        let after = Self(self.0.split_off(first + memories.len()));
        let start = self.0[first].address();
        let old = &self.0[first..];
        let old = Vec::from_iter(old.iter().map(|mapping| mapping.physical().clone()));
        let map = |memories: &[_]| addresses.map(start, memories.iter().cloned().map(Ok), grants);
        let outcome = self.truncate(first).map_err(ReplaceError::Unchanged).and_then(|()| {
            let (run, outcome) = match map(memories).and_then(|new| prepare(&new).map(|()| new)) {
                Ok(new) => (new, Ok(())),
                Err(error) => match map(&old) {
                    Ok(old) => (old, Err(ReplaceError::Unchanged(error))),
                    Err(_) => return Err(ReplaceError::CutShort(error)),
                },
            };
            self.append(run);
            outcome
        });
        if !matches!(outcome, Err(ReplaceError::CutShort(_))) {
            self.append(after);
        }
        outcome
    }

    pub(crate) fn mappings(&self) -> &[Mapping] {
        &self.0
    }

    pub(crate) fn set_access(&self, grants: &[Grant]) -> Result<()> {
        super::grant(&self.0, grants)
    }

    /// Adds a run that starts where this one ends.
    pub(crate) fn append(&mut self, mut next: Self) {
        let ends = self.0.last().zip(next.0.first());
        assert!(ends.is_none_or(|(last, next)| span_of(last).end == span_of(next).start));
        self.0.append(&mut next.0);
    }

    /// Keeps the first `count`, by one call. On failure all are kept.
    pub(crate) fn truncate(&mut self, count: usize) -> Result<()> {
        Ok(Mapping::truncate_run(&mut self.0, count)?)
    }

    pub(crate) fn into_mappings(mut self) -> Vec<Mapping> {
        std::mem::take(&mut self.0)
    }
}

impl Drop for MappedRun {
    fn drop(&mut self) {
        // One call is far faster than one for each. If it fails, each mapping tries alone.
        _ = self.truncate(0);
    }
}
