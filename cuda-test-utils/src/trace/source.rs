//! From a file or a stream of bytes to a trace, under a size limit.

use std::fs::File;
use std::io::{self, Chain, Cursor, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;
use flate2::read::MultiGzDecoder;

use super::{ReadError, ReadErrorKind, RequestTrace, Trace, logs, snapshot};

/// The most bytes that a trace may hold, both before and after gzip is undone: 8 GiB.
const DEFAULT_MAX_BYTES: u64 = 8 << 30;
const HEADER_SEARCH_BYTES: u64 = 4 << 20;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Reads traces under a size limit other than the default of 8 GiB, or for a chosen device.
///
/// ```
/// use cuda_test_utils::trace::{ReadErrorKind, Reader};
///
/// let text = "action,id,bytes,stream\nalloc,0,4096,0\n";
/// let error = Reader::new().max_bytes(16).trace(text.as_bytes()).unwrap_err();
/// assert_eq!(error.kind(), ReadErrorKind::TooLarge);
/// ```
#[derive(Clone, Debug)]
pub struct Reader {
    max_bytes: u64,
    device: Option<usize>,
}

impl Default for Reader {
    fn default() -> Self {
        Self::new()
    }
}

impl Reader {
    /// A reader with the default limit.
    pub fn new() -> Self {
        Self { max_bytes: DEFAULT_MAX_BYTES, device: None }
    }

    /// Refuses input longer than this, before or after gzip is undone.
    #[must_use]
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.max_bytes = bytes;
        self
    }

    /// Reads this device from a snapshot, in place of one that ran out of memory or else the one
    /// with the longest history. Tables have one device, and are read as ever.
    #[must_use]
    pub fn device(mut self, ordinal: usize) -> Self {
        self.device = Some(ordinal);
        self
    }

    /// Reads an allocation trace.
    ///
    /// # Errors
    /// See [`ReadErrorKind`].
    pub fn trace(&self, input: impl Read) -> Result<Trace, ReadError> {
        let content = self.content(input)?;
        if snapshot::is_pickle(start(&content)) {
            return snapshot::parse(content, self.device);
        }
        logs::parse(&decode(content, |start| logs::find_table(start).map(drop))?)
    }

    /// Reads an allocation trace from a file, and names it after the file.
    ///
    /// # Errors
    /// See [`ReadErrorKind`].
    pub fn trace_file(&self, path: impl AsRef<Path>) -> Result<Trace, ReadError> {
        let path = path.as_ref();
        let trace = self.open(path).and_then(|file| self.trace(file));
        Ok(trace.map_err(|error| error.in_file(path))?.named(name_of(path)))
    }

    /// Reads a request trace.
    ///
    /// # Errors
    /// See [`ReadErrorKind`].
    pub fn requests(&self, input: impl Read) -> Result<RequestTrace, ReadError> {
        // The start ends within a row, so only its header can be judged.
        let check_start = |start: &str| match RequestTrace::parse(start) {
            Err(error) if error.kind() == ReadErrorKind::Header => Err(error),
            _ => Ok(()),
        };
        RequestTrace::parse(&decode(self.content(input)?, check_start)?)
    }

    /// Reads a request trace from a file.
    ///
    /// # Errors
    /// See [`ReadErrorKind`].
    pub fn requests_file(&self, path: impl AsRef<Path>) -> Result<RequestTrace, ReadError> {
        let path = path.as_ref();
        self.open(path).and_then(|file| self.requests(file)).map_err(|error| error.in_file(path))
    }

    fn open(&self, path: &Path) -> Result<File, ReadError> {
        let io = |error: io::Error| ReadError::io(error.to_string(), error);
        let file = File::open(path).map_err(io)?;
        if file.metadata().map_err(io)?.len() > self.max_bytes {
            return Err(ReadError::over_max_bytes("the file", self.max_bytes));
        }
        Ok(file)
    }

    /// The input, with gzip undone, as a stream: a snapshot is never in memory whole.
    fn content<'a>(&self, input: impl Read + 'a) -> Result<Peeked<'a>, ReadError> {
        let input = self.peek(input, "the input")?;
        if start(&input) == GZIP_MAGIC {
            return self.peek(MultiGzDecoder::new(input), "the gzip content");
        }
        Ok(input)
    }

    fn peek<'a>(&self, input: impl Read + 'a, what: &'static str) -> Result<Peeked<'a>, ReadError> {
        let mut rest = Limited { input, what, max_bytes: self.max_bytes, bytes_read: 0 };
        let mut start = Vec::new();
        rest.by_ref().take(2).read_to_end(&mut start).map_err(ReadError::of_input)?;
        Ok(Cursor::new(start).chain(Box::new(rest)))
    }
}

/// An input whose first two bytes can be seen before it is read.
type Peeked<'a> = Chain<Cursor<Vec<u8>>, Box<dyn Read + 'a>>;

fn start<'a>(input: &'a Peeked<'_>) -> &'a [u8] {
    input.get_ref().0.get_ref()
}

/// Its errors hold a [`ReadError`].
struct Limited<R> {
    input: R,
    what: &'static str,
    max_bytes: u64,
    bytes_read: u64,
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer).map_err(|error| {
            if error.kind() == io::ErrorKind::Interrupted {
                return error;
            }
            let named = |error| ReadError::io(format!("cannot read {}: {error}", self.what), error);
            io::Error::other(error.downcast().unwrap_or_else(named))
        })?;
        self.bytes_read += count as u64;
        if self.bytes_read > self.max_bytes {
            return Err(io::Error::other(ReadError::over_max_bytes(self.what, self.max_bytes)));
        }
        Ok(count)
    }
}

/// `llama_decode` for `traces/llama_decode.csv.gz`.
fn name_of(path: &Path) -> String {
    let mut name = Path::new(path.file_name().unwrap_or_default());
    for suffix in ["gz", "csv", "tsv", "txt", "log", "pickle", "pkl"] {
        if name.extension().is_some_and(|found| found.eq_ignore_ascii_case(suffix)) {
            name = Path::new(name.file_stem().unwrap_or_default());
        }
    }
    name.to_string_lossy().into_owned()
}

/// Reads text. `check_start` sees the start of a long one first, so that a large file of another kind
/// is refused unread.
///
/// Lossy on purpose: the columns that matter are ASCII, so a legacy code page in another column
/// does no harm, and damage to a needed cell fails where that cell is parsed.
fn decode(
    input: impl Read,
    check_start: impl FnOnce(&str) -> Result<(), ReadError>,
) -> Result<String, ReadError> {
    let (mut input, mut utf8) = (DecodeReaderBytes::new(input), Vec::new());
    input.by_ref().take(HEADER_SEARCH_BYTES).read_to_end(&mut utf8).map_err(ReadError::of_input)?;
    if utf8.len() as u64 == HEADER_SEARCH_BYTES {
        check_start(&String::from_utf8_lossy(&utf8))?;
        input.read_to_end(&mut utf8).map_err(ReadError::of_input)?;
    }
    Ok(String::from_utf8(utf8).unwrap_or_else(|it| String::from_utf8_lossy(it.as_bytes()).into()))
}
