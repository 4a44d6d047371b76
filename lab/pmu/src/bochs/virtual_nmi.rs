//! Zen 4's virtual NMIs, and as much of the virtual GIF as they depend on. Bochs has neither.
//!
//! The state stays in the VMCB throughout, which no correct hypervisor can tell.

use super::binary::Function;
use super::cpu::{Cpu, NMI};
use super::delivery;
use super::vmcb::{self, INTERRUPT_CONTROL, V_GIF, V_GIF_ENABLE, V_NMI, V_NMI_ENABLE, V_NMI_MASK};

type Instruction = extern "C" fn(Cpu, *const ());

// SAFETY: each signature is that of the mangled name, with `this` first.
static IRETS: [Function<Instruction>; 3] = unsafe {
    [
        Function::new(c"_ZN8BX_CPU_C6IRET16EP15bxInstruction_c"),
        Function::new(c"_ZN8BX_CPU_C6IRET32EP15bxInstruction_c"),
        Function::new(c"_ZN8BX_CPU_C6IRET64EP15bxInstruction_c"),
    ]
};
// SAFETY: as above.
static CLGI_AND_STGI: [Function<Instruction>; 2] = unsafe {
    [
        Function::new(c"_ZN8BX_CPU_C4CLGIEP15bxInstruction_c"),
        Function::new(c"_ZN8BX_CPU_C4STGIEP15bxInstruction_c"),
    ]
};
// SAFETY: as above.
static HANDLE_EVENTS: Function<extern "C" fn(Cpu) -> bool> =
    unsafe { Function::new(c"_ZN8BX_CPU_C16handleAsyncEventEv") };
// SAFETY: as above.
static IS_INHIBITED: Function<extern "C" fn(Cpu, u32) -> bool> =
    unsafe { Function::new(c"_ZN8BX_CPU_C20interrupts_inhibitedEj") };

pub fn install() {
    IRETS[0].detour(iret::<0>);
    IRETS[1].detour(iret::<1>);
    IRETS[2].detour(iret::<2>);
    CLGI_AND_STGI[0].detour(set_gif::<false>);
    CLGI_AND_STGI[1].detour(set_gif::<true>);
    IS_INHIBITED.resolve();
    HANDLE_EVENTS.detour(handle_events);
}

/// Zero in the host.
fn control(cpu: Cpu) -> u32 {
    if cpu.in_svm_guest() { cpu.vmcb().get(INTERRUPT_CONTROL) } else { 0 }
}

fn change(vmcb: vmcb::Vmcb, set: u32, clear: u32) {
    vmcb.set(INTERRUPT_CONTROL, vmcb.get(INTERRUPT_CONTROL) & !clear | set);
}

/// Returns false if VMRUN must fail.
pub fn begin_run(cpu: Cpu) -> bool {
    const TYPE: u32 = 1 << 31 | 7 << 8;
    const AN_NMI: u32 = 1 << 31 | 2 << 8;

    let vmcb = cpu.vmcb();
    if control(cpu) & V_NMI_ENABLE == 0 {
        return true;
    }
    if vmcb.get(vmcb::EVENT_INJECTION) & TYPE == AN_NMI {
        change(vmcb, V_NMI_MASK, 0);
    }
    vmcb.get(vmcb::INTERCEPTS) & vmcb::INTERCEPT_NMI != 0
}

/// An exit has cut the delivery of an NMI short.
pub fn abandon_delivery(vmcb: vmcb::Vmcb) {
    change(vmcb, 0, V_NMI_MASK);
}

/// With virtual NMIs, a guest's IRET leaves the blocking of real ones alone.
extern "C" fn iret<const SIZE: usize>(cpu: Cpu, instruction: *const ()) {
    let was_blocked = cpu.masks(NMI);
    IRETS[SIZE].original()(cpu, instruction);
    if control(cpu) & V_NMI_ENABLE != 0 {
        change(cpu.vmcb(), 0, V_NMI_MASK);
        if was_blocked {
            cpu.mask_events(NMI);
        }
        cpu.look_for_events();
    }
}

extern "C" fn set_gif<const ON: bool>(cpu: Cpu, instruction: *const ()) {
    CLGI_AND_STGI[usize::from(ON)].original()(cpu, instruction);
    if control(cpu) & V_GIF_ENABLE != 0 {
        change(cpu.vmcb(), V_GIF * u32::from(ON), V_GIF);
        cpu.set_gif();
    }
}

/// Bochs's own events go first, as a real NMI must.
extern "C" fn handle_events(cpu: Cpu) -> bool {
    const INTERRUPTS: u32 = 1;

    let ends_turn = HANDLE_EVENTS.original()(cpu);
    let control = control(cpu);
    let is_due = control & (V_NMI_ENABLE | V_NMI | V_NMI_MASK) == V_NMI_ENABLE | V_NMI
        && control & (V_GIF_ENABLE | V_GIF) != V_GIF_ENABLE;
    if !is_due || ends_turn {
        return ends_turn;
    }
    if IS_INHIBITED.original()(cpu, INTERRUPTS) {
        cpu.look_for_events();
    } else {
        change(cpu.vmcb(), V_NMI_MASK, V_NMI);
        delivery::deliver_nmi(cpu);
    }
    false
}
