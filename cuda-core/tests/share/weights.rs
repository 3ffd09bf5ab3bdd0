//! Weights, which travel with their tensors' names, types and shapes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;

use cuda_core::safetensors::{Checkpoint, Dtype, Tensor, Weights};
use cuda_core::share::{Export, ExportKind};
use cuda_core::{Access, ErrorKind, HandleTypes, Result, SleepContents, Stream};
use cuda_test_utils::{Fixture, stream};
use rstest::rstest;
use safetensors::tensor::TensorView;
use tempfile::NamedTempFile;

use crate::peer::two_processes;
use crate::support::*;

const NAME: &str = "a \"größe\"\n";

/// Every byte is `value`.
fn checkpoint(value: u8) -> Result<(Checkpoint, NamedTempFile)> {
    let data = [value; 24];
    let tensors = [
        (NAME, TensorView::new(Dtype::BF16, vec![4, 3], &data).unwrap()),
        ("b", TensorView::new(Dtype::U8, vec![], &data[..1]).unwrap()),
    ];
    let file = NamedTempFile::new()?;
    fs::write(&file, safetensors::serialize(tensors, None).unwrap())?;
    Ok((Checkpoint::open(&file)?, file))
}

fn load(stream: &Stream, value: u8) -> Result<Weights> {
    let builder = Weights::builder(stream.device()).exportable(HandleTypes::FILE_DESCRIPTOR);
    builder.load(&checkpoint(value)?.0)
}

#[track_caller]
fn assert_holds(stream: &Stream, tensors: &BTreeMap<String, Tensor>, value: u8) {
    let found = tensors.iter().map(|(name, tensor)| {
        (&**name, tensor.dtype(), tensor.shape(), stream.download(tensor.bytes()).unwrap())
    });
    assert_eq!(
        Vec::from_iter(found),
        [(NAME, Dtype::BF16, &[4, 3][..], vec![value; 24]), ("b", Dtype::U8, &[], vec![value])]
    );
}

#[test]
fn attached_tensors_outlive_their_holder() -> Result<()> {
    two_processes(
        |link| {
            let stream = stream();
            let mut weights = load(&stream, 7)?;
            link.send(weights.export())?;
            link.wait_for_hang_up()
        },
        |link| {
            let stream = stream();
            let export = link.receive()?;
            assert_eq!(export.kind(), ExportKind::Weights);
            let tensors = export.import_weights(&stream)?;
            drop(export);
            link.kill();
            assert_holds(&stream, &tensors, 7);
            assert!(imported_bytes(&stream) > 0);
            drop(tensors);
            assert_eq!(imported_bytes(&stream), 0);
            Ok(())
        },
    )
}

#[rstest]
fn an_importer_keeps_one_whole_checkpoint_through_a_swap(stream: Fixture<Stream>) -> Result<()> {
    let mut weights = load(&stream, 1)?;
    let export = weights.export()?;
    let before = export.import_weights(&stream)?;
    weights.sleep(SleepContents::Discard)?;
    refused(weights.export(), ErrorKind::Asleep, "wake them");
    weights.wake_from(&checkpoint(2)?.0)?;
    assert_holds(&stream, &before, 1);
    assert_holds(&stream, &export.import_weights(&stream)?, 1);
    assert_holds(&stream, &weights.export()?.import_weights(&stream)?, 2);
    Ok(())
}

#[rstest]
fn each_kind_is_imported_only_as_itself(stream: Fixture<Stream>) -> Result<()> {
    let invalid = ErrorKind::InvalidArgument;
    let buffer = marked(&stream, shareable(&stream), 8)?.export()?;
    refused(buffer.import_weights(&stream), invalid, "not a set of weights");
    let weights = load(&stream, 1)?.export()?;
    refused(weights.import_virtual::<u8>(&stream, Access::ReadWrite), invalid, "not a virtual");
    let mut private = Weights::builder(stream.device()).load(&checkpoint(1)?.0)?;
    refused(private.export(), ErrorKind::NotSupported, "exportable");
    Ok(())
}

/// Other programs rely on these bytes.
#[rstest]
fn the_list_of_tensors_is_sealed_json_in_the_last_descriptor(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (header, mut descriptors) = load(&stream, 1)?.export()?.into_parts();
    assert_eq!(header[..16], *b"FRLX\x01\0\x80\0\x05\0\x01\0\x02\0\0\0");
    let mut list = File::from(descriptors.pop().unwrap());
    assert!(list.write_all(b" ").is_err() && list.set_len(0).is_err());
    let mut text = vec![0; list.metadata()?.len() as usize];
    std::os::unix::fs::FileExt::read_exact_at(&list, &mut text, 0)?;
    let expected = r#"{"a \"größe\"\n":{"dtype":"BF16","shape":[4,3],"data_offsets":[0,24]},"b":{"dtype":"U8","shape":[],"data_offsets":[256,257]}}"#;
    assert_eq!(String::from_utf8_lossy(&text), expected);
    Ok(())
}

#[rstest]
#[case(None, "no file")]
#[case(Some("{"), "not a JSON object")]
#[case(Some(r#"{"a":{"dtype":"U8","shape":[513],"data_offsets":[0,513]}}"#), "ends at byte 513")]
#[case(Some(r#"{"a":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}}"#), "not the size")]
#[case(Some(r#"{"a":{"dtype":"U8","shape":[1],"data_offsets":[1,2]}}"#), "not aligned")]
fn a_damaged_list_is_refused(
    stream: Fixture<Stream>,
    #[case] text: Option<&str>,
    #[case] cause: &str,
) -> Result<()> {
    let (header, mut descriptors) = load(&stream, 1)?.export()?.into_parts();
    descriptors[1] = match text {
        Some(text) => {
            let mut file = tempfile::tempfile()?;
            file.write_all(text.as_bytes())?;
            file.into()
        }
        None => unrelated_descriptors(1).remove(0),
    };
    let export = Export::from_parts(&header, descriptors)?;
    refused(export.import_weights(&stream), ErrorKind::InvalidArgument, cause);
    assert_eq!(imported_bytes(&stream), 0);
    Ok(())
}

#[rstest]
fn a_mutated_export_is_refused_or_gives_tensors_that_can_be_read(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (header, descriptors) = load(&stream, 1)?.export()?.into_parts();
    let list = br#"{"a":{"dtype":"BF16","shape":[4,3],"data_offsets":[0,24]},"b":{"dtype":"U8","shape":[0,9],"data_offsets":[256,256]}}"#;
    let (mut random, mut read) = (fastrand::Rng::with_seed(5), 0);
    for _ in 0..1500 {
        let (mut header, mut list) = (header.clone(), list.to_vec());
        let at = random.usize(..list.len());
        let words = ["", "0", "256", "512", "-", ",", "]", "9223372036854775808"];
        match random.bool() {
            true => header[random.usize(8..48)] = random.choice([0, 1, 2, 4, 0x20, 0xff]).unwrap(),
            false => _ = list.splice(at..=at, random.choice(words).unwrap().bytes()),
        }
        let mut file = tempfile::tempfile()?;
        file.write_all(&list)?;
        let export = Export::from_parts(&header, vec![descriptors[0].try_clone()?, file.into()]);
        let Ok(tensors) = export.and_then(|export| export.import_weights(&stream)) else {
            continue;
        };
        read += 1;
        for tensor in tensors.values() {
            let bits = tensor.dtype().bitsize();
            let bits = tensor.shape().iter().fold(bits, |bits, &it| bits.saturating_mul(it));
            assert_eq!(8 * stream.download(tensor.bytes())?.len(), bits);
        }
    }
    assert!((100..1000).contains(&read), "{read} were read");
    assert_eq!(imported_bytes(&stream), 0);
    Ok(())
}
