//! Names for memory, and what a sleep discards.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::sync::{Mutex, OnceLock};

use cuda_core::{Error, ErrorKind, Result};
use ferrule_control::{Discard, is_tag_name};
use rangemap::RangeSet;

use crate::{attach, lock};

/// One more than the index of its name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Tag(usize);

/// For stream-ordered memory that the program has not tagged. A bare `discard` covers it.
const UNNAMED: Tag = Tag(0);

/// Which of a thread's allocations get its tag.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    All,
    /// Not those that libraries such as cuBLAS make for themselves.
    StreamOrdered,
}

/// Tells `ferrule_torch` which tags are to be discarded, with commas, or null for all. It answers
/// through [`plan_range`], and returns 0.
pub(crate) type Planner = unsafe extern "C" fn(*const c_char) -> c_int;

static NAMES: Mutex<Vec<String>> = Mutex::new(Vec::new());
pub(crate) static PLANNER: OnceLock<Planner> = OnceLock::new();

thread_local! {
    static CURRENT: Cell<Option<(Tag, Reach)>> = const { Cell::new(None) };
    static PLANNED: Cell<Vec<(u64, u64, bool)>> = const { Cell::new(Vec::new()) };
}

pub(crate) fn current() -> Option<Tag> {
    CURRENT.get().filter(|&(_, reach)| reach == Reach::All).map(|(tag, _)| tag)
}

pub(crate) fn current_for_ordered() -> Tag {
    CURRENT.get().map_or(UNNAMED, |(tag, _)| tag)
}

/// Tags what this thread allocates from now on. Returns the name that it had.
pub(crate) fn set(name: Option<&str>, reach: Reach) -> Result<Option<String>> {
    let mut names = lock(&NAMES);
    if let Some(name) = name.filter(|name| !names.iter().any(|known| known == name)) {
        if !is_tag_name(name) {
            return Err(bad_name(name));
        }
        names.push(name.to_owned());
    }
    let tag = name.and_then(|name| find(&names, name));
    let outer = CURRENT.replace(tag.map(|tag| (tag, reach)));
    Ok(outer.map(|(Tag(number), _)| names[number - 1].clone()))
}

pub(crate) fn bad_name(name: &str) -> Error {
    let rule = "up to 64 letters, digits, dots, dashes and underscores";
    Error::new(ErrorKind::InvalidArgument, format!("{name:?} is no tag: one has {rule}"))
}

fn find(names: &[String], name: &str) -> Option<Tag> {
    names.iter().position(|known| known == name).map(|index| Tag(index + 1))
}

/// What one sleep does not save.
#[derive(Default)]
pub(crate) struct Discards {
    is_all: bool,
    tags: Vec<Tag>,
    /// Addresses, whatever their tags.
    pub(crate) ranges: RangeSet<u64>,
    /// Addresses that are saved all the same.
    pub(crate) kept: RangeSet<u64>,
}

impl Discards {
    /// It may run Python, so the gate must be open.
    pub(crate) fn plan(discard: &Discard) -> Result<Self> {
        let mut discards = Self::default();
        let names = match discard {
            Discard::Nothing => return Ok(discards),
            Discard::All => {
                discards.is_all = true;
                None
            }
            Discard::Tags(names) => {
                discards.tags = names.iter().map(|name| known(name)).collect::<Result<_>>()?;
                CString::new(names.join(",")).ok()
            }
        };
        let Some(planner) = PLANNER.get() else {
            if attach::is_loaded(c"libc10_cuda.so") {
                let message = "a discard would lose the buffers of PyTorch's modules; \
                               call ferrule_torch.install() in the program, which saves them";
                return Err(Error::new(ErrorKind::NotSupported, message));
            }
            return Ok(discards);
        };
        // SAFETY: it takes a C string or null.
        let failed =
            unsafe { planner(names.as_deref().map_or(std::ptr::null(), |it| it.as_ptr())) };
        for (start, end, is_kept) in PLANNED.take() {
            if is_kept { &mut discards.kept } else { &mut discards.ranges }.insert(start..end);
        }
        if failed != 0 {
            return Err(Error::new(
                ErrorKind::Other,
                "ferrule_torch could not list the buffers to save",
            ));
        }
        Ok(discards)
    }

    pub(crate) fn covers(&self, tag: Tag) -> bool {
        self.is_all || self.tags.contains(&tag)
    }
}

/// Refuses a tag that the program has never used.
pub(crate) fn check(discard: &Discard) -> Result<()> {
    let Discard::Tags(names) = discard else { return Ok(()) };
    names.iter().try_for_each(|name| known(name).map(drop))
}

fn known(name: &str) -> Result<Tag> {
    let names = lock(&NAMES);
    find(&names, name).ok_or_else(|| {
        Error::new(
            ErrorKind::InvalidArgument,
            format!("there is no tag {name:?}; the program has {names:?}"),
        )
    })
}

/// Has the sleep that is being planned on this thread discard a range, or keep it in any case.
pub(crate) fn plan_range(address: u64, bytes: usize, is_kept: bool) {
    let mut planned = PLANNED.take();
    let end = address.saturating_add(bytes as u64);
    planned.extend((address < end).then_some((address, end, is_kept)));
    PLANNED.set(planned);
}
