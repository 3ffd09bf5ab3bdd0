//! What a registered kernel sees while it runs.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytemuck::Pod;
use cuda_sys::CUresult;

use super::FindingKind;
use super::call::{Inside, inside};
use super::code::{ILLEGAL_ADDRESS, LAUNCH_FAILED, Res};
use super::driver::attributes::MULTIPROCESSORS;
use super::driver::graphics::array::Level;
use super::driver::graphics::texture::Texture;
use super::model::access::Actor;
use super::model::block::Piece;
use super::model::history::Mode;
use super::model::state::State;

pub(crate) type KernelBody = Arc<dyn Fn(&mut Launch<'_>) + Send + Sync>;

#[derive(Clone, Copy)]
pub(crate) struct Geometry {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) cluster: [u32; 3],
    pub(crate) shared_memory: u32,
}

/// A kernel with its arguments.
pub(crate) struct KernelCall {
    /// The bytes that each thread needs.
    pub(crate) stack: usize,
    pub(crate) body: KernelBody,
    pub(crate) function: usize,
    pub(crate) module: usize,
    pub(crate) device: usize,
    pub(crate) green: Option<usize>,
    pub(crate) geometry: Geometry,
    pub(crate) params: Vec<Vec<u8>>,
}

impl KernelCall {
    pub(crate) fn run(&self, state: &mut State, actor: Actor<'_>) -> Res {
        let name = actor.label;
        if !state.modules.contains_key(&self.module) {
            let message = format!("the kernel {name} runs after its module was unloaded");
            state.report(FindingKind::UseAfterFree, None, message);
            return Err(LAUNCH_FAILED);
        }
        if self.green.is_some_and(|green| !state.greens.contains_key(&green)) {
            let message = format!("the kernel {name} runs after its green context was destroyed");
            state.report(FindingKind::UseAfterFree, None, message);
            return Err(LAUNCH_FAILED);
        }
        let actor = Actor { device: Some(self.device), ..actor };
        let mut launch = Launch { call: self, state, actor, fault: None };
        let body = AssertUnwindSafe(|| (self.body)(&mut launch));
        let outcome = inside(Inside::Kernel, || catch_unwind(body));
        match (launch.fault, outcome) {
            (Some(fault), _) => Err(fault),
            (None, Ok(())) => Ok(()),
            (None, Err(payload)) => {
                state.report(FindingKind::Panic, None, describe_panic(name, &*payload));
                Err(LAUNCH_FAILED)
            }
        }
    }
}

pub(crate) fn describe_panic(place: &str, payload: &(dyn Any + Send)) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied());
    format!("{place} panicked: {}", text.unwrap_or("no message"))
}

/// One launch of a kernel given to [`Machine::register_kernel`](super::Machine::register_kernel).
///
/// Every read and write is checked for races. One that the device could not make is a finding
/// and a fault: from then on reads give zeros and writes do nothing.
pub struct Launch<'a> {
    call: &'a KernelCall,
    state: &'a mut State,
    actor: Actor<'a>,
    fault: Option<CUresult>,
}

impl Launch<'_> {
    /// The argument at `index`. A pointer is a `u64`.
    ///
    /// # Panics
    ///
    /// If the kernel's PTX has no such parameter, or declares another size for it.
    #[track_caller]
    pub fn param<T: Pod>(&self, index: usize) -> T {
        let params = &self.call.params;
        assert!(index < params.len(), "no parameter {index}: the kernel has {}", params.len());
        let (declared, asked) = (params[index].len(), size_of::<T>());
        assert!(declared == asked, "parameter {index} has {declared} bytes, not {asked}");
        bytemuck::pod_read_unaligned(&params[index])
    }

    /// The address in the argument at `index`, which is a pointer or a tensor map.
    ///
    /// # Panics
    ///
    /// If it is of another size.
    #[track_caller]
    pub fn address(&self, index: usize) -> u64 {
        match self.call.params.get(index).map(Vec::len) {
            Some(128) => self.param::<[u64; 16]>(index)[0],
            _ => self.param(index),
        }
    }

    /// The multiprocessors that it may run on, as `%smid` numbers them.
    pub fn multiprocessors(&self) -> Vec<u32> {
        let green = self.call.green.and_then(|green| self.state.greens.get(&green));
        green.map_or_else(|| (0..MULTIPROCESSORS).collect(), |it| it.multiprocessors.to_vec())
    }

    /// The number of blocks in each dimension.
    pub fn grid(&self) -> [u32; 3] {
        self.call.geometry.grid
    }

    /// The number of threads in each dimension of a block.
    pub fn block(&self) -> [u32; 3] {
        self.call.geometry.block
    }

    /// The number of blocks in each dimension of a cluster.
    pub fn cluster(&self) -> [u32; 3] {
        self.call.geometry.cluster
    }

    /// The number of threads in the whole grid.
    pub fn threads(&self) -> usize {
        let extents = self.grid().into_iter().chain(self.block());
        extents.fold(1, |total, extent| total.saturating_mul(extent as usize))
    }

    /// The bytes of dynamic shared memory for each block.
    pub fn shared_memory(&self) -> usize {
        self.call.geometry.shared_memory as usize
    }

    /// The address of a variable in the kernel's module, if there is one by that name.
    pub fn global(&self, name: &str) -> Option<u64> {
        Some(self.state.modules.get(&self.call.module)?.globals.get(name)?.start)
    }

    /// Reads `len` elements at `address`.
    pub fn read<T: Pod>(&mut self, address: u64, len: usize) -> Vec<T> {
        let pieces = self.touch::<T>(address, len, Mode::Read);
        let mut values = vec![T::zeroed(); len];
        let mut rest: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        for piece in pieces {
            self.fault = self.fault.or(piece.read(rest).err());
            rest = &mut rest[piece.len()..];
        }
        values
    }

    /// Writes `values` at `address`.
    pub fn write<T: Pod>(&mut self, address: u64, values: &[T]) {
        let mut rest: &[u8] = bytemuck::cast_slice(values);
        for piece in self.touch::<T>(address, values.len(), Mode::Write) {
            self.fault = self.fault.or(piece.write(rest).err());
            rest = &rest[piece.len()..];
        }
    }

    /// Loses the context, as a wild pointer would: later calls on it give
    /// `CUDA_ERROR_ILLEGAL_ADDRESS`. A fault made on purpose is not a finding.
    pub fn fault(&mut self) {
        self.fault.get_or_insert(ILLEGAL_ADDRESS);
    }

    pub(crate) fn set_condition(&mut self, handle: u64, value: u32) {
        match self.state.conditions.get_mut(&handle) {
            Some(condition) => condition.value = value,
            None => self.fault(),
        }
    }

    /// A texture or surface object, and the levels that it may name. `None` after a fault.
    pub(crate) fn use_texture(
        &mut self,
        handle: usize,
    ) -> Option<(Texture, &BTreeMap<usize, Level>)> {
        if let Err(fault) = self.state.use_object(handle, self.actor.point.stamp, self.actor.label)
        {
            self.fault.get_or_insert(fault);
            return None;
        }
        let texture = self.state.graphics.textures.get(&handle).cloned();
        let Some(texture) = texture.filter(|it| it.device == self.call.device) else {
            self.refuse_texture("that is not of its device");
            return None;
        };
        Some((texture, &self.state.graphics.levels))
    }

    pub(crate) fn refuse_texture(&mut self, problem: &str) {
        let message = format!("{} uses a texture or surface {problem}", self.actor.label);
        self.state.report(FindingKind::IllegalAccess, None, message);
        self.fault();
    }

    pub(crate) fn is_placeholder(&self, address: u64) -> bool {
        self.state.is_placeholder(address)
    }

    pub(crate) fn touch<T>(&mut self, address: u64, len: usize, mode: Mode) -> Vec<Piece> {
        if self.fault.is_some() {
            return Vec::new();
        }
        let bytes = len.saturating_mul(size_of::<T>()) as u64;
        let pieces = self.state.touch(&self.actor, address, bytes, mode);
        pieces.inspect_err(|&fault| self.fault = Some(fault)).unwrap_or_default()
    }
}

impl fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch")
            .field("kernel", &self.actor.label)
            .field("grid", &self.grid())
            .field("block", &self.block())
            .finish_non_exhaustive()
    }
}
