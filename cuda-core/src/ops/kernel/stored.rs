//! A launch that is kept, so that a graph can change one part of it.

use std::ffi::c_void;

use cuda_driver::{LaunchConfig, NodeParams};
use smallvec::SmallVec;

use super::argument::{PassAll, Passed, Room};
use super::{Grid, Kernel, KernelArgument, KernelArguments};
use crate::base::{Error, Result};

/// What the kernel receives for one argument, if anything.
type Value = Option<SmallVec<[u8; 16]>>;

/// It has passed a launch's checks. It holds none of its buffers.
#[derive(Clone)]
pub(crate) struct StoredLaunch {
    pub(crate) kernel: Kernel,
    pub(crate) grid: Grid,
    pub(crate) config: LaunchConfig,
    values: Vec<Value>,
}

/// Stored arguments, of which one may be replaced.
struct Arguments<'a, A> {
    values: &'a [Value],
    replaced: Option<(usize, A)>,
}

impl StoredLaunch {
    pub(super) fn new(
        kernel: &Kernel,
        grid: Grid,
        config: LaunchConfig,
        passed: &[Passed<'_>],
    ) -> Self {
        let values = passed.iter().map(Passed::to_bytes).collect();
        Self { kernel: kernel.clone(), grid, config, values }
    }

    /// Its arguments, as plain values that use no memory.
    pub(crate) fn arguments(&self) -> impl KernelArguments {
        Arguments::<u8> { values: &self.values, replaced: None }
    }

    /// The same, with `argument` at `index`.
    pub(crate) fn arguments_with(
        &self,
        index: usize,
        argument: impl KernelArgument,
    ) -> Result<impl KernelArguments> {
        let count = self.values.len();
        let missing = || {
            Error::invalid(format!("the launch has {count} arguments, so none is number {index}"))
        };
        let old = self.values.get(index).ok_or_else(missing)?.as_ref().map(SmallVec::len);
        let new = argument.passed().size();
        if old != new {
            let [old, new] = [old, new].map(|size| {
                size.map_or_else(|| "an `Indirect`".to_owned(), |bytes| format!("{bytes} bytes"))
            });
            return Err(Error::invalid(format!(
                "argument {index} of the launch, counted from 0, is {old}, and cannot become {new}"
            )));
        }
        Ok(Arguments { values: &self.values, replaced: Some((index, argument)) })
    }

    /// A pointer to each value that the kernel receives, valid while `self` is.
    pub(crate) fn pointers(&self) -> SmallVec<[*mut c_void; 8]> {
        self.values.iter().flatten().map(|bytes| bytes.as_ptr().cast_mut().cast()).collect()
    }

    pub(crate) fn with_params<R>(&self, set: impl FnOnce(NodeParams<'_>) -> R) -> R {
        let function = self.kernel.function();
        set(NodeParams::Kernel { function, config: &self.config, arguments: &mut self.pointers() })
    }
}

impl<A: KernelArgument> PassAll for Arguments<'_, A> {
    fn lend<R>(&self, launch: impl FnOnce(&[Passed<'_>], Room<'_>) -> R) -> R {
        let mut passed = Vec::from_iter(self.values.iter().map(|it| Passed::bytes(it.as_deref())));
        if let Some((index, argument)) = &self.replaced {
            passed[*index] = argument.passed();
        }
        Room::lend_with(&passed, launch)
    }
}
