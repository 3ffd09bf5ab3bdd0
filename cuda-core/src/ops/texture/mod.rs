//! Arrays, and the textures and surfaces through which kernels use them.

mod array;
mod builder;
mod copy;
mod level;
mod linear;
mod objects;
mod texel;

pub use array::Array;
pub use builder::ArrayBuilder;
pub use level::{ArrayView, ArrayViewMut};
pub use linear::TextureBuffer;
pub(crate) use objects::Objects;
pub use objects::{Surface, Texture};
pub use texel::Texel;
