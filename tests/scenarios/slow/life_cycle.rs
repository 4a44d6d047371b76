//! A VMM that outlives many VMs.

use crate::life_cycle::check_rounds;

#[test]
#[ignore = "needs the lab"]
fn hundred_rounds_leave_nothing_behind_and_hand_the_pmu_back_each_time() {
    let session = check_rounds::<100>();
    // Malloc's caches spread the heap over some twenty more pages, nearly all in the first rounds.
    // A leak of 400 bytes a round would exceed this bound.
    const SETTLING_PAGES: u64 = 4;
    for pages in ["mapped", "resident"].map(|name| session.figures(name)) {
        assert!(pages[99] <= pages[49] + SETTLING_PAGES, "{pages:?}");
    }
}
