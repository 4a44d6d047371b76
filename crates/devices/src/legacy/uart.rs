//! The PC's serial ports, on vm-superio's 16550.

use std::io::Write;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use vm_superio::Serial;
use vm_superio::serial::{NoEvents, SerialState};
use vmm_error::{Context, Result};

use crate::interrupt::Interrupt;

pub type Uart<W> = Serial<Interrupt, NoEvents, W>;

/// Where a PC has a serial port.
#[derive(Clone, Copy, Debug)]
pub struct ComPort {
    pub name: &'static str,
    pub base: u16,
    pub irq: u32,
}

impl ComPort {
    pub const REGISTERS: u8 = 8;
    /// Linux calls it `ttyS0`.
    pub const CONSOLE: Self = Self { name: "COM1", base: 0x3f8, irq: 4 };
    /// Linux calls it `ttyS1`.
    pub const DOORBELL: Self = Self { name: "COM2", base: 0x2f8, irq: 3 };

    pub fn ports(self) -> Range<u16> {
        self.base..self.base + u16::from(Self::REGISTERS)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct Fields {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub struct UartState(#[serde(with = "Fields")] pub SerialState);

impl UartState {
    pub fn restore<W: Write + Default>(&self, uart: &mut Uart<W>) -> Result<()> {
        *uart = Serial::from_state(&self.0, uart.interrupt_evt().clone(), NoEvents, W::default())
            .cannot("restore a serial port")?;
        Ok(())
    }
}
