//! The link to the VMM's mailbox. This runs in the guest.

use std::io;

use crate::command::protocol::{MAILBOX_PORT, Reply, Request};
use crate::link;

pub struct Link(link::Link);

impl Link {
    pub fn open() -> io::Result<Self> {
        link::Link::open(MAILBOX_PORT).map(Self)
    }

    pub fn call(&mut self, request: &Request) -> io::Result<Reply> {
        self.0.call(request)
    }
}
