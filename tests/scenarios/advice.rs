//! The VMM tells the user what went wrong around a guest, and its advice follows the cause.

use crate::harness::Host::{Amd, Shim};

#[test]
#[ignore = "needs the lab"]
fn guest_that_ran_out_of_memory_or_of_room_is_pointed_to_the_option() {
    for (command, cause) in
        [("tail /dev/zero", "out of memory"), ("cp /dev/zero /tmp/file", "files filled")]
    {
        let host = Amd.run(&format!("vmm --memory size=128M -- {command}"));
        assert!(host.stderr.contains(cause) && host.stderr.contains("--memory size="));
    }
}

#[test]
#[ignore = "needs the lab"]
fn hidden_tail_of_a_disk_is_told_of() {
    let host = Amd.succeed("cd $(mktemp -d); truncate -s 1000 odd; vmm --disk odd -- true");
    assert!(host.stderr.contains("last 488 bytes"));
}

pub fn emulated_counters_that_the_host_has_pinned_are_told_of() {
    let run = "vmm-passthrough --kernel vmlinux --memory size=128M --pmu mode=emulated -- true";
    assert_eq!(Shim.succeed(run).stderr, "");
    let pinned =
        Shim.succeed(&format!("perf stat -o /dev/null -a {} {run}", "-e branches:D ".repeat(4)));
    assert!(pinned.stderr.contains("pinned 4 of the 4 counters"));
}

#[test]
#[ignore = "needs the lab"]
fn perf_that_lacks_branch_records_is_pointed_to_the_option() {
    let host = Amd.run("vmm -- perf record -b -o /dev/null perf --version");
    assert!(host.status != 0 && host.stderr.contains("lbr=on"));
}

#[test]
#[ignore = "needs the lab"]
fn lack_of_descriptors_gets_the_same_advice_wherever_it_strikes() {
    let host = Amd.succeed(
        "for limit in $(seq 4 16); do (ulimit -n $limit; ! vmm --rng -- true) || exit; done 2>&1",
    );
    let advice = Vec::from_iter(host.stdout.lines().filter(|line| line.starts_with("  try: ")));
    assert_eq!(advice, ["  try: a higher `ulimit -Hn`"; 13]);
}

#[test]
#[ignore = "needs the lab"]
fn folder_is_no_place_for_a_socket() {
    Amd.refuse("vmm-passthrough --api-socket /tmp", "is a directory", "/tmp/vm.sock");
}
