//! The trace format.

use std::io::{self, Write};

use super::history::StreamNumbers;
use super::{Action, Entry, History, Record};

pub(super) fn write(history: &History, output: &mut impl Write) -> io::Result<()> {
    let mut streams = StreamNumbers::default();
    writeln!(output, "action,id,bytes,stream,time_us,address,location,tag")?;
    for Entry { action, time, record } in history.device_entries() {
        let action = match action {
            Action::Alloc => "alloc",
            Action::Free => "free",
            Action::OutOfMemory { .. } => continue,
        };
        let Record { id, bytes, address, site, .. } = record;
        let stream = streams.of(record);
        let time = time.as_micros();
        let address = address.as_raw();
        let location = text_cell(&site.location.to_string());
        let tag = site.tag.as_deref().map(text_cell).unwrap_or_default();
        writeln!(output, "{action},{id},{bytes},{stream},{time},{address:#x},{location},{tag}")?;
    }
    Ok(())
}

fn text_cell(text: &str) -> String {
    let may_be_formula =
        text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    format!("\"{}{}\"", if may_be_formula { "'" } else { "" }, text.replace('"', "\"\""))
}
