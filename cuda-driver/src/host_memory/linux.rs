//! Linux's figures: `MemAvailable`, and the limits of control groups of either version.

use std::path::{Path, PathBuf};

use super::HostMemory;

/// Reads a whole file.
type Files<'a> = &'a dyn Fn(&Path) -> Option<Vec<u8>>;

/// What a version of control groups calls its figures.
struct Names {
    limits: &'static [&'static str],
    usage: &'static str,
    /// The entries of `memory.stat` that the kernel reclaims before it kills.
    reclaimable: &'static [&'static str],
}

const V1: Names = Names {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    reclaimable: &["total_active_file", "total_inactive_file"],
};

/// Past `memory.high` a process with no swap is throttled almost to a stop.
const V2: Names = Names {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
};

/// Version 1 writes about 2^63 for no limit.
const NO_LIMIT: u64 = 1 << 62;

pub(super) fn read(files: Files<'_>) -> Option<HostMemory> {
    let available = entry(&text(files, "/proc/meminfo")?, "MemAvailable:")?.saturating_mul(1024);
    let allowed = room_in_groups(files).map_or(available, |room| room.min(available));
    let narrow = |bytes| usize::try_from(bytes).unwrap_or(usize::MAX);
    Some(HostMemory { available: narrow(available), allowed: narrow(allowed) })
}

fn text(files: Files<'_>, path: impl AsRef<Path>) -> Option<String> {
    files(path.as_ref()).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// The number after `name`, in a table with a name and a number on each line.
fn entry(table: &str, name: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&first| first == name)?;
        words.next()?.parse().ok()
    })
}

fn lists_memory(controllers: &str) -> bool {
    controllers.split(',').any(|controller| controller == "memory")
}

/// The least room under any limit. It is `None` if there is no limit to be seen.
fn room_in_groups(files: Files<'_>) -> Option<u64> {
    let groups = text(files, "/proc/self/cgroup")?;
    let groups = groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    // On a host with both versions, the memory controller is in the first if that lists it.
    let (controllers, group) = (groups.clone().find(|(controllers, _)| lists_memory(controllers)))
        .or_else(|| groups.clone().find(|(controllers, _)| controllers.is_empty()))?;
    let is_v1 = !controllers.is_empty();
    let (mount, own) = locate(&text(files, "/proc/self/mountinfo")?, Path::new(group), is_v1)?;
    let room = |folder: &Path| {
        let names = if is_v1 { &V1 } else { &V2 };
        let number = |name: &str| text(files, folder.join(name))?.trim().parse::<u64>().ok();
        let statistics = || text(files, folder.join("memory.stat")).unwrap_or_default();
        // Version 1 also tells of the limits of groups that a container cannot see.
        let inherited = (is_v1 && folder == own).then(statistics);
        let inherited = inherited.and_then(|table| entry(&table, "hierarchical_memory_limit"));
        let limits = names.limits.iter().filter_map(|name| number(name)).chain(inherited);
        let limit = limits.min().filter(|&limit| limit < NO_LIMIT)?;
        let (usage, table) = (number(names.usage)?, statistics());
        let reclaimable = names.reclaimable.iter().filter_map(|name| entry(&table, name)).sum();
        Some(limit.saturating_sub(usage.saturating_sub(reclaimable)))
    };
    own.ancestors().take_while(|folder| folder.starts_with(&mount)).filter_map(room).min()
}

/// Where the hierarchy is mounted, and the folder of `group` under that. A container's mount may
/// begin part of the way down.
fn locate(mounts: &str, group: &Path, is_v1: bool) -> Option<(PathBuf, PathBuf)> {
    // A later mount hides an earlier one at the same place.
    mounts.lines().rev().find_map(|line| {
        let (place, system) = line.split_once(" - ")?;
        let mut system = system.split(' ');
        let (kind, options) = (system.next()?, system.nth(1)?);
        let is_ours =
            if is_v1 { kind == "cgroup" && lists_memory(options) } else { kind == "cgroup2" };
        let unescape =
            |path: &str| PathBuf::from(path.replace("\\040", " ").replace("\\134", "\\"));
        let mut place = place.split(' ').skip(3).filter(|_| is_ours).map(unescape);
        let (root, mount) = (place.next()?, place.next()?);
        let own = mount.join(group.strip_prefix(root).ok()?);
        Some((mount, own))
    })
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    const MEMINFO: &str = "MemTotal: 2000 kB\nMemFree: 100 kB\nMemAvailable:    1000 kB\n";
    const AVAILABLE: usize = 1000 * 1024;
    const UNIFIED: &str = "30 20 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";
    const HYBRID: &str = "37 36 0:33 / /cg/cpu rw - cgroup cgroup rw,cpu\n\
        40 36 0:36 / /cg/memory rw - cgroup cgroup rw,memory\n\
        46 36 0:42 / /cg/unified rw - cgroup2 cgroup2 rw\n";
    const CONTAINER: &str =
        "40 36 0:36 /pod\\134x2d1/a /cg/my\\040memory ro - cgroup cgroup rw,memory\n";
    const UNLIMITED: &str = "9223372036854771712\n";

    #[rstest]
    #[case::no_groups("", "", &[], AVAILABLE)]
    #[case::v2_unlimited("0::/a\n", UNIFIED, &[
        ("/cg/a/memory.max", "max\n"), ("/cg/a/memory.current", "700\n"),
    ], AVAILABLE)]
    #[case::v2_page_cache_counts_and_shared_memory_does_not("0::/\n", UNIFIED, &[
        ("/cg/memory.max", "1000\n"), ("/cg/memory.current", "990\n"),
        ("/cg/memory.stat", "anon 200\nfile 780\nshmem 380\ninactive_file 300\nactive_file 100\n"),
    ], 410)]
    #[case::v2_parent_that_a_sibling_has_filled("0::/pod/a\n", UNIFIED, &[
        ("/cg/pod/a/memory.max", "1000\n"), ("/cg/pod/a/memory.current", "100\n"),
        ("/cg/pod/memory.max", "2000\n"), ("/cg/pod/memory.current", "1950\n"),
    ], 50)]
    #[case::v2_over_its_high_mark("0::/a:b\n", UNIFIED, &[
        ("/cg/a:b/memory.max", "max\n"), ("/cg/a:b/memory.high", "500\n"),
        ("/cg/a:b/memory.current", "600\n"),
    ], 0)]
    #[case::v2_limit_beyond_the_host("0::/\n", UNIFIED, &[
        ("/cg/memory.max", "99999999\n"), ("/cg/memory.current", "0\n"),
    ], AVAILABLE)]
    #[case::v1_beside_v2("4:memory:/job/a\n1:cpu:/\n0::/\n", HYBRID, &[
        ("/cg/memory/job/a/memory.limit_in_bytes", UNLIMITED),
        ("/cg/memory/job/a/memory.usage_in_bytes", "10\n"),
        ("/cg/memory/job/memory.limit_in_bytes", "1000\n"),
        ("/cg/memory/job/memory.usage_in_bytes", "900\n"),
        ("/cg/memory/job/memory.stat", "inactive_file 1\ntotal_inactive_file 200\n"),
    ], 300)]
    #[case::v1_container_under_a_hidden_limit("4:memory:/pod\\x2d1/a\n", CONTAINER, &[
        ("/cg/my memory/memory.limit_in_bytes", UNLIMITED),
        ("/cg/my memory/memory.usage_in_bytes", "100\n"),
        ("/cg/my memory/memory.stat", "hierarchical_memory_limit 800\n"),
    ], 700)]
    fn the_process_is_allowed_the_least_room_of_any_limit(
        #[case] groups: &str,
        #[case] mounts: &str,
        #[case] others: &[(&str, &str)],
        #[case] allowed: usize,
    ) {
        let of_proc = [
            ("/proc/meminfo", MEMINFO),
            ("/proc/self/cgroup", groups),
            ("/proc/self/mountinfo", mounts),
        ];
        let files = |path: &Path| {
            let file = of_proc.iter().chain(others).find(|(name, _)| Path::new(name) == path);
            file.map(|(_, contents)| contents.as_bytes().to_vec())
        };
        assert_eq!(read(&files), Some(HostMemory { available: AVAILABLE, allowed }));
    }

    #[test]
    fn a_system_without_these_files_has_no_figures() {
        assert_eq!(read(&|_| None), None);
    }
}
