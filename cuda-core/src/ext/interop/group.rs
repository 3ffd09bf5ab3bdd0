//! Buffers that several devices' streams use in one collective operation, which another library queues
//! when its group ends. Nothing here knows that library, so it runs on the simulator.

use std::cell::RefCell;

use cuda_driver::DeviceId;

use crate::base::{Error, ErrorKind, MemoryKind, Result, RwGuard};
use crate::context::{DeferredCalls, Pass};
use crate::memory::{Access, Loan};
use crate::ops::{Engine, Operand};
use crate::runtime::{Device, Stream};

/// Opens a device's default arena to its peers, and returns those that can reach its memory.
pub(super) fn open_to_peers(device: &Device) -> Result<Vec<DeviceId>> {
    match device.arena().and_then(|arena| arena.grant_peers()) {
        // With no arena, or in pass-through, there is nothing to grant here.
        Err(error) if error.kind() == ErrorKind::NotSupported => device.gpu().possible_peers(false),
        granted => granted,
    }
}

/// One device's part in a group.
#[derive(Debug, Clone, Copy)]
pub(super) struct Member<'a> {
    pub(super) stream: &'a Stream,
    /// From [`open_to_peers`].
    pub(super) peers: &'a [DeviceId],
}

/// Keeps sleeps, replays and revocations off a group's buffers. Drop it once the work is all queued.
pub(super) struct Group<'a> {
    members: Vec<Member<'a>>,
    loans: RefCell<Vec<(Loan, Vec<Pass>)>>,
    _grants: Vec<RwGuard<'a>>,
    _calls: DeferredCalls,
}

impl<'a> Group<'a> {
    pub(super) fn open(members: Vec<Member<'a>>) -> Result<Self> {
        let _calls = DeferredCalls::open()?;
        let grants = members.iter().map(|member| member.stream.gpu().hold_grants());
        let _grants = grants.collect::<Result<_>>()?;
        Ok(Self { members, loans: RefCell::default(), _grants, _calls })
    }

    /// Adds a use by the member at `index`, whose peers may reach straight into the memory.
    pub(super) fn add(
        &self,
        index: usize,
        operand: Operand<'_>,
        access: Option<Access<'_>>,
    ) -> Result<()> {
        let Member { stream: own, peers } = self.members[index];
        let (memory, _) = operand;
        if memory.kind() == MemoryKind::Device && memory.device() != own.device().id() {
            return Err(Error::invalid(format!(
                "the rank on device {} was given a buffer of device {}; copy it over first",
                own.device().id().ordinal(),
                memory.device().ordinal()
            )));
        }
        let loan = own.lend_access(access)?;
        let gate = memory.resource().gate();
        let mut passes = Vec::new();
        let others = self.members.iter().map(|member| member.stream);
        for peer in others.filter(|other| peers.contains(&other.device().id())) {
            // The copy engine needs no grant to plain memory, for which NCCL enables access itself.
            if !peer.reaches(Engine::Copy, operand)? {
                return Err(peer.missing_grant(operand));
            }
            // A sleep waits for the streams that the gate knows.
            if let Some(gate) = &gate {
                let asleep = || Error::of(ErrorKind::Asleep, "the memory is going to sleep");
                passes.push(gate.enter(peer.timeline()).ok_or_else(asleep)?);
            }
        }
        self.loans.borrow_mut().push((loan, passes));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use cuda_test_utils::TestDriver;
    use cuda_test_utils::sim::{Capability, Machine, MachineBuilder};

    use super::*;
    use crate::alloc::PlainDevice;
    use crate::arena::Arena;
    use crate::graph::Graph;
    use crate::memory::{Buffer, MemoryResource, Use};
    use crate::ops::Flag;
    use crate::sleep::SleepContents;

    type TestRank = (Stream, Vec<DeviceId>);

    fn two_ranks(machine: MachineBuilder) -> Result<[TestRank; 2]> {
        let driver = TestDriver::simulated(machine.devices(2).build()).unwrap();
        let rank = |ordinal| -> Result<TestRank> {
            let device = Device::open_with(driver.driver(), ordinal)?;
            Ok((device.new_stream()?, open_to_peers(&device)?))
        };
        Ok([rank(0)?, rank(1)?])
    }

    fn group_of(ranks: &[TestRank]) -> Result<Group<'_>> {
        Group::open(ranks.iter().map(|(stream, peers)| Member { stream, peers }).collect())
    }

    fn add_to_first(group: &Group<'_>, buffer: &mut Buffer<u32>) -> Result<()> {
        let view = buffer.view_mut();
        group.add(0, (view.allocation(), Use::Write), view.access())
    }

    #[test]
    fn default_and_plain_memory_is_taken_and_other_memory_needs_its_grant() -> Result<()> {
        let ranks = two_ranks(Machine::builder())?;
        let here = &ranks[0].0;
        let there = &ranks[1].0;
        let arena = Arena::builder(here.device()).build()?;
        let group = group_of(&ranks)?;
        add_to_first(&group, &mut here.zeros(1)?)?;
        add_to_first(&group, &mut PlainDevice::new().alloc(here, 1)?)?;
        let error = add_to_first(&group, &mut there.zeros(1)?).unwrap_err();
        assert!(error.to_string().contains("a buffer of device 1"), "{error}");

        let mut own = arena.alloc(here, 1)?;
        let error = add_to_first(&group, &mut own).unwrap_err();
        assert!(error.to_string().contains("grant_peers"), "{error}");
        arena.grant_peers()?;
        add_to_first(&group, &mut own)
    }

    #[test]
    fn devices_that_cannot_be_peers_need_no_grant() -> Result<()> {
        let ranks = two_ranks(Machine::builder().without(Capability::PeerAccess))?;
        add_to_first(&group_of(&ranks)?, &mut ranks[0].0.zeros(1)?)
    }

    #[test]
    fn its_own_thread_cannot_take_the_memory_from_under_it() -> Result<()> {
        let ranks = two_ranks(Machine::builder())?;
        let here = &ranks[0].0;
        let there = &ranks[1].0;
        let arena = here.device().arena()?;
        let mut buffer = here.zeros::<u32>(1)?;
        let mut graph = Graph::capture(here.device(), |it| it.fill(&mut buffer, 1))?;
        let group = group_of(&ranks)?;
        add_to_first(&group, &mut buffer)?;
        for refused in [
            arena.sleep(SleepContents::Save),
            arena.set_access(there.device(), cuda_driver::Access::None),
            graph.replay(here),
            group_of(&ranks).map(drop),
        ] {
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::InUse);
        }
        assert!(group.loans.borrow()[0].0.is_held());
        drop(group);
        graph.replay(here)
    }

    #[test]
    fn a_sleep_waits_for_the_group_and_then_for_every_rank() -> Result<()> {
        let ranks = two_ranks(Machine::builder())?;
        let here = &ranks[0].0;
        let there = &ranks[1].0;
        let arena = here.device().arena()?;
        let mut buffer = here.zeros::<u32>(1)?;
        let flag = Flag::new(there.device())?;
        let group = group_of(&ranks)?;
        add_to_first(&group, &mut buffer)?;
        std::thread::scope(|scope| {
            let sleeper = scope.spawn(|| arena.sleep(SleepContents::Save));
            let is_blocked = || {
                std::thread::sleep(Duration::from_millis(50));
                !sleeper.is_finished()
            };
            let waits_for_group = is_blocked();
            // The peer's work on the buffer, which the library queues as its group ends.
            there.wait_until(&flag, 1)?;
            drop(group);
            let waits_for_peer = is_blocked();
            flag.store(1);
            assert!(waits_for_group && waits_for_peer);
            sleeper.join().unwrap()
        })
    }
}
