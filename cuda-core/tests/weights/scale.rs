//! Checkpoints with more shards than a process may open, or more header than the host can parse.

use std::fs;
use std::path::PathBuf;

use cuda_core::safetensors::{Checkpoint, Loader};
use cuda_core::{ErrorKind, MIB};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Rig, isolated};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::{assert_says, heap};

#[cfg(target_os = "linux")]
#[test]
fn more_shards_load_and_wake_than_files_may_be_open() {
    use cuda_core::SleepContents;
    use cuda_core::safetensors::Weights;
    use safetensors::Dtype;

    const SHARDS: usize = 1630;
    isolated(|| {
        let limit = libc::rlimit { rlim_cur: 1024, rlim_max: 1024 };
        // SAFETY: the pointer is valid, and this process runs no other test.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
        let stream = cuda_test_utils::stream();
        let folder = tempfile::tempdir().unwrap();
        let mut places = Map::new();
        for number in 1..=SHARDS {
            let name = format!("t{number}");
            let file = format!("model-{number:05}-of-{SHARDS:05}.safetensors");
            crate::save(&folder, &file, &[(&name, Dtype::U8, &[5])]);
            places.insert(name, file.into());
        }
        let index = json!({ "weight_map": places }).to_string();
        fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();

        let loaded = Loader::new(&stream).load(&folder).unwrap();
        let checkpoint = Checkpoint::open(&folder).unwrap();
        let mut weights = Weights::builder(stream.device()).load(&checkpoint).unwrap();
        weights.sleep(SleepContents::Discard).and_then(|()| weights.wake()).unwrap();
        for tensors in [&loaded, weights.tensors()] {
            assert_eq!(tensors.len(), SHARDS);
            for (name, tensor) in tensors.iter().step_by(7) {
                let expected = crate::contents(&(name, Dtype::U8, &[5]));
                assert_eq!(stream.download(tensor.bytes()).unwrap(), expected);
            }
        }
    });
}

/// A file of `count` empty tensors, with `padding` bytes of blanks in its header.
fn save_header(folder: &TempDir, count: usize, padding: usize) -> PathBuf {
    let empty = json!({ "dtype": "U8", "shape": [0], "data_offsets": [0, 0] });
    let tensors = Map::from_iter((0..count).map(|index| (index.to_string(), empty.clone())));
    let header = Value::from(tensors).to_string() + &" ".repeat(padding);
    let path = folder.path().join("model.safetensors");
    fs::write(&path, [&header.len().to_le_bytes(), header.as_bytes()].concat()).unwrap();
    path
}

#[test]
fn each_large_allocation_for_a_header_and_an_index_is_refused_in_turn() {
    isolated(|| {
        let folder = tempfile::tempdir().unwrap();
        save_header(&folder, 4000, 0);
        let index = folder.path().join("model.safetensors.index.json");
        let places = json!({ "weight_map": { "0": "model.safetensors" } }).to_string();
        fs::write(&index, places + &" ".repeat(MIB / 4)).unwrap();
        for nth in 1.. {
            match heap::refusing(nth, || Checkpoint::open(&index)) {
                (Ok(checkpoint), false) if nth > 4 => {
                    return assert_eq!(checkpoint.tensors().len(), 4000);
                }
                (outcome, _) => assert_eq!(outcome.unwrap_err().kind(), ErrorKind::OutOfMemory),
            }
        }
    });
}

#[test]
fn a_header_is_refused_where_the_control_group_has_no_room_to_parse_it() {
    let rig = Rig::simulated(Machine::builder().host_limit(32 * MIB).build());
    let folder = tempfile::tempdir().unwrap();
    let path = save_header(&folder, 1, 4 * MIB);
    let error = Loader::new(&rig.device().new_stream().unwrap()).load(path).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_says(error, &["model.safetensors", "the host has too little memory"]);
}

#[test]
fn a_load_stays_within_the_memory_that_it_asks_for_first() {
    isolated(|| {
        let stream = cuda_test_utils::stream();
        let folder = tempfile::tempdir().unwrap();
        let path = save_header(&folder, 5000, 0);
        let (loaded, peak) = heap::peak_during(|| Loader::new(&stream).load(&path).unwrap());
        let asked = 16 * path.metadata().unwrap().len() as usize;
        assert!(loaded.len() == 5000 && peak < asked + MIB / 16, "{peak} of {asked}");
    });
}
