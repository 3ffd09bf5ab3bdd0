//! The device that each test runs on.

use std::io::Write;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{array, io, process, thread};

use cuda_core::{Arena, Buffer, Device, Driver, ErrorKind, MemoryResource, Result, Stream};
use cuda_test_utils::Rig;
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::sim::Machine;

use crate::overlap::Breakpoint;
use crate::serving::OtherApi;
pub(crate) use crate::serving::when_awake;

pub(crate) const LEN: usize = 1024;
const DEADLOCK: Duration = Duration::from_secs(60);

/// A device whose driver calls can be paused. Make it first, so that it is dropped last.
pub(crate) struct Server {
    pub(crate) kernels: Kernels,
    pub(crate) device: Device,
    pub(crate) breakpoint: Arc<Breakpoint>,
    pub(crate) rig: Rig,
    _watchdog: Sender<()>,
}

impl Server {
    pub(crate) fn start() -> Result<Self> {
        Self::on(cuda_test_utils::rig())
    }

    pub(crate) fn with_two_devices() -> Result<Self> {
        Self::on(Rig::simulated(Machine::builder().devices(2).build()))
    }

    pub(crate) fn on(rig: Rig) -> Result<Self> {
        let breakpoint = Arc::<Breakpoint>::default();
        let api = rig.driver().api().clone().with_interceptor(breakpoint.clone());
        // SAFETY: the table is the rig's, with every call passed on.
        let driver = unsafe { Driver::from_api(api)? };
        let rigs_driver = rig.driver().clone();
        driver.set_drop_hook(move |error| rigs_driver.report_drop_error(error));
        let device = Device::open_with(&driver, 0)?;
        let kernels = Kernels::load_on(&rig, &device)?;
        warm_up(&device, &kernels)?;
        Ok(Self { kernels, device, breakpoint, rig, _watchdog: watchdog() })
    }

    pub(crate) fn second_device(&self) -> Result<Device> {
        Device::open_with(self.device.driver(), 1)
    }

    pub(crate) fn streams<const N: usize>(&self) -> [Stream; N] {
        array::from_fn(|_| self.device.new_stream().unwrap())
    }

    pub(crate) fn arena(&self) -> Result<Arena> {
        Arena::builder(&self.device).build()
    }

    /// `None`, and a note of the skip, on a GPU without Vulkan's loader.
    pub(crate) fn other_api(&self, threads: usize) -> Option<OtherApi> {
        let other_api = OtherApi::new(&self.rig, threads);
        match (&other_api, self.rig.machine()) {
            (None, _) => cuda_test_utils::skip("the steps that need Vulkan"),
            // Vulkan keeps descriptors of the same device file.
            (Some(_), None) => self.rig.allow_leaks(),
            (Some(_), Some(_)) => {}
        }
        other_api
    }

    pub(crate) fn count_of(&self, call: &str) -> usize {
        self.rig.calls().count_of(call)
    }
}

/// On a real GPU, a kernel's first launch waits for the device, and so for any latch. That goes for
/// the driver's own kernels too.
fn warm_up(device: &Device, kernels: &Kernels) -> Result<()> {
    let stream = device.new_stream()?;
    let (zeros, mut sums) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
    stream.fill(&mut sums, 1)?;
    stream.copy(&zeros, &mut sums)?;
    kernels.add_constant(&stream, &mut sums, 1)?;
    kernels.add_pairs(&stream, &zeros, &zeros, &mut sums)?;
    stream.synchronize()
}

/// Ends the process unless the result is dropped in time. A deadlocked test cannot unwind.
fn watchdog() -> Sender<()> {
    let (running, ended) = mpsc::channel();
    let test = thread::current();
    thread::spawn(move || {
        if ended.recv_timeout(DEADLOCK) == Err(RecvTimeoutError::Timeout) {
            _ = writeln!(io::stderr(), "{} is deadlocked", test.name().unwrap_or("a test"));
            process::exit(1);
        }
    });
    running
}

pub(crate) fn filled(
    resource: &impl MemoryResource,
    stream: &Stream,
    len: usize,
    value: u32,
) -> Result<Buffer<u32>> {
    let mut buffer = resource.alloc(stream, len)?;
    stream.fill(&mut buffer, value).map(|()| buffer)
}

pub(crate) fn unless_asleep<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::Asleep => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// The value that all of the words have.
#[track_caller]
pub(crate) fn sole_value(words: &[u32]) -> u32 {
    // Comparing slices is quick even in a debug build.
    if words[1..] != words[..words.len() - 1] {
        let at = words.iter().position(|&word| word != words[0]).unwrap();
        panic!("torn data: {} at word 0, but {} at word {at}", words[0], words[at]);
    }
    words[0]
}
