//! `write_file`, and both it and `read_file` on kept threads.

use std::fs::{self, File};

use cuda_core::bytemuck::cast_slice;
use cuda_core::{CopyThreads, ErrorKind, MIB, Result, Stream};
use cuda_test_utils::{Fixture, fail_each_call, stream};
use rstest::rstest;
use tempfile::NamedTempFile;

use crate::faulty_file::{Fault, with_fault};
use crate::support::*;

#[rstest]
fn what_is_written_is_read_back_and_the_rest_of_the_file_is_kept(
    stream: Fixture<Stream>,
    #[values(false, true)] keeps_threads: bool,
) -> Result<()> {
    let (file, threads) = (NamedTempFile::new()?, CopyThreads::new(stream.device())?);
    fs::write(&file, b"header")?;
    let tensors = [words(1, MIB + 1), Vec::new(), words(2, 3)];
    let offsets = [18, 7, 6];
    let written = tensors.iter().map(|it| stream.upload(it)).collect::<Result<Vec<_>>>()?;
    let mut read = tensors.iter().map(|it| stream.zeros(it.len())).collect::<Result<Vec<_>>>()?;
    let (sources, targets) =
        (offsets.into_iter().zip(&written), offsets.into_iter().zip(&mut read));
    if keeps_threads {
        threads.write_file(&stream, file.as_file(), sources)?;
        threads.read_file(&stream, file.as_file(), targets)?;
    } else {
        stream.write_file(file.as_file(), sources)?;
        stream.read_file(file.as_file(), targets)?;
    }
    assert!(
        fs::read(&file)? == [b"header", cast_slice(&tensors[2]), cast_slice(&tensors[0])].concat()
    );
    for (buffer, tensor) in read.iter().zip(&tensors) {
        assert!(stream.download::<u32>(buffer)? == *tensor);
    }
    Ok(())
}

#[rstest]
fn a_write_that_could_not_be_right_is_refused_and_writes_nothing(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (file, buffer) = (NamedTempFile::new()?, stream.upload(&[1u8, 2])?);
    let appending = File::options().append(true).open(&file)?;
    for (file, offsets, problem) in [
        (file.as_file(), [1, 0], "ranges 1 and 0 overlap"),
        (file.as_file(), [0, u64::MAX], "range 1, at offset"),
        (&appending, [0, 2], "opened to append"),
        (&File::open(&file)?, [0, 2], "range 0 could not be written"),
    ] {
        let error = stream.write_file(file, offsets.map(|offset| (offset, &buffer))).unwrap_err();
        assert!(error.to_string().contains(problem), "{error}");
    }
    assert!(fs::read(&file)?.is_empty());
    Ok(())
}

#[rstest]
fn each_failed_write_is_an_error(stream: Fixture<Stream>) -> Result<()> {
    let (folder, buffer) = (tempfile::tempdir()?, stream.upload(&words(1, MIB / 4))?);
    let file = File::create(folder.path().join("rows"))?;
    for index in 0.. {
        let write = || stream.write_file(&file, [(0, &buffer)]);
        let (outcome, has_failed) =
            with_fault(folder.path(), index, Fault::Errno(libc::ENOSPC), write);
        assert_eq!(outcome.err().map(|error| error.kind()), has_failed.then_some(ErrorKind::Io));
        if !has_failed {
            assert!(index > 0);
            break;
        }
    }
    Ok(())
}

#[test]
fn a_failed_call_is_an_error_unless_all_was_written() {
    let expected = words(1, MIB / 8);
    fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let (file, buffer) = (NamedTempFile::new().unwrap(), stream.upload(&expected).unwrap());
        if sweep.attempt(|| stream.write_file(file.as_file(), [(0, &buffer)])).is_ok() {
            assert!(fs::read(&file).unwrap() == cast_slice::<u32, u8>(&expected));
        }
    });
}
