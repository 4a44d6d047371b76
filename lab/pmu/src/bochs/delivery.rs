//! Mends Bochs's delivery of NMIs and, with several CPUs, of exceptions.
//!
//! It leaves the interrupted instruction as the one in progress. A VM exit or a fault before the
//! handler's first instruction has ended would then go back there, with the handler's stack and ring.

use super::binary::Function;
use super::cpu::Cpu;
use super::with_cpu;

/// Both its vector and its kind.
const NMI: u8 = 2;

// SAFETY: the signature is that of the mangled name, with `this` first.
static INTERRUPT: Function<extern "C" fn(Cpu, u8, u32, bool, u16)> =
    unsafe { Function::new(c"_ZN8BX_CPU_C9interruptEhjbt") };

pub fn install() {
    INTERRUPT.detour(deliver);
}

extern "C" fn deliver(cpu: Cpu, vector: u8, kind: u32, has_error_code: bool, error_code: u16) {
    let note_nmi = |is_delivering: bool| {
        if cpu.in_svm_guest() {
            with_cpu(cpu.id(), |state| state.run.is_delivering_nmi = is_delivering);
        }
    };
    note_nmi(kind == NMI.into());
    INTERRUPT.original()(cpu, vector, kind, has_error_code, error_code);
    note_nmi(false);
    cpu.commit_rip();
}

/// Sends the CPU to its NMI handler, and blocks nothing.
pub fn deliver_nmi(cpu: Cpu) {
    cpu.mark_event_external();
    deliver(cpu, NMI, NMI.into(), false, 0);
}
