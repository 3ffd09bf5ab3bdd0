//! Headers that released code exported, on the simulator.

use cuda_core::share::{Export, ExportKind};
use cuda_core::{Result, Uuid};
use rstest::rstest;

use crate::support::unrelated_descriptors;

#[rstest]
#[case(include_bytes!("../stored/pool-1.header"), ExportKind::Pool, 1)]
#[case(include_bytes!("../stored/pool-buffer-1.header"), ExportKind::PoolBuffer, 0)]
#[case(include_bytes!("../stored/event-1.header"), ExportKind::Event, 0)]
#[case(include_bytes!("../stored/virtual-buffer-1.header"), ExportKind::VirtualBuffer, 2)]
fn a_version_1_header_opens_whole(
    #[case] header: &[u8],
    #[case] kind: ExportKind,
    #[case] descriptors: usize,
) -> Result<()> {
    let export = Export::from_parts(header, unrelated_descriptors(descriptors))?;
    assert_eq!((export.kind(), export.device_uuid()), (kind, Uuid(*b"simulated gpu  \0")));
    assert_eq!(export.into_parts().0, header);
    Ok(())
}
