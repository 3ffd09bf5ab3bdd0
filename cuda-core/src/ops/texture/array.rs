//! An array, its levels, and its sleep.
#![allow(unsafe_code)]

use std::fmt;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use cuda_driver::Sampler;

use super::{ArrayView, ArrayViewMut, Objects, Texel, Texture};
use crate::alloc::Budget;
use crate::backing::Staging;
use crate::base::{Error, ErrorKind, Result};
use crate::context::Entered;
use crate::memory::{
    Allocation, Buffer, MemoryResource, Readiness, Release, Resource, note_discard,
};
use crate::runtime::Stream;
use crate::sleep::{
    ARRAY, ARRAY_ASLEEP, ArrayMemory, Backup, Handles, HostBackup, Keep, Level, Sleep,
    SleepContents, SleepState, SleepingMemory,
};

/// An image of one to three dimensions, perhaps with layers and mipmaps, in the layout that the
/// texture units read best. Kernels reach it through a [`Texture`] or a [`Surface`](crate::Surface).
///
/// It is ordered as one buffer is, and is held by graphs. Dropping it waits for the device.
///
/// ```
/// use cuda_core::{Array, Sampler};
/// # let stream = cuda_test_utils::stream();
/// let mut image = Array::<[u8; 4]>::builder(&stream, &[2, 3]).build()?;
/// stream.upload_array(&[[255, 0, 0, 255]; 6], &mut image)?;
/// let argument = image.texture(Sampler::linear().integers_as_floats())?;
/// assert_eq!(stream.download_array(&image)?, [[255, 0, 0, 255]; 6]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
pub struct Array<T> {
    /// It comes before `texels`, so that their owner has the last share.
    parts: Arc<Parts>,
    handles: Handles,
    sleep: SleepState,
    /// Every level in turn. It has no address, and only orders the uses.
    texels: Buffer<T>,
}

static_assertions::assert_impl_all!(Array<f32>: Send, Sync);

struct Parts {
    objects: Objects,
    memory: ArrayMemory,
}

/// Gives one array its memory. As a resource, it lets a budget treat that like a buffer's.
struct Maker(Arc<Parts>);

impl MemoryResource for Maker {
    fn allocate(&self, stream: &Stream, _: NonZeroUsize) -> Result<Allocation> {
        let memory = &self.0.memory;
        memory.remap(&stream.gpu().enter()?, stream.device().staging())?;
        let bytes = memory.packed_bytes();
        // SAFETY: this module keeps the views to itself, and the array's maker gives the stream.
        let texels = unsafe {
            Buffer::<u8>::standing_for(
                stream,
                bytes,
                Readiness::Idle,
                Release::InDrop,
                self.0.clone(),
            )?
        };
        Ok(texels.into_allocation())
    }
}

impl<T: Texel> Array<T> {
    /// `stream` is not capturing.
    pub(super) fn new(
        stream: &Stream,
        memory: ArrayMemory,
        budget: Option<&Budget<()>>,
    ) -> Result<Self> {
        let size = NonZeroUsize::new(memory.bytes).expect("an array is not empty");
        let parts = Arc::new(Parts { objects: Objects::default(), memory });
        let maker = Maker(parts.clone());
        let allocation = match budget {
            Some(budget) => budget.over(maker).allocate(stream, size)?,
            None => maker.allocate(stream, size)?,
        };
        let bytes = allocation.size();
        let texels = Buffer::from_allocation(allocation, bytes / size_of::<T>())?;
        let handles = parts.memory.handles();
        let array = Self { parts, handles, sleep: SleepState::new(stream.gpu()), texels };
        array.resource().set_own_gate(array.sleep.gate().clone());
        array.resource().set_element_bytes(bytes);
        Ok(array)
    }

    /// The number of mipmap levels.
    pub fn level_count(&self) -> usize {
        self.handles.levels.len()
    }

    /// The device memory that it takes when awake, which is what a budget is charged. Unless it is
    /// remappable, the driver does not say, and this is an estimate.
    pub fn memory_size(&self) -> usize {
        self.parts.memory.bytes
    }

    /// One level, to read. Level 0 is the largest.
    pub fn level(&self, index: usize) -> Result<ArrayView<'_, T>> {
        let (level, range) = self.find(index)?;
        Ok(ArrayView { texels: self.texels.slice(range)?, level, objects: &self.parts.objects })
    }

    /// One level, to write.
    pub fn level_mut(&mut self, index: usize) -> Result<ArrayViewMut<'_, T>> {
        self.find(index)?;
        Ok(self.levels_mut().swap_remove(index))
    }

    /// Every level, so that one launch can read one and write the next.
    pub fn levels_mut(&mut self) -> Vec<ArrayViewMut<'_, T>> {
        let mut views = Vec::new();
        let mut rest = self.texels.view_mut();
        for &level in &self.handles.levels {
            let parts = rest.split_at(level.bytes() / size_of::<T>());
            let (texels, later) = parts.expect("the buffer is as long as the levels");
            rest = later;
            // SAFETY: the texels are that level's, and their owner has a share in the parts.
            views.push(unsafe { ArrayViewMut::new(texels, level, &self.parts.objects) });
        }
        views
    }

    /// The argument for a kernel that samples all the levels. Only the first call with each sampler
    /// reaches the driver.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if the sampler cannot be honoured: mipmaps and wrapping need
    /// normalised coordinates, and only what is read as floats can be blended.
    pub fn texture(&self, sampler: Sampler) -> Result<Texture<'_>> {
        let source = self.handles.source.ok_or(ARRAY_ASLEEP)?;
        // SAFETY: the texels stand for every level, and their owner has a share in the parts.
        unsafe { self.parts.objects.texture(self.texels.view(), source, sampler) }
    }

    /// Frees it, and returns the error that dropping sends to the hook.
    pub fn close(self) -> Result<()> {
        let Self { parts, sleep, texels, .. } = self;
        drop((parts, sleep));
        texels.close()
    }

    /// A level, and its place among the texels.
    fn find(&self, index: usize) -> Result<(Level, Range<usize>)> {
        let levels = &self.handles.levels;
        let missing =
            || Error::invalid(format!("an array of {} levels has no level {index}", levels.len()));
        let level = *levels.get(index).ok_or_else(missing)?;
        let start: usize = levels[..index].iter().map(Level::bytes).sum();
        Ok((level, start / size_of::<T>()..(start + level.bytes()) / size_of::<T>()))
    }

    fn sleep_keeping(&mut self, keep: Keep<'_>) -> Result<()> {
        if !self.parts.memory.is_remappable && self.resource().use_by_graphs()?.is_some() {
            let problem = "a graph holds the array, which would wake with other textures; drop the \
                           graph first, or build the array `remappable`";
            return Err(Error::of(ErrorKind::InUse, problem));
        }
        self.changing_handles(|array| array.sleep.sleep(array, keep))
    }

    /// A change that fails may have made new handles too, and a panic must leave none that is stale.
    fn changing_handles(&mut self, change: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        self.resource().origin().driver().check_process()?;
        self.handles.source = None;
        for level in &mut self.handles.levels {
            level.raw = None;
        }
        let outcome = change(self);
        self.handles = self.parts.memory.handles();
        outcome
    }

    fn resource(&self) -> &Resource {
        self.texels.allocation().resource()
    }

    fn staging(&self) -> &Staging {
        self.resource().origin().device().staging()
    }
}

impl<'a, T: Texel> From<&'a Array<T>> for ArrayView<'a, T> {
    fn from(array: &'a Array<T>) -> Self {
        array.level(0).expect("an array has a level")
    }
}

impl<'a, T: Texel> From<&'a mut Array<T>> for ArrayViewMut<'a, T> {
    fn from(array: &'a mut Array<T>) -> Self {
        array.levels_mut().swap_remove(0)
    }
}

/// While a graph holds the array, a sleep fails with [`ErrorKind::InUse`] unless it was built
/// [`remappable`](crate::ArrayBuilder::remappable).
impl<T: Texel> Sleep for Array<T> {
    fn sleep(&mut self, contents: SleepContents) -> Result<()> {
        self.sleep_keeping(contents.into())
    }

    fn sleep_to(&mut self, backup: &HostBackup) -> Result<()> {
        self.sleep_keeping(Keep::In(backup.store()))
    }

    fn wake(&mut self) -> Result<()> {
        self.changing_handles(|array| array.sleep.wake(array))
    }

    fn is_asleep(&self) -> bool {
        self.sleep.is_asleep()
    }
}

/// The texels have no addresses for a [`Backup`] to go by, so the memory keeps its own copy.
impl<T: Texel> SleepingMemory for Array<T> {
    fn name(&self) -> &'static str {
        ARRAY
    }

    fn set_asleep(&self, is_asleep: bool) {
        self.resource().set_blocked(is_asleep.then_some(ARRAY_ASLEEP));
    }

    fn wait_until_unused(&self, entered: &Entered) -> Result<()> {
        if !self.parts.memory.is_remappable {
            // The driver waits for the whole device to destroy it.
            self.staging().gpu().await_flag_holds(entered, "an array's sleep")?;
        }
        self.resource().wait_until_unused(entered)
    }

    fn save(&self, entered: &Entered, keep: Keep<'_>) -> Result<Backup> {
        self.parts.memory.save(entered, self.staging(), keep).map(|()| Backup::default())
    }

    fn unmap(&self, entered: &Entered, keep: Keep<'_>) -> Result<()> {
        // First, since an unmap that fails may have lost the texels.
        if keep.discards() {
            note_discard(self.staging().gpu(), self.sleep.gate());
        }
        if !self.parts.memory.is_remappable {
            drop(self.parts.objects.take());
        }
        self.parts.memory.unmap(entered, self.staging())
    }

    fn remap(&self, entered: &Entered, _: &Backup) -> Result<()> {
        self.parts.memory.remap(entered, self.staging())
    }
}

impl<T: Texel> fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shape = ArrayView::from(self).shape();
        let texel = std::any::type_name::<T>();
        write!(f, "Array({shape:?} of {texel}, in {} levels)", self.level_count())
    }
}
