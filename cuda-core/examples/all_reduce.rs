//! Sums a vector across GPUs with NCCL, through cudarc, and checks each rank's result. The vector is
//! spilled before the sum and after it.
//!
//! With no options, one process drives every GPU. With them, it is one rank of many, on any machines.

use std::error::Error;
use std::ffi::c_char;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::{Args, Parser};
use cuda_core::interop::cudarc::Nccl;
use cuda_core::{Budget, Device, SpillStore, Spillable, Stream, Tier};
use cuda_test_utils::{TestDriver, block_on};
use cudarc::nccl::{Id, ReduceOp};

const LEN: usize = 1 << 20;
const BYTES: usize = LEN * size_of::<f32>();

type Outcome<T = ()> = Result<T, Box<dyn Error>>;
/// NCCL's name for a communicator.
type RawId = [c_char; 128];

/// Sums a vector across every GPU, or across processes.
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    process: Option<Process>,
}

#[derive(Args)]
#[group(requires_all = ["rank", "ranks", "meet"])]
struct Process {
    /// This process's rank, from 0.
    #[arg(long, value_name = "N", required = false)]
    rank: u16,
    /// How many processes there are.
    #[arg(long, value_name = "N", required = false)]
    ranks: u16,
    /// Where rank 0 listens for the others. Whoever connects may join, so use a private network.
    #[arg(long, value_name = "HOST:PORT", required = false)]
    meet: String,
    /// The GPU to use.
    #[arg(long, value_name = "N", default_value = "0")]
    device: usize,
    /// How long to wait for the others.
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    patience: u16,
}

fn main() -> ExitCode {
    if let Err(error) = run(Options::parse()) {
        eprintln!("all_reduce: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

/// Small integers, whose sums are exact in any order.
fn value(rank: usize, index: usize) -> f32 {
    ((rank % 100 + 1) * (index % 100)) as f32
}

fn run(options: Options) -> Outcome {
    if let Some(Process { rank, ranks, .. }) =
        options.process.as_ref().filter(|it| it.rank >= it.ranks)
    {
        return Err(format!("there is no rank {rank} among {ranks}").into());
    }
    let driver = TestDriver::from_env()?;
    println!("{}", driver.describe()?);
    if driver.machine().is_some() {
        if let Some(process) = &options.process {
            process.meet(|| Ok([0; 128]))?;
        }
        println!("skipped: NCCL needs real GPUs");
        return Ok(());
    }
    let Some(process) = options.process else {
        let count = driver.driver().device_count()?;
        let devices =
            (0..count).map(|ordinal| driver.open(ordinal)).collect::<Result<Vec<_>, _>>()?;
        return sum(&Nccl::new(&devices)?, 0, count);
    };
    let device = driver.open(process.device)?;
    let id = process.meet(|| Ok(*Nccl::new_id(&device)?.internal()))?;
    let (rank, ranks) = (process.rank.into(), process.ranks.into());
    sum(&Nccl::join(&device, Id::uninit(id), rank, ranks)?, rank, ranks)
}

impl Process {
    /// Rank 0 makes the id, and sends it to the others once all have come.
    fn meet(&self, make_id: impl FnOnce() -> Outcome<RawId>) -> Outcome<RawId> {
        let deadline = Instant::now() + Duration::from_secs(self.patience.into());
        let met = match self.rank {
            0 => self.host(make_id()?, deadline),
            _ => self.visit(deadline),
        };
        met.map_err(|error| format!("the ranks did not meet at {}: {error}", self.meet).into())
    }

    fn host(&self, id: RawId, deadline: Instant) -> io::Result<RawId> {
        let listener = TcpListener::bind(&self.meet)?;
        listener.set_nonblocking(true)?;
        let mut guests = Vec::<(u16, TcpStream)>::new();
        while guests.len() + 1 < self.ranks.into() {
            let (mut socket, _) = retry(deadline, io::ErrorKind::WouldBlock, || listener.accept())?;
            socket.set_nonblocking(false)?;
            let [rank, ranks] =
                receive::<[[u8; 2]; 2]>(&mut socket, deadline)?.map(u16::from_le_bytes);
            if ranks != self.ranks
                || rank >= ranks
                || guests.iter().any(|(other, _)| *other == rank)
            {
                let problem =
                    format!("rank {rank} of {ranks} came twice, or is not one of {}", self.ranks);
                return Err(io::Error::other(problem));
            }
            guests.push((rank, socket));
        }
        for (_, socket) in &mut guests {
            socket.write_all(bytemuck::bytes_of(&id))?;
        }
        Ok(id)
    }

    fn visit(&self, deadline: Instant) -> io::Result<RawId> {
        let connect = || TcpStream::connect(&self.meet);
        let mut socket = retry(deadline, io::ErrorKind::ConnectionRefused, connect)?;
        socket.write_all([self.rank, self.ranks].map(u16::to_le_bytes).as_flattened())?;
        receive(&mut socket, deadline)
    }
}

fn retry<T>(
    deadline: Instant,
    early: io::ErrorKind,
    call: impl Fn() -> io::Result<T>,
) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() != early => return Err(error),
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(20)),
            Err(_) => return Err(io::Error::other("not all of them came in time")),
            Ok(value) => return Ok(value),
        }
    }
}

fn receive<T: bytemuck::Pod>(socket: &mut TcpStream, deadline: Instant) -> io::Result<T> {
    let mut message = T::zeroed();
    let left = deadline.saturating_duration_since(Instant::now());
    socket.set_read_timeout(Some(left.max(Duration::from_secs(1))))?;
    let received = socket.read_exact(bytemuck::bytes_of_mut(&mut message));
    received.map_err(|error| {
        io::Error::other(format!("the other side gave up, or is silent: {error}"))
    })?;
    Ok(message)
}

/// One rank's vector.
struct Share {
    values: Spillable<f32>,
    budget: Budget<Device>,
    store: SpillStore,
}

impl Share {
    fn new(stream: &Stream, rank: usize) -> Outcome<Self> {
        let store = SpillStore::builder(stream.device()).pinned(2 * BYTES).build()?;
        let budget = store.budget(stream.device().clone(), BYTES);
        let values = Vec::from_iter((0..LEN).map(|index| value(rank, index)));
        Ok(Self {
            values: budget.spillable(stream.upload_in(&budget, &values)?, 0)?,
            budget,
            store,
        })
    }

    fn spill(&self) -> Outcome {
        block_on(self.store.spill(BYTES))?;
        if self.values.tier() == Tier::Pinned {
            Ok(())
        } else {
            Err("the vector did not move".into())
        }
    }
}

/// This process has the ranks from `first` on.
fn sum(nccl: &Nccl, first: usize, ranks: usize) -> Outcome {
    let shares = nccl.streams().zip(first..).map(|(stream, rank)| Share::new(stream, rank));
    let mut shares = shares.collect::<Outcome<Vec<_>>>()?;
    let mut resident = Vec::new();
    for (share, stream) in shares.iter_mut().zip(nccl.streams()) {
        share.spill()?;
        resident.push(block_on(share.values.get_mut(&share.budget, stream))?);
    }
    nccl.group(
        &mut resident,
        |rank, values| rank.lend_mut(values),
        |comm, values| comm.all_reduce_in_place(values, &ReduceOp::Sum),
    )?;
    drop(resident);

    for ((share, stream), rank) in shares.iter().zip(nccl.streams()).zip(first..) {
        share.spill()?;
        let sums = stream.download(&block_on(share.values.get(&share.budget, stream))?)?;
        for (index, found) in sums.into_iter().enumerate() {
            let expected: f32 = (0..ranks).map(|rank| value(rank, index)).sum();
            if found != expected {
                return Err(format!("rank {rank} has {found} at {index}, not {expected}").into());
            }
        }
        println!("all {LEN} sums are right on rank {rank} of {ranks}");
    }
    Ok(())
}
