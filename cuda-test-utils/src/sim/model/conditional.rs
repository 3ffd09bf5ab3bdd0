//! Conditional nodes. A body runs in one piece, so races between its own branches show only in the data.

use std::sync::{Arc, Mutex};

use super::capture::Node;
use super::schedule::Op;
use super::state::State;
use crate::sim::code::{ILLEGAL_ADDRESS, LAUNCH_TIMEOUT, Res};
use crate::sim::launch::Launch;
use crate::sim::{FindingKind, lock};

/// A loop with more turns than this is taken never to end.
const MOST_TURNS: usize = 1 << 20;

/// The kernel with which `cuda-core` sets conditions.
pub(crate) const SETTER: &str = "ferrule_set_condition";

pub(crate) type Body = Mutex<Vec<Node>>;

pub(crate) struct Condition {
    pub(crate) graph: usize,
    pub(crate) is_used: bool,
    pub(crate) value: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    If,
    While,
    Switch,
}

#[derive(Clone)]
pub(crate) struct Conditional {
    pub(crate) condition: u64,
    pub(crate) kind: Kind,
    pub(crate) green: Option<usize>,
    pub(crate) bodies: Vec<Arc<Body>>,
    /// What the driver gives out as the list of bodies.
    pub(crate) handles: Vec<usize>,
}

impl State {
    /// Parallel branches take turns, a node at a time.
    pub(crate) fn execute_nodes(&mut self, nodes: &[Node], outer: &Op) -> Res {
        let mut by_depth: Vec<(usize, &Node)> = Vec::with_capacity(nodes.len());
        for node in nodes {
            let depth = node.after.iter().map(|&earlier| by_depth[earlier].0 + 1).max();
            by_depth.push((depth.unwrap_or(0), node));
        }
        by_depth.sort_by_key(|&(depth, _)| depth);
        by_depth.into_iter().filter(|(_, node)| node.is_enabled).try_for_each(|(_, node)| {
            self.execute(&Op {
                point: outer.point.clone(),
                label: node.label,
                work: node.work.clone(),
            })
        })
    }

    pub(crate) fn execute_conditional(&mut self, node: &Conditional, op: &Op) -> Res {
        for _ in 0..MOST_TURNS {
            let value = self.conditions.get(&node.condition).ok_or(ILLEGAL_ADDRESS)?.value as usize;
            let chosen = if node.kind == Kind::Switch { value } else { usize::from(value == 0) };
            let Some(body) = node.bodies.get(chosen) else { return Ok(()) };
            self.execute_nodes(&lock(body), op)?;
            if node.kind != Kind::While {
                return Ok(());
            }
        }
        self.report(FindingKind::Deadlock, None, format!("a loop has made {MOST_TURNS} turns"));
        Err(LAUNCH_TIMEOUT)
    }
}

/// What [`SETTER`] does.
pub(crate) fn set_condition(launch: &mut Launch<'_>) {
    let (turns, most, is_first) = (launch.param(2), launch.param::<u32>(3), launch.param::<u32>(4));
    let mut value = launch.read::<u32>(launch.param(1), 1)[0];
    if turns != 0 {
        let made = if is_first != 0 { 0 } else { launch.read::<u32>(turns, 1)[0] + 1 };
        launch.write(turns, &[made]);
        value = if made < most { value } else { 0 };
    }
    launch.set_condition(launch.param(0), value);
}
