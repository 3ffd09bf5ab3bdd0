//! What an image says about its code that the driver does not tell.

use std::collections::HashMap;

use cuda_driver::Dim3;

pub(in crate::ops) const HOW_TO_LINK: &str = "compile it and the code that it calls with \
    `Target::lto` or `Program::relocatable`, and join them with `Compiler::linker`";

/// The advice for a log in which NVRTC or the driver misses a function.
pub(in crate::ops) fn linking_advice(log: &str) -> Option<String> {
    log.contains("Unresolved extern")
        .then(|| format!("the code still needs linking; {HOW_TO_LINK}"))
}

#[derive(Default)]
pub(in crate::ops) struct Outline {
    pub(in crate::ops) kernels: HashMap<String, Declared>,
    /// Whether it is a cubin made for a linker, or PTX that declares what others define.
    pub(in crate::ops) is_relocatable: bool,
    /// For a cubin, the 90 of `sm_90`.
    pub(in crate::ops) architecture: Option<u32>,
    /// The symbols that it uses, and that neither it nor the driver defines.
    pub(in crate::ops) undefined: Vec<String>,
    /// The symbols that it defines for others, and that no other unit of a link may define.
    pub(in crate::ops) exported: Vec<String>,
    /// Those that it defines unless another does, such as inline functions.
    pub(in crate::ops) weak: Vec<String>,
}

/// What a kernel's declaration says.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(in crate::ops) struct Declared {
    /// `None` unless the image says so plainly.
    pub(in crate::ops) parameters: Option<usize>,
    /// `.reqntid`
    pub(in crate::ops) block: Option<Dim3>,
    /// `.explicitcluster`
    pub(in crate::ops) needs_cluster: bool,
    /// `.maxclusterrank`
    pub(in crate::ops) largest_cluster: Option<u32>,
}

/// Whether the driver may define this symbol when it loads a module. There is no published list, so
/// this takes in every name that NVIDIA keeps for itself.
pub(super) fn is_the_drivers(symbol: &str) -> bool {
    ["vprintf", "vfprintf", "malloc", "free"].contains(&symbol)
        || ["__", "cuda", "cnp", ".nv"].iter().any(|prefix| symbol.starts_with(prefix))
}
