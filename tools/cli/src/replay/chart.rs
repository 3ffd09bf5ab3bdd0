//! What the picture and the page are drawn from.

use std::num::NonZeroUsize;
use std::path::Path;

use cuda_test_utils::trace::{Holder, Usage};

use super::job::Job;
use super::measure::{Allocator, FirstPass};
use super::report::Caps;
use super::{page, svg};

/// A chart has no more points than this.
const MOST_SAMPLES: usize = 800;
/// Past this many steps, a column is too narrow to show a job's iterations, and they only add noise.
/// A few wide columns show the trend of their peaks.
const LONG_TRACE: usize = 400_000;
const SAMPLES_OF_A_LONG_TRACE: usize = 100;

/// One for each band. Red and grey mean other things.
const BAND_COLOURS: [&str; 10] = [
    "#3b6fb6", "#ee9b3a", "#3f9b6b", "#7fc4dd", "#d7799f", "#e6cf55", "#8a5a3c", "#a5cf7d",
    "#1f4e5f", "#f4c2a1",
];
pub(super) const OTHER_HOLDERS: &str = "#8d96a0";
pub(super) const PRIVATE: &str = "#b9a5e2";
pub(super) const CACHED: &str = "#e3e6ea";
pub(super) const FAILURE: &str = "#c5221f";

#[derive(Clone, Copy)]
pub(super) enum ChartFormat {
    Svg,
    Page,
}

impl ChartFormat {
    pub(super) fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "svg" => Some(Self::Svg),
            "html" | "htm" => Some(Self::Page),
            _ => None,
        }
    }
}

/// A holder that is drawn apart from the rest.
pub(super) struct Band {
    /// Its place among each sample's holders.
    pub(super) index: usize,
    /// The holder at its largest.
    pub(super) holder: Holder,
    pub(super) colour: &'static str,
}

pub(super) struct Chart<'a> {
    pub(super) job: &'a Job,
    pub(super) allocator: Allocator,
    pub(super) first_pass: FirstPass,
    pub(super) caps: Option<Caps>,
    /// One for each run of [`stride`] steps.
    pub(super) samples: Vec<Usage>,
    /// From the bottom up.
    pub(super) bands: Vec<Band>,
}

/// How many steps each point of the job's chart stands for.
pub(super) fn stride(job: &Job) -> NonZeroUsize {
    let steps = job.trace.ops().len();
    let samples = if steps > LONG_TRACE { SAMPLES_OF_A_LONG_TRACE } else { MOST_SAMPLES };
    NonZeroUsize::new(steps.div_ceil(samples)).unwrap_or(NonZeroUsize::MIN)
}

impl<'a> Chart<'a> {
    pub(super) fn new(
        job: &'a Job,
        allocator: Allocator,
        first_pass: FirstPass,
        caps: Option<Caps>,
    ) -> Self {
        let samples = job.trace.timeline(stride(job), BAND_COLOURS.len(), job.focus().1.step);
        let mut bands = Vec::new();
        for (index, colour) in BAND_COLOURS.into_iter().enumerate() {
            let over_time = samples.iter().filter_map(|sample| sample.holders.get(index));
            if let Some(holder) = over_time.max_by_key(|it| it.bytes).filter(|it| it.bytes > 0) {
                bands.push(Band { index, holder: holder.clone(), colour });
            }
        }
        Self { job, allocator, first_pass, caps, samples, bands }
    }

    pub(super) fn title(&self) -> String {
        format!("{} through the {}", self.job.name(), self.allocator.name())
    }

    pub(super) fn colour_of(&self, holder: &Holder) -> &'static str {
        let size_each = |it: &Holder| it.site.is_none().then(|| it.bytes / it.buffers);
        let is_same = |it: &Holder| it.site == holder.site && size_each(it) == size_each(holder);
        self.bands.iter().find(|band| is_same(&band.holder)).map_or(OTHER_HOLDERS, |it| it.colour)
    }

    /// The content for `path`. A page lists at least `holders` holders.
    pub(super) fn draw(&self, path: &Path, holders: usize) -> String {
        match ChartFormat::of(path) {
            Some(ChartFormat::Page) => page::draw(self, holders.max(BAND_COLOURS.len())),
            _ => svg::draw(self),
        }
    }
}

pub(super) fn escape(text: &str) -> String {
    html_escape::encode_quoted_attribute(text).into_owned()
}
