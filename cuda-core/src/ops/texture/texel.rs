//! The elements of arrays and textures.

use bytemuck::Pod;
use cuda_driver::{Channel, TexelFormat};

/// One channel, or an array of two or four: each an integer of up to 32 bits, an `f32`, or with the
/// feature `half` an `f16`. This trait is sealed.
#[diagnostic::on_unimplemented(note = "a texel has one, two or four channels; pad three to four")]
pub trait Texel: Pod + Send + Sync + Formatted {}

#[expect(unnameable_types, reason = "it seals a public trait")]
pub trait Formatted {
    #[doc(hidden)]
    const FORMAT: TexelFormat;
}

macro_rules! texels {
    ($($element:ty => $channel:ident),*) => {$(
        texels!(@one $element, $channel, 1);
        texels!(@one [$element; 2], $channel, 2);
        texels!(@one [$element; 4], $channel, 4);
    )*};
    (@one $texel:ty, $channel:ident, $channels:literal) => {
        impl Texel for $texel {}
        impl Formatted for $texel {
            const FORMAT: TexelFormat =
                TexelFormat { channel: Channel::$channel, channels: $channels };
        }
    };
}

texels!(u8 => U8, i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32, f32 => F32);
#[cfg(feature = "half")]
texels!(half::f16 => F16);
