//! What a graphics API has on a machine: Vulkan's exports, and one OpenGL context.

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use cuda_driver::{Dedication, SemaphoreKind};
use cuda_sys::{CUDA_ARRAY3D_DESCRIPTOR, CUarray_format};

use super::call::{serve, thread_number};
use super::code::{INVALID_VALUE, SUCCESS};
use super::driver::graphics::array::Level;
use super::driver::graphics::external::{OtherMemory, OtherSemaphore};
use super::driver::graphics::opengl::GlObject;
use super::model::block::{Block, Piece};
use super::model::state::State;
use super::{Machine, lock};

/// A new block, its inode, and a descriptor that counts as a leak while it is open.
fn export(state: &mut State, len: u64) -> (Arc<Block>, u64, OwnedFd) {
    let block = Block::exportable(len).expect("a file for the simulated export");
    let file = block.file().and_then(|file| file.try_clone().ok()).expect("a free descriptor");
    let inode = file.metadata().expect("the file's inode").ino();
    state.exports.note(inode, &block);
    (block, inode, file.into())
}

impl Machine {
    /// Memory as Vulkan would export it. To play Vulkan's queue, import a copy of the descriptor too:
    /// races between the two imports are found.
    pub fn external_memory(&self, bytes: usize, dedication: Dedication) -> OwnedFd {
        let mut state = lock(&self.shared().state);
        let len = bytes as u64;
        let (block, inode, descriptor) = export(&mut state, len);
        let is_dedicated = dedication == Dedication::Dedicated;
        state.graphics.other_memory.insert(inode, OtherMemory { block, len, is_dedicated });
        descriptor
    }

    /// A semaphore at zero, as Vulkan would export it.
    pub fn external_semaphore(&self, kind: SemaphoreKind) -> OwnedFd {
        let mut state = lock(&self.shared().state);
        let (block, inode, descriptor) = export(&mut state, 1);
        let is_timeline = kind == SemaphoreKind::Timeline;
        let semaphore = OtherSemaphore { _file: block, is_timeline, value: 0, last_signal: None };
        state.graphics.other_semaphores.insert(inode, semaphore);
        descriptor
    }

    /// Makes the machine's OpenGL context current on this thread alone, or on none.
    pub fn set_gl_current(&self, is_current: bool) {
        lock(&self.shared().state).graphics.gl_thread = is_current.then(thread_number);
    }

    /// The name of a new OpenGL buffer of zeros.
    pub fn gl_buffer(&self, bytes: usize) -> u32 {
        self.add_gl_object(bytes as u64, None)
    }

    /// The name of a new `GL_TEXTURE_2D` of zeros, with one level.
    ///
    /// # Panics
    /// No array has such texels.
    pub fn gl_texture(
        &self,
        [height, width]: [usize; 2],
        format: CUarray_format,
        channels: u32,
    ) -> u32 {
        let image = CUDA_ARRAY3D_DESCRIPTOR {
            Width: width,
            Height: height,
            Format: format,
            NumChannels: channels,
            ..Default::default()
        };
        self.add_gl_object(Level::new(image, 0).expect("a format of arrays").bytes(), Some(image))
    }

    fn add_gl_object(&self, len: u64, image: Option<CUDA_ARRAY3D_DESCRIPTOR>) -> u32 {
        let objects = &mut lock(&self.shared().state).graphics.gl_objects;
        let name = objects.len() as u32 + 1;
        objects.insert(name, GlObject { block: Block::private(len), len, image, given_back: None });
        name
    }

    /// The bytes of a buffer or a texture as OpenGL would read them: after the work before its last
    /// unmap, and no other.
    ///
    /// # Panics
    /// Nothing has that name.
    pub fn gl_contents(&self, name: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        let code = serve(self.shared(), "an OpenGL command", &mut |call| {
            let object = call.graphics.gl_objects.get(&name).cloned().ok_or(INVALID_VALUE)?;
            if let Some(given_back) = &object.given_back {
                call.wait_for(given_back);
            }
            bytes.resize(object.len as usize, 0);
            Piece::new(&object.block, 0, object.len).read(&mut bytes)
        });
        assert!(code == SUCCESS, "OpenGL cannot read the object {name}");
        bytes
    }
}
