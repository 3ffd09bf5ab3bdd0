//! Best fit with coalescing, over slabs that need not be adjacent.

use std::collections::{BTreeMap, BTreeSet};

use cuda_driver::DevicePtr;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Extent {
    pub(super) bytes: usize,
    pub(super) address: DevicePtr,
}

impl Extent {
    fn end(self) -> DevicePtr {
        self.address.byte_add(self.bytes)
    }
}

/// The free parts of some slabs.
#[derive(Debug, Default)]
pub(super) struct FreeExtents {
    by_size: BTreeSet<Extent>,
    by_address: BTreeMap<DevicePtr, usize>,
    /// A copy cannot span two of the driver's allocations, so nothing merges across these.
    slabs: BTreeMap<DevicePtr, usize>,
    bytes: usize,
}

impl FreeExtents {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds a slab whose first `taken` bytes are in use.
    pub(super) fn add_slab(&mut self, slab: Extent, taken: usize) {
        self.slabs.insert(slab.address, slab.bytes);
        self.insert_rest(slab, taken);
    }

    pub(super) fn is_free(&self, slab: Extent) -> bool {
        self.by_size.contains(&slab)
    }

    /// The slab is all free.
    pub(super) fn remove_slab(&mut self, slab: Extent) {
        self.slabs.remove(&slab.address);
        self.remove(slab);
    }

    pub(super) fn largest(&self) -> usize {
        self.by_size.last().map_or(0, |extent| extent.bytes)
    }

    pub(super) fn take(&mut self, bytes: usize) -> Option<Extent> {
        let fit = *self.by_size.range(Extent { bytes, address: DevicePtr::NULL }..).next()?;
        self.remove(fit);
        self.insert_rest(fit, bytes);
        Some(Extent { bytes, ..fit })
    }

    pub(super) fn give(&mut self, mut extent: Extent) {
        if let Some((&address, &bytes)) = self.by_address.get_key_value(&extent.end())
            && !self.slabs.contains_key(&address)
        {
            self.remove(Extent { bytes, address });
            extent.bytes += bytes;
        }
        if !self.slabs.contains_key(&extent.address)
            && let Some((&address, &bytes)) = self.by_address.range(..extent.address).next_back()
            && address.byte_add(bytes) == extent.address
        {
            self.remove(Extent { bytes, address });
            extent = Extent { bytes: bytes + extent.bytes, address };
        }
        self.insert_rest(extent, 0);
    }

    fn insert_rest(&mut self, of: Extent, after: usize) {
        let rest = Extent { bytes: of.bytes - after, address: of.address.byte_add(after) };
        if rest.bytes > 0 {
            self.by_size.insert(rest);
            self.by_address.insert(rest.address, rest.bytes);
            self.bytes += rest.bytes;
        }
    }

    fn remove(&mut self, extent: Extent) {
        self.by_size.remove(&extent);
        self.by_address.remove(&extent.address);
        self.bytes -= extent.bytes;
    }
}
