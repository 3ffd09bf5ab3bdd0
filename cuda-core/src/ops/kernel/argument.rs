//! What can be passed to a kernel.

use std::any::type_name;
use std::ffi::c_void;
use std::fmt;
use std::ptr::null_mut;

use bytemuck::Pod;
use cuda_driver::DevicePtr;
use smallvec::SmallVec;

use crate::alloc::{Registered, VirtualBuffer};
use crate::memory::{Access, Buffer, Frozen, Use, View, ViewMut};
use crate::ops::reach::Operand;
use crate::spill::{Resident, ResidentMut};

/// One argument of a launch. This trait is sealed.
///
/// | Argument | The kernel gets | The launch is ordered as |
/// |---|---|---|
/// | Any [`Pod`] scalar, array or struct | its bytes | |
/// | [`DevicePtr`] | that pointer | |
/// | `&buffer`, [`View`] | a pointer | a read |
/// | `&mut buffer`, [`ViewMut`] | a pointer | a write |
/// | [`TensorArgument`](crate::TensorArgument) | a `CUtensorMap` | a read or a write of its tensor |
/// | [`Texture`](crate::Texture), [`Surface`](crate::Surface) | that object | a read, and a write, of its texels |
/// | [`Indirect`] | nothing | what it wraps |
#[diagnostic::on_unimplemented(
    note = "a kernel takes `Pod` values, `&buffer`, `&mut buffer` and views; pass a `bool` as a `u8`"
)]
pub trait KernelArgument: PassToKernel {}

impl<A: PassToKernel> KernelArgument for A {}

/// All the arguments of a launch: a tuple of up to 24 [`KernelArgument`]s, or an
/// [`ArgumentList`]. This trait is sealed.
#[diagnostic::on_unimplemented(note = "arguments are a tuple; write a single one as `(argument,)`")]
pub trait KernelArguments: PassAll {}

impl<A: PassAll> KernelArguments for A {}

#[expect(unnameable_types, reason = "it seals a public trait")]
pub trait PassToKernel {
    #[doc(hidden)]
    fn passed(&self) -> Passed<'_>;
}

#[expect(unnameable_types, reason = "it seals a public trait")]
pub trait PassAll {
    /// Gives `launch` the arguments, and room for as many.
    #[doc(hidden)]
    fn lend<R>(&self, launch: impl FnOnce(&[Passed<'_>], Room<'_>) -> R) -> R;
}

/// An argument, without its type.
#[derive(Debug)]
#[expect(unnameable_types, reason = "only the sealed traits use it")]
pub struct Passed<'a> {
    value: ArgumentValue<'a>,
    pub(super) memory: Option<Access<'a>>,
    /// The same use, to check that the device reaches it.
    pub(super) operand: Option<Operand<'a>>,
    /// Whether the memory is reached through a texture or a surface.
    pub(super) is_object: bool,
    pub(super) type_name: &'static str,
}

#[derive(Debug)]
enum ArgumentValue<'a> {
    Bytes(&'a [u8]),
    Address(DevicePtr),
    Withheld,
}

impl<'a> Passed<'a> {
    /// For `Use::Write`, the argument that gives the view holds the memory borrowed mutably.
    #[inline]
    pub(crate) fn memory<T: Pod>(view: View<'a, T>, usage: Use) -> Self {
        let memory = view.access().map(|access| access.with_usage(usage).in_part());
        let operand = Some((view.allocation(), usage));
        Self {
            value: ArgumentValue::Address(view.start()),
            memory,
            operand,
            is_object: false,
            type_name: "a pointer",
        }
    }

    /// What [`Passed::to_bytes`] gave, with no use of memory.
    pub(super) fn bytes(bytes: Option<&'a [u8]>) -> Self {
        let value = bytes.map_or(ArgumentValue::Withheld, ArgumentValue::Bytes);
        Self {
            value,
            memory: None,
            operand: None,
            is_object: false,
            type_name: "its earlier argument",
        }
    }

    /// What the kernel receives, if it has a parameter for this argument.
    pub(super) fn to_bytes(&self) -> Option<SmallVec<[u8; 16]>> {
        match self.value {
            ArgumentValue::Bytes(bytes) => Some(bytes.into()),
            ArgumentValue::Address(address) => Some(address.as_raw().to_ne_bytes()[..].into()),
            ArgumentValue::Withheld => None,
        }
    }

    /// The same use of memory, with `bytes` in place of the pointer.
    #[inline]
    pub(crate) fn described_by(self, bytes: &'a [u8], type_name: &'static str) -> Self {
        Self { value: ArgumentValue::Bytes(bytes), type_name, ..self }
    }

    /// Like [`Passed::described_by`], for the handle of a texture or a surface.
    #[inline]
    pub(crate) fn through_object(self, handle: &'a u64, type_name: &'static str) -> Self {
        Self { is_object: true, ..self.described_by(bytemuck::bytes_of(handle), type_name) }
    }

    /// Its use of memory, for an operation that is ordered as a launch is.
    #[cfg(target_os = "linux")]
    pub(crate) fn access(&self) -> Option<(Access<'a>, Use)> {
        self.memory.zip(self.operand.map(|operand| operand.1))
    }

    /// The size of the kernel's parameter, if there is one for this argument.
    #[inline]
    pub(super) fn size(&self) -> Option<usize> {
        match self.value {
            ArgumentValue::Bytes(bytes) => Some(bytes.len()),
            ArgumentValue::Address(address) => Some(size_of_val(&address)),
            ArgumentValue::Withheld => None,
        }
    }
}

/// Space for what the driver reads, with a place for each argument. Nothing then points into the
/// [`Passed`] values, so the compiler need not keep them in memory.
#[derive(Debug)]
#[expect(unnameable_types, reason = "only the sealed traits use it")]
pub struct Room<'a> {
    pointers: &'a mut [*mut c_void],
    addresses: &'a mut [DevicePtr],
}

impl<'a> Room<'a> {
    /// Gives `launch` arguments whose number is known only at run time, and room for as many.
    pub(super) fn lend_with<R>(
        passed: &[Passed<'_>],
        launch: impl FnOnce(&[Passed<'_>], Room<'_>) -> R,
    ) -> R {
        let pointers = &mut vec![null_mut(); passed.len().max(1)];
        launch(passed, Room { pointers, addresses: &mut vec![DevicePtr::NULL; passed.len()] })
    }

    /// A pointer to each value that the kernel receives.
    #[inline(always)]
    pub(super) fn point_at(self, passed: &[Passed<'a>]) -> &'a mut [*mut c_void] {
        let mut count = 0;
        for (argument, slot) in passed.iter().zip(self.addresses) {
            self.pointers[count] = match argument.value {
                ArgumentValue::Bytes(bytes) => bytes.as_ptr().cast_mut().cast(),
                ArgumentValue::Address(address) => {
                    *slot = address;
                    std::ptr::from_mut(slot).cast()
                }
                // Overwritten or never read. With a `continue` here, the loop does not unroll.
                ArgumentValue::Withheld => null_mut(),
            };
            count += usize::from(argument.size().is_some());
        }
        self.pointers
    }
}

impl<T: Pod> PassToKernel for T {
    #[inline]
    fn passed(&self) -> Passed<'_> {
        let value = ArgumentValue::Bytes(bytemuck::bytes_of(self));
        Passed { value, memory: None, operand: None, is_object: false, type_name: type_name::<T>() }
    }
}

/// Makes arguments of types that have a `view` method.
macro_rules! pass_views {
    ($($argument:ty $([$storage:ident])? => $usage:ident),*) => {$(
        impl<T: Pod, $($storage)?> PassToKernel for $argument {
            #[inline]
            fn passed(&self) -> Passed<'_> {
                Passed::memory(self.view(), Use::$usage)
            }
        }
    )*};
}

pass_views! {
    &Buffer<T> => Read,
    &mut Buffer<T> => Write,
    &Frozen<T> => Read,
    &Resident<'_, T> => Read,
    &ResidentMut<'_, T> => Read,
    &mut ResidentMut<'_, T> => Write,
    &VirtualBuffer<T> => Read,
    &mut VirtualBuffer<T> => Write,
    &Registered<T, S> [S] => Read,
    &mut Registered<T, S> [S] => Write,
    ViewMut<'_, T> => Write,
    &ViewMut<'_, T> => Read,
    &mut ViewMut<'_, T> => Write
}

impl<T: Pod> PassToKernel for View<'_, T> {
    #[inline]
    fn passed(&self) -> Passed<'_> {
        Passed::memory(*self, Use::Read)
    }
}

/// Memory that a kernel reaches without a parameter of its own: a module's global, or a buffer
/// whose address is in a struct or a table.
///
/// The launch is ordered, and a graph keeps the memory alive, as if it were passed. It may stand
/// anywhere among the arguments: `(table, Indirect(&mut rows), len)`.
#[derive(Debug)]
pub struct Indirect<A>(pub A);

impl<A: KernelArgument> PassToKernel for Indirect<A> {
    #[inline]
    fn passed(&self) -> Passed<'_> {
        Passed { value: ArgumentValue::Withheld, ..self.0.passed() }
    }
}

macro_rules! pass_tuples {
    () => {
        impl PassAll for () {
            #[inline]
            fn lend<R>(&self, launch: impl FnOnce(&[Passed<'_>], Room<'_>) -> R) -> R {
                launch(&[], Room { pointers: &mut [null_mut()], addresses: &mut [] })
            }
        }
    };
    ($first:ident $($rest:ident)*) => {
        #[allow(non_snake_case)]
        impl<$first: KernelArgument, $($rest: KernelArgument),*> PassAll for ($first, $($rest),*) {
            #[inline]
            fn lend<R>(&self, launch: impl FnOnce(&[Passed<'_>], Room<'_>) -> R) -> R {
                let ($first, $($rest),*) = self;
                let passed = [$first.passed(), $($rest.passed()),*];
                let pointers = &mut passed.each_ref().map(|_| null_mut());
                let addresses = &mut passed.each_ref().map(|_| DevicePtr::NULL);
                launch(&passed, Room { pointers, addresses })
            }
        }
        pass_tuples!($($rest)*);
    };
}

pass_tuples!(A B C D E F G H I J K L M N O P Q S T U V W X Y);

/// Arguments whose number or types are known only at run time. Unlike a tuple, it allocates.
///
/// Launch with `&list` to use it again, or with `list` to end its borrows.
///
/// ```
/// # let stream = cuda_test_utils::stream();
/// let (x, mut y) = (stream.zeros::<f32>(8)?, stream.zeros::<f32>(8)?);
/// let mut list = cuda_core::ArgumentList::new();
/// list.push(2.0f32).push(&x).push(&mut y).push(8u32);
/// assert_eq!(list.len(), 4);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Default)]
pub struct ArgumentList<'a>(Vec<Box<dyn PassToKernel + 'a>>);

static_assertions::assert_not_impl_any!(ArgumentList<'static>: Send, Sync);

impl<'a> ArgumentList<'a> {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends an argument.
    pub fn push(&mut self, argument: impl KernelArgument + 'a) -> &mut Self {
        self.0.push(Box::new(argument));
        self
    }

    /// The number of arguments.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl PassAll for ArgumentList<'_> {
    fn lend<R>(&self, launch: impl FnOnce(&[Passed<'_>], Room<'_>) -> R) -> R {
        let passed: Vec<_> = self.0.iter().map(|argument| (**argument).passed()).collect();
        Room::lend_with(&passed, launch)
    }
}

impl PassAll for &ArgumentList<'_> {
    fn lend<R>(&self, launch: impl FnOnce(&[Passed<'_>], Room<'_>) -> R) -> R {
        (**self).lend(launch)
    }
}

impl fmt::Debug for ArgumentList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let types = self.0.iter().map(|argument| (**argument).passed().type_name);
        f.debug_list().entries(types).finish()
    }
}
