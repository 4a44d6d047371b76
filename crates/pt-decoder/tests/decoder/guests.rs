use pt_decoder::{Decoder, GuestClock};

use crate::support::cpu::{CLOCKS, Cpu};
use crate::support::decode_with;
use crate::{runs_of, spans};

const T0: u64 = 800 << 30;
const VMCS: u64 = 0x7000;
const BEHIND: GuestClock = GuestClock::with_offset((1u64 << 39).wrapping_neg());
const AHEAD_AND_FAST: GuestClock = GuestClock { offset: 0x0123 << 48, multiplier: 3 << 47 };

/// A guest that is interrupted by a PSB+, sleeps for 50,000 ticks, and exits.
fn sleepy_guest(clock: GuestClock, origin: u64, pip_before_tsc: bool) -> Cpu {
    let mut cpu = Cpu::idle(CLOCKS, origin);
    (cpu.guest_clock, cpu.pip_before_tsc) = (clock, pip_before_tsc);
    cpu.psb().vmcs(VMCS).pip(0x2000, true).run(3000).psb().run(3000).pause(50_000).timestamp();
    cpu.run(1000).pip(0x1000, false).run(1000).psb();
    cpu
}

const AWAKE: [(u64, u64, u64); 3] =
    [(0x2000, 0, 6000), (0x2000, 56_000, 57_000), (0x1000, 57_000, 58_000)];

#[test]
fn a_given_offset_and_multiplier_are_undone_whichever_of_tsc_and_pip_is_first() {
    for (clock, origin) in [(BEHIND, T0), (AHEAD_AND_FAST, T0), (AHEAD_AND_FAST, T0 + (1 << 57))] {
        for (vmcs, pip_before_tsc) in [(None, false), (Some(VMCS), false), (Some(VMCS), true)] {
            let mut decoder = Decoder::new(CLOCKS);
            decoder.set_reference_tsc(origin);
            decoder.set_guest_clock(None, GuestClock::with_offset(12_345));
            decoder.set_guest_clock(vmcs, clock);
            let cpu = sleepy_guest(clock, origin, pip_before_tsc);
            let (runs, _) = decode_with(decoder, [&cpu.trace[..]]);
            assert_eq!(spans(&runs, origin)[2..], AWAKE);
        }
    }
}

#[test]
fn an_unknown_offset_is_learnt_and_then_measures_sleep() {
    for offset in [BEHIND.offset, AHEAD_AND_FAST.offset] {
        let cpu = sleepy_guest(GuestClock::with_offset(offset), T0, false);
        assert_eq!(spans(&runs_of(&cpu), T0)[2..], AWAKE);
    }
}

#[test]
fn each_vmcs_has_its_own_learnt_offset() {
    let mut cpu = Cpu::start(T0);
    for sleep in [0, 50_000] {
        for guest in 1..=3 {
            cpu.guest_clock = GuestClock::with_offset(guest << 44);
            cpu.vmcs(guest << 12).pip(0x2000, true).run(1000).pause(sleep).timestamp();
            cpu.run(1000).pip(0x1000, false);
        }
    }
    assert_eq!(runs_of(&cpu).last().unwrap().end, cpu.now);
}

#[test]
fn time_does_not_jump_when_an_unknown_clock_is_scaled_or_set() {
    let mut cpu = Cpu::start(T0);
    cpu.pip(0x2000, true);
    for clock in [AHEAD_AND_FAST, AHEAD_AND_FAST, BEHIND, AHEAD_AND_FAST] {
        cpu.guest_clock = clock;
        cpu.run(100_000).psb();
    }
    assert_eq!(spans(&runs_of(&cpu), T0)[1..], [(0x2000, 0, 400_000)]);
}

#[test]
fn a_trace_that_starts_in_a_guest_far_ahead_waits_for_the_hosts_time() {
    let mut cpu = Cpu::idle(CLOCKS, T0);
    cpu.guest_clock = GuestClock::with_offset(1 << 52);
    cpu.pip(0x2000, true).psb().run(1000).pip(0x1000, false).run(1000).psb().run(1000).cyc();
    let mut decoder = Decoder::new(CLOCKS);
    decoder.set_reference_tsc(T0);
    assert_eq!(spans(&decode_with(decoder, [&cpu.trace[..]]).0, T0), [(0x1000, 2000, 3000)]);
}
