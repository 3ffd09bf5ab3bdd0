//! Threads that want several times the cap pass buffers to each other's streams.

use std::sync::Mutex;
use std::thread;

use cuda_core::Stream;
use cuda_core::{Arena, Buffer, ErrorKind, HostBackup, KIB, MIB, MemoryResource, Pool, Result};
use fastrand::Rng;
use rstest::rstest;

use crate::support::{Server, sole_value, when_awake};

const THREADS: u64 = 16;
const STEPS: usize = 60;
const CAP: usize = 32 * MIB;
/// The words at each end of a buffer that hold its value.
const END: usize = 16;

/// A buffer whose ends hold one value, which no other has.
struct Marked(Buffer<u32>, u32);

struct Worker<'a> {
    server: &'a Server,
    resource: &'a (dyn MemoryResource + Sync),
    /// Any thread may take these.
    shelf: &'a Mutex<Vec<Marked>>,
    streams: [Stream; 2],
    random: Rng,
    /// Copies of buffers' ends, and what each must hold.
    reads: Vec<(Buffer<u32>, u32)>,
}

impl Worker<'_> {
    fn stream(&mut self) -> Stream {
        self.streams[self.random.usize(..2)].clone()
    }

    fn mark(&mut self, mut buffer: Buffer<u32>) -> Result<Marked> {
        let (stream, value, len) = (self.stream(), self.random.u32(..), buffer.len());
        for end in [0..END, len - END..len] {
            when_awake(|| stream.fill(buffer.slice_mut(end.clone())?, value))?;
        }
        Ok(Marked(buffer, value))
    }

    fn read(&mut self, Marked(buffer, value): &Marked) -> Result<()> {
        for end in [0..END, buffer.len() - END..buffer.len()] {
            let stream = self.stream();
            let mut seen = stream.alloc(END)?;
            when_awake(|| stream.copy(buffer.slice(end.clone())?, &mut seen))?;
            self.reads.push((seen, *value));
        }
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        let (stream, most) = (self.stream(), KIB << self.random.u32(..12));
        let len = self.random.usize(4 * END..=most);
        match when_awake(|| MemoryResource::alloc(&self.resource, &stream, len)) {
            Ok(buffer) => {
                let marked = self.mark(buffer)?;
                self.shelf.lock().unwrap().push(marked);
                if self.random.u32(..3) == 0 {
                    return Ok(());
                }
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}"),
        }
        let mut shelf = self.shelf.lock().unwrap();
        let Some(index) = self.random.choice(0..shelf.len()) else { return Ok(()) };
        let marked = shelf.swap_remove(index);
        drop(shelf);
        self.read(&marked)?;
        let Marked(mut buffer, _) = marked;
        let half = buffer.len() / 2;
        let kept = match self.random.u32(..8) {
            0 | 1 if half >= END => buffer.truncate(half).map(|()| buffer)?,
            2 if half >= END => buffer.split_at(half)?.1,
            3 => return stream.add_callback(move |_| drop(buffer)),
            4 => return self.server.device.new_stream().map(|new| self.streams[0] = new),
            _ => return Ok(()),
        };
        let marked = self.mark(kept)?;
        self.shelf.lock().unwrap().push(marked);
        Ok(())
    }
}

/// One of the threads calls `now_and_then`.
fn crowd(
    server: &Server,
    resource: &(dyn MemoryResource + Sync),
    seed: u64,
    now_and_then: impl Fn() -> Result<()> + Sync,
) -> Result<()> {
    let shelf = Mutex::default();
    let work = |index| {
        let (streams, random) = (server.streams(), Rng::with_seed(seed * THREADS + index));
        let reads = Vec::new();
        let mut worker = Worker { server, resource, shelf: &shelf, streams, random, reads };
        for step in 1..=STEPS {
            worker.step()?;
            if index == 0 && step % 10 == 0 {
                now_and_then()?;
            }
        }
        for (seen, value) in &worker.reads {
            assert_eq!(sole_value(&worker.streams[0].download(seen)?), *value);
        }
        Result::<()>::Ok(())
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..THREADS).map(|index| scope.spawn(move || work(index))));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    drop(shelf);
    server.device.synchronize()?;
    // None of the cap has been lost.
    let [stream] = server.streams();
    drop(MemoryResource::alloc::<u8>(&resource, &stream, CAP)?);
    server.device.synchronize()?;
    resource.trim()?;
    let usage = resource.usage()?;
    assert_eq!((usage.live, usage.awaiting_free, usage.cached), (0, 0, 0));
    Ok(())
}

#[rstest]
fn an_arena_that_sleeps_and_trims_keeps_the_data_right(#[values(1, 2)] seed: u64) -> Result<()> {
    let server = Server::start()?;
    let arena = Arena::builder(&server.device).cap(CAP).build()?;
    let backup = HostBackup::new(&server.device, 2 * CAP);
    crowd(&server, &arena, seed, || {
        arena.trim()?;
        arena.sleep_to(&backup)?;
        arena.wake()
    })?;
    assert!(arena.stats().peak_reserved <= CAP);
    Ok(())
}

#[rstest]
fn a_pool_that_trims_keeps_the_data_right(#[values(1, 2)] seed: u64) -> Result<()> {
    let server = Server::start()?;
    let pool = Pool::builder(&server.device).cap(CAP).build()?;
    crowd(&server, &pool, seed, || pool.trim().map(drop))
}
