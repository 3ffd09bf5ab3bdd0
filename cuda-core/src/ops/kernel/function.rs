use std::fmt;
use std::sync::Arc;

use cuda_driver::{Dim3, Function, FunctionAttribute as KernelAttribute, Occupancy, Version};

use super::image::Declared;
use super::limits::{Limits, volume};
use super::{Grid, Module};
use crate::base::{Error, Result};

/// A kernel, ready for [`Stream::launch`](crate::Stream::launch). It keeps its module loaded, and
/// clones are cheap.
///
/// ```
/// # let device = cuda_test_utils::device();
/// # let ptx = cuda_test_utils::kernels::PTX;
/// let saxpy = device.load_ptx(ptx)?.kernel("saxpy")?;
/// let registers = saxpy.attribute(cuda_core::KernelAttribute::Registers)?;
/// let best = saxpy.best_occupancy(0)?;
/// println!("{registers} registers; {} blocks of {} fill the device", best.blocks, best.threads);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Kernel(Arc<Inspected>);

/// Everything that a launch checks, read from the driver once.
struct Inspected {
    function: Function,
    parameter_sizes: Option<Box<[usize]>>,
    limits: Limits,
    name: String,
    module: Module,
}

static_assertions::assert_impl_all!(Kernel: Send, Sync);

/// The driver refuses the index past the last parameter, and compute-sanitizer reports each such
/// refusal. So the count comes from elsewhere where it can.
fn parameter_sizes(function: &Function, declared: Option<usize>) -> Result<Option<Box<[usize]>>> {
    let version = function.module().context().driver().version();
    if version < Version::new(12, 4) {
        return Ok(None);
    }
    let count = match declared {
        Some(count) => count,
        None if version >= Version::new(13, 2) => function.parameter_count()?,
        None => usize::MAX,
    };
    let sizes = (0..count).map_while(|index| function.parameter_size(index).transpose());
    Ok(Some(sizes.collect::<Result<_, _>>()?))
}

impl Kernel {
    pub(super) fn inspect(
        module: &Module,
        name: &str,
        function: Function,
        declared: Declared,
    ) -> Result<Self> {
        Ok(Self(Arc::new(Inspected {
            parameter_sizes: parameter_sizes(&function, declared.parameters)?,
            limits: Limits::read(module.device(), &function, declared)?,
            function,
            name: name.to_owned(),
            module: module.clone(),
        })))
    }

    /// The name that the kernel was looked up by.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The module that holds the kernel.
    #[inline]
    pub fn module(&self) -> &Module {
        &self.0.module
    }

    /// The size of each parameter in bytes. Drivers before CUDA 12.4 cannot tell, and on those
    /// a launch's arguments go unchecked.
    #[inline]
    pub fn parameter_sizes(&self) -> Option<&[usize]> {
        self.0.parameter_sizes.as_deref()
    }

    /// The only block that the kernel runs in, if it was built with `.reqntid`, as Triton's are.
    /// It cannot be read from a compressed fatbin.
    pub fn required_block(&self) -> Option<Dim3> {
        self.limits().declared.block
    }

    /// The value of one attribute.
    pub fn attribute(&self, attribute: KernelAttribute) -> Result<i32> {
        Ok(self.function().attribute(attribute)?)
    }

    /// Asks that `percent` of each multiprocessor's L1 cache serve as shared memory. It is a hint.
    pub fn prefer_shared_memory(&self, percent: u8) -> Result<()> {
        if percent > 100 {
            return Err(self.refusal(format_args!("a share of {percent}% is over 100%")));
        }
        Ok(self.function().set_attribute(KernelAttribute::SharedMemoryCarveout, percent.into())?)
    }

    /// How many blocks of `threads`, each with `shared_memory` dynamic bytes, fit on one
    /// multiprocessor at once.
    ///
    /// # Errors
    /// No such block could be launched. The message names the limit.
    pub fn blocks_per_multiprocessor(&self, threads: u32, shared_memory: usize) -> Result<u32> {
        self.check_block(self.block_of(threads))?;
        self.allow_shared_memory(shared_memory)?;
        Ok(self.function().blocks_per_multiprocessor(threads, shared_memory)?)
    }

    /// The block size with the best occupancy, given `shared_memory` dynamic bytes for each block,
    /// and how many such blocks fill the device.
    pub fn best_occupancy(&self, shared_memory: usize) -> Result<Occupancy> {
        self.allow_shared_memory(shared_memory)?;
        let mut best = self.function().best_occupancy(shared_memory)?;
        if let Some(block) = self.required_block() {
            best.threads = volume(block) as u32;
            let each = self.blocks_per_multiprocessor(best.threads, shared_memory)?;
            best.blocks = each * self.limits().multiprocessors;
        }
        Ok(best)
    }

    /// The most dynamic shared memory that a block of `threads` can have, if `blocks` of them are to
    /// fit on one multiprocessor.
    ///
    /// # Errors
    /// That many do not fit even with none.
    pub fn available_shared_memory(&self, blocks: u32, threads: u32) -> Result<usize> {
        let most = self.blocks_per_multiprocessor(threads, 0)?;
        if !(1..=most).contains(&blocks) {
            return Err(self.refusal(format_args!(
                "a multiprocessor holds 1 to {most} blocks of {threads} threads, not {blocks}"
            )));
        }
        // The driver's own answer leaves out what it reserves for each block, and so does not fit.
        let mut fits = 0;
        let mut too_much = self.limits().most_shared + 1;
        while too_much - fits > 1 {
            let bytes = fits.midpoint(too_much);
            let is_held = self.blocks_per_multiprocessor(threads, bytes)? >= blocks;
            *if is_held { &mut fits } else { &mut too_much } = bytes;
        }
        Ok(fits)
    }

    /// How many of the grid's clusters fit on the device at once.
    ///
    /// # Errors
    /// The grid has no clusters, or could not be launched. The message names the limit.
    pub fn active_clusters(&self, grid: Grid) -> Result<u32> {
        let Some((blocks, threads)) = self.extents(&grid)? else { return Ok(0) };
        let mut config = grid.config(blocks, threads);
        let lacking = || self.refusal(format_args!("give the grid a size with `Grid::cluster`"));
        config.cluster =
            Some(config.cluster.or(self.limits().required_cluster).ok_or_else(lacking)?);
        self.check(&config, grid.shared_memory, None)?;
        Ok(self.function().active_clusters(&config)?)
    }

    /// The raw function, valid while `self` is.
    pub fn as_raw(&self) -> cuda_driver::sys::CUfunction {
        self.function().as_raw()
    }

    #[inline]
    pub(crate) fn function(&self) -> &Function {
        &self.0.function
    }

    #[inline]
    pub(super) fn limits(&self) -> &Limits {
        &self.0.limits
    }

    #[cold]
    #[inline(never)]
    pub(super) fn refusal(&self, reason: fmt::Arguments<'_>) -> Error {
        Error::invalid(format!("kernel `{}`: {reason}", self.name()))
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({})", self.name())
    }
}
