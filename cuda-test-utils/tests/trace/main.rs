//! Reading and replaying traces.
#![cfg(feature = "trace")]

mod allocations;
mod failures;
mod fuzz;
mod gaps;
mod limits;
mod pickler;
mod pools;
mod requests;
mod saved_forms;
mod scale;
mod snapshots;

use std::io::Write;

use cuda_test_utils::trace::{ReadError, Trace};

const SAMPLE: &str = "action,id,bytes,stream\n\
    alloc,10,4096,0\nalloc,11,1500000,7\nfree,10,4096,0\nalloc,12,256,0\nfree,11,1500000,7\n";

fn read(input: impl AsRef<[u8]>) -> Result<Trace, ReadError> {
    Trace::from_reader(input.as_ref())
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}
