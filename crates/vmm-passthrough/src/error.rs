//! An error that says what failed, why, and what to do.

use std::error::Error as StdError;
use std::fmt;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// The status of a VMM that failed by itself, as with `env`, `timeout` and `docker run`.
pub(crate) const OWN_FAILURE: u8 = 125;

/// Why a VM could not start or went wrong. It displays as one line with all of its causes.
#[derive(Debug)]
pub struct Error {
    message: String,
    remedy: Option<String>,
    status: u8,
}

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), remedy: None, status: OWN_FAILURE }
    }

    pub(crate) fn from_causes(error: &dyn StdError) -> Self {
        let causes = std::iter::successors(Some(error), |&error| error.source());
        Self::new(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
    }

    pub(crate) fn try_this(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    pub(crate) fn with_status(self, status: u8) -> Self {
        Self { status, ..self }
    }

    /// The next step to take, if one is known.
    pub fn remedy(&self) -> Option<&str> {
        self.remedy.as_deref()
    }

    /// The status to exit with: 127 if the command was not found, 126 if it could not be run, the
    /// command's own if it failed first, and otherwise 125.
    pub fn exit_status(&self) -> u8 {
        self.status
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl StdError for Error {}

impl From<vpmu_core::Error> for Error {
    fn from(error: vpmu_core::Error) -> Self {
        Self { remedy: error.remedy(), ..Self::from_causes(&error) }
    }
}

impl From<vm_profile::Error> for Error {
    fn from(error: vm_profile::Error) -> Self {
        Self::from_causes(&error).try_this(error.remedy())
    }
}

pub(crate) trait Context<T> {
    /// Words a failure as "cannot ACTION: CAUSE".
    fn cannot(self, action: impl fmt::Display) -> Result<T>;
}

impl<T, E: StdError> Context<T> for std::result::Result<T, E> {
    fn cannot(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|error| Error::new(format!("cannot {action}: {}", Error::from_causes(&error))))
    }
}

pub(crate) trait Remedy<T> {
    fn or_try(self, remedy: &str) -> Result<T>;
}

impl<T> Remedy<T> for Result<T> {
    fn or_try(self, remedy: &str) -> Result<T> {
        self.map_err(|error| error.try_this(remedy))
    }
}

/// Text from a guest or another process, with nothing left in it that a terminal would act on.
pub(crate) fn printable(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}
