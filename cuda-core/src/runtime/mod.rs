//! Devices, streams and events.

mod completion;
mod device;
mod diagnosis;
mod event;
mod limits;
mod partition;
mod stream;

pub use completion::Completion;
pub use device::Device;
pub use event::Event;
pub use partition::Partition;
pub use stream::Stream;
pub(crate) use stream::{Operation, StreamState};
