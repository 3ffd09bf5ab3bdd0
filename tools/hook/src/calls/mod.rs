//! What happens to each call that the program makes.

mod arrays;
mod classes;
mod contexts;
mod graphs;
mod linear;
mod lookup;
mod ordered;
mod pointers;
mod virtual_memory;

use std::sync::{LazyLock, Mutex, OnceLock};

use cuda_core::driver::sys::{CUresult, CUstream, symbols};
use cuda_core::{Error, ErrorKind, MIB, Result};
pub(crate) use ordered::free_block;
use rustc_hash::FxHashMap;
pub(crate) use virtual_memory::has_imported;

use crate::attach::thunks::{self, Arguments};
use crate::contexts::PER_THREAD_STREAM;
use crate::failure::{code_of, contain_and_tell, refused, tell};
use crate::gate::{self, Class};
use crate::hook::Hook;
use crate::record::CallSite;
use crate::settings::Settings;
use crate::{attach, lock, process, sleep};

const SUCCESS: CUresult = CUresult::CUDA_SUCCESS;
/// What is made room for when the driver runs out of memory for a module, a stack or a graph.
const DRIVERS_NEED: usize = 512 * MIB;

static FUNCTIONS: [OnceLock<Function>; thunks::COUNT] = [const { OnceLock::new() }; thunks::COUNT];

/// It takes the place of the driver's function, whose arguments and rules it relies on.
type Handler = unsafe fn(&'static Hook, &Call<'_>) -> Result<()>;

#[derive(Clone, Copy)]
enum Route {
    /// Straight to the driver, once past the gate.
    Driver,
    Lookup,
    Start,
    /// It goes to the driver if the hook cannot start.
    Hook(Handler),
    /// It fails if the hook cannot start, unless no cap was asked for.
    Allocation(Handler),
    /// A version of one of those whose arguments we do not know.
    TooNew,
}

/// One of the driver's functions, behind one thunk.
struct Function {
    address: usize,
    /// Without the suffixes of its version and its default stream.
    name: &'static str,
    /// The 2 of `_v2`.
    version: u8,
    is_per_thread: bool,
    class: Class,
    route: Route,
}

/// One call to it.
struct Call<'a> {
    function: &'static Function,
    arguments: &'a Arguments,
    site: CallSite,
}

impl Call<'_> {
    /// # Safety
    /// As [`Arguments::get`].
    unsafe fn get<T: Copy>(&self, position: usize) -> T {
        // SAFETY: passed on to the caller.
        unsafe { self.arguments.get(position) }
    }

    /// # Safety
    /// That argument is a stream.
    unsafe fn stream(&self, position: usize) -> CUstream {
        // SAFETY: passed on to the caller.
        let stream: CUstream = unsafe { self.get(position) };
        if stream.is_null() && self.function.is_per_thread { PER_THREAD_STREAM } else { stream }
    }

    /// Lets the driver answer.
    fn forward(&self) -> Result<()> {
        self.forward_as(None)
    }

    /// Like [`Call::forward`], with one argument changed to another value that the function takes.
    fn forward_with(&self, position: usize, word: usize) -> Result<()> {
        self.forward_as(Some((position, word)))
    }

    fn forward_as(&self, change: Option<(usize, usize)>) -> Result<()> {
        // SAFETY: the program has called this function with these arguments.
        match unsafe { self.arguments.pass_to(self.function.address, change) } {
            SUCCESS => Ok(()),
            code => Err(refused(self.function.name, code)),
        }
    }
}

/// The thunk for the driver's function at `address`, which has or would have that exported name.
pub(crate) fn thunk_for(name: &str, address: usize) -> usize {
    static INDEXES: LazyLock<Mutex<FxHashMap<(String, usize), usize>>> =
        LazyLock::new(Mutex::default);
    let mut indexes = lock(&INDEXES);
    let next = indexes.len();
    let index = *indexes.entry((name.to_owned(), address)).or_insert(next);
    let Some(slot) = FUNCTIONS.get(index) else {
        tell(format_args!("the driver has over {} functions; stopping", thunks::COUNT));
        std::process::abort();
    };
    slot.get_or_init(|| {
        let versioned = name.strip_suffix("_ptsz").or_else(|| name.strip_suffix("_ptds"));
        let is_per_thread = versioned.is_some();
        let versioned = versioned.unwrap_or(name);
        let name = versioned.split('_').next().unwrap_or(versioned).to_owned().leak();
        let version = versioned.split_once("_v").and_then(|(_, it)| it.parse().ok()).unwrap_or(1);
        Function {
            address,
            name,
            version,
            is_per_thread,
            class: classes::of(name),
            route: route(name, versioned),
        }
    });
    thunks::address(index)
}

fn route(name: &str, versioned: &str) -> Route {
    use Route::{Allocation, Hook};
    let route = match name {
        "cuGetProcAddress" => Route::Lookup,
        "cuInit" => Route::Start,

        "cuDevicePrimaryCtxRetain" => Hook(contexts::retain_primary),
        "cuDevicePrimaryCtxRelease" | "cuDevicePrimaryCtxReset" => Hook(contexts::end_primary),
        "cuCtxCreate" => Hook(contexts::create),
        "cuCtxDestroy" | "cuCtxDetach" => Hook(contexts::destroy),
        "cuGreenCtxCreate" => Hook(contexts::create_green),
        "cuGreenCtxDestroy" => Hook(contexts::destroy_green),
        "cuCtxEnablePeerAccess" => Hook(contexts::enable_peer_access),
        "cuCtxSetLimit" => Allocation(contexts::set_limit),
        "cuDeviceTotalMem" => Hook(contexts::total_memory),
        "cuMemGetInfo" => Hook(contexts::memory_info),

        "cuMemAlloc" => Allocation(linear::allocate),
        "cuMemAllocPitch" => Allocation(linear::allocate_pitched),
        "cuMemAllocManaged" => Allocation(linear::allocate_managed),
        "cuMemFree" => Hook(linear::free),
        "cuIpcGetMemHandle" => Hook(linear::export),
        "cuIpcOpenMemHandle" => Hook(linear::open),
        "cuIpcCloseMemHandle" => Hook(linear::close),

        "cuMemGetAddressRange" => Hook(pointers::address_range),
        "cuPointerGetAttribute" => Hook(pointers::attribute),
        "cuPointerGetAttributes" => Hook(pointers::attributes),
        "cuPointerSetAttribute" => Hook(pointers::set_attribute),

        "cuMemAllocAsync" => Allocation(ordered::allocate),
        "cuMemAllocFromPoolAsync" => Allocation(ordered::allocate_from),
        "cuMemFreeAsync" => Hook(ordered::free),
        "cuMemPoolCreate" => Hook(ordered::create_pool),
        "cuMemPoolDestroy" => Hook(ordered::destroy_pool),
        "cuDeviceGetDefaultMemPool" | "cuDeviceGetMemPool" => Hook(ordered::pool_of_device),
        "cuMemGetDefaultMemPool" | "cuMemGetMemPool" => Hook(ordered::pool_of_location),
        "cuDeviceSetMemPool" => Hook(ordered::set_pool_of_device),
        "cuMemSetMemPool" => Hook(ordered::set_pool_of_location),
        "cuMemPoolGetAttribute" => Hook(ordered::pool_attribute),
        "cuMemPoolSetAttribute" => Hook(ordered::set_pool_attribute),
        "cuMemPoolTrimTo" => Hook(ordered::trim_pool),

        "cuMemCreate" => Allocation(virtual_memory::create),
        "cuMemRelease" => Hook(virtual_memory::release),
        "cuMemMap" => Hook(virtual_memory::map),
        "cuMemUnmap" => Hook(virtual_memory::unmap),
        "cuMemSetAccess" => Hook(virtual_memory::set_access),
        "cuMemRetainAllocationHandle" => Hook(virtual_memory::retain),
        "cuMemGetAllocationPropertiesFromHandle" => Hook(virtual_memory::properties),
        "cuMemExportToShareableHandle" => Hook(virtual_memory::share_handle::<1>),
        "cuMemGetHandleForAddressRange" => Hook(virtual_memory::share_range::<1>),
        "cuMemImportFromShareableHandle" | "cuMemPoolImportFromShareableHandle" => {
            Hook(virtual_memory::import)
        }
        "cuMulticastBindMem" if name == versioned => Hook(virtual_memory::share_handle::<2>),
        "cuMulticastBindAddr" if name == versioned => Hook(virtual_memory::share_range::<2>),
        "cuMulticastBindMem" | "cuLogicalEndpointBindMem" => {
            Hook(virtual_memory::share_handle::<3>)
        }
        "cuMulticastBindAddr" | "cuLogicalEndpointBindAddr" => {
            Hook(virtual_memory::share_range::<3>)
        }
        "cuMemMapArrayAsync" => Hook(virtual_memory::map_arrays),

        "cuArrayCreate" => Allocation(arrays::create_flat),
        "cuArray3DCreate" => Allocation(arrays::create),
        "cuMipmappedArrayCreate" => Allocation(arrays::create_mipmapped),
        "cuArrayDestroy" | "cuMipmappedArrayDestroy" => Hook(arrays::destroy),

        "cuStreamBeginCapture"
        | "cuStreamBeginCaptureToGraph"
        | "cuStreamBeginCaptureToCig"
        | "cuStreamBeginRecaptureToGraph" => Hook(graphs::begin_capture),
        "cuStreamEndCapture" | "cuStreamEndCaptureToCig" => Hook(graphs::end_capture),
        "cuStreamDestroy" => Hook(graphs::destroy_stream),
        "cuGraphAddMemAllocNode" => Allocation(graphs::add_allocation),
        "cuGraphAddNode" => Allocation(graphs::add_node),
        "cuGraphLaunch" | "cuGraphUpload" => Hook(graphs::launch),
        "cuGraphExecDestroy" => Hook(graphs::destroy_executable),
        "cuDeviceGraphMemTrim" => Hook(graphs::trim),
        _ => return Route::Driver,
    };
    // These had 32-bit addresses before CUDA 3.2, and no context of today takes those.
    const WIDENED: [&str; 8] = [
        "cuMemAlloc",
        "cuMemAllocPitch",
        "cuMemFree",
        "cuMemGetInfo",
        "cuDeviceTotalMem",
        "cuMemGetAddressRange",
        "cuArrayCreate",
        "cuArray3DCreate",
    ];
    match name == versioned {
        true if WIDENED.contains(&name) => Route::Driver,
        false if !symbols::ALL.iter().any(|symbol| symbol.name() == versioned) => Route::TooNew,
        _ => route,
    }
}

#[inline(always)]
pub(crate) fn dispatch(index: usize, arguments: &Arguments) -> CUresult {
    let Some(function) = FUNCTIONS[index].get() else { return CUresult::CUDA_ERROR_UNKNOWN };
    let call = || Call { function, arguments, site: CallSite::above(arguments.stack()) };
    if process::is_forked() {
        return in_forked_child(&call());
    }
    let pass = match gate::enter(function.class) {
        Ok(pass) => pass,
        Err(error) => return answer(|| Err(error)),
    };
    if !matches!(function.route, Route::Driver) && !pass.is_nested() {
        return answer(|| handle(function.route, &call()));
    }
    // SAFETY: the program has called this function with these arguments.
    match unsafe { arguments.pass_to(function.address, None) } {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY
            if function.class == Class::Work && !pass.is_nested() =>
        {
            try_again(&call())
        }
        code => code,
    }
}

/// Some calls would crash the driver there, and one that is checkpointed answers none.
#[cold]
fn in_forked_child(call: &Call<'_>) -> CUresult {
    if call.function.class <= Class::Monitor && !sleep::is_context_released() {
        answer(|| call.forward())
    } else {
        CUresult::CUDA_ERROR_NOT_INITIALIZED
    }
}

#[inline(never)]
fn answer(work: impl FnOnce() -> Result<()>) -> CUresult {
    contain_and_tell(work).map_or_else(|error| code_of(&error), |()| SUCCESS)
}

fn handle(route: Route, call: &Call<'_>) -> Result<()> {
    match route {
        Route::Driver => call.forward(),
        // SAFETY: the call is to `cuGetProcAddress`.
        Route::Lookup => unsafe { lookup::wrap(call) },
        Route::Start => {
            call.forward()?;
            // Allocations will fail with the same message.
            if let Err(error) = Hook::get() {
                tell(error);
            }
            Ok(())
        }
        Route::Hook(handler) | Route::Allocation(handler) => match Hook::get() {
            // SAFETY: the route was chosen by the function's name and version.
            Ok(hook) => unsafe { handler(hook, call) },
            Err(error) if matches!(route, Route::Allocation(_)) && !may_run_unhooked() => {
                Err(error)
            }
            Err(_) => call.forward(),
        },
        Route::TooNew => {
            let name = call.function.name;
            let message = format!(
                "the program uses a version of {name} that is newer than the hook; update Ferrule"
            );
            Err(Error::new(ErrorKind::NotSupported, message))
        }
    }
}

fn may_run_unhooked() -> bool {
    attach::check().is_err() && Settings::read().is_ok_and(|settings| !settings.needs_the_hook())
}

/// The driver takes memory of its own as it loads code and launches it.
#[cold]
fn try_again(call: &Call<'_>) -> CUresult {
    answer(|| {
        let hook = Hook::started().filter(|hook| !hook.contexts.is_any_capturing());
        match hook.and_then(|hook| Some((hook, hook.current_home().ok()?))) {
            Some((hook, home)) => {
                hook.with_room_for_driver(home.gpu, DRIVERS_NEED, || call.forward())
            }
            None => Err(refused(call.function.name, CUresult::CUDA_ERROR_OUT_OF_MEMORY)),
        }
    })
}
