//! Shrinks an image through a mipmapped texture into a surface, and checks it against the CPU.
//!
//! One kernel does it all: it makes each level from the last, and then blends the two levels that are
//! nearest to the new size.

use std::error::Error;

use cuda_core::{Array, ArrayViewMut, Grid, Kernel, Program, Sampler, Stream, Texture};
use cuda_test_utils::TestDriver;

const SOURCE: &str = r#"
extern "C" __global__ void resample(
    cudaTextureObject_t from, cudaSurfaceObject_t to, unsigned width, unsigned height, float level)
{
    unsigned x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    float4 color = tex2DLod<float4>(from, (x + 0.5f) / width, (y + 0.5f) / height, level);
    surf2Dwrite(color, to, x * sizeof(float4), y);
}"#;

type Color = [f32; 4];

const SHAPE: [usize; 2] = [256, 320];
const LEVELS: usize = 4;
const NEW_SHAPE: [usize; 2] = [90, 113];
/// The base 2 logarithm of how much smaller that is.
const NEW_LEVEL: f32 = 1.5;
/// A weight has 8 bits, in each of two dimensions, and channels run from 0 to 1.
const TOLERANCE: f32 = 2.0 / 256.0;

fn main() -> Result<(), Box<dyn Error>> {
    let driver = TestDriver::from_env()?;
    println!("{}", driver.describe()?);
    let device = driver.open(0)?;
    simulate(&driver);
    let kernel = device.compile(&Program::new(SOURCE).name("resample.cu"))?.kernel("resample")?;
    let stream = device.new_stream()?;
    let mut random = fastrand::Rng::with_seed(1);
    let image = Image::new(SHAPE, |_| [(); 4].map(|()| random.f32()));

    let sampler = Sampler::linear().normalized();
    let mut mipmap = Array::builder(&stream, &SHAPE).levels(LEVELS).writable().build()?;
    stream.upload_array(&image.texels, &mut mipmap)?;
    let mut levels = mipmap.levels_mut();
    for index in 1..LEVELS {
        let (larger, smaller) = levels.split_at_mut(index);
        let last = larger[index - 1].view().texture(sampler)?;
        resample(&stream, &kernel, last, smaller[0].view_mut(), 0.0)?;
    }
    let mut small = Array::builder(&stream, &NEW_SHAPE).writable().build()?;
    resample(&stream, &kernel, mipmap.texture(sampler)?, small.level_mut(0)?, NEW_LEVEL)?;
    let found = stream.download_array(&small)?;

    let expected = image.shrunk().texels;
    let errors =
        found.as_flattened().iter().zip(expected.as_flattened()).map(|(a, b)| (a - b).abs());
    let worst = errors.max_by(f32::total_cmp).unwrap_or(f32::NAN);
    if worst.is_nan() || worst > TOLERANCE {
        return Err(format!("a channel differs from the CPU's by {worst}").into());
    }
    println!("{SHAPE:?} to {NEW_SHAPE:?} at level {NEW_LEVEL}: within {worst:.5} of the CPU");
    Ok(())
}

fn resample(
    stream: &Stream,
    kernel: &Kernel,
    from: Texture<'_>,
    to: ArrayViewMut<'_, Color>,
    level: f32,
) -> cuda_core::Result<()> {
    let shape = to.view().shape();
    let [height, width] = [shape[0] as u32, shape[1] as u32];
    let grid = Grid::new((width.div_ceil(16), height.div_ceil(16)), (16, 16));
    // SAFETY: both hold `float4`, and the kernel stays within the surface's shape.
    unsafe { stream.launch(kernel, grid, (from, to.surface()?, width, height, level)) }
}

/// The same on the CPU.
struct Image {
    shape: [usize; 2],
    texels: Vec<Color>,
}

fn mix(from: Color, to: Color, share: f32) -> Color {
    std::array::from_fn(|channel| from[channel] + (to[channel] - from[channel]) * share)
}

impl Image {
    /// `color` gets the middle of each texel, as `[x, y]` from 0 to 1.
    fn new(shape: [usize; 2], color: impl FnMut([f32; 2]) -> Color) -> Self {
        let [height, width] = shape;
        let middle = |index: usize, len: usize| (index as f32 + 0.5) / len as f32;
        let points =
            (0..height * width).map(|at| [middle(at % width, width), middle(at / width, height)]);
        Self { shape, texels: points.map(color).collect() }
    }

    fn sample(&self, [x, y]: [f32; 2]) -> Color {
        let around = |at: f32, len: usize| {
            let at = (at * len as f32 - 0.5).clamp(0.0, len as f32 - 1.0);
            (at as usize, at.ceil() as usize, at.fract())
        };
        let [height, width] = self.shape;
        let (left, right, across) = around(x, width);
        let (top, bottom, down) = around(y, height);
        let row =
            |y: usize| mix(self.texels[y * width + left], self.texels[y * width + right], across);
        mix(row(top), row(bottom), down)
    }

    fn halved(&self) -> Self {
        Self::new(self.shape.map(|len| len / 2), |point| self.sample(point))
    }

    fn shrunk(self) -> Self {
        let larger = (0..NEW_LEVEL as u32).fold(self, |image, _| image.halved());
        let smaller = larger.halved();
        Self::new(NEW_SHAPE, |at| mix(larger.sample(at), smaller.sample(at), NEW_LEVEL.fract()))
    }
}

/// The simulator runs no GPU code, so it is told what the kernel does. On a GPU this does nothing.
fn simulate(driver: &TestDriver) {
    driver.register_kernel("resample", |launch| {
        let from = launch.texture(launch.param(0));
        let to = launch.surface(launch.param(1));
        let shape = [3, 2].map(|index| launch.param::<u32>(index) as usize);
        let image = Image::new(shape, |[x, y]| from.sample([x, y, 0.0], launch.param(4)));
        launch.write(to, &image.texels);
    });
}
