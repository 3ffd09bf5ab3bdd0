//! The record of the program's memory.

mod call_site;
pub(crate) mod python;

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use call_site::CallSite;
use cuda_core::driver::MemoryInfo;
use cuda_core::record::{History, with_tag};
use cuda_core::{
    Allocation, Budget, Buffer, Deallocate, DevicePtr, Error, ErrorKind, MIB, MemoryKind,
    MemoryResource, Result, Stream,
};
use ferrule_control::Marker;

use crate::failure::tell;
use crate::gate::{self, Class};
use crate::gpu::Gpu;
use crate::hook::Hook;
use crate::lock;
use crate::memory::Heap;
use crate::settings::Settings;

/// How many of the largest holders a refusal lists.
const LISTED_HOLDERS: usize = 5;

static WANTED: OnceLock<Wanted> = OnceLock::new();
/// By ordinal, the last copy of each device's record, for when its context is gone.
static COPIES: Mutex<BTreeMap<usize, History>> = Mutex::new(BTreeMap::new());

struct Wanted {
    path: PathBuf,
    is_unique: bool,
    steps: usize,
    own_path: OnceLock<PathBuf>,
}

/// Keeps a record from now on, if the settings ask for one.
pub(crate) fn start(settings: &Settings) {
    if let Some(path) = settings.record.clone() {
        let (is_unique, steps) = (settings.is_record_unique, settings.record_steps);
        WANTED.get_or_init(|| Wanted { path, is_unique, steps, own_path: OnceLock::new() });
    }
}

#[inline]
pub(crate) fn is_kept() -> bool {
    WANTED.get().is_some()
}

/// How many steps to keep. It is for a recorder that is starting.
pub(crate) fn steps() -> Option<usize> {
    let wanted = WANTED.get()?;
    wanted.own_path(Hook::started()?);
    Some(wanted.steps)
}

impl Wanted {
    /// Of a job's processes, the first to allocate has the name as it was given.
    fn own_path(&self, hook: &Hook) -> &Path {
        self.own_path.get_or_init(|| {
            let job =
                hook.settings.jobs.last().zip(hook.folder.as_ref()).filter(|_| !self.is_unique);
            match job.map(|(job, folder)| job.set(folder, Marker::Recording)) {
                None | Some(Ok(true)) => self.path.clone(),
                Some(_) => numbered(&self.path, format_args!("pid{}", std::process::id())),
            }
        })
    }
}

/// Memory that no arena has given. It is in the record until this is dropped.
pub(crate) struct Note(&'static Heap, Option<Buffer<u8>>);

/// Hands the recorder an address that is someone else's to free.
struct Elsewhere(DevicePtr);

impl MemoryResource for Elsewhere {
    fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        let (kind, owner) = (MemoryKind::Device, Arc::new(Self(self.0)));
        // SAFETY: a note's buffer is never used.
        Ok(unsafe { Allocation::from_raw(stream, self.0, bytes.get(), kind, owner) })
    }
}

impl Deallocate for Elsewhere {
    unsafe fn deallocate(&self, _: &Stream, _: DevicePtr, _: usize) -> Result<()> {
        Ok(())
    }
}

/// The recorder needs the primary context, even if the program does not.
fn recording_heap(gpu: &'static Gpu) -> Option<&'static Heap> {
    if !is_kept() {
        return None;
    }
    if gpu.existing_heap().is_none() && !gpu.is_primary_active().ok()? {
        std::mem::forget(gpu.device.primary_context().ok()?);
    }
    gpu.heap().ok().filter(|heap| heap.recorder().is_some())
}

impl Note {
    /// `None` unless a record is being kept.
    pub(crate) fn new(
        gpu: &'static Gpu,
        address: u64,
        bytes: usize,
        site: &dyn Display,
    ) -> Option<Self> {
        let (heap, source) = (recording_heap(gpu)?, Elsewhere(DevicePtr::from_raw(address)));
        Some(Self(heap, with_tag(site, || source.alloc(heap.unordered_stream(), bytes)).ok()))
    }
}

impl Drop for Note {
    fn drop(&mut self) {
        if self.0.has_ended() {
            std::mem::forget(self.1.take());
        }
    }
}

/// Refuses every request, with what the device itself has free. That tells a cap from a full device.
struct Refusing(Option<MemoryInfo>);

impl MemoryResource for Refusing {
    fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        Budget::new(Elsewhere(DevicePtr::NULL), 0).allocate(stream, bytes).map_err(|error| {
            let Some(mut report) = error.out_of_memory().cloned() else { return error };
            report.device = self.0;
            report.into()
        })
    }
}

/// Puts a refused request in the record, and gives a line for each of the largest holders.
pub(crate) fn note_refusal(
    hook: &Hook,
    gpu: &'static Gpu,
    bytes: usize,
    site: &dyn Display,
) -> String {
    let mut lines = String::new();
    let Some(heap) = recording_heap(gpu) else { return lines };
    let memory = hook.contexts_on(gpu).ok().and_then(|all| all.first()?.memory_info().ok());
    let (nothing, bytes) = (Refusing(memory), bytes.min(isize::MAX as usize));
    let refusal = with_tag(site, || nothing.alloc::<u8>(heap.unordered_stream(), bytes)).err();
    let holders = refusal.as_ref().and_then(Error::out_of_memory).map(|report| &report.holders[..]);
    for holder in holders.unwrap_or_default().iter().take(LISTED_HOLDERS) {
        let site = holder.site.tag.as_deref().unwrap_or_default();
        _ = write!(lines, "\n  {} MiB: {site}", holder.bytes.div_ceil(MIB));
    }
    lines
}

/// The device's record so far.
pub(crate) fn history(gpu: &Gpu) -> Result<Option<History>> {
    gpu.existing_heap().and_then(Heap::recorder).map(|recorder| recorder.history()).transpose()
}

/// Keeps the record of a context that is ending, or is being released.
pub(crate) fn keep(gpu: &Gpu, history: History) {
    lock(&COPIES).insert(gpu.ordinal(), history);
}

pub(crate) fn write_if_kept(hook: &Hook) -> Result<()> {
    if is_kept() { write(hook) } else { Ok(()) }
}

/// Writes a file for each device that the program has allocated on.
pub(crate) fn write(hook: &Hook) -> Result<()> {
    let unset = || Error::new(ErrorKind::InvalidArgument, "FERRULE_RECORD was not set");
    let wanted = WANTED.get().ok_or_else(unset)?;
    // The recorder may ask the driver, which does not answer without the context.
    let pass = gate::try_enter(Class::Query);
    let mut histories = lock(&COPIES);
    for gpu in hook.gpus.iter().filter(|_| pass.is_some()) {
        histories.extend(history(gpu)?.map(|history| (gpu.ordinal(), history)));
    }
    drop(pass);
    for (ordinal, history) in histories.iter() {
        let path = wanted.own_path(hook);
        let path = if histories.len() > 1 { numbered(path, ordinal) } else { path.to_owned() };
        save(history, &path).map_err(|error| {
            Error::new(ErrorKind::Io, format!("cannot write {}: {error}", path.display()))
        })?;
        if let lost @ 1.. = history.lost_entries() {
            let path = path.display();
            tell(format_args!("{path} lacks the first {lost} steps; see FERRULE_RECORD_STEPS"));
        }
    }
    Ok(())
}

/// `run.1.pickle` for `run.pickle`.
fn numbered(path: &Path, number: impl Display) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!(".{number}"));
    if let Some(extension) = path.extension() {
        name.push(".");
        name.push(extension);
    }
    path.with_file_name(name)
}

fn save(history: &History, path: &Path) -> io::Result<()> {
    let file = File::create(path)?;
    match path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("csv")) {
        true => history.write_csv(file),
        false => history.write_pytorch_snapshot(file),
    }
}
