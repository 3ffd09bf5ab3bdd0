//! Who asked for memory, as far as that can be known.
//!
//! A buffer moves between tasks unseen, and a call that is not awaited names no task. So a request and
//! some memory are taken for one task's if they have a [`Clue`] in common.

use std::future::poll_fn;
use std::hash::{Hash, Hasher};
use std::task::{Context, Poll};

use smallvec::{SmallVec, smallvec};

use super::AccountId;
use super::stack::is_on_this_stack;
use crate::base::{TaskKey, ThreadKey};
use crate::context::StreamId;
use crate::runtime::Stream;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Taker {
    thread: ThreadKey,
    pub(super) stream: Option<StreamId>,
    /// `None` for a call that is not awaited.
    task: Option<TaskKey>,
    /// Whether the thread is in `block_on`, and so runs no other task.
    blocks_thread: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Clue {
    /// One of an executor's, which may move between threads.
    Task(TaskKey),
    /// A `block_on` may make a waker for each call, whose address another thread soon has.
    TaskOn(TaskKey, ThreadKey),
    Stream(StreamId),
    Reservation(AccountId),
    Thread(ThreadKey),
    /// The thread of a request that has no stream to tell it from the thread's other tasks.
    ThreadOnly(ThreadKey),
    BlockedThread(ThreadKey),
}

pub(super) type Clues = SmallVec<[Clue; 6]>;

impl Taker {
    #[inline]
    pub(super) fn of_call(stream: Option<&Stream>) -> Self {
        let stream = stream.map(Stream::id);
        Self { thread: ThreadKey::current(), stream, task: None, blocks_thread: false }
    }

    /// `state` is part of the future that is being polled.
    pub(super) fn of_poll<S>(context: &Context<'_>, state: &S, stream: Option<&Stream>) -> Self {
        let task = TaskKey::of(context.waker());
        if let Some(stream) = stream {
            stream.timeline().note_awaiter(task);
        }
        Self { task: Some(task), blocks_thread: is_on_this_stack(state), ..Self::of_call(stream) }
    }

    /// The task that awaits this, which is ready at once.
    pub(crate) async fn of_task(stream: Option<&Stream>) -> Self {
        poll_fn(move |context| Poll::Ready(Self::of_poll(context, &stream, stream))).await
    }

    pub(super) fn clues_of_task(self) -> impl Iterator<Item = Clue> {
        self.task.into_iter().flat_map(move |task| {
            let anywhere = match self.blocks_thread {
                true => Clue::BlockedThread(self.thread),
                false => Clue::Task(task),
            };
            [Clue::TaskOn(task, self.thread), anywhere]
        })
    }

    pub(super) fn clues_of_request(self) -> Clues {
        let mut clues: Clues = smallvec![Clue::Thread(self.thread)];
        clues.push(self.stream.map_or(Clue::ThreadOnly(self.thread), Clue::Stream));
        clues.extend(self.clues_of_task());
        clues
    }

    /// `awaiter` is the last task to have awaited anything of the stream's.
    pub(super) fn clues_of_memory(self, awaiter: Option<TaskKey>) -> Clues {
        match (self.task, self.stream) {
            (Some(_), _) => self.clues_of_task().collect(),
            (None, Some(stream)) => {
                let task = awaiter.map_or(Clue::ThreadOnly(self.thread), Clue::Task);
                smallvec![task, Clue::Stream(stream), Clue::BlockedThread(self.thread)]
            }
            (None, None) => smallvec![Clue::Thread(self.thread)],
        }
    }
}

/// Every allocation hashes one, so it is two words.
impl Hash for Taker {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.thread.hash(state);
        let task = self.task.map_or(0, |task| task.get() as u64);
        state.write_u64(self.stream.map_or(0, StreamId::get) ^ task);
    }
}
