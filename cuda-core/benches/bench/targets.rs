//! The project's speed and footprint targets, held against one run's medians.

use crate::report::Row;
use crate::workloads::{Origin, Workload};

const PEERS: &[&str] = &["cudarc", "torch", "torch-expandable", "rmm-pool", "rmm-arena"];
pub(crate) const LOADERS: &[&str] =
    &["instanttensor", "fastsafetensors", "safetensors", "get_slice"];

pub(crate) struct Outcome {
    pub(crate) name: String,
    pub(crate) measured: Option<f64>,
    pub(crate) unit: &'static str,
    pub(crate) goal: String,
    pub(crate) met: bool,
}

#[derive(Clone, Copy)]
enum Goal {
    AtLeast(f64),
    AtMost(f64),
}

struct Judge<'a> {
    rows: &'a [Row],
    outcomes: Vec<Outcome>,
}

impl<'a> Judge<'a> {
    fn values(&self, case: &str, subjects: &[&str]) -> impl Iterator<Item = f64> {
        let rows =
            self.rows.iter().filter(move |row| row.case == case && subjects.contains(&row.subject));
        rows.map(|row| row.value)
    }

    fn value(&self, case: &str, subject: &str) -> Option<f64> {
        self.values(case, &[subject]).next()
    }

    /// The cases that ran whose names begin so.
    fn cases(&self, prefix: &str) -> Vec<&'a str> {
        let cases = self.rows.iter().map(|row| row.case.as_str());
        let mut cases: Vec<_> = cases.filter(|case| case.starts_with(prefix)).collect();
        cases.dedup();
        cases
    }

    fn ran(&self, case: &str) -> bool {
        self.rows.iter().any(|row| row.case == case)
    }

    fn figure(&mut self, name: String, measured: Option<f64>, unit: &'static str, goal: Goal) {
        let (goal, met) = match goal {
            Goal::AtLeast(least) => (format!("at least {least}{unit}"), measured >= Some(least)),
            Goal::AtMost(most) => {
                (format!("at most {most}{unit}"), measured.is_some_and(|value| value <= most))
            }
        };
        self.outcomes.push(Outcome { name, measured, unit, goal, met });
    }

    fn ratio(&mut self, case: &str, what: &str, over: Option<f64>, under: Option<f64>, goal: Goal) {
        if self.ran(case) {
            let ratio = over.zip(under).map(|(over, under)| over / under);
            self.figure(format!("{case}: {what}"), ratio, "×", goal);
        }
    }

    /// The median of each round's ratio. A host's speed drifts by more than these margins, and two
    /// samples of one round have drifted alike.
    fn by_round(&self, over: (&str, &str), under: (&str, &str)) -> Option<f64> {
        let samples = |(case, subject)| {
            let row = self.rows.iter().find(|row| row.case == case && row.subject == subject);
            row.into_iter().flat_map(|row| &row.samples)
        };
        let rounds = samples(over).zip(samples(under));
        let mut ratios: Vec<f64> = rounds.map(|(over, under)| over / under).collect();
        ratios.sort_by(f64::total_cmp);
        ratios.get(ratios.len() / 2).copied()
    }

    fn against_driver(&mut self, case: &str, what: &str, subject: &str, goal: Goal) {
        self.ratio(case, what, self.by_round((case, subject), (case, "driver")), Some(1.0), goal);
    }

    fn against_case(&mut self, case: &str, what: &str, subject: &str, other: &str, goal: Goal) {
        self.ratio(case, what, self.by_round((case, subject), (other, subject)), Some(1.0), goal);
    }

    fn speed_up(&mut self, case: &str, subject: &str, rival: &str, rivals: &[&str], least: f64) {
        let best = self.values(case, rivals).reduce(f64::min);
        self.ratio(
            case,
            &format!("speed-up over {rival}"),
            best,
            self.value(case, subject),
            Goal::AtLeast(least),
        );
    }

    fn over_driver_pool(&mut self, case: &str, goal: Goal) {
        let (ours, theirs) = (self.value(case, "arena"), self.value(case, "driver"));
        self.ratio(case, "over the driver's pool's", ours, theirs, goal);
    }

    fn share_of_live_peak(&mut self, case: &str, most: f64) {
        if self.ran(case) {
            let name = format!("{case}: share of the live peak");
            self.figure(name, self.value(case, "arena"), "%", Goal::AtMost(most));
        }
    }

    fn replays(&mut self, workload: &Workload) {
        let mut beat_driver = |kind, least| {
            self.speed_up(&workload.case(kind), "arena", "the driver's pool", &["driver"], least);
        };
        let (is_real, has_one_stream) =
            (workload.origin != Origin::Synthetic, workload.trace.streams() == 1);
        let warm = match (is_real, has_one_stream) {
            (true, true) => 12.0,
            (true, false) => 5.0,
            (false, _) => 1.0,
        };
        beat_driver("replay_warm", warm);
        beat_driver("replay_at_150%", 1.0);
        beat_driver("busy_replay", 1.0);
        if is_real {
            beat_driver("replay_cold", 1.0);
            let most = if has_one_stream { 102.0 } else { 105.0 };
            self.share_of_live_peak(&workload.case("smallest_cap"), most);
        }
        if is_real && has_one_stream {
            self.speed_up(&workload.case("replay_warm"), "arena", "the best peer", PEERS, 7.0);
            self.share_of_live_peak(&workload.case("peak_reserved"), 110.0);
        }
        if !has_one_stream {
            self.speed_up(&workload.case("replay_warm"), "arena", "the best peer", PEERS, 2.0);
        }
        for kind in ["peak_reserved", "busy_peak_reserved"] {
            self.over_driver_pool(&workload.case(kind), Goal::AtMost(1.05));
        }
    }

    fn at_the_limit(&mut self) {
        let case = "threads_varied/16";
        let (shared, apart) = (self.value(case, "arena"), self.value(case, "arena-each"));
        self.ratio(case, "time over that with an arena each", shared, apart, Goal::AtMost(1.5));
        let case = "at_cap_longest/8";
        if self.ran(case) {
            let longest = self.value(case, "arena").map(|ns| ns / 1e6);
            self.figure(format!("{case}: the arena's"), longest, " ms", Goal::AtMost(10.0));
        }
        let full_overlap = self.value("pipeline/kept", "arena");
        let is_reusing =
            |row: &&Row| row.case.starts_with("pipeline/") && row.case != "pipeline/kept";
        for row in self.rows.iter().filter(is_reusing) {
            let what = format!("the {}'s time over full overlap", row.subject);
            self.ratio(&row.case, &what, Some(row.value), full_overlap, Goal::AtMost(1.05));
        }
    }

    fn handles(&mut self) {
        for case in self.cases("handles/") {
            if case.ends_with("heap_allocations") {
                let name = format!("{case}: through a budget");
                self.figure(name, self.value(case, "budget"), "", Goal::AtMost(0.0));
                continue;
            }
            for handle in ["device", "arc", "dyn"] {
                let (what, ratio) = (
                    format!("time through {handle} over the direct call's"),
                    self.by_round((case, handle), (case, "arena")),
                );
                self.ratio(case, &what, ratio, Some(1.0), Goal::AtMost(1.1));
            }
        }
    }

    fn allocators(&mut self) {
        for case in self.cases("alloc_drop/") {
            self.speed_up(case, "arena", "the driver's pool", &["driver"], 10.0);
            self.speed_up(case, "arena", "the best peer", PEERS, 10.0);
            let (name, arena) =
                (format!("{case}: the arena's time (an aim)"), self.value(case, "arena"));
            self.figure(name, arena, " ns", Goal::AtMost(25.0));
            self.against_driver(
                case,
                "a pool's time over the bare calls'",
                "pool",
                Goal::AtMost(1.1),
            );
        }
        let case = "threads/8";
        let (eight, peer) = (self.value(case, "arena"), self.values(case, PEERS).reduce(f64::max));
        self.against_case(case, "rate over one thread's", "arena", "threads/1", Goal::AtLeast(7.0));
        self.ratio(case, "rate over the best peer's", eight, peer, Goal::AtLeast(20.0));
        let (few, many) = ("live_blocks/1000", "live_blocks/1000000");
        self.against_case(many, "time over that at 1,000", "arena", few, Goal::AtMost(1.5));
    }

    fn the_rest(&mut self) {
        let overheads = [
            ("launch/3buf", 1.03),
            ("launch/texture", 1.05),
            ("graph_replay/100", 1.05),
            ("graph_step/1000", 1.2),
            ("grow/2MiB", 1.15),
            ("grow_late/2MiB", 1.15),
        ];
        for (case, most) in overheads {
            self.against_driver(case, "time over the bare calls'", "ferrule", Goal::AtMost(most));
        }
        let (early, late) = ("grow/2MiB", "grow_late/2MiB");
        self.against_case(late, "time over an early grow's", "ferrule", early, Goal::AtMost(1.15));
        self.speed_up("pinned_alloc/1MiB", "ferrule", "cuMemHostAlloc", &["driver"], 1000.0);
    }

    fn transfers(&mut self) {
        for case in self.cases("upload_queue/") {
            self.against_driver(case, "time over the driver's", "ferrule", Goal::AtMost(1.1));
        }
        for (prefix, at_1_gib) in [("upload/", 5.0), ("download/", 3.0)] {
            for case in self.cases(prefix) {
                let slowdown = self.by_round((case, "driver"), (case, "ferrule"));
                self.ratio(case, "time over the driver's", slowdown, Some(1.0), Goal::AtMost(1.1));
                let least = match &case[prefix.len()..] {
                    "4MiB" => 2.0,
                    "32MiB" => 4.0,
                    "1GiB" => at_1_gib,
                    _ => continue,
                };
                let best = self.values(case, &["ferrule", "ferrule-threads"]).reduce(f64::max);
                let (what, theirs) = ("best rate over the driver's", self.value(case, "driver"));
                self.ratio(case, what, best, theirs, Goal::AtLeast(least));
            }
        }
        let rates = [
            ("sleep/8GiB", "torch_memory_saver's", ("sleep/8GiB", "torch_memory_saver"), 5.0),
            ("wake/8GiB", "our pageable upload", ("upload/1GiB", "ferrule"), 0.8),
            ("sleep_kept/8GiB", "the link's", ("link/down", "driver"), 0.85),
            ("wake_kept/8GiB", "the link's", ("link/up", "driver"), 0.85),
            ("sleep_frozen/8GiB", "copying", ("sleep_kept/8GiB", "ferrule"), 20.0),
            ("load_first/32MiB", "the link's", ("link/up", "driver"), 0.8),
            ("load/32MiB", "the link's", ("link/up", "driver"), 0.9),
        ];
        for (case, rival, (other, subject), least) in rates {
            let (ours, theirs) = (self.value(case, "ferrule"), self.value(other, subject));
            self.ratio(case, &format!("rate over {rival}"), ours, theirs, Goal::AtLeast(least));
        }
    }

    fn loading(&mut self) {
        let over_a_load =
            [("load_rows/32MiB", 6.0), ("load_columns/32MiB", 3.0), ("wake_file/32MiB", 1.0)];
        for (case, least) in over_a_load {
            let goal = Goal::AtLeast(least);
            self.against_case(case, "speed-up over a whole load", "ferrule", "load/32MiB", goal);
        }
        for case in ["load_rows/32MiB", "load_columns/32MiB"] {
            let ours = self.value(case, "ferrule");
            let best = self.values(case, LOADERS).reduce(f64::max);
            self.ratio(case, "speed-up over the best peer", ours, best, Goal::AtLeast(2.0));
        }
        let case = "attach/16GiB";
        let ratio = self.by_round((case, "ferrule"), (case, "loading"));
        self.ratio(case, "speed-up over loading", ratio, Some(1.0), Goal::AtLeast(10.0));
    }

    fn pinning(&mut self) {
        let figures = [
            ("pin/4GiB", "rate", " GB/s", Goal::AtLeast(25.0)),
            ("pin_pieces/4GiB", "rate", " GB/s", Goal::AtLeast(20.0)),
            ("sleep_kept_first/8GiB", "rate", " GB/s", Goal::AtLeast(15.0)),
            ("download_behind_bulk/64B", "time", " ns", Goal::AtMost(500_000.0)),
        ];
        for (case, what, unit, goal) in figures {
            if self.ran(case) {
                self.figure(format!("{case}: {what}"), self.value(case, "ferrule"), unit, goal);
            }
        }
    }

    fn spilling(&mut self) {
        for (case, what, rival, goal) in [
            ("join/warm", "time over its copies'", ("join/warm", "link"), Goal::AtMost(1.15)),
            ("spill/3MiB", "rate over the link's", ("spill/3MiB", "link"), Goal::AtLeast(0.95)),
            (
                "spill/64KiB_x10",
                "rate over a tenth's",
                ("spill/64KiB", "ferrule"),
                Goal::AtLeast(0.9),
            ),
            (
                "spill_disk/write",
                "rate over the disk's",
                ("spill_disk/write", "disk"),
                Goal::AtLeast(0.9),
            ),
            (
                "spill_disk/read",
                "rate over the disk's",
                ("spill_disk/read", "disk"),
                Goal::AtLeast(0.9),
            ),
        ] {
            self.ratio(case, what, self.by_round((case, "ferrule"), rival), Some(1.0), goal);
        }
        let [first, warm] = ["join/first", "join/warm"].map(|case| self.value(case, "ferrule"));
        self.ratio("join/first", "time over a warm run's", first, warm, Goal::AtMost(2.0));
        if let rate @ Some(_) = self.value("spill/64KiB", "ferrule") {
            self.figure("spill/64KiB: rate".into(), rate, " GB/s", Goal::AtLeast(25.0));
        }
    }

    fn serving(&mut self) {
        for (prefix, most) in [("serve_step/", 1.02), ("serve_step_host/", 1.25)] {
            for case in self.cases(prefix) {
                self.against_driver(
                    case,
                    "time over the bare calls'",
                    "ferrule",
                    Goal::AtMost(most),
                );
            }
        }
        for case in self.cases("serve_graphs/") {
            let (name, added) = (format!("{case}: device memory"), self.value(case, "ferrule"));
            self.figure(name, added, " MiB", Goal::AtMost(100.0));
        }
    }
}

pub(crate) fn judge(rows: &[Row], workloads: &[Workload]) -> Vec<Outcome> {
    let mut judge = Judge { rows, outcomes: Vec::new() };
    judge.allocators();
    judge.handles();
    judge.at_the_limit();
    workloads.iter().for_each(|workload| judge.replays(workload));
    judge.the_rest();
    judge.transfers();
    judge.loading();
    judge.pinning();
    judge.serving();
    judge.spilling();
    judge.outcomes
}
