//! Bare driver calls, as a program makes them.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::without_provenance_mut;
use std::sync::Arc;

use cuda_core::driver::sys::{CUresult, CUstream, CUstreamCaptureMode, MissingSymbol};
use cuda_core::driver::{Mapping, PhysicalMemory, PhysicalProperties, Reservation};
use cuda_core::{Access, Device, Driver, HandleTypes, Location, Stream};

pub(crate) const LEGACY: Raw = Raw(0);
pub(crate) const PER_THREAD: Raw = Raw(2);
pub(crate) const SUCCESS: CUresult = CUresult::CUDA_SUCCESS;
pub(crate) const OUT_OF_MEMORY: CUresult = CUresult::CUDA_ERROR_OUT_OF_MEMORY;
pub(crate) const CAP: &[(&str, &str)] = &[("FERRULE_CAP", "64MiB")];
/// How many words of a block are written and checked.
const WORDS: usize = 64;

/// Calls the driver by name, and gives its code. Only a bad address or handle could do harm.
macro_rules! cu {
    ($name:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: each test passes what it has made.
        unsafe { $crate::program::driver().api().$name($($argument),*) }.unwrap()
    };
}
pub(crate) use cu;

/// A stream's handle.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Raw(usize);

impl From<&Stream> for Raw {
    fn from(stream: &Stream) -> Self {
        Self(stream.as_raw().addr())
    }
}

pub(crate) fn driver() -> Driver {
    Driver::load().unwrap()
}

#[track_caller]
pub(crate) fn succeeds(outcome: Result<CUresult, MissingSymbol>) {
    assert_eq!(outcome.unwrap(), SUCCESS);
}

/// Opens a device, and makes it this thread's.
pub(crate) fn open(ordinal: usize) -> Device {
    let device = Device::open(ordinal).unwrap();
    // SAFETY: the context is live, and the leaked handle keeps it so.
    succeeds(unsafe { driver().api().cuCtxSetCurrent(device.context().as_raw()) });
    std::mem::forget(device.clone());
    device
}

pub(crate) fn live() -> usize {
    ferrule_hook::stats(0).map_or(0, |stats| stats.live)
}

pub(crate) fn reserved() -> usize {
    ferrule_hook::stats(0).map_or(0, |stats| stats.reserved)
}

/// Gives the hook a command as C does, and returns its reply.
pub(crate) fn command(line: &str) -> String {
    unsafe extern "C" {
        fn ferrule_hook_command(line: *const c_char, reply: *mut c_char, capacity: usize) -> c_int;
    }
    let (line, mut reply) = (CString::new(line).unwrap(), [0; 4096]);
    // SAFETY: the reply has that much room, and is terminated.
    unsafe {
        ferrule_hook_command(line.as_ptr(), reply.as_mut_ptr(), reply.len());
        CStr::from_ptr(reply.as_ptr()).to_str().unwrap().to_owned()
    }
}

pub(crate) fn is_asleep() -> bool {
    command("stats").contains(r#""asleep":true"#)
}

pub(crate) fn try_malloc(bytes: usize) -> Result<u64, CUresult> {
    let mut address = 0;
    match cu!(cuMemAlloc_v2(&mut address, bytes)) {
        SUCCESS => Ok(address),
        code => Err(code),
    }
}

#[track_caller]
pub(crate) fn malloc(bytes: usize) -> u64 {
    try_malloc(bytes).unwrap()
}

/// The program's own virtual memory on device 0.
pub(crate) fn physical(
    bytes: usize,
    types: HandleTypes,
) -> cuda_core::driver::Result<Arc<PhysicalMemory>> {
    let context = driver().device(0)?.primary_context()?;
    let properties = PhysicalProperties::new(Location::Device(context.device().id()));
    PhysicalMemory::create(&context, bytes, &properties.handle_types(types)).map(Arc::new)
}

pub(crate) fn map(memory: &Arc<PhysicalMemory>, access: Access) -> Mapping {
    let range = Reservation::reserve(memory.context(), memory.size(), 0, None).unwrap();
    let mapping = Mapping::map(&Arc::new(range), 0, memory).unwrap();
    mapping.set_access(&[(Location::Device(memory.context().device().id()), access)]).unwrap();
    mapping
}

impl Raw {
    pub(crate) fn handle(self) -> CUstream {
        without_provenance_mut(self.0)
    }

    pub(crate) fn try_alloc(self, bytes: usize) -> Result<u64, CUresult> {
        let mut address = 0;
        // uncapped-pool-ok: the hook serves it, and the process is the test's own
        match cu!(cuMemAllocAsync(&mut address, bytes, self.handle())) {
            SUCCESS => Ok(address),
            code => Err(code),
        }
    }

    #[track_caller]
    pub(crate) fn alloc(self, bytes: usize) -> u64 {
        self.try_alloc(bytes).unwrap()
    }

    #[track_caller]
    pub(crate) fn free(self, address: u64) {
        assert_eq!(cu!(cuMemFreeAsync(address, self.handle())), SUCCESS);
    }

    pub(crate) fn fill(self, address: u64, value: u32) {
        // SAFETY: the tests' blocks hold that many words.
        succeeds(unsafe { driver().api().cuMemsetD32Async(address, value, WORDS, self.handle()) });
    }

    pub(crate) fn copy(self, from: u64, to: u64) {
        // SAFETY: as above.
        succeeds(unsafe {
            driver().api().cuMemcpyDtoDAsync_v2(to, from, 4 * WORDS, self.handle())
        });
    }

    pub(crate) fn synchronize(self) {
        // SAFETY: the stream is live.
        succeeds(unsafe { driver().api().cuStreamSynchronize(self.handle()) });
    }

    #[track_caller]
    pub(crate) fn assert_holds(self, address: u64, value: u32) {
        assert_eq!(self.read(address), [value; WORDS]);
    }

    pub(crate) fn read(self, address: u64) -> [u32; WORDS] {
        let mut words = [0u32; WORDS];
        let (target, stream) = (words.as_mut_ptr().cast(), self.handle());
        // SAFETY: both hold that many words, and the copy is waited for.
        succeeds(unsafe {
            driver().api().cuMemcpyDtoHAsync_v2(target, address, 4 * WORDS, stream)
        });
        self.synchronize();
        words
    }

    /// Captures `work` in global mode, and returns what launches the graph.
    pub(crate) fn capture(self, work: impl FnOnce()) -> Box<dyn Fn(Raw)> {
        let launch = self.try_capture(work);
        Box::new(move |on| assert_eq!(launch(on), SUCCESS))
    }

    pub(crate) fn try_capture(self, work: impl FnOnce()) -> Box<dyn Fn(Raw) -> CUresult> {
        let (driver, mode) = (driver(), CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL);
        let (mut graph, mut executable) = Default::default();
        // SAFETY: the stream is live, and the rest is writable.
        unsafe {
            succeeds(driver.api().cuStreamBeginCapture_v2(self.handle(), mode));
            work();
            succeeds(driver.api().cuStreamEndCapture(self.handle(), &mut graph));
            succeeds(driver.api().cuGraphInstantiateWithFlags(&mut executable, graph, 0));
        }
        Box::new(move |on| cu!(cuGraphLaunch(executable, on.handle())))
    }
}
