//! The ROM that takes QEMU's boot vCPU to the kernel.

use x86::controlregs::{Cr0, Cr4};
use x86::msr::{IA32_EFER, IA32_MTRR_DEF_TYPE};

use crate::boot::{entry, layout};

/// QEMU takes no smaller ROM.
const SIZE: usize = 64 << 10;
const BASE: usize = (1 << 20) - SIZE;
const RESET_VECTOR: usize = SIZE - 16;
const CODE_SIZE: usize = 256;

std::arch::global_asm!(
    include_str!("firmware.S"),
    BASE = const BASE,
    CODE_SELECTOR = const entry::CODE_SELECTOR,
    CODE_SIZE = const CODE_SIZE,
    CR0 = const Cr0::CR0_PROTECTED_MODE.bits() | Cr0::CR0_EXTENSION_TYPE.bits() | Cr0::CR0_ENABLE_PAGING.bits(),
    CR4 = const Cr4::CR4_ENABLE_PAE.bits(),
    DATA_SELECTOR = const entry::DATA_SELECTOR,
    EFER_LONG_MODE_ENABLED = const 1 << 8,
    GDT = const layout::GDT,
    GDT_LIMIT = const size_of_val(&entry::GDT) - 1,
    IA32_EFER = const IA32_EFER,
    IA32_MTRR_DEF_TYPE = const IA32_MTRR_DEF_TYPE,
    MTRRS_ENABLED_AS_WRITE_BACK = const entry::MTRRS_ENABLED_AS_WRITE_BACK,
    PAGE_TABLES = const layout::PAGE_TABLES,
    STACK = const layout::STACK,
    ZERO_PAGE = const layout::ZERO_PAGE,
    options(att_syntax),
);

// SAFETY: the assembly defines that many constant bytes.
unsafe extern "C" {
    #[link_name = "qemu_firmware"]
    safe static CODE: [u8; CODE_SIZE];
}

/// `entry_point` is the kernel's 64-bit one.
pub fn rom(entry_point: u64) -> Vec<u8> {
    const JUMP_TO_BASE: [u8; 5] = [0xea, 0x00, 0x00, 0x00, 0xf0];
    let mut rom = [&CODE[..], &entry_point.to_le_bytes()].concat();
    rom.resize(RESET_VECTOR, 0);
    rom.extend(JUMP_TO_BASE);
    rom.resize(SIZE, 0);
    rom
}
