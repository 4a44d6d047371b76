//! Routes a vCPU's accesses to the devices.

use std::ops::Range;
use std::sync::Arc;

use vm_device::bus::{MmioAddress, MmioRange, PioAddress, PioRange};
use vm_device::device_manager::{IoManager, MmioManager, PioManager};
use vm_device::{DeviceMmio, DevicePio};
use vmm_error::{Context, Result};

const NOTHING_THERE: u8 = 0xff;

/// As on a PC, an address with no device reads as all ones and ignores writes.
#[derive(Default)]
pub struct Bus(IoManager);

impl Bus {
    pub fn add_ports(
        &mut self,
        ports: Range<u16>,
        device: Arc<dyn DevicePio + Send + Sync>,
    ) -> Result<()> {
        PioRange::new(PioAddress(ports.start), ports.end - ports.start)
            .and_then(|range| self.0.register_pio(range, device))
            .cannot(format_args!("put a device at the ports {ports:#x?}"))
    }

    pub fn add_mmio(
        &mut self,
        range: MmioRange,
        device: Arc<dyn DeviceMmio + Send + Sync>,
    ) -> Result<()> {
        self.0.register_mmio(range, device).cannot(format_args!("put a device at {range:x?}"))
    }

    // These four are never inlined, so that a profile can tell the devices from the vCPU's loop.
    #[inline(never)]
    pub fn pio_read(&self, port: u16, data: &mut [u8]) {
        data.fill(NOTHING_THERE);
        let _ = self.0.pio_read(PioAddress(port), data);
    }

    #[inline(never)]
    pub fn pio_write(&self, port: u16, data: &[u8]) {
        let _ = self.0.pio_write(PioAddress(port), data);
    }

    #[inline(never)]
    pub fn mmio_read(&self, address: u64, data: &mut [u8]) {
        data.fill(NOTHING_THERE);
        let _ = self.0.mmio_read(MmioAddress(address), data);
    }

    #[inline(never)]
    pub fn mmio_write(&self, address: u64, data: &[u8]) {
        let _ = self.0.mmio_write(MmioAddress(address), data);
    }
}
