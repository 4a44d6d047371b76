//! Tells each CPU's trace unit what happens, and passes its PMIs on.

use x86::vmx::vmcs::control::{self, PrimaryControls, SecondaryControls};

use super::cpu::Cpu;
use super::memory::Dma;
use super::with_cpu;
use crate::model::GeneralProtection;
use crate::model::trace::{Context, Event, Register, Tracer};

pub fn observe(cpu: Cpu, event: Event) {
    if with_cpu(cpu.id(), |state| state.tracer.is_on()) {
        with_tracer(cpu, |tracer, context| tracer.observe(event, context, &mut Dma));
    }
}

/// Runs before each tick while the trace is on.
#[inline(never)]
pub fn keep_time(cpu: Cpu) {
    let time = cpu.time();
    if with_cpu(cpu.id(), |state| state.tracer.is_due(time)) {
        observe(cpu, Event::Time);
    }
}

pub fn write(cpu: Cpu, register: Register, value: u64) -> Result<(), GeneralProtection> {
    with_tracer(cpu, |tracer, context| tracer.write(register, value, context, &mut Dma))
}

fn with_tracer<T>(cpu: Cpu, work: impl FnOnce(&mut Tracer, &Context) -> T) -> T {
    let context = Context {
        time: cpu.time(),
        executed: cpu.executed(),
        tsc: cpu.visible_tsc(),
        user: cpu.in_user_mode(),
        cr3: cpu.cr3(),
        vmcs: cpu.current_vmcs(),
        non_root: cpu.in_guest(),
        concealed: cpu.in_guest() && guest_is_concealed(cpu),
    };
    with_cpu(cpu.id(), |state| {
        let result = work(&mut state.tracer, &context);
        if state.tracer.take_pmi() {
            state.pmu.request_trace_pmi();
        }
        result
    })
}

fn guest_is_concealed(cpu: Cpu) -> bool {
    let primary = cpu.vmread32(control::PRIMARY_PROCBASED_EXEC_CONTROLS);
    let secondary = cpu.vmread32(control::SECONDARY_PROCBASED_EXEC_CONTROLS);
    primary & PrimaryControls::SECONDARY_CONTROLS.bits() != 0
        && secondary & SecondaryControls::CONCEAL_VMX_FROM_PT.bits() != 0
}
