//! The kinds of work that a stream holds, and what each does to memory.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use cuda_sys::CUresult;

use super::access::Actor;
use super::block::{Block, Piece};
use super::capture::Node;
use super::conditional::Conditional;
use super::history::Mode;
use super::memory::{Birth, Region};
use super::schedule::Op;
use super::state::State;
use crate::sim::code::{ILLEGAL_ADDRESS, Res};
use crate::sim::driver::graphics::external::SemaphoreUse;
use crate::sim::launch::KernelCall;
use crate::sim::stand_in::ForeignCall;

#[derive(Clone)]
pub(crate) enum Work {
    /// Takes its place in the stream and does nothing more.
    Marker,
    Timestamp(Arc<OnceLock<Instant>>),
    /// Only in a graph: each launch records this event.
    RecordEvent(usize),
    Foreign(Arc<ForeignCall>),
    Copy {
        to: Operand,
        from: Operand,
        shape: Shape,
    },
    Fill {
        to: Operand,
        pattern: Vec<u8>,
        shape: Shape,
    },
    Kernel(Arc<KernelCall>),
    Host(HostCall),
    /// Only in a graph. Its nodes run one after another.
    Child(Arc<[Node]>),
    Conditional(Arc<Conditional>),
    Wait {
        word: Word,
        value: u64,
        until: Comparison,
    },
    Store {
        word: Word,
        value: u64,
    },
    Semaphore(SemaphoreUse),
    Allocate(Arc<Region>),
    Free(Arc<Region>),
}

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) row_bytes: u64,
    pub(crate) rows: u64,
}

impl Shape {
    pub(crate) fn line(bytes: u64) -> Self {
        Self { row_bytes: bytes, rows: 1 }
    }

    /// The distance from the first byte to past the last.
    pub(crate) fn extent(self, pitch: u64) -> Option<u64> {
        pitch.checked_mul(self.rows.saturating_sub(1))?.checked_add(self.row_bytes)
    }
}

/// One side of a copy or fill.
#[derive(Clone)]
pub(crate) enum Operand {
    Tracked {
        address: u64,
        pitch: u64,
    },
    /// Pageable memory, or the driver's own copy of it.
    Untracked {
        block: Arc<Block>,
        pitch: u64,
    },
}

#[derive(Clone)]
pub(crate) struct HostCall {
    pub(crate) function: Arc<dyn Fn(CUresult) + Send + Sync>,
    /// Stream callbacks hear of a fault; host functions are skipped.
    pub(crate) survives_fault: bool,
}

/// A word that a stream waits on or stores to.
#[derive(Clone)]
pub(crate) enum Word {
    At {
        address: u64,
        bytes: u64,
    },
    /// The progress counter of an event that is shared between processes.
    Counter(Piece),
}

#[derive(Clone, Copy)]
pub(crate) enum Comparison {
    AtLeast,
    Equal,
    And,
    Nor,
}

impl Piece {
    /// Applies a load, or a store of `new`, to an aligned word that others poll.
    pub(crate) fn exchange(&self, new: Option<u64>) -> Res<u64> {
        let pointer = self.pointer()?;
        if !(pointer as usize).is_multiple_of(self.len()) {
            return Err(ILLEGAL_ADDRESS);
        }
        match self.len() {
            4 => {
                // SAFETY: the piece is four live bytes, aligned as checked above.
                let word = unsafe { AtomicU32::from_ptr(pointer.cast()) };
                Ok(new
                    .map_or_else(|| word.load(SeqCst), |new| word.swap(new as u32, SeqCst))
                    .into())
            }
            8 => {
                // SAFETY: the piece is eight live bytes, aligned as checked above.
                let word = unsafe { AtomicU64::from_ptr(pointer.cast()) };
                Ok(new.map_or_else(|| word.load(SeqCst), |new| word.swap(new, SeqCst)))
            }
            _ => Err(ILLEGAL_ADDRESS),
        }
    }
}

impl State {
    fn word(&self, word: &Word) -> Res<Piece> {
        match word {
            Word::At { address, bytes } => {
                self.memory.peek(*address, *bytes).ok_or(ILLEGAL_ADDRESS)
            }
            Word::Counter(piece) => Ok(piece.clone()),
        }
    }

    /// Whether a wait is over. One on memory that has gone is: it faults when it runs.
    pub(crate) fn is_satisfied(&self, word: &Word, value: u64, until: Comparison) -> bool {
        let Ok(piece) = self.word(word) else { return true };
        let Ok(current) = piece.exchange(None) else { return true };
        let unused_bits = 64 - 8 * piece.len();
        match until {
            Comparison::AtLeast => (current.wrapping_sub(value) << unused_bits) as i64 >= 0,
            Comparison::Equal => current == value,
            Comparison::And => current & value != 0,
            Comparison::Nor => !(current | value) << unused_bits != 0,
        }
    }

    /// Runs an operation that is ready. An error is a fault of its context.
    pub(crate) fn execute(&mut self, op: &Op) -> Res {
        let actor = Actor { point: &op.point, label: op.label, device: None };
        match &op.work {
            Work::Marker | Work::RecordEvent(_) | Work::Host(_) => {}
            Work::Foreign(call) => call.run(self, actor)?,
            Work::Timestamp(time) => _ = time.set(Instant::now()),
            Work::Copy { to, from, shape } => {
                for row in 0..shape.rows {
                    let sources = self.row(&actor, from, row, *shape, Mode::Read)?;
                    copy(self.row(&actor, to, row, *shape, Mode::Write)?, sources)?;
                }
            }
            Work::Fill { to, pattern, shape } => {
                for row in 0..shape.rows {
                    let pieces = self.row(&actor, to, row, *shape, Mode::Write)?;
                    pieces.iter().try_for_each(|piece| piece.fill(pattern))?;
                }
            }
            Work::Child(nodes) => self.execute_nodes(nodes, op)?,
            Work::Conditional(node) => self.execute_conditional(node, op)?,
            Work::Kernel(call) => call.run(self, actor)?,
            Work::Wait { word, .. } => {
                self.word(word)?;
                if let Word::At { address, .. } = word
                    && let Some(store) = self.stores.get(address)
                {
                    for stamp in store.stamps() {
                        self.schedule.note(stamp, op.point.stamp.ticket);
                    }
                }
            }
            Work::Store { word, value } => {
                if let Word::At { address, .. } = word {
                    self.stores.insert(*address, op.point.clone());
                }
                // The host may be polling the word.
                self.schedule.observe(&op.point);
                self.word(word)?.exchange(Some(*value))?;
            }
            Work::Semaphore(work) => self.use_semaphore(work, &op.point)?,
            Work::Allocate(region) => {
                self.memory.admit(region.clone(), Birth::Stream(op.point.stamp));
            }
            Work::Free(region) => self.evict(region.start, op.label, Some(&op.point)),
        }
        Ok(())
    }

    fn row(
        &mut self,
        actor: &Actor<'_>,
        operand: &Operand,
        row: u64,
        shape: Shape,
        mode: Mode,
    ) -> Res<Vec<Piece>> {
        match operand {
            Operand::Tracked { address, pitch } => {
                self.touch(actor, address + row * pitch, shape.row_bytes, mode)
            }
            Operand::Untracked { block, pitch } => {
                Ok(vec![Piece::new(block, row * pitch, shape.row_bytes)])
            }
        }
    }
}

fn copy(targets: Vec<Piece>, sources: Vec<Piece>) -> Res {
    let mut sources = sources.into_iter().peekable();
    for mut target in targets {
        while let Some(source) = sources.peek_mut().filter(|_| target.len() > 0) {
            let part = source.take(target.len());
            target.take(part.len()).copy_from(&part)?;
            sources.next_if(|source| source.len() == 0);
        }
    }
    Ok(())
}
