//! The results as Markdown.

use std::collections::{HashMap, HashSet};

use super::results::{Results, Row, figure};

const SPEED: &str = "Allocation";
const HANDLES: &str = "Through a handle to the arena";
const FOOTPRINT: &str = "Footprint, as a share of the live peak";
const BUSY: &str = "With busy streams";
const LOADING: &str = "Loading";
const SLEEP: &str = "Sleep and wake";
const TRANSFERS: &str = "Transfers";
const CALLS: &str = "Launches, graphs and other calls";

fn escaped(text: &str) -> String {
    let escape = |c: char| "\\`*_[]<>&|~#".contains(c).then_some('\\').into_iter().chain([c]);
    text.chars().flat_map(escape).collect()
}

fn line<'a>(cells: impl IntoIterator<Item = &'a str>) -> String {
    format!("| {} |\n", cells.into_iter().map(escaped).collect::<Vec<_>>().join(" | "))
}

fn distinct<'a, T: Copy + Eq + std::hash::Hash>(
    rows: &[&'a Row],
    key: impl Fn(&'a Row) -> T,
) -> Vec<T> {
    let mut seen = HashSet::new();
    rows.iter().map(|row| key(row)).filter(|key| seen.insert(*key)).collect()
}

fn table(title: &str, rows: &[&Row]) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let subjects = distinct(rows, |row| row.subject.as_str());
    let values: HashMap<_, _> =
        rows.iter().map(|row| ((&*row.case, &*row.subject), row.value)).collect();
    let mut text = format!("\n## {title}\n\n")
        + &line(["Case", "Unit"].into_iter().chain(subjects.iter().copied()));
    text += &format!("|---|---|{}\n", "--:|".repeat(subjects.len()));
    for (case, unit) in distinct(rows, |row| (row.case.as_str(), row.unit.as_str())) {
        let show = |value: &f64| if unit == "%" { format!("{value:.1}") } else { figure(*value) };
        let cells: Vec<_> =
            subjects.iter().map(|&subject| values.get(&(case, subject)).map(show)).collect();
        text += &line(
            [case, unit].into_iter().chain(cells.iter().map(|cell| cell.as_deref().unwrap_or(""))),
        );
    }
    text
}

pub(super) fn markdown(results: &Results) -> String {
    let mut text = format!("Medians of one run on {}.\n", escaped(&results.machine));
    if !results.targets.is_empty() {
        text += "\n## Targets\n\n| Target | Measured | Goal | Result |\n|---|--:|---|---|\n";
    }
    for target in &results.targets {
        let measured = format!("{:.2}{}", target.row.value, target.row.unit);
        text += &line([&*target.row.case, &measured, &target.goal, &target.verdict]);
    }
    let ours = results.rows.iter().filter(|row| row.subject == "ferrule");
    let no_allocator: HashSet<_> = ours.map(|row| &row.case).collect();
    let title_of = |row: &Row| match row {
        _ if ["load", "wake_file/", "attach/"].iter().any(|it| row.case.starts_with(it)) => LOADING,
        _ if row.case.starts_with("sleep") || row.case.starts_with("wake") => SLEEP,
        _ if row.unit == "GB/s"
            || ["upload", "download", "join/"].iter().any(|it| row.case.starts_with(it)) =>
        {
            TRANSFERS
        }
        _ if no_allocator.contains(&row.case) => CALLS,
        _ if row.case.starts_with("handles/") => HANDLES,
        _ if row.case.starts_with("busy_") => BUSY,
        _ if row.unit == "%" => FOOTPRINT,
        _ => SPEED,
    };
    for title in [SPEED, HANDLES, FOOTPRINT, BUSY, LOADING, SLEEP, TRANSFERS, CALLS] {
        let rows: Vec<_> = results.rows.iter().filter(|row| title_of(row) == title).collect();
        text += &table(title, &rows);
    }
    text
}
