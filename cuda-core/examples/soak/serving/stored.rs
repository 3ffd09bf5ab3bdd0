//! What the engine keeps off the device at times: spillable buffers, and weights that wake from a file.

use std::fs;
use std::sync::{Arc, Mutex};

use cuda_core::safetensors::{Checkpoint, Dtype, Weights};
use cuda_core::{
    Arena, Budget, Device, Frozen, MIB, MemoryResource, Result, SleepContents, SpillStore,
    Spillable, bytemuck,
};
use cuda_test_utils::block_on;
use cuda_test_utils::kernels::pattern;
use safetensors::tensor::TensorView;
use tempfile::TempDir;

use super::tenant::{Slot, Tenant, convert};
use super::{LEN, when_awake, wrong};

const LARGEST: usize = MIB;
const FILE_SEED: u32 = 0xF11E;

pub(super) struct Stored {
    parts: Mutex<Vec<Arc<Part>>>,
    most_parts: usize,
    /// Over the engine's arena, which has other users, and sleeps.
    pub(super) budget: Budget<Arena>,
    store: SpillStore,
    weights: Mutex<Weights>,
    tensor: Frozen<u32>,
    _folder: TempDir,
}

/// Its first and its last [`LEN`] words have the pattern for `seed`.
struct Part {
    words: Spillable<u32>,
    seed: u32,
}

impl Stored {
    /// `cap` is the arena's.
    pub(super) fn new(device: &Device, arena: &Arena, cap: usize) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("weights.safetensors");
        let words = Vec::from_iter((0..LEN).map(|index| pattern(FILE_SEED, index)));
        let tensor = TensorView::new(Dtype::U32, vec![LEN], bytemuck::cast_slice(&words));
        let file = tensor.and_then(|tensor| safetensors::serialize([("w", tensor)], None));
        fs::write(&path, file.map_err(|error| wrong(error.to_string()))?)?;
        let weights = Weights::builder(device).load(&Checkpoint::open(path)?)?;
        let builder = SpillStore::builder(device).pinned(cap / 4);
        let store = builder.directory(folder.path(), 8 * cap).build()?;
        Ok(Self {
            parts: Mutex::default(),
            most_parts: 2 * cap / LARGEST,
            budget: store.budget(arena.clone(), cap / 4 * 3),
            store,
            tensor: weights.tensors()["w"].elements()?,
            weights: Mutex::new(weights),
            _folder: folder,
        })
    }

    /// With their seed.
    pub(super) fn weights(&self) -> (Frozen<u32>, u32) {
        (self.tensor.clone(), FILE_SEED)
    }

    pub(super) fn wake_weights_from_their_file(&self) -> Result<()> {
        let mut weights = self.weights.lock().unwrap();
        weights.sleep(SleepContents::Discard).and_then(|()| weights.wake())
    }

    pub(super) fn drop_parts(&self) {
        self.parts.lock().unwrap().clear();
    }

    pub(super) fn check_empty(&self) -> Result<()> {
        // It waits for the store's threads to let go of what they were moving.
        drop(block_on(self.budget.reserve_async(self.budget.cap()))?);
        let stats = self.store.stats();
        if stats.device + stats.pinned + stats.disk > 0 || stats.failed_writes > 0 {
            return Err(wrong(format!("the spill store ends with {stats:?}")));
        }
        Ok(())
    }
}

impl Tenant<'_> {
    pub(super) fn add_spillable(&mut self) -> Result<()> {
        let (engine, stored) = (self.engine, &self.engine.stored);
        let (len, seed) = (self.random.usize(2 * LEN..=LARGEST / 4), self.random.u32(..));
        let home = self.stream()?;
        let Some(mut words) = engine.unless_full(|| stored.budget.alloc(&home, len))? else {
            return Ok(());
        };
        for start in [0, len - LEN] {
            let (writer, mut end) = (self.stream()?, words.slice_mut(start..start + LEN)?);
            when_awake(|| engine.kernels.fill_pattern(&writer, &mut end, seed))?;
        }
        let words = convert(words, |words| stored.budget.spillable(words, 0))?;
        if self.random.u8(..4) == 0 {
            when_awake(|| block_on(stored.store.spill(LARGEST)))?;
        }
        let mut parts = stored.parts.lock().unwrap();
        parts.push(Arc::new(Part { words, seed }));
        let index = self.random.usize(..parts.len());
        let old = (parts.len() > stored.most_parts).then(|| parts.swap_remove(index));
        drop(parts);
        self.discard(old)
    }

    pub(super) fn read_spillable(&mut self, slot: &mut Slot) -> Result<()> {
        let (engine, stored, stream) = (self.engine, &self.engine.stored, self.stream()?);
        let part = self.random.choice(stored.parts.lock().unwrap().iter()).cloned();
        let Some(part) = part else { return Ok(()) };
        if self.random.bool() {
            part.words.prefetch(&stored.budget);
        }
        let words = engine.unless_full(|| block_on(part.words.get(&stored.budget, &stream)))?;
        let Some(words) = words else { return Ok(()) };
        self.check(words.slice(words.len() - LEN..)?, part.seed)?;
        slot.seed.set(part.seed);
        when_awake(|| stream.copy(words.slice(..LEN)?, &mut slot.words))
    }
}
