//! ACPI's generic event device, which reports the power button and a new generation ID.

use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use vm_device::DevicePio;
use vm_device::bus::PioAddress;

use crate::interrupt::Interrupt;
use crate::sync::lock;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct AcpiEventsState {
    pending: u8,
    has_generation_driver: bool,
}

/// A read of its port takes the pending events. The ACPI code writes to the port when a driver asks
/// where the generation ID is.
pub struct AcpiEvents {
    interrupt: Interrupt,
    state: Mutex<AcpiEventsState>,
}

impl AcpiEvents {
    pub const PORT: u16 = 0x601;
    /// No keyboard needs this line.
    pub const IRQ: u32 = 1;
    pub const POWER_BUTTON: u8 = 1;
    pub const NEW_GENERATION: u8 = 2;

    pub fn new(interrupt: Interrupt) -> Self {
        Self { interrupt, state: Mutex::default() }
    }

    pub fn raise(&self, events: u8) {
        lock(&self.state).pending |= events;
        self.interrupt.raise();
    }

    pub fn has_generation_driver(&self) -> bool {
        lock(&self.state).has_generation_driver
    }

    pub fn save(&self) -> AcpiEventsState {
        *lock(&self.state)
    }

    pub fn restore(&self, state: AcpiEventsState) {
        *lock(&self.state) = state;
        if state.pending != 0 {
            self.interrupt.raise();
        }
    }
}

impl DevicePio for AcpiEvents {
    fn pio_read(&self, _: PioAddress, _: u16, data: &mut [u8]) {
        data.fill(std::mem::take(&mut lock(&self.state).pending));
    }

    fn pio_write(&self, _: PioAddress, _: u16, _: &[u8]) {
        lock(&self.state).has_generation_driver = true;
    }
}
