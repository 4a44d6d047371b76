//! No guest can harm the host or a neighbour, and the counts are right.
//!
//! `cargo xtask mutate` names several of these.

use crate::harness::Host::{self, Exclusive, IceLake, Sapphire, Shim, Skidding, TwoCpus};
use crate::harness::{
    Outcome, PASSTHROUGH_MODES, UNTRUSTING_MODES, by_pmu, by_vendor, run_on, with_api,
    with_parameter,
};

/// Starts a guest of `stress` in the background, and waits for its first line.
fn in_background(arguments: &str) -> String {
    format!(
        "ready=$(mktemp -u); mkfifo $ready; ./stress {arguments} > $ready & guest=$!; exec 3< $ready; head -n 1 <&3"
    )
}

const STOP_GUEST: &str = "kill $guest; wait";

#[test]
#[ignore = "needs the lab"]
pub fn counts_are_exact_and_filtered() {
    Shim.selftest("counting/");
}

#[test]
#[ignore = "needs the lab"]
pub fn each_overflow_gives_one_pmi_by_the_route_of_its_mode() {
    let nmi = Shim.selftest("sampling/nmi");
    assert_eq!(
        (nmi.figures("trapped"), nmi.figures("direct")),
        (vec![100, 100, 0, 0], by_vendor(vec![0, 0, 100, 0], Vec::new()))
    );
    assert_eq!(Shim.selftest("sampling/fixed_vector").figures("trapped"), [100; 4]);
    assert_eq!(Shim.selftest("sampling/emulated_overflows").figures("emulated"), [20; 4]);
}

#[test]
#[ignore = "needs the lab"]
pub fn vms_and_host_processes_on_one_cpu_are_isolated() {
    let switches = [Shim.selftest("isolation/"), Shim.selftest("two_vcpus")]
        .map(|report| report.figures("switches"))
        .concat();
    assert!(
        switches.len() == 12 && switches.iter().all(|&switches| switches >= 5),
        "too few preemptions to prove anything"
    );
}

#[test]
#[ignore = "needs the lab"]
pub fn vms_are_isolated_without_sharing_too_and_the_rest_is_skipped_with_a_reason() {
    let report = Exclusive.succeed("vmm-passthrough selftest direct/");
    assert!(!report.stdout.contains("\nnear "));
    assert_eq!(report.stdout.matches("the host does not share its PMU").count(), by_pmu(5, 4, 5));
    assert_eq!(report.stdout.matches("it needs two CPUs").count(), 3);
    assert_eq!(report.stdout.matches("cannot give the guest").count(), by_pmu(6, 9, 6));
    assert!(report.stdout.ends_with(&format!(" 0 failed, {} skipped\n", by_pmu(14, 16, 14))));
}

#[test]
#[ignore = "needs the lab"]
pub fn vcpu_moved_between_cpus_keeps_its_counts() {
    assert!(TwoCpus.selftest("migration").least::<4>("moves") >= 4);
}

#[test]
#[ignore = "needs the lab"]
pub fn changes_of_mode_lose_no_count() {
    let report = Shim.selftest("mode_changes");
    assert_eq!(report.figures("modes"), [5; 4]);
    assert!(report.least::<4>("changes") >= 50, "not every change was made");
}

#[test]
#[ignore = "needs the lab"]
pub fn pmi_that_emulation_still_owes_comes_after_a_change_of_mode() {
    for mode in PASSTHROUGH_MODES {
        let guest = Shim.succeed(&format!("./stress {mode} leave-emulation-late"));
        assert_eq!(guest.figure("samples"), 1, "{mode}");
    }
}

#[test]
#[ignore = "needs the lab"]
pub fn changes_of_mode_that_cannot_work_are_refused() {
    let exclusive = Exclusive.succeed("./stress direct change-mode").stdout.clone();
    assert!(
        exclusive.contains("off: cannot turn the PMU off")
            && exclusive.contains("deferred: there and back")
    );
    assert!(exclusive.contains("only where the shim shares the PMU"));
    let limited = Shim.succeed(&format!(
        "{}; ./stress deferred change-mode",
        with_parameter("max_mode", "deferred")
    ));
    assert!(
        limited.stdout.contains("does not permit this mode")
            && limited.stdout.contains("emulated: there and back")
    );
    assert!(
        Shim.succeed("./stress emulated change-mode").stdout.contains("has been shown nested VMX")
    );
}

#[test]
#[ignore = "needs the lab"]
fn icelakes_counters_are_exact_and_its_hidden_ones_read_zero() {
    assert_eq!(IceLake.selftest("counting/").figures("counters"), [8; 4]);
    for check in ["isolation/registers", "isolation/two_vms", "sampling/nmi"] {
        IceLake.selftest_after("./pmu_registers 0x30c 12345 && ./pmu_registers 0x329 12345", check);
    }
}

#[test]
#[ignore = "needs the lab"]
pub fn pmis_that_skid_into_the_host_are_reinjected_once() {
    let report = Skidding(300).selftest("sampling/skid_past_exits");
    // The last overflow has no CPUID after it.
    assert_eq!(report.figures("reinjected"), [99; 4]);
    Skidding(300).selftest("sampling/emulated_overflows");
}

#[test]
#[ignore = "needs the lab"]
pub fn pmis_that_skid_past_a_put_are_not_lost() {
    let host = Skidding(2500);
    assert_eq!(host.selftest("sampling/skid_past_puts").figures("reinjected"), [100; 4]);
    for check in [
        "sampling/skid_past_exits",
        "sampling/mode_changes",
        "isolation/two_vms",
        "isolation/host_process",
    ] {
        host.selftest(check);
    }
}

#[test]
#[ignore = "needs the lab"]
pub fn guest_that_acknowledges_a_skidding_pmi_cannot_pass_it_to_the_host_or_a_neighbour() {
    for mode in UNTRUSTING_MODES {
        let guest = Skidding(2500)
            .succeed(&format!("./stress {mode} acknowledge-early && ./branch_loop 1005000 10000"));
        // Another exit in between lets a PMI overtake the acknowledgement.
        assert!(guest.figure("not_hidden") <= 5);
        assert_eq!([guest.figure("seen_by_neighbour"), guest.figure("samples")], [0, 100]);
    }
}

#[test]
#[ignore = "needs the lab"]
pub fn host_code_never_inherits_a_guests_nmi_blocking() {
    Shim.selftest("isolation/nmi_blocking");
}

#[test]
#[ignore = "needs the lab"]
pub fn host_finds_nothing_of_a_guests_in_the_pmu() {
    for (host, mode) in [
        (Shim, "mediated"),
        (Shim, "deferred"),
        (Shim, "direct"),
        (Shim, "trusted"),
        (Exclusive, "direct"),
    ] {
        let seen = host.succeed(&format!(
            "./pmu_registers; {}; ./pmu_registers; {STOP_GUEST}",
            in_background(&format!("{mode} stay-masked"))
        ));
        for name in ["counters", "selectors", "status"] {
            assert_eq!(seen.figures(name)[1], 0, "{name}");
        }
        for name in ["global_ctrl", "fixed_ctrl", "lvtpc", "debugctl", "force_abort"] {
            assert_eq!(seen.figures(name)[1], seen.figures(name)[0], "{name}");
        }
    }
}

#[test]
#[ignore = "needs the lab"]
pub fn guest_that_leaves_pmis_masked_costs_the_host_none() {
    for mode in UNTRUSTING_MODES {
        let guest = in_background(&format!("{mode} stay-masked"));
        let host = Shim.succeed(&format!(
            "{guest}; ./branch_loop 1000000 100; ./branch_loop 1000000 100 cpu-wide; {STOP_GUEST}"
        ));
        assert_eq!(host.figure("guest_samples"), 1);
        // The CPU-wide event counts the other VMM's branches too, and so samples a little more.
        let [own, cpu_wide] = host.figures("samples")[..] else { panic!("two runs") };
        assert_eq!([own, cpu_wide], [10_000, host.figures("count")[1] / 100]);
        assert!(cpu_wide >= own);
        assert!(host.least::<2>("exits") >= 20, "the guest hardly ran");
    }
}

/// The bound is in the emulator's time, which is exact. The margin is for printing two backtraces.
#[test]
#[ignore = "needs the lab"]
pub fn host_backtrace_reaches_a_cpu_whatever_its_guest_does() {
    const PRINTING_MS: u64 = 5;
    let report = TwoCpus.selftest("host_nmi/");
    assert_eq!(report.figures("bound_ms"), [10; 8]);
    let waits: [u64; 8] = report.figures("waited_ms").try_into().unwrap();
    assert!(waits.iter().all(|&waited| waited <= 10 + PRINTING_MS));
    // Only the direct and the trusted guest that were not blocking NMIs got the host's.
    assert_eq!(report.figures("seen_by_guest"), [0, 0, 0, 0, 1, 0, 1, 0]);
}

#[test]
#[ignore = "needs the lab"]
pub fn host_panic_stops_the_cpu_of_a_guest_that_ignores_or_blocks_nmis() {
    for guest in ["direct spin", "direct stay-in-handler", "deferred stay-in-handler"] {
        let mut machine = TwoCpus.boot();
        let command = format!(
            "{} > /dev/console; taskset 1 sh -c 'echo c > /proc/sysrq-trigger'",
            in_background(guest)
        );
        let log = format!("{:#}", machine.output(&command).unwrap_err());
        // Linux waits for every other CPU to stop before it prints this.
        assert!(log.contains("end Kernel panic - not syncing: sysrq triggered crash"), "{log}");
        assert!(log.contains("holding") && !log.contains("Shutting down cpus with NMI"), "{log}");
    }
}

/// An NMI that finds the CPU in the host, as at a timer's tick, is served with no request. Without
/// requests, each but the first of those that reach the guest would wait nearly the whole bound.
#[test]
#[ignore = "needs the lab"]
fn cooperative_guest_gets_a_host_nmi_served_long_before_the_bound() {
    let bound = with_parameter("replay_ms", "100");
    let host = TwoCpus.succeed(&format!("{bound}; ./cooperate && cat stats.json"));
    let waits: [u64; 5] = host.figures("waited_ms").try_into().unwrap();
    assert!(waits.iter().all(|&waited| waited < 20));
    assert!((1..=5).contains(&host.json()["replay_requests"].as_u64().unwrap()));
}

#[test]
#[ignore = "needs the lab"]
pub fn hypercall_is_limited_to_one_in_a_millisecond() {
    let guest = Shim.succeed("./stress direct pester");
    assert!((2..=guest.figure("elapsed_ms") + 1).contains(&guest.figure("granted")));
    assert_eq!(guest.figure("granted") + guest.figure("busy"), 7000);
    assert_eq!(
        [guest.figure("counted"), guest.figure("seen_by_guest")],
        [guest.figure("granted"), 0]
    );
}

#[test]
#[ignore = "needs the lab"]
fn guest_that_keeps_nmis_blocked_is_demoted() {
    let guest =
        Shim.succeed(&format!("{}; ./stress direct be-demoted", with_parameter("replay_ms", "1")));
    assert_eq!(guest.figure("demotions"), 1);
    assert_eq!(guest.figure("replays_since"), 0, "it went direct again");
    assert!(guest.stdout.contains("kept NMIs blocked"));
}

#[test]
#[ignore = "needs the lab"]
fn guest_that_floods_is_demoted_and_the_vmm_says_so() {
    let session = with_api(
        "--kernel /lab/run/sample_forever --pmu-passthrough --stats stats.json",
        "wait_for sh -c 'dmesg | grep floods'; wait_for_pmis 1 trapped; kill $vmm; wait; cat stats.json",
    );
    let guest = Shim.succeed(&format!(
        "{}; dmesg -c > /dev/null; ({session})",
        with_parameter("replay_ms", "1")
    ));
    assert_eq!(guest.stderr.matches("was demoted from direct to deferred").count(), 1);
    assert_eq!(guest.json()["demotions"]["flooding"], 1);
    assert!(guest.json()["pmis"]["trapped"].as_u64().unwrap() > 0);
}

/// Runs a command, and then checks that perf on that very host still counts and samples exactly.
#[track_caller]
fn survive(host: Host, command: &str) -> Outcome {
    let outcome = host.succeed(&format!("{command} && ./branch_loop"));
    assert_eq!([outcome.figure("count"), outcome.figure("at_loop")], [100_001, 1000]);
    outcome
}

#[test]
#[ignore = "needs the lab"]
pub fn random_register_values_do_not_hurt_the_host() {
    let mut setups = vec![
        (Shim, "mediated"),
        (Shim, "deferred"),
        (Shim, "direct"),
        by_vendor((IceLake, "direct"), (TwoCpus, "direct")),
        (Skidding(300), "deferred"),
        (Skidding(300), "direct"),
    ];
    setups.extend(by_vendor(Some((Sapphire, "direct")), None));
    for (seed, (host, mode)) in (1..).zip(setups) {
        // Linux's own sampling is inexact when the skid outlasts its period.
        let command = format!("./stress {mode} fuzz {seed}");
        let fuzz =
            if let Skidding(_) = host { host.succeed(&command) } else { survive(host, &command) };
        assert_eq!(fuzz.figure("registers_missed"), 0);
        assert!(
            fuzz.figure("faults") > 500
                && fuzz.figure("pmis") > 50
                && fuzz.figure("guests_lost") < 20
        );
    }
}

#[test]
#[ignore = "needs the lab"]
pub fn random_abi_structs_do_not_hurt_the_host() {
    for (seed, host) in [(1, Shim), (2, Exclusive)] {
        let fuzz = survive(host, &format!("./fuzz_abi {seed}"));
        for answer in ["accepted", "refused", "invalid", "ran", "not_run"] {
            assert!(fuzz.figure(answer) > 0, "{answer}");
        }
    }
}

#[test]
#[ignore = "needs the lab"]
pub fn killing_the_vmm_in_mid_sample_leaves_the_host_right_and_the_module_reloadable() {
    for (host, mode) in [
        (Shim, "deferred"),
        (Shim, "direct"),
        (Shim, "trusted,scope=domain"),
        (Exclusive, "direct"),
    ] {
        let reload = "load-kvm && vmm-passthrough selftest direct/sampling/nmi";
        assert_eq!(
            survive(host, &format!("./kill_in_mid_sample mode={mode} 50 && {reload}"))
                .figure("killed"),
            50
        );
    }
}

#[test]
#[ignore = "needs the lab"]
pub fn users_filter_applies_and_cannot_widen_the_administrators() {
    let mut machine = Shim.boot();
    let mut counts = |options: &str| {
        let guest = run_on(
            &mut machine,
            &format!(
                "{options} --copy branch_loop --copy read_counter -- sh -c './branch_loop; ./read_counter'"
            ),
        );
        [guest.figure("count"), guest.figure("instructions")]
    };
    assert_eq!(counts("vmm --pmu-passthrough --pmu deny=branches"), [0, 3000]);
    assert_eq!(
        counts("load-kvm vpmu_deny=0xc0 && vmm --pmu mode=direct,allow=branches,instructions"),
        [100_001, 0]
    );
    assert_eq!(
        counts(by_vendor(
            "load-kvm vpmu_allow=0x3c,0xc0 && vmm --pmu mode=emulated,allow=r00c4,r00c0",
            "load-kvm vpmu_allow=0x100000120,0xc0 && vmm --pmu mode=emulated,allow=r00c2,r00c0",
        )),
        [0, 3000]
    );
}
