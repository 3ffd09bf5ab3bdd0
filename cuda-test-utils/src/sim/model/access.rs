//! The checks on each access that running work makes.

use std::ops::Range;

use super::block::Piece;
use super::history::{Access, Mode};
use super::memory::{Birth, Origin, Place, Region};
use super::order::{Point, Ticket};
use super::state::State;
use crate::sim::code::{ILLEGAL_ADDRESS, Res};
use crate::sim::{FindingKind, lock};

/// Running work, as the maker of an access.
pub(crate) struct Actor<'a> {
    pub(crate) point: &'a Point,
    pub(crate) label: &'static str,
    /// The device of a kernel. Copies and fills are checked when they are queued.
    pub(crate) device: Option<usize>,
}

impl State {
    /// Checks and records an access by running work, and returns the bytes.
    pub(crate) fn touch(
        &mut self,
        actor: &Actor<'_>,
        mut address: u64,
        len: u64,
        mode: Mode,
    ) -> Res<Vec<Piece>> {
        let end = address.saturating_add(len);
        let access = Access { stamp: actor.point.stamp, label: actor.label, mode };
        let mut pieces = Vec::new();
        while address < end {
            let found = self.memory.resident.range_mut(..=address).next_back();
            let Some((_, resident)) = found.filter(|found| found.1.region.range().end > address)
            else {
                return Err(self.report_wild(access, address..end));
            };
            let schedule = &self.schedule;
            resident.users.retain(|user| !schedule.happens_before(user.stamp, actor.point));
            resident.users.push(access);
            let (region, birth) = (resident.region.clone(), resident.birth);
            let range = address..end.min(region.range().end);
            if range.end < end && !region.is_mapping() {
                let problem = "past the end of its allocation";
                self.report_access(FindingKind::IllegalAccess, access, range.end..end, problem);
                return Err(ILLEGAL_ADDRESS);
            }
            if actor.device.is_some_and(|device| !region.grants.allows(Place::Device(device), mode))
            {
                let problem = "that its device has not been granted";
                self.report_access(FindingKind::IllegalAccess, access, range, problem);
                return Err(ILLEGAL_ADDRESS);
            }
            if actor.device.is_some() && self.is_placeholder(address) {
                let problem = "that is not committed";
                self.report_access(FindingKind::Uncommitted, access, range.clone(), problem);
            }
            self.check_birth(access, actor.point, birth, range.clone());
            pieces.push(self.check_races(access, actor.point, &region, range.clone()));
            address = range.end;
        }
        Ok(pieces)
    }

    pub(crate) fn is_placeholder(&self, address: u64) -> bool {
        let Some(Origin::Mapping(handle)) = self.memory.find(address).map(|it| it.origin) else {
            return false;
        };
        self.physicals.get(&handle).is_some_and(|physical| physical.is_placeholder)
    }

    fn check_birth(&mut self, access: Access, point: &Point, birth: Birth, range: Range<u64>) {
        match birth {
            Birth::Stream(stamp) if !self.schedule.happens_before(stamp, point) => {
                let problem = format!("before its allocation on stream {}", stamp.lane);
                self.report_access(FindingKind::Race, access, range, &problem);
            }
            Birth::Host(born) if born >= access.stamp.ticket => {
                let grave = self.grave_at(range.start);
                if let Some((kind, _)) = grave.filter(|grave| grave.1 >= access.stamp.ticket) {
                    self.report_access(kind, access, range, "that was replaced while it waited");
                }
            }
            _ => {}
        }
    }

    fn check_races(
        &mut self,
        access: Access,
        point: &Point,
        region: &Region,
        range: Range<u64>,
    ) -> Piece {
        let (offset, len) = (region.offset + range.start - region.start, range.end - range.start);
        let bytes = offset as usize..(offset + len) as usize;
        let race = lock(&region.block.history).record(bytes, access, point, &self.schedule);
        if let Some((bytes, Access { stamp, label, mode })) = race {
            let start = range.start + (bytes.start as u64 - offset);
            let problem = format!(
                "that {label} on stream {} {}, and nothing orders the two",
                stamp.lane,
                mode.verb()
            );
            self.report_access(
                FindingKind::Race,
                access,
                start..start + bytes.len() as u64,
                &problem,
            );
        }
        Piece::new(&region.block, offset, len)
    }

    fn grave_at(&self, address: u64) -> Option<(FindingKind, Ticket)> {
        let grave = self.memory.graves.iter().rev().find(|grave| grave.range.contains(&address))?;
        Some((grave.kind, grave.when))
    }

    fn report_wild(&mut self, access: Access, range: Range<u64>) -> cuda_sys::CUresult {
        let is_coming = self.memory.find(range.start).is_some();
        let (kind, problem) = match self.grave_at(range.start) {
            _ if is_coming => (FindingKind::Race, "before its allocation"),
            Some((kind @ FindingKind::UseAfterFree, _)) => (kind, "that has been freed"),
            Some((kind, _)) => (kind, "that has been unmapped"),
            None => (FindingKind::IllegalAccess, "that is not allocated"),
        };
        self.report_access(kind, access, range, problem);
        ILLEGAL_ADDRESS
    }

    fn report_access(&mut self, kind: FindingKind, by: Access, range: Range<u64>, problem: &str) {
        let (label, stream, verb) = (by.label, by.stamp.lane, by.mode.verb());
        self.report(
            kind,
            Some(range),
            format!("{label} on stream {stream} {verb} memory {problem}"),
        );
    }
}
