//! The guest's memory and its first state: long mode, rings 0 and 3, and an x2APIC.

use anyhow::Result;
use kvm_bindings::{KVM_MP_STATE_RUNNABLE, kvm_dtable, kvm_mp_state, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use x86::irq::{GENERAL_PROTECTION_FAULT_VECTOR, NONMASKABLE_INTERRUPT_VECTOR};

use super::program::{CODE, GP_HANDLER, INTERRUPT_HANDLER, KERNEL_CODE, KERNEL_DATA, NMI_HANDLER};

/// One large page.
pub const MEMORY_SIZE: usize = 2 << 20;
const PAGE_TABLES: [u64; 3] = [0x1000, 0x2000, 0x3000];
const GDT: u64 = 0x4000;
const IDT: u64 = 0x5000;
const ENTRY: u64 = 0x8000;

/// Each vCPU's own area begins with its mailbox, and ends with its program.
pub const AREA_SIZE: u64 = 0x4_0000;
const TSS: u64 = 0x1000;
const INTERPRETER_STACK: u64 = 0x3000;
const HANDLER_STACK: u64 = 0x4000;

pub fn area(vcpu: u64) -> u64 {
    (1 + vcpu) * AREA_SIZE
}

pub fn fill(memory: &GuestMemoryMmap) -> Result<()> {
    const WRITABLE_BY_ALL: u64 = 0x7;
    const LARGE_PAGE: u64 = 0x80;
    /// Null, then code and data of ring 0, then data and code of ring 3.
    const SEGMENTS: [u64; 5] =
        [0, 0x0020_9b00 << 32, 0x9300 << 32, 0xf300 << 32, 0x0020_fb00 << 32];
    const INTERRUPT_GATE: u64 = 0x8e00 << 32;

    for (table, target) in PAGE_TABLES.into_iter().zip([PAGE_TABLES[1], PAGE_TABLES[2], LARGE_PAGE])
    {
        memory.write_obj(target | WRITABLE_BY_ALL, GuestAddress(table))?;
    }
    // The next page is mapped too, and has no memory behind it.
    let nothing = MEMORY_SIZE as u64 | LARGE_PAGE | WRITABLE_BY_ALL;
    memory.write_obj(nothing, GuestAddress(PAGE_TABLES[2] + 8))?;
    memory.write_obj(SEGMENTS, GuestAddress(GDT))?;
    let exceptions = [
        (NONMASKABLE_INTERRUPT_VECTOR, NMI_HANDLER),
        (GENERAL_PROTECTION_FAULT_VECTOR, GP_HANDLER),
    ];
    for (vector, handler) in
        exceptions.into_iter().chain((32..=u8::MAX).map(|vector| (vector, INTERRUPT_HANDLER)))
    {
        // The code is below 64 KiB, so the address fits in the gate's first field.
        let gate = INTERRUPT_GATE | u64::from(KERNEL_CODE) << 16 | (ENTRY + handler);
        memory.write_obj(gate, GuestAddress(IDT + 16 * u64::from(vector)))?;
    }
    Ok(memory.write_slice(&CODE, GuestAddress(ENTRY))?)
}

pub fn reset(vcpu: &VcpuFd, memory: &GuestMemoryMmap, area: u64) -> Result<()> {
    const RING_0_STACK_IN_TSS: u64 = 4;
    const X2APIC_MODE: u64 = 1 << 10;

    memory.write_obj(area + HANDLER_STACK, GuestAddress(area + TSS + RING_0_STACK_IN_TSS))?;
    let present = kvm_segment { present: 1, ..Default::default() };
    let mut system = vcpu.get_sregs()?;
    system.cs = kvm_segment { selector: KERNEL_CODE, type_: 0xb, s: 1, l: 1, ..present };
    system.ss = kvm_segment { selector: KERNEL_DATA, type_: 0x3, s: 1, ..present };
    system.tr = kvm_segment { base: area + TSS, limit: 0x67, type_: 0xb, ..present };
    system.gdt = kvm_dtable { base: GDT, limit: 0xfff, ..Default::default() };
    system.idt = kvm_dtable { base: IDT, ..system.gdt };
    // Protection and paging; PAE; long mode.
    (system.cr0, system.cr4, system.efer) = (0x8000_0011, 0x20, 0x500);
    system.cr3 = PAGE_TABLES[0];
    system.apic_base |= X2APIC_MODE;
    vcpu.set_sregs(&system)?;
    vcpu.set_regs(&kvm_regs {
        rip: ENTRY,
        rsp: area + INTERPRETER_STACK,
        r15: area,
        rflags: 2,
        ..Default::default()
    })?;
    Ok(vcpu.set_mp_state(kvm_mp_state { mp_state: KVM_MP_STATE_RUNNABLE })?)
}
