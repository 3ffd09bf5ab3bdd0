//! The headline cases as an SVG of bar charts, each on a linear scale from zero.

use super::results::{Results, Row, figure};

/// Each case that is drawn, and its title.
const PANELS: [(&str, &str); 8] = [
    ("peak_reserved/bert_workers", "Peak reserved over live, BERT workers (lower is better)"),
    ("replay_warm/bert_workers", "One step of eight BERT workers' trace (lower is better)"),
    ("pin/4GiB", "Pin 4 GiB of host memory (higher is better)"),
    ("upload/1GiB", "Upload 1 GiB of pageable memory (higher is better)"),
    ("sleep/8GiB", "First sleep of 8 GiB (higher is better)"),
    ("wake/8GiB", "Wake from it (higher is better)"),
    ("alloc_drop/1KiB", "Allocate and free 1 KiB (lower is better)"),
    ("threads/8", "Allocate and free on 8 threads (higher is better)"),
];
const PANEL_WIDTH: usize = 440;
const LABEL_WIDTH: usize = 130;
const BAR_WIDTH: f64 = 200.0;
const LINE: usize = 20;

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn panel(x: usize, y: usize, title: &str, rows: &[&Row]) -> String {
    let longest = rows.iter().map(|row| row.value).fold(f64::MIN_POSITIVE, f64::max);
    let mut svg = format!("<text x=\"{x}\" y=\"{y}\" font-weight=\"bold\">{title}</text>\n");
    for (row, line) in rows.iter().zip(1..) {
        let (left, y, width) =
            (x + LABEL_WIDTH, y + line * LINE, (row.value / longest * BAR_WIDTH).max(1.0));
        let colour = if ["arena", "pool", "ferrule", "ferrule-threads"].contains(&&*row.subject) {
            "#c2410c"
        } else {
            "#94a3b8"
        };
        let (label, amount) =
            (escaped(&row.subject), escaped(&format!("{} {}", figure(row.value), row.unit)));
        svg += &format!("<text x=\"{}\" y=\"{y}\" text-anchor=\"end\">{label}</text>", left - 8);
        svg += &format!(
            "<rect x=\"{left}\" y=\"{}\" width=\"{width:.1}\" height=\"14\" fill=\"{colour}\"/>",
            y - 11
        );
        svg += &format!("<text x=\"{:.0}\" y=\"{y}\">{amount}</text>\n", left as f64 + width + 6.0);
    }
    svg
}

pub(super) fn draw(results: &Results) -> Option<String> {
    let rows_of = |case| results.rows.iter().filter(|row| row.case == case).collect::<Vec<_>>();
    let panels = PANELS.iter().map(|&(case, title)| (title, rows_of(case)));
    let panels: Vec<_> = panels.filter(|(_, rows)| !rows.is_empty()).collect();
    panels.first()?;
    let (mut body, mut y) = (String::new(), 30);
    for pair in panels.chunks(2) {
        for (column, (title, rows)) in pair.iter().enumerate() {
            body += &panel(16 + column * PANEL_WIDTH, y, title, rows);
        }
        y += (pair.iter().map(|(_, rows)| rows.len()).max()? + 2) * LINE;
    }
    let (width, height, machine) = (2 * PANEL_WIDTH + 24, y + 14, escaped(&results.machine));
    Some(format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {height}\" role=\"img\" \
         font-family=\"sans-serif\" font-size=\"13\" fill=\"#1e293b\">\n\
         <title>Ferrule beside its peers</title>\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}\
         <text x=\"16\" y=\"{y}\" fill=\"#64748b\">Ferrule is orange. Medians of one run on {machine}.</text>\n\
         </svg>\n"
    ))
}
