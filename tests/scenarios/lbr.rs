//! Last branch records.

use crate::harness::Host::{Shim, Skidding};
use crate::harness::{PASSTHROUGH_MODES, by_vendor, lbr_depth};

#[test]
#[ignore = "needs the lab"]
pub fn records_freeze_at_a_pmi_and_hold_nothing_of_the_host_or_another_vm() {
    Shim.selftest("lbr/");
}

#[test]
#[ignore = "needs the lab"]
pub fn perf_records_branches_in_the_guest_while_the_host_records_its_own() {
    let guest = Shim.succeed(
        "perf record -o /dev/null --quiet --no-buildid --no-bpf-event -a -b -e cycles -c 10000000 -- \
         vmm-passthrough --kernel vmlinux --pmu mode=direct,lbr=on --copy call_tree --copy /usr/bin/perf --copy /bin/sed \
         --copy /bin/tr --copy /bin/cut --copy /bin/sort --copy /bin/uniq -- ./profile_branches",
    );
    let records = |pair: &str| -> u64 {
        let line = guest.stdout.lines().find_map(|line| line.trim().strip_suffix(pair));
        line.expect(pair).trim().parse().unwrap()
    };
    // Each function is one loop, and a unit of work is worth about two samples. A stack that a timer
    // has shortened still counts.
    for (function, units) in [("a", 2), ("aa", 1), ("b", 1), ("bb", 2), ("bbb", 1), ("c", 3)] {
        let samples = records(&format!(" {function}/{function}")).div_ceil(lbr_depth());
        assert!(samples.abs_diff(2 * units) <= 1, "{function}");
    }
}

#[test]
#[ignore = "needs the lab"]
pub fn branch_stacks_are_whole_and_cost_few_exits() {
    for (mode, exits_per_pmi) in
        PASSTHROUGH_MODES.into_iter().zip(by_vendor([3, 2, 1, 0], [1, 1, 0, 0]))
    {
        let guest =
            Shim.succeed(&format!("vmm --pmu mode={mode},lbr=on -- ./branch_loop 20000 100 lbr"));
        assert_eq!(
            ["samples", "depth", "foreign"].map(|name| guest.figure(name)),
            [200, lbr_depth(), 0]
        );
        assert_eq!(guest.figure("exits") / 200, exits_per_pmi);
    }
}

#[test]
#[ignore = "needs the lab"]
fn guest_has_no_lbr_unless_it_is_asked_for() {
    let guest = Shim.run("vmm --pmu-passthrough -- ./branch_loop 20000 100 lbr");
    assert!(guest.stderr.contains("perf_event_open: Operation not supported"));
    Shim.refuse("vmm --pmu lbr=on -- true", "its PMU is off", "--pmu-passthrough");
}

/// The loop alone wraps the stack three times.
#[test]
#[ignore = "needs the lab"]
fn fuzzer_example_gets_exactly_the_edges_that_were_taken() {
    for host in [Shim, Skidding(30)] {
        assert_eq!(
            host.succeed("./branch-coverage FUN").stdout,
            "input FUN\nharness->parse 1\nleave->done 1\nnot_z->leave 1\nsum_again->sum 99\n"
        );
        assert_eq!(
            host.succeed("./branch-coverage").stdout,
            "input FUZ\nbug->leave 1\ncall_bug->bug 1\nharness->parse 1\nleave->done 1\nsum_again->sum 99\n"
        );
    }
}
