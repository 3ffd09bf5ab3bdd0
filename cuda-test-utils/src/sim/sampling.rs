//! What a registered kernel sees of textures and surfaces.

use cuda_driver::{ArrayLayout, Channel};
use cuda_sys::{
    CU_TRSF_NORMALIZED_COORDINATES, CU_TRSF_READ_AS_INTEGER, CUDA_TEXTURE_DESC, CUaddress_mode,
    CUfilter_mode,
};

use super::Launch;
use super::driver::graphics::texture::Source;

/// A texture's texels as a kernel read them, from [`Launch::texture`].
#[derive(Debug)]
pub struct SampledTexture {
    levels: Vec<(Placed, Vec<u8>)>,
    description: CUDA_TEXTURE_DESC,
}

/// Where a level's rows lie.
#[derive(Debug, Clone, Copy)]
struct Placed {
    address: u64,
    layout: ArrayLayout,
    pitch: usize,
}

impl Launch<'_> {
    /// Reads all of the texture object `handle`, to sample it. A destroyed one is a finding and a fault.
    pub fn texture(&mut self, handle: u64) -> SampledTexture {
        let (levels, description) = self.find_levels(handle);
        let read = |level: Placed| {
            let [_, height, depth] = level.layout.copy_size();
            (level, self.read(level.address, level.pitch * height * depth))
        };
        SampledTexture { levels: levels.into_iter().map(read).collect(), description }
    }

    /// An address for [`Launch::read`] and [`Launch::write`], at which the texels of the surface object
    /// `handle` lie packed.
    pub fn surface(&mut self, handle: u64) -> u64 {
        self.find_levels(handle).0.first().map_or(0, |level| level.address)
    }

    fn find_levels(&mut self, handle: u64) -> (Vec<Placed>, CUDA_TEXTURE_DESC) {
        let Some((texture, arrays)) = self.use_texture(handle as usize) else {
            return Default::default();
        };
        let levels = match texture.source {
            Source::Memory { address, layout, pitch } => vec![Placed { address, layout, pitch }],
            Source::Levels(handles) => {
                let place = |handle| {
                    let level = arrays.get(handle)?;
                    let pitch = level.layout.copy_size()[0];
                    Some(Placed { address: level.address?, layout: level.layout, pitch })
                };
                handles.iter().map(place).collect::<Option<_>>().unwrap_or_default()
            }
        };
        if levels.is_empty() {
            self.refuse_texture("whose array has no memory");
        }
        (levels, texture.description)
    }
}

/// The two neighbours of a coordinate with their weights, which have 8 bits, or else the nearest.
fn neighbours(at: f32, filter: CUfilter_mode) -> [(i64, f32); 2] {
    if filter == CUfilter_mode::CU_TR_FILTER_MODE_POINT {
        return [(at.floor() as i64, 1.0), (0, 0.0)];
    }
    let first = (at - 0.5).floor();
    let weight = ((at - 0.5 - first) * 256.0).round() / 256.0;
    [(first as i64, 1.0 - weight), (first as i64 + 1, weight)]
}

impl SampledTexture {
    /// What `tex3DLod` and its like give. The third coordinate of a layered texture is the layer. A
    /// channel that it lacks is zero, and an integer that is read as one has those bits.
    ///
    /// # Panics
    /// Its channels are 16-bit floats.
    pub fn sample(&self, at: [f32; 3], level: f32) -> [f32; 4] {
        let Some(last) = self.levels.len().checked_sub(1) else { return [0.0; 4] };
        let levels =
            neighbours(level.clamp(0.0, last as f32) + 0.5, self.description.mipmapFilterMode);
        let mut taps = Vec::new();
        for (level, share) in levels.into_iter().filter(|level| level.1 > 0.0) {
            let (placed, bytes) = &self.levels[level as usize];
            let [columns, rows, slices] =
                [0, 1, 2].map(|axis| self.taps(placed.layout, axis, at[axis]));
            let [_, height, _] = placed.layout.copy_size();
            for corner in 0..8 {
                let (x, y, z) = (columns[corner & 1], rows[corner >> 1 & 1], slices[corner >> 2]);
                let weight = share * x.1 * y.1 * z.1;
                if let (Some(x), Some(y), Some(z), true) = (x.0, y.0, z.0, weight > 0.0) {
                    let offset = (z * height + y) * placed.pitch + x * placed.layout.format.size();
                    taps.push((self.decode(placed.layout, &bytes[offset..]), weight));
                }
            }
        }
        match taps[..] {
            [(texel, 1.0)] => texel,
            _ => {
                std::array::from_fn(|at| taps.iter().fold(0.0, |sum, tap| sum + tap.0[at] * tap.1))
            }
        }
    }

    /// The indices along one axis, with their weights. The border has no index.
    fn taps(&self, layout: ArrayLayout, axis: usize, at: f32) -> [(Option<usize>, f32); 2] {
        let len = layout.extent[axis] as i64;
        if len == 0 || (axis == 2 && layout.is_layered) {
            return [(Some((at as i64).min(len - 1).max(0) as usize), 1.0), (None, 0.0)];
        }
        let is_normalized = self.description.flags & CU_TRSF_NORMALIZED_COORDINATES != 0;
        let at = if is_normalized { at * len as f32 } else { at };
        neighbours(at, self.description.filterMode).map(|(index, weight)| {
            let index = match self.description.addressMode[axis] {
                CUaddress_mode::CU_TR_ADDRESS_MODE_BORDER => index,
                CUaddress_mode::CU_TR_ADDRESS_MODE_WRAP if is_normalized => index.rem_euclid(len),
                CUaddress_mode::CU_TR_ADDRESS_MODE_MIRROR if is_normalized => {
                    index.rem_euclid(2 * len).min((-1 - index).rem_euclid(2 * len))
                }
                _ => index.clamp(0, len - 1),
            };
            ((0..len).contains(&index).then_some(index as usize), weight)
        })
    }

    fn decode(&self, layout: ArrayLayout, bytes: &[u8]) -> [f32; 4] {
        let scales = self.description.flags & CU_TRSF_READ_AS_INTEGER == 0;
        let integer = |value: i32, most: i32| {
            if scales {
                (value as f32 / most as f32).max(-1.0)
            } else {
                f32::from_bits(value as u32)
            }
        };
        let channels = bytes[..layout.format.size()].chunks(layout.format.channel.size());
        let mut texel = [0.0; 4];
        for (value, bytes) in texel.iter_mut().zip(channels) {
            *value = match layout.format.channel {
                Channel::U8 => integer(bytes[0].into(), u8::MAX.into()),
                Channel::I8 => integer((bytes[0] as i8).into(), i8::MAX.into()),
                Channel::U16 => {
                    integer(u16::from_ne_bytes([bytes[0], bytes[1]]).into(), u16::MAX.into())
                }
                Channel::I16 => {
                    integer(i16::from_ne_bytes([bytes[0], bytes[1]]).into(), i16::MAX.into())
                }
                Channel::U32 | Channel::I32 | Channel::F32 => bytemuck::pod_read_unaligned(bytes),
                other => panic!("the simulator does not sample {other:?}"),
            };
        }
        texel
    }
}
