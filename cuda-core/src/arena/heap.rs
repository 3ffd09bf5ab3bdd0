//! The memory that one stream has borrowed from one arena: all that a hit touches.

use std::sync::Arc;

use super::{ArenaInner, Region};
use crate::base::Epoch;
use crate::context::Timeline;
use crate::fit::{Fit, NodeId, Placed, Span};

/// A block that was freed straight after it was handed out. It is left unmerged, since a request for
/// the same size would only split it off again.
#[derive(Clone, Copy)]
struct Recent {
    placed: Placed,
    size: u64,
    region: Region,
}

#[repr(align(128))]
pub(crate) struct Heap {
    pub(crate) live: u64,
    /// The most that `live` has been since the arena last looked.
    pub(crate) peak: u64,
    /// A hit may raise `live` this far. That is how the arena bounds the peak of all its heaps.
    pub(crate) quota: u64,
    /// Whether the owner wants to hear of the next free.
    pub(crate) is_watched: bool,
    pub(crate) is_asleep: bool,
    /// The arena chooses the place of a larger block, as it can see all the free memory.
    pub(crate) largest_split: u64,
    /// Whether its ranges end at memory that it cannot have, so that their tails are no better kept than holes.
    pub(crate) is_patchwork: bool,
    /// See [`Region::of`].
    pub(crate) largest_tiny: u64,
    /// The last block that was handed out, and its address, if none has been freed since.
    newest: Option<((NodeId, Region), u64)>,
    recent: Option<Recent>,
    fits: [Fit; 3],
    /// While a miss has a region's blocks to search, the frees that are to be made in them.
    detached: Option<(Region, Vec<(NodeId, Epoch)>)>,
    timeline: Arc<Timeline>,
    pub(super) owner: Arc<ArenaInner>,
}

impl Heap {
    pub(crate) fn new(owner: Arc<ArenaInner>, timeline: &Arc<Timeline>) -> Self {
        Self {
            live: 0,
            peak: 0,
            quota: 0,
            is_watched: true,
            is_asleep: false,
            largest_split: u64::MAX,
            is_patchwork: false,
            largest_tiny: 0,
            newest: None,
            recent: None,
            fits: Default::default(),
            detached: None,
            timeline: timeline.clone(),
            owner,
        }
    }

    /// The blocks of a region, with every free one merged. Epochs up to `finished` are over.
    pub(crate) fn fit(&mut self, region: Region, finished: Epoch) -> &mut Fit {
        self.merge_recent(finished);
        &mut self.fits[region as usize]
    }

    /// The bytes that it holds in a region, live or free.
    pub(crate) fn borrowed(&self, region: Region) -> u64 {
        self.fits[region as usize].bytes()
    }

    #[inline(always)]
    pub(super) fn hit(&mut self, size: u64) -> Option<(Placed, Region)> {
        if size > self.quota - self.live || self.is_asleep {
            return None;
        }
        let placed = match self.recent {
            Some(recent) if recent.size == size => {
                self.recent = None;
                (recent.placed, recent.region)
            }
            _ => self.split(size)?,
        };
        self.count(placed.0, placed.1, size);
        Some(placed)
    }

    #[inline(never)]
    fn split(&mut self, size: u64) -> Option<(Placed, Region)> {
        if size > self.largest_split {
            return None;
        }
        if self.recent.is_some() {
            self.merge_recent(self.timeline.finished());
        }
        let region = Region::of(size, self.largest_tiny);
        let fit = &mut self.fits[region as usize];
        let is_tight = self.is_patchwork && region == Region::Coarse;
        match if is_tight { fit.allocate_tightest(size) } else { fit.allocate(size) } {
            Some(placed) => Some((placed, region)),
            None => self.split_elsewhere(size, region),
        }
    }

    #[cold]
    fn split_elsewhere(&mut self, size: u64, region: Region) -> Option<(Placed, Region)> {
        let &region = region.and_spillover(self.borrowed(Region::Fine)).get(1)?;
        Some((self.fits[region as usize].allocate(size)?, region))
    }

    /// For a miss, which raises the quota as far as it needs.
    pub(super) fn place(&mut self, size: u64, region: Region, finished: Epoch) -> Option<Placed> {
        let is_large = size > self.largest_split || (self.is_patchwork && region == Region::Coarse);
        let fit = self.fit(region, finished);
        let gap = if is_large { fit.tightest_gap(size) } else { fit.best_gap(size) };
        let placed = fit.allocate_in(&gap?, size);
        self.count(placed, region, size);
        Some(placed)
    }

    #[inline(always)]
    fn count(&mut self, placed: Placed, region: Region, size: u64) {
        self.newest = Some(((placed.node, region), placed.address));
        self.live += size;
        self.peak = self.peak.max(self.live);
    }

    #[inline(always)]
    pub(super) fn free(&mut self, node: NodeId, size: u64, region: Region, busy_until: Epoch) {
        self.live -= size;
        match self.newest.take() {
            Some((newest, address)) if newest == (node, region) => {
                debug_assert!(self.recent.is_none());
                debug_assert_eq!(self.fits[region as usize].extent(node), (address, size));
                self.recent =
                    Some(Recent { placed: Placed { node, address, busy_until }, size, region });
            }
            _ => self.merge(node, region, busy_until),
        }
    }

    #[inline(never)]
    fn merge(&mut self, node: NodeId, region: Region, busy_until: Epoch) {
        let finished = self.timeline.finished();
        if self.recent.is_some() {
            self.merge_recent(finished);
        }
        self.free_in(region, node, busy_until, finished);
    }

    #[inline(always)]
    fn free_in(&mut self, region: Region, node: NodeId, busy_until: Epoch, finished: Epoch) {
        match &mut self.detached {
            Some((detached, frees)) if *detached == region => frees.push((node, busy_until)),
            _ => self.fits[region as usize].free(node, busy_until, finished),
        }
    }

    /// Takes a live block out of the heap. Hold the arena's lock, so that no region is detached.
    pub(super) fn remove(&mut self, node: NodeId, size: u64, region: Region) -> Span {
        self.live -= size;
        self.newest = None;
        self.fit(region, self.timeline.finished()).remove_used(node)
    }

    /// See [`Fit::split_off`]. It is `None` while the region is detached.
    pub(super) fn split_off(&mut self, node: NodeId, region: Region, size: u64) -> Option<NodeId> {
        let is_detached = self.detached.as_ref().is_some_and(|(detached, _)| *detached == region);
        (!is_detached).then(|| self.fits[region as usize].split_off(node, size))
    }

    /// Takes a region's blocks out. Until they are attached again, nothing there is a hit.
    pub(super) fn detach(&mut self, region: Region) -> Fit {
        let fit = std::mem::take(self.fit(region, self.timeline.finished()));
        self.newest.take_if(|((_, newest), _)| *newest == region);
        self.detached = Some((region, Vec::new()));
        fit
    }

    pub(super) fn attach(&mut self, fit: Fit) {
        let (region, frees) = self.detached.take().expect("a fit is attached once");
        self.fits[region as usize] = fit;
        for (node, busy_until) in frees {
            self.merge(node, region, busy_until);
        }
    }

    #[inline(never)]
    fn merge_recent(&mut self, finished: Epoch) {
        if let Some(Recent { placed, region, .. }) = self.recent.take() {
            self.free_in(region, placed.node, placed.busy_until, finished);
        }
    }
}
