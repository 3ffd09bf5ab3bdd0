//! The pages of the manual that have Rust code, as doctests.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!(concat!("../../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme: "README.md",
    test_utils_readme: "cuda-test-utils/README.md",
    arena: "docs/arena.md",
    buffers: "docs/buffers.md",
    compiling: "docs/compiling.md",
    graphics: "docs/graphics.md",
    graphs: "docs/graphs.md",
    guide: "docs/guide.md",
    interop: "docs/interop.md",
    kernels: "docs/kernels.md",
    loading: "docs/loading.md",
    memory_resources: "docs/memory-resources.md",
    monitoring: "docs/monitoring.md",
    recording: "docs/recording.md",
    sharing: "docs/sharing.md",
    simulator: "docs/simulator.md",
    sleep: "docs/sleep.md",
    spilling: "docs/spilling.md",
    testing: "docs/testing.md",
    transfers: "docs/transfers.md",
    virtual_memory: "docs/virtual-memory.md",
}
