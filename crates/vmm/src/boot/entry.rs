//! Starts the boot vCPU: in 64-bit mode with the first 4 GiB mapped one to one, or for Multiboot in
//! 32-bit mode without paging.

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use vm_memory::{Bytes, GuestAddress, GuestMemoryError, GuestMemoryMmap};
use x86::bits64::paging::{BASE_PAGE_SIZE, LARGE_PAGE_SIZE, PAGE_SIZE_ENTRIES, PDFlags};
use x86::bits64::rflags::RFlags;
use x86::controlregs::{Cr0, Cr4};

use super::{layout, multiboot};

/// The boot protocol wants flat code at selector 0x10 and flat data at 0x18.
pub const GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
pub const CODE_SELECTOR: u16 = 0x10;
pub const DATA_SELECTOR: u16 = 0x18;
/// A BIOS would have turned caching on.
pub const MTRRS_ENABLED_AS_WRITE_BACK: u64 = 1 << 11 | 6;
const MAPPED_GIB: u64 = 4;

pub enum Entry {
    LongMode(u64),
    Multiboot(u64),
}

pub fn write_tables(memory: &GuestMemoryMmap) -> Result<(), GuestMemoryError> {
    let write = |address: u64, entries: &mut dyn Iterator<Item = u64>| {
        memory.write_slice(
            &entries.flat_map(u64::to_le_bytes).collect::<Vec<_>>(),
            GuestAddress(address),
        )
    };
    let table = |index: u64| layout::PAGE_TABLES + index * BASE_PAGE_SIZE as u64;
    // These two bits mean the same at every level.
    let writable = (PDFlags::P | PDFlags::RW).bits();
    let large_pages = 0..MAPPED_GIB * PAGE_SIZE_ENTRIES as u64;

    write(layout::GDT, &mut GDT.into_iter())?;
    write(table(0), &mut [table(1) | writable].into_iter())?;
    write(table(1), &mut (0..MAPPED_GIB).map(|gib| table(2 + gib) | writable))?;
    write(
        table(2),
        &mut large_pages
            .map(|page| (page * LARGE_PAGE_SIZE as u64) | writable | PDFlags::PS.bits()),
    )
}

pub fn enter(vcpu: &VcpuFd, entry: Entry) -> Result<(), kvm_ioctls::Error> {
    const EFER_LONG_MODE_ENABLED_AND_ACTIVE: u64 = 1 << 8 | 1 << 10;
    const EXECUTE_READ_ACCESSED: u8 = 0xb;
    const READ_WRITE_ACCESSED: u8 = 0x3;

    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: DATA_SELECTOR, type_: READ_WRITE_ACCESSED, db: 1, ..flat };
    let mut system = vcpu.get_sregs()?;
    system.cs = kvm_segment { selector: CODE_SELECTOR, type_: EXECUTE_READ_ACCESSED, l: 1, ..flat };
    [system.ds, system.es, system.fs, system.gs, system.ss] = [data; 5];
    system.gdt.base = layout::GDT;
    system.gdt.limit = u16::try_from(size_of_val(&GDT) - 1).expect("the GDT has four entries");
    // With no IDT an early fault is a triple fault, which is reported, and not a wild jump.
    system.idt.limit = 0;
    system.cr0 = (Cr0::CR0_PROTECTED_MODE | Cr0::CR0_EXTENSION_TYPE).bits() as u64;

    let registers =
        kvm_regs { rsp: layout::STACK, rflags: RFlags::FLAGS_A1.bits(), ..Default::default() };
    let registers = match entry {
        Entry::LongMode(rip) => {
            system.cr0 |= Cr0::CR0_ENABLE_PAGING.bits() as u64;
            system.cr3 = layout::PAGE_TABLES;
            system.cr4 = Cr4::CR4_ENABLE_PAE.bits() as u64;
            system.efer = EFER_LONG_MODE_ENABLED_AND_ACTIVE;
            kvm_regs { rip, rsi: layout::ZERO_PAGE, ..registers }
        }
        Entry::Multiboot(rip) => {
            (system.cs.l, system.cs.db) = (0, 1);
            kvm_regs {
                rip,
                rax: multiboot::LOADER_MAGIC.into(),
                rbx: layout::ZERO_PAGE,
                ..registers
            }
        }
    };
    vcpu.set_sregs(&system)?;
    vcpu.set_regs(&registers)
}
