//! What a load reads: a path, or a checkpoint that is open.

use std::path::Path;

use cuda_driver::Driver;

use super::Checkpoint;
use super::host::Host;
use crate::base::Result;

/// What a load takes: any path that [`Checkpoint::open`] does, or a [`Checkpoint`], such as a
/// [selection](Checkpoint::select). This trait is sealed.
#[diagnostic::on_unimplemented(note = "a load takes a path, or a `Checkpoint`")]
pub trait CheckpointSource: Open {}

impl<S: Open> CheckpointSource for S {}

/// It borrows, since the source may be a temporary folder that has to outlast the load.
#[expect(unnameable_types, reason = "it seals a public trait")]
pub trait Open {
    fn open_for(&self, driver: &Driver) -> Result<Checkpoint>;
}

impl<P: AsRef<Path>> Open for P {
    fn open_for(&self, driver: &Driver) -> Result<Checkpoint> {
        Checkpoint::open_on(self.as_ref(), Host::Of(driver))
    }
}

impl Open for Checkpoint {
    fn open_for(&self, _: &Driver) -> Result<Checkpoint> {
        Ok(self.clone())
    }
}

impl Open for &Checkpoint {
    fn open_for(&self, _: &Driver) -> Result<Checkpoint> {
        Ok((*self).clone())
    }
}
