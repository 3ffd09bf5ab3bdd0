//! One thread of the server: its streams and buffers, and the steps that it draws from.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use cuda_core::interop::external::ExternalMemory;
use cuda_core::{Buffer, MIB, MemoryResource, Rejected, Result, Stream, View};
use fastrand::Rng;

use super::graphics::Picture;
use super::graphs::Replayable;
use super::pages::Paged;
use super::{Engine, LEN, Turns, step, when_awake, wrong};

// Each of these is multiplied by the engine's scale.
const STREAMS: usize = 2;
const BUFFERS: usize = 6;
const GRAPHS: usize = 4;

/// A part of a split buffer. Graphs go on using it, and its seed, after it has been dropped.
pub(super) struct Slot {
    pub(super) words: Buffer<u32>,
    pub(super) seed: Rc<Cell<u32>>,
}

/// A stream, and the count of wrong words that it has found.
struct Lane {
    stream: Stream,
    wrong: Buffer<u64>,
}

pub(crate) struct Tenant<'e> {
    pub(super) engine: &'e Engine,
    pub(super) random: Rng,
    pub(super) slots: Vec<Slot>,
    pub(super) graphs: Vec<Replayable>,
    pub(super) paged: Option<Paged>,
    pub(super) pictures: Vec<Picture>,
    pub(super) turns: Option<Turns>,
    /// Keeps the arena at its cap.
    ballast: Option<Buffer<u32>>,
    lanes: Vec<Lane>,
}

impl Lane {
    fn new(engine: &Engine, random: &mut Rng) -> Result<Self> {
        let stream = match engine.partitions.get(random.usize(..4)) {
            Some(partition) => partition.new_stream()?,
            None => engine.device.new_stream()?,
        };
        Ok(Self { wrong: stream.zeros(1)?, stream })
    }

    fn check(&self) -> Result<()> {
        match self.stream.download(&self.wrong)?[0] {
            0 => Ok(()),
            count => Err(wrong(format!("WRONG WORDS: {count}"))),
        }
    }
}

/// As [`when_awake`], for an operation that hands its buffer back with an error.
pub(super) fn convert<T>(
    buffer: Buffer<u32>,
    operation: impl Fn(Buffer<u32>) -> Result<T, Rejected<Box<Buffer<u32>>>>,
) -> Result<T> {
    let mut buffer = Some(buffer);
    when_awake(|| {
        operation(buffer.take().expect("it was handed back")).map_err(|rejected| {
            buffer = Some(*rejected.value);
            rejected.error
        })
    })
}

impl<'e> Tenant<'e> {
    /// It starts with all its streams, buffers and graphs, as far as the caps allow.
    pub(crate) fn new(engine: &'e Engine, mut random: Rng) -> Result<Self> {
        let lanes = (0..STREAMS * engine.scale).map(|_| Lane::new(engine, &mut random));
        let (lanes, (slots, graphs, paged, pictures, turns, ballast)) =
            (lanes.collect::<Result<_>>()?, Default::default());
        let mut tenant =
            Self { engine, random, slots, graphs, paged, pictures, turns, ballast, lanes };
        (0..BUFFERS * engine.scale / 3).try_for_each(|_| tenant.split_a_slab())?;
        tenant.replace_weights()?;
        tenant.with_slot(Self::replace_picture)?;
        (0..GRAPHS * engine.scale).try_for_each(|_| tenant.capture())?;
        Ok(tenant)
    }

    pub(crate) fn step(&mut self) -> Result<()> {
        match self.random.u8(..135) {
            0..36 => self.replay(),
            36..46 => self.capture(),
            46..52 => self.change_launch(),
            52..64 => self.with_slot(|tenant, slot| tenant.check_slot(slot)),
            64..72 => self.with_slot(Self::write),
            72..75 => self.with_slot(Self::through_host),
            75..80 => self.split_a_slab(),
            80..83 => self.replace_weights(),
            83..89 => self.turn_a_page(),
            89..94 => self.replace_ballast(),
            94..97 => self.replace_stream(),
            97 => when_awake(|| self.engine.arena.trim()).map(drop),
            98..102 => self.with_slot(Self::replace_picture),
            102..111 => self.with_slot(Self::use_picture),
            111..115 => self.change_texture(),
            115..120 => self.with_slot(Self::through_other_api),
            120..126 => self.add_spillable(),
            126..132 => self.with_slot(Self::read_spillable),
            _ => self.engine.sleep_and_wake(&mut self.random),
        }?;
        while self.slots.len() > BUFFERS * self.engine.scale {
            let slot = self.slots.swap_remove(self.random.usize(..self.slots.len()));
            self.check_slot(&slot)?;
            self.discard(slot.words)?;
        }
        while self.graphs.len() > GRAPHS * self.engine.scale {
            let old = self.graphs.swap_remove(self.random.usize(..self.graphs.len()));
            self.discard(old.graph)?;
        }
        Ok(())
    }

    /// Checks all that it has left, and reads what the checks have found.
    pub(crate) fn finish(mut self) -> Result<()> {
        std::mem::take(&mut self.slots).iter().try_for_each(|slot| self.check_slot(slot))?;
        self.check_pages()?;
        self.lanes.iter().try_for_each(Lane::check)
    }

    /// Any of its streams, now and then with a delay queued.
    pub(super) fn stream(&mut self) -> Result<Stream> {
        let stream = self.lanes[self.random.usize(..self.lanes.len())].stream.clone();
        if self.random.u8(..8) == 0 {
            self.engine.kernels.spin(&stream, Duration::from_micros(self.random.u64(..300)))?;
        }
        Ok(stream)
    }

    pub(super) fn streams<const N: usize>(&mut self) -> Result<[Stream; N]> {
        let streams = (0..N).map(|_| self.stream()).collect::<Result<Vec<_>>>()?;
        Ok(streams.try_into().expect("there are that many"))
    }

    /// Drops `owned` here, or in a callback.
    pub(super) fn discard(&mut self, owned: impl Send + 'static) -> Result<()> {
        if self.random.bool() { self.stream()?.add_callback(move |_| drop(owned)) } else { Ok(()) }
    }

    /// Does nothing if the cap has left it with none.
    pub(super) fn with_slot(
        &mut self,
        job: impl FnOnce(&mut Self, &mut Slot) -> Result<()>,
    ) -> Result<()> {
        let Some(index) = self.random.choice(0..self.slots.len()) else { return Ok(()) };
        let mut slot = self.slots.swap_remove(index);
        job(self, &mut slot).map(|()| self.slots.push(slot))
    }

    pub(super) fn check(&mut self, words: View<'_, u32>, seed: u32) -> Result<()> {
        let lane = self.random.usize(..self.lanes.len());
        let Lane { stream, wrong } = &mut self.lanes[lane];
        when_awake(|| self.engine.kernels.count_mismatches(stream, words, seed, &mut *wrong))
    }

    pub(super) fn check_slot(&mut self, slot: &Slot) -> Result<()> {
        self.check(slot.words.view(), slot.seed.get())
    }

    fn write(&mut self, slot: &mut Slot) -> Result<()> {
        let stream = self.stream()?;
        if self.random.bool() {
            let (weights, seed) = self.engine.any_weights(&mut self.random);
            slot.seed.set(seed);
            return when_awake(|| stream.copy(&weights, &mut slot.words));
        }
        slot.seed.update(|seed| seed.wrapping_add(1));
        when_awake(|| self.engine.kernels.add_constant(&stream, &mut slot.words, step(1)))
    }

    /// Each stage is on any stream.
    fn through_host(&mut self, slot: &mut Slot) -> Result<()> {
        let [down, host, up] = self.streams()?;
        let staged = self.engine.unless_full(|| self.engine.pinned.alloc(&down, LEN))?;
        let Some(mut staged) = staged else { return Ok(()) };
        when_awake(|| down.copy(&slot.words, &mut staged))?;
        host.run_on_host(&mut staged, super::graphs::raise_on_host(1))?;
        slot.seed.update(|seed| seed.wrapping_add(1));
        when_awake(|| up.copy(&staged, &mut slot.words))
    }

    /// A buffer from the arena, or now and then one for another API, with a new pattern still to be written by any stream.
    fn patterned(&mut self, len: usize) -> Result<Option<(Buffer<u32>, u32)>> {
        let (home, writer, seed) = (self.stream()?, self.stream()?, self.random.u32(..));
        let words = match self.random.u8(..8) {
            0 => Some(ExternalMemory::allocate(&home, len)?.0),
            _ => self.engine.unless_full(|| self.engine.arena.alloc(&home, len))?,
        };
        let Some(mut words) = words else { return Ok(None) };
        when_awake(|| self.engine.kernels.fill_pattern(&writer, &mut words, seed))?;
        Ok(Some((words, seed)))
    }

    /// The seed of a pattern that starts `parts` buffers later.
    fn seed_after(seed: u32, parts: usize) -> u32 {
        const PER_WORD: u32 = 0x9E37_79B1;
        seed.wrapping_add(PER_WORD.wrapping_mul((parts * LEN) as u32))
    }

    fn split_a_slab(&mut self) -> Result<()> {
        let Some((slab, seed)) = self.patterned(3 * LEN)? else { return Ok(()) };
        for (index, words) in convert(slab, |slab| slab.split([LEN; 3]))?.into_iter().enumerate() {
            self.slots.push(Slot { words, seed: Rc::new(Self::seed_after(seed, index).into()) });
        }
        Ok(())
    }

    /// The new ones are a slice of a frozen part, whose other part is still written.
    fn replace_weights(&mut self) -> Result<()> {
        let Some((slab, seed)) = self.patterned(3 * LEN)? else { return Ok(()) };
        let (words, rest) = convert(slab, |slab| slab.split_at(LEN))?;
        self.slots.push(Slot { words, seed: Rc::new(seed.into()) });
        let new = (convert(rest, Buffer::freeze)?.slice(LEN..)?, Self::seed_after(seed, 2));
        let old = self.engine.weights.lock().unwrap().replace(new);
        self.discard(old)
    }

    fn replace_ballast(&mut self) -> Result<()> {
        let (stream, len) = (self.stream()?, self.random.usize(LEN..MIB));
        let mut new = self.engine.unless_full(|| self.engine.arena.alloc::<u32>(&stream, len))?;
        if let Some(words) = &mut new {
            when_awake(|| stream.fill(&mut *words, 0))?;
        }
        let old = std::mem::replace(&mut self.ballast, new);
        self.discard(old)
    }

    fn replace_stream(&mut self) -> Result<()> {
        let (index, new) =
            (self.random.usize(..self.lanes.len()), Lane::new(self.engine, &mut self.random)?);
        let old = std::mem::replace(&mut self.lanes[index], new);
        old.check()?;
        self.discard(old)
    }
}
