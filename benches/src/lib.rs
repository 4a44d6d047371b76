//! Single operations of a guest, to be repeated and timed in each PMU mode.

mod guest;
mod operation;
mod switcher;

pub use guest::{Guest, MAX_TURNS};
pub use operation::{OPERATIONS, Operation, PMI_ROUND_TRIP, VCPU_SWITCH};
pub use switcher::{ADDRESS_SPACES, Switcher};
