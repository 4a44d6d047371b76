//! Fetches, verifies and unpacks Debian's packages, without apt, dpkg or root.
//!
//! The chain of trust is apt's: a key signs `InRelease`, which holds the hash of the index, which
//! holds the hash of each package. The key is known by its fingerprint, so no mirror is trusted.
//!
//! ```no_run
//! use lab_debian::{Archive, Mirror, TRIXIE};
//!
//! let archive = Archive::open(Mirror::of_this_machine()?, &TRIXIE)?;
//! archive.unpack(&archive.with_libraries(&["make"])?, "tree".as_ref(), |_| true)?;
//! # anyhow::Ok(())
//! ```

#![forbid(unsafe_code)]

mod archive;
mod control;
mod deb;
mod index;
mod mirror;
mod signature;
mod sources;
#[cfg(test)]
mod tests;

pub use archive::{Archive, Suite, TRIXIE, TRIXIE_BACKPORTS};
pub use index::Package;
pub use mirror::{MIRROR_VARIABLE, Mirror};

fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
