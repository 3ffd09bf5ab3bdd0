//! Words that are kept as an image of any kind, and are reached by kernels or by copies.

use cuda_core::{
    Arena, Array, Budget, Buffer, Device, ErrorKind, Graph, Grid, HostBackup, Kernel, LaunchNode,
    MemoryResource, Result, Sampler, Sleep, SleepContents, Stream, Texture, TextureBuffer,
};
use cuda_test_utils::TestDriver;
use fastrand::Rng;

const WIDTH: usize = 32;

/// What makes images of one size.
#[derive(Clone)]
pub(crate) struct Images {
    load: Kernel,
    store: Kernel,
    height: usize,
    /// Arrays are charged to it, and textures' buffers come from its arena.
    budget: Budget<Arena>,
}

pub(crate) struct Image {
    texels: Texels,
    maker: Images,
}

enum Texels {
    /// The words are in its last level.
    Array {
        array: Box<Array<u32>>,
        is_remappable: bool,
    },
    Buffer(TextureBuffer<u32>),
}

/// How words get into an image or out of it.
#[derive(Clone, Copy)]
pub(crate) enum Through {
    Kernel,
    Copy,
}

impl Through {
    pub(crate) fn any(random: &mut Rng) -> Self {
        if random.bool() { Self::Kernel } else { Self::Copy }
    }
}

impl Images {
    /// `len` is a multiple of 32.
    pub(crate) fn new(
        driver: &TestDriver,
        device: &Device,
        len: usize,
        budget: Budget<Arena>,
    ) -> Result<Self> {
        driver.register_kernel("load_texels", |launch| {
            let texture = launch.texture(launch.param(0));
            let texel = |index: usize| {
                let at = [(index % WIDTH) as f32 + 0.5, (index / WIDTH) as f32 + 0.5, 0.0];
                texture.sample(at, 0.0)[0].to_bits()
            };
            let words = Vec::from_iter((0..launch.threads()).map(texel));
            launch.write(launch.address(1), &words);
        });
        driver.register_kernel("store_texels", |launch| {
            let words = launch.read::<u32>(launch.address(1), launch.threads());
            let texels = launch.surface(launch.param(0));
            launch.write(texels, &words);
        });
        let module = device.load_ptx(include_str!("texels.ptx"))?;
        let load = module.kernel("load_texels")?;
        Ok(Self { load, store: module.kernel("store_texels")?, height: len / WIDTH, budget })
    }

    /// Its words are unspecified.
    pub(crate) fn any(&self, stream: &Stream, random: &mut Rng) -> Result<Image> {
        let arena = self.budget.inner();
        let len = self.height * WIDTH;
        let texels = match random.u8(..8) {
            0 => Texels::Buffer(TextureBuffer::alloc(stream, arena, len)?),
            1 | 2 => Texels::Buffer(TextureBuffer::new(stream, arena, arena.alloc(stream, len)?)?),
            choice => {
                let levels = random.usize(1..=2);
                let builder = Array::builder(stream, &[levels * self.height, levels * WIDTH]);
                let builder = builder.levels(levels).writable().budget(&self.budget);
                let is_remappable = choice < 5;
                let array = if is_remappable { builder.remappable() } else { builder }.build()?;
                Texels::Array { array: Box::new(array), is_remappable }
            }
        };
        Ok(Image { texels, maker: self.clone() })
    }

    fn grid(&self, words: &Buffer<u32>) -> Grid {
        assert_eq!(words.len(), self.height * WIDTH);
        Grid::new(self.height as u32, WIDTH as u32)
    }
}

impl Image {
    fn texture(&self) -> Result<Texture<'_>> {
        let sampler = Sampler::nearest();
        match &self.texels {
            Texels::Array { array, .. } => array.level(array.level_count() - 1)?.texture(sampler),
            Texels::Buffer(buffer) => buffer.texture_2d(sampler, [self.maker.height, WIDTH], WIDTH),
        }
    }

    pub(crate) fn store(
        &mut self,
        stream: &Stream,
        words: &Buffer<u32>,
        way: Through,
    ) -> Result<()> {
        let level = match &mut self.texels {
            Texels::Array { array, .. } => array.level_mut(array.level_count() - 1)?,
            Texels::Buffer(buffer) => return stream.copy(words, buffer.view_mut()),
        };
        let grid = self.maker.grid(words);
        match way {
            Through::Copy => stream.copy_to_array(words, level),
            // SAFETY: there is a thread for each texel and word.
            Through::Kernel => unsafe {
                stream.launch(&self.maker.store, grid, (level.surface()?, words))
            },
        }
    }

    pub(crate) fn load(
        &self,
        stream: &Stream,
        words: &mut Buffer<u32>,
        way: Through,
    ) -> Result<()> {
        match (way, &self.texels) {
            (Through::Copy, Texels::Array { array, .. }) => {
                stream.copy_from_array(array.level(array.level_count() - 1)?, words)
            }
            (Through::Copy, Texels::Buffer(buffer)) => stream.copy(buffer.view(), words),
            // SAFETY: there is a thread for each texel and word.
            (Through::Kernel, _) => unsafe {
                stream.launch(&self.maker.load, self.maker.grid(words), (self.texture()?, words))
            },
        }
    }

    /// Records a load that [`Image::become_source_of`] can change.
    pub(crate) fn load_node(
        &self,
        capture: &Stream,
        words: &mut Buffer<u32>,
    ) -> Result<LaunchNode> {
        let grid = self.maker.grid(words);
        // SAFETY: there is a thread for each texel and word.
        unsafe { capture.launch_node(&self.maker.load, grid, (self.texture()?, words)) }
    }

    /// `node` is from [`Image::load_node`] of an image of the same size.
    pub(crate) fn become_source_of(&self, graph: &mut Graph, node: LaunchNode) -> Result<()> {
        // SAFETY: the texture has the shape of the one that it replaces.
        unsafe { graph.set_argument(node, 0, self.texture()?) }
    }

    /// Sleeps in any way, and wakes. Says whether that has lost the words.
    pub(crate) fn sleep_and_wake(&mut self, backup: &HostBackup, random: &mut Rng) -> Result<bool> {
        let Texels::Array { array, is_remappable } = &mut self.texels else { return Ok(false) };
        let choice = random.u8(..3);
        let slept = match choice {
            0 => array.sleep(SleepContents::Discard),
            1 => array.sleep(SleepContents::Save),
            _ => array.sleep_to(backup),
        };
        match slept {
            // A graph holds it.
            Err(error) if error.kind() == ErrorKind::InUse && !*is_remappable => Ok(false),
            slept => slept.and_then(|()| array.wake()).map(|()| choice == 0),
        }
    }
}
