//! Chooses the frame of a stack that names an allocation.

use std::borrow::Cow;
use std::num::NonZeroU32;

use rustc_hash::FxHashMap;

use super::values::{Id, Key, Value, Values};
use crate::trace::usage::label;

/// The most of a function's name, and of a path, that is kept. C++ templates run to many KiB.
const MAX_NAME_BYTES: usize = 512;

/// How likely a frame is to be a line that the user knows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    NoLine,
    Native,
    AutogradNode,
    /// PyTorch's own start of a graph's capture.
    CaptureBegin,
    /// PyTorch, or Python's standard library.
    Framework,
    Library,
    User,
}

struct Frame<'a> {
    filename: Cow<'a, str>,
    line: u64,
    name: Cow<'a, str>,
}

impl<'a> Frame<'a> {
    fn read(values: &'a Values, frame: Id) -> Self {
        let text = |key| values.get(frame, key).and_then(|it| values.text(it)).unwrap_or_default();
        let (filename, name) = (text(Key::Filename), text(Key::Name));
        Self {
            filename: String::from_utf8_lossy(
                &filename[filename.len().saturating_sub(MAX_NAME_BYTES)..],
            ),
            line: values.get(frame, Key::Line).and_then(|it| values.number(it)).unwrap_or(0),
            name: String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]),
        }
    }

    fn rank(&self) -> Rank {
        let file = &self.filename;
        let is_python =
            file.ends_with(".py") || file.starts_with('<') || file.contains("ipykernel_");
        if !is_python {
            return match self.autograd_node() {
                Some(_) => Rank::AutogradNode,
                None if self.line != 0 => Rank::Native,
                None => Rank::NoLine,
            };
        }
        let has_any = |parts: &[&str]| parts.iter().any(|part| file.contains(part));
        if self.name == "capture_begin" && file.ends_with("graphs.py") {
            Rank::CaptureBegin
        } else if has_any(&["-packages/torch/", "-packages\\torch\\"]) {
            Rank::Framework
        } else if has_any(&["site-packages", "dist-packages"]) {
            Rank::Library
        } else if has_any(&["/lib/python3.", "<frozen "]) {
            Rank::Framework
        } else {
            Rank::User
        }
    }

    /// The backward pass has threads of its own, with no Python frames. Only its nodes tell what it does.
    fn autograd_node(&self) -> Option<&str> {
        let (_, path) = self.name.split_once("torch::autograd::")?;
        match path.strip_prefix("generated::") {
            Some(path) => path.split_once("::apply(").map(|(node, _)| node),
            None => path.starts_with("AccumulateGrad::").then_some("AccumulateGrad"),
        }
    }

    fn site(&self) -> Option<String> {
        match self.autograd_node() {
            Some(node) => Some(format!("{node} in the backward pass")),
            // Python gives -1 for an instruction with no line, and PyTorch stores that unsigned.
            None if self.line.cast_signed() < 0 => label(&self.name, &self.filename),
            None => label(&self.name, &format!("{}:{}", self.filename, self.line)),
        }
    }
}

/// A name in [`Sites`].
#[derive(Clone, Copy)]
pub(super) struct SiteId(NonZeroU32);

#[derive(Default)]
pub(super) struct Sites(Vec<Box<str>>);

impl Sites {
    pub(super) fn name(&self, id: SiteId) -> &str {
        &self.0[id.0.get() as usize - 1]
    }

    fn add(&mut self, name: String) -> Option<SiteId> {
        self.0.push(name.into());
        u32::try_from(self.0.len()).ok().and_then(NonZeroU32::new).map(SiteId)
    }
}

/// What is kept of a stack.
#[derive(Clone, Copy, Default)]
pub(super) struct Stack {
    pub(super) site: Option<SiteId>,
    pub(super) begins_capture: bool,
}

/// Stacks are most of a snapshot and share their frames, so each frame is examined once.
pub(super) struct StackReader<'a> {
    values: &'a Values,
    ranks: Vec<Option<Rank>>,
    known: FxHashMap<[Option<Value>; 3], Option<SiteId>>,
    pub(super) sites: Sites,
    /// The length of the names that have been added since this was last taken.
    pub(super) new_text: usize,
}

impl<'a> StackReader<'a> {
    pub(super) fn new(values: &'a Values) -> Self {
        let ranks = vec![None; values.count()];
        Self { values, ranks, known: FxHashMap::default(), sites: Sites::default(), new_text: 0 }
    }

    /// The site is the innermost of the frames that rank highest.
    pub(super) fn read(&mut self, frames: &[Id]) -> Stack {
        let (mut best, mut best_rank, mut begins_capture) = (None, Rank::NoLine, false);
        for &frame in frames {
            let rank = *self.ranks[frame.index()]
                .get_or_insert_with(|| Frame::read(self.values, frame).rank());
            begins_capture |= rank == Rank::CaptureBegin;
            if rank > best_rank {
                (best, best_rank) = (Some(frame), rank);
            }
            if rank == Rank::User {
                break;
            }
        }
        Stack { site: best.and_then(|frame| self.site(frame)), begins_capture }
    }

    fn site(&mut self, frame: Id) -> Option<SiteId> {
        let fields = [Key::Filename, Key::Line, Key::Name].map(|key| self.values.get(frame, key));
        let add = || {
            let name = Frame::read(self.values, frame).site()?;
            self.new_text += name.len();
            self.sites.add(name)
        };
        *self.known.entry(fields).or_insert_with(add)
    }
}
