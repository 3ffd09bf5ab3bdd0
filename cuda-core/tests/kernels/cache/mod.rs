//! The compile cache.

mod entries;
mod folders;
mod keys;
mod large;
mod processes;
mod spellings;
mod stored;

use std::fs;
use std::path::{Path, PathBuf};

use cuda_core::{CompileCache, Compiled, Compiler, Program, Result, Target};
use tempfile::TempDir;

use crate::HOPPER;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Outcome {
    Hit,
    Miss,
    Bypass,
}

/// A compiler with a cache of its own, beside which a test may keep other files.
struct Cached {
    compiler: Compiler,
    cache: CompileCache,
    scratch: TempDir,
}

impl Cached {
    fn new(compiler: Compiler) -> Result<Self> {
        let scratch = tempfile::tempdir()?;
        let cache = CompileCache::open(scratch.path().join("cache"))?;
        Ok(Self { compiler: compiler.with_cache(cache.clone()), cache, scratch })
    }

    fn cap(self, bytes: usize) -> Self {
        let cache = self.cache.cap(bytes);
        Self { compiler: self.compiler.with_cache(cache.clone()), cache, scratch: self.scratch }
    }

    fn folder(&self) -> PathBuf {
        self.scratch.path().join("cache")
    }

    fn watch(&self, job: impl FnOnce(&Compiler) -> Result<Compiled>) -> (Outcome, Compiled) {
        let before = self.cache.stats();
        let (compiled, after) = (job(&self.compiler).unwrap(), self.cache.stats());
        match (after.hits - before.hits, after.misses - before.misses) {
            (1, 0) => (Outcome::Hit, compiled),
            (0, 1) => (Outcome::Miss, compiled),
            _ => {
                assert_eq!(after.bypasses, before.bypasses + 1);
                (Outcome::Bypass, compiled)
            }
        }
    }

    /// Compiles what should store `value`, and checks that it does.
    #[track_caller]
    fn compile(&self, program: &Program, value: u32) -> Outcome {
        let (outcome, compiled) = self.watch(|it| it.compile(program, Target::ptx(HOPPER)));
        assert_stores(&compiled, value);
        outcome
    }

    #[track_caller]
    fn numbered(&self, number: u32) -> Outcome {
        self.compile(&numbered(number), FIRST_VALUE + number)
    }
}

/// Values from here on appear in PTX for no other reason.
const FIRST_VALUE: u32 = 770_000;

/// A kernel that stores `VALUE`, which `prelude` or an option defines.
fn storing(prelude: &str) -> Program {
    Program::new(format!("{prelude}\n__global__ void put(int* out) {{ *out = VALUE; }}"))
}

fn numbered(number: u32) -> Program {
    storing("").define("VALUE", FIRST_VALUE + number)
}

#[track_caller]
fn assert_stores(compiled: &Compiled, value: u32) {
    let ptx = compiled.ptx().unwrap();
    assert!(ptx.contains(&format!("{value};")), "{value} is not in: {ptx}");
}

fn files(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn bytes_in(folder: &Path) -> usize {
    files(folder).iter().map(|file| fs::metadata(file).unwrap().len() as usize).sum()
}
