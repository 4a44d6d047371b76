//! The limit on open files.

use std::io;

/// Whether a call failed for lack of descriptors, and not because the host lacks a feature.
pub fn ran_out(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}
