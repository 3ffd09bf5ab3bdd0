#![doc = include_str!("../README.md")]
#![cfg(target_os = "linux")]

mod client;
mod folder;
mod job;
mod protocol;

pub use client::{Connection, Peer, Program, send};
pub use folder::Folder;
pub use job::{Job, Marker};
pub use protocol::{
    DeviceStatus, Discard, Failure, SleepOptions, State, Status, is_tag_name, retry_while_busy,
};

/// The names of the environment variables.
pub mod variables {
    /// The most memory of one process on each device.
    pub const CAP: &str = "FERRULE_CAP";
    /// The path of one more socket for commands.
    pub const CONTROL: &str = "FERRULE_CONTROL";
    /// Takes the place of the user's [`Folder`](crate::Folder).
    pub const FOLDER: &str = "FERRULE_RUNTIME_DIR";
    /// The [`Job`](crate::Job)s that a process is in, as JSON.
    pub const JOBS: &str = "FERRULE_RUN";
    /// The file for the record.
    pub const RECORD: &str = "FERRULE_RECORD";
    /// How many steps the record keeps.
    pub const RECORD_STEPS: &str = "FERRULE_RECORD_STEPS";
    /// `off` leaves the driver alone.
    pub const SWITCH: &str = "FERRULE_HOOK";
}
