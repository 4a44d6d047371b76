//! What a decoder has seen.

use std::ops::AddAssign;

use crate::Kind;

/// The number of packets of each kind, and of what could not be decoded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    packets: [u64; Kind::ALL.len()],
    pub(crate) skipped_bytes: u64,
    pub(crate) errors: u64,
}

impl Counts {
    /// Packets of one kind.
    pub fn of(&self, kind: Kind) -> u64 {
        self.packets[kind as usize]
    }

    /// The name and the count of every kind, zeros included.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Kind::ALL.iter().map(|&kind| (kind.name(), self.of(kind)))
    }

    /// Packets of all kinds. Each byte of padding is one.
    pub fn total(&self) -> u64 {
        self.packets.iter().sum()
    }

    /// How often the CPU dropped packets.
    pub fn overflows(&self) -> u64 {
        self.of(Kind::Ovf)
    }

    /// Bytes passed over in search of a PSB, or cut off from the rest of their packet by a gap.
    pub fn skipped_bytes(&self) -> u64 {
        self.skipped_bytes
    }

    /// How often a packet was invalid, so that decoding resumed at the next PSB.
    pub fn errors(&self) -> u64 {
        self.errors
    }

    #[inline]
    pub(crate) fn record(&mut self, kind: Kind, packets: u64) {
        self.packets[kind as usize] += packets;
    }
}

impl AddAssign<&Self> for Counts {
    fn add_assign(&mut self, other: &Self) {
        for &kind in Kind::ALL {
            self.record(kind, other.of(kind));
        }
        self.skipped_bytes += other.skipped_bytes;
        self.errors += other.errors;
    }
}
