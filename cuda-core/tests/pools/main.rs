//! Pools, the other memory resources, their adaptors, and running out of memory.

mod adaptors;
mod address_space;
mod budgets;
mod caps;
mod captures;
mod current;
mod diagnosis;
mod driver_thread;
mod failures;
mod fallback;
mod host_memory;
mod managed;
mod peers;
mod registered;
mod retry;
mod reuse;
mod support;
mod teardown;
mod waiters;

#[global_allocator]
static HEAP: cuda_test_utils::CountingAllocator = cuda_test_utils::CountingAllocator;
