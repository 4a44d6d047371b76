//! Lets emulated software ask the emulator what it has seen.
//!
//! A prefetch of an address that is not canonical does nothing on a real CPU. Here, a prefetch of
//! [`ADDRESS`] carries out the request in ECX, and puts any answer in EDX:EAX. It works in any ring
//! and causes no exit, so a guest can observe its hypervisor without that hypervisor's help.

use super::binary::fill_callback;
use super::cpu::Cpu;
use super::{CpuState, Machine, profile, with_machine};

const ADDRESS: u64 = 0x4c41_4245_5849_5453;

/// A lower request is for the VM exits of that basic reason.
const ALL_EXITS: u32 = 0xffff;
const MSR_ACCESSES: u32 = 0x1_0000;
const OPEN_PROFILE: u32 = 0x1_0001;
const CLOSE_PROFILE: u32 = 0x1_0002;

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
