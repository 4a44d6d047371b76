//! How an agent in the guest talks to the VMM, with no driver.
//!
//! It puts a request in a page and writes the page's frame number to an I/O port. When that
//! instruction ends, the page holds the reply.

mod guest;

use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

pub use self::guest::Link;

pub const PAGE_SIZE: usize = 4096;

/// The VMM's end: a copy of the page, since another vCPU could change that while it is parsed.
pub struct Page<'a> {
    memory: &'a GuestMemoryMmap,
    address: GuestAddress,
    bytes: [u8; PAGE_SIZE],
}

impl<'a> Page<'a> {
    pub fn read(memory: &'a GuestMemoryMmap, frame: u32) -> Option<Self> {
        let address = GuestAddress(u64::from(frame) * PAGE_SIZE as u64);
        let mut page = Self { memory, address, bytes: [0; PAGE_SIZE] };
        memory.read_slice(&mut page.bytes, address).ok().map(|()| page)
    }

    pub fn request<'page, R: Deserialize<'page>>(&'page self) -> Option<R> {
        postcard::from_bytes(&self.bytes).ok()
    }

    pub fn reply(mut self, reply: &impl Serialize) -> Option<()> {
        self.memory.write_slice(postcard::to_slice(reply, &mut self.bytes).ok()?, self.address).ok()
    }
}
