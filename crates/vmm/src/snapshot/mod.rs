//! Saves a paused VM, and makes it again.

mod elapsed;
mod file;
mod kvm_state;
mod state;
mod v1;

pub use self::state::{restore, save};
