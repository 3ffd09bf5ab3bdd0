//! Refusing a header that the host has no room to parse.

use std::hint::black_box;

use cuda_driver::{Driver, HostMemory};

use crate::base::{Error, ErrorKind, Result};
use crate::context::LARGE_ON_HOST;

/// The most bytes of names, shapes and maps that one byte of JSON becomes, up to the end of a load.
const GROWTH: usize = 16;

/// Who says how much memory the host has.
#[derive(Clone, Copy)]
pub(super) enum Host<'a> {
    System,
    /// It may have been given a probe.
    Of(&'a Driver),
}

impl Host<'_> {
    /// Parsing makes many small allocations, whose failure would abort, so their sum is tried first.
    pub(super) fn check_room_for_json(self, json_bytes: usize) -> Result<()> {
        let bytes = json_bytes.saturating_mul(GROWTH);
        let memory = || match self {
            Self::System => HostMemory::now(),
            Self::Of(driver) => driver.host_memory(),
        };
        let is_too_much = bytes >= LARGE_ON_HOST && memory().is_some_and(|it| it.allowed < bytes);
        if is_too_much || black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes).is_err() {
            let problem = format!(
                "the host has too little memory for {json_bytes} bytes of JSON, which may take \
                 {bytes} to parse; free some, or raise this process's limit"
            );
            return Err(Error::of(ErrorKind::OutOfMemory, problem));
        }
        Ok(())
    }
}

/// For a list with an item for each tensor.
pub(super) fn make_room<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    list.try_reserve(more).map_err(|_| {
        let problem = format!("the host has too little memory to list {more} more tensors");
        Error::of(ErrorKind::OutOfMemory, problem)
    })
}
