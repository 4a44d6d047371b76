//! A VMM that outlives many VMs.

use crate::life_cycle::check_rounds;

#[test]
#[ignore = "needs the lab"]
fn hundred_rounds_leave_nothing_behind_and_hand_the_pmu_back_each_time() {
    let session = check_rounds::<100>();
    // A signal may come at a new depth of a stack. A leak of 130 bytes a round would exceed this bound.
    const STACK_PAGES: u64 = 2;
    for pages in ["mapped", "anonymous"].map(|name| session.figures(name)) {
        assert!(pages[99] <= pages[0] + STACK_PAGES, "{pages:?}");
    }
}
