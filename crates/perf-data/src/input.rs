//! Reads forwards only, through one buffer, whatever lengths the input claims.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

const BUFFER_SIZE: usize = 64 << 10;

/// A stream of bytes that knows its offset.
pub struct Input<'a> {
    reader: BufReader<&'a mut dyn Read>,
    offset: u64,
    /// The length of the last piece, which is still in the buffer.
    lent: usize,
}

impl<'a> Input<'a> {
    /// Begins at offset zero.
    pub fn new(reader: &'a mut dyn Read) -> Self {
        Self { reader: BufReader::with_capacity(BUFFER_SIZE, reader), offset: 0, lent: 0 }
    }

    /// How many bytes have been read.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Reads up to `length` bytes. The piece is empty at the end of the input.
    pub fn piece(&mut self, length: u64) -> io::Result<&[u8]> {
        self.reader.consume(std::mem::take(&mut self.lent));
        while let Err(error) = self.reader.fill_buf() {
            if error.kind() != ErrorKind::Interrupted {
                return Err(error);
            }
        }
        self.lent = at_most(length, self.reader.buffer());
        self.offset += self.lent as u64;
        Ok(&self.reader.buffer()[..self.lent])
    }

    fn take(&mut self, mut length: u64, mut keep: impl FnMut(&[u8])) -> io::Result<bool> {
        while length > 0 {
            let piece = self.piece(length)?;
            if piece.is_empty() {
                return Ok(false);
            }
            length -= piece.len() as u64;
            keep(piece);
        }
        Ok(true)
    }

    /// Passes over `length` bytes. Returns whether there were that many.
    pub fn skip(&mut self, length: u64) -> io::Result<bool> {
        self.take(length, |_| ())
    }

    /// Replaces `buffer` with the next `length` bytes. Returns whether there were that many.
    pub fn read_into(&mut self, buffer: &mut Vec<u8>, length: u64) -> io::Result<bool> {
        buffer.clear();
        self.take(length, |piece| buffer.extend_from_slice(piece))
    }
}

/// `length`, or that of `bytes` if they are fewer.
pub fn at_most(length: u64, bytes: &[u8]) -> usize {
    usize::try_from(length).map_or(bytes.len(), |length| length.min(bytes.len()))
}

/// Little-endian fields by byte offset. perf's structures grow at the end, so a missing one is 0.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a [u8]);

#[expect(missing_docs, reason = "each is named for the type that it reads")]
impl<'a> Fields<'a> {
    /// The bytes from this offset up to the next NUL.
    pub fn string(self, offset: usize) -> &'a [u8] {
        self.0.get(offset..).unwrap_or_default().split(|&byte| byte == 0).next().unwrap_or_default()
    }

    pub fn u16(self, offset: usize) -> u16 {
        u16::from_le_bytes(self.bytes(offset))
    }

    pub fn u32(self, offset: usize) -> u32 {
        u32::from_le_bytes(self.bytes(offset))
    }

    pub fn u64(self, offset: usize) -> u64 {
        u64::from_le_bytes(self.bytes(offset))
    }

    /// Splits off so many bytes, if there are that many.
    pub(crate) fn take(&mut self, length: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(length).ok()?)
    }

    pub(crate) fn take_u32(&mut self) -> Option<u32> {
        self.take(4).map(|bytes| Fields(bytes).u32(0))
    }

    pub(crate) fn take_u64(&mut self) -> Option<u64> {
        self.take(8).map(|bytes| Fields(bytes).u64(0))
    }

    fn bytes<const N: usize>(self, offset: usize) -> [u8; N] {
        self.0.get(offset..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
    }
}
