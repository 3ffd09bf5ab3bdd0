//! Weights that threads swap between two files while others read them.

use std::fs;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cuda_core::safetensors::{Checkpoint, Dtype, Weights};
use cuda_core::{Device, Frozen, HostBackup, MIB, Result, SleepContents};
use fastrand::Rng;
use safetensors::tensor::TensorView;
use tempfile::TempDir;

use super::shared::LEN;
use crate::support::sole_value;

/// Every word of the first file, and of the second.
const VALUES: [u32; 2] = [0xAAAA, 0xBBBB];

pub(super) struct Checkpoints {
    pub(super) tensor: Frozen<u32>,
    weights: Mutex<Weights>,
    files: [Checkpoint; 2],
    backup: HostBackup,
    /// How many swaps have begun, and how many have ended.
    begun: AtomicUsize,
    ended: AtomicUsize,
    _folder: TempDir,
}

impl Checkpoints {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let save = |value: u32| {
            let path = folder.path().join(value.to_string());
            let data = value.to_le_bytes().repeat(LEN);
            let tensor = TensorView::new(Dtype::U32, vec![LEN], &data).unwrap();
            fs::write(&path, safetensors::serialize([("w", tensor)], None).unwrap())?;
            Checkpoint::open(path)
        };
        let files = [save(VALUES[0])?, save(VALUES[1])?];
        let weights = Weights::builder(device).load(&files[0])?;
        Ok(Self {
            tensor: weights.tensors()["w"].elements()?,
            weights: Mutex::new(weights),
            files,
            backup: HostBackup::new(device, 4 * MIB),
            begun: AtomicUsize::new(0),
            ended: AtomicUsize::new(0),
            _folder: folder,
        })
    }

    /// Sleeps in any way, and wakes with the same values or with the other file's.
    pub(super) fn sleep_and_wake(&self, random: &mut Rng) -> Result<()> {
        let mut weights = self.weights.lock().unwrap();
        match random.u32(..3) {
            0 => weights.sleep(SleepContents::Discard)?,
            1 => weights.sleep(SleepContents::Save)?,
            _ => weights.sleep_to(&self.backup)?,
        }
        if random.bool() {
            return weights.wake();
        }
        let swaps = self.begun.fetch_add(1, SeqCst) + 1;
        weights.wake_from(&self.files[swaps % 2])?;
        self.ended.store(swaps, SeqCst);
        Ok(())
    }

    /// Checks that `read` sees one file whole, and none that had been replaced beforehand.
    pub(super) fn check(&self, read: impl FnOnce() -> Result<Vec<u32>>) -> Result<()> {
        let oldest = self.ended.load(SeqCst);
        let value = sole_value(&read()?);
        let mut possible = oldest..=self.begun.load(SeqCst);
        assert!(
            possible.any(|swaps| VALUES[swaps % 2] == value),
            "{value:#x} after {oldest} swaps"
        );
        Ok(())
    }
}
