//! The ports that kvm-unit-tests expects of QEMU: a few keys of fw_cfg, and the debug exit.

use std::sync::Mutex;

use crate::ending::{Ending, Stop};
use crate::lock;

const SELECTOR_PORT: u16 = 0x510;
const DATA_PORT: u16 = 0x511;
const EXIT_PORT: u16 = 0xf4;

const RAM_SIZE: u16 = 0x03;
const CPU_COUNT: u16 = 0x05;

pub struct TestPorts {
    memory_size: u64,
    cpus: u32,
    /// The bytes of the selected key that are still to be read, from the lowest.
    pub unread: Mutex<u64>,
}

impl TestPorts {
    pub fn new(memory_size: u64, cpus: u32) -> Self {
        Self { memory_size, cpus, unread: 0.into() }
    }

    pub fn read(&self, port: u16, data: &mut [u8]) {
        if port == DATA_PORT {
            let mut unread = lock(&self.unread);
            for byte in data {
                (*byte, *unread) = (unread.to_le_bytes()[0], *unread >> 8);
            }
        }
    }

    pub fn write(&self, port: u16, data: &[u8]) -> Option<Stop> {
        match (port, data) {
            (EXIT_PORT, [value, ..]) => return Some(Stop::Ended(Ending::Exited(value << 1 | 1))),
            (SELECTOR_PORT, &[low, high]) => {
                *lock(&self.unread) = match u16::from_le_bytes([low, high]) {
                    RAM_SIZE => self.memory_size,
                    CPU_COUNT => self.cpus.into(),
                    // Among these is 0x11, a limit on the memory that a test uses. Zero is none.
                    _ => 0,
                }
            }
            _ => {}
        }
        None
    }
}
