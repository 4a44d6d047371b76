//! What real machines do, and a plain emulator would not. `slow::seeds` has more seeds.

use lab::{Config, Machine};

use crate::harness::Host::{Exclusive, IceLake, LikeHardware, Shim, WithoutApicv};
use crate::harness::{PASSTHROUGH_MODES, PMU, Pmu, UNTRUSTING_MODES, by_pmu, lbr_depth, run_on};

/// Its NMIs trail the mask of LVTPC, and unmasking that over an overflow raises a PMI.
const DEMANDING_SEED: u64 = 10;

fn demanding_host() -> Machine {
    LikeHardware(DEMANDING_SEED).boot()
}

/// Runs `stress` in each of these modes, and returns one figure of each run.
#[track_caller]
fn stress<const N: usize>(
    machine: &mut Machine,
    modes: [&str; N],
    behaviour: &str,
    figure: &str,
) -> [u64; N] {
    modes.map(|mode| {
        let outcome = run_on(machine, &format!("./stress {mode} {behaviour}"));
        assert_eq!(outcome.status, 0);
        outcome.figure(figure)
    })
}

/// What every seed must pass: the selftest, and in these modes the bare host's samples and whole
/// branch stacks. The lab itself fails the run if the host has an unknown NMI.
pub fn check_seed(seed: u64, modes: &[&str]) {
    let mut machine = LikeHardware(seed).boot();
    // A vCPU that changes threads waits for RCU, and the emulator would spend long on that.
    let selftest =
        run_on(&mut machine, "echo 1 > /sys/kernel/rcu_expedited; vmm-passthrough selftest");
    assert!(
        selftest.stdout.ends_with(&format!(" 0 failed, {} skipped\n", by_pmu(27, 39, 27))),
        "mediated lacks domain scope, each PMU the features of six checks, and Zen 2's those of three more"
    );

    // Each PMI is a branch too, so there is one more sample in a hundred.
    let bare = run_on(&mut machine, "./branch_loop").figure("samples");
    assert!((1005..=1015).contains(&bare), "{bare} samples");
    for mode in modes {
        if PMU.get() == Pmu::Zen2 {
            let guest = run_on(&mut machine, &format!("vmm --pmu mode={mode} -- ./branch_loop"));
            assert!(100 * guest.figure("samples").abs_diff(bare) <= bare, "{mode}");
            continue;
        }
        let guest = run_on(
            &mut machine,
            &format!(
                "vmm --pmu mode={mode},lbr=on --copy branch_loop --copy call_tree --copy record_branches --copy /usr/bin/perf \
                 --copy-out perf.data -- sh -c './branch_loop && ./record_branches' &&
                 perf script -i perf.data -F brstack | awk '{{ n += NF != {depth} }} END {{ print \"short=\" n, \"stacks=\" NR }}'",
                depth = lbr_depth()
            ),
        );
        assert_eq!((guest.status, guest.stderr.as_str()), (0, ""));
        assert!(100 * guest.figure("samples").abs_diff(bare) <= bare, "{mode}");
        // The program takes 400,000 cycles, and a sample comes every 20,011.
        assert!(guest.figure("stacks") >= 19, "{mode}");
        // That leaves room for one tick of the guest's timer, whose return perf drops from a stack.
        assert!(guest.figure("short") <= 1, "{mode}");
    }
}

#[test]
#[ignore = "needs the lab"]
pub fn selftest_samples_and_branch_stacks_are_right_on_a_host_like_hardware() {
    check_seed(DEMANDING_SEED, &PASSTHROUGH_MODES);
}

pub fn seeded_host_has_what_a_server_has_and_replays_tick_for_tick() {
    let command = "echo watchdog=$(cat /proc/sys/kernel/nmi_watchdog) smt=$(cat /sys/devices/system/cpu/smt/active) \
                        isolated=$(grep -cw pti /proc/cpuinfo) apicv=$(grep -c Y /sys/module/kvm_intel/parameters/enable_apicv)
                   vmm --pmu-passthrough --copy branch_loop -- sh -c './branch_loop; while read -r l; do echo $l; done < /sys/devices/system/cpu/vulnerabilities/meltdown'
                   head -c 8 /dev/urandom | od -x; stat -c modified=%Y branch_loop /usr/bin/perf";
    let [first, again, other] = [2, 2, 3].map(|seed| {
        let mut machine = LikeHardware(seed).boot();
        let registers = run_on(&mut machine, "./pmu_registers");
        assert!(registers.figure("smis") > 0 && registers.figure("debugctl") == 1 << 14);
        run_on(&mut machine, command)
    });
    assert_eq!(
        ["watchdog", "smt", "isolated", "apicv"].map(|name| first.figure(name)),
        [1, 1, 2, 1]
    );
    assert!(first.stdout.contains("Mitigation: PTI"));
    assert_eq!(first.figures("modified"), [0, 0]);
    assert_eq!(first.stdout, again.stdout);
    assert_ne!(first.figure("ticks"), other.figure("ticks"));

    let failure = LikeHardware(3).boot().output("poweroff -f").unwrap_err();
    assert!(format!("{failure:#}").contains("--like-hardware=3"));
}

#[test]
#[ignore = "needs the lab"]
fn exits_per_pmi_are_the_same_without_apicv() {
    let apicv = "cat /sys/module/kvm_intel/parameters/enable_apicv";
    assert_eq!([Shim, WithoutApicv].map(|host| host.succeed(apicv).stdout.clone()), ["Y\n", "N\n"]);
    for (mode, exits_per_pmi) in [("deferred", 2), ("direct", 1), ("trusted", 0)] {
        let guest = WithoutApicv.succeed(&format!("vmm --pmu mode={mode} -- ./branch_loop"));
        assert_eq!([guest.figure("at_loop"), guest.figure("exits") / 1000], [1000, exits_per_pmi]);
    }
}

#[test]
#[ignore = "needs the lab"]
fn smi_in_the_host_does_not_start_a_guests_counters() {
    let mut machine = demanding_host();
    let before = run_on(&mut machine, "./pmu_registers");
    // On CPU 0, whose registers those are.
    let branches = PASSTHROUGH_MODES.map(|mode| {
        run_on(&mut machine, &format!("taskset 1 ./stress {mode} count-kernel")).figure("branches")
    });
    // The interpreter has 13 of its own, and each SMI or fault in ring 0 may add two.
    assert!(
        branches.iter().all(|branches| (13..=20).contains(branches)),
        "the host was counted: {branches:?}"
    );
    let after = run_on(&mut machine, "./pmu_registers");
    assert!(after.figure("smis") > before.figure("smis") + 20);
    assert_eq!(after.figure("debugctl"), before.figure("debugctl"));
}

#[test]
#[ignore = "needs the lab"]
fn pmi_whose_nmi_trails_the_mask_is_not_taken_for_a_direct_one() {
    // The seed's own skid ends before the shim, some 350 ticks after the write, reads LVTPC.
    let config = Config { pmu_skid: 260, ..LikeHardware(DEMANDING_SEED).config() };
    let mut machine = Machine::boot(&config).unwrap();
    assert_eq!(stress(&mut machine, UNTRUSTING_MODES, "rearm-during-skid", "samples"), [1000; 3]);
    assert_eq!(
        stress(&mut machine, ["mediated", "deferred"], "rearm-during-skid", "direct"),
        [0; 2]
    );
}

#[test]
#[ignore = "needs the lab"]
fn guest_may_acknowledge_the_flags_that_the_hardware_showed_it() {
    assert_eq!(stress(&mut demanding_host(), ["direct"], "acknowledge-flags", "flags"), [2]);
}

#[test]
#[ignore = "needs the lab"]
fn only_a_trusted_guest_can_count_its_sibling() {
    let branches = stress(&mut demanding_host(), PASSTHROUGH_MODES, "watch-sibling", "branches");
    assert_eq!(branches.map(|branches| branches > 0), [false, false, false, true]);
}

#[test]
#[ignore = "needs the lab"]
pub fn replay_that_another_nmi_overtakes_is_still_claimed() {
    let guest = Shim.succeed("./stress direct overtake-replay");
    assert_eq!([guest.figure("answer"), guest.figure("seen_by_guest")], [0, 0]);
}

#[test]
#[ignore = "needs the lab"]
pub fn pmi_that_a_guest_holds_back_and_unmasks_is_its_own_and_no_unknown_nmi() {
    for mode in PASSTHROUGH_MODES {
        let guest = Shim.succeed(&format!("./stress {mode} hold-back"));
        assert_eq!([guest.figure("while_blocked"), guest.figure("samples")], [0, 1], "{mode}");
    }
}

#[test]
#[ignore = "needs the lab"]
pub fn pmi_that_comes_in_a_handler_waits_for_its_end_across_exits() {
    for mode in PASSTHROUGH_MODES {
        let guest = Shim.succeed(&format!("./stress {mode} overflow-in-handler"));
        assert_eq!(guest.figures("in_handler"), [1; 2], "{mode}: the handler was interrupted");
        assert_eq!(guest.figures("samples"), [2; 2], "{mode}: it was lost");
    }
}

#[test]
#[ignore = "needs the lab"]
pub fn pmi_that_is_being_served_is_not_raised_again_by_a_change_of_mode_or_a_snapshot() {
    for mode in PASSTHROUGH_MODES {
        let guest = Shim.succeed(&format!("./stress {mode} disturb-handler"));
        assert_eq!([guest.figures("before"), guest.figures("samples")], [[0; 3], [1; 3]], "{mode}");
        assert_eq!(guest.figures("spare"), [0; 3], "{mode}: it came twice");
    }
}

#[test]
#[ignore = "needs the lab"]
pub fn status_bit_that_brings_no_pmi_does_not_make_a_put_wait() {
    const TICKS_IN_A_MICROSECOND: u64 = 3500;
    for mode in UNTRUSTING_MODES {
        let puts =
            Shim.succeed(&format!("./stress {mode} leave-overflowed")).figures("ticks_per_put");
        assert!(puts[1] < puts[0] + TICKS_IN_A_MICROSECOND, "the put waited: {puts:?}");
    }
}

#[test]
#[ignore = "needs the lab"]
fn trusted_guest_leaves_nothing_in_the_counter_that_it_is_not_shown() {
    let guest = IceLake.succeed("./stress trusted run-hidden-counter");
    assert!(guest.figure("counted") > 0);
    assert_eq!(guest.figure("left"), 0, "its count was left");
}

/// A PEBS counter of the host's is armed by nothing but its overflow bit.
#[test]
#[ignore = "needs the lab"]
fn host_gets_its_overflow_bits_back() {
    let host = Exclusive.succeed(
        "./pmu_registers 0x391 4 && vmm-passthrough selftest direct/counting/all_counters > /dev/null &&
         ./pmu_registers && ./pmu_registers 0x390 4",
    );
    assert_eq!([host.figure("status"), host.figure("force_abort")], [4, 0]);
}

#[test]
#[ignore = "needs the lab"]
fn system_call_under_page_table_isolation_costs_the_cr3_tracer_no_exit() {
    let host = Shim.succeed(
        "vmm --cmdline mitigations=auto --energy tracer=cr3,out=/tmp/isolated,idle=10 -- ./make_system_calls
         status=$?; cat /tmp/isolated; rm /tmp/isolated; exit $status",
    );
    // Those that remain are for the fork and for each switch of processes.
    assert!(host.figure("exits") < 1000);
    let microjoules = |process: &str| -> f64 {
        let lines = host.stdout.lines().filter_map(|line| serde_json::from_str(line).ok());
        let own = lines.filter(|line: &serde_json::Value| line["process"] == process);
        own.map(|line| line["microjoules"].as_f64().unwrap()).sum()
    };
    let ratio = microjoules("child") / microjoules("parent");
    assert!((2.8..3.1).contains(&ratio), "{ratio}");
}
