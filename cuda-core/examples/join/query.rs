//! One query, as a partitioned hash join:
//!
//! ```sql
//! SELECT orders.group, SUM(items.amount) FROM orders JOIN items USING (key)
//! WHERE key % 4 = $index GROUP BY orders.group
//! ```

use cuda_core::{Arena, Budget, Buffer, MemoryResource, Result, Spillable, Stream};

use super::kernels::{Kernels, Keys};
use super::tables::{GROUPS, PARTITIONS, QUERIES, Row, Tables};

/// The pieces that are filtered before the host asks how many rows were kept.
const BATCH: usize = 16;
/// The pieces that are on their way while one is used.
const LOOKAHEAD: usize = 32;

type Partitions = [Vec<Spillable<Row>>; PARTITIONS];

pub(crate) struct Query<'a> {
    pub(crate) index: usize,
    pub(crate) budget: Budget<Arena>,
    pub(crate) stream: Stream,
    pub(crate) kernels: &'a Kernels,
}

impl Query<'_> {
    pub(crate) async fn run(&self, tables: &Tables) -> Result<[u64; GROUPS]> {
        let mut workspace = self.budget.alloc_async(&self.stream, BATCH * tables.piece_len).await?;
        let orders = self.partition(&tables.orders, &mut workspace).await?;
        let items = self.partition(&tables.items, &mut workspace).await?;
        self.join(orders, items, &mut workspace).await
    }

    /// Filters the table into `kept`, a batch at a time, and cuts each batch into a fragment for each
    /// partition.
    async fn partition(
        &self,
        table: &[Spillable<Row>],
        kept: &mut Buffer<Row>,
    ) -> Result<Partitions> {
        let Self { budget, stream, kernels, .. } = self;
        let mut partitions = Partitions::default();
        let mut upcoming = table.iter();
        self.prefetch(&mut upcoming, LOOKAHEAD);
        for batch in table.chunks(BATCH) {
            let step = budget.reserve_async(batch[0].len() * size_of::<Row>() + 256).await?;
            let mut counts = stream.zeros_in(&step, 1)?;
            let keys = Keys { divisor: QUERIES, remainder: self.index };
            for piece in batch {
                self.prefetch(&mut upcoming, 1);
                let rows = piece.get(&step, stream).await?;
                // SAFETY: it has room for all the rows of a batch.
                unsafe { kernels.keep(stream, rows.view(), keys, kept, &mut counts)? };
            }
            let lens = stream.download_async(&counts)?.await?[0].map(|len| len as usize);

            step.grow_async(lens[PARTITIONS] * size_of::<Row>()).await?;
            for (partition, fragments) in partitions.iter_mut().enumerate() {
                let rows = kept.slice(..lens[PARTITIONS])?;
                let remainder = partition * QUERIES + self.index;
                let keys = Keys { divisor: PARTITIONS * QUERIES, remainder };
                let mut fragment = step.alloc(stream, lens[partition])?;
                stream.fill(&mut counts, [0; PARTITIONS + 1])?;
                // SAFETY: the partition has as many rows as were counted.
                unsafe { kernels.keep(stream, rows, keys, &mut fragment, &mut counts)? };
                fragments.push(step.spillable(fragment, 0)?);
            }
        }
        Ok(partitions)
    }

    /// Builds a hash table of each partition's orders in `workspace`, and probes it with its items.
    async fn join(
        &self,
        orders: Partitions,
        items: Partitions,
        workspace: &mut Buffer<Row>,
    ) -> Result<[u64; GROUPS]> {
        let Self { budget, stream, kernels, .. } = self;
        let mut sums = budget.alloc_async(stream, 1).await?;
        stream.fill(&mut sums, [0; GROUPS])?;
        let pairs = orders.iter().zip(&items);
        let mut upcoming = pairs.clone().flat_map(|(orders, items)| orders.iter().chain(items));
        self.prefetch(&mut upcoming, LOOKAHEAD);
        for (orders, items) in pairs {
            let len: usize = orders.iter().map(Spillable::len).sum();
            assert!(len < workspace.len(), "the keys are spread evenly, so a partition fits");
            stream.fill(workspace.view_mut().cast::<u64>()?, 0)?;
            for fragment in orders {
                self.prefetch(&mut upcoming, 1);
                let rows = fragment.get(budget, stream).await?;
                // SAFETY: there are two slots for each order.
                unsafe { kernels.build(stream, rows.view(), workspace.view_mut().cast()?)? };
            }
            for fragment in items {
                self.prefetch(&mut upcoming, 1);
                let rows = fragment.get(budget, stream).await?;
                // SAFETY: as above.
                unsafe { kernels.probe(stream, rows.view(), workspace.view().cast()?, &mut sums)? };
            }
        }
        Ok(stream.download_async(&sums)?.await?[0])
    }

    fn prefetch<'p>(&self, upcoming: impl Iterator<Item = &'p Spillable<Row>>, count: usize) {
        for piece in upcoming.take(count) {
            piece.prefetch(&self.budget);
        }
    }
}
