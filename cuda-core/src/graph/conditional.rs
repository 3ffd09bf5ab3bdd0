//! Work that a replay runs, passes over or repeats, by a word in device memory.

use std::sync::Arc;

use cuda_driver::{Conditional, DevicePtr, GraphNode};

use super::capture::Capture;
use super::capture::session::{Body, record_body};
use super::changeable::Changeables;
use super::steering::Steering;
use crate::base::{Error, Result};
use crate::context::IfAsleep;
use crate::memory::{Buffer, Captured, Holdings, OpenBody, Runs, Use, View, ViewMut};
use crate::ops::{Engine, Route};
use crate::runtime::Stream;

/// The most arms of a switch. Each is a graph of its own.
const MOST_ARMS: u32 = 1024;

/// A piece of a body. A captured graph can be added to one only if it has no conditional node, so a
/// body is cut at each of those.
pub(super) enum Step {
    Work(cuda_driver::Graph, Changeables),
    Conditional(ConditionalNode),
}

/// A conditional node that has yet to be added to the driver's graph.
pub(super) struct ConditionalNode {
    pub(super) kind: Conditional,
    pub(super) word: DevicePtr,
    /// For a loop, where its turns are counted, and the most that it makes.
    pub(super) turns: Option<(DevicePtr, u32)>,
    pub(super) bodies: Vec<Vec<Step>>,
}

impl ConditionalNode {
    pub(super) fn has_loop(&self) -> bool {
        let is_loop = |step: &Step| matches!(step, Step::Conditional(inner) if inner.has_loop());
        self.turns.is_some() || self.bodies.iter().flatten().any(is_loop)
    }
}

/// Keeps each loop from running beside a conditional node on another branch. Driver 580 can lose the
/// context when they overlap. Conditional nodes with no loop stay parallel.
#[derive(Default)]
pub(super) struct ConditionalOrder {
    last_loop: Option<GraphNode>,
    since_last_loop: Vec<GraphNode>,
}

impl ConditionalOrder {
    /// The nodes that a new one must follow.
    pub(super) fn before(&self, has_loop: bool) -> Vec<GraphNode> {
        if has_loop && !self.since_last_loop.is_empty() {
            return self.since_last_loop.clone();
        }
        Vec::from_iter(self.last_loop)
    }

    pub(super) fn add(&mut self, node: GraphNode, has_loop: bool) {
        if has_loop {
            *self = Self { last_loop: Some(node), since_last_loop: Vec::new() };
        } else {
            self.since_last_loop.push(node);
        }
    }
}

impl Stream {
    /// Records `body`, which each replay runs only if the one word of `flag` is then not zero.
    ///
    /// The closure gets a stream of its own, and this one refuses work meanwhile. A body may hold
    /// launches, copies, fills, embedded graphs and conditional nodes, and must drop its temporaries.
    /// If the closure fails, nothing is recorded, and the capture can go on.
    ///
    /// The first conditional node on a device loads a module, which waits for running work.
    ///
    /// ```
    /// # let stream = cuda_test_utils::stream();
    /// # if stream.device().driver().version() < cuda_core::Version::new(12, 3) { return Ok(()) }
    /// let (mut flag, mut values) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(4)?);
    /// let mut graph = cuda_core::Graph::capture(stream.device(), |capture| {
    ///     capture.when(&flag, |body| body.fill(&mut values, 7))
    /// })?;
    /// graph.replay(&stream)?;
    /// assert_eq!(stream.download(&values)?, [0; 4]);
    /// stream.fill(&mut flag, 1)?;
    /// graph.replay(&stream)?;
    /// assert_eq!(stream.download(&values)?, [7; 4]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::Capture`](crate::ErrorKind::Capture) outside a capture.
    /// [`ErrorKind::DriverTooOld`](crate::ErrorKind::DriverTooOld) before CUDA 12.3.
    pub fn when<'a>(
        &self,
        flag: impl Into<View<'a, u32>>,
        body: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<()> {
        let flag = flag.into();
        let mut node = Recording::begin(self, Conditional::If, flag)?;
        node.record(body)?;
        node.finish(flag, None)
    }

    /// Like [`Stream::when`], with a body for either case. `arm` is called with `true` and then with
    /// `false`, so both can borrow the same buffers. Needs CUDA 12.8.
    pub fn if_else<'a>(
        &self,
        flag: impl Into<View<'a, u32>>,
        mut arm: impl FnMut(&Stream, bool) -> Result<()>,
    ) -> Result<()> {
        let flag = flag.into();
        let mut node = Recording::begin(self, Conditional::IfElse, flag)?;
        [true, false].into_iter().try_for_each(|is_set| node.record(|body| arm(body, is_set)))?;
        node.finish(flag, None)
    }

    /// Like [`Stream::when`], with a body for each value of `index` below `arms`, which is from 1 to
    /// 1,024. Any other value runs nothing. Needs CUDA 12.8.
    pub fn switch<'a>(
        &self,
        index: impl Into<View<'a, u32>>,
        arms: u32,
        mut arm: impl FnMut(&Stream, u32) -> Result<()>,
    ) -> Result<()> {
        if !(1..=MOST_ARMS).contains(&arms) {
            return Err(Error::invalid(format!("a switch has 1 to {MOST_ARMS} arms, not {arms}")));
        }
        let index = index.into();
        let mut node = Recording::begin(self, Conditional::Switch(arms), index)?;
        (0..arms).try_for_each(|value| node.record(|body| arm(body, value)))?;
        node.finish(index, None)
    }

    /// Like [`Stream::when`], for a body that is repeated until `flag` is zero, or for `max_turns`.
    /// The flag is read before each turn, and is lent to the body to write.
    ///
    /// A loop never runs beside a conditional node on another branch: they run in the order recorded.
    pub fn repeat_while<'a>(
        &self,
        flag: impl Into<ViewMut<'a, u32>>,
        max_turns: u32,
        body: impl FnOnce(&Stream, ViewMut<'_, u32>) -> Result<()>,
    ) -> Result<()> {
        let mut flag = flag.into();
        let mut node = Recording::begin(self, Conditional::While, flag.view())?;
        let mut turns = self.alloc(1)?;
        node.record(|stream| body(stream, flag.view_mut()))?;
        node.finish(flag.view(), Some((&mut turns, max_turns)))
    }
}

struct Recording<'s> {
    stream: &'s Stream,
    capture: &'s Arc<Capture>,
    kind: Conditional,
    steering: Steering<'s>,
    bodies: Vec<Body>,
    open: OpenBody<'s>,
}

impl<'s> Recording<'s> {
    fn begin(stream: &'s Stream, kind: Conditional, word: View<'_, u32>) -> Result<Self> {
        let capture = stream.capture_for("a conditional node")?;
        kind.check(stream.driver())?;
        if word.len() != 1 {
            return Err(Error::invalid(format!(
                "a conditional node reads one word, not {}",
                word.len()
            )));
        }
        let open = Captured::open_body(capture, stream)?;
        let steering = Steering::new(stream)?;
        Ok(Self { stream, capture, kind, steering, bodies: Vec::new(), open })
    }

    fn record(&mut self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        record_body(self.capture, &mut self.open, work).map(|body| self.bodies.push(body))
    }

    fn finish(self, word: View<'_, u32>, turns: Option<(&mut Buffer<u32>, u32)>) -> Result<()> {
        let Self { stream, capture, kind, steering, mut bodies, open: _open } = self;
        let turns = turns.map(|(counter, most)| (counter.view_mut(), most));
        let route = stream.route(Engine::Compute, [(word.allocation(), Use::Read)])?;
        if let Route::Blocked(operand) = route {
            return Err(stream.missing_grant(operand));
        }
        let entered = &stream.gpu().enter()?;
        let _editing = capture.edit()?;
        let captured = &capture.used;
        let holdings = bodies.iter().map(|body| &body.uses.holdings);
        let _mappings = Holdings::hold_mappings(entered, holdings, IfAsleep::Refuse)?;
        let counter = turns.as_ref().and_then(|(counter, _)| counter.access());
        drop(stream.submit(word.access().into_iter().chain(counter))?);
        let runs = if kind == Conditional::IfElse { Runs::AlwaysOne } else { Runs::MaybeNone };
        captured.add_bodies(
            stream,
            bodies.iter_mut().map(|body| &mut body.uses).collect(),
            runs,
        )?;

        let turns = turns.map(|(counter, most)| (counter.start(), most));
        let bodies = bodies.iter_mut().map(|body| std::mem::take(&mut body.steps)).collect();
        let node = ConditionalNode { kind, word: word.start(), turns, bodies };
        capture.nodes.lock().has_conditionals = true;
        let added = if capture.is_body() {
            capture.cut(node)
        } else {
            steering.attach(entered, capture, node)
        };
        added.inspect_err(|_| captured.spoil("a conditional node could not be added to the graph"))
    }
}
