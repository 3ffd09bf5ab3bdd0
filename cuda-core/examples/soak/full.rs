//! Threads that together keep one arena's cap 95% full, with work queued on all that they drop.

use std::time::{Duration, Instant};

use cuda_core::{
    Arena, Device, KIB, MIB, MemoryResource, OutOfMemoryCause, Sampler, TextureBuffer, View,
};

use crate::Outcome;
use crate::worker::{Patterned, Worker};

const CAP_FOR_EACH: usize = 48 * MIB;
const SHARE: usize = CAP_FOR_EACH / 100 * 95;
/// All the work that a request could be waiting for takes far less.
const STALLED: Duration = Duration::from_secs(8);

/// Some of a thread's share.
pub(crate) enum Part {
    Plain(Patterned),
    /// With its seed. Its texture goes later than it does, which must not keep the memory.
    Textured(TextureBuffer<u32>, u32),
}

impl Part {
    fn pattern(&self) -> (View<'_, u32>, u32) {
        match self {
            Self::Plain(Patterned { words, seed }) => (words.view(), *seed),
            Self::Textured(words, seed) => (words.view(), *seed),
        }
    }
}

pub(crate) fn arena(device: &Device, threads: usize) -> Outcome<Arena> {
    Ok(Arena::builder(device).cap(threads * CAP_FOR_EACH).label("full").build()?)
}

/// The shares add up to less than the cap, so only fragments may refuse a request.
pub(crate) fn replace_some(worker: &mut Worker<'_>) -> Outcome {
    let bytes = match worker.random.u8(..16) {
        0 => worker.random.usize(8 * MIB..16 * MIB),
        1..4 => worker.random.usize(4..256 * KIB),
        _ => worker.random.usize(MIB..4 * MIB),
    };
    while bytes + worker.share.iter().map(|it| 4 * it.pattern().0.len()).sum::<usize>() > SHARE {
        let_one_go(worker)?;
    }
    let stream = worker.stream()?;
    let start = Instant::now();
    let arena = &worker.common.full;
    let outcome = match worker.random.u8(..4) {
        0 => TextureBuffer::alloc(&stream, arena, bytes / 4).map(|words| Part::Textured(words, 0)),
        _ => arena.alloc(&stream, bytes / 4).map(|words| Part::Plain(Patterned { words, seed: 0 })),
    };
    if start.elapsed() > STALLED {
        return Err(format!("a request for {bytes} bytes took {:?}", start.elapsed()).into());
    }
    match outcome {
        Ok(mut part) => {
            match &mut part {
                Part::Plain(Patterned { words, seed }) => *seed = worker.write(words.view_mut())?,
                Part::Textured(words, seed) => {
                    words.texture(Sampler::nearest())?;
                    *seed = worker.write(words.view_mut())?;
                }
            }
            worker.share.push(part);
            Ok(())
        }
        Err(error)
            if error.out_of_memory().is_some_and(|it| it.cause == OutOfMemoryCause::Fragmented) =>
        {
            worker.refusals += 1;
            let_one_go(worker)
        }
        Err(error) => Err(error.into()),
    }
}

/// Drops a buffer with its check still queued.
pub(crate) fn let_one_go(worker: &mut Worker<'_>) -> Outcome {
    let Some(index) = worker.random.choice(0..worker.share.len()) else { return Ok(()) };
    let part = worker.share.swap_remove(index);
    let (words, seed) = part.pattern();
    worker.check(words, seed)
}
