//! Copies and fills that can be changed once their graph is made.
#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::Pod;
use cuda_driver::FillWord;

use super::Graph;
use super::changeable::{ChangeableNode, NodeWork, Side, of_another_kind};
use crate::base::{Error, Result, RwGuard};
use crate::memory::{Access, NodeNumber, Use, View, ViewMut};
use crate::ops::{Engine, Operand, Route};
use crate::runtime::Stream;

/// One copy of a graph, from [`Stream::copy_node`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CopyNode(NodeNumber);

/// One fill of a graph, from [`Stream::fill_node`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FillNode(NodeNumber);

impl From<CopyNode> for ChangeableNode {
    fn from(node: CopyNode) -> Self {
        Self(node.0)
    }
}

impl From<FillNode> for ChangeableNode {
    fn from(node: FillNode) -> Self {
        Self(node.0)
    }
}

/// A view that a node is being given.
struct Given<'a> {
    side: Side,
    operand: Operand<'a>,
    access: Option<Access<'a>>,
}

impl<'a> Given<'a> {
    /// For a write, the caller holds the memory borrowed mutably.
    fn new<T: Pod>(view: View<'a, T>, usage: Use) -> Result<Self> {
        let bytes = view.byte_len();
        if bytes == 0 {
            return Err(Error::invalid("a node needs an element; use `set_enabled` to move none"));
        }
        let memory = view.allocation();
        let side =
            Side { start: view.start(), bytes, kind: memory.kind(), device: memory.device() };
        let access = view.access().map(|access| access.with_usage(usage));
        Ok(Self { side, operand: (memory, usage), access })
    }

    fn in_place_of(&self, old: Side) -> Result<Side> {
        let new = self.side;
        if (new.kind, new.device) != (old.kind, old.device) {
            return Err(Error::invalid(format!(
                "the node has {:?} memory of device {} there, and the driver cannot change that to \
                 {:?} memory of device {}; capture the graph again",
                old.kind,
                old.device.ordinal(),
                new.kind,
                new.device.ordinal()
            )));
        }
        Ok(new)
    }
}

fn copy_of(source: Side, target: Side) -> Result<NodeWork> {
    if source.bytes != target.bytes {
        return Err(Error::invalid(format!(
            "the copy's source would have {} bytes, and its target {}",
            source.bytes, target.bytes
        )));
    }
    if source.start.as_raw().abs_diff(target.start.as_raw()) < source.bytes as u64 {
        return Err(Error::invalid("the copy's source and target would overlap"));
    }
    Ok(NodeWork::Copy { source, target })
}

fn fill_of(target: Side, word: FillWord) -> Result<NodeWork> {
    let width = word.width();
    if !target.start.is_aligned_to(width) {
        let problem =
            format!("a fill node of {width}-byte elements needs a target aligned to that");
        return Err(Error::invalid(problem));
    }
    Ok(NodeWork::Fill { target, word })
}

fn word_of<T: Pod>(value: T) -> Result<FillWord> {
    FillWord::from_bytes(bytemuck::bytes_of(&value)).ok_or_else(|| {
        Error::invalid(format!(
            "a fill node takes elements of 1, 2 or 4 bytes, not {}; cast the view",
            size_of::<T>()
        ))
    })
}

impl Stream {
    /// Like [`Stream::copy`] in a capture, for a copy that [`Graph::set_copy`] and its kin can change
    /// later.
    ///
    /// ```
    /// # let stream = cuda_test_utils::stream();
    /// let requests = [stream.upload(&[1u32, 2])?, stream.upload(&[3, 4])?];
    /// let mut input = stream.zeros::<u32>(2)?;
    /// let (mut graph, node) = cuda_core::Graph::builder(stream.device())
    ///     .capture_with(|it| it.copy_node(&requests[0], &mut input))?;
    /// graph.set_copy_source(node, &requests[1])?;
    /// graph.replay(&stream)?;
    /// assert_eq!(stream.download(&input)?, [3, 4]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`Stream::copy`], or the views are empty. [`ErrorKind::Capture`](crate::ErrorKind::Capture)
    /// outside a capture.
    pub fn copy_node<'a, T: Pod>(
        &self,
        source: impl Into<View<'a, T>>,
        target: impl Into<ViewMut<'a, T>>,
    ) -> Result<CopyNode> {
        let target = target.into();
        let source = Given::new(source.into(), Use::Read)?;
        let target = Given::new(target.view(), Use::Write)?;
        let work = copy_of(source.side, target.side)?;
        let _grants = self.reach_for_node(Engine::Copy, &[source.operand, target.operand])?;
        // SAFETY: the ranges are the views', which this stream's device reaches.
        let node = unsafe { self.record_node(work, &[source.access, target.access])? };
        Ok(CopyNode(node.0))
    }

    /// Like [`Stream::fill`] in a capture, for a fill that [`Graph::set_fill_target`] and
    /// [`Graph::set_fill_value`] can change later.
    ///
    /// # Errors
    /// As [`Stream::copy_node`], or an element is not an aligned word of 1, 2 or 4 bytes.
    pub fn fill_node<'a, T: Pod>(
        &self,
        target: impl Into<ViewMut<'a, T>>,
        value: T,
    ) -> Result<FillNode> {
        let target = target.into();
        let target = Given::new(target.view(), Use::Write)?;
        let work = fill_of(target.side, word_of(value)?)?;
        let _grants = self.reach_for_node(Engine::Compute, &[target.operand])?;
        // SAFETY: the range is the view's, which this stream's device reaches.
        let node = unsafe { self.record_node(work, &[target.access])? };
        Ok(FillNode(node.0))
    }

    /// Keep the result until the node has the operands.
    fn reach_for_node<'a>(
        &'a self,
        engine: Engine,
        operands: &[Operand<'a>],
    ) -> Result<Option<RwGuard<'a>>> {
        match self.route(engine, operands.iter().copied())? {
            Route::Blocked(operand) => Err(self.missing_grant(operand)),
            Route::Direct(grants) => {
                self.note_peer_uses(engine, operands.iter().copied());
                Ok(grants)
            }
        }
    }
}

/// Each change holds from the next replay on, and does not wait. It is refused as
/// [`Graph::set_launch`] is, or if a view's memory is of another kind or device than what it replaces.
impl Graph {
    /// Gives a copy other views, which may be of another length.
    pub fn set_copy<'a, T: Pod>(
        &mut self,
        node: CopyNode,
        source: impl Into<View<'a, T>>,
        target: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let target = target.into();
        let source = Given::new(source.into(), Use::Read)?;
        let target = Given::new(target.view(), Use::Write)?;
        let (old_source, old_target) = self.sides_of(node)?;
        let work = copy_of(source.in_place_of(old_source)?, target.in_place_of(old_target)?)?;
        self.change_transfer(node.0, work, 0..2, &[source, target])
    }

    /// Gives a copy another source of the same size. Its target may be a temporary.
    pub fn set_copy_source<'a, T: Pod>(
        &mut self,
        node: CopyNode,
        source: impl Into<View<'a, T>>,
    ) -> Result<()> {
        let source = Given::new(source.into(), Use::Read)?;
        let (old_source, target) = self.sides_of(node)?;
        let work = copy_of(source.in_place_of(old_source)?, target)?;
        self.change_transfer(node.0, work, 0..1, &[source])
    }

    /// Gives a copy another target of the same size. Its source may be a temporary.
    pub fn set_copy_target<'a, T: Pod>(
        &mut self,
        node: CopyNode,
        target: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let target = target.into();
        let target = Given::new(target.view(), Use::Write)?;
        let (source, old_target) = self.sides_of(node)?;
        let work = copy_of(source, target.in_place_of(old_target)?)?;
        self.change_transfer(node.0, work, 1..2, &[target])
    }

    /// Gives a fill another target of the same size.
    pub fn set_fill_target<'a, T: Pod>(
        &mut self,
        node: FillNode,
        target: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let target = target.into();
        let target = Given::new(target.view(), Use::Write)?;
        let (old, word) = self.fill_in(node)?;
        if target.side.bytes != old.bytes {
            return Err(Error::invalid(format!(
                "the fill is of {} bytes, and the driver cannot be relied on to make that {}",
                old.bytes, target.side.bytes
            )));
        }
        let work = fill_of(target.in_place_of(old)?, word)?;
        self.change_transfer(node.0, work, 0..1, &[target])
    }

    /// Gives a fill another value of the same size. Its target may be a temporary.
    pub fn set_fill_value<T: Pod>(&mut self, node: FillNode, value: T) -> Result<()> {
        let (target, old) = self.fill_in(node)?;
        if size_of::<T>() != old.width() {
            return Err(Error::invalid(format!(
                "the fill's elements have {} bytes, and the value has {}",
                old.width(),
                size_of::<T>()
            )));
        }
        self.change_transfer(node.0, fill_of(target, word_of(value)?)?, 0..0, &[])
    }

    fn sides_of(&self, node: CopyNode) -> Result<(Side, Side)> {
        match *self.executable.find(node.0)?.0 {
            NodeWork::Copy { source, target } => Ok((source, target)),
            _ => Err(of_another_kind()),
        }
    }

    fn fill_in(&self, node: FillNode) -> Result<(Side, FillWord)> {
        match *self.executable.find(node.0)?.0 {
            NodeWork::Fill { target, word } => Ok((target, word)),
            _ => Err(of_another_kind()),
        }
    }

    /// `work` is the node's, with `given` on that range of its sides.
    fn change_transfer(
        &mut self,
        number: NodeNumber,
        work: NodeWork,
        sides: Range<usize>,
        given: &[Given<'_>],
    ) -> Result<()> {
        let stream = self.executable.find(number)?.1.clone();
        let is_copy = matches!(work, NodeWork::Copy { .. });
        let engine = if is_copy { Engine::Copy } else { Engine::Compute };
        let operands = Vec::from_iter(given.iter().map(|it| it.operand));
        let _grants = stream.reach_for_node(engine, &operands)?;
        let accesses = Vec::from_iter(given.iter().map(|it| it.access));
        // SAFETY: the new ranges are the views', which the device reaches, and the rest are as they were.
        unsafe { self.executable.change(&stream, number, work, sides, &accesses) }
    }
}
