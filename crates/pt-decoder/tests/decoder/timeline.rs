use fastrand::Rng;
use pt_decoder::{Clocks, Decoder};

use crate::support::cpu::{CLOCKS, Cpu, OVF};
use crate::support::decode_with;
use crate::support::oracle::switches;
use crate::{runs_of, spans};

/// The start of an MTC period, which is 800 ticks long.
const T0: u64 = 800 << 30;

#[test]
fn a_run_ends_when_cr3_the_mode_or_the_vmcs_changes() {
    let mut cpu = Cpu::start(T0);
    cpu.run(1000).pip(0x1800, false).run(1000).pip(0x2000, false);
    cpu.run(500).vmcs(0x7000).run(100).pip(0x2000, true).run(50).vmcs(0x7000).run(50).cyc();
    let runs = runs_of(&cpu);
    let expected =
        [(0x1000, 0, 2000), (0x2000, 2000, 2500), (0x2000, 2500, 2600), (0x2000, 2600, 2700)];
    assert_eq!(spans(&runs, T0), expected);
    let modes: Vec<_> = runs.iter().map(|run| (run.non_root, run.vmcs)).collect();
    assert_eq!(modes, [(false, None), (false, None), (false, Some(0x7000)), (true, Some(0x7000))]);
    assert!(runs.iter().all(|run| run.cycles == Some(2 * (run.end - run.start))));
}

#[test]
fn estimates_are_within_two_ticks_for_every_mtc_period_and_ratio() {
    let mut rng = Rng::with_seed(1);
    for mtc_period in 0..=15 {
        let (tsc_ctc_numerator, tsc_ctc_denominator) = [(100, 1), (250, 3)][rng.usize(..2)];
        let clocks = Clocks { mtc_period, tsc_ctc_numerator, tsc_ctc_denominator, ..CLOCKS };
        let mut cpu = Cpu::idle(clocks, T0 + rng.u64(..1 << 32));
        cpu.core_ratio = rng.u8(24..50);
        let truth = cpu.psb().run_vcpu(&mut rng, 200, 500 << mtc_period);
        let found = switches(&runs_of(&cpu));
        assert_eq!(found.len(), 1 + truth.len());
        for ((_, estimate), time) in found[1..].iter().zip(truth) {
            assert!(estimate.abs_diff(time) <= 2, "{estimate} for {time} with {clocks:?}");
        }
    }
}

#[test]
fn without_cyc_time_moves_by_mtc_and_there_are_no_cycles() {
    let mut cpu = Cpu::idle(CLOCKS, T0 + 123);
    cpu.emits_cyc = false;
    cpu.psb().run(300 * 800).pip(0x2000, false).run(800);
    let runs = runs_of(&cpu);
    assert_eq!(spans(&runs, T0), [(0x1000, 123, 300 * 800), (0x2000, 300 * 800, 301 * 800)]);
    assert!(runs.iter().all(|run| run.cycles.is_none()));
}

#[test]
fn without_the_nonturbo_ratio_the_rate_of_cycles_is_measured() {
    let mut cpu = Cpu::start(T0);
    cpu.run(2000).cyc().clocks.max_nonturbo_ratio = 0;
    assert_eq!(spans(&runs_of(&cpu), T0), [(0x1000, 0, 2000)]);
}

#[test]
fn without_clocks_time_moves_by_the_tsc_of_each_psb() {
    let mut cpu = Cpu::start(T0);
    cpu.run(90_000).psb().run(500).pip(0x2000, false).run(9500).psb().clocks = Clocks::default();
    assert_eq!(spans(&runs_of(&cpu), T0), [(0x1000, 0, 90_000), (0x2000, 90_000, 100_000)]);
}

#[test]
fn a_periodic_psb_does_not_split_a_run() {
    for emits_cyc in [false, true] {
        let mut cpu = Cpu::start(T0);
        cpu.emits_cyc = emits_cyc;
        cpu.run(7999).psb().run(8001);
        assert_eq!(spans(&runs_of(&cpu), T0), [(0x1000, 0, 16_000)]);
    }
}

#[test]
fn a_pause_is_in_no_run_however_tracing_restarts() {
    let restarts: [fn(&mut Cpu) -> &mut Cpu; 4] =
        [Cpu::timestamp, Cpu::psb, |cpu| cpu.mtc().timestamp(), |cpu| cpu.mtc().psb()];
    for (restart, pause) in restarts.iter().flat_map(|r| [(r, 7000), (r, 80_000_600)]) {
        let mut cpu = Cpu::start(T0);
        restart(cpu.run(1000).pause(pause)).run(500).cyc();
        let runs = runs_of(&cpu);
        assert_eq!(spans(&runs, T0), [(0x1000, 0, 1000), (0x1000, 1000 + pause, 1500 + pause)]);
        assert_eq!((runs[0].cycles, runs[1].cycles), (Some(2000), Some(1000)));
    }
}

#[test]
fn time_from_an_overflow_to_the_next_timestamp_belongs_to_nobody() {
    let mut cpu = Cpu::start(T0);
    cpu.run(1000).cyc().pause(4000).emit(OVF).run(100).pip(0x2000, false).run(9900).cyc();
    assert_eq!(spans(&runs_of(&cpu), T0), [(0x1000, 0, 1000), (0x2000, 5600, 15_000)]);
}

#[test]
fn an_overflow_may_end_a_psb() {
    let mut cpu = Cpu::start(T0);
    cpu.run(1000).psb();
    cpu.trace.truncate(cpu.trace.len() - 2);
    cpu.emit(OVF).run(1000).pip(0x2000, false);
    assert_eq!(
        spans(&runs_of(&cpu), T0),
        [(0x1000, 0, 1000), (0x1000, 1600, 2000), (0x2000, 2000, 2000)]
    );
}

#[test]
fn after_a_gap_nothing_counts_until_a_psb() {
    let (mut cpu, mut decoder, mut runs) = (Cpu::start(T0), Decoder::new(CLOCKS), Vec::new());
    decoder.feed(&std::mem::take(&mut cpu.run(1000).cyc().trace), |run| runs.push(run));
    decoder.mark_gap(|run| runs.push(run));
    cpu.run(100).pip(0x2000, false).run(100).psb().run(100).cyc();
    runs.extend(decode_with(decoder, [&cpu.trace[..]]).0);
    assert_eq!(spans(&runs, T0), [(0x1000, 0, 1000), (0x2000, 1200, 1300)]);
}

#[test]
fn decoding_goes_on_after_finish() {
    let (mut cpu, mut decoder, mut runs) = (Cpu::start(T0), Decoder::new(CLOCKS), Vec::new());
    decoder.feed(&std::mem::take(&mut cpu.run(1000).cyc().trace), |run| runs.push(run));
    decoder.finish(|run| runs.push(run));
    decoder.finish(|run| runs.push(run));
    cpu.pause(100).timestamp().run(100).cyc();
    runs.extend(decode_with(decoder, [&cpu.trace[..]]).0);
    assert_eq!(spans(&runs, T0), [(0x1000, 0, 1000), (0x1000, 1100, 1200)]);
}

#[test]
fn the_reference_supplies_the_high_bits_across_their_carry() {
    let origin = (2 << 56) - 1000;
    for reference in [origin - (1 << 50), origin + (1 << 50)] {
        let mut cpu = Cpu::start(origin);
        cpu.run(5000).psb().run(1000).cyc();
        let mut decoder = Decoder::new(CLOCKS);
        decoder.set_reference_tsc(reference);
        assert_eq!(spans(&decode_with(decoder, [&cpu.trace[..]]).0, origin), [(0x1000, 0, 6000)]);
    }
}

#[test]
fn garbage_that_starts_like_a_tsc_does_not_stop_time() {
    let mut cpu = Cpu::start(T0);
    cpu.run(1000).cyc().emit(&[0x19, 9, 9, 9, 9, 9, 9, 9, 0x05]).run(1000).psb().run(1000).cyc();
    assert_eq!(spans(&runs_of(&cpu), T0), [(0x1000, 0, 1000), (0x1000, 2000, 3000)]);
}
