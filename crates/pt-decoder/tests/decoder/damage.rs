//! Splits and damage, at random.

use fastrand::Rng;
use pt_decoder::{Clocks, Decoder, GuestClock, PacketDecoder};

use crate::read;
use crate::support::cpu::{CLOCKS, Cpu, OVF, PSB};
use crate::support::perf_data::PerfData;
use crate::support::{decode, decode_with};

fn varied_trace(rng: &mut Rng) -> Vec<u8> {
    let mut cpu = Cpu::start(1 << 40);
    cpu.vmcs(0x7000).run_vcpu(rng, 10, 2000);
    cpu.emit(OVF).run(3000).psb().run_branches(rng, 200);
    cpu.psb().run_vcpu(rng, 10, 2000);
    cpu.trace
}

fn damage(rng: &mut Rng, bytes: &mut Vec<u8>) {
    for _ in 0..rng.usize(1..12) {
        let at = rng.usize(..bytes.len() - 8);
        match rng.u8(..6) {
            0 => bytes[at..at + 8].fill(0xff),
            1 => bytes[at..at + 8].fill(0),
            2 => _ = bytes.splice(at..at, PSB.iter().copied()),
            3 => _ = bytes.remove(at),
            _ => bytes[at] = rng.u8(..),
        }
    }
}

fn random_slices<'a>(rng: &mut Rng, mut bytes: &'a [u8]) -> Vec<&'a [u8]> {
    let mut slices = Vec::new();
    while !bytes.is_empty() {
        slices.extend(bytes.split_off(..rng.usize(..50).min(bytes.len())));
    }
    slices
}

#[test]
fn a_ring_may_wrap_at_any_byte() {
    let trace = varied_trace(&mut Rng::with_seed(1));
    let whole = decode(CLOCKS, [&trace[..]]);
    assert!(whole.0.len() > 20 && whole.1.errors() == 0 && whole.1.overflows() == 1);
    for wrap in 0..=trace.len() {
        assert_eq!(decode(CLOCKS, [&trace[..wrap], &trace[wrap..]]), whole, "at {wrap}");
    }
}

/// Single bytes never reach the fast path, so this also checks it against the plain one.
#[test]
fn any_split_of_a_damaged_trace_gives_the_same_result() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..500 {
        let mut trace = varied_trace(&mut rng);
        damage(&mut rng, &mut trace);
        let whole = decode(CLOCKS, [&trace[..]]);
        assert_eq!(decode(CLOCKS, trace.chunks(1)), whole);
        assert_eq!(decode(CLOCKS, random_slices(&mut rng, &trace)), whole);
    }
}

#[test]
fn the_fast_path_agrees_with_the_plain_one_on_every_pair_of_bytes() {
    for pair in 0..=u16::MAX {
        let trace = [PSB, &pair.to_le_bytes(), &[0x58, 0x59, 0x04], &[0; 20]].concat();
        let mut plain = PacketDecoder::new();
        plain.feed(&trace, |_, _| ());
        assert_eq!(&decode(CLOCKS, [&trace[..]]).1, plain.counts(), "{pair:#x}");
    }
}

#[test]
fn time_never_goes_back_whatever_the_packets_and_the_clocks() {
    let opcodes: [(&[u8], usize); 12] = [
        (PSB, 0),
        (OVF, 0),
        (&[0x02, 0x23], 0),
        (&[0x19], 7),
        (&[0x59], 1),
        (&[0x02, 0x43], 6),
        (&[0x02, 0xc8], 5),
        (&[0x02, 0x03], 2),
        (&[0x02, 0x73], 4),
        (&[0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xfe], 0),
        (&[0x0b], 0),
        (&[], 1),
    ];
    let mut rng = Rng::with_seed(3);
    let mut runs_seen = 0;
    for _ in 0..2000 {
        let mut extreme = || [0, 1, u64::MAX, rng.u64(..), rng.u64(..16)][rng.usize(..5)];
        let mut decoder = Decoder::new(Clocks {
            mtc_period: extreme().to_le_bytes()[0],
            tsc_ctc_numerator: (extreme() & 0xffff_ffff).try_into().unwrap(),
            tsc_ctc_denominator: (extreme() & 0xffff_ffff).try_into().unwrap(),
            max_nonturbo_ratio: extreme().to_le_bytes()[0],
        });
        decoder.set_reference_tsc(extreme());
        if extreme() > 1 {
            decoder.set_guest_clock(None, GuestClock { offset: extreme(), multiplier: extreme() });
        }
        let mut trace = Vec::new();
        for _ in 0..200 {
            let (opcode, payload) = opcodes[rng.usize(..opcodes.len())];
            trace.extend(opcode);
            trace.extend(&rng.u64(..).to_le_bytes()[..payload]);
            trace.push(0);
        }
        let (runs, _) = decode_with(decoder, [&trace[..]]);
        assert!(runs.iter().flat_map(|run| [run.start, run.end]).is_sorted());
        runs_seen += runs.len();
    }
    assert!(runs_seen > 2000);
}

#[test]
fn a_damaged_file_gives_ordered_runs_or_an_error_with_a_remedy() {
    let mut rng = Rng::with_seed(4);
    let trace = varied_trace(&mut rng);
    let mut data = PerfData::new(true);
    data.chunk(1, 0, &trace[..99]).ring_full(1, 200).chunk(0, 0, &trace[..99]).chunk(
        1,
        99,
        &trace[99..],
    );
    for round in 0..4000 {
        let mut file = if round % 2 == 0 { data.file_form() } else { data.pipe_form() };
        damage(&mut rng, &mut file);
        match read(&file) {
            Ok((runs, _)) => assert!(runs.is_sorted_by_key(|(_, run)| run.start)),
            Err(error) => assert!(error.remedy().is_some()),
        }
    }
}
