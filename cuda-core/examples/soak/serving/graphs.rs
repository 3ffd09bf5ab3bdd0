//! Graphs with each kind of node, in any pool and partition.

use std::cell::Cell;
use std::rc::Rc;

use cuda_core::{Buffer, Graph, GraphBuilder, Grid, LaunchNode, MemoryResource, Result, Stream};

use super::tenant::{Slot, Tenant};
use super::{Engine, LEN, Through, step, when_awake};

const ARMS: u32 = 3;
const MOST_TURNS: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    FromWeights,
    FromImage,
    ToImage,
    InOtherApisMemory,
    Changeable,
    Embedding,
    OnHost,
    When,
    NestedLoop,
    IfElse,
    Switch,
}

/// Each kind, and the version of CUDA 12 that it needs.
const KINDS: [(Kind, u8); 11] = [
    (Kind::FromWeights, 0),
    (Kind::FromImage, 0),
    (Kind::ToImage, 0),
    (Kind::InOtherApisMemory, 0),
    (Kind::Changeable, 0),
    (Kind::Embedding, 0),
    (Kind::OnHost, 0),
    (Kind::When, 3),
    (Kind::NestedLoop, 3),
    (Kind::IfElse, 8),
    (Kind::Switch, 8),
];

pub(super) struct Replayable {
    pub(super) graph: Graph,
    kind: Kind,
    /// The seeds of what it reads and of what it writes, which may be the same.
    source: Rc<Cell<u32>>,
    target: Rc<Cell<u32>>,
    /// How far it raises that on the way.
    amount: u32,
    /// What its conditional nodes read.
    word: Buffer<u32>,
    node: Option<LaunchNode>,
}

pub(super) fn raise_on_host(seeds: u32) -> impl FnMut(&mut [u32]) {
    move |words| words.iter_mut().for_each(|word| *word = word.wrapping_add(step(seeds)))
}

fn with_nodes(graphs: &mut [Replayable], kind: Kind) -> Vec<(LaunchNode, &mut Replayable)> {
    graphs.iter_mut().filter(|it| it.kind == kind).filter_map(|it| Some((it.node?, it))).collect()
}

impl Engine {
    /// Goes through a temporary, whose addresses other graphs use too.
    fn raise(&self, stream: &Stream, words: &mut Buffer<u32>, seeds: u32) -> Result<()> {
        let mut scratch = stream.alloc(LEN)?;
        stream.copy(&*words, &mut scratch)?;
        self.kernels.add_constant(stream, &mut scratch, step(seeds))?;
        stream.copy(&scratch, words)
    }
}

impl Tenant<'_> {
    fn builder(&mut self) -> GraphBuilder {
        let builder = Graph::builder(&self.engine.device);
        match self.engine.partitions.get(self.random.usize(..4)) {
            Some(partition) => builder.partition(partition),
            None => builder,
        }
    }

    pub(super) fn capture(&mut self) -> Result<()> {
        let kinds = KINDS.iter().filter(|(_, minor)| self.engine.has(12, *minor));
        let (kind, _) = *self.random.choice(Vec::from_iter(kinds)).expect("some need no version");
        self.with_slot(|tenant, slot| tenant.capture_kind(kind, slot))
    }

    fn capture_kind(&mut self, kind: Kind, Slot { words, seed }: &mut Slot) -> Result<()> {
        let (engine, stream, unpooled) = (self.engine, self.stream()?, self.builder());
        let builder = match engine.graph_pools.get(self.random.usize(..3)) {
            Some(pool) => unpooled.clone().pool(pool),
            None => unpooled.clone(),
        };
        let (amount, mut word) = (self.random.u32(1..1000), stream.zeros(1)?);
        let (mut node, mut child) = (None, None);
        let (weights, their_seed) = engine.any_weights(&mut self.random);
        let way = Through::any(&mut self.random);
        let mut picture = self.random.choice(&mut self.pictures);
        let mut shared = self.turns.as_mut().map(|turns| &mut turns.ours);
        let (source, target) = match (kind, &picture) {
            (Kind::FromWeights, _) => (Rc::new(their_seed.into()), seed.clone()),
            (Kind::FromImage, Some(picture)) => (picture.seed.clone(), seed.clone()),
            (Kind::ToImage, Some(picture)) => (seed.clone(), picture.seed.clone()),
            (Kind::FromImage | Kind::ToImage, None) => return Ok(()),
            (Kind::InOtherApisMemory, _) if shared.is_none() => return Ok(()),
            _ => (seed.clone(), seed.clone()),
        };
        if kind == Kind::Embedding {
            let capture = || unpooled.clone().capture(|it| engine.raise(it, words, amount));
            child = Some(when_awake(capture)?);
        }
        let mut record = |it: &Stream| match kind {
            Kind::FromWeights => {
                it.fork()?.copy(&weights, &mut *words)?;
                engine.raise(it, words, amount)
            }
            Kind::FromImage => {
                let mut scratch = it.alloc(LEN)?;
                let image = &picture.as_ref().expect("it was found above").image;
                node = Some(image.load_node(it, &mut scratch)?);
                it.copy(&scratch, &mut *words)?;
                engine.raise(it, words, amount)
            }
            Kind::ToImage => {
                let mut scratch = it.alloc(LEN)?;
                it.copy(&*words, &mut scratch)?;
                engine.raise(it, &mut scratch, amount)?;
                picture.as_mut().expect("it was found above").image.store(
                    &it.fork()?,
                    &scratch,
                    way,
                )
            }
            Kind::InOtherApisMemory => {
                let shared = shared.as_deref_mut().expect("it was found above");
                it.copy(&*words, &mut *shared)?;
                engine.raise(it, shared, amount)?;
                it.copy(&*shared, &mut *words)
            }
            Kind::Changeable => {
                let (kernel, grid) = (&engine.kernels.add_constant, Grid::for_len(LEN));
                let arguments = (&mut *words, step(amount), LEN as u64);
                // SAFETY: the kernel changes as many words as it is told.
                node = Some(unsafe { it.launch_node(kernel, grid, arguments)? });
                engine.raise(it, words, 0)
            }
            Kind::Embedding => {
                engine.raise(it, words, amount)?;
                it.embed(child.as_mut().expect("it was captured above"))
            }
            Kind::OnHost => {
                let mut staged = engine.pinned.alloc(&stream, LEN)?;
                it.copy(&*words, &mut staged)?;
                it.run_on_host(&mut staged, raise_on_host(amount))?;
                it.copy(&staged, &mut *words)
            }
            Kind::When => it.when(&word, |body| engine.raise(body, words, amount)),
            Kind::NestedLoop => it.repeat_while(&mut word, MOST_TURNS, |body, mut left| {
                engine.kernels.add_constant(body, &mut left, u32::MAX)?;
                body.when(left.view(), |inner| engine.raise(inner, words, amount))
            }),
            Kind::IfElse => it.if_else(&word, |arm, is_set| {
                engine.raise(arm, words, amount * (1 + u32::from(is_set)))
            }),
            Kind::Switch => {
                it.switch(&word, ARMS, |arm, index| engine.raise(arm, words, amount * (1 + index)))
            }
        };
        let graph = engine.unless_full(|| builder.clone().capture(&mut record))?;
        if let Some(mut child) = child {
            when_awake(|| child.replay(&stream))?;
            seed.update(|seed| seed.wrapping_add(amount));
            self.discard(child)?;
        }
        self.graphs.extend(graph.map(|graph| Replayable {
            graph,
            kind,
            source,
            target,
            amount,
            word,
            node,
        }));
        Ok(())
    }

    pub(super) fn replay(&mut self) -> Result<()> {
        let (setter, stream, value) = (self.stream()?, self.stream()?, self.random.u32(..6));
        let Some(it) = self.random.choice(&mut self.graphs) else { return Ok(()) };
        setter.fill(&mut it.word, value)?;
        when_awake(|| it.graph.replay(&stream))?;
        let times = match it.kind {
            Kind::FromWeights
            | Kind::FromImage
            | Kind::ToImage
            | Kind::InOtherApisMemory
            | Kind::Changeable
            | Kind::OnHost => 1,
            Kind::Embedding => 2,
            Kind::When => u32::from(value != 0),
            // The turn that counts down to zero passes over the inner body.
            Kind::NestedLoop => value.saturating_sub(1).min(MOST_TURNS),
            Kind::IfElse => 1 + u32::from(value != 0),
            Kind::Switch if value < ARMS => 1 + value,
            Kind::Switch => 0,
        };
        it.target.set(it.source.get().wrapping_add(it.amount * times));
        Ok(())
    }

    /// Points a launch at any buffer, and turns it on or off, with its replays still queued.
    pub(super) fn change_launch(&mut self) -> Result<()> {
        self.with_slot(|tenant, slot| {
            let (amount, is_enabled) = (tenant.random.u32(1..1000), tenant.random.u8(..4) > 0);
            let changeable = with_nodes(&mut tenant.graphs, Kind::Changeable);
            let Some((node, it)) = tenant.random.choice(changeable) else {
                return Ok(());
            };
            let (kernel, grid) = (&tenant.engine.kernels.add_constant, Grid::for_len(LEN));
            // SAFETY: the kernel changes as many words as it is told.
            when_awake(|| unsafe {
                it.graph.set_launch(node, kernel, grid, (&mut slot.words, step(amount), LEN as u64))
            })?;
            it.graph.set_enabled(node, is_enabled)?;
            (it.source, it.target) = (slot.seed.clone(), slot.seed.clone());
            it.amount = amount * u32::from(is_enabled);
            Ok(())
        })
    }

    /// Gives a launch any image's texture, with its replays still queued.
    pub(super) fn change_texture(&mut self) -> Result<()> {
        let graph = self.random.choice(with_nodes(&mut self.graphs, Kind::FromImage));
        let Some(((node, it), picture)) = graph.zip(self.random.choice(&self.pictures)) else {
            return Ok(());
        };
        it.source = picture.seed.clone();
        when_awake(|| picture.image.become_source_of(&mut it.graph, node))
    }
}
