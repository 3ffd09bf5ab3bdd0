//! Giving an executable graph the work of a new capture.

use std::collections::VecDeque;

use super::Graph;
use super::changeable::Changeables;
use super::exec::{Executable, GRAPH};
use super::listing::Layout;
use super::resources::Recorded;
use crate::base::{Error, Result};
use crate::context::{DeferredDrop, IfAsleep};
use crate::memory::Holdings;
use crate::runtime::Stream;

/// What an updated graph keeps of the capture that it was instantiated from. The driver goes on
/// knowing its nodes and its conditions by that one's handles.
pub(super) struct FirstCapture {
    _graph: cuda_driver::Graph,
    pub(super) changeables: Changeables,
    layout: Option<Layout>,
}

impl Graph {
    /// Takes its work from a new capture of the same shape, which costs less than a new graph.
    ///
    /// It waits for the last replay, then lets go of the old buffers. On failure the graph is
    /// unchanged.
    ///
    /// The nodes that can be changed keep their names, which the new capture gives out again. Those
    /// that are disabled stay so. A graph that has any must be recorded in the same order as before.
    pub fn update(&mut self, record: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        let mut numbers =
            Vec::from_iter(self.executable.recorded.shape.changeables.keys().copied());
        numbers.sort_unstable();
        let (mut recorded, ()) = self.options.record(VecDeque::from(numbers), record)?;
        let offers = std::mem::take(&mut recorded.offers);
        self.executable.update(recorded)?;
        self.offers = offers;
        Ok(())
    }
}

impl Executable {
    fn update(&mut self, mut recorded: DeferredDrop<Recorded>) -> Result<()> {
        let layout = recorded.layout()?;
        let is_laid_out_alike = match &self.first {
            Some(first) => first.layout == layout,
            None => self.recorded.layout()? == layout,
        };
        if !is_laid_out_alike {
            return Err(Error::invalid(
                "the graphs differ in shape, or in where they have nodes that can be changed; record \
                 the same calls in the same order",
            ));
        }
        let entered = self.recorded.gpu().enter()?;
        if let Some(replay) = self.recorded.resources.last_replay() {
            replay.await_flag_holds(&entered, "a graph's update")?;
        }
        self.recorded.resources.wait()?;
        let both =
            [&mut self.recorded, &mut recorded].map(|it| it.resources.get().replays.holdings());
        let mappings = Holdings::hold_mappings(&entered, both, IfAsleep::KeepAsleep)?;
        mappings.explain(
            self.recorded.gpu().with_recovery(GRAPH, |_| self.exec.update(recorded.graph())),
        )?;
        drop(mappings);

        let mut old = std::mem::replace(&mut self.recorded, recorded);
        self.is_embedded = false;
        for (&number, node) in &old.shape.changeables {
            self.recorded.note_enabled(number, node.is_enabled);
        }
        if self.first.is_none() && (layout.is_some() || old.shape.has_conditionals) {
            let changeables = std::mem::take(&mut old.shape.changeables);
            self.first = Some(FirstCapture { _graph: old.take_graph(), changeables, layout });
        }
        Ok(())
    }
}
