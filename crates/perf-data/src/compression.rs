//! The records of `perf record -z`.
//!
//! The compressed records of a file hold one Zstandard frame between them. Perf never ends it, and
//! both its blocks and the records inside may straddle them.

use std::collections::VecDeque;

use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

const BLOCK_HEADER_SIZE: usize = 3;
const EMPTY_LAST_BLOCK: [u8; BLOCK_HEADER_SIZE] = [1, 0, 0];

pub const DAMAGED: &str = "its compressed records are damaged";

#[derive(Default)]
pub struct Decompressor {
    /// It holds the last window of its output back until the frame ends.
    frame: Option<FrameDecoder>,
    compressed: VecDeque<u8>,
    records: VecDeque<u8>,
    has_ended: bool,
}

impl Decompressor {
    pub fn push(&mut self, bytes: &[u8]) {
        self.compressed.extend(bytes);
    }

    /// There will be no more input.
    pub fn end(&mut self) {
        self.has_ended = true;
    }

    /// Whether part of a record is left over.
    pub fn has_remains(&self) -> bool {
        !self.records.is_empty() || !self.compressed.is_empty()
    }

    /// Replaces `record` with the next one and its header. Returns whether there was one.
    pub fn next_record(&mut self, record: &mut Vec<u8>) -> Result<bool, &'static str> {
        loop {
            if let (Some(&low), Some(&high)) = (self.records.get(6), self.records.get(7)) {
                let size = u16::from_le_bytes([low, high]).into();
                if size < 8 {
                    return Err(DAMAGED);
                } else if self.records.len() >= size {
                    record.resize(size, 0);
                    return std::io::Read::read_exact(&mut self.records, record)
                        .map(|()| true)
                        .or(Err(DAMAGED));
                }
            }
            if !self.decode_block().ok_or(DAMAGED)? {
                return Ok(false);
            }
        }
    }

    fn holds_a_block(&self) -> bool {
        const REPEATED_BYTE: usize = 1;
        let header = self
            .compressed
            .iter()
            .take(BLOCK_HEADER_SIZE)
            .rfold(0, |sum, &byte| sum << 8 | usize::from(byte));
        let size = if header >> 1 & 3 == REPEATED_BYTE { 1 } else { header >> 3 };
        self.compressed.len() >= BLOCK_HEADER_SIZE + size
    }

    /// Takes one block at a time, as a small input can stand for gigabytes. Returns whether it got on.
    fn decode_block(&mut self) -> Option<bool> {
        let (is_whole, one) = (self.holds_a_block(), BlockDecodingStrategy::UptoBlocks(1));
        let Some(frame) = &mut self.frame else {
            if self.has_ended || self.compressed.is_empty() {
                return Some(false);
            }
            return self
                .frame
                .insert(FrameDecoder::new())
                .init(&mut self.compressed)
                .ok()
                .map(|()| true);
        };
        let is_finished = match (is_whole, self.has_ended) {
            (true, _) => frame.decode_blocks(&mut self.compressed, one).ok()?,
            (false, true) => frame.decode_blocks(&EMPTY_LAST_BLOCK[..], one).ok()?,
            (false, false) => return Some(false),
        };
        frame.collect_to_writer(&mut self.records).ok()?;
        self.frame.take_if(|_| is_finished);
        Some(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A frame with no end, whose one record lies across a raw block and a block of one byte repeated.
    const FRAME: &[u8] = b"\x28\xb5\x2f\xfd\0\0\x40\0\0\x09\0\0\0\0\0\x10\0\x42\0\0\x07";

    fn records(pieces: &[&[u8]]) -> (Vec<Vec<u8>>, bool) {
        let (mut decompressor, mut records, mut record) =
            (Decompressor::default(), Vec::new(), Vec::new());
        for piece in pieces.iter().map(Some).chain([None]) {
            match piece {
                Some(bytes) => decompressor.push(bytes),
                None => decompressor.end(),
            }
            while decompressor.next_record(&mut record).unwrap() {
                records.push(record.clone());
            }
        }
        (records, decompressor.has_remains())
    }

    #[test]
    fn record_comes_out_whole_wherever_its_frame_is_cut_in_two() {
        let record = [&FRAME[9..17], &[7; 8]].concat();
        for cut in 6..FRAME.len() {
            assert_eq!(
                records(&[&FRAME[..cut], &FRAME[cut..]]),
                (vec![record.clone()], false),
                "{cut}"
            );
        }
        assert_eq!(records(&[&FRAME[..FRAME.len() - 1]]), (Vec::new(), true));
    }
}
