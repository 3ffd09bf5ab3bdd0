//! Reading a module's outline: its kernels, their parameters, and its variables.

pub(crate) mod binary;
pub(crate) mod ptx;

use cuda_sys::CUresult;

#[derive(Default)]
pub(crate) struct Image {
    pub(crate) entries: Vec<Entry>,
    pub(crate) variables: Vec<Variable>,
    /// The architecture that it was written for, such as 90.
    pub(crate) target: u32,
}

#[derive(Clone, Default)]
pub(crate) struct Entry {
    pub(crate) name: String,
    /// The offset and size of each parameter.
    pub(crate) params: Vec<(usize, usize)>,
    pub(crate) max_threads: Option<u32>,
    pub(crate) block: Option<[u32; 3]>,
    pub(crate) cluster: Option<[u32; 3]>,
    pub(crate) needs_cluster: bool,
    pub(crate) largest_cluster: Option<u32>,
    pub(crate) static_shared: u32,
    /// The bytes of each thread's `.local` variables.
    pub(crate) stack: u32,
}

pub(crate) struct Variable {
    pub(crate) name: String,
    pub(crate) len: u64,
    /// The first bytes. The rest are zero.
    pub(crate) initial: Vec<u8>,
}

/// Whether a function that a module only declares is one that the driver supplies.
fn is_built_in(name: &str) -> bool {
    matches!(name, "vprintf" | "malloc" | "free")
        || name.starts_with("__")
        || name.starts_with("cuda")
}

/// Why an image does not load.
pub(crate) struct Rejection {
    pub(crate) code: CUresult,
    pub(crate) log: String,
}
