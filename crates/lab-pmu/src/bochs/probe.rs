//! The emulator's end of [`lab_probe`].

use lab_probe::{ADDRESS, ALL_EXITS, CLOSE_PROFILE, MSR_ACCESSES, OPEN_PROFILE};

use super::binary::fill_callback;
use super::cpu::Cpu;
use super::{CpuState, Machine, profile, with_machine};

pub fn install() {
    // SAFETY: the hook's parameters are as the mangled name says.
    unsafe { fill_callback(c"_Z22bx_instr_prefetch_hintjjjm", prefetch as _) };
}

extern "C" fn prefetch(id: u32, _hint: u32, _segment: u32, address: u64) {
    if address == ADDRESS {
        let cpu = Cpu::from_id(id);
        cpu.set_edx_eax(with_machine(|machine| answer(machine, cpu.ecx())));
    }
}

fn answer(machine: &mut Machine, request: u32) -> u64 {
    let total = |count: &dyn Fn(&CpuState) -> u64| machine.cpus.iter().map(count).sum();
    match request {
        ALL_EXITS => return total(&|cpu| cpu.exits.iter().sum()),
        MSR_ACCESSES => return total(&|cpu| cpu.msr_accesses),
        OPEN_PROFILE => machine.profile = profile::Profile::open(),
        CLOSE_PROFILE => machine.profile.take().into_iter().for_each(profile::Profile::close),
        reason => return total(&|cpu| cpu.exits.get(reason as usize).copied().unwrap_or(0)),
    }
    0
}
