//! One use of some memory.

use std::ops::Range;

use cuda_driver::{DevicePtr, Driver};

use super::attributes::Attribute;
use super::{Resource, Use};
use crate::base::{Error, ErrorKind, Result};
use crate::context::Generation;
use crate::memory::Allocation;

/// For a write, its maker holds the allocation borrowed mutably.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Access<'a> {
    pub(super) allocation: &'a Allocation,
    pub(super) usage: Use,
    pub(super) footprint: Footprint,
}

/// The bytes of a use: rows at even distances, from an offset in the allocation.
#[derive(Debug, Clone, Copy)]
pub(super) struct Footprint {
    offset: usize,
    width: usize,
    pitch: usize,
    rows: usize,
    pub(super) coverage: Coverage,
}

/// How much of its footprint an operation touches.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Coverage {
    /// As a copy or a fill does.
    All,
    /// A kernel, or another library, may pass over any part.
    Some,
}

impl Footprint {
    pub(super) fn ranges(self) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..self.rows).map(move |row| self.offset + row * self.pitch);
        starts.map(move |start| start..start + self.width).filter(|range| !range.is_empty())
    }

    /// What lies in a part that covers `bytes`, counted from the part's start.
    pub(super) fn in_part_at(self, bytes: Range<usize>) -> impl Iterator<Item = Self> {
        self.ranges().filter_map(move |row| {
            let start = row.start.max(bytes.start);
            let width = row.end.min(bytes.end).checked_sub(start).filter(|&width| width > 0)?;
            Some(Self { offset: start - bytes.start, width, pitch: 0, rows: 1, ..self })
        })
    }
}

impl<'a> Access<'a> {
    /// A read of `bytes` at `start`, which lie in the allocation.
    #[inline(always)]
    pub(in crate::memory) fn read(
        allocation: &'a Allocation,
        start: DevicePtr,
        bytes: usize,
    ) -> Self {
        let offset = (start.as_raw() - allocation.start().as_raw()) as usize;
        let footprint =
            Footprint { offset, width: bytes, pitch: 0, rows: 1, coverage: Coverage::All };
        Self { allocation, usage: Use::Read, footprint }
    }

    pub(in crate::memory) fn whole(allocation: &'a Allocation, usage: Use) -> Self {
        Self::read(allocation, allocation.start(), allocation.size()).with_usage(usage)
    }

    #[inline(always)]
    pub(crate) fn with_usage(self, usage: Use) -> Self {
        Self { usage, ..self }
    }

    /// For a kernel or another library's call, which may touch only some of the bytes.
    #[inline(always)]
    pub(crate) fn in_part(self) -> Self {
        Self { footprint: Footprint { coverage: Coverage::Some, ..self.footprint }, ..self }
    }

    /// Only `rows` rows of `width` bytes, whose starts are `pitch` apart.
    pub(crate) fn in_rows(self, width: usize, pitch: usize, rows: usize) -> Self {
        Self { footprint: Footprint { width, pitch, rows, ..self.footprint }, ..self }
    }

    #[inline(always)]
    pub(super) fn resource(&self) -> &'a Resource {
        self.allocation.resource()
    }

    pub(super) fn allocation_size(&self) -> usize {
        self.allocation.size()
    }

    /// Whether the stream of that generation may make it with no further check or ordering.
    #[inline(always)]
    pub(super) fn is_admitted(&self, stream: Generation) -> bool {
        let resource = self.resource();
        resource.admits(stream, self.usage)
            && (self.footprint.coverage == Coverage::Some
                || !resource.attributes.has(Attribute::Sparse))
    }

    pub(super) fn check_driver(&self, driver: &Driver) -> Result<()> {
        if self.resource().origin().driver() != driver {
            return Err(Error::invalid("the buffer and the stream belong to different drivers"));
        }
        Ok(())
    }

    /// Whether it would be refused for what the memory holds, were nothing written first.
    pub(super) fn may_lack_contents(&self) -> bool {
        let mut tracked = self.resource().lock();
        let contents = tracked.contents();
        contents.has_lost() || (self.footprint.coverage == Coverage::All && !contents.is_whole())
    }

    /// Whether a graph may be given this use now.
    pub(super) fn check_can_be_held(&self) -> Result<()> {
        if self.resource().attributes.has(Attribute::Spillable) {
            let problem = "a spillable buffer moves, so a graph cannot hold it; use a copy of it";
            return Err(Error::of(ErrorKind::Capture, problem));
        }
        let mut tracked = self.resource().lock();
        tracked.check_usable(self.usage)?;
        if let Some(gate) = tracked.gate.as_ref().filter(|gate| !gate.is_open()) {
            return Err(gate.refusal());
        }
        tracked.contents().limit_to(self.allocation_size());
        Ok(())
    }
}
