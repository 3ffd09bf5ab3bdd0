//! Where a trace's memory is at each step, and who holds it.

use std::cmp::Reverse;
use std::num::NonZeroUsize;
use std::sync::Arc;

use super::{Op, Trace};

/// Buffers that are live together: all those of one site, or else all those of one size.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// The function or tag, and its line, if the input gave them. It may hold any character.
    pub site: Option<String>,
    /// How many buffers there are.
    pub buffers: usize,
    /// Their total size.
    pub bytes: usize,
}

/// The recorded job's memory at one moment. The three figures do not overlap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// How many of [`Trace::ops`] had been made.
    pub step: usize,
    /// The bytes in buffers, those in private pools included.
    pub live: usize,
    /// The rest of the [private pools](Trace::private_pools), which nothing else can use.
    pub private: usize,
    /// What else the job's allocator had reserved, if the input tells.
    pub cached: Option<usize>,
    /// Who holds the live bytes.
    pub holders: Vec<Holder>,
}

impl Usage {
    /// The bytes that no allocator could do without: the live ones, and the private pools.
    pub fn needed(&self) -> usize {
        self.live.saturating_add(self.private)
    }
}

/// What groups buffers into a [`Holder`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Group {
    Site(Arc<str>),
    Size(usize),
}

/// What a trace knows of a step's buffer, beside the [`Op`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Origin {
    /// An index of the trace's groups, which are in order of first use.
    pub(super) group: u32,
    pub(super) is_private: bool,
}

/// The segments of the job's own allocator, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Reserved {
    pub(super) total: Option<usize>,
    pub(super) private: usize,
}

/// `forward at model.py:12`. A name that ends in a line or an offset of its own, as the hook's tags
/// do, stands alone.
pub(super) fn label(name: &str, location: &str) -> Option<String> {
    let ends_in = |mark: &str, radix| {
        name.rsplit_once(mark).is_some_and(|(_, last)| u64::from_str_radix(last, radix).is_ok())
    };
    let has_place = name.contains(" at ") && (ends_in(":", 10) || ends_in("+0x", 16));
    match (name, location) {
        ("", "") => None,
        ("", location) => Some(location.to_owned()),
        _ if location.is_empty() || has_place => Some(name.to_owned()),
        _ => Some(format!("{name} at {location}")),
    }
}

#[derive(Clone, Copy, Default)]
struct Tally {
    buffers: usize,
    bytes: usize,
}

/// Goes through a trace's steps, and keeps its figures.
pub(super) struct Walk<'t> {
    trace: &'t Trace,
    step: usize,
    sizes: Vec<usize>,
    groups: Vec<Tally>,
    live: usize,
    private_live: usize,
    pub(super) reserved: Reserved,
    later_reserved: &'t [(usize, Reserved)],
}

impl<'t> Walk<'t> {
    fn new(trace: &'t Trace) -> Self {
        Self {
            trace,
            step: 0,
            sizes: vec![0; trace.slots],
            groups: vec![Tally::default(); trace.groups.len()],
            live: 0,
            private_live: 0,
            reserved: trace.first_reserved,
            later_reserved: &trace.reserved,
        }
    }

    pub(super) fn to(trace: &'t Trace, step: usize) -> Self {
        let mut walk = Self::new(trace);
        while walk.step < step && walk.advance().is_some() {}
        walk
    }

    /// Makes the next step, if there is one, and gives its group. A segment comes with the step after it.
    fn advance(&mut self) -> Option<usize> {
        let op = *self.trace.ops.get(self.step)?;
        while let [(step, reserved), later @ ..] = self.later_reserved
            && *step <= self.step
        {
            (self.reserved, self.later_reserved) = (*reserved, later);
        }
        let Origin { group, is_private } = self.trace.origins[self.step];
        let tally = &mut self.groups[group as usize];
        match op {
            Op::Alloc { slot, bytes, .. } => {
                self.sizes[slot as usize] = bytes;
                tally.buffers += 1;
                tally.bytes += bytes;
                self.live += bytes;
                self.private_live += if is_private { bytes } else { 0 };
            }
            Op::Free { slot, .. } => {
                let bytes = self.sizes[slot as usize];
                tally.buffers -= 1;
                tally.bytes -= bytes;
                self.live -= bytes;
                self.private_live -= if is_private { bytes } else { 0 };
            }
        }
        self.step += 1;
        Some(group as usize)
    }

    fn usage_of(&self, groups: &[usize]) -> Usage {
        let (step, live) = (self.step, self.live);
        let private = self.reserved.private.saturating_sub(self.private_live);
        let cached = self.reserved.total.map(|it| it.saturating_sub(live).saturating_sub(private));
        let holder = |&group: &usize| {
            let Tally { buffers, bytes } = self.groups[group];
            let site = match &self.trace.groups[group] {
                Group::Site(site) => Some(site.to_string()),
                Group::Size(_) => None,
            };
            Holder { site, buffers, bytes }
        };
        Usage { step, live, private, cached, holders: groups.iter().map(holder).collect() }
    }

    /// With every holder, largest first.
    pub(super) fn usage(&self) -> Usage {
        let is_live = |&group: &usize| self.groups[group].buffers > 0;
        let mut groups = Vec::from_iter((0..self.groups.len()).filter(is_live));
        groups.sort_by_key(|&group| (Reverse(self.groups[group].bytes), &self.trace.groups[group]));
        self.usage_of(&groups)
    }

    /// What makes one moment a higher peak than another.
    fn height(&self) -> (usize, usize) {
        (self.usage_of(&[]).needed(), self.live)
    }
}

impl Trace {
    /// What is live when [`Trace::peak_live`] is first reached, largest first.
    ///
    /// ```
    /// # use cuda_test_utils::trace::Trace;
    /// let text = "action,id,bytes,stream,tag\nalloc,0,64,0,kv\nalloc,1,8,0,\nalloc,2,64,0,kv\n";
    /// let largest = &Trace::from_reader(text.as_bytes())?.holders_at_peak()[0];
    /// assert_eq!((largest.site.as_deref(), largest.buffers, largest.bytes), (Some("kv"), 2, 128));
    /// # Ok::<(), cuda_test_utils::trace::ReadError>(())
    /// ```
    pub fn holders_at_peak(&self) -> Vec<Holder> {
        let mut walk = Walk::new(self);
        while walk.live < self.peak_live && walk.advance().is_some() {}
        walk.usage().holders
    }

    /// The first moment at which the most is [needed](Usage::needed), with its holders, largest
    /// first. Without private pools, it is that of [`Trace::peak_live`].
    pub fn peak(&self) -> Usage {
        let mut walk = Walk::new(self);
        let (mut highest, mut step) = (walk.height(), 0);
        while walk.advance().is_some() {
            if walk.height() > highest {
                (highest, step) = (walk.height(), walk.step);
            }
        }
        Walk::to(self, step).usage()
    }

    /// The peak of each run of `stride` steps, for a chart.
    ///
    /// Every moment lists the same holders, in order of first use: the `holders` that have the most
    /// at their own peaks and at step `focus`.
    pub fn timeline(&self, stride: NonZeroUsize, holders: usize, focus: usize) -> Vec<Usage> {
        let mut walk = Walk::new(self);
        let mut group_peaks = vec![0; self.groups.len()];
        let mut runs = vec![((0, 0), 0); self.ops.len().div_ceil(stride.get())];
        while let Some(group) = walk.advance() {
            group_peaks[group] = walk.groups[group].bytes.max(group_peaks[group]);
            let (highest, step) = &mut runs[(walk.step - 1) / stride];
            if *step == 0 || walk.height() > *highest {
                (*highest, *step) = (walk.height(), walk.step);
            }
        }

        let at_focus = Walk::to(self, focus).groups;
        let mut groups = Vec::from_iter(0..self.groups.len());
        groups.sort_by_key(|&it| Reverse(group_peaks[it].saturating_add(at_focus[it].bytes)));
        groups.truncate(holders);
        groups.sort_unstable();

        let mut walk = Walk::new(self);
        let usage_at = |(_, step)| {
            while walk.step < step && walk.advance().is_some() {}
            walk.usage_of(&groups)
        };
        runs.into_iter().map(usage_at).collect()
    }
}
