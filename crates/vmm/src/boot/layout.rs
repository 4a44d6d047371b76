//! Where things are in the guest's physical address space.

use std::ops::{Range, RangeInclusive};

use vm_memory::GuestAddress;

pub const GDT: u64 = 0x500;
pub const ZERO_PAGE: u64 = 0x7000;
/// Six pages: one PML4, one PDPT and four page directories.
pub const PAGE_TABLES: u64 = 0x9000;
pub const CMDLINE: u64 = 0x2_0000;
/// The top of the stack that the kernel is entered with.
pub const STACK: u64 = 0x8_0000;
/// From here to 1 MiB is the firmware's on a PC, and not reported as RAM.
pub const FIRMWARE: u64 = 0x9_fc00;
pub const ACPI_TABLES: u64 = 0xe_0000;
/// Sixteen random bytes, which change at each restore.
pub const GENERATION_ID: u64 = 0xe_fff0;
pub const KERNEL: u64 = 0x10_0000;

/// From here to 4 GiB is left to devices, and RAM resumes above.
pub const DEVICE_GAP: u64 = 0xc000_0000;
pub const VIRTIO: Range<u64> = 0xd000_0000..0xe000_0000;
/// Each virtio device has a pin of the I/O APIC to itself, above the serial ports'.
pub const VIRTIO_IRQS: RangeInclusive<u32> = 5..=23;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs on Intel.
pub const KVM_TSS: usize = 0xfffb_d000;
const HIGH_RAM: u64 = 1 << 32;

/// The start and length of each stretch of RAM.
pub fn ram_ranges(size: u64) -> Vec<(GuestAddress, u64)> {
    let low = size.min(DEVICE_GAP);
    [(GuestAddress(0), low), (GuestAddress(HIGH_RAM), size - low)]
        .into_iter()
        .filter(|&(_, len)| len > 0)
        .collect()
}
