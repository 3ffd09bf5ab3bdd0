//! Weights that wake from their files, or from those of another checkpoint.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use cuda_core::safetensors::{Checkpoint, Selection, Weights};
use cuda_core::{ErrorKind, Graph, HostBackup, MIB, Result, Sleep, SleepContents, Stream};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Fixture, Latch, Rig, fail_each_call, isolated, stream};
use rstest::rstest;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::{Described, assert_says, contents, heap, save};

const DISCARD: SleepContents = SleepContents::Discard;
const TENSORS: [Described<'_>; 3] =
    [("a", Dtype::U8, &[3, MIB + 1]), ("b", Dtype::U8, &[7]), ("empty", Dtype::U8, &[0])];

/// A file in which every byte of `tensors` is `value`.
fn save_step(path: &Path, tensors: &[Described<'_>], value: u8) -> PathBuf {
    let data = Vec::from_iter(tensors.iter().map(|it| vec![value; contents(it).len()]));
    let views = tensors.iter().zip(&data).map(|(&(name, dtype, shape), data)| {
        (name, TensorView::new(dtype, shape.to_vec(), data).unwrap())
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
    path.into()
}

fn step(folder: impl AsRef<Path>, value: u8) -> Checkpoint {
    Checkpoint::open(save_step(&folder.as_ref().join(value.to_string()), &TENSORS, value)).unwrap()
}

fn load(stream: &Stream, checkpoint: &Checkpoint) -> Result<Weights> {
    Weights::builder(stream.device()).load(checkpoint)
}

#[track_caller]
fn assert_all(stream: &Stream, weights: &Weights, value: u8) {
    for tensor in weights.tensors().values() {
        assert!(stream.download(tensor.bytes()).unwrap() == vec![value; tensor.bytes().len()]);
    }
}

#[track_caller]
fn assert_asleep(stream: &Stream, weights: &Weights) {
    assert!(weights.is_asleep());
    let error = stream.download(weights.tensors()["b"].bytes()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Asleep);
    assert_says(error, &["a set of weights is asleep"]);
    assert_eq!(held(stream), 0);
}

fn held(stream: &Stream) -> usize {
    let holders = stream.device().memory_report().unwrap().holders.into_iter();
    holders.filter(|it| it.label.as_deref() == Some("weights")).map(|it| it.bytes()).sum()
}

#[rstest]
fn a_graph_replays_after_a_wake_and_after_a_swap(stream: Fixture<Stream>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut weights = load(&stream, &step(&folder, 1))?;
    assert_eq!(held(&stream), 4 * MIB);
    let source = weights.tensors()["b"].bytes().clone();
    let mut target = stream.zeros::<u8>(7)?;
    let mut graph = Graph::capture(stream.device(), |it| it.copy(&source, &mut target))?;
    for (next, expected) in [(None, 1), (Some(2), 2), (None, 2)] {
        weights.sleep(DISCARD)?;
        assert_asleep(&stream, &weights);
        assert_eq!(graph.replay(&stream).unwrap_err().kind(), ErrorKind::Asleep);
        match next {
            Some(value) => weights.wake_from(step(&folder, value))?,
            None => weights.wake()?,
        }
        graph.replay(&stream)?;
        assert_eq!(stream.download(&target)?, [expected; 7]);
        assert_all(&stream, &weights, expected);
    }
    Ok(())
}

#[test]
fn a_sleep_copies_nothing_and_takes_no_host_memory() {
    isolated(|| {
        let rig = cuda_test_utils::rig();
        let stream = rig.device().new_stream().unwrap();
        let folder = tempfile::tempdir().unwrap();
        let mut weights = load(&stream, &step(&folder, 1)).unwrap();
        rig.calls().clear();
        let ((), peak) = heap::peak_during(|| weights.sleep(DISCARD).unwrap());
        assert!(peak < MIB / 8, "{peak}");
        let calls = rig.calls().names();
        let made = |word| calls.iter().any(|call| call.contains(word));
        assert!(made("Unmap") && !made("Memcpy") && !made("Host"), "{calls:?}");
    });
}

#[rstest]
fn slices_wake_as_they_were_loaded(stream: Fixture<Stream>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let tensor = ("a", Dtype::U8, &[2, 6][..]);
    let right_half = |_: &_| Selection::Rank { dimension: 1, rank: 1, ranks: 2 };
    let checkpoint = Checkpoint::open(save(&folder, "a", &[tensor]))?.select(right_half)?;
    let mut heard = Vec::new();
    let builder = Weights::builder(stream.device());
    let mut weights =
        builder.on_progress(|done, total| heard.push((done, total))).load(&checkpoint)?;
    assert_eq!(heard, [(0, 6), (6, 6)]);
    weights.sleep(DISCARD).and_then(|()| weights.wake())?;
    let whole = contents(&tensor);
    assert_eq!(
        stream.download(weights.tensors()["a"].bytes())?,
        [&whole[3..6], &whole[9..]].concat()
    );
    Ok(())
}

#[rstest]
#[case::gone(|path: &Path| fs::remove_file(path).unwrap(), "gone")]
#[case::truncated(|path: &Path| fs::write(path, "").unwrap(), "\"a\" could not be read")]
#[case::saved_over(|path: &Path| drop(save_step(path, &TENSORS, 9)), "\"a\" has changed")]
#[case::one_bit_with_its_time_kept(flip_last_bit, "\"b\" has changed")]
fn a_changed_file_never_gives_other_weights(
    stream: Fixture<Stream>,
    #[case] change: fn(&Path),
    #[case] cause: &str,
) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = save_step(&folder.path().join("model.safetensors"), &TENSORS, 1);
    let mut weights = load(&stream, &Checkpoint::open(&path)?)?;
    assert_all(&stream, &weights, 1);
    weights.sleep(DISCARD)?;
    change(&path);
    let error = weights.wake().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Io);
    assert_says(error, &["model.safetensors", cause, "wake_from"]);
    assert_asleep(&stream, &weights);

    // A new file with the same tensors will do.
    save_step(&path, &TENSORS, 1);
    weights.wake()?;
    assert_all(&stream, &weights, 1);
    Ok(())
}

fn flip_last_bit(path: &Path) {
    let time = path.metadata().unwrap().modified().unwrap();
    let mut bytes = fs::read(path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(path, bytes).unwrap();
    File::options().write(true).open(path).unwrap().set_modified(time).unwrap();
}

#[rstest]
fn a_swap_takes_the_same_tensors_in_other_shards(stream: Fixture<Stream>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut weights = load(&stream, &step(&folder, 1))?;
    save(&folder, "x", &TENSORS[1..]);
    save(&folder, "y", &TENSORS[..1]);
    let index = folder.path().join("model.safetensors.index.json");
    fs::write(&index, r#"{"weight_map": {"a": "y", "b": "x"}}"#)?;
    weights.sleep(DISCARD)?;
    weights.wake_from(&Checkpoint::open(index)?)?;
    fs::remove_file(folder.path().join("1"))?;
    weights.sleep(DISCARD).and_then(|()| weights.wake())?;
    for tensor in &TENSORS {
        assert!(stream.download(weights.tensors()[tensor.0].bytes())? == contents(tensor));
    }
    Ok(())
}

#[rstest]
#[case::missing(&[TENSORS[0], TENSORS[2]], "lacks the tensor \"b\"")]
#[case::extra(&[TENSORS[0], TENSORS[1], TENSORS[2], ("c", Dtype::U8, &[1][..])], "\"c\" has no place")]
#[case::shape(&[TENSORS[0], ("b", Dtype::U8, &[7, 1][..]), TENSORS[2]], "\"b\" is [7, 1] of U8")]
#[case::dtype(&[TENSORS[0], ("b", Dtype::I8, &[7][..]), TENSORS[2]], "\"b\" is [7] of I8")]
fn a_swap_for_other_tensors_is_refused(
    stream: Fixture<Stream>,
    #[case] tensors: &[Described<'_>],
    #[case] cause: &str,
) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut weights = load(&stream, &step(&folder, 1))?;
    assert_eq!(weights.wake_from(step(&folder, 2)).unwrap_err().kind(), ErrorKind::InUse);
    weights.sleep(DISCARD)?;
    let other = Checkpoint::open(save(&folder, "other", tensors))?;
    assert_says(weights.wake_from(&other).unwrap_err(), &[cause]);
    weights.wake()?;
    assert_all(&stream, &weights, 1);
    Ok(())
}

#[rstest]
fn a_backup_outlasts_the_file_and_a_failed_swap_but_not_a_swap(
    stream: Fixture<Stream>,
    #[values(false, true)] is_kept: bool,
) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let backup = HostBackup::new(stream.device(), 64 * MIB);
    let sleep = |weights: &mut dyn Sleep| match is_kept {
        true => weights.sleep_to(&backup),
        false => weights.sleep(SleepContents::Save),
    };
    let mut weights = load(&stream, &step(&folder, 1))?;
    fs::remove_file(folder.path().join("1"))?;
    sleep(&mut weights)?;
    let cut_short = step(&folder, 2);
    File::options().write(true).open(folder.path().join("2"))?.set_len(2 * MIB as u64)?;
    assert_eq!(weights.wake_from(&cut_short).unwrap_err().kind(), ErrorKind::Io);
    assert_asleep(&stream, &weights);
    weights.wake()?;
    assert_all(&stream, &weights, 1);

    sleep(&mut weights)?;
    weights.wake_from(step(&folder, 3))?;
    assert_eq!(backup.usage()?.live, 0);
    sleep(&mut weights).and_then(|()| weights.wake())?;
    assert_all(&stream, &weights, 3);
    Ok(())
}

#[rstest]
fn no_reader_sees_half_of_each(stream: Fixture<Stream>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let steps = [step(&folder, 1), step(&folder, 2)];
    let mut weights = load(&stream, &steps[0])?;
    let tensor = weights.tensors()["a"].bytes().clone();
    let is_over = AtomicBool::new(false);
    let read = |reader: Stream| {
        let whole = [1, 2].map(|value| vec![value; tensor.len()]);
        while !is_over.load(Relaxed) {
            match reader.download(&tensor) {
                Ok(bytes) => assert!(whole.contains(&bytes)),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Asleep),
            }
            thread::yield_now();
        }
    };
    thread::scope(|scope| {
        for reader in [stream.fork()?, stream.fork()?] {
            scope.spawn(|| read(reader));
        }
        let swapped = steps.iter().cycle().take(12).try_for_each(|next| {
            weights.sleep(DISCARD)?;
            weights.wake_from(next)?;
            stream.download(&tensor).map(drop)
        });
        is_over.store(true, Relaxed);
        swapped
    })
}

#[rstest]
fn a_sleep_and_the_last_drop_wait_for_readers(stream: Fixture<Stream>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut weights = load(&stream, &step(&folder, 1))?;
    let tensor = weights.tensors()["b"].bytes().clone();
    let mut target = stream.zeros::<u8>(7)?;
    let latch = Latch::hold(&stream);
    stream.copy(&tensor, &mut target)?;
    latch.assert_blocks(|| weights.sleep(DISCARD))?;
    assert_eq!(stream.download(&target)?, [1; 7]);

    weights.wake_from(step(&folder, 2))?;
    drop(weights);
    let latch = Latch::hold(&stream);
    stream.copy(&tensor, &mut target)?;
    latch.assert_blocks(|| drop(tensor));
    assert_eq!((stream.download(&target)?, held(&stream)), (vec![2; 7], 0));
    Ok(())
}

#[rstest]
fn tensors_of_weights_that_were_dropped_asleep_stay_asleep(stream: Fixture<Stream>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut weights = load(&stream, &step(&folder, 1))?;
    let tensor = weights.tensors()["b"].bytes().clone();
    stream.download(&tensor)?;
    weights.sleep(DISCARD)?;
    drop(weights);
    assert_eq!(stream.download(&tensor).unwrap_err().kind(), ErrorKind::Asleep);
    Ok(())
}

#[rstest]
fn weights_with_no_bytes_sleep_and_wake(stream: Fixture<Stream>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let checkpoint = Checkpoint::open(save(&folder, "a", &TENSORS[2..]))?;
    let mut weights = load(&stream, &checkpoint)?;
    weights.sleep(DISCARD).and_then(|()| weights.wake())?;
    weights.sleep(SleepContents::Save).and_then(|()| weights.wake_from(&checkpoint))?;
    assert!(!weights.is_asleep() && weights.tensors()["empty"].bytes().is_empty());
    Ok(())
}

#[test]
fn a_wake_on_a_full_device_can_be_repeated() -> Result<()> {
    let rig = Rig::simulated(Machine::builder().memory(64 * MIB).build());
    let stream = rig.device().new_stream()?;
    let folder = tempfile::tempdir()?;
    let mut weights = load(&stream, &step(&folder, 1))?;
    weights.sleep(DISCARD)?;
    let trainer = stream.alloc::<u8>(rig.device().memory_info()?.free - 2 * MIB)?;
    assert!(weights.wake().unwrap_err().out_of_memory().is_some());
    drop(trainer);
    weights.wake()?;
    assert_all(&stream, &weights, 1);
    Ok(())
}

#[rstest]
fn each_call_of_a_load_a_sleep_and_a_swap_may_fail(
    #[values(DISCARD, SleepContents::Save)] contents: SleepContents,
) {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = [1, 2].map(|value| {
        let path = save_step(&folder.path().join(value.to_string()), &TENSORS[1..], value);
        Checkpoint::open(path).unwrap()
    });
    let calls = fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let mut loaded = None;
        let swapped = sweep.attempt(|| {
            let weights = loaded.insert(load(&stream, &first)?);
            weights.sleep(contents)?;
            weights.wake_from(&second)
        });
        if let Some(mut weights) = loaded {
            weights.wake().unwrap();
            assert_all(&stream, &weights, if swapped.is_ok() { 2 } else { 1 });
        }
    });
    assert!(calls > 15);
}
