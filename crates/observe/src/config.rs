//! What to measure from the host.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vmm_error::{Error, Result};

/// The handling of a sample is sampled too, so a period near its cost would starve the guest.
const PERIODS: RangeInclusive<u64> = 200_000..=1_000_000_000_000;

/// A profile to record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Profile {
    /// Where the profile goes. The folder must not hold one yet.
    pub folder: PathBuf,
    /// The cycles from one of the host's samples to the next: at least 200,000.
    pub period: u64,
    /// The default is full if the command is `perf record` under passthrough.
    pub delegation: Option<Delegation>,
}

impl Profile {
    /// A profile with a sample for every five million cycles.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), period: 5_000_000, delegation: None }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if PERIODS.contains(&self.period) {
            return Ok(());
        }
        Err(Error::new(format!("a profile cannot have a period of {} cycles", self.period))
            .try_this("one from 200,000 to a million million; the default is 5,000,000")
            .in_field("period"))
    }
}

/// What a profile leaves to the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Delegation {
    /// Only the names. The host takes all of the samples.
    Interpretation,
    /// Its samples too, which it takes with `perf record`.
    Full,
}

/// A measurement of energy.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Energy {
    /// How the host learns which address space runs.
    pub tracer: Tracer,
    /// A log in JSON Lines, which is added to.
    pub out: Option<PathBuf>,
    /// The length of a slot in the log: from 10 ms to an hour.
    pub interval: Duration,
    /// The VM's name in the log. The default is `vm-` and the process's ID.
    pub vm: Option<String>,
    /// Each package's power when it is idle. The default is the least that is seen.
    pub idle_watts: Option<f64>,
    /// Whether the guest may read its own total.
    pub tells_guest: bool,
}

impl Energy {
    pub(crate) fn validate(&self) -> Result<()> {
        if !(Duration::from_millis(10)..=Duration::from_secs(3600)).contains(&self.interval) {
            return Err(Error::new(format!("energy cannot be logged every {:?}", self.interval))
                .try_this("an interval from 10ms to 3600s")
                .in_field("interval_ms"));
        }
        if let Some(watts) = self.idle_watts.filter(|watts| !(0.0..=10_000.0).contains(watts)) {
            return Err(Error::new(format!("a package cannot idle at {watts} W"))
                .try_this("from 0 to 10000 watts")
                .in_field("idle_watts"));
        }
        Ok(())
    }
}

impl Default for Energy {
    /// In slots of a second, with only a summary at the end.
    fn default() -> Self {
        let interval = Duration::from_secs(1);
        Self {
            tracer: Tracer::Auto,
            out: None,
            interval,
            vm: None,
            idle_watts: None,
            tells_guest: false,
        }
    }
}

/// How the host learns which of a guest's address spaces runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Tracer {
    /// Intel PT where that can be had, as it causes no exits, and otherwise CR3.
    Auto,
    /// The shim traps writes to CR3.
    Cr3,
    /// Intel Processor Trace. It cannot be combined with PMU passthrough.
    Pt,
}
