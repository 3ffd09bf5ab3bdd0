//! The memory of PyTorch's graphs.
//!
//! A replay uses every block that its capture allocated, freed or not. So those stay in the graph's
//! pool, where only its captures reuse them, until the last graph of the pool is gone. A pool takes
//! segments from the arena and divides them as PyTorch does, so it holds what PyTorch's would, and
//! the caps that `ferrule replay` finds from a snapshot hold here.

use std::collections::{BTreeMap, BTreeSet};

use cuda_core::{Buffer, MIB};
use rustc_hash::FxHashMap;

const UNIT: usize = 512;
/// Blocks up to this size have segments of their own.
const LARGEST_SMALL: usize = MIB;
const PAGE: usize = 2 * MIB;
/// Larger blocks up to half of this size share a segment.
const SHARED_SEGMENT: usize = 20 * MIB;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct PoolId(pub(crate) u64, pub(crate) u64);

impl PoolId {
    /// For a capture that PyTorch did not begin. Nothing says when its graph goes, so it never does.
    const UNANNOUNCED: Self = Self(0, 0);
}

/// A stream, and whether the blocks are small. A segment serves one of these.
type Bin = (usize, bool);

#[derive(Clone, Copy)]
struct Part {
    bytes: usize,
    bin: Bin,
    /// The address of its segment.
    segment: u64,
}

#[derive(Default)]
struct Pool {
    graphs: usize,
    /// By address, as are the parts that tile them.
    segments: FxHashMap<u64, Buffer<u8>>,
    parts: BTreeMap<u64, Part>,
    /// The size and the address of each idle part.
    idle: BTreeSet<(Bin, usize, u64)>,
    /// Freed, but used on other streams of the capture, which may not have joined yet.
    held: Vec<u64>,
}

impl Pool {
    fn take(&mut self, bin: Bin, bytes: usize) -> Option<u64> {
        let &(_, found, address) =
            self.idle.range((bin, bytes, 0)..=(bin, usize::MAX, 0)).next()?;
        self.idle.remove(&(bin, found, address));
        let rest = found - bytes;
        if rest > if bin.1 { 0 } else { LARGEST_SMALL } {
            let part = self.parts[&address];
            self.parts.insert(address, Part { bytes, ..part });
            self.parts.insert(address + bytes as u64, Part { bytes: rest, ..part });
            self.idle.insert((bin, rest, address + bytes as u64));
        }
        Some(address)
    }

    fn make_idle(&mut self, mut address: u64) {
        let Some(mut part) = self.parts.remove(&address) else { return };
        let before = self.parts.range(..address).next_back().map(|(&at, _)| at);
        for at in before.into_iter().chain([address + part.bytes as u64]) {
            if let Some(&other) = self.parts.get(&at).filter(|it| it.segment == part.segment)
                && self.idle.remove(&(other.bin, other.bytes, at))
            {
                self.parts.remove(&at);
                (address, part.bytes) = (address.min(at), part.bytes + other.bytes);
            }
        }
        self.parts.insert(address, part);
        self.idle.insert((part.bin, part.bytes, address));
    }

    fn take_idle_segments(&mut self) -> Vec<Buffer<u8>> {
        let mut taken = Vec::new();
        self.idle.retain(|&(_, bytes, address)| {
            let is_whole = self.segments.get(&address).is_some_and(|it| it.len() == bytes);
            if is_whole {
                self.parts.remove(&address);
                taken.extend(self.segments.remove(&address));
            }
            !is_whole
        });
        taken
    }
}

#[derive(Default)]
pub(crate) struct GraphPools {
    pools: FxHashMap<PoolId, Pool>,
    /// The pool of each block that is in use.
    blocks: FxHashMap<u64, PoolId>,
    /// The blocks among those that PyTorch has said are used on other streams.
    shared: BTreeSet<u64>,
    /// The pools of the open captures, newest last.
    capturing: Vec<PoolId>,
    /// To be freed once the device is idle, since a replay may be running.
    retired: Vec<Buffer<u8>>,
}

impl GraphPools {
    pub(crate) fn begin_capture(&mut self, id: PoolId) {
        self.pools.entry(id).or_default().graphs += 1;
        self.capturing.push(id);
    }

    pub(crate) fn end_capture(&mut self, id: PoolId) {
        self.capturing.retain(|&open| open != id);
        if let Some(pool) = self.pools.get_mut(&id) {
            for address in std::mem::take(&mut pool.held) {
                pool.make_idle(address);
            }
        }
    }

    /// One graph of the pool is gone.
    pub(crate) fn release(&mut self, id: PoolId) {
        let Some(pool) = self.pools.get_mut(&id) else { return };
        pool.graphs = pool.graphs.saturating_sub(1);
        if pool.graphs == 0 {
            // A capture that failed is released without being ended.
            self.end_capture(id);
            self.retire_idle_segments(id);
        }
    }

    fn retire_idle_segments(&mut self, id: PoolId) {
        let Some(pool) = self.pools.get_mut(&id).filter(|pool| pool.graphs == 0) else { return };
        self.retired.extend(pool.take_idle_segments());
        if pool.segments.is_empty() {
            self.pools.remove(&id);
        }
    }

    /// A block from the pool of the open capture, or else the size of the segment that it needs.
    pub(crate) fn allocate(&mut self, stream: usize, bytes: usize) -> Result<u64, usize> {
        let bytes = bytes.min(isize::MAX as usize).next_multiple_of(UNIT);
        let (id, is_small) = (self.open_pool(), bytes <= LARGEST_SMALL);
        match self.pools.entry(id).or_default().take((stream, is_small), bytes) {
            Some(address) => {
                self.blocks.insert(address, id);
                Ok(address)
            }
            None if !is_small && bytes < SHARED_SEGMENT / 2 => Err(SHARED_SEGMENT),
            None => Err(bytes.next_multiple_of(PAGE)),
        }
    }

    pub(crate) fn add_segment(&mut self, stream: usize, segment: Buffer<u8>) {
        let (address, bytes) = (segment.address().as_raw(), segment.len());
        let pool = self.pools.entry(self.open_pool()).or_default();
        pool.segments.insert(address, segment);
        pool.parts.insert(address, Part { bytes, bin: (stream, bytes == PAGE), segment: address });
        pool.make_idle(address);
    }

    fn open_pool(&self) -> PoolId {
        self.capturing.last().copied().unwrap_or(PoolId::UNANNOUNCED)
    }

    /// An address that is not of a pool is ignored.
    pub(crate) fn add_stream(&mut self, address: u64, stream: usize) {
        let pool = self.blocks.get(&address).and_then(|id| self.pools.get(id));
        if pool.is_some_and(|pool| pool.parts[&address].bin.0 != stream) {
            self.shared.insert(address);
        }
    }

    /// An address that is not of a pool is ignored.
    pub(crate) fn free(&mut self, address: u64) {
        let Some(id) = self.blocks.remove(&address) else { return };
        let is_shared = self.shared.remove(&address);
        let Some(pool) = self.pools.get_mut(&id) else { return };
        // Different graphs may be in the unannounced pool, and run at once.
        if id == PoolId::UNANNOUNCED || (is_shared && pool.graphs > 0) {
            pool.held.push(address);
        } else {
            pool.make_idle(address);
            self.retire_idle_segments(id);
        }
    }

    /// For an ordinary block whose streams cannot be asked, since they are capturing.
    pub(crate) fn retire(&mut self, buffer: Buffer<u8>) {
        self.retired.push(buffer);
    }

    pub(super) fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    pub(super) fn take_retired(&mut self) -> Vec<Buffer<u8>> {
        std::mem::take(&mut self.retired)
    }
}
