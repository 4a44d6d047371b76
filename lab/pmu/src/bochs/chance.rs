//! What a seeded machine does between instructions: late NMIs, SMIs and flags in GLOBAL_STATUS.

use std::ffi::c_uint;

use fastrand::Rng;

use super::cpu::Cpu;
use super::{with_cpu, with_machine, zen};

/// When a CPU is next disturbed, in the ticks that it has executed.
pub struct Alarms {
    /// The earlier of the two below, so that each tick needs one comparison.
    pub next: u64,
    nmi: Option<u64>,
    disturbance: u64,
}

impl Alarms {
    pub const NONE: Self = Self { next: u64::MAX, nmi: None, disturbance: u64::MAX };

    pub fn set_disturbance(&mut self, tick: u64) {
        self.disturbance = tick;
        self.set_nmi(self.nmi);
    }

    fn set_nmi(&mut self, tick: Option<u64>) {
        self.nmi = tick;
        self.next = self.disturbance.min(tick.unwrap_or(u64::MAX));
    }
}

/// A PMI has reached the local APIC.
pub fn signal_pmi(cpu: Cpu) {
    if !cpu.accept_pmi(zen().is_none()) {
        return;
    }
    let delayed = with_cpu(cpu.id(), |state| {
        let delay = state.pmu.variation().map_or(0, |variation| variation.nmi_delay());
        if delay > 0 && state.alarms.nmi.is_none() {
            state.alarms.set_nmi(Some(cpu.executed() + delay));
        }
        delay > 0
    });
    if !delayed {
        cpu.deliver_nmi();
    }
}

/// Delivers an NMI that is on its way, if it is due by this tick.
pub fn deliver_nmi_by(cpu: Cpu, tick: u64) {
    let is_due = with_cpu(cpu.id(), |state| {
        let is_due = state.alarms.nmi.is_some_and(|due| due <= tick);
        if is_due {
            state.alarms.set_nmi(None);
        }
        is_due
    });
    if is_due {
        cpu.deliver_nmi();
    }
}

#[cold]
pub fn ring(cpu: Cpu) {
    let now = cpu.executed();
    deliver_nmi_by(cpu, now);
    let pmi = with_cpu(cpu.id(), |state| match state.pmu.variation() {
        Some(variation) if state.alarms.disturbance <= now => {
            state.alarms.set_disturbance(now + variation.gap());
            let disturbance = variation.disturbance();
            state.pmu.suffer(disturbance, cpu.in_user_mode())
        }
        _ => false,
    });
    if pmi {
        signal_pmi(cpu);
    }
}

/// Stands in for the C library's, through which Bochs seeds RDRAND from the time of day. A run
/// could not be replayed otherwise.
#[unsafe(no_mangle)]
extern "C" fn srand(time_of_day: c_uint) {
    unsafe extern "C" {
        safe fn srandom(seed: c_uint);
    }
    let seed = with_machine(|machine| machine.seed);
    srandom(seed.map_or(time_of_day, |seed| Rng::with_seed(seed).u32(..)));
}
