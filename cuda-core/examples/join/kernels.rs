//! The kernels of `kernels.cu`, and what the simulator does in their place.

use cuda_core::{Buffer, Device, Grid, Kernel, Program, Result, Stream, View, ViewMut};
use cuda_test_utils::TestDriver;

use super::tables::{GROUPS, PARTITIONS, QUERIES, Row, below, row};

pub(crate) struct Kernels {
    generate: Kernel,
    keep: Kernel,
    build: Kernel,
    probe: Kernel,
}

/// The rows whose keys leave `remainder`, when divided by a power of two.
#[derive(Clone, Copy)]
pub(crate) struct Keys {
    pub(crate) divisor: usize,
    pub(crate) remainder: usize,
}

/// A thread for each row.
fn grid(len: usize) -> Grid {
    Grid::new(len.div_ceil(1024).max(1) as u32, 1024)
}

impl Kernels {
    pub(crate) fn load(driver: &TestDriver, device: &Device) -> Result<Self> {
        let module = match driver.machine() {
            None => device.compile(&Program::new(include_str!("kernels.cu")).name("kernels.cu"))?,
            Some(_) => device.load_ptx(&simulate(driver))?,
        };
        Ok(Self {
            generate: module.kernel("generate")?,
            keep: module.kernel("keep")?,
            build: module.kernel("build")?,
            probe: module.kernel("probe")?,
        })
    }

    pub(crate) fn generate(
        &self,
        stream: &Stream,
        rows: &mut Buffer<Row>,
        first: usize,
        orders: usize,
    ) -> Result<()> {
        let len = rows.len();
        // SAFETY: it writes `len` rows.
        unsafe { stream.launch(&self.generate, grid(len), (rows, len, first, orders)) }
    }

    /// Appends to `kept`, and adds to the count of each partition and then to the total.
    ///
    /// # Safety
    /// `kept` has room for the rows after the total so far.
    pub(crate) unsafe fn keep(
        &self,
        stream: &Stream,
        rows: View<'_, Row>,
        keys: Keys,
        kept: &mut Buffer<Row>,
        counts: &mut Buffer<[u64; PARTITIONS + 1]>,
    ) -> Result<()> {
        let arguments = (rows, rows.len(), keys.divisor - 1, keys.remainder, kept, counts);
        // SAFETY: it reads the rows, and the caller vouches for the room.
        unsafe { stream.launch(&self.keep, grid(rows.len()), arguments) }
    }

    /// # Safety
    /// Some slot is still empty afterwards.
    pub(crate) unsafe fn build(
        &self,
        stream: &Stream,
        orders: View<'_, Row>,
        slots: ViewMut<'_, u64>,
    ) -> Result<()> {
        let count = slots.len();
        // SAFETY: it stays within both, and each search ends at an empty slot.
        unsafe {
            stream.launch(&self.build, grid(orders.len()), (orders, orders.len(), slots, count))
        }
    }

    /// # Safety
    /// Some slot is empty.
    pub(crate) unsafe fn probe(
        &self,
        stream: &Stream,
        items: View<'_, Row>,
        slots: View<'_, u64>,
        sums: &mut Buffer<[u64; GROUPS]>,
    ) -> Result<()> {
        let arguments = (items, items.len(), slots, slots.len(), sums);
        // SAFETY: as in `build`, and a slot's group is below `GROUPS`.
        unsafe { stream.launch(&self.probe, grid(items.len()), arguments) }
    }
}

/// Tells the simulator what each kernel does, and returns PTX that declares them.
fn simulate(driver: &TestDriver) -> String {
    const SHIFT: u64 = GROUPS as u64;
    /// The slot that has the key, or else the empty one where it belongs.
    fn find(slots: &[u64], key: u64) -> usize {
        let mut at = below(slots.len() as u64, key) as usize;
        while slots[at] != 0 && slots[at] / SHIFT != key + 1 {
            at = (at + 1) % slots.len();
        }
        at
    }
    driver.register_kernel("generate", |launch| {
        let [rows, len, first, orders] = [0, 1, 2, 3].map(|index| launch.param::<u64>(index));
        launch.write(rows, &Vec::from_iter((first..first + len).map(|index| row(index, orders))));
    });
    driver.register_kernel("keep", |launch| {
        let [mask, wanted, kept, at] = [2, 3, 4, 5].map(|index| launch.param::<u64>(index));
        let mut rows = launch.read::<Row>(launch.param(0), launch.param(1));
        let mut counts = launch.read::<u64>(at, PARTITIONS + 1);
        rows.retain(|row| row.key & mask == wanted);
        launch.write(kept + counts[PARTITIONS] * size_of::<Row>() as u64, &rows);
        for row in &rows {
            counts[row.key as usize / QUERIES % PARTITIONS] += 1;
        }
        counts[PARTITIONS] += rows.len() as u64;
        launch.write(at, &counts);
    });
    driver.register_kernel("build", |launch| {
        let mut slots = launch.read::<u64>(launch.param(2), launch.param(3));
        for order in launch.read::<Row>(launch.param(0), launch.param(1)) {
            let at = find(&slots, order.key);
            slots[at] = (order.key + 1) * SHIFT + order.value;
        }
        launch.write(launch.param(2), &slots);
    });
    driver.register_kernel("probe", |launch| {
        let slots = launch.read::<u64>(launch.param(2), launch.param(3));
        let mut sums = launch.read::<u64>(launch.param(4), GROUPS);
        for item in launch.read::<Row>(launch.param(0), launch.param(1)) {
            if let slot @ 1.. = slots[find(&slots, item.key)] {
                sums[(slot % SHIFT) as usize] += item.value;
            }
        }
        launch.write(launch.param(4), &sums);
    });
    let mut ptx = String::from(".version 7.0\n.target sm_75\n.address_size 64\n");
    for (name, count) in [("generate", 4), ("keep", 6), ("build", 4), ("probe", 5)] {
        let parameters = Vec::from_iter((0..count).map(|index| format!(".param .b64 p{index}")));
        ptx += &format!(".visible .entry {name}({}) {{ ret; }}\n", parameters.join(", "));
    }
    ptx
}
