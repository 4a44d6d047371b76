//! Failures in the guest, which reach the user as text.

use std::io;
use std::path::Path;

/// Puts the name of a file or a call before a failure's cause.
pub fn about<T>(
    subject: impl AsRef<Path>,
    result: Result<T, impl Into<io::Error>>,
) -> io::Result<T> {
    result.map_err(|error| {
        io::Error::other(format!("{}: {}", subject.as_ref().display(), error.into()))
    })
}
