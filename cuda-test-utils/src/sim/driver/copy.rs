//! Copies.

use super::attributes::MAX_PITCH;
use super::prelude::*;
use crate::sim::model::work::{Operand, Shape};

/// Up to this many bytes of pageable memory are staged, and the call returns at once.
const STAGING_LIMIT: u64 = 64 << 10;

/// One side of a copy, as the caller named it.
#[derive(Clone, Copy)]
pub(super) struct Side {
    pub(super) address: u64,
    pub(super) pitch: u64,
    pub(super) may_be_pageable: bool,
    /// The device that a peer copy names for it. Otherwise the stream's device must reach it.
    pub(super) peer: Option<usize>,
}

fn device(address: u64) -> Side {
    Side { address, pitch: 0, may_be_pageable: false, peer: None }
}

fn anywhere(address: u64) -> Side {
    Side { address, pitch: 0, may_be_pageable: true, peer: None }
}

#[derive(Clone, Copy)]
pub(super) enum Timing {
    /// The calls without a stream.
    Blocking,
    On(usize),
}

impl Call<'_> {
    fn operand(&mut self, lane: LaneId, side: Side, shape: Shape, mode: Mode) -> Res<Operand> {
        let Side { address, pitch, may_be_pageable, peer } = side;
        let extent = shape.extent(pitch).ok_or(INVALID_VALUE)?;
        if may_be_pageable && self.memory.is_pageable(address) {
            // SAFETY: the caller vouches for the memory until the call returns, and the copy has
            // run or been staged by then. If it is captured, the caller vouches for every replay, and
            // on an integrated device until it has run.
            let block = unsafe { Block::borrowed(address, extent) };
            return Ok(Operand::Untracked { block, pitch });
        }
        let engine = Engine::Copy(peer.unwrap_or(self.lane_device(lane)?));
        self.memory.check(address, extent, mode, engine)?;
        // With no current context, the driver does not look past the first mapping.
        let first = self.memory.find(address);
        let spans_mappings = first.is_some_and(|first| address + extent > first.range().end);
        require(!spans_mappings || self.current().is_ok(), INVALID_VALUE)?;
        Ok(Operand::Tracked { address, pitch })
    }

    fn is_on_device(&self, side: Side) -> bool {
        self.memory.find(side.address).is_some_and(|it| matches!(it.place, Place::Device(_)))
    }

    pub(super) fn copy(&mut self, target: Side, source: Side, shape: Shape, timing: Timing) -> Res {
        let lane = self.lane(if let Timing::On(stream) = timing { stream } else { 0 })?;
        if shape.row_bytes == 0 || shape.rows == 0 {
            return Ok(());
        }
        let to = self.operand(lane, target, shape, Mode::Write)?;
        let mut from = self.operand(lane, source, shape, Mode::Read)?;
        if self.captures.is_capturing(lane) {
            return self.queue(lane, Work::Copy { to, from, shape });
        }
        let on_device = [target, source].map(|side| self.is_on_device(side));
        let is_pinned = |side: Side| {
            let origin = self.memory.find(side.address).map(|region| &region.origin);
            matches!(origin, Some(Origin::Pinned { .. } | Origin::Registered))
        };
        let mut must_wait = matches!(to, Operand::Untracked { .. })
            || (is_pinned(target) && is_pinned(source))
            || (matches!(timing, Timing::Blocking) && on_device != [true, true]);
        let is_staged = self.config.integrated.is_none();
        if is_staged && let Operand::Untracked { block, pitch } = &mut from {
            match shape.extent(*pitch).filter(|&extent| extent <= STAGING_LIMIT && !must_wait) {
                Some(extent) => *block = Block::snapshot(&Piece::new(block, 0, extent))?,
                None => must_wait = true,
            }
        }
        self.queue(lane, Work::Copy { to, from, shape })?;
        if must_wait { self.finish(lane) } else { Ok(()) }
    }

    fn copy_line(&mut self, target: Side, source: Side, len: usize, timing: Timing) -> Res {
        self.copy(target, source, Shape::line(len as u64), timing)
    }

    fn copy_2d(&mut self, copy: CUDA_MEMCPY2D, timing: Timing) -> Res {
        let shape = Shape { row_bytes: copy.WidthInBytes as u64, rows: copy.Height as u64 };
        let mut side = |kind, host: u64, on_device: u64, [x, y, pitch]: [usize; 3]| {
            let base = match kind {
                CUmemorytype::CU_MEMORYTYPE_HOST => anywhere(host),
                CUmemorytype::CU_MEMORYTYPE_DEVICE => device(on_device),
                CUmemorytype::CU_MEMORYTYPE_UNIFIED => anywhere(on_device),
                CUmemorytype::CU_MEMORYTYPE_ARRAY => return Err(self.unmodelled("CUDA arrays")),
                _ => return Err(INVALID_VALUE),
            };
            let fits = x.saturating_add(copy.WidthInBytes) <= pitch && pitch <= MAX_PITCH as usize;
            require(fits || (shape.rows <= 1 && y == 0), INVALID_VALUE)?;
            let offset = y.checked_mul(pitch).and_then(|rows| rows.checked_add(x));
            let address = offset.and_then(|offset| base.address.checked_add(offset as u64));
            Ok(Side { address: address.ok_or(INVALID_VALUE)?, pitch: pitch as u64, ..base })
        };
        let layout = [copy.dstXInBytes, copy.dstY, copy.dstPitch];
        let target = side(copy.dstMemoryType, copy.dstHost as u64, copy.dstDevice, layout)?;
        let layout = [copy.srcXInBytes, copy.srcY, copy.srcPitch];
        let source = side(copy.srcMemoryType, copy.srcHost as u64, copy.srcDevice, layout)?;
        self.copy(target, source, shape, timing)
    }
}

/// Defines the blocking and the stream-ordered form of a copy between two kinds of address.
macro_rules! linear_copies {
    ($($blocking:ident, $ordered:ident: $source:ident -> $target:ident;)*) => {$(
        pub(super) fn $blocking(c: &mut Call<'_>, to: u64, from: u64, len: usize) -> Res {
            c.copy_line($target(to), $source(from), len, Timing::Blocking)
        }

        pub(super) fn $ordered(c: &mut Call<'_>, to: u64, from: u64, len: usize, on: usize) -> Res {
            c.copy_line($target(to), $source(from), len, Timing::On(on))
        }
    )*};
}

linear_copies! {
    unified, unified_async: anywhere -> anywhere;
    download, download_async: device -> anywhere;
    within, within_async: device -> device;
}

pub(super) fn upload(c: &mut Call<'_>, to: u64, from: u64, len: usize) -> Res {
    c.copy_line(device(to), anywhere(from), len, Timing::Blocking)
}

pub(super) fn upload_async(c: &mut Call<'_>, to: u64, from: u64, len: usize, on: usize) -> Res {
    let is_in_host_pool = c.memory.find(to).is_some_and(|target| {
        matches!((target.origin, target.place), (Origin::Pool(_), Place::Host | Place::Numa))
    });
    require(!(is_in_host_pool && c.memory.is_pageable(from)), INVALID_VALUE)?;
    c.copy_line(device(to), anywhere(from), len, Timing::On(on))
}

pub(super) fn pitched(c: &mut Call<'_>, copy: Ptr<CUDA_MEMCPY2D>) -> Res {
    c.copy_2d(copy.get()?, Timing::Blocking)
}

pub(super) fn pitched_async(c: &mut Call<'_>, copy: Ptr<CUDA_MEMCPY2D>, stream: usize) -> Res {
    c.copy_2d(copy.get()?, Timing::On(stream))
}

/// Gives each of `count` items its option, from a list of options and the first item of each.
pub(super) fn spread<T: Copy>(
    options: Ptr<T>,
    firsts: Ptr<usize>,
    option_count: usize,
    count: usize,
) -> Res<Vec<T>> {
    let (options, firsts) = (options.to_vec(option_count)?, firsts.to_vec(option_count)?);
    let is_rising = firsts.is_sorted_by(|a, b| a < b) && firsts.last() < Some(&count);
    require(is_rising && firsts.first() == Some(&0), INVALID_VALUE)?;
    Ok((0..count).map(|item| options[firsts.partition_point(|&first| first <= item) - 1]).collect())
}

#[expect(clippy::too_many_arguments, reason = "the driver's signature")]
pub(super) fn batch(
    c: &mut Call<'_>,
    targets: Ptr<u64>,
    sources: Ptr<u64>,
    lens: Ptr<usize>,
    count: usize,
    attributes: Ptr<CUmemcpyAttributes>,
    firsts: Ptr<usize>,
    attribute_count: usize,
    failed: Ptr<usize>,
    stream: usize,
) -> Res {
    failed.offer(usize::MAX);
    require(stream > 1, INVALID_VALUE)?;
    let lane = c.lane(stream)?;
    // The stream does not stand in for a current context.
    c.current().map_err(|_| INVALID_VALUE)?;
    c.captures.refuse_on(lane)?;
    let mut copies = Vec::new();
    for (index, attributes) in
        spread(attributes, firsts, attribute_count, count)?.iter().enumerate()
    {
        let (to, from) = (anywhere(targets.at(index).get()?), anywhere(sources.at(index).get()?));
        let shape = Shape::line(lens.at(index).get()? as u64);
        let order = attributes.srcAccessOrder;
        let names_a_place = |hint: CUmemLocation| hint.type_.0 == 0 || c.place(hint).is_ok();
        let has_valid_hints = attributes.flags <= 1
            && [attributes.srcLocHint, attributes.dstLocHint].into_iter().all(names_a_place);
        require(
            (1..=3).contains(&order.0) && shape.row_bytes > 0 && has_valid_hints,
            INVALID_VALUE,
        )
        .and(c.operand(lane, to, shape, Mode::Write))
        .and(c.operand(lane, from, shape, Mode::Read))
        .inspect_err(|_| failed.offer(index))?;
        copies.push((to, from, shape, order));
    }
    for (to, from, shape, order) in copies {
        c.copy(to, from, shape, Timing::On(stream))?;
        let is_due_now =
            order == CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL;
        if is_due_now && !c.memory.is_pageable(from.address) {
            c.finish(lane)?;
        }
    }
    Ok(())
}

#[expect(clippy::too_many_arguments, reason = "the driver's signature")]
pub(super) fn batch_v2(
    c: &mut Call<'_>,
    targets: Ptr<u64>,
    sources: Ptr<u64>,
    lens: Ptr<usize>,
    count: usize,
    attributes: Ptr<CUmemcpyAttributes>,
    firsts: Ptr<usize>,
    attribute_count: usize,
    stream: usize,
) -> Res {
    batch(
        c,
        targets,
        sources,
        lens,
        count,
        attributes,
        firsts,
        attribute_count,
        Ptr::null(),
        stream,
    )
}
