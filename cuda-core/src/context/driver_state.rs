//! What all the devices of one driver share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cuda_driver::Driver;

use super::drop_queue::DropQueues;
use super::flag_holds::FlagHolds;
use super::host::HostClaims;
use crate::memory::ReplayLock;

pub(crate) struct DriverState {
    driver: Driver,
    /// Whether a pool has been made on any of them.
    pub(super) has_pools: AtomicBool,
    /// A graph may hold another device's memory, so one serves them all.
    pub(crate) replay_lock: ReplayLock,
    pub(super) host_claims: HostClaims,
    pub(super) drops: DropQueues,
    pub(super) flag_holds: FlagHolds,
}

impl DriverState {
    pub(crate) fn new(driver: &Driver) -> Arc<Self> {
        super::biased::prepare();
        Arc::new(Self {
            driver: driver.clone(),
            has_pools: AtomicBool::new(false),
            replay_lock: ReplayLock::default(),
            host_claims: HostClaims::default(),
            drops: DropQueues::default(),
            flag_holds: FlagHolds::default(),
        })
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Driver {
        &self.driver
    }
}
