//! A small GPT-2 server: shared weights, continuous batching, a paged KV cache, a graph for each
//! batch size with cuBLAS inside, and sleep between rounds. It takes and gives token ids.

pub(crate) mod config;
#[cfg(target_os = "linux")]
pub(crate) mod holder;
pub(crate) mod math;
pub(crate) mod model;
pub(crate) mod prompts;
pub(crate) mod requests;
pub(crate) mod server;
pub(crate) mod text;
pub(crate) mod weights;
pub(crate) mod worker;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use cuda_core::MIB;
use cuda_test_utils::TestDriver;
use requests::Request;
use server::{Server, Source};

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// Serves GPT-2. With no GPU it runs its plumbing on the simulator.
#[derive(Parser)]
pub(crate) struct Options {
    /// A Hugging Face folder, with config.json and model.safetensors. Without it, weights are seeded.
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
    /// Serve nothing: load the model, and give it to the servers that attach to this Unix socket.
    #[cfg(target_os = "linux")]
    #[arg(long, value_name = "SOCKET", requires = "model", conflicts_with = "attach")]
    hold: Option<PathBuf>,
    /// Stop holding once this many servers have attached. They keep the weights.
    #[cfg(target_os = "linux")]
    #[arg(long, value_name = "COUNT", requires = "hold")]
    clients: Option<NonZeroUsize>,
    /// Take the weights from the holder at this socket. Of the model's folder, only config.json is read.
    #[cfg(target_os = "linux")]
    #[arg(long, value_name = "SOCKET", requires = "model")]
    attach: Option<PathBuf>,
    /// Token ids: a line, or a list in brackets, for each prompt. Without it, prompts are seeded.
    #[arg(long, value_name = "FILE")]
    requests: Option<PathBuf>,
    /// How many prompts to seed.
    #[arg(long, default_value = "100", conflicts_with = "requests")]
    count: NonZeroUsize,
    /// How many tokens to add to each prompt.
    #[arg(long, default_value = "16")]
    new_tokens: NonZeroUsize,
    #[arg(long, default_value = "2")]
    workers: NonZeroUsize,
    /// The most requests that a worker has in one step.
    #[arg(long, default_value = "35", value_parser = clap::value_parser!(u16).range(1..=1024))]
    batch: u16,
    /// How many times to serve all the requests. It sleeps between them.
    #[arg(long, default_value = "2")]
    rounds: NonZeroUsize,
    /// Write the logits of each request's last token here, as f32, round after round.
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let driver = TestDriver::from_env().map_err(Into::into);
    if let Err(error) = driver.and_then(|driver| run(&options, &driver, &mut std::io::stdout())) {
        eprintln!("serve: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

pub(crate) fn run(options: &Options, driver: &TestDriver, out: &mut impl Write) -> Result<()> {
    writeln!(out, "{}", driver.describe()?)?;
    let is_real = driver.machine().is_none();
    if !is_real {
        writeln!(out, "Only the plumbing runs: nothing is computed, so there are no results.")?;
    }
    #[cfg(target_os = "linux")]
    if let Some((folder, socket)) = options.model.as_ref().zip(options.hold.as_ref()) {
        let clients = options.clients.map_or(usize::MAX, NonZeroUsize::get);
        return holder::hold(&driver.open(0)?, folder, socket, clients, out);
    }
    let mut server = Server::new(driver, source(options))?;
    let requests = requests(options, &server)?;
    let create =
        |path: &PathBuf| File::create(path).map_err(|it| format!("{}: {it}", path.display()));
    let logits = options.logits.as_ref().filter(|_| is_real).map(create).transpose()?;
    let mut logits = logits.map(BufWriter::new);
    for _ in 0..options.workers.get() {
        server.add_worker(options.batch.into())?;
    }

    for round in 1..=options.rounds.get() {
        if round > 1 {
            server.sleep()?;
            writeln!(out, "\nasleep: {}", server.device.memory_report()?)?;
            server.wake()?;
        }
        let start = Instant::now();
        let responses = server.serve(&requests)?;
        let seconds = start.elapsed().as_secs_f64();
        writeln!(out, "\nround {round}: {} requests", responses.len())?;
        if is_real {
            let shown = if options.requests.is_some() { responses.len() } else { 3 };
            for response in responses.iter().take(shown) {
                writeln!(out, "request {}: {:?}", response.id, response.tokens)?;
            }
            let tokens: usize = responses.iter().map(|response| response.tokens.len()).sum();
            let (rate, each) = (tokens as f64 / seconds, 1e3 * seconds / responses.len() as f64);
            writeln!(out, "{rate:.0} new tokens a second, {each:.3} ms a request")?;
        }
        if let Some(file) = &mut logits {
            responses.iter().try_for_each(|it| file.write_all(bytemuck::cast_slice(&it.logits)))?;
            file.flush()?;
        }
        let addresses = server.device.address_holders()?;
        let addresses: usize = addresses.iter().map(|holder| holder.bytes).sum();
        writeln!(out, "addresses: {} MiB", addresses / MIB)?;
        writeln!(out, "memory: {}", server.device.memory_report()?)?;
    }
    let findings = driver.machine().map(|machine| machine.take_findings()).unwrap_or_default();
    findings.first().map_or(Ok(()), |finding| Err(finding.to_string().into()))
}

fn source(options: &Options) -> Option<Source<'_>> {
    let folder = options.model.as_deref()?;
    #[cfg(target_os = "linux")]
    if let Some(socket) = &options.attach {
        return Some(Source::Holder { folder, socket });
    }
    Some(Source::Folder(folder))
}

fn requests(options: &Options, server: &Server) -> Result<Vec<Request>> {
    let (config, new_tokens) = (server.model.config(), options.new_tokens);
    let longest = config.positions.saturating_sub(new_tokens.get());
    if longest == 0 {
        return Err(format!("--new-tokens must be below the {} positions", config.positions).into());
    }
    let prompts = match &options.requests {
        Some(path) => prompts::read(path, longest, config)?,
        None => requests::seeded_prompts(options.count.get(), longest, config),
    };
    let wants_logits = options.logits.is_some();
    let request = |(id, prompt)| Request { id, prompt, new_tokens, wants_logits };
    Ok(prompts.into_iter().enumerate().map(request).collect())
}
