//! Asks the VMM for the guest's energy.

use vmm_error::{Context, Error};

use crate::link::Link;
use crate::protocol::{Reply, Request};

/// In a guest, as root: the energy that the host has charged to it, if the host tells. It changes
/// once a second, and wraps at about two million.
pub fn joules_of_this_guest() -> Result<f64, Error> {
    const ACTION: &str = "read this guest's energy";
    match Link::open_in_our_guest(ACTION)?.call(&Request::Energy).cannot(ACTION)? {
        Reply::Millijoules(millijoules) => Ok(f64::from(millijoules) / 1e3),
        _ => Err(Error::new(format!("cannot {ACTION}: the host does not tell it"))
            .try_this("--energy guest=on, on the host")),
    }
}
