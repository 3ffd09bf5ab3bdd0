use std::fmt::Debug;

use cuda_core::{
    Array, ArrayBuilder, ArrayViewMut, Buffer, ErrorKind, Grid, Kernel, Result, Stream, Texel,
    Texture,
};
use cuda_test_utils::Rig;

pub(crate) type Outcome = std::result::Result<(), Box<dyn std::error::Error>>;

/// The instruction that samples a texture.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Geometry {
    ByIndex,
    Line,
    Plane,
    Volume,
    Lines,
    Planes,
}

pub(crate) struct Probes {
    sample: Kernel,
    paint: Kernel,
}

impl Probes {
    pub(crate) fn load(rig: &Rig) -> Result<Self> {
        Self::load_on(rig, 0)
    }

    pub(crate) fn load_on(rig: &Rig, ordinal: usize) -> Result<Self> {
        rig.register_kernel("sample", |launch| {
            let at = [2, 3, 4].map(|index| launch.param(index));
            let color = launch.texture(launch.param(0)).sample(at, launch.param(5));
            launch.write(launch.address(6), &color);
        });
        rig.register_kernel("paint", |launch| {
            let first: u32 = launch.param(1);
            let texels = launch.surface(launch.param(0));
            launch.write(texels, &Vec::from_iter(first..first + launch.threads() as u32));
        });
        let module = rig.open(ordinal)?.load_ptx(include_str!("kernels.ptx"))?;
        Ok(Self { sample: module.kernel("sample")?, paint: module.kernel("paint")? })
    }

    /// `at` is x, y, the depth or layer, and the level.
    pub(crate) fn queue_sample(
        &self,
        stream: &Stream,
        texture: Texture<'_>,
        geometry: Geometry,
        [x, y, z, level]: [f32; 4],
        color: &mut Buffer<f32>,
    ) -> Result<()> {
        assert_eq!(color.len(), 4);
        let arguments = (texture, geometry as u32, x, y, z, level, color);
        // SAFETY: the kernel writes four floats.
        unsafe { stream.launch(&self.sample, Grid::new(1, 1), arguments) }
    }

    pub(crate) fn sample(
        &self,
        stream: &Stream,
        texture: Texture<'_>,
        geometry: Geometry,
        at: [f32; 4],
    ) -> Result<Vec<f32>> {
        let mut color = stream.alloc(4)?;
        self.queue_sample(stream, texture, geometry, at, &mut color)?;
        stream.download(&color)
    }

    /// Numbers the texels of a plane from `first`.
    pub(crate) fn paint(
        &self,
        stream: &Stream,
        level: ArrayViewMut<'_, u32>,
        first: u32,
    ) -> Result<()> {
        let [height, width] = level.view().shape()[..] else { panic!("{level:?} is not a plane") };
        let grid = Grid::new((width as u32, height as u32), 1);
        // SAFETY: there is a block for each texel.
        unsafe { stream.launch(&self.paint, grid, (level.surface()?, first)) }
    }
}

/// Each texel has its number.
pub(crate) fn ramp(len: usize) -> Vec<f32> {
    (0..len).map(|index| index as f32).collect()
}

pub(crate) fn ramp_array(stream: &Stream, shape: &[usize]) -> Result<Array<f32>> {
    let mut array = Array::builder(stream, shape).build()?;
    stream.upload_array(&ramp(shape.iter().product()), &mut array)?;
    Ok(array)
}

pub(crate) fn remappable_if<T: Texel>(
    is_remappable: bool,
    builder: ArrayBuilder<'_, T>,
) -> ArrayBuilder<'_, T> {
    if is_remappable { builder.remappable() } else { builder }
}

#[track_caller]
pub(crate) fn assert_refused<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{:?}: {error}",
        error.kind()
    );
}
