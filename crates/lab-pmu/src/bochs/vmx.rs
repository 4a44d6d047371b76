//! The parts of VM entry and exit that Bochs leaves out, and a count of the exits.

use x86::vmx::vmcs::control::{self, EntryControls, ExitControls, PinbasedControls};
use x86::vmx::vmcs::{guest, host};

use super::binary::{Function, fill_callback};
use super::cpu::{Cpu, EXTERNAL_INTERRUPTS, NMI, VIRTUAL_NMI};
use super::{die, with_cpu, with_machine};
use crate::model::Register;

/// More than the highest basic exit reason.
pub const EXIT_REASONS: usize = 128;

/// A prefetch of this address, which is not canonical and so does nothing on a real CPU, loads
/// EDX:EAX with the machine's number of VM exits for the basic reason in ECX, or for all reasons
/// if ECX is none. It works in any ring and causes no exit, so a guest can observe its hypervisor
/// without that hypervisor's help.
const EXIT_PROBE_ADDRESS: u64 = 0x4c41_4245_5849_5453;

// SAFETY: the signature is that of the mangled name, with `this` first.
static INJECT_EVENTS: Function<extern "C" fn(Cpu)> =
    unsafe { Function::new(c"_ZN8BX_CPU_C19VMenterInjectEventsEv") };
// SAFETY: as above.
static LOAD_HOST_STATE: Function<extern "C" fn(Cpu)> =
    unsafe { Function::new(c"_ZN8BX_CPU_C19VMexitLoadHostStateEv") };

pub fn install() {
    INJECT_EVENTS.detour(finish_entry);
    LOAD_HOST_STATE.detour(load_host_state);
    // SAFETY: each hook's parameters begin as its mangled name says.
    unsafe {
        fill_callback(c"_Z15bx_instr_vmexitjjm", count_exit as _);
        fill_callback(c"_Z22bx_instr_prefetch_hintjjjm", answer_probe as _);
    }
}

/// Hardware fails the VM entry on a reserved bit. It is too late for that here, and no correct
/// hypervisor gets this far, so the machine stops.
fn load_global_ctrl(cpu: Cpu, field: u32) {
    let value = cpu.vmread64(field);
    if with_cpu(cpu.id(), |state| state.pmu.write(Register::GlobalCtrl, value)).is_err() {
        die(format!("VMCS field {field:#x} holds reserved GLOBAL_CTRL bits: {value:#x}"));
    }
}

extern "C" fn finish_entry(cpu: Cpu) {
    const BLOCKING_BY_NMI: u32 = 1 << 3;

    if cpu.vmread32(control::VMENTRY_CONTROLS) & EntryControls::LOAD_IA32_PERF_GLOBAL_CTRL.bits()
        != 0
    {
        load_global_ctrl(cpu, guest::IA32_PERF_GLOBAL_CTRL_FULL);
    }

    // After an entry the interruptibility field alone says what is blocked: virtual NMIs if those
    // are on, else real ones. Bochs sets that blocking but never clears what was there before.
    let pin_controls =
        PinbasedControls::from_bits_truncate(cpu.vmread32(control::PINBASED_EXEC_CONTROLS));
    let virtual_nmis = pin_controls.contains(PinbasedControls::VIRTUAL_NMIS);
    let blocked =
        match (cpu.vmread32(guest::INTERRUPTIBILITY_STATE) & BLOCKING_BY_NMI != 0, virtual_nmis) {
            (false, _) => 0,
            (true, false) => NMI,
            (true, true) => VIRTUAL_NMI,
        };
    cpu.unmask_events((NMI | VIRTUAL_NMI) & !blocked);

    // With this control the guest's RFLAGS.IF does not hold interrupts back. Bochs knows that of a
    // guest that clears the flag, but not of one that is entered with it clear.
    if pin_controls.contains(PinbasedControls::EXTERNAL_INTERRUPT_EXITING) {
        cpu.unmask_events(EXTERNAL_INTERRUPTS);
    }

    INJECT_EVENTS.original()(cpu);
}

extern "C" fn load_host_state(cpu: Cpu) {
    if cpu.vmread32(control::VMEXIT_CONTROLS) & ExitControls::LOAD_IA32_PERF_GLOBAL_CTRL.bits() != 0
    {
        load_global_ctrl(cpu, host::IA32_PERF_GLOBAL_CTRL_FULL);
    }
    LOAD_HOST_STATE.original()(cpu);
}

extern "C" fn count_exit(id: u32, reason: u32) {
    with_cpu(id, |state| state.exits[(reason & 0xffff) as usize] += 1);
}

extern "C" fn answer_probe(id: u32, _hint: u32, _segment: u32, address: u64) {
    if address != EXIT_PROBE_ADDRESS {
        return;
    }
    let cpu = Cpu::from_id(id);
    let reason = cpu.ecx() as usize;
    let count = |exits: &[u64]| exits.get(reason).copied().unwrap_or_else(|| exits.iter().sum());
    cpu.set_edx_eax(with_machine(|machine| {
        machine.cpus.iter().map(|state| count(&state.exits)).sum()
    }));
}
