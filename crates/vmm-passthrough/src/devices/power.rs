//! Power-off and reset.

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::ending::{Ending, Stop};

/// ACPI's sleep control, sleep status and reset registers, which can share a port because the
/// values written to them differ.
pub const ACPI_PORT: u16 = 0x600;
pub const ACPI_RESET: u8 = 1;
pub const SLEEP_TYPE_OFF: u8 = 5;
const SLEEP_ENABLE: u8 = 1 << 5;
const ACPI_POWER_OFF: u8 = SLEEP_TYPE_OFF << 2 | SLEEP_ENABLE;

/// All that is left of the keyboard controller, for `reboot=k`.
pub const KEYBOARD_PORT: u16 = 0x64;
const KEYBOARD_RESET: u8 = 0xfe;

/// Makes a panic reset the machine at once, and as a warm boot, which no other reset is.
pub const KERNEL_ARGUMENTS: &str = "panic=-1 reboot=panic_warm";

pub fn write(port: u16, value: u8) -> Option<Stop> {
    match (port, value) {
        (ACPI_PORT, ACPI_POWER_OFF) => Some(Stop::Ended(Ending::PoweredOff)),
        (ACPI_PORT, ACPI_RESET) | (KEYBOARD_PORT, KEYBOARD_RESET) => Some(Stop::Reset),
        _ => None,
    }
}

/// Whether Linux left the BIOS's flag for a warm boot. Unlike a pvpanic device, this needs no
/// driver, which distributions build as a module.
pub fn reset_was_for_a_panic(memory: &GuestMemoryMmap) -> bool {
    const RESET_FLAG: GuestAddress = GuestAddress(0x472);
    const WARM_BOOT: u16 = 0x1234;
    memory.read_obj::<u16>(RESET_FLAG).is_ok_and(|flag| flag == WARM_BOOT)
}
