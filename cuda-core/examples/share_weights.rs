//! One process holds a checkpoint. Workers attach to its tensors by name and read-only, are killed, and
//! come back without a reload.

use std::process::ExitCode;

fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    let outcome = linux::run();
    #[cfg(not(target_os = "linux"))]
    let outcome: Result<(), _> = Err("sharing between processes needs Linux");

    outcome.map_or_else(
        |error| {
            eprintln!("share_weights: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

#[cfg(target_os = "linux")]
mod linux {
    use std::collections::BTreeMap;
    use std::error::Error;
    use std::io::{self, BufRead, BufReader, Read, Write};
    use std::num::{NonZeroU8, NonZeroU32};
    use std::os::fd::{AsFd, OwnedFd};
    use std::os::unix::net::UnixStream;
    use std::path::Path;
    use std::process::{Child, Command};
    use std::time::{Duration, Instant};

    use clap::Parser;
    use cuda_core::safetensors::{Dtype, Tensor, Weights};
    use cuda_core::share::Export;
    use cuda_core::{HandleTypes, MIB, Stream};
    use cuda_test_utils::TestDriver;
    use cuda_test_utils::kernels::{Kernels, pattern};
    use safetensors::tensor::TensorView;

    type Result<T> = std::result::Result<T, Box<dyn Error>>;

    const LAYERS: u32 = 4;
    const COLUMNS: usize = 1024;

    /// Holds weights on the GPU, and shares them with workers that it kills and restarts.
    #[derive(Parser)]
    struct Options {
        /// The size of the weights.
        #[arg(long, default_value = "16")]
        mib: NonZeroU32,
        /// How many workers run at once.
        #[arg(long, default_value = "2")]
        workers: NonZeroU8,
        /// How many times each is killed and started again.
        #[arg(long, default_value = "1")]
        restarts: u8,
        /// Be a worker, with the holder's socket as standard input.
        #[arg(long, hide = true)]
        worker: bool,
    }

    /// Dropping it kills the process, which gets no chance to clean up.
    struct Worker {
        process: Child,
        socket: UnixStream,
    }

    pub(crate) fn run() -> Result<()> {
        let (options, driver) = (Options::parse(), TestDriver::from_env()?);
        if options.worker { work(&driver) } else { hold(&driver, &options) }
    }

    fn hold(driver: &TestDriver, options: &Options) -> Result<()> {
        println!("{}", driver.describe()?);
        let (stream, kernels) = (driver.open(0)?.new_stream()?, Kernels::load(driver)?);
        let file = tempfile::NamedTempFile::new()?;
        save_model(file.path(), options.mib.get() as usize * MIB)?;
        let mut weights = Weights::builder(stream.device())
            .exportable(HandleTypes::FILE_DESCRIPTOR)
            .load(&file)?;
        // No worker needs it.
        file.close()?;
        let export = weights.export()?;
        println!("loaded {} MiB of weights", options.mib);

        let mut workers = Vec::new();
        for index in 0..options.workers.get() {
            workers.push(Worker::start(usize::from(index), &export)?);
        }
        for _ in 0..options.restarts {
            for index in 0..workers.len() {
                drop(workers.remove(index));
                println!("worker {index}: killed");
                workers.insert(index, Worker::start(index, &export)?);
            }
        }
        drop(workers);
        verify(&stream, &kernels, weights.tensors())?;
        println!("the weights were loaded once, and are intact");
        Ok(())
    }

    fn work(driver: &TestDriver) -> Result<()> {
        let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let export = Export::receive(&socket)?;
        let device = export.open_device(driver.driver())?;
        let (stream, kernels) = (device.new_stream()?, Kernels::load_on(driver, &device)?);

        let start = Instant::now();
        let tensors = export.import_weights(&stream)?;
        let time = match driver.machine() {
            None => format!(" in {:.1?}", start.elapsed()),
            Some(_) => String::new(),
        };
        verify(&stream, &kernels, &tensors)?;
        let name = name_of(0);
        let shape = tensors[&name].shape();
        writeln!(socket, "attached{time}, and verified {LAYERS} tensors; {name} is {shape:?}")?;
        // A real worker would serve requests here. This one lasts until the holder goes.
        socket.read_to_end(&mut Vec::new())?;
        Ok(())
    }

    fn name_of(layer: u32) -> String {
        format!("layers.{layer}.weight")
    }

    /// Each layer is a matrix with a pattern of its own.
    fn save_model(path: &Path, bytes: usize) -> Result<()> {
        let words = bytes / LAYERS as usize / size_of::<u32>();
        let words_of = |layer| Vec::from_iter((0..words).map(|index| pattern(layer, index)));
        let layers = Vec::from_iter((0..LAYERS).map(words_of));
        let mut tensors = Vec::new();
        for (data, layer) in layers.iter().zip(0..) {
            let shape = vec![words / COLUMNS, COLUMNS];
            let view = TensorView::new(Dtype::U32, shape, bytemuck::cast_slice(data))?;
            tensors.push((name_of(layer), view));
        }
        Ok(safetensors::serialize_to_file(tensors, None, path)?)
    }

    fn verify(
        stream: &Stream,
        kernels: &Kernels,
        tensors: &BTreeMap<String, Tensor>,
    ) -> Result<()> {
        for layer in 0..LAYERS {
            let name = name_of(layer);
            let tensor = tensors.get(&name).ok_or_else(|| format!("{name} is missing"))?;
            let wrong = kernels.mismatches(stream, &tensor.elements::<u32>()?, layer)?;
            if wrong > 0 {
                return Err(format!("{wrong} words of {name} are wrong").into());
            }
        }
        Ok(())
    }

    impl Worker {
        fn start(index: usize, weights: &Export) -> Result<Self> {
            let (socket, theirs) = UnixStream::pair()?;
            let program = std::env::current_exe()?;
            let process =
                Command::new(program).arg("--worker").stdin(OwnedFd::from(theirs)).spawn()?;
            let worker = Self { process, socket };
            worker.socket.set_read_timeout(Some(Duration::from_secs(120)))?;
            weights.send(&worker.socket)?;

            let mut report = String::new();
            if BufReader::new(&worker.socket).read_line(&mut report)? == 0 {
                return Err(format!("worker {index} ended before it was ready").into());
            }
            print!("worker {index}: {report}");
            Ok(worker)
        }
    }

    impl Drop for Worker {
        fn drop(&mut self) {
            _ = self.process.kill();
            _ = self.process.wait();
        }
    }
}
