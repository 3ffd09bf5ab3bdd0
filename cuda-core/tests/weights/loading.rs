//! Safetensors files, indexes and folders that are sound.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Seek, Write};

use cuda_core::safetensors::{Loader, Tensor};
use cuda_core::{Arena, ErrorKind, Graph, MIB, Result, SleepContents, Stream};
use cuda_test_utils::{Fixture, fail_each_call, stream};
use rstest::rstest;
use safetensors::Dtype;
use serde_json::json;

use crate::{Described, assert_says, contents, save};

const TENSORS: [Described<'_>; 6] = [
    ("matrix", Dtype::F32, &[300, 7]),
    ("odd", Dtype::U8, &[257]),
    ("scalar", Dtype::I64, &[]),
    ("empty", Dtype::F64, &[3, 0]),
    ("größe", Dtype::BF16, &[5]),
    ("packed", Dtype::F4, &[2, 3]),
];

#[track_caller]
fn assert_loaded(stream: &Stream, loaded: &BTreeMap<String, Tensor>, expected: &[Described<'_>]) {
    assert_eq!(loaded.len(), expected.len());
    for described @ &(name, dtype, shape) in expected {
        let tensor = &loaded[name];
        assert_eq!((tensor.dtype(), tensor.shape()), (dtype, shape));
        assert_eq!(tensor.bytes().address().as_raw() % 256, 0);
        assert!(stream.download(tensor.bytes()).unwrap() == contents(described), "{name}");
    }
}

#[rstest]
#[case::mixed(&TENSORS)]
#[case::none(&[])]
#[case::only_an_empty_one(&TENSORS[3..4])]
#[case::around_a_slab(&[
    ("a", Dtype::U8, &[64 * MIB - 256][..]),
    ("b", Dtype::U8, &[256]),
    ("c", Dtype::U8, &[1]),
    ("d", Dtype::U8, &[64 * MIB + 1]),
])]
fn each_tensor_has_its_shape_type_and_bytes_on_any_stream(
    stream: Fixture<Stream>,
    #[case] tensors: &[Described<'_>],
) -> Result<()> {
    let (folder, mut heard) = (tempfile::tempdir()?, Vec::new());
    let loader = Loader::new(&stream).on_progress(|done, total| heard.push((done, total)));
    let loaded = loader.load(save(&folder, "weights.bin", tensors))?;
    assert_loaded(&stream.device().new_stream()?, &loaded, tensors);
    let total = loaded.values().map(|tensor| tensor.bytes().len()).sum();
    assert_eq!(heard.last(), Some(&(total, total)));
    assert!(heard.is_sorted() && heard.iter().all(|&(_, all)| all == total), "{heard:?}");
    Ok(())
}

#[rstest]
fn elements_are_given_only_as_their_own_type(stream: Fixture<Stream>) -> Result<()> {
    let (folder, arena) = (tempfile::tempdir()?, Arena::builder(stream.device()).build()?);
    let loaded = Loader::new(&stream).resource(&arena).load(save(&folder, "a", &TENSORS))?;
    let scalar = loaded["scalar"].elements::<i64>()?;
    assert_eq!(stream.download(&scalar)?[0].to_le_bytes()[..], contents(&TENSORS[2]));
    assert_eq!(loaded["matrix"].elements::<f32>()?.len(), 2100);
    assert!(loaded["empty"].elements::<f64>()?.is_empty());
    assert_says(loaded["matrix"].elements::<u32>().unwrap_err(), &["\"matrix\"", "F32", "u32"]);
    assert_says(loaded["packed"].elements::<u8>().unwrap_err(), &["\"packed\""]);
    drop(loaded);
    assert!(arena.stats().live > 0);
    drop(scalar);
    assert_eq!(arena.stats().live, 0);
    Ok(())
}

#[rstest]
fn an_index_gives_every_tensor_of_its_shards(
    stream: Fixture<Stream>,
    #[values("model.safetensors.index.json", "unet.safetensors.index.json")] name: &str,
    #[values("", "\u{feff}")] mark: &str,
) -> Result<()> {
    let folder = tempfile::tempdir()?;
    save(&folder, "1.safetensors", &TENSORS[..1]);
    save(&folder, "2.safetensors", &TENSORS[1..]);
    let places = r#""matrix":"1.safetensors","odd":"2.safetensors","scalar":"./2.safetensors""#;
    let index = folder.path().join(name);
    fs::write(&index, format!("{mark}{{\"metadata\":{{}},\r\n\"weight_map\":{{{places}}}}}"))?;
    for path in [&index, folder.path()] {
        assert_loaded(&stream, &Loader::new(&stream).load(path)?, &TENSORS);
    }
    Ok(())
}

#[rstest]
fn a_folder_gives_its_usual_file_or_its_only_one(stream: Fixture<Stream>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let load = || Loader::new(&stream).load(&folder);
    assert_eq!(load().unwrap_err().kind(), ErrorKind::NotFound);
    fs::write(folder.path().join("._a.safetensors"), "left by macOS")?;
    save(&folder, "a.safetensors", &TENSORS[..1]);
    assert_loaded(&stream, &load()?, &TENSORS[..1]);
    save(&folder, "b.safetensors", &TENSORS[..2]);
    assert_says(load().unwrap_err(), &["a.safetensors", "b.safetensors", "name one"]);
    save(&folder, "model.safetensors", &TENSORS);
    assert_loaded(&stream, &load()?, &TENSORS);

    let in_capture = Graph::capture(stream.device(), |it| Loader::new(it).load(&folder).map(drop));
    assert_eq!(in_capture.unwrap_err().kind(), ErrorKind::Capture);
    Ok(())
}

#[rstest]
fn too_little_memory_names_the_tensor_and_leaves_nothing(stream: Fixture<Stream>) -> Result<()> {
    let (folder, arena) =
        (tempfile::tempdir()?, Arena::builder(stream.device()).cap(8 * MIB).build()?);
    save(&folder, "model.safetensors", &[TENSORS[0], ("vast", Dtype::U8, &[64 * MIB])]);
    let error = Loader::new(&stream).resource(&arena).load(&folder).unwrap_err();
    assert!(error.kind() == ErrorKind::OutOfMemory && error.out_of_memory().is_some());
    assert_says(error, &["model.safetensors", "\"vast\""]);
    assert_eq!((arena.stats().live, arena.stats().reserved), (0, 0));
    Ok(())
}

#[rstest]
fn the_progress_callback_may_put_the_resource_to_sleep(stream: Fixture<Stream>) -> Result<()> {
    let (folder, arena) = (tempfile::tempdir()?, Arena::builder(stream.device()).build()?);
    let path = save(&folder, "a", &TENSORS);
    let load = |progress: &dyn Fn() -> Result<()>| {
        Loader::new(&stream).resource(&arena).on_progress(|_, _| progress().unwrap()).load(&path)
    };
    let sleep = || arena.sleep(SleepContents::Save);
    assert_loaded(&stream, &load(&|| sleep().and_then(|()| arena.wake()))?, &TENSORS);
    assert_eq!(load(&sleep).unwrap_err().kind(), ErrorKind::Asleep);
    Ok(())
}

#[rstest]
fn a_large_load_reports_progress_on_the_way(stream: Fixture<Stream>) -> Result<()> {
    const FIRST: usize = 512 * MIB;
    let header = json!({
        "a": { "dtype": "U8", "shape": [FIRST], "data_offsets": [0, FIRST] },
        "b": { "dtype": "U8", "shape": [2], "data_offsets": [FIRST, FIRST + 2] },
    });
    let (header, mut file) = (header.to_string(), tempfile::NamedTempFile::new()?);
    file.write_all(&[&header.len().to_le_bytes(), header.as_bytes()].concat())?;
    file.seek_relative(FIRST as i64)?;
    file.write_all(&[7, 9])?;
    let mut heard = Vec::new();
    let loaded = Loader::new(&stream).on_progress(|done, _| heard.push(done)).load(&file)?;
    assert_eq!(heard, [0, FIRST, FIRST + 2]);
    assert_eq!(stream.download(loaded["b"].bytes())?, [7, 9]);
    Ok(())
}

#[test]
fn a_failed_load_leaves_nothing_and_can_be_repeated() {
    let folder = tempfile::tempdir().unwrap();
    save(&folder, "model.safetensors", &TENSORS[..3]);
    let calls = fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let arena = Arena::builder(stream.device()).build().unwrap();
        let load = || Loader::new(&stream).resource(&arena).load(&folder);
        let loaded = sweep.attempt(load).or_else(|_| {
            assert_eq!((arena.stats().live, arena.stats().reserved), (0, 0));
            load()
        });
        assert_loaded(&stream.device().new_stream().unwrap(), &loaded.unwrap(), &TENSORS[..3]);
    });
    assert!(calls > 5);
}

#[test]
fn a_large_load_pins_its_staging_in_one_call() -> Result<()> {
    const BYTES: usize = 256 * MIB;
    let rig = cuda_test_utils::Rig::simulated(cuda_test_utils::sim::Machine::new());
    let header = json!({ "a": { "dtype": "U8", "shape": [BYTES], "data_offsets": [0, BYTES] } });
    let header = header.to_string();
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(&[&header.len().to_le_bytes(), header.as_bytes()].concat())?;
    file.as_file().set_len((8 + header.len() + BYTES) as u64)?;
    Loader::new(&rig.device().new_stream()?).load(&file)?;
    let pins = |name: &&str| name.contains("HostRegister") || name.contains("HostAlloc");
    assert_eq!(rig.calls().names().into_iter().filter(pins).count(), 1);
    Ok(())
}
