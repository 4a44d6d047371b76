//! This crate's error.

use std::io;

use crate::{Mode, Refusal};

/// Why a guest cannot have its PMU.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The host cannot or will not give the mode.
    #[error("cannot {}: {refusal}", attempt(*mode))]
    #[non_exhaustive]
    Refused {
        /// The mode that was refused.
        mode: Mode,
        /// Why.
        refusal: Refusal,
    },
    /// The host or the mode cannot give something that was asked for with the mode.
    #[error("cannot give the guest {feature}: {refusal}")]
    #[non_exhaustive]
    Unavailable {
        /// What was asked for.
        feature: &'static str,
        /// The mode.
        mode: Mode,
        /// Why.
        refusal: Refusal,
    },
    /// The VMM has made its calls in the wrong order.
    #[error("cannot {action}: it must come {when}")]
    #[non_exhaustive]
    OutOfOrder {
        /// What was being done.
        action: &'static str,
        /// Where it belongs.
        when: &'static str,
    },
    /// A saved PMU cannot be restored on this vCPU.
    #[error("cannot restore the PMU: {reason}")]
    #[non_exhaustive]
    StateDoesNotFit {
        /// Why.
        reason: String,
    },
    /// A call into the kernel failed.
    #[error("cannot {action}")]
    #[non_exhaustive]
    Kernel {
        /// What was being done.
        action: &'static str,
        /// What the kernel said.
        source: io::Error,
    },
}

fn attempt(mode: Mode) -> &'static str {
    match mode {
        Mode::Off => "turn the PMU off",
        Mode::Emulated => "emulate a PMU",
        Mode::Software => "count in software",
        _ => "pass the PMU through",
    }
}

impl Error {
    pub(crate) fn during(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |source| Self::Kernel { action, source }
    }

    /// What to do about it, if anything is known to help.
    pub fn remedy(&self) -> Option<String> {
        match self {
            Self::Refused { mode, refusal } | Self::Unavailable { mode, refusal, .. } => {
                Some(refusal.remedy(*mode))
            }
            Self::StateDoesNotFit { .. } => {
                Some("restore it with a PMU, on a host like the one that saved it".into())
            }
            Self::OutOfOrder { .. } | Self::Kernel { .. } => None,
        }
    }
}
