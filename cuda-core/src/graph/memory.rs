//! The memory that the driver keeps for graphs' allocation nodes.

use cuda_driver::GraphMemoryCounter as Counter;

use crate::base::{MemoryStats, Result};
use crate::runtime::Device;

impl Device {
    /// What the driver holds for the allocation nodes of every library's graphs. See
    /// [`GraphBuilder::driver_graph_memory`](crate::GraphBuilder::driver_graph_memory).
    pub fn graph_memory(&self) -> Result<MemoryStats> {
        let read = |counter| self.context().graph_memory(counter).map(|bytes| bytes as usize);
        Ok(MemoryStats {
            live: read(Counter::Used)?,
            peak_live: read(Counter::UsedPeak)?,
            reserved: read(Counter::Reserved)?,
            peak_reserved: read(Counter::ReservedPeak)?,
            ..MemoryStats::default()
        })
    }

    /// Returns the part of that which no running graph needs, and says how many bytes it was.
    pub fn trim_graph_memory(&self) -> Result<usize> {
        let before = self.context().graph_memory(Counter::Reserved)?;
        self.context().trim_graph_memory()?;
        Ok(before.saturating_sub(self.context().graph_memory(Counter::Reserved)?) as usize)
    }
}
