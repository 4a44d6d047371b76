//! A device's interrupt line.

use std::convert::Infallible;
use std::sync::Arc;

use vm_superio::Trigger;
use vmm_error::{Context, Result};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

/// An edge-triggered line, whose event the VMM registers as an irqfd.
#[derive(Clone)]
pub struct Interrupt(Arc<EventFd>);

pub fn new_event() -> Result<EventFd> {
    EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).cannot("create an event")
}

impl Interrupt {
    pub fn new() -> Result<Self> {
        Ok(Self(new_event()?.into()))
    }

    pub fn event(&self) -> &EventFd {
        &self.0
    }

    pub fn raise(&self) {
        // KVM empties the counter, so it cannot fill up.
        let _ = self.0.write(1);
    }
}

impl Trigger for Interrupt {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.raise();
        Ok(())
    }
}
