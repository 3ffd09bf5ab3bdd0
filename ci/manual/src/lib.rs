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
    futures: "docs/async.md",
    budgets: "docs/budgets.md",
    buffers: "docs/buffers.md",
    compiling: "docs/compiling.md",
    flags: "docs/flags.md",
    graph_nodes: "docs/graph-nodes.md",
    graphs: "docs/graphs.md",
    guide: "docs/guide.md",
    interop: "docs/interop.md",
    kernels: "docs/kernels.md",
    lint: "docs/lint.md",
    loading: "docs/loading.md",
    memory_resources: "docs/memory-resources.md",
    monitoring: "docs/monitoring.md",
    partitions: "docs/partitions.md",
    recording: "docs/recording.md",
    several_gpus: "docs/several-gpus.md",
    sharing: "docs/sharing.md",
    simulator: "docs/simulator.md",
    sleep: "docs/sleep.md",
    spilling: "docs/spilling.md",
    tensor_maps: "docs/tensor-maps.md",
    testing: "docs/testing.md",
    transfers: "docs/transfers.md",
    virtual_memory: "docs/virtual-memory.md",
}
