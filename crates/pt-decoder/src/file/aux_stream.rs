//! Joins the chunks that perf copied out of one AUX ring.

use std::collections::VecDeque;

use crate::{Clocks, Counts, Decoder, Run};
use perf_data::at_most;

/// perf pads each chunk to a multiple of eight bytes.
const MOST_PADDING: usize = 7;
/// A full ring stays off until perf has read it, so few losses can be ahead of their chunk.
const MOST_PENDING_LOSSES: usize = 16;

pub struct AuxStream {
    decoder: Decoder,
    /// The offset in the AUX stream of the next byte to decode, once there has been a chunk.
    position: Option<u64>,
    /// Zeros that end what has come so far. Only the next chunk's offset tells which of them are
    /// padding, which would corrupt a packet that spans the chunks.
    held_zeros: usize,
    /// Offsets at which the kernel found the ring full.
    losses: VecDeque<u64>,
}

impl AuxStream {
    pub fn new(clocks: Clocks) -> Self {
        let decoder = Decoder::new(clocks);
        Self { decoder, position: None, held_zeros: 0, losses: VecDeque::new() }
    }

    pub fn expect_loss(&mut self, offset: u64) {
        if self.losses.len() < MOST_PENDING_LOSSES {
            self.losses.push_back(offset);
        }
    }

    /// Returns whether the chunk continues the last one.
    pub fn start_chunk(&mut self, offset: u64, reference: u64, sink: &mut impl FnMut(Run)) -> bool {
        let distance = offset.wrapping_sub(self.position.unwrap_or(offset));
        let continues = distance <= self.held_zeros as u64;
        let zeros = &[0; MOST_PADDING][..std::mem::take(&mut self.held_zeros)];
        self.decode(&zeros[..at_most(distance, zeros)], sink);
        if !continues {
            self.decoder.mark_gap(sink);
        }
        self.position = Some(offset);
        if reference != 0 {
            self.decoder.set_reference_tsc(reference);
        }
        continues
    }

    pub fn feed(&mut self, bytes: &[u8], sink: &mut impl FnMut(Run)) {
        let zeros = bytes.iter().rev().take(MOST_PADDING).take_while(|&&byte| byte == 0).count();
        let body = &bytes[..bytes.len() - zeros];
        let to_hold =
            if body.is_empty() { MOST_PADDING.min(self.held_zeros + zeros) } else { zeros };
        self.decode(&[0; MOST_PADDING][..self.held_zeros + zeros - to_hold], sink);
        self.decode(body, sink);
        self.held_zeros = to_hold;
    }

    pub fn finish(&mut self, sink: &mut impl FnMut(Run)) -> &Counts {
        self.decode(&[0; MOST_PADDING][..self.held_zeros], sink);
        self.decoder.mark_gap(sink);
        self.decoder.counts()
    }

    fn decode(&mut self, mut bytes: &[u8], sink: &mut impl FnMut(Run)) {
        let Some(position) = &mut self.position else { return };
        while !bytes.is_empty() {
            if self.losses.front().is_some_and(|&loss| loss <= *position) {
                self.losses.pop_front();
                self.decoder.mark_gap(&mut *sink);
                continue;
            }
            let until_loss = self.losses.front().map_or(u64::MAX, |loss| loss - *position);
            let (piece, rest) = bytes.split_at(at_most(until_loss, bytes));
            self.decoder.feed(piece, &mut *sink);
            *position = position.wrapping_add(piece.len() as u64);
            bytes = rest;
        }
    }
}
