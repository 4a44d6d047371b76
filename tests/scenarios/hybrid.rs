//! A CPU with two kinds of core.

use crate::harness::Host::Hybrid;

#[test]
#[ignore = "needs the lab"]
fn vcpus_that_are_not_pinned_to_one_kind_are_refused_with_the_option_that_pins_them() {
    let option = "--pmu-passthrough --cpus 'boot=2,affinity=[0@[0],1@[0]]'";
    for cpus in ["boot=2", "'boot=2,affinity=[0@[0],1@[1]]'"] {
        Hybrid.refuse(
            &format!("vmm --pmu-passthrough --cpus {cpus} -- true"),
            "hybrid CPU",
            option,
        );
    }
    Hybrid.refuse(
        "taskset 1 vmm-passthrough --kernel spin --pmu mode=emulated",
        "hybrid CPU",
        "--pmu-passthrough",
    );
    let report = Hybrid.succeed("vmm-passthrough doctor");
    assert!(
        report.stdout.contains("performance 0, efficient 1\n")
            && report.stdout.contains("8 general and 4")
    );
}

#[test]
#[ignore = "needs the lab"]
fn guest_on_either_kind_counts_and_samples_with_that_kinds_driver() {
    for (cpu, driver) in [(0, "cpu_core PMU driver"), (1, "Gracemont events")] {
        let guest = Hybrid.succeed(&format!(
            "vmm --pmu-passthrough --cpus 'affinity=[0@[{cpu}]]' --copy branch_loop --copy /bin/dmesg --copy /bin/grep -- sh -c \
             './branch_loop 20000 100 lbr; dmesg | grep -E \"PMU driver|unchecked MSR|WARNING\"'"
        ));
        let figures = ["count", "at_loop", "depth", "foreign"].map(|name| guest.figure(name));
        assert_eq!(figures, [20_001, 200, 32, 0]);
        assert!(guest.stdout.contains(driver));
        assert!(!guest.stdout.contains("unchecked MSR") && !guest.stdout.contains("WARNING"));
    }
}

#[test]
#[ignore = "needs the lab"]
fn each_kind_has_all_of_its_counters_and_keeps_guests_apart() {
    for (mask, counters) in [(1, 8), (2, 6)] {
        let pin = format!("taskset -p {mask} $$");
        assert_eq!(Hybrid.selftest_after(&pin, "all_counters").figures("counters"), [counters; 4]);
        for check in ["isolation/registers", "sampling/nmi", "lbr/other_vm"] {
            Hybrid.selftest_after(&pin, check);
        }
    }
}

/// The performance core's counters would fault on the other.
#[test]
#[ignore = "needs the lab"]
fn vcpu_that_strays_to_the_other_kind_counts_nothing_there_and_is_told_of() {
    let outcome = Hybrid.succeed("./stress direct stray");
    assert_eq!(outcome.figures("branches"), [1000, 1000, 2000]);
    assert!(outcome.stdout.contains("another kind of core"));
}
