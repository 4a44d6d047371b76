//! Runs PEBS assists, between two instructions and through the CPU's own paging and EPT.

use super::binary::Function;
use super::cpu::Cpu;
use super::with_cpu;
use crate::model::{LinearMemory, Retirement, Tick};

// SAFETY: the signature is that of the mangled name, with `this` first.
static READ: Function<extern "C" fn(Cpu, u64) -> u64> =
    unsafe { Function::new(c"_ZN8BX_CPU_C17system_read_qwordEm") };
// SAFETY: as above.
static WRITE: Function<extern "C" fn(Cpu, u64, u64)> =
    unsafe { Function::new(c"_ZN8BX_CPU_C18system_write_qwordEmm") };

pub fn resolve() {
    READ.resolve();
    WRITE.resolve();
}

/// A fault or an EPT violation leaves by `longjmp`, and is reported on the next instruction.
impl LinearMemory for Cpu {
    fn read(&mut self, address: u64) -> u64 {
        READ.original()(*self, address)
    }

    fn write(&mut self, address: u64, value: u64) {
        WRITE.original()(*self, address, value);
    }
}

/// What a record needs of a tick that has ended.
#[derive(Clone, Copy)]
pub struct Cause {
    pub tick: Tick,
    pub rip: u64,
    pub data_address: u64,
}

#[cold]
pub fn assist(mut cpu: Cpu, cause: Cause) {
    let retirement = Retirement {
        tick: cause.tick,
        eventing_ip: cause.rip,
        data_address: cause.data_address,
        tsc: cpu.visible_tsc(),
        registers: cpu.general_registers(),
        xmm: cpu.xmm_registers(),
    };
    let assist = with_cpu(cpu.id(), |state| state.pmu.begin_assist(&retirement));
    let stored = assist.store(&mut cpu);
    with_cpu(cpu.id(), |state| state.pmu.end_assist(&stored));
}
