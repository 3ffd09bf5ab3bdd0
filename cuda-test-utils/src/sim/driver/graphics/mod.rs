//! Arrays, textures and surfaces, and what another graphics API shares.

pub(crate) mod array;
pub(crate) mod external;
pub(crate) mod opengl;
pub(crate) mod texture;

use std::collections::BTreeMap;

use super::prelude::*;
use crate::sim::model::order::Stamp;
use crate::sim::model::state::State;
use crate::sim::{Leak, LeakKind};

/// Objects are keyed by raw handle, and those of the other API by inode or OpenGL name.
#[derive(Default)]
pub(crate) struct Graphics {
    arrays: BTreeMap<usize, array::Array>,
    pub(crate) levels: BTreeMap<usize, array::Level>,
    pub(crate) textures: BTreeMap<usize, texture::Texture>,
    /// The last use, from each lane, of each texture, surface and imported semaphore.
    uses: BTreeMap<usize, BTreeMap<LaneId, Stamp>>,

    pub(crate) other_memory: BTreeMap<u64, external::OtherMemory>,
    pub(crate) other_semaphores: BTreeMap<u64, external::OtherSemaphore>,
    imported_memory: BTreeMap<usize, external::ImportedMemory>,
    imported_semaphores: BTreeMap<usize, u64>,

    pub(crate) gl_thread: Option<u64>,
    pub(crate) gl_objects: BTreeMap<u32, opengl::GlObject>,
    registered: BTreeMap<usize, opengl::Registration>,
}

impl Graphics {
    pub(super) fn has_deferred_arrays(&self) -> bool {
        self.arrays.values().any(|array| array.is_deferred)
    }

    pub(crate) fn inventory(&self) -> impl Iterator<Item = Leak> {
        let imports = self.imported_memory.keys().chain(self.imported_semaphores.keys());
        let imports = imports.chain(self.registered.keys()).map(|it| (LeakKind::Interop, it));
        let arrays = self.arrays.keys().map(|it| (LeakKind::Array, it));
        let textures = self.textures.keys().map(|it| (LeakKind::Texture, it));
        arrays.chain(textures).chain(imports).map(|(kind, &it)| Leak::new(kind, it as u64, 0))
    }
}

impl State {
    /// Notes that running work uses an object. It is a fault if that has been destroyed.
    pub(crate) fn use_object(&mut self, handle: usize, stamp: Stamp, user: &str) -> Res {
        let Some(uses) = self.graphics.uses.get_mut(&handle) else {
            let message = format!("{user} uses the object {handle:#x}, which does not exist");
            self.report(FindingKind::UseAfterFree, None, message);
            return Err(ILLEGAL_ADDRESS);
        };
        uses.insert(stamp.lane, stamp);
        Ok(())
    }
}

impl Call<'_> {
    fn new_object(&mut self) -> usize {
        let handle = self.new_handle();
        self.graphics.uses.insert(handle, BTreeMap::new());
        handle
    }

    /// The driver does not wait for the work that uses it.
    fn destroy_object(&mut self, what: &str, handle: usize) -> Res {
        self.run_all();
        let uses = self.graphics.uses.remove(&handle).ok_or_else(|| self.stale(what, handle))?;
        if let Some(late) = uses.values().find(|&&stamp| !self.schedule.is_seen(stamp)) {
            let message =
                format!("{} does not wait for its use on stream {}", self.name, late.lane);
            self.report(FindingKind::UseAfterFree, None, message);
        }
        Ok(())
    }

    /// Puts `block` at a window of the current device's addresses. It is on no books.
    fn show(&mut self, block: Arc<Block>, start: u64, len: u64, origin: Origin) -> Res {
        let context = self.current()?;
        let place = Place::Device(self.device_of(context)?);
        let id = self.new_handle() as u64;
        let grants = Grants::only(place);
        let context = None;
        self.add_region(Region {
            start,
            len,
            block,
            offset: 0,
            origin,
            place,
            context,
            grants,
            id,
        });
        Ok(())
    }
}
