//! The ways in which a guest can have a PMU.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// How a guest gets its PMU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    /// It has none.
    Off,
    /// Stock KVM traps every access and counts through host perf.
    Emulated,
    /// It has the real counters, which are switched at each slow exit. Linux 7 has this without the shim.
    Mediated,
    /// It has the real counters, and each PMI is trapped and injected.
    Deferred,
    /// It has the real counters, and PMIs go straight into it.
    Direct,
    /// As direct, and it also writes the real selectors and LVTPC, which is as good as host root.
    Trusted,
    /// A model counts what a translator runs. KVM has no such mode, so no [`Plan`](crate::Plan) gives it.
    Software,
}

impl Mode {
    /// Every mode of a guest on KVM, from the slowest to the fastest.
    pub const ALL: &'static [Self] =
        &[Self::Off, Self::Emulated, Self::Mediated, Self::Deferred, Self::Direct, Self::Trusted];

    /// The name by which users know the mode.
    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Emulated => "emulated",
            Self::Mediated => "mediated",
            Self::Deferred => "deferred",
            Self::Direct => "direct",
            Self::Trusted => "trusted",
            Self::Software => "software",
        }
    }

    /// Whether the guest has the real counters.
    pub fn is_passthrough(self) -> bool {
        !matches!(self, Self::Off | Self::Emulated | Self::Software)
    }

    pub(crate) fn keeps_registers_loaded(self) -> bool {
        self.is_passthrough() && self != Self::Mediated
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// Whose code gives a guest the real counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Provider {
    /// The shim.
    Shim,
    /// The mediated vPMU that KVM itself has from Linux 7.0.
    Upstream,
}

/// Whose work a guest's counters count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Scope {
    /// The guest's own.
    #[default]
    Guest,
    /// Also the host's on the vCPU's thread: KVM's as ring 0, and the VMM's as ring 3.
    Domain,
}

/// What a user asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Request {
    /// This mode or an error. Only emulated becomes another, mediated, where KVM has put that in its place.
    Exactly(Mode),
    /// Direct, or deferred where the host allows no more, or Linux 7's own mediated vPMU where there
    /// is no shim. Never emulation.
    Passthrough,
    /// The best that the host has short of trusted, even if that is no PMU.
    Auto,
}

/// A word that names no mode.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "{0:?} is not a PMU mode: use off, emulated, mediated, deferred, direct, trusted, software or auto"
)]
pub struct UnknownMode(String);

impl fmt::Display for Request {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Exactly(mode) => mode.name(),
            Self::Passthrough => "passthrough",
            Self::Auto => "auto",
        })
    }
}

impl FromStr for Request {
    type Err = UnknownMode;

    /// Parses a mode's name, `passthrough` or `auto`, in any case.
    fn from_str(name: &str) -> Result<Self, UnknownMode> {
        match Mode::ALL
            .iter()
            .chain([&Mode::Software])
            .find(|mode| mode.name().eq_ignore_ascii_case(name))
        {
            Some(&mode) => Ok(Self::Exactly(mode)),
            None if name.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            None if name.eq_ignore_ascii_case("passthrough") => Ok(Self::Passthrough),
            None => Err(UnknownMode(name.to_owned())),
        }
    }
}
