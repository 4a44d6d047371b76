//! Host perf, the NMI watchdog, and VMs of both kinds on one CPU.

use crate::harness::Host::{Shim, TwoCpus};

#[test]
#[ignore = "needs the lab"]
pub fn everyone_on_one_cpu_gets_their_own_counts() {
    for mode in ["deferred", "direct"] {
        let all = Shim.succeed(&format!("./share_one_cpu {mode}"));
        assert_eq!(all.figures("count"), [10_000_001, 11_000_001, 12_000_001]);
        assert_eq!(all.samples_at_loop(), [1000, 1100, 1200]);
        assert!(
            all.json()["pmu_switches"]["loads"].as_u64().unwrap() > 20,
            "they hardly took turns"
        );
    }
}

#[test]
#[ignore = "needs the lab"]
pub fn cpu_wide_event_is_blind_to_the_guest_and_its_running_time_shows_the_gap() {
    let host = Shim.succeed(
        "perf stat -a --no-scale -x ' ' -o counts -e branches:uGH \
         vmm-passthrough --kernel vmlinux --pmu-passthrough -- ./branch_loop 30000000 1000000; grep branches counts",
    );
    assert_eq!(host.figure("count"), 30_000_001);
    let fields: Vec<_> = host.stdout.lines().last().unwrap().split_whitespace().collect();
    let (branches, percent_running): (u64, f64) =
        (fields[0].parse().unwrap(), fields[3].parse().unwrap());
    assert!((1000..3_000_000).contains(&branches), "{branches}");
    assert!((1.0..95.0).contains(&percent_running), "{percent_running}");
}

/// Perf enables every counter whenever it has changed its events, also while it has none to run.
#[test]
#[ignore = "needs the lab"]
pub fn perf_does_not_start_a_guests_counters_as_it_changes_or_switches_its_events() {
    for mode in ["deferred", "direct", "trusted"] {
        for behaviour in ["count-while-events-change", "count-while-preempted"] {
            let guest = TwoCpus.succeed(&format!("./stress {mode} {behaviour}"));
            assert_eq!(guest.figure("most"), guest.figure("alone"), "the host was counted");
        }
    }
}

#[test]
#[ignore = "needs the lab"]
pub fn domain_scope_goes_on_counting_after_a_cross_call() {
    let guest = TwoCpus.succeed("./stress direct count-through-cross-calls");
    assert!(guest.figure("turns") > 100_000);
    assert!(guest.figure("branches") >= guest.figure("turns"), "the counters stayed stopped");
}
