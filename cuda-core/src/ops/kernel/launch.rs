#![allow(unsafe_code)]

use std::ffi::c_void;

use cuda_driver::{FunctionAttribute, LaunchConfig};

use super::argument::Passed;
use super::{Grid, Kernel, KernelArguments, StoredLaunch};
use crate::base::{Error, Result};
use crate::context::Need;
use crate::memory::Access;
use crate::ops::reach::{Engine, Route};
use crate::runtime::Stream;

impl Stream {
    /// Queues a kernel, after the work that conflicts with its use of the buffers among
    /// `arguments`. With a tuple of arguments at home on this stream, it allocates nothing.
    ///
    /// ```
    /// # let stream = cuda_test_utils::stream();
    /// # let saxpy = cuda_test_utils::kernels::Kernels::load(&cuda_test_utils::rig())?.saxpy;
    /// let x = stream.upload(&[1.0f32; 1024])?;
    /// let mut y = stream.zeros::<f32>(1024)?;
    /// let grid = cuda_core::Grid::for_len(1024);
    /// // SAFETY: the kernel reads 1024 floats of `x`, and writes as many of `y`.
    /// unsafe { stream.launch(&saxpy, grid, (2.0f32, &x, &mut y, 1024u32))? };
    /// assert_eq!(stream.download(&y)?, [2.0; 1024]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`](crate::ErrorKind::InvalidArgument) if the grid is past a
    /// limit, or the kernel is another device's, or (from CUDA 12.4) the arguments differ from the
    /// parameters in number or size. So is a buffer that this device has not been granted. A fault
    /// in the kernel shows in a later call.
    ///
    /// A kernel with a larger stack than any before it takes device memory. If there is no room,
    /// even once idle memory has been released, the error is
    /// [`ErrorKind::OutOfMemory`](crate::ErrorKind::OutOfMemory).
    ///
    /// # Safety
    /// - Each argument has its parameter's type.
    /// - The kernel stays within the views that it is given, and writes only the mutable ones.
    /// - It touches no element of a [`VirtualBuffer`](crate::VirtualBuffer) that is not committed.
    /// - A mutable view counts as written, so the kernel does not rely on what a
    ///   [discard](crate::SleepContents::Discard) has left there.
    /// - Other memory that it touches is named by [`Indirect`](crate::Indirect), or else stays
    ///   valid and free of conflicting use until the kernel has run. That includes its globals.
    #[inline]
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        grid: Grid,
        arguments: impl KernelArguments,
    ) -> Result<()> {
        let refusal = |sizes: &[usize]| mismatch(kernel, sizes, &arguments);
        arguments.lend(
            #[inline(always)]
            |passed, room| {
                self.check_launch(
                    kernel,
                    &grid,
                    passed,
                    refusal,
                    #[inline(always)]
                    |config| {
                        let pointers = room.point_at(passed);
                        // SAFETY: the launch has been checked, and the caller vouches for the kernel.
                        unsafe {
                            match self.queue_kernel(kernel, config, passed, pointers) {
                                Ok(()) => Ok(()),
                                Err(error) => {
                                    self.relaunch(error, kernel, config, passed, pointers)
                                }
                            }
                        }
                    },
                )
            },
        )
    }

    /// # Safety
    /// As [`Stream::launch`]. The launch has passed its checks, and `pointers` are those of `passed`.
    #[inline(always)]
    unsafe fn queue_kernel(
        &self,
        kernel: &Kernel,
        config: &LaunchConfig,
        passed: &[Passed<'_>],
        pointers: &mut [*mut c_void],
    ) -> Result<()> {
        let submission = self.submit(passed.iter().filter_map(|it| it.memory))?;
        if let Some(capture) = submission.capture() {
            capture.keep(kernel.module().loaded());
        }
        // SAFETY: the kernel is of this stream's context, the driver only reads the values, and the
        // buffers are ordered and outlive the work. The caller vouches for the kernel.
        let launched = unsafe { submission.raw().launch(kernel.function(), config, pointers) };
        Ok(launched.inspect_err(|_| submission.keep_losses())?)
    }

    /// Makes room for a launch that failed for lack of it. The first submission has ended, so no
    /// replay or sleep waits meanwhile.
    ///
    /// # Safety
    /// As [`Stream::queue_kernel`].
    #[cold]
    #[inline(never)]
    unsafe fn relaunch(
        &self,
        error: Error,
        kernel: &Kernel,
        config: &LaunchConfig,
        passed: &[Passed<'_>],
        pointers: &mut [*mut c_void],
    ) -> Result<()> {
        if !error.is_unexplained_shortage() {
            return Err(error);
        }
        let need = match kernel.attribute(FunctionAttribute::LocalBytes) {
            Ok(bytes @ 1..) => self.device().need_for_stacks(bytes as usize),
            _ => Need::unknown("a launch"),
        };
        // SAFETY: passed on to the caller.
        let mut launch = || unsafe { self.queue_kernel(kernel, config, passed, pointers) };
        self.gpu().recover(error, need, &mut launch)
    }

    /// Checks a launch for a graph's node, as [`Stream::launch`] does. `apply` then gets it, with each
    /// argument's use of memory.
    pub(crate) fn prepare_launch<R>(
        &self,
        kernel: &Kernel,
        grid: Grid,
        arguments: impl KernelArguments,
        apply: impl FnOnce(StoredLaunch, &[Option<Access<'_>>]) -> Result<R>,
    ) -> Result<R> {
        let refusal = |sizes: &[usize]| mismatch(kernel, sizes, &arguments);
        let mut applied = None;
        arguments.lend(|passed, _| {
            self.check_launch(kernel, &grid, passed, refusal, |config| {
                self.note_peer_uses(Engine::Compute, passed.iter().filter_map(|it| it.operand));
                let slots = Vec::from_iter(passed.iter().map(|it| it.memory));
                applied = Some(apply(StoredLaunch::new(kernel, grid, *config, passed), &slots)?);
                Ok(())
            })
        })?;
        let no_threads = "a launch node needs a thread; use `set_enabled` to run none";
        applied.ok_or_else(|| Error::invalid(no_threads))
    }

    /// Always inlined, so that the loops over a tuple unroll into a few comparisons.
    #[inline(always)]
    fn check_launch(
        &self,
        kernel: &Kernel,
        grid: &Grid,
        passed: &[Passed<'_>],
        mismatch: impl FnOnce(&[usize]) -> Error,
        then: impl FnOnce(&LaunchConfig) -> Result<()>,
    ) -> Result<()> {
        kernel.module().check_device_of(self)?;
        if let Some(sizes) = kernel.parameter_sizes() {
            let mut expected = sizes.iter();
            let mut given = passed.iter().filter_map(Passed::size);
            if !given.all(|size| expected.next() == Some(&size)) || expected.len() > 0 {
                return Err(mismatch(sizes));
            }
        }
        let Some((blocks, threads)) = kernel.extents(grid)? else { return self.begin().map(drop) };
        let config = grid.config(blocks, threads);
        kernel.check(&config, grid.shared_memory, Some(self))?;
        for argument in passed {
            if let (true, Some((texels, _))) = (argument.is_object, argument.operand) {
                texels.check_binding(self)?;
            }
        }
        let route = self.route(Engine::Compute, passed.iter().filter_map(|it| it.operand))?;
        if let Route::Blocked(operand) = route {
            return Err(self.missing_grant(operand));
        }
        then(&config)
    }
}

#[cold]
#[inline(never)]
fn mismatch(kernel: &Kernel, sizes: &[usize], arguments: &impl KernelArguments) -> Error {
    arguments.lend(|passed, _| describe_mismatch(kernel, sizes, passed))
}

fn describe_mismatch(kernel: &Kernel, sizes: &[usize], passed: &[Passed<'_>]) -> Error {
    let given: Vec<_> =
        passed.iter().filter_map(|one| Some((one.type_name, one.size()?))).collect();
    let index = sizes.iter().zip(&given).take_while(|&(&size, given)| size == given.1).count();
    let fault = match (sizes.get(index), given.get(index)) {
        (Some(size), Some((name, bytes))) => {
            format!("parameter {index} takes {size} bytes, but was given {name} ({bytes} bytes)")
        }
        (Some(size), None) => format!("parameter {index} ({size} bytes) was given no argument"),
        (None, _) => format!("there is no parameter {index}"),
    };
    kernel.refusal(format_args!(
        "{fault}; it has {} parameters, counted from 0, and got {} arguments",
        sizes.len(),
        given.len()
    ))
}
