//! The stream-ordered memory that the program holds, by address.

use std::sync::{Arc, Mutex, MutexGuard};

use cuda_core::Buffer;
use rustc_hash::FxHashMap;

use super::{Heap, Lane};
use crate::gpu::Gpu;
use crate::lock;

/// So that threads seldom meet.
const SHARD_BITS: u32 = 5;

pub(crate) struct Block {
    pub(crate) buffer: Buffer<u8>,
    pub(crate) heap: &'static Heap,
    /// It was allocated in the order of this lane's stream.
    pub(crate) lane: Arc<Lane>,
    /// The raw handles of other streams that PyTorch has said use it.
    pub(crate) other_streams: Vec<usize>,
}

#[derive(Default)]
pub(crate) struct Blocks([Mutex<FxHashMap<u64, Block>>; 1 << SHARD_BITS]);

impl Blocks {
    fn shard(&self, address: u64) -> MutexGuard<'_, FxHashMap<u64, Block>> {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        lock(&self.0[(address.wrapping_mul(GOLDEN_RATIO) >> (64 - SHARD_BITS)) as usize])
    }

    /// Returns the buffer's address.
    pub(crate) fn insert(&self, buffer: Buffer<u8>, heap: &'static Heap, lane: Arc<Lane>) -> u64 {
        // From here on, the buffer counts all that its stream is given as a use.
        let address = buffer.address().as_raw();
        let block = Block { buffer, heap, lane, other_streams: Vec::new() };
        self.shard(address).insert(address, block);
        address
    }

    pub(crate) fn contains(&self, address: u64) -> bool {
        self.shard(address).contains_key(&address)
    }

    pub(crate) fn remove(&self, address: u64) -> Option<Block> {
        self.shard(address).remove(&address)
    }

    /// Whether the heap of an ended context still has blocks on the device.
    pub(crate) fn has_orphans_on(&self, gpu: &Gpu) -> bool {
        let is_orphan = |block: &Block| block.heap.has_ended() && block.heap.gpu().is(gpu);
        self.0.iter().any(|shard| lock(shard).values().any(is_orphan))
    }

    /// Says whether the address is a block's.
    pub(crate) fn add_stream(&self, address: u64, stream: usize) -> bool {
        let mut shard = self.shard(address);
        let Some(block) = shard.get_mut(&address) else { return false };
        if !block.other_streams.contains(&stream) {
            block.other_streams.push(stream);
        }
        true
    }
}
