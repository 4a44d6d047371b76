//! The parts of VM entry and exit that Bochs leaves out, what PT and the ledger see of them,
//! and a count of the exits.

use x86::vmx::vmcs::control::{
    self, EntryControls, ExitControls, PinbasedControls, SecondaryControls,
};
use x86::vmx::vmcs::{guest, host};

use super::binary::{Function, fill_callback};
use super::cpu::{Cpu, EXTERNAL_INTERRUPTS};
use super::{die, energy, execution, trace, with_cpu, with_machine, with_pmu};
use crate::model::trace::Event;
use crate::model::{ArchLbrRegister, Register};

/// More than the highest basic exit reason.
pub const EXIT_REASONS: usize = 128;

// The controls and the field that came with Sapphire Rapids.
const LOAD_IA32_LBR_CTL: u32 = 1 << 21;
const CLEAR_IA32_LBR_CTL: u32 = 1 << 26;
const SAVE_IA32_PERF_GLOBAL_CTRL: u32 = 1 << 30;
const GUEST_IA32_LBR_CTL: u32 = 0x2816;

const LBR_CTL: Register = Register::ArchLbr(ArchLbrRegister::Control);

// SAFETY: the signature is that of the mangled name, with `this` first.
static INJECT_EVENTS: Function<extern "C" fn(Cpu)> =
    unsafe { Function::new(c"_ZN8BX_CPU_C19VMenterInjectEventsEv") };
// SAFETY: as above.
static LOAD_HOST_STATE: Function<extern "C" fn(Cpu)> =
    unsafe { Function::new(c"_ZN8BX_CPU_C19VMexitLoadHostStateEv") };
// SAFETY: as above.
static INIT_CAPABILITIES: Function<extern "C" fn(Cpu)> =
    unsafe { Function::new(c"_ZN8BX_CPU_C21init_vmx_capabilitiesEv") };
// SAFETY: as above.
static VMPTRLD: Function<extern "C" fn(Cpu, *const ())> =
    unsafe { Function::new(c"_ZN8BX_CPU_C7VMPTRLDEP15bxInstruction_c") };
// SAFETY: as above.
static HAS_FIELD: Function<extern "C" fn(Cpu, u32) -> bool> =
    unsafe { Function::new(c"_ZN8BX_CPU_C20vmcs_field_supportedEj") };

pub fn install() {
    HAS_FIELD.detour(has_field);
    INIT_CAPABILITIES.detour(init_capabilities);
    VMPTRLD.detour(load_vmcs);
    INJECT_EVENTS.detour(finish_entry);
    LOAD_HOST_STATE.detour(load_host_state);
    // SAFETY: the hook's parameters begin as the mangled name says.
    unsafe { fill_callback(c"_Z15bx_instr_vmexitjjm", begin_exit as _) };
}

fn is_recent() -> bool {
    with_machine(|machine| machine.shape.recent)
}

/// The high half of a field has the next number.
extern "C" fn has_field(cpu: Cpu, field: u32) -> bool {
    field & !1 == GUEST_IA32_LBR_CTL && is_recent() || HAS_FIELD.original()(cpu, field)
}

extern "C" fn init_capabilities(cpu: Cpu) {
    INIT_CAPABILITIES.original()(cpu);
    cpu.allow_controls(
        SecondaryControls::CONCEAL_VMX_FROM_PT.bits(),
        ExitControls::CONCEAL_VMX_FROM_PT.bits(),
        EntryControls::CONCEAL_VMX_FROM_PT.bits(),
    );
    if is_recent() {
        cpu.allow_controls(0, CLEAR_IA32_LBR_CTL, LOAD_IA32_LBR_CTL);
    } else {
        // Bochs offers this on every model.
        cpu.forbid_exit_controls(SAVE_IA32_PERF_GLOBAL_CTRL);
    }
}

extern "C" fn load_vmcs(cpu: Cpu, instruction: *const ()) {
    VMPTRLD.original()(cpu, instruction);
    if cpu.vmx_succeeded() {
        trace::observe(cpu, Event::VmcsLoad);
    }
}

/// The CPU has just changed sides.
fn report_transition(cpu: Cpu, concealed: bool) {
    // VMLAUNCH and VMRESUME end under the guest's GLOBAL_CTRL, but are not the guest's.
    with_cpu(cpu.id(), |state| state.step = None);
    energy::charge(cpu);
    trace::observe(cpu, Event::VmxTransition { concealed });
}

/// Hardware fails the VM entry on a reserved bit. It is too late for that here, and no correct
/// hypervisor gets this far, so the machine stops.
fn load(cpu: Cpu, register: Register, value: u64) {
    if with_pmu(cpu, |pmu| pmu.write(register, value)).is_err() {
        die(format!("the VMCS holds reserved bits of {register:?}: {value:#x}"));
    }
}

extern "C" fn finish_entry(cpu: Cpu) {
    with_cpu(cpu.id(), |state| state.entered = true);
    let all_controls = cpu.vmread32(control::VMENTRY_CONTROLS);
    let controls = EntryControls::from_bits_truncate(all_controls);
    if all_controls & LOAD_IA32_LBR_CTL != 0 {
        load(cpu, LBR_CTL, cpu.vmread64(GUEST_IA32_LBR_CTL));
    }
    if controls.contains(EntryControls::LOAD_IA32_PERF_GLOBAL_CTRL) {
        load(cpu, Register::GlobalCtrl, cpu.vmread64(guest::IA32_PERF_GLOBAL_CTRL_FULL));
    }
    if controls.contains(EntryControls::LOAD_DEBUG_CONTROLS) {
        load(cpu, Register::DebugCtl, cpu.vmread64(guest::IA32_DEBUGCTL_FULL));
    }

    // With this control the guest's RFLAGS.IF does not hold interrupts back. Bochs knows that of a
    // guest that clears the flag, but not of one that is entered with it clear.
    let pin_controls =
        PinbasedControls::from_bits_truncate(cpu.vmread32(control::PINBASED_EXEC_CONTROLS));
    if pin_controls.contains(PinbasedControls::EXTERNAL_INTERRUPT_EXITING) {
        cpu.unmask_events(EXTERNAL_INTERRUPTS);
    }

    report_transition(cpu, controls.contains(EntryControls::CONCEAL_VMX_FROM_PT));
    INJECT_EVENTS.original()(cpu);
}

extern "C" fn load_host_state(cpu: Cpu) {
    let all_controls = cpu.vmread32(control::VMEXIT_CONTROLS);
    let controls = ExitControls::from_bits_truncate(all_controls);
    let entered = with_cpu(cpu.id(), |state| {
        state.interrupted_at = None;
        std::mem::take(&mut state.entered)
    });
    for (is_saved, register, field) in [
        (
            controls.contains(ExitControls::SAVE_DEBUG_CONTROLS),
            Register::DebugCtl,
            guest::IA32_DEBUGCTL_FULL,
        ),
        (
            all_controls & SAVE_IA32_PERF_GLOBAL_CTRL != 0,
            Register::GlobalCtrl,
            guest::IA32_PERF_GLOBAL_CTRL_FULL,
        ),
        (true, LBR_CTL, GUEST_IA32_LBR_CTL),
    ] {
        if entered
            && is_saved
            && let Ok(value) = with_cpu(cpu.id(), |state| state.pmu.read(register))
        {
            cpu.vmwrite64(field, value);
        }
    }
    load(cpu, Register::DebugCtl, 0);
    if all_controls & CLEAR_IA32_LBR_CTL != 0 {
        load(cpu, LBR_CTL, 0);
    }
    if controls.contains(ExitControls::LOAD_IA32_PERF_GLOBAL_CTRL) {
        load(cpu, Register::GlobalCtrl, cpu.vmread64(host::IA32_PERF_GLOBAL_CTRL_FULL));
    }
    LOAD_HOST_STATE.original()(cpu);
    report_transition(cpu, controls.contains(ExitControls::CONCEAL_VMX_FROM_PT));
}

extern "C" fn begin_exit(id: u32, reason: u32) {
    /// The TPR's threshold, a virtual EOI and a write to the virtual APIC.
    const TRAP_LIKE: [u32; 3] = [43, 45, 56];

    // The instruction that causes such an exit retires first.
    if TRAP_LIKE.contains(&reason) {
        execution::finish_step(id);
    }
    // A guest that this exit wakes must give its TSC before the PIP, while it is still the guest.
    trace::observe(Cpu::from_id(id), Event::Time);
    with_cpu(id, |state| state.exits[(reason & 0xffff) as usize] += 1);
}
