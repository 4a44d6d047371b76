//! Finds the counters that the host has pinned. KVM gives an emulated PMU only the others, and
//! cannot tell the guest that a counter of its own does not run.

use perf_event::Builder;
use perf_event::events::Hardware;

/// How many of the `total` general counters this thread cannot have on its CPU. It is `None` if the
/// host does not let this user count.
pub fn pinned_counters(total: usize) -> Option<usize> {
    // No fixed counter counts branches.
    let open =
        || Builder::new(Hardware::BRANCH_INSTRUCTIONS).pinned(true).enabled(true).build().ok();
    let mut events = (0..total).map(|_| open()).collect::<Option<Vec<_>>>()?;
    // A pinned event that finds no counter reads as the end of a file.
    Some(events.iter_mut().filter_map(|event| event.read().err()).count())
}
