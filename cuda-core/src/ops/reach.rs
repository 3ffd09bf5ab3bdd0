//! Whether a stream's device reaches some memory, and what to do if it does not.
//!
//! Local memory costs one comparison. For any other the driver is asked, since it alone knows every
//! grant, other libraries' included.
#![allow(unsafe_code)]

use cuda_driver::{Access, DeviceId};

use crate::base::RwGuard;
use crate::base::{Error, MemoryKind, Result};
pub(crate) use crate::memory::Engine;
use crate::memory::{Allocation, PeerUse, PeerUses, Use};
use crate::runtime::{Device, Stream};

/// Memory, and what an operation does with it.
pub(crate) type Operand<'a> = (&'a Allocation, Use);

/// How an operation gets to its memory.
pub(crate) enum Route<'a> {
    /// Keep this until the operation is queued.
    Direct(Option<RwGuard<'a>>),
    /// This is the first operand that the device does not reach.
    Blocked(Operand<'a>),
}

fn access_for(usage: Use) -> Access {
    if usage == Use::Write { Access::ReadWrite } else { Access::Read }
}

impl Stream {
    #[inline(always)]
    pub(crate) fn route<'a>(
        &'a self,
        engine: Engine,
        operands: impl IntoIterator<Item = Operand<'a>, IntoIter: Clone>,
    ) -> Result<Route<'a>> {
        let mut operands = operands.into_iter();
        if operands.clone().all(|(memory, _)| memory.is_local_to(self)) {
            return Ok(Route::Direct(None));
        }
        self.route_remote(engine, &mut operands)
    }

    #[cold]
    #[inline(never)]
    fn route_remote<'a>(
        &'a self,
        engine: Engine,
        operands: &mut dyn Iterator<Item = Operand<'a>>,
    ) -> Result<Route<'a>> {
        let held = self.gpu().hold_grants()?;
        for operand in operands {
            if !self.reaches(engine, operand)? {
                return Ok(Route::Blocked(operand));
            }
        }
        Ok(Route::Direct(Some(held)))
    }

    /// Memory that is asleep or another driver's passes here, and is refused when it is submitted.
    pub(crate) fn reaches(&self, engine: Engine, (memory, usage): Operand<'_>) -> Result<bool> {
        let Some(peer_use) = self.peer_use(engine, (memory, usage)) else { return Ok(true) };
        // SAFETY: an allocation keeps its pool.
        let is_granted = unsafe { self.is_granted(peer_use)? };
        if is_granted && self.capture().is_some() {
            memory.resource().note_peer_use(peer_use);
        }
        Ok(is_granted)
    }

    /// For memory that a graph is being given, and that this stream's device reaches.
    pub(crate) fn note_peer_uses<'a>(
        &self,
        engine: Engine,
        operands: impl Iterator<Item = Operand<'a>>,
    ) {
        for operand in operands {
            if let Some(peer_use) = self.peer_use(engine, operand) {
                operand.0.resource().note_peer_use(peer_use);
            }
        }
    }

    /// `None` if the use needs no grant.
    fn peer_use(&self, engine: Engine, (memory, usage): Operand<'_>) -> Option<PeerUse> {
        let needs_none = memory.is_local_to(self)
            || memory.size() == 0
            || memory.kind() == MemoryKind::Managed
            || memory.origin().driver() != self.driver();
        let device = self.device().id();
        let address = memory.start();
        (!needs_none).then_some(PeerUse { device, address, engine, usage })
    }

    /// # Safety
    /// If the memory is a pool's, that pool outlives the call.
    unsafe fn is_granted(&self, peer_use: PeerUse) -> Result<bool> {
        let gpu = self.gpu();
        let PeerUse { address, engine, usage, .. } = peer_use;
        // SAFETY: passed on to the caller.
        let reach = gpu.enter_and_call(|context| unsafe { context.reach(address) })?;
        let granted = reach.map(|it| if engine == Engine::Copy { it.copies } else { it.kernels });
        Ok(granted.is_none_or(|granted| granted >= access_for(usage)))
    }

    /// Refuses a replay that would fault, since this device has lost a grant that it had at the capture.
    ///
    /// # Safety
    /// The graph holds the memory of `uses`.
    pub(crate) unsafe fn check_grants(&self, uses: &PeerUses) -> Result<()> {
        let own = self.device().id();
        for peer_use in uses.iter().filter(|it| it.device == own) {
            // SAFETY: held memory keeps its pool.
            if !unsafe { self.is_granted(peer_use)? } {
                return Err(Error::invalid(format!(
                    "the graph needs Access::{:?} to another device's memory at {:?}, which has been \
                     taken from device {}; grant it again, or capture a graph without that buffer",
                    access_for(peer_use.usage),
                    peer_use.address,
                    own.ordinal()
                )));
            }
        }
        Ok(())
    }

    /// Runs `work` on a stream of a device that reaches the operand, at this point in this stream.
    /// A graph belongs to one device, so a capture refuses.
    #[cold]
    pub(crate) fn detour<R>(
        &self,
        operand: Operand<'_>,
        work: impl FnOnce(&Stream) -> Result<R>,
    ) -> Result<R> {
        self.refuse_in_capture(operand)?;
        let there = self.sibling(operand.0.devices().user)?.new_stream()?;
        there.wait(self)?;
        let outcome = work(&there);
        let joined = self.wait(&there);
        outcome.and_then(|value| joined.map(|()| value))
    }

    pub(crate) fn refuse_in_capture(&self, operand: Operand<'_>) -> Result<()> {
        if self.capture().is_some() { Err(self.missing_grant(operand)) } else { Ok(()) }
    }

    /// Another device of this stream's driver.
    pub(crate) fn sibling(&self, id: DeviceId) -> Result<Device> {
        Device::open_with(self.driver(), id.ordinal())
    }

    #[cold]
    pub(crate) fn missing_grant(&self, (memory, usage): Operand<'_>) -> Error {
        let kind = memory.kind();
        let holder = memory.device();
        if kind == MemoryKind::Device
            && let Err(error) = self.gpu().check_can_reach(holder)
        {
            return error;
        }
        let own = self.device().id().ordinal();
        let holder = holder.ordinal();
        let access = access_for(usage);
        let what = if kind == MemoryKind::Device { "memory" } else { "pinned memory" };
        Error::invalid(format!(
            "device {own} needs Access::{access:?} to this {what} of device {holder}; grant it with \
             set_access or grant_peers on the arena or pool, peer_access on a virtual buffer's \
             builder, or Context::enable_peer_access for plain memory"
        ))
    }
}
