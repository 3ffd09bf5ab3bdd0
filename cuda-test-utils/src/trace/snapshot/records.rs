//! A snapshot's histories and segments, by device.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;

use super::allowance::Allowance;
use super::frames::{SiteId, Sites, Stack, StackReader};
use super::pickle::Pickle;
use super::values::{Id, Key, Value, Values};
use crate::trace::{ReadError, ReadErrorKind};

/// List items for each opcode of the pickle, with shared lists counted at each use. PyTorch's have
/// about one.
const MAX_EXPANSION: usize = 64;
/// The memory that a record takes, here and in the trace. A frame is only looked at.
const RECORD_BYTES: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Alloc,
    FreeRequested,
    Free,
    /// The job's allocator took memory from the driver.
    Reserve,
    /// It gave memory back.
    Release,
    OutOfMemory,
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) action: Action,
    /// For [`Action::OutOfMemory`], see [`Entry::device_free`].
    pub(super) address: u64,
    pub(super) bytes: usize,
    pub(super) stream: u64,
    pub(super) site: Option<SiteId>,
    pub(super) begins_capture: bool,
}

impl Entry {
    const UNKNOWN: u64 = u64::MAX;

    /// Never empty, so that two blocks at one address overlap.
    pub(super) fn range(&self) -> Range<u64> {
        let start = self.address.min(u64::MAX - 1);
        start..start.saturating_add(self.bytes.max(1) as u64)
    }

    /// A failure has no address, so that field holds this, as in PyTorch's own record.
    pub(super) fn device_free(&self) -> Option<usize> {
        (self.address != Self::UNKNOWN).then_some(self.address as usize)
    }
}

pub(super) struct Segment {
    pub(super) range: Range<u64>,
    /// The ID of its private pool.
    pub(super) pool: Option<[u64; 2]>,
}

/// The history, and the state when the snapshot was taken.
#[derive(Default)]
pub(super) struct DeviceRecords {
    pub(super) history: Vec<Entry>,
    pub(super) segments: Vec<Segment>,
    /// An allocation for each block that is in use.
    pub(super) active: Vec<Entry>,
}

pub(super) struct Records {
    pub(super) devices: BTreeMap<usize, DeviceRecords>,
    pub(super) sites: Sites,
    /// The segments of Ferrule's recorder are pages that buffers touched, and not a cache.
    pub(super) is_recorders: bool,
}

fn not_a_snapshot(cause: impl Display) -> ReadError {
    let cause = format!("the pickle is not a PyTorch memory snapshot: {cause}");
    ReadError::new(ReadErrorKind::Snapshot, cause)
}

struct RecordReader<'a> {
    values: &'a Values,
    stacks: StackReader<'a>,
    items_left: usize,
    allowance: Allowance,
}

pub(super) fn read(pickle: Pickle) -> Result<Records, ReadError> {
    let Pickle { values, root, opcodes, allowance } = pickle;
    let items_left = opcodes.saturating_mul(MAX_EXPANSION);
    let mut reader =
        RecordReader { values: &values, stacks: StackReader::new(&values), items_left, allowance };
    let mut devices = BTreeMap::<usize, DeviceRecords>::new();

    // `_snapshot()` gives a dict, and `memory_snapshot()` only its list of segments.
    let segments = values.list(values.get(root, Key::Segments).unwrap_or(root));
    let segments = segments.ok_or_else(|| not_a_snapshot("it has no list of `segments`"))?;
    reader.allowance.spend(segments.len() * RECORD_BYTES)?;
    for &segment in segments {
        let device = reader.number(segment, Key::Device)?.unwrap_or(0);
        reader.segment(segment, devices.entry(device).or_default())?;
    }

    let mut has_metadata = false;
    for (device, &history) in reader.list(root, Key::DeviceTraces)?.iter().enumerate() {
        let entries = reader.items(history.into(), Key::DeviceTraces)?;
        reader.allowance.spend(entries.len() * RECORD_BYTES)?;
        if let Some(&first) = entries.first() {
            has_metadata |= values.get(first, Key::UserMetadata).is_some();
            devices.entry(device).or_default().history = reader.history(entries)?;
        }
    }
    // Each PyTorch that writes the one writes the other.
    let is_recorders = has_metadata && values.get(root, Key::AllocatorSettings).is_none();
    Ok(Records { devices, sites: reader.stacks.sites, is_recorders })
}

impl<'a> RecordReader<'a> {
    fn number<T: TryFrom<u64>>(&self, dict: Id, key: Key) -> Result<Option<T>, ReadError> {
        let Some(value) = self.values.get(dict, key) else { return Ok(None) };
        let number = self.values.number(value).and_then(|number| T::try_from(number).ok());
        let wrong = || not_a_snapshot(format_args!("`{}` is not a whole number", key.name()));
        number.map(Some).ok_or_else(wrong)
    }

    fn required<T: TryFrom<u64>>(&self, dict: Id, key: Key) -> Result<T, ReadError> {
        let absent = || not_a_snapshot(format_args!("a record has no `{}`", key.name()));
        self.number(dict, key)?.ok_or_else(absent)
    }

    fn text(&self, dict: Id, key: Key) -> Result<&'a [u8], ReadError> {
        let text = self.values.get(dict, key).and_then(|value| self.values.text(value));
        text.ok_or_else(|| not_a_snapshot(format_args!("a record has no `{}`", key.name())))
    }

    fn items(&mut self, list: Value, key: Key) -> Result<&'a [Id], ReadError> {
        let wrong = || not_a_snapshot(format_args!("`{}` is not a list", key.name()));
        let items = self.values.list(list).ok_or_else(wrong)?;
        self.items_left = self.items_left.checked_sub(items.len()).ok_or_else(|| {
            let cause = format!("the pickle's shared lists expand it over {MAX_EXPANSION} times");
            ReadError::new(ReadErrorKind::TooLarge, cause)
        })?;
        Ok(items)
    }

    /// Empty if it is absent or `None`.
    fn list(&mut self, dict: impl Into<Value>, key: Key) -> Result<&'a [Id], ReadError> {
        match self.values.get(dict, key) {
            None | Some(Value::OTHER) => Ok(&[]),
            Some(list) => self.items(list, key),
        }
    }

    fn stack(&mut self, dict: Id) -> Result<Stack, ReadError> {
        let frames = self.list(dict, Key::Frames)?;
        let stack = self.stacks.read(frames);
        // The trace has a copy of each name.
        self.allowance.spend(2 * std::mem::take(&mut self.stacks.new_text))?;
        Ok(stack)
    }

    fn history(&mut self, entries: &[Id]) -> Result<Vec<Entry>, ReadError> {
        let mut history = Vec::new();
        let mut has_completed_frees = false;
        for &entry in entries {
            let action = match self.text(entry, Key::Action)? {
                b"alloc" => Action::Alloc,
                b"free_requested" if !has_completed_frees => Action::FreeRequested,
                b"free_completed" => Action::Free,
                b"segment_alloc" | b"segment_map" => Action::Reserve,
                b"segment_free" | b"segment_unmap" => Action::Release,
                b"oom" => Action::OutOfMemory,
                _ => continue,
            };
            has_completed_frees |= action == Action::Free;
            history.push(self.entry(entry, action)?);
        }
        // A history may have been told to leave out either kind of free.
        history.retain_mut(|entry| {
            let is_request = entry.action == Action::FreeRequested;
            if is_request {
                entry.action = Action::Free;
            }
            !(is_request && has_completed_frees)
        });
        Ok(history)
    }

    fn entry(&mut self, entry: Id, action: Action) -> Result<Entry, ReadError> {
        let address = match action {
            Action::OutOfMemory => self.number(entry, Key::DeviceFree)?.unwrap_or(Entry::UNKNOWN),
            _ => self.required(entry, Key::Addr)?,
        };
        // The frames of a free may be its own, which would blame the wrong line.
        let Stack { site, begins_capture } = match action {
            Action::Alloc | Action::OutOfMemory => self.stack(entry)?,
            _ => Stack::default(),
        };
        let bytes = self.required(entry, Key::Size)?;
        let stream = self.number(entry, Key::Stream)?.unwrap_or(0);
        Ok(Entry { action, address, bytes, stream, site, begins_capture })
    }

    fn segment(&mut self, segment: Id, device: &mut DeviceRecords) -> Result<(), ReadError> {
        let start: u64 = self.required(segment, Key::Address)?;
        let stream = self.number(segment, Key::Stream)?.unwrap_or(0);
        // The blocks tile the segment, in order.
        let mut address = start;
        let blocks = self.list(segment, Key::Blocks)?;
        self.allowance.spend(blocks.len() * RECORD_BYTES)?;
        for &block in blocks {
            let size: usize = self.required(block, Key::Size)?;
            if self.text(block, Key::State)?.starts_with(b"active") {
                // PyTorch 2.0 keeps these under `history`, newest first.
                let newest = self.list(block, Key::History)?.first().copied().unwrap_or(block);
                let requested = self.number(block, Key::RequestedSize)?;
                let bytes = requested.or(self.number(newest, Key::RealSize)?).unwrap_or(size);
                let Stack { site, begins_capture } = self.stack(newest)?;
                let action = Action::Alloc;
                device.active.push(Entry { action, address, bytes, stream, site, begins_capture });
            }
            address = address.saturating_add(size as u64);
        }
        let end = match self.number(segment, Key::TotalSize)? {
            Some(size) => start.saturating_add(size),
            None => address,
        };
        let pool = match *self.list(segment, Key::SegmentPoolId)? {
            [first, second] => [first, second].map(|it| self.values.number(it.into()).unwrap_or(0)),
            _ => [0, 0],
        };
        device.segments.push(Segment { range: start..end, pool: (pool != [0, 0]).then_some(pool) });
        Ok(())
    }
}
