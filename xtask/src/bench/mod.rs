//! `cargo xtask bench`: the benchmark's JSON as Markdown tables and a chart.

mod chart;
mod results;
mod tables;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;

use self::results::Results;
use crate::workspace;

#[derive(Args)]
pub(crate) struct Options {
    /// What `run bench --json` printed on a GPU.
    json: PathBuf,
    /// Where the chart goes [default: docs/performance.svg].
    #[arg(long)]
    chart: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let results = Results::read(&options.json)
        .with_context(|| format!("cannot use {}", options.json.display()))?;
    let path =
        options.chart.clone().unwrap_or_else(|| workspace::root().join("docs/performance.svg"));
    match chart::draw(&results) {
        Some(svg) => {
            fs::write(&path, svg).with_context(|| format!("cannot write {}", path.display()))?;
            eprintln!("wrote {}", path.display());
        }
        None => eprintln!("no chart: the run has none of the cases that it shows"),
    }
    print!("{}", tables::markdown(&results));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const RUN: &str = r#"a line of the log
{"case":"alloc_drop/1KiB","subject":"arena","value":25.0,"unit":"ns","machine":"A <b> & | c"}
{"case":"alloc_drop/1KiB","subject":"driver","value":1250.4,"unit":"ns"}

{"case":"threads/8","subject":"arena","value":250e6,"unit":"pairs/s"}
{"case":"target/x: y","subject":"ferrule","value":50.016,"unit":"×","goal":"at least 10×","verdict":"met"}
"#;

    fn parse(text: &str) -> Result<Results> {
        Results::parse(text.as_bytes())
    }

    #[test]
    fn tables_have_a_row_for_each_case_and_a_column_for_each_subject() {
        let text = tables::markdown(&parse(RUN).unwrap());
        for row in [
            "| Case | Unit | arena | driver |",
            "| alloc\\_drop/1KiB | ns | 25.0 | 1,250 |",
            "| threads/8 | M pairs/s | 250 |  |",
            "| x: y | 50.02× | at least 10× | met |",
            "A \\<b\\> \\& \\| c",
        ] {
            assert!(text.contains(row), "{row} is not in:\n{text}");
        }
    }

    #[test]
    fn each_kind_of_case_goes_to_its_own_table() {
        for (case, subject, unit, title) in [
            ("replay_at_150%/phases", "arena", "ns", "Allocation"),
            ("handles/1MiB", "budget", "ns", "Through a handle to the arena"),
            ("smallest_cap/phases", "arena", "%", "Footprint, as a share of the live peak"),
            ("busy_peak_reserved/bert_workers", "arena", "%", "With busy streams"),
            ("graph_step/1000", "ferrule", "ns", "Launches, graphs and other calls"),
            ("link/up", "driver", "GB/s", "Transfers"),
            ("wake_file/32MiB", "ferrule", "GB/s", "Loading"),
            ("wake_kept/8GiB", "ferrule", "GB/s", "Sleep and wake"),
        ] {
            let row =
                serde_json::json!({ "case": case, "subject": subject, "value": 1, "unit": unit });
            let text = tables::markdown(&parse(&row.to_string()).unwrap());
            assert!(text.contains(&format!("## {title}\n\n| Case | Unit | {subject} |")), "{text}");
        }
    }

    #[test]
    fn bars_are_in_proportion_and_text_is_escaped() {
        let svg = chart::draw(&parse(RUN).unwrap()).unwrap();
        for part in [r#"width="200.0""#, r#"width="4.0""#, "A &lt;b&gt; &amp; | c"] {
            assert!(svg.contains(part), "{part} is not in:\n{svg}");
        }
    }

    #[test]
    fn a_run_reads_the_same_however_it_was_saved() {
        let marked = format!("\u{feff}{}", RUN.split_once('\n').unwrap().1);
        let utf16: Vec<_> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let clean = tables::markdown(&parse(RUN).unwrap());
        for saved in
            [marked.into(), utf16, RUN.replace('\n', "\r\n").into(), RUN.replace('\n', "\r").into()]
        {
            assert_eq!(tables::markdown(&Results::parse(&saved).unwrap()), clean);
        }
    }

    #[test]
    fn what_cannot_be_published_is_refused() {
        for (text, reason) in [
            (RUN.replace(r#""unit":"pairs/s""#, r#""unit":"pairs/s","driver":"sim""#), "simulator"),
            (RUN.replace("1250.4", r#""fast""#), "line 3"),
            (RUN.replace("threads/8", "alloc_drop/1KiB"), "twice"),
            (RUN[..60].to_owned(), "line 2"),
            (String::new(), "no results"),
        ] {
            let error = format!("{:#}", parse(&text).err().unwrap());
            assert!(error.contains(reason), "{error}");
        }
    }
}
