//! One driver allocation for each buffer, so that a memory checker knows its bounds.

use std::num::NonZeroUsize;
use std::sync::Arc;

use super::cap::{Reserved, SharedCap};
use super::state::Mode;
use crate::alloc::plain;
use crate::base::{MemoryHolder, MemoryStats, Mutex, Rank, Result, Shortage, Usage};
use crate::context::{Cache, DeviceState, Drops, Entered, Label};
use crate::memory::{Allocation, FreeListener};
use crate::runtime::Stream;

pub(super) struct PassThrough {
    pub(super) gpu: DeviceState,
    pub(super) cap: Arc<SharedCap>,
    device_memory: usize,
    reserved: Mutex<Reserved>,
}

impl PassThrough {
    pub(super) fn new(gpu: &DeviceState, cap: Arc<SharedCap>, label: Label) -> Result<Arc<Self>> {
        let reserved = Mutex::new(Rank::Arena, Reserved::new(&cap));
        let device_memory = gpu.device().total_memory()?;
        let resource = Arc::new(Self { gpu: gpu.clone(), cap, device_memory, reserved });
        gpu.add_cache(&resource, label);
        Ok(resource)
    }

    pub(super) fn allocate(
        self: &Arc<Self>,
        stream: &Stream,
        bytes: NonZeroUsize,
    ) -> Result<Allocation> {
        let gpu = &self.gpu;
        let bytes = bytes.get();
        let entered = &plain::enter(gpu)?;
        let charge = || {
            let mut reserved = self.reserved.lock();
            let live = reserved.used() + reserved.used_by_others();
            let usage = Usage { live, cap: reserved.limit(), ..Usage::default() };
            let shortage = Shortage::of_memory(Mode::Shared.name(), bytes, usage);
            if bytes <= self.device_memory && reserved.charge(bytes) {
                Ok(shortage)
            } else {
                Err(shortage)
            }
        };
        let charged = gpu.shared().retry_after_drops(entered, charge);
        let shortage = charged.map_err(|shortage| gpu.over_cap(entered, shortage))?;
        match plain::allocate_device_memory(gpu, entered, bytes) {
            Ok(memory) => {
                self.reserved.lock().note_peak();
                Ok(Allocation::of_device_memory(stream, memory).with_listener(self.clone(), bytes))
            }
            Err(error) => {
                self.reserved.lock().refund(bytes);
                Err(gpu.explain(entered, error, shortage))
            }
        }
    }

    pub(super) fn stats(&self) -> MemoryStats {
        self.gpu.shared().settle(Drops::All);
        let Ok(reserved) = self.reserved.lock_unless_forked(self.gpu.driver()) else {
            return MemoryStats::default();
        };
        MemoryStats { live: reserved.used(), peak_live: reserved.peak(), ..reserved.stats() }
    }

    pub(super) fn reset_peak(&self) {
        self.gpu.shared().settle(Drops::All);
        if let Ok(mut reserved) = self.reserved.lock_unless_forked(self.gpu.driver()) {
            reserved.reset_peak();
        }
    }

    pub(super) fn usage(&self) -> Result<Usage> {
        let reserved = self.reserved.lock_unless_forked(self.gpu.driver())?;
        Ok(Usage { live: reserved.used(), cap: reserved.limit(), ..Usage::default() })
    }
}

impl FreeListener for PassThrough {
    fn on_free(self: Arc<Self>, bytes: usize) {
        self.reserved.lock().refund(bytes);
    }
}

impl Cache for PassThrough {
    fn holding(&self, _: &Entered) -> MemoryHolder {
        MemoryHolder::new(Mode::Shared.name(), self.usage().unwrap_or_default())
    }
}
