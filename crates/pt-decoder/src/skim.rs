//! The fast path, for the packets that make up nearly all of a trace and cannot end a run.
//!
//! Decoding packet by packet costs a mispredicted branch for many of them. Here TNTs and PADs go
//! eight at a time, the lengths of TIPs and FUPs come from a table, and CYCs and MTCs are only
//! summed. Whatever is left, such as the end of a slice, goes to [`parse`](crate::parse::parse).

use crate::parse::{ESCAPE, MTC, ip_packet};
use crate::stopwatch::Ticks;
use crate::{Counts, Kind};

const LOW_BITS: u64 = u64::from_le_bytes([0x01; 8]);
const HIGH_BITS: u64 = u64::from_le_bytes([0x80; 8]);

/// Eight single-byte packets and the longest packet with an address.
const WINDOW: usize = 8 + 9;

/// By length, a mask and a pattern for a CYC's opcode and its bits for "more".
const CYC_FORMS: [(u64, u64); 4] = [(0, 0), (0x7, 0x3), (0x107, 0x007), (0x1_0107, 0x0_0107)];

/// By first byte, the kind and length of each packet that is only counted. Others have length 0.
const COUNTED: [(Kind, u8); 256] = {
    let mut table = [(Kind::Pad, 0); 256];
    let mut header = u8::MAX;
    while header > 0 {
        if let Some(entry) = ip_packet(header) {
            table[header as usize] = entry;
        }
        header -= 1;
    }
    table
};

/// Takes and counts packets from the start of `bytes`. Returns their length.
#[inline]
pub fn skim(bytes: &[u8], ticks: &mut Ticks, counts: &mut Counts) -> usize {
    // This is usually all that lies between two PIPs.
    let mut rest = skim_pads(bytes, counts);
    rest = skim_series::<2>(rest, ticks, counts);
    rest = skim_cyc_and_mtc(rest, ticks, counts);
    while rest.first() != Some(&ESCAPE) {
        let before = rest.len();
        rest = skim_branches(rest, counts);
        rest = skim_cyc_and_mtc(rest, ticks, counts);
        if let Some(&window) = rest.first_chunk() {
            let after_series = match short_cyc(u64::from_le_bytes(window)).1 {
                2 => Some(skim_series::<2>(rest, ticks, counts)),
                3 => Some(skim_series::<3>(rest, ticks, counts)),
                _ => (window[0] == MTC).then(|| skim_series::<0>(rest, ticks, counts)),
            };
            // What ends a series is usually the CYC before a PIP.
            rest = after_series.map_or(rest, |rest| skim_cyc_and_mtc(rest, ticks, counts));
        }
        if rest.len() == before {
            break;
        }
    }
    bytes.len() - rest.len()
}

/// Takes up to eight.
#[inline]
fn skim_pads<'a>(rest: &'a [u8], counts: &mut Counts) -> &'a [u8] {
    let Some(&window) = rest.first_chunk() else { return rest };
    let pads = u64::from_le_bytes(window).trailing_zeros() as usize / 8;
    counts.record(Kind::Pad, pads as u64);
    &rest[pads..]
}

#[inline]
fn skim_branches<'a>(mut rest: &'a [u8], counts: &mut Counts) -> &'a [u8] {
    let (mut singles, mut pads) = (0, 0);
    while let Some(window @ &[a, b, c, d, e, f, g, h, ..]) = rest.first_chunk::<WINDOW>() {
        let word = u64::from_le_bytes([a, b, c, d, e, f, g, h]);
        // Every even byte but the escape is a whole packet: a PAD if zero, and otherwise a TNT.
        let others = (word & LOW_BITS) | zero_bytes(word ^ (LOW_BITS * u64::from(ESCAPE)));
        let leading = others.trailing_zeros() as usize / 8;
        let before_others = others.wrapping_sub(1) & !others;
        singles += leading as u64;
        pads += count_marks(zero_bytes(word) & before_others);

        let (kind, length) = COUNTED[usize::from(window[leading])];
        rest = &rest[leading..];
        if length != 0 {
            counts.record(kind, 1);
            rest = &rest[usize::from(length)..];
        } else if leading < 8 {
            break;
        }
    }
    counts.record(Kind::Tnt, singles - pads);
    counts.record(Kind::Pad, pads);
    rest
}

/// Takes a series of consecutive MTCs, each after a CYC of `CYC_LENGTH` bytes: the bulk of a
/// `branch=0` trace. As the stride is constant, no load waits for the one before.
#[inline(always)]
fn skim_series<'a, const CYC_LENGTH: usize>(
    mut rest: &'a [u8],
    ticks: &mut Ticks,
    counts: &mut Counts,
) -> &'a [u8] {
    let Some(ctc) = ticks.next_ctc() else { return rest };
    let (mask, pattern) = CYC_FORMS[CYC_LENGTH];
    let mask = mask | 0xffff << (8 * CYC_LENGTH);
    let mut expected = pattern | u64::from(u16::from_le_bytes([MTC, ctc])) << (8 * CYC_LENGTH);
    let (mut mtcs, mut cycles, mut last_cycles) = (0, 0, 0);
    while let Some(&window) = rest.first_chunk() {
        let word = u64::from_le_bytes(window);
        if (word ^ expected) & mask != 0 {
            break;
        }
        // What it carries out of the MTC's payload is masked.
        expected = expected.wrapping_add(1 << (8 * CYC_LENGTH + 8));
        last_cycles = cyc_count(word, CYC_LENGTH);
        cycles += last_cycles;
        mtcs += 1;
        rest = &rest[CYC_LENGTH + 2..];
    }
    ticks.add_series(mtcs, cycles, last_cycles);
    counts.record(Kind::Cyc, if CYC_LENGTH == 0 { 0 } else { mtcs });
    counts.record(Kind::Mtc, mtcs);
    rest
}

/// Takes a CYC if one is next, and then an MTC if one is next.
#[inline(always)]
fn skim_cyc_and_mtc<'a>(rest: &'a [u8], ticks: &mut Ticks, counts: &mut Counts) -> &'a [u8] {
    let Some(&window) = rest.first_chunk() else { return rest };
    let word = u64::from_le_bytes(window);
    let (cycles, length) = short_cyc(word);
    ticks.add_cycles(cycles);
    counts.record(Kind::Cyc, u64::from(length != 0));
    let [MTC, ctc, ..] = (word >> (8 * length)).to_le_bytes() else { return &rest[length..] };
    ticks.add_mtc(ctc);
    counts.record(Kind::Mtc, 1);
    &rest[length + 2..]
}

/// The count and the length of the CYC of up to three bytes that `word` starts with, or zeros.
#[inline]
fn short_cyc(word: u64) -> (u64, usize) {
    let is_of = |length: usize| word & CYC_FORMS[length].0 == CYC_FORMS[length].1;
    if is_of(2) {
        (cyc_count(word, 2), 2)
    } else if is_of(1) {
        (cyc_count(word, 1), 1)
    } else if is_of(3) {
        (cyc_count(word, 3), 3)
    } else {
        (0, 0)
    }
}

#[inline]
fn cyc_count(word: u64, length: usize) -> u64 {
    let packet = word & ((1 << (8 * length)) - 1);
    (packet >> 3 & 0x1f) | (packet >> 4 & 0x7f << 5) | (packet >> 5 & 0x7f << 12)
}

/// Marks each zero byte with its high bit.
#[inline]
fn zero_bytes(word: u64) -> u64 {
    !(((word & !HIGH_BITS) + !HIGH_BITS) | word) & HIGH_BITS
}

/// Counts marked bytes by summing them into the top one, as baseline x86-64 lacks POPCNT.
#[inline]
fn count_marks(marks: u64) -> u64 {
    (marks >> 7).wrapping_mul(LOW_BITS) >> 56
}
