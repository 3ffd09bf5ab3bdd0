//! Stand-ins: work that computes nothing, and is checked as a use of its arguments.

use std::sync::Arc;

use cpp_demangle::{DemangleOptions, Symbol};
use cuda_core::{DevicePtr, Error, ErrorKind, Result, Stream};

use super::Machine;
use super::call::serve;
use super::code::{CAPTURE_IMPLICIT, CAPTURE_INVALIDATED, INVALID_HANDLE, Res, SUCCESS};
use super::launch::KernelBody;
use super::machine::intern;
use super::model::access::Actor;
use super::model::conditional::{SETTER, set_condition};
use super::model::history::Mode;
use super::model::state::State;
use super::model::work::Work;

/// What a stand-in does with one of its arguments. The contents stay as they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Touch<T> {
    /// It only reads this.
    Reads(T),
    /// It writes this, and may read it too.
    Writes(T),
}

impl<T> Touch<T> {
    fn split(self) -> (T, Mode) {
        match self {
            Self::Reads(what) => (what, Mode::Read),
            Self::Writes(what) => (what, Mode::Write),
        }
    }
}

/// Another library's call, with its arguments.
pub(crate) struct ForeignCall {
    device: usize,
    ranges: Vec<((DevicePtr, usize), Mode)>,
}

impl ForeignCall {
    pub(crate) fn run(&self, state: &mut State, actor: Actor<'_>) -> Res {
        let actor = Actor { device: Some(self.device), ..actor };
        self.ranges.iter().try_for_each(|&((address, bytes), mode)| {
            state.touch(&actor, address.as_raw(), bytes as u64, mode).map(drop)
        })
    }
}

impl Machine {
    /// Like [`register_kernel`](Self::register_kernel), for a kernel that only uses the pointers
    /// among its parameters, which are counted from 0.
    ///
    /// A launch does not say how long an array is, so the stand-in uses the first byte of each. It
    /// passes over null pointers, and a first byte that is not committed. A tensor map counts as a
    /// pointer to its tensor.
    ///
    /// ```
    /// use cuda_test_utils::sim::Touch::{Reads, Writes};
    ///
    /// # let machine = cuda_test_utils::sim::Machine::new();
    /// // template <class T> __global__ void axpy(T a, const T* x, T* y, int n)
    /// machine.stand_in_for_kernel("axpy", [Reads(1), Writes(2)]);
    /// ```
    pub fn stand_in_for_kernel(&self, name: &str, params: impl IntoIterator<Item = Touch<usize>>) {
        let params = Vec::from_iter(params.into_iter().map(Touch::split));
        self.register_kernel(name, move |launch| {
            for &(index, mode) in &params {
                let address = launch.address(index);
                if address != 0 && !launch.is_placeholder(address) {
                    launch.touch::<u8>(address, 1, mode);
                }
            }
        });
    }

    /// Queues a stand-in for another library's call, which uses ranges given by address and size
    /// in bytes. On a capturing stream it becomes a node of the graph.
    ///
    /// Like that call, it orders nothing by itself.
    ///
    /// ```
    /// use cuda_test_utils::sim::Touch::{Reads, Writes};
    ///
    /// # let stream = cuda_test_utils::stream();
    /// # let Some(machine) = stream.rig().machine() else { return Ok(()) };
    /// let (a, mut c) = (stream.zeros::<f32>(16)?, stream.zeros::<f32>(16)?);
    /// let (a, c) = (stream.acquire(&a)?, stream.acquire_mut(&mut c)?);
    /// machine.stand_in_for_call("cublasSgemm", &stream, [Reads((a, 64)), Writes((c, 64))])?;
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// The stream is not this machine's, its capture is ruined, or its context is lost.
    pub fn stand_in_for_call(
        &self,
        name: &str,
        stream: &Stream,
        ranges: impl IntoIterator<Item = Touch<(DevicePtr, usize)>>,
    ) -> Result<()> {
        let (name, ranges) = (intern(name), Vec::from_iter(ranges.into_iter().map(Touch::split)));
        let code = stream.device().context().with_current(|| {
            serve(self.shared(), name, &mut |call| {
                // Handles repeat from one machine to the next, but only its own has a context here.
                call.current().map_err(|code| if is_lost(code) { code } else { INVALID_HANDLE })?;
                let lane = call.lane(stream.as_raw().addr())?;
                let work = ForeignCall { device: call.lane_device(lane)?, ranges: ranges.clone() };
                call.submit(lane, name, Work::Foreign(Arc::new(work)))
            })
        })?;
        let (kind, reason) = match code {
            SUCCESS => return Ok(()),
            CAPTURE_INVALIDATED | CAPTURE_IMPLICIT => (ErrorKind::Capture, "a capture is ruined"),
            code if is_lost(code) => (ErrorKind::ContextLost, "the context is lost"),
            _ => (ErrorKind::InvalidArgument, "this machine cannot use the stream here"),
        };
        Err(Error::new(kind, format!("the stand-in for {name} was refused: {reason}")))
    }
}

fn is_lost(code: cuda_sys::CUresult) -> bool {
    use super::code::{ILLEGAL_ADDRESS, LAUNCH_FAILED, LAUNCH_TIMEOUT};
    matches!(code, ILLEGAL_ADDRESS | LAUNCH_FAILED | LAUNCH_TIMEOUT)
}

impl State {
    /// What was registered for a kernel's symbol: under that symbol, or else under its C++ name,
    /// with its template arguments or else without.
    pub(crate) fn registered_kernel(&self, symbol: &str) -> Option<(&'static str, KernelBody)> {
        let found = self.kernels.get_key_value(symbol).or_else(|| {
            let options =
                DemangleOptions::new().no_params().no_return_type().hide_expression_literal_types();
            let name = Symbol::new(symbol).ok()?.demangle_with_options(&options).ok()?;
            let unspaced = |text: &str| text.replace(' ', "");
            let instance = self.kernels.iter().find(|(key, _)| unspaced(key) == unspaced(&name));
            instance.or_else(|| self.kernels.get_key_value(name.split('<').next()?))
        });
        let built_in =
            || (symbol == SETTER).then(|| (SETTER, Arc::new(set_condition) as KernelBody));
        found.map(|(&name, body)| (name, body.clone())).or_else(built_in)
    }
}
