//! Finds packets in a stream that comes in arbitrary slices, and may be damaged.

use crate::parse::{Block, PSB, Stop, parse};
use crate::{Counts, Kind, Packet};

/// What the packets are handed to.
pub(crate) trait Consumer {
    fn packet(&mut self, offset: u64, packet: Packet);

    /// Nothing more comes until the next PSB.
    fn lost_sync(&mut self) {}

    /// May take and count whole packets from the start of `bytes`. Returns their length.
    fn skim(&mut self, _bytes: &[u8], _counts: &mut Counts) -> usize {
        0
    }
}

impl<F: FnMut(u64, Packet)> Consumer for F {
    fn packet(&mut self, offset: u64, packet: Packet) {
        self(offset, packet);
    }
}

/// Splits a stream into packets. It starts at the first PSB, and after an error at the next.
///
/// ```
/// use pt_decoder::{Kind, Packet, PacketDecoder};
///
/// let mut decoder = PacketDecoder::new();
/// let mut packets = Vec::new();
/// for slice in [&b"junk"[..], &[0x02, 0x82].repeat(8), &[0x59], &[7]] {
///     decoder.feed(slice, |offset, packet| packets.push((offset, packet)));
/// }
/// assert_eq!(packets, [(4, Packet::Other(Kind::Psb)), (20, Packet::Mtc(7))]);
/// assert_eq!(decoder.counts().skipped_bytes(), 4);
/// ```
#[derive(Clone, Debug, Default)]
pub struct PacketDecoder {
    counts: Counts,
    in_sync: bool,
    block: Block,
    /// The offset of the first byte that is neither decoded nor skipped.
    offset: u64,
    last_psb_end: u64,
    /// The start of a packet that a slice cut short, with room to complete it.
    partial: [u8; 2 * PSB.len()],
    partial_length: usize,
}

impl PacketDecoder {
    /// A decoder that waits for a PSB.
    pub fn new() -> Self {
        Self::default()
    }

    /// Decodes the next slice, giving `sink` each whole packet and its offset in the stream.
    pub fn feed(&mut self, bytes: &[u8], mut sink: impl FnMut(u64, Packet)) {
        self.feed_to(bytes, &mut sink);
    }

    /// Says that bytes were lost here. Decoding resumes at the next PSB.
    pub fn mark_gap(&mut self) {
        let cut_short = std::mem::take(&mut self.partial_length) as u64;
        self.counts.skipped_bytes += cut_short;
        self.offset += cut_short;
        self.in_sync = false;
    }

    /// What has been seen so far.
    pub fn counts(&self) -> &Counts {
        &self.counts
    }

    pub(crate) fn feed_to(&mut self, mut bytes: &[u8], consumer: &mut impl Consumer) {
        if self.partial_length > 0 {
            let (old, new) = (self.partial_length, bytes.len().min(PSB.len()));
            let mut joined = self.partial;
            joined[old..old + new].copy_from_slice(&bytes[..new]);
            let used = self.scan(&joined[..old + new], consumer);
            let Some(used_of_new) = used.checked_sub(old) else {
                // No packet is longer than a PSB, so all of `bytes` went into `joined`.
                return self.keep(&joined[used..old + new]);
            };
            bytes = &bytes[used_of_new..];
        }
        let used = self.scan(bytes, consumer);
        self.keep(&bytes[used..]);
    }

    fn keep(&mut self, rest: &[u8]) {
        self.partial[..rest.len()].copy_from_slice(rest);
        self.partial_length = rest.len();
    }

    /// Returns the number of bytes used, which leaves fewer than a PSB has.
    fn scan(&mut self, bytes: &[u8], consumer: &mut impl Consumer) -> usize {
        let mut used = 0;
        loop {
            if !self.in_sync {
                used += self.seek_psb(&bytes[used..]);
                if !self.in_sync {
                    break;
                }
            } else if self.block == Block::Outside {
                used += consumer.skim(&bytes[used..], &mut self.counts);
            }
            let (rest, offset) = (&bytes[used..], self.offset + used as u64);
            match parse(rest, self.block) {
                Ok((packet, length)) => {
                    let kind = packet.kind();
                    self.counts.record(kind, 1);
                    self.block = self.block.after(kind, rest);
                    if kind == Kind::Psb {
                        self.last_psb_end = offset + length as u64;
                    }
                    consumer.packet(offset, packet);
                    used += length;
                }
                Err(Stop::Incomplete) => break,
                // What came before the PSB ended in the PSB's own pattern, so it matched early.
                Err(Stop::Invalid)
                    if offset == self.last_psb_end && rest.starts_with(&PSB[..2]) =>
                {
                    self.counts.skipped_bytes += 2;
                    self.last_psb_end += 2;
                    used += 2;
                }
                Err(Stop::Invalid) => {
                    self.counts.errors += 1;
                    self.in_sync = false;
                    consumer.lost_sync();
                }
            }
        }
        self.offset += used as u64;
        used
    }

    /// Skips to a PSB, or to a tail that may be the start of one. Returns the bytes skipped.
    fn seek_psb(&mut self, bytes: &[u8]) -> usize {
        let may_be_psb = |&at: &usize| bytes[at..].iter().zip(&PSB).all(|(a, b)| a == b);
        let skipped = (0..bytes.len()).find(may_be_psb).unwrap_or(bytes.len());
        self.counts.skipped_bytes += skipped as u64;
        self.in_sync = bytes.len() - skipped >= PSB.len();
        skipped
    }
}
