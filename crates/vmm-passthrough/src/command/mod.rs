//! Runs a host program in the guest.
//!
//! The VMM packs the program into an initramfs, with its own binary as the guest's init. That agent
//! starts the program and relays its streams through a page of memory and an I/O port. It needs no
//! driver beyond the serial one, so it works with a distribution's kernel and none of its modules.

mod agent;
mod copy_out;
mod mailbox;
mod pack;
mod protocol;

pub use agent::serve_as_guest_init;
pub use copy_out::CopyOut;
pub use mailbox::{Mailbox, MailboxState};
pub use pack::{kernel_arguments, pack};
pub use protocol::{MAILBOX_PORT, MAX_CHUNK};
