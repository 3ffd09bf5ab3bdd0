//! Devices, streams and events.

mod capture;
mod capture_closure;
mod captured_events;
mod completion;
mod device;
mod diagnosis;
mod event;
mod heap;
mod heaps;
mod limits;
mod partition;
mod stream;

pub(crate) use capture::{Capture, Kept};
pub use completion::Completion;
pub use device::Device;
pub use event::Event;
pub(crate) use heap::{Heap, Region};
pub(crate) use heaps::{Block, HeapSlot, Hit, SlotLease, StreamHeaps};
pub use partition::Partition;
pub(crate) use stream::Operation;
pub use stream::Stream;
