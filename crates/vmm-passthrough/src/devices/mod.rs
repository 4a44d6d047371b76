//! The guest's I/O ports. A port with no device reads as all ones and ignores writes, as on a PC.

mod console;
pub mod power;
pub mod uart;

pub use console::Console;
pub use uart::Uart;

use crate::command::{MAILBOX_PORT, Mailbox};
use crate::ending::Stop;

pub const NOTHING_THERE: u8 = 0xff;

/// All ones here would make the guest take each NMI that it cannot explain for a hardware error.
const NMI_REASON_PORT: u16 = 0x61;

pub struct Devices {
    pub console: Option<Console>,
    pub mailbox: Option<Mailbox>,
}

impl Devices {
    pub fn read(&self, port: u16, data: &mut [u8]) {
        data.fill(NOTHING_THERE);
        let [byte] = data else { return };
        if let Some((console, register)) = self.console.as_ref().zip(Uart::CONSOLE.register(port)) {
            *byte = console.read(register);
        } else if let Some((mailbox, register)) =
            self.mailbox.as_ref().zip(Uart::DOORBELL.register(port))
        {
            *byte = mailbox.doorbell().read(register);
        } else if matches!(port, power::ACPI_PORT | power::KEYBOARD_PORT | NMI_REASON_PORT) {
            *byte = 0;
        }
    }

    /// Returns a stop if the write ends the VM.
    pub fn write(&self, port: u16, data: &[u8]) -> Option<Stop> {
        match *data {
            [byte] => self.write_byte(port, byte),
            [a, b, c, d] if port == MAILBOX_PORT => {
                self.mailbox.as_ref()?.serve(u32::from_le_bytes([a, b, c, d]))
            }
            _ => None,
        }
    }

    fn write_byte(&self, port: u16, byte: u8) -> Option<Stop> {
        if let Some((console, register)) = self.console.as_ref().zip(Uart::CONSOLE.register(port)) {
            console.write(register, byte).err().map(Stop::Failed)
        } else if let Some((mailbox, register)) =
            self.mailbox.as_ref().zip(Uart::DOORBELL.register(port))
        {
            // It fails only on what a guest does to itself.
            let _ = mailbox.doorbell().write(register, byte);
            None
        } else {
            power::write(port, byte)
        }
    }
}
