//! One driver allocation for each buffer, so that a memory checker knows its bounds.

use std::num::NonZeroUsize;
use std::sync::Arc;

use cuda_driver::DeviceMemory;

use super::state::Core;
use crate::base::Result;
use crate::memory::Allocation;
use crate::runtime::Stream;

/// Bytes counted against the cap until this is dropped.
struct Charge {
    core: Arc<Core>,
    bytes: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.core.lock().reserved.refund(self.bytes);
    }
}

pub(super) fn allocate(
    core: &Arc<Core>,
    stream: &Stream,
    bytes: NonZeroUsize,
) -> Result<Allocation> {
    let (gpu, bytes) = (&core.gpu, bytes.get());
    gpu.shared().run_deferred();
    let mut state = core.lock();
    let shortage = state.shortage(core.mode, bytes);
    let fits = bytes as u64 <= core.policy.limit() && state.reserved.charge(bytes);
    drop(state);
    if !fits {
        return Err(gpu.over_cap(shortage));
    }
    let charge = Charge { core: core.clone(), bytes };
    match gpu.with_reclaim(bytes, || DeviceMemory::allocate(gpu.context(), bytes)) {
        Ok(memory) => {
            core.lock().note_reserved();
            Ok(Allocation::of_device_memory(stream, memory).with_guard(charge))
        }
        Err(error) => {
            drop(charge);
            Err(gpu.explain(error, shortage))
        }
    }
}
