//! Reads forwards only, through one buffer, whatever lengths the input claims.

use std::io::{BufRead, BufReader, ErrorKind, Read};

use super::Error;

const BUFFER_SIZE: usize = 64 << 10;

pub struct Input<'a> {
    reader: BufReader<&'a mut dyn Read>,
    offset: u64,
}

impl<'a> Input<'a> {
    pub fn new(reader: &'a mut dyn Read) -> Self {
        Self { reader: BufReader::with_capacity(BUFFER_SIZE, reader), offset: 0 }
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Gives `take` the next `length` bytes in pieces. Returns whether there were that many.
    pub fn stream(
        &mut self,
        mut length: u64,
        mut take: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        while length > 0 {
            let buffered = match self.reader.fill_buf() {
                Ok([]) => return Ok(false),
                Ok(buffered) => buffered,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(Error::Read(error)),
            };
            let piece = at_most(length, buffered);
            take(&buffered[..piece])?;
            self.reader.consume(piece);
            self.offset += piece as u64;
            length -= piece as u64;
        }
        Ok(true)
    }

    pub fn skip(&mut self, length: u64) -> Result<bool, Error> {
        self.stream(length, |_| Ok(()))
    }

    /// Replaces `buffer` with the next `length` bytes. Returns whether there were that many.
    pub fn read_into(&mut self, buffer: &mut Vec<u8>, length: usize) -> Result<bool, Error> {
        buffer.clear();
        self.stream(length as u64, |piece| {
            buffer.extend_from_slice(piece);
            Ok(())
        })
    }
}

/// `length`, or that of `bytes` if they are fewer.
pub fn at_most(length: u64, bytes: &[u8]) -> usize {
    usize::try_from(length).map_or(bytes.len(), |length| length.min(bytes.len()))
}

/// Little-endian fields by byte offset. perf's structures grow at the end, so a missing one is 0.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a [u8]);

impl Fields<'_> {
    pub fn u16(self, offset: usize) -> u16 {
        u16::from_le_bytes(self.bytes(offset))
    }

    pub fn u32(self, offset: usize) -> u32 {
        u32::from_le_bytes(self.bytes(offset))
    }

    pub fn u64(self, offset: usize) -> u64 {
        u64::from_le_bytes(self.bytes(offset))
    }

    fn bytes<const N: usize>(self, offset: usize) -> [u8; N] {
        self.0.get(offset..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
    }
}
