//! The guest's devices and their bus.
//!
//! Nothing here knows of KVM: a device gets guest memory, an [`Interrupt`] and an [`ExitEvent`], and
//! the VMM connects those. This crate is internal to vmm-passthrough.

#![expect(missing_docs, reason = "an item whose name says it all has no comment")]

pub mod agent;
mod bus;
mod exit;
mod interrupt;
mod last_words;
pub mod legacy;
mod sink;
mod sync;
pub mod virtio;

pub use self::bus::Bus;
pub use self::exit::{ExitEvent, ExitReason};
pub use self::interrupt::Interrupt;
pub use self::last_words::last_words;
pub use self::sink::Sink;
pub use self::sync::lock;
