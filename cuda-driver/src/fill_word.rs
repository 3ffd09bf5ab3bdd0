//! Fills whose width is known only at run time.

use crate::{DevicePtr, Result, Stream};

/// A value of one of the widths that the driver fills with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FillWord {
    /// One byte.
    U8(u8),
    /// Two bytes.
    U16(u16),
    /// Four bytes.
    U32(u32),
}

impl FillWord {
    /// The word that has these bytes in memory, if there are one, two or four.
    #[inline]
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        match *bytes {
            [a] => Some(Self::U8(a)),
            [a, b] => Some(Self::U16(u16::from_ne_bytes([a, b]))),
            [a, b, c, d] => Some(Self::U32(u32::from_ne_bytes([a, b, c, d]))),
            _ => None,
        }
    }

    /// Its size in bytes.
    #[inline]
    pub fn width(self) -> usize {
        match self {
            Self::U8(_) => 1,
            Self::U16(_) => 2,
            Self::U32(_) => 4,
        }
    }

    pub(crate) fn value(self) -> u32 {
        match self {
            Self::U8(value) => value.into(),
            Self::U16(value) => value.into(),
            Self::U32(value) => value,
        }
    }
}

impl Stream {
    /// Queues a write of `count` such words.
    ///
    /// # Safety
    /// As [`Stream::fill_u32`], for a word of that width.
    #[inline]
    pub unsafe fn fill(&self, to: DevicePtr, word: FillWord, count: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe {
            match word {
                FillWord::U8(value) => self.fill_u8(to, value, count),
                FillWord::U16(value) => self.fill_u16(to, value, count),
                FillWord::U32(value) => self.fill_u32(to, value, count),
            }
        }
    }
}
