//! Counting and sampling in a guest, against the bare host.

use crate::harness::Host::{self, Exclusive, Shim, Stock, TwoCpus};
use crate::harness::{
    Outcome, STRAY_EXITS, by_vendor, exits_per_pmi, parameter_file, with_api, with_parameter,
};

const SAMPLES: u64 = 1000;

/// Runs `branch_loop` and `read_counter` in a guest, checks all that every mode must get right, and
/// returns the outcome, which ends with the VMM's statistics.
///
/// The exits are the emulator's own count.
#[track_caller]
pub fn sample_in_guest(host: Host, options: &str, exits_per_pmi: u64, rdpmc_exits: u64) -> Outcome {
    let bare = host.succeed("./branch_loop && ./read_counter");
    let guest = host.succeed(&format!(
        "vmm {options} --stats stats.json --copy branch_loop --copy read_counter \
         -- sh -c './branch_loop && ./read_counter' && cat stats.json"
    ));
    assert_eq!((bare.figure("count"), bare.figure("instructions")), (100_001, 3000));
    for name in ["count", "instructions"] {
        assert_eq!(guest.figure(name), bare.figure(name), "{name}");
    }
    assert_eq!((guest.figure("samples"), guest.samples_at_loop()), (SAMPLES, vec![SAMPLES]));

    let [sampling_exits, reading_exits] = guest.figures("exits")[..] else {
        panic!("two workloads")
    };
    let least = exits_per_pmi * SAMPLES;
    assert!((least..least + STRAY_EXITS).contains(&sampling_exits), "{sampling_exits} exits");
    // Trapped reads take so long that the guest's kernel may switch tasks meanwhile.
    let most = rdpmc_exits + rdpmc_exits / 50;
    assert!((rdpmc_exits..=most).contains(&guest.figure("rdpmc_exits")));
    assert!(reading_exits < most + STRAY_EXITS, "{reading_exits} exits");
    guest
}

#[test]
#[ignore = "needs the lab"]
pub fn bare_host_takes_1000_samples_at_the_loop() {
    let bare = Shim.succeed("./branch_loop");
    assert_eq!(
        (bare.figure("samples"), bare.figure("at_loop"), bare.figure("exits")),
        (SAMPLES, SAMPLES, 0)
    );
}

#[test]
#[ignore = "needs the lab"]
pub fn direct_traps_no_pmi_and_no_rdpmc() {
    let guest = sample_in_guest(Shim, "--pmu-passthrough", exits_per_pmi("direct"), 0);
    assert_eq!(guest.stderr, "");
    let stats = guest.json();
    assert_eq!((&stats["format_version"], &stats["mode"]), (&1.into(), &"direct".into()));
    assert_eq!(stats["provider"], "shim");
    // Two more come from the workload's warm-up.
    assert_eq!(
        stats["pmis"],
        serde_json::json!({"direct": by_vendor(SAMPLES + 2, 0), "trapped": 0, "reinjected": 0, "emulated": 0})
    );
    assert_eq!(stats["direct_pmis_uncounted"], by_vendor(false, true));
    assert!(
        stats["exits"]["by_reason"]["msr_write"].as_u64().unwrap()
            > exits_per_pmi("direct") * SAMPLES
    );
    assert!(stats["exits"]["by_reason"]["exception_nmi"].is_null());

    // Deferred switching: far fewer switches than exits.
    let loads = stats["pmu_switches"]["loads"].as_u64().unwrap();
    assert!((1..50).contains(&loads), "{loads} loads");
    assert_eq!(stats["pmu_switches"]["saves"], loads);
}

#[test]
#[ignore = "needs the lab"]
pub fn deferred_traps_each_pmi_and_no_rdpmc() {
    let stats = sample_in_guest(Shim, "--pmu mode=deferred", exits_per_pmi("deferred"), 0).json();
    assert_eq!(
        (&stats["pmis"]["trapped"], &stats["pmis"]["direct"]),
        (&(SAMPLES + 2).into(), &0.into())
    );
    assert_eq!(stats["exits"]["by_reason"]["exception_nmi"], SAMPLES + 2);
    assert_eq!(stats["nmi_replays"], 0);
}

#[test]
#[ignore = "needs the lab"]
pub fn mediated_traps_each_pmi_and_switches_for_it() {
    let stats = sample_in_guest(Shim, "--pmu mode=mediated", exits_per_pmi("mediated"), 0).json();
    assert_eq!(stats["pmis"]["trapped"], SAMPLES + 2);
    let loads = stats["pmu_switches"]["loads"].as_u64().unwrap();
    assert!((SAMPLES..2 * SAMPLES).contains(&loads), "{loads} loads");
}

#[test]
#[ignore = "needs the lab"]
pub fn trusted_costs_no_exit_per_pmi() {
    let guest = sample_in_guest(Shim, "--pmu mode=trusted", 0, 0);
    assert_eq!((guest.stderr.as_str(), &guest.json()["pmis"]["trapped"]), ("", &0.into()));
}

#[test]
#[ignore = "needs the lab"]
pub fn exit_that_emulates_nothing_costs_at_most_one_msr_access_and_none_without_a_counter() {
    for mode in ["deferred", "direct", "trusted"] {
        let exits = Shim
            .succeed(&format!("./microbench {mode} fault_no_counter fault_counter_stopped fault"));
        let accesses: Vec<_> = exits
            .stdout
            .lines()
            .filter_map(|line| line.split_once(" exits=1.00 msr_accesses="))
            .map(|(_, count)| count)
            .collect();
        assert_eq!(accesses, ["0.00", "0.00", by_vendor("1.00", "0.00")]);
    }
}

#[test]
#[ignore = "needs the lab"]
pub fn emulated_traps_every_access_on_stock_kvm() {
    let exits = exits_per_pmi("emulated");
    let stats = sample_in_guest(Stock, "--pmu mode=emulated", exits, 1001).json();
    assert!(stats["exits"]["total"].as_u64().unwrap() > exits * SAMPLES);
}

/// KVM counts an NMI again when it has to inject it again, which a host interrupt can bring about
/// at any time. So the statistic is held to KVM's own, and the PMIs to the guest's count of them.
#[test]
#[ignore = "needs the lab"]
fn emulated_pmis_are_kvms_injections_of_which_the_guest_takes_one_for_each_overflow() {
    let session = Stock.succeed(&with_api(
        "--kernel /lab/run/vmlinux --pmu mode=emulated --stats stats.json --copy /lab/run/branch_loop -- \
         sh -c '/lab/run/branch_loop > /dev/null && awk \"/NMI:/ { print \\$2 }\" /proc/interrupts && exec sleep 1000'",
        "read -r taken < output; api PUT vm.pause
         echo taken=$taken injections=$(cat /sys/kernel/debug/kvm/$vmm-*/nmi_injections)
         api PUT vmm.shutdown; wait $vmm && cat stats.json",
    ));
    // Two more come from the workload's warm-up.
    assert_eq!(session.figure("taken"), SAMPLES + 2);
    assert_eq!(session.json()["pmis"]["emulated"], session.figure("injections"));
    assert!(session.figure("injections") >= session.figure("taken"));
}

#[test]
#[ignore = "needs the lab"]
pub fn direct_works_alike_without_the_lending_patch() {
    sample_in_guest(Exclusive, "--pmu-passthrough", exits_per_pmi("direct"), 0);
}

#[test]
#[ignore = "needs the lab"]
pub fn emulated_is_unchanged_by_the_shim() {
    sample_in_guest(Shim, "--pmu mode=emulated", exits_per_pmi("emulated"), 1001);
}

#[test]
#[ignore = "needs the lab"]
fn off_shows_no_pmu_with_or_without_the_shim() {
    for host in [Stock, Shim] {
        let guest = host.run(
            "vmm --copy branch_loop --copy pmu_presence -- sh -c './pmu_presence && ./branch_loop'",
        );
        assert_eq!([guest.figure("leaf_0xa"), guest.figure("global_ctrl_readable")], [0, 0]);
        assert!(guest.stderr.contains("perf_event_open"));
    }
    let control = Shim.succeed("vmm --pmu-passthrough -- ./pmu_presence");
    assert_eq!(
        [control.figure("leaf_0xa"), control.figure("global_ctrl_readable")],
        [0x0730_0402, 1]
    );
}

#[test]
#[ignore = "needs the lab"]
pub fn guest_that_enables_no_counter_is_never_switched() {
    let stats =
        Shim.succeed("vmm --pmu-passthrough --stats stats.json -- true && cat stats.json").json();
    assert_eq!(stats["pmu_switches"], serde_json::json!({"loads": 0, "saves": 0, "refused": 0}));
}

#[test]
#[ignore = "needs the lab"]
pub fn unmodified_perf_counts_samples_and_reports_in_the_guest() {
    let guest = Shim.succeed("vmm --pmu-passthrough --copy call_tree --copy /usr/bin/perf --copy-out perf.data -- ./profile_call_tree 200000 1999");
    let number_before = |report: &str, word: &str| -> f64 {
        let line = report
            .lines()
            .find(|line| line.split_whitespace().any(|found| found == word))
            .expect(word);
        line.split_whitespace().next().unwrap().trim_end_matches('%').parse().unwrap()
    };
    // Ten units of 200,000 turns, and the C library's start-up.
    assert!((2_000_000.0..2_020_000.0).contains(&number_before(&guest.stdout, "branches:u")));
    for (function, share) in
        [("a", 20.0), ("aa", 10.0), ("b", 10.0), ("bb", 20.0), ("bbb", 10.0), ("c", 30.0)]
    {
        assert!((number_before(&guest.stdout, function) - share).abs() < 0.5, "{function}");
    }
}

#[test]
#[ignore = "needs the lab"]
fn passthrough_is_deferred_with_a_notice_where_no_more_is_permitted() {
    let limited = |command: &str| format!("{}; {command}", with_parameter("max_mode", "deferred"));
    let guest = Shim
        .succeed(&limited("vmm --pmu-passthrough --stats stats.json -- true && cat stats.json"));
    assert_eq!(guest.json()["mode"], "deferred");
    assert!(guest.stderr.lines().count() == 1 && guest.stderr.contains("deferred, not direct"));
    Shim.refuse(
        &limited("vmm --pmu mode=direct -- true"),
        "does not permit",
        &format!("echo direct > {}", parameter_file("max_mode")),
    );
}

#[test]
#[ignore = "needs the lab"]
pub fn vcpu_on_the_cpu_that_takes_platform_nmis_is_trapped_and_the_user_is_told() {
    let no_waiver = with_parameter("ignore_lint1", "0");
    let on_cpu = |cpu: u32| {
        TwoCpus.succeed(&format!(
            "{no_waiver}
             vmm --pmu-passthrough --cpus 'affinity=[0@[{cpu}]]' --stats stats.json -- ./branch_loop && cat stats.json"
        ))
    };
    let (first, second) = (on_cpu(0), on_cpu(1));
    assert_eq!([first.figure("samples"), second.figure("samples")], [SAMPLES; 2]);
    assert_eq!(first.json()["pmis"]["direct"], 0);
    assert!(first.json()["entries_not_direct"]["lint1_unmasked"].as_u64().unwrap() >= SAMPLES);
    assert!(first.stderr.contains("vpmu_ignore_lint1"));
    assert_eq!((&second.json()["pmis"]["trapped"], second.stderr.as_str()), (&0.into(), ""));
}
