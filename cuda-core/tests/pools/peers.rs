use cuda_core::{Access, ErrorKind, MIB, MemoryResource, Result};
use cuda_test_utils::sim::{Capability, Machine};

use crate::support::*;

#[test]
fn a_peer_uses_a_pool_once_it_has_access() -> Result<()> {
    let (rig, device, _stream) = simulated(Machine::builder().devices(2));
    let (pool, peer) = (capped(&device, MIB), rig.open(1)?);
    let on_peer = peer.new_stream()?;
    assert_eq!((pool.access(&device)?, pool.access(&peer)?), (Access::ReadWrite, Access::None));
    assert!(pool.alloc::<u8>(&on_peer, 1).unwrap_err().to_string().contains("set_access"));
    pool.set_access(&peer, Access::ReadWrite)?;
    assert_works(&pool, &on_peer);
    pool.set_access(&peer, Access::None)?;
    assert_eq!(pool.access(&peer)?, Access::None);
    Ok(())
}

#[test]
fn a_new_pool_inherits_no_peer_access() -> Result<()> {
    let (rig, device, _stream) = simulated(Machine::builder().devices(3));
    let (pool, peers) = (capped(&device, MIB), [rig.open(1)?, rig.open(2)?]);
    peers.iter().try_for_each(|peer| pool.set_access(peer, Access::ReadWrite))?;
    rig.calls().clear();
    pool.close()?;
    let mut calls = rig.calls().names();
    calls.retain(|call| call.starts_with("cuMemPool"));
    assert_eq!(
        calls,
        ["cuMemPoolSetAccess", "cuMemPoolSetAccess", "cuMemPoolTrimTo", "cuMemPoolDestroy"]
    );
    let heir = capped(&device, MIB);
    assert_eq!([heir.access(&peers[0])?, heir.access(&peers[1])?], [Access::None; 2]);
    Ok(())
}

#[test]
fn a_pools_own_device_cannot_lose_access() -> Result<()> {
    let (_rig, device, stream) = setup();
    let pool = capped(&device, MIB);
    pool.set_access(&device, Access::ReadWrite)?;
    assert_eq!(
        pool.set_access(&device, Access::None).unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
    assert_works(&pool, &stream);
    Ok(())
}

#[test]
fn a_refused_grant_changes_nothing() -> Result<()> {
    let (rig, device, _stream) =
        simulated(Machine::builder().devices(2).without(Capability::PeerAccess));
    let (pool, peer) = (capped(&device, MIB), rig.open(1)?);
    assert!(pool.set_access(&peer, Access::ReadWrite).is_err());
    assert_eq!(pool.access(&peer)?, Access::None);
    pool.close()
}
