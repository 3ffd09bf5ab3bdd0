//! Each kind of transfer, with each of its driver calls failing in turn.

use cuda_core::{Buffer, MIB, MemoryResource, PinnedCache, Result, Rows, Stream};
use cuda_test_utils::fail_each_call;
use rstest::rstest;

const SOURCE: [u64; 4] = [1, 2, 3, 4];
/// No two of its bytes are alike, so that a fill takes several calls.
const WIDE: u64 = 0x0102_0304_0506_0708;

type Transfer = fn(&Stream, &Buffer<u64>, &mut Buffer<u64>) -> Result<()>;

fn first_column() -> Rows {
    Rows::new(1, 2).source_pitch(2).target_pitch(3)
}

fn swap_halves(stream: &Stream, source: &Buffer<u64>, target: &mut Buffer<u64>) -> Result<()> {
    let (front, back) = target.view_mut().split_at(2)?;
    stream.copy_batch([(source.slice(2..)?, front), (source.slice(..2)?, back)])
}

fn through_the_host(stream: &Stream, source: &Buffer<u64>, target: &mut Buffer<u64>) -> Result<()> {
    let mut host = [0; 4];
    stream.download_2d(source, &mut host, first_column())?;
    stream.upload_into(&host, target)
}

#[rstest]
#[case::copy(|s: &Stream, from: &Buffer<u64>, to: &mut Buffer<u64>| s.copy(from, to), SOURCE)]
#[case::fill(|s: &Stream, _: &Buffer<u64>, to: &mut Buffer<u64>| s.fill(to, WIDE), [WIDE; 4])]
#[case::batch(swap_halves, [3, 4, 1, 2])]
#[case::rows(
    |s: &Stream, from: &Buffer<u64>, to: &mut Buffer<u64>| s.copy_2d(from, to, first_column()),
    [1, 0, 0, 3]
)]
#[case::rows_up(
    |s: &Stream, _: &Buffer<u64>, to: &mut Buffer<u64>| s.upload_2d(&SOURCE, to, first_column()),
    [1, 0, 0, 3]
)]
#[case::rows_down(through_the_host, [1, 0, 0, 3])]
fn a_failed_transfer_leaves_both_buffers_ordered_and_can_be_repeated(
    #[case] transfer: Transfer,
    #[case] expected: [u64; 4],
) {
    let calls = fail_each_call(|sweep| {
        let [home, other] = [(); 2].map(|()| sweep.rig().device().new_stream().unwrap());
        let mut target = PinnedCache::new(home.device(), MIB).alloc(&home, 4).unwrap();
        home.fill(&mut target, 0).unwrap();
        let source = home.upload(&SOURCE).unwrap();
        if sweep.attempt(|| transfer(&other, &source, &mut target)).is_err() {
            assert!(sweep.failed_call().is_some());
            transfer(&home, &source, &mut target).unwrap();
        }
        assert_eq!(target.host_slice().unwrap(), expected);
        assert_eq!(home.download(&source).unwrap(), SOURCE);
    });
    assert!(calls > 0);
}

#[rstest]
#[case::shared(|buffer: &mut Buffer<u64>| Ok(buffer.host_slice()?.to_vec()))]
#[case::exclusive(|buffer: &mut Buffer<u64>| Ok(buffer.host_slice_mut()?.to_vec()))]
#[case::lent(|buffer: &mut Buffer<u64>| buffer.with_host_slice(|slice| slice.to_vec()))]
fn a_failed_wait_gives_no_host_slice_and_is_made_again(
    #[case] read: fn(&mut Buffer<u64>) -> Result<Vec<u64>>,
) {
    let calls = fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let mut pinned = PinnedCache::new(stream.device(), MIB).alloc(&stream, 4).unwrap();
        stream.copy(&stream.upload(&SOURCE).unwrap(), &mut pinned).unwrap();
        let found = sweep.attempt(|| read(&mut pinned)).or_else(|_| read(&mut pinned));
        assert_eq!(found.unwrap(), SOURCE);
    });
    assert!(calls > 0);
}

#[test]
fn a_failure_on_any_thread_of_a_large_transfer_leaves_the_next_one_right() {
    let bytes = vec![7u8; 8 * MIB];
    fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let mut buffer = stream.alloc(bytes.len()).unwrap();
        if sweep.attempt(|| stream.upload_into(&bytes, &mut buffer)).is_err() {
            stream.upload_into(&bytes, &mut buffer).unwrap();
        }
        assert!(stream.download(&buffer).unwrap() == bytes);
    });
    fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let buffer = stream.upload(&bytes).unwrap();
        let found =
            sweep.attempt(|| stream.download(&buffer)).or_else(|_| stream.download(&buffer));
        assert!(found.unwrap() == bytes);
    });
}
