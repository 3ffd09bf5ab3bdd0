//! A thread's steps that take its words through images, a spill store and another API's memory.

use cuda_core::{Graph, Result, Spillable};
use cuda_test_utils::block_on;

use super::shared::LEN;
use super::worker::{Effect, Private, Worker};
use crate::serving::{Image, Through, Turns};
use crate::support::when_awake;

const MOST_IMAGES: usize = 3;
const MOST_SPILLABLE: usize = 6;

/// Each image and spillable buffer has its index in the model.
#[derive(Default)]
pub(super) struct Detours {
    images: Vec<(Image, usize)>,
    spillable: Vec<(Spillable<u32>, usize)>,
    turns: Option<Turns>,
}

impl Worker<'_> {
    fn new_id(&mut self) -> usize {
        self.model.push(Vec::new());
        self.model.len() - 1
    }

    pub(super) fn use_image(&mut self, index: usize) -> Result<()> {
        let (shared, stream, way) = (self.shared, self.stream(), Through::any(&mut self.random));
        let which = self.random.usize(..MOST_IMAGES);
        let (choice, (mut image, id)) = if which < self.detours.images.len() {
            (self.random.u32(..10), self.detours.images.swap_remove(which))
        } else {
            let home = self.stream();
            (0, (when_awake(|| shared.images.any(&home, &mut self.random))?, self.new_id()))
        };
        let is_lost = choice == 2 && image.sleep_and_wake(&shared.backup, &mut self.random)?;
        let builder = || Graph::builder(stream.device());
        let Private { buffer, id: own } = &mut self.buffers[index];
        let own = *own;
        match choice {
            _ if choice < 2 || is_lost => {
                when_awake(|| image.store(&stream, buffer, way))?;
                self.model[id] = self.model[own].clone();
            }
            2..6 => {
                when_awake(|| image.load(&stream, buffer, way))?;
                self.model[own] = self.model[id].clone();
                if choice == 3 {
                    return self.discard(image);
                }
                self.check(index)?;
            }
            6 => {
                let graph = when_awake(|| builder().capture(|it| image.store(it, buffer, way)))?;
                self.keep_graph(graph, Effect::StoreImage { source: own, target: id })?;
            }
            7 => {
                let (graph, node) =
                    when_awake(|| builder().capture_with(|it| image.load_node(it, buffer)))?;
                self.keep_graph(graph, Effect::LoadImage { node, source: id, target: own })?;
            }
            _ => {
                for (graph, effect) in &mut self.graphs {
                    let Effect::LoadImage { node, source, .. } = effect else { continue };
                    when_awake(|| image.become_source_of(graph, *node))?;
                    *source = id;
                }
            }
        }
        self.detours.images.push((image, id));
        Ok(())
    }

    pub(super) fn use_spillable(&mut self, index: usize) -> Result<()> {
        let (budget, stream, other) = (&self.shared.spilling, self.stream(), self.stream());
        let which = self.random.usize(..MOST_SPILLABLE);
        let Private { buffer, id: own } = &mut self.buffers[index];
        let own = *own;
        if which >= self.detours.spillable.len() {
            let mut words = when_awake(|| block_on(budget.alloc_async(&stream, LEN)))?;
            when_awake(|| other.copy(&*buffer, &mut words))?;
            let id = self.new_id();
            self.model[id] = self.model[own].clone();
            self.detours.spillable.push((budget.spillable(words, 0)?, id));
            return Ok(());
        }
        let (mut words, id) = self.detours.spillable.swap_remove(which);
        match self.random.u32(..6) {
            0 => return self.discard(words),
            1 => words.prefetch(budget),
            2 => {
                when_awake(|| {
                    other.copy(&*buffer, &mut block_on(words.get_mut(budget, &stream))?)
                })?;
                self.model[id] = self.model[own].clone();
            }
            _ => {
                when_awake(|| other.copy(&block_on(words.get(budget, &stream))?, &mut *buffer))?;
                self.model[own] = self.model[id].clone();
                self.check(index)?;
            }
        }
        self.detours.spillable.push((words, id));
        Ok(())
    }

    pub(super) fn through_other_api(&mut self, index: usize) -> Result<()> {
        let [down, between, up] = [(); 3].map(|()| self.stream());
        let turns = match (self.detours.turns.take(), &self.shared.other_api) {
            (None, Some(other_api)) => other_api.import(&between, LEN)?,
            (turns, _) => turns,
        };
        let Some(mut turns) = turns else { return Ok(()) };
        let (streams, amount) = ([(); 4].map(|()| self.stream()), self.random.u32(..));
        let Private { buffer, id } = &mut self.buffers[index];
        when_awake(|| down.copy(&*buffer, &mut turns.ours))?;
        turns
            .take(&streams, |theirs| self.server.kernels.add_constant(&between, theirs, amount))?;
        when_awake(|| up.copy(&turns.ours, &mut *buffer))?;
        for word in &mut self.model[*id] {
            *word = word.wrapping_add(amount);
        }
        if self.random.u32(..3) == 0 {
            return self.discard(turns);
        }
        self.detours.turns = Some(turns);
        self.check(index)
    }
}
