//! The part of Python's pickle format, protocol 2, that the viewer's own small reader knows.

use std::collections::HashMap;
use std::io::{self, Write};

const PROTOCOL_2: &[u8] = b"\x80\x02";
const STOP: &[u8] = b".";
const MARK: &[u8] = b"(";
const EMPTY_LIST: &[u8] = b"]";
const APPEND: &[u8] = b"a";
const EMPTY_DICT: &[u8] = b"}";
const SETITEMS: &[u8] = b"u";
const TUPLE2: &[u8] = b"\x86";
const NEWFALSE: &[u8] = b"\x89";
const BININT1: u8 = b'K';
const LONG1: u8 = 0x8a;
const BINUNICODE: &[u8] = b"X";
const LONG_BINPUT: &[u8] = b"r";
const LONG_BINGET: &[u8] = b"j";

/// Plain data only: nothing here can make a reader import or call anything.
pub(super) enum Value<'a> {
    False,
    Number(u64),
    Text(&'a str),
    Pair(u64, u64),
    /// Lazy, so that a long history is never in memory twice.
    List(Box<dyn Iterator<Item = Value<'a>> + 'a>),
    Dict(Vec<(&'static str, Value<'a>)>),
}

impl<'a> Value<'a> {
    pub(super) fn list(items: impl IntoIterator<Item = Self> + 'a) -> Self {
        Self::List(Box::new(items.into_iter()))
    }
}

pub(super) fn write(value: Value<'_>, output: &mut impl Write) -> io::Result<()> {
    output.write_all(PROTOCOL_2)?;
    Pickler { output: &mut *output, memo: HashMap::new() }.value(value)?;
    output.write_all(STOP)
}

struct Pickler<'a, W> {
    output: W,
    /// Each string is written once, and referred to afterwards.
    memo: HashMap<&'a str, u32>,
}

impl<'a, W: Write> Pickler<'a, W> {
    fn value(&mut self, value: Value<'a>) -> io::Result<()> {
        match value {
            Value::False => self.put(&[NEWFALSE]),
            Value::Number(number) => self.number(number),
            Value::Text(text) => self.text(text),
            Value::Pair(first, second) => {
                self.number(first)?;
                self.number(second)?;
                self.put(&[TUPLE2])
            }
            Value::List(mut items) => {
                self.put(&[EMPTY_LIST])?;
                items.try_for_each(|item| self.value(item).and_then(|()| self.put(&[APPEND])))
            }
            Value::Dict(fields) => {
                self.put(&[EMPTY_DICT, MARK])?;
                for (key, value) in fields {
                    self.text(key)?;
                    self.value(value)?;
                }
                self.put(&[SETITEMS])
            }
        }
    }

    fn number(&mut self, number: u64) -> io::Result<()> {
        if let Ok(small) = u8::try_from(number) {
            return self.put(&[&[BININT1, small]]);
        }
        // Two's complement, so the top bit must be left clear.
        let length = (number.ilog2() + 1) as u8 / 8 + 1;
        self.put(&[&[LONG1, length], &u128::from(number).to_le_bytes()[..length.into()]])
    }

    fn text(&mut self, text: &'a str) -> io::Result<()> {
        if let Some(index) = self.memo.get(text) {
            return self.put(&[LONG_BINGET, &index.to_le_bytes()]);
        }
        let fit = |count| u32::try_from(count).map_err(|_| io::Error::other("too much to pickle"));
        let length = fit(text.len())?;
        let index = fit(self.memo.len())?;
        self.memo.insert(text, index);
        let length = length.to_le_bytes();
        let index = index.to_le_bytes();
        self.put(&[BINUNICODE, &length, text.as_bytes(), LONG_BINPUT, &index])
    }

    fn put(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        parts.iter().try_for_each(|part| self.output.write_all(part))
    }
}
