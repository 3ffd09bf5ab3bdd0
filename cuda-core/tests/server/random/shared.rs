//! The buffers that every thread uses.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Mutex, RwLock};

use cuda_core::{
    Arena, Budget, Buffer, GIB, HostBackup, KIB, MIB, Result, SleepContents, SpillStore, Stream,
};

use super::THREADS;
use super::checkpoints::Checkpoints;
use crate::serving::{Images, OtherApi};
use crate::support::{Server, filled, sole_value};

pub(super) const LEN: usize = 256;
pub(super) const WEIGHT: u32 = 0xC0FFEE;

/// A buffer that is only ever written whole, with one value. So a read that mixes values is torn.
///
/// Direct uses take the lock, as Rust demands. Replays borrow nothing, and so race with them.
pub(super) struct Board {
    pub(super) buffer: RwLock<Buffer<u32>>,
    /// Each write has a value of its own: its number among its thread's, and then the thread.
    /// These are the numbers of each thread's latest write.
    begun: [AtomicU32; THREADS as usize],
    queued: [AtomicU32; THREADS as usize],
}

impl Board {
    fn new(arena: &Arena, stream: &Stream, len: usize) -> Result<Self> {
        let buffer = RwLock::new(filled(arena, stream, len, 0)?);
        Ok(Self { buffer, begun: Default::default(), queued: Default::default() })
    }

    /// Has `write` fill the board with the thread's next value.
    pub(super) fn write(&self, thread: u32, write: impl FnOnce(u32) -> Result<()>) -> Result<()> {
        let number = self.begun[thread as usize].fetch_add(1, SeqCst) + 1;
        write(number * THREADS + thread)?;
        self.queued[thread as usize].store(number, SeqCst);
        Ok(())
    }

    /// Checks that `read` sees one write, and none that its thread had replaced beforehand.
    pub(super) fn check(&self, read: impl FnOnce() -> Result<Vec<u32>>) -> Result<()> {
        let queued = self.queued.each_ref().map(|number| number.load(SeqCst));
        let value = sole_value(&read()?);
        let (number, thread) = (value / THREADS, (value % THREADS) as usize);
        let oldest =
            if value == 0 { queued.into_iter().max().unwrap_or(0) } else { queued[thread] };
        let possible = oldest..=self.begun[thread].load(SeqCst);
        assert!(
            possible.contains(&number),
            "read write {number} of thread {thread}, not {possible:?}"
        );
        Ok(())
    }
}

pub(super) struct Shared {
    pub(super) arena: Arena,
    pub(super) weights: Buffer<u32>,
    pub(super) checkpoints: Checkpoints,
    /// A transfer of the last takes several driver calls.
    pub(super) boards: [Board; 3],
    /// Every thread's graphs add to it.
    pub(super) counter: Mutex<Buffer<u32>>,
    /// Over the arena. It has room for a few of the threads' spillable buffers.
    pub(super) spilling: Budget<Arena>,
    pub(super) images: Images,
    pub(super) backup: HostBackup,
    pub(super) other_api: Option<OtherApi>,
    sleeping: Mutex<()>,
}

impl Shared {
    pub(super) fn new(server: &Server, stream: &Stream) -> Result<Self> {
        let (arena, device) = (server.arena()?, &server.device);
        let store = SpillStore::builder(device).pinned(4 * KIB);
        let store = store.directory(std::env::temp_dir(), MIB).build()?;
        let board = |len| Board::new(&arena, stream, len);
        Ok(Self {
            weights: filled(&arena, stream, LEN, WEIGHT)?,
            checkpoints: Checkpoints::new(stream.device())?,
            boards: [board(LEN)?, board(LEN)?, board(2 * MIB / 4 + LEN)?],
            counter: Mutex::new(filled(&arena, stream, LEN, 0)?),
            spilling: store.budget(arena.clone(), 6 * LEN * size_of::<u32>()),
            images: Images::new(&server.rig, device, LEN, Budget::new(arena.clone(), GIB))?,
            backup: HostBackup::new(device, 4 * MIB),
            other_api: server.other_api(THREADS as usize),
            sleeping: Mutex::default(),
            arena,
        })
    }

    pub(super) fn sleep_and_wake(&self) -> Result<()> {
        let _alone = self.sleeping.lock().unwrap();
        self.arena.sleep(SleepContents::Save)?;
        let reserved = self.arena.stats().reserved;
        self.arena.wake()?;
        assert_eq!(reserved, 0, "the sleeping arena held memory");
        Ok(())
    }

    /// Checks what the threads left, and drops all but the arena.
    pub(super) fn check_and_drop(self, stream: &Stream, increments: u32) -> Result<Arena> {
        assert_eq!(sole_value(&stream.download(&self.weights)?), WEIGHT);
        assert_eq!(sole_value(&stream.download(&*self.counter.lock().unwrap())?), increments);
        self.checkpoints.check(|| stream.download(&self.checkpoints.tensor))?;
        for board in &self.boards {
            board.check(|| stream.download(&*board.buffer.read().unwrap()))?;
        }
        Ok(self.arena)
    }
}
