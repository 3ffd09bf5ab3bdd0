//! The one table reader: finds the header and the delimiter, and hands out rows by column.

use std::io::Read;

use csv::StringRecord;

use super::error::excerpt;
use super::{ReadError, ReadErrorKind, number};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// How far down the header may be, under titles and comments.
const HEADER_SEARCH_LINES: usize = 32;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// Appended to the input. The csv crate lets an open quote run to the end without complaint, and
/// then this row never arrives.
const LAST_ROW: &str = "\n\u{4}";

/// The columns that one format needs.
pub(super) type Layout<const N: usize> = [&'static str; N];

/// What to do with a last row that stops part way, as a killed job leaves it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CutRow {
    Refuse,
    Skip,
}

pub(super) struct Table<'a, const N: usize> {
    text: &'a str,
    /// Where the rows under the header start.
    body: usize,
    delimiter: u8,
    names: StringRecord,
    layout: Layout<N>,
    columns: [usize; N],
}

impl<'a, const N: usize> Table<'a, N> {
    /// Finds the first line that names all the columns of one of `layouts`. Failing that, the error
    /// lists `formats`.
    pub(super) fn find(
        text: &'a str,
        layouts: &[Layout<N>],
        formats: &str,
    ) -> Result<Self, ReadError> {
        let mut end = 0;
        let lines = text.split_inclusive(['\r', '\n']).map(|line| {
            end += line.len();
            (line, end)
        });
        let mut first = None;
        let filled = lines.filter(|(line, _)| line.contains(char::is_alphanumeric));
        for (line, body) in filled.take(HEADER_SEARCH_LINES) {
            first.get_or_insert(line);
            // Names are compared by their letters, so a header in UTF-32 would pass.
            if line.len() > MAX_HEADER_BYTES || line.matches('\0').count() > line.len() / 3 {
                continue;
            }
            for delimiter in DELIMITERS {
                let names = column_names(line, delimiter);
                for &layout in layouts {
                    let found = locate(&names, layout)
                        .map_err(|error| error.at_line(line_at(text, body - line.len())))?;
                    if let Some(columns) = found {
                        return Ok(Self { text, body, delimiter, names, layout, columns });
                    }
                }
            }
        }
        let is_binary = |c: char| c.is_control() && !c.is_whitespace();
        let found = match first {
            _ if text.chars().take(MAX_HEADER_BYTES).any(is_binary) => {
                "is not text in UTF-8, or in UTF-16 with a byte-order mark".to_owned()
            }
            Some(line) => format!("starts with {}", excerpt(line.trim())),
            None => "is empty".to_owned(),
        };
        let cause = format!("the input {found}; expected {formats}, plain or gzipped");
        Err(ReadError::new(ReadErrorKind::Header, cause))
    }

    pub(super) fn layout(&self) -> Layout<N> {
        self.layout
    }

    /// Where a column is that the layout does not need.
    pub(super) fn column(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|found| same_name(found, name))
    }

    /// Calls `visit` with the needed cells of each data row, and adds the line to its error.
    /// Returns the line of a row that was skipped as cut.
    pub(super) fn for_each_row(
        &self,
        cut_row: CutRow,
        mut visit: impl FnMut([Cell<'_>; N]) -> Result<(), ReadError>,
    ) -> Result<Option<usize>, ReadError> {
        let body = &self.text.as_bytes()[self.body..];
        let mut reader = csv_reader(body.chain(LAST_ROW.as_bytes()), self.delimiter);
        let mut record = StringRecord::new();
        loop {
            let start = self.body + reader.position().byte() as usize;
            let outcome = match reader.read_record(&mut record) {
                Err(error) => Err(bad_row(error)),
                Ok(_) if reader.position().byte() as usize == body.len() + LAST_ROW.len() => {
                    if record.as_slice() == &LAST_ROW[1..] {
                        return Ok(None);
                    }
                    Err(bad_row("a quote is opened and never closed"))
                }
                Ok(false) => return Ok(None),
                Ok(true) => self.visit_row(&record, start, &mut visit),
            };
            if let Err(error) = outcome {
                let line = line_at(self.text, start);
                let is_skipped = cut_row == CutRow::Skip && self.is_cut(&record, start);
                return if is_skipped { Ok(Some(line)) } else { Err(error.at_line(line)) };
            }
        }
    }

    /// Whether a bad row has no line ending, and stops before its last cell is whole.
    fn is_cut(&self, record: &StringRecord, start: usize) -> bool {
        let rest = self.text.get(start..).unwrap_or_default().trim_start_matches(['\r', '\n']);
        let last = record.iter().next_back().unwrap_or_default();
        let has_partial_cell = ["0x", "(nil"].iter().any(|whole| whole.starts_with(clean(last)));
        let stops_early = record.len() < self.names.len()
            || (record.len() == self.names.len() && has_partial_cell)
            || last.ends_with(LAST_ROW);
        stops_early && !rest.contains(['\r', '\n']) && !is_summary(record)
    }

    fn visit_row(
        &self,
        record: &StringRecord,
        row_offset: usize,
        visit: &mut impl FnMut([Cell<'_>; N]) -> Result<(), ReadError>,
    ) -> Result<(), ReadError> {
        let cells: [Cell<'_>; N] = std::array::from_fn(|index| Cell {
            text: clean(record.get(self.columns[index]).unwrap_or_default()),
            column: self.layout[index],
            delimiter: self.delimiter,
            row: record,
            row_offset,
        });
        let filled = record.iter().filter(|cell| !clean(cell).is_empty()).count();
        // A full row may start with `#` too, when its first column is free text.
        let is_comment = filled < N && record.as_slice().trim_start().starts_with('#');
        let repeats_header = cells.iter().all(|cell| same_name(cell.text, cell.column));
        if filled == 0 || is_comment || repeats_header {
            return Ok(());
        }
        if record.iter().skip(self.names.len()).any(|cell| !clean(cell).is_empty()) {
            let (found, width) = (record.len(), self.names.len());
            return Err(bad_row(format_args!("{found} cells, but the header has {width}")));
        }
        visit(cells)
    }
}

/// One needed cell of a row, trimmed. It is empty if the row ends before it.
#[derive(Clone, Copy)]
pub(super) struct Cell<'a> {
    pub(super) text: &'a str,
    column: &'static str,
    delimiter: u8,
    row: &'a StringRecord,
    /// For [`line_at`].
    pub(super) row_offset: usize,
}

impl Cell<'_> {
    pub(super) fn is_in_summary_row(&self) -> bool {
        is_summary(self.row)
    }

    /// The row's text in a column from [`Table::column`].
    pub(super) fn beside(&self, column: Option<usize>) -> &str {
        column.and_then(|column| self.row.get(column)).unwrap_or_default().trim()
    }

    pub(super) fn is(&self, word: &str) -> bool {
        same_name(self.text, word)
    }

    pub(super) fn whole<T: TryFrom<u64>>(&self) -> Result<T, ReadError> {
        let value = number::whole(self.text, self.delimiter);
        value.and_then(|value| T::try_from(value).ok()).ok_or_else(|| {
            self.expected(&format!("a whole number in plain digits below 2^{}", 8 * size_of::<T>()))
        })
    }

    pub(super) fn pointer(&self) -> Result<u64, ReadError> {
        number::pointer(self.text).ok_or_else(|| self.expected("a hexadecimal number or (nil)"))
    }

    pub(super) fn expected(&self, what: &str) -> ReadError {
        let found = if self.text.is_empty() { "empty".to_owned() } else { excerpt(self.text) };
        bad_row(format_args!("`{}` is {found}; expected {what}", self.column))
    }
}

/// Whether the row starts as a spreadsheet's summary does.
fn is_summary(row: &StringRecord) -> bool {
    let labels = ["total", "totals", "grand total", "subtotal", "sum", "average", "mean"];
    labels.iter().any(|label| same_name(row.get(0).unwrap_or_default(), label))
}

pub(super) fn bad_row(cause: impl std::fmt::Display) -> ReadError {
    ReadError::new(ReadErrorKind::Row, cause)
}

fn csv_reader<R: Read>(input: R, delimiter: u8) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(input)
}

fn column_names(line: &str, delimiter: u8) -> StringRecord {
    let first = csv_reader(line.as_bytes(), delimiter).into_records().next();
    first.and_then(Result::ok).unwrap_or_default()
}

fn locate<const N: usize>(
    names: &StringRecord,
    layout: Layout<N>,
) -> Result<Option<[usize; N]>, ReadError> {
    let places = layout.map(|wanted| {
        (0..names.len()).filter(|&index| same_name(&names[index], wanted)).collect::<Vec<_>>()
    });
    if places.iter().any(Vec::is_empty) {
        return Ok(None);
    }
    if let Some(twice) = places.iter().position(|found| found.len() > 1) {
        let cause = format!("more than one column is named `{}`", layout[twice]);
        return Err(ReadError::new(ReadErrorKind::Header, cause));
    }
    Ok(Some(places.map(|found| found[0])))
}

/// `Context Tokens`, `context_tokens` and `ContextTokens` are one name.
fn same_name(left: &str, right: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|c| c.is_alphanumeric()).map(|c| c.to_ascii_lowercase())
    }
    left == right || letters(left).eq(letters(right))
}

/// Drops padding, stray byte-order marks, DOS's end-of-file mark, and quotes that follow a space.
fn clean(cell: &str) -> &str {
    cell.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\u{feff}' | '\u{1a}'))
}

/// The line of the first character at or after `offset` that is not a line ending.
pub(super) fn line_at(text: &str, offset: usize) -> usize {
    let rest = text.get(offset..).unwrap_or_default().trim_start_matches(['\r', '\n']);
    let before = &text[..text.len() - rest.len()];
    1 + before.matches(['\r', '\n']).count() - before.matches("\r\n").count()
}
