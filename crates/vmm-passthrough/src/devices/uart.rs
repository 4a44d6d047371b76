//! The PC's serial ports, on vm-superio's 16550.

use std::io::{self, Write};

use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::error::{Context, Result};

pub type Device<W> = Serial<Interrupt, NoEvents, W>;

/// Where a serial port is.
#[derive(Clone, Copy, Debug)]
pub struct Uart {
    pub name: &'static str,
    pub port: u16,
    pub irq: u32,
}

impl Uart {
    pub const PORTS: u8 = 8;
    /// `ttyS0`.
    pub const CONSOLE: Self = Self { name: "COM1", port: 0x3f8, irq: 4 };
    /// `ttyS1`.
    pub const DOORBELL: Self = Self { name: "COM2", port: 0x2f8, irq: 3 };

    /// The register at an I/O port, if it is one of this UART's.
    pub fn register(self, port: u16) -> Option<u8> {
        port.checked_sub(self.port)?.try_into().ok().filter(|&offset| offset < Self::PORTS)
    }

    pub fn attach<W: Write>(self, vm: &VmFd, output: W) -> Result<Device<W>> {
        let event =
            EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).cannot("create a serial port's interrupt")?;
        vm.register_irqfd(&event, self.irq).cannot("connect a serial port's interrupt")?;
        Ok(Serial::new(Interrupt(event), output))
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
    pub fn restore<W: Write + Default>(&self, uart: &mut Device<W>) -> Result<()> {
        let interrupt =
            Interrupt(uart.interrupt_evt().0.try_clone().cannot("restore a serial port")?);
        *uart = Serial::from_state(&self.0, interrupt, NoEvents, W::default())
            .cannot("restore a serial port")?;
        Ok(())
    }
}

pub struct Interrupt(EventFd);

impl Trigger for Interrupt {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}
