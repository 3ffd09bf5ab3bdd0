//! Parts of a device's multiprocessors.

use std::fmt;
use std::sync::Arc;

use cuda_driver::{GreenContext, SmGroup, StreamPriority};

use super::{Device, Stream};
use crate::base::{Error, Result};
use crate::context::{DeviceState, Green, Role, Split, SplitPart};

/// Some of a device's multiprocessors (SMs), to which its streams' kernels keep. It is one of the
/// driver's green contexts. Clones are cheap, and its streams and graphs keep it alive.
///
/// Its streams are ordinary streams of the device: they share buffers, kernels and events with all
/// the others. Those others still run on every multiprocessor, so to shield short kernels, put the
/// long ones in a partition too.
///
/// ```
/// # let device = cuda_test_utils::device();
/// # if device.driver().version() < cuda_core::Version::new(12, 5) { return Ok(()) }
/// let parts = device.partition(&[16, 64])?;
/// let (decode, prefill) = (parts[0].new_stream()?, parts[1].new_stream()?);
/// let zeros = prefill.zeros::<u32>(4)?;
/// assert_eq!(decode.download(&zeros)?, [0; 4]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Partition {
    green: Arc<Green>,
    device: Device,
}

static_assertions::assert_impl_all!(Partition: Send, Sync);

impl Device {
    /// A partition with at least each of these counts of multiprocessors. They are disjoint from
    /// each other, but not from those of another call.
    ///
    /// Counts are rounded up to what the device can set apart, which is 8 on Hopper. If they then
    /// add up to more than it can, the last partition is all that the others leave.
    ///
    /// Each different partition takes about 4 MiB of device memory, which dropping it does not free.
    /// Asking for the same again takes no more.
    ///
    /// # Errors
    /// - [`ErrorKind::InvalidArgument`](crate::ErrorKind::InvalidArgument) if they do not fit.
    /// - [`ErrorKind::DriverTooOld`](crate::ErrorKind::DriverTooOld) before CUDA 12.5.
    pub fn partition(&self, sm_counts: &[u32]) -> Result<Vec<Partition>> {
        self.driver().require("partitioning a device", GreenContext::SINCE)?;
        let (split, parts) = share_out(self.gpu(), sm_counts)?;
        let partition =
            |part| Ok(Partition { green: split.green(self.gpu(), part)?, device: self.clone() });
        parts.iter().map(partition).collect()
    }
}

/// The groups of each partition. Only those of one split are disjoint, so the device is cut into the
/// smallest groups that it has, and each partition takes several.
fn share_out(gpu: &DeviceState, sm_counts: &[u32]) -> Result<(Arc<Split>, Vec<SplitPart>)> {
    let Some((&last, others)) = sm_counts.split_last().filter(|_| !sm_counts.contains(&0)) else {
        return Err(Error::invalid("give a count of at least 1 multiprocessor for each partition"));
    };
    let whole = gpu.device().multiprocessors()?.count();
    let finest = gpu.split(1, whole)?;
    let size = finest.groups.first().map_or(whole, SmGroup::count);
    let groups_for = |count: &u32| count.div_ceil(size) as usize;
    let deal = |counts: &[u32]| {
        Vec::from_iter(counts.iter().scan(0, |end, count| {
            let start = *end;
            *end += groups_for(count);
            Some(SplitPart::Groups(start..*end))
        }))
    };
    let available = finest.groups.len();
    let for_others = others.iter().map(groups_for).sum::<usize>();
    if for_others + groups_for(&last) <= available {
        return Ok((finest, deal(sm_counts)));
    }
    if for_others <= available {
        // The rest of a split allows clusters of 16. The same multiprocessors as groups allow only 8.
        let split = gpu.split(size, for_others as u32)?;
        if split.groups.len() == for_others && split.rest.count() >= last {
            return Ok((split, [deal(others), vec![SplitPart::Rest]].concat()));
        }
    }
    Err(Error::invalid(format!(
        "partitions of {sm_counts:?} do not fit: the device has {whole} multiprocessors, and sets \
         them apart in at most {available} groups of {size}"
    )))
}

impl Partition {
    /// How many multiprocessors it was granted.
    pub fn sm_count(&self) -> u32 {
        self.green.sm_count()
    }

    pub(crate) fn green(&self) -> &Arc<Green> {
        &self.green
    }

    /// The device that it is a part of.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// A new stream, whose kernels and forks keep to the partition.
    pub fn new_stream(&self) -> Result<Stream> {
        self.new_stream_with_priority(StreamPriority::DEFAULT)
    }

    /// Like [`Partition::new_stream`], with kernels scheduled at `priority`.
    pub fn new_stream_with_priority(&self, priority: StreamPriority) -> Result<Stream> {
        Stream::create(&self.device, Some(&self.green), priority, Role::Owned, None)
    }
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Partition({} multiprocessors of {:?})", self.sm_count(), self.device)
    }
}
