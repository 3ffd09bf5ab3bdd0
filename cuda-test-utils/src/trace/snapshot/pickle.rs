//! Reads a pickle of plain values, in one pass over a stream.
//!
//! The pickle crates build a tree of ten times the file's size, and recurse as deep as the data goes.

use std::fmt::Display;
use std::io::{self, BufReader, Read, Take};

use super::allowance::Allowance;
use super::values::{Id, Value, Values};
use crate::trace::{ReadError, ReadErrorKind};

/// How many opcodes pass between looks at the memory that has been taken.
const CHECK_EVERY: usize = 1024;

pub(super) struct Pickle {
    pub(super) values: Values,
    pub(super) root: Value,
    /// How many instructions it had, as a measure of its size.
    pub(super) opcodes: usize,
    /// What the values have left.
    pub(super) allowance: Allowance,
}

fn damaged(cause: impl Display) -> ReadError {
    ReadError::new(ReadErrorKind::Snapshot, format_args!("the pickle is damaged: {cause}"))
}

fn missing() -> ReadError {
    damaged("a value is missing")
}

fn unreadable(error: io::Error) -> ReadError {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => damaged("it ends early"),
        _ => ReadError::of_input(error),
    }
}

struct Unpickler<R> {
    /// Its limit counts the bytes.
    input: BufReader<Take<R>>,
    values: Values,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Id>,
    /// The argument of the latest opcode that has a length.
    argument: Vec<u8>,
}

/// Accepts only one whole pickle.
pub(super) fn read(input: impl Read) -> Result<Pickle, ReadError> {
    let mut unpickler = Unpickler {
        input: BufReader::with_capacity(64 << 10, input.take(u64::MAX)),
        values: Values::new(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
        argument: Vec::new(),
    };
    let mut opcodes = 0;
    loop {
        match unpickler.take()? {
            [b'.'] => break,
            [opcode] => unpickler.step(opcode)?,
        }
        opcodes += 1;
        if opcodes % CHECK_EVERY == 0 {
            unpickler.allowance()?;
        }
    }
    if unpickler.input.read(&mut [0]).map_err(unreadable)? != 0 {
        return Err(damaged("something follows its end"));
    }
    let root = unpickler.stack.pop().ok_or_else(missing)?;
    Ok(Pickle { allowance: unpickler.allowance()?, values: unpickler.values, root, opcodes })
}

impl<R: Read> Unpickler<R> {
    /// What is left of it, for the input so far.
    fn allowance(&self) -> Result<Allowance, ReadError> {
        let mut allowance =
            Allowance::for_input((u64::MAX - self.input.get_ref().limit()) as usize);
        let own = size_of_val(&*self.stack) + size_of_val(&*self.marks) + size_of_val(&*self.memo);
        allowance.spend(self.values.bytes() + own).map(|()| allowance)
    }

    /// The names are those of Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> Result<(), ReadError> {
        let value = match opcode {
            0x80 => return self.take::<1>().map(drop), // PROTO
            0x95 => return self.take::<8>().map(drop), // FRAME
            b'(' => {
                self.marks.push(self.stack.len()); // MARK
                return Ok(());
            }
            b'a' => return self.fill(Some(1), Values::append), // APPEND
            b'e' => return self.fill(None, Values::append),    // APPENDS
            b's' => return self.fill(Some(2), Values::insert), // SETITEM
            b'u' => return self.fill(None, Values::insert),    // SETITEMS
            0x94 => return self.put(self.memo.len()),          // MEMOIZE
            b'q' => return self.unsigned::<1>().and_then(|slot| self.put(slot)), // BINPUT
            b'r' => return self.unsigned::<4>().and_then(|slot| self.put(slot)), // LONG_BINPUT
            b'h' => self.get::<1>()?,                          // BINGET
            b'j' => self.get::<4>()?,                          // LONG_BINGET
            b'N' | 0x88 | 0x89 => Value::OTHER,                // NONE, NEWTRUE, NEWFALSE
            b'G' => self.take::<8>().map(|_| Value::OTHER)?,   // BINFLOAT
            b']' | b')' => self.values.new_list()?,            // EMPTY_LIST, EMPTY_TUPLE
            b'}' => self.values.new_dict()?,                   // EMPTY_DICT
            b'K' => self.small_number::<1>()?,                 // BININT1
            b'M' => self.small_number::<2>()?,                 // BININT2
            b'J' => {
                let number = i32::from_le_bytes(self.take()?); // BININT
                self.values.new_number(i64::from(number).cast_unsigned())?
            }
            0x8a => self.long()?,             // LONG1
            0x8c | b'C' => self.text::<1>()?, // SHORT_BINUNICODE, SHORT_BINBYTES
            b'X' | b'B' => self.text::<4>()?, // BINUNICODE, BINBYTES
            0x85..=0x87 => self.tuple(Some(usize::from(opcode - 0x84)))?, // TUPLE1 to TUPLE3
            b't' => self.tuple(None)?,        // TUPLE
            _ => {
                return Err(ReadError::new(
                    ReadErrorKind::Snapshot,
                    format_args!(
                        "the pickle holds more than the plain values of a PyTorch memory snapshot \
                         (opcode {opcode:#04x}); nothing in it was run"
                    ),
                ));
            }
        };
        self.stack.push(value);
        Ok(())
    }

    #[inline]
    fn take<const N: usize>(&mut self) -> Result<[u8; N], ReadError> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map_err(unreadable)?;
        Ok(bytes)
    }

    #[inline]
    fn unsigned<const N: usize>(&mut self) -> Result<usize, ReadError> {
        let mut bytes = [0; 4];
        bytes[..N].copy_from_slice(&self.take::<N>()?);
        Ok(u32::from_le_bytes(bytes) as usize)
    }

    fn small_number<const N: usize>(&mut self) -> Result<Value, ReadError> {
        let number = self.unsigned::<N>()?;
        self.values.new_number(number as u64)
    }

    /// Reads a length of `N` bytes, and then that many. It takes memory only for those that are there.
    fn read_argument<const N: usize>(&mut self) -> Result<(), ReadError> {
        const PIECE: usize = 64 << 10;
        let length = self.unsigned::<N>()?;
        self.argument.clear();
        while self.argument.len() < length {
            let start = self.argument.len();
            self.argument.resize(length.min(start + PIECE), 0);
            self.input.read_exact(&mut self.argument[start..]).map_err(unreadable)?;
        }
        Ok(())
    }

    fn long(&mut self) -> Result<Value, ReadError> {
        self.read_argument::<1>()?;
        let is_negative = self.argument.last().is_some_and(|&top| top >= 0x80);
        let sign = if is_negative { u8::MAX } else { 0 };
        let (low, high) = self.argument.split_at(self.argument.len().min(8));
        if high.iter().any(|&byte| byte != sign) {
            return Ok(Value::OTHER);
        }
        let mut bytes = [sign; 8];
        bytes[..low.len()].copy_from_slice(low);
        self.values.new_number(u64::from_le_bytes(bytes))
    }

    fn text<const N: usize>(&mut self) -> Result<Value, ReadError> {
        self.read_argument::<N>()?;
        self.values.new_text(&self.argument)
    }

    /// Where the top `count` values start, or else those since the last mark.
    fn start_of(&mut self, count: Option<usize>) -> Result<usize, ReadError> {
        let start = count.map_or_else(|| self.marks.pop(), |n| self.stack.len().checked_sub(n));
        start.filter(|&start| start <= self.stack.len()).ok_or_else(missing)
    }

    fn tuple(&mut self, count: Option<usize>) -> Result<Value, ReadError> {
        let (start, tuple) = (self.start_of(count)?, self.values.new_list()?);
        self.values.append(tuple, &self.stack[start..])?;
        self.stack.truncate(start);
        Ok(tuple)
    }

    /// Moves the top values into the container below them.
    fn fill(
        &mut self,
        count: Option<usize>,
        add: impl FnOnce(&mut Values, Value, &[Value]) -> Result<bool, ReadError>,
    ) -> Result<(), ReadError> {
        let start = self.start_of(count)?;
        let (below, members) = self.stack.split_at(start);
        if !add(&mut self.values, *below.last().ok_or_else(missing)?, members)? {
            return Err(damaged("a list or a dict is missing"));
        }
        self.stack.truncate(start);
        Ok(())
    }

    fn put(&mut self, slot: usize) -> Result<(), ReadError> {
        if slot != self.memo.len() {
            return Err(damaged("its memo is out of order"));
        }
        let id = self.values.id_of(*self.stack.last().ok_or_else(missing)?)?;
        self.memo.push(id);
        Ok(())
    }

    #[inline]
    fn get<const N: usize>(&mut self) -> Result<Value, ReadError> {
        let slot = self.unsigned::<N>()?;
        let id = self.memo.get(slot).ok_or_else(|| damaged("a shared value is missing"))?;
        Ok((*id).into())
    }
}
