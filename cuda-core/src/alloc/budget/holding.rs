//! What one taker has of one budget.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::BudgetAccount;
use super::taker::{Clues, Taker};
use crate::base::{Mutex, Rank};
use crate::context::{StreamId, Timeline};
use crate::memory::FreeListener;
use crate::runtime::Stream;

/// Never reused.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct HoldingId(u64);

/// Each of its buffers has it for a listener.
pub(crate) struct Holding {
    pub(super) account: Arc<BudgetAccount>,
    /// Only the taker's thread writes it, so an allocation pays for no locked instruction.
    taken: AtomicU64,
    /// Written under the account's lock, for the same reason.
    freed: AtomicU64,
    pub(super) id: HoldingId,
    pub(super) form: Form,
    taker: Taker,
    /// The streams that have used its buffers.
    streams: Mutex<FxHashMap<StreamId, Weak<Timeline>>>,
    /// Whether a graph has had one of them, which any stream may replay.
    is_in_graph: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Buffers,
    /// All of the account, as its parent counts it.
    Reservation,
}

impl Holding {
    pub(super) fn new(
        account: &Arc<BudgetAccount>,
        form: Form,
        taker: Taker,
        stream: Option<&Stream>,
    ) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let streams = stream.map(|stream| (stream.id(), Arc::downgrade(stream.timeline())));
        let holding = Arc::new(Self {
            account: account.clone(),
            taken: AtomicU64::new(0),
            freed: AtomicU64::new(0),
            id: HoldingId(NEXT.fetch_add(1, Relaxed)),
            form,
            taker,
            streams: Mutex::new(Rank::BudgetLabel, streams.into_iter().collect()),
            is_in_graph: AtomicBool::new(false),
        });
        account.family().add_holding(&holding);
        holding
    }

    pub(crate) fn account(&self) -> &Arc<BudgetAccount> {
        &self.account
    }

    /// Call on the taker's thread.
    #[inline]
    pub(super) fn note_taken(&self, bytes: usize) {
        add(&self.taken, bytes);
    }

    pub(super) fn bytes(&self) -> usize {
        let freed = self.freed.load(Relaxed);
        match self.form {
            Form::Buffers => self.taken.load(Relaxed).saturating_sub(freed) as usize,
            Form::Reservation => self.account.figures().limit(),
        }
    }

    /// The budgets that count its bytes.
    pub(super) fn charged_levels(&self) -> impl Iterator<Item = &BudgetAccount> {
        let first = self.account.reserved_from().filter(|_| self.form == Form::Reservation);
        first.unwrap_or(&self.account).charged_levels()
    }

    pub(super) fn clues(&self) -> Clues {
        let own = self.taker.stream.and_then(|id| self.streams.lock().get(&id)?.upgrade());
        self.taker.clues_of_memory(own.and_then(|timeline| timeline.awaiter()))
    }

    /// It changes whenever memory is taken or freed.
    pub(super) fn fingerprint(&self) -> u64 {
        FxBuildHasher.hash_one((self.id, self.freed.load(Relaxed), self.bytes()))
    }

    /// The streams whose work may be using it.
    pub(super) fn timelines(&self) -> Vec<Arc<Timeline>> {
        let gpu = self.is_in_graph.load(Relaxed).then(|| self.account.family().gpu()).flatten();
        let mut timelines = gpu.map(|gpu| gpu.timelines()).unwrap_or_default();
        timelines.extend(self.streams.lock().values().filter_map(Weak::upgrade));
        timelines
    }
}

/// For a counter that has one writer at a time.
#[inline]
fn add(counter: &AtomicU64, bytes: usize) {
    counter.store(counter.load(Relaxed).wrapping_add(bytes as u64), Relaxed);
}

/// Makes room for one more in a map that would otherwise only grow.
pub(super) fn prune<K: Eq + Hash, V>(map: &mut FxHashMap<K, V>, is_live: impl Fn(&V) -> bool) {
    if map.len() == map.capacity() {
        map.retain(|_, value| is_live(value));
        map.reserve(map.len());
    }
}

impl FreeListener for Holding {
    fn on_free(self: Arc<Self>, bytes: usize) {
        self.on_truncation(bytes);
    }

    #[inline]
    fn on_truncation(&self, bytes: usize) {
        self.account.refund(bytes, || add(&self.freed, bytes));
    }

    fn on_leak(&self, bytes: usize) {
        self.account.refund(0, || add(&self.freed, bytes));
        self.account.note_leak(bytes);
    }

    fn on_new_user(&self, stream: &Stream) {
        if stream.capture().is_some() {
            self.is_in_graph.store(true, Relaxed);
        } else if !stream.timeline().serves_all_users() {
            let mut streams = self.streams.lock();
            prune(&mut streams, |timeline| timeline.strong_count() > 0);
            streams.entry(stream.id()).or_insert_with(|| Arc::downgrade(stream.timeline()));
        }
    }

    fn into_holding(self: Arc<Self>) -> Option<Arc<Self>> {
        Some(self)
    }
}
