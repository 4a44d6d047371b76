//! Checks PMU passthrough on the host that it runs on, with a tiny guest that does as it is told.
//!
//! Every check is safe on a live machine. The two for host NMIs, which need root, each leave a
//! backtrace of the busy CPUs in the kernel's log.

mod checks;
/// For this workspace's own tests, and no part of the stable interface.
#[doc(hidden)]
pub mod guest;
mod report;
#[doc(hidden)]
pub mod scheduling;

use std::io::{self, Write};
use std::thread;

use vpmu_core::Mode;

use crate::report::{Findings, Verdict};

/// How the checks came out.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Tally {
    /// Exactly right, or as near as real counters come.
    pub passed: u32,
    /// Wrong.
    pub failed: u32,
    /// Not possible on this host, or for this user.
    pub skipped: u32,
}

/// Runs the checks that have `filter` in their `mode/group/name`, with a line for each.
pub fn run(filter: &str, out: &mut impl Write) -> io::Result<Tally> {
    let mut tally = Tally::default();
    for &mode in Mode::ALL.iter().filter(|mode| mode.is_passthrough()) {
        for (name, check) in
            checks::ALL.iter().filter(|(name, _)| format!("{mode}/{name}").contains(filter))
        {
            // On a thread of its own, since it may change the thread's affinity and priority.
            let outcome = thread::spawn(move || {
                let mut findings = Findings::default();
                scheduling::stay_on_usable_cpus()?;
                check(mode, &mut findings).map(|()| findings)
            });
            let (verdict, details) = report::judge(
                outcome.join().unwrap_or_else(|_| Err(anyhow::anyhow!("the check panicked"))),
            );
            *match verdict {
                Verdict::Exact | Verdict::Near => &mut tally.passed,
                Verdict::Failed => &mut tally.failed,
                Verdict::Skipped => &mut tally.skipped,
            } += 1;
            writeln!(out, "{verdict:5} {mode:8} {name:31} {details}")?;
        }
    }
    writeln!(out, "\n{} passed, {} failed, {} skipped", tally.passed, tally.failed, tally.skipped)?;
    Ok(tally)
}
