//! The port at which a guest may read its own total.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::boot;
use crate::error::{Context, Error, Remedy};

pub const PORT: u16 = 0x618;
/// What a port with no device gives.
const NOT_TOLD: u32 = u32::MAX;

/// Millijoules, which wrap at 2^31.
pub struct EnergyPort(AtomicU32);

impl Default for EnergyPort {
    fn default() -> Self {
        Self(NOT_TOLD.into())
    }
}

impl EnergyPort {
    pub fn show(&self, microjoules: Option<u64>) {
        let millijoules =
            microjoules.and_then(|microjoules| (microjoules / 1000 % (1 << 31)).try_into().ok());
        self.0.store(millijoules.unwrap_or(NOT_TOLD), Relaxed);
    }

    pub fn read(&self) -> [u8; 4] {
        self.0.load(Relaxed).to_le_bytes()
    }
}

/// In a guest, as root: the energy that the host has charged to it, if the host tells. It changes
/// once a second, and wraps at about two million.
pub fn joules_of_this_guest() -> Result<f64, Error> {
    const ACTION: &str = "read this guest's energy";
    boot::check_that_this_is_our_guest(ACTION)?;
    // SAFETY: this only changes which ports the thread may use.
    let allowed =
        nix::errno::Errno::result(unsafe { libc::ioperm(PORT.into(), size_of::<u32>() as _, 1) });
    allowed.cannot(ACTION).or_try("run it as root")?;
    // SAFETY: the port is the VMM's, and reading it has no effect.
    match unsafe { x86::io::inl(PORT) } {
        NOT_TOLD => Err(Error::new(format!("cannot {ACTION}: the host does not tell it"))
            .try_this("--energy guest=on, on the host")),
        millijoules => Ok(f64::from(millijoules) / 1e3),
    }
}
