//! Giving up the physical memory, and getting it back at the same address.

use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::Access;

use super::VirtualBuffer;
use super::commit::BROKEN;
use super::space::{Backing, HOLDER, Run, map};
use crate::backing::Staging;
use crate::base::{ErrorKind, Result};
use crate::context::{Entered, Pass, Phase};
use crate::memory::{Blocked, note_discard};
use crate::sleep::{Backup, HostBackup, Keep, SleepContents, SleepingMemory};

const ASLEEP: Blocked = Blocked(ErrorKind::Asleep, "the virtual buffer is asleep; wake it first");
pub(super) const POOL_ASLEEP: Blocked =
    Blocked(ErrorKind::Asleep, "the page pool is asleep; wake it first");

/// Saves the committed elements of buffers that no work uses, and that nothing changes meanwhile.
pub(super) fn save(
    entered: &Entered,
    staging: &Staging,
    keep: Keep<'_>,
    buffers: &[Arc<Backing>],
) -> Result<Backup> {
    let mut spans = Vec::new();
    let mut runs = Vec::new();
    for buffer in buffers {
        let mut space = buffer.space();
        let size = buffer.supply.spec().size as u64;
        let start = space.addresses.start().as_raw();
        let end = start + space.bytes as u64;
        let starts = (start..).step_by(size as usize);
        let committed = starts.zip(&space.run.chunks).filter(|(_, chunk)| chunk.is_some());
        spans.extend(committed.map(|(start, _)| start..end.min(start + size)));
        // Taken out, so that no lock is held while the copies are waited for.
        runs.push((buffer, std::mem::take(&mut space.run.mapped)));
    }
    spans.sort_unstable_by_key(|span| span.start);
    runs.sort_unstable_by_key(|(_, run)| run.start());
    let saved = Backup::save(
        entered,
        staging,
        keep,
        &spans,
        runs.iter().flat_map(|(_, run)| run.mappings()),
    );
    for (buffer, run) in runs {
        buffer.space().run.mapped = run;
    }
    saved
}

/// Maps and restores those of `buffers` that are asleep: all of them, or none.
pub(super) fn restore(
    entered: &Entered,
    staging: &Staging,
    backup: &Backup,
    buffers: &[Arc<Backing>],
) -> Result<()> {
    let mut woken = Vec::new();
    for buffer in buffers {
        let space = buffer.space();
        let (Some(committed), addresses) = (space.to_commit.clone(), space.addresses.clone())
        else {
            continue;
        };
        drop(space);
        let count = committed.iter().filter(|&&is_committed| is_committed).count();
        let needed = count + usize::from(count < committed.len());
        let mut new = buffer.supply.take(entered, needed, 0)?.into_iter();
        let chunks = Vec::from_iter(committed.iter().map(|it| it.then(|| new.next()).flatten()));
        let mut run = Run::of(chunks, new.next());
        let own = staging.gpu().location();
        let for_restoring =
            |&(to, access)| (to, if to == own { Access::ReadWrite } else { access });
        let writable = Vec::from_iter(buffer.grants.iter().map(for_restoring));
        run.mapped = map(&addresses, 0, run.memories(), &writable)?;
        buffer.zero_chunks(entered, &run.mapped, &run.recycled())?;
        woken.push((buffer, run, writable != buffer.grants));
    }
    woken.sort_unstable_by_key(|(_, run, _)| run.mapped.start());
    let mapped = woken.iter_mut().map(|(_, run, _)| std::mem::take(&mut run.mapped)).collect();
    let (mapped, mut woken) = backup.restore(entered, staging, mapped, woken)?;
    for ((_, run, _), mapped) in woken.iter_mut().zip(mapped) {
        run.mapped = mapped;
    }
    for (buffer, run, _) in woken.iter().filter(|(.., has_other_grants)| *has_other_grants) {
        run.mapped.set_access(&buffer.grants)?;
    }
    for (buffer, run, _) in woken {
        let mut space = buffer.space();
        space.run = run;
        space.to_commit = None;
        buffer.note_run(&mut space.run);
    }
    Ok(())
}

impl Backing {
    /// Gives the device all of its memory, which no work uses. On failure nothing has changed.
    pub(super) fn unmap(&self, keep: Keep<'_>) -> Result<()> {
        let mut space = self.space();
        space.run.mapped.truncate(0)?;
        let mut run = std::mem::take(&mut space.run);
        space.to_commit = Some(run.chunks.iter().map(Option::is_some).collect());
        self.note_run(&mut space.run);
        drop(space);
        let placeholder = run.placeholder.as_mut().map(|placeholder| &mut placeholder.0);
        for chunk in run.chunks.iter_mut().flatten().chain(placeholder) {
            chunk.leaves_pool = true;
        }
        if keep.discards() {
            note_discard(self.gpu(), &self.gate);
        }
        Ok(())
    }
}

impl<T: Pod> VirtualBuffer<T> {
    /// Whether the buffer has given up its memory, by itself or with its page pool.
    pub fn is_asleep(&self) -> bool {
        self.sleep.is_asleep() || self.supply().pool().is_some_and(|pages| pages.sleep.is_asleep())
    }

    /// Waits for the work that uses the buffer, then returns its chunks to the device, even those
    /// of a page pool. It keeps its address and length. If it is asleep already, nothing changes.
    ///
    /// Until [`VirtualBuffer::wake`], every use fails with [`ErrorKind::Asleep`], and so does the
    /// replay of a graph that holds it.
    ///
    /// ```
    /// use cuda_core::{SleepContents, VirtualBuffer};
    /// # let stream = cuda_test_utils::stream();
    /// let mut weights = VirtualBuffer::<f32>::builder(&stream).build()?;
    /// weights.grow(3)?;
    /// stream.upload_into(&[1.0, 2.0, 3.0], &mut weights)?;
    ///
    /// weights.sleep(SleepContents::Save)?;
    /// assert_eq!(weights.mapped_bytes(), 0);
    /// weights.wake()?;
    /// assert_eq!(stream.download(&weights)?, [1.0, 2.0, 3.0]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// After any error the buffer is awake and unchanged.
    pub fn sleep(&mut self, contents: SleepContents) -> Result<()> {
        self.sleep_keeping(contents.into())
    }

    /// Like [`VirtualBuffer::sleep`], and saves the contents in `backup`, at the speed of PCIe.
    pub fn sleep_to(&mut self, backup: &HostBackup) -> Result<()> {
        self.sleep_keeping(Keep::In(backup.store()))
    }

    fn sleep_keeping(&mut self, keep: Keep<'_>) -> Result<()> {
        let _change = match self.begin_change() {
            Err(error) if error.kind() == ErrorKind::Asleep => return Ok(()),
            change => change?,
        };
        self.sleep.sleep(self, keep)?;
        self.exported = false;
        Ok(())
    }

    /// Maps memory at the buffer's address again, and restores what was saved. It waits
    /// for that, on a stream of its own. If it is awake, nothing changes.
    ///
    /// # Errors
    /// After any error, such as [`ErrorKind::OutOfMemory`], the buffer is still asleep and still
    /// has what it saved. [`ErrorKind::Asleep`] while its page pool sleeps.
    pub fn wake(&mut self) -> Result<()> {
        let _pass = self.enter_pool()?;
        self.sleep.wake(self)
    }

    /// Fails unless the mappings may be changed. The page pool stays awake while the pass exists.
    pub(super) fn begin_change(&self) -> Result<(Entered, Option<Pass>)> {
        let entered = self.backing.gpu().enter()?;
        let pass = self.enter_pool()?;
        match self.backing.gate.phase() {
            Phase::Awake => Ok((entered, pass)),
            Phase::Changing | Phase::Asleep => Err(ASLEEP.into()),
            Phase::Broken => Err(BROKEN.into()),
        }
    }

    fn enter_pool(&self) -> Result<Option<Pass>> {
        let origin = self.allocation().origin();
        origin.driver().check_process()?;
        let pass = self.supply().pool().map(|pages| pages.sleep.gate().enter(origin.timeline()));
        Ok(pass.map(|pass| pass.ok_or(POOL_ASLEEP)).transpose()?)
    }
}

impl<T: Pod> SleepingMemory for VirtualBuffer<T> {
    fn name(&self) -> &'static str {
        HOLDER
    }

    /// A replay on another thread needs no borrow of the buffer.
    fn set_asleep(&self, is_asleep: bool) {
        self.allocation().resource().set_blocked(is_asleep.then_some(ASLEEP));
    }

    fn wait_until_unused(&self, entered: &Entered) -> Result<()> {
        self.allocation().resource().wait_until_unused(entered)
    }

    fn save(&self, entered: &Entered, keep: Keep<'_>) -> Result<Backup> {
        save(entered, &self.backing.staging, keep, std::slice::from_ref(&self.backing))
    }

    fn unmap(&self, _: &Entered, keep: Keep<'_>) -> Result<()> {
        self.backing.unmap(keep)
    }

    fn remap(&self, entered: &Entered, backup: &Backup) -> Result<()> {
        restore(entered, &self.backing.staging, backup, std::slice::from_ref(&self.backing))
    }
}
