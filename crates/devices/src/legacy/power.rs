//! Power-off and reset.

use std::sync::Arc;

use vm_device::DevicePio;
use vm_device::bus::PioAddress;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::exit::{ExitEvent, ExitReason};

/// ACPI's sleep control, sleep status and reset registers, which can share a port because the
/// values written to them differ.
pub const ACPI_PORT: u16 = 0x600;
pub const ACPI_RESET: u8 = 1;
pub const SLEEP_TYPE_OFF: u8 = 5;
const SLEEP_ENABLE: u8 = 1 << 5;
const ACPI_POWER_OFF: u8 = SLEEP_TYPE_OFF << 2 | SLEEP_ENABLE;

/// All that is left of the keyboard controller, for `reboot=k`.
const KEYBOARD_PORT: u16 = 0x64;
const KEYBOARD_RESET: u8 = 0xfe;

/// All ones here would make the guest take each NMI that it cannot explain for a hardware error.
const NMI_REASON_PORT: u16 = 0x61;

/// Makes a panic reset the machine at once, and as a warm boot, which no other reset is.
pub const KERNEL_ARGUMENTS: &str = "panic=-1 reboot=panic_warm";

pub struct Power(pub Arc<ExitEvent>);

impl Power {
    pub const PORTS: [u16; 3] = [ACPI_PORT, KEYBOARD_PORT, NMI_REASON_PORT];
}

impl DevicePio for Power {
    fn pio_read(&self, _: PioAddress, _: u16, data: &mut [u8]) {
        data.fill(0);
    }

    fn pio_write(&self, port: PioAddress, _: u16, data: &[u8]) {
        match (port.0, data) {
            (ACPI_PORT, [ACPI_POWER_OFF]) => self.0.request(ExitReason::PowerOff),
            (ACPI_PORT, [ACPI_RESET]) | (KEYBOARD_PORT, [KEYBOARD_RESET]) => {
                self.0.request(ExitReason::Reset)
            }
            _ => {}
        }
    }
}

/// Whether Linux left the BIOS's flag for a warm boot. Unlike a pvpanic device, this needs no
/// driver, which distributions build as a module.
pub fn reset_was_for_a_panic(memory: &GuestMemoryMmap) -> bool {
    const RESET_FLAG: GuestAddress = GuestAddress(0x472);
    const WARM_BOOT: u16 = 0x1234;
    memory.read_obj::<u16>(RESET_FLAG).is_ok_and(|flag| flag == WARM_BOOT)
}
