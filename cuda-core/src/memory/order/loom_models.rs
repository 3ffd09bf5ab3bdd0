//! Models of a replay against a direct use, and against another graph's replay.

use std::rc::Rc;
use std::sync::Arc;

use loom::cell::Cell;
use loom::thread;
use smallvec::smallvec;

use super::Use;
use super::groups::{GraphId, MemberId};
use super::replay_lock::{ReplayLock, Work};
use crate::base::Epoch;
use crate::context::{ModelStream, Progress, StreamId, Tickets, model};

const BUFFER: MemberId = MemberId(8);

#[derive(Default)]
struct World {
    replay_lock: ReplayLock<ModelStream>,
    /// The stream whose work on the buffer was queued last. Loom reports any race on it.
    last_user: Cell<Option<StreamId>>,
}

impl World {
    fn graph(&self, usage: Use) -> GraphId {
        self.replay_lock.with_groups(|groups| {
            let graph = groups.add_graph();
            groups.hold(graph, [(BUFFER, usage)].into_iter());
            graph
        })
    }

    fn queue(&self, stream: &ModelStream, waits: &Tickets<ModelStream>) {
        let earlier = self.last_user.replace(Some(stream.id())).filter(|&it| it != stream.id());
        assert!(earlier.is_none_or(|it| waits.iter().any(|wait| wait.stream() == it)));
    }

    fn replay(&self, graph: GraphId, stream: &Arc<ModelStream>) {
        let (guard, waits) =
            self.replay_lock.begin(Work::Replay(graph, stream.id()), || Ok(())).unwrap();
        self.queue(stream, &waits);
        guard.finish(stream, Epoch(1));
    }

    fn direct(&self, usage: Use, stream: &Arc<ModelStream>) {
        let work = Work::Direct(smallvec![(BUFFER, usage)], Some(stream.id()));
        let (guard, waits) = self.replay_lock.begin(work, || Ok(())).unwrap();
        self.queue(stream, &waits);
        guard.finish(stream, Epoch(1));
    }
}

#[test]
fn a_use_comes_wholly_before_or_after_a_replay() {
    for (by_graph, direct) in [(Use::Read, Use::Write), (Use::Write, Use::Read)] {
        model(2, move || {
            let world = Rc::new(World::default());
            let stream = ModelStream::new();
            let graph = world.graph(by_graph);
            let theirs = world.clone();
            world.replay(graph, &stream);
            let user = thread::spawn(move || theirs.direct(direct, &ModelStream::new()));
            world.replay(graph, &stream);
            user.join().unwrap();
            world.replay(graph, &stream);
        });
    }
}

#[test]
fn graphs_that_conflict_take_turns() {
    model(2, || {
        let world = Rc::new(World::default());
        let reader = world.graph(Use::Read);
        let writer = world.graph(Use::Write);
        let theirs = world.clone();
        let other = thread::spawn(move || theirs.replay(writer, &ModelStream::new()));
        world.replay(reader, &ModelStream::new());
        other.join().unwrap();
    });
}
