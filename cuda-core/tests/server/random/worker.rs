//! One thread's steps.

use std::ops::Range;

use cuda_core::interop::external::ExternalMemory;
use cuda_core::{Buffer, CopyNode, ErrorKind, Graph, LaunchNode, MemoryResource, Result, Stream};
use fastrand::Rng;

use super::detours::Detours;
use super::shared::{Board, LEN, Shared, WEIGHT};
use crate::operations::batch;
use crate::support::{Server, when_awake};

const STREAMS: usize = 2;
const BUFFERS: usize = 5;
const MOST_GRAPHS: usize = 6;

/// A buffer of the thread's own.
pub(super) struct Private {
    pub(super) buffer: Buffer<u32>,
    /// Its index in the model. A graph may use it after the buffer has been dropped.
    pub(super) id: usize,
}

/// What a graph does.
pub(super) enum Effect<'a> {
    /// Sets one private buffer to the sum of another and the weights.
    AddWeights {
        source: usize,
        target: usize,
    },
    /// Copies `value` to a board.
    WriteBoard {
        board: &'a Board,
        value: Buffer<u32>,
    },
    ReadBoard {
        board: &'a Board,
        seen: Buffer<u32>,
    },
    Increment,
    /// Copies one private buffer to another, by a node that changes.
    Copy {
        node: CopyNode,
        source: usize,
        target: usize,
        is_enabled: bool,
    },
    ReadCheckpoint {
        seen: Buffer<u32>,
    },
    /// Copies an image to a private buffer, by a launch whose texture changes.
    LoadImage {
        node: LaunchNode,
        source: usize,
        target: usize,
    },
    StoreImage {
        source: usize,
        target: usize,
    },
}

pub(super) struct Worker<'a> {
    pub(super) server: &'a Server,
    pub(super) shared: &'a Shared,
    index: u32,
    pub(super) random: Rng,
    streams: [Stream; STREAMS],
    pub(super) buffers: Vec<Private>,
    pub(super) detours: Detours,
    pub(super) graphs: Vec<(Graph, Effect<'a>)>,
    /// The words of every private buffer and image that there has been.
    pub(super) model: Vec<Vec<u32>>,
    increments: u32,
}

impl<'a> Worker<'a> {
    pub(super) fn new(
        server: &'a Server,
        shared: &'a Shared,
        index: u32,
        random: Rng,
    ) -> Result<Self> {
        let mut worker = Self {
            server,
            shared,
            index,
            random,
            streams: server.streams(),
            buffers: Vec::new(),
            detours: Detours::default(),
            graphs: Vec::new(),
            model: Vec::new(),
            increments: 0,
        };
        (0..BUFFERS).try_for_each(|_| worker.allocate())?;
        Ok(worker)
    }

    /// Gives how much it added to the shared counter.
    pub(super) fn run(mut self, steps: usize) -> Result<u32> {
        (0..steps).try_for_each(|_| self.step())?;
        (0..BUFFERS).try_for_each(|index| self.check(index))?;
        Ok(self.increments)
    }

    fn step(&mut self) -> Result<()> {
        let index = self.random.usize(..BUFFERS);
        match self.random.u32(..170) {
            0..20 => self.write(index),
            20..32 => self.check(index),
            32..40 => {
                let dropped = self.buffers.swap_remove(index).buffer;
                self.discard(dropped).and_then(|()| self.allocate())
            }
            40..46 => {
                let new = self.server.device.new_stream()?;
                let old = std::mem::replace(&mut self.streams[index % STREAMS], new);
                self.discard(old)
            }
            46..54 => self.capture(index),
            54..80 => self.replay(),
            80..91 => self.read_board(),
            91..95 => self.write_board(),
            95..97 => self.stream().synchronize(),
            97 => match self.server.device.synchronize() {
                // Another thread has a capture open.
                Err(error) if error.kind() == ErrorKind::Capture => Ok(()),
                outcome => outcome,
            },
            98 => when_awake(|| self.shared.arena.trim()).map(drop),
            99 => self.shared.sleep_and_wake(),
            100..106 => self.replace_by_truncated(index),
            106..118 => self.change_node(index),
            118..122 => {
                let (stream, checkpoints) = (self.stream(), &self.shared.checkpoints);
                checkpoints.check(|| when_awake(|| stream.download(&checkpoints.tensor)))
            }
            122..147 => self.use_image(index),
            147..161 => self.use_spillable(index),
            161..167 => self.through_other_api(index),
            _ => self.shared.checkpoints.sleep_and_wake(&mut self.random),
        }
    }

    pub(super) fn stream(&mut self) -> Stream {
        self.streams[self.random.usize(..STREAMS)].clone()
    }

    fn board(&mut self) -> &'a Board {
        &self.shared.boards[self.random.usize(..self.shared.boards.len())]
    }

    fn range(&mut self) -> Range<usize> {
        let start = self.random.usize(..LEN);
        start..self.random.usize(start + 1..=LEN)
    }

    /// The index of a buffer other than the one at `index`.
    fn other_than(&mut self, index: usize) -> usize {
        (index + self.random.usize(1..BUFFERS)) % BUFFERS
    }

    /// Drops `owned` here, or in a callback.
    pub(super) fn discard(&mut self, owned: impl Send + 'static) -> Result<()> {
        if self.random.bool() { self.stream().add_callback(move |_| drop(owned)) } else { Ok(()) }
    }

    fn allocate(&mut self) -> Result<()> {
        let (stream, words) =
            (self.stream(), Vec::from_iter((0..LEN).map(|_| self.random.u32(..))));
        let mut buffer = match self.random.u32(..6) {
            0 => ExternalMemory::allocate(&stream, LEN)?.0,
            _ => when_awake(|| self.shared.arena.alloc(&stream, LEN))?,
        };
        when_awake(|| stream.upload_into(&words, &mut buffer))?;
        self.buffers.push(Private { buffer, id: self.model.len() });
        self.model.push(words);
        Ok(())
    }

    /// Replaces a buffer by the first half of a longer one. The other half is still being copied to
    /// another buffer when it is freed: by a stream, or by a replay whose node has changed since.
    fn replace_by_truncated(&mut self, index: usize) -> Result<()> {
        let (stream, reader, other) = (self.stream(), self.stream(), self.other_than(index));
        let mut words = Vec::from_iter((0..2 * LEN).map(|_| self.random.u32(..)));
        let mut buffer = when_awake(|| self.shared.arena.alloc(&stream, 2 * LEN))?;
        when_awake(|| stream.upload_into(&words, &mut buffer))?;
        let [old, copy] = self.buffers.get_disjoint_mut([index, other]).unwrap();
        let mut graphs = self.graphs.iter_mut().filter(|_| self.random.bool());
        match graphs.find(|(_, effect)| matches!(effect, Effect::Copy { is_enabled: true, .. })) {
            Some((graph, Effect::Copy { node, source, target, .. })) => {
                when_awake(|| graph.set_copy(*node, buffer.slice(LEN..)?, &mut copy.buffer))?;
                when_awake(|| graph.replay(&reader))?;
                when_awake(|| graph.set_copy_source(*node, &old.buffer))?;
                (*source, *target) = (old.id, copy.id);
            }
            _ => when_awake(|| reader.copy(buffer.slice(LEN..)?, &mut copy.buffer))?,
        }
        buffer.truncate(LEN)?;
        self.model[copy.id] = words.split_off(LEN);
        *old = Private { buffer, id: self.model.len() };
        self.model.push(words);
        Ok(())
    }

    fn change_node(&mut self, index: usize) -> Result<()> {
        let other = self.other_than(index);
        let [from, to] = self.buffers.get_disjoint_mut([other, index]).unwrap();
        for (graph, effect) in &mut self.graphs {
            let Effect::Copy { node, source, target, is_enabled } = effect else { continue };
            match self.random.u32(..4) {
                0 => {
                    *is_enabled = self.random.u32(..3) > 0;
                    graph.set_enabled(*node, *is_enabled)?;
                }
                1 if from.id != *target => {
                    when_awake(|| graph.set_copy_source(*node, &from.buffer))?;
                    *source = from.id;
                }
                2 if to.id != *source => {
                    when_awake(|| graph.set_copy_target(*node, &mut to.buffer))?;
                    *target = to.id;
                }
                _ => {
                    when_awake(|| graph.set_copy(*node, &from.buffer, &mut to.buffer))?;
                    (*source, *target) = (from.id, to.id);
                }
            }
        }
        Ok(())
    }

    pub(super) fn check(&mut self, index: usize) -> Result<()> {
        let (stream, Private { buffer, id }) = (self.stream(), &self.buffers[index]);
        assert_eq!(when_awake(|| stream.download(buffer))?, self.model[*id], "in buffer {id}");
        Ok(())
    }

    fn write(&mut self, index: usize) -> Result<()> {
        let (stream, range, value) = (self.stream(), self.range(), self.random.u32(..));
        let other = self.other_than(index);
        let [source, target] = self.buffers.get_disjoint_mut([other, index]).unwrap();
        let [from, to] = self.model.get_disjoint_mut([source.id, target.id]).unwrap();
        let (source, mut target) = (&source.buffer, target.buffer.slice_mut(range.clone())?);
        let (from, to) = (&from[range.clone()], &mut to[range.clone()]);
        match self.random.u32(..5) {
            0 => {
                to.fill(value);
                when_awake(|| stream.fill(&mut target, value))
            }
            1 => {
                to.fill(value);
                when_awake(|| stream.upload_into(to, &mut target))
            }
            2 => {
                to.copy_from_slice(from);
                when_awake(|| stream.copy(source.slice(range.clone())?, &mut target))
            }
            3 => {
                to.fill(WEIGHT);
                when_awake(|| stream.copy(self.shared.weights.slice(range.clone())?, &mut target))
            }
            _ => {
                to.iter_mut().for_each(|word| *word = word.wrapping_add(value));
                when_awake(|| self.server.kernels.add_constant(&stream, &mut target, value))
            }
        }
    }

    fn read_board(&mut self) -> Result<()> {
        let (stream, board, by_copy) = (self.stream(), self.board(), self.random.bool());
        board.check(|| {
            let buffer = board.buffer.read().unwrap();
            if !by_copy {
                return when_awake(|| stream.download(&*buffer));
            }
            let mut seen = stream.alloc(buffer.len())?;
            when_awake(|| batch(&stream, &buffer, &mut seen))?;
            stream.download(&seen)
        })
    }

    fn write_board(&mut self) -> Result<()> {
        let (stream, board) = (self.stream(), self.board());
        board.write(self.index, |value| {
            let mut buffer = board.buffer.write().unwrap();
            let words = vec![value; buffer.len()];
            when_awake(|| stream.upload_into(&words, &mut *buffer))
        })
    }

    pub(super) fn keep_graph(&mut self, graph: Graph, effect: Effect<'a>) -> Result<()> {
        self.graphs.push((graph, effect));
        if self.graphs.len() <= MOST_GRAPHS {
            return Ok(());
        }
        let (oldest, _) = self.graphs.remove(0);
        self.discard(oldest)
    }

    fn capture(&mut self, index: usize) -> Result<()> {
        let (stream, board, other) = (self.stream(), self.board(), self.other_than(index));
        let (Server { device, kernels, .. }, shared) = (self.server, self.shared);
        let capture = |record: &mut dyn FnMut(&Stream) -> Result<()>| {
            when_awake(|| Graph::capture(device, &mut *record))
        };
        let like_board = || stream.alloc::<u32>(board.buffer.read().unwrap().len());
        let (graph, effect) = match self.random.u32(..8) {
            0 => {
                let [source, target] = self.buffers.get_disjoint_mut([other, index]).unwrap();
                let graph = capture(&mut |inside| {
                    let mut sums = inside.alloc(LEN)?;
                    kernels.add_pairs(inside, &source.buffer, &shared.weights, &mut sums)?;
                    inside.copy(&sums, &mut target.buffer)
                })?;
                (graph, Effect::AddWeights { source: source.id, target: target.id })
            }
            1 | 2 => {
                let value = like_board()?;
                let mut buffer = board.buffer.write().unwrap();
                let graph = capture(&mut |inside| batch(inside, &value, &mut buffer))?;
                (graph, Effect::WriteBoard { board, value })
            }
            3 => {
                let mut seen = like_board()?;
                let buffer = board.buffer.read().unwrap();
                let graph = capture(&mut |inside| batch(inside, &buffer, &mut seen))?;
                (graph, Effect::ReadBoard { board, seen })
            }
            4 | 5 => {
                let [source, target] = self.buffers.get_disjoint_mut([other, index]).unwrap();
                let (graph, node) = when_awake(|| {
                    Graph::builder(device)
                        .capture_with(|inside| inside.copy_node(&source.buffer, &mut target.buffer))
                })?;
                (
                    graph,
                    Effect::Copy { node, source: source.id, target: target.id, is_enabled: true },
                )
            }
            6 => {
                let mut seen = stream.alloc(LEN)?;
                let graph =
                    capture(&mut |inside| inside.copy(&shared.checkpoints.tensor, &mut seen))?;
                (graph, Effect::ReadCheckpoint { seen })
            }
            _ => {
                let mut counter = shared.counter.lock().unwrap();
                (
                    capture(&mut |inside| kernels.add_constant(inside, &mut *counter, 1))?,
                    Effect::Increment,
                )
            }
        };
        self.keep_graph(graph, effect)
    }

    fn replay(&mut self) -> Result<()> {
        let (stream, other) = (self.stream(), self.stream());
        let Some((graph, effect)) = self.random.choice(&mut self.graphs) else { return Ok(()) };
        let mut replay = || when_awake(|| graph.replay(&stream));
        match effect {
            Effect::AddWeights { source, target } => {
                let sums = self.model[*source].iter().map(|word| word.wrapping_add(WEIGHT));
                self.model[*target] = sums.collect();
                replay()
            }
            Effect::WriteBoard { board, value } => {
                board.write(self.index, |word| other.fill(value, word).and_then(|()| replay()))
            }
            Effect::ReadBoard { board, seen } => {
                board.check(|| replay().and_then(|()| other.download(&*seen)))
            }
            Effect::Copy { source, target, is_enabled, .. } => {
                if *is_enabled {
                    self.model[*target] = self.model[*source].clone();
                }
                replay()
            }
            Effect::LoadImage { source, target, .. } | Effect::StoreImage { source, target } => {
                self.model[*target] = self.model[*source].clone();
                replay()
            }
            Effect::ReadCheckpoint { seen } => {
                self.shared.checkpoints.check(|| replay().and_then(|()| other.download(&*seen)))
            }
            Effect::Increment => {
                self.increments += 1;
                replay()
            }
        }
    }
}
