//! An error that says what failed, why, whose mistake it was, and what to do.
//!
//! This crate is internal to vmm-passthrough, which exports [`Error`].

#![expect(missing_docs, reason = "only the methods that vmm-passthrough's users see need them")]

mod advice;

use std::error::Error as StdError;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};

use self::advice::{advice_for, is_the_hosts};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The status of a VMM that failed by itself, as with `env`, `timeout` and `docker run`.
pub const OWN_FAILURE: u8 = 125;

/// What a caller would have to change. The API takes its status codes from this.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Nothing: the host, the guest or the VMM has failed.
    Failure,
    /// The value of this field, named as in the API's JSON.
    Invalid(String),
    /// There is no VM.
    NoVm,
    /// The VM's state does not allow the request.
    WrongState,
    /// Something else that is going on stands in the way.
    Conflict,
}

/// Why a VM could not start or went wrong. It displays as one line with all of its causes.
#[derive(Debug)]
pub struct Error {
    kind: Kind,
    message: String,
    cause: Option<Box<dyn StdError + Send + Sync>>,
    remedy: Option<Box<str>>,
    status: u8,
}

impl Error {
    /// The next step to take, if one is known.
    pub fn remedy(&self) -> Option<&str> {
        self.system_cause().and_then(advice_for).or(self.remedy.as_deref())
    }

    /// The status to exit with: 127 if the command was not found, 126 if it could not be run, the
    /// command's own if it failed first, and otherwise 125.
    pub fn exit_status(&self) -> u8 {
        self.status
    }
}

#[doc(hidden)]
impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        let message = message.into();
        Self { kind: Kind::Failure, message, cause: None, remedy: None, status: OWN_FAILURE }
    }

    pub fn caused_by(cause: impl StdError + Send + Sync + 'static) -> Self {
        Self { cause: Some(cause.into()), ..Self::new("") }
    }

    /// Words a failure as "cannot ACTION: CAUSE".
    pub fn cannot(action: impl fmt::Display, cause: impl StdError + Send + Sync + 'static) -> Self {
        Self { message: format!("cannot {action}"), ..Self::caused_by(cause) }
    }

    pub fn try_this(self, remedy: impl Into<Box<str>>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    pub fn with_status(self, status: u8) -> Self {
        Self { status, ..self }
    }

    pub fn with_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    /// Blames a field of the caller's, unless the blame is known, or the host ran out of something.
    pub fn in_field(self, name: impl fmt::Display) -> Self {
        if self.system_cause().is_some_and(is_the_hosts) || self.kind != Kind::Failure {
            return self;
        }
        self.with_kind(Kind::Invalid(name.to_string()))
    }

    pub fn kind(&self) -> &Kind {
        &self.kind
    }

    /// The number that the system gave the failure, however many crates have wrapped it.
    fn system_cause(&self) -> Option<i32> {
        self.causes().find_map(|cause| {
            cause.downcast_ref().map_or_else(|| advice::error_number(cause), Self::system_cause)
        })
    }

    fn causes(&self) -> impl Iterator<Item = &(dyn StdError + 'static)> {
        let first = self.cause.as_deref().map(|cause| cause as &dyn StdError);
        std::iter::successors(first, |&cause| cause.source())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::from_iter(Some(self.message.clone()).filter(|own| !own.is_empty()));
        for cause in self.causes().map(ToString::to_string) {
            // Some errors quote their source as well as giving it.
            if !parts.last().is_some_and(|last| last.ends_with(&cause)) {
                parts.push(cause);
            }
        }
        formatter.write_str(&parts.join(": "))
    }
}

impl StdError for Error {}

// The cause is only ever read, so a panic cannot leave it half changed.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

#[cfg(feature = "vpmu-core")]
impl From<vpmu_core::Error> for Error {
    fn from(error: vpmu_core::Error) -> Self {
        Self { remedy: error.remedy().map(Into::into), ..Self::caused_by(error) }
    }
}

#[cfg(feature = "vm-profile")]
impl From<vm_profile::Error> for Error {
    fn from(error: vm_profile::Error) -> Self {
        Self { remedy: Some(error.remedy().into()), ..Self::caused_by(error) }
    }
}

pub trait Context<T> {
    /// Words a failure as "cannot ACTION: CAUSE".
    fn cannot(self, action: impl fmt::Display) -> Result<T>;
}

impl<T, E: StdError + Send + Sync + 'static> Context<T> for Result<T, E> {
    fn cannot(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::cannot(action, cause))
    }
}

pub trait Remedy<T> {
    fn or_try(self, remedy: &str) -> Result<T>;
    fn in_field(self, name: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<Error>> Remedy<T> for Result<T, E> {
    fn or_try(self, remedy: &str) -> Result<T> {
        self.map_err(|error| error.into().try_this(remedy))
    }

    fn in_field(self, name: impl fmt::Display) -> Result<T> {
        self.map_err(|error| error.into().in_field(name))
    }
}

/// Text from a guest or another process, with nothing left in it that a terminal would act on.
pub fn printable(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[test]
    fn advice_follows_the_cause_and_not_the_place() {
        fn advice(cause: impl StdError + Send + Sync + 'static) -> String {
            let error = Error::cannot("pack", Error::cannot("read", cause));
            error.try_this("install it again").remedy().unwrap().into()
        }
        assert!(advice(io::Error::from_raw_os_error(libc::EMFILE)).contains("ulimit"));
        assert!(advice(nix::Error::ENOSPC).contains("room"));
        assert!(advice(vmm_sys_util::errno::Error::new(libc::ENOMEM)).contains("memory"));
        assert!(advice(io::Error::from(io::ErrorKind::StorageFull)).contains("room"));
        assert_eq!(advice(io::Error::from_raw_os_error(libc::ENOENT)), "install it again");
    }

    #[test]
    fn missing_file_is_the_callers_mistake_and_a_full_disk_is_not() {
        let fail = |code| {
            let failure = Err::<(), _>(io::Error::from_raw_os_error(code));
            failure.cannot("save").in_field("path").unwrap_err()
        };
        assert_eq!(fail(libc::ENOENT).kind(), &Kind::Invalid("path".into()));
        assert_eq!(fail(libc::ENOSPC).kind(), &Kind::Failure);
        assert!(fail(libc::ENOSPC).to_string().starts_with("cannot save: No space left"));
    }
}
