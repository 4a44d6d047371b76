//! Why a profile could not be recorded or read.

use std::fmt::Display;
use std::io;

/// What failed, why, and what to do.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct Error {
    action: String,
    cause: String,
    remedy: &'static str,
}

impl Error {
    pub(crate) fn new(action: impl Display, cause: impl Display, remedy: &'static str) -> Self {
        Self { action: action.to_string(), cause: cause.to_string(), remedy }
    }

    pub(crate) fn of(action: impl Display, remedy: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::new(action, cause, remedy)
    }

    /// The next step to take.
    pub fn remedy(&self) -> &str {
        self.remedy
    }
}
