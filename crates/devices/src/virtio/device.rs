//! What the transport needs of a virtio device: plain state that serves one request at a time.

use std::os::fd::BorrowedFd;

use super::buffers::Buffers;

/// What became of a request.
pub enum Served {
    /// This many bytes were written to the guest.
    Done(usize),
    /// The request stays in its queue until [`VirtioDevice::input`] is readable.
    NotYet,
}

/// The traffic in one direction.
#[derive(Default)]
pub struct Totals {
    pub bytes: u64,
    pub requests: u64,
}

impl Totals {
    pub fn add(&mut self, length: usize) {
        self.bytes += length as u64;
        self.requests += 1;
    }
}

pub trait VirtioDevice: Send {
    /// The device's `VIRTIO_ID_*`.
    fn kind(&self) -> u32;

    /// The name of the Linux module that drives the device.
    fn driver(&self) -> &'static str;

    /// The feature bits that are particular to this kind of device.
    fn features(&self) -> u64 {
        0
    }

    fn queue_count(&self) -> usize {
        1
    }

    /// The configuration space, which no device here lets the guest write.
    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    /// A descriptor whose readiness lets the device serve a request that had to wait.
    fn input(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// The guest has accepted these features.
    fn negotiated(&mut self, _features: u64) {}

    fn serve(&mut self, queue: usize, from_guest: Buffers, to_guest: Buffers) -> Served;

    /// Makes all that the guest has written durable.
    fn flush(&self) -> std::io::Result<()> {
        Ok(())
    }

    /// Totals, by the names that Cloud Hypervisor gives them.
    fn counters(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}
