use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cuda_core::interop::dlpack::{
    self, DataType, Element, Layout, ManagedTensor, Tensor, TypeCode,
};
use cuda_core::interop::with_foreign;
use cuda_core::safetensors::{Dtype, Loader};
use cuda_core::{ErrorKind, Graph, MemoryResource, PlainManaged, PlainPinned, Result, Stream};
use cuda_test_utils::{Latch, stream};
use rstest::rstest;

use crate::peer::{DlLegacy, FLOAT32, Received};

fn vector<T: Element>(stream: &Stream, values: &[T]) -> Result<Tensor<T>> {
    Tensor::new(stream.upload(values)?, Layout::packed(&[values.len()])?)
}

#[test]
fn a_consumer_sees_shape_strides_type_and_offset() -> Result<()> {
    let stream = stream();
    let buffer = stream.zeros::<f32>(10)?;
    let (address, layout) = (buffer.address(), Layout::strided(&[3, 2], &[1, 4])?.with_offset(2));
    let received = Received::new(Tensor::new(buffer, layout)?.export(&stream)?.0.into_raw());
    let (header, tensor) = (received.header(), received.header().tensor);
    assert_eq!((header.version[0], header.flags, tensor.device), (1, 0, [2, 0]));
    assert_eq!((tensor.code, tensor.bits, tensor.lanes), FLOAT32);
    assert_eq!(received.shape_and_strides(), [[3, 2], [1, 4]]);
    assert_eq!(received.first_element(), address.byte_add(8));
    Ok(())
}

#[rstest]
#[case::pinned(&PlainPinned::new(), 3)]
#[case::managed(&PlainManaged::new(), 13)]
fn the_device_type_follows_the_memory(
    #[case] resource: &dyn MemoryResource,
    #[case] device_type: i32,
) -> Result<()> {
    let stream = stream();
    let mut buffer = MemoryResource::alloc::<u8>(&resource, &stream, 4)?;
    stream.fill(&mut buffer, 7)?;
    let (managed, _) = Tensor::new(buffer, Layout::packed(&[4])?)?.export(&stream)?;
    assert_eq!(managed.device(), (device_type, 0));
    let tensor = Tensor::<u8>::import(managed)?;
    assert_eq!(tensor.buffer().kind(), resource.kind());
    assert_eq!(tensor.buffer().host_slice()?, [7; 4]);
    Ok(())
}

#[test]
fn the_consumers_stream_comes_after_ours() -> Result<()> {
    let stream = stream();
    let (consumer, mut tensor) = (stream.device().new_stream()?, vector(&stream, &[0u32; 4])?);
    let latch = Latch::hold(&stream);
    stream.fill(tensor.buffer_mut(), 1)?;
    let received = Received::new(tensor.export(&consumer)?.0.into_raw());
    // SAFETY: the tensor is ours on that stream.
    let read = || unsafe {
        with_foreign::<u32, _>(&consumer, received.first_element(), 4, |view| {
            consumer.download(&view)
        })
    };
    assert_eq!(latch.assert_blocks(read)?, [1; 4]);
    Ok(())
}

#[test]
fn a_tensor_comes_back_after_its_deleter_and_after_the_consumers_work() -> Result<()> {
    let stream = stream();
    let consumer = stream.device().new_stream()?;
    let (managed, claim) = vector(&stream, &[0u32; 4])?.export(&consumer)?;
    let (received, latch) = (Received::new(managed.into_raw()), Latch::hold(&consumer));
    // SAFETY: the tensor is ours on that stream.
    unsafe {
        with_foreign(&consumer, received.first_element(), 4, |view| consumer.fill(view, 2u32))?
    };
    let claim = claim.reclaim().unwrap_err();
    drop(received);
    let tensor = claim.reclaim().unwrap();
    assert_eq!(latch.assert_blocks(|| stream.download(tensor.buffer()))?, [2; 4]);
    Ok(())
}

#[test]
fn without_a_claim_the_deleter_frees_the_memory_from_any_thread() -> Result<()> {
    let stream = stream();
    let (managed, _) = vector(&stream, &[0u8; 256])?.export(&stream)?;
    assert_eq!(stream.device().arena()?.stats().live, 256);
    std::thread::spawn(move || drop(Received::new(managed.into_raw()))).join().unwrap();
    assert_eq!(stream.device().arena()?.stats().live, 0);
    Ok(())
}

#[test]
fn a_read_only_export_is_flagged_and_stays_readable_here() -> Result<()> {
    let stream = stream();
    let tensor = Arc::new(vector(&stream, &[1i16, 2])?);
    assert_eq!(Received::new(tensor.export_read_only(&stream)?.into_raw()).header().flags, 1);
    let mut theirs = Tensor::<i16>::import(tensor.export_read_only(&stream)?)?;
    assert!(stream.fill(theirs.buffer_mut(), 0).unwrap_err().to_string().contains("read-only"));
    assert_eq!(stream.download(theirs.buffer())?, stream.download(tensor.buffer())?);
    assert!(theirs.export(&stream).unwrap_err().to_string().contains("read-only"));
    let error = tensor.export_read_only(&stream)?.into_legacy_raw().unwrap_err();
    assert_eq!((error.kind(), Arc::strong_count(&tensor)), (ErrorKind::NotSupported, 1));
    Ok(())
}

#[test]
fn the_legacy_format_goes_both_ways() -> Result<()> {
    let stream = stream();
    let (managed, claim) = vector(&stream, &[1u64, 2, 3])?.export(&stream)?;
    let raw = managed.into_legacy_raw()?;
    // SAFETY: the tensor is live, and was made for this stream.
    let (tensor, managed) = unsafe {
        ((*raw.cast::<DlLegacy>()).tensor, ManagedTensor::from_legacy_raw(raw, &stream)?)
    };
    assert_eq!((tensor.ndim, tensor.code, tensor.bits), (1, 1, 64));
    assert_eq!(stream.download(Tensor::<u64>::import(managed)?.buffer())?, [1, 2, 3]);
    assert!(claim.reclaim().is_ok());
    Ok(())
}

#[test]
fn an_empty_tensor_has_a_null_pointer() -> Result<()> {
    let stream = stream();
    let tensor = Tensor::new(stream.zeros::<f32>(4)?, Layout::packed(&[2, 0])?.with_offset(9))?;
    let received = Received::new(tensor.export(&stream)?.0.into_raw());
    assert_eq!((received.header().tensor.data, received.shape_and_strides()[0]), (0, &[2, 0][..]));
    Ok(())
}

#[test]
fn a_layout_cannot_reach_outside_its_buffer() -> Result<()> {
    let stream = stream();
    for (layout, words) in [
        (Layout::packed(&[2, 3])?.with_offset(1), "elements 1 to 6, but the buffer has 6"),
        (Layout::strided(&[3], &[-1])?.with_offset(1), "elements -1 to 1"),
        (Layout::packed(&[])?.with_offset(usize::MAX), "but the buffer has 6"),
    ] {
        let error = Tensor::new(stream.zeros::<u8>(6)?, layout).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    let mut tensor = vector(&stream, &[0u8; 6])?;
    *tensor.buffer_mut() = stream.zeros(5)?;
    assert_eq!(tensor.export(&stream).unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert!(Layout::packed(&[1 << 40, 1 << 40]).is_err() && Layout::strided(&[1], &[]).is_err());
    Ok(())
}

#[test]
fn an_element_of_the_users_is_held_to_its_size() -> Result<()> {
    #[derive(Debug, Clone, Copy, Pod, Zeroable)]
    #[repr(transparent)]
    struct Flag<T>(T);
    impl<T: Element> Element for Flag<T> {
        const DATA_TYPE: DataType = DataType { code: TypeCode::BOOL, bits: 8, lanes: 1 };
    }
    let stream = stream();
    assert_eq!(vector(&stream, &[Flag(1u8)])?.export(&stream)?.0.data_type().to_string(), "bool");
    let error = vector(&stream, &[Flag(1u32)])?.export(&stream).unwrap_err();
    assert!(error.to_string().contains("has 4 bytes"), "{error}");
    Ok(())
}

#[test]
fn the_default_stream_is_number_one() -> Result<()> {
    let stream = stream();
    // SAFETY: the default stream always exists.
    let legacy = unsafe { stream.device().adopt_stream(std::ptr::null_mut(), ())? };
    assert_eq!(dlpack::stream_number(&legacy), 1);
    assert_eq!(dlpack::stream_number(&stream), stream.as_raw().addr());
    Ok(())
}

/// An import of the export would give host slices, and know nothing of the graph.
#[test]
fn host_memory_that_a_graph_writes_is_not_exported() -> Result<()> {
    let stream = stream();
    let mut buffer = PlainPinned::new().alloc::<u32>(&stream, 4)?;
    let graph = Graph::capture(stream.device(), |capture| capture.fill(&mut buffer, 7))?;
    let tensor = Arc::new(Tensor::new(buffer, Layout::packed(&[4])?)?);
    assert_eq!(tensor.export_read_only(&stream).unwrap_err().kind(), ErrorKind::InUse);
    let tensor = Arc::into_inner(tensor).unwrap();
    assert_eq!(tensor.export(&stream).unwrap_err().kind(), ErrorKind::InUse);
    graph.close()
}

#[test]
fn an_export_that_a_graph_writes_is_not_imported_here() -> Result<()> {
    let stream = stream();
    let mut buffer = stream.alloc::<u32>(4)?;
    let graph = Graph::capture(stream.device(), |capture| capture.fill(&mut buffer, 7))?;
    let (managed, exported) = Tensor::new(buffer, Layout::packed(&[4])?)?.export(&stream)?;
    assert_eq!(Tensor::<u32>::import(managed).unwrap_err().kind(), ErrorKind::InUse);
    graph.close()?;
    let (managed, _) = exported.reclaim().unwrap().export(&stream)?;
    Tensor::<u32>::import(managed).map(drop)
}

#[test]
fn an_idle_consumer_is_not_forgotten_among_many_readers() -> Result<()> {
    let stream = stream();
    let (device, tensor) = (stream.device(), Arc::new(vector(&stream, &[1u32; 4])?));
    let theirs = device.new_stream()?;
    // SAFETY: the clone keeps the stream alive.
    let consumer = unsafe { device.adopt_stream(theirs.as_raw(), theirs.clone())? };
    let received = Received::new(tensor.export_read_only(&consumer)?.into_raw());
    drop(consumer);
    theirs.synchronize()?;
    for _ in 0..40 {
        device.new_stream()?.download(tensor.buffer())?;
    }

    let mut seen = theirs.zeros::<u32>(4)?;
    let latch = Latch::hold(&theirs);
    latch.assert_blocks(|| {
        // SAFETY: the tensor is ours to read on that stream.
        unsafe {
            with_foreign(&theirs, received.first_element(), 4, |view| {
                theirs.copy(&view, &mut seen)
            })?
        };
        drop(received);
        let mut tensor = Arc::into_inner(tensor).unwrap();
        stream.fill(tensor.buffer_mut(), 2)?;
        stream.synchronize()
    })?;
    assert_eq!(theirs.download(&seen)?, [1; 4]);
    Ok(())
}

/// The exporter's next host slice would know nothing of a discard.
#[test]
fn the_pages_of_an_imported_tensor_are_not_discarded() -> Result<()> {
    let rig = cuda_test_utils::Rig::simulated(cuda_test_utils::sim::Machine::new());
    let (stream, len) = (rig.device().new_stream()?, cuda_core::MIB);
    let buffer = stream.zeros_in::<u8>(&PlainManaged::new(), len)?;
    let (managed, _claim) = Tensor::new(buffer, Layout::packed(&[len])?)?.export(&stream)?;
    stream.discard(Tensor::<u8>::import(managed)?.buffer_mut())?;
    assert_eq!(rig.calls().count_of("cuMemDiscardBatchAsync"), 0);
    Ok(())
}

#[rstest]
#[case::device(&cuda_core::PlainDevice::new())]
#[case::pinned(&PlainPinned::new())]
fn part_of_a_frozen_buffer_is_exported_read_only(
    #[case] resource: &dyn MemoryResource,
) -> Result<()> {
    let stream = stream();
    let mut buffer = MemoryResource::alloc::<u32>(&resource, &stream, 6)?;
    stream.upload_into(&[1, 2, 3, 4, 5, 6], &mut buffer)?;
    let part = buffer.freeze()?.slice(1..)?;
    assert!(part.export_dlpack(&Layout::packed(&[6])?, &stream).is_err());
    let consumer = stream.device().new_stream()?;
    let managed = part.export_dlpack(&Layout::packed(&[2, 2])?.with_offset(1), &consumer)?;
    assert!(managed.is_read_only());
    drop(part);
    let mut theirs = Tensor::<u32>::import(managed)?;
    assert_eq!(consumer.download(theirs.buffer())?, [3, 4, 5, 6]);
    assert!(consumer.fill(theirs.buffer_mut(), 0).is_err());
    Ok(())
}

#[rstest]
#[case(Dtype::BF16, Some((4, 16)))]
#[case(Dtype::BOOL, Some((6, 8)))]
#[case(Dtype::F8_E4M3, Some((10, 8)))]
#[case(Dtype::F4, None)]
fn a_loaded_tensor_is_exported_with_its_shape_and_type(
    #[case] dtype: Dtype,
    #[case] code_and_bits: Option<(u8, u8)>,
) -> Result<()> {
    let stream = stream();
    let data = vec![0; 6 * dtype.bitsize() / 8];
    let view = safetensors::tensor::TensorView::new(dtype, vec![3, 2], &data).unwrap();
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, safetensors::serialize([("a", &view), ("b", &view)], None).unwrap())?;
    let loaded = &Loader::new(&stream).load(&file)?["b"];
    let exported = loaded.export_dlpack(&stream);
    let Some(code_and_bits) = code_and_bits else {
        assert_eq!(exported.unwrap_err().kind(), ErrorKind::NotSupported);
        return Ok(());
    };
    let received = Received::new(exported?.into_raw());
    let header = received.header();
    assert_eq!((header.flags, (header.tensor.code, header.tensor.bits)), (1, code_and_bits));
    assert_eq!(received.shape_and_strides(), [[3, 2], [2, 1]]);
    assert_eq!(received.first_element(), loaded.bytes().address());
    Ok(())
}
