//! The memory of PyTorch's graphs.
//!
//! A replay uses every block that its capture allocated, freed or not. So those stay in the graph's
//! pool, where only its captures reuse them, until the last graph of the pool is gone.

use std::collections::BTreeMap;

use cuda_core::Buffer;
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct PoolId(pub(crate) u64, pub(crate) u64);

impl PoolId {
    /// For a capture that PyTorch did not begin. Nothing says when its graph goes, so it never does.
    const UNANNOUNCED: Self = Self(0, 0);
}

#[derive(Default)]
struct Pool {
    graphs: usize,
    /// By stream, size and address.
    idle: BTreeMap<(usize, usize, u64), Buffer<u8>>,
    /// Freed, but used on other streams of the capture, which may not have joined yet.
    held: Vec<(usize, Buffer<u8>)>,
}

impl Pool {
    fn make_idle(&mut self, stream: usize, buffer: Buffer<u8>) {
        self.idle.insert((stream, buffer.len(), buffer.address().as_raw()), buffer);
    }
}

#[derive(Default)]
pub(crate) struct GraphPools {
    pools: FxHashMap<PoolId, Pool>,
    /// The pools of the open captures, newest last.
    capturing: Vec<PoolId>,
    /// To be freed once the device is idle, since a replay may be running.
    retired: Vec<Buffer<u8>>,
}

impl GraphPools {
    pub(crate) fn is_capturing(&self) -> bool {
        !self.capturing.is_empty()
    }

    pub(crate) fn begin_capture(&mut self, id: PoolId) {
        self.pools.entry(id).or_default().graphs += 1;
        self.capturing.push(id);
    }

    pub(crate) fn end_capture(&mut self, id: PoolId) {
        self.capturing.retain(|&open| open != id);
        if let Some(pool) = self.pools.get_mut(&id) {
            for (stream, buffer) in std::mem::take(&mut pool.held) {
                pool.make_idle(stream, buffer);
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
            self.retired
                .extend(self.pools.remove(&id).into_iter().flat_map(|it| it.idle.into_values()));
        }
    }

    /// The pool of the open capture, and an idle block of it that is at most twice the size.
    /// The trace reader's `snapshot/pools.rs` follows this rule, to find caps that hold here.
    pub(crate) fn reuse(&mut self, stream: usize, bytes: usize) -> (PoolId, Option<Buffer<u8>>) {
        let id = self.capturing.last().copied().unwrap_or(PoolId::UNANNOUNCED);
        let idle = &mut self.pools.entry(id).or_default().idle;
        let mut fitting =
            idle.range((stream, bytes, 0)..=(stream, bytes.saturating_mul(2), u64::MAX));
        let key = fitting.next().map(|(&key, _)| key);
        (id, key.and_then(|key| idle.remove(&key)))
    }

    pub(crate) fn free(&mut self, id: PoolId, stream: usize, buffer: Buffer<u8>, is_shared: bool) {
        match self.pools.get_mut(&id) {
            None => self.retired.push(buffer),
            // Different graphs may be in that pool, and run at once.
            Some(pool) if is_shared || id == PoolId::UNANNOUNCED => {
                pool.held.push((stream, buffer))
            }
            Some(pool) => pool.make_idle(stream, buffer),
        }
    }

    /// For an ordinary block whose streams cannot be asked, since they are capturing.
    pub(crate) fn retire(&mut self, buffer: Buffer<u8>) {
        self.retired.push(buffer);
    }

    /// Gives none during a capture, which a wait for the device would ruin.
    pub(crate) fn take_retired(&mut self) -> Vec<Buffer<u8>> {
        if self.is_capturing() { Vec::new() } else { std::mem::take(&mut self.retired) }
    }
}
