//! The workers, and the memory that they share.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use cuda_core::safetensors;
use cuda_core::{Arena, Device, HostBackup, PagePool, SleepContents};
use cuda_test_utils::TestDriver;

use super::Result;
use super::config::Config;
use super::math::Kernels;
use super::model::Model;
use super::requests::{Request, Response};
use super::weights::Weights;
use super::worker::Worker;

/// Where the weights come from. Each has a folder with the model's config.json.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Folder(&'a Path),
    #[cfg(target_os = "linux")]
    Holder {
        folder: &'a Path,
        socket: &'a Path,
    },
}

enum WeightMemory {
    Seeded(Arena, HostBackup),
    Loaded(safetensors::Weights),
    /// It is the holder's, so it does not sleep.
    #[cfg(target_os = "linux")]
    Attached,
}

pub(crate) struct Server {
    pub(crate) workers: Vec<Worker>,
    pub(crate) model: Model,
    weights: WeightMemory,
    pub(crate) pages: PagePool,
    pub(crate) device: Device,
    driver: TestDriver,
}

fn weights_from(device: &Device, source: Source<'_>) -> Result<(Weights, WeightMemory)> {
    let stream = device.new_stream()?;
    let config_in = |folder: &Path| Config::read(&folder.join("config.json"));
    let (config, tensors, memory) = match source {
        Source::Folder(folder) => {
            let config = config_in(folder)?;
            let loaded = safetensors::Weights::builder(device).load(folder)?;
            (config, loaded.tensors().clone(), WeightMemory::Loaded(loaded))
        }
        #[cfg(target_os = "linux")]
        Source::Holder { folder, socket } => {
            (config_in(folder)?, super::holder::attach(&stream, socket)?, WeightMemory::Attached)
        }
    };
    Ok((Weights::named(&stream, config, tensors)?, memory))
}

fn seeded_weights(device: &Device, config: Config) -> Result<(Weights, WeightMemory)> {
    let arena = Arena::builder(device).label("weights").build()?;
    let weights = Weights::seeded(&device.new_stream()?, &arena, config)?;
    let backup = HostBackup::new(device, device.memory_info()?.total);
    Ok((weights, WeightMemory::Seeded(arena, backup)))
}

impl Server {
    /// One with no workers yet. With no source, the weights are seeded.
    pub(crate) fn new(driver: &TestDriver, source: Option<Source<'_>>) -> Result<Self> {
        let device = driver.open(0)?;
        let (weights, memory) = match (source, driver.machine()) {
            (Some(source), _) => weights_from(&device, source)?,
            (None, None) => seeded_weights(&device, Config::GPT2)?,
            (None, Some(_)) => seeded_weights(&device, Config::TINY)?,
        };
        let model = Model { weights, kernels: Kernels::new(driver, &device)? };
        let cap = device.memory_info()?.free / 2;
        let pages = PagePool::builder(&device).cap(cap).label("KV cache").build()?;
        let driver = driver.clone();
        Ok(Self { workers: Vec::new(), model, weights: memory, pages, device, driver })
    }

    pub(crate) fn add_worker(&mut self, largest_batch: usize) -> Result<()> {
        let Self { driver, device, model, pages, .. } = &*self;
        let mut worker = Worker::new(driver, device, model, pages, largest_batch)?;
        worker.capture(model)?;
        self.workers.push(worker);
        Ok(())
    }

    /// The responses, in the order of the requests.
    pub(super) fn serve(&mut self, requests: &[Request]) -> Result<Vec<Response>> {
        let (model, taken) = (&self.model, AtomicUsize::new(0));
        let next_request = || requests.get(taken.fetch_add(1, Ordering::Relaxed));
        let mut responses = Vec::new();
        thread::scope(|scope| {
            let workers = self.workers.iter_mut();
            let threads =
                workers.map(|worker| scope.spawn(move || worker.serve(model, next_request)));
            Vec::from_iter(threads).into_iter().try_for_each(|thread| -> Result<()> {
                responses.extend(thread.join().map_err(|_| "a worker panicked")??);
                Ok(())
            })
        })?;
        responses.sort_by_key(|response| response.id);
        Ok(responses)
    }

    /// Gives the device's memory to whoever needs it next. The graphs stay as they are.
    pub(super) fn sleep(&mut self) -> Result<()> {
        match &mut self.weights {
            // They are frozen, so only the first sleep copies them.
            WeightMemory::Seeded(arena, backup) => arena.sleep_to(backup)?,
            // The wake reads their file again.
            WeightMemory::Loaded(weights) => weights.sleep(SleepContents::Discard)?,
            #[cfg(target_os = "linux")]
            WeightMemory::Attached => {}
        }
        // Between rounds, nothing else holds anything that is needed again.
        self.pages.sleep(SleepContents::Discard)?;
        self.device.arena()?.sleep(SleepContents::Discard)?;
        Ok(self.workers.iter().try_for_each(|worker| worker.temporaries.sleep())?)
    }

    pub(super) fn wake(&mut self) -> Result<()> {
        match &mut self.weights {
            WeightMemory::Seeded(arena, _) => arena.wake()?,
            WeightMemory::Loaded(weights) => weights.wake()?,
            #[cfg(target_os = "linux")]
            WeightMemory::Attached => {}
        }
        self.pages.wake()?;
        self.device.arena()?.wake()?;
        Ok(self.workers.iter().try_for_each(|worker| worker.temporaries.wake())?)
    }
}
