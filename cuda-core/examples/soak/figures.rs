//! What must end where it began: device memory, address space, descriptors and objects.

use std::fs;

use cuda_core::MIB;
use cuda_core::driver::Context;
use cuda_test_utils::TestDriver;

use crate::Outcome;

/// A real driver keeps some of what it took for streams, events and graphs, for the next ones.
const MEMORY_TOLERANCE: usize = 64 * MIB;
/// The same, and glibc keeps up to 40 MiB of the stacks of threads that have ended.
const ADDRESS_TOLERANCE: usize = 256 * MIB;
/// Each round opens a simulated device anew, and makes the same two partitions. The driver frees a
/// green context's 4 MiB only with the primary context, which outlasts the rounds.
const PARTITION_MEMORY: usize = 2 * 4 * MIB;

#[derive(Clone, Copy)]
pub(crate) struct Figures {
    free_memory: usize,
    address_space: usize,
    descriptors: usize,
    /// Streams, events, graphs and the like. Only the simulator counts them.
    objects: usize,
}

/// Left alone, glibc reserves 64 MiB for good for each thread that allocates beside the others.
pub(crate) fn confine_malloc_to_the_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and no other thread is running yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}

impl Figures {
    /// The process's own on a GPU, and the machine's books on the simulator.
    pub(crate) fn now(driver: &TestDriver, context: &Context) -> Outcome<Self> {
        let free_memory = context.memory_info()?.free;
        let (address_space, descriptors) = match driver.machine() {
            Some(machine) => (machine.usage().address_space, machine.open_descriptors()),
            None => (mapped_beside_the_heap()?, fs::read_dir("/proc/self/fd")?.count()),
        };
        let objects = driver.machine().map_or(0, |machine| machine.leaks().len());
        Ok(Self { free_memory, address_space, descriptors, objects })
    }

    /// Prints both, and says whether `after`, which is `rounds` later, is within the tolerances.
    pub(crate) fn compare(self, after: Self, rounds: u32, driver: &TestDriver) -> bool {
        let (memory, addresses) = match driver.machine() {
            Some(_) => (rounds as usize * PARTITION_MEMORY, 0),
            None => (MEMORY_TOLERANCE, ADDRESS_TOLERANCE),
        };
        let (before, mut all_back) = (self, true);
        println!("\n{:<26}{:>12}{:>12}{:>12}", "", "before", "after", "tolerance");
        for (name, unit, before, after, tolerance) in [
            ("free device memory, MiB", MIB, before.free_memory, after.free_memory, memory),
            ("address space, MiB", MIB, before.address_space, after.address_space, addresses),
            ("open descriptors", 1, before.descriptors, after.descriptors, 0),
            ("simulated driver objects", 1, before.objects, after.objects, 0),
        ] {
            let is_back = before.abs_diff(after) <= tolerance;
            let [before, after, tolerance] = [before, after, tolerance].map(|value| value / unit);
            let verdict = if is_back { "ok" } else { "NOT BACK" };
            println!("{name:<26}{before:>12}{after:>12}{tolerance:>12}  {verdict}");
            all_back &= is_back;
        }
        all_back
    }
}

impl std::fmt::Display for Figures {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (free, addresses) = (self.free_memory / MIB, self.address_space / MIB);
        write!(f, "{free} MiB free, {addresses} MiB of addresses, {} descriptors", self.descriptors)
    }
}

/// Malloc's heap shrinks only from its top, so its size says little about what is in use.
fn mapped_beside_the_heap() -> Outcome<usize> {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let size = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        usize::from_str_radix(end, 16).ok()?.checked_sub(usize::from_str_radix(start, 16).ok()?)
    };
    let sizes = maps.lines().filter(|line| !line.ends_with("[heap]")).map(size);
    Ok(sizes.sum::<Option<usize>>().ok_or("/proc/self/maps has a line that is not a range")?)
}
