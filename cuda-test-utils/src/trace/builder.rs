//! Pairs frees with allocations, and numbers slots and streams.

use std::collections::hash_map::Entry;
use std::fmt::Display;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::allocations::FailedRequest;
use super::table::bad_row;
use super::usage::{Group, Origin, Reserved, Walk};
use super::{Failure, FailureCause, Op, ReadError, ReadErrorKind, Trace};

/// The most distinct streams that one trace may use.
const MAX_STREAMS: usize = 4096;

pub(super) struct Allocation<'a> {
    pub(super) bytes: usize,
    pub(super) stream: u64,
    pub(super) site: Option<&'a str>,
}

struct Live {
    slot: u32,
    bytes: usize,
    origin: Origin,
}

/// What only the last failure keeps.
struct FailureState {
    site: Option<String>,
    device_free: Option<usize>,
    reserved: Reserved,
    earlier_peak: usize,
}

#[derive(Default)]
pub(super) struct Builder {
    trace: Trace,
    live: FxHashMap<u64, Live>,
    live_bytes: usize,
    spare_slots: Vec<u32>,
    streams: FxHashMap<u64, u16>,
    site_groups: FxHashMap<Arc<str>, u32>,
    size_groups: FxHashMap<usize, u32>,
    last_failure: Option<FailureState>,
}

fn too_many(what: &str) -> ReadError {
    ReadError::new(ReadErrorKind::TooLarge, format_args!("over 2^32 {what}"))
}

impl Builder {
    pub(super) fn starting_with(reserved: Reserved) -> Self {
        let mut builder = Self::default();
        builder.trace.first_reserved = reserved;
        builder
    }

    pub(super) fn steps(&self) -> usize {
        self.trace.ops.len()
    }

    /// `label` is `id` as the input spells it.
    pub(super) fn alloc(
        &mut self,
        id: u64,
        label: impl Display,
        Allocation { bytes, stream, site }: Allocation<'_>,
        is_private: bool,
    ) -> Result<(), ReadError> {
        let stream = self.stream(stream)?;
        let origin = Origin { group: self.group(site, bytes)?, is_private };
        let Entry::Vacant(entry) = self.live.entry(id) else {
            return Err(bad_row(format_args!("{label} is allocated again before it is freed")));
        };
        let total = self.live_bytes.checked_add(bytes);
        self.live_bytes =
            total.ok_or_else(|| bad_row("the live bytes exceed the address space"))?;
        self.trace.peak_live = self.trace.peak_live.max(self.live_bytes);
        let slot = match self.spare_slots.pop() {
            Some(slot) => slot,
            None => u32::try_from(self.trace.slots).map_err(|_| too_many("live buffers"))?,
        };
        self.trace.slots = self.trace.slots.max(slot as usize + 1);
        entry.insert(Live { slot, bytes, origin });
        self.trace.origins.push(origin);
        self.trace.ops.push(Op::Alloc { slot, stream, bytes });
        Ok(())
    }

    pub(super) fn free(
        &mut self,
        id: u64,
        stated: Option<usize>,
        stream: u64,
    ) -> Result<(), ReadError> {
        let Some(Live { slot, bytes, origin }) = self.live.remove(&id) else {
            self.trace.unmatched_frees += 1;
            return Ok(());
        };
        if let Some(stated) = stated.filter(|&stated| stated != bytes && stated != 0) {
            return Err(bad_row(format_args!("{id} has {bytes} bytes, but is freed as {stated}")));
        }
        self.live_bytes -= bytes;
        self.spare_slots.push(slot);
        let stream = self.stream(stream)?;
        self.trace.origins.push(origin);
        self.trace.ops.push(Op::Free { slot, stream });
        Ok(())
    }

    pub(super) fn reserve(&mut self, reserved: Reserved) {
        self.trace.reserved.push((self.steps(), reserved));
    }

    pub(super) fn fail(
        &mut self,
        Allocation { bytes, stream, site }: Allocation<'_>,
        device_free: Option<usize>,
    ) -> Result<(), ReadError> {
        let stream = self.stream(stream)?;
        self.trace.failed.push(FailedRequest { step: self.steps(), stream, bytes });
        self.last_failure = Some(FailureState {
            site: site.map(str::to_owned),
            device_free,
            reserved: self.trace.reserved.last().map_or(self.trace.first_reserved, |last| last.1),
            earlier_peak: self.trace.peak_live,
        });
        Ok(())
    }

    pub(super) fn finish(mut self) -> Trace {
        (self.trace.streams, self.trace.never_freed) = (self.streams.len(), self.live.len());
        if let Some((state, request)) = self.last_failure.zip(self.trace.failed.last()) {
            self.trace.failure = Some(state.into_failure(*request, &self.trace));
        }
        self.trace
    }

    fn group(&mut self, site: Option<&str>, bytes: usize) -> Result<u32, ReadError> {
        let known =
            site.map_or_else(|| self.size_groups.get(&bytes), |it| self.site_groups.get(it));
        if let Some(&index) = known {
            return Ok(index);
        }
        let index = u32::try_from(self.trace.groups.len()).map_err(|_| too_many("holders"))?;
        let group = site.map_or(Group::Size(bytes), |site| Group::Site(site.into()));
        match &group {
            Group::Site(site) => self.site_groups.insert(site.clone(), index),
            Group::Size(bytes) => self.size_groups.insert(*bytes, index),
        };
        self.trace.groups.push(group);
        Ok(index)
    }

    fn stream(&mut self, label: u64) -> Result<u16, ReadError> {
        let next = self.streams.len();
        match self.streams.entry(label) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(new) if next < MAX_STREAMS => Ok(*new.insert(next as u16)),
            Entry::Vacant(_) => Err(ReadError::new(
                ReadErrorKind::TooLarge,
                format_args!("more than the limit of {MAX_STREAMS} streams"),
            )),
        }
    }
}

impl FailureState {
    fn into_failure(
        self,
        FailedRequest { step, bytes, .. }: FailedRequest,
        trace: &Trace,
    ) -> Failure {
        let Self { site, device_free, reserved, earlier_peak } = self;
        let mut walk = Walk::to(trace, step);
        // PyTorch empties its cache between the last step and the failure.
        walk.reserved = reserved;
        let usage = walk.usage();
        let cause = FailureCause::of(bytes, device_free, &usage, earlier_peak);
        let later = trace.ops[step..].iter().filter(|op| matches!(op, Op::Alloc { .. }));
        let later_allocations = later.count();
        Failure { bytes, site, line: None, device_free, cause, usage, later_allocations }
    }
}
