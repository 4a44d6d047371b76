//! Mends four places where Bochs's APIC virtualization departs from the SDM.

use super::binary::{Function, address_of, overwrite};
use super::cpu::{Cpu, VIRTUAL_INTERRUPT};

// SAFETY: the signature is that of the mangled name, with `this` first.
static HANDLE_INTERRUPT: Function<extern "C" fn(Cpu)> =
    unsafe { Function::new(c"_ZN8BX_CPU_C18HandleExtInterruptEv") };
// SAFETY: as above.
static PROCESS_POSTED: Function<extern "C" fn(Cpu, u8) -> bool> =
    unsafe { Function::new(c"_ZN8BX_CPU_C31VMX_Posted_Interrupt_ProcessingEh") };
// SAFETY: as above.
static READ_VIRTUAL_APIC: Function<extern "C" fn(Cpu, u32) -> u32> =
    unsafe { Function::new(c"_ZN8BX_CPU_C21VMX_Read_Virtual_APICEj") };
// SAFETY: as above.
static EVALUATE_PENDING: Function<extern "C" fn(Cpu)> =
    unsafe { Function::new(c"_ZN8BX_CPU_C39VMX_Evaluate_Pending_Virtual_InterruptsEv") };

pub fn install() {
    accept_any_aligned_descriptor();
    HANDLE_INTERRUPT.detour(handle_interrupt);
    PROCESS_POSTED.detour(process_posted);
    READ_VIRTUAL_APIC.resolve();
    EVALUATE_PENDING.resolve();
}

/// The posted-interrupt descriptor must be aligned to 64 bytes, and Bochs demands a page.
fn accept_any_aligned_descriptor() {
    /// Where VM entry's checks hold the mask of the address's forbidden bits.
    const MASK: usize = 0x844;

    let checks = address_of(c"_ZN8BX_CPU_C26VMenterLoadCheckVmControlsEv");
    // SAFETY: in the known build these are the low bytes of an immediate, 0xfff.
    unsafe { overwrite(checks.add(MASK), &0x3f_u16.to_le_bytes()) };
}

/// When a real interrupt comes, Bochs delivers a pending virtual one even if RFLAGS.IF is clear.
/// The real one exits or is a notification, and either has virtual interrupts evaluated again.
///
/// Bochs also forgets which virtual interrupt it is delivering, so an EPT violation in mid-delivery
/// would have the hypervisor inject some earlier event instead.
extern "C" fn handle_interrupt(cpu: Cpu) {
    cpu.clear_masked_events(VIRTUAL_INTERRUPT);
    cpu.set_event_in_delivery(cpu.rvi());
    HANDLE_INTERRUPT.original()(cpu);
}

/// A notification that finds nothing posted must leave RVI as it is. Bochs makes it vector 255.
extern "C" fn process_posted(cpu: Cpu, vector: u8) -> bool {
    const LAST_WORD_OF_IRR: u32 = 0x270;

    let before = cpu.rvi();
    let was_notification = PROCESS_POSTED.original()(cpu, vector);
    if was_notification
        && cpu.rvi() == u8::MAX
        && READ_VIRTUAL_APIC.original()(cpu, LAST_WORD_OF_IRR) >> 31 == 0
    {
        cpu.set_rvi(before);
        EVALUATE_PENDING.original()(cpu);
    }
    was_notification
}
