//! Copies of memory that the stream's device has not been granted.
#![allow(unsafe_code)]

use bytemuck::Pod;

use super::Rows;
use super::copy::{ByteRows, operands};
use crate::base::{MemoryKind, Result};
use crate::memory::{View, ViewMut};
use crate::ops::reach::{Engine, Operand};
use crate::runtime::Stream;

impl Stream {
    /// Copies `rows`, which are not empty and lie within both views.
    #[cold]
    pub(super) fn copy_remote<T: Pod>(
        &self,
        blocked: Operand<'_>,
        source: View<'_, T>,
        target: ViewMut<'_, T>,
        rows: Rows,
    ) -> Result<()> {
        self.refuse_in_capture(blocked)?;
        let sides = operands(&source, &target);
        for side @ (memory, _) in sides {
            // Mapped host memory is no operand for a peer copy, so it passes through its device.
            if memory.kind() != MemoryKind::Device && !self.reaches(Engine::Copy, side)? {
                return self.detour(side, |there| {
                    let mut packed = there.alloc(rows.width * rows.height)?;
                    there.copy_2d(source, &mut packed, rows.target_pitch(rows.width))?;
                    there.copy_2d(&packed, target.slice(..)?, rows.source_pitch(rows.width))
                });
            }
        }
        let users = sides.map(|(memory, _)| memory.devices().user);
        let is_between_devices =
            sides.iter().all(|(memory, _)| memory.kind() == MemoryKind::Device);
        if !is_between_devices || !users.contains(&self.device().id()) {
            return self.detour(blocked, |there| there.copy_2d(source, target.slice(..)?, rows));
        }
        let from = self.sibling(users[0])?;
        let to = self.sibling(users[1])?;
        let from = from.context();
        let to = to.context();
        let rows = ByteRows::new(&source, &target, rows);
        let submission = self.submit(rows.accesses(&source, &target))?;
        let raw = submission.raw();
        // SAFETY: the rows lie in the views, which the borrows make disjoint. Both uses are declared.
        unsafe {
            rows.copy(
                || raw.copy_2d_peer((from, rows.from), (to, rows.to), rows.width, rows.height),
                |read, written| raw.copy_peer((from, read), (to, written), rows.width),
            )
            .inspect_err(|_| submission.keep_losses())
        }
    }
}
