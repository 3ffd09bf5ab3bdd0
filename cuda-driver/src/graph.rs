//! Stream capture and graphs.
//!
//! The driver does not lock graphs, so every call on one takes `&mut`.

use std::ffi::CStr;
use std::ptr::null_mut;

use cuda_sys::{
    CUgraph, CUgraphExec, CUgraphExecUpdateResult, CUgraphExecUpdateResultInfo,
    CUgraphMem_attribute, CUstreamCaptureMode, CUstreamCaptureStatus,
};

use crate::handle::Handle;
use crate::{Context, Driver, Result, Stream};

/// Whose calls an open capture forbids, among those that could disturb it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CaptureMode {
    /// Every thread's.
    Global,
    /// The capturing thread's.
    ThreadLocal,
    /// Nobody's.
    Relaxed,
}

impl CaptureMode {
    fn as_raw(self) -> CUstreamCaptureMode {
        match self {
            Self::Global => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
            Self::ThreadLocal => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
            Self::Relaxed => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        }
    }
}

/// Whether a stream is being captured.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CaptureStatus {
    /// Its work runs.
    None,
    /// Its work is recorded.
    Active,
    /// Its capture is ruined, and has yet to be ended.
    Invalidated,
}

/// One figure of the memory that the driver keeps for graphs' allocation nodes, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GraphMemoryCounter {
    /// Held by graphs.
    Used,
    /// The highest `Used`.
    UsedPeak,
    /// Taken from the device.
    Reserved,
    /// The highest `Reserved`.
    ReservedPeak,
}

/// Recorded work.
///
/// ```
/// use cuda_driver::{CaptureMode, DeviceMemory};
///
/// # let device = cuda_test_utils::device();
/// # let context = device.context();
/// # let flags = cuda_driver::StreamFlags::NON_BLOCKING;
/// # let stream = cuda_driver::Stream::create(context, flags, Default::default())?;
/// let memory = DeviceMemory::allocate(context, 256)?;
/// // SAFETY: nothing else uses the stream, and `memory` outlives the wait below.
/// unsafe {
///     stream.begin_capture(CaptureMode::ThreadLocal)?;
///     stream.fill_u8(memory.address(), 7, 256)?;
///     let mut graph = stream.end_capture()?;
///     assert_eq!(graph.node_count()?, 1);
///     graph.instantiate()?.launch(&stream)?;
/// }
/// stream.synchronize()?;
/// # Ok::<(), cuda_driver::Error>(())
/// ```
#[derive(Debug)]
pub struct Graph {
    handle: Handle<CUgraph>,
}

/// A graph made ready to launch. Destroying it does not disturb launches already queued.
#[derive(Debug)]
pub struct GraphExec {
    handle: Handle<CUgraphExec>,
}

destroyed_by!(CUgraph, cuGraphDestroy);
destroyed_by!(CUgraphExec, cuGraphExecDestroy);
static_assertions::assert_impl_all!(Graph: Send, Sync);
static_assertions::assert_impl_all!(GraphExec: Send, Sync);

impl Driver {
    /// Runs `work` with this thread in relaxed mode, so that its calls cannot ruin a capture that
    /// another library has open.
    pub fn with_relaxed_capture<R>(&self, work: impl FnOnce() -> R) -> Result<R> {
        struct Restore<'a>(&'a Driver, CUstreamCaptureMode);
        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                if let Err(error) = self.0.exchange_capture_mode(self.1) {
                    self.0.report_drop_error(&error);
                }
            }
        }
        let _restore = Restore(self, self.exchange_capture_mode(CaptureMode::Relaxed.as_raw())?);
        Ok(work())
    }

    fn exchange_capture_mode(&self, mut mode: CUstreamCaptureMode) -> Result<CUstreamCaptureMode> {
        // SAFETY: `mode` is readable and writable.
        unsafe { call!(self, cuThreadExchangeStreamCaptureMode(&mut mode))? };
        Ok(mode)
    }
}

impl Stream {
    /// From now on, records the stream's work instead of running it.
    ///
    /// # Safety
    /// - Until the capture ends, nothing relies on work being run that it queues on this stream, or
    ///   on one that has waited for it.
    /// - The modules and memory that the recorded work names outlive every use of the [`Graph`], and
    ///   of each [`GraphExec`] made from it, other than dropping them.
    /// - While the capture is being ended, no other thread records an event on its streams, or drops
    ///   one that it has captured. Nor does one record such an event again while the capture is being
    ///   ended or ruined, or wait for the context while it is being ended. The driver crashes if one does.
    pub unsafe fn begin_capture(&self, mode: CaptureMode) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call_on!(self, cuStreamBeginCapture_v2(self.as_raw(), mode.as_raw())) }
    }

    /// Ends the capture, ruined or not.
    pub fn end_capture(&self) -> Result<Graph> {
        let mut raw = null_mut();
        // SAFETY: the stream is live, `raw` is writable, and the graph is ours alone.
        unsafe {
            call_in!(self.context(), cuStreamEndCapture(self.as_raw(), &mut raw))?;
            Ok(Graph::from_raw(self.context(), raw))
        }
    }

    /// Whether the stream is being captured.
    pub fn capture_status(&self) -> Result<CaptureStatus> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is live and `status` is writable.
        unsafe { call_on!(self, cuStreamIsCapturing(self.as_raw(), &mut status))? };
        Ok(match status {
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => CaptureStatus::None,
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE => CaptureStatus::Active,
            _ => CaptureStatus::Invalidated,
        })
    }
}

impl Graph {
    handle_methods!(CUgraph);

    /// How many nodes the graph has.
    pub fn node_count(&mut self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the graph is live, and a null list asks only for the count.
        unsafe {
            call_in!(self.context(), cuGraphGetNodes(self.as_raw(), null_mut(), &mut count))?
        };
        Ok(count)
    }

    /// Writes the graph to the file at `path`, in Graphviz's DOT language.
    pub fn write_dot(&mut self, path: &CStr) -> Result<()> {
        // SAFETY: the graph is live and `path` is a C string.
        unsafe { call_in!(self.context(), cuGraphDebugDotPrint(self.as_raw(), path.as_ptr(), 0)) }
    }

    /// Makes the graph ready to launch.
    pub fn instantiate(&mut self) -> Result<GraphExec> {
        let mut raw = null_mut();
        // SAFETY: the graph is live, `raw` is writable, and the result is ours alone.
        unsafe {
            call_in!(self.context(), cuGraphInstantiateWithFlags(&mut raw, self.as_raw(), 0))?;
            Ok(GraphExec::from_raw(self.context(), raw))
        }
    }
}

impl GraphExec {
    handle_methods!(CUgraphExec);

    /// Queues the set-up that the first launch would otherwise do.
    pub fn upload(&mut self, stream: &Stream) -> Result<()> {
        self.context().check_driver_of(stream.context())?;
        // SAFETY: both handles are live, in one driver.
        unsafe { call_on!(stream, cuGraphUpload(self.as_raw(), stream.as_raw())) }
    }

    /// Queues the graph's work, after the stream's and after this graph's earlier launches.
    ///
    /// # Safety
    /// The stream belongs to the graph's driver. Everything that the graph touches stays valid, and
    /// free of conflicting use, until it has run.
    #[inline]
    pub unsafe fn launch(&mut self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller vouches for what the graph touches.
        unsafe { call_on!(stream, cuGraphLaunch(self.as_raw(), stream.as_raw())) }
    }

    /// Takes the parameters of `graph`, which must have the same shape. Queued launches keep the
    /// old ones. A refusal says why, and changes nothing.
    pub fn update(&mut self, graph: &mut Graph) -> Result<()> {
        self.context().check_driver_of(graph.context())?;
        let mut info = CUgraphExecUpdateResultInfo::default();
        // SAFETY: both handles are live, in one driver, and `info` is writable.
        unsafe {
            call_in!(self.context(), cuGraphExecUpdate_v2(self.as_raw(), graph.as_raw(), &mut info))
        }
        .map_err(|error| error.with_log(refusal(info.result).into()))
    }
}

fn refusal(result: CUgraphExecUpdateResult) -> &'static str {
    use CUgraphExecUpdateResult as R;
    match result {
        R::CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED => "the graphs differ in shape",
        R::CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED => "a node changed its type",
        R::CU_GRAPH_EXEC_UPDATE_ERROR_FUNCTION_CHANGED
        | R::CU_GRAPH_EXEC_UPDATE_ERROR_UNSUPPORTED_FUNCTION_CHANGE => "a node changed its kernel",
        R::CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED
        | R::CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED => "a node changed what is fixed in it",
        R::CU_GRAPH_EXEC_UPDATE_ERROR_NOT_SUPPORTED => "a node cannot be updated",
        _ => "",
    }
}

impl Context {
    /// Reads a figure of the device's graph memory.
    pub fn graph_memory(&self, counter: GraphMemoryCounter) -> Result<u64> {
        use CUgraphMem_attribute as A;
        let attribute = match counter {
            GraphMemoryCounter::Used => A::CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT,
            GraphMemoryCounter::UsedPeak => A::CU_GRAPH_MEM_ATTR_USED_MEM_HIGH,
            GraphMemoryCounter::Reserved => A::CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT,
            GraphMemoryCounter::ReservedPeak => A::CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH,
        };
        let mut bytes = 0u64;
        let (device, out) = (self.device().as_raw(), (&raw mut bytes).cast());
        // SAFETY: these attributes are 64 bits wide.
        unsafe { call_in!(self, cuDeviceGetGraphMemAttribute(device, attribute, out))? };
        Ok(bytes)
    }

    /// Returns the device's idle graph memory to it.
    pub fn trim_graph_memory(&self) -> Result<()> {
        // SAFETY: the call takes only a device number.
        unsafe { call_in!(self, cuDeviceGraphMemTrim(self.device().as_raw())) }
    }
}
