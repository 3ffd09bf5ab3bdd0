//! Request traces of an inference server.

use std::io::Read;
use std::path::Path;

use serde_json::Value;

use super::error::excerpt;
use super::table::{CutRow, Table, bad_row, line_at};
use super::{ReadError, ReadErrorKind, Reader, number};

const FORMATS: &str = "a table with the columns `ContextTokens,GeneratedTokens`, or Mooncake's JSON \
    Lines with `input_length` and `output_length`";
const AN_ARRAY: &str =
    "the input is one JSON array; expected an object on each line, as `jq -c '.[]'` writes";

/// One request to an inference server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Request {
    /// Tokens in the prompt.
    pub context_tokens: u32,
    /// Tokens in the answer.
    pub generated_tokens: u32,
}

/// The rows of a table with the columns `ContextTokens` and `GeneratedTokens`, or the lines of
/// Mooncake's JSON Lines.
///
/// ```
/// use cuda_test_utils::trace::RequestTrace;
///
/// let trace = RequestTrace::from_reader("ContextTokens,GeneratedTokens\n512,20\n".as_bytes())?;
/// assert_eq!(trace.requests()[0].context_tokens, 512);
/// # Ok::<(), cuda_test_utils::trace::ReadError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestTrace {
    requests: Vec<Request>,
}

impl RequestTrace {
    /// Reads a file, plain or gzipped.
    ///
    /// # Errors
    /// See [`ReadErrorKind`].
    pub fn from_path(path: impl AsRef<Path>) -> Result<Self, ReadError> {
        Reader::new().requests_file(path)
    }

    /// Reads bytes, plain or gzipped.
    ///
    /// # Errors
    /// See [`ReadErrorKind`].
    pub fn from_reader(input: impl Read) -> Result<Self, ReadError> {
        Reader::new().requests(input)
    }

    /// The requests, in row order.
    pub fn requests(&self) -> &[Request] {
        &self.requests
    }

    pub(super) fn parse(text: &str) -> Result<Self, ReadError> {
        // A table is looked for first, since its title may start with anything.
        let table = match Table::find(text, &[["ContextTokens", "GeneratedTokens"]], FORMATS) {
            Ok(table) => table,
            Err(error) => {
                let mut start = text.chars().filter(|c| !c.is_whitespace());
                return match (start.next(), start.next()) {
                    (Some('{'), _) => Ok(Self { requests: json_lines(text)? }),
                    (Some('['), Some('{')) => Err(ReadError::new(ReadErrorKind::Header, AN_ARRAY)),
                    _ => Err(error),
                };
            }
        };
        let mut requests = Vec::new();
        table.for_each_row(CutRow::Refuse, |[context, generated]| {
            // Nothing else tells it from a very large request.
            if context.is_in_summary_row() {
                return Err(bad_row("this is a summary row, not a request; remove it"));
            }
            let (context_tokens, generated_tokens) = (context.whole()?, generated.whole()?);
            requests.push(Request { context_tokens, generated_tokens });
            Ok(())
        })?;
        Ok(Self { requests })
    }
}

fn json_lines(text: &str) -> Result<Vec<Request>, ReadError> {
    let mut objects = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let mut requests = Vec::new();
    loop {
        let start = objects.byte_offset();
        let Some(object) = objects.next() else { return Ok(requests) };
        let request = object.map_err(|error| bad_row(format_args!("bad JSON: {error}")));
        let request = request.and_then(|object| {
            let context_tokens = count(&object, "input_length")?;
            Ok(Request { context_tokens, generated_tokens: count(&object, "output_length")? })
        });
        let at_start = |error: ReadError| {
            error.at_line(line_at(text, text.len() - text[start..].trim_start().len()))
        };
        requests.push(request.map_err(at_start)?);
    }
}

fn count(object: &Value, key: &str) -> Result<u32, ReadError> {
    let text = match object.get(key) {
        None => return Err(bad_row(format_args!("`{key}` is missing; expected {FORMATS}"))),
        Some(Value::String(text)) => text.trim().to_owned(),
        Some(other) => other.to_string(),
    };
    let count = number::whole(&text, b',').and_then(|count| u32::try_from(count).ok());
    count.ok_or_else(|| {
        bad_row(format_args!("`{key}` is {}; expected a whole number below 2^32", excerpt(&text)))
    })
}
