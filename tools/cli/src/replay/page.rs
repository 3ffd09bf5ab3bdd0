//! The chart and the report as one page, with no script and no link.

use cuda_core::MIB;
use cuda_test_utils::trace::Usage;

use super::chart::{CACHED, Chart, FAILURE, OTHER_HOLDERS, PRIVATE, escape};
use super::job::{holder_name, pool_name};
use super::svg;
use crate::text::size;

const LIVE: &str = "#44546a";
const STYLE: &str = "\
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem; font: 15px/1.45 sans-serif; color: #222; background: #fff }
h1 { font-size: 1.4rem; overflow-wrap: anywhere }
h2 { font-size: 1.1rem; margin: 1.6rem 0 .5rem }
table { border-collapse: collapse }
td, th { padding: .15rem .6rem; text-align: right; white-space: nowrap; vertical-align: top }
td:last-child, th:last-child { text-align: left; white-space: normal; overflow-wrap: anywhere }
i { display: inline-block; width: .8em; height: .8em }
.bar { display: flex; height: 1.6rem; margin-bottom: .5rem }
.bar i { width: 0; height: auto }
.area:hover { filter: brightness(1.12) }
";

pub(super) fn draw(chart: &Chart<'_>, holders: usize) -> String {
    let (job, (moment, usage)) = (chart.job, chart.job.focus());
    let (headline, mut facts) = match job.trace.failure() {
        Some(failure) => (job.headline(failure), job.failure_facts(failure)),
        None => (format!("{}: needs {} at its peak", job.name(), size(usage.needed())), Vec::new()),
    };
    let mut notes = job.notes();
    if let Some(caps) = chart.caps {
        facts.push(("smallest cap", format!("{} MiB", caps.smallest / MIB)));
        notes.splice(0..0, caps.notes(job, chart.allocator));
    }
    let fact = |(label, text): &(&str, String)| {
        format!("<tr><th>{label}</th><td>{}</td></tr>\n", escape(text))
    };
    let note = |note: &String| format!("<li>{}</li>\n", escape(note));
    format!(
        r#"<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8"/>
<meta name="viewport" content="width=device-width"/>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'"/>
<title>{title}</title>
<style>
{STYLE}</style>
</head>
<body>
<h1>{headline}</h1>
<table>
{facts}</table>
<h2>Memory at {moment}</h2>
{breakdown}<h2>Memory over time</h2>
{svg}<h2>Largest holders at {moment}</h2>
{holders}{pools}<ul>
{notes}</ul>
</body>
</html>
"#,
        title = escape(&chart.title()),
        headline = escape(&headline),
        facts = String::from_iter(facts.iter().map(fact)),
        breakdown = breakdown(chart, usage),
        svg = svg::draw(chart),
        holders = holder_table(chart, usage, holders),
        pools = pool_table(chart),
        notes = String::from_iter(notes.iter().map(note)),
    )
}

/// A swatch, and then cells of text.
fn row(colour: &str, cells: &[&str]) -> String {
    let cells = String::from_iter(cells.iter().map(|cell| format!("<td>{}</td>", escape(cell))));
    format!("<tr><td><i style=\"background: {colour}\"></i></td>{cells}</tr>\n")
}

fn breakdown(chart: &Chart<'_>, usage: &Usage) -> String {
    let trace = &chart.job.trace;
    let private = trace.device().map(|_| usage.private);
    let parts = [
        (LIVE, Some(usage.live), "live: in buffers"),
        (PRIVATE, private, "idle in private pools: graphs use it at each replay"),
        (CACHED, usage.cached, "cached: reserved by PyTorch, and in no buffer"),
        (FAILURE, trace.failure().map(|it| it.bytes), "asked for, and refused"),
    ];
    let whole: f64 = parts.iter().filter_map(|part| part.1).map(|bytes| bytes as f64).sum();
    let (mut bar, mut rows) = (String::new(), String::new());
    for (colour, bytes, meaning) in parts {
        let Some(bytes) = bytes else { continue };
        let percent = 100.0 * bytes as f64 / whole.max(1.0);
        bar += &format!("<i style=\"background: {colour}; width: {percent:.2}%\"></i>");
        rows += &row(colour, &[&size(bytes), meaning]);
    }
    format!("<div class=\"bar\">{bar}</div>\n<table>\n{rows}</table>\n")
}

fn holder_table(chart: &Chart<'_>, usage: &Usage, count: usize) -> String {
    let holder_row = |colour, bytes: usize, buffers: usize, name: &str| {
        let share = format!("{:.1}%", 100.0 * bytes as f64 / usage.live.max(1) as f64);
        row(colour, &[&size(bytes), &share, &buffers.to_string(), name])
    };
    let (listed, rest) = usage.holders.split_at(count.min(usage.holders.len()));
    let mut rows = String::new();
    for holder in listed {
        let (colour, name) = (chart.colour_of(holder), holder_name(holder));
        rows += &holder_row(colour, holder.bytes, holder.buffers, &name);
    }
    if !rest.is_empty() {
        let bytes = rest.iter().map(|holder| holder.bytes).sum();
        let buffers = rest.iter().map(|holder| holder.buffers).sum();
        rows += &holder_row(OTHER_HOLDERS, bytes, buffers, &format!("{} more", rest.len()));
    }
    format!(
        "<table>\n<tr><th></th><th>Size</th><th>Of live</th><th>Buffers</th><th>Allocated by</th></tr>\n\
         {rows}</table>\n"
    )
}

fn pool_table(chart: &Chart<'_>) -> String {
    let pools = chart.job.trace.private_pools();
    if pools.is_empty() {
        return String::new();
    }
    let rows = pools.iter().map(|pool| row(PRIVATE, &[&size(pool.bytes), &pool_name(pool)]));
    format!("<h2>Private pools</h2>\n<table>\n{}</table>\n", String::from_iter(rows))
}
