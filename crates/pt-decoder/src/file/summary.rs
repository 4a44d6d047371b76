//! What reading a recording came to.

use crate::{Counts, Kind};

/// The totals of a recording, and what was amiss with it.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub(super) counts: Counts,
    pub(super) runs: u64,
    /// Warnings about times and runs do not concern a caller that only counts.
    pub(super) gave_runs: bool,
    pub(super) late_runs: u64,
    pub(super) gaps: u64,
    pub(super) knows_mtc: bool,
    pub(super) snapshots: bool,
    /// Where and why reading stopped early.
    pub(super) damage: Option<(u64, &'static str)>,
}

impl Summary {
    /// The packets of all streams.
    pub fn counts(&self) -> &Counts {
        &self.counts
    }

    /// The number of runs.
    pub fn runs(&self) -> u64 {
        self.runs
    }

    /// A line for each way in which the result is incomplete or imprecise.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if let Some((offset, reason)) = self.damage {
            warnings.push(format!("the perf.data is read only up to byte {offset}: {reason}"));
        }
        if self.snapshots {
            warnings
                .push("perf recorded snapshots; where they overlap, trace may count twice".into());
        }
        let mut tally = |count: u64, what: &str| {
            warnings.extend((count > 0).then(|| format!("{what}: {count}")));
        };
        tally(self.gaps, "places where perf lost trace data (a larger `-m,SIZE` helps)");
        tally(self.counts.overflows(), "overflows in which the CPU dropped packets");
        tally(self.counts.errors(), "invalid packets, after which decoding resumed at a PSB");
        tally(self.counts.skipped_bytes(), "bytes skipped for want of a PSB or of a packet's end");
        tally(self.late_runs, "runs that perf wrote too late to be put in time order");
        warnings.extend(self.timeline_warning().filter(|_| self.gave_runs).map(String::from));
        warnings
    }

    fn timeline_warning(&self) -> Option<&'static str> {
        let has = |kind| self.counts.of(kind) > 0;
        if !has(Kind::Pip) {
            Some("no PIP packet names an address space; trace the kernel too, as `intel_pt//` does")
        } else if !has(Kind::Tsc) {
            Some("no TSC packet gives a time; record with `intel_pt/tsc/`")
        } else if has(Kind::Mtc) && !self.knows_mtc {
            Some("the MTC period and the clock ratios are not in the input, so times are coarse")
        } else {
            None
        }
    }
}
