//! Physical device memory and its mappings.
//!
//! The driver's handles change at each wake, so their owners get handles of ours.

use std::collections::BTreeMap;
use std::ops::Range;

use cuda_core::Result;
use cuda_core::driver::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationProp, CUmemLocation,
};
use rangemap::RangeSet;

use super::account::{Charge, Counted};
use super::backup::Backup;
use super::eviction::Saved;
use crate::failure::{invalid_value, real};
use crate::gpu::Gpu;
use crate::tags::Tag;

/// The driver's handles are host addresses, so none has these bits.
const HANDLE_MARK: u64 = 0xfe << 56;

/// Who has created some physical memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    Program,
    /// The hook, for one large `cuMemAlloc`.
    Linear,
    /// The arena of the small ones.
    LinearArena,
    /// An arena of stream-ordered memory.
    OrderedArena,
    /// Such an arena, whose context has ended while it had blocks.
    Orphan,
}

pub(super) enum Residence {
    Awake { handle: u64, _charge: Charge },
    Asleep { _counted: Counted },
}

pub(super) struct Physical {
    pub(super) gpu: &'static Gpu,
    pub(super) bytes: usize,
    pub(super) properties: CUmemAllocationProp,
    pub(super) residence: Residence,
    pub(super) tag: Option<Tag>,
    /// Another process or device may reach it, so it stays awake.
    pub(super) is_shared: bool,
    pub(super) mappings: Vec<Mapping>,
    /// Where the backup has its contents.
    pub(super) saved: Vec<Saved>,
    owner: Owner,
    references: usize,
    _direct: Option<Counted>,
}

pub(super) struct Mapping {
    pub(super) address: u64,
    pub(super) grants: Vec<CUmemAccessDesc>,
    /// Whether the driver has it now.
    pub(super) is_present: bool,
}

#[derive(Default)]
pub(crate) struct Ledger {
    /// By our handle.
    pub(super) physicals: BTreeMap<u64, Physical>,
    /// Our handle for the mapping at each address.
    addresses: BTreeMap<u64, u64>,
    pub(super) backup: Backup,
    peers: Vec<&'static Gpu>,
    created: u64,
    unmaps: u64,
}

// SAFETY: the one pointer, in the properties, is for Windows.
unsafe impl Send for Ledger {}

pub(super) fn read_write(gpu: &Gpu) -> CUmemAccessDesc {
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    CUmemAccessDesc { location: gpu.location(), flags }
}

pub(super) fn is_same(one: &CUmemLocation, other: &CUmemLocation) -> bool {
    // SAFETY: whoever made a location gave its ID.
    one.type_ == other.type_ && unsafe { one.id() == other.id() }
}

impl Residence {
    pub(super) fn create(
        gpu: &'static Gpu,
        bytes: usize,
        of: &CUmemAllocationProp,
    ) -> Result<Self> {
        let (charge, mut handle) = (gpu.account.charge(bytes)?, 0);
        // SAFETY: both pointers are valid.
        unsafe { real!(cuMemCreate(&mut handle, bytes, of, 0))? };
        Ok(Self::Awake { handle, _charge: charge.spent() })
    }
}

impl Physical {
    pub(super) fn drivers_handle(&self) -> Option<u64> {
        if let Residence::Awake { handle, .. } = self.residence { Some(handle) } else { None }
    }

    /// Lets `peer` reach memory that the hook has made, if the hardware can.
    fn open_to(&mut self, peer: &Gpu) {
        if self.owner == Owner::Program
            || peer.is(self.gpu)
            || !peer.device.can_access_peer(self.gpu.device.id()).unwrap_or(false)
        {
            return;
        }
        let grant = read_write(peer);
        for mapping in &mut self.mappings {
            // SAFETY: the range is a whole mapping. A device has room for only so many peers.
            let set = || unsafe { real!(cuMemSetAccess(mapping.address, self.bytes, &grant, 1)) };
            if !mapping.is_present || set().is_ok() {
                mapping.note_grant(grant);
            }
        }
    }
}

impl Mapping {
    fn note_grant(&mut self, grant: CUmemAccessDesc) {
        self.grants.retain(|old| !is_same(&old.location, &grant.location));
        if grant.flags != CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE {
            self.grants.push(grant);
        }
    }
}

impl Ledger {
    pub(crate) fn is_ours(handle: u64) -> bool {
        handle & (0xff << 56) == HANDLE_MARK
    }

    fn physical(&mut self, handle: u64) -> Result<&mut Physical> {
        self.physicals.get_mut(&handle).filter(|it| it.references > 0).ok_or_else(invalid_value)
    }

    /// The address and our handle of each mapping that has a byte in the range.
    fn mappings_in(&self, address: u64, bytes: usize) -> Vec<(u64, u64)> {
        let reaches =
            |&(start, handle): &(&u64, &u64)| start + self.physicals[handle].bytes as u64 > address;
        let before = self.addresses.range(..address).next_back().filter(reaches);
        let within = self.addresses.range(address..address.saturating_add(bytes as u64));
        before.into_iter().chain(within).map(|(&start, &handle)| (start, handle)).collect()
    }

    pub(crate) fn create(
        &mut self,
        gpu: &'static Gpu,
        bytes: usize,
        properties: CUmemAllocationProp,
        (owner, tag): (Owner, Option<Tag>),
    ) -> Result<u64> {
        let residence = Residence::create(gpu, bytes, &properties)?;
        let is_direct = matches!(owner, Owner::Program | Owner::Linear);
        let physical = Physical {
            gpu,
            bytes,
            properties,
            residence,
            tag,
            is_shared: false,
            mappings: Vec::new(),
            saved: Vec::new(),
            owner,
            references: 1,
            _direct: is_direct.then(|| gpu.account.direct.count(bytes)),
        };
        self.created += 1;
        self.physicals.insert(HANDLE_MARK | self.created, physical);
        Ok(HANDLE_MARK | self.created)
    }

    pub(crate) fn release(&mut self, handle: u64) -> Result<()> {
        self.physical(handle)?.references -= 1;
        self.remove_if_unused(handle)
    }

    fn remove_if_unused(&mut self, handle: u64) -> Result<()> {
        let physical = &self.physicals[&handle];
        if physical.references > 0 || !physical.mappings.is_empty() {
            return Ok(());
        }
        // SAFETY: the ledger holds one reference to the driver's handle, which ends here.
        let released = physical.drivers_handle().map(|it| unsafe { real!(cuMemRelease(it)) });
        self.physicals.remove(&handle);
        released.unwrap_or(Ok(()))
    }

    /// `None` if the address is not in our mappings.
    pub(crate) fn retain(&mut self, address: u64) -> Option<Result<u64>> {
        let &(_, handle) = self.mappings_in(address, 1).first()?;
        let physical = self.physicals.get_mut(&handle)?;
        // To the program, the rest is not virtual memory.
        if physical.owner != Owner::Program {
            return Some(Err(invalid_value()));
        }
        physical.references += 1;
        Some(Ok(handle))
    }

    pub(crate) fn gpu_of(&mut self, handle: u64) -> Result<&'static Gpu> {
        Ok(self.physical(handle)?.gpu)
    }

    /// Runs `work` with the driver's handle.
    pub(crate) fn lend(&mut self, handle: u64, work: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        work(self.physical(handle)?.drivers_handle().ok_or_else(invalid_value)?)
    }

    /// Like [`Ledger::lend`], for work after which the memory must stay awake.
    pub(crate) fn share(
        &mut self,
        handle: u64,
        work: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        self.lend(handle, work)?;
        self.physical(handle)?.is_shared = true;
        Ok(())
    }

    /// Keeps the mappings of a range awake, and gives each with the driver's handle.
    pub(crate) fn share_range(&mut self, address: u64, bytes: usize) -> Vec<(Range<u64>, u64)> {
        let mut shared = Vec::new();
        for (start, handle) in self.mappings_in(address, bytes) {
            if let Some(physical) = self.physicals.get_mut(&handle)
                && let Some(handle) = physical.drivers_handle()
            {
                physical.is_shared = true;
                shared.push((start..start + physical.bytes as u64, handle));
            }
        }
        shared
    }

    pub(crate) fn has_shared_memory(&self) -> bool {
        self.physicals.values().any(|physical| physical.is_shared)
    }

    pub(crate) fn map(
        &mut self,
        address: u64,
        bytes: usize,
        offset: usize,
        handle: u64,
    ) -> Result<()> {
        // SAFETY: the driver checks the range.
        self.lend(handle, |it| unsafe { real!(cuMemMap(address, bytes, offset, it, 0)) })?;
        let physical = self.physical(handle)?;
        // No driver maps a part of a handle yet, and a wake would map it whole.
        physical.is_shared |= bytes != physical.bytes;
        physical.mappings.push(Mapping { address, grants: Vec::new(), is_present: true });
        self.addresses.insert(address, handle);
        Ok(())
    }

    /// The range may have others' mappings too, and ours that are asleep.
    ///
    /// # Safety
    /// No work uses the range.
    pub(crate) unsafe fn unmap(&mut self, address: u64, bytes: usize) -> Result<()> {
        let mut inside = self.mappings_in(address, bytes);
        inside.retain(|&(start, _)| start >= address);
        let end =
            address.checked_add(bytes as u64).filter(|_| bytes > 0).ok_or_else(invalid_value)?;
        let mut present = RangeSet::from_iter(std::iter::once(address..end));
        for &(start, handle) in &inside {
            let physical = &self.physicals[&handle];
            let mapping = start..start + physical.bytes as u64;
            match physical.residence {
                Residence::Awake { .. } => {}
                Residence::Asleep { .. } if mapping.end > end => return Err(invalid_value()),
                Residence::Asleep { .. } => present.remove(mapping),
            }
        }
        for part in present {
            // SAFETY: the caller vouches for the range.
            unsafe { real!(cuMemUnmap(part.start, (part.end - part.start) as usize))? };
        }
        self.unmaps += 1;
        for (start, handle) in inside {
            self.addresses.remove(&start);
            if let Some(physical) = self.physicals.get_mut(&handle) {
                physical.mappings.retain(|mapping| mapping.address != start);
            }
            self.remove_if_unused(handle)?;
        }
        Ok(())
    }

    /// It changes whenever an address may have changed hands.
    pub(crate) fn generation(&self) -> u64 {
        self.unmaps
    }

    pub(crate) fn set_access(
        &mut self,
        address: u64,
        bytes: usize,
        grants: &[CUmemAccessDesc],
    ) -> Result<()> {
        // SAFETY: the list has that length, and the driver checks the range.
        unsafe { real!(cuMemSetAccess(address, bytes, grants.as_ptr(), grants.len()))? };
        for (start, handle) in self.mappings_in(address, bytes) {
            let Some(physical) = self.physicals.get_mut(&handle) else { continue };
            for mapping in physical.mappings.iter_mut().filter(|it| it.address == start) {
                for &grant in grants {
                    mapping.note_grant(grant);
                }
            }
            for peer in &self.peers {
                physical.open_to(peer);
            }
        }
        Ok(())
    }

    pub(crate) fn add_peer(&mut self, peer: &'static Gpu) {
        if self.peers.iter().any(|known| known.is(peer)) {
            return;
        }
        self.peers.push(peer);
        for physical in self.physicals.values_mut() {
            physical.open_to(peer);
        }
    }

    pub(crate) fn change_owner(&mut self, gpu: &Gpu, from: Owner, to: Owner) {
        for physical in self.physicals.values_mut() {
            if physical.gpu.is(gpu) && physical.owner == from {
                physical.owner = to;
            }
        }
    }

    /// Frees the chunks of arenas that can no longer do so.
    ///
    /// # Safety
    /// Nothing uses that memory.
    pub(crate) unsafe fn free_all_of(&mut self, gpu: &Gpu, owner: Owner) -> Result<()> {
        let mut ranges = Vec::new();
        for physical in self.physicals.values_mut().filter(|it| it.gpu.is(gpu) && it.owner == owner)
        {
            physical.references = 0;
            ranges.extend(physical.mappings.iter().map(|it| (it.address, physical.bytes)));
        }
        // SAFETY: the caller vouches for them.
        ranges.into_iter().try_for_each(|(address, bytes)| unsafe { self.unmap(address, bytes) })
    }
}
