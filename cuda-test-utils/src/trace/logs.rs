//! Allocation traces that are tables: ours, and RMM's log.

use super::builder::{Allocation, Builder};
use super::table::{Cell, CutRow, Layout, Table, line_at};
use super::{ReadError, ReadErrorKind, RequestTrace, Trace, usage};

const OURS: Layout<4> = ["action", "id", "bytes", "stream"];
const RMM: Layout<4> = ["Action", "Pointer", "Size", "Stream"];
const FORMATS: &str = "a PyTorch memory snapshot (a pickle), a table with the columns \
    `action,id,bytes,stream`, or RMM's log with `Action,Pointer,Size,Stream`";

pub(super) fn find_table(text: &str) -> Result<Table<'_, 4>, ReadError> {
    Table::find(text, &[OURS, RMM], FORMATS).map_err(|error| {
        if RequestTrace::parse(text).is_err() {
            return error;
        }
        let found = "a request trace, which has tokens and no allocations";
        let cause = format!("the input is {found}; expected {FORMATS}");
        ReadError::new(ReadErrorKind::Header, cause)
    })
}

pub(super) fn parse(text: &str) -> Result<Trace, ReadError> {
    let table = find_table(text)?;
    let (mut builder, mut last_failure) = (Builder::default(), None);
    let cut_line = if table.layout() == OURS {
        let site = ["tag", "location"].map(|name| table.column(name));
        table.for_each_row(CutRow::Skip, |row| our_row(&mut builder, row, site))?
    } else {
        table.for_each_row(CutRow::Skip, |row| rmm_row(&mut builder, row, &mut last_failure))?
    };
    let mut trace = builder.finish();
    trace.cut_line = cut_line;
    if let Some(failure) = &mut trace.failure {
        failure.line = last_failure.map(|offset| line_at(text, offset));
    }
    Ok(trace)
}

fn our_row(
    builder: &mut Builder,
    [action, id, bytes, stream]: [Cell<'_>; 4],
    site: [Option<usize>; 2],
) -> Result<(), ReadError> {
    if action.is("alloc") {
        let [tag, location] = site.map(|column| without_formula_guard(action.beside(column)));
        let (site, key) = (usage::label(tag, location), id.whole()?);
        let (bytes, stream) = (bytes.whole()?, stream.whole()?);
        builder.alloc(key, id.text, Allocation { bytes, stream, site: site.as_deref() }, false)
    } else if action.is("free") {
        let bytes = if bytes.text.is_empty() { None } else { Some(bytes.whole()?) };
        builder.free(id.whole()?, bytes, stream.whole()?)
    } else {
        Err(action.expected("`alloc` or `free`"))
    }
}

/// Undoes the `'` that the recorder puts before what a spreadsheet would run.
fn without_formula_guard(text: &str) -> &str {
    let is_formula = |rest: &&str| rest.trim_start().starts_with(['=', '+', '-', '@']);
    text.strip_prefix('\'').filter(is_formula).unwrap_or(text)
}

/// Leaves the offset of a failure's row in `last_failure`.
fn rmm_row(
    builder: &mut Builder,
    [action, pointer, size, stream]: [Cell<'_>; 4],
    last_failure: &mut Option<usize>,
) -> Result<(), ReadError> {
    if action.is("allocate failure") {
        let request = Allocation { bytes: size.whole()?, stream: stream.pointer()?, site: None };
        builder.fail(request, None)?;
        *last_failure = Some(action.row_offset);
        return Ok(());
    }
    let is_alloc = action.is("allocate");
    // RMM's code writes `free`, and its guide `deallocate`.
    if !is_alloc && !action.is("free") && !action.is("deallocate") {
        return Err(action.expected("`allocate`, `free`, `deallocate` or `allocate failure`"));
    }
    match (pointer.pointer()?, size.whole()?, stream.pointer()?) {
        // Every empty allocation is null, so these cannot be paired, and they hold nothing.
        (0, 0, _) => Ok(()),
        (0, ..) if is_alloc => Err(pointer.expected("an address")),
        (address, bytes, stream) if is_alloc => {
            builder.alloc(address, pointer.text, Allocation { bytes, stream, site: None }, false)
        }
        // Callers of RMM do not all repeat the size faithfully.
        (address, _, stream) => builder.free(address, None, stream),
    }
}
