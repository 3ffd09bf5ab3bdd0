//! A tenant's steps through images, and through another API's memory.

use std::cell::Cell;
use std::rc::Rc;

use cuda_core::Result;

use super::tenant::{Slot, Tenant};
use super::{Image, LEN, Through, step, when_awake};

/// It is multiplied by the engine's scale.
const PICTURES: usize = 2;

/// Graphs go on using the image, and its seed, after it has been dropped.
pub(super) struct Picture {
    pub(super) image: Image,
    pub(super) seed: Rc<Cell<u32>>,
}

impl Tenant<'_> {
    pub(super) fn replace_picture(&mut self, slot: &mut Slot) -> Result<()> {
        let (engine, stream) = (self.engine, self.stream()?);
        let new = engine.unless_full(|| engine.images.any(&stream, &mut self.random))?;
        let Some(image) = new else { return Ok(()) };
        let mut picture = Picture { image, seed: Rc::default() };
        self.store(slot, &mut picture)?;
        self.pictures.push(picture);
        if self.pictures.len() <= PICTURES * engine.scale {
            return Ok(());
        }
        let old = self.pictures.swap_remove(self.random.usize(..self.pictures.len()));
        self.load(&old, slot)?;
        self.discard(old.image)
    }

    pub(super) fn use_picture(&mut self, slot: &mut Slot) -> Result<()> {
        let Some(index) = self.random.choice(0..self.pictures.len()) else { return Ok(()) };
        let mut picture = self.pictures.swap_remove(index);
        let must_store = match self.random.u8(..4) {
            0 => picture.image.sleep_and_wake(&self.engine.backup, &mut self.random)?,
            choice => choice == 1,
        };
        if must_store {
            self.store(slot, &mut picture)?;
        } else {
            self.load(&picture, slot)?;
        }
        self.pictures.push(picture);
        Ok(())
    }

    fn store(&mut self, slot: &Slot, picture: &mut Picture) -> Result<()> {
        let (stream, way) = (self.stream()?, Through::any(&mut self.random));
        picture.seed.set(slot.seed.get());
        when_awake(|| picture.image.store(&stream, &slot.words, way))
    }

    fn load(&mut self, picture: &Picture, slot: &mut Slot) -> Result<()> {
        let (stream, way) = (self.stream()?, Through::any(&mut self.random));
        slot.seed.set(picture.seed.get());
        when_awake(|| picture.image.load(&stream, &mut slot.words, way))?;
        self.check_slot(slot)
    }

    /// Each stage is on any stream.
    pub(super) fn through_other_api(&mut self, slot: &mut Slot) -> Result<()> {
        let [down, between, up] = self.streams()?;
        let turns = match (self.turns.take(), &self.engine.other_api) {
            (None, Some(other_api)) => other_api.import(&between, LEN)?,
            (turns, _) => turns,
        };
        let Some(mut turns) = turns else { return Ok(()) };
        when_awake(|| down.copy(&slot.words, &mut turns.ours))?;
        turns.take(&self.streams()?, |theirs| {
            self.engine.kernels.add_constant(&between, theirs, step(1))
        })?;
        slot.seed.update(|seed| seed.wrapping_add(1));
        when_awake(|| up.copy(&turns.ours, &mut slot.words))?;
        if self.random.u8(..4) == 0 {
            self.discard(turns)?;
        } else {
            self.turns = Some(turns);
        }
        self.check_slot(slot)
    }
}
