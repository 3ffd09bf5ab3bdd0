//! The other processes on a device, in a report or an error.

use std::fmt;
use std::sync::{Arc, OnceLock};

use cuda_driver::{Device, GpuProcess};

use super::Size;

/// How many a message names.
const MOST_NAMED: usize = 8;

/// They are listed when first needed. NVML takes far longer than an allocation, and most errors are
/// handled without being read.
#[derive(Clone, Default)]
pub(crate) struct OtherProcesses(Option<Arc<LazyList>>);

struct LazyList {
    device: Device,
    listed: OnceLock<Vec<GpuProcess>>,
}

impl OtherProcesses {
    pub(crate) fn on(device: &Device) -> Self {
        Self(Some(Arc::new(LazyList { device: device.clone(), listed: OnceLock::new() })))
    }

    pub(super) fn get(&self) -> &[GpuProcess] {
        let Some(list) = &self.0 else { return &[] };
        list.listed.get_or_init(|| list.device.other_processes().unwrap_or_default())
    }

    pub(super) fn write(&self, f: &mut fmt::Formatter<'_>, prefix: &str) -> fmt::Result {
        let all = self.get();
        for GpuProcess { id, name, bytes, may_be_this_one, .. } in all.iter().take(MOST_NAMED) {
            match bytes {
                Some(bytes) => write!(f, "\n  {prefix}{} held by process {id}", Size(*bytes))?,
                None => write!(f, "\n  {prefix}an unknown amount held by process {id}")?,
            }
            if let Some(name) = name {
                write!(f, " {name:?}")?;
            }
            if *may_be_this_one {
                f.write_str(" (its id on the host; it may be this one)")?;
            }
        }
        if all.len() > MOST_NAMED {
            write!(f, "\n  {prefix}{} smaller processes", all.len() - MOST_NAMED)?;
        }
        Ok(())
    }
}

impl fmt::Debug for OtherProcesses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}
