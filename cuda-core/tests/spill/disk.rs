//! The store's file.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use cuda_core::{ErrorKind, Result, SleepContents, SpillStore, Tier};
use cuda_test_utils::{Latch, rig};

use crate::faulty_file::open_file_in;
use crate::support::*;

fn the_file(engine: &Engine) -> Result<File> {
    Ok(File::options().read(true).write(true).open(open_file_in(engine.folder.path()).unwrap())?)
}

#[test]
fn the_file_has_no_name_is_its_owners_alone_and_keeps_to_its_cap() -> Result<()> {
    let engine = Engine::new(1, 0, 4)?;
    for _ in 0..5 {
        engine.assert_intact(&engine.pieces(4)?);
    }
    let metadata = the_file(&engine)?.metadata()?;
    assert_eq!((metadata.mode() & 0o777, metadata.nlink()), (0o600, 0));
    assert_eq!(metadata.len(), 4 * PIECE as u64);
    assert_eq!(engine.folder.path().read_dir()?.count(), 0);
    let Engine { budget, store, folder, .. } = engine;
    drop((budget, store));
    assert_eq!(open_file_in(folder.path()), None);
    Ok(())
}

/// The child is this same test, which fills a file in the folder that it is given and waits.
#[test]
fn the_file_is_gone_after_a_kill() -> Result<()> {
    const FOLDER: &str = "FERRULE_TEST_SPILL_FOLDER";
    if let Some(folder) = std::env::var_os(FOLDER) {
        let rig = rig();
        let device = rig.device();
        let store = SpillStore::builder(&device).directory(&folder, 8 * PIECE).build()?;
        let budget = store.budget(device.arena()?.clone(), PIECE);
        let stream = device.new_stream()?;
        let parts = (0..4).map(|seed| piece_in(&budget, &stream, seed, 0));
        let _parts = parts.collect::<Result<Vec<_>>>()?;
        let descriptor = open_file_in(folder.as_ref()).unwrap();
        println!("\nspilled to {}", descriptor.file_name().unwrap().display());
        // This ends only if the parent does.
        return Ok(std::io::stdin().read_to_end(&mut Vec::new()).map(drop)?);
    }
    let folder = tempfile::tempdir()?;
    let mut child = Command::new(std::env::current_exe()?)
        .args(["--exact", "disk::the_file_is_gone_after_a_kill", "--nocapture"])
        .env(FOLDER, folder.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
    let descriptor = lines.find_map(|line| Some(line.strip_prefix("spilled to ")?.to_owned()));
    let file = File::open(format!("/proc/{}/fd/{}", child.id(), descriptor.unwrap_or_default()));
    child.kill()?;
    assert_eq!(child.wait()?.signal(), Some(libc::SIGKILL));
    // Only this descriptor keeps it now.
    let metadata = file?.metadata()?;
    assert!(metadata.len() >= 3 * PIECE as u64);
    assert_eq!((metadata.nlink(), folder.path().read_dir()?.count()), (0, 0));
    Ok(())
}

#[test]
fn scattered_space_is_all_usable() -> Result<()> {
    let engine = Engine::new(2, 0, 4)?;
    let mut parts = Vec::new();
    for seed in 0..4 {
        parts.push(engine.piece(seed, 0)?);
        engine.spill_all()?;
    }
    drop((parts.remove(2), parts.remove(0)));
    let double = engine.stream.upload_in(&engine.budget, &words(7, PIECE / 2))?;
    let double = engine.budget.spillable(double, 0)?;
    engine.spill_all()?;
    assert_eq!((double.tier(), engine.read(&double)?), (Tier::Disk, words(7, PIECE / 2)));
    assert_eq!(engine.read(&parts[1])?, words(3, PIECE / 4));
    Ok(())
}

#[test]
fn a_damaged_or_shortened_file_is_an_error_and_never_data() -> Result<()> {
    let engine = Engine::new(1, 0, 4)?;
    let parts = engine.pieces(2)?;
    engine.spill_all()?;
    let file = the_file(&engine)?;
    let mut byte = [0];
    file.read_exact_at(&mut byte, 1000)?;
    file.write_all_at(&[byte[0] ^ 1], 1000)?;
    file.set_len(PIECE as u64 + 4096)?;
    for (part, problem) in parts.iter().zip(["is damaged", "could not be read"]) {
        part.prefetch(&engine.budget);
        let error = engine.read(part).unwrap_err();
        let message = error.to_string();
        assert_eq!(
            (error.kind(), part.tier(), engine.budget.used()),
            (ErrorKind::Io, Tier::Disk, 0)
        );
        assert!(message.contains(problem), "{message}");
        assert!(message.contains(engine.folder.path().to_str().unwrap()), "{message}");
    }
    file.write_all_at(&byte, 1000)?;
    engine.assert_intact(&parts[..1]);
    Ok(())
}

#[test]
fn a_folder_that_cannot_hold_a_file_is_named() -> Result<()> {
    let (rig, file) = (rig(), tempfile::NamedTempFile::new()?);
    for path in [file.path(), &file.path().with_extension("absent")] {
        let error = SpillStore::builder(&rig.device()).directory(path, PIECE).build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Io);
        assert!(error.to_string().contains(path.to_str().unwrap()), "{error}");
    }
    Ok(())
}

/// The write cannot end while its source is being written by a stream that is held.
#[test]
fn tasks_that_wait_for_the_disk_sleep_until_it_has_finished() -> Result<()> {
    let engine = Engine::new(2, 1, 8)?;
    let Engine { budget, stream, .. } = &engine;
    let other = stream.device().new_stream()?;
    let queries = [(); 2].map(|()| budget.child(PIECE));
    drop((engine.pieces(1)?, engine.spill_all()?));
    let mut slow = stream.zeros_in::<u8>(budget, PIECE)?;
    let _second = piece_in(&queries[1], &other, 1, 0)?;
    other.synchronize()?;
    let latch = Latch::hold(stream);
    stream.fill(&mut slow, 1)?;
    let _slow = budget.spillable(slow, -1)?;
    at_once(engine.store.spill(1))?;
    let _first = piece_in(&queries[0], &other, 0, 0)?;

    let mut tasks = queries.each_ref().map(|query| Task::waiting(query.reserve_async(PIECE)));
    for task in &mut tasks {
        task.nudge();
        task.assert_waits();
    }
    assert!(!tasks.iter().any(Task::is_woken));
    latch.release();
    while tasks[0].run().transpose()?.is_none() {
        std::thread::yield_now();
    }
    Ok(())
}

#[test]
fn a_buffer_that_is_asleep_is_no_failure_of_the_disk() -> Result<()> {
    let engine = Engine::new(2, 0, 4)?;
    let parts = engine.pieces(2)?;
    engine.budget.inner().sleep(SleepContents::Save)?;
    assert_eq!(engine.spill_all().unwrap_err().kind(), ErrorKind::Asleep);
    assert_eq!(engine.store.stats().failed_writes, 0);
    engine.budget.inner().wake()?;
    engine.spill_all()?;
    engine.assert_intact(&parts);
    Ok(())
}
