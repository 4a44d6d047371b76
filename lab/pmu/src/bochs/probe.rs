//! The emulator's end of [`lab_probe`].

use lab_probe::{
    ADDRESS, ALL_EXITS, APPROACH_WRAP, CLOSE_PROFILE, IS_SEEDED, MSR_ACCESSES, OPEN_ACCOUNT,
    OPEN_PROFILE, OVERTAKE_NMI, PAUSE, READ_ACCOUNT,
};

use super::binary::fill_callback;
use super::cpu::{Cpu, EXTERNAL_INTERRUPTS};
use super::profile::Profile;
use super::{CpuState, energy, with_machine};

pub fn install() {
    // SAFETY: the hook's parameters are as the mangled name says.
    unsafe { fill_callback(c"_Z22bx_instr_prefetch_hintjjjm", prefetch as _) };
    // SAFETY: the lab sends the signal only to an emulator that it is about to kill.
    unsafe { libc::signal(libc::SIGUSR1, report_cpus as *const () as usize) };
}

/// Says where a machine that hangs is.
extern "C" fn report_cpus(_signal: libc::c_int) {
    for cpu in Cpu::all() {
        let side = if cpu.in_guest() { "a guest" } else { "the host" };
        let interrupts = if cpu.masks(EXTERNAL_INTERRUPTS) { "off" } else { "on" };
        eprintln!(
            "CPU {} is at {:#x} in {side}, with interrupts {interrupts}",
            cpu.id(),
            cpu.rip()
        );
    }
}

extern "C" fn prefetch(id: u32, _hint: u32, _segment: u32, address: u64) {
    if address == ADDRESS {
        let cpu = Cpu::from_id(id);
        cpu.set_edx_eax(answer(cpu));
    }
}

fn answer(cpu: Cpu) -> u64 {
    match cpu.ecx() {
        ALL_EXITS => return total(|state| state.exits.iter().sum()),
        MSR_ACCESSES => return total(|state| state.msr_accesses),
        OPEN_PROFILE => with_machine(|machine| machine.profile = Profile::open()),
        CLOSE_PROFILE => {
            with_machine(|machine| machine.profile.take()).into_iter().for_each(Profile::close)
        }
        OPEN_ACCOUNT => energy::open_account(cpu),
        READ_ACCOUNT => return energy::read_account(cpu),
        APPROACH_WRAP => energy::approach_wrap(cpu),
        OVERTAKE_NMI => with_machine(|machine| machine.overtakes_nmi = true),
        IS_SEEDED => return with_machine(|machine| machine.seed.is_some()).into(),
        PAUSE => {
            // SAFETY: the signal only stops this process until the lab continues it.
            unsafe { libc::raise(libc::SIGSTOP) };
        }
        reason => return total(|state| state.exits.get(reason as usize).copied().unwrap_or(0)),
    }
    0
}

fn total(count: impl Fn(&CpuState) -> u64) -> u64 {
    with_machine(|machine| machine.cpus.iter().map(count).sum())
}
