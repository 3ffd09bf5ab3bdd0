//! Where a lease goes among pinned slabs, and how large a new slab is.
//!
//! A copy cannot span two of the driver's registrations, so slabs never merge, and the end of one that
//! is too short for a request is lost to it. The rules here keep that loss to a small share of the cap.

use rustc_hash::FxHashMap;

use super::slab::{PAGE, SlabMemory};
use crate::base::{Cap, Epoch, KIB, MIB, Usage};
use crate::context::{Parked, StreamId, Ticket, Tickets};
use crate::fit::{ALIGNMENT, Fit, Gap, NodeId, Slab, length};

/// Every lease is a multiple of this, and aligned to it.
pub(crate) const GRAIN: usize = ALIGNMENT as usize;
/// One huge page. Small leases share a slab of at least this.
pub(super) const SMALL_SLAB: usize = 2 * MIB;
/// Growth is cut into slabs of about this, since one is registered while the next is faulted in.
const LARGE_SLAB: usize = 64 * MIB;
/// The most that is pinned ahead of need.
const MOST_AHEAD: usize = 256 * MIB;
/// The most of a backup that is pinned at once. The device fills that while the next is pinned.
const MOST_OF_PARTS: usize = 512 * MIB;
/// From this size, a lease is whole pages. That adds at most a sixteenth to it.
const LEAST_IN_PAGES: usize = 64 * KIB;
/// The ends of slabs may waste one part in this many of the cap.
const WASTE_DIVISOR: usize = 16;

/// What a lease is for. Sizes are non-zero multiples of [`GRAIN`].
#[derive(Debug, Clone, Copy)]
pub(super) enum Request {
    /// A buffer of the user's.
    Buffer(usize),
    /// Memory from slabs that are never trimmed. They are all alike, so that any serves the next request.
    Chunk(usize),
    /// Any amount up to `most`, for contents that may be cut anywhere, and that need `to_come` in all.
    Part { most: usize, to_come: usize },
}

impl Request {
    /// A buffer of at least `bytes`, unless that is over the cap.
    pub(super) fn buffer(bytes: usize, cap: usize) -> Option<Self> {
        let cap = cap / GRAIN * GRAIN;
        let unit = if bytes < LEAST_IN_PAGES { GRAIN } else { PAGE };
        let size = bytes.checked_next_multiple_of(unit).filter(|_| bytes <= cap)?;
        Some(Self::Buffer(size.min(cap)))
    }

    /// The least that satisfies it.
    pub(super) fn least(self) -> usize {
        match self {
            Self::Buffer(bytes) | Self::Chunk(bytes) => bytes,
            Self::Part { .. } => GRAIN,
        }
    }

    /// What an error says was asked for.
    pub(super) fn total(self) -> usize {
        match self {
            Self::Buffer(bytes) | Self::Chunk(bytes) | Self::Part { to_come: bytes, .. } => bytes,
        }
    }
}

/// How much to pin.
#[derive(Debug, Clone, Copy)]
pub(super) struct Growth {
    pub(super) bytes: usize,
    /// The least that a slab has, unless there is only one.
    slab: usize,
}

impl Growth {
    pub(super) fn one_slab(bytes: usize) -> Self {
        Self { bytes, slab: usize::MAX }
    }

    pub(super) fn with_bytes(self, bytes: usize) -> Self {
        Self { bytes, ..self }
    }

    pub(super) fn slab_sizes(self) -> Vec<usize> {
        let others = (self.bytes / self.slab).saturating_sub(1);
        let mut sizes = vec![self.slab; others];
        sizes.push(self.bytes - others * self.slab);
        sizes
    }
}

/// Where a lease would go.
pub(super) struct Place {
    gap: Gap,
    /// Left free before it.
    padding: u64,
    bytes: usize,
    /// What buffers of this size would leave of the slab, if it is the first of them there.
    waste: usize,
}

/// Buffers of one size that have been leased one after another, with no free among them.
#[derive(Default)]
struct Streak {
    bytes: usize,
    /// The ends of the idle slabs that they have taken.
    waste: usize,
}

pub(super) struct SlabBooks {
    fit: Fit,
    /// By address, with their sizes.
    slabs: FxHashMap<u64, (Slab, usize, SlabMemory)>,
    /// By address.
    leased: FxHashMap<u64, NodeId>,
    pub(super) pending: Parked<(StreamId, NodeId)>,
    pending_bytes: FxHashMap<StreamId, usize>,
    /// What is leased or pending.
    taken: usize,
    streak: Streak,
    /// The slabs, with those that are being pinned or released outside the lock.
    pub(super) cap: Cap,
}

impl SlabBooks {
    pub(super) fn new(cap: usize) -> Self {
        Self {
            fit: Fit::default(),
            slabs: FxHashMap::default(),
            leased: FxHashMap::default(),
            pending: Parked::default(),
            pending_bytes: FxHashMap::default(),
            taken: 0,
            streak: Streak::default(),
            cap: Cap::new(Some(cap)),
        }
    }

    fn most_waste(&self) -> usize {
        self.cap.limit().unwrap_or(usize::MAX) / WASTE_DIVISOR
    }

    fn cached(&self) -> usize {
        self.fit.bytes() as usize - self.taken
    }

    /// Idle memory for `request`.
    #[inline]
    pub(super) fn find(&self, request: Request) -> Option<Place> {
        match request {
            Request::Chunk(bytes) => self.find_aligned(bytes),
            Request::Buffer(bytes) => {
                let place = self.find_aligned(bytes)?;
                if self.streak.bytes != bytes {
                    return Some(place);
                }
                // Slabs that were cut for another size are better pinned again than half filled.
                let waste = self.waste_in(&place);
                (self.streak.waste + waste <= self.most_waste() / 2)
                    .then_some(Place { waste, ..place })
            }
            Request::Part { most, .. } => {
                let gap = self.fit.best_gap(most as u64).or_else(|| self.fit.gaps(0).next())?;
                let bytes = most.min(length(&gap.span) as usize);
                Some(Place { gap, padding: 0, bytes, waste: 0 })
            }
        }
    }

    /// A lease that direct I/O could use starts on a page.
    #[inline]
    fn find_aligned(&self, bytes: usize) -> Option<Place> {
        /// Any number of gaps may be long enough only without their padding.
        const MOST_TRIED: usize = 64;
        let is_pages = bytes >= LEAST_IN_PAGES || bytes.is_multiple_of(PAGE);
        let alignment = if is_pages { PAGE } else { GRAIN } as u64;
        let size = bytes as u64;
        let place_in = |gap: Gap| {
            let padding = gap.span.start.wrapping_neg() & (alignment - 1);
            (padding + size <= length(&gap.span)).then_some(Place { gap, padding, bytes, waste: 0 })
        };
        place_in(self.fit.best_gap(size)?)
            .or_else(|| self.fit.gaps(size).take(MOST_TRIED).find_map(place_in))
            .or_else(|| place_in(self.fit.best_gap(size + alignment - ALIGNMENT)?))
    }

    /// What leases like `place` would leave of its slab, if that is idle and they fit it badly.
    fn waste_in(&self, place: &Place) -> usize {
        let size = length(&place.gap.span) as usize;
        let is_whole_slab = self.slabs.get(&place.gap.span.start).is_some_and(|it| it.1 == size);
        let rest = size % place.bytes;
        let is_bad_fit = place.bytes > SMALL_SLAB / WASTE_DIVISOR && rest > size / 32;
        if is_whole_slab && is_bad_fit { rest } else { 0 }
    }

    /// The start of the slab at `address`, which has just been added.
    pub(super) fn start_of_new_slab(&self, address: u64, request: Request) -> Place {
        let (slab, size, _) = &self.slabs[&address];
        let bytes = match request {
            Request::Buffer(bytes) | Request::Chunk(bytes) => bytes,
            Request::Part { most, .. } => most.min(*size),
        };
        Place { gap: self.fit.gap_of_slab(*slab), padding: 0, bytes, waste: 0 }
    }

    /// Returns the lease's address and size.
    #[inline]
    pub(super) fn lease(&mut self, Place { gap, padding, bytes, waste }: Place) -> (u64, usize) {
        let padding = (padding > 0).then(|| self.fit.allocate_in(&gap, padding));
        let placed = self.fit.allocate_in(&gap, bytes as u64);
        if let Some(padding) = padding {
            Self::free(&mut self.fit, padding.node);
        }
        self.leased.insert(placed.address, placed.node);
        self.taken += bytes;
        let earlier = if self.streak.bytes == bytes { self.streak.waste } else { 0 };
        self.streak = Streak { bytes, waste: earlier + waste };
        (placed.address, bytes)
    }

    /// Takes back the lease at `address`, once `work` has finished.
    #[inline]
    pub(super) fn end_lease(&mut self, address: u64, work: Tickets) {
        let node = self.leased.remove(&address).expect("a lease ends once");
        self.streak = Streak::default();
        match work.last().map(Ticket::stream) {
            None => self.taken -= Self::free(&mut self.fit, node),
            Some(stream) => {
                let (_, bytes) = self.fit.extent(node);
                *self.pending_bytes.entry(stream).or_default() += bytes as usize;
                self.pending.push(work, (stream, node));
            }
        }
    }

    fn free(fit: &mut Fit, node: NodeId) -> usize {
        let (_, bytes) = fit.extent(node);
        fit.free(node, Epoch::START, Epoch::START);
        bytes as usize
    }

    pub(super) fn take_finished(&mut self) {
        self.pending.take_finished(|(stream, node)| {
            let bytes = Self::free(&mut self.fit, node);
            self.taken -= bytes;
            self.pending_bytes.entry(stream).and_modify(|pending| *pending -= bytes);
        });
        self.pending_bytes.retain(|_, bytes| *bytes > 0);
    }

    pub(super) fn pending_bytes_on(&self, stream: StreamId) -> Option<usize> {
        self.pending_bytes.get(&stream).copied()
    }

    /// What to pin for a request that has found no place, if `trimmed` bytes of idle slabs have been
    /// released for it. The cap may have no room for that.
    pub(super) fn growth_for(&self, request: Request, trimmed: usize) -> Growth {
        let bytes = match request {
            Request::Buffer(bytes) => bytes,
            Request::Chunk(bytes) => return Growth::one_slab(bytes.next_multiple_of(SMALL_SLAB)),
            Request::Part { to_come, .. } => {
                let bytes = to_come.min(MOST_OF_PARTS).next_multiple_of(PAGE);
                return Growth { bytes, slab: LARGE_SLAB };
            }
        };
        let unit = if bytes <= SMALL_SLAB / WASTE_DIVISOR { SMALL_SLAB } else { bytes };
        let whole_units = |size: usize| (size / unit).max(1) * unit;
        // Doubling soon reaches a size that several threads can share. What is pinned ahead may fit no
        // later request, as what is cached now does not fit this one, so the two are limited together.
        let ahead = self.most_waste().saturating_sub(self.cached());
        let doubled = self.cap.used().clamp(SMALL_SLAB, MOST_AHEAD);
        let size = doubled.min(bytes.saturating_add(ahead));
        if trimmed > 0 || bytes > LARGE_SLAB / WASTE_DIVISOR {
            // What was trimmed had been needed. As one slab it fits any sizes, so trims do not repeat.
            return Growth::one_slab(whole_units(size.max(trimmed)));
        }
        Growth { bytes: whole_units(size), slab: whole_units(LARGE_SLAB) }
    }

    /// The cap has been charged for it. Returns its address.
    pub(super) fn add_slab(&mut self, memory: SlabMemory, size: usize) -> u64 {
        let start = memory.address().as_raw();
        let slab = self.fit.add_slab(start..start + size as u64);
        self.slabs.insert(start, (slab, size, memory));
        start
    }

    pub(super) fn idle_slab_bytes(&self) -> usize {
        let idle = self.slabs.values().filter(|(slab, ..)| self.fit.is_slab_free(*slab));
        idle.map(|(_, size, _)| size).sum()
    }

    /// Returns them with their total size, which is still charged to the cap.
    pub(super) fn take_idle_slabs(&mut self) -> (Vec<SlabMemory>, usize) {
        let idle = self.slabs.extract_if(|_, (slab, ..)| self.fit.is_slab_free(*slab));
        let mut memories = Vec::new();
        let mut bytes = 0;
        for (_, (slab, size, memory)) in Vec::from_iter(idle) {
            self.fit.remove_slab(slab);
            memories.push(memory);
            bytes += size;
        }
        (memories, bytes)
    }

    /// Frees each pending lease for which `wait` returns `true`, and releases the slabs that are then
    /// idle. The others are leaked, since work may still be using them.
    pub(super) fn release(&mut self, mut wait: impl FnMut(Ticket) -> bool) {
        for parked in self.pending.take_if(|_| true) {
            if parked.work.into_iter().all(&mut wait) {
                Self::free(&mut self.fit, parked.item.1);
            }
        }
        drop(self.take_idle_slabs());
        self.slabs.drain().for_each(std::mem::forget);
    }

    pub(super) fn usage(&self) -> Usage {
        let awaiting_free = self.pending_bytes.values().sum();
        let live = self.taken - awaiting_free;
        Usage { live, awaiting_free, cached: self.cached(), cap: self.cap.limit() }
    }
}
