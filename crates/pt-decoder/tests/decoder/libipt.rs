use fastrand::Rng;
use pt_decoder::{Clocks, Kind, PacketDecoder};

use crate::support::cpu::{CLOCKS, Cpu};
use crate::support::decode;
use crate::support::oracle::{Oracle, describe, switches};

/// Debian's libipt predates these.
const TOO_NEW: [Kind; 6] = [Kind::Bbp, Kind::Bip, Kind::Bep, Kind::Cfe, Kind::Evd, Kind::Trig];

fn random_packet(rng: &mut Rng, kind: Kind) -> String {
    let (a, b) = match kind {
        Kind::Tip | Kind::TipPge | Kind::TipPgd | Kind::Fup => {
            (rng.u64(..), [0, 1, 2, 3, 4, 6][rng.usize(..6)])
        }
        Kind::Tnt => {
            let branches = if rng.bool() { rng.u64(1..7) } else { rng.u64(7..48) };
            (rng.u64(..1 << branches), branches)
        }
        Kind::Pip => (rng.u64(..1 << 47) << 5, rng.u64(..2)),
        Kind::Vmcs => (rng.u64(..1 << 40) << 12, 0),
        Kind::Tma => (rng.u64(..1 << 16), rng.u64(..1 << 9)),
        Kind::Cyc => (rng.u64(..) >> rng.u32(3..64), 0),
        Kind::Mode | Kind::ExStop => (rng.u64(..2), 0),
        _ => (rng.u64(..1 << 32) << rng.u32(..24), rng.u64(..4)),
    };
    format!("{} {a} {b}\n", kind.name())
}

/// Has libipt's encoder write the packets of the model.
fn encode(oracle: &Oracle, cpu: &Cpu) -> Vec<u8> {
    let mut script = String::new();
    PacketDecoder::new().feed(&cpu.trace, |_, packet| script += &(describe(packet) + "\n"));
    oracle.run("encode", script.as_bytes())
}

#[test]
#[ignore = "needs libipt-dev"]
fn packets_equal_libipts_on_random_streams_from_its_encoder() {
    let (oracle, mut rng) = (Oracle::build().unwrap(), Rng::with_seed(1));
    let kinds: Vec<_> = Kind::ALL.iter().copied().filter(|kind| !TOO_NEW.contains(kind)).collect();
    let mut script = String::from("PSB 0 0\nPSBEND 0 0\n");
    for _ in 0..50_000 {
        let kind = kinds[rng.usize(..kinds.len())];
        script += &random_packet(&mut rng, kind);
    }
    let trace = oracle.run("encode", script.as_bytes());
    oracle.assert_same_packets(&trace);
    let (_, counts) = decode(CLOCKS, [&trace[..]]);
    assert_eq!(counts.total(), 50_002);
    assert!(kinds.iter().all(|&kind| counts.of(kind) > 1000));
}

/// Asserts that the times of all switches are within `percent` of an MTC period of libipt's.
fn compare_times(emits_cyc: bool, percent: u64) {
    let (oracle, mut rng) = (Oracle::build().unwrap(), Rng::with_seed(2));
    for mtc_period in [0, 3, 6, 9, 12] {
        let period = 100 << mtc_period;
        let mut cpu = Cpu::idle(Clocks { mtc_period, ..CLOCKS }, rng.u64(..1 << 50));
        (cpu.emits_cyc, cpu.core_ratio) = (emits_cyc, rng.u8(24..50));
        cpu.psb().run_vcpu(&mut rng, 2000, 10 * period);
        let trace = encode(&oracle, &cpu);
        let ours = switches(&decode(cpu.clocks, [&trace[..]]).0);
        let theirs = oracle.switches(cpu.clocks, &trace);
        assert_eq!((ours.len(), theirs.len()), (2001, 2001));
        // libipt keeps the rate of cycles to eight binary places, and rounds down at each CYC.
        let tolerance = period * percent / 100 + if emits_cyc { 4 } else { 0 };
        for (ours, theirs) in ours.iter().zip(theirs) {
            let close = ours.0 == theirs.0 && ours.1.abs_diff(theirs.1) <= tolerance;
            assert!(close, "{ours:?} against {theirs:?} with period {mtc_period}");
        }
    }
}

#[test]
#[ignore = "needs libipt-dev"]
fn times_from_mtc_equal_libipts() {
    compare_times(false, 0);
}

#[test]
#[ignore = "needs libipt-dev"]
fn times_from_cyc_are_within_a_hundredth_of_an_mtc_period_of_libipts() {
    compare_times(true, 1);
}
