//! Memory over the steps of a trace, stacked by holder.

use cuda_test_utils::trace::Usage;

use super::chart::{self, CACHED, Chart, FAILURE, OTHER_HOLDERS, PRIVATE, escape};
use super::job::holder_name;
use crate::text::{exact_size, size};

const WIDTH: f64 = 960.0;
/// The edges of the plot.
const LEFT: f64 = 80.0;
const RIGHT: f64 = WIDTH - 40.0;
const TOP: f64 = 64.0;
const BOTTOM: f64 = 400.0;

const LEGEND_TOP: f64 = BOTTOM + 62.0;
const LEGEND_ROW: f64 = 19.0;
/// What fits in one of the legend's two columns.
const LEGEND_CHARS: usize = 62;
const INK: &str = "#222";

/// A line of the legend.
struct Key {
    colour: &'static str,
    is_line: bool,
    text: String,
}

struct Plot<'a> {
    chart: &'a Chart<'a>,
    /// The bytes between rules, and how many of those spaces there are.
    tick: usize,
    ticks: usize,
    shapes: String,
    legend: Vec<Key>,
}

pub(super) fn draw(chart: &Chart<'_>) -> String {
    let mut plot = Plot::new(chart);
    plot.axes();
    plot.stack();
    plot.replay();
    plot.focus();

    let rows = plot.legend.len().div_ceil(2);
    let height = LEGEND_TOP + LEGEND_ROW * rows as f64;
    let legend = plot.legend.iter().enumerate().map(|(index, key)| {
        let x = LEFT + (WIDTH - LEFT) / 2.0 * (index / rows) as f64;
        key.draw(x, LEGEND_TOP + LEGEND_ROW * (index % rows) as f64)
    });
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height}\" role=\"img\" \
         font-family=\"sans-serif\" font-size=\"12\" fill=\"{INK}\">\n<title>{title}</title>\n\
         <rect width=\"{WIDTH}\" height=\"{height}\" fill=\"#fff\"/>\n\
         <text x=\"{LEFT}\" y=\"26\" font-size=\"17\">{title}</text>\n{shapes}{legend}</svg>\n",
        title = escape(&chart.title()),
        shapes = plot.shapes,
        legend = String::from_iter(legend),
    )
}

fn label(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{}</text>\n", escape(text))
}

/// Drops the middle of a long text, which is a path's folders.
fn shortened(text: &str) -> String {
    let chars = Vec::from_iter(text.chars());
    if chars.len() <= LEGEND_CHARS {
        return text.to_owned();
    }
    let (start, end) = (&chars[..LEGEND_CHARS / 3], &chars[chars.len() - LEGEND_CHARS * 2 / 3..]);
    start.iter().chain(&['…']).chain(end).collect()
}

impl Key {
    fn draw(&self, x: f64, y: f64) -> String {
        let height = if self.is_line { 2.0 } else { 12.0 };
        format!(
            "<g><title>{}</title><path d=\"M{x} {}h12v{height}h-12z\" fill=\"{}\"/>{}</g>\n",
            escape(&self.text),
            y - 4.0 - height / 2.0,
            self.colour,
            label(x + 18.0, y, "start", &shortened(&self.text)),
        )
    }
}

/// All that the job's own allocator held.
fn total(usage: &Usage) -> usize {
    usage.needed().saturating_add(usage.cached.unwrap_or(0))
}

impl<'a> Plot<'a> {
    fn new(chart: &'a Chart<'a>) -> Self {
        let pass = &chart.first_pass;
        let held = chart.samples.iter().map(total).chain(pass.reserved.iter().copied()).max();
        let held = held.unwrap_or(0).max(1);
        let request = chart.job.trace.failure().map(|it| total(&it.usage).saturating_add(it.bytes));
        // A cap or a request that is far above would flatten the rest.
        let near = pass.cap.into_iter().chain(request).filter(|&bytes| bytes / 4 <= held);
        let highest = near.fold(held, usize::max);
        let tick = highest.div_ceil(8).next_power_of_two();
        Self {
            chart,
            tick,
            ticks: highest.div_ceil(tick),
            shapes: String::new(),
            legend: Vec::new(),
        }
    }

    fn steps(&self) -> usize {
        self.chart.job.trace.ops().len()
    }

    fn x(&self, step: usize) -> f64 {
        LEFT + (RIGHT - LEFT) * step as f64 / self.steps().max(1) as f64
    }

    /// What is off the scale is above [`TOP`].
    fn y(&self, bytes: usize) -> f64 {
        BOTTOM - (BOTTOM - TOP) * bytes as f64 / (self.ticks as f64 * self.tick as f64)
    }

    fn rule(&mut self, bytes: usize, colour: &str) {
        self.shapes +=
            &format!("<path d=\"M{LEFT} {:.1}H{RIGHT}\" stroke=\"{colour}\"/>\n", self.y(bytes));
    }

    fn axes(&mut self) {
        for index in 0..=self.ticks {
            let bytes = index.saturating_mul(self.tick);
            self.rule(bytes, "#ddd");
            self.shapes += &label(LEFT - 8.0, self.y(bytes) + 4.0, "end", &exact_size(bytes));
        }
        for quarter in 0..=4 {
            let step = self.steps() * quarter / 4;
            self.shapes += &label(self.x(step), BOTTOM + 18.0, "middle", &step.to_string());
        }
        let caption = "allocations and frees, in order";
        self.shapes += &label(LEFT.midpoint(RIGHT), BOTTOM + 36.0, "middle", caption);
    }

    /// A path from the origin, with a stair for each run of steps, up to step `end`.
    fn stairs(&self, levels: impl Iterator<Item = usize>, end: usize) -> String {
        let stride = chart::stride(self.chart.job).get();
        let stair = |(run, bytes): (usize, usize)| {
            format!("V{:.1}H{:.1}", self.y(bytes), self.x(end.min((run + 1) * stride)))
        };
        format!("M{LEFT} {BOTTOM}{}", String::from_iter(levels.enumerate().map(stair)))
    }

    /// It reaches down to the axis, so each area hides the foot of the one before it.
    fn area(
        &mut self,
        id: &str,
        colour: &'static str,
        text: String,
        top: impl Fn(&Usage) -> usize,
    ) {
        let stairs = self.stairs(self.chart.samples.iter().map(top), self.steps());
        self.shapes += &format!(
            "<path id=\"{id}\" class=\"area\" fill=\"{colour}\" d=\"{stairs}V{BOTTOM}Z\">\
             <title>{}</title></path>\n",
            escape(&text),
        );
        self.legend.push(Key { colour, is_line: false, text });
    }

    fn stack(&mut self) {
        let Chart { samples, bands, job, .. } = self.chart;
        let most = |of: &dyn Fn(&Usage) -> usize| samples.iter().map(of).max().unwrap_or(0);
        let up_to = |name: &str, bytes| format!("{name}: up to {}", size(bytes));
        if let cached @ 1.. = most(&|it| it.cached.unwrap_or(0)) {
            self.area("cached", CACHED, up_to("cached by PyTorch", cached), total);
        }
        if let private @ 1.. = most(&|it| it.private) {
            self.area("private", PRIVATE, up_to("idle in private pools", private), Usage::needed);
        }
        let below = |usage: &Usage, bands: &[chart::Band]| -> usize {
            bands.iter().map(|band| usage.holders[band.index].bytes).sum()
        };
        let others = most(&|it| it.live - below(it, bands));
        self.area("live", OTHER_HOLDERS, up_to("other holders", others), |it| it.live);
        if others == 0 {
            self.legend.pop();
        }
        for (place, band) in bands.iter().enumerate().rev() {
            let (id, text) =
                (format!("holder-{place}"), up_to(&holder_name(&band.holder), band.holder.bytes));
            self.area(&id, band.colour, text, |it| below(it, &bands[..=place]));
        }
        let live = format!("live: peak {}", size(job.trace.peak_live()));
        self.shapes += &label(RIGHT, 26.0, "end", &live);
    }

    /// What the allocator reserved, and where its cap stopped it.
    fn replay(&mut self) {
        let (pass, name) = (&self.chart.first_pass, self.chart.allocator.name());
        let stairs = self.stairs(pass.reserved.iter().copied(), pass.steps);
        self.shapes +=
            &format!("<path id=\"reserved\" fill=\"none\" stroke=\"{INK}\" d=\"{stairs}\"/>\n");
        let peak = size(pass.reserved.iter().copied().max().unwrap_or(0));
        let text = format!("reserved by the {name} in its first pass: peak {peak}");
        self.legend.push(Key { colour: INK, is_line: true, text });
        if let Some(cap) = pass.cap.filter(|&cap| self.y(cap) >= TOP) {
            self.rule(cap, FAILURE);
            self.legend.push(Key {
                colour: FAILURE,
                is_line: true,
                text: format!("cap: {}", size(cap)),
            });
        }
        if pass.ran_out {
            let text = format!("out of memory at step {}", pass.steps + 1);
            self.marker(pass.steps, TOP - 20.0, FAILURE, &text);
        }
    }

    /// The job's failed request, on top of what it held, or else its peak.
    fn focus(&mut self) {
        let job = self.chart.job;
        let Some(failure) = job.trace.failure() else {
            let text = format!("peak: {}", size(job.peak.needed()));
            return self.marker(job.peak.step, TOP - 6.0, INK, &text);
        };
        let (step, held) = (failure.usage.step, total(&failure.usage));
        let top = self.y(held.saturating_add(failure.bytes)).max(TOP);
        self.shapes += &format!(
            "<path id=\"failure\" fill=\"{FAILURE}\" d=\"M{:.1} {top:.1}h12V{:.1}h-12z\"/>\n",
            self.x(step),
            self.y(held),
        );
        let text = format!("the job ran out of memory, asking for {}", size(failure.bytes));
        self.marker(step, TOP - 6.0, FAILURE, &text);
    }

    fn marker(&mut self, step: usize, top: f64, colour: &str, text: &str) {
        let x = self.x(step);
        let (beside, anchor) =
            if x > LEFT.midpoint(RIGHT) { (x - 5.0, "end") } else { (x + 5.0, "start") };
        self.shapes += &format!(
            "<g fill=\"{colour}\"><path d=\"M{x:.1} {}V{BOTTOM}\" stroke=\"{colour}\" \
             stroke-dasharray=\"4 3\"/>{}</g>\n",
            top - 10.0,
            label(beside, top, anchor, text),
        );
    }
}
