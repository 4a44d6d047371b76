//! The ports that kvm-unit-tests expects of QEMU: a few keys of fw_cfg, and the debug exit.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use vm_device::DevicePio;
use vm_device::bus::PioAddress;

use crate::exit::{ExitEvent, ExitReason};
use crate::sync::lock;

const SELECTOR_PORT: u16 = 0x510;
const DATA_PORT: u16 = 0x511;
const EXIT_PORT: u16 = 0xf4;

const RAM_SIZE: u16 = 0x03;
const CPU_COUNT: u16 = 0x05;

pub struct TestPorts {
    pub memory_size: u64,
    pub cpus: u32,
    /// The bytes of the selected key that are still to be read, from the lowest.
    pub unread: Mutex<u64>,
    pub exit: Arc<ExitEvent>,
}

impl TestPorts {
    /// The first range has room for a string instruction that reads a whole key.
    pub const PORTS: [Range<u16>; 2] = [SELECTOR_PORT..DATA_PORT + 8, EXIT_PORT..EXIT_PORT + 4];
}

impl DevicePio for TestPorts {
    fn pio_read(&self, base: PioAddress, offset: u16, data: &mut [u8]) {
        if base.0 + offset == DATA_PORT {
            let mut unread = lock(&self.unread);
            for byte in data {
                (*byte, *unread) = (unread.to_le_bytes()[0], *unread >> 8);
            }
        }
    }

    fn pio_write(&self, base: PioAddress, offset: u16, data: &[u8]) {
        match (base.0 + offset, data) {
            (EXIT_PORT, [value, ..]) => self.exit.request(ExitReason::Exited(value << 1 | 1)),
            (SELECTOR_PORT, &[low, high]) => {
                *lock(&self.unread) = match u16::from_le_bytes([low, high]) {
                    RAM_SIZE => self.memory_size,
                    CPU_COUNT => self.cpus.into(),
                    // Among the other keys is 0x11, a limit on a test's memory. Zero is none.
                    _ => 0,
                }
            }
            _ => {}
        }
    }
}
