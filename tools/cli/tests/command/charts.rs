use roxmltree::{Document, ParsingOptions};
use rstest::rstest;

use crate::jobs::{dead_job, graph_job};
use crate::{Folder, TRACE, folder};

fn parse(text: &str) -> Document<'_> {
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    Document::parse_with_options(text, options).unwrap()
}

fn has_text(document: &Document<'_>, text: &str) -> bool {
    document.descendants().any(|node| node.text() == Some(text))
}

/// How far each stair of an area is above the axis.
fn heights(document: &Document<'_>, id: &str) -> Vec<f64> {
    let area = document.descendants().find(|node| node.attribute("id") == Some(id)).unwrap();
    let (origin, stairs) = area.attribute("d").unwrap().split_once('V').unwrap();
    let axis: f64 = origin.split_once(' ').unwrap().1.parse().unwrap();
    let stairs = stairs.split('V').filter_map(|stair| stair.split_once('H'));
    let levels = Vec::from_iter(stairs.map(|(level, _)| level.parse::<f64>().unwrap()));
    levels.iter().map(|level| axis - level).collect()
}

#[rstest]
fn the_areas_are_to_scale(folder: Folder, #[values("out.svg", "out.html")] name: &str) {
    folder.json(&format!("replay job.csv --json --chart {name}"));
    let text = folder.read(name);
    let chart = parse(&text);
    let (live, reserved) = (heights(&chart, "live"), heights(&chart, "reserved"));
    let mebibytes = Vec::from_iter(live.iter().map(|height| (height / live[0] * 40.0).round()));
    assert_eq!(mebibytes, [40.0, 70.0, 40.0, 50.0]);
    assert!(
        reserved.iter().zip(&live).all(|(above, below)| above >= below) && reserved[2] > live[2]
    );
    assert!(has_text(&chart, "live: peak 70.0 MiB"), "{text}");
}

#[rstest]
fn the_holders_are_stacked_in_order_of_first_use(folder: Folder) {
    folder.json("replay job.csv --json --chart out.svg");
    let text = folder.read("out.svg");
    let chart = parse(&text);
    let tops = ["holder-0", "holder-1", "holder-2"].map(|id| heights(&chart, id));
    let in_mib = |height: &f64| (height / tops[0][0] * 40.0).round() as u64;
    let stacks = tops.each_ref().map(|top| Vec::from_iter(top.iter().map(in_mib)));
    assert_eq!(stacks, [[40; 4], [40, 70, 40, 40], [40, 70, 40, 50]]);
    assert!(has_text(&chart, "scratch: up to 30.0 MiB"), "{text}");
}

#[rstest]
fn holders_past_the_tenth_are_drawn_together(folder: Folder) {
    let rows = String::from_iter((1..=13).map(|n| format!("alloc,{n},{},0,tag {n}\n", n << 20)));
    folder.write("many.csv", format!("action,id,bytes,stream,tag\n{rows}"));
    folder.json("replay many.csv --json --chart out.html");
    let text = folder.read("out.html");
    let page = parse(&text);
    assert!(has_text(&page, "other holders: up to 6.0 MiB") && has_text(&page, "3 more"), "{text}");
}

/// The size in the row of a table that starts to say `meaning`.
fn size_beside<'a>(page: &'a Document<'_>, meaning: &str) -> Option<&'a str> {
    let mut cells = page.descendants().filter(|node| node.has_tag_name("td"));
    let cell = cells.find(|cell| cell.text().is_some_and(|text| text.starts_with(meaning)))?;
    cell.prev_sibling()?.text()
}

#[rstest]
fn the_page_has_the_live_cached_and_private_bytes(folder: Folder) {
    folder.write("graph.pickle", graph_job());
    folder.json("replay graph.pickle --json --chart out.html");
    let text = folder.read("out.html");
    let page = parse(&text);
    let sizes =
        ["live", "idle in private", "cached", "pool (1, 0)"].map(|it| size_beside(&page, it));
    assert_eq!(sizes, ["1.0 GiB", "1.0 GiB", "20.0 MiB", "1.0 GiB"].map(Some));
    let (live, private) = (heights(&page, "live"), heights(&page, "private"));
    assert!((private[2] / live[2] - 2.0).abs() < 0.01 && private[0] == live[0], "{text}");
}

#[rstest]
fn the_page_marks_the_jobs_failure(folder: Folder) {
    folder.write("dead.pickle", dead_job());
    folder.json("replay dead.pickle --json --chart out.html");
    let text = folder.read("out.html");
    let page = parse(&text);
    for part in ["the job ran out of memory, asking for 3.0 GiB", "Largest holders at the failure"]
    {
        assert!(has_text(&page, part), "{text}");
    }
    assert_eq!(size_beside(&page, "asked for"), Some("3.0 GiB"));
}

#[rstest]
fn the_axis_is_not_rounded(folder: Folder) {
    folder.write("large.csv", "action,id,bytes,stream\nalloc,0,1500000000,0\n");
    for _ in 0..2 {
        folder.json("replay large.csv --json --chart out.svg");
    }
    let text = folder.read("out.svg");
    let chart = parse(&text);
    for tick in ["0 B", "768 MiB", "1 GiB", "1.25 GiB"] {
        assert!(has_text(&chart, tick), "{text}");
    }
}

#[rstest]
fn a_long_trace_keeps_its_peak_in_few_points(folder: Folder) {
    let size = |n| if n == 1234 { 64 << 20 } else { 1024 };
    let rows = String::from_iter((0..3000).map(|n| format!("alloc,0,{},0\nfree,0,,0\n", size(n))));
    folder.write("long.csv", format!("action,id,bytes,stream\n{rows}"));
    folder.json("replay long.csv --json --passes 1 --chart out.svg");
    let text = folder.read("out.svg");
    let live = heights(&parse(&text), "live");
    assert_eq!((live.len(), live.iter().filter(|&&height| height > 100.0).count()), (750, 1));
}

#[rstest]
fn a_trace_that_does_not_fit_is_drawn_as_far_as_it_got(folder: Folder) {
    assert_eq!(folder.run("replay job.csv --cap 64MiB --chart out.svg").code, 1);
    let text = folder.read("out.svg");
    let chart = parse(&text);
    assert!(has_text(&chart, "out of memory at step 2") && has_text(&chart, "cap: 64.0 MiB"));
}

#[rstest]
fn names_from_the_file_stay_text(folder: Folder) {
    let name = "<b>&'größe\u{1b}[31m\u{ffff}";
    let shown = r"<b>&'größe\u{1b}[31m\u{ffff}";
    folder.write(&format!("{name}.csv"), TRACE.replace("weights", &format!("</td>{name}")));
    let ran = folder.run(&format!("replay {name}.csv --chart out.html"));
    assert!(ran.out.contains(&format!("</td>{shown}")) && !ran.out.contains('\u{1b}'), "{ran:?}");

    let text = folder.read("out.html");
    let page = parse(&text);
    assert!(has_text(&page, &format!("{shown} through the arena")), "{text}");
    assert!(has_text(&page, &format!("</td>{shown}")), "{text}");
    let is_active = |node: roxmltree::Node<'_, '_>| {
        ["b", "script"].contains(&node.tag_name().name())
            || ["src", "href"].iter().any(|name| node.has_attribute(*name))
    };
    assert!(!page.descendants().any(is_active));
}
