//! Running a capture from start to end.

use std::any::Any;
use std::sync::Arc;

use cuda_driver::{CaptureMode, DeviceAttribute};

use super::Graph;
use super::capture::{Capture, Contents};
use super::temporaries::{Heap, outlived_capture};
use crate::order::{Hold, Replays};
use crate::relaxed::Relaxed;
use crate::sort::sorted_by;
use crate::{Arena, Device, Error, Result, Stream};

/// Options for a capture. See [`Graph::builder`].
#[derive(Debug, Clone)]
#[must_use]
pub struct GraphBuilder {
    pub(super) device: Device,
    cap: Option<usize>,
    driver_memory: bool,
}

static_assertions::assert_impl_all!(GraphBuilder: Send, Sync);

/// What a graph's replays need alive. Dropping it waits for the last of them.
#[derive(Debug)]
pub(super) struct Resources {
    pub(super) holds: Vec<Hold>,
    pub(super) replays: Arc<Replays>,
    kept: Vec<Arc<dyn Any + Send + Sync>>,
    heap: Option<Heap>,
    device: Device,
}

impl GraphBuilder {
    pub(super) fn new(device: &Device) -> Self {
        Self { device: device.clone(), cap: None, driver_memory: false }
    }

    /// Limits the memory that the graph's own heap may hold for temporaries.
    pub fn cap(self, bytes: usize) -> Self {
        Self { cap: Some(bytes), ..self }
    }

    /// Takes temporaries from the driver's graph memory, which graphs share between replays.
    ///
    /// The first such allocation reserves twice the device's memory in address space, for good,
    /// and no cap applies. Every temporary must be dropped before the capture ends. See
    /// [`Device::graph_memory`].
    pub fn driver_graph_memory(self) -> Self {
        Self { driver_memory: true, ..self }
    }

    /// Records what `record` queues on the stream that it is given, and makes it ready to replay.
    ///
    /// If `record` fails or panics, the capture is ended and its memory released.
    pub fn capture(self, record: impl FnOnce(&Stream) -> Result<()>) -> Result<Graph> {
        let (mut graph, resources) = self.record(record)?;
        let exec = self.device.gpu().beside_captures(|| graph.instantiate())?;
        Ok(Graph {
            exec: Relaxed::new(self.device.driver(), exec),
            graph,
            resources,
            options: self,
        })
    }

    pub(super) fn record(
        &self,
        record: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<(Relaxed<cuda_driver::Graph>, Resources)> {
        self.device.driver().check_process()?;
        let capture = Capture::new(self.device.new_stream()?, self.heap()?);
        let _open = self.device.gpu().open_capture();
        let mut session = Session { root: capture.new_stream()?, capture, begun: false };
        // Relaxed mode lets other threads, and this one, allocate and query meanwhile.
        // SAFETY: the stream is private, and everything that is handed it knows that it records.
        unsafe { session.root.queue().raw().begin_capture(CaptureMode::Relaxed)? };
        session.begun = true;
        let recorded = record(&session.root);
        let ended = session.end();
        recorded.and(ended)
    }

    fn heap(&self) -> Result<Heap> {
        let has_arena = self.device.supports(DeviceAttribute::VirtualMemoryManagementSupported)?;
        match (self.driver_memory, self.cap) {
            (true, None) => Ok(Heap::Driver),
            (true, Some(_)) => Err(Error::invalid("the driver's graph memory cannot be capped")),
            (false, None) if !has_arena => Ok(Heap::Device),
            (false, cap) => Arena::for_graph(&self.device, cap).map(Heap::Arena),
        }
    }
}

/// Ends the driver's capture however the closure leaves.
struct Session {
    root: Stream,
    capture: Arc<Capture>,
    begun: bool,
}

impl Session {
    fn end(&mut self) -> Result<(Relaxed<cuda_driver::Graph>, Resources)> {
        let Contents { forks, used, kept, heap } = self.capture.seal();
        let root = self.root.queue();
        let joined = forks.iter().try_for_each(|branch| root.wait_for(branch.queue()));
        // A stream that is left capturing would block every later wait on the device.
        let graph = root.raw().end_capture().inspect_err(|_| _ = root.raw().end_capture());
        let graph = graph.map(|graph| Relaxed::new(self.root.driver(), graph));
        self.begun = false;
        self.capture.mark_ended();

        let mut temporaries = used.values().filter(|used| used.is_temporary).peekable();
        let escaped = matches!(heap, Some(Heap::Driver)) && temporaries.peek().is_some();
        if !escaped {
            temporaries.for_each(|used| used.hold.shared().lock().lift_bar());
        }
        let holds = Vec::from_iter(used.into_values().map(|used| used.hold));
        let holds = sorted_by(holds, |hold: &Hold| hold.lock_order() as u64);
        let resources = Resources {
            holds,
            replays: self.capture.replays.clone(),
            kept: kept.into_values().collect(),
            heap,
            device: self.root.device().clone(),
        };
        joined?;
        if escaped { Err(outlived_capture()) } else { Ok((graph?, resources)) }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.begun {
            // The panic that is unwinding is the error to report.
            drop(self.end());
        } else {
            self.capture.mark_ended();
        }
    }
}

impl Resources {
    /// Waits for the last replay. If that fails, it may still be running, so all is leaked.
    pub(super) fn finish(&mut self) -> Result<()> {
        let waited = self.device.driver().check_process().map_err(Error::from);
        let held =
            (std::mem::take(&mut self.holds), std::mem::take(&mut self.kept), self.heap.take());
        if let Err(error) = waited.and_then(|()| self.replays.finish()) {
            std::mem::forget(held);
            return Err(error);
        }
        Ok(())
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        // `close` has finished already if the heap is gone.
        if self.heap.is_some()
            && let Err(error) = self.finish()
        {
            self.device.gpu().report_drop_error(&error);
        }
    }
}
