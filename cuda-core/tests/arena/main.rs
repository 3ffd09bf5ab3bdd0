//! The arena, through the public API.
#![cfg(target_os = "linux")]

mod caps;
mod default_cap;
mod failures;
mod footprint;
mod hits;
mod lifetime;
mod pass_through;
mod peers;
mod sleep;
mod streams;
mod stress;
mod threads;
mod traces;
mod waiters;

use cuda_core::{Arena, Buffer, Device, MemoryResource, Stream};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{CountingAllocator, Rig};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn uncapped(device: &Device) -> Arena {
    Arena::builder(device).build().unwrap()
}

fn capped(device: &Device, cap: usize) -> Arena {
    Arena::builder(device).cap(cap).build().unwrap()
}

fn streams<const N: usize>(device: &Device) -> [Stream; N] {
    std::array::from_fn(|_| device.new_stream().unwrap())
}

fn simulated_device_of(bytes: usize) -> Rig {
    Rig::simulated(Machine::builder().memory(bytes).build())
}

/// Physical allocations that were made through the rig and not yet released.
fn chunks_held(rig: &Rig) -> usize {
    rig.calls().count_of("cuMemCreate") - rig.calls().count_of("cuMemRelease")
}

/// A buffer of `bytes` with `tag` queued into its first and last word.
fn tagged(arena: &Arena, stream: &Stream, bytes: usize, tag: u32) -> Buffer<u32> {
    let mut buffer = arena.alloc(stream, bytes / 4).unwrap();
    let last = buffer.len() - 1;
    stream.fill(buffer.slice_mut(..1).unwrap(), tag).unwrap();
    stream.fill(buffer.slice_mut(last..).unwrap(), tag).unwrap();
    buffer
}

#[track_caller]
fn assert_tag(stream: &Stream, buffer: &Buffer<u32>, tag: u32) {
    let word = |at: usize| stream.download(buffer.slice(at..=at).unwrap()).unwrap()[0];
    assert_eq!([word(0), word(buffer.len() - 1)], [tag; 2], "in {buffer:?}");
}
