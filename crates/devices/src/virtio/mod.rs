//! Virtio 1.1 devices on the MMIO transport. All that a guest puts in a queue is untrusted.

mod block;
mod buffers;
mod device;
#[cfg(test)]
mod hostile;
mod image_lock;
mod mmio;
mod net;
mod rng;
mod tap;
mod transport;

pub use self::block::Block;
pub use self::device::VirtioDevice;
pub use self::mmio::{MmioDevice, MmioDeviceState};
pub use self::net::Net;
pub use self::rng::Rng;
