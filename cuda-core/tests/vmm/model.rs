//! Random operations on a virtual buffer and on a `Vec` give the same elements.

use cuda_core::{ErrorKind, Growth, PagePool, Result, SleepContents};
use cuda_test_utils::stream;
use rstest::rstest;

use crate::support::*;

const LONGEST: usize = 5 * CHUNK;

/// Sizes gather round the chunk boundaries, where the faults would be.
fn size_up_to(most: usize, random: &mut fastrand::Rng) -> usize {
    let near = (random.usize(..4) * CHUNK + random.usize(..3)).saturating_sub(1);
    if random.bool() { near.min(most) } else { random.usize(..=most) }
}

#[rstest]
fn a_virtual_buffer_agrees_with_a_vec(#[values(1, 2, 3, 4)] seed: u64) -> Result<()> {
    let home = stream();
    let streams = [home.clone(), home.device().new_stream()?];
    let mut builder = Bytes::builder(&home);
    if seed.is_multiple_of(2) {
        builder = builder.page_pool(&PagePool::builder(home.device()).cap(LONGEST).build()?);
    }
    let (mut buffer, mut model) = (builder.build()?, Vec::<u8>::new());
    let (mut random, mut blockers) = (fastrand::Rng::with_seed(seed), Vec::new());

    for step in 0..80 {
        let (stream, value) = (&streams[random.usize(..2)], random.u8(1..));
        let (len, address) = (model.len(), buffer.address());
        let mut growth = None;
        match random.u8(..10) {
            _ if buffer.is_asleep() && random.u8(..3) > 0 => buffer.wake()?,
            _ if buffer.is_asleep() => drop(refused(buffer.grow(1), ErrorKind::Asleep, "asleep")),
            0..3 => {
                let count = size_up_to(LONGEST - len, &mut random);
                growth = Some(buffer.grow(count)?);
                stream.fill(buffer.slice_mut(len..)?, value)?;
                model.extend_from_slice(&vec![value; count]);
            }
            3..5 => {
                let count = size_up_to(len, &mut random);
                buffer.shrink(count)?;
                model.truncate(len - count);
            }
            5..7 => {
                let start = size_up_to(len, &mut random);
                let bytes: Vec<_> = (start..len.min(start + 64)).map(|_| random.u8(..)).collect();
                stream.upload_into(&bytes, buffer.slice_mut(start..start + bytes.len())?)?;
                model[start..start + bytes.len()].copy_from_slice(&bytes);
            }
            7 => buffer.sleep(SleepContents::Save)?,
            8 => {
                buffer.sleep(SleepContents::Discard)?;
                buffer.wake()?;
                assert_eq!(stream.download(&buffer).is_err(), len > 0, "step {step}");
                stream.fill(&mut buffer, 0)?;
                model = vec![0; len];
            }
            _ => blockers.push(block(stream, &buffer)?),
        }
        assert_eq!(buffer.len(), model.len(), "step {step}");
        assert_eq!(buffer.address() != address, growth == Some(Growth::Moved), "step {step}");
        if !buffer.is_asleep() {
            assert_eq!(buffer.mapped_bytes(), model.len().next_multiple_of(CHUNK), "step {step}");
            // Not at every step, so that some changes meet work that is still queued.
            if step % 3 == 0 {
                assert!(stream.download(&buffer)? == model, "the elements differ at step {step}");
            }
        }
    }
    buffer.wake()?;
    assert!(home.download(&buffer)? == model, "the elements differ at the end");
    Ok(())
}
