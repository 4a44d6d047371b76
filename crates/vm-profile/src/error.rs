//! Why a profile could not be recorded or read.

use std::fmt::Display;
use std::io;
use std::panic::{RefUnwindSafe, UnwindSafe};

/// What failed, why, and what to do.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct Error {
    action: String,
    #[source]
    cause: Box<dyn std::error::Error + Send + Sync>,
    remedy: &'static str,
}

// The cause is only ever read, so a panic cannot leave it half changed.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

impl Error {
    pub(crate) fn new(
        action: impl Display,
        cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
        remedy: &'static str,
    ) -> Self {
        Self { action: action.to_string(), cause: cause.into(), remedy }
    }

    pub(crate) fn of(action: impl Display, remedy: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::new(action, cause, remedy)
    }

    /// The next step to take.
    pub fn remedy(&self) -> &str {
        self.remedy
    }
}
