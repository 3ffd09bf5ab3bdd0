//! What lies at each address: as the host sees it now, and as running work sees it.
//!
//! The two differ because stream-ordered allocation and freeing take effect on the host at once,
//! and on the device only when the stream gets there.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::block::{Block, Piece};
use super::history::{Access, Mode};
use super::order::{Point, Stamp, Ticket};
use super::space::Space;
use super::state::State;
use crate::sim::code::{INVALID_VALUE, Res, require};
use crate::sim::report::FindingKind;

/// How many freed ranges are remembered, to tell a stale pointer from a wild one.
const GRAVES: usize = 1024;

/// Where memory lives, or who wants to reach it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Place {
    Device(usize),
    Host,
    Numa,
    Managed,
}

/// Who may read and write: the two bits of `CUmemAccess_flags` for each device and the host.
#[derive(Default)]
pub(crate) struct Grants(AtomicU64);

impl Grants {
    pub(crate) const READ_WRITE: u32 = 3;
    pub(crate) const MAX_DEVICES: usize = 31;

    pub(crate) fn everyone() -> Arc<Self> {
        Arc::new(Self(AtomicU64::new(u64::MAX)))
    }

    pub(crate) fn only(place: Place) -> Arc<Self> {
        let grants = Self::default();
        grants.set(place, Self::READ_WRITE);
        Arc::new(grants)
    }

    fn shift(place: Place) -> usize {
        2 * if let Place::Device(device) = place { device } else { Self::MAX_DEVICES }
    }

    pub(crate) fn get(&self, place: Place) -> u32 {
        (self.0.load(Relaxed) >> Self::shift(place)) as u32 & 3
    }

    pub(crate) fn set(&self, place: Place, flags: u32) {
        let others = self.0.load(Relaxed) & !(3 << Self::shift(place));
        self.0.store(others | u64::from(flags & 3) << Self::shift(place), Relaxed);
    }

    pub(super) fn allows(&self, place: Place, mode: Mode) -> bool {
        self.get(place) & if mode == Mode::Read { 1 } else { 2 } != 0
    }
}

/// The call that made a region, which decides the call that may free it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Linear,
    Pinned {
        flags: u32,
    },
    Registered,
    Managed,
    Global,
    Pool(usize),
    PoolImport(usize),
    IpcImport,
    /// A mapping of another API's memory.
    External,
    Mapping(u64),
    Graph,
}

/// One allocation or mapping.
pub(crate) struct Region {
    pub(crate) start: u64,
    pub(crate) len: u64,
    pub(crate) block: Arc<Block>,
    pub(crate) offset: u64,
    pub(crate) origin: Origin,
    pub(crate) place: Place,
    pub(crate) context: Option<usize>,
    pub(crate) grants: Arc<Grants>,
    pub(crate) id: u64,
}

impl Region {
    pub(crate) fn range(&self) -> Range<u64> {
        self.start..self.start + self.len
    }

    pub(crate) fn is_pooled(&self) -> bool {
        matches!(self.origin, Origin::Pool(_) | Origin::PoolImport(_))
    }

    pub(crate) fn is_mapping(&self) -> bool {
        matches!(self.origin, Origin::Mapping(_))
    }
}

/// What uses an operand, and for which device.
#[derive(Clone, Copy)]
pub(crate) enum Engine {
    /// Copies, which reach plain and host memory with no grant.
    Copy(usize),
    /// Fills and stream memory operations, which need what a kernel needs.
    Compute(usize),
}

impl Engine {
    fn reaches(self, region: &Region, mode: Mode) -> bool {
        let (Self::Copy(device) | Self::Compute(device)) = self;
        let is_plain = matches!(region.origin, Origin::Linear | Origin::Global | Origin::IpcImport);
        let is_on_host = !matches!(region.place, Place::Device(_)) && !region.is_mapping();
        let needs_no_grant = matches!(self, Self::Copy(_)) && (is_plain || is_on_host);
        needs_no_grant || region.grants.allows(Place::Device(device), mode)
    }
}

/// When a region became usable.
#[derive(Clone, Copy)]
pub(crate) enum Birth {
    Host(Ticket),
    Stream(Stamp),
}

pub(super) struct Resident {
    pub(super) region: Arc<Region>,
    pub(super) birth: Birth,
    /// The last access from each lane.
    pub(super) users: Vec<Access>,
}

pub(super) struct Grave {
    pub(super) range: Range<u64>,
    pub(super) kind: FindingKind,
    pub(super) when: Ticket,
}

#[derive(Default)]
pub(crate) struct Memory {
    pub(crate) regions: BTreeMap<u64, Arc<Region>>,
    pub(super) resident: BTreeMap<u64, Resident>,
    pub(super) graves: VecDeque<Grave>,
}

impl Memory {
    pub(crate) fn find(&self, address: u64) -> Option<&Arc<Region>> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        (address - region.start < region.len).then_some(region)
    }

    pub(crate) fn overlaps(&self, range: Range<u64>) -> bool {
        let last = self.regions.range(..range.end).next_back();
        last.is_some_and(|(_, region)| region.range().end > range.start)
    }

    /// Whether `address` is host memory that the driver knows nothing of.
    pub(crate) fn is_pageable(&self, address: u64) -> bool {
        address != 0 && !Space::is_device_address(address) && self.find(address).is_none()
    }

    /// The driver's check on the operand of a copy or fill. Only mappings may be spanned.
    pub(crate) fn check(&self, mut address: u64, len: u64, mode: Mode, engine: Engine) -> Res {
        let end = address.checked_add(len).ok_or(INVALID_VALUE)?;
        while address < end {
            let region = self.find(address).ok_or(INVALID_VALUE)?;
            address = region.range().end;
            let fits = region.is_mapping() || address >= end;
            require(fits && engine.reaches(region, mode), INVALID_VALUE)?;
        }
        Ok(())
    }

    /// The bytes at `address` as running work sees them, without recording an access.
    pub(crate) fn peek(&self, address: u64, len: u64) -> Option<Piece> {
        let (_, Resident { region, .. }) = self.resident.range(..=address).next_back()?;
        let fits = address.checked_add(len)? <= region.range().end;
        fits.then(|| Piece::new(&region.block, region.offset + address - region.start, len))
    }

    pub(crate) fn admit(&mut self, region: Arc<Region>, birth: Birth) {
        self.resident.insert(region.start, Resident { region, birth, users: Vec::new() });
    }
}

impl State {
    /// Adds a region that is usable at once.
    pub(crate) fn add_region(&mut self, region: Region) {
        let region = Arc::new(region);
        self.memory.regions.insert(region.start, region.clone());
        self.memory.admit(region, Birth::Host(self.schedule.now()));
    }

    /// Takes a region away at once, and reports work that may still be using it.
    pub(crate) fn remove_region(&mut self, start: u64, label: &'static str) {
        self.memory.regions.remove(&start);
        // What a kernel touches is known only once it has run.
        self.run_all();
        self.evict(start, label, None);
    }

    /// Ends a region's life on the device, at the point `at` of a stream or else right now.
    pub(crate) fn evict(&mut self, start: u64, label: &'static str, at: Option<&Point>) {
        let Some(Resident { region, users, .. }) = self.memory.resident.remove(&start) else {
            if at.is_some() {
                let message = format!("{label} is not ordered after the allocation of {start:#x}");
                self.report(FindingKind::Race, None, message);
            }
            return;
        };
        let (kind, verb) = match region.origin {
            Origin::Mapping(_) => (FindingKind::UnmapUnderPendingWork, "unmaps"),
            _ => (FindingKind::UseAfterFree, "frees"),
        };
        let late = users.iter().find(|user| match at {
            Some(point) => !self.schedule.happens_before(user.stamp, point),
            None => !self.schedule.is_seen(user.stamp),
        });
        if let Some(Access { stamp, label: user, mode }) = late {
            let message = format!(
                "{label} {verb} memory without waiting for {user} on stream {}, which {} it",
                stamp.lane,
                mode.verb()
            );
            self.report(kind, Some(region.range()), message);
        }
        if self.memory.graves.len() == GRAVES {
            self.memory.graves.pop_front();
        }
        self.memory.graves.push_back(Grave {
            range: region.range(),
            kind,
            when: self.schedule.now(),
        });
    }
}
