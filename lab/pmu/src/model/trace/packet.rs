//! The packets' encodings.

#[derive(Clone, Copy, Debug)]
pub(super) enum Packet {
    Pad,
    Psb,
    PsbEnd,
    Pip { cr3: u64, non_root: bool },
    Vmcs(u64),
    Tsc(u64),
    Tma { crystal: u64, fast_counter: u64 },
    Mtc(u64),
    Cbr(u64),
    Cyc(u64),
}

impl Packet {
    pub(super) fn is_cyc_eligible(self) -> bool {
        matches!(self, Self::Pip { .. } | Self::Vmcs(_) | Self::Tsc(_) | Self::Mtc(_))
    }

    /// A payload loses the high bits that its packet has no room for.
    pub(super) fn bytes(self) -> impl Iterator<Item = u8> {
        let short = |opcode: u128, payload: u64| opcode | u128::from(payload) << 8;
        let extended = |opcode: u128, payload: u64| 0x02 | short(opcode, payload) << 8;
        let (bits, length) = match self {
            Self::Pad => (0, 1),
            Self::Psb => (0x8202_8202_8202_8202_8202_8202_8202_8202, 16),
            Self::PsbEnd => (extended(0x23, 0), 2),
            Self::Pip { cr3, non_root } => (extended(0x43, cr3 >> 5 << 1 | u64::from(non_root)), 8),
            Self::Vmcs(address) => (extended(0xc8, address >> 12), 7),
            Self::Tsc(tsc) => (short(0x19, tsc), 8),
            Self::Tma { crystal, fast_counter } => {
                (extended(0x73, crystal & 0xffff | fast_counter << 24), 7)
            }
            Self::Mtc(periods) => (short(0x59, periods), 2),
            Self::Cbr(ratio) => (extended(0x03, ratio), 4),
            Self::Cyc(cycles) => encode_cycles(cycles),
        };
        bits.to_le_bytes().into_iter().take(length)
    }
}

/// Five bits in the first byte and seven in each other, above a bit that says whether more follow.
fn encode_cycles(cycles: u64) -> (u128, usize) {
    let mut left = u128::from(cycles) >> 5;
    let mut bits = 0b11 | u128::from(left != 0) << 2 | u128::from(cycles & 0x1f) << 3;
    let mut length = 1;
    while left != 0 {
        bits |= (u128::from(left > 0x7f) | (left & 0x7f) << 1) << (8 * length);
        left >>= 7;
        length += 1;
    }
    (bits, length)
}

#[cfg(test)]
mod tests {
    use super::Packet::*;

    #[test]
    fn packets_have_the_layouts_of_the_sdm() {
        for (packet, bytes) in [
            (Pad, &[0][..]),
            (Psb, &[0x02, 0x82].repeat(8)),
            (PsbEnd, &[0x02, 0x23]),
            (Pip { cr3: 0x12_3456_7000, non_root: true }, &[2, 0x43, 1, 0x67, 0x45, 0x23, 1, 0]),
            (Vmcs(0x12_3456_7000), &[2, 0xc8, 0x67, 0x45, 0x23, 1, 0]),
            (Tsc(0x0807_0605_0403_0201), &[0x19, 1, 2, 3, 4, 5, 6, 7]),
            (Tma { crystal: 0x12_3456, fast_counter: 0x178 }, &[2, 0x73, 0x56, 0x34, 0, 0x78, 1]),
            (Mtc(0x1234), &[0x59, 0x34]),
            (Cbr(35), &[2, 3, 35, 0]),
            (Cyc(31), &[0xfb]),
            (Cyc(32), &[0x07, 0x02]),
            (Cyc(4095), &[0xff, 0xfe]),
            (Cyc(4096), &[0x07, 0x01, 0x02]),
        ] {
            assert_eq!(packet.bytes().collect::<Vec<_>>(), bytes, "{packet:?}");
        }
    }
}
