//! Temporaries that many graphs share.

use std::fmt;
use std::sync::Arc;

use super::state::Mode;
use super::{Arena, ArenaBuilder, ArenaHandle};
use crate::base::{MemoryStats, Result, Usage, close};
use crate::memory::Token;
use crate::runtime::Device;
use crate::sleep::Keep;
#[cfg(doc)]
use crate::{ErrorKind, GraphBuilder};

/// Memory for the temporaries of several graphs, which costs what the largest of them needs. Clones
/// are cheap, and are the same pool.
///
/// The graphs of a pool use the same addresses, so their replays are ordered one after another, on
/// whichever streams. Give each worker that is to run in parallel a pool of its own.
///
/// ```
/// use cuda_core::{Graph, GraphPool, MIB};
/// # let device = cuda_test_utils::device();
/// let pool = GraphPool::builder(&device).cap(64 * MIB).build()?;
/// let capture = |batch: usize| {
///     Graph::builder(&device).pool(&pool).capture(|it| it.zeros::<u8>(batch * 2 * MIB).map(drop))
/// };
/// let graphs = (1..=8).map(capture).collect::<Result<Vec<_>, _>>()?;
/// assert_eq!(pool.stats().reserved, 16 * MIB);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Clone)]
pub struct GraphPool {
    arena: ArenaHandle,
    /// Every graph of the pool counts as writing it.
    token: Arc<Token>,
}

/// The options of a [`GraphPool`], from [`GraphPool::builder`].
#[derive(Debug, Clone)]
#[must_use]
pub struct GraphPoolBuilder {
    device: Device,
    arena: ArenaBuilder,
}

static_assertions::assert_impl_all!(GraphPool: Send, Sync);

impl GraphPoolBuilder {
    /// The most device memory that the pool holds. By default it shares the cap of [`Device::arena`].
    pub fn cap(self, bytes: usize) -> Self {
        Self { arena: self.arena.cap(bytes), ..self }
    }

    /// What [`Device::memory_report`] and out-of-memory errors call it.
    pub fn label(self, label: impl Into<Arc<str>>) -> Self {
        Self { arena: self.arena.label(label), ..self }
    }

    /// Makes the pool, which takes no memory until a capture does.
    ///
    /// # Errors
    /// As [`ArenaBuilder::build`].
    pub fn build(self) -> Result<GraphPool> {
        let arena = self.arena.build_for_graphs(Mode::GraphPool, self.device.arena()?)?;
        let token = Token::new(&self.device.new_stream()?, arena.gate().clone())?;
        Ok(GraphPool { arena, token: Arc::new(token) })
    }
}

impl GraphPool {
    /// Starts a pool on `device`. Pass it to [`GraphBuilder::pool`].
    pub fn builder(device: &Device) -> GraphPoolBuilder {
        GraphPoolBuilder { device: device.clone(), arena: Arena::builder(device) }
    }

    /// The figures now. `live` is what open captures hold, and `peak_live` the most that they have.
    pub fn stats(&self) -> MemoryStats {
        self.arena.stats()
    }

    /// What it holds now. While it has a graph, all of that is `live`.
    pub fn usage(&self) -> Result<Usage> {
        self.arena.usage()
    }

    /// Returns the memory to the device if the pool has no graph left, and says how many bytes.
    pub fn trim(&self) -> Result<usize> {
        let entered = &self.arena.gpu.enter()?;
        self.arena.gpu.shared().run_deferred();
        self.arena.trim(entered).map(|bytes| bytes as usize)
    }

    /// Waits for the replays of the pool's graphs, and gives its memory back to the device.
    /// Temporaries hold nothing between replays, so nothing is saved.
    ///
    /// Until [`GraphPool::wake`], captures and replays fail with [`ErrorKind::Asleep`].
    ///
    /// # Errors
    /// [`ErrorKind::Capture`] while an open capture is using the pool, which then stays awake.
    pub fn sleep(&self) -> Result<()> {
        self.arena.sleep(Keep::Nothing)
    }

    /// Like [`Arena::wake`]. The graphs then replay as before.
    pub fn wake(&self) -> Result<()> {
        self.arena.wake()
    }

    /// Whether the pool is between [`GraphPool::sleep`] and [`GraphPool::wake`].
    pub fn is_asleep(&self) -> bool {
        self.arena.sleep.is_asleep()
    }

    /// Drops this handle. If it is the last, returns the error that dropping sends to the hook.
    pub fn close(self) -> Result<()> {
        close(self.arena.gpu.driver().clone(), self)
    }

    pub(crate) fn arena(&self) -> &ArenaHandle {
        &self.arena
    }

    pub(crate) fn token(&self) -> &Token {
        &self.token
    }
}

impl fmt::Debug for GraphPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GraphPool").field(&self.stats()).finish()
    }
}
