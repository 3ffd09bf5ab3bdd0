//! Entries that released code wrote.

use std::fs;

use cuda_core::{Program, Result, Target};
use sha2::{Digest, Sha256};

use super::Outcome::Hit;
use super::{Cached, assert_stores, files};
use crate::HOPPER;

const SOURCE: &str = "__global__ void put(int* out) { int unused; *out = 770000; }";

#[test]
fn a_version_1_entry_is_a_hit_and_opens_whole() -> Result<()> {
    let (cached, program) =
        (Cached::new(compiler!())?, Program::new(SOURCE).name_expression("put"));
    let compile = || cached.watch(|it| it.compile(&program, Target::ptx(HOPPER)));
    compile();
    // A key covers the path and time of NVRTC's file, so the entry is given this machine's.
    let (file, key) = (files(&cached.folder()).remove(0), 12..44);
    let mut entry = include_bytes!("../../stored/entry-1.ferrule-cache").to_vec();
    let checksum = entry.split_off(entry.len() - 32);
    assert_eq!(Sha256::digest(&entry)[..], checksum);
    entry[key.clone()].copy_from_slice(&fs::read(&file)?[key]);
    entry.extend(Sha256::digest(&entry));
    fs::write(&file, entry)?;

    let (outcome, read) = compile();
    assert_eq!((outcome, read.image().len(), read.symbol("put")), (Hit, 457, Some("_Z3putPi")));
    assert_stores(&read, 770_000);
    assert!(read.log().contains("\"unused\" was declared"), "{}", read.log());
    Ok(())
}
