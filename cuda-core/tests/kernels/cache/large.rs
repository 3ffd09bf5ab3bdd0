//! A folder with many entries: what a miss costs there, and its cap.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::os::fd::FromRawFd;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use cuda_core::{CompileCache, Result, Target};
use rstest::rstest;

use super::Outcome::{Hit, Miss};
use super::{Cached, bytes_in, files, numbered};
use crate::HOPPER;

const ENTRY_BYTES: usize = 1000;

fn old_entry(cached: &Cached, number: u64) -> PathBuf {
    cached.folder().join(format!("v1-{number:064x}.ferrule-cache"))
}

/// Adds entries as an earlier release would. Those with lower numbers are older.
fn add_old_entries(cached: &Cached, numbers: Range<u64>) {
    for number in numbers {
        let file = File::create(old_entry(cached, number)).unwrap();
        file.set_len(ENTRY_BYTES as u64).unwrap();
        file.set_modified(UNIX_EPOCH + Duration::from_secs(number)).unwrap();
    }
}

/// Whether the folder was listed during `work`, as inotify tells it.
fn is_listed_during(cached: &Cached, work: impl FnOnce()) -> bool {
    let folder = CString::new(cached.folder().into_os_string().into_encoded_bytes()).unwrap();
    // SAFETY: the descriptor is new and checked, and the path ends with a NUL.
    let mut events = unsafe {
        let descriptor = libc::inotify_init1(libc::IN_NONBLOCK | libc::IN_CLOEXEC);
        assert!(libc::inotify_add_watch(descriptor, folder.as_ptr(), libc::IN_ACCESS) >= 0);
        File::from_raw_fd(descriptor)
    };
    work();
    let mut bytes = vec![0; 1 << 16];
    let len = events.read(&mut bytes).unwrap_or(0);
    // Events are padded to their header's size, and no name looks like a header.
    let listing = (libc::IN_ACCESS | libc::IN_ISDIR).to_ne_bytes();
    bytes[..len].chunks(size_of::<libc::inotify_event>()).any(|event| event[4..8] == listing)
}

#[rstest]
#[case::with_room(4000 * ENTRY_BYTES)]
#[case::at_the_cap(2000 * ENTRY_BYTES)]
fn only_the_first_miss_lists_the_folder(#[case] cap: usize) -> Result<()> {
    let (cached, compiler) = (Cached::new(compiler!())?, compiler!());
    add_old_entries(&cached, 0..2000);
    let miss = |number| {
        // A cache of its own, as a new process has.
        let cache = CompileCache::open(cached.folder()).unwrap().cap(cap);
        let compiler = compiler.clone().with_cache(cache.clone());
        compiler.compile(&numbered(number), Target::ptx(HOPPER)).unwrap();
        assert_eq!((cache.stats().misses, cache.stats().failed_writes), (1, 0));
    };
    let listed = (0..20).filter(|&number| is_listed_during(&cached, || miss(number)));
    assert_eq!(Vec::from_iter(listed), [0]);
    assert!(bytes_in(&cached.folder()) <= cap);
    Ok(())
}

#[test]
fn the_cap_holds_after_each_write_and_the_oldest_go_first() -> Result<()> {
    let cap = 200 * ENTRY_BYTES;
    let cached = Cached::new(compiler!())?.cap(cap);
    add_old_entries(&cached, 0..200);
    for number in 0..60 {
        assert_eq!(cached.numbered(number), Miss);
        let bytes = bytes_in(&cached.folder());
        assert!((cap * 9 / 10..=cap).contains(&bytes), "{bytes}");
    }
    assert!((0..60).all(|number| cached.numbered(number) == Hit));
    assert!((0..200).map(|number| old_entry(&cached, number).exists()).is_sorted());
    Ok(())
}

#[test]
fn the_cap_holds_for_many_writers_and_for_files_that_others_add() -> Result<()> {
    let cap = 200 * ENTRY_BYTES;
    let cached = Cached::new(compiler!())?.cap(cap);
    add_old_entries(&cached, 0..195);
    thread::scope(|scope| {
        for first in [0, 15, 30, 45] {
            let compiler = &cached.compiler;
            scope.spawn(move || {
                for number in first..first + 15 {
                    compiler.compile(&numbered(number), Target::ptx(HOPPER)).unwrap();
                }
            });
        }
    });
    assert!(bytes_in(&cached.folder()) <= cap);
    assert_eq!(cached.cache.stats().failed_writes, 0);

    add_old_entries(&cached, 1000..1100);
    cached.numbered(60);
    assert!(bytes_in(&cached.folder()) <= cap);
    let cached = cached.cap(cap / 4);
    cached.numbered(61);
    assert!(bytes_in(&cached.folder()) <= cap / 4);
    Ok(())
}

#[test]
fn a_tally_that_is_damaged_or_stays_locked_stops_no_write() -> Result<()> {
    let cap = 200 * ENTRY_BYTES;
    let cached = Cached::new(compiler!())?.cap(cap);
    add_old_entries(&cached, 0..200);
    cached.numbered(0);
    let tally = cached.folder().join("tally.ferrule-cache");
    assert!(files(&cached.folder()).contains(&tally));
    for (bytes, number) in [&[][..], &[0; 24], &[0xff; 24], &[1; 99]].into_iter().zip(1..) {
        fs::write(&tally, bytes)?;
        assert!(is_listed_during(&cached, || assert_eq!(cached.numbered(number), Miss)));
    }
    let held = File::open(&tally)?;
    rustix::fs::flock(&held, rustix::fs::FlockOperation::LockExclusive).unwrap();
    assert_eq!([cached.numbered(9), cached.numbered(9)], [Miss, Hit]);
    assert!(bytes_in(&cached.folder()) <= cap);
    Ok(())
}
