//! The generated tables, and the right answers.

use cuda_core::{Arena, Budget, Result, Spillable, Stream};

use super::kernels::Kernels;

pub(crate) const QUERIES: usize = 4;
pub(crate) const PARTITIONS: usize = 8;
pub(crate) const GROUPS: usize = 64;

/// An order's value is its group, and an item's is its amount.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Row {
    pub(crate) key: u64,
    pub(crate) value: u64,
}

/// Together they are three times the cap.
pub(crate) struct Tables {
    pub(crate) orders: Vec<Spillable<Row>>,
    pub(crate) items: Vec<Spillable<Row>>,
    /// The rows in each piece.
    pub(crate) piece_len: usize,
}

const PIECES_IN_CAP: usize = 512;
const ORDER_PIECES: usize = PIECES_IN_CAP / 2;
const ALL_PIECES: usize = 3 * PIECES_IN_CAP;

pub(crate) fn below(limit: u64, x: u64) -> u64 {
    let x = (x ^ (x >> 31)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let hash = (x ^ (x >> 29)).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 32;
    (hash * limit) >> 32
}

/// The index runs on from the orders into the items.
pub(crate) fn row(index: u64, orders: u64) -> Row {
    if index < orders {
        Row { key: index, value: below(GROUPS as u64, index) }
    } else {
        Row { key: below(orders, index), value: index % 1000 }
    }
}

impl Tables {
    pub(crate) async fn generate(
        server: &Budget<Arena>,
        stream: &Stream,
        kernels: &Kernels,
    ) -> Result<Self> {
        let piece_len = server.cap() / PIECES_IN_CAP / size_of::<Row>();
        let mut orders = Vec::new();
        for index in 0..ALL_PIECES {
            let mut rows = server.alloc_async(stream, piece_len).await?;
            kernels.generate(stream, &mut rows, index * piece_len, ORDER_PIECES * piece_len)?;
            orders.push(server.spillable(rows, 0)?);
        }
        Ok(Self { items: orders.split_off(ORDER_PIECES), orders, piece_len })
    }

    /// Each query's sums, from the CPU.
    pub(crate) fn answers(&self) -> [[u64; GROUPS]; QUERIES] {
        let orders = (ORDER_PIECES * self.piece_len) as u64;
        let mut sums = [[0; GROUPS]; QUERIES];
        for index in orders..(ALL_PIECES * self.piece_len) as u64 {
            let item = row(index, orders);
            sums[item.key as usize % QUERIES][row(item.key, orders).value as usize] += item.value;
        }
        sums
    }
}
