//! Arrays, textures and surfaces, and the objects of graphics APIs.

mod array;
#[cfg(target_os = "linux")]
mod external;
mod layout;
mod opengl;
mod texture;

pub use array::{Array, ArrayLevel, ArrayRegion};
#[cfg(target_os = "linux")]
pub use external::{Dedication, ExternalMapping, ExternalSemaphore, SemaphoreKind};
pub use layout::{ArrayLayout, Channel, TexelFormat};
pub use opengl::{GlResource, GlTarget};
pub use texture::{AddressMode, Sampler, SurfaceObject, TextureObject, TextureSource};
