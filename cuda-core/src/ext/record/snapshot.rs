//! PyTorch's memory snapshot.

use std::io::{self, Write};
use std::ops::Range;
use std::time::UNIX_EPOCH;

use super::history::StreamNumbers;
use super::pickle::Value::{self, Dict, Number, Text};
use super::{Action, Entry, History, Record, Site, pickle};

/// The driver's granularity, to which segments are rounded.
const PAGE: u64 = 2 << 20;

pub(super) fn write(history: &History, output: &mut impl Write) -> io::Result<()> {
    let device = history.device.ordinal();
    let mut streams = StreamNumbers::default();
    let mut live = history.device_live().peekable();
    let segments: Vec<_> = (touched_ranges(history).into_iter())
        .map(|(range, first)| {
            let inside = std::iter::from_fn(|| live.next_if(|record| record.end() <= range.end));
            segment(device, streams.of(first), range.clone(), inside)
        })
        .collect();

    let start = history.started_at.duration_since(UNIX_EPOCH).unwrap_or_default();
    let steps = history.device_entries().flat_map(move |entry| {
        let stream = streams.of(&entry.record);
        let time_us = (start + entry.time).as_micros() as u64;
        action_names(entry.action).iter().map(move |name| step(name, entry, stream, time_us))
    });
    let traces = (0..device).map(|_| Value::list([])).chain([Value::list(steps)]);
    let fields = vec![("segments", Value::list(segments)), ("device_traces", Value::list(traces))];
    pickle::write(Dict(fields), output)
}

/// The runs of pages that any buffer touched, in order, each with its lowest buffer.
fn touched_ranges(history: &History) -> Vec<(Range<u64>, &Record)> {
    let past = history.device_entries().filter(|entry| entry.action == Action::Free);
    let mut records = Vec::from_iter(past.map(|entry| &entry.record).chain(history.device_live()));
    records.sort_by_key(|record| record.address);
    let mut ranges: Vec<(Range<u64>, &Record)> = Vec::new();
    for record in records {
        let start = record.address.as_raw() / PAGE * PAGE;
        let end = record.end().checked_next_multiple_of(PAGE).unwrap_or(u64::MAX);
        match ranges.last_mut() {
            Some((last, _)) if start < last.end => last.end = last.end.max(end),
            _ => ranges.push((start..end, record)),
        }
    }
    ranges
}

fn segment<'a>(
    device: usize,
    stream: u64,
    range: Range<u64>,
    live: impl Iterator<Item = &'a Record>,
) -> Value<'a> {
    let gap = |range: Range<u64>| (!range.is_empty()).then(|| block(range, None));
    let mut blocks = Vec::new();
    let mut tiled_to = range.start;
    let mut allocated = 0;
    for record in live {
        let start = record.address.as_raw();
        blocks.extend(gap(tiled_to..start));
        blocks.push(block(start..record.end(), Some(&record.site)));
        tiled_to = record.end();
        allocated += record.bytes as u64;
    }
    blocks.extend(gap(tiled_to..range.end));
    let size = range.end - range.start;
    Dict(vec![
        ("device", Number(device as u64)),
        ("address", Number(range.start)),
        ("total_size", Number(size)),
        ("allocated_size", Number(allocated)),
        ("active_size", Number(allocated)),
        ("requested_size", Number(allocated)),
        ("stream", Number(stream)),
        ("segment_type", Text(if size > PAGE { "large" } else { "small" })),
        ("segment_pool_id", Value::Pair(0, 0)),
        ("is_expandable", Value::False),
        ("frames", frames(None)),
        ("blocks", Value::list(blocks)),
    ])
}

fn block(range: Range<u64>, holder: Option<&Site>) -> Value<'_> {
    let size = range.end - range.start;
    Dict(vec![
        ("address", Number(range.start)),
        ("size", Number(size)),
        ("requested_size", Number(holder.map_or(0, |_| size))),
        ("state", Text(holder.map_or("inactive", |_| "active_allocated"))),
        ("frames", frames(holder)),
    ])
}

fn action_names(action: Action) -> &'static [&'static str] {
    match action {
        Action::Alloc => &["alloc"],
        Action::Free => &["free_requested", "free_completed"],
        Action::OutOfMemory { .. } => &["oom"],
    }
}

fn step<'a>(action: &'static str, entry: &'a Entry, stream: u64, time_us: u64) -> Value<'a> {
    let Record { address, bytes, site, .. } = &entry.record;
    let subject = match entry.action {
        Action::OutOfMemory { device_free } => {
            ("device_free", Number(device_free.unwrap_or(0) as u64))
        }
        _ => ("addr", Number(address.as_raw())),
    };
    Dict(vec![
        ("action", Text(action)),
        subject,
        ("size", Number(*bytes as u64)),
        ("stream", Number(stream)),
        ("time_us", Number(time_us)),
        // The viewer hides frames with some names, so the tag goes here as well.
        ("user_metadata", Text(site.tag.as_deref().unwrap_or_default())),
        ("frames", frames(Some(site))),
    ])
}

fn frames(site: Option<&Site>) -> Value<'_> {
    Value::list(site.map(|Site { location, tag }| {
        Dict(vec![
            ("filename", Text(location.file())),
            ("line", Number(location.line().into())),
            ("name", Text(tag.as_deref().unwrap_or("alloc"))),
        ])
    }))
}
