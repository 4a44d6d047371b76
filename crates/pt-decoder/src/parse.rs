//! The encoding of packets.

use crate::{Kind, Packet};

/// The longest packet, and a pattern that no sequence of other packets can form.
pub const PSB: [u8; 16] = *b"\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82";
pub const PAD: u8 = 0x00;
/// The first byte of every packet whose opcode is longer than a byte.
pub const ESCAPE: u8 = 0x02;
pub const MTC: u8 = 0x59;
/// After the escape.
const PIP: u8 = 0x43;
pub const PIP_LENGTH: usize = 8;

/// A tenth byte would take a CYC's count past 64 bits.
const LONGEST_CYC: usize = 9;

/// Why some bytes do not start with a packet.
pub enum Stop {
    Incomplete,
    Invalid,
}

/// A packet and its length.
type Parsed = Result<(Packet, usize), Stop>;

/// Inside a block, some opcodes of short TNTs mean BIP instead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Block {
    #[default]
    Outside,
    Inside {
        item_length: u8,
    },
}

impl Block {
    /// The state after a packet of `kind`, which `bytes` start with.
    #[inline]
    pub fn after(self, kind: Kind, bytes: &[u8]) -> Self {
        use Kind::*;
        match kind {
            Bbp => Self::Inside { item_length: if bytes[2] & 0x80 == 0 { 9 } else { 5 } },
            Bip | Pad | Tsc | Tma | Mtc | Cyc | Cbr | Fup | Mnt | ExStop | Pwre | Pwrx => self,
            _ => Self::Outside,
        }
    }
}

/// The kind and the length of the packet that starts with `header`, if it carries an address.
pub const fn ip_packet(header: u8) -> Option<(Kind, u8)> {
    let kind = match header & 0x1f {
        0x01 => Kind::TipPgd,
        0x0d => Kind::Tip,
        0x11 => Kind::TipPge,
        0x1d => Kind::Fup,
        _ => return None,
    };
    let address_length = match header >> 5 {
        0 => 0,
        1 => 2,
        2 => 4,
        3 | 4 => 6,
        6 => 8,
        _ => return None,
    };
    Some((kind, 1 + address_length))
}

/// Parses the packet that `bytes` start with.
#[inline]
pub fn parse(bytes: &[u8], block: Block) -> Parsed {
    let [header] = first(bytes)?;
    match (header, block) {
        (PAD, _) => opaque(bytes, Kind::Pad, 1),
        (ESCAPE, _) => escaped(bytes),
        (_, Block::Inside { item_length }) if header & 0b111 == 0b100 => {
            opaque(bytes, Kind::Bip, item_length.into())
        }
        _ if header & 0b1 == 0 => opaque(bytes, Kind::Tnt, 1),
        _ if header & 0b11 == 0b11 => cyc(bytes),
        (MTC, _) => first(bytes).map(|[_, ctc]| (Packet::Mtc(ctc), 2)),
        (0x19, _) => first(bytes).map(|word| (Packet::Tsc(u64::from_le_bytes(word) >> 8), 8)),
        (0x99, _) => match first(bytes)? {
            [_, leaf] if leaf >> 5 <= 1 => opaque(bytes, Kind::Mode, 2),
            _ => Err(Stop::Invalid),
        },
        (0xd9, _) => {
            let [_, flags] = first(bytes)?;
            let has_instruction_count = flags & 0x40 != 0;
            opaque(bytes, Kind::Trig, if has_instruction_count { 5 } else { 3 })
        }
        _ => {
            let (kind, length) = ip_packet(header).ok_or(Stop::Invalid)?;
            opaque(bytes, kind, length.into())
        }
    }
}

/// The PIP that `bytes` start with, if they do.
#[inline]
pub fn pip(bytes: &[u8]) -> Option<Packet> {
    let packet @ [ESCAPE, PIP, ..] = *bytes.first_chunk::<PIP_LENGTH>()? else { return None };
    let payload = u64::from_le_bytes(packet) >> 16;
    Some(Packet::Pip { cr3: payload >> 1 << 5, non_root: payload & 1 != 0 })
}

#[inline]
fn escaped(bytes: &[u8]) -> Parsed {
    let [_, opcode] = first(bytes)?;
    let six_byte_payload = || first(bytes).map(|word| u64::from_le_bytes(word) >> 16);
    let (kind, length) = match opcode {
        PIP => return Ok((pip(bytes).ok_or(Stop::Incomplete)?, PIP_LENGTH)),
        0xc8 => {
            let [_, _, a, b, c, d, e] = first(bytes)?;
            return Ok((Packet::Vmcs(u64::from_le_bytes([a, b, c, d, e, 0, 0, 0]) << 12), 7));
        }
        0x73 => {
            let [_, _, ctc_low, ctc_high, _, fast_low, fast_high @ 0..=1] = first(bytes)? else {
                return Err(Stop::Invalid);
            };
            let ctc = u16::from_le_bytes([ctc_low, ctc_high]);
            let fast_counter = u16::from_le_bytes([fast_low, fast_high]);
            return Ok((Packet::Tma { ctc, fast_counter }, 7));
        }
        0x03 => return first(bytes).map(|[_, _, ratio, _]| (Packet::Cbr(ratio), 4)),
        0x82 if first(bytes)? == PSB => (Kind::Psb, PSB.len()),
        // A long TNT holds at least one branch, below its stop bit.
        0xa3 if six_byte_payload()? > 1 => (Kind::Tnt, 8),
        0xc3 if first(bytes)? == [ESCAPE, 0xc3, 0x88] => (Kind::Mnt, 11),
        0x23 => (Kind::PsbEnd, 2),
        0xf3 => (Kind::Ovf, 2),
        0x83 => (Kind::TraceStop, 2),
        0x12 | 0x92 => (Kind::Ptw, 6),
        0x32 | 0xb2 => (Kind::Ptw, 10),
        0x62 | 0xe2 => (Kind::ExStop, 2),
        0xc2 => (Kind::Mwait, 10),
        0x22 => (Kind::Pwre, 4),
        0xa2 => (Kind::Pwrx, 7),
        0x63 => (Kind::Bbp, 3),
        0x33 | 0xb3 => (Kind::Bep, 2),
        0x13 => (Kind::Cfe, 4),
        0x53 => (Kind::Evd, 11),
        _ => return Err(Stop::Invalid),
    };
    opaque(bytes, kind, length)
}

/// The header holds five bits of the count and each further byte seven, above a bit for "more".
fn cyc(bytes: &[u8]) -> Parsed {
    let [header] = first(bytes)?;
    let mut cycles = u64::from(header >> 3);
    let mut more = header & 0b100 != 0;
    let mut length = 1;
    while more {
        if length == LONGEST_CYC {
            return Err(Stop::Invalid);
        }
        let [byte] = first(&bytes[length..])?;
        cycles |= u64::from(byte >> 1) << (7 * length - 2);
        more = byte & 1 != 0;
        length += 1;
    }
    Ok((Packet::Cyc(cycles), length))
}

#[inline]
fn opaque(bytes: &[u8], kind: Kind, length: usize) -> Parsed {
    if bytes.len() < length { Err(Stop::Incomplete) } else { Ok((Packet::Other(kind), length)) }
}

#[inline]
fn first<const N: usize>(bytes: &[u8]) -> Result<[u8; N], Stop> {
    bytes.first_chunk().copied().ok_or(Stop::Incomplete)
}
