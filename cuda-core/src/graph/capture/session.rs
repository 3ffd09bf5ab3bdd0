//! Running a capture from start to end.

use std::collections::VecDeque;
use std::sync::Arc;

use super::nodes::CapturedNodes;
use super::{Capture, Temporaries};
use crate::arena::GraphShare;
use crate::base::{Error, ErrorKind, Result};
use crate::context::{DeferredDrop, Label};
use crate::graph::conditional::Step;
use crate::graph::exec::begin_capture;
use crate::graph::resources::{Recorded, Resources, Shape};
use crate::memory::{CapturedUses, NodeNumber, OpenBody, Replays, Token};
use crate::runtime::Stream;

/// Ends the driver's capture however the closure leaves.
struct Session {
    root: Stream,
    capture: Arc<Capture>,
    share: Option<DeferredDrop<GraphShare>>,
    is_open: bool,
}

/// One body of a conditional node, with all that it uses.
pub(in crate::graph) struct Body {
    pub(in crate::graph) steps: Vec<Step>,
    pub(in crate::graph) uses: CapturedUses,
}

/// Records what `work` queues on the stream that it is given. That is in the partition of `outside`.
pub(in crate::graph) fn record<R, E: From<Error>>(
    outside: Stream,
    temporaries: Temporaries,
    label: Label,
    numbers_to_reuse: VecDeque<NodeNumber>,
    work: impl FnOnce(&Stream) -> Result<R, E>,
) -> Result<(DeferredDrop<Recorded>, R), E> {
    let share = temporaries.arena().map(|arena| GraphShare::new(arena, label)).transpose()?;
    outside.gpu().context(&outside.gpu().enter()?).clone().with_open_capture(|| {
        let mut session = Session::begin(Capture::new(outside), Some(temporaries.clone()), share)?;
        session.capture.nodes.lock().numbers_to_reuse = numbers_to_reuse;
        if let Temporaries::Pool(pool) = &temporaries {
            pool.token().declare(&session.root)?;
        }
        let outcome = session.capture.run_closure(|| work(&session.root));
        let declared = match &temporaries {
            // Dropped temporaries are no buffers of the graph's, so this is what a sleep finds.
            Temporaries::Arena(arena) if outcome.is_ok() && session.capture.heap.is_used() => {
                Token::new(session.capture.outside(), arena.gate().clone())
                    .and_then(|token| token.declare(&session.root))
            }
            _ => Ok(()),
        };
        let ended = session.end();
        let value = outcome?;
        Ok((ended.and_then(|recorded| declared.map(|()| recorded))?, value))
    })
}

/// Records a body as a capture of its own. The driver can capture straight into a node's body, but
/// crashes if that capture is ruined, which any library's wait for the device would do.
pub(in crate::graph) fn record_body(
    parent: &Arc<Capture>,
    node: &mut OpenBody<'_>,
    work: impl FnOnce(&Stream) -> Result<()>,
) -> Result<Body> {
    let temporaries = parent.temporaries.lock().clone();
    let mut session = Session::begin(parent.new_body(), temporaries, None)?;
    session.capture.nodes.lock().root = Some(session.root.queue().clone());
    node.begin_body(&session.capture.used, &session.root);
    let outcome = session.capture.run_closure(|| work(&session.root));
    let mut ended = session.end_body();
    if let Ok(body) = &mut ended {
        node.end_body(&mut body.uses, &session.root);
    }
    outcome.and(ended)
}

impl Session {
    fn begin(
        capture: Arc<Capture>,
        temporaries: Option<Temporaries>,
        share: Option<DeferredDrop<GraphShare>>,
    ) -> Result<Self> {
        let root = capture.new_stream()?;
        begin_capture(root.queue())?;
        *capture.temporaries.lock() = temporaries;
        Ok(Self { root, capture, share, is_open: true })
    }

    /// Stops the driver's capture. Returns its streams, whether they were joined, and its graph.
    fn stop(&mut self) -> (Vec<Stream>, Result<()>, Result<cuda_driver::Graph>) {
        self.is_open = false;
        let mut streams = self.capture.seal();
        let root = self.root.queue();
        self.capture.used.wait_for_bodies();
        let joined = streams.iter().try_for_each(|branch| root.follow(branch.queue()));
        let graph = self.capture.events.end_capture(root.raw());
        streams.push(self.root.clone());
        (streams, joined, graph)
    }

    fn end(&mut self) -> Result<DeferredDrop<Recorded>> {
        let (mut streams, joined, graph) = self.stop();
        let capture = &self.capture;
        let CapturedNodes { changeables, host_nodes, has_conditionals, body_streams, .. } =
            CapturedNodes::take(capture);
        streams.extend(body_streams);
        capture.mark_ended(&streams);
        if let Some(mut share) = self.share.take() {
            share.take_over(&streams, &capture.heap);
            capture.keep(&Arc::new(share));
        }

        let captured = &capture.used;
        let temporaries = capture.temporaries.lock().take();
        let broken_rule = temporaries.as_ref().and_then(Temporaries::rule_against_outputs);
        let broken_rule = broken_rule.filter(|_| captured.has_temporaries());
        if broken_rule.is_none() {
            captured.release_temporaries();
        }
        let problem = captured.problem().or(broken_rule);
        let gpu = self.root.gpu();
        let replays = Replays::new(gpu.shared(), captured.finish());
        let (flags, offers) = capture.flags.take();
        let resources = Resources { replays, host_nodes, flags, kept: capture.take_kept() };
        let shape = Shape {
            outside: (!changeables.is_empty()).then(|| capture.outside().clone()),
            changeables,
            has_conditionals,
            has_driver_memory: matches!(temporaries, Some(Temporaries::Driver)),
            outer_node: capture.outer_node(),
        };
        let device = self.root.device();
        let recorded = graph
            .map(|graph| gpu.deferred_drop(Recorded::new(device, graph, shape, resources, offers)));
        refuse(problem).and(joined).and(recorded)
    }

    fn end_body(&mut self) -> Result<Body> {
        let (streams, joined, graph) = self.stop();
        let capture = &self.capture;
        let outermost = capture.ancestors().last().expect("a body has a parent");
        outermost.nodes.lock().body_streams.extend(streams);
        let captured = &capture.used;
        let _source = capture.temporaries.lock().take();
        let escape =
            "a temporary of a conditional node's body must be dropped before the body ends";
        let problem = captured.problem().or(captured.has_temporaries().then_some(escape));
        let CapturedNodes { mut steps, changeables, .. } = CapturedNodes::take(capture);
        let uses = captured.finish();
        outermost.keep_all(&capture.take_kept());
        steps.push(Step::Work(refuse(problem).and(joined).and(graph)?, changeables));
        Ok(Body { steps, uses })
    }
}

fn refuse(problem: Option<&'static str>) -> Result<()> {
    problem.map_or(Ok(()), |problem| Err(Error::of(ErrorKind::Capture, problem)))
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.is_open && !self.root.driver().is_forked() {
            // The panic that is unwinding is the error to report.
            if self.capture.is_body() { drop(self.end_body()) } else { drop(self.end()) }
        }
    }
}
