//! NCCL's groups, on this crate's buffers.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ::cudarc::driver::CudaStream;
use ::cudarc::nccl::result::NcclError;
use ::cudarc::nccl::{Comm, Id, group_end, group_start};
use bytemuck::Pod;
use cuda_driver::DeviceId;

use super::super::group::{Group, Member, open_to_peers};
use super::{Lent, LentMut, SharedStream};
use crate::base::{Error, ErrorKind, GIB, Result};
use crate::memory::{Use, View, ViewMut};
use crate::runtime::{Device, Stream};

/// Room for a communicator's code and buffers. Its ranks start together, so it gets no second try.
const COMMUNICATOR_BYTES: usize = GIB;

/// The ranks of an NCCL communicator that this thread drives, each with a stream of its own.
///
/// Making it grants each device's default arena to its peers, since within one process NCCL writes
/// straight into other ranks' buffers. Dropping it waits for its streams.
///
/// ```no_run
/// use cuda_core::{Buffer, Device, Result, interop::cudarc::Nccl};
/// use cudarc::nccl::ReduceOp;
///
/// fn sum(devices: &[Device], values: &mut [Buffer<f32>]) -> Result<()> {
///     Nccl::new(devices)?.group(
///         values,
///         |rank, values| rank.lend_mut(values),
///         |comm, values| comm.all_reduce_in_place(values, &ReduceOp::Sum),
///     )
/// }
/// ```
#[derive(Debug)]
pub struct Nccl {
    comms: Vec<Comm>,
    streams: Vec<SharedStream>,
    /// Who can reach each rank's memory.
    peers: Vec<Vec<DeviceId>>,
}

/// Lends buffers to one rank, in [`Nccl::group`]. They stay lent until the group has been queued.
pub struct NcclRank<'a, 'g> {
    shared: &'a SharedStream,
    index: usize,
    group: &'g Group<'a>,
}

impl Nccl {
    /// A communicator within this process, whose ranks are `devices` in order.
    ///
    /// # Errors
    /// [`ErrorKind::NotFound`] if NCCL is not installed, and [`ErrorKind::NotSupported`] unless the
    /// devices run on the system's driver.
    pub fn new(devices: &[Device]) -> Result<Self> {
        let is_repeated = |at| devices[..at].contains(&devices[at]);
        if devices.is_empty() || (0..devices.len()).any(is_repeated) {
            return Err(Error::invalid("a communicator takes one or more devices, each once"));
        }
        Self::create(devices, Comm::from_devices)
    }

    /// Names a new communicator, for [`Nccl::join`]. Rank 0 makes it, and sends it to the others.
    ///
    /// # Errors
    /// As [`Nccl::new`].
    pub fn new_id(device: &Device) -> Result<Id> {
        device.to_cudarc()?;
        call_if_installed(device, Id::new)
    }

    /// One rank of a communicator that spans processes or threads. It blocks until all have joined
    /// with the same `id`.
    ///
    /// # Errors
    /// As [`Nccl::new`].
    pub fn join(device: &Device, id: Id, rank: usize, ranks: usize) -> Result<Self> {
        if rank >= ranks || i32::try_from(ranks).is_err() {
            return Err(Error::invalid(format!("there is no rank {rank} among {ranks}")));
        }
        let join = |streams: Vec<_>| {
            streams.into_iter().map(|it| Comm::from_rank(it, rank, ranks, id)).collect()
        };
        Self::create(std::slice::from_ref(device), join)
    }

    fn create(
        devices: &[Device],
        start: impl FnOnce(Vec<Arc<CudaStream>>) -> Result<Vec<Comm>, NcclError>,
    ) -> Result<Self> {
        let mut streams = Vec::new();
        let mut peers = Vec::new();
        for device in devices {
            let context = device.to_cudarc()?;
            let stream = super::call_cudarc(device, || context.new_stream())?;
            streams.push(SharedStream::adopt(device, &stream)?);
            peers.push(open_to_peers(device)?);
            device.gpu().reclaim(&device.gpu().enter()?, COMMUNICATOR_BYTES);
        }
        let theirs = Vec::from_iter(streams.iter().map(|shared| shared.cudarc().clone()));
        let comms = call_if_installed(&devices[0], || start(theirs))?;
        Ok(Self { comms, streams, peers })
    }

    /// The stream of each of this thread's ranks. Buffers order themselves, so other streams serve too.
    pub fn streams(&self) -> impl ExactSizeIterator<Item = &Stream> {
        self.streams.iter().map(SharedStream::stream)
    }

    /// Queues one group of NCCL's calls. `inputs` has an item for each of this thread's ranks.
    ///
    /// First `lend` lends each rank its buffers. If that fails, NCCL has been given nothing, so no
    /// rank is left waiting for another. Then `call` makes each rank's calls, inside the group.
    ///
    /// The work is ordered like any other use of the buffers. Until it is queued, other threads wait to
    /// put them to sleep, to replay a graph that conflicts, or to take a grant away, and the closures
    /// are refused those with [`ErrorKind::InUse`].
    ///
    /// # Errors
    /// A closure's error, NCCL's, or [`ErrorKind::InvalidArgument`] if the count of `inputs` is wrong.
    pub fn group<'a, I, L, S>(
        &'a self,
        inputs: impl IntoIterator<Item = I>,
        mut lend: impl FnMut(&NcclRank<'a, '_>, I) -> Result<L>,
        mut call: impl FnMut(&Comm, &mut L) -> Result<S, NcclError>,
    ) -> Result<()> {
        let ranks = self.comms.len();
        let inputs = Vec::from_iter(inputs.into_iter().take(ranks + 1));
        if inputs.len() != ranks {
            return Err(Error::invalid(format!(
                "the group takes an input for each of {ranks} ranks"
            )));
        }
        let members =
            self.streams().zip(&self.peers).map(|(stream, peers)| Member { stream, peers });
        let group = Group::open(members.collect())?;
        let mut lent = Vec::new();
        for (index, (shared, input)) in self.streams.iter().zip(inputs).enumerate() {
            lent.push(lend(&NcclRank { shared, index, group: &group }, input)?);
        }
        Ok(call_nccl(self.streams[0].stream().device(), || {
            group_start()?;
            let calls = || {
                self.comms.iter().zip(&mut lent).try_for_each(|(comm, it)| call(comm, it).map(drop))
            };
            // A group that stayed open would swallow the thread's later calls.
            let called = catch_unwind(AssertUnwindSafe(calls));
            let ended = group_end().map(drop);
            called.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(ended)
        })??)
    }
}

/// NCCL allocates, and changes the thread's device.
fn call_nccl<R>(device: &Device, call: impl FnOnce() -> R) -> Result<R> {
    device.gpu().enter_and_call(|context| context.with_current(call))
}

/// cudarc panics where it finds no library.
fn call_if_installed<R>(device: &Device, call: impl FnOnce() -> Result<R, NcclError>) -> Result<R> {
    let outcome = call_nccl(device, || catch_unwind(AssertUnwindSafe(call)))?.map_err(|_| {
        let problem = "NCCL was not found; put it on the library path, as libnccl.so";
        Error::of(ErrorKind::NotFound, problem)
    })?;
    Ok(outcome?)
}

impl<'a> NcclRank<'a, '_> {
    /// Lends `source` for this rank to read.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if it is another device's, or if another rank lacks a grant to
    /// it. Only the default arena is granted for you.
    pub fn lend<T: Pod>(&self, source: impl Into<View<'a, T>>) -> Result<Lent<'a, T>> {
        let view = source.into();
        self.group.add(self.index, (view.allocation(), Use::Read), view.access())?;
        self.shared.lend(view)
    }

    /// Like [`NcclRank::lend`], to write.
    pub fn lend_mut<T: Pod>(&self, target: impl Into<ViewMut<'a, T>>) -> Result<LentMut<'a, T>> {
        let view = target.into();
        self.group.add(self.index, (view.allocation(), Use::Write), view.access())?;
        self.shared.lend_mut(view)
    }
}

impl Drop for Nccl {
    /// cudarc aborts a communicator, which would cut its work short.
    fn drop(&mut self) {
        for (comm, shared) in std::mem::take(&mut self.comms).into_iter().zip(&self.streams) {
            let stream = shared.stream();
            let mut comm = Some(comm);
            // cudarc panics if the call fails, as it does in a context that is lost.
            let abort = || _ = catch_unwind(AssertUnwindSafe(|| drop(comm.take())));
            let waited = self.streams().try_for_each(Stream::synchronize);
            stream.gpu().report(waited.and_then(|()| call_nccl(stream.device(), abort)));
            std::mem::forget(comm);
        }
    }
}

impl From<NcclError> for Error {
    fn from(error: NcclError) -> Self {
        Self::of(
            ErrorKind::Other,
            format!("NCCL failed with {:?}; NCCL_DEBUG=WARN says why", error.0),
        )
    }
}

impl fmt::Debug for NcclRank<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NcclRank").field("index", &self.index).finish_non_exhaustive()
    }
}
