//! The memory, the tables, and running the queries side by side.

use std::future::poll_fn;
use std::panic::resume_unwind;
use std::pin::pin;
use std::task::Poll;
use std::thread;

use cuda_core::{Arena, Budget, Device, Result, SpillStore};
use cuda_test_utils::{TestDriver, block_on};

use super::kernels::Kernels;
use super::query::Query;
use super::tables::{GROUPS, QUERIES, Tables};

/// The last query is cancelled when it has waited this often, which is early in its scan.
const PATIENCE: usize = 24;

pub(crate) struct Engine {
    pub(crate) tables: Tables,
    server: Budget<Arena>,
    kernels: Kernels,
    device: Device,
}

impl Engine {
    /// Generates the tables. The engine never has more than `cap` of the device's memory.
    pub(crate) fn new(
        driver: &TestDriver,
        device: &Device,
        store: &SpillStore,
        cap: usize,
    ) -> Result<Self> {
        let arena = Arena::builder(device).cap(cap).build()?;
        let server = store.budget(arena, cap).label("server");
        let kernels = Kernels::load(driver, device)?;
        let tables = block_on(Tables::generate(&server, &device.new_stream()?, &kernels))?;
        // Pieces that stayed would be charged to the server, and to no query's share of it.
        block_on(store.spill(usize::MAX))?;
        Ok(Self { tables, server, kernels, device: device.clone() })
    }

    /// Each query's sums, or `None` if it was cancelled. Their budgets add up to the whole cap.
    pub(crate) fn run_queries(&self) -> Result<Vec<Option<[u64; GROUPS]>>> {
        let run = |index| {
            let budget = self.server.child(self.server.cap() / QUERIES).label(format!("q{index}"));
            let query =
                Query { index, budget, stream: self.device.new_stream()?, kernels: &self.kernels };
            let waits = if index == QUERIES - 1 { PATIENCE } else { usize::MAX };
            block_on(cancel_after(waits, query.run(&self.tables))).transpose()
        };
        thread::scope(|scope| {
            let threads = Vec::from_iter((0..QUERIES).map(|index| scope.spawn(move || run(index))));
            threads.into_iter().map(|it| it.join().unwrap_or_else(|it| resume_unwind(it))).collect()
        })
    }
}

/// Drops the future in the middle of a wait, as a timeout or a client that hangs up would.
async fn cancel_after<T>(mut waits: usize, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Ready(outcome) => Poll::Ready(Some(outcome)),
        Poll::Pending if waits == 0 => Poll::Ready(None),
        Poll::Pending => {
            waits -= 1;
            Poll::Pending
        }
    })
    .await
}
